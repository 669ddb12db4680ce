"""Draws speed-ups, one dot for each row."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator


def draw(path: Path, panels: dict[str, dict[str, list[float]]]) -> None:
    """Panels stand side by side, by their captions. They have the same lines, by their labels."""
    labels = list(next(iter(panels.values())))
    with mpl.rc_context({"svg.hashsalt": "opskit", "svg.fonttype": "none", "font.size": 9}):
        figure = Figure(figsize=(9, 0.22 * len(labels) + 0.6), layout="constrained")
        sides = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (caption, lines) in zip(sides, panels.items(), strict=True):
            dots = [(x, y) for y, ratios in enumerate(lines.values()) for x in ratios]
            for colour, is_loss in (("#1f6fb2", False), ("#d1495b", True)):
                chosen = [dot for dot in dots if (dot[0] < 1) == is_loss]
                axes.plot(*zip(*chosen, strict=True), "o", color=colour, ms=4, mew=0, alpha=0.6)
            axes.axvline(1, color="0.3", linewidth=0.8)
            axes.set(xscale="log", xlabel=caption, axisbelow=True)
            low, high = axes.get_xlim()
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
            axes.xaxis.set_minor_locator(NullLocator())
            axes.xaxis.set_major_formatter("{x:g}x")
            axes.grid(color="0.92")
        sides[0].set_yticks(range(len(labels)), labels)
        sides[0].set_ylim(len(labels) - 0.4, -0.6)
        figure.savefig(path, metadata={"Date": None})

"""Measured rows, as the data file holds them, and how they are printed."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

from bench.rows import Suite

Result = dict[str, Any]  # see `measure.result_of`
Table = dict[str, Any]  # a title, what `machine.describe` gives, and rows
BEST = "the best"
_LABELS = {"numpy": "NumPy", "torch": "PyTorch", "jax": "JAX", "scipy": "SciPy"}


def speedups(result: Result) -> dict[str, float]:
    """How many times faster opskit is, by the label of each peer, their best and each yardstick."""
    over = {_LABELS.get(name, name): ratio for name, ratio in result["speedup"].items()}
    return over | {BEST: min(over.values())} | result.get("yardsticks", {})


def columns(results: Sequence[Result]) -> dict[str, list[float]]:
    """The speed-ups over each contender, in the rows that have it."""
    found: dict[str, list[float]] = {}
    for result in results:
        for label, ratio in speedups(result).items():
            found.setdefault(label, []).append(ratio)
    best = found.pop(BEST)
    return found | {BEST: best} if any(len(x["speedup"]) > 1 for x in results) else found


def times(ratio: float) -> str:
    return f"{ratio:.{1 + (ratio < 10) + (ratio < 0.01)}f}x"


def count(elements: int) -> str:
    """A program of many arrays is listed as one of a kind, with no size."""
    if elements == 1:
        return ""
    return f"2^{elements.bit_length() - 1}" if elements.bit_count() == 1 else f"{elements:,}"


def missed(
    numpy: float, numpy_goal: float | None, best: float, best_goal: float | None
) -> list[str]:
    goals = (numpy, numpy_goal, "NumPy"), (best, best_goal, "best")
    return [f"{goal}x {peer}" for ratio, goal, peer in goals if goal and ratio < goal]


def print_columns(rows: Sequence[dict[str, str]]) -> None:
    headings = [name for name in rows[0] if any(row.get(name) for row in rows)]
    lines = [headings, *([row.get(name, "") for name in headings] for row in rows)]
    first, *rest = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *cells in lines:
        print("  ".join([name.ljust(first), *map(str.rjust, cells, rest)]).rstrip())


def _cells(result: Result, labels: Sequence[str]) -> dict[str, str]:
    seconds, over = result["seconds"], speedups(result)
    return {
        "Work": result["work"],
        "Elements": count(result["elements"]),
        "opskit": f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms",
        **{label: times(over[label]) if label in over else "" for label in labels},
        "GB/s": str(result.get("gb_per_s", "")),
        "MiB / NumPy's": " / ".join(f"{n:.1f}" for n in result.get("temporary_mib", {}).values()),
        "Short of": ", ".join(result.get("short_of", ())),
    }


def print_results(suite: Suite, results: Sequence[Result]) -> None:
    means = {label: geometric_mean(ratios) for label, ratios in columns(results).items()}
    numpy = means["NumPy"]
    short = missed(numpy, suite.mean_over_numpy, means.get(BEST, numpy), suite.mean_over_best)
    last = {label: times(mean) for label, mean in means.items()}
    last |= {"Work": "geometric mean", "Short of": ", ".join(short)}
    print_columns([*(_cells(result, list(means)) for result in results), last])

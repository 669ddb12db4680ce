"""Whether time and memory grow linearly."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import opskit
from bench.measure import peak_bytes
from bench.rows import SIZES, Listing, uniform
from opskit.cli.timing import best_times

GROWTH = 10
HEADINGS = ("Work", "2^23", "Ten times that", "Growth", "Extra memory at 2^23", "At ten times that")

_formula = opskit.fuse(lambda a, b: np.sqrt(a * a + b * b) - 0.5 * a)
CALLS: dict[str, Callable[..., Any]] = {
    "remainder": lambda x, y, out: opskit.remainder(x, y, out=out),
    "remainder, fresh output": lambda x, y, out: opskit.remainder(x, y),
    "remainder, reversed": lambda x, y, out: opskit.remainder(x[::-1], y, out=out),
    "remainder in float32": lambda x, y, out: opskit.remainder(x, y, out=out, dtype="f"),
    "remainder, three columns": lambda x, y, out: opskit.remainder(_rows(x), y[:3], out=_rows(out)),
    "sin": lambda x, y, out: opskit.sin(x, out=out),
    "add.reduce": lambda x, y, out: opskit.add.reduce(x),
    "a fused formula": lambda x, y, out: _formula(x, y),
    "random floats": lambda x, y, out: opskit.random.default_rng(0).random(out=out),
}


def _rows(x: np.ndarray) -> np.ndarray:
    return x[: x.size // 3 * 3].reshape(-1, 3)


def table() -> list[dict[str, str]]:
    size = GROWTH * SIZES[-1]
    large = uniform("d", size, -1000, 1000), uniform("d", size, 1, 10, seed=1), np.ones(size)
    # Each small call takes the next part, or it would find its operands still in the cache.
    parts = list(zip(*(np.split(x, GROWTH) for x in large), strict=True))
    rows = []
    for name, call in CALLS.items():

        def each_part(call: Any = call) -> None:
            for part in parts:
                call(*part)

        whole = partial(call, *large)
        times = best_times({"parts": each_part, "whole": whole}, 0.01, 4)
        small = times["parts"] / GROWTH
        memory = [peak_bytes(each)[0] / 2**20 for each in (partial(call, *parts[0]), whole)]
        timing = f"{small * 1e3:.1f} ms", f"{times['whole'] * 1e3:.0f} ms"
        growth = f"{times['whole'] / small:.1f}x"
        rows.append((name, *timing, growth, *(f"{each:.2f} MiB" for each in memory)))
    return [dict(zip(HEADINGS, row, strict=True)) for row in rows]


SUITE = Listing(
    "Growth with size",
    "One call on float64 arrays is timed against ten calls on their tenths. "
    "Memory is the peak that `tracemalloc` sees during a call, its result included.",
    table,
)

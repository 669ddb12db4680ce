"""Checks and times one row."""

import tracemalloc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bench.results import Result, missed
from bench.rows import Contest, Row
from opskit.cli.timing import best_times

LEAST_OF_YARDSTICK = 0.8
_BLOCK = 2**15


class Visit(NamedTuple):
    seconds: dict[str, float]
    yardsticks: list[str]
    bytes_moved: int
    temporary_bytes: dict[str, int]


def assert_agrees(found: Any, expected: Any, tolerance: float) -> None:
    found, expected = np.asarray(found), np.asarray(expected)
    np.testing.assert_equal(found.shape, expected.shape)
    found, expected = found.ravel(), expected.ravel()
    scale = tolerance and np.nanmedian(np.abs(expected[:: expected.size // _BLOCK | 1]))
    for start in range(0, found.size, _BLOCK):  # whole arrays would take longer than the timing
        pair = found[start : start + _BLOCK], expected[start : start + _BLOCK]
        if np.array_equal(*pair):
            continue
        if not tolerance:
            np.testing.assert_array_equal(*pair)
        elif not np.allclose(*pair, tolerance, tolerance * scale, equal_nan=True):
            np.testing.assert_allclose(*pair, tolerance, tolerance * scale)


def check(contest: Contest) -> None:
    """A wrong answer must not post a time."""
    ours = np.array(contest.calls["opskit"]())
    if contest.tolerance is not None:
        assert_agrees(ours, contest.calls["numpy"](), contest.tolerance)


def peak_bytes(call: Callable[[], Any]) -> tuple[int, int]:
    """The most bytes that a call holds at once, and those that its result keeps."""
    tracemalloc.start()
    result = call()
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del result
    return peak, kept


def measure(contest: Contest, budget: float, rounds: int, with_memory: bool) -> Visit:
    calls, temporary = contest.calls | contest.yardsticks, {}
    seconds = contest.timer(calls) if contest.timer else best_times(calls, budget, rounds)
    for name in ("opskit", "numpy") if with_memory else ():
        peak, kept = peak_bytes(calls[name])
        temporary[name] = peak - kept
    return Visit(seconds, list(contest.yardsticks), contest.bytes_moved, temporary)


def _rounded(figure: float) -> float:
    return float(f"{figure:.4g}")


def result_of(row: Row, visits: list[Visit]) -> Result:
    last = visits[-1]
    least = {name: min(visit.seconds[name] for visit in visits) for name in last.seconds}
    ours = least.pop("opskit")
    over = {name: _rounded(seconds / ours) for name, seconds in least.items()}
    beside = {name: over.pop(name) for name in last.yardsticks}
    short = missed(over["numpy"], row.over_numpy, min(over.values()), row.over_best)
    short += [f"{LEAST_OF_YARDSTICK}x {x}" for x in beside if beside[x] < LEAST_OF_YARDSTICK]
    result = {
        "work": row.name,
        "elements": row.size,
        "seconds": _rounded(ours),
        "speedup": over,
        "yardsticks": beside,
        "gb_per_s": round(last.bytes_moved / ours / 1e9),
        "temporary_mib": {name: round(n / 2**20, 2) for name, n in last.temporary_bytes.items()},
        "short_of": short,
    }
    return {key: value for key, value in result.items() if value}

"""What a first call waits for the compiler."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numba
import numpy as np

import opskit
from bench.applications import APPLICATIONS
from bench.measure import assert_agrees
from bench.rows import Listing

HEADINGS = ("Work", "Seconds", "Units", "Units after another kernel", "Target")
REPEATS = 20_000
X, Y = np.linspace(0.1, 1.4, 2**20), np.linspace(1.5, 0.2, 2**20)


def _haversine(lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    a = np.sin((lat - 0.7) / 2) ** 2 + np.cos(lat) * np.cos(0.7) * np.sin((lon - 0.3) / 2) ** 2
    return 2 * 6371 * np.arcsin(np.sqrt(a))


def _polynomial(x: np.ndarray) -> np.ndarray:
    total = x
    for k in range(150):
        total = total * x + 1 / (k + 2)
    return total


def _program() -> None:
    with opskit.accelerate():
        np.remainder(np.exp(X), np.log(Y + 1)), np.sin(X)


# Each with its target, in units.
CALLS: dict[str, tuple[Callable[[], object], float]] = {
    "remainder": (lambda: opskit.remainder(X, Y), 4),
    "exp": (lambda: opskit.exp(X), 4),
    "a formula of five steps": (lambda: opskit.fuse(lambda a, b: (a * b + a) / b - a * 2)(X, Y), 4),
    "add.reduce": (lambda: opskit.add.reduce(X), 8),
    "the haversine formula": (lambda: opskit.fuse(_haversine)(X, Y), 12),
    "a polynomial of 300 steps": (lambda: opskit.fuse(_polynomial)(X), 40),
    "accelerate() and four operators": (_program, 50),
}
WORST_REPEAT = f"the worst of {REPEATS:,} repeats"


def _seconds(call: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    call()
    return clock() - start


def _unit() -> float:
    def compile_ufunc() -> None:
        numba.vectorize(["f8(f8,f8)"], target="parallel")(lambda x, y: x * y + 1)

    compile_ufunc()
    return statistics.median(_seconds(compile_ufunc) for _ in range(3))


def _measure(name: str, is_second: bool) -> tuple[float, float]:
    unit = _unit()
    if is_second:  # which compiles the launcher that all kernels share
        opskit.floor_divide(X, Y)
    if name != WORST_REPEAT:
        return (seconds := _seconds(CALLS[name][0])), seconds / unit
    x, y = X[: 2**14], Y[: 2**14]
    opskit.remainder(x, y)
    seconds = max(
        _seconds(lambda: opskit.remainder(x, y), time.thread_time) for _ in range(REPEATS)
    )
    return seconds, seconds / unit


def _measure_application(name: str) -> tuple[float, ...]:
    """The unit, the first call, the second, the least of three later ones, and NumPy's."""
    (function, make), unit = APPLICATIONS[name], _unit()
    fused, arguments = opskit.fuse(function), make()
    times = [timeit.timeit(lambda: fused(*arguments), number=1) for _ in range(5)]
    plain = timeit.timeit(lambda: function(*arguments), number=1)
    assert_agrees(fused(*arguments), function(*arguments), 1e-3)
    return unit, *times[:2], min(times[2:]), plain


def _in_fresh_process(*arguments: object) -> list[float]:
    command = [sys.executable, "-m", __name__, json.dumps(arguments)]
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "OPSKIT_CACHE_DIR": cache}
        printed = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])
    return json.loads(printed)


def table() -> list[dict[str, str]]:
    rows = []
    for name, (_, target) in CALLS.items():
        (seconds, units), (_, later) = (_in_fresh_process(name, flag) for flag in (False, True))
        rows.append((name, f"{seconds:.2f}", f"{units:.1f}", f"{later:.1f}", f"{target:g}"))
    seconds, units = _in_fresh_process(WORST_REPEAT, False)
    rows.append((WORST_REPEAT, f"{seconds:.4f}", f"{units:.3f}", "", "0.3"))
    return [dict(zip(HEADINGS, row, strict=True)) for row in rows]


def application_table() -> list[dict[str, str]]:
    rows, units = [], []
    for name in APPLICATIONS:
        runs = sorted((_in_fresh_process(name) for _ in range(3)), key=lambda x: x[1] / x[0])
        unit, first, second, later, plain = runs[1]
        units.append(first / unit)
        row = {"Work": name, "Seconds": f"{first:.2f}", "Units": f"{units[-1]:.0f}", "Target": "35"}
        row["Second call over a later one"] = f"{second / later:.1f}"
        rows.append(row | {"Later call over NumPy": f"{plain / later:.1f}x"})
    mean = statistics.geometric_mean(units)
    return [*rows, {"Work": "geometric mean", "Units": f"{mean:.1f}", "Target": "12"}]


SUITES = [
    Listing(
        "First calls",
        "Each row runs in a fresh process with an empty cache. The unit is the time that Numba, "
        "once warmed up, takes there to compile a parallel ufunc of `x * y + 1`. A process's first "
        "kernel also compiles the launcher. The last row counts only its thread's processor time.",
        table,
    ),
    Listing(
        "First calls of programs",
        "Programs of some dozens of lines, with `fuse` on the outermost function. Each runs in a "
        "fresh process with an empty cache, and is timed in the same units. A row is the middle "
        "one of three such runs.",
        application_table,
    ),
]

if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    print(json.dumps((_measure_application if given[0] in APPLICATIONS else _measure)(*given)))

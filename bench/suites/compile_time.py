"""What a first call waits for the compiler."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numba
import numpy as np

import opskit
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


def _seconds(call: Callable[[], object]) -> float:
    start = time.thread_time()
    call()
    return time.thread_time() - start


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
        return _seconds(CALLS[name][0]), unit
    x, y = X[: 2**14], Y[: 2**14]
    opskit.remainder(x, y)
    return max(_seconds(lambda: opskit.remainder(x, y)) for _ in range(REPEATS)), unit


def _in_fresh_process(name: str, is_second: bool) -> tuple[float, float]:
    command = [sys.executable, "-m", __name__, json.dumps([name, is_second])]
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "OPSKIT_CACHE_DIR": cache}
        printed = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])
    seconds, unit = json.loads(printed)
    return seconds, seconds / unit


def table() -> list[dict[str, str]]:
    rows = []
    for name, (_, target) in CALLS.items():
        (seconds, units), (_, later) = (_in_fresh_process(name, flag) for flag in (False, True))
        rows.append((name, f"{seconds:.2f}", f"{units:.1f}", f"{later:.1f}", f"{target:g}"))
    seconds, units = _in_fresh_process(WORST_REPEAT, False)
    rows.append((WORST_REPEAT, f"{seconds:.4f}", f"{units:.3f}", "", "0.3"))
    return [dict(zip(HEADINGS, row, strict=True)) for row in rows]


SUITE = Listing(
    "First calls",
    "Each row runs in a fresh process with an empty cache. The unit is the time that Numba, once "
    "warmed up, takes there to compile a parallel ufunc of `x * y + 1`. All times are the calling "
    "thread's processor time. A process's first kernel also compiles the launcher.",
    table,
)

if __name__ == "__main__":
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))

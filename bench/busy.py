"""Times opskit against NumPy while other processes keep the cores busy: `python -m bench.busy`.

A stall is rare and long, so these are total times, where the other tables take the least.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import numpy as np

import opskit
from bench.rows import uniform

SIZES = (2**15, 2**16, 2**17, 2**20)
TARGET = 0.7
TURNS, TURN_SECONDS = 4, 0.06
Pair = tuple[Callable[[], object], Callable[[], object]]  # opskit's call and NumPy's


@contextmanager
def busy_cores(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for core in sorted(os.sched_getaffinity(0))[:count]:
            code = f"import os; os.sched_setaffinity(0, [{core}]); print(flush=True)\nwhile 1: pass"
            process = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            process.stdout.readline()
        yield


def _operator(name: str, dtype: str, size: int) -> Pair:
    operands = [uniform(dtype, size, 1, 50, seed) for seed in range(getattr(np, name).nin)]
    out = getattr(np, name)(*operands)
    return tuple(partial(getattr(m, name), *operands, out=out) for m in (opskit, np))


def _sum(size: int) -> Pair:
    return tuple(partial(m.add.reduce, uniform("d", size, 1, 50)) for m in (opskit, np))


def _program(function: Callable[..., object], size: int) -> Pair:
    return (partial(function, *(uniform("d", size, 1, 50, seed) for seed in (0, 1))),) * 2


def _layer(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    h = x @ w
    return np.maximum(h, 0) * 0.5 + h * h * 0.01


def _between_products(size: int) -> Pair:
    x, w = uniform("d", (size // 64, 64), -1, 1), uniform("d", (64, 64), -1, 1)
    return partial(opskit.fuse(_layer), x, w), partial(_layer, x, w)


WORK = {
    "add float64": partial(_operator, "add", "d"),
    "multiply float32": partial(_operator, "multiply", "f"),
    "remainder float64": partial(_operator, "remainder", "d"),
    "exp float64": partial(_operator, "exp", "d"),
    "add.reduce float64": _sum,
    "accelerated: x * y + x": partial(_program, lambda x, y: x * y + x),
    "accelerated: exp(-x) * sqrt(y)": partial(_program, lambda x, y: np.exp(-x) * np.sqrt(y)),
    "fused: x @ w, then five steps": _between_products,
}


def _speed_up(pair: Pair, is_accelerated: bool) -> float:
    settings = opskit.accelerate if is_accelerated else nullcontext, nullcontext
    seconds, calls = [0.0, 0.0], [0, 0]
    for _ in range(TURNS):
        for side, (call, setting) in enumerate(zip(pair, settings, strict=True)):
            with setting():
                call()
                start = time.perf_counter()
                while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
                    call()
                    calls[side] += 1
            seconds[side] += elapsed
    return (seconds[1] / calls[1]) / (seconds[0] / calls[0])


def table() -> list[tuple[str, ...]]:
    cores = len(os.sched_getaffinity(0))
    rows = [("Work", "Elements", "Idle", "One core busy", "All busy", "Short of")]
    for name, make in WORK.items():
        for size in SIZES:
            pair, ratios = make(size), []
            for count in (0, 1, cores):
                with busy_cores(count):
                    ratios.append(_speed_up(pair, name.startswith("accelerated")))
            short = f"{TARGET}x NumPy" * (min(ratios) < TARGET)
            rows.append((name, f"2^{size.bit_length() - 1}", *(f"{r:.2f}x" for r in ratios), short))
    return rows


if __name__ == "__main__":
    for name, *cells in table():
        print(name.ljust(32), *(cell.rjust(14) for cell in cells))

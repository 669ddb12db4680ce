"""opskit against NumPy while other processes keep the cores busy."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import numpy as np

import opskit
from bench.rows import Contest, Row, Suite, uniform

SIZES = (2**15, 2**16, 2**17, 2**20)
TARGET = 0.7
TURNS, TURN_SECONDS = 3, 0.04
Pair = tuple[Callable[[], object], Callable[[], object]]  # opskit's call and NumPy's


@contextmanager
def busy_cores(count: int | None) -> Iterator[None]:
    with ExitStack() as stack:
        for core in sorted(os.sched_getaffinity(0))[:count]:
            code = f"import os; os.sched_setaffinity(0, [{core}]); print(flush=True)\nwhile 1: pass"
            process = subprocess.Popen([sys.executable, "-Sc", code], stdout=subprocess.PIPE)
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


def _mean_times(cores: int | None, is_accelerated: bool, calls: dict) -> dict[str, float]:
    seconds, made = dict.fromkeys(calls, 0.0), dict.fromkeys(calls, 0)
    with busy_cores(cores):
        for name, call in [*calls.items()] * TURNS:
            with opskit.accelerate() if is_accelerated and name == "opskit" else nullcontext():
                call()
                start = time.perf_counter()
                while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
                    call()
                    made[name] += 1
            seconds[name] += elapsed
    return {name: seconds[name] / made[name] for name in calls}


def contest(name: str, cores: int | None, size: int) -> Contest:
    calls = dict(zip(("opskit", "numpy"), WORK[name](size), strict=True))
    timer = partial(_mean_times, cores, name.startswith("accelerated"))
    return Contest(calls, 0, 1e-12, timer=timer)


SUITE = Suite(
    "Beside busy processes",
    [
        Row(f"{name}, {state}", size, partial(contest, name, cores), TARGET)
        for name in WORK
        for size in SIZES
        for state, cores in {"idle": 0, "one core busy": 1, "all busy": None}.items()
    ],
    about="Other processes spin on no core, on one, and on all. "
    "These are ratios of total times, so every stall counts.",
)

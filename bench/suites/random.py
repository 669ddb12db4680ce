"""Random integers and floats, beside NumPy's `default_rng` and PyTorch."""

from functools import partial

import numpy as np

import opskit
from bench.rows import SIZES, Contest, Row, Suite, peer

# NumPy rejects nothing for 2^8, and a quarter of its draws for the multiples of 3.
RANGES = {
    "uint8": {"100": 100, "2^8": 2**8},
    "int32": {"1000": 1000, "10^6": 10**6, "3 * 2^29": 3 * 2**29},
    "int64": {"1000": 1000, "10^12": 10**12, "3 * 2^61": 3 * 2**61},
}


def _generators():
    return {module.__name__: module.random.default_rng(0) for module in (opskit, np)}


def integers(dtype, high, size):
    calls = {name: partial(g.integers, 0, high, size, dtype) for name, g in _generators().items()}
    if torch := peer("torch"):
        calls["torch"] = partial(torch.randint, 0, high, (size,), dtype=getattr(torch, dtype))
    return Contest(calls, size * np.dtype(dtype).itemsize, None)


def array_bounds(size):
    highs = np.arange(1, size + 1)
    calls = {name: partial(g.integers, 0, highs) for name, g in _generators().items()}
    return Contest(calls, 2 * highs.nbytes, None)


def floats(dtype, size):
    calls = {name: partial(g.random, size, dtype) for name, g in _generators().items()}
    if torch := peer("torch"):
        calls["torch"] = partial(torch.rand, size, dtype=getattr(torch, dtype))
    return Contest(calls, size * np.dtype(dtype).itemsize, None)


def integer_rows():
    for size in SIZES:
        for dtype, ranges in RANGES.items():
            for label, high in ranges.items():
                draw = partial(integers, dtype, high)
                yield Row(f"integers {dtype} below {label}", size, draw, over_best=1.5)


def other_rows():
    for size in SIZES:
        for dtype in ("float32", "float64"):
            yield Row(f"random {dtype}", size, partial(floats, dtype))
        yield Row("integers int64 below an array", size, array_bounds)


SUITES = [
    Suite("Random integers", list(integer_rows()), mean_over_best=2),
    Suite("Other random draws", list(other_rows())),
]

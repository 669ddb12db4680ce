"""The exact operators other than division, and the elementwise functions."""

from functools import lru_cache, partial

import numpy as np

import opskit
from bench.rows import SIZES, Contest, Row, Suite, ufunc_contest, uniform
from opskit.kernels.record import catalogue

FLOATS, INTEGERS = ("float32", "float64"), ("int32", "int64")
MEMORY_BOUND = {
    **dict.fromkeys(["add", "multiply", "maximum", "less"], (*FLOATS, "int32")),
    **dict.fromkeys(["sqrt", "absolute", "rint", "copysign"], FLOATS),
    **dict.fromkeys(["left_shift", "right_shift", "gcd"], INTEGERS),
}
COMPUTE_BOUND = {
    "float64": ("sign", "heaviside", "modf", "spacing", "radians"),
    "int64": ("power", "lcm", "bitwise_count"),
    "complex128": ("multiply", "absolute", "sqrt"),
    "timedelta64[ns]": ("add", "less", "divide", "floor_divide", "remainder"),
}


@lru_cache(12)
def draw(dtype, size, low, high, seed):
    if np.dtype(dtype).kind == "c":
        return uniform("d", 2 * size, low, high, seed).view(dtype)
    if np.dtype(dtype).kind == "m":  # from a second to three years
        return uniform("q", size, 10**9, 10 ** (17 - 3 * seed), seed).view(dtype)
    return uniform(dtype, size, low, high, seed)


def plain(name, dtype, size):
    arity, code = getattr(np, name).nin, np.dtype(dtype).char.replace("l", "q")
    kernel = next(
        k for loop, k in catalogue()[name].kernels.items() if loop.startswith(code * arity)
    )
    domain = kernel.domain or [(-(10**6), 10**6) if code in "iq" else (-100, 100)] * arity
    operands = [draw(dtype, size, *interval, seed) for seed, interval in enumerate(domain)]
    if name == "modf":
        return _fresh(name, *operands)
    peers = code != "m" and (name, code) != ("absolute", "D")  # numexpr's would be complex
    return ufunc_contest(name, *operands, tolerance=1e-15 * (kernel.ulp or 0), peers=peers)


def _fresh(name, *args):
    return Contest({m.__name__: partial(getattr(m, name), *args) for m in (opskit, np)})


FUNCTIONS = {
    "where float64": lambda x: _fresh("where", x > 0, x, x[::-1].copy()),
    "clip float64": lambda x: _fresh("clip", x, -50, 50),
    "round float64 to 2 places": lambda x: _fresh("round", x, 2),
    "astype float64 to float16": lambda x: _fresh("astype", x, "float16"),
    "astype float64 to int32": lambda x: _fresh("astype", x, "int32"),
    "astype nanoseconds to days": lambda x: _fresh("astype", (x * 1e16).astype("M8[ns]"), "M8[D]"),
}


def function(label, size):
    return FUNCTIONS[label](uniform("d", size, -100, 100))


def _row(name, dtype, size, *targets):
    return Row(f"{name} {dtype}", size, partial(plain, name, dtype), *targets)


def target_rows():
    for size in SIZES:
        for name, dtypes in MEMORY_BOUND.items():
            yield from (_row(name, dtype, size, 0.9, 0.8) for dtype in dtypes)
        yield from (_row(name, "float16", size, 5) for name in ("add", "multiply", "sqrt"))


def other_rows():
    for size in SIZES:
        for dtype, names in COMPUTE_BOUND.items():
            yield from (_row(name, dtype, size) for name in names)
        yield from (Row(label, size, partial(function, label)) for label in FUNCTIONS)


SUITES = [
    Suite("Exact operators", list(target_rows()), mean_over_best=1.1),
    Suite("Compute-bound exact operators, and functions", list(other_rows())),
]

"""The division family and nextafter: plain calls, awkward calls and hard data."""

from functools import lru_cache, partial

import numpy as np

import opskit
from bench.machine import plain_add
from bench.rows import SIZES, Contest, Row, Suite, ufunc_contest, uniform

FAMILY = ("fmod", "remainder", "floor_divide")


@lru_cache(5)
def operands(dtype, size):
    """Both signs, no zero divisor, and quotients of many sizes."""
    top, most = {"int16": (2**15, 200), "int32": (2**31, 10**4), "int64": (2**40, 10**6)}.get(
        dtype, (1000, 10)
    )
    x, y = uniform(dtype, size, -top, top), uniform(dtype, size, 1, most, seed=1)
    return x, np.where(uniform("f", size, 0, 1, seed=2) < 0.5, y, -y)


def _beside_an_add(name, x, y):
    contest = ufunc_contest(name, x, y)
    if x.size == SIZES[-1]:
        out = contest.calls["opskit"]()
        contest.yardsticks["a plain add"] = partial(plain_add(), x, y if np.ndim(y) else x, out)
    return contest


def plain(name, dtype, size):
    return _beside_an_add(name, *operands(dtype, size))


def by_scalar(dtype, size):
    return _beside_an_add("remainder", operands(dtype, size)[0], 97)


def plain_rows():
    targets = {"float32": (15, 1.5), "float64": (15, 1.5), "int16": (10, 2), "int32": (10, 2)}
    targets["int64"] = 4, 1.1
    cases = [(name, dtype, goal) for name in FAMILY for dtype, goal in targets.items()]
    for name, goal in (("nextafter", (8, 1)), ("divide", (0.9, 0.75))):
        cases += [(name, dtype, goal) for dtype in ("float32", "float64")]
    for size in SIZES:
        for name, dtype, goal in cases:
            yield Row(f"{name} {dtype}", size, partial(plain, name, dtype), *goal)
        for dtype in ("int32", "int64"):
            yield Row(f"remainder {dtype} by a scalar", size, partial(by_scalar, dtype), 4, 1.1)


def _in_place(x, y):
    # Restored by each call, or later calls would see nothing but zeros and infinities.
    work = x.copy()
    return lambda op: op(np.positive(x, out=work), y, out=work)


def _with_out(x, y, order="C", **keywords):
    out = np.zeros(np.broadcast(x, y).shape, order=order)
    return lambda op: op(x, y, out=out, **keywords)


def _columns(x, count):
    return x[: x.size // count * count].reshape(-1, count)


AWKWARD = {
    "in place, after a copy": _in_place,
    "strided": lambda x, y: _with_out(np.repeat(x, 2)[::2], np.repeat(y, 2)[::2]),
    "F-ordered": lambda x, y: _with_out(_columns(x, 512).T, _columns(y, 512).T, "F"),
    "broadcast by rows": lambda x, y: _with_out(_columns(x, 512), y[:512]),
    "three columns": lambda x, y: _with_out(_columns(x, 3), y[:3]),
    "float64 by int32": lambda x, y: _with_out(x, y.astype("i4")),
    "where": lambda x, y: _with_out(x, y, where=x > 0),
    "fresh output": lambda x, y: lambda op: op(x, y),
}


def awkward(name, arrange, size):
    call = arrange(*operands("float64", size))
    return Contest({m.__name__: partial(call, getattr(m, name)) for m in (opskit, np)})


def awkward_rows():
    for name, goal in (("remainder", 4), ("divide", 0.8)):
        for size in SIZES:
            for label, arrange in AWKWARD.items():
                yield Row(f"{name} {label}", size, partial(awkward, name, arrange), goal)
        yield Row(f"{name} float64", 30_000, partial(plain, name, "float64"), goal)
        yield Row(f"{name} float64", 10, partial(plain, name, "float64"), 0.25)


def _a_tenth(values, special):
    return np.where(uniform("f", values.size, 0, 1, seed=3) < 0.1, special, values)


HARD = {
    "full-range int64": lambda n: [uniform("q", n, -(2**63), 2**63, s) >> 20 * s for s in (0, 1)],
    "huge quotients": lambda n: (operands("float64", n)[0] * 1e30, operands("float64", n)[1]),
    "10% NaN": lambda n: [_a_tenth(x, np.nan) for x in operands("float64", n)],
    "10% zeros, float64": lambda n: (operands("float64", n)[0], _a_tenth(uniform("d", n, 1, 9), 0)),
    "10% zeros, int32": lambda n: (operands("int32", n)[0], _a_tenth(uniform("i", n, 1, 99), 0)),
}


def hard(name, make, size):
    return ufunc_contest(name, *make(size), peers=False)


SUITES = [
    Suite(
        "Division and nextafter",
        list(plain_rows()),
        mean_over_best=3,
        about="At 2^23 elements, a plain add on all threads shows the pace that memory allows.",
    ),
    Suite("Division in awkward calls", list(awkward_rows())),
    Suite(
        "Division of hard data",
        [
            Row(f"{name} {label}", size, partial(hard, name, make), 1)
            for size in SIZES
            for name in ("remainder", "floor_divide", "divide")
            for label, make in HARD.items()
        ],
    ),
]

"""Minima, maxima and clipping. `maximum` propagates NaN and NaT, and `fmax` ignores them."""

from functools import partial

import numpy as np

from opskit.kernels.casts import choose_complex
from opskit.kernels.classification import has_nan, isnat
from opskit.kernels.primitives import Number, as_is, inlined, isnan, select
from opskit.kernels.record import COMPLEXES, FLOATS, INTEGERS, TIMES, describe, kernel, loops

INTEGER, REAL, COMPLEX, TIME = (
    loops("xx->x", codes) for codes in (INTEGERS, FLOATS, COMPLEXES, TIMES)
)


def _extreme(sign: int, dtype: np.dtype) -> complex:
    """The least or the greatest value that is not NaN or NaT. A time is given as its count."""
    if dtype.kind in "fc":
        return complex(sign * np.inf, sign * np.inf) if dtype.kind == "c" else sign * np.inf
    if dtype.kind in "mM":
        return sign * (2**63 - 1)
    least, greatest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return least if sign < 0 else greatest


def _missing_or_extreme(sign: int, dtype: np.dtype) -> complex:
    missing = {"f": np.nan, "c": complex(np.nan, np.nan), "m": -(2**63), "M": -(2**63)}
    return missing.get(dtype.kind) or _extreme(sign, dtype)


@kernel("maximum", INTEGER)
@kernel("fmax", INTEGER + TIME)  # NaT is the lowest int64
def larger(x: Number, y: Number) -> Number:
    return select(x > y, x, y)


@kernel("minimum", INTEGER + TIME)
@kernel("fmin", INTEGER)
def smaller(x: Number, y: Number) -> Number:
    return select(x < y, x, y)


@kernel("clip", loops("xxx->x", "?" + INTEGERS), cost=0.5)
def integer_clip(x: Number, low: Number, high: Number) -> Number:
    return smaller(larger(x, low), high)


@describe("maximum", neutral=partial(_extreme, -1))
@kernel("maximum", REAL)
def maximum(x: Number, y: Number) -> Number:
    return select(isnan(x), x, as_is(larger(x, y)))


@describe("minimum", neutral=partial(_extreme, 1))
@kernel("minimum", REAL)
def minimum(x: Number, y: Number) -> Number:
    return select(isnan(x), x, as_is(smaller(x, y)))


@describe("fmax", neutral=partial(_missing_or_extreme, -1))
@kernel("fmax", REAL)
def fmax(x: Number, y: Number) -> Number:
    return select(isnan(y), x, larger(x, y))


@describe("fmin", neutral=partial(_missing_or_extreme, 1))
@kernel("fmin", REAL)
def fmin(x: Number, y: Number) -> Number:
    return select(isnan(y), x, smaller(x, y))


@kernel("clip", loops("xxx->x", FLOATS), cost=0.5)
def clip(x: Number, low: Number, high: Number) -> Number:
    return minimum(high, maximum(low, x))  # in this order a zero that ties keeps its sign


@kernel("maximum", TIME, cost=0.7)
def latest(x: Number, y: Number) -> Number:
    return select(isnat(smaller(x, y)), smaller(x, y), larger(x, y))


@kernel("fmin", TIME, cost=0.7)
def earliest_known(x: Number, y: Number) -> Number:
    return select(isnat(smaller(x, y)), larger(x, y), smaller(x, y))


@kernel("clip", loops("xxx->x", TIMES), cost=1)
def time_clip(x: Number, low: Number, high: Number) -> Number:
    return smaller(latest(x, low), high)


@inlined
def _precedes(x: Number, y: Number) -> bool:
    return select(x.real == y.real, x.imag < y.imag, x.real < y.real)


@kernel("maximum", COMPLEX, cost=4)
def complex_maximum(x: Number, y: Number) -> Number:
    return choose_complex(~has_nan(x) & (has_nan(y) | _precedes(x, y)), y, x)


@kernel("minimum", COMPLEX, cost=4)
def complex_minimum(x: Number, y: Number) -> Number:
    return choose_complex(~has_nan(x) & (has_nan(y) | _precedes(y, x)), y, x)


@kernel("fmax", COMPLEX, cost=4)
def complex_fmax(x: Number, y: Number) -> Number:
    return choose_complex(~has_nan(y) & (has_nan(x) | _precedes(x, y)), y, x)


@kernel("fmin", COMPLEX, cost=4)
def complex_fmin(x: Number, y: Number) -> Number:
    return choose_complex(~has_nan(y) & (has_nan(x) | _precedes(y, x)), y, x)


@kernel("clip", loops("xxx->x", COMPLEXES), cost=4)
def complex_clip(x: Number, low: Number, high: Number) -> Number:
    # Unlike `maximum`, NumPy's clip ignores a NaN in the imaginary part of a bound.
    x = choose_complex(has_nan(x) | _precedes(low, x), x, low)
    return choose_complex(has_nan(x) | _precedes(x, high), x, high)

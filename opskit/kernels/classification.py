"""Tests for NaN, infinity and NaT."""

import numpy as np

from opskit.kernels.primitives import Number, inlined, isfinite, isinf, isnan, lowest
from opskit.kernels.record import COMPLEXES, FLOATS, INTEGERS, TIMES, kernel, loops

INTEGER, REAL, COMPLEX, TIME = (
    loops("x->?", codes) for codes in ("?" + INTEGERS, FLOATS, COMPLEXES, TIMES)
)


@kernel("isnan", INTEGER)
@kernel("isinf", INTEGER + TIME)
def never(x: Number) -> Number:
    return np.bool_(False)


@kernel("isfinite", INTEGER)
def always(x: Number) -> Number:
    return np.bool_(True)


@kernel("isnan", REAL)
def real_isnan(x: Number) -> bool:
    return isnan(x)


@inlined
def is_number(x: Number) -> bool:
    return not isnan(x)


@kernel("isinf", REAL)
def real_isinf(x: Number) -> bool:
    return isinf(x)


@kernel("isfinite", REAL)
def real_isfinite(x: Number) -> bool:
    return isfinite(x)


@kernel("isnan", COMPLEX, cost=1)
def has_nan(z: Number) -> bool:
    return isnan(z.real) | isnan(z.imag)


@kernel("isinf", COMPLEX, cost=1)
def has_infinity(z: Number) -> bool:
    return isinf(z.real) | isinf(z.imag)


@kernel("isfinite", COMPLEX, cost=1)
def is_finite(z: Number) -> bool:
    return isfinite(z.real) & isfinite(z.imag)


@kernel("isnat", TIME, cost=0.6)
@kernel("isnan", TIME, cost=0.6)
def isnat(x: Number) -> bool:
    return x == lowest(x)


@kernel("isfinite", TIME, cost=0.6)
def is_a_time(x: Number) -> bool:
    return x != lowest(x)

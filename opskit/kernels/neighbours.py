"""`nextafter` and `spacing`. Adjacent floats of one sign have consecutive bit patterns."""

import numpy as np

from opskit.kernels.errors import INVALID, OVERFLOW, error_flag
from opskit.kernels.float16 import INFINITY, QUIET_NAN, narrow, widen
from opskit.kernels.primitives import (
    Number,
    add,
    bits,
    fabs,
    from_bits,
    inlined,
    isfinite,
    isinf,
    isnan,
    like,
    lowest,
    select,
    smallest_normal,
    sub,
    width,
)
from opskit.kernels.record import kernel, loops


@inlined
def _step(x_bits: Number, y_bits: Number, x: Number, y: Number) -> Number:
    """The signed bits of `x`'s neighbour toward `y`, or else `y`'s if they are equal."""
    start = select(x == 0, like(x_bits, y_bits & lowest(y_bits)), x_bits)
    up = like(start, (start >> (width(start) - 1)) | 1)
    return select(x < y, add(start, up), select(x > y, sub(start, up), y_bits))


@inlined
def _overflows(x: Number, y: Number, result: Number) -> Number:
    return error_flag(OVERFLOW, isinf(result) & isfinite(x))


@inlined
def _underflows(x: Number, y: Number, result: Number) -> bool:
    return (fabs(result) < smallest_normal(x)) & (x != y)


@kernel("nextafter", loops("xx->x", "fd"), errors=_overflows, underflow=_underflows, cost=4)
def nextafter(x: Number, y: Number) -> Number:
    return select(isnan(x) | isnan(y), x + y, from_bits(x, _step(bits(x), bits(y), x, y)))


@inlined
def _half_overflows(x: Number, y: Number, result: Number) -> Number:
    return _overflows(widen(x), widen(y), widen(result))


@kernel(
    "nextafter", ("ee->e",), corrects_numpy=True, errors=_half_overflows, raw_halves=True, cost=4
)
def half_nextafter(x: Number, y: Number) -> Number:
    a, b = widen(x), widen(y)
    moved = _step(bits(x), bits(y), a, b)  # from 0.0 to -0.0, NumPy 2.4 wrongly gives x
    return select(isnan(a) | isnan(b), np.uint16(QUIET_NAN), moved)


@inlined
def _spacing_overflows(x: Number, gap: Number) -> Number:
    return _overflows(x, x, gap)


@inlined
def _spacing_underflows(x: Number, gap: Number) -> bool:
    return (fabs(x + gap) < smallest_normal(x)) & (x != 0)


@kernel(
    "spacing", loops("x->x", "fd"), errors=_spacing_overflows, underflow=_spacing_underflows, cost=2
)
def spacing(x: Number) -> Number:
    """The step away from zero, and upward from both zeros."""
    x = select(x != 0, x, 0)
    return from_bits(x, add(bits(x), 1)) - x


@inlined
def _half_spacing_errors(x: Number, gap: Number) -> Number:
    return _half_overflows(x, x, gap) | error_flag(INVALID, ~isfinite(widen(x)))


@kernel("spacing", ("e->e",), errors=_half_spacing_errors, raw_halves=True, cost=2)
def half_spacing(x: Number) -> Number:
    """For float16 alone, NumPy steps upward from a negative number too."""
    gap = widen(half_nextafter(x, np.uint16(INFINITY))) - widen(x)
    return select(isfinite(widen(x)), narrow(gap), QUIET_NAN)

"""Conversions of float16, which kernels carry as uint16 because Numba has no such type."""

import numpy as np

from opskit.kernels.errors import OVERFLOW, error_flag
from opskit.kernels.primitives import (
    Number,
    add,
    bits,
    fabs,
    from_bits,
    has_half_instructions,
    inlined,
    isfinite,
    isnan,
    mul,
    native_narrow,
    native_widen,
    select,
    signbit,
    sub,
)
from opskit.kernels.record import kernel

SIGN, INFINITY, QUIET_NAN = 0x8000, 0x7C00, 0x7E00
SMALLEST_NORMAL = 2.0**-14
REBIAS = (127 - 15) << 23  # between the two formats' exponent fields


@kernel("widen", ("e->f",), raw_halves=True)
def widen(half: Number) -> Number:
    if has_half_instructions():
        return native_widen(half)
    magnitude = np.int32(half & ~SIGN)
    subnormal = mul(np.float32(magnitude), 2.0**-24)
    normal = from_bits(
        subnormal, (magnitude << 13) + select(magnitude >= INFINITY, 2 * REBIAS, REBIAS)
    )
    value = select(magnitude < 0x400, subnormal, normal)
    return select(half >= SIGN, -value, value)


@inlined
def is_finite_half(half: Number) -> bool:
    return half & INFINITY != INFINITY


@inlined
def _overflows(x: Number, half: Number) -> Number:
    return error_flag(OVERFLOW, (half & ~SIGN == INFINITY) & isfinite(x))


@inlined
def _underflows(x: Number, half: Number) -> bool:
    # NumPy's own conversion judges tininess before rounding.
    return (fabs(x) < SMALLEST_NORMAL) & (widen(half) != x)


@kernel("narrow", ("f->e",), errors=_overflows, underflow=_underflows, raw_halves=True)
def narrow(x: Number) -> Number:
    if has_half_instructions():
        return native_narrow(x)
    magnitude = fabs(x)
    subnormal = sub(bits(add(magnitude, 0.5)), bits(np.float32(0.5)))  # the ULP of 0.5 is 2**-24
    to_even = 0xFFF + ((bits(magnitude) >> 13) & 1)
    half = select(
        magnitude < SMALLEST_NORMAL, subnormal, (bits(magnitude) - REBIAS + to_even) >> 13
    )
    half = select(magnitude < 65520, half, select(isnan(x), QUIET_NAN, INFINITY))
    return np.uint16(half | select(signbit(x), SIGN, 0))


@kernel("narrow", ("d->e",), errors=_overflows, underflow=_underflows, raw_halves=True)
def narrow_double(x: Number) -> Number:
    # Rounding to odd first: a float32 that lands on a tie would be rounded twice.
    dropped = (1 << 29) - 1
    odd = (bits(x) & ~dropped) | select(bits(x) & dropped != 0, dropped + 1, 0)
    return narrow(np.float32(from_bits(x, odd)))

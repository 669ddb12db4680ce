"""Exponent scaling: splitting a power of two off a float, and multiplying by one.

Exponents are held as floats, because AVX2 has no SIMD conversion between int64 and float64.
"""

import numpy as np

from opskit.kernels.precision import at_least, at_most, by_dtype
from opskit.kernels.primitives import (
    Number,
    add,
    bits,
    exponent_bias,
    fraction_bits,
    from_bits,
    highest,
    inlined,
    like,
    mul,
    select,
    smallest_normal,
    sub,
)

ROUNDER = (1.5 * 2**23, 1.5 * 2**52)  # its ULP is 1, so adding it leaves an integer in the low bits
LIFT = (2.0**64, 2.0**128)  # scales a subnormal, and the error of its product, into normal range
LIFT_EXPONENT = (64.0, 128.0)
ROOT_HALF = 0.5**0.5


@inlined
def low_bits(whole: Number, offset: int) -> Number:
    """An integer whose low bits are those of `whole + offset`, for a float with no fraction."""
    return bits(whole + add(by_dtype(whole, ROUNDER), offset))


@inlined
def power_of_two(k: Number, offset: int) -> Number:
    """`2**(k + offset)`, which must be a normal number."""
    return from_bits(k, low_bits(k, exponent_bias(k) + offset) << fraction_bits(k))


@inlined
def scale(x: Number, k: Number) -> Number:
    """`x * 2**k` in two steps, so `k` may reach twice the normal exponents."""
    both = low_bits(k, 2 * exponent_bias(k))
    first = like(both, both >> 1)
    half_way = mul(x, from_bits(x, first << fraction_bits(x)))
    return mul(half_way, from_bits(x, sub(both, first) << fraction_bits(x)))


@inlined
def unit_near(magnitude: Number) -> tuple[Number, Number]:
    """A power of two near `magnitude` and its inverse, both normal. The ratio is safe to square."""
    invertible = at_most(
        at_least(magnitude, smallest_normal(magnitude)), mul(highest(magnitude), 0.5)
    )
    field, one = bits(invertible) & bits(like(magnitude, np.inf)), bits(like(magnitude, 1))
    return from_bits(magnitude, field), from_bits(magnitude, add(one, sub(one, field)))


@inlined
def split_normal(x: Number) -> tuple[Number, Number]:
    """`k` and `m` between sqrt(1/2) and sqrt(2), such that a positive normal `x` is `m * 2**k`."""
    places, least, rounder = fraction_bits(x), bits(like(x, ROOT_HALF)), by_dtype(x, ROUNDER)
    shifted = add(bits(x), sub(bits(like(x, 1)), least))
    field = (shifted >> places) & (2 * exponent_bias(x) + 1)
    k = from_bits(x, field | bits(rounder)) - add(rounder, exponent_bias(x))
    return k, from_bits(x, add(least, shifted & ((1 << places) - 1)))


@inlined
def split(x: Number) -> tuple[Number, Number]:
    """As `split_normal`, for subnormals too."""
    tiny = x < smallest_normal(x)
    k, m = split_normal(select(tiny, mul(x, by_dtype(x, LIFT)), x))
    return select(tiny, k - by_dtype(x, LIFT_EXPONENT), k), m

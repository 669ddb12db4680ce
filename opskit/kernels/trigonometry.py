"""Sine, cosine and tangent of `x = k pi/2 + r`, where `r` is a pair and `|r| <= pi/4`.

The fast path subtracts pi/2 in three parts (Cody-Waite reduction). The slow path, for huge angles,
multiplies by just those digits of 2/pi that matter (Payne-Hanek reduction).
"""

import numpy as np

from opskit.kernels.coefficients import COS, HALF_PI, SIN, TWO_OVER_PI_BANDS, TWO_OVER_PI_DIGITS
from opskit.kernels.errors import INVALID, error_flag
from opskit.kernels.exponent_scaling import low_bits
from opskit.kernels.exponentials import UNARY
from opskit.kernels.precision import by_dtype, fast_two_sum, pair_quotient, two_product
from opskit.kernels.primitives import (
    Number,
    add,
    bits,
    fabs,
    fma,
    from_bits,
    horner,
    inlined,
    isfinite,
    isinf,
    like,
    lowest,
    mul,
    mul_high,
    out_of_line,
    rint,
    select,
    smallest_normal,
    sub,
    width,
)
from opskit.kernels.record import kernel, loops

Angle = tuple[Number, Number, Number]  # an integer with k's low bits, and r as a pair

FAST_PATH_LIMIT = (2.0**17, 2.0**40)
DIGITS = tuple(map(np.uint64, TWO_OVER_PI_DIGITS))


@inlined
def is_moderate(x: Number) -> bool:
    return ~((fabs(x) > by_dtype(x, FAST_PATH_LIMIT)) & isfinite(x))


@inlined
def reduce_moderate(x: Number) -> Angle:
    """Cody-Waite reduction of `|x|`."""
    first, second, third = by_dtype(x, HALF_PI)
    k = rint(mul(fabs(x), 2 / np.pi))
    rough = fma(k, -first, fabs(x))  # exact
    r = rough - mul(k, second)
    return low_bits(k, 0), r, fma(k, -third, fma(k, -second, rough - r))


@inlined
def _digits_at(position: int) -> Number:
    """The 64 bits of `DIGITS` that start `position` bits from the top."""
    index, offset = position >> 6, np.uint64(position & 63)
    return (DIGITS[index] << offset) | (
        (DIGITS[index + 1] >> np.uint64(1)) >> (offset ^ np.uint64(63))
    )


@out_of_line
def _quadrants_of_float64(magnitude: Number) -> Angle:
    """No float64 is within 2**-62 of a multiple of pi/2, so 126 fraction bits are enough."""
    pattern = bits(magnitude)
    significand = np.uint64((pattern & (2**52 - 1)) | 2**52)
    position = (pattern >> 52) - 1075 + 62  # earlier digits only add whole turns
    first, second, third = (
        _digits_at(position),
        _digits_at(position + 64),
        _digits_at(position + 128),
    )
    carried = mul_high(significand, third)
    bottom = add(mul(significand, second), carried)
    top = bits(add(add(mul(significand, first), mul_high(significand, second)), bottom < carried))

    # Two bits of quadrant, and a signed fraction in three pieces that floats hold exactly.
    coarse = mul(np.float64(mul(top, 4) >> 22), 2.0**-42)
    middle = mul(np.float64((top & (2**20 - 1)) << 22 | bits(bottom >> np.uint64(42))), 2.0**-84)
    fine = mul(np.float64(bits(bottom) & (2**42 - 1)), 2.0**-126)
    part, part_low = fast_two_sum(coarse, middle)
    part, part_low = fast_two_sum(part, part_low + fine)
    return add(top, 2**61) >> 62, part, part_low


@inlined
def _quadrants_of_float32(magnitude: Number) -> Angle:
    """No float32 is within 2**-30 of a multiple of pi/2, so float64 suffices and allows SIMD."""
    _, high, low = TWO_OVER_PI_BANDS[0]
    for start, band_high, band_low in TWO_OVER_PI_BANDS[1:]:
        high, low = (
            select(magnitude < start, high, band_high),
            select(magnitude < start, low, band_low),
        )
    whole = rint(mul(magnitude, high))
    rough = fma(magnitude, high, -whole)  # exact
    part = fma(magnitude, low, rough)
    return low_bits(whole + rint(part), 0), part - rint(part), fma(magnitude, low, rough - part)


@inlined
def reduce_huge(x: Number) -> Angle:
    """Payne-Hanek reduction of `|x|`, from the integer and fractional parts of `|x| / (pi/2)`."""
    magnitude = np.float64(fabs(x))
    k, part, part_low = (
        _quadrants_of_float32(magnitude) if width(x) == 32 else _quadrants_of_float64(magnitude)
    )
    half_pi, half_pi_low, _ = by_dtype(part, HALF_PI)
    high, low = two_product(part, half_pi)
    low = fma(part, half_pi_low, fma(part_low, half_pi, low))
    r = like(x, high + low)
    return like(bits(x), k), r, like(x, (high - r) + low)


@inlined
def _sine_and_cosine(r: Number, r_low: Number) -> tuple[Number, Number, Number]:
    """`sin(r) - r`, and `cos(r)` in two parts."""
    z, half = mul(r, r), mul(r, -0.5)
    parabola = fma(half, r, 1)
    lost = fma(-r, r_low, fma(half, r, sub(like(r, 1), parabola)))
    beyond_r = fma(mul(r, z), horner(z, by_dtype(z, SIN)), mul(r_low, parabola))
    return beyond_r, parabola, fma(mul(z, z), horner(z, by_dtype(z, COS)), lost)


@inlined
def _flipped(x: Number, pattern: Number) -> Number:
    """`x`, negated if the integer `pattern` is negative."""
    return from_bits(x, bits(x) ^ (pattern & lowest(pattern)))


@inlined
def _sine(k: Number, r: Number, r_low: Number) -> Number:
    beyond_r, parabola, beyond_parabola = _sine_and_cosine(r, r_low)
    magnitude = select(k & 1 != 0, parabola + beyond_parabola, r + beyond_r)
    return _flipped(magnitude, like(k, k << (width(k) - 2)))


@inlined
def sine(x: Number, angle: Angle) -> Number:
    k, r, r_low = angle
    return _flipped(_sine(k, r, r_low), bits(x))


@inlined
def cosine(angle: Angle) -> Number:
    k, r, r_low = angle
    return _sine(add(k, 1), r, r_low)


@inlined
def _tangent(x: Number, angle: Angle) -> Number:
    k, r, r_low = angle
    beyond_r, parabola, beyond_parabola = _sine_and_cosine(r, r_low)
    s, s_low = fast_two_sum(r, beyond_r)
    c, c_low = fast_two_sum(parabola, beyond_parabola)
    odd = k & 1 != 0
    high, low = pair_quotient(
        select(odd, c, s), select(odd, c_low, s_low), select(odd, s, c), select(odd, s_low, c_low)
    )
    return _flipped(high + low, like(k, bits(x) ^ (k << (width(k) - 1))))


@inlined
def _huge_sin(x: Number) -> Number:
    return sine(x, reduce_huge(x))


@inlined
def _huge_cos(x: Number) -> Number:
    return cosine(reduce_huge(x))


@inlined
def _huge_tan(x: Number) -> Number:
    return _tangent(x, reduce_huge(x))


@inlined
def _errors(x: Number, result: Number) -> Number:
    return error_flag(INVALID, isinf(x))


@inlined
def _underflows(x: Number, result: Number) -> bool:
    return (fabs(x) < smallest_normal(x)) & (x != 0)


_PERIODIC = {"precondition": is_moderate, "errors": _errors, "ulp": 1, "domain": ((-100, 100),)}


@kernel("sin", ("d->d",), slow_path=_huge_sin, underflow=_underflows, cost=17, **_PERIODIC)
@kernel(
    "sin", loops("x->x", "ef"), slow_path=_huge_sin, underflow=_underflows, cost=0.6, **_PERIODIC
)
def sin(x: Number) -> Number:
    return sine(x, reduce_moderate(x))


@kernel("cos", ("d->d",), slow_path=_huge_cos, cost=17, **_PERIODIC)
@kernel("cos", loops("x->x", "ef"), slow_path=_huge_cos, cost=0.6, **_PERIODIC)
def cos(x: Number) -> Number:
    return cosine(reduce_moderate(x))


@kernel("tan", UNARY, slow_path=_huge_tan, cost=1.2, **_PERIODIC)
def tan(x: Number) -> Number:
    return _tangent(x, reduce_moderate(x))

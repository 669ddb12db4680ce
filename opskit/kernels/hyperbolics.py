"""Hyperbolic functions, from the reduced exponential, and their inverses, from `log1p`."""

import numpy as np

from opskit.kernels.coefficients import COSH, LN2, LOG2_E, SINH, TANH
from opskit.kernels.errors import DIVIDE, INVALID, error_flag, fresh_infinity
from opskit.kernels.exponent_scaling import power_of_two
from opskit.kernels.exponentials import UNARY, reduce_by_ln2
from opskit.kernels.logarithms import log1p_of_pair
from opskit.kernels.precision import (
    at_most,
    by_dtype,
    fast_two_sum,
    pair_quotient,
    pair_root,
    two_product,
    two_sum,
)
from opskit.kernels.primitives import (
    Number,
    add,
    copysign,
    div,
    fabs,
    fma,
    fraction_bits,
    horner,
    inlined,
    like,
    mul,
    rint,
    select,
    sub,
)
from opskit.kernels.record import kernel

OVERFLOWED = (89.6, 710.6)  # sinh and cosh are infinite, and k - 2 is still in range
TANH_END = (9.3, 19.4)  # where the polynomial, which overshoots, reaches 1
HUGE = 2.0**60  # its square is finite, and adding 1 to it changes nothing


@inlined
def _half_sum(magnitude: Number, sign: float) -> Number:
    """`(exp(magnitude) + sign exp(-magnitude)) / 2`.

    With `w = sign 4**-k`, that is `2**(k - 1) ((1 + w) cosh(r) + (1 - w) sinh(r))`.
    """
    k, r, r_low = reduce_by_ln2(at_most(magnitude, by_dtype(magnitude, OVERFLOWED)))
    z = mul(r, r)  # the polynomials come first, while there are registers to spare
    beyond_one = mul(z, horner(z, by_dtype(z, COSH)))
    beyond_r = fma(mul(r, z), horner(z, by_dtype(z, SINH)), r_low)
    w = power_of_two(mul(at_most(k, 50), -2), 0)
    kept = sub(add(w, 1), 1)  # so that both factors are exact
    even, odd = fma(kept, sign, 1), fma(kept, -sign, 1)
    high = fma(odd, r, even)
    low = fma(w - kept, fma(r, -sign, sign), fma(odd, r, even - high))
    total = high + fma(even, beyond_one, fma(odd, beyond_r, low))
    return mul(total + total, power_of_two(k, -2))


@kernel("sinh", UNARY, errors=fresh_infinity, ulp=1, cost=1, domain=((-10, 10),))
def sinh(x: Number) -> Number:
    return copysign(_half_sum(fabs(x), -1.0), x)


@kernel("cosh", UNARY, errors=fresh_infinity, ulp=1, cost=0.8, domain=((-10, 10),))
def cosh(x: Number) -> Number:
    return _half_sum(fabs(x), 1.0)


@kernel("tanh", UNARY, ulp=1, cost=1.3, domain=((-5, 5),))
def tanh(x: Number) -> Number:
    """The addition formula for `x = k log(2) / 2 + r`, where `tanh(x - r)` is `below / above`.

    `k` is rounded a little down, and stops at the precision, so that `below`, `above` and the
    differences from them are exact. A larger `r` then decides only the last two bits.
    """
    magnitude, (ln2, ln2_low) = at_most(fabs(x), by_dtype(x, TANH_END)), by_dtype(x, LN2)
    k = at_most(rint(fma(magnitude, mul(by_dtype(x, LOG2_E)[0], 2), -0.03)), fraction_bits(x))
    r, unit = fma(k, mul(ln2, -0.5), magnitude), power_of_two(-k, 0)
    z = mul(r, r)
    beyond_r = fma(mul(r, z), horner(z, by_dtype(z, TANH)), mul(k, mul(ln2_low, -0.5)))
    below, above = sub(like(x, 1), unit), add(unit, 1)
    top, bottom = fma(above, r, below), fma(below, r, above)
    top_low = fma(above, beyond_r, fma(above, r, below - top))
    bottom_low = fma(below, beyond_r, fma(below, r, above - bottom))
    inverse = div(like(x, 1), bottom + bottom_low)
    ratio = mul(top + top_low, inverse)
    rest = fma(-ratio, bottom, top) + fma(-ratio, bottom_low, top_low)
    return copysign(fma(rest, inverse, ratio), x)


@inlined
def _log1p_or_doubled(magnitude: Number, excess: Number, excess_low: Number) -> Number:
    """`log1p(excess)`, or `log(2 |x|)` for a huge `x`, whose square may have overflowed."""
    huge = magnitude > HUGE
    result = log1p_of_pair(
        select(huge, magnitude, excess),
        select(huge, like(magnitude, 0), excess_low),
        like(magnitude, huge),
    )
    return select(magnitude < np.inf, result, magnitude)


@kernel("arcsinh", UNARY, ulp=1, cost=1.8, domain=((-10, 10),))
def arcsinh(x: Number) -> Number:
    """`log1p(x + (sqrt(x**2 + 1) - 1))`."""
    magnitude = fabs(x)
    square, square_low = two_product(x, x)
    total, total_low = two_sum(square, like(x, 1))
    root, root_low = pair_root(total, total_low + square_low)
    excess, excess_low = fast_two_sum(magnitude, sub(root, 1))
    return copysign(_log1p_or_doubled(magnitude, excess, excess_low + root_low), x)


@inlined
def _arccosh_errors(x: Number, result: Number) -> Number:
    return error_flag(INVALID, x < 1)


@kernel("arccosh", UNARY, errors=_arccosh_errors, ulp=1, cost=1.9, domain=((1, 20),))
def arccosh(x: Number) -> Number:
    """`log1p(sqrt(x**2 - 1) + (x - 1))`."""
    square, square_low = two_product(x, x)
    root, root_low = pair_root(sub(square, 1), square_low)
    excess, excess_low = fast_two_sum(root, sub(x, 1))
    return select(x < 1, like(x, np.nan), _log1p_or_doubled(x, excess, excess_low + root_low))


@inlined
def _arctanh_errors(x: Number, result: Number) -> Number:
    return error_flag(DIVIDE, fabs(x) == 1) | error_flag(INVALID, fabs(x) > 1)


@kernel("arctanh", UNARY, errors=_arctanh_errors, ulp=1, cost=1.3, domain=((-1, 1),))
def arctanh(x: Number) -> Number:
    """`log1p(2 x / (1 - x)) / 2`."""
    magnitude, minus_zero = fabs(x), like(x, -0.0)
    gap, gap_low = fast_two_sum(like(x, 1), -magnitude)
    excess, excess_low = pair_quotient(magnitude + magnitude, minus_zero, gap, gap_low)
    inside = mul(log1p_of_pair(excess, excess_low, minus_zero), 0.5)
    return copysign(
        select(magnitude < 1, inside, select(magnitude == 1, like(x, np.inf), np.nan)), x
    )

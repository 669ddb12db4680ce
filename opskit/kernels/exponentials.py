"""Exponentials: `exp(x) = 2**k exp(r)`, where `r = x - k log(2)` and `|r| <= log(2) / 2`."""

import numpy as np

from opskit.kernels.coefficients import EXP, EXP2, EXPM1, LN2, LOG2_E
from opskit.kernels.errors import OVERFLOW, error_flag
from opskit.kernels.exponent_scaling import power_of_two, scale
from opskit.kernels.precision import Pair, at_least, at_most, by_dtype, fast_two_sum
from opskit.kernels.primitives import (
    Number,
    add,
    copysign,
    div,
    fabs,
    fma,
    horner,
    inlined,
    isfinite,
    like,
    mul,
    rint,
    select,
    smallest_normal,
)
from opskit.kernels.record import FLOATS, describe, kernel, loops

UNARY = loops("x->x", FLOATS)
SATURATED = (110.0, 750.0)  # beyond these, exp is 0 or infinite
SATURATED_EXPONENT = (160.0, 1080.0)
OVERFLOWED = (89.0, 710.0)  # exp is infinite, and k just out of range
NEGLIGIBLE = (20.0, 40.0)  # 1 - exp(-x) rounds to 1


@inlined
def _overflows(x: Number, result: Number) -> Number:
    """`fresh_infinity` in fewer steps, for a function that overflows only upward."""
    return error_flag(OVERFLOW, (result == np.inf) & (x < np.inf))


@inlined
def _underflows(x: Number, result: Number) -> bool:
    return (result < smallest_normal(x)) & isfinite(x)


@inlined
def reduce_by_ln2(x: Number) -> tuple[Number, Number, Number]:
    """Range reduction: `k`, and then `r` as a pair."""
    ln2, ln2_low = by_dtype(x, LN2)
    k = rint(mul(x, by_dtype(x, LOG2_E)[0]))
    rough = fma(k, -ln2, x)  # exact
    r = fma(k, -ln2_low, rough)
    return k, r, fma(k, -ln2_low, rough - r)


@inlined
def reduce_pair_by_ln2(x: Number, x_low: Number) -> tuple[Number, Number, Number]:
    """As `reduce_by_ln2`. `x_low` may be as large as 2**-12."""
    ln2, ln2_low = by_dtype(x, LN2)
    k = rint(mul(x, by_dtype(x, LOG2_E)[0]))
    r, r_low = fast_two_sum(fma(k, -ln2, x), fma(k, -ln2_low, x_low))
    return k, r, r_low


@inlined
def exp_near_zero(r: Number) -> Number:
    return fma(fma(horner(r, by_dtype(r, EXP)), r, 1), r, 1)


@inlined
def exp2_near_zero(r: Number) -> Number:
    return fma(horner(r, by_dtype(r, EXP2)), r, 1)


@inlined
def plus_expm1(start: Number, r: Number, r_low: Number) -> Pair:
    """`start + expm1(r)`, where `start` is 0 or larger than `r`. The low part may reach 0.07."""
    cubic = fma(mul(r, r), mul(r, horner(r, by_dtype(r, EXPM1))), fma(r_low, r, r_low))
    high, low = fast_two_sum(start, r)
    return high, fma(mul(r, 0.5), r, cubic + low)


@kernel(
    "exp", UNARY, errors=_overflows, underflow=_underflows, ulp=1, cost=0.7, domain=((-20, 20),)
)
def exp(x: Number) -> Number:
    limit = by_dtype(x, SATURATED)
    k, r, _ = reduce_by_ln2(at_most(at_least(x, -limit), limit))
    return scale(exp_near_zero(r), k)


@inlined
def _exp2_underflows(x: Number, result: Number) -> bool:
    return _underflows(x, result) & ((rint(x) != x) | (result == 0))


@kernel(
    "exp2",
    UNARY,
    errors=_overflows,
    underflow=_exp2_underflows,
    ulp=1,
    cost=0.6,
    domain=((-20, 20),),
)
def exp2(x: Number) -> Number:
    limit = by_dtype(x, SATURATED_EXPONENT)
    x = at_most(at_least(x, -limit), limit)
    k = rint(x)
    return scale(exp2_near_zero(x - k), k)


@kernel("expm1", UNARY, errors=_overflows, ulp=1, cost=0.9, domain=((-5, 5),))
def expm1(x: Number) -> Number:
    """`2**k (1 - 2**-k + expm1(r))`."""
    least, most = -by_dtype(x, NEGLIGIBLE), by_dtype(x, OVERFLOWED)
    k, r, r_low = reduce_by_ln2(at_most(at_least(x, least), most))
    start, start_low = fast_two_sum(like(x, 1), -power_of_two(-at_most(k, 100), 0))
    high, low = plus_expm1(start, r, r_low)
    total = high + (low + start_low)
    return copysign(mul(total + total, power_of_two(k, -1)), x)


@describe("expit", special="The logistic function `1 / (1 + exp(-x))`.")
@kernel("expit", loops("x->x", "fd"), ulp=4, cost=7, domain=((-10, 10),))
def expit(x: Number) -> Number:
    small = exp(-fabs(x))
    return div(select(x < 0, small, 1), add(small, 1))

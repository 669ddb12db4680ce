"""The error function, its complement and the normal distribution function."""

from opskit.kernels.coefficients import ERF_FAR, ERF_NEAR, ERFC, NDTR
from opskit.kernels.exponent_scaling import power_of_two, scale
from opskit.kernels.exponentials import exp2_near_zero, exp_near_zero, reduce_pair_by_ln2
from opskit.kernels.precision import at_most, exact_product, matching
from opskit.kernels.primitives import (
    Number,
    add,
    copysign,
    div,
    fabs,
    fma,
    horner,
    inlined,
    like,
    mul,
    rint,
    select,
    sub,
)
from opskit.kernels.record import describe, kernel, loops

LOOPS = loops("x->x", "fd")
ERF_SEAM = 0.875
# Where each fit ends: erf has rounded to 1, and the two tails to 0.
ERF_END, ERFC_END, NDTR_END = (4.0, 6.0), (10.5, 27.5), (14.5, 39.0)


@describe("erf", special="The error function.")
@kernel("erf", LOOPS, ulp=1, cost=20, domain=((-4, 4),))
def erf(x: Number) -> Number:
    size = at_most(fabs(x), matching(x, ERF_END))
    near = fma(size, horner(mul(size, size), matching(x, ERF_NEAR)), size)
    exponent = horner(sub(size, ERF_SEAM), matching(x, ERF_FAR))
    k = rint(exponent)
    far = fma(-exp2_near_zero(exponent - k), power_of_two(k, -2), 1)
    return copysign(select(size < ERF_SEAM, near, far), x)


@inlined
def _tail(size: Number, rate: float, pivot: int, series: Number, divisor: Number) -> Number:
    """`exp(-rate size**2) (1 + t series(t - 1/2)) / divisor`, for `t = size / (size + pivot)`."""
    t = div(size, add(size, pivot))
    square, square_low = exact_product(size, mul(size, -rate))
    k, r, _ = reduce_pair_by_ln2(square, square_low)
    bell = exp_near_zero(r)
    return scale(div(fma(mul(bell, t), horner(sub(t, 0.5), series), bell), divisor), k)


@describe("erfc", special="`1 - erf(x)`, accurate also where that is tiny.")
@kernel("erfc", LOOPS, ulp=4, cost=16, domain=((-4, 8),))
def erfc(x: Number) -> Number:
    size = at_most(fabs(x), matching(x, ERFC_END))
    tail = _tail(size, 1.0, 3, matching(x, ERFC), fma(size, 2, 1))
    return select(x < 0, sub(like(x, 2), tail), tail)


@describe("ndtr", special="The standard normal distribution function.")
@kernel("ndtr", LOOPS, ulp=4, cost=20, domain=((-8, 4),))
def ndtr(x: Number) -> Number:
    size = at_most(fabs(x), matching(x, NDTR_END))
    tail = _tail(size, 0.5, 4, matching(x, NDTR), fma(size, 3, 2))
    return select(x > 0, sub(like(x, 1), tail), tail)

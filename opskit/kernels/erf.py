"""The error function, its complement and the normal distribution function."""

from opskit.kernels.coefficients import ERF_FAR, ERF_NEAR, ERFC, NDTR
from opskit.kernels.exponent_scaling import power_of_two, scale
from opskit.kernels.exponentials import exp2_near_zero, exp_near_zero, reduce_pair_by_ln2
from opskit.kernels.precision import at_most, by_dtype, two_product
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
ERF_CROSSOVER = 0.875  # from the polynomial near zero to the one for the tail
# Where each polynomial's interval ends: erf has rounded to 1, and the two tails to 0.
ERF_END, ERFC_END, NDTR_END = (4.0, 6.0), (10.5, 27.5), (14.5, 39.0)


@describe("erf", special="The error function.", reference=lambda mp, x: mp.erf(x))
@kernel("erf", LOOPS, ulp=1, cost=20, domain=((-4, 4),))
def erf(x: Number) -> Number:
    magnitude = at_most(fabs(x), by_dtype(x, ERF_END))
    near = fma(magnitude, horner(mul(magnitude, magnitude), by_dtype(x, ERF_NEAR)), magnitude)
    exponent = horner(sub(magnitude, ERF_CROSSOVER), by_dtype(x, ERF_FAR))
    k = rint(exponent)
    far = fma(-exp2_near_zero(exponent - k), power_of_two(k, -2), 1)
    return copysign(select(magnitude < ERF_CROSSOVER, near, far), x)


@inlined
def _tail(magnitude: Number, rate: float, pivot: int, series: Number, divisor: Number) -> Number:
    """`exp(-rate x**2) (1 + t series(t - 1/2)) / divisor`, for `t = |x| / (|x| + pivot)`."""
    t = div(magnitude, add(magnitude, pivot))
    square, square_low = two_product(magnitude, mul(magnitude, -rate))
    k, r, _ = reduce_pair_by_ln2(square, square_low)
    bell = exp_near_zero(r)
    return scale(div(fma(mul(bell, t), horner(sub(t, 0.5), series), bell), divisor), k)


@describe(
    "erfc",
    special="`1 - erf(x)`, accurate also where that is tiny.",
    reference=lambda mp, x: mp.erfc(min(x, 40)),  # mpmath overflows on a huge x
)
@kernel("erfc", LOOPS, ulp=4, cost=16, domain=((-4, 8),))
def erfc(x: Number) -> Number:
    magnitude = at_most(fabs(x), by_dtype(x, ERFC_END))
    tail = _tail(magnitude, 1.0, 3, by_dtype(x, ERFC), fma(magnitude, 2, 1))
    return select(x < 0, sub(like(x, 2), tail), tail)


@describe(
    "ndtr",
    special="The standard normal distribution function.",
    reference=lambda mp, x: mp.ncdf(max(x, -40)),  # mpmath overflows on a huge x
)
@kernel("ndtr", LOOPS, ulp=4, cost=20, domain=((-8, 4),))
def ndtr(x: Number) -> Number:
    magnitude = at_most(fabs(x), by_dtype(x, NDTR_END))
    tail = _tail(magnitude, 0.5, 4, by_dtype(x, NDTR), fma(magnitude, 3, 2))
    return select(x > 0, sub(like(x, 1), tail), tail)

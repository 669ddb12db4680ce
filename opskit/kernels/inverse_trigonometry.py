"""Inverse trigonometric functions: a multiple of pi/4, plus a series in a number up to 1/2."""

from opskit.kernels.coefficients import ARCSIN, ARCTAN, SHORT_QUARTER_PI
from opskit.kernels.errors import INVALID, error_flag
from opskit.kernels.exponent_scaling import LIFT
from opskit.kernels.exponentials import UNARY
from opskit.kernels.precision import (
    Pair,
    at_least,
    at_most,
    by_dtype,
    fast_two_sum,
    max_and_min,
    pair_quotient,
    pair_root,
)
from opskit.kernels.primitives import (
    Number,
    add,
    copysign,
    fabs,
    fma,
    highest,
    horner,
    inlined,
    isfinite,
    isinf,
    like,
    mul,
    select,
    signbit,
    smallest_normal,
)
from opskit.kernels.record import FLOATS, kernel, loops


@inlined
def _plus_octants(octants: Number, angle: Number, angle_low: Number) -> Number:
    quarter_pi, quarter_pi_low = by_dtype(angle, SHORT_QUARTER_PI)
    high, low = fast_two_sum(mul(octants, quarter_pi), angle)
    return high + (fma(octants, quarter_pi_low, low) + angle_low)


@inlined
def _reduced_arcsin(magnitude: Number) -> Pair:
    """For `a = |x|`: `arcsin(a)` up to 1/2, and then `arccos(a) = 2 arcsin(sqrt((1 - a) / 2))`."""
    near = magnitude <= 0.5
    root, root_low = pair_root(fma(magnitude, -2, 2), like(magnitude, -0.0))
    z = select(near, mul(magnitude, magnitude), fma(magnitude, -0.5, 0.5))
    t = select(near, magnitude, root)
    return t, fma(mul(t, z), horner(z, by_dtype(z, ARCSIN)), select(near, like(z, 0), root_low))


@inlined
def _domain_errors(x: Number, result: Number) -> Number:
    return error_flag(INVALID, fabs(x) > 1)


@kernel("arcsin", UNARY, errors=_domain_errors, ulp=1, cost=1.1, domain=((-1, 1),))
def arcsin(x: Number) -> Number:
    angle, angle_low = _reduced_arcsin(fabs(x))
    return copysign(_plus_octants(select(fabs(x) <= 0.5, like(x, 0), -2), angle, angle_low), x)


@kernel("arccos", UNARY, errors=_domain_errors, ulp=1, cost=1, domain=((-1, 1),))
def arccos(x: Number) -> Number:
    angle, angle_low = _reduced_arcsin(fabs(x))
    octants = select(fabs(x) <= 0.5, copysign(like(x, 2), -x), select(x < 0, like(x, -4), 0))
    return fabs(_plus_octants(octants, angle, angle_low))


@inlined
def _plus_arctan(octants: Number, small: Number, large: Number) -> Number:
    """`octants pi/4 + arctan(small / large)`. Above a ratio of 1/2, rotate by -pi/4 first."""
    rotated = small + small > large
    bottom, bottom_low = fast_two_sum(large, select(rotated, small, 0))
    top = select(rotated, small - large, small)  # exact
    t, t_low = pair_quotient(top, like(top, -0.0), bottom, bottom_low)
    z = mul(t, t)
    beyond_t = fma(mul(t, z), horner(z, by_dtype(z, ARCTAN)), fma(-z, t_low, t_low))
    return _plus_octants(select(rotated, add(octants, 1), octants), t, beyond_t)


@kernel("arctan", UNARY, ulp=1, cost=0.9, domain=((-10, 10),))
def arctan(x: Number) -> Number:
    large, small = max_and_min(at_most(fabs(x), 2.0**60), like(x, 1))
    return copysign(_plus_arctan(select(fabs(x) > 1, like(x, -2), 0), small, large), x)


@inlined
def _underflows(y: Number, x: Number, result: Number) -> bool:
    return (fabs(result) < smallest_normal(x)) & (y != 0) & isfinite(x)


@kernel(
    "arctan2",
    loops("xx->x", FLOATS),
    underflow=_underflows,
    ulp=1,
    cost=1.9,
    domain=((-10, 10), (-10, 10)),
)
def arctan2(y: Number, x: Number) -> Number:
    large, small = max_and_min(fabs(y), fabs(x))
    # Scale both, so that no sum or reciprocal overflows and the quotient's remainder is exact.
    factor = select(large < 2.0**40, by_dtype(x, LIFT), 2.0**-4)
    ceiling = mul(highest(x), 0.125)
    small = at_most(mul(small, select(isinf(large), like(x, isinf(small)), factor)), ceiling)
    large = at_most(at_least(mul(large, factor), smallest_normal(x)), ceiling)
    steep = fabs(y) > fabs(x)
    octants = select(steep, copysign(like(x, 2), -x), select(signbit(x), like(x, -4), 0))
    return copysign(_plus_arctan(octants, small, large), y)

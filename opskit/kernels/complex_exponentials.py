"""The complex exponential and logarithm. Their bounds hold for each part on its own."""

import numpy as np

from opskit.kernels.errors import DIVIDE, INVALID, OVERFLOW, error_flag
from opskit.kernels.exponent_scaling import LIFT, LIFT_EXPONENT, scale, split
from opskit.kernels.exponentials import exp_near_zero, reduce_by_ln2
from opskit.kernels.inverse_trigonometry import arctan2
from opskit.kernels.logarithms import log1p_of_pair
from opskit.kernels.precision import at_least, at_most, by_dtype, max_and_min, two_product, two_sum
from opskit.kernels.primitives import (
    Number,
    copysign,
    fabs,
    inlined,
    isfinite,
    isinf,
    isnan,
    like,
    make_complex,
    mul,
    out_of_line,
    select,
    smallest_normal,
)
from opskit.kernels.record import COMPLEXES, kernel, loops
from opskit.kernels.trigonometry import (
    Angle,
    cosine,
    is_moderate,
    reduce_huge,
    reduce_moderate,
    sine,
)

LOOPS = loops("x->x", COMPLEXES)
SATURATED = (194.0, 1460.0)  # beyond these, exp times any nonzero sine is 0 or infinite


@inlined
def _from_polar(x: Number, y: Number, angle: Angle) -> Number:
    """`exp(x) (cos(y) + i sin(y))`. It is scaled last, since `exp(x)` alone may overflow."""
    limit = by_dtype(x, SATURATED)
    k, r, _ = reduce_by_ln2(at_most(at_least(x, -limit), limit))
    lifted = x > 0  # keeps the product with a subnormal sine from rounding early
    radius = mul(exp_near_zero(r), select(lifted, by_dtype(x, LIFT), 1))
    k = select(lifted, k - by_dtype(x, LIFT_EXPONENT), at_least(k, -limit))  # fits `scale`
    real, imag = scale(mul(radius, cosine(angle)), k), scale(mul(radius, sine(y, angle)), k)
    no_direction = isinf(x) & ~isfinite(y)  # only the modulus is known
    real = select(no_direction, at_least(x, 0), real)
    return make_complex(
        real, select((y == 0) | (no_direction & (x < 0)), copysign(like(y, 0), y), imag)
    )


@inlined
def _exp_precondition(z: Number) -> bool:
    return is_moderate(z.imag)


@out_of_line
def _huge_exp(z: Number) -> Number:
    return _from_polar(z.real, z.imag, reduce_huge(z.imag))


@inlined
def _exp_errors(z: Number, w: Number) -> Number:
    became_infinite = (isinf(w.real) | isinf(w.imag)) & isfinite(z.real)
    # As in the C library, an operand with a NaN in just one part is invalid too.
    invalid = isnan(w.imag) & ~(isnan(z.imag) & ~isfinite(z.real))
    return error_flag(OVERFLOW, became_infinite) | error_flag(INVALID, invalid)


@inlined
def _exp_underflows(z: Number, w: Number) -> bool:
    least = smallest_normal(z.real)
    return ((fabs(w.real) < least) | ((fabs(w.imag) < least) & (z.imag != 0))) & isfinite(z.real)


@kernel(
    "exp",
    LOOPS,
    precondition=_exp_precondition,
    slow_path=_huge_exp,
    errors=_exp_errors,
    underflow=_exp_underflows,
    ulp=3,
    cost=25,
    domain=((-10, 10),),
)
def exp(z: Number) -> Number:
    return _from_polar(z.real, z.imag, reduce_moderate(z.imag))


@inlined
def _log_errors(z: Number, w: Number) -> Number:
    return error_flag(DIVIDE, (z.real == 0) & (z.imag == 0))


@kernel("log", LOOPS, errors=_log_errors, ulp=2, cost=60, domain=((-10, 10),))
def log(z: Number) -> Number:
    """The real part is `log1p(a**2 + b**2 - 1) / 2`, summed exactly: near |z| = 1 it cancels."""
    large, small = max_and_min(fabs(z.real), fabs(z.imag))
    k, a = split(large)
    b = scale(small, -k)
    (aa, aa_low), (bb, bb_low) = two_product(a, a), two_product(b, b)
    shifted, first_error = two_sum(aa, like(a, -1))
    highs, second_error = two_sum(shifted, bb)
    lows, third_error = two_sum(aa_low, bb_low)
    total, fourth_error = two_sum(highs, lows)
    excess, excess_low = two_sum(total, (first_error + second_error) + (third_error + fourth_error))
    real = mul(log1p_of_pair(excess, excess_low, k + k), 0.5)
    real = select(large > 0, real, select(large + small == 0, like(a, -np.inf), np.nan))
    real = select(isinf(large) | isinf(small), like(a, np.inf), real)
    return make_complex(real, arctan2(z.imag, z.real))

"""The logarithm of the gamma function's magnitude.

From 1/2 to 3 it is a polynomial times its two roots, and above that Stirling's series. Smaller
arguments step up by `gamma(x) = gamma(x + 1) / x`. Negative ones take the slow path.
"""

import numpy as np

from opskit.kernels.coefficients import GAMMALN, SHORT_LN2, STIRLING
from opskit.kernels.exponent_scaling import split
from opskit.kernels.logarithms import log, log_of_parts
from opskit.kernels.precision import by_dtype, two_product
from opskit.kernels.primitives import (
    Number,
    add,
    div,
    fabs,
    fma,
    horner,
    inlined,
    isfinite,
    like,
    mul,
    out_of_line,
    rint,
    select,
    sub,
)
from opskit.kernels.record import describe, kernel, loops
from opskit.kernels.trigonometry import reduce_moderate, sine

STIRLING_FROM, CENTRE = 3.0, 1.25
HALF_LOG_TAU = 0.9189385332046728  # log(2 pi) / 2
REFLECTED_BELOW = -40.0  # nearer to zero, the terms of the reflection formula can cancel


@inlined
def stirling_error(inverse: Number) -> Number:
    """`gammaln(x) - (x - 1/2) log(x) + x - log(2 pi) / 2`, from `1 / x`, for `x` of 3 or more."""
    return mul(inverse, horner(mul(inverse, inverse), by_dtype(inverse, STIRLING)))


@inlined
def _between_roots(ratio: Number, from_one: Number, from_two: Number) -> Number:
    """`gammaln(y)`, from `(y - CENTRE) / (y + CENTRE)` and its distances from the roots."""
    series = horner(ratio, by_dtype(ratio, GAMMALN))
    return fma(mul(from_one, from_two), series, 0)  # the addend makes a zero positive


@inlined
def _not_negative(x: Number) -> Number:
    (k, m), (ln2, ln2_low) = split(x), by_dtype(x, SHORT_LN2)
    rest = fma(k, ln2_low, log_of_parts(like(x, 0), sub(m, 1)))  # log(x) = k ln2 + rest
    steps, is_small = x < 0.5, x < STIRLING_FROM
    y, from_one = select(steps, add(x, 1), x), select(steps, x, sub(x, 1))
    ratio = div(select(is_small, sub(y, CENTRE), 1), select(is_small, add(y, CENTRE), x))

    constant = add(stirling_error(ratio), HALF_LOG_TAU - 0.5)
    large = fma(sub(x, 0.5), fma(k, ln2, -1) + rest, constant)
    small = _between_roots(ratio, from_one, select(steps, sub(x, 1), sub(x, 2)))
    small = select(steps, fma(-k, ln2, small - rest), small)
    value = select(is_small, small, large)
    return select(x == 0, like(x, np.inf), select(isfinite(x), value, x))


@inlined
def _is_not_negative(x: Number) -> bool:
    return ~((x < 0) & isfinite(x))


@out_of_line
def _negative(given: Number) -> Number:
    """In float64, so that a float32 result keeps its digits near the roots."""
    x = np.float64(given)
    fraction = x - rint(x)
    if fraction == 0:
        return like(given, np.inf)
    if x < REFLECTED_BELOW:
        angle = mul(fraction, np.pi)
        divisor = fabs(mul(x, sine(angle, reduce_moderate(angle))))
        return like(given, log(div(np.pi, divisor)) - _not_negative(-x))
    product, product_low = fraction, 0.0
    while x < fraction:
        product, lost = two_product(product, x)
        product_low, x = fma(product_low, x, lost), x + 1.0
    y = fraction + 1.0
    shifted = _between_roots(div(y - CENTRE, y + CENTRE), fraction, fraction - 1.0)
    return like(given, (shifted - div(product_low, product)) - log(fabs(product)))


@describe(
    "gammaln",
    special="The logarithm of the absolute value of the gamma function.",
    reference=lambda mp, x: mp.loggamma(x).real,
    hard_points=(0.5, 1, 1.46, 2, 2.457, 2.748, 3, 3.144, 4, 15, 40),  # roots, poles and crossovers
    digests={"gammaln-f_f": "a2d08a6249457890c049", "gammaln-d_d": "de31bfaa93d192841ba3"},
)
@kernel(
    "gammaln",
    loops("x->x", "fd"),
    precondition=_is_not_negative,
    slow_path=_negative,
    ulp=4,
    cost=20,
    domain=((0, 30),),
)
def gammaln(x: Number) -> Number:
    return _not_negative(x)

"""The inverse of the normal distribution function.

For a tail of probability `q`, let `t = -2 log(2 q)`. The quantile is proportional to `t` near the
median and tends to `sqrt(t)` far out, so one rational function corrects `t / sqrt(t + 3/2)` over
the whole range. Seeded random numbers rest on its bits.
"""

import numpy as np

from opskit.kernels.coefficients import NDTRI_P, NDTRI_Q
from opskit.kernels.exponent_scaling import split
from opskit.kernels.logarithms import log_of_parts
from opskit.kernels.precision import by_dtype
from opskit.kernels.primitives import (
    Number,
    add,
    copysign,
    div,
    fma,
    horner,
    inlined,
    like,
    mul,
    select,
    sqrt,
    sub,
)
from opskit.kernels.record import describe, kernel, loops


@inlined
def tail_quantile(k: Number, m: Number) -> Number:
    """`ndtri(m * 2**k)` but for its sign, up to the median."""
    t = mul(log_of_parts(add(k, 1), sub(m, 1)), -2)
    s = sqrt(add(t, 1.5))
    below = horner(s, by_dtype(s, NDTRI_Q))
    return div(mul(t, below), fma(s, below, horner(s, by_dtype(s, NDTRI_P))))


def _true_value(mp: Number, p: Number) -> Number:
    """Newton's method on the logarithm, since `erfinv(2 p - 1)` would lose a tiny `p`."""
    q = min(p, 1 - p)
    z = -mp.sqrt(-2 * mp.log(2 * q))
    for _ in range(8 if z else 0):
        z -= mp.log((tail := mp.ncdf(z)) / q) * tail / mp.npdf(z)
    return z if p < 0.5 else -z


@describe(
    "ndtri",
    special="The inverse of `ndtr`: the quantiles of the standard normal distribution.",
    reference=_true_value,
    hard_points=(0.5, 1, 0.125**0.5, 0.3085, 0.1587),  # the root, a pole, and steps of an exponent
    digests={"ndtri-f_f": "2cdb845f4edbc397f28b", "ndtri-d_d": "c30f4787598e13527c72"},
)
@kernel("ndtri", loops("x->x", "fd"), ulp=5, cost=15, domain=((0, 1),))
def ndtri(p: Number) -> Number:
    q = select(p < 0.5, p, sub(like(p, 1), p))
    magnitude = select(q > 0, tail_quantile(*split(q)), select(q == 0, like(p, np.inf), np.nan))
    return copysign(magnitude, sub(p, 0.5))

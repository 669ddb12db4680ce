"""The logit, `log(p / (1 - p))`, which is the inverse of `expit`.

That formula loses its digits near p = 1/2, where the logarithm is near 0. With `q = min(p, 1 - p)`,
the magnitude is instead `log1p((1 - 2 q) / q)`, with the numerator held exactly as a pair.
"""

import numpy as np

from opskit.kernels.exponent_scaling import LIFT, LIFT_EXPONENT
from opskit.kernels.logarithms import log1p_of_pair
from opskit.kernels.precision import by_dtype, fast_two_sum, pair_quotient
from opskit.kernels.primitives import Number, copysign, like, mul, select, smallest_normal, sub
from opskit.kernels.record import describe, kernel, loops


@describe(
    "logit",
    special="The log-odds `log(x / (1 - x))`, which is the inverse of `expit`.",
    reference=lambda mp, p: mp.log(p / (1 - p)),
    # Where the result cancels, a pole, where `log1p` changes its power of two, and the worst error.
    hard_points=(0.5, 1, 2**0.5 - 1, 2 - 2**0.5, 0.438),
    digests={"logit-f_f": "3d55b16ec90a52965c19", "logit-d_d": "52d7d3240e0171fab98b"},
)
@kernel("logit", loops("x->x", "fd"), ulp=1, cost=18, domain=((0, 1),))
def logit(p: Number) -> Number:
    q = select(p < 0.5, p, sub(like(p, 1), p))
    top, top_low = fast_two_sum(like(p, 1), mul(q, -2))
    # 1 / q overflows for a subnormal q, so scale it up and add the exponent to the logarithm.
    subnormal = q < smallest_normal(p)
    bottom = select(subnormal, mul(q, by_dtype(p, LIFT)), q)
    doublings = select(subnormal, by_dtype(p, LIFT_EXPONENT), 0)
    excess, excess_low = pair_quotient(top, top_low, bottom, like(p, -0.0))
    magnitude = log1p_of_pair(excess, excess_low, doublings)
    magnitude = select(q > 0, magnitude, select(q == 0, like(p, np.inf), np.nan))
    return copysign(magnitude, sub(p, 0.5))

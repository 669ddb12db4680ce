"""Turns random words into normal, exponential, gamma, beta and Student's variates.

They are part of stream format 1, so no number that this file gives may ever change.

A word `w` of `n` bits stands for `u = (w + 1/2) / 2**n`, which is never 0 or 1. A float would round
`u` near 1 and cut that tail short. So kernels take it `centred`: `u` below 1/2, and `u - 1` above.
"""

import numpy as np

from opskit.kernels.exponent_scaling import split_normal
from opskit.kernels.exponentials import exp, expm1
from opskit.kernels.logarithms import log1p_of_pair, log_of_parts
from opskit.kernels.ndtri import tail_quantile
from opskit.kernels.philox import TRIES, block, word_of_64
from opskit.kernels.precision import at_most
from opskit.kernels.primitives import (
    Number,
    add,
    bits,
    copysign,
    div,
    fabs,
    fma,
    horner,
    inlined,
    mul,
    out_of_line,
    select,
    sqrt,
    sub,
)
from opskit.kernels.record import kernel, loops
from opskit.kernels.trigonometry import reduce_moderate, sine

COARSE = 2**8  # a 32-bit word that is nearer than this to either end gets 64 more bits
NEARLY_NORMAL = 2.0**200  # degrees of freedom


@kernel("centred", ("Q->d",))
def centred(word: Number) -> Number:
    return fma(np.float64(bits(word)), 2.0**-64, 2.0**-65)


@inlined
def _is_fine(word: Number, element: Number, position: Number, key: Number) -> bool:
    return add(word, COARSE) >= np.uint32(2 * COARSE)


@out_of_line
def _refined(word: Number, element: Number, position: Number, key: Number) -> Number:
    more = centred(word_of_64(element, position, key))
    whole = np.float64(bits(word)) + select(more < 0, 1.0, 0)
    return np.float32(mul(whole + more, 2.0**-32))


@kernel("centred", ("IQQQ->f",), precondition=_is_fine, slow_path=_refined)
def single_centred(word: Number, element: Number, position: Number, key: Number) -> Number:
    return fma(np.float32(bits(word)), 2.0**-32, 2.0**-33)


@kernel("normal_variate", loops("x->x", "fd"), cost=10, long_chain=True)
def normal_variate(u: Number) -> Number:
    """`ndtri(u)`."""
    return copysign(tail_quantile(*split_normal(fabs(u))), -u)


@kernel("exponential_variate", loops("x->x", "fd"), cost=5, long_chain=True)
def exponential_variate(u: Number) -> Number:
    """`-log(u)`."""
    k, m = split_normal(select(u < 0, add(u, 1), u))
    return -log_of_parts(k, select(k == 0, u, sub(m, 1)))


@kernel("gamma_variate", ("dqQQQ->d",), tries=TRIES, cost=12)
def gamma_try(
    turn: int, shape: Number, series: Number, element: Number, position: Number, key: Number
) -> tuple[Number, bool]:
    """Marsaglia and Tsang (2000), for `shape + 1` if it is below 1. NaN and inf are accepted."""
    first, second = block(series + turn, element, position, key)
    d = shape + select(shape < 1, 2 / 3, -1 / 3)
    t = mul(normal_variate(centred(first)), div(1 / 3, sqrt(d)))
    # The test's terms cancel down to those that log1p's series has from t**4 on.
    is_small, square = fabs(t) < 2.0**-12, mul(t, t)
    rest = fma(-t, horner(t, (1.0, -1 / 2, 1 / 3)), log1p_of_pair(t, -0.0, -0.0))
    rest = select(is_small, mul(mul(square, square), fma(t, 1 / 5, -1 / 4)), rest)
    is_rejected = (t <= -1) | (mul(fabs(centred(second)), 2) > exp(mul(d, mul(rest, 3))))
    root = t + 1.0
    cube = select(is_small, fma(t, horner(t, (3.0, 3.0, 1.0)), 1), mul(root, mul(root, root)))
    return select(is_rejected, d, mul(d, cube)), ~is_rejected


@kernel("gamma_to_one", ("ddd->d",))
def gamma_to_one(variate: Number, exponential: Number, shape: Number) -> Number:
    """A variate of `shape + 1`, times `u**(1 / shape)`, is one of `shape`."""
    lowered = mul(variate, exp(div(-exponential, shape)))
    return select(shape < 1, lowered, select(shape == 1, exponential, variate))


@kernel("beta_variate", ("dd->d",))
def beta_variate(x: Number, y: Number) -> Number:
    """`x / (x + y)`, with a sum that cannot overflow."""
    scale = select(x > 2.0**512, 0.25, select(y > 2.0**512, 0.25, 1))
    return div(mul(x, scale), mul(x, scale) + mul(y, scale))


@kernel("beta_below_one", ("dddddd->d",))
def beta_below_one(
    x: Number, y: Number, x_exponential: Number, y_exponential: Number, a: Number, b: Number
) -> Number:
    """Both factors of `gamma_to_one` may underflow, so each is divided by the larger."""
    least = at_most(select(a < b, a, b), 1)
    from_x = select(a < 1, mul(x_exponential, div(least, a)), 0)
    from_y = select(b < 1, mul(y_exponential, div(least, b)), 0)
    factor = exp(-div(fabs(from_x - from_y), least))
    is_x_lower = from_x > from_y
    return beta_variate(
        select(is_x_lower, mul(x, factor), x), select(is_x_lower, y, mul(y, factor))
    )


@kernel("t_variate", ("ddd->d",), cost=20)
def t_variate(exponential: Number, u: Number, df: Number) -> Number:
    """Bailey's polar method (1994), `sin(pi u) sqrt(df expm1(2 w))`, kept from early overflow."""
    df, angle = at_most(df, NEARLY_NORMAL), mul(u, np.pi)
    w = div(exponential, df)
    radius = sqrt(mul(-df, expm1(mul(w, -2))))
    return mul(mul(sine(angle, reduce_moderate(angle)), radius), exp(w))

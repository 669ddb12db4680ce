"""Turns random words into Poisson and binomial variates.

They are part of stream format 1, so no number that this file gives may ever change.

A small mean takes inversion, and a large one Hormann's transformed rejection (BTRS, 1993).
Poisson's law is the binomial's limit, and takes the same hat. Each kernel gives 0 for the other's
means, so that a mixed array takes their sum.
"""

import numpy as np

from opskit.kernels.continuous_draws import centred
from opskit.kernels.exponentials import exp
from opskit.kernels.gammaln import HALF_LOG_TAU, stirling_error
from opskit.kernels.logarithms import log1p_of_pair
from opskit.kernels.philox import FIRST_RETRY, TRIES, block
from opskit.kernels.primitives import (
    Number,
    div,
    fabs,
    floor,
    fma,
    inlined,
    mul,
    select,
    sqrt,
    to_integer,
)
from opskit.kernels.record import kernel

LARGE_MEAN = 10.0
NEGLIGIBLE = 2.0**-60  # a probability; below a large mean, that of 48 is the last that may not be
INVERSES = tuple(1 / count for count in range(1, 49))
# `stirling_error` at 1 and 2, which its polynomial does not reach.
AT_ONE, AT_TWO = 1 - HALF_LOG_TAU, 2 - 1.5 * 0.6931471805599453 - HALF_LOG_TAU


@inlined
def _invert(u: Number, term: Number, n: Number, decline: Number, odds: Number) -> Number:
    """The first count whose distribution function exceeds `u`. `term` is the probability of 0.

    It has no early exit, so it vectorises, and LLVM hoists all but the comparisons for a scalar.
    """
    count, total = 0, term
    for k, inverse in enumerate(INVERSES):
        term = mul(term, mul(mul(n - mul(decline, k), odds), inverse))
        # Rounding may leave the sum short of 1, which must not lead to an impossible count.
        count = select(u >= select(term > NEGLIGIBLE, total, 1), k + 1, count)
        total += term
    return count


@kernel("small_poisson", ("dd->q",), cost=15, long_chain=True)
def small_poisson(u: Number, mean: Number) -> Number:
    mean = select(mean < LARGE_MEAN, mean, 0)
    return _invert(u, exp(-mean), mean, 0.0, 1.0)


@inlined
def _rarer(p: Number) -> Number:
    return select(p > 0.5, 1.0 - p, p)


@kernel("small_binomial", ("dqd->q",), cost=15, long_chain=True)
def small_binomial(u: Number, n: Number, p: Number) -> Number:
    trials, rate = np.float64(n), _rarer(p)
    is_small = mul(trials, rate) < LARGE_MEAN
    rate = select(is_small, rate, 0)
    none = exp(mul(trials, log1p_of_pair(-rate, -0.0, -0.0)))
    count = _invert(u, none, trials, 1.0, div(rate, 1.0 - rate))
    return select(is_small & (p > 0.5), n - count, count)


# A count is held as its offset from the mean's whole part, which is exact however large they are.


@inlined
def _propose(first: Number, second: Number, mean: Number, rate: Number) -> tuple[Number, Number]:
    """An offset, and what its probability over the mode's must exceed."""
    spread = sqrt(mul(mean, 1.0 - rate))
    b = fma(spread, 2.53, 1.15)
    a = fma(b, 0.0248, fma(rate, 0.01, -0.0873))
    u = centred(first)
    inverse = div(1.0, 0.5 - fabs(u))
    offset = floor(fma(fma(a + a, inverse, b), u, (mean - floor(mean)) + 0.5))
    height = mul(fma(spread, 2.83, div(mul(spread, 5.1), b)), mul(fabs(centred(second)), 2))
    return offset, div(height, fma(mul(a, inverse), inverse, b))


@inlined
def _log_weight(x: Number, excess: Number, mean: Number) -> Number:
    """The logarithm of Poisson's probability of `x - 1` over `sqrt(x)`, but for a constant.

    `excess` is `x - mean`. Unlike `(x - 1) log(mean) - gammaln(x)`, no term is as large as `x`.
    """
    error = select(x > 2, stirling_error(div(1.0, x)), select(x > 1, AT_TWO, AT_ONE))
    return fma(-x, log1p_of_pair(div(excess, mean), -0.0, -0.0), excess) - error


@inlined
def _poisson_weight(offset: Number, mean: Number) -> tuple[Number, Number]:
    """`a` and `b`, where the probability is proportional to `exp(a) sqrt(b)`."""
    step = offset + 1.0
    x = floor(mean) + step
    return _log_weight(x, step - (mean - floor(mean)), mean), x


@inlined
def _binomial_weight(offset: Number, mean: Number, trials: Number) -> tuple[Number, Number]:
    """The product of Poisson's, for the successes and for the failures."""
    successes, x = _poisson_weight(offset, mean)
    y, excess = (trials - floor(mean)) + (1.0 - offset), (1.0 - offset) + (mean - floor(mean))
    return successes + _log_weight(y, excess, trials - mean), mul(x, y)


@inlined
def _verdict(
    offset: Number, bar: Number, weight: Number, mode: Number, mean: Number
) -> tuple[Number, bool]:
    """A count out of range is rejected, since its `b` is not positive."""
    ratio = mul(exp(mul(weight[0] - mode[0], 2)), weight[1])
    is_accepted = mul(mul(bar, bar), mode[1]) < ratio
    count = to_integer(0, floor(mean)) + to_integer(0, select(is_accepted, offset, 0))
    return select(mean < LARGE_MEAN, 0, count), is_accepted | (mean < LARGE_MEAN)


@kernel("large_poisson", ("dQQQ->q",), tries=TRIES, cost=25)
def poisson_try(
    turn: int, mean: Number, element: Number, position: Number, key: Number
) -> tuple[Number, bool]:
    first, second = block(FIRST_RETRY + turn, element, position, key)
    offset, bar = _propose(first, second, mean, 0.0)
    return _verdict(offset, bar, _poisson_weight(offset, mean), _poisson_weight(0.0, mean), mean)


@kernel("large_binomial", ("qdQQQ->q",), tries=TRIES, cost=25)
def binomial_try(
    turn: int, n: Number, p: Number, element: Number, position: Number, key: Number
) -> tuple[Number, bool]:
    first, second = block(FIRST_RETRY + turn, element, position, key)
    trials, rate = np.float64(n), _rarer(p)
    mean = mul(trials, rate)
    offset, bar = _propose(first, second, mean, rate)
    mode = _binomial_weight(floor((mean - floor(mean)) + rate), mean, trials)
    count, is_accepted = _verdict(offset, bar, _binomial_weight(offset, mean, trials), mode, mean)
    return select((mean >= LARGE_MEAN) & (p > 0.5), n - count, count), is_accepted

"""Division of 64-bit integers over their whole range, with no branch.

The quotient is found in two parts, each small enough for a float. The reciprocal is made too small
by more than four roundings, so that neither estimate overshoots.
"""

import numpy as np

from opskit.kernels.primitives import (
    Number,
    add,
    bits,
    div,
    floor,
    from_bits,
    inlined,
    like,
    mul,
    select,
    sub,
    to_float,
    unsigned,
)


@inlined
def negated_if(negative: bool, magnitude: Number) -> Number:
    return select(negative, sub(like(magnitude, 0), magnitude), magnitude)


@inlined
def _whole(x: Number) -> Number:
    """The floor of a float in [0, 2**52). AVX2 has no SIMD conversion to int64."""
    return unsigned(sub(bits(add(floor(x), 2.0**52)), bits(like(x, 2.0**52))))


@inlined
def int64_truncated(x: Number, y: Number) -> tuple[Number, Number]:
    """Quotient and remainder as in C, rounded toward zero. Arbitrary for `y == 0`."""
    x_below, y_below = x < like(x, 0), y < like(y, 0)
    rest, magnitude = unsigned(negated_if(x_below, x)), unsigned(negated_if(y_below, y))
    inverse = div(1 - 2.0**-50, to_float(magnitude))
    top = from_bits(inverse, bits(rest >> np.uint64(32)) | bits(2.0**52)) - 2.0**52
    high = _whole(mul(top, inverse)) << np.uint64(32)  # which needs only a 32-bit product
    rest = sub(rest, mul(high, magnitude))
    low = _whole(mul(to_float(rest), inverse))  # below 2**34, and short by one at most
    rest = sub(rest, mul(low, magnitude))
    quotient, rest = (
        add(add(high, low), rest >= magnitude),
        select(rest >= magnitude, sub(rest, magnitude), rest),
    )
    return negated_if(x_below != y_below, like(x, quotient)), negated_if(x_below, like(x, rest))


@inlined
def int64_fmod(x: Number, y: Number) -> Number:
    return select(y != like(y, 0), int64_truncated(x, y)[1], 0)


@inlined
def int64_divmod(x: Number, y: Number) -> tuple[Number, Number]:
    zero = like(x, 0)
    quotient, rest = int64_truncated(x, y)
    down = (rest != zero) & ((x < zero) != (y < zero))
    quotient, rest = sub(quotient, down), select(down, add(rest, y), rest)
    return select(y != zero, quotient, 0), select(y != zero, rest, 0)


@inlined
def int64_floor_divide(x: Number, y: Number) -> Number:
    return int64_divmod(x, y)[0]


@inlined
def int64_remainder(x: Number, y: Number) -> Number:
    return int64_divmod(x, y)[1]

"""Division of 32-bit integers in float32, which has twice the SIMD lanes of float64.

The reciprocal is biased low by more than its four roundings, so that a first estimate is never too
large. It leaves a quotient below 2**12, which a second estimate misses by at most 1.
"""

import numpy as np

from opskit.kernels.int64_division import negated_if
from opskit.kernels.integer_division import (
    division_facts,
    divmod_errors,
    quotient_errors,
    remainder_errors,
)
from opskit.kernels.primitives import (
    Number,
    add,
    div,
    inlined,
    like,
    lowest,
    mul,
    select,
    sub,
    to_integer,
)
from opskit.kernels.record import kernel, loops

BINARY = loops("xx->x", "iI")


@inlined
def _estimate(x: Number, y: Number) -> Number:
    return mul(np.float32(x), div(np.float32(1 - 2**-21), np.float32(y)))


@inlined
def _nearly(x: Number, y: Number) -> tuple[Number, Number]:
    """Quotient and remainder: the nearest if signed, and otherwise right or one short.

    Signed operands keep their signs, since AVX2 converts no unsigned integer to or from a float.
    """
    most = to_integer(x, _estimate(x, y))
    rest = sub(x, mul(most, y))
    shift = np.float32(2**12 + 0.5 if lowest(x) < 0 else 0)  # makes truncation round to nearest
    more = like(x, sub(to_integer(np.int32(0), _estimate(rest, y) + shift), np.int32(shift)))
    return add(most, more), sub(rest, mul(more, y))


@kernel("divmod", loops("xx->xx", "iI"), cost=2.5, **division_facts("divmod", divmod_errors))
def divmod_(x: Number, y: Number) -> tuple[Number, Number]:
    quotient, rest = _nearly(x, y)
    if lowest(x) < 0:
        over = _estimate(rest, y) < 0
        quotient, rest = sub(quotient, over), add(rest, select(over, y, 0))
    else:
        quotient, rest = add(quotient, rest >= y), select(rest >= y, sub(rest, y), rest)
    return select(y != 0, quotient, 0), select(y != 0, rest, 0)


@kernel("floor_divide", BINARY, cost=2.5, **division_facts("floor_divide", quotient_errors))
def floor_divide(x: Number, y: Number) -> Number:
    return divmod_(x, y)[0]


@kernel("fmod", ("II->I",), cost=2, **division_facts("fmod", remainder_errors))
@kernel("remainder", BINARY, cost=2.5, **division_facts("remainder", remainder_errors))
def remainder(x: Number, y: Number) -> Number:
    return divmod_(x, y)[1]


@kernel("fmod", ("ii->i",), cost=2, **division_facts("fmod", remainder_errors))
def fmod(x: Number, y: Number) -> Number:
    rest = _nearly(x, y)[1]
    over = mul(np.float32(rest), np.float32(x)) < 0
    return select(y != 0, add(rest, select(over, negated_if((x ^ y) < 0, y), 0)), 0)

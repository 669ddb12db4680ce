"""Division of 32-bit integers in float32, which has twice the SIMD lanes of float64.

The reciprocal is biased low by more than its four roundings, so no estimate is too large. The
first leaves a quotient below 2**12, of which the second misses at most 1.
"""

import numpy as np

from opskit.kernels.int64_division import negated_if
from opskit.kernels.integer_division import (
    division_facts,
    divmod_errors,
    quotient_errors,
    remainder_errors,
)
from opskit.kernels.primitives import Number, add, div, inlined, like, mul, select, sub, to_integer
from opskit.kernels.record import kernel, loops

BINARY = loops("xx->x", "iI")


@inlined
def _divide_magnitudes(x: Number, y: Number) -> tuple[Number, Number]:
    a, b = negated_if(x < 0, np.uint32(x)), negated_if(y < 0, np.uint32(y))
    scale = div(np.float32(1 - 2**-21), np.float32(b))
    most = to_integer(a, mul(np.float32(a), scale))
    rest = sub(a, mul(most, b))
    more = to_integer(a, mul(np.float32(rest), scale))
    rest = sub(rest, mul(more, b))
    quotient = add(add(most, more), rest >= b)
    return like(x, quotient), like(x, select(rest >= b, sub(rest, b), rest))


@kernel("fmod", BINARY, cost=2, **division_facts("fmod", remainder_errors))
def fmod(x: Number, y: Number) -> Number:
    return select(y != 0, negated_if(x < 0, _divide_magnitudes(x, y)[1]), 0)


@kernel("remainder", BINARY, cost=2.5, **division_facts("remainder", remainder_errors))
def remainder(x: Number, y: Number) -> Number:
    rest = fmod(x, y)
    return select(((x < 0) != (y < 0)) & (rest != 0), add(rest, y), rest)


@kernel("floor_divide", BINARY, cost=2.5, **division_facts("floor_divide", quotient_errors))
def floor_divide(x: Number, y: Number) -> Number:
    magnitude, rest = _divide_magnitudes(x, y)
    negative = (x < 0) != (y < 0)
    return select(y != 0, negated_if(negative, add(magnitude, negative & (rest != 0))), 0)


@kernel("divmod", loops("xx->xx", "iI"), cost=2.5, **division_facts("divmod", divmod_errors))
def divmod_(x: Number, y: Number) -> tuple[Number, Number]:
    return floor_divide(x, y), remainder(x, y)

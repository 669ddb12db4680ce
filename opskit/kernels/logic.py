"""Operators on truth values. Any number but zero is true, NaN included."""

from opskit.kernels.casts import nonzero
from opskit.kernels.primitives import Number, like
from opskit.kernels.record import COMPLEXES, FLOATS, INTEGERS, describe, kernel, loops

ON_BOOLS = ("??->?",)
INTEGRAL, FLOATING = "?" + INTEGERS, FLOATS + COMPLEXES


@describe("logical_and", neutral=lambda dtype: 1)
@kernel("logical_and", loops("xx->?", INTEGRAL))
@kernel("logical_and", loops("xx->?", FLOATING), cost=1)
@kernel("bitwise_and", ON_BOOLS)
@kernel("multiply", ON_BOOLS)
@kernel("minimum", ON_BOOLS)
@kernel("fmin", ON_BOOLS)
def both(x: Number, y: Number) -> bool:
    return nonzero(x) & nonzero(y)


@describe("logical_or", neutral=lambda dtype: 0)
@kernel("logical_or", loops("xx->?", INTEGRAL))
@kernel("logical_or", loops("xx->?", FLOATING), cost=1)
@kernel("bitwise_or", ON_BOOLS)
@kernel("add", ON_BOOLS)
@kernel("maximum", ON_BOOLS)
@kernel("fmax", ON_BOOLS)
def either(x: Number, y: Number) -> bool:
    return nonzero(x) | nonzero(y)


@describe("logical_xor", neutral=lambda dtype: 0)
@kernel("logical_xor", loops("xx->?", INTEGRAL))
@kernel("logical_xor", loops("xx->?", FLOATING), cost=1)
@kernel("bitwise_xor", ON_BOOLS)
def just_one(x: Number, y: Number) -> bool:
    return nonzero(x) ^ nonzero(y)


@kernel("logical_not", loops("x->?", INTEGRAL))
@kernel("logical_not", loops("x->?", FLOATING), cost=1)
@kernel("invert", ("?->?",))
def negation(x: Number) -> bool:
    return x == like(x, 0)

"""Operators on truth values. Any number but zero is true, NaN included."""

from opskit.kernels.primitives import Number, inlined, like
from opskit.kernels.record import NUMBERS, kernel, loops

ON_BOOLS = ("??->?",)


@inlined
def _truth(x: Number) -> bool:
    return x != like(x, 0)


@kernel("logical_and", loops("xx->?", NUMBERS))
@kernel("bitwise_and", ON_BOOLS)
@kernel("multiply", ON_BOOLS)
@kernel("minimum", ON_BOOLS)
@kernel("fmin", ON_BOOLS)
def both(x: Number, y: Number) -> bool:
    return _truth(x) & _truth(y)


@kernel("logical_or", loops("xx->?", NUMBERS))
@kernel("bitwise_or", ON_BOOLS)
@kernel("add", ON_BOOLS)
@kernel("maximum", ON_BOOLS)
@kernel("fmax", ON_BOOLS)
def either(x: Number, y: Number) -> bool:
    return _truth(x) | _truth(y)


@kernel("logical_xor", loops("xx->?", NUMBERS))
@kernel("bitwise_xor", ON_BOOLS)
def just_one(x: Number, y: Number) -> bool:
    return _truth(x) ^ _truth(y)


@kernel("logical_not", loops("x->?", NUMBERS))
@kernel("invert", ("?->?",))
def negation(x: Number) -> bool:
    return x == like(x, 0)

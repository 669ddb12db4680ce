"""Rounding to whole numbers."""

from opskit.kernels.primitives import (
    Number,
    ceil,
    copysign,
    floor,
    isinf,
    like,
    rint,
    select,
    trunc,
)
from opskit.kernels.record import FLOATS, INTEGERS, kernel, loops

FRACTIONAL, WHOLE = loops("x->x", FLOATS), loops("x->x", "?" + INTEGERS)


@kernel("floor", WHOLE)
@kernel("ceil", WHOLE)
@kernel("trunc", WHOLE)
def already_whole(x: Number) -> Number:
    return x


@kernel("floor", FRACTIONAL)
def downward(x: Number) -> Number:
    return floor(x)


@kernel("ceil", FRACTIONAL)
def upward(x: Number) -> Number:
    return ceil(x)


@kernel("trunc", FRACTIONAL)
def toward_zero(x: Number) -> Number:
    return trunc(x)


@kernel("rint", FRACTIONAL)
def to_nearest(x: Number) -> Number:
    return rint(x)


@kernel("modf", loops("x->xx", FLOATS), cost=2.5)
def modf(x: Number) -> tuple[Number, Number]:
    whole = trunc(x)
    return copysign(select(isinf(x), like(x, 0), x - whole), x), whole

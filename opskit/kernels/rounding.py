"""Rounding to integers."""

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

REAL, INTEGER = loops("x->x", FLOATS), loops("x->x", "?" + INTEGERS)


@kernel("floor", INTEGER)
@kernel("ceil", INTEGER)
@kernel("trunc", INTEGER)
def already_whole(x: Number) -> Number:
    return x


@kernel("floor", REAL)
def downward(x: Number) -> Number:
    return floor(x)


@kernel("ceil", REAL)
def upward(x: Number) -> Number:
    return ceil(x)


@kernel("trunc", REAL)
def toward_zero(x: Number) -> Number:
    return trunc(x)


@kernel("rint", REAL)
def to_nearest(x: Number) -> Number:
    return rint(x)


@kernel("modf", loops("x->xx", FLOATS), cost=2.5)
def modf(x: Number) -> tuple[Number, Number]:
    whole = trunc(x)
    return copysign(select(isinf(x), like(x, 0), x - whole), x), whole

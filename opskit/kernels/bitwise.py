"""Operators on the bits of integers."""

import numpy as np

from opskit.kernels.primitives import Number, inlined, like, popcount, select, unsigned, width
from opskit.kernels.record import INTEGERS, describe, kernel, loops
from opskit.kernels.signs import integer_absolute

BINARY = loops("xx->x", INTEGERS)


@describe("bitwise_and", neutral=lambda dtype: int(np.invert(dtype.type(0))))
@kernel("bitwise_and", BINARY)
def bitwise_and(x: Number, y: Number) -> Number:
    return like(x, x & y)


@describe("bitwise_or", neutral=lambda dtype: 0)
@kernel("bitwise_or", BINARY)
def bitwise_or(x: Number, y: Number) -> Number:
    return like(x, x | y)


@describe("bitwise_xor", neutral=lambda dtype: 0)
@kernel("bitwise_xor", BINARY)
def bitwise_xor(x: Number, y: Number) -> Number:
    return like(x, x ^ y)


@kernel("invert", loops("x->x", INTEGERS))
def invert(x: Number) -> Number:
    return like(x, ~x)


@kernel("bitwise_count", loops("x->B", INTEGERS), cost=0.5)
def bitwise_count(x: Number) -> Number:
    return np.uint8(popcount(integer_absolute(x)))


@inlined
def _keeps_some_bits(count: Number) -> bool:
    """In NumPy a count that is negative, or at least the width, shifts every bit out."""
    return unsigned(count) < like(unsigned(count), width(count))


@inlined
def _low_bits(count: Number) -> Number:
    """Once LLVM can see that the count is in range, it keeps the SIMD lanes at their own width."""
    return like(count, count & like(count, width(count) - 1))


@kernel("left_shift", BINARY, domain=((0, 100), (0, 7)))
def left_shift(x: Number, count: Number) -> Number:
    return select(_keeps_some_bits(count), like(x, x << _low_bits(count)), 0)


@kernel("right_shift", BINARY, domain=((0, 100), (0, 7)))
def right_shift(x: Number, count: Number) -> Number:
    fill = select(x < like(x, 0), like(x, -1), 0)
    return select(_keeps_some_bits(count), like(x, x >> _low_bits(count)), fill)

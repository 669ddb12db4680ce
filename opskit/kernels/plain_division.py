"""Integer division by the processor's instruction, for the bodies that `vectorize` translates.

It beats a division through floats where no SIMD loop runs it.
"""

from opskit.kernels.integer_division import (
    division_facts,
    divmod_errors,
    quotient_errors,
    remainder_errors,
)
from opskit.kernels.primitives import Number, add, div, inlined, like, lowest, mul, select, sub
from opskit.kernels.record import INTEGERS, kernel, loops

BINARY = loops("xx->x", INTEGERS)


@inlined
def _truncated(x: Number, y: Number) -> tuple[Number, Number]:
    """A divisor of 1 stands in for those on which the instruction traps."""
    traps = (y == 0) | ((lowest(x) < 0) & (x == lowest(x)) & (y == like(y, -1)))
    divisor = select(~traps, y, 1)
    quotient = div(x, divisor)
    return select(y != 0, quotient, 0), sub(x, mul(quotient, divisor))


@kernel("plain_divmod", loops("xx->xx", INTEGERS), **division_facts("divmod", divmod_errors))
def plain_divmod(x: Number, y: Number) -> tuple[Number, Number]:
    zero = like(x, 0)
    quotient, rest = _truncated(x, y)
    down = (rest != zero) & ((rest < zero) != (y < zero))
    return sub(quotient, down), select(down, add(rest, y), rest)


@kernel("plain_floor_divide", BINARY, **division_facts("floor_divide", quotient_errors))
def plain_floor_divide(x: Number, y: Number) -> Number:
    return plain_divmod(x, y)[0]


@kernel("plain_remainder", BINARY, **division_facts("remainder", remainder_errors))
def plain_remainder(x: Number, y: Number) -> Number:
    return plain_divmod(x, y)[1]


@kernel("plain_fmod", BINARY, **division_facts("fmod", remainder_errors))
def plain_fmod(x: Number, y: Number) -> Number:
    return _truncated(x, y)[1]

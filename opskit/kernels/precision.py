"""What lets one source serve float32 and float64: constants by type, and numbers in two parts.

A pair `(high, low)` stands for the unrounded sum, and so carries about twice the precision.
"""

from typing import Any

from opskit.internals.numba_internals import cgutils, types
from opskit.kernels.primitives import (
    Emitter,
    Number,
    div,
    fma,
    inlined,
    like,
    mul,
    primitive,
    select,
    smallest_normal,
    sqrt,
)

Pair = tuple[Number, Number]


def _matching_type(model: Any, versions: Any) -> Any:
    version = versions[model.bitwidth // 64]
    result = types.UniTuple(model, len(version)) if isinstance(version, types.BaseTuple) else model
    return result(model, versions)


@primitive(_matching_type)
def matching(e: Emitter, model: Number, versions: Number) -> Number:
    """Of `(for float32, for float64)`, the number or tuple for `model`, in `model`'s type."""
    index = e.types[0].bitwidth // 64
    version = cgutils.unpack_tuple(e.builder, versions)[index]
    return e.context.cast(e.builder, version, e.types[1][index], e.result)


@primitive(lambda x, limit: x(x, x))
def at_most(e: Emitter, x: Number, limit: Number) -> Number:
    """A NaN in `x` stays."""
    return e.builder.select(e.builder.fcmp_ordered("<", limit, x), limit, x)


@primitive(lambda x, limit: x(x, x))
def at_least(e: Emitter, x: Number, limit: Number) -> Number:
    """A NaN in `x` stays."""
    return e.builder.select(e.builder.fcmp_ordered(">", limit, x), limit, x)


@inlined
def ordered(a: Number, b: Number) -> tuple[Number, Number]:
    """The larger and the smaller. A NaN ends up in one of them."""
    return select(a > b, a, b), select(b < a, b, a)


@inlined
def ordered_sum(large: Number, small: Number) -> Pair:
    """Exact if `large` is a multiple of `small`'s last place, as any larger number is."""
    high = large + small
    return high, (large - high) + small


@inlined
def exact_sum(a: Number, b: Number) -> Pair:
    high = a + b
    from_b = high - a
    return high, (a - (high - from_b)) + (b - from_b)


@inlined
def exact_product(a: Number, b: Number) -> Pair:
    high = mul(a, b)
    return high, fma(a, b, -high)


@inlined
def pair_quotient(top: Number, top_low: Number, bottom: Number, bottom_low: Number) -> Pair:
    inverse = div(like(top, 1), bottom)
    high = mul(top, inverse)
    return high, mul(fma(-high, bottom_low, fma(-high, bottom, top) + top_low), inverse)


@inlined
def pair_root(square: Number, square_low: Number) -> Pair:
    high = sqrt(square + square_low)
    rest = fma(-high, high, square) + square_low
    return high, div(rest, fma(high, 2, smallest_normal(high)))  # not 0 / 0

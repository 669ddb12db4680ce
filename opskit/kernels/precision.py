"""What lets one source serve float32 and float64: constants by dtype, and double-word numbers.

A pair `(high, low)` stands for the unrounded sum `high + low`, and so carries about twice the
precision. In float64 this is known as double-double arithmetic.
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


def _by_dtype_signature(model: Any, versions: Any) -> Any:
    version = versions[model.bitwidth // 64]
    result = types.UniTuple(model, len(version)) if isinstance(version, types.BaseTuple) else model
    return result(model, versions)


@primitive(_by_dtype_signature)
def by_dtype(e: Emitter, model: Number, versions: Number) -> Number:
    """Pick from `(for float32, for float64)` the number or tuple for `model`, in its type."""
    index = e.types[0].bitwidth // 64
    version = cgutils.unpack_tuple(e.builder, versions)[index]
    return e.context.cast(e.builder, version, e.types[1][index], e.result)


@primitive(lambda x, limit: x(x, x))
def at_most(e: Emitter, x: Number, limit: Number) -> Number:
    """`min(x, limit)`, or NaN if `x` is."""
    return e.builder.select(e.builder.fcmp_ordered("<", limit, x), limit, x)


@primitive(lambda x, limit: x(x, x))
def at_least(e: Emitter, x: Number, limit: Number) -> Number:
    """`max(x, limit)`, or NaN if `x` is."""
    return e.builder.select(e.builder.fcmp_ordered(">", limit, x), limit, x)


@inlined
def max_and_min(a: Number, b: Number) -> tuple[Number, Number]:
    """If either operand is NaN, so is at least one of the results."""
    return select(a > b, a, b), select(b < a, b, a)


@inlined
def fast_two_sum(large: Number, small: Number) -> Pair:
    """Fast2Sum: the rounded sum and its error.

    It is exact if `large` is a multiple of `small`'s ULP, as any number of larger magnitude is.
    """
    high = large + small
    return high, (large - high) + small


@inlined
def two_sum(a: Number, b: Number) -> Pair:
    """TwoSum: the rounded sum and its exact error, for operands in either order."""
    high = a + b
    from_b = high - a
    return high, (a - (high - from_b)) + (b - from_b)


@inlined
def two_product(a: Number, b: Number) -> Pair:
    """TwoProduct: the rounded product and its error, which is exact unless it underflows."""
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
    return high, div(rest, fma(high, 2, smallest_normal(high)))  # the addend avoids 0 / 0

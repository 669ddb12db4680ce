"""`frexp` and `ldexp`, which split off a float's binary exponent and put it back."""

import numpy as np

from opskit.kernels.errors import fresh_infinity
from opskit.kernels.extrema import integer_clip
from opskit.kernels.installed_numpy import NONFINITE_EXPONENT
from opskit.kernels.primitives import (
    Number,
    add,
    bits,
    div,
    epsilon,
    exponent_bias,
    fabs,
    fraction_bits,
    from_bits,
    inlined,
    isfinite,
    like,
    mul,
    select,
    smallest_normal,
    sub,
)
from opskit.kernels.record import FLOATS, kernel, loops


@kernel("frexp", loops("x->xi", FLOATS), cost=1)
def frexp(x: Number) -> tuple[Number, Number]:
    places, subnormal = fraction_bits(x), fabs(x) < smallest_normal(x)
    normal = select(subnormal, mul(x, div(like(x, 1), epsilon(x))), x)
    exponent = sub(like(bits(x), bits(fabs(normal)) >> places), exponent_bias(x) - 1)
    fraction = from_bits(x, sub(bits(normal), exponent << places))
    exponent = select(subnormal, sub(exponent, places), exponent)
    ordinary = isfinite(x) & (x != 0)
    otherwise = select(x == 0, np.int32(0), NONFINITE_EXPONENT)
    return select(ordinary, fraction, x), select(ordinary, np.int32(exponent), otherwise)


@inlined
def _normal_exponent(x: Number, shift: Number) -> Number:
    limit = like(shift, exponent_bias(x) - 1)
    return integer_clip(shift, like(shift, -limit), limit)


@inlined
def _shifted(x: Number, exponent: Number) -> Number:
    return mul(x, from_bits(x, add(exponent, exponent_bias(x)) << fraction_bits(x)))


@inlined
def _overflows(x: Number, shift: Number, result: Number) -> Number:
    return fresh_infinity(x, result)


@inlined
def _underflows(x: Number, shift: Number, result: Number) -> bool:
    return isfinite(result) & (ldexp(result, sub(like(shift, 0), shift)) != x)


@kernel(
    "ldexp",
    loops("xi->x", FLOATS) + loops("xq->x", FLOATS),
    errors=_overflows,
    underflow=_underflows,
    cost=1,
    domain=((-100, 100), (-8, 8)),
)
def ldexp(x: Number, shift: Number) -> Number:
    """Multiply by three normal powers of two.

    The most extreme comes last: if an earlier product is rounded, the result is zero anyway.
    """
    last = _normal_exponent(x, shift)
    second = _normal_exponent(x, sub(shift, last))
    first = _normal_exponent(x, sub(sub(shift, last), second))
    return _shifted(_shifted(_shifted(x, first), second), last)

"""Sums, products and roots of real numbers. Integers wrap without a warning, as in NumPy."""

import math

import numpy as np

from opskit.kernels.errors import (
    DIVIDE,
    INVALID,
    NEGATIVE_POWER,
    arithmetic_errors,
    error_flag,
    fresh_infinity,
    headroom,
    quotient_errors,
    quotient_underflows,
)
from opskit.kernels.primitives import (
    Number,
    add,
    div,
    fabs,
    fma,
    inlined,
    like,
    mul,
    out_of_line,
    select,
    smallest_normal,
    sqrt,
    sub,
    width,
)
from opskit.kernels.record import FLOATS, INTEGERS, SIGNED, UNSIGNED, describe, kernel, loops

UNARY, BINARY = loops("x->x", FLOATS), loops("xx->x", FLOATS)


def _negative_zero(dtype: np.dtype) -> complex:
    return {"f": -0.0, "c": complex(-0.0, -0.0)}.get(dtype.kind, 0)


@describe("add", neutral=_negative_zero, accelerated="e")
@kernel("add", loops("xx->x", INTEGERS))
@kernel("add", BINARY, errors=arithmetic_errors)
def total(x: Number, y: Number) -> Number:
    return add(x, y)


@describe("subtract", accelerated="e")
@kernel("subtract", loops("xx->x", INTEGERS))
@kernel("subtract", BINARY, errors=arithmetic_errors)
def difference(x: Number, y: Number) -> Number:
    return sub(x, y)


@inlined
def product_underflows(x: Number, y: Number, result: Number) -> bool:
    """x86's rule for underflow: the result is inexact, and below normal range after rounding."""
    lift, x_is_smaller = headroom(x), fabs(x) < fabs(y)
    lifted, other = mul(select(x_is_smaller, x, y), lift), select(x_is_smaller, y, x)
    tiny = fabs(mul(lifted, other)) < mul(smallest_normal(x), lift)
    vanished = (result == 0) & (lifted != 0)  # its error may underflow even when scaled up
    return tiny & (vanished | (fma(lifted, other, -mul(result, lift)) != 0))


@describe("multiply", neutral=lambda dtype: 1, accelerated="e")
@kernel("multiply", loops("xx->x", INTEGERS))
@kernel("multiply", BINARY, errors=arithmetic_errors, underflow=product_underflows)
def product(x: Number, y: Number) -> Number:
    return mul(x, y)


@inlined
def _square_underflows(x: Number, result: Number) -> bool:
    return product_underflows(x, x, result)


@describe("square", accelerated="e")
@kernel("square", loops("x->x", INTEGERS))
@kernel("square", UNARY, errors=fresh_infinity, underflow=_square_underflows)
def square(x: Number) -> Number:
    return mul(x, x)


@inlined
def _root_errors(x: Number, root: Number) -> Number:
    return error_flag(INVALID, x < 0)


@describe("sqrt", accelerated=FLOATS)
@kernel("sqrt", UNARY, errors=_root_errors, cost=0.5, domain=((0, 100),))
def square_root(x: Number) -> Number:
    return sqrt(x)


@inlined
def _reciprocal_errors(x: Number, result: Number) -> Number:
    return quotient_errors(like(x, 1), x, result)


@inlined
def _reciprocal_underflows(x: Number, result: Number) -> bool:
    return quotient_underflows(like(x, 1), x, result)


@kernel("reciprocal", UNARY, errors=_reciprocal_errors, underflow=_reciprocal_underflows)
def reciprocal(x: Number) -> Number:
    return div(like(x, 1), x)


@inlined
def _pole_errors(x: Number, result: Number) -> Number:
    return error_flag(DIVIDE | INVALID, x == like(x, 0))  # NumPy casts 1.0 / 0 to an integer


@kernel("reciprocal", loops("x->x", INTEGERS), errors=_pole_errors, cost=1)
def integer_reciprocal(x: Number) -> Number:
    return select((x == like(x, 1)) | ((x < like(x, 0)) & (x == like(x, -1))), x, 0)


@inlined
def _append_bit(power: Number, base: Number, exponent: Number, place: int) -> Number:
    """One step of square and multiply, which reads the exponent from its highest bit down."""
    is_set = like(exponent, exponent & like(exponent, 1 << place)) != like(exponent, 0)
    return mul(mul(power, power), select(is_set, base, 1))


@inlined
def _exponent_is_short(base: Number, exponent: Number) -> bool:
    return exponent < like(exponent, 64)  # beyond it, every base but 0, 1 and -1 wraps


@out_of_line
def _long_power(base: Number, exponent: Number) -> Number:
    power = like(base, 1)
    for place in range(width(exponent) - 1, -1, -1):
        power = _append_bit(power, base, exponent, place)
    return power


@inlined
def _power_errors(base: Number, exponent: Number, result: Number) -> Number:
    return error_flag(NEGATIVE_POWER, exponent < like(exponent, 0))


_POWER = {
    "precondition": _exponent_is_short,
    "slow_path": _long_power,
    "errors": _power_errors,
    "cost": 4,
    "domain": ((0, 100), (0, 9)),
}


@kernel("power", loops("xx->x", SIGNED), raises=NEGATIVE_POWER, **_POWER)
@kernel("power", loops("xx->x", UNSIGNED), **_POWER)
def integer_power(base: Number, exponent: Number) -> Number:
    # Unrolled by hand, since an inner loop would prevent SIMD.
    power = _append_bit(like(base, 1), base, exponent, 5)
    power = _append_bit(power, base, exponent, 4)
    power = _append_bit(power, base, exponent, 3)
    power = _append_bit(power, base, exponent, 2)
    power = _append_bit(power, base, exponent, 1)
    return _append_bit(power, base, exponent, 0)


# Angles. NumPy rounds pi to the operand's type before it divides.


@inlined
def _radians_underflow(x: Number, result: Number) -> bool:
    return product_underflows(x, div(like(x, math.pi), 180), result)


@kernel("radians", UNARY, underflow=_radians_underflow, cost=1.3)
@kernel("deg2rad", UNARY, underflow=_radians_underflow, cost=1.3)
def radians(x: Number) -> Number:
    return mul(x, div(like(x, math.pi), 180))


@inlined
def _degrees_underflow(x: Number, result: Number) -> bool:
    return product_underflows(x, div(like(x, 180), math.pi), result)


@kernel("degrees", UNARY, errors=fresh_infinity, underflow=_degrees_underflow, cost=1.3)
@kernel("rad2deg", UNARY, errors=fresh_infinity, underflow=_degrees_underflow, cost=1.3)
def degrees(x: Number) -> Number:
    return mul(x, div(like(x, 180), math.pi))

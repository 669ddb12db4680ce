"""Division of 8-, 16- and 64-bit integers through floats, as integer vectors have none.

Half a unit added to the dividend keeps the true quotient at least 0.5 / y from a whole number.
That outweighs the two roundings of `x * (1 / y)` for 16 bits in float32 and for 50 in float64.
The reciprocal of a scalar divisor leaves the loop, which then holds no division at all.
"""

from typing import Any

from opskit.kernels.errors import OVERFLOW, ZERO_DIVISOR, error_flag
from opskit.kernels.primitives import (
    Function,
    Number,
    add,
    bits,
    copysign,
    div,
    epsilon,
    floor,
    from_bits,
    inlined,
    like,
    lowest,
    mul,
    select,
    sub,
    to_float,
    trunc,
    unsigned,
    width,
)
from opskit.kernels.record import kernel, loops
from opskit.kernels.wide_division import wide_divmod, wide_floor_divide, wide_fmod, wide_remainder

LIMIT = 2**50


@inlined
def _magic(model: Number) -> Number:
    """Beside this number a float's last place is 1, so its low bits are an integer's."""
    return div(like(model, 1.5), epsilon(model))


@inlined
def _as_float(x: Number) -> Number:
    plain = to_float(x)
    magic = _magic(plain)  # AVX2 cannot convert vectors of int64
    return select(width(x) == 64, from_bits(plain, add(bits(magic), x)) - magic, plain)


@inlined
def _as_integer(model: Number, whole: Number) -> Number:
    return like(model, sub(bits(whole + _magic(whole)), bits(_magic(whole))))


@inlined
def _nudged_quotient(x: Number, y: Number, toward: Number) -> Number:
    a = _as_float(x)
    return mul(a + copysign(like(a, 0.5), _as_float(toward)), div(like(a, 1), _as_float(y)))


@inlined
def _floored(x: Number, y: Number) -> tuple[Number, Number]:
    quotient = _as_integer(x, floor(_nudged_quotient(x, y, y)))
    return select(y != 0, quotient, 0), select(y != 0, sub(x, mul(quotient, y)), 0)


@inlined
def _fit_a_double(x: Number, y: Number) -> bool:
    shift = select(lowest(x) < 0, like(x, LIMIT // 2), 0)
    return (unsigned(add(x, shift)) | unsigned(add(y, shift))) < unsigned(LIMIT)


@inlined
def _is_minus_one(y: Number) -> bool:
    return (lowest(y) < 0) & (y == like(y, -1))


@inlined
def remainder_errors(x: Number, y: Number, rest: Number) -> Number:
    return error_flag(ZERO_DIVISOR, y == 0)


@inlined
def quotient_errors(x: Number, y: Number, quotient: Number) -> Number:
    return error_flag(ZERO_DIVISOR, y == 0) | error_flag(
        OVERFLOW, (x == lowest(x)) & _is_minus_one(y)
    )


@inlined
def divmod_errors(x: Number, y: Number, quotient: Number, rest: Number) -> Number:
    return quotient_errors(x, y, quotient)


def division_facts(name: str, errors: Function) -> dict[str, Any]:
    by_multiplying = name == "floor_divide"  # which is how NumPy divides by a scalar
    return {"errors": errors, "raises": ZERO_DIVISOR, "numpy_hoists_scalar": by_multiplying}


def _division(name: str, pattern: str, slow_path: Function, errors: Function) -> Any:
    """Only 64-bit operands can be too large for a float."""
    facts = division_facts(name, errors)
    # For fusion: a hash fills all 64 bits, and a slow path would compute every step a second time.
    kernel(f"{name}_by_scalar", loops(pattern, "qQ"), **facts)(slow_path)
    narrow = kernel(name, loops(pattern, "bBhH"), cost=2.5, **facts)
    paths = {"precondition": _fit_a_double, "slow_path": slow_path}
    wide = kernel(name, loops(pattern, "qQ"), cost=3, **paths, **facts)
    return lambda function: narrow(wide(function))


@_division("fmod", "xx->x", wide_fmod, remainder_errors)
def fmod(x: Number, y: Number) -> Number:
    quotient = _as_integer(x, trunc(_nudged_quotient(x, y, x)))
    return select(y != 0, sub(x, mul(quotient, y)), 0)


@_division("remainder", "xx->x", wide_remainder, remainder_errors)
def remainder(x: Number, y: Number) -> Number:
    return _floored(x, y)[1]


@_division("floor_divide", "xx->x", wide_floor_divide, quotient_errors)
def floor_divide(x: Number, y: Number) -> Number:
    return _floored(x, y)[0]


@_division("divmod", "xx->xx", wide_divmod, divmod_errors)
def divmod_(x: Number, y: Number) -> tuple[Number, Number]:
    return _floored(x, y)

"""Division of 8-, 16- and 64-bit integers through floats, since SIMD has no integer division.

Half a unit added to the dividend keeps the true quotient at least 0.5 / y from a whole number.
That outweighs the two roundings of `x * (1 / y)` for 16 bits in float32 and for 50 in float64.
LLVM hoists the reciprocal of a scalar divisor, and the loop then has no division at all.
"""

from opskit.kernels.errors import OVERFLOW, ZERO_DIVISOR, error_flag
from opskit.kernels.int64_division import (
    int64_divmod,
    int64_floor_divide,
    int64_fmod,
    int64_remainder,
)
from opskit.kernels.primitives import (
    Function,
    Number,
    add,
    bits,
    copysign,
    div,
    epsilon,
    floor,
    fma,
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
from opskit.kernels.record import Decorator, kernel, loops

LIMIT = 2**50


@inlined
def _magic(model: Number) -> Number:
    """A float whose ULP is 1, so that adding an integer to it just adds to its bits."""
    return div(like(model, 1.5), epsilon(model))


@inlined
def _as_float(x: Number) -> Number:
    plain = to_float(x)
    magic = _magic(plain)  # AVX2 has no SIMD conversion from int64
    return select(width(x) == 64, from_bits(plain, add(bits(magic), x)) - magic, plain)


@inlined
def _as_integer(model: Number, whole: Number) -> Number:
    return like(model, sub(bits(whole + _magic(whole)), bits(_magic(whole))))


@inlined
def _nudged_quotient(x: Number, y: Number, toward: Number) -> Number:
    a = _as_float(x)
    return mul(a + copysign(like(a, 0.5), _as_float(toward)), div(like(a, 1), _as_float(y)))


@inlined
def _with_remainder(x: Number, y: Number, quotient: Number) -> tuple[Number, Number]:
    rest = fma(-quotient, _as_float(y), _as_float(x))  # exact; AVX2 has no product of int64
    return select(y != 0, _as_integer(x, quotient), 0), select(y != 0, _as_integer(x, rest), 0)


@inlined
def _floored(x: Number, y: Number) -> tuple[Number, Number]:
    return _with_remainder(x, y, floor(_nudged_quotient(x, y, y)))


@inlined
def _fits_float64(x: Number, y: Number) -> bool:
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


def division_facts(name: str, errors: Function) -> dict[str, object]:
    by_multiplying = name == "floor_divide"  # which is how NumPy divides by a scalar
    return {"errors": errors, "raises": ZERO_DIVISOR, "numpy_hoists_scalar": by_multiplying}


def _division(name: str, pattern: str, slow_path: Function, errors: Function) -> Decorator:
    """Register a kernel. Only 64-bit operands, which may not fit a float, need a slow path."""
    facts = division_facts(name, errors)
    # Fusion picks this full-range kernel for a scalar divisor. A dividend such as a hash fills all
    # 64 bits, and the slow path would then compute every fused step a second time.
    kernel(f"{name}_by_scalar", loops(pattern, "qQ"), **facts)(slow_path)
    narrow = kernel(name, loops(pattern, "bBhH"), cost=2.5, **facts)
    paths = {"precondition": _fits_float64, "slow_path": slow_path}
    wide = kernel(name, loops(pattern, "qQ"), cost=3, **paths, **facts)
    return lambda function: narrow(wide(function))


@_division("fmod", "xx->x", int64_fmod, remainder_errors)
def fmod(x: Number, y: Number) -> Number:
    return _with_remainder(x, y, trunc(_nudged_quotient(x, y, x)))[1]


@_division("remainder", "xx->x", int64_remainder, remainder_errors)
def remainder(x: Number, y: Number) -> Number:
    return _floored(x, y)[1]


@_division("floor_divide", "xx->x", int64_floor_divide, quotient_errors)
def floor_divide(x: Number, y: Number) -> Number:
    return _floored(x, y)[0]


@_division("divmod", "xx->xx", int64_divmod, divmod_errors)
def divmod_(x: Number, y: Number) -> tuple[Number, Number]:
    return _floored(x, y)

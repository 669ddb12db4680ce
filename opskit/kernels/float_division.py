"""Division and remainders of floats.

The remainder of a floored quotient q is `fma(-q, y, x)`. That rounds only where NumPy's remainder
does, which is in adding y to the exact fmod. While q is below 1 / epsilon, the floor of a rounded
division is q or q + 1, and a remainder of the wrong sign tells which. That is the fast path. Larger
quotients take the slow path, a long division.
"""

from opskit.kernels.errors import (
    INVALID,
    error_flag,
    fresh_nan,
    quotient_errors,
    quotient_underflows,
)
from opskit.kernels.primitives import (
    Number,
    add,
    bits,
    copysign,
    div,
    epsilon,
    fabs,
    floor,
    fma,
    fraction_bits,
    from_bits,
    highest,
    inlined,
    isinf,
    isnan,
    like,
    lowest,
    mul,
    out_of_line,
    select,
    signbit,
    smallest_normal,
    sub,
)
from opskit.kernels.record import FLOATS, describe, kernel, loops

BINARY = loops("xx->x", FLOATS)


@describe("divide", accelerated="e")
@kernel("divide", BINARY, errors=quotient_errors, underflow=quotient_underflows)
def divide(x: Number, y: Number) -> Number:
    return div(x, y)


@inlined
def _floored(a: Number, b: Number) -> tuple[Number, Number]:
    """Quotient and remainder, for `b >= 0`. The remainder is NaN for inf / b and a / 0."""
    quotient = floor(div(a, b))
    rest = fma(-quotient, select(highest(b) < b, highest(b), b), a)  # 0 * inf would be NaN
    over = rest < 0
    return select(over, sub(quotient, 1), quotient), select(over, rest + b, rest)


@inlined
def _with_positive_divisor(x: Number, y: Number) -> tuple[Number, Number]:
    """Operands with the same quotient, and a divisor that is not negative."""
    return from_bits(x, bits(x) ^ (bits(y) & lowest(bits(y)))), fabs(y)


@inlined
def _quotient_is_below(a: Number, b: Number, limit: Number) -> bool:
    """Also true for NaN, an infinite dividend or a zero divisor, which the fast path gets right."""
    return (fabs(div(a, b)) < div(like(a, limit), epsilon(a))) | isnan(_floored(a, b)[1])


@inlined
def _fmod_precondition(x: Number, y: Number) -> bool:
    return _quotient_is_below(fabs(x), fabs(y), 1)


@inlined
def _remainder_precondition(x: Number, y: Number) -> bool:
    return _quotient_is_below(*_with_positive_divisor(x, y), 1)


@inlined
def _floor_precondition(x: Number, y: Number) -> bool:
    # NumPy's (x - fmod) / y rounds twice. Below this, its last step still finds the true floor.
    return _quotient_is_below(*_with_positive_divisor(x, y), 0.25)


@out_of_line
def _long_fmod(x: Number, y: Number) -> Number:
    """Long division of finite numbers, almost a significand at a time.

    The exponents alone count the turns, so no branch waits for a division.
    """
    a, b, places = fabs(x), fabs(y), fraction_bits(x)
    is_subnormal = b < smallest_normal(x)
    normal = select(is_subnormal, mul(b, div(like(x, 1), epsilon(x))), b)
    gap = (bits(a) >> places) - (bits(normal) >> places) + 1
    while gap > 0:
        gap = max(0, gap - (places - 2))
        a = _floored(a, from_bits(x, bits(normal) + (gap << places)))[1]
    if is_subnormal:
        a = _floored(a, b)[1]
    return copysign(a, x)


@kernel(
    "fmod", BINARY, precondition=_fmod_precondition, slow_path=_long_fmod, errors=fresh_nan, cost=8
)
def fmod(x: Number, y: Number) -> Number:
    return copysign(_floored(fabs(x), fabs(y))[1], x)


@inlined
def _rounds_down(x: Number, y: Number, rest: Number) -> bool:
    """Whether flooring the quotient differs from truncating it."""
    return (signbit(x) != signbit(y)) & (rest != 0)


@inlined
def _with_divisors_sign(x: Number, y: Number, rest: Number) -> Number:
    return copysign(select(_rounds_down(x, y, rest), fabs(y) - fabs(rest), rest), y)


@out_of_line
def _long_remainder(x: Number, y: Number) -> Number:
    return _with_divisors_sign(x, y, _long_fmod(x, y))


@kernel(
    "remainder",
    BINARY,
    precondition=_remainder_precondition,
    slow_path=_long_remainder,
    errors=fresh_nan,
    cost=12,
)
def remainder(x: Number, y: Number) -> Number:
    return copysign(_floored(*_with_positive_divisor(x, y))[1], y)


@out_of_line
def _long_divmod(x: Number, y: Number) -> tuple[Number, Number]:
    """Rounds where NumPy rounds, so a huge quotient may be off by as much as NumPy's is."""
    rest = _long_fmod(x, y)
    quotient = div(x - rest, y)
    if _rounds_down(x, y, rest):
        quotient = sub(quotient, 1)
    whole = floor(quotient)
    return select(quotient - whole > 0.5, add(whole, 1), whole), _with_divisors_sign(x, y, rest)


@out_of_line
def _long_floor_divide(x: Number, y: Number) -> Number:
    return _long_divmod(x, y)[0]


@inlined
def _floor_errors(x: Number, y: Number, quotient: Number) -> Number:
    # NumPy takes inf - floor(inf) after an overflow, which is invalid as well.
    return quotient_errors(x, y, quotient) | error_flag(INVALID, isinf(quotient) & (y != 0))


@inlined
def _floor_underflows(x: Number, y: Number, quotient: Number) -> bool:
    # To find the sign of a zero quotient NumPy computes x / y, which may underflow.
    return (quotient == 0) & quotient_underflows(x, y, div(x, y))


@kernel(
    "floor_divide",
    BINARY,
    precondition=_floor_precondition,
    slow_path=_long_floor_divide,
    errors=_floor_errors,
    underflow=_floor_underflows,
    cost=12,
)
def floor_divide(x: Number, y: Number) -> Number:
    quotient, rest = _floored(*_with_positive_divisor(x, y))
    return select(isnan(rest) & (y != 0), rest, quotient)  # inf // 2 is NaN, but inf // 0 is inf


@inlined
def _divmod_errors(x: Number, y: Number, quotient: Number, rest: Number) -> Number:
    return _floor_errors(x, y, quotient) | fresh_nan(x, y, rest)


@inlined
def _divmod_underflows(x: Number, y: Number, quotient: Number, rest: Number) -> bool:
    return _floor_underflows(x, y, quotient)


@kernel(
    "divmod",
    loops("xx->xx", FLOATS),
    precondition=_floor_precondition,
    slow_path=_long_divmod,
    errors=_divmod_errors,
    underflow=_divmod_underflows,
    cost=12,
)
def divmod_(x: Number, y: Number) -> tuple[Number, Number]:
    return floor_divide(x, y), remainder(x, y)

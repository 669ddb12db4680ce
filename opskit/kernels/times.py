"""Arithmetic of datetime64 and timedelta64, as int64 counts of one unit. NaT is the lowest."""

from typing import Any

from opskit.kernels.classification import isnat
from opskit.kernels.errors import (
    INVALID,
    TIME_OVERFLOW,
    ZERO_DIVISOR,
    arithmetic_errors,
    error_flag,
    quotient_errors,
    quotient_underflows,
)
from opskit.kernels.installed_numpy import CHECKS_TIME_OVERFLOW, OVERFLOWED_TIMEDELTA, RELEASE
from opskit.kernels.int64_division import int64_divmod, int64_truncated
from opskit.kernels.primitives import (
    Function,
    Number,
    add,
    div,
    fabs,
    inlined,
    isfinite,
    isinf,
    mul,
    select,
    sub,
    to_float,
    to_integer,
)
from opskit.kernels.record import kernel
from opskit.kernels.signs import sign

NAT = -(2**63)
NAN = float("nan")


def _checked_by(rule: Function) -> dict[str, Any]:
    """An overflow either raises, or wraps around without a warning."""
    return {"errors": rule, "raises": TIME_OVERFLOW} if CHECKS_TIME_OVERFLOW else {}


@inlined
def _sum_errors(x: Number, y: Number, result: Number) -> Number:
    wrapped = (x ^ result) & (y ^ result) < 0
    return error_flag(TIME_OVERFLOW, (wrapped | isnat(result)) & ~(isnat(x) | isnat(y)))


@inlined
def _difference_errors(x: Number, y: Number, result: Number) -> Number:
    return _sum_errors(x, sub(0, y), result)


@inlined
def _multiple_errors(delta: Number, count: Number, result: Number) -> Number:
    """Wrapping moves a product by a multiple of 2**64, far more than a float's rounding does."""
    wrapped = fabs(sub(mul(to_float(delta), to_float(count)), to_float(result))) > 2.0**63
    return error_flag(TIME_OVERFLOW, (wrapped | isnat(result)) & ~isnat(delta))


@inlined
def _reflected_multiple_errors(count: Number, delta: Number, result: Number) -> Number:
    return _multiple_errors(delta, count, result)


@kernel("add", ("Mm->M", "mM->M", "mm->m"), cost=0.7, **_checked_by(_sum_errors))
def total(x: Number, y: Number) -> Number:
    return select(isnat(x) | isnat(y), NAT, add(x, y))


@kernel("subtract", ("Mm->M", "MM->m", "mm->m"), cost=0.7, **_checked_by(_difference_errors))
def difference(x: Number, y: Number) -> Number:
    return select(isnat(x) | isnat(y), NAT, sub(x, y))


@kernel("multiply", ("mq->m",), cost=0.7, **_checked_by(_multiple_errors))
def multiple(delta: Number, count: Number) -> Number:
    return select(isnat(delta), NAT, mul(delta, count))


@kernel("multiply", ("qm->m",), cost=0.7, **_checked_by(_reflected_multiple_errors))
def reflected_multiple(count: Number, delta: Number) -> Number:
    return multiple(delta, count)


# Through float64


@inlined
def _as_float(delta: Number) -> Number:
    return select(isnat(delta), NAN, to_float(delta))


@kernel("sign", ("m->d",) * (RELEASE >= (2, 5)))
def sign_as_float(delta: Number) -> Number:
    return sign(_as_float(delta))


@inlined
def _out_of_range(x: Number) -> Number:
    return error_flag(INVALID, isfinite(x) & ((x >= 2.0**63) | (x < -(2.0**63))))


@inlined
def _cast_errors(x: Number, delta: Number) -> Number:
    return _out_of_range(x) | error_flag(INVALID, isinf(x))


@kernel("cast", ("d->m",), errors=_cast_errors)
def as_timedelta(x: Number) -> Number:
    beyond = select(isfinite(x) & (x > 0), OVERFLOWED_TIMEDELTA, NAT)
    return select(fabs(x) < 2.0**63, to_integer(NAT, x), beyond)


@inlined
def _scaling_errors(delta: Number, factor: Number, result: Number) -> Number:
    x = _as_float(delta)
    return arithmetic_errors(x, factor, mul(x, factor)) | _out_of_range(mul(x, factor))


@kernel("multiply", ("md->m",), errors=_scaling_errors, cost=1)
def scaled(delta: Number, factor: Number) -> Number:
    return as_timedelta(mul(_as_float(delta), factor))


@inlined
def _reflected_scaling_errors(factor: Number, delta: Number, result: Number) -> Number:
    return _scaling_errors(delta, factor, result)


@kernel("multiply", ("dm->m",), errors=_reflected_scaling_errors, cost=1)
def reflected_scaled(factor: Number, delta: Number) -> Number:
    return scaled(delta, factor)


@inlined
def _quotient_errors(delta: Number, y: Number, result: Number) -> Number:
    x = _as_float(delta)
    return quotient_errors(x, y, div(x, y)) | _out_of_range(div(x, y))


@inlined
def _quotient_underflows(delta: Number, y: Number, result: Number) -> bool:
    return quotient_underflows(_as_float(delta), y, div(_as_float(delta), y))


@kernel("divide", ("md->m",), errors=_quotient_errors, underflow=_quotient_underflows, cost=1.3)
@kernel(
    "floor_divide", ("md->m",), errors=_quotient_errors, underflow=_quotient_underflows, cost=1.3
)
def quotient_by_float(delta: Number, y: Number) -> Number:
    return as_timedelta(div(_as_float(delta), y))


@inlined
def _ratio_errors(x: Number, y: Number, result: Number) -> Number:
    return quotient_errors(_as_float(x), _as_float(y), result)


@kernel("divide", ("mm->d",), errors=_ratio_errors, cost=1.3)
def ratio(x: Number, y: Number) -> Number:
    return div(_as_float(x), _as_float(y))


# Integer quotients. They use the full-range division, since 13 days in nanoseconds are already
# beyond the 50 bits that one float division can handle.


@kernel("divide", ("mq->m",), cost=2.5, long_chain=True)
@kernel("floor_divide", ("mq->m",), cost=2.5, long_chain=True)  # NumPy truncates here too
def quotient_by_integer(delta: Number, count: Number) -> Number:
    return select(isnat(delta) | (count == 0), NAT, int64_truncated(delta, count)[0])


@inlined
def _rescaling_errors(count: Number, top: Number, bottom: Number, result: Number) -> Number:
    product, lowering = multiple(count, top), select(count < 0, sub(1, bottom), 0)
    in_the_sum = _sum_errors(product, lowering, add(product, lowering))
    return _multiple_errors(count, top, product) | in_the_sum


@kernel("rescale", ("mqq->m",), **_checked_by(_rescaling_errors))
def rescale(count: Number, numerator: Number, denominator: Number) -> Number:
    """A count in another unit, rounded down."""
    lowered = sub(mul(count, numerator), select(count < 0, sub(denominator, 1), 0))
    return select(isnat(count), NAT, int64_truncated(lowered, denominator)[0])


@inlined
def _remainder_errors(x: Number, y: Number, rest: Number) -> Number:
    return error_flag(ZERO_DIVISOR, (y == 0) & ~isnat(x))


@inlined
def _floor_errors(x: Number, y: Number, quotient: Number) -> Number:
    return _remainder_errors(x, y, quotient) | error_flag(INVALID, isnat(x) | isnat(y))


@inlined
def _divmod_errors(x: Number, y: Number, quotient: Number, rest: Number) -> Number:
    return _floor_errors(x, y, quotient)


@kernel("divmod", ("mm->qm",), errors=_divmod_errors, raises=ZERO_DIVISOR, cost=4, long_chain=True)
def divmod_(x: Number, y: Number) -> tuple[Number, Number]:
    quotient, rest = int64_divmod(x, y)
    defined = ~(isnat(x) | isnat(y) | (y == 0))
    return select(defined, quotient, 0), select(defined, rest, NAT)


@kernel(
    "floor_divide", ("mm->q",), errors=_floor_errors, raises=ZERO_DIVISOR, cost=4, long_chain=True
)
def floor_divide(x: Number, y: Number) -> Number:
    return divmod_(x, y)[0]


@kernel(
    "remainder", ("mm->m",), errors=_remainder_errors, raises=ZERO_DIVISOR, cost=4, long_chain=True
)
def remainder(x: Number, y: Number) -> Number:
    return divmod_(x, y)[1]

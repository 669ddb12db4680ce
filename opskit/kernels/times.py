"""Arithmetic of datetime64 and timedelta64, as int64 counts of one unit. NaT is the lowest.

Sums and integer multiples wrap without a warning, as NumPy's do.
"""

from opskit.kernels.classification import isnat
from opskit.kernels.errors import (
    INVALID,
    ZERO_DIVISOR,
    arithmetic_errors,
    error_flag,
    quotient_errors,
    quotient_underflows,
)
from opskit.kernels.int64_division import int64_divmod, int64_truncated
from opskit.kernels.primitives import (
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

NAT = -(2**63)
NAN = float("nan")


@kernel("add", ("Mm->M", "mM->M", "mm->m"), cost=0.7)
def total(x: Number, y: Number) -> Number:
    return select(isnat(x) | isnat(y), NAT, add(x, y))


@kernel("subtract", ("Mm->M", "MM->m", "mm->m"), cost=0.7)
def difference(x: Number, y: Number) -> Number:
    return select(isnat(x) | isnat(y), NAT, sub(x, y))


@kernel("multiply", ("mq->m",), cost=0.7)
def multiple(delta: Number, count: Number) -> Number:
    return select(isnat(delta), NAT, mul(delta, count))


@kernel("multiply", ("qm->m",), cost=0.7)
def reflected_multiple(count: Number, delta: Number) -> Number:
    return multiple(delta, count)


# Through float64


@inlined
def _as_float(delta: Number) -> Number:
    return select(isnat(delta), NAN, to_float(delta))


@inlined
def _out_of_range(x: Number) -> Number:
    return error_flag(INVALID, isfinite(x) & ((x >= 2.0**63) | (x < -(2.0**63))))


@inlined
def _cast_errors(x: Number, delta: Number) -> Number:
    return _out_of_range(x) | error_flag(INVALID, isinf(x))


@kernel("cast", ("d->m",), errors=_cast_errors)
def as_timedelta(x: Number) -> Number:
    return select(fabs(x) < 2.0**63, to_integer(NAT, x), NAT)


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


@kernel("divide", ("mq->m",), cost=2.5)
@kernel("floor_divide", ("mq->m",), cost=2.5)  # NumPy truncates here too
def quotient_by_integer(delta: Number, count: Number) -> Number:
    return select(isnat(delta) | (count == 0), NAT, int64_truncated(delta, count)[0])


@kernel("rescale", ("mqq->m",))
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


@kernel("divmod", ("mm->qm",), errors=_divmod_errors, raises=ZERO_DIVISOR, cost=4)
def divmod_(x: Number, y: Number) -> tuple[Number, Number]:
    quotient, rest = int64_divmod(x, y)
    defined = ~(isnat(x) | isnat(y) | (y == 0))
    return select(defined, quotient, 0), select(defined, rest, NAT)


@kernel("floor_divide", ("mm->q",), errors=_floor_errors, raises=ZERO_DIVISOR, cost=4)
def floor_divide(x: Number, y: Number) -> Number:
    return divmod_(x, y)[0]


@kernel("remainder", ("mm->m",), errors=_remainder_errors, raises=ZERO_DIVISOR, cost=4)
def remainder(x: Number, y: Number) -> Number:
    return divmod_(x, y)[1]

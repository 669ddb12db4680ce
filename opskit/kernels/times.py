"""Arithmetic of datetime64 and timedelta64, as int64 counts of one unit. NaT is the lowest.

Sums and whole multiples wrap without a warning, as NumPy's do.
"""

from opskit.kernels.classes import isnat
from opskit.kernels.errors import (
    INVALID,
    ZERO_DIVISOR,
    arithmetic_errors,
    error_flag,
    quotient_errors,
    quotient_underflows,
)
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
from opskit.kernels.wide_division import wide_divmod, wide_truncated

NAT = -(2**63)
NAN = float("nan")


@kernel("add", ("Mm->M", "mM->M", "mm->m"), cost=0.7)
def total(x: Number, y: Number) -> Number:
    return select(isnat(x) | isnat(y), NAT, add(x, y))


@kernel("subtract", ("Mm->M", "MM->m", "mm->m"), cost=0.7)
def difference(x: Number, y: Number) -> Number:
    return select(isnat(x) | isnat(y), NAT, sub(x, y))


@kernel("multiply", ("mq->m",), cost=0.7)
def multiple(span: Number, count: Number) -> Number:
    return select(isnat(span), NAT, mul(span, count))


@kernel("multiply", ("qm->m",), cost=0.7)
def reflected_multiple(count: Number, span: Number) -> Number:
    return multiple(span, count)


# Through float64


@inlined
def _as_float(span: Number) -> Number:
    return select(isnat(span), NAN, to_float(span))


@inlined
def _out_of_range(x: Number) -> Number:
    return error_flag(INVALID, isfinite(x) & ((x >= 2.0**63) | (x < -(2.0**63))))


@inlined
def _cast_errors(x: Number, span: Number) -> Number:
    return _out_of_range(x) | error_flag(INVALID, isinf(x))


@kernel("cast", ("d->m",), errors=_cast_errors)
def as_span(x: Number) -> Number:
    return select(fabs(x) < 2.0**63, to_integer(NAT, x), NAT)


@inlined
def _scaling_errors(span: Number, factor: Number, result: Number) -> Number:
    x = _as_float(span)
    return arithmetic_errors(x, factor, mul(x, factor)) | _out_of_range(mul(x, factor))


@kernel("multiply", ("md->m",), errors=_scaling_errors, cost=1)
def scaled(span: Number, factor: Number) -> Number:
    return as_span(mul(_as_float(span), factor))


@inlined
def _reflected_scaling_errors(factor: Number, span: Number, result: Number) -> Number:
    return _scaling_errors(span, factor, result)


@kernel("multiply", ("dm->m",), errors=_reflected_scaling_errors, cost=1)
def reflected_scaled(factor: Number, span: Number) -> Number:
    return scaled(span, factor)


@inlined
def _portion_errors(span: Number, y: Number, result: Number) -> Number:
    x = _as_float(span)
    return quotient_errors(x, y, div(x, y)) | _out_of_range(div(x, y))


@inlined
def _portion_underflows(span: Number, y: Number, result: Number) -> bool:
    return quotient_underflows(_as_float(span), y, div(_as_float(span), y))


@kernel("divide", ("md->m",), errors=_portion_errors, underflow=_portion_underflows, cost=1.3)
@kernel("floor_divide", ("md->m",), errors=_portion_errors, underflow=_portion_underflows, cost=1.3)
def portion(span: Number, y: Number) -> Number:
    return as_span(div(_as_float(span), y))


@inlined
def _ratio_errors(x: Number, y: Number, result: Number) -> Number:
    return quotient_errors(_as_float(x), _as_float(y), result)


@kernel("divide", ("mm->d",), errors=_ratio_errors, cost=1.3)
def ratio(x: Number, y: Number) -> Number:
    return div(_as_float(x), _as_float(y))


# Whole quotients, over the whole range: 13 days of nanoseconds outgrow one float step.


@kernel("divide", ("mq->m",), cost=2.5)
@kernel("floor_divide", ("mq->m",), cost=2.5)  # NumPy truncates here too
def whole_portion(span: Number, count: Number) -> Number:
    return select(isnat(span) | (count == 0), NAT, wide_truncated(span, count)[0])


@kernel("rescale", ("mqq->m",))
def rescale(count: Number, times: Number, over: Number) -> Number:
    """A count in another unit, rounded down."""
    lowered = sub(mul(count, times), select(count < 0, sub(over, 1), 0))
    return select(isnat(count), NAT, wide_truncated(lowered, over)[0])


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
    quotient, rest = wide_divmod(x, y)
    defined = ~(isnat(x) | isnat(y) | (y == 0))
    return select(defined, quotient, 0), select(defined, rest, NAT)


@kernel("floor_divide", ("mm->q",), errors=_floor_errors, raises=ZERO_DIVISOR, cost=4)
def floor_divide(x: Number, y: Number) -> Number:
    return divmod_(x, y)[0]


@kernel("remainder", ("mm->m",), errors=_remainder_errors, raises=ZERO_DIVISOR, cost=4)
def remainder(x: Number, y: Number) -> Number:
    return divmod_(x, y)[1]

"""Arithmetic of datetime64 and timedelta64, as int64 counts of one unit. NaT is the lowest.

Sums and whole multiples wrap without a warning, as NumPy's do.
"""

from opskit.kernels.classes import isnat
from opskit.kernels.faults import (
    INVALID,
    ZERO_DIVISOR,
    arithmetic_faults,
    fault,
    quotient_faults,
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
    return fault(INVALID, isfinite(x) & ((x >= 2.0**63) | (x < -(2.0**63))))


@inlined
def _cast_faults(x: Number, span: Number) -> Number:
    return _out_of_range(x) | fault(INVALID, isinf(x))


@kernel("cast", ("d->m",), faults=_cast_faults)
def as_span(x: Number) -> Number:
    return select(fabs(x) < 2.0**63, to_integer(NAT, x), NAT)


@inlined
def _scaling_faults(span: Number, factor: Number, result: Number) -> Number:
    x = _as_float(span)
    return arithmetic_faults(x, factor, mul(x, factor)) | _out_of_range(mul(x, factor))


@kernel("multiply", ("md->m",), faults=_scaling_faults, cost=1)
def scaled(span: Number, factor: Number) -> Number:
    return as_span(mul(_as_float(span), factor))


@inlined
def _reflected_scaling_faults(factor: Number, span: Number, result: Number) -> Number:
    return _scaling_faults(span, factor, result)


@kernel("multiply", ("dm->m",), faults=_reflected_scaling_faults, cost=1)
def reflected_scaled(factor: Number, span: Number) -> Number:
    return scaled(span, factor)


@inlined
def _portion_faults(span: Number, y: Number, result: Number) -> Number:
    x = _as_float(span)
    return quotient_faults(x, y, div(x, y)) | _out_of_range(div(x, y))


@inlined
def _portion_underflows(span: Number, y: Number, result: Number) -> bool:
    return quotient_underflows(_as_float(span), y, div(_as_float(span), y))


@kernel("divide", ("md->m",), faults=_portion_faults, underflow=_portion_underflows, cost=1.3)
@kernel("floor_divide", ("md->m",), faults=_portion_faults, underflow=_portion_underflows, cost=1.3)
def portion(span: Number, y: Number) -> Number:
    return as_span(div(_as_float(span), y))


@inlined
def _ratio_faults(x: Number, y: Number, result: Number) -> Number:
    return quotient_faults(_as_float(x), _as_float(y), result)


@kernel("divide", ("mm->d",), faults=_ratio_faults, cost=1.3)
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
def _remainder_faults(x: Number, y: Number, rest: Number) -> Number:
    return fault(ZERO_DIVISOR, (y == 0) & ~isnat(x))


@inlined
def _floor_faults(x: Number, y: Number, quotient: Number) -> Number:
    return _remainder_faults(x, y, quotient) | fault(INVALID, isnat(x) | isnat(y))


@inlined
def _divmod_faults(x: Number, y: Number, quotient: Number, rest: Number) -> Number:
    return _floor_faults(x, y, quotient)


@kernel("divmod", ("mm->qm",), faults=_divmod_faults, cost=4)
def divmod_(x: Number, y: Number) -> tuple[Number, Number]:
    quotient, rest = wide_divmod(x, y)
    defined = ~(isnat(x) | isnat(y) | (y == 0))
    return select(defined, quotient, 0), select(defined, rest, NAT)


@kernel("floor_divide", ("mm->q",), faults=_floor_faults, cost=4)
def floor_divide(x: Number, y: Number) -> Number:
    return divmod_(x, y)[0]


@kernel("remainder", ("mm->m",), faults=_remainder_faults, cost=4)
def remainder(x: Number, y: Number) -> Number:
    return divmod_(x, y)[1]

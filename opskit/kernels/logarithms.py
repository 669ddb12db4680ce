"""Logarithms: `log(x) = k log(2) + log(1 + f)`, where `1 + f` lies between sqrt(1/2) and sqrt(2).

With `s = f / (2 + f)`, `log(1 + f)` is `2 atanh(s)`, whose series converges quickly.
"""

import numpy as np

from opskit.kernels.coefficients import (
    LN2,
    LOG,
    LOG2_E,
    LOG10_E,
    LOG_TO_TWO,
    SHORT_LN2,
    SHORT_LOG10_2,
)
from opskit.kernels.errors import DIVIDE, INVALID, OVERFLOW, error_flag
from opskit.kernels.exponent_scaling import split, split_normal
from opskit.kernels.exponentials import UNARY, exp, exp2
from opskit.kernels.float16 import narrow, widen
from opskit.kernels.precision import by_dtype
from opskit.kernels.primitives import (
    Number,
    add,
    copysign,
    div,
    fabs,
    fma,
    horner,
    inlined,
    isfinite,
    isinf,
    isnan,
    like,
    mul,
    select,
    smallest_normal,
    sub,
)
from opskit.kernels.record import FLOATS, describe, kernel, loops


@inlined
def _beyond_linear(f: Number, small: Number) -> Number:
    """`log(1 + f) - f + small`, which is `s**3 P(s**2) - s f + small`."""
    s = div(f, add(f, 2))
    z = mul(s, s)
    return fma(-s, fma(-z, horner(z, by_dtype(z, LOG)), f), small)


@inlined
def _with_log_limits(x: Number, ordinary: Number) -> Number:
    """`ordinary` for a positive finite `x`, and otherwise `log(x)`."""
    edge = select(x == 0, like(x, -np.inf), select(x < np.inf, ordinary, x))
    return select(x < 0, like(x, np.nan), edge)


@inlined
def _errors(x: Number, result: Number) -> Number:
    return select(x < 0, np.uint8(INVALID), error_flag(DIVIDE, x == 0))


@inlined
def log_of_parts(k: Number, f: Number) -> Number:
    """`log(2**k (1 + f))`. Seeded random numbers rest on its bits."""
    ln2, ln2_low = by_dtype(f, SHORT_LN2)
    return fma(k, ln2, f + _beyond_linear(f, mul(k, ln2_low)))


@inlined
def _natural(k: Number, m: Number) -> Number:
    return log_of_parts(k, sub(m, 1))


@inlined
def _log_times(f: Number, factor: Number, factor_low: Number, small: Number) -> Number:
    """`log(1 + f) * factor + small`.

    The factor magnifies errors, so here the rounded `s` enters only the cubic term.
    """
    s = div(f, add(f, 2))
    z, half = mul(s, s), mul(f, 0.5)
    cubic = fma(half, f, mul(z, horner(z, by_dtype(z, LOG))))
    beyond = fma(-half, f, fma(s, cubic, mul(f, div(factor_low, factor))))
    return fma(f, factor, fma(beyond, factor, small))


@inlined
def _binary(k: Number, m: Number) -> Number:
    factor, factor_low = by_dtype(m, LOG2_E)
    return k + _log_times(sub(m, 1), factor, factor_low, like(m, -0.0))


@inlined
def _decimal(k: Number, m: Number) -> Number:
    (factor, factor_low), (step, step_low) = by_dtype(m, LOG10_E), by_dtype(m, SHORT_LOG10_2)
    return fma(k, step, _log_times(sub(m, 1), factor, factor_low, mul(k, step_low)))


@inlined
def _if_normal(x: Number, ordinary: Number) -> tuple[Number, bool]:
    """An attempt's result, and whether it is right. NaN and inf pass: real data is full of them."""
    return select(x < np.inf, ordinary, x), ~(x < smallest_normal(x))


@inlined
def _attempt_log(x: Number) -> tuple[Number, bool]:
    return _if_normal(x, _natural(*split_normal(x)))


@inlined
def _attempt_log2(x: Number) -> tuple[Number, bool]:
    return _if_normal(x, _binary(*split_normal(x)))


@inlined
def _attempt_log10(x: Number) -> tuple[Number, bool]:
    return _if_normal(x, _decimal(*split_normal(x)))


_LOG = {"ulp": 1, "cost": 0.8, "domain": ((0.01, 100),)}


@kernel("log", loops("x->x", "fd"), attempt=_attempt_log, errors=_errors, **_LOG)
def log(x: Number) -> Number:
    return _with_log_limits(x, _natural(*split(x)))


@describe(
    "xlogy",
    special="`x * log(y)`, but 0 where `x` is 0 and `y` is not NaN.",
    reference=lambda mp, x, y: x * mp.log(y),
    digests={"xlogy-ff_f": "f4e8e064bf3326a73d25", "xlogy-dd_d": "d95d01ada07a6e9131e8"},
)
@kernel("xlogy", loops("xx->x", "fd"), ulp=3, cost=6, domain=((-10, 10), (0.01, 100)))
def xlogy(x: Number, y: Number) -> Number:
    return select((x == 0) & ~isnan(y), like(x, 0), mul(x, log(y)))


@kernel("log2", loops("x->x", "fd"), attempt=_attempt_log2, errors=_errors, **_LOG)
def log2(x: Number) -> Number:
    return _with_log_limits(x, _binary(*split(x)))


@kernel("log10", loops("x->x", "fd"), attempt=_attempt_log10, errors=_errors, **_LOG)
def log10(x: Number) -> Number:
    return _with_log_limits(x, _decimal(*split(x)))


# A widened float16 is never subnormal and its logarithm always fits, so neither is checked.


@inlined
def _near_one(m: Number) -> Number:
    """`log(m)`. For a float16 result it is accurate enough to round this before changing base."""
    return sub(m, 1) + _beyond_linear(sub(m, 1), like(m, -0.0))


@inlined
def _half_errors(half: Number, result: Number) -> Number:
    return _errors(widen(half), result)


@kernel("log", ("e->e",), errors=_half_errors, raw_halves=True, **_LOG)
def half_log(half: Number) -> Number:
    x = widen(half)
    return narrow(_with_log_limits(x, _natural(*split_normal(x))))


@kernel("log2", ("e->e",), errors=_half_errors, raw_halves=True, **_LOG)
def half_log2(half: Number) -> Number:
    x = widen(half)
    k, m = split_normal(x)
    return narrow(_with_log_limits(x, fma(_near_one(m), by_dtype(x, LOG2_E)[0], k)))


@kernel("log10", ("e->e",), errors=_half_errors, raw_halves=True, **_LOG)
def half_log10(half: Number) -> Number:
    x = widen(half)
    (k, m), (step, step_low) = split_normal(x), by_dtype(x, SHORT_LOG10_2)
    rest = fma(_near_one(m), by_dtype(x, LOG10_E)[0], mul(k, step_low))
    return narrow(_with_log_limits(x, fma(k, step, rest)))


@inlined
def log1p_of_pair(x: Number, x_low: Number, doublings: Number) -> Number:
    """`log((1 + x + x_low) * 2**doublings)`, for a finite `x` above -1."""
    ln2, ln2_low = by_dtype(x, SHORT_LN2)
    total = add(x, 1)
    k, m = split_normal(total)
    f = select(k == 0, x, sub(m, 1))
    lost = select(k == 0, x_low, (x - sub(total, 1)) + x_low)
    k = add(k, doublings)
    return fma(k, ln2, f + _beyond_linear(f, fma(k, ln2_low, div(lost, total))))


@inlined
def _log1p_errors(x: Number, result: Number) -> Number:
    return _errors(add(x, 1), result)


@kernel("log1p", UNARY, errors=_log1p_errors, ulp=1, cost=0.8, domain=((-0.9, 10),))
def log1p(x: Number) -> Number:
    minus_zero = like(x, -0.0)  # adding it, unlike 0.0, compiles to no instruction
    return _with_log_limits(add(x, 1), copysign(log1p_of_pair(x, minus_zero, minus_zero), x))


@inlined
def _log1p_to_one(x: Number) -> Number:
    """For `x` from 0 to 1, which needs no reduction."""
    s = div(x, add(x, 2))
    z = mul(s, s)
    return fma(-s, fma(-z, horner(z, by_dtype(z, LOG_TO_TWO)), x), x)


@inlined
def _sum_errors(x: Number, y: Number, result: Number) -> Number:
    # NumPy subtracts the operands, and compares the difference with a signalling >.
    apart = isinf(x - y) & isfinite(x) & isfinite(y)
    return error_flag(OVERFLOW, apart) | error_flag(INVALID, isnan(result))


@inlined
def _sum_underflows(x: Number, y: Number, result: Number) -> bool:
    return (exp(-fabs(x - y)) < smallest_normal(x)) & isfinite(x - y)


@inlined
def _sum2_underflows(x: Number, y: Number, result: Number) -> bool:
    return (exp2(-fabs(x - y)) < smallest_normal(x)) & isfinite(x - y)


_SUM = {
    "errors": _sum_errors,
    "finite_errors": True,
    "ulp": 2,
    "cost": 18,
    "domain": ((-10, 10), (-10, 10)),
}


@kernel("logaddexp", loops("xx->x", FLOATS), underflow=_sum_underflows, **_SUM)
def logaddexp(x: Number, y: Number) -> Number:
    gain = _log1p_to_one(exp(-fabs(x - y)))
    return select(x > y, x, y) + select(x == y, by_dtype(x, LN2)[0], gain)


@kernel("logaddexp2", loops("xx->x", FLOATS), underflow=_sum2_underflows, **_SUM)
def logaddexp2(x: Number, y: Number) -> Number:
    gain = _log1p_to_one(exp2(-fabs(x - y)))
    return select(x == y, add(x, 1), fma(gain, by_dtype(x, LOG2_E)[0], select(x > y, x, y)))

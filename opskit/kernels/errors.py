"""The error flags, and the rules for floating-point exceptions that several operators share.

A rule computes the flags from the operands and results. It never reads the processor's flags: those
are lost in worker threads, polluted by discarded SIMD lanes, and absent on a GPU.
"""

import numpy as np

from opskit.kernels.primitives import (
    Number,
    div,
    epsilon,
    fabs,
    fma,
    inlined,
    isfinite,
    isinf,
    isnan,
    like,
    mul,
    select,
    smallest_normal,
)

DIVIDE, OVERFLOW, UNDERFLOW, INVALID = 1, 2, 4, 8  # as NumPy numbers them
ZERO_DIVISOR, NEGATIVE_POWER, TIME_OVERFLOW = (16, 32, 64)  # NumPy has no flags for these
OUT_OF_BOUNDS = NEGATIVE_POWER  # each step has flags of its own, and no step has both errors
RAISED = 64, 128  # in a step of a user's operator: the exceptions that its record lists
REFUSED = NEGATIVE_POWER | sum(RAISED)  # Python's exceptions, whatever the settings


@inlined
def error_flag(kind: int, happened: bool) -> Number:
    return select(happened, np.uint8(kind), 0)


@inlined
def fresh_nan(x: Number, y: Number, result: Number) -> Number:
    """Invalid operation: the result is NaN although neither operand is."""
    return error_flag(INVALID, isnan(result) & ~(isnan(x) | isnan(y)))


@inlined
def fresh_infinity(x: Number, result: Number) -> Number:
    """Overflow: an infinity from a finite operand."""
    return error_flag(OVERFLOW, isinf(result) & isfinite(x))


@inlined
def arithmetic_errors(x: Number, y: Number, result: Number) -> Number:
    """IEEE 754's rule for a sum or product."""
    return fresh_nan(x, y, result) | error_flag(OVERFLOW, isinf(result) & isfinite(x) & isfinite(y))


@inlined
def quotient_errors(x: Number, y: Number, result: Number) -> Number:
    """IEEE 754's rule for a quotient: `inf / 0` raises no exception."""
    pole_or_overflow = select(y == 0, np.uint8(DIVIDE), OVERFLOW)
    return select(isinf(result) & isfinite(x), pole_or_overflow, fresh_nan(x, y, result))


@inlined
def headroom(x: Number) -> Number:
    """A power of two that lifts a subnormal, and the error of its product, into normal range."""
    return div(like(x, 1), mul(epsilon(x), mul(epsilon(x), epsilon(x))))


@inlined
def quotient_underflows(x: Number, y: Number, result: Number) -> bool:
    """x86's rule for underflow: the result is inexact, and below normal range after rounding."""
    lift = headroom(x)
    tiny = fabs(div(mul(x, lift), y)) < mul(smallest_normal(x), lift)
    inexact = fma(mul(result, lift), y, -mul(x, lift)) != 0
    return tiny & inexact & isfinite(y)

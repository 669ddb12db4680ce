"""Fault bits, and the rules that several operators share.

A rule looks at operands and results, never at the processor's flags: those are lost in worker
threads, polluted by discarded vector lanes, and absent on a GPU.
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
ZERO_DIVISOR, NEGATIVE_POWER = 16, 32  # of integers


@inlined
def error_flag(kind: int, happened: bool) -> Number:
    return select(happened, np.uint8(kind), 0)


@inlined
def fresh_nan(x: Number, y: Number, result: Number) -> Number:
    """Invalid: a NaN from operands that were none."""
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
    """IEEE 754's rule for a quotient: `inf / 0` is no fault."""
    blew_up = isinf(result) & isfinite(x)
    return (
        fresh_nan(x, y, result)
        | error_flag(DIVIDE, blew_up & (y == 0))
        | error_flag(OVERFLOW, blew_up & (y != 0))
    )


@inlined
def headroom(x: Number) -> Number:
    """A power of two that lifts a subnormal, and the error of its product, into normal range."""
    return div(like(x, 1), mul(epsilon(x), mul(epsilon(x), epsilon(x))))


@inlined
def quotient_underflows(x: Number, y: Number, result: Number) -> bool:
    """Tiny after rounding and inexact, as x86 has it."""
    lift = headroom(x)
    tiny = fabs(div(mul(x, lift), y)) < mul(smallest_normal(x), lift)
    inexact = fma(mul(result, lift), y, -mul(x, lift)) != 0
    return tiny & inexact & isfinite(y)

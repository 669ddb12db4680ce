"""Sums, products and counts."""

from typing import Any

from opskit.compositions.common import (
    BOOL,
    INTP,
    add,
    cast,
    counter_for,
    leave_bools_to_numpy,
    logical_and,
    logical_or,
    multiply,
    without_nans,
)
from opskit.compositions.parameters import Array, Axes, Dtype, Flag, Initial, Mask, Out, Summable
from opskit.frontend.arguments import Fallback
from opskit.fusion.composition import composition
from opskit.fusion.trace import running
from opskit.internals.numpy_internals import NO_VALUE
from opskit.kernels.installed_numpy import RELEASE


@composition(rounds=True)
def sum(
    a: Summable, axis: Axes, dtype: Dtype, out: Out, keepdims: Flag, initial: Initial, where: Mask
) -> Any:
    return add.reduce(a, axis, dtype, out, keepdims, initial, where)


@composition(rounds=True)
def prod(
    a: Array, axis: Axes, dtype: Dtype, out: Out, keepdims: Flag, initial: Initial, where: Mask
) -> Any:
    return multiply.reduce(a, axis, dtype, out, keepdims, initial, where)


@composition(rounds=True)
def nansum(
    a: Summable, axis: Axes, dtype: Dtype, out: Out, keepdims: Flag, initial: Initial, where: Mask
) -> Any:
    return add.reduce(without_nans(a, 0), axis, dtype, out, keepdims, initial, where)


@composition(rounds=True)
def nanprod(
    a: Array, axis: Axes, dtype: Dtype, out: Out, keepdims: Flag, initial: Initial, where: Mask
) -> Any:
    return multiply.reduce(without_nans(a, 1), axis, dtype, out, keepdims, initial, where)


@composition()
def any(a: Array, axis: Axes, out: Out, keepdims: Flag, where: Mask) -> Any:
    leave_bools_to_numpy(a)
    return logical_or.reduce(a, axis, bool, out, keepdims, NO_VALUE, where)


@composition()
def all(a: Array, axis: Axes, out: Out, keepdims: Flag, where: Mask) -> Any:
    leave_bools_to_numpy(a)
    return logical_and.reduce(a, axis, bool, out, keepdims, NO_VALUE, where)


@composition()
def count_nonzero(a: Array, axis: Axes, keepdims: Flag) -> Any:
    if len(axis) == a.ndim:
        if RELEASE < (2, 3) and not running.trace.on_device:
            raise Fallback("this NumPy may give the count as a Python int")
        leave_bools_to_numpy(a)
    return cast(add.reduce(cast(a, BOOL), axis, counter_for(a, axis), None, keepdims), INTP)

"""Sums, products and counts."""

from typing import Any

import numpy as np

from opskit.compositions.common import add, logical_and, logical_or, multiply, without_nans
from opskit.compositions.parameters import (
    Array,
    Axes,
    Dtype,
    Flag,
    Initial,
    Mask,
    OptionalAxes,
    Out,
    Summable,
)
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
    return logical_or.reduce(a, axis, bool, out, keepdims, NO_VALUE, where)


@composition()
def all(a: Array, axis: Axes, out: Out, keepdims: Flag, where: Mask) -> Any:
    return logical_and.reduce(a, axis, bool, out, keepdims, NO_VALUE, where)


@composition()
def count_nonzero(a: Array, axis: OptionalAxes, keepdims: Flag) -> Any:
    count = add.reduce(a.astype(bool, copy=False), axis, np.intp, None, keepdims)
    is_int = RELEASE < (2, 3) and axis is None and not keepdims and not running.trace.on_device
    return int(count) if is_int else count

"""Means and variances. A variance takes two passes, so that a large mean cancels no digits."""

from typing import Any

import numpy as np

from opskit.compositions.common import (
    DOUBLE,
    HALF,
    INTP,
    SINGLE,
    Value,
    alarm_if,
    cast,
    counter_for,
    known,
    length_of,
    squared,
    without_nans,
)
from opskit.compositions.parameters import (
    Array,
    Axes,
    Dtype,
    Flag,
    Mask,
    OptionalAxes,
    OptionalOperand,
    OptionalReal,
    Out,
    Real,
    is_scalar,
)
from opskit.compositions.registry import composition
from opskit.frontend.arguments import Fallback
from opskit.kernels.installed_numpy import RELEASE
from opskit.schedule.forms import like
from opskit.trace.recording import ignoring
from opskit.trace.rules import elementwise
from opskit.trace.rules.reductions import total


def _dtypes(a: Array, dtype: Dtype, widens: bool = True) -> tuple[Dtype, Dtype]:
    """That of the sums and that of the result. None is whichever the sum has by itself."""
    if dtype is None and a.dtype.kind in "biu":
        return DOUBLE, None
    return (SINGLE, HALF) if dtype is None and a.dtype.char == "e" and widens else (dtype, None)


def _require_inexact(dtype: Dtype, out: Out) -> None:
    for each in (dtype, None if out is None else out.dtype):
        if each is not None and each.kind not in "fc":
            raise Fallback(f"the result is to have the dtype {each}")


def _count(a: Array, axis: Axes, keepdims: bool, where: Mask) -> Any:
    if where is True:
        return known(np.intp, length_of(a, axis))
    terms = where if where.shape == a.shape else np.broadcast_to(where, a.shape)
    return total(terms, axis, counter_for(a, axis), None, keepdims)


def _numbers(a: Array, where: Mask) -> Any:
    return a == a if where is True else (a == a) & where


def _divided(sums: Any, count: Value, out: Out = None, dtype: Dtype = None) -> Any:
    """In the memory order of the sums."""
    if out is not None:
        return np.divide(out, count, out=out, casting="unsafe")
    quotient, dtype = sums / count, dtype or sums.dtype
    if not sums.ndim or quotient.form == like(sums.form, dtype):
        return cast(quotient, dtype)
    return elementwise.cast(quotient, dtype, like(sums.form, dtype))


@composition(rounds=True, warns=True)
def mean(a: Array, axis: Axes, dtype: Dtype, out: Out, keepdims: Flag, where: Mask) -> Value:
    count = _count(a, axis, keepdims, where)
    alarm_if(count == 0, RuntimeWarning, "Mean of empty slice" + ("." if RELEASE < (2, 4) else ""))
    dtype, narrow = _dtypes(a, dtype)
    return _divided(total(a, axis, dtype, out, keepdims, where=where), count, out, narrow)


@composition(rounds=True, warns=True)
def nanmean(a: Array, axis: Axes, dtype: Dtype, out: Out, keepdims: Flag, where: Mask) -> Value:
    if a.dtype.kind not in "fc":
        return mean.record(a, axis, dtype, out, keepdims, where=where)
    _require_inexact(dtype, out)
    dtype, narrow = _dtypes(a, dtype, out is None)
    count = _count(a, axis, keepdims, _numbers(a, where))
    sums = total(without_nans(a, 0), axis, dtype, out, keepdims, where=where)
    with ignoring("divide", "invalid"):
        result = _divided(sums, count, out, narrow)
    alarm_if(count == 0, RuntimeWarning, "Mean of empty slice")
    return result


def _weighted(a: Array, axis: OptionalAxes, weights: Any, keepdims: bool) -> tuple[Value, Value]:
    if weights.shape != a.shape:  # they lie along `axis` alone
        if axis is None or weights.shape != tuple(a.shape[each] for each in axis):
            raise ValueError("the weights do not fit the array")
        weights = weights.transpose(sorted(range(len(axis)), key=axis.__getitem__))
        weights = weights.reshape([n if each in axis else 1 for each, n in enumerate(a.shape)])
    dtype = np.result_type(a.dtype, weights.dtype, DOUBLE if a.dtype.kind in "biu" else bool)
    scale = total(weights, axis, dtype, None, keepdims)
    alarm_if(scale == 0, ZeroDivisionError, "Weights sum to zero, can't be normalized")
    return total(np.multiply(a, weights, dtype=dtype), axis, None, None, keepdims) / scale, scale


@composition(rounds=True, warns=True)
def average(
    a: Array, axis: OptionalAxes, weights: OptionalOperand, returned: Flag, keepdims: Flag
) -> Value | tuple[Value, Value]:
    if is_scalar(weights):
        raise Fallback("the weight is a scalar")
    if weights is None:
        result = mean.record(a, axis, keepdims=keepdims)
        scale = known(result.dtype.type, a.size // result.size)
    else:
        result, scale = _weighted(a, axis, weights, keepdims)
    if returned and scale.shape != result.shape:
        return result, np.full_like(result, 0, order="C") + scale
    return (result, scale) if returned else result


def _freedom(count: Any, a: Array, axis: Axes, keepdims: bool, ddof: Real) -> Any:
    """`count` has kept its axes, if it has any."""
    if count.ndim and not keepdims:
        count = count.reshape([n for each, n in enumerate(a.shape) if each not in axis])
    return cast(count, INTP) - ddof


def _var(
    a: Array, axis: Axes, dtype: Dtype, out: Out, ddof: Real, keepdims: bool, where: Mask, mean: Any
) -> Any:
    count = _count(a, axis, is_partial := len(axis) < a.ndim, where)
    freedom = _freedom(count, a, axis, keepdims, ddof)
    alarm_if(freedom <= 0, RuntimeWarning, "Degrees of freedom <= 0 for slice")
    if mean is None:
        sums = total(a, axis, dtype, None, is_partial, where=where)
        mean = _divided(sums, count) if sums.ndim else cast(np.divide(sums, count), sums.dtype)
    sums = total(squared(a - mean), axis, dtype, out, keepdims, where=where)
    return _divided(sums, np.maximum(freedom, 0), out)


def _nanvar(
    a: Array, axis: Axes, dtype: Dtype, out: Out, ddof: Real, keepdims: bool, where: Mask, mean: Any
) -> Any:
    count = _count(a, axis, is_partial := len(axis) < a.ndim, counts := _numbers(a, where))
    if mean is None:
        sums = total(without_nans(a, 0), axis, dtype, None, is_partial, where=where)
        mean = _divided(sums, np.maximum(count, 1))
    deviations = np.where(counts, np.where(counts, a, 0) - mean, 0)
    deviations = deviations if dtype else deviations.astype(a.dtype.type, copy=False)
    sums = total(squared(deviations), axis, dtype, out, keepdims)
    is_free = (freedom := _freedom(count, a, axis, keepdims, ddof)) > 0
    with ignoring("divide", "invalid"):
        result = _divided(sums, freedom / is_free * is_free, out)  # NaN where there is no freedom
    alarm_if(freedom <= 0, RuntimeWarning, "Degrees of freedom <= 0 for slice.")
    return result


def _spread(name: str, skips_nans: bool, is_root: bool) -> object:
    def body(
        a: Array,
        axis: Axes,
        dtype: Dtype,
        out: Out,
        ddof: Real,
        keepdims: Flag,
        where: Mask,
        mean: OptionalOperand,
        correction: OptionalReal,
    ) -> Value:
        _require_inexact(dtype, out)
        if correction is not None and ddof != 0:
            raise ValueError("ddof and correction can't be provided simultaneously.")
        ddof = ddof if correction is None else correction
        dtype, narrow = _dtypes(a, dtype, out is None and mean is None)
        variance = _nanvar if skips_nans and a.dtype.kind in "fc" else _var
        x = variance(a, axis, dtype, out, ddof, keepdims, where, mean)
        if is_root:
            x = np.sqrt(x) if out is None else np.sqrt(out, out=out)
        return cast(x, narrow) if narrow else x

    body.__name__ = name
    return composition(rounds=True, warns=True)(body)


var, nanvar = _spread("var", False, False), _spread("nanvar", True, False)
std, nanstd = _spread("std", False, True), _spread("nanstd", True, True)

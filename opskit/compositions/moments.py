"""Means and variances. A variance takes two passes, so that a large mean cancels no digits."""

from typing import Any

import numpy as np

from opskit.compositions.common import (
    DOUBLE,
    HALF,
    INTP,
    SINGLE,
    add,
    as_scalar,
    cast,
    counter_for,
    length_of,
    raise_if,
    reduced_shape,
    squared,
    warn_if,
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
    described,
)
from opskit.frontend.arguments import Fallback
from opskit.fusion.composition import composition, untraced
from opskit.internals.numpy_internals import NO_VALUE
from opskit.kernels.installed_numpy import RELEASE


@untraced
def _dtypes(a: Any, dtype: Any, widens: bool = True) -> tuple[Any, Any]:
    """That of the sums and that of the result. None is whichever the sum has by itself."""
    given = described(a).dtype
    if dtype is None and given.kind in "biu":
        return DOUBLE, None
    return (SINGLE, HALF) if dtype is None and given.char == "e" and widens else (dtype, None)


@untraced
def _require_inexact(dtype: Any, out: Any) -> None:
    for each in (dtype, None if out is None else described(out).dtype):
        if each is not None and each.kind not in "fc":
            raise Fallback(f"the result is to have the dtype {each}")


def _count(a: Any, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is True:
        return np.intp(length_of(a.shape, axis))
    terms = where if where.shape == a.shape else np.broadcast_to(where, a.shape)
    return add.reduce(terms, axis, counter_for(a, axis), None, keepdims)


def _numbers(a: Any, where: Any) -> Any:
    return a == a if where is True else (a == a) & where


@untraced
def _lie_apart(total: Any, count: Any) -> bool:
    """Whether their quotient might not have the memory order of the total."""
    total, count = described(total), described(count)
    pairs = zip(total.shape, total.strides, count.strides, strict=False)
    return any(n > 1 and x * count.dtype.itemsize != y * total.dtype.itemsize for n, x, y in pairs)


def _divided(total: Any, count: Any, out: Any = None, dtype: Any = None) -> Any:
    if out is not None or _lie_apart(total, count):
        np.divide(total, count, out=total, casting="unsafe")
        return total.astype(dtype) if dtype and out is None else total
    return cast(total / count, dtype or total.dtype)


def _mean(a: Any, axis: Any, dtype: Any, out: Any, keepdims: bool, where: Any) -> Any:
    count = _count(a, axis, keepdims, where)
    warn_if(count == 0, "Mean of empty slice" + "." * (RELEASE < (2, 4)))
    dtype, narrow = _dtypes(a, dtype)
    return _divided(add.reduce(a, axis, dtype, out, keepdims, NO_VALUE, where), count, out, narrow)


@composition(rounds=True)
def mean(a: Array, axis: Axes, dtype: Dtype, out: Out, keepdims: Flag, where: Mask) -> Any:
    return _mean(a, axis, dtype, out, keepdims, where)


@composition(rounds=True)
def nanmean(a: Array, axis: Axes, dtype: Dtype, out: Out, keepdims: Flag, where: Mask) -> Any:
    if a.dtype.kind not in "fc":
        return _mean(a, axis, dtype, out, keepdims, where)
    _require_inexact(dtype, out)
    dtype, narrow = _dtypes(a, dtype, out is None)
    count = _count(a, axis, keepdims, _numbers(a, where))
    total = add.reduce(without_nans(a, 0), axis, dtype, out, keepdims, NO_VALUE, where)
    with np.errstate(divide="ignore", invalid="ignore"):
        result = _divided(total, count, out, narrow)
    warn_if(count == 0, "Mean of empty slice")
    return result


@untraced
def _weights_shape(shape: Any, weights: Any, axis: Any) -> tuple[Any, Any]:
    """How to transpose and reshape weights that lie along `axis` alone."""
    if axis is None or described(weights).shape != tuple(shape[each] for each in axis):
        raise Fallback("the weights do not fit the array") from ValueError()
    order = tuple(sorted(range(len(axis)), key=axis.__getitem__))
    return order, tuple(extent if each in axis else 1 for each, extent in enumerate(shape))


def _weighted(a: Any, axis: Any, weights: Any, keepdims: bool) -> tuple[Any, Any]:
    if weights.shape != a.shape:
        order, shape = _weights_shape(a.shape, weights, axis)
        weights = weights.transpose(order).reshape(shape)
    dtype = np.result_type(a.dtype, weights.dtype, DOUBLE if a.dtype.kind in "biu" else bool)
    scale = add.reduce(weights, axis, dtype, None, keepdims)
    raise_if(scale == 0, ZeroDivisionError, "Weights sum to zero, can't be normalized")
    total = add.reduce(np.multiply(a, weights, dtype=dtype), axis, None, None, keepdims)
    return total / scale, scale


@composition(rounds=True)
def average(
    a: Array, axis: OptionalAxes, weights: OptionalOperand, returned: Flag, keepdims: Flag
) -> Any:
    if not a.size or (weights is not None and not np.ndim(weights)):
        raise Fallback("the array is empty, or the weight is a scalar")
    if weights is None:
        result = _mean(
            a, tuple(range(a.ndim)) if axis is None else axis, None, None, keepdims, True
        )
        scale = result.dtype.type(a.size / result.size)
    else:
        result, scale = _weighted(a, axis, weights, keepdims)
    if returned and scale.shape != result.shape:
        return result, np.full_like(result, scale, order="C")
    return (result, scale) if returned else result


def _freedom(count: Any, shape: Any, ddof: Any) -> Any:
    """`count` has kept its axes."""
    if count.ndim:
        count = count.reshape(shape) if shape else as_scalar(count)
    return cast(count, INTP) - ddof


def _var(
    a: Any, axis: Any, dtype: Any, out: Any, ddof: Any, keepdims: bool, where: Any, mean: Any
) -> Any:
    count = _count(a, axis, True, where)
    freedom = _freedom(count, reduced_shape(a.shape, axis, keepdims), ddof)
    warn_if(freedom <= 0, "Degrees of freedom <= 0 for slice")
    if mean is None:
        mean = _divided(add.reduce(a, axis, dtype, None, True, NO_VALUE, where), count)
    total = add.reduce(squared(a - mean), axis, dtype, out, keepdims, NO_VALUE, where)
    return _divided(total, np.maximum(freedom, 0), out)


def _nanvar(
    a: Any, axis: Any, dtype: Any, out: Any, ddof: Any, keepdims: bool, where: Any, mean: Any
) -> Any:
    # Each pass tests for NaN anew, which costs less than keeping the answers.
    count = _count(a, axis, True, _numbers(a, where))
    if mean is None:
        total = add.reduce(without_nans(a, 0), axis, dtype, None, True, NO_VALUE, where)
        mean = _divided(total, np.maximum(count, 1))
    counts = _numbers(a, where)
    deviations = np.where(counts, np.where(counts, a, 0) - mean, 0)
    deviations = deviations if dtype else deviations.astype(a.dtype.type, copy=False)
    total = add.reduce(squared(deviations), axis, dtype, out, keepdims)
    del counts, deviations
    freedom = _freedom(count, total.shape, ddof)
    is_free = freedom > 0
    with np.errstate(divide="ignore", invalid="ignore"):
        # NaN where there is no freedom. `np.where` would not let a scalar stay pending.
        result = _divided(total, freedom / is_free * is_free, out)
    warn_if(freedom <= 0, "Degrees of freedom <= 0 for slice.")
    return result


def _spread(name: str, skips_nans: bool, is_root: bool) -> Any:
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
    ) -> Any:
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
    return composition(rounds=True)(body)


var, nanvar = _spread("var", False, False), _spread("nanvar", True, False)
std, nanstd = _spread("std", False, True), _spread("nanstd", True, True)

"""NumPy's helpers that are a formula of their arguments' elements."""

import math
from typing import Any

import numpy as np

from opskit.compositions.common import Value, cast, holds, in_c_order, known, squared
from opskit.compositions.contractions import dot
from opskit.compositions.joining import joined
from opskit.compositions.parameters import (
    Anything,
    Array,
    Count,
    Dtype,
    Flag,
    Operand,
    Operands,
    OptionalAxes,
    OptionalReal,
    Plain,
    Real,
    is_scalar,
)
from opskit.compositions.registry import composition
from opskit.frontend.arguments import Fallback
from opskit.trace.rules.reductions import reduce_by, total
from opskit.trace.rules.sources import arange


@composition(grows=True)
def outer(a: Array, b: Array) -> Value:
    return a.reshape(-1, 1) * b.reshape(1, -1)


@composition()
def cross(a: Plain, b: Plain) -> Value:
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise Fallback("the vectors do not have three components")
    dtype = np.promote_types(a.dtype, b.dtype)
    a, b = (cast(x, dtype)[..., None] for x in (a, b))
    pairs = (1, 2), (2, 0), (0, 1)
    parts = [a[..., i, :] * b[..., j, :] - a[..., j, :] * b[..., i, :] for i, j in pairs]
    return joined(parts, -1, any_order=True)


def _assigned(value: complex, dtype: np.dtype) -> np.generic:
    """A scalar as `np.copyto` stores it. Raises where that would warn."""
    with np.errstate(all="raise"):
        return np.array(value).astype(dtype, casting="same_kind")[()]


@composition()
def select(condlist: Operands, choicelist: Operands, default: Operand) -> Value:
    are_masks = all(not is_scalar(x) and x.dtype == bool for x in condlist)
    if not (are_masks and len(choicelist) == len(condlist) > 0):
        raise Fallback("there is not one array of bools for each choice")
    given = [*choicelist, default]
    dtype = np.result_type(*given, condlist[0])
    *choices, result = (
        known(_assigned, x, dtype) if is_scalar(x) else cast(x, dtype) for x in given
    )
    for condition, choice in zip(condlist[::-1], choices[::-1], strict=True):
        result = np.where(condition, choice, result)
    return in_c_order(result)


@composition()
def nan_to_num(x: Plain, copy: Flag, nan: Real, posinf: OptionalReal, neginf: OptionalReal) -> Any:
    if x.dtype.kind != "f" or not copy or x.form.may_overlap_itself():
        raise Fallback("the array is not of real floats, is broadcast, or is to be written")
    limits = np.finfo(x.dtype)
    values = nan, limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    nan, posinf, neginf = (known(_assigned, value, x.dtype) for value in values)
    return np.where(x != x, nan, np.where(x == np.inf, posinf, np.where(x == -np.inf, neginf, x)))


@composition()
def polyval(p: Array, x: Plain) -> Any:
    if p.ndim != 1 or not p.size:
        raise Fallback("the coefficients are not a vector")
    y = x.dtype.type(0)
    for k in range(p.size):
        y = y * x + p[k]
    return y


def _length_of_all(x: Array) -> Any:
    """NumPy takes the dot product of the elements with themselves."""
    flat: Any = (x.T if x.form.is_f_contiguous else x).ravel()
    flat = flat if x.dtype.kind in "fc" else flat.astype(np.float64)
    return np.sqrt(dot(flat, flat))


@composition("numpy.linalg", rounds=True)
def norm(x: Array, ord: Anything, axis: OptionalAxes, keepdims: Flag) -> Any:
    if axis is None and any(holds(_is_order, ord, y) for y in (None, {1: 2, 2: "fro"}.get(x.ndim))):
        if keepdims:
            raise Fallback("a scalar is to be given axes")
        return _length_of_all(x)
    axis = tuple(range(x.ndim)) if axis is None else axis
    orders = {1: (None, 2, 1, np.inf, -np.inf), 2: (None, "fro")}.get(len(axis), ())
    found = [each for each in orders if (holds(_is_order, ord, each))]
    if not found:
        raise Fallback("the norm is not a sum or an extreme along its axes")
    x = x if x.dtype.kind in "fc" else x.astype(np.float64)
    if found[0] == np.inf:
        return reduce_by(np.maximum, abs(x), axis, None, None, keepdims, 0)
    if found[0] in (1, -np.inf):
        return reduce_by(
            np.add if found[0] == 1 else np.minimum, abs(x), axis, None, None, keepdims
        )
    return np.sqrt(total(x * x if x.dtype.kind == "f" else squared(x), axis, None, None, keepdims))


def _is_order(given: object, order: object) -> bool:
    return type(given) in (type(None), str, int, float) and given == order


def _step(start: float, stop: float, intervals: int) -> float:
    return (float(stop) - float(start)) / intervals


def _is_moderate(start: float, step: float, intervals: int) -> bool:
    return math.isfinite(2 * step * intervals + float(start)) and abs(step) > 1e-300


@composition(grows=True)
def linspace(start: Real, stop: Real, num: Count, endpoint: Flag, dtype: Dtype) -> Any:
    counts = arange(known(int, num))
    if np.result_type(start, stop, 1.0) != np.float64 or (dtype and dtype.kind != "f") or num < 2:
        raise Fallback("the samples are too few, or are not floats that are computed in float64")
    step = known(_step, start, stop, num - endpoint)
    if not holds(_is_moderate, start, step, num - endpoint):
        raise Fallback("the samples may overflow or underflow")
    samples = counts * step + known(float, start)
    if endpoint:
        samples = np.where(counts == num - 1, known(float, stop), samples)
    return cast(samples, dtype) if dtype else samples

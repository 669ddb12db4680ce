"""NumPy's helpers that are a formula of their arguments' elements."""

import math
from typing import Any

import numpy as np

from opskit.compositions.common import add, cast, in_c_order, maximum, minimum, squared
from opskit.compositions.parameters import (
    Anything,
    Array,
    Dtype,
    Flag,
    Integer,
    Operand,
    Operands,
    OptionalAxes,
    OptionalReal,
    Plain,
    Real,
    described,
)
from opskit.frontend.arguments import WEAK, Fallback
from opskit.fusion.composition import composition, untraced
from opskit.fusion.forms import SCALAR_FORMS
from opskit.runtime.layouts import broadcast_shape


def _outer_size(a: Any, b: Any, **_: Any) -> int:
    return a.size * b.size


@composition(size=_outer_size)
def outer(a: Array, b: Array) -> Any:
    return a.reshape(-1, 1) * b.reshape(1, -1)


@composition(None, size=_outer_size)
def ufunc_outer(ufunc: Anything, a: Array, b: Array) -> Any:
    """`ufunc.outer`."""
    if ufunc.nin != 2 or type(a) is np.memmap or type(b) is np.memmap:
        raise Fallback("outer takes a binary operator and two plain arrays")
    return ufunc(a[(...,) + (None,) * b.ndim], b)


@untraced
def _assigned(value: Any, dtype: np.dtype) -> Any:
    """A scalar as `np.copyto` stores it, if that neither warns nor raises."""
    try:
        with np.errstate(all="raise"):
            return np.array(value).astype(dtype, casting="same_kind")[()]
    except (ArithmeticError, TypeError) as error:
        raise Fallback(f"{value} does not fit the dtype {dtype}") from error


@untraced
def _choices(conditions: list[Any], choices: list[Any], default: Any) -> list[Any]:
    """With the default last, and the scalars in the dtype of the result."""
    choices = [*choices, default]
    arrays = [described(x) for x in (*conditions, *choices) if type(x) not in SCALAR_FORMS]
    are_masks = all(type(x) not in SCALAR_FORMS and described(x).dtype == bool for x in conditions)
    if not (are_masks and len(choices) - 1 == len(conditions) > 0):
        raise Fallback("there is not one array of bools for each choice")
    try:
        broadcast_shape(*(x.shape for x in arrays))
    except ValueError as error:
        raise Fallback("the shapes do not fit") from error
    dtype = np.result_type(
        *(x if type(x) in (bool, *WEAK) else described(x).dtype for x in choices)
    )
    return [dtype, *(_assigned(x, dtype) if type(x) in SCALAR_FORMS else x for x in choices)]


@composition()
def select(condlist: Operands, choicelist: Operands, default: Operand) -> Any:
    choices = _choices(condlist, choicelist, default)
    dtype, result = choices[0], cast(choices[-1], choices[0])
    for k in range(len(condlist), 0, -1):
        result = np.where(condlist[k - 1], cast(choices[k], dtype), result)
    return in_c_order(result)


@untraced
def _replacements(dtype: np.dtype, nan: Any, posinf: Any, neginf: Any) -> tuple[Any, ...]:
    limits = np.finfo(dtype)
    values = nan, limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    return tuple(_assigned(value, dtype) for value in values)


@composition()
def nan_to_num(x: Plain, copy: Flag, nan: Real, posinf: OptionalReal, neginf: OptionalReal) -> Any:
    if x.dtype.kind != "f" or not copy or 0 in x.strides:
        raise Fallback("the array is not of real floats, is broadcast, or is to be written")
    nan, posinf, neginf = _replacements(x.dtype, nan, posinf, neginf)
    return np.where(x != x, nan, np.where(x == np.inf, posinf, np.where(x == -np.inf, neginf, x)))


@composition()
def polyval(p: Array, x: Plain) -> Any:
    if p.ndim != 1 or not p.size:
        raise Fallback("the coefficients are not a vector")
    y = x.dtype.type(0)
    for k in range(p.size):
        y = y * x + p[k]
    return y


@composition("numpy.linalg", rounds=True)
def norm(x: Array, ord: Anything, axis: OptionalAxes, keepdims: Flag) -> Any:
    orders = {1: (None, 2, 1, np.inf, -np.inf), 2: (None, "fro")}.get(len(axis or ()), ())
    if type(ord) not in (type(None), str, int, float) or ord not in orders:
        raise Fallback("the norm is not a sum or an extreme along its axes")
    x = x if x.dtype.kind in "fc" else x.astype(np.float64)
    if ord == np.inf:
        return maximum.reduce(abs(x), axis, None, None, keepdims, 0)
    if ord in (1, -np.inf):
        return (add if ord == 1 else minimum).reduce(abs(x), axis, None, None, keepdims)
    return np.sqrt(
        add.reduce(x * x if x.dtype.kind == "f" else squared(x), axis, None, None, keepdims)
    )


@untraced
def _step(start: Any, stop: Any, intervals: int, dtype: Any) -> float:
    if np.result_type(start, stop, 1.0) != np.float64 or (dtype and dtype.kind != "f"):
        raise Fallback("the samples are not computed in float64, or not returned as floats")
    step = (float(stop) - float(start)) / max(intervals, 1)
    if not (math.isfinite(2 * step * intervals + float(start)) and abs(step) > 1e-300):
        raise Fallback("the samples may overflow or underflow")
    return step


@composition(size=lambda num, **_: num)
def linspace(start: Real, stop: Real, num: Integer, endpoint: Flag, dtype: Dtype) -> Any:
    if num < 2:
        raise Fallback("there are too few samples for a step")
    step, counts = _step(start, stop, num - endpoint, dtype), np.arange(num)
    samples = counts * step + float(start)
    if endpoint:
        samples = np.where(counts == num - 1, float(stop), samples)
    return cast(samples, dtype) if dtype else samples

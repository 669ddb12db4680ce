"""Reads a call of `reduce` as NumPy does."""

import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opskit.backends.cuda.arrays import as_operand
from opskit.frontend.arguments import Fallback, read_mask, read_output, refuse_overrides
from opskit.runtime.layouts import broadcast_shape

EXTREMA = {"maximum", "minimum", "fmax", "fmin"}
ANY_ORDER = {"add", "multiply", *EXTREMA}
ANY_ORDER |= {f"{kind}_{rule}" for kind in ("logical", "bitwise") for rule in ("and", "or", "xor")}
_OMITTED = vars(np)["_NoValue"]


class Call(NamedTuple):
    array: Any
    out: Any
    where: Any
    axes: tuple[int, ...]
    dtype: np.dtype  # of the loop
    keepdims: bool
    initial: Any  # None to start from the first term; `...` for the identity
    given: tuple[Any, Any]  # the array and the output, as the caller passed them


def _axes(axis: Any, ndim: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(ndim))
    listed = axis if type(axis) is tuple else (axis,)
    if any(isinstance(one, bool | np.bool_) for one in listed):
        raise TypeError("an axis is a bool")
    if not ndim and listed is not axis and operator.index(axis) in (0, -1):
        return ()
    return normalize_axis_tuple(listed, ndim)


def _bind(
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = _OMITTED,
    where: Any = True,
) -> tuple[Any, ...]:
    return array, axis, dtype, out, keepdims, initial, where


def read_reduction(ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
    """Raises Fallback, or one of REFUSALS for a call that NumPy refuses."""
    if ufunc.__name__ not in ANY_ORDER:
        raise Fallback(f"{ufunc.__name__}.reduce depends on the order of its terms")
    given, axis, dtype, target, keepdims, initial, where = _bind(*args, **keywords)
    if type(target) is tuple and "out" in keywords:
        (target,) = target
    refuse_overrides(given, target, where)
    out = None if keywords.get("out") is ... else target
    array, out, where = as_operand(given), read_output(out), read_mask(where)
    if where is not None:
        if broadcast_shape(where.shape, array.shape) != array.shape:
            raise ValueError("the mask does not broadcast to the array's shape")
        if initial is None or (initial is _OMITTED and ufunc.identity is None):
            raise ValueError("a mask needs an initial value")
    signature: Any = {} if dtype is None else {"signature": (dtype, None, None)}
    dtypes = out if out is None else out.dtype, array.dtype, None
    loop = ufunc.resolve_dtypes(dtypes, casting="unsafe", reduction=True, **signature)
    if len(set(loop)) > 1:
        raise Fallback(f"there is no kernel that reduces {loop[1]} into {loop[0]}")
    axes, keepdims = _axes(axis, array.ndim), bool(operator.index(keepdims))
    if initial is ...:
        raise TypeError("the initial value is no number")
    initial = ... if initial is _OMITTED else initial
    return Call(array, out, where, axes, loop[0], keepdims, initial, (given, target))

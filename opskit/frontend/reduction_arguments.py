"""Reads a call of `reduce` as NumPy does."""

import math
from operator import index
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opskit.backends.cuda.arrays import as_operand
from opskit.frontend.arguments import (
    Args,
    Fallback,
    Keywords,
    plain_mask,
    plain_output,
    refuse_overrides,
)
from opskit.internals.numpy_internals import NO_VALUE
from opskit.ir.builder import find_kernel, loop_of
from opskit.kernels.errors import REFUSED
from opskit.runtime.layouts import broadcast_shape, layout_of

if TYPE_CHECKING:
    from opskit.frontend.operators import Operator


class ReductionArguments(NamedTuple):
    array: Any
    out: Any
    where: Any  # None without a mask
    axes: tuple[int, ...]
    dtype: np.dtype  # of the loop
    keepdims: bool


def _axes(axis: Any, ndim: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(ndim))
    listed = axis if type(axis) is tuple else (axis,)
    if any(isinstance(one, bool | np.bool_) for one in listed):
        raise TypeError("an axis is a bool")
    if not ndim and listed is not axis and index(axis) in (0, -1):
        return ()
    return normalize_axis_tuple(listed, ndim)


def _parameters(
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = NO_VALUE,
    where: Any = True,
) -> tuple[Any, Any, Any, Any, Keywords]:
    return array, out, where, initial, {"axis": axis, "dtype": dtype, "keepdims": keepdims}


def bind(args: Args, keywords: Keywords) -> tuple[Any, Any, Any, Any, Keywords]:
    """The array, output, mask and initial value, and the other arguments by name."""
    out = keywords.get("out")
    if type(out) is tuple and len(out) == 1 and out[0] is not ...:
        keywords = keywords | {"out": out[0]}
    elif len(args) > 3 and args[3] is ...:
        raise TypeError("out=... is allowed only as a keyword")
    return _parameters(*args, **keywords)


def unwrap_reduction(array: Any, out: Any, where: Any) -> tuple[Any, Any, Any]:
    """Plain ndarrays or device arrays, with None for a missing output or mask."""
    if type(array) is np.ndarray and out is None and where is True:
        return array, None, None
    refuse_overrides(*(x for x in (array, out, where) if type(x) is not tuple))
    if type(out) is tuple:
        raise TypeError("the output is not an array")
    out = None if out is ... else plain_output(out)
    return as_operand(array), out, None if where is True else plain_mask(where)


def _check_users_reduction(operator: "Operator", dtype: np.dtype, initial: Any) -> None:
    """Its kernels have an initial value just if it has an identity, and raise no exception."""
    record, identity = operator._record, operator.identity
    if initial is not NO_VALUE and (initial is None) != (identity is None):
        raise Fallback("`initial` is given without an identity, or is None with one")
    if initial is NO_VALUE and identity is not None and dtype.kind in "iu":
        int(identity)  # which refuses an infinity
    if (
        dtype.char == "e"
        or find_kernel(record.name, loop_of([dtype] * 2, [dtype])).raises & REFUSED
    ):
        raise Fallback(f"{operator.__name__} may raise an exception, or takes float16")


def read_reduction(operator: "Operator", args: Args, keywords: Keywords) -> ReductionArguments:
    """Raises Fallback, or one of REFUSALS for a call that NumPy refuses."""
    if not operator._record.neutral:
        raise Fallback(f"{operator.__name__}.reduce depends on the order of its terms")
    given, target, where, initial, settings = bind(args, keywords)
    array, out, where = unwrap_reduction(given, target, where)
    if out is not None and not layout_of(out).flags.writeable:
        raise ValueError("the output is read-only")
    if where is not None and broadcast_shape(where.shape, array.shape) != array.shape:
        raise ValueError("the mask does not broadcast to the array's shape")
    dtype, axes = settings["dtype"], _axes(settings["axis"], array.ndim)
    starts_from_a_term = initial is None or (initial is NO_VALUE and operator.identity is None)
    if starts_from_a_term and (where is not None or not math.prod(array.shape[a] for a in axes)):
        raise ValueError("there may be no term, and there is no initial value")
    if initial is ...:
        raise TypeError("the initial value is no number")
    signature = {} if dtype is None else {"signature": (dtype, None, None)}
    dtypes = out if out is None else out.dtype, array.dtype, None
    loop = operator._resolve(dtypes, casting="unsafe", reduction=True, **signature)
    if len(set(loop)) > 1:
        raise Fallback(f"there is no kernel that reduces {loop[1]} into {loop[0]}")
    if operator._record.variant:
        _check_users_reduction(operator, loop[0], initial)
    return ReductionArguments(array, out, where, axes, loop[0], bool(index(settings["keepdims"])))

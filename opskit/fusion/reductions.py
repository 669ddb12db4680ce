"""Reductions of tracers. One of a pending value takes its terms straight from the kernel."""

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from opskit.frontend import functions
from opskit.frontend.arguments import REFUSALS, Fallback, Keywords
from opskit.frontend.operators import operator_of
from opskit.frontend.reduction_arguments import read_reduction
from opskit.fusion.calls import operator_for
from opskit.fusion.forms import REMEMBERED, Form
from opskit.fusion.structure import Request

# By the name of NumPy's function or method.
UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "any": np.logical_or,
}
UFUNCS |= {"all": np.logical_and, "min": np.minimum, "amin": np.minimum}
UFUNCS |= {"max": np.maximum, "amax": np.maximum}


@lru_cache(REMEMBERED, typed=True)
def _request(ufunc: np.ufunc, terms: Form, axis: Any, dtype: Any, keepdims: Any) -> Request | None:
    keywords = {"axis": axis, "dtype": dtype, "keepdims": keepdims}
    try:
        call = read_reduction(operator_of(ufunc), (terms.unreadable(),), keywords)
    except (Fallback, *REFUSALS):
        return None
    kinds = terms.dtype.kind + call.dtype.kind
    if not terms.size or call.dtype.char in "gGO" or not set(kinds) <= set("biufcmM"):
        return None
    if kinds[0] == "c" and (kinds[1] in "iuf" or ufunc.identity is None):
        return None
    return Request(ufunc.__name__, call.axes, call.dtype, call.keepdims, type(call.dtype))


def _is_simple(keywords: Keywords) -> bool:
    """Whether they are all that a kernel takes, and can be remembered."""
    axis = keywords.get("axis")
    return (
        keywords.keys() <= {"axis", "dtype", "keepdims"}
        and all(isinstance(x, int | None) for x in (axis if type(axis) is tuple else (axis,)))
        and isinstance(keywords.get("dtype"), str | type | np.dtype | None)
        and type(keywords.get("keepdims", False)) is bool
    )


def _averaged(total: Any, count: Any, is_half: bool) -> Any:
    """As NumPy ends a mean."""
    if isinstance(total, np.generic):
        return (np.float16 if is_half else type(total))(total / count)
    divide: Any = operator_for(np.divide)  # NumPy's would not take a device array
    divide(total, count, out=total, casting="unsafe")
    return functions.astype(total, np.float16) if is_half else total


def reduce(ufunc: np.ufunc, label: str, x: Any, keywords: Keywords) -> Any:
    """`ufunc.reduce(x, **keywords)`, or a mean. NotImplemented if the call is an unusual one."""
    if not _is_simple(keywords):
        return NotImplemented
    axis, dtype, keepdims = (keywords.get(name) for name in ("axis", "dtype", "keepdims"))
    is_half = label == "mean" and dtype is None and x.dtype.char == "e"
    if label == "mean" and dtype is None and x.dtype.kind in "biuf" and x.dtype.char not in "fdg":
        dtype = np.float32 if is_half else np.float64
    request = _request(ufunc, x._form, axis, dtype, bool(keepdims))
    if request is None:
        return NotImplemented
    operator: Any = operator_for(ufunc)
    unfused = partial(operator.reduce, axis=axis, dtype=dtype, keepdims=request.keepdims)
    finish = None
    if label == "mean":
        count = np.intp(math.prod(x.shape[axis] for axis in request.axes))
        finish = partial(_averaged, count=count, is_half=is_half)
    return x._trace.reduce(x, request, label, unfused, finish)


def call_function(name: str, x: Any, args: tuple[Any, ...], keywords: Keywords) -> Any:
    """`x.sum(*args, **keywords)` and its kin."""
    takes_dtype = name in ("sum", "mean", "prod")
    if len(args) + ("axis" in keywords) > 1 or ("dtype" in keywords and not takes_dtype):
        return NotImplemented
    keywords = {"axis": args[0] if args else None, **keywords}
    if name in ("any", "all"):
        keywords["dtype"] = bool
    return reduce(UFUNCS[name], name, x, keywords)


def call_method(ufunc: np.ufunc, x: Any, keywords: Keywords) -> Any:
    """`ufunc.reduce(x, **keywords)`."""
    if operator_for(ufunc) is None:
        return NotImplemented
    return reduce(ufunc, f"{ufunc.__name__}.reduce", x, {"axis": 0, **keywords})

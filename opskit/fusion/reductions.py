"""Reductions. One of a pending value takes its terms straight from the kernel."""

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from opskit.frontend import functions
from opskit.frontend.arguments import REFUSALS, Args, Fallback, Keywords
from opskit.frontend.operators import Operator, operator_of
from opskit.frontend.reduction_arguments import read_reduction
from opskit.fusion.forms import REMEMBERED, Form
from opskit.fusion.structure import Request
from opskit.fusion.trace import Trace
from opskit.fusion.tracer import form_of_operand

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
def _request(ufunc: Operator, terms: Form, axis: Any, dtype: Any, keepdims: Any) -> Request | None:
    keywords = {"axis": axis, "dtype": dtype, "keepdims": keepdims}
    try:
        call = read_reduction(ufunc, (terms.unreadable(),), keywords)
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
    divide = operator_of(np.divide)  # NumPy's would not take a device array
    divide(total, count, out=total, casting="unsafe")
    return functions.astype(total, np.float16) if is_half else total


def reduce(trace: Trace, own: Operator, label: str, x: Any, keywords: Keywords) -> Any:
    """`own.reduce(x, **keywords)`, or a mean. NotImplemented if the call is an unusual one."""
    if not _is_simple(keywords):
        return NotImplemented
    axis, dtype, keepdims = (keywords.get(name) for name in ("axis", "dtype", "keepdims"))
    terms = form_of_operand(x)
    given = terms.dtype
    is_half = label == "mean" and dtype is None and given.char == "e"
    if label == "mean" and dtype is None and given.kind in "biuf" and given.char not in "fdg":
        dtype = np.float32 if is_half else np.float64
    request = _request(own, terms, axis, dtype, bool(keepdims))
    # Only a float sum or product depends on who computes it.
    rounds = request and own.identity is not None and request.dtype.kind in "fc"
    if request is None or not (rounds or trace.is_large(x)):
        return NotImplemented
    unfused = partial(own.reduce, axis=axis, dtype=dtype, keepdims=request.keepdims)
    count = np.intp(math.prod(terms.shape[axis] for axis in request.axes))
    finish = partial(_averaged, count=count, is_half=is_half) if label == "mean" else lambda x: x
    return trace.reduce(x, request, label, unfused, finish)


def call_function(trace: Trace, name: str, x: Any, args: Args, keywords: Keywords) -> Any:
    """`x.sum(*args, **keywords)` and its kin."""
    takes_dtype = name in ("sum", "mean", "prod")
    if len(args) + ("axis" in keywords) > 1 or ("dtype" in keywords and not takes_dtype):
        return NotImplemented
    keywords = {"axis": args[0] if args else None, **keywords}
    if name in ("any", "all"):
        keywords["dtype"] = bool
    return reduce(trace, operator_of(UFUNCS[name]), name, x, keywords)

"""Indexing a tracer. Views cost nothing, and assignments to slices and masks are steps."""

from operator import getitem, setitem
from typing import Any

import numpy as np

from opskit.frontend import formulas
from opskit.fusion.arrays import ARRAYS, Lazy
from opskit.fusion.calls import CAST
from opskit.fusion.forms import SCALAR_FORMS
from opskit.fusion.operands import Access
from opskit.fusion.steps import SMALL, Operation, Refusal
from opskit.fusion.trace import convert
from opskit.runtime.descriptor import address
from opskit.runtime.layouts import layout_of

_CHOOSE = Operation(formulas.CHOOSE)
_INTEGERS = {int, *(np.dtype(code).type for code in "bBhHiIlLqQ")}
_BASIC = {*_INTEGERS, slice, str, type(None), type(...)}


def _access(key: Any, ndim: int) -> Access | None:
    """Whether `key` picks a view or reads one element. None if it gathers."""
    kinds = [*map(type, key)] if type(key) is tuple else [type(key)]
    if not _BASIC.issuperset(kinds):
        return None
    return Access.READ if len(kinds) == ndim and _INTEGERS.issuperset(kinds) else Access.VIEW


def get_item(x: Any, key: Any) -> Any:
    access = _access(key, x._form.ndim)
    if access is None:
        return x._trace.evaluate(getitem, (x, key), {}, Access.READ, "a gather is not fused")
    if access is Access.VIEW and x._form.on_device and x._trace.is_open:
        return x._trace.slice_on_device(x, key)
    return x._trace.evaluate(lambda array: array[key], (x,), {}, access)


def _assigned_scalar(value: Any, dtype: np.dtype) -> np.ndarray | None:
    """`value` as assignment converts it, or None if that is no simple matter."""
    if dtype.kind in "mM":
        is_simple = type(value) is dtype.type
    else:
        is_simple = type(value) in SCALAR_FORMS and dtype.kind != "V"
        is_simple &= dtype.kind == "c" or not isinstance(value, complex | np.complexfloating)
        if is_simple and dtype.kind in "iu" and isinstance(value, np.generic):
            value = value.item()  # some kinds of assignment check its range
    try:
        return convert(value, dtype.newbyteorder("=")) if is_simple else None
    except (ArithmeticError, TypeError, ValueError):
        return None


def _is_same_view(one: Any, other: Any) -> bool:
    if one._position is not None or other._position is not None or one._form is not other._form:
        return one is other
    a, b = layout_of(one._value), layout_of(other._value)
    return a.flags.writeable and address(a) == address(b)


def _record_into_view(x: Any, key: Any, value: Any) -> Any:
    is_whole = key is ... or (type(key) is slice and key == slice(None))
    target = x if is_whole else get_item(x, key)
    if not isinstance(target, Lazy):
        return SMALL
    if isinstance(value, Lazy):
        if _is_same_view(target, value):  # how `x[1:] += y` ends
            return target
    elif type(value) not in ARRAYS or not value.ndim:
        value = _assigned_scalar(value, target._form.dtype)
    if value is None:
        return Refusal("the value assigned is neither an array nor a scalar that fits")
    return x._trace.record(CAST, (value, np.zeros((), target._form.dtype)), target)


def _record_under_mask(x: Any, key: Any, value: Any) -> Any:
    is_mask = (isinstance(key, Lazy) or type(key) in ARRAYS) and key.dtype == bool
    scalar = _assigned_scalar(value, x._form.dtype)
    if not is_mask or key.shape != x._form.shape or scalar is None:
        return Refusal("a scatter is not fused")
    return x._trace.record(_CHOOSE, (key, scalar, x), x)


def set_item(x: Any, key: Any, value: Any) -> None:
    access = _access(key, x._form.ndim)
    if access is Access.READ:
        result = SMALL
    else:
        result = (_record_into_view if access else _record_under_mask)(x, key, value)
    if type(result) is Refusal:
        x._trace.evaluate(setitem, (x, key, value), {}, Access.WRITE, result.cause)

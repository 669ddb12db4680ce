"""Subscripts. Views cost nothing, and assignments to slices and masks are steps."""

from operator import getitem, setitem
from typing import Any

import numpy as np

from opskit.containers import library_of
from opskit.fusion import gathers, selections
from opskit.fusion.calls import CAST
from opskit.fusion.evaluation import NATIVE, Access
from opskit.fusion.session import is_array, is_container
from opskit.fusion.steps import SMALL, Refusal
from opskit.fusion.trace import Trace, assigned_scalar
from opskit.fusion.tracer import ARRAYS, Tracer, form_of_operand, is_inert, real
from opskit.fusion.views import item, view_of
from opskit.runtime.descriptor import address
from opskit.runtime.layouts import layout_of

_INTEGERS = gathers.INTEGERS
_BASIC = {*_INTEGERS, slice, str, type(None), type(...)}
_GATHER, _SCATTER = "a gather is not fused", "a scatter is not fused"


def _access(key: Any, ndim: int) -> Access | None:
    """Whether `key` picks a view or reads one element. None if it gathers."""
    kinds = [*map(type, key)] if type(key) is tuple else [type(key)]
    if not _BASIC.issuperset(kinds):
        return None
    return Access.READ if len(kinds) == ndim and _INTEGERS.issuperset(kinds) else Access.VIEW


def settled(trace: Trace, key: Any) -> Any:
    """A key with real arrays in place of its tracers."""
    if type(key) is tuple:
        return tuple(settled(trace, x) for x in trace.settled(key))
    if trace.is_pending(key):
        trace.interrupt(_GATHER, (key,), reads=True)
    return real(key)


def _is_mask(trace: Trace, key: Any) -> bool:
    return is_array(trace, key) and form_of_operand(key).dtype.kind == "b"


def assigns_selection(trace: Trace, x: Any, key: Any, value: Any) -> bool:
    """Whether `x[key] = value` is recorded, as in `y[m] = f(y[m])`."""
    fits = selections.is_selection(value) and is_array(trace, x) and _is_mask(trace, key)
    return fits and selections.assign(trace, x, key, value)


def gathered(trace: Trace, x: Any, key: Any) -> Any:
    """`x[key]` as a step, or None."""
    if not is_array(trace, x):
        return None
    if _is_mask(trace, key):
        return selections.select(trace, x, key)
    return gathers.by_subscript(trace, x, trace.settled(key if type(key) is tuple else (key,)))


def _view(trace: Trace, x: Any, key: Any) -> Any:
    """None if the key is wrong for an array that has no values on the host."""
    # The view of a pending array is made later, when a bound that is an array may have changed.
    view = view_of(trace, x, item(key)) if not trace.is_pending(x) or is_inert(key) else None
    if view is None and trace.is_pending(x):
        trace.interrupt("a slice of a computed value is not fused", (x,), reads=True)
        return view_of(trace, x, item(key))
    return view


def get_item(trace: Trace, x: Any, key: Any) -> Any:
    kind = type(x)
    if is_array(trace, x):
        access = _access(key, form_of_operand(x).ndim if kind not in ARRAYS else x.ndim)
        if access is Access.VIEW:
            view = None if kind in ARRAYS else _view(trace, x, key)
            return NATIVE if view is None else view
        return trace.evaluate(getitem, (x, key), {}, Access.READ, None if access else _GATHER)
    if not trace.pending:
        return NATIVE
    if kind in (list, dict, str, range) or (
        issubclass(kind, tuple) and kind.__getitem__ is tuple.__getitem__
    ):
        if is_inert(key) and not (type(key) is slice and trace.has_tracers(x)):
            return NATIVE
    elif type(key) is str and not trace.is_pending(x) and library_of(real(x)):  # a column
        return NATIVE
    return trace.interrupt("a subscript runs other code", (x,), is_container(x))


def _is_same_view(trace: Trace, one: Any, other: Any) -> bool:
    if trace.is_pending(one) or trace.is_pending(other):
        is_view = all(type(x) is Tracer and x.base is not None for x in (one, other))
        if not is_view:
            return one is other
        return one.base is other.base and one.view is other.view and one.view.writeable
    a, b = (layout_of(x.value if type(x) is Tracer else x) for x in (one, other))
    is_alike = type(a) in ARRAYS or type(one) is Tracer
    return (
        is_alike
        and form_of_operand(one) is form_of_operand(other)
        and isinstance(b, np.ndarray)
        and a.flags.writeable
        and address(a) == address(b)
    )


def _record_into_view(trace: Trace, x: Any, key: Any, value: Any) -> Any:
    is_whole = key is ... or (type(key) is slice and key.start is key.stop is key.step is None)
    try:
        target = x if is_whole else _view(trace, x, key)
    except (IndexError, KeyError, TypeError, ValueError):  # NumPy words it for an assignment
        return SMALL
    if not is_array(trace, target) or (type(target) in ARRAYS and not trace.is_large(target)):
        return SMALL
    dtype = form_of_operand(target).dtype
    if is_array(trace, value):
        if _is_same_view(trace, target, value):  # how `x[1:] += y` ends
            return target
    elif (value := assigned_scalar(value, dtype)) is None:
        return Refusal("the value assigned is neither an array nor a scalar that fits")
    return trace.record(CAST, (value, np.zeros((), dtype)), target)


def _record_under_mask(trace: Trace, x: Any, key: Any, value: Any) -> Any:
    form = form_of_operand(x)
    mask = form_of_operand(key) if is_array(trace, key) else None
    scalar = assigned_scalar(value, form.dtype)
    if not mask or mask.dtype != bool or mask.shape != form.shape or scalar is None:
        return Refusal(_SCATTER)
    return trace.record(selections.CHOOSE, (key, scalar, x), x)


def set_item(trace: Trace, x: Any, key: Any, value: Any) -> Any:
    """NATIVE, or else the assignment is done or recorded."""
    if not is_array(trace, x):
        is_plain = type(x) in (list, dict) and type(key) is not slice and is_inert(key)
        if trace.pending and (not is_plain or trace.has_tracers(value) or trace.tape.may_raise):
            trace.interrupt("an array is stored outside the function's own variables")
        return NATIVE
    if not trace.pending and not trace.is_large(x):
        return NATIVE
    access = _access(key, form_of_operand(x).ndim if type(x) not in ARRAYS else x.ndim)
    result = SMALL
    if access is not Access.READ:
        result = (_record_into_view if access else _record_under_mask)(trace, x, key, value)
    if type(result) is not Refusal:
        return None
    if (
        access is Access.VIEW
        and type(x) in ARRAYS
        and trace.pending
        and not trace.has_tracers(value)
    ):
        try:  # a boundary line may lie outside all that the pending steps touch
            x, key = x[key], ...
        except (IndexError, KeyError, TypeError, ValueError):
            return trace.interrupt(_SCATTER)
        return trace.evaluate(setitem, (x, key, value), {}, Access.WRITE, result.cause)
    return trace.evaluate(setitem, (x, key, value), {}, Access.WRITE, result.cause)

"""The few things that opskit does to CPython's objects which the language has no words for."""

import ctypes
import gc
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import CO_OPTIMIZED
from types import FrameType
from typing import Any, TypeVar

from opskit.internals import unsupported

T = TypeVar("T")
UNSHARED = next(map(sys.getrefcount, [object()]))  # the count of what one list alone holds
_TUPLE_ITEMS = tuple.__basicsize__
_filters_of_context = getattr(warnings, "_get_filters", None)
_Call = ctypes.PYFUNCTYPE(None, ctypes.py_object)
_incref, _decref = (_Call((name, ctypes.pythonapi)) for name in ("Py_IncRef", "Py_DecRef"))


def immortal(x: T) -> T:
    """For what C knows by its address. At exit, Python frees a module's globals in any order.

    Only for plain data. A function would keep the user's globals, whose files would never close.
    """
    _incref(x)
    return x


@contextmanager
def without_collections() -> Iterator[None]:
    """For work that builds many objects. They would set off a full collection, of 50 ms or more."""
    if was_enabled := gc.isenabled():  # or another thread may be about to enable it
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def replace_in_tuple(items: tuple[object, ...], index: int, new: object) -> None:
    """In place, since whatever refers to the tuple is unknown. The old item must be unhashable."""
    old, slot = items[index], ctypes.c_size_t.from_address(id(items) + _TUPLE_ITEMS + 8 * index)
    if slot.value != id(old):
        raise unsupported("python", "its tuples have another layout in memory")
    _incref(new)
    slot.value = id(new)
    _decref(old)


def _own_variables(frame: FrameType) -> Any:
    """A module's code has none: its `f_locals` are the globals themselves."""
    return frame.f_locals if frame.f_code.co_flags & CO_OPTIMIZED else {}


def replace_locals(frame: FrameType, kind: type, replace: Callable[[Any], object]) -> None:
    """Replace each local variable of a running function that is of type `kind`."""
    variables = _own_variables(frame)
    found = {name: replace(x) for name, x in variables.items() if type(x) is kind}
    if found:
        variables.update(found)
        if sys.version_info < (3, 13):  # where `f_locals` is only a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


def local_values(frame: FrameType) -> dict[str, Any]:
    variables = _own_variables(frame)
    values = dict(variables)
    if sys.version_info < (3, 13):  # the frame's own copy would keep them all alive
        variables.clear()
    return values


def references_to(table: Any, key: int) -> int:
    """How many refer to a value besides the list or dict."""
    return sys.getrefcount(table[key]) - UNSHARED


def warning_filters() -> Any:
    """Those in force. From Python 3.14 on, they may belong to the context and not to the module."""
    return _filters_of_context() if _filters_of_context else warnings.filters


def records_warnings(context: object) -> bool:
    return isinstance(context, warnings.catch_warnings) and vars(context).get("_record", True)

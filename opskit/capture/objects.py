"""The constructors and operator methods of users' classes, such as a vector of three arrays."""

import operator
import weakref
from collections.abc import Callable
from functools import partial
from types import FunctionType, MemberDescriptorType
from typing import Any

import numpy as np

from opskit.capture.capture import Capture
from opskit.capture.helpers import helper_for
from opskit.trace.lookups import ABSENT, Wrapper, class_attribute, defines_none
from opskit.trace.operands import ARRAYS, NUMBERS, is_pending, real
from opskit.trace.table import NATIVE
from opskit.trace.tree import Tracer

_ASSIGN = vars(object)["__setattr__"]
_CONSTRUCT, _READ = vars(type)["__call__"], vars(object)["__getattribute__"]
_HEAP_TYPE = 1 << 9


def _type_name(x: object) -> str:
    """As Python's errors have it."""
    kind = type(real(x))
    is_bare = kind.__flags__ & _HEAP_TYPE or kind.__module__ == "builtins"
    return repr(kind.__name__ if is_bare else f"{kind.__module__}.{kind.__name__}")


def is_named_tuple(kind: type) -> bool:
    """One that is made as `collections.namedtuple` wrote it, and read as any tuple is."""
    new = getattr(class_attribute(kind, "__new__"), "__func__", None)
    is_generated = type(new) is FunctionType and "_tuple_new" in new.__globals__
    inherited = ("__init__", "__iter__", "__getitem__", "__del__")
    return is_generated and all(
        class_attribute(kind, x) is class_attribute(tuple, x) for x in inherited
    )


def constructor_for(capture: Capture, kind: type, args: Any) -> Callable[..., Any] | None:
    """What makes an instance that may hold tracers. None if other code has a part in that."""
    is_ordinary = defines_none(kind, "__new__", "__del__", "__getattr__")
    if kind is weakref.finalize or (
        not is_ordinary and type(class_attribute(kind, "__del__")) is FunctionType
    ):
        capture.has_finalisers = True
    if type(kind) is not type and class_attribute(type(kind), "__call__") is not _CONSTRUCT:
        return None
    if not is_ordinary:
        is_tuple = issubclass(kind, tuple) and is_named_tuple(kind)
        return partial(_construct_tuple, capture, kind) if is_tuple else None
    initialise = class_attribute(kind, "__init__")
    is_python = type(initialise) is FunctionType or isinstance(initialise, Wrapper)
    helper = helper_for(capture, initialise, args) if is_python else None
    return helper and partial(_construct, capture, kind, helper)


def _construct_tuple(capture: Capture, kind: type, /, *args: Any, **keywords: Any) -> Any:
    return capture.hold(kind(*args, **keywords))


def _construct(
    capture: Capture, kind: type, initialise: Any, /, *args: Any, **keywords: Any
) -> Any:
    made: object = object.__new__(kind)
    capture.unfinished.append(made)
    try:
        result = initialise(made, *args, **keywords)
    finally:
        capture.unfinished.pop()
    if result is not None:
        capture.flush()
        raise TypeError(f"__init__() should return None, not {_type_name(result)}")
    return made


def assign(capture: Capture, x: Any, name: str, value: object, setter: object = None) -> bool:
    """Store into an object that is being constructed, with no flush. Returns whether it could.

    No other code has seen the object since the last flush, and none will before the next.
    """
    if not (capture.unfinished and x is capture.unfinished[-1]):
        return False
    if not defines_none(kind := type(x), name, "__setattr__", "__getattribute__"):
        found = class_attribute(kind, name)
        if type(found) is not MemberDescriptorType and hasattr(type(found), "__set__"):
            return False
        if (setter or kind.__setattr__) is not _ASSIGN or kind.__getattribute__ is not _READ:
            return False
    elif name == "__class__":
        return False
    object.__setattr__(x, name, capture.item_for(x, value))
    return True


def _method(capture: Capture, x: Any, name: str, other: object) -> Any:
    found = class_attribute(type(x), name)
    is_python = type(found) is FunctionType or isinstance(found, Wrapper)
    return helper_for(capture, found, (other,)) if is_python else None


def _defers(x: Any, kind: type, in_place: bool) -> bool:
    """Whether the operators of a number or an array leave an operand of `kind` to its own."""
    if type(x) in (int, float, complex, bool):
        return not issubclass(kind, int | float | complex)
    if not (is_pending(x) or type(real(x)) in (*ARRAYS, *NUMBERS)) or issubclass(kind, np.ndarray):
        return False
    return class_attribute(kind, "__array_ufunc__") is None and not in_place


def operate(capture: Capture, function: Any, symbol: str, x: Any, y: Any) -> Any:
    """`x + y` or the like by a user's method. NATIVE if Python would ask another first."""
    name, in_place = function.__name__.rstrip("_"), symbol.endswith("=")
    plain = name[1:] if in_place else name
    attempts = [(x, f"__{name}__", y)] if in_place and hasattr(type(x), f"__{name}__") else []
    attempts += [(x, f"__{plain}__", y)]
    attempts += [] if type(x) is type(y) else [(y, f"__r{plain}__", x)]
    if type(y) is not type(x) and issubclass(type(y), type(x)):  # which may come first
        return NATIVE
    if not capture.containers and _defers(x, type(y), in_place):
        attempts = attempts[-1:]
    owner, first, other = attempts[0]
    if type(owner) is Tracer or not (method := _method(capture, owner, first, other)):
        return NATIVE
    if (result := method(owner, other)) is not NotImplemented:
        return result
    capture.interrupt("an operator is left to the other operand")
    for owner, name, other in attempts[1:]:
        found = class_attribute(type(owner := real(owner)), name)
        result = NotImplemented if found is ABSENT else found.__get__(owner)(real(other))
        if result is not NotImplemented:
            return result
    shown = "** or pow()" if function is operator.pow else symbol
    kinds = f"{_type_name(x)} and {_type_name(y)}"
    raise TypeError(f"unsupported operand type(s) for {shown}: {kinds}")


def apply_method(capture: Capture, name: str, x: Any, *args: object) -> Any:
    """`-x` or `x[key]` by a user's method, or NATIVE."""
    method = _method(capture, x, name, None)
    return method(x, *args) if method else NATIVE

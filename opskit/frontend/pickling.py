"""For pickling an object that a decorator has put in the place of its function."""

import functools
import sys
from types import FunctionType
from typing import Any


def named(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def by_value(own: Any) -> FunctionType:
    """The function, for pickle to find as the object's `_by_value`. cloudpickle sends it whole."""
    copy = FunctionType(own.__code__, own.__globals__, None, own.__defaults__, own.__closure__)
    functools.update_wrapper(copy, own).__kwdefaults__ = own.__kwdefaults__  # type: ignore[attr-defined]
    del vars(copy)["__wrapped__"]
    copy.__qualname__ = f"{own.__qualname__.removesuffix('._by_value')}._by_value"
    return copy

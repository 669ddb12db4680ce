"""Which of the functions that rewritten code calls are rewritten in their turn."""

import sysconfig
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import chain
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from opskit.capture.capture import Capture
from opskit.runtime.error_state import PACKAGE
from opskit.trace.lookups import Wrapper, class_attribute
from opskit.trace.operands import ARRAYS
from opskit.trace.tree import ROOT

_LIBRARY_FOLDERS = ("<frozen", PACKAGE, sysconfig.get_path("stdlib"))


@lru_cache(1024)
def is_library_file(path: str) -> bool:
    return "-packages" in path or path.startswith(_LIBRARY_FOLDERS)


def rewritten(capture: Capture, function: FunctionType) -> FunctionType | None:
    if not (found := capture.rewrite(function.__code__)):
        return None
    code, has_try = found
    if has_try:
        capture.expect_handlers()
    made = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    made.__kwdefaults__, made.__qualname__ = function.__kwdefaults__, function.__qualname__
    return made


def python_sum(terms: Iterable[Any], /, start: Any = 0) -> Any:
    """Python's own, unless the first term is an array: it adds floats more exactly than `+`."""
    terms = iter(terms) if type(terms) in (list, tuple) else terms
    for first in terms:
        if not isinstance(first, np.ndarray):
            return sum(chain([first], terms), start)
        total = start + first
        del first
        for term in terms:
            total = total + term
            del term
        return total
    return start


def _is_chosen(capture: Capture, function: FunctionType) -> bool:
    """Whether a library's function belongs to the package of the one that was fused."""
    package = str(function.__module__).partition(".")[0]
    return package == capture.package != "opskit" or function is python_sum


def helper_for(capture: Capture, function: Any, args: Iterable[Any]) -> Callable[..., Any] | None:
    """A callable that does what `function` does, with the user's Python rewritten.

    None for a library's function, and for one that keeps having nothing to fuse in such arguments.
    """
    kind = type(function)
    if kind is FunctionType:
        code = function.__code__
        if is_library_file(code.co_filename) and not _is_chosen(capture, function):
            return None
        if capture.state is ROOT:
            is_large = False
            for x in args:
                if type(x) in ARRAYS and x.size >= capture.min_size:
                    is_large = True
            if capture.is_idle((id(code), is_large)):
                return None
        return rewritten(capture, function)
    if kind is MethodType:
        unbound = helper_for(capture, function.__func__, args)
        return unbound and MethodType(unbound, function.__self__)
    if kind is partial:
        inner = helper_for(capture, function.func, args)
        return inner and partial(inner, *function.args, **function.keywords)
    if kind is staticmethod or issubclass(kind, Wrapper):
        inner = function.__wrapped__
        is_fused = kind is not staticmethod and type(inner) is FunctionType
        return rewritten(capture, inner) if is_fused else helper_for(capture, inner, args)
    method = class_attribute(kind, "__call__")
    if type(method) is staticmethod:
        return helper_for(capture, method, args)
    is_bound = type(method) is FunctionType or isinstance(method, Wrapper)
    if is_bound and not isinstance(function, type):
        return helper_for(capture, MethodType(method, function), args)
    return None

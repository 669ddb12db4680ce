"""`opskit.fuse`."""

import functools
import re
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, overload
from weakref import ref

import numpy as np

from opskit.containers import library_of
from opskit.fusion.boundary import hand_back, replace_escaped, take_in
from opskit.fusion.breaks import Observer, Strict
from opskit.fusion.call_sites import CallSite
from opskit.fusion.deferred import Deferred
from opskit.fusion.session import Session
from opskit.fusion.subclasses import why_untraced
from opskit.fusion.trace import Trace
from opskit.fusion.tracer import Tracer

P = ParamSpec("P")
R = TypeVar("R")


class Fused(Generic[P, R]):
    """A function whose NumPy operations are recorded on each call, and run as few kernels."""

    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R], strict: bool = False) -> None:
        if not callable(function):
            raise TypeError(f"fuse takes a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.strict = strict
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]

    def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> R:
        return self.run(args, keywords, Strict() if self.strict else None)

    def run(self, args: tuple[Any, ...], keywords: dict[str, Any], observer: Observer | None) -> R:
        """Every call comes through here, with the caller's own arguments."""
        function: Any = self.__wrapped__
        has_container = False
        for x in (*args, *keywords.values()):
            kind = type(x)
            if kind is np.ndarray:
                continue
            if kind is Deferred or (kind is Tracer and x._trace.is_open):
                return function(*args, **keywords)  # a helper joins its caller's kernel
            has_container |= library_of(x) is not None
        if cause := why_untraced(function, (*args, *keywords.values())):
            if observer:
                observer.on_break(cause, CallSite.here())
            return function(*args, **keywords)
        if has_container:
            return _run_on_containers(function, args, keywords, observer)
        trace, result = Trace(Tracer, observer, self._package), None
        any_left = ref(trace)  # each tracer holds on to it
        try:
            try:
                result = _call_with_tracers(trace, function, args, keywords)
            finally:
                trace.close()
            result = hand_back(result)
        except (TypeError, ValueError) as error:
            if re.search(r"\bTracer\b|buffer API|unbox array", str(error)):
                error.add_note("This code needs a real array: pass it np.asarray(x).")
            raise
        finally:
            del trace
            if any_left():
                replace_escaped((result, *args, *keywords.values(), function), any_left)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = hasattr(self.__wrapped__, "__get__") and type(self.__wrapped__) is not staticmethod
        return MethodType(self, instance) if binds and instance is not None else self

    def __reduce__(self) -> Any:
        """By name if the decorator took the function's name, as the function then cannot be."""
        found: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Fused, (self.__wrapped__, self.strict))

    def __repr__(self) -> str:
        return f"<opskit fused {self.__wrapped__!r}>"


def _run_on_containers(
    function: Any, args: tuple[Any, ...], keywords: dict[str, Any], observer: Observer | None
) -> Any:
    def fuse_program(program: Any) -> Any:
        if type(observer) is not Observer:
            return Fused(program)  # it may be sent to another process
        return lambda *arrays: Fused(program).run(arrays, {}, observer)

    def on_break(cause: str) -> None:
        if observer:
            observer.on_break(cause, CallSite.here())

    session = Session(fuse_program, on_break)
    result, any_left = session.run(function, args, keywords), ref(session)
    del session
    if any_left():
        replace_escaped((result, *args, *keywords.values(), function), any_left)
    return result


def _call_with_tracers(
    trace: Trace, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    args, keywords = take_in(trace, args, keywords)
    return function(*args, **keywords)


@overload
def fuse(function: Callable[P, R], /, *, strict: bool = False) -> Fused[P, R]: ...
@overload
def fuse(*, strict: bool = False) -> Callable[[Callable[P, R]], Fused[P, R]]: ...
def fuse(function: Any = None, /, *, strict: bool = False) -> Any:
    """Run an unchanged NumPy function in one pass over memory, with the same answers.

    Its elementwise steps are recorded on every call and run as one kernel, which is compiled once
    for each structure. Whatever cannot be fused evaluates what it needs and goes on in NumPy.

    Parameters
    ----------
    function
        Any callable. Omit it to get a decorator.
    strict
        Raise `FusionError` at the first graph break.
    """
    if function is None:
        return functools.partial(Fused, strict=strict)
    return Fused(function, strict)

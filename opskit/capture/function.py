"""`opskit.fuse`."""

import functools
import platform
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any, Generic, ParamSpec, TypeVar, overload

from opskit.backends.cpu import recycling
from opskit.backends.cuda.producers import PLAIN, is_on_device
from opskit.capture import calls
from opskit.capture.autoreload import follow_autoreload
from opskit.capture.capture import Capture, running
from opskit.capture.helpers import rewritten
from opskit.capture.observer import Strict
from opskit.capture.rewriting import rewrite
from opskit.frontend.arguments import Args, Keywords
from opskit.frontend.pickling import by_value, named
from opskit.internals.cpython_bytecode import is_known_format
from opskit.internals.lazy import cached_property
from opskit.runtime.error_state import warn
from opskit.trace.lookups import Wrapper
from opskit.trace.operands import MAX_DEPTH, MAX_ITEMS, real
from opskit.trace.table import rule_for
from opskit.trace.tree import Site

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
_ON_HOST = PLAIN - {tuple}


def leaves(values: Iterable[Any], depth: int = MAX_DEPTH) -> Iterator[Any]:
    """Through the first items of tuples. Lists and dicts are the caller's own."""
    for x in values:
        if depth and issubclass(type(x), tuple):
            yield from leaves(islice(tuple.__iter__(x), MAX_ITEMS), depth - 1)
        else:
            yield x


@functools.cache
def _check_python() -> None:
    if not is_known_format():
        warn(
            f"opskit.fuse does not know the bytecode of Python {platform.python_version()}, so "
            "fused functions run as they were written: upgrade opskit",
            RuntimeWarning,
        )


class Fused(Wrapper, Generic[P, R]):
    """A function whose NumPy operations are recorded on each call, and run as few kernels."""

    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R], strict: bool = False) -> None:
        if not callable(function):
            raise TypeError(f"fuse takes a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.strict = strict
        self.package = str(getattr(function, "__module__", "")).partition(".")[0]
        self._is_plain = type(function) is FunctionType and not rule_for(function)
        self._site = Site()
        _check_python()
        follow_autoreload()

    def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> R:
        if not self.strict:
            return self.run(Capture(rewrite, self.package), args, keywords)
        observer = Strict(rewrite, self.package, leaves((*args, *keywords.values())))
        try:
            return self.run(observer, args, keywords)
        finally:
            if observer.error and observer.error is not sys.exception():  # a handler swallowed it
                raise observer.error

    def run(self, capture: Capture, args: Args, keywords: Keywords) -> R:
        """Every call comes through here, with the caller's own arguments."""
        values = (*args, *keywords.values()) if keywords else args
        if not _ON_HOST.issuperset(map(type, values)):
            capture.on_device = any(map(is_on_device, leaves(values)))
        capture.may_recycle = not capture.on_device
        function: Any = self.__wrapped__
        outer, running.capture, capture.entry = running.capture, capture, Fused.run.__code__
        try:
            if self._is_plain and (helper := rewritten(capture, function)):
                result = helper(*args, **keywords)
            else:
                result = calls.result_of(capture, self._site, self, values, (*keywords,))
        finally:
            try:
                capture.entry = None
                capture.flush()
            finally:
                running.capture = outer
                if capture.recycles:
                    recycling.stop()
        return real(result)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = hasattr(self.__wrapped__, "__get__") and type(self.__wrapped__) is not staticmethod
        return MethodType(self, instance) if binds and instance is not None else self

    @cached_property
    def _by_value(self) -> FunctionType:
        return by_value(self.__wrapped__)

    def __reduce__(self) -> Any:
        """By name if the decorator took the function's name, as the function then cannot be."""
        name = getattr(self, "__qualname__", "")
        if named(self.__module__, name) is not self:
            return unpickle_fused, (self.__wrapped__, self.strict)
        # A worker may have another `__main__`.
        if self.__module__ == "__main__" and type(self.__wrapped__) is FunctionType:
            return unpickle_fused, (self._by_value, self.strict, name)
        return name

    def __repr__(self) -> str:
        return f"<opskit fused {self.__wrapped__!r}>"


def run_module(code: CodeType, namespace: dict[str, Any]) -> Any:
    """`eval(code, namespace)`, fused. A function of a module's code has its globals as locals."""
    if is_known_format() and not rewrite(code):
        warn(f"{code.co_filename} has bytecode that opskit cannot fuse", RuntimeWarning)
    return Fused(FunctionType(code, namespace))()


def unpickle_fused(function: Any, strict: bool, name: str = "") -> Fused[Any, Any]:
    """With its `name` in `__main__`, if it had one. Pickles find this in `opskit` itself."""
    found = named("__main__", name)
    is_here = type(found) is Fused and vars(found).get("_by_value") is function
    return found if is_here else Fused(function, strict)


unpickle_fused.__module__, unpickle_fused.__qualname__ = "opskit", "_unpickle_fused"


@overload
def fuse(function: type[T], /, *, strict: bool = False) -> type[T]: ...  # type: ignore[overload-overlap]
@overload
def fuse(function: Callable[P, R], /, *, strict: bool = False) -> Fused[P, R]: ...
@overload
def fuse(*, strict: bool = False) -> Callable[[Callable[P, R]], Fused[P, R]]: ...
def fuse(function: Any = None, /, *, strict: bool = False) -> Any:
    """Run an unchanged NumPy function in one pass over memory, with the same answers.

    Its elementwise steps on large arrays are recorded on every call, and those of its helpers. They
    run as one kernel, which is compiled once for each structure. Whatever cannot be fused gets real
    arrays, and fusion resumes after it.

    Parameters
    ----------
    function
        Any callable. A class has its methods fused, and is returned. Omit it to get a decorator.
    strict
        Raise `FusionError` at the first graph break in what is computed from the arguments.
    """
    if function is None:
        return functools.partial(fuse, strict=strict)
    if not isinstance(function, type):
        return Fused(function, strict)
    for name, member in list(vars(function).items()):
        if type(member) is FunctionType:
            setattr(function, name, Fused(member, strict))
        elif type(member) in (staticmethod, classmethod) and type(member.__func__) is FunctionType:
            setattr(function, name, type(member)(Fused(member.__func__, strict)))
    return function

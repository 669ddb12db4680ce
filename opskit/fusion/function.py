"""`opskit.fuse`."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any, Generic, ParamSpec, TypeVar, overload

from opskit.backends.cuda.producers import is_on_device
from opskit.frontend.arguments import Args, Keywords
from opskit.frontend.pickling import by_value, named
from opskit.fusion import callees
from opskit.fusion.breaks import Observer, Strict
from opskit.fusion.evaluation import NATIVE
from opskit.fusion.trace import Trace
from opskit.fusion.tracer import real

P = ParamSpec("P")
R = TypeVar("R")


def leaves(values: Iterable[Any]) -> Iterator[Any]:
    """Through tuples. Lists and dicts are the caller's own, and may be long."""
    for x in values:
        if issubclass(type(x), tuple):
            yield from leaves(x)
        else:
            yield x


class Fused(Generic[P, R]):
    """A function whose NumPy operations are recorded on each call, and run as few kernels."""

    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R], strict: bool = False) -> None:
        if not callable(function):
            raise TypeError(f"fuse takes a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.strict = strict
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        self._subject = hash(getattr(function, "__code__", type(function)))

    def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> R:
        if not self.strict:
            return self.run(args, keywords, None)
        observer = Strict()
        try:
            return self.run(args, keywords, observer)
        finally:
            if observer.error and observer.error is not sys.exception():  # a handler swallowed it
                raise observer.error

    def run(self, args: Args, keywords: Keywords, observer: Observer | None) -> R:
        """Every call comes through here, with the caller's own arguments."""
        function: Any = self.__wrapped__
        given = list(leaves((*args, *keywords.values())))
        with Trace(observer, self._subject, self._package) as trace:
            trace.on_device = any(map(is_on_device, given))
            if observer:
                trace.observe(given)
            result = callees.call(trace, self, args, keywords)
            if result is NATIVE:
                result = function(*args, **keywords)
            elif type(result) is callees.Redirect:
                result = result.function(*args, **keywords)
        return real(result)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = hasattr(self.__wrapped__, "__get__") and type(self.__wrapped__) is not staticmethod
        return MethodType(self, instance) if binds and instance is not None else self

    @functools.cached_property
    def _by_value(self) -> FunctionType:
        return by_value(self.__wrapped__)

    def __reduce__(self) -> Any:
        """By name if the decorator took the function's name, as the function then cannot be."""
        name = getattr(self, "__qualname__", "")
        if named(self.__module__, name) is not self:
            return Fused, (self.__wrapped__, self.strict)
        # A worker may have another `__main__`.
        if self.__module__ == "__main__" and type(self.__wrapped__) is FunctionType:
            return _of_main, (name, self._by_value, self.strict)
        return name

    def __repr__(self) -> str:
        return f"<opskit fused {self.__wrapped__!r}>"


callees.FUSED.add(Fused)


def _of_main(name: str, function: FunctionType, strict: bool) -> Fused[Any, Any]:
    """Pickles name this function, so it must stay."""
    found = named("__main__", name)
    is_here = type(found) is Fused and vars(found).get("_by_value") is function
    return found if is_here else Fused(function, strict)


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
        Any callable. Omit it to get a decorator.
    strict
        Raise `FusionError` at the first graph break in what is computed from the arguments.
    """
    if function is None:
        return functools.partial(Fused, strict=strict)
    return Fused(function, strict)

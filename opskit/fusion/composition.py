"""The registry of compositions: NumPy's functions, restated in steps that a trace records.

A composition's body is plain NumPy code, which is rewritten as a user's helper is. Its annotations
name a reader for each argument (`compositions/parameters.py`). If a reader objects, or the body
raises Fallback before its first step, the call falls back to NumPy, as a graph break.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

from opskit.backends.cuda.arrays import has_device_array
from opskit.backends.cuda.producers import is_on_device
from opskit.frontend.arguments import REFUSALS, Args, Fallback, Keywords, NoGain
from opskit.frontend.fallback import call_numpy, fall_back
from opskit.fusion.breaks import Observer
from opskit.fusion.evaluation import Access
from opskit.fusion.replay import SMALLEST_ALONE, replayed
from opskit.fusion.trace import Trace
from opskit.fusion.tracer import ARRAYS, Tracer, real
from opskit.internals import LazyModule
from opskit.runtime.options import current

callees = LazyModule("opskit.fusion.callees")  # which calls back here

F = TypeVar("F", bound=Callable[..., Any])
BY_NAME: dict[str, "Composition"] = {}
UNTRACED: set[Callable[..., Any]] = set()


def untraced(function: F) -> F:
    """A body's helper that reads no element. It is called as it is, and may be given tracers."""
    UNTRACED.add(function)
    return function


def _operands(arguments: Keywords) -> list[Any]:
    return [x for each in arguments.values() for x in (each if type(each) is list else [each])]


class Composition:
    """A function's signature and answers, computed by the steps in `body`.

    The function has the body's name, in `module`; a ufunc's method has none. If it `rounds`, its
    bits are opskit's own, and so the body runs at every size. `size` gives the elements of a result
    that outgrows the arguments.
    """

    def __init__(
        self,
        body: Any,
        module: str | None = "numpy",
        *,
        rounds: bool = False,
        size: Callable[..., int] | None = None,
    ) -> None:
        self._body, self._module, self._rounds, self._size = body, module or "", rounds, size
        self.__name__ = self.__qualname__ = body.__name__
        self.__module__ = "opskit.special" if module == "scipy.special" else "opskit"
        self.__doc__ = body.__doc__ or self.reference.__doc__
        self._bind = lru_cache(64)(self._binding)
        BY_NAME[self.__name__] = self

    @cached_property
    def reference(self) -> Any:
        return getattr(import_module(self._module), self.__name__)

    @cached_property
    def __signature__(self) -> inspect.Signature:
        """The body stands in for SciPy, which need not be installed."""
        if self._module.startswith("numpy"):
            with suppress(ValueError):  # before NumPy 2.4, a function written in C has none
                return inspect.signature(self.reference)
        parameters = inspect.signature(self._body).parameters.values()
        return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])

    def stands_for(self, function: object) -> bool:
        return function is getattr(sys.modules.get(self._module), self.__name__, None)

    def _binding(self, count: int, names: tuple[str, ...]) -> list[tuple[Any, ...]]:
        """For each parameter: its name, where the call has its argument, its default and reader."""
        signature, parameters = self.__signature__, inspect.signature(self._body).parameters
        places = signature.bind(*range(count), **{x: at for at, x in enumerate(names, count)})
        if unknown := places.arguments.keys() - parameters.keys():
            raise Fallback(f"{self.__name__} is given {unknown.pop()}")
        defaults = {x: each.default for x, each in signature.parameters.items()}
        return [
            (x, places.arguments.get(x), defaults[x], *each.annotation.__metadata__)
            for x, each in parameters.items()
        ]

    def _read(self, args: Args, keywords: Keywords) -> Keywords:
        """The body's arguments, in its order."""
        values, arguments, first = (*args, *keywords.values()), {}, None
        try:
            for name, place, x, reader in self._bind(len(args), tuple(keywords)):
                if place is not None:
                    x = values[place] if type(place) is int else [values[at] for at in place]
                arguments[name] = x = reader([] if x is inspect.Parameter.empty else x, first)
                first = x if first is None else first
        except REFUSALS as error:
            raise Fallback(f"the call is left to NumPy to refuse: {error}") from error
        return arguments

    def _is_large(self, arguments: Keywords, smallest: int) -> bool:
        """A tracer or a device array always is."""
        for x in _operands(arguments):
            if x.size >= smallest if type(x) in ARRAYS else type(x) is Tracer or is_on_device(x):
                return True
        return bool(self._size and self._size(**arguments) >= smallest)

    def _traced(self, trace: Trace, arguments: Keywords) -> Any:
        return (callees.rewritten(trace, self._body) or self._body)(*arguments.values())

    def join(self, trace: Trace, args: Args, keywords: Keywords) -> Any:
        """A call within a fused function. NotImplemented if it is left to NumPy."""
        if not (self._rounds or self._size or _may_be_large(trace, (*args, *keywords.values()))):
            return NotImplemented
        try:
            arguments = self._read(args, keywords)
            if self._is_large(arguments, trace.smallest):
                if not trace.on_device and has_device_array(_operands(arguments)):
                    return NotImplemented  # they are then their library's objects
                trace.tape.compositions += 1
                return self._traced(trace, arguments)
            if self._rounds:
                arrays = [x for x in arguments.values() if type(x) in ARRAYS]
                body, access = partial(self._body, **arguments), _access(arguments)
                return trace.evaluate(lambda *_: body(), arrays, {}, access, is_native=False)
        except Fallback as why:
            if trace.observer and not trace.observer.why_not:
                trace.observer.why_not = str(why)
            if type(why) is NoGain:
                return trace.evaluate(
                    self.reference, args, keywords, _access(arguments), is_native=False
                )
        return NotImplemented

    def run(self, args: Args, keywords: Keywords, observer: Observer | None) -> Any:
        """A call on its own. Raises Fallback."""
        arguments = self._read(tuple(map(_converted, args[:1])) + args[1:], keywords)
        if not observer:
            if (result := replayed(self._traced, arguments)) is not None:
                return result
            if not self._is_large(
                arguments, SMALLEST_ALONE if current.get().engine == "auto" else 1
            ):
                if self._rounds:
                    return call_numpy(self._body, (), arguments)
                return call_numpy(self.reference, args, keywords)
        # Each of these has its own kernels, and so its own allowance of them.
        first = next(iter(arguments.values()))
        subject = self, getattr(first, "dtype", None), arguments.get("axis")
        with Trace(observer, subject) as trace:
            trace.on_device = has_device_array(arguments.values())
            if observer:
                trace.observe(arguments.values())
            result = self._traced(trace, arguments)
        return real(result)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        try:
            return self.run(args, keywords, None)
        except Fallback as error:
            why = error.__cause__ or error
        return fall_back(self.reference, args, keywords, why)

    def __repr__(self) -> str:
        return f"<opskit function {self.__name__!r}>"

    def __reduce__(self) -> str:
        return self.__name__


def _access(arguments: Keywords) -> Access:
    return Access.READ if arguments.get("out") is None else Access.WRITE


def _may_be_large(trace: Trace, values: Args) -> bool:
    """A test that spares a small call the reading of its arguments."""
    return any(type(x) in (list, tuple) or trace.is_large(x) for x in values)


def _converted(x: Any) -> Any:
    return np.asarray(x) if type(x) in (list, tuple, range) else x


def composition(module: str | None = "numpy", **facts: Any) -> Callable[[Any], Composition]:
    """A decorator that registers a body."""
    return partial(Composition, module=module, **facts)


def composition_for(function: Any) -> Composition | None:
    """`function` is NumPy's, SciPy's or opskit's."""
    found = BY_NAME.get(function.__name__)
    return found if found and (found is function or found.stands_for(function)) else None


def method_composition(name: str, args: Args, keywords: Keywords) -> Composition | None:
    """The function that an array's method is, unless the two would read the call differently."""
    differs = "correction" in keywords or (name in ("any", "all") and len(args) > 1)
    return BY_NAME.get(name) if callable(vars(np.ndarray).get(name)) and not differs else None

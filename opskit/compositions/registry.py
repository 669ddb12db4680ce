"""A composition is one of NumPy's functions, restated as NumPy code over a trace's symbols.

Its annotations name a reader for each argument (`parameters.py`). It is entered as the rule of
NumPy's function and method, and it can be called on its own, which records and flushes one step.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import FunctionType
from typing import Any

import numpy as np
from numpy import ndarray

from opskit.backends.cuda.arrays import DeviceArray, has_device_array, wants_gpu
from opskit.frontend.arguments import Args, Fallback, Keywords, with_array_first
from opskit.frontend.fallback import call_numpy, fall_back
from opskit.frontend.policy import SMALLEST_GAIN
from opskit.internals.lazy import cached_property
from opskit.runtime.options import current
from opskit.trace.operands import ARRAYS, real
from opskit.trace.recorder import Recorder
from opskit.trace.recording import recording
from opskit.trace.symbols import Array
from opskit.trace.table import ANY_SIZE, FUNCTIONS, METHODS, NATIVE, Function, Rule, finder, rule
from opskit.trace.tree import ROOT, Site, Tracer

MIN_ALONE = 2**17  # elements of an exact call that repay a trace which nothing else joins
MIN_QUICK_BYTES = 2**20  # for which NumPy's `max` takes 10 us, as long as a parallel call
_SIMD = "bBhHiIlLqQfd"
_SETTINGS = frozenset({int, float, bool, type, type(None)})
_PLAIN = _SETTINGS | {np.ndarray}
_HOLDING = frozenset({Tracer, tuple})
MANY_ROWS = 512  # along an axis, NumPy then spends 20 us or more on starting its loop anew
BY_NAME: dict[str, "Counterpart"] = {}
_idle: dict[int, Recorder] = {}  # by `min_size`. Making one takes a tenth of a short call.


class Counterpart:
    """What looks like the function of the same name in `module`."""

    def __init__(self, body: Function, module: str = "numpy") -> None:
        self._body, self._module = body, module
        self.__name__ = self.__qualname__ = body.__name__
        self.__module__ = "opskit.special" if module == "scipy.special" else "opskit"
        self.__doc__ = body.__doc__ or self.reference.__doc__
        BY_NAME[self.__name__] = self

    @cached_property
    def reference(self) -> Function:
        return getattr(import_module(self._module), self.__name__)

    @cached_property
    def __signature__(self) -> inspect.Signature:
        """The body stands in for SciPy, which need not be installed."""
        if self._module.startswith("numpy"):
            with suppress(ValueError):  # before NumPy 2.4, a function written in C has none
                return inspect.signature(self.reference)
        parameters = inspect.signature(self._body).parameters.values()
        return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])

    def __repr__(self) -> str:
        return f"<opskit function {self.__name__!r}>"

    def __reduce__(self) -> str:
        return self.__name__


class Composition(Counterpart):
    """If it `rounds`, its bits are opskit's own, and so it runs kernels at every size.

    One that `grows` may have a large result for small arguments. One with `row_bytes` is quick
    in NumPy, which goes through a dense array as fast as the cache gives it. Each row then counts
    as so many bytes more, along the last axis and along another. `warns` is as for a `Rule`.
    """

    def __init__(
        self,
        body: Function,
        module: str = "numpy",
        *,
        rounds: bool = False,
        grows: bool = False,
        warns: bool = False,
        row_bytes: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(body, module)
        self._rounds, self._row_bytes = rounds, row_bytes
        # An extreme sets no floating-point flag, and its method spares NumPy's own wrapper.
        self._method = row_bytes and vars(np.ndarray).get(self.__name__)
        self._sites = defaultdict[object, Site](Site)  # all of a program's calls would crowd one
        self._alone = Rule(self.__name__, self._by_library, self.record, is_alone=True)
        names = [*self.__signature__.parameters, "out"]
        inputs = -1 if "copy" in names else names.index("out")  # `copy=False` writes an input
        facts: dict[str, Any] = {"inputs": inputs, "own": self, "warns": warns}
        facts |= {"prefers_own": _has_elements if rounds else None, "rounds": rounds}
        facts |= {"min_size": ANY_SIZE if grows else None}
        rule(self, *([self.reference] if module.startswith("numpy") else []), **facts)(self.record)
        if module == "numpy" and callable(vars(np.ndarray).get(self.__name__)):
            own = self._as_method if self.__name__ in ("any", "all", "var", "std") else self
            rule(self.__name__, **facts | {"own": own})(self._record_method)

    def _by_library(self, *args: object, **keywords: object) -> object:
        return self.reference(*args, **keywords)

    def _reads_alike(self, args: Args, keywords: Keywords) -> bool:
        """Whether an array's method reads the call as the function does."""
        is_shifted = self.__name__ in ("any", "all") and len(args) > 2
        return not is_shifted and "correction" not in keywords

    def _record_method(self, *args: object, **keywords: object) -> object:
        if not self._reads_alike(args, keywords):
            raise Fallback(f"the method {self.__name__} takes other arguments")
        return self.record(*args, **keywords)

    def _as_method(self, *args: object, **keywords: object) -> object:
        method = self if self._reads_alike(args, keywords) else METHODS[self.__name__].function
        return method(*args, **keywords)

    def record(self, *args: object, **keywords: object) -> Any:
        """The rule. A reader also gets the first argument, already read."""
        script, parameters = recording(), inspect.signature(self._body).parameters
        given = self.__signature__.bind(*args, **keywords)
        if unknown := given.arguments.keys() - parameters.keys():
            raise Fallback(f"{self.__name__} is given {unknown.pop()}")
        given.apply_defaults()
        arguments: list[Any] = []
        for name, parameter in parameters.items():
            (reader,) = parameter.annotation.__metadata__
            arguments.append(reader(given.arguments[name], arguments[0] if arguments else None))
        arrays = (x for each in arguments for x in (each if type(each) is list else [each]))
        script.has_work |= any(
            type(x) is Array and x.size >= script.setting.min_size for x in arrays
        )
        return self._body(*arguments)

    def min_size(self, args: Args, keywords: Keywords) -> int:
        """The elements from which a call on its own is recorded."""
        if self._rounds:
            return 1
        if not args or type(x := args[0]) is not np.ndarray or x.size < SMALLEST_GAIN:
            return MIN_ALONE
        axis = args[1] if len(args) > 1 else keywords.get("axis")
        rows = 0 if axis is None else x.size // x.shape[-1]
        if not (self._row_bytes and x.flags.c_contiguous and x.dtype.char in _SIMD):
            return SMALLEST_GAIN if rows >= MANY_ROWS else MIN_ALONE
        work = x.nbytes
        if rows:
            along, down = self._row_bytes
            work += rows * (along if type(axis) is int and axis in (-1, x.ndim - 1) else down)
        return SMALLEST_GAIN if work >= MIN_QUICK_BYTES else MIN_QUICK_BYTES

    def run(self, recorder: Recorder, args: Args, keywords: Keywords) -> Any:
        """A call on its own. Returns NATIVE if it is left to NumPy."""
        values, names = ((*args, *keywords.values()), (*keywords,)) if keywords else (args, ())
        for x in values:
            if type(x) not in _PLAIN:
                recorder.on_device = has_device_array(values)
                values = (*map(_as_array, with_array_first(values)),)
                break
        first = values[0] if values else None
        kind = (first.dtype.num, first.ndim, len(values)) if type(first) is ndarray else None
        result = recorder.step(self._sites[kind], self._alone, values, names)
        if recorder.state is ROOT and type(result) not in _HOLDING:
            return result
        recorder.flush()
        return tuple(map(real, result)) if type(result) is tuple else real(result)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if args and type(args[0]) is not ndarray:
            args = with_array_first(args)
        least = 1 if self._rounds else self.min_size(args, keywords)
        if args and type(args[0]) is ndarray and args[0].size < least:
            settings = (*args[1:], *keywords.values()) if keywords else args[1:]
            # The recorder would find the same, slowly.
            if _SETTINGS.issuperset(map(type, settings)) and current.get().engine == "auto":
                if self._method and len(settings) <= 1 and (not keywords or "axis" in keywords):
                    return self._method(*args, **keywords)
                return call_numpy(self.reference, args, keywords)
        recorder = _idle.pop(least, None) or Recorder(least)
        if (result := self.run(recorder, args, keywords)) is not NATIVE:
            if not (recorder.on_device or recorder.declined):
                _idle[least] = recorder
            return result
        if args and wants_gpu(current.get(), args, keywords) and 0 in getattr(args[0], "shape", ()):
            return self._of_nothing(args, keywords)
        why = recorder.declined or Fallback("the array has no axes")
        return fall_back(self.reference, args, keywords, why.__cause__ or why)

    def _of_nothing(self, args: Args, keywords: Keywords) -> Any:
        """An empty array has nothing for a GPU to read."""
        x = args[0] if type(args[0]) in ARRAYS else DeviceArray(args[0])
        result = call_numpy(self.reference, (np.empty(x.shape, x.dtype), *args[1:]), keywords)
        return x.uploaded(np.asarray(result)).original if type(x) is DeviceArray else result


def _as_array(x: object) -> object:
    """After the first argument, a tuple is of axes."""
    return np.asarray(x) if type(x) in (list, range) else x


def _has_elements(operands: Sequence[object]) -> bool:
    return bool(operands)


def composition(module: str = "numpy", **facts: Any) -> Callable[[Function], Composition]:
    """A decorator that registers a body."""
    return partial(Composition, module=module, **facts)


@finder(FunctionType)
def _find_scipys(function: FunctionType) -> Rule | None:
    """SciPy is imported late, if at all."""
    own = BY_NAME.get(function.__name__)
    if not own or "scipy" not in function.__code__.co_filename:
        return None
    is_scipys = function is getattr(sys.modules.get("scipy.special"), function.__name__, None)
    return FUNCTIONS[id(own)] if is_scipys else None

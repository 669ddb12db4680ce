"""The operands and results of a call that runs on real arrays."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import as_result
from opskit.fusion.arrays import ARRAYS, Lazy
from opskit.fusion.forms import SCALAR_FORMS

_INERT = {*SCALAR_FORMS, NoneType, EllipsisType, slice, range, str, bytes, type}
_INERT |= {np.datetime64, np.timedelta64, np.longdouble, np.clongdouble, np.str_, np.bytes_}


class Access(Enum):
    """What a function that is not recorded may do with the arrays that it is given."""

    VIEW = "makes a view, and touches no element"
    READ = "reads them, and has no other effect"
    WRITE = "reads and writes them"
    KEEP = "may keep them, and read or write them at any time"


def is_inert(x: Any) -> bool:
    """Whether `x` surely neither refers to an array's memory nor can come to."""
    return type(x) in _INERT or isinstance(x, np.dtype)


def hand_out(tracer: Any) -> Any:
    """The real array, which from now on may be used unseen."""
    cause = "real memory is handed out"
    return tracer._trace.evaluate(lambda x: x, (tracer,), {}, Access.KEEP, cause)


class Operands:
    """Finds the arrays among arguments, through lists and tuples."""

    def __init__(self, trace: object, args: Sequence[Any], keywords: dict[str, Any]) -> None:
        self._trace, self._args, self._keywords = trace, args, keywords
        self.tracers: list[Any] = []
        self.plain: list[np.ndarray] = []
        self.has_foreign = False  # an object that may keep what it is given
        self._searched: set[int] = set()  # the lists and tuples that hold tracers
        self._search(args)
        self._search(keywords.values())

    def _search(self, items: Iterable[Any]) -> bool:
        found = False
        for x in items:
            kind = type(x)
            if issubclass(kind, Lazy):
                found = True
                if x._trace is self._trace:
                    self.tracers.append(x)
                else:
                    self.has_foreign = True
            elif kind in ARRAYS:
                self.plain.append(x)
                self.has_foreign |= x.dtype.hasobject
            elif kind is not list and kind is not tuple:
                self.has_foreign |= not is_inert(x)
            elif self._search(x):
                found = True
                self._searched.add(id(x))
        return found

    def arrays(self) -> list[Any]:
        return [tracer._value for tracer in self.tracers] + self.plain

    def _real(self, x: Any) -> Any:
        if issubclass(type(x), Lazy):
            return as_result(x._value) if x._trace is self._trace else hand_out(x)
        return type(x)(map(self._real, x)) if id(x) in self._searched else x

    def call(self, function: Callable[..., Any]) -> Any:
        """Call `function` with each tracer's array in its place. None may be pending."""
        keywords = {name: self._real(x) for name, x in self._keywords.items()}
        return function(*map(self._real, self._args), **keywords)

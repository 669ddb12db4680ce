"""The operands of a call that runs on real arrays."""

from collections.abc import Callable, Sequence
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from opskit.frontend.reports import error_state
from opskit.fusion.forms import SCALAR_FORMS
from opskit.fusion.tape import Lazy

ARRAYS = {np.ndarray, np.memmap}  # any other subclass has its own idea of the operators
_INERT = {*SCALAR_FORMS, NoneType, EllipsisType, slice, range, str, bytes, type}
_INERT |= {np.datetime64, np.timedelta64, np.longdouble, np.clongdouble, np.str_, np.bytes_}

with np.errstate(all="ignore", over="raise", invalid="raise"):
    _CHECKED = error_state.get()


def is_watchable(x: Any) -> bool:
    """Whether `x` gets a stand-in. A table does, for the sake of its columns."""
    return type(x) in ARRAYS and x.ndim > 0 and x.dtype.kind in "biufcmMV" and not x.dtype.hasobject


def owner_of(array: np.ndarray) -> np.ndarray:
    """The array of which this one is a view."""
    base = array.base
    while base is not None:
        array = base if type(base) in ARRAYS else array
        base = getattr(base, "base", None)
    return array


def convert(scalar: Any, dtype: np.dtype) -> np.ndarray:
    """A private 0-d array. Raises where NumPy would warn, so that the warning keeps its turn."""
    if dtype.char == "d":
        return np.array(scalar, dtype)
    token = error_state.set(_CHECKED)
    try:
        return np.array(scalar, dtype)
    finally:
        error_state.reset(token)


class Operands:
    """Finds the arrays among arguments, through lists and tuples."""

    def __init__(
        self, recording: object, kind: type[Lazy], args: Sequence[Any], keywords: dict[str, Any]
    ) -> None:
        self._recording, self._kind, self._args, self._keywords = recording, kind, args, keywords
        self.stand_ins: list[Any] = []
        self.plain: list[np.ndarray] = []
        self.has_foreign = False  # an object that may keep what it is given
        self._is_nested = False
        self._search(args)
        if keywords:
            self._search(keywords.values())

    def _search(self, items: Any) -> None:
        for x in items:
            kind = type(x)
            if kind is self._kind and x._recording is self._recording:
                self.stand_ins.append(x)
            elif kind in ARRAYS:
                self.plain.append(x)
                self.has_foreign |= x.dtype.hasobject
            elif kind is list or kind is tuple:
                before = len(self.stand_ins)
                self._search(x)
                self._is_nested |= len(self.stand_ins) > before
            elif kind not in _INERT and not isinstance(x, np.dtype):
                self.has_foreign = True
                self._is_nested |= kind is self._kind

    @staticmethod
    def is_inert(result: Any) -> bool:
        """Whether `result` surely refers to no array's memory."""
        return type(result) in _INERT or isinstance(result, list | tuple | np.dtype)

    def arrays(self) -> list[np.ndarray]:
        return [stand_in._value for stand_in in self.stand_ins] + self.plain

    def _real(self, x: Any) -> Any:
        kind = type(x)
        if kind is self._kind:
            return x._value if x._recording is self._recording else np.asarray(x)
        if self._is_nested and (kind is list or kind is tuple):
            return kind(map(self._real, x))
        return x

    def call(self, function: Callable[..., Any]) -> Any:
        """Call `function` with each stand-in's array in its place. None may be pending."""
        keywords = {name: self._real(x) for name, x in self._keywords.items()}
        return function(*map(self._real, self._args), **keywords)

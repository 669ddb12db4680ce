"""Fusion for pandas, xarray and Dask objects.

The function runs on tracers that put off elementwise steps for as long as those mean the same
on the bare arrays. Anything else is done by the library itself, on the real objects.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from opskit.containers import adapter_for
from opskit.fusion.arrays import ARRAYS, Exposure
from opskit.fusion.calls import operator_for
from opskit.fusion.deferred import Deferred, real
from opskit.fusion.terms import Term, program_for

NUMBER = np.number | np.bool | int | float | complex


def _own(function: Any) -> Any:
    """opskit's operator for a ufunc of NumPy's or SciPy's."""
    return (isinstance(function, np.ufunc) and operator_for(function)) or function


class Session:
    """One call of a fused function. `fuse` makes a callable for bare arrays from a program."""

    def __init__(self, fuse: Callable[[Any], Any], on_break: Callable[[str], None]) -> None:
        self._fuse, self._on_break = fuse, on_break
        self._pending: WeakValueDictionary[int, Deferred] = WeakValueDictionary()
        self._exposed: Exposure | None = None
        self.is_open = True

    def run(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        try:
            result = function(*self.wrap(args), **{k: self.wrap(x) for k, x in keywords.items()})
        finally:
            self.is_open = False
            self._settle()
        return real(result)

    def wrap(self, x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(self.wrap, x))
        if self.is_open and (adapter := adapter_for([x])) and isinstance(x, adapter.TRACED):
            return Deferred(self, Term(adapter, {id(x): x}, value=x))
        return x

    def perform(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        """Have the library do something, which may read or change any object."""
        if self._pending:
            self._on_break(f"{getattr(function, '__name__', 'a call')} needs the real object")
            self._settle()
        result = function(*real(args), **real(keywords))
        if type(result) in ARRAYS and result.flags.writeable:  # such as `x.values`
            self._exposed = self._exposed or Exposure()
            self._exposed.add(result)
        return self.wrap(result)

    def apply(self, function: Any, *operands: Any) -> Any:
        """An elementwise step."""
        term = self.is_open and self._put_off(function, operands)
        if not term:
            return self.perform(_own(function), *operands)
        result = self._pending[term.serial] = Deferred(self, term)
        return result

    def _put_off(self, function: Any, operands: tuple[Any, ...]) -> Term | None:
        adapter = next(x._term.adapter for x in operands if type(x) is Deferred)
        lifted = [x if type(x) is Deferred else self.wrap(adapter.lift(x)) for x in operands]
        parts = [x._term if type(x) is Deferred else x for x in lifted]
        sources: dict[int, Any] = {}
        shadows = []
        for part in parts:
            if isinstance(part, NUMBER):
                shadows.append(part)
            elif type(part) is not Term or part.adapter is not adapter:
                return None
            elif part.value is None or adapter.is_plain(part.value):
                sources |= part.sources
                shadows.append(part.shadow if part.value is None else adapter.shadow(part.value))
            else:
                return None
        shadow = adapter.preview(function, shadows, list(sources.values()))
        if shadow is None:
            return None
        parts = list(map(self._secured, parts, operands))
        return Term(adapter, sources, None, shadow, function, parts, adapter.errors(function))

    def _secured(self, part: Any, operand: Any) -> Any:
        """A container that may change unseen is copied, so that its step can wait."""
        if type(part) is not Term or part.value is None:
            return part
        is_exposed = self._exposed and part.adapter.bare(part.value) in self._exposed
        is_unsafe = is_exposed or operand is part.value
        return (
            Term(part.adapter, part.sources, part.adapter.copy(part.value)) if is_unsafe else part
        )

    def _settle(self) -> None:
        """Compute what the function can still see, in one pass for each set of sources."""
        groups = defaultdict(list)
        for term in [each._term for each in self._pending.values()]:
            groups[term.adapter, frozenset(term.sources)].append(term)
        self._pending.clear()
        for (adapter, _), terms in groups.items():
            program, leaves = program_for(terms)
            values = adapter.evaluate(self._fuse(program), leaves, [term.shadow for term in terms])
            for term, value in zip(terms, values, strict=True):
                term.value, term.sources, term.operands = value, {id(value): value}, ()

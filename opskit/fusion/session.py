"""Fusion for pandas, xarray and Dask objects.

Elementwise steps on them wait for as long as they mean the same on the bare arrays. Anything else
is done by the library itself, on the real objects.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from opskit.containers import adapter_for, library_of
from opskit.fusion.call_sites import setting_now, warnings_raise
from opskit.fusion.terms import Term, program_for
from opskit.fusion.tracer import ARRAYS, Tracer, is_unsettled, real

if TYPE_CHECKING:
    from opskit.fusion.trace import Trace

NUMBER = np.number | np.bool | int | float | complex
MOST_STEPS = 64
_DESCRIPTIONS = {"dtype", "ndim", "name", "dims", "shape", "size"}


def is_container(x: Any) -> bool:
    if type(x) is Tracer:
        return x.term is not None or library_of(x.value) is not None
    return library_of(x) is not None


def is_array(trace: "Trace", x: Any) -> bool:
    """Whether `x` has axes, and NumPy's meaning for the operators."""
    if type(x) in ARRAYS:
        return bool(x.ndim)
    if type(x) is Tracer:
        return not (is_container(x) or is_unsettled(x))
    return trace.is_device_array(x)


class Session:
    """The pending steps on containers. Steps on arrays are never pending at the same time."""

    def __init__(self, trace: "Trace") -> None:
        self._trace, self._steps = trace, 0
        self._pending: WeakValueDictionary[int, Tracer] = WeakValueDictionary()
        self._leaves: dict[int, Term] = {}

    @staticmethod
    def is_harmless_attribute(x: Any, name: str) -> bool:
        """A description, a column or a variable."""
        labels = getattr(x, "data_vars" if library_of(x) == "xarray" else "columns", ())
        return name in _DESCRIPTIONS or (not hasattr(type(x), name) and name in labels)

    def record(self, function: Callable[..., Any], operands: Sequence[Any]) -> Tracer | None:
        """An elementwise step's result, or None if the library must compute it now."""
        trace, setting = self._trace, setting_now()
        if trace.has_handlers and (setting.raises or warnings_raise()):
            return None
        if trace.tape.steps or self._steps >= MOST_STEPS:
            trace.flush()
        values = [(x.term or real(x)) if type(x) is Tracer else x for x in operands]
        adapter = adapter_for([x.shadow if type(x) is Term else x for x in values])
        if not adapter:
            return None
        parts = [x if type(x) is Term else self._leaf(adapter, adapter.lift(x)) for x in values]
        sources, shadows = dict[int, Any](), []
        for part in parts:
            if isinstance(part, NUMBER):
                shadows.append(part)
            elif type(part) is not Term or part.adapter is not adapter:
                return None
            else:
                sources |= part.sources
                shadows.append(part.shadow)
        shadow = adapter.preview(function, shadows, list(sources.values()))
        if shadow is None:
            return None
        observer = trace.observer
        tracer = trace.new_tracer(bool(observer and any(map(observer.is_derived, operands))))
        term = Term(adapter, sources, None, shadow, function, parts, adapter.errors(function))
        tracer.term, self._pending[term.serial] = term, tracer
        trace.pending, trace.activity, self._steps = True, trace.activity + 1, self._steps + 1
        return tracer

    def _leaf(self, adapter: Any, x: Any) -> Any:
        """One term for each container of plain numbers, so that a kernel reads it once."""
        if id(x) not in self._leaves and isinstance(x, adapter.TRACED) and adapter.is_plain(x):
            self._leaves[id(x)] = Term(adapter, {id(x): x}, x, adapter.shadow(x))
        return self._leaves.get(id(x), x)

    def settle(self) -> None:
        """Compute what the function can still see, in one pass for each set of sources."""
        groups, observer = defaultdict(list), self._trace.observer
        for tracer in list(self._pending.values()):
            if term := tracer.term:
                groups[term.adapter, frozenset(term.sources)].append((tracer, term))
                tracer.term = None
        self._pending.clear()
        self._leaves, self._steps = {}, 0
        for (adapter, _), pairs in groups.items():
            program, leaves = program_for(
                [term for _, term in pairs], observer, self._trace.subject
            )
            values = adapter.evaluate(program, leaves, [term.shadow for _, term in pairs])
            for (tracer, _), value in zip(pairs, values, strict=True):
                tracer.value = value
                if observer and tracer.is_derived:
                    observer.mark_derived(value)

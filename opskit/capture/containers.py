"""Fusion for pandas, xarray and Dask objects.

Elementwise steps on them wait for as long as they mean the same on the bare arrays, and are then
recorded on those. Anything else is done by the library itself, on the real objects.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from opskit.containers import Adapter, adapter_for, library_of
from opskit.trace.operands import real
from opskit.trace.recorder import Recorder
from opskit.trace.table import NATIVE, Function, Rule, rule_for
from opskit.trace.tree import Site, Tracer

MAX_STEPS = 64
MIN_SIZE = 2**15  # elements; for fewer, trying a step for its labels costs more than it saves
_NUMBER = np.number | np.bool | int | float | complex
_sites = WeakKeyDictionary[Rule, Site]()
_recorders: ContextVar[Callable[[], Recorder]] = ContextVar("opskit.recorders", default=Recorder)


def is_container(x: object) -> bool:
    return library_of(x) is not None


def is_harmless_attribute(x: Any, name: str) -> bool:
    """A description, a column or a variable."""
    labels = getattr(x, "data_vars" if library_of(x) == "xarray" else "columns", ())
    is_label = not hasattr(type(x), name) and name in labels
    return is_label or name in ("dtype", "ndim", "name", "dims", "shape", "size")


@dataclass(eq=False)
class Term:
    """A container that is there already, as `value`, or a step that is still to be computed."""

    adapter: Adapter
    sources: dict[int, Any]  # the containers that it comes from, by identity
    shadow: Any
    value: Any = None
    function: Any = None
    operands: Sequence[Any] = ()  # terms and scalars
    errors: dict[str, Any] = field(default_factory=dict)  # for np.errstate


class Reference(NamedTuple):
    number: int


@dataclass(frozen=True)
class Formula:
    """Steps on bare arrays or on chunks. The arguments are numbered first, and then the results."""

    steps: tuple[tuple[Function, tuple[object, ...], dict[str, Any]], ...]
    results: tuple[int, ...]

    def __call__(self, *arrays: object) -> Any:
        recorder, values = _recorders.get()(), list[Any](arrays)
        try:
            for function, operands, errors in self.steps:
                args = tuple(values[x.number] if type(x) is Reference else x for x in operands)
                with np.errstate(**errors):
                    result = NATIVE
                    if rule := rule_for(function):
                        result = recorder.step(_sites.setdefault(rule, Site()), rule, args)
                    values.append(function(*map(real, args)) if result is NATIVE else result)
            values = [values[number] for number in self.results]  # the others need no memory
            args = result = ()
        finally:
            recorder.flush()
        return tuple(map(real, values)) if len(values) > 1 else real(values[0])


class PendingContainers:
    def __init__(self) -> None:
        self.terms: list[Term] = []  # a tracer's position is that of its term
        self._leaves: dict[int, Term] = {}

    @property
    def is_full(self) -> bool:
        return len(self.terms) >= MAX_STEPS

    def record(self, function: Function, args: Sequence[Any], min_size: int) -> Tracer | None:
        """An elementwise step's result, or None if the library must compute it now."""
        values = [
            self.terms[x.position] if type(x) is Tracer and x.value is None else real(x)
            for x in args
        ]
        is_worthwhile = min_size == 1 or any(
            type(x) is Term or getattr(x, "chunks", None) or getattr(x, "size", 0) >= MIN_SIZE
            for x in values
        )
        adapter = adapter_for([x.shadow if type(x) is Term else x for x in values])
        if not (adapter and is_worthwhile):
            return None
        parts = [x if type(x) is Term else self._leaf(adapter, adapter.lift(x)) for x in values]
        terms = [x for x in parts if not isinstance(x, _NUMBER)]
        if any(type(x) is not Term or x.adapter is not adapter for x in terms):
            return None
        sources = {key: source for x in terms for key, source in x.sources.items()}
        shadows = [x.shadow if type(x) is Term else x for x in parts]
        if (shadow := adapter.preview(function, shadows, list(sources.values()))) is None:
            return None
        tracer = Tracer()
        tracer.position, tracer.value = len(self.terms), None
        self.terms.append(
            Term(adapter, sources, shadow, None, function, parts, adapter.errors(function))
        )
        return tracer

    def _leaf(self, adapter: Adapter, x: Any) -> Any:
        """One term for each container of plain numbers, so that a kernel reads it once."""
        if id(x) not in self._leaves and isinstance(x, adapter.TRACED) and adapter.is_plain(x):
            self._leaves[id(x)] = Term(adapter, {id(x): x}, adapter.shadow(x), x)
        return self._leaves.get(id(x), x)

    def evaluate(self, live: Sequence[Tracer], recorders: Callable[[], Recorder]) -> list[Any]:
        """In one pass for each set of sources."""
        groups, wanted = defaultdict(list), [self.terms[x.position] for x in live]
        for term in wanted:
            groups[term.adapter, frozenset(term.sources)].append(term)
        values, token = dict[Term, Any](), _recorders.set(recorders)
        try:
            for (adapter, _), terms in groups.items():
                formula, sources = self._formula(terms)
                found = adapter.evaluate(formula, sources, [x.shadow for x in terms])
                values |= zip(terms, found, strict=True)
        finally:
            _recorders.reset(token)
        return [values[term] for term in wanted]

    def _formula(self, results: Sequence[Term]) -> tuple[Formula, list[Any]]:
        """The steps that `results` wait for, and the containers that those start from."""
        needed = set(results)
        for term in reversed(self.terms):
            needed.update(x for x in term.operands if type(x) is Term and term in needed)
        leaves, steps = (
            [x for x in terms if x in needed] for terms in (self._leaves.values(), self.terms)
        )
        numbers = {term: Reference(number) for number, term in enumerate(leaves + steps)}
        calls = (
            (x.function, tuple(numbers[y] if type(y) is Term else y for y in x.operands), x.errors)
            for x in steps
        )
        formula = Formula(tuple(calls), tuple(numbers[x].number for x in results))
        return formula, [x.value for x in leaves]

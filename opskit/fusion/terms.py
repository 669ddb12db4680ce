"""Recorded elementwise steps, to be replayed on bare arrays or on chunks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from opskit.containers import Adapter
from opskit.fusion.breaks import Observer
from opskit.fusion.tracer import real
from opskit.internals import LazyModule

# A program is traced in its turn, by the modules that record its steps.
callees, tracing = map(LazyModule, ("opskit.fusion.callees", "opskit.fusion.trace"))
_serials = count()


@dataclass(eq=False)
class Term:
    """A container that is there already, as `value`, or a step that is still to be computed."""

    adapter: Adapter
    sources: dict[int, Any]  # the containers that it comes from, by id
    value: Any = None
    shadow: Any = None
    function: Any = None
    operands: Sequence[Any] = ()  # terms and scalars
    errors: dict[str, Any] = field(default_factory=dict)  # for np.errstate
    serial: int = field(default_factory=_serials.__next__)


class Reference(NamedTuple):
    serial: int


class Step(NamedTuple):
    function: Any
    operands: tuple[Any, ...]  # references and scalars
    errors: dict[str, Any]


@dataclass(frozen=True)
class Program:
    """Values are numbered: first the arguments, then the steps' results."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]
    observer: Observer | None = None
    subject: object = None

    def __call__(self, *arrays: Any) -> Any:
        values = dict(enumerate(arrays))
        last_read = {
            x.serial: number
            for number, step in enumerate(self.steps, len(arrays))
            for x in step.operands
            if type(x) is Reference and x.serial not in self.results
        }
        with tracing.Trace(self.observer, self.subject) as trace:
            if self.observer:
                trace.observe(arrays)
            for number, (function, operands, errors) in enumerate(self.steps, len(arrays)):
                args = tuple(values[x.serial] if type(x) is Reference else x for x in operands)
                with np.errstate(**errors):
                    values[number] = callees.invoke(trace, function, args, {})
                del args
                for x in operands:  # a value that is still held would have to be stored
                    if type(x) is Reference and last_read.get(x.serial) == number:
                        values.pop(x.serial, None)
        results = tuple(real(values[number]) for number in self.results)
        return results if len(results) > 1 else results[0]


def program_for(
    results: Sequence[Term], observer: Observer | None, subject: object
) -> tuple[Program, list[Any]]:
    """The steps that `results` wait for, and the containers that those start from."""
    needed, stack = dict[Term, None](), list(reversed(results))
    while stack:
        term = stack.pop()
        if term not in needed:
            needed[term] = None
            stack += [x for x in reversed(term.operands) if type(x) is Term]
    leaves = [term for term in needed if term.value is not None]
    pending = sorted((term for term in needed if term.value is None), key=lambda t: t.serial)
    numbers = {term: number for number, term in enumerate(leaves + pending)}
    steps = tuple(
        Step(
            term.function,
            tuple(Reference(numbers[x]) if type(x) is Term else x for x in term.operands),
            term.errors,
        )
        for term in pending
    )
    watcher = observer if type(observer) is Observer else None  # or it may go to another process
    program = Program(steps, tuple(numbers[term] for term in results), watcher, subject)
    return program, [x.value for x in leaves]

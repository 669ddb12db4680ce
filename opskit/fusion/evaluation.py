"""Runs the pending steps when other code needs them, and says when it does not."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from traceback import walk_stack
from types import FrameType
from typing import Any
from weakref import ref

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.producers import is_on_device
from opskit.containers import library_of
from opskit.frontend.arguments import Keywords
from opskit.fusion.breaks import Observer
from opskit.fusion.call_sites import SMALLEST_TRACED, CallSite, in_turn, setting_now
from opskit.fusion.liveness import without_the_dead
from opskit.fusion.stepwise import Site
from opskit.fusion.tape import Tape
from opskit.fusion.tracer import (
    ARRAYS,
    LONGEST_SHAPE,
    Method,
    Tracer,
    is_inert,
    is_rewritten,
    is_scalar,
    overlap,
    real,
)
from opskit.internals.cpython_objects import references_to, replace_in_tuple, replace_locals

NATIVE: Any = object()  # in place of a result: the interpreter is to do it, on real operands
IDLE_VISITS = 16  # after so many rounds with nothing to fuse, a loop or a helper runs as written
_DECIDES = "a reduction is needed before later steps"
_in_loops: set[object] = set()  # those of `Evaluator._paths` that have recurred within a call
_NEEDED = "an operation that is not fused needs the pending steps"


class Access(Enum):
    """What an operation of NumPy's that is not recorded does with its arrays."""

    VIEW = "makes a view, and touches no element"
    READ = "reads them, and has no other effect"
    WRITE = "reads and writes them"


class Evaluator:
    """The state of one call of a fused function. Always `flush` it in the end."""

    def __init__(self, observer: Observer | None, subject: object) -> None:
        """`subject` is what the kernels are compiled for, such as the function's code."""
        self.observer, self.tape, self.subject = observer, Tape(), subject
        self.pending = self.has_handlers = self.on_device = self._records_all = False
        self.has_unsettled = False  # whether any tracer has stood for a scalar or a selection
        self._paths: set[object] = set()  # the stacks of calls that have needed a scalar
        self.site: Site | None = None  # of the operation in the user's code
        self.counts_warnings = False  # a warning is then as visible as an exception
        self.activity = 0  # counts the operations that opskit has recorded or run
        self.consumers: dict[int, tuple[int, int | None]] = {}  # who resumed a generator, and where
        self._holders: dict[int, Any] = {}  # the tuples, lists and dicts that hold tracers
        self._visits: dict[object, tuple[int, int, int]] = {}
        self._fresh_bytes = 0
        self.selections: list[ref[Tracer]] = []
        self.afterwards: list[Callable[[], None]] = []  # what looks at a pending value, in turn
        self.has_traced = observer is not None  # until then, hooks may take every value as real

    @property
    def smallest(self) -> int:
        """The fewest elements that are worth recording."""
        smallest = 1 if self._records_all else setting_now().smallest
        is_learnt = self.site and smallest > 1 and not (self.pending or self.observer)
        return max(smallest, self.site.smallest) if self.site and is_learnt else smallest

    def observe(self, arguments: Iterable[Any]) -> None:
        """An observer is to see a large call's graph breaks, even in a small call."""
        arrays = [x for x in arguments if type(x) in ARRAYS or library_of(x) or is_on_device(x)]
        sizes = [x.size for x in arrays if type(x) in ARRAYS or library_of(x) == "pandas"]
        self._records_all = bool(arrays) and max(sizes, default=0) < SMALLEST_TRACED
        for x in arrays:
            if self.observer:
                self.observer.mark_derived(x)

    def is_device_array(self, x: object) -> bool:
        """Only a call that is given one traces them. Elsewhere they are their library's objects."""
        return self.on_device and (type(x) is DeviceArray or is_on_device(x))

    def is_large(self, x: Any) -> bool:
        if type(x) in ARRAYS:
            return bool(x.ndim and x.size >= self.smallest)
        return (
            (type(x) is Tracer and not is_scalar(x))
            or library_of(x) is not None
            or self.is_device_array(x)
        )

    def is_pending(self, x: object) -> bool:
        return type(x) is Tracer and x.value is None

    def has_tracers(self, x: object) -> bool:
        return self.is_pending(x) or id(x) in self._holders

    def note_holder(self, holder: Any, items: Iterable[object]) -> None:
        """A new tuple, list or dict, whose tracers must be replaced before other code sees it."""
        if self.has_traced:
            for x in items:
                if type(x) is Tracer or id(x) in self._holders:
                    self._holders[id(holder)] = holder
                    return None if self.pending else self._replace_held()

    def settled(self, operands: tuple[Any, ...], decides: bool = False) -> tuple[Any, ...]:
        """With real scalars in place of their tracers, and gathers in place of selections.

        It `decides` if a branch may follow.
        """
        if self.selections and any(
            id(x) in self._holders or (type(x) is Tracer and x.selection) for x in operands
        ):
            self._run_tape()
            if not self.pending:
                self._replace_held()
        scalars = [x for x in operands if is_scalar(x)]
        if any(x.value is None for x in scalars):
            frames = [x for x, _ in walk_stack(sys._getframe()) if is_rewritten(x.f_code)]
            if decides and self.observer and CallSite.here().code is frames[0].f_code:
                is_derived = any(x.is_derived for x in scalars)
                self.observer.on_pause(_DECIDES, CallSite.here(), is_derived)
            self._run_scalars(
                tuple((x.f_code.co_qualname, x.f_code.co_firstlineno, x.f_lasti) for x in frames)
            )
        return tuple([real(x) if is_scalar(x) else x for x in operands]) if scalars else operands

    def settled_keywords(self, keywords: Keywords) -> Keywords:
        return dict(zip(keywords, self.settled((*keywords.values(),)), strict=True))

    def _run_scalars(self, path: tuple[object, ...]) -> None:
        """Large values stay pending, but not in a loop, whose rounds would compute them again."""
        tape = self.tape
        if path in self._paths:
            _in_loops.add(path)
        self._paths.add(path)
        is_long = tape.cuts or path in _in_loops
        if is_long or not tape.run_scalars(self.subject, self.observer, bool(self.selections)):
            self.flush()

    def is_idle(self, place: object) -> bool:
        """Whether nothing was fused between the last several visits to a loop or a helper."""
        activity, count, enough = self._visits.get(place, (-1, 0, IDLE_VISITS))
        count = count + 1 if activity == self.activity else 0
        self._visits[place] = self.activity, count, 2 if count >= enough else enough
        return count >= enough

    def show_locals(self, only: FrameType | None = None) -> None:
        """Put real values into the variables of rewritten code. Nothing may be pending."""
        frame: FrameType | None = only or sys._getframe()
        while self.has_traced and frame:
            if is_rewritten(frame.f_code):
                replace_locals(frame, Tracer, lambda x: x if x.value is None else real(x))
            frame = None if only else frame.f_back

    def interrupt(self, cause: str, operands: Sequence[Any] = (), reads: bool = False) -> Any:
        """Run all that is pending, for a step that is not fused. It perhaps `reads` arrays."""
        observer, was_pending = self.observer, self.pending
        large = (
            [x for x in self._leaves(operands) if self.is_large(x)] if observer and reads else []
        )
        is_derived = bool(observer and any(map(observer.is_derived, large)))
        if was_pending:
            self.flush()
        if observer and large:
            observer.on_break(cause, CallSite.here(), is_derived, list(map(real, large)))
        elif observer and was_pending:
            observer.on_pause(cause, CallSite.here(), is_derived=False)
        return NATIVE

    def evaluate(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        keywords: Keywords,
        access: Access,
        cause: str | None = None,
        *,
        is_native: bool = True,
    ) -> Any:
        """An operation of NumPy's that is not recorded. It may overtake the pending steps.

        With a `cause`, it is a graph break even if nothing has to run. It `is_native` if the
        interpreter would do just the same, which it then does if nothing stays pending.
        """
        if self.pending or self.observer:
            operands = (*args, *keywords.values())
            if self.pending and self._waits_for_tape(operands, access):
                self.interrupt(cause or _NEEDED, operands, reads=True)
            elif cause and self.observer:
                large = [x for x in self._leaves(operands) if self.is_large(x)]
                if large:
                    is_derived = any(map(self.observer.is_derived, large))
                    self.observer.on_break(
                        cause, CallSite.here(), is_derived, list(map(real, large))
                    )
        if is_native and not self.pending:
            return NATIVE
        args, keywords = list(map(real, args)), {name: real(x) for name, x in keywords.items()}
        result = in_turn(lambda: function(*args, **keywords), self.flush)
        for x in result[:LONGEST_SHAPE] if type(result) in (tuple, list) else [result]:
            if type(x) is np.ndarray and not any(type(y) in ARRAYS and overlap(x, y) for y in args):
                self._fresh_bytes += x.nbytes
        return result

    def _leaves(self, operands: Iterable[Any]) -> Iterator[Any]:
        for x in operands:
            if type(x) in (list, tuple) and not is_inert(x):
                yield from self._leaves(x)
            else:
                yield x.owner if type(x) is Method else x

    def _waits_for_tape(self, operands: Sequence[Any], access: Access) -> bool:
        tape, arrays = self.tape, []
        if not tape.steps or any(map(self.has_tracers, operands)):
            return True
        for x in self._leaves(operands):
            x = x.value if type(x) is Tracer and x.value is not None else x
            if type(x) in ARRAYS and not x.dtype.hasobject:
                arrays.append(x)
            elif not is_inert(x):
                return True
        if access is Access.VIEW:
            return False
        # Pending steps keep what they read alive, where the plain function would have freed it.
        if setting_now().calls_back or self._fresh_bytes >= tape.largest_bytes:
            return True
        if access is Access.READ:
            return any(map(tape.will_write, arrays))
        return bool(tape.may_raise) or any(
            overlap(x, other) for x in arrays for other in tape.memory.values()
        )

    def flush(self) -> None:
        try:
            self._run_tape()
        finally:
            if self.pending:  # the gathers that selections have become
                self._run_tape()
            self._replace_held()

    def live_selections(self, looks_closely: bool = True) -> list[Tracer]:
        """A close look also forgets those that only dead variables hold."""
        tracers = [x for x in map(ref.__call__, self.selections) if x is not None]
        if looks_closely:
            without_the_dead(tracers, sys._getframe())
        self.selections = list(map(ref, tracers))
        return tracers

    def _run_tape(self) -> None:
        for key in reversed(list(self._holders)):  # a dead one must not keep its tracers alive
            if not references_to(self._holders, key):
                del self._holders[key]
        for selection in [x.selection for x in self.live_selections()] if self.selections else ():
            selection.prepare(self)
        tape, self.tape, self.pending, self._fresh_bytes = self.tape, Tape(), False, 0
        afterwards, self.afterwards = self.afterwards, []
        try:
            self._run(tape)
            for look in afterwards:
                look()
        finally:
            del tape
            while self.selections:
                if (tracer := self.selections.pop()()) is not None:
                    tracer.selection.resolve(self, tracer)

    def _run(self, tape: Tape) -> None:
        if tape.steps:
            tape.run(self.subject, self.observer)

    def _replace_held(self) -> None:
        for holder in self._holders.values():
            for key, x in list(holder.items() if type(holder) is dict else enumerate(holder)):
                if type(x) is Tracer and x.value is not None:
                    if type(holder) is tuple:
                        replace_in_tuple(holder, key, real(x))
                    else:
                        holder[key] = real(x)
        self._holders.clear()

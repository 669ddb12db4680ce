"""Puts operations on the tape, and decides which of them cannot wait there."""

import sys
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from weakref import ref

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.fusion.breaks import Observer
from opskit.fusion.call_sites import CallSite, callers_frame, setting_now, warnings_raise
from opskit.fusion.forms import SCALAR_FORMS, Form, form_of
from opskit.fusion.reducing import ReducingEvaluator
from opskit.fusion.session import Session
from opskit.fusion.steps import SMALL, Operation, Refusal, Step, find_step
from opskit.fusion.structure import ERRORS, SILENT, UNDERFLOW
from opskit.fusion.tape import Origin, Tape
from opskit.fusion.tracer import ARRAYS, Tracer, real
from opskit.internals.numpy_internals import error_state
from opskit.runtime.descriptor import address, may_overlap_itself
from opskit.runtime.layouts import layout_of

# In one kernel. Compiling is linear only up to half of this, where loops are cut.
MOST_STEPS = 64
MOST_ARRAYS = 24  # that one kernel reads
WIDE_BROADCAST = 8  # a value that is repeated so often is computed beforehand
MAY_NOT_FIT = 2**33  # bytes of a result, from which a handler may be waiting for a MemoryError

with np.errstate(all="ignore", over="raise", invalid="raise"):
    _CHECKED = error_state.get()


def convert(scalar: Any, dtype: np.dtype) -> np.ndarray:
    """A private 0-d array. Raises where NumPy would warn, so that the warning keeps its turn."""
    if dtype.char == "d":
        return np.array(scalar, dtype)
    token = error_state.set(_CHECKED)
    try:
        return np.array(scalar, dtype)
    finally:
        error_state.reset(token)


def _has_only_numbers(items: Sequence[Any]) -> bool:
    return SCALAR_FORMS.keys() >= set(map(type, items))


class Trace(ReducingEvaluator):
    """One call of a fused function. Within `with`, it is the one that this thread's hooks use.

    `package` is the function's own, whose helpers are rewritten even if it is installed.
    """

    def __init__(self, observer: Observer | None, subject: object, package: str = "") -> None:
        super().__init__(observer, subject)
        self.package = package

    def __enter__(self) -> "Trace":
        self._outer, running.trace = running.trace, self
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.flush()
        finally:
            running.trace = self._outer
            vars(self).pop("session", None)  # which refers back

    @cached_property
    def session(self) -> Session:
        return Session(self)

    def _run(self, tape: Tape) -> None:
        super()._run(tape)
        if "session" in vars(self):
            self.session.settle()

    def expect_handlers(self) -> None:
        """Code with a `try` is about to start. It must not catch what an earlier step raises."""
        if self.tape.may_raise or (self.pending and not self.tape.steps):
            self.interrupt("a step may raise, and a handler follows")
        self.has_handlers = True

    def new_tracer(self, is_derived: bool) -> Tracer:
        tracer, self.has_traced = Tracer(self), True
        tracer.is_derived = is_derived
        return tracer

    def record(self, operation: Operation, operands: Sequence[Any], target: Any = None) -> Any:
        """The call's results, or a `Refusal`, after which the caller has it evaluated."""
        values, forms = [], list[Form]()
        for x in operands if target is None else (*operands, target):
            if type(x) is Tracer and x.position is None:
                if x.term:
                    return Refusal("an operand is a container")
                x = x.value if x.value is not None else real(x)
            if type(x) is Tracer:
                forms.append(x.form)
            elif type(x) in SCALAR_FORMS:
                forms.append(SCALAR_FORMS[type(x)])
            elif type(x) in ARRAYS or type(x) is DeviceArray or issubclass(type(x), np.generic):
                forms.append(form_of(x))
            elif type(x) in (list, tuple) and x is not target and _has_only_numbers(x):
                forms.append(form_of(x := np.array(x)))
            elif self.is_device_array(x):
                forms.append(form_of(x := DeviceArray(x)))
            else:
                return Refusal(f"an operand is of type {type(x).__name__}")
            values.append(x)
        setting = setting_now()
        written = None if target is None else forms.pop()
        step = find_step(operation, 1 if self._records_all else setting.smallest, written, *forms)
        if type(step) is not Step or self is _NO_TRACE:
            return step if type(step) is Refusal else SMALL
        is_derived = bool(self.observer and any(map(self.observer.is_derived, (*operands, target))))
        array = None if target is None else values.pop()
        scalars = self._prepare(step, values, is_derived)
        if type(scalars) is Refusal:
            return scalars
        origin = Origin(operation, scalars, setting)
        if target is None:
            return self._append(step, values, origin, is_derived)
        return self._append_write(step, values, origin, array, is_derived) or target

    def _append(self, step: Step, operands: list[Any], origin: Origin, is_derived: bool) -> Any:
        position, is_urgent = self._add(step, operands, origin, is_derived)
        results = []
        for offset, form in enumerate(step.results):
            results.append(tracer := self.new_tracer(is_derived))
            tracer.position, tracer.form = position + offset, form
            self.tape.holders.append(ref(tracer))
        if is_urgent:
            self.interrupt(_MAY_BE_CAUGHT)
        if len(results) == 1:
            return results[0]
        pair = tuple(results)
        self.note_holder(pair, pair)
        return pair

    def _append_write(
        self, step: Step, operands: list[Any], origin: Origin, target: Any, is_derived: bool
    ) -> Refusal | None:
        if type(target) is Tracer and target.position is not None:  # nothing else can see it
            origin.target, target.is_derived = target.position, is_derived
            target.position, is_urgent = self._add(step, operands, origin, is_derived)
        else:
            array = target.value if type(target) is Tracer else target
            layout = layout_of(array)
            if not layout.flags.writeable:
                return Refusal(None)
            if not layout.flags.forc and may_overlap_itself(layout):
                return Refusal("the output overlaps itself")
            view = address(layout), form_of(array)
            self._make_room_for_store(step, view, array)
            origin.target = array
            position, is_urgent = self._add(step, operands, origin, is_derived)
            if not self.tape.add_store(array, view, position):
                self._cut("a write overlaps what is read, and goes through a temporary")
        if is_urgent:
            self.interrupt(_MAY_BE_CAUGHT)
        return None

    def _make_room_for_store(self, step: Step, view: tuple[int, Form], array: Any) -> None:
        tape, stores = self.tape, self.tape.stores
        if tape.may_raise:
            cause = "a write follows a step that may raise"
            if stores or not tape.deserves_kernel(self.subject, self.observer, "errors"):
                return self._cut(cause)
            tape.report(tape.check(self.observer))  # which needs no temporaries
            if self.observer:
                self.observer.on_break(cause, CallSite.here(), tape.is_derived, [])
        elif stores and next(iter(stores))[1].shape != step.shape:
            self._cut("a write differs in shape from the one before")
        elif stores and view not in stores and tape.will_write(array):
            self._cut("a write overlaps an earlier one")

    def _prepare(self, step: Step, operands: list[Any], is_derived: bool) -> Any:
        """Run what the step cannot join, and convert its scalars. Returns those as they were."""
        if self.pending:
            tape = self.tape
            tape.is_derived &= is_derived
            if not tape.steps:  # the pending steps are on containers
                self.flush()
            elif tape.steps >= MOST_STEPS // 2 or len(tape.memory) >= MOST_ARRAYS // 2:
                self._cut_if_due()
            if self.tape.stores and any(map(self._is_partly_stale, operands)):
                self._cut("a step reads part of what an earlier one writes")
        scalars = {}
        for slot, scalar in step.scalars.items():
            given = operands[slot]
            scalars[slot] = given.copy() if type(given) in ARRAYS else given
            try:
                operands[slot] = convert(given, scalar.dtype)
            except (ArithmeticError, TypeError, ValueError):
                return Refusal("a scalar does not fit the dtype of its step")
        if self.observer:
            self.observer.on_step(step.size)
        return scalars

    @cached_property
    def _cuts(self) -> set[tuple[object, int]]:
        return set()

    def _cut_if_due(self) -> None:
        """Cutting where we cut before lets each round of a loop use the same kernel."""
        frame, tape = callers_frame(sys._getframe()), self.tape
        place = frame.f_code, frame.f_lasti
        if tape.steps >= MOST_STEPS or len(tape.memory) >= MOST_ARRAYS or place in self._cuts:
            self._cuts.add(place)
            self.flush()

    def _is_partly_stale(self, x: Any) -> bool:
        if type(x) not in ARRAYS and type(x) is not DeviceArray:
            return False
        is_whole = x.ndim and (address(layout_of(x)), form_of(x)) in self.tape.views
        return not is_whole and self.tape.will_write(x)

    def _add(
        self, step: Step, operands: list[Any], origin: Origin, is_derived: bool
    ) -> tuple[int, bool]:
        """The step's position, and whether it must run at once, because a handler could see it."""
        tape, positions, setting = self.tape, [], origin.setting
        for slot, x in enumerate(operands):
            if type(x) is Tracer and x.position is not None:
                positions.append(x.position)
                if x.form.size * WIDE_BROADCAST <= step.size:
                    tape.kept.add(x.position)
            elif slot in step.scalars:
                positions.append(len(tape.arrays))
                tape.structure.append(step.scalars[slot])
                tape.arrays.append(x)
            else:
                array = x.value if type(x) is Tracer else x
                positions.append(tape.position_of(array, form_of(array)))
        fragment, checks, may_raise = step.fragment, SILENT, False
        insists = fragment.may_refuse or (fragment.divides_integers and setting.raises_on_zero)
        if fragment.underflows and setting.checks_underflow:
            checks = UNDERFLOW
        elif insists or (fragment.errors and not setting.is_silent):
            checks = ERRORS
        if checks:
            # Neither a positive divisor nor a positive exponent can be refused.
            insists = insists and not (1 in step.scalars and operands[1] > 0)
            is_heard = setting.warns and (self.counts_warnings or warnings_raise())
            may_raise = insists or setting.raises or is_heard
            tape.may_raise |= may_raise
            origin.call_site = CallSite.here(6)
        tape.is_derived &= is_derived
        tape.on_device |= step.results[0].on_device
        self.pending = self.has_traced = True
        self.activity += 1
        is_urgent = self.has_handlers and (may_raise or step.nbytes >= MAY_NOT_FIT)
        return tape.add_step(step, checks, positions, origin), is_urgent


_MAY_BE_CAUGHT = "a step that may raise stands within reach of a handler"
_NO_TRACE = Trace(None, None)  # for a generator expression that outlives its call


class _Running(threading.local):
    trace = _NO_TRACE


running = _Running()

"""Puts operations on the tape, and decides which of them cannot wait there."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any
from weakref import ref

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.producers import is_on_device
from opskit.frontend.policy import SMALLEST_GAIN
from opskit.fusion.arrays import ARRAYS
from opskit.fusion.call_sites import Setting, callers_frame, setting_of
from opskit.fusion.forms import SCALAR_FORMS, form_of
from opskit.fusion.reducing import ReducingEvaluator
from opskit.fusion.steps import SMALL, Operation, Refusal, Step, find_step
from opskit.fusion.structure import ERRORS, SILENT, UNDERFLOW
from opskit.runtime.descriptor import address, may_overlap_itself
from opskit.runtime.error_state import error_state
from opskit.runtime.layouts import layout_of
from opskit.runtime.options import current

COPIED_BYTES = 64 * 1024  # the largest untraced array that is copied so that its step can wait
# In one kernel. Compiling is linear only up to half of this, where loops are cut.
MOST_STEPS = 64
MOST_ARRAYS = 24  # that one kernel reads
WIDE_BROADCAST = 8  # a value that is repeated so often is computed beforehand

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
    _records_all = False

    def fit_to(self, arguments: Iterable[Any]) -> None:
        """An observer is to see a large call's graph breaks, even in a small call."""
        if self._observer:
            self._records_all = all(x.size < SMALLEST_GAIN for x in arguments)

    @property
    def smallest(self) -> int:
        """The fewest elements that are worth a kernel."""
        return 1 if self._records_all else setting_of(error_state.get(), current.get()).smallest

    def record(
        self,
        operation: Operation,
        operands: Sequence[Any],
        target: Any = None,
        if_small: Callable[..., Any] | None = None,
    ) -> Any:
        """The call's results, or a `Refusal`, after which the caller has it evaluated.

        `if_small` is a short way to that: it computes one fresh result from real operands.
        """
        with self._lock:
            if self._reporter.owed:
                raise self._reporter.owed
            kind, values, forms = self._tracer_class, [], []
            for x in operands if target is None else (*operands, target):
                if type(x) is kind and x._trace is self:
                    if self._exposed and x._position is None:  # its shape may have been changed
                        x._form = form_of(x._value)
                    forms.append(x._form)
                elif (scalar := SCALAR_FORMS.get(type(x))) is not None:
                    forms.append(scalar)
                elif type(x) in ARRAYS or type(x) is DeviceArray or isinstance(x, np.generic):
                    forms.append(form_of(x))
                elif type(x) in (list, tuple) and x is not target and _has_only_numbers(x):
                    forms.append(form_of(x := np.array(x)))
                elif type(x) is not kind and is_on_device(x):
                    forms.append(form_of(x := DeviceArray(x)))
                else:
                    return Refusal(f"an operand is of type {type(x).__name__}")
                values.append(x)
            if not self.is_open:
                return SMALL
            setting = setting_of(error_state.get(), current.get())
            smallest = 1 if self._records_all else setting.smallest
            written = None if target is None else forms.pop()
            step = find_step(operation, smallest, written, *forms)
            if type(step) is Step:
                if target is None:
                    return self._append(step, values, setting)
                refusal = self._append_write(step, values, setting, values.pop())
                return refusal or target
            if step is SMALL and if_small and smallest > 1 and not self._tape.steps:
                arrays = [x._value if type(x) is kind else x for x in values]
                result = self._call_in_turn(setting, if_small, arrays)
                is_numeric = type(result) is np.ndarray and result.dtype.kind in "biufcmM"
                return self.new_tracer(result) if is_numeric else result
            return step

    def _append(self, step: Step, operands: list[Any], setting: Setting) -> Any:
        if refusal := self._prepare(step, operands):
            return refusal
        position, urgency = self._add(step, operands, setting)
        results = []
        for result in step.results:
            tracer = self._tracer_class()
            tracer._trace, tracer._position = self, position
            tracer._value = tracer._form = result
            self._tape.holders.append(ref(tracer))
            results.append(tracer)
            position += 1
        if urgency:
            self._interrupt(urgency)
        return results[0] if len(results) == 1 else tuple(results)

    def _append_write(
        self, step: Step, operands: list[Any], setting: Setting, target: Any
    ) -> Refusal | None:
        if refusal := self._prepare(step, operands):
            return refusal
        is_traced = type(target) is self._tracer_class
        if is_traced and target._position is not None:  # nothing can see it but this tracer
            target._position, urgency = self._add(step, operands, setting)
        else:
            array = target._value if is_traced else target
            layout = layout_of(array)
            if not layout.flags.writeable:
                return Refusal(None)
            if not layout.flags.forc and may_overlap_itself(layout):
                return Refusal("the output overlaps itself")
            urgency = self._store(step, operands, setting, array)
            if not is_traced or (self._exposed and array in self._exposed):
                urgency = "an untraced array is written"
        if urgency:
            self._interrupt(urgency)
        return None

    def _store(self, step: Step, operands: list[Any], setting: Setting, array: Any) -> str | None:
        view, stores = (address(layout_of(array)), form_of(array)), self._tape.stores
        if self._tape.may_raise:
            self._check_ahead("a write follows a step that may raise")
        elif stores and next(iter(stores))[1].shape != step.shape:
            self._interrupt("a write differs in shape from the one before")
        elif stores and view not in stores and self._tape.will_write(array):
            self._interrupt("a write overlaps an earlier one")
        position, urgency = self._add(step, operands, setting)
        if self._tape.add_store(array, view, position):
            return urgency
        return "a write overlaps what is read, and goes through a temporary"

    def _prepare(self, step: Step, operands: list[Any]) -> Refusal | None:
        """Convert the scalars in `operands`, and run the tape if the step cannot join it."""
        for slot, scalar in step.scalars.items():
            try:
                operands[slot] = convert(operands[slot], scalar.dtype)
            except (ArithmeticError, TypeError, ValueError):
                return Refusal("a scalar does not fit the dtype of its step")
        if self._observer:
            self._tell(self._observer.on_step)
        tape = self._tape
        if tape.steps >= MOST_STEPS // 2 or len(tape.memory) >= MOST_ARRAYS // 2:
            self._cut_if_due()
        if self._tape.stores and any(map(self._is_partly_stale, operands)):
            self._interrupt("a step reads part of what an earlier one writes")
        return None

    @cached_property
    def _cuts(self) -> set[tuple[object, int]]:
        return set()

    def _cut_if_due(self) -> None:
        """Cutting where we cut before lets each round of a loop use the same kernel."""
        frame, tape = callers_frame(sys._getframe()), self._tape
        place = frame.f_code, frame.f_lasti
        if tape.steps >= MOST_STEPS or len(tape.memory) >= MOST_ARRAYS or place in self._cuts:
            self._cuts.add(place)
            self._flush()

    def _is_partly_stale(self, x: Any) -> bool:
        if type(x) is self._tracer_class:
            if x._position is not None:
                return False
            if (address(layout_of(x._value)), x._form) in self._tape.views:
                return False
            x = x._value
        return self._tape.will_write(x)

    def _add(self, step: Step, operands: list[Any], setting: Setting) -> tuple[int, str | None]:
        """The step's position, and why it must run at once, if it must."""
        tape, positions, urgency = self._tape, [], None
        for slot, x in enumerate(operands):
            if type(x) is self._tracer_class:
                position = x._position
                if position is not None:
                    if x._form.size * WIDE_BROADCAST <= step.size:
                        tape.kept.add(position)
                elif not (self._exposed and x._value in self._exposed):  # else it may change unseen
                    position = tape.position_of(x._value, x._form)
            elif slot in step.scalars:
                position = len(tape.arrays)
                tape.structure.append(step.scalars[slot])
                tape.arrays.append(x)
            else:
                position = None
            if position is None:
                array = x._value if type(x) is self._tracer_class else x
                if type(array) is not DeviceArray and array.nbytes <= COPIED_BYTES:
                    array = array.copy("K")
                else:
                    urgency = "a large untraced array is read"
                position = tape.position_of(array, form_of(array))
            positions.append(position)
        tape.options, fragment, checks = setting.options, step.fragment, SILENT
        insists = fragment.may_refuse or (fragment.divides_integers and setting.raises_on_zero)
        if fragment.underflows and setting.checks_underflow:
            checks = UNDERFLOW
        elif insists or (fragment.errors and not setting.is_silent):
            checks = ERRORS
        if checks:
            # Neither a positive divisor nor a positive exponent can be refused.
            insists = insists and not (1 in step.scalars and operands[1] > 0)
            urgency = self._reporter.expect(tape, setting, insists) or urgency
            if tape.may_raise and self._exposed:
                urgency = "a step may raise, and memory that was handed out may be written unseen"
        return tape.add_step(step, checks, positions), urgency

"""Puts operations on the tape, and decides which of them cannot wait there."""

import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any
from weakref import ref

import numpy as np

from opskit.backends.cpu.compilation import has_fma
from opskit.backends.cuda.arrays import DeviceArray
from opskit.fusion.breaks import Observer
from opskit.fusion.call_sites import CallSite, Setting, setting_now
from opskit.fusion.evaluation import Evaluator
from opskit.fusion.forms import REMEMBERED, SCALAR_FORMS, Form, form_of
from opskit.fusion.session import Session
from opskit.fusion.steps import SMALL, Operation, Refusal, Step, find_step
from opskit.fusion.stepwise import UnderMask
from opskit.fusion.structure import ERRORS, SILENT, UNDERFLOW, Node, update_node
from opskit.fusion.tape import BAD_INDEX, OTHER_ERROR, Origin, Place, Tape
from opskit.fusion.tracer import ARRAYS, Tracer, real
from opskit.internals.numpy_internals import error_state
from opskit.runtime.descriptor import address, may_overlap_itself
from opskit.runtime.layouts import layout_of

# In one kernel. Compiling is linear only up to half of this, where loops are cut.
MOST_STEPS = 64
MOST_ARRAYS = 24  # that one kernel reads
LONGEST_TAPE, MOST_PENDING_ARRAYS = 512, 64
MOST_SMALL_STEPS = 48  # on pending values, which NumPy would run sooner than they are recorded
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


def assigned_scalar(value: Any, dtype: np.dtype) -> np.ndarray | None:
    """`value` as assignment converts it, or None if that is no simple matter."""
    if dtype.kind in "mM":
        is_simple = type(value) is dtype.type and np.datetime_data(dtype)[0] != "generic"
    else:
        is_simple = type(value) in SCALAR_FORMS and dtype.kind != "V"
        is_simple &= dtype.kind == "c" or not issubclass(type(value), complex | np.complexfloating)
        if is_simple and dtype.kind in "iu" and isinstance(value, np.generic):
            value = value.item()  # some kinds of assignment check its range
    try:
        return convert(value, dtype.newbyteorder("=")) if is_simple else None
    except (ArithmeticError, TypeError, ValueError):
        return None


def _has_only_numbers(items: Sequence[Any]) -> bool:
    return SCALAR_FORMS.keys() >= set(map(type, items))


class Trace(Evaluator):
    """One call of a fused function. Within `with`, it is the one that this thread's hooks use.

    `package` is the function's own, whose helpers are rewritten even if it is installed.
    """

    def __init__(self, observer: Observer | None, subject: object, package: str = "") -> None:
        super().__init__(observer, subject)
        self.package = package
        self._cuts: set[object] = set()
        self.mask: Tracer | None = None  # where the steps that are being recorded report errors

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

    def errors_raise(self, setting: Setting) -> bool:
        """Whether a floating-point error would be an exception, or as visible as one."""
        return setting.raises or (
            setting.warns and (self.counts_warnings or self.tape.warnings_raise)
        )

    def new_tracer(self, is_derived: bool, position: int | None = None, form: Any = None) -> Tracer:
        tracer, self.has_traced = Tracer(self), True
        tracer.is_derived = is_derived
        if form:
            tracer.position, tracer.form = position, form
            self.tape.holders.append(ref(tracer))
        return tracer

    def is_crowded(self) -> bool:
        """Whether the tape has no room for another small step, or for a view."""
        tape = self.tape
        is_full = tape.small_steps >= MOST_SMALL_STEPS or len(tape.holders) >= 4 * LONGEST_TAPE
        return is_full and not tape.device_array

    def smallest_after(self, operands: Sequence[Any]) -> int:
        """A small step is recorded if it would otherwise make the pending ones run."""
        follows = self.pending and any(map(self.is_pending, operands)) and not self.is_crowded()
        return 1 if follows else self.smallest

    def is_worth_recording(self, form: Form, arrays: Sequence[Any]) -> bool:
        if self is _NO_TRACE or not form.size:
            return False
        smallest = 1 if form.on_device else self.smallest_after(arrays)
        return form.size >= smallest and (smallest == 1 or has_fma())

    def record(self, operation: Operation, operands: Sequence[Any], target: Any = None) -> Any:
        """The call's results, or a `Refusal`, after which the caller has it evaluated."""
        values, forms, follows = [], list[Form](), False
        for x in operands if target is None else (*operands, target):
            if type(x) is Tracer and x.position is None:
                if x.term:
                    return Refusal("an operand is a container")
                x = x.value if x.value is not None else real(x)
            if type(x) is Tracer:
                forms.append(x.form)
                follows = True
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
        smallest = 1 if follows and not self.is_crowded() else self.smallest
        step = find_step(operation, smallest, written, *forms)
        if type(step) is not Step or self is _NO_TRACE:
            return step if type(step) is Refusal else SMALL
        if self.mask is not None and (
            step.may_refuse or setting.raises_on_zero or len(step.results) > 1
        ):
            return Refusal(None)
        is_derived = bool(self.observer and any(map(self.observer.is_derived, (*operands, target))))
        array = None if target is None else values.pop()
        scalars = self._prepare(step, values, is_derived)
        if type(scalars) is Refusal:
            return scalars
        origin = Origin(operation, setting, [], scalars)
        if self.mask is not None and (step.errors or step.underflows):
            step, origin.operation = step.under_mask(), UnderMask(operation)
            values.append(self.mask)
        if target is None:
            return self._append(step, values, origin, is_derived)
        return self._append_write(step, values, origin, array, is_derived) or target

    def record_node(
        self, node: Node, call: Any, operands: list[Any], like: Any = None, given: Any = None
    ) -> Any:
        """The result of a step that is no ufunc's call. Its scalars are of their dtypes already.

        `call` computes it from the operands, or from those that are `given`. It lies where `like`
        does, if no operand tells.
        """
        related = (*operands, like, *(given or ()))
        is_derived = bool(self.observer and any(map(self.observer.is_derived, related)))
        operands = [self.unwrapped(x) for x in operands]
        if call and not given:  # the parts of a gather stay together
            self._prepare(node, operands, is_derived)
        elif call and self.observer:
            self.observer.on_step(node.size)
        if like is not None and node.results[0].on_device:
            self.position_of(self.unwrapped(like))
        origin = Origin(
            call, setting_now(), [self.position_of(self.unwrapped(x)) for x in given or ()], {}
        )
        self.has_unsettled |= node.results[0].is_scalar
        return self._append(node, operands, origin, is_derived)

    def make_room(self) -> None:
        """Run what the next few steps cannot join, or begin another kernel.

        Cutting where we cut before lets each round of a loop use the same kernel.
        """
        tape = self.tape
        if not tape.steps:
            return self.flush() if self.pending else None  # the pending steps are on containers
        steps, arrays = tape.steps - tape.steps_at_cut, len(tape.memory) - tape.arrays_at_cut
        is_half_full = steps >= MOST_STEPS // 2 or arrays >= MOST_ARRAYS // 2
        if is_half_full and (
            steps >= MOST_STEPS or arrays >= MOST_ARRAYS or self.site in self._cuts
        ):
            self._cuts |= {self.site} - {None}
            if tape.steps >= LONGEST_TAPE or len(tape.memory) >= MOST_PENDING_ARRAYS:
                self.flush()
            else:
                tape.cut()

    def begin_gather(self) -> None:
        """Its indices may be computed again for an error, so they must stay as they are."""
        if self.tape.stores:
            self.flush()
        self.make_room()

    def unwrapped(self, x: Any) -> Any:
        if type(x) is Tracer:
            return x if x.position is not None else x.value
        return DeviceArray(x) if type(x) is not DeviceArray and self.is_device_array(x) else x

    def _append(self, step: Node, operands: list[Any], origin: Origin, is_derived: bool) -> Any:
        position, is_urgent = self._add(step, operands, origin, is_derived)
        result: Any = self.new_tracer(is_derived, position, step.results[0])
        if len(step.results) == 2:
            result = result, self.new_tracer(is_derived, position + 1, step.results[1])
            self.note_holder(result, result)
        if is_urgent and origin.operation:
            self.interrupt(_MAY_BE_CAUGHT)
        return result

    def _append_write(
        self, step: Step, operands: list[Any], origin: Origin, target: Any, is_derived: bool
    ) -> Refusal | None:
        if type(target) is Tracer and target.position is not None:  # nothing else can see it
            base = target if target.base is None else target.base
            if base is not target and not target.view.writeable:
                return Refusal(None)
            origin.target, base.is_derived = self.position_of(target), base.is_derived or is_derived
            position, is_urgent = self._add(step, operands, origin, is_derived)
            if base is not target:
                both, update = (
                    [self.position_of(base), position],
                    update_node(base.form, target.view),
                )
                position = self.tape.add(
                    update, SILENT, both, Origin(_first, origin.setting, both, {})
                )
            base.position = position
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
            self.tape.add_store(array, view, position)
        if is_urgent:
            self.interrupt(_MAY_BE_CAUGHT)
        return None

    def _make_room_for_store(self, step: Step, place: Place, array: Any) -> None:
        """A tape's stores are of one shape, do not overlap, and follow no step that may raise."""
        tape, stores = self.tape, self.tape.stores
        if tape.may_raise:
            is_break, goal = tape.may_raise > BAD_INDEX, tape.goal()
            if (
                stores
                or tape.host_steps
                or not tape.deserves_kernel(self.subject, self.observer, goal)
            ):
                self.flush()
            else:
                tape.check(self.observer)  # which needs no temporaries
            if self.observer and is_break:
                cause = "a write follows a step that may raise"
                self.observer.on_break(cause, CallSite.here(), tape.is_derived, [])
        elif stores and place not in stores:
            differs = next(iter(stores))[1].shape != step.shape
            if differs or tape.shares_with_a_store(array):
                self.flush()

    def _prepare(self, step: Node, operands: list[Any], is_derived: bool) -> Any:
        """Run what the step cannot join, and convert its scalars. Returns those as they were."""
        if self.pending:
            self.tape.is_derived &= is_derived
            self.make_room()
            if self.tape.stores and any(map(self._is_partly_stale, operands)):
                self.flush()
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

    def _is_partly_stale(self, x: Any) -> bool:
        if type(x) not in ARRAYS and type(x) is not DeviceArray:
            return False
        is_whole = x.ndim and (address(layout_of(x)), form_of(x)) in self.tape.places
        return not is_whole and self.tape.will_write(x)

    def position_of(self, x: Any) -> int:
        if type(x) is Tracer:
            if x.base is not None:
                base: Any = [x.base.position]
                origin = Origin(x.make, setting_now(), base, {})
                return self.tape.add(
                    x.view, SILENT, base, origin, [self.tape.first.get(base[0], base[0])]
                )
            if x.position is not None:
                return x.position
            x = x.value
        return self.tape.position_of(x, form_of(x))

    def _add(
        self, step: Node, operands: list[Any], origin: Origin, is_derived: bool
    ) -> tuple[int, bool]:
        """The step's position, and whether it must run at once, because a handler could see it."""
        tape, setting, scalars = self.tape, origin.setting, step.scalars
        positions, values = [], []
        for slot, x in enumerate(operands):
            if slot in scalars:
                positions.append(tape.add_value(x, scalars[slot]))
                values.append(x.tobytes())
            else:
                positions.append(at := self.position_of(x))
                values.append(tape.first.get(at, at))
        origin.operands = origin.operands or positions
        checks, insists = _checks(step, setting)
        if checks:
            if insists and step.takes_any_positive and len(operands) == 2 and 1 in scalars:
                insists = not operands[1] > 0
            if insists or self.errors_raise(setting):
                tape.may_raise |= OTHER_ERROR if origin.operation else BAD_INDEX
            origin.call_site = CallSite.here(5)
        tape.is_derived &= is_derived
        tape.sites.add(self.site)
        tape.small_steps += step.size < setting.smallest
        self.pending = self.has_traced = True
        self.activity += 1
        is_urgent = self.has_handlers and bool(tape.may_raise or step.nbytes >= MAY_NOT_FIT)
        return tape.add(step, checks, positions, origin, values), is_urgent


@lru_cache(REMEMBERED)
def _checks(step: Node, setting: Setting) -> tuple[int, bool]:
    """Which errors to look for, and whether some raise an exception whatever `np.errstate` says."""
    insists = step.may_refuse or (step.divides_integers and setting.raises_on_zero)
    if step.underflows and setting.checks_underflow:
        return UNDERFLOW, insists
    return ERRORS if insists or (step.errors and not setting.is_silent) else SILENT, insists


def _first(updated: Any, _: Any) -> Any:
    return updated


_MAY_BE_CAUGHT = "a step that may raise stands within reach of a handler"
_NO_TRACE = Trace(None, None)  # for a generator expression that outlives its call


class _Running(threading.local):
    trace = _NO_TRACE


running = _Running()

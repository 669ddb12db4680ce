"""One call of a fused function: decides which operations wait on the tape, and when it is run."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary, ref

import numpy as np

from opskit.frontend.options import current
from opskit.frontend.policy import SMALLEST_GAIN
from opskit.frontend.reports import error_state, report
from opskit.fusion import sites
from opskit.fusion.breaks import Observer
from opskit.fusion.forms import SCALAR_FORMS, Form, broadcast_size, form, form_of, fresh_form
from opskit.fusion.operands import ARRAYS, Operands, convert, is_watchable, owner_of
from opskit.fusion.sites import Setting, Site, log, setting_of
from opskit.fusion.steps import Operation, Refusal, Step, find_step
from opskit.fusion.tape import FAULTS, SILENT, UNDERFLOW, Lazy, Origin, Tape
from opskit.targets.descriptor import address, may_overlap_itself

COPIED_BYTES = 64 * 1024  # the largest unwatched array that is copied so that its step can wait
MOST_STEPS = 64  # in one kernel
MOST_ARRAYS = 24  # that one kernel reads
WIDE_BROADCAST = 8  # a value that is repeated so often is computed beforehand

SMALL = Refusal(None)


class Access(Enum):
    """What a function that is not recorded may do with the arrays that it is given."""

    VIEW = "makes a view, and touches no element"
    READ = "reads them, and has no other effect"
    WRITE = "reads and writes them"
    KEEP = "may keep them, and read or write them at any time"


class Recording:
    """Make it in the frame that calls the function, and `close` it whatever happens."""

    def __init__(self, stand_in: type[Lazy], observer: Observer | None, package: str) -> None:
        self._stand_in, self._observer = stand_in, observer
        self._tape, self._lock = Tape(), threading.RLock()
        self._outermost: FrameType | None = sys._getframe(1)
        self._filters = warnings.filters
        self._warnings_raise: bool | None = None
        self._exposed: Any = ()  # by id, the owners of memory that has been handed out
        self._cuts: set[tuple[object, int]] = set()
        self._held: list[tuple[Site, list[str]]] = []
        self._owed: BaseException | None = None
        self.is_open = True
        self.package = package  # of the function
        self._records_all = False

    def fit_to(self, arguments: Iterable[Any]) -> None:
        """An observer is to see the breaks that a large call would have, even in a small one."""
        if self._observer:
            self._records_all = all(x.size < SMALLEST_GAIN for x in arguments)

    def watch(self, array: np.ndarray) -> Any:
        """A stand-in for an array that exists."""
        stand_in = self._stand_in()
        stand_in._recording, stand_in._value, stand_in._position = self, array, None
        return stand_in

    def close(self) -> None:
        """Run what is pending. The stand-ins only pass operations on from here."""
        with self._lock:
            try:
                self._filters = warnings.filters
                for site, messages in self._held:
                    site.warn(messages)
                self._flush()
                self._pay()
            finally:
                self.is_open, self._outermost, self._owed = False, None, None

    def is_small(self, *forms: Form) -> bool:
        size = broadcast_size(*forms)
        smallest = setting_of(error_state.get(), current.get()).smallest
        return size < (1 if self._records_all else smallest)

    # Recording

    def record(self, operation: Operation, operands: Sequence[Any], target: Any = None) -> Any:
        """The call's results, or a `Refusal`. The caller then has it evaluated."""
        with self._lock:
            if not self.is_open:
                return SMALL
            self._pay()
            forms = []
            for x in operands if target is None else (*operands, target):
                if type(x) is self._stand_in and x._recording is self:
                    x = x._value
                    forms.append(x if type(x) is Form else form(x.dtype, x.shape, x.strides))
                elif (scalar := SCALAR_FORMS.get(type(x))) is not None:
                    forms.append(scalar)
                elif type(x) in ARRAYS or isinstance(x, np.generic):
                    forms.append(form_of(x))
                else:
                    return Refusal(f"an operand is of type {type(x).__name__}")
            setting = setting_of(error_state.get(), current.get())
            if broadcast_size(*forms) < (1 if self._records_all else setting.smallest):
                return SMALL
            written = None if target is None else forms.pop()
            step = find_step(operation, written, *forms)
            if type(step) is not Step:
                return step
            try:
                operands = [
                    x if dtype is None else convert(x, dtype)
                    for x, dtype in zip(operands, step.scalars, strict=True)
                ]
            except (ArithmeticError, TypeError, ValueError):
                return Refusal("a scalar does not fit the dtype of its step")
            if target is None:
                return self._append(step, operands, forms, setting)
            return self._append_write(step, operands, forms, setting, target)

    def _append(self, step: Step, operands: list[Any], forms: list[Form], setting: Setting) -> Any:
        self._make_room(step, operands)
        position, urgency = self._add(step, operands, forms, setting)
        results = []
        for result in step.results:
            stand_in = self._stand_in()
            stand_in._recording, stand_in._value, stand_in._position = self, result, position
            self._tape.holders.append(ref(stand_in))
            results.append(stand_in)
            position += 1
        if urgency:
            self._interrupt(urgency)
        return results[0] if len(results) == 1 else tuple(results)

    def _append_write(
        self, step: Step, operands: list[Any], forms: list[Form], setting: Setting, target: Any
    ) -> Any:
        self._make_room(step, operands)
        is_watched = type(target) is self._stand_in
        if is_watched and target._position is not None:  # nothing can see it but this stand-in
            target._position, urgency = self._add(step, operands, forms, setting)
        else:
            array = target._value if is_watched else target
            if not array.flags.writeable or isinstance(array, np.generic):
                return Refusal(None)
            if not array.flags.forc and may_overlap_itself(array):
                return Refusal("the output overlaps itself")
            urgency = self._store(step, operands, forms, setting, array)
            if not is_watched or self._is_exposed(array):
                urgency = "an array that no stand-in watches is written"
        if urgency:
            self._interrupt(urgency)
        return target

    def _store(
        self, step: Step, operands: list[Any], forms: list[Form], setting: Setting, array: Any
    ) -> str | None:
        view, stores = (address(array), form_of(array)), self._tape.stores
        if self._tape.may_raise:
            self._interrupt("a write follows a step that may raise")
        elif stores and next(iter(stores))[1].shape != step.shape:
            self._interrupt("a write differs in shape from the one before")
        elif stores and view not in stores and self._tape.will_write(array):
            self._interrupt("a write overlaps an earlier one")
        position, urgency = self._add(step, operands, forms, setting)
        tape = self._tape
        if view in tape.stores or not tape.entangles(array, view):
            tape.add_store(array, view, position)
            return urgency
        dense = fresh_form(array.dtype.newbyteorder("="), view[1])
        tape.structure[position] = (step.into(dense), *tape.structure[position][1:])
        tape.staged.append((position, array))
        return "a write overlaps what is read, and goes through a temporary"

    def _make_room(self, step: Step, operands: list[Any]) -> None:
        """Run the tape if this step cannot join it."""
        tape = self._tape
        if self._observer:
            self._observer.on_step()
        if tape.steps >= MOST_STEPS // 2 or len(tape.memory) >= MOST_ARRAYS // 2:
            # Cutting where we cut before lets each round of a loop use the same kernel.
            frame = sites.callers_frame(sys._getframe())
            place = frame.f_code, frame.f_lasti
            if tape.steps >= MOST_STEPS or len(tape.memory) >= MOST_ARRAYS or place in self._cuts:
                self._cuts.add(place)
                self._flush()
                return
        for x in operands if tape.stores else ():
            if type(x) is not self._stand_in:
                is_stale = tape.will_write(x)
            elif x._position is None:
                x = x._value
                is_stale = (address(x), form_of(x)) not in tape.views and tape.will_write(x)
            else:
                continue
            if is_stale:
                self._interrupt("a step reads part of what an earlier one writes")
                return

    def _add(
        self, step: Step, operands: list[Any], forms: list[Form], setting: Setting
    ) -> tuple[int, str | None]:
        """The step's position, and why it must run at once, if it must."""
        tape, positions, urgency = self._tape, [], None
        for x, its_form in zip(operands, forms, strict=True):
            if type(x) is self._stand_in:
                if (position := x._position) is not None:
                    if its_form.size * WIDE_BROADCAST <= step.size:
                        tape.kept.add(position)
                    positions.append(position)
                    continue
                x = x._value
                is_watched = not (self._exposed and self._is_exposed(x))
            elif not x.ndim:
                positions.append(tape.add_scalar(x))
                continue
            else:
                is_watched = False
            if not is_watched and x.nbytes <= COPIED_BYTES:
                x = x.copy("K")
            elif not is_watched:
                urgency = "a large array that no stand-in watches is read"
            view = address(x), form(x.dtype, x.shape, x.strides)
            position = tape.views.get(view)
            positions.append(tape.add_array(x, view) if position is None else position)
        tape.options = setting.options
        fragment = step.fragment
        insists = fragment.may_refuse or (fragment.divides_integers and setting.raises_on_zero)
        if fragment.underflows and setting.watches_underflow:
            watch = UNDERFLOW
        elif insists or (fragment.faults and not setting.is_silent):
            watch = FAULTS
        else:
            return tape.add_step(step, SILENT, positions), urgency
        frame = sites.callers_frame(sys._getframe(3))
        if warnings.filters is not self._filters:
            urgency = "a step that may warn stands within catch_warnings"
        if self._warnings_raise is None:
            self._warnings_raise = sites.warnings_raise()
        if insists or setting.raises or (self._warnings_raise and setting.warns):
            tape.may_raise = True
            if sites.may_be_caught(sys._getframe(), self._outermost):
                urgency = "a step that may raise stands within reach of a handler"
        position = tape.add_step(step, watch, positions)
        tape.origins[position] = Origin(Site.of(frame), setting, urgency is not None)
        return position, urgency

    # Evaluating

    def evaluate(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        keywords: dict[str, Any],
        access: Access,
        cause: str | None = None,
    ) -> Any:
        """Call `function` on real arrays, and watch those that it returns.

        With a `cause`, the call counts as a break even if nothing was pending.
        """
        with self._lock:
            self._pay()
            operands = Operands(self, self._stand_in, args, keywords)
            if not self.is_open:
                return operands.call(function)
            if operands.has_foreign:
                access = Access.KEEP
            setting = setting_of(error_state.get(), current.get())
            if cause:
                self._note_break(cause)
            if self._tape.steps and self._waits_for_tape(operands, access, setting):
                if not cause:
                    self._note_break("an operation that is not fused needs the pending steps")
                self._flush()
            if access is Access.KEEP:
                for stand_in in operands.stand_ins:
                    self._expose(stand_in._value)
                return operands.call(function)
            return self._adopt(self._call_in_turn(function, operands, setting), operands)

    def _waits_for_tape(self, operands: Operands, access: Access, setting: Setting) -> bool:
        if any(stand_in._position is not None for stand_in in operands.stand_ins):
            return True
        if access is Access.READ and not setting.calls_back:
            return bool(self._tape.stores) and any(map(self._tape.will_write, operands.arrays()))
        return access is not Access.VIEW

    def _call_in_turn(self, function: Any, operands: Operands, setting: Setting) -> Any:
        """The call may overtake pending steps, but its warnings and exceptions do not."""
        token = error_state.set(setting.logging_state)
        try:
            try:
                return operands.call(function)
            finally:
                error_state.reset(token)
        except Exception:
            self._warn_after_tape()
            raise
        finally:
            if log.messages:
                self._warn_after_tape()

    def _warn_after_tape(self) -> None:
        messages = log.take()
        self._flush()
        Site.of(sys._getframe()).warn(messages)

    def _adopt(self, result: Any, operands: Operands) -> Any:
        kind = type(result)
        if kind in ARRAYS:
            for stand_in in operands.stand_ins:
                if result is stand_in._value:
                    return stand_in
            if result.base is None:
                if any(result is array for array in operands.plain):
                    return result
            elif not is_watchable(result):
                self._expose_now(result)
            elif any(owner_of(result) is owner_of(array) for array in operands.plain):
                return result
            return self.watch(result) if is_watchable(result) else result
        if kind in SCALAR_FORMS or result is None:
            return result
        if isinstance(result, tuple | list) and any(type(x) in ARRAYS for x in result[:8]):
            adopted = [self._adopt(x, operands) for x in result]
            return getattr(kind, "_make", kind)(adopted)
        if not operands.is_inert(result):  # such as a masked view, or one record of a table
            for stand_in in operands.stand_ins:
                self._expose_now(stand_in._value)
        return result

    def _expose_now(self, array: np.ndarray) -> None:
        self._interrupt("real memory is handed out")
        self._expose(array)

    def _expose(self, array: np.ndarray) -> None:
        self._exposed = self._exposed or WeakValueDictionary()
        owner = owner_of(array)
        self._exposed[id(owner)] = owner

    def _is_exposed(self, array: np.ndarray) -> bool:
        return id(owner_of(array)) in self._exposed

    # Running the tape

    def _interrupt(self, cause: str) -> None:
        if self._tape.steps:
            self._flush()
            self._note_break(cause)

    def _note_break(self, cause: str) -> None:
        if self._observer:
            try:
                self._observer.on_break(cause, Site.of(sys._getframe()))
            except Exception as error:
                self._owed = error
                raise

    def _pay(self) -> None:
        """Raise again what a handler caught only because it was raised late."""
        if self._owed is not None:
            raise self._owed

    def _flush(self) -> None:
        tape = self._tape
        if not tape.steps:
            return
        from opskit.fusion.program import kernels_for  # loads Numba

        faults: dict[tuple[int, int], int] = {}
        self._tape, live, arrays = Tape(), tape.live(), tape.arrays
        positions = [stand_in._position for stand_in in live]
        for stand_in in live:  # should this fail, they must not point into the next tape
            del stand_in._value, stand_in._position
        stored = {tape.views[view]: array for view, array in tape.stores.items()}
        for position, array in stored.items():
            arrays[position] = array
        kept = {*positions, *tape.kept, *(position for position, _ in tape.staged)}
        for kernel in kernels_for(
            tuple(tape.structure), tuple(sorted(kept)), tuple(stored), tape.options
        ):
            kernel.run(arrays, faults)
            if self._observer:
                self._observer.on_kernel(kernel)
        for position, array in tape.staged:
            np.copyto(array, arrays[position])
        for stand_in, position in zip(live, positions, strict=True):
            stand_in._value, stand_in._position = arrays[position], None
        self._report(tape, faults)

    def _report(self, tape: Tape, faults: dict[tuple[int, int], int]) -> None:
        for (position, number), bits in sorted(faults.items()):
            site, setting, is_punctual = tape.origins[position]
            name = tape.structure[position][0].fragment.names[number]
            token = error_state.set(setting.logging_state)
            try:
                try:
                    report(name, bits, setting.options.zero_division)
                finally:
                    error_state.reset(token)
                    if is_punctual or warnings.filters is self._filters:
                        site.warn(log.take())
                    else:  # a catch_warnings that the step did not stand in
                        self._held.append((site, log.take()))
            except Exception as error:
                if not is_punctual:
                    self._owed = error
                raise

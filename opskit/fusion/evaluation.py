"""Runs the tape when it is needed, and the calls that are not recorded."""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, as_result
from opskit.fusion.arrays import ARRAYS, Exposure, Lazy, is_traceable, owner_of
from opskit.fusion.breaks import Observer
from opskit.fusion.call_sites import CallSite, Setting, log, setting_of
from opskit.fusion.forms import form_of
from opskit.fusion.operands import Access, Operands, is_inert
from opskit.fusion.reporter import Reporter
from opskit.fusion.tape import Tape
from opskit.runtime.error_state import error_state
from opskit.runtime.options import current

_NEEDED = "an operation that is not fused needs the pending steps"
# A GPU is asked for its error flags only if NumPy would report them.
with np.errstate(all="warn", under="ignore"):
    _ATTENTIVE = error_state.get()


class Evaluator:
    """One call of a fused function. Make it in the frame that calls, and always `close` it."""

    def __init__(self, tracer_class: type[Lazy], observer: Observer | None, package: str) -> None:
        self._tracer_class, self._observer, self.package = tracer_class, observer, package
        self._tape, self._lock = Tape(), threading.RLock()
        self._reporter = Reporter(sys._getframe(1))
        self._exposed: Exposure | None = None
        self.is_open = True

    def new_tracer(self, array: Any) -> Any:
        """A tracer for an array that exists."""
        if type(array) not in ARRAYS and type(array) is not DeviceArray:
            array = DeviceArray(array)
        tracer = self._tracer_class()
        tracer._trace, tracer._position = self, None
        tracer._value, tracer._form = array, form_of(array)
        return tracer

    def close(self) -> None:
        """Run what is pending. From here on the tracers only pass operations on."""
        with self._lock:
            try:
                self._reporter.leave()
                self._flush()
                if self._reporter.owed:
                    raise self._reporter.owed
            finally:
                self.is_open, self._reporter.owed = False, None

    def evaluate(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        keywords: dict[str, Any],
        access: Access,
        cause: str | None = None,
    ) -> Any:
        """Call `function` on real arrays, and trace those that it returns.

        With a `cause`, the call counts as a graph break even if nothing was pending.
        """
        with self._lock:
            if self._reporter.owed:
                raise self._reporter.owed
            operands = Operands(self, args, keywords)
            if not self.is_open:
                return self._identify(operands.call(function), operands)
            if operands.has_foreign:
                access = Access.KEEP
            setting = setting_of(error_state.get(), current.get())
            if self._tape.steps and self._waits_for_tape(operands, access, setting):
                self._interrupt(cause or _NEEDED)
            elif cause:
                self._note_break(cause)
            if access is not Access.KEEP:
                result = self._call_in_turn(setting, operands.call, [function])
                return self._adopt(result, operands)
            for tracer in operands.tracers:
                self._expose(tracer._value)
            return operands.call(function)

    def slice_on_device(self, tracer: Any, key: Any) -> Any:
        with self._lock:
            if tracer._position is not None:
                self._interrupt(_NEEDED)
            return self.new_tracer(tracer._value.sliced(key))

    def _waits_for_tape(self, operands: Operands, access: Access, setting: Setting) -> bool:
        if any(tracer._position is not None for tracer in operands.tracers):
            return True
        if access is Access.READ and not setting.calls_back:
            return bool(self._tape.stores) and any(map(self._tape.will_write, operands.arrays()))
        return access is not Access.VIEW

    def _call_in_turn(self, setting: Setting, function: Any, args: Sequence[Any]) -> Any:
        """The call may overtake pending steps, but its warnings and exceptions do not."""
        token, has_failed = error_state.set(setting.logging_state), True
        try:
            result, has_failed = function(*args), False
            return result
        finally:
            error_state.reset(token)
            if has_failed or log.messages:
                messages = log.take()
                self._flush()
                CallSite.here().warn(messages)

    @staticmethod
    def _identify(result: Any, operands: Operands) -> Any:
        """An operand that is returned, as by `+=`, keeps its tracer."""
        return next((x for x in operands.tracers if as_result(x._value) is result), result)

    def _adopt(self, result: Any, operands: Operands) -> Any:
        if is_inert(result):
            return result
        if (known := self._identify(result, operands)) is not result:
            return known
        if isinstance(result, tuple | list):
            if not any(map(is_traceable, result[:8])):
                return result
            adopted = [self._adopt(x, operands) for x in result]
            return getattr(type(result), "_make", type(result))(adopted)
        if type(result) in ARRAYS:
            owner = owner_of(result)
            if any(owner is owner_of(array) for array in operands.plain):
                return result
            if result.base is None and not is_traceable(result):
                return result
        if is_traceable(result):
            return self.new_tracer(result)
        # Such as a masked view, or one record of a table.
        self._interrupt("real memory is handed out")
        for tracer in operands.tracers:
            self._expose(tracer._value)
        return result

    def _expose(self, array: Any) -> None:
        self._exposed = self._exposed or Exposure()
        self._exposed.add(array)

    def _interrupt(self, cause: str) -> None:
        if self._tape.steps:
            self._flush()
            self._note_break(cause)

    def _note_break(self, cause: str) -> None:
        if self._observer:
            self._tell(self._observer.on_break, cause, CallSite.here())

    def _tell(self, listener: Callable[..., None], *args: Any) -> None:
        try:
            listener(*args)
        except Exception as error:  # no handler within the function is meant for it
            self._reporter.owed = error
            raise

    def _flush(self) -> None:
        tape = self._tape
        if tape.steps:
            self._tape = Tape()
            self._conclude(tape, tape.run)

    def _check_ahead(self, cause: str) -> None:
        """Raise what the pending steps would. They stay pending, which needs no temporaries."""
        if self._tape.stores:
            self._flush()
        else:
            self._conclude(self._tape, self._tape.check)
        self._note_break(cause)

    def _conclude(self, tape: Tape, run: Callable[[], Any]) -> None:
        token = error_state.set(_ATTENTIVE)
        try:
            errors, kernels = run()
        finally:
            error_state.reset(token)
        if self._observer:
            self._observer.events += kernels
        if errors:
            self._reporter.report(tape, errors)

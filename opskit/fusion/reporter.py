"""Gives the warnings and exceptions of steps that ran late as if they had run in their turn."""

import sys
import warnings
from types import FrameType

from opskit.frontend.reports import report
from opskit.fusion import call_sites
from opskit.fusion.call_sites import CallSite, Setting, log
from opskit.fusion.structure import ErrorFlags
from opskit.fusion.tape import Tape
from opskit.runtime.error_state import error_state


class Reporter:
    """For one call, whose function is called from the frame `outermost`."""

    def __init__(self, outermost: FrameType) -> None:
        self._outermost: FrameType | None = outermost
        self._filters = warnings.filters
        self._held: list[tuple[CallSite, list[str]]] = []
        # An exception that a handler may catch only because it was raised late. It is raised again.
        self.owed: BaseException | None = None

    def expect(self, tape: Tape, setting: Setting, insists: bool) -> str | None:
        """Note the origin of the tape's next step. Returns why it cannot wait, if it cannot."""
        frame, urgency = call_sites.callers_frame(sys._getframe(5)), None
        if warnings.filters is not self._filters:
            urgency = "a step that may warn stands within catch_warnings"
        if insists or setting.raises or (setting.warns and call_sites.warnings_raise()):
            tape.may_raise = True
            if call_sites.may_be_caught(sys._getframe(), self._outermost):
                urgency = "a step that may raise stands within reach of a handler"
        origin = setting, urgency, frame.f_code, frame.f_lasti, frame.f_globals
        tape.origins[len(tape.structure)] = origin
        return urgency

    def report(self, tape: Tape, errors: ErrorFlags) -> None:
        for (position, number), bits in sorted(errors.items()):
            setting, is_in_turn, *place = tape.origins[position]
            name = tape.structure[position][0].fragment.names[number]
            token = error_state.set(setting.logging_state)
            try:
                try:
                    report(name, bits, setting.options.zero_division)
                finally:
                    error_state.reset(token)
                    if is_in_turn or warnings.filters is self._filters:
                        CallSite(*place).warn(log.take())
                    else:  # within a catch_warnings that the step did not stand in
                        self._held.append((CallSite(*place), log.take()))
            except Exception as error:
                if not is_in_turn:
                    self.owed = error
                raise

    def leave(self) -> None:
        """The function has ended, and with it every `catch_warnings` of its own."""
        self._filters, self._outermost = warnings.filters, None
        for call_site, messages in self._held:
            call_site.warn(messages)

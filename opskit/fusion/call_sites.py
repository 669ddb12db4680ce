"""Where a step was written, and under what error handling, so that it can report later."""

import dis
import sys
import threading
import warnings
from functools import cached_property, lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from opskit.frontend.policy import SMALLEST_GAIN
from opskit.runtime.error_state import PACKAGE, error_state
from opskit.runtime.options import Options

_HARMLESS_CONTEXTS = {"errstate", "options"}


class _Log(threading.local):
    """Collects what NumPy would have warned of, on each thread."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def write(self, line: str) -> None:
        self.messages.append(line.removeprefix("Warning: ").rstrip())

    def take(self) -> list[str]:
        messages, self.messages = self.messages, []
        return messages


log = _Log()


class Setting:
    """The `np.errstate` and the options in force. Make it while they are."""

    def __init__(self, state: object, options: Options) -> None:
        self.state, self.options = state, options
        self._modes: dict[str, Any] = dict(np.geterr())
        modes = set(self._modes.values())
        self.is_silent, self.warns = modes == {"ignore"}, "warn" in modes
        self.calls_back = bool(modes & {"call", "log", "print"})
        self.raises = self.calls_back or "raise" in modes
        self.checks_underflow = self._modes["under"] != "ignore"
        self.raises_on_zero = options.zero_division == "raise"
        self.smallest = SMALLEST_GAIN if options.engine == "auto" else 1

    @cached_property
    def logging_state(self) -> object:
        """The state with its warnings sent to `log`, from where they get the right line."""
        if self.calls_back:
            return self.state
        modes: Any = {kind: mode.replace("warn", "log") for kind, mode in self._modes.items()}
        with np.errstate(call=log, **modes):
            return error_state.get()


setting_of = lru_cache(64)(Setting)


_verdict: tuple[object, bool] = None, False


def warnings_raise() -> bool:
    """Whether the filters may turn a RuntimeWarning into an exception."""
    global _verdict
    filters, verdict = _verdict
    if filters != warnings.filters:
        filters, verdict = _verdict = warnings.filters[:], _makes_errors(warnings.filters)
    return verdict


def _makes_errors(filters: Any) -> bool:
    for action, message, category, module, line in filters:
        is_final = action == "error" or not (message or module or line)
        if is_final and issubclass(RuntimeWarning, category):
            return action == "error"
    return False


def callers_frame(frame: FrameType) -> FrameType:
    """The first frame from here that is not opskit's."""
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return frame


class CallSite(NamedTuple):
    code: CodeType
    offset: int  # of the instruction; finding its line takes time
    namespace: dict[str, Any]

    @staticmethod
    def here() -> "CallSite":
        frame = callers_frame(sys._getframe(1))
        return CallSite(frame.f_code, frame.f_lasti, frame.f_globals)

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def line(self) -> int:
        lines = (line for _, end, line in self.code.co_lines() if self.offset < end and line)
        return next(lines, self.code.co_firstlineno)

    def warn(self, messages: list[str]) -> None:
        module = self.namespace.get("__name__", "<string>")
        for message in messages:
            registry = self.namespace.setdefault("__warningregistry__", {})
            warnings.warn_explicit(message, RuntimeWarning, self.file, self.line, module, registry)


@lru_cache(1024)
def _may_catch(code: CodeType) -> bool:
    """Whether it has a `try`, or a `with` that might swallow an exception."""
    instructions = list(dis.get_instructions(code))
    handlers = sum(instruction.opname == "PUSH_EXC_INFO" for instruction in instructions)
    names = [
        i.argval for i in instructions if i.opname.startswith("LOAD") and i.opname != "LOAD_CONST"
    ]
    return handlers > sum(isinstance(name, str) and name in _HARMLESS_CONTEXTS for name in names)


def may_be_caught(frame: FrameType | None, outermost: FrameType | None) -> bool:
    """Whether an exception raised here might not get as far as `outermost`."""
    while frame is not None and frame is not outermost:
        if not frame.f_code.co_filename.startswith(PACKAGE) and _may_catch(frame.f_code):
            return True
        frame = frame.f_back
    return False

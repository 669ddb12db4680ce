"""Where a step was written, and under what error handling, so that it can report later."""

import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from opskit.internals.cpython_objects import warning_filters
from opskit.runtime.error_state import PACKAGE, error_state
from opskit.runtime.options import Options, current

SMALLEST_TRACED = 2**15  # elements; NumPy takes no longer for fewer than recording a step does
T = TypeVar("T")
_NO_CHANGE = nullcontext()
with np.errstate(all="ignore"):
    _SILENT = error_state.get()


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
        self.is_auto = options.engine == "auto"
        self.smallest = SMALLEST_TRACED if self.is_auto else 1

    @cached_property
    def logging_state(self) -> object:
        """The state with its warnings sent to `log`, from where they get the right line."""
        if self.calls_back:
            return self.state
        modes: Any = {kind: mode.replace("warn", "log") for kind, mode in self._modes.items()}
        token = error_state.set(self.state)  # which has the buffer size
        try:
            with np.errstate(call=log, **modes):
                return error_state.get()
        finally:
            error_state.reset(token)


_setting = lru_cache(64)(Setting)


def setting_now() -> Setting:
    return _setting(error_state.get(), current.get())


_verdict: tuple[object, bool] = None, False


def warnings_raise() -> bool:
    """Whether the filters may turn a RuntimeWarning into an exception."""
    global _verdict
    filters, verdict = _verdict
    if filters != (now := warning_filters()):
        filters, verdict = _verdict = list(now), _makes_errors(now)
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
    def here(depth: int = 1) -> "CallSite":
        """The nearest `depth` frames are surely opskit's. Each one that is looked at takes time."""
        frame = callers_frame(sys._getframe(depth))
        return tuple.__new__(CallSite, (frame.f_code, frame.f_lasti, frame.f_globals))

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


class under:
    """A block that runs as a step's own line would have: under its setting, warning at its site.

    Without a call site, the step has nothing to report, or has reported already.
    """

    def __init__(self, setting: Setting, call_site: CallSite | None) -> None:
        self._setting, self._call_site = setting, call_site

    def __enter__(self) -> None:
        state = self._setting.logging_state if self._call_site else _SILENT
        self._tokens = error_state.set(state), current.set(self._setting.options)

    def __exit__(self, *_: object) -> None:
        error_state.reset(self._tokens[0])
        current.reset(self._tokens[1])
        if self._call_site and log.messages:
            self._call_site.warn(log.take())


def attentively(is_needed: bool) -> AbstractContextManager[object]:
    """A GPU is asked for its error flags only if they would be heard. Each step has its own say."""
    return np.errstate(all="warn", under="ignore") if is_needed else _NO_CHANGE


def in_turn(call: Callable[[], T], run_earlier: Callable[[], None]) -> T:
    """The call overtakes pending steps, but its warnings and exceptions do not."""
    token, has_failed = error_state.set(setting_now().logging_state), True
    try:
        result, has_failed = call(), False
        return result
    finally:
        error_state.reset(token)
        if has_failed or log.messages:
            messages = log.take()
            run_earlier()
            CallSite.here().warn(messages)

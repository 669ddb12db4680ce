"""The error handling and the line that a step was written under, so that it can report later."""

import math
import sys
import warnings
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from opskit.internals.cpython_objects import warning_filters
from opskit.runtime.error_state import PACKAGE, error_state
from opskit.runtime.options import Options, current


class Setting:
    """The modes of `np.errstate` and the options. There is one object for each combination."""

    def __init__(self, modes: tuple[tuple[str, str], ...], options: Options, min_size: int) -> None:
        self.modes: dict[str, Any] = dict(modes)
        self.options, chosen = options, set(self.modes.values())
        self.min_size = min_size if options.engine == "auto" else 1  # elements worth recording
        self.is_silent, self.warns = chosen == {"ignore"}, "warn" in chosen
        self.calls_back = bool(chosen & {"call", "log", "print"})
        self.raises = self.calls_back or "raise" in chosen
        self.checks_underflow = self.modes["under"] != "ignore"
        self.raises_on_zero = options.zero_division == "raise"
        trapped: Any = {kind: "raise" for kind, mode in modes if mode != "ignore"}
        with np.errstate(**dict.fromkeys(self.modes, "ignore") | trapped):
            self.trapping = error_state.get()  # raises whatever this one would report

    def ignoring(self, kinds: tuple[str, ...]) -> "Setting":
        modes = self.modes | dict.fromkeys(kinds, "ignore")
        return _setting(tuple(modes.items()), self.options, self.min_size)


_setting = cache(Setting)


@lru_cache(64)
def setting_for(_state: object, options: Options, min_size: int) -> Setting:
    """`_state` must be the present `np.errstate`."""
    return _setting(tuple(np.geterr().items()), options, min_size)


class Line(NamedTuple):
    file: str
    number: int
    module: str
    registry: dict[object, object]  # of the warnings that were shown

    @staticmethod
    def here() -> "Line":
        """The nearest that is not opskit's."""
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
            frame = frame.f_back
        registry = frame.f_globals.setdefault("__warningregistry__", {})
        module = frame.f_globals.get("__name__", "<string>")
        return Line(frame.f_code.co_filename, frame.f_lineno, module, registry)

    def warn(self, message: str) -> None:
        warnings.warn_explicit(message, RuntimeWarning, *self)  # type: ignore[arg-type]


class under:
    """A block that reports as a step would have. It is given a way to `warn` once it has ended."""

    def __init__(self, setting: Setting, warn: Callable[[str], None]) -> None:
        self._setting, self._warn, self._messages = setting, warn, list[str]()

    def write(self, line: str) -> None:
        """NumPy logs what it would warn of, since its warning would name a line of ours."""
        self._messages.append(line.removeprefix("Warning: ").rstrip())

    def __enter__(self) -> Callable[[str], None]:
        modes = self._setting.modes
        if not self._setting.calls_back:  # such a step runs at once, and so has its own callback
            modes = {kind: mode.replace("warn", "log") for kind, mode in modes.items()} | {
                "call": self
            }
        self._state, self._token = np.errstate(**modes), current.set(self._setting.options)
        self._state.__enter__()
        return self._messages.append

    def __exit__(self, *_: object) -> None:
        self._state.__exit__(None, None, None)
        current.reset(self._token)
        for message in self._messages:
            self._warn(message)


_verdict: tuple[object, bool] = math.nan, False


def warnings_raise() -> bool:
    """Whether the filters may turn a RuntimeWarning into an exception."""
    global _verdict
    filters, verdict = _verdict
    if filters != (now := warning_filters()):
        filters, verdict = _verdict = list(now), _makes_errors(now)
    return verdict


def _makes_errors(filters: list[tuple[str, object, type, object, int]]) -> bool:
    for action, message, category, module, line in filters:
        is_final = action == "error" or not (message or module or line)
        if is_final and issubclass(RuntimeWarning, category):
            return action == "error"
    return False

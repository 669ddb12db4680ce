"""Turns the replacement loops on and off, for the whole process."""

import os
import threading
from typing import Self

from opskit.acceleration.replacements import Replacement, allow_threads, replacements
from opskit.runtime.options import current

_lock = threading.RLock()
_active: list["Acceleration"] = []  # the last one decides
_installed: set[Replacement] = set()


def _apply() -> None:
    wanted = _active[-1]._replacements if _active else set()
    if _active:
        allow_threads(_active[-1]._threads)
    for replacement in _installed - wanted:
        replacement.remove()
        _installed.remove(replacement)
    for replacement in wanted - _installed:
        replacement.install()
        _installed.add(replacement)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if os.name == "posix":
    os.register_at_fork(after_in_child=_after_fork)


class Acceleration:
    """What `accelerate` returns. It is in force until `restore`, or the end of its `with` block."""

    def __init__(self, exact: bool) -> None:
        self._threads = current.get().thread_limit
        with _lock:
            self._replacements = {*replacements(False), *([] if exact else replacements(True))}
            self.__enter__()

    def restore(self) -> None:
        """Undo this call to `accelerate`. Once all are undone, NumPy is exactly as it was."""
        with _lock:
            if self in _active:
                _active.remove(self)
                _apply()

    def __enter__(self) -> Self:
        with _lock:
            if self not in _active:
                _active.append(self)
                _apply()
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()


def accelerate(*, exact: bool = False) -> Acceleration:
    """Put opskit's kernels behind NumPy's own ufuncs, in every thread and library of the process.

    Use it in a `with` statement, or as a switch: it takes effect at once, and `.restore()` on the
    result undoes it. Calls nest, and the latest one in force decides.

    Parameters
    ----------
    exact
        Leave the inexact functions, such as `exp` and `sin`, to NumPy, so that no number changes.
    """
    return Acceleration(exact)

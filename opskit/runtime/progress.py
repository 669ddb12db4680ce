"""Tells a user at a terminal why a call is taking seconds."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from inspect import isfunction

from opskit.kernels.primitives import Function
from opskit.kernels.record import catalogue

PATIENCE = 3.0  # seconds before a notice, and between two
PAUSE = 0.5  # compilations with less between them are one wait
MOST_NAMES = 6


@dataclass
class _Wait:
    start: float = 0.0
    end: float = -PAUSE
    total: float = 0.0  # of all compilations


_wait = _Wait()


def _subject(work: Function) -> str:
    """The operators whose kernels the generated function imports."""
    names: dict[Function, str] = {}
    for record in catalogue().values():
        for kernel in record.kernels.values():
            names.setdefault(kernel.function, record.name)
    used = sorted({names[x] for x in work.__globals__.values() if isfunction(x) and x in names})
    listed = ", ".join(used[:MOST_NAMES]) + ", ..." * (len(used) > MOST_NAMES)
    return f"a kernel for {listed}" if used else "code that its kernels share"


def _is_terminal() -> bool:
    with suppress(AttributeError, ValueError):  # there may be no stream, or a closed one
        return sys.stderr.isatty()
    return False


def seconds_compiling() -> float:
    """So far, in this process."""
    return _wait.total


@contextmanager
def announcing(work: Function) -> Iterator[None]:
    """Around the compilation of `work`, under the compiler's lock."""
    start, before = time.perf_counter(), _wait.total  # one compilation may be within another
    with _notice(work):
        yield
    _wait.total = before + time.perf_counter() - start


@contextmanager
def _notice(work: Function) -> Iterator[None]:
    if not _is_terminal():
        yield
        return
    notice = f"opskit: compiling {_subject(work)} (first use only)"

    def announce() -> None:
        _wait.start = time.monotonic()
        with suppress(OSError, ValueError):
            print(notice, file=sys.stderr, flush=True)

    if (now := time.monotonic()) - _wait.end > PAUSE:
        _wait.start = now
    (timer := threading.Timer(_wait.start + PATIENCE - now, announce)).start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        _wait.end = time.monotonic()

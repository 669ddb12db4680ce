"""Turns a kernel's error flags into NumPy's warnings and exceptions, on the caller's thread."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from opskit.internals.numpy_internals import error_state, ufunc_api
from opskit.kernels.errors import DIVIDE, RAISED, REFUSED, TIME_OVERFLOW, ZERO_DIVISOR
from opskit.kernels.installed_numpy import RELEASE
from opskit.kernels.record import record_of
from opskit.runtime.error_state import warn

_UNINITIALIZED = "unitialized" if RELEASE == (2, 4) else "uninitialized"  # sic
_GiveErrors = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int)


def _warn_of_logged(line: str) -> None:
    warn(line.removeprefix("Warning: ").rstrip(), RuntimeWarning)


@lru_cache(16)
def with_warnings_redirected(state: object) -> object:
    """The current np.errstate, in which NumPy logs what it would warn of, for us to warn of.

    NumPy's own warning would name a line of opskit's. A state has room for only one log.
    """
    modes: dict[str, Any] = dict(np.geterr())
    if {"call", "log"} & set(modes.values()):
        return state
    logged = {kind: mode.replace("warn", "log") for kind, mode in modes.items()}
    with np.errstate(call=SimpleNamespace(write=_warn_of_logged), **logged):
        return error_state.get()


def exception_of(name: str, flags: int, listed: Sequence[Any]) -> BaseException:
    """For flags that stand for one. `listed` has the class and arguments of each in a record."""
    for flag, (make, arguments) in zip(RAISED, listed, strict=False):
        if flags & flag:
            return make(*arguments)
    if flags & TIME_OVERFLOW:
        return OverflowError(f"Overflow of a datetime64 or timedelta64 in {name}")
    return ValueError("Integers to negative integer powers are not allowed.")


def report(name: str, flags: int, zero_division: str) -> None:
    """Report what operator `name` met, as the current `np.errstate` asks."""
    if flags & REFUSED:
        raise exception_of(name, flags, record_of(name).exceptions)
    name = name.partition("#")[0]
    if flags & ZERO_DIVISOR:
        if zero_division == "raise":
            raise ZeroDivisionError(f"integer division by zero in {name}")
        flags = flags & ~ZERO_DIVISOR | DIVIDE
    token = error_state.set(with_warnings_redirected(error_state.get()))
    try:
        _GiveErrors(ufunc_api("GiveFloatingpointErrors"))(name.encode(), flags)
    finally:
        error_state.reset(token)


def warn_of_imaginary_part() -> None:
    warn("Casting complex values to real discards the imaginary part", np.exceptions.ComplexWarning)


def warn_of_unset_outputs() -> None:
    warn(
        f"'where' used without 'out', expect {_UNINITIALIZED} memory in output. If this is "
        "intentional, use out=None.",
        UserWarning,
    )

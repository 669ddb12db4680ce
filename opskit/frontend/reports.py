"""Turns a kernel's fault bits into NumPy's warnings and exceptions, on the caller's thread."""

import ctypes
import os
import sys
import warnings
from functools import cache

import numpy as np
from numpy._core._multiarray_umath import _UFUNC_API

from opskit.runtime.error_state import error_modes

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_GIVE_FLOATING_POINT_ERRORS = 46


@cache
def ufunc_api(slot: int) -> int:
    """The address of a function in NumPy's ufunc C API."""
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(_UFUNC_API, None)
    return int(table[slot])


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line that called opskit."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_of_imaginary_part() -> None:
    warn("Casting complex values to real discards the imaginary part", np.exceptions.ComplexWarning)


def report(name: str, bits: int, zero_division: str) -> None:
    """Report what operator `name` met, as the current `np.errstate` asks."""
    from opskit.kernels import errors

    if bits & errors.NEGATIVE_POWER:
        raise ValueError("Integers to negative integer powers are not allowed.")
    if bits & errors.ZERO_DIVISOR:
        if zero_division == "raise":
            raise ZeroDivisionError(f"integer division by zero in {name}")
        bits = bits & ~errors.ZERO_DIVISOR | errors.DIVIDE
    kinds = [
        (errors.DIVIDE, "divide", "divide by zero"),
        (errors.OVERFLOW, "over", "overflow"),
        (errors.UNDERFLOW, "under", "underflow"),
        (errors.INVALID, "invalid", "invalid value"),
    ]
    met = {text: error_modes()[kind] for bit, kind, text in kinds if bits & bit}
    if set(met.values()) <= {"warn", "ignore"}:  # NumPy would put these down to this file
        for text in (text for text, mode in met.items() if mode == "warn"):
            warn(f"{text} encountered in {name}", RuntimeWarning)
    else:
        give = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int)
        give(ufunc_api(_GIVE_FLOATING_POINT_ERRORS))(name.encode(), bits)

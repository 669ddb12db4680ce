"""What the caller's `np.errstate` asks for, and warnings that name the caller's line."""

import functools
import os
import sys
import warnings
from typing import Any

import numpy as np

from opskit.internals.numpy_internals import error_state

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


@functools.lru_cache(16)
def _modes(_state: object) -> dict[str, Any]:
    return dict(np.geterr())


def error_modes() -> dict[str, Any]:
    """`np.geterr()` in a tenth of the time."""
    return _modes(error_state.get())


def watches_underflow() -> bool:
    return _modes(error_state.get())["under"] != "ignore"


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line that called opskit."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith((PACKAGE, functools.__file__)):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)

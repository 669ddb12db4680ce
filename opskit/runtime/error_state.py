"""What the caller's `np.errstate` asks for."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy._core._multiarray_umath import _extobj_contextvar

error_state = _extobj_contextvar


@lru_cache(16)
def _modes(_state: object) -> dict[str, Any]:
    return dict(np.geterr())


def error_modes() -> dict[str, Any]:
    """`np.geterr()` in a tenth of the time."""
    return _modes(error_state.get())


def watches_underflow() -> bool:
    return _modes(error_state.get())["under"] != "ignore"

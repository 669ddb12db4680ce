"""The bare Philox function, for checking the stream or building another."""

from typing import Any

import numpy as np

from opskit.random.fill import fill_blocks
from opskit.random.recipes import whole_numbers


def _pairs(name: str, words: Any, length: int) -> np.ndarray:
    words = whole_numbers(name, words)
    if np.shape(words)[-1:] != (length,):
        raise ValueError(f"{name} must be {length} words, but has shape {np.shape(words)}")
    outside = words[(words < 0) | (words >= 2**32)]
    if outside.size:
        raise ValueError(f"{name} holds {outside[0]}, which is out of bounds for uint32")
    return np.ascontiguousarray(words, "<u4").view("<u8")


def philox4x32(counter: Any, key: Any) -> np.ndarray:
    """Philox4x32-10: four uint32 words from a counter of four and a key of two.

    The words lie along the last axis. Any other axes broadcast.
    """
    counter, key = _pairs("counter", counter, 4), _pairs("key", key, 2)
    out = np.empty(np.broadcast_shapes(counter.shape, key.shape), "<u8")
    fill_blocks(out, counter, key)
    return out.view("<u4")

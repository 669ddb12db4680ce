"""What is known of an operand before it is computed: dtype, shape and strides."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opskit.frontend.arguments import WEAK

REMEMBERED = 4096  # forms, and steps on them


class Form:
    """An array without its memory. Forms are shared, so that they hash by identity."""

    def __init__(self, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        self.dtype, self.shape, self.strides = dtype, shape, strides  # a weak scalar's is its type
        self.ndim, self.size = len(shape), math.prod(shape)

    def allocate(self) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, None, 0, self.strides)

    def miniature(self) -> np.ndarray:
        """An array with the same order of axes, whose elements must never be touched."""
        shape = [min(extent, 2) for extent in self.shape]
        return as_strided(np.empty(1, "B"), shape, self.strides)

    def is_dense(self, order: str) -> bool:
        axes = range(self.ndim)
        dense = _dense_strides(self.dtype, self.shape, axes if order == "F" else axes[::-1])
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True)
        )


form = lru_cache(REMEMBERED)(Form)

SCALAR_FORMS: dict[type, Form] = {kind: Form(kind, (), ()) for kind in WEAK}
SCALAR_FORMS |= {np.dtype(c).type: Form(np.dtype(c), (), ()) for c in "?bBhHiIlLqQefdFD"}
SCALAR_FORMS[bool] = SCALAR_FORMS[np.bool]


def form_of(array: Any) -> Form:
    return form(array.dtype, array.shape, array.strides)


@lru_cache(REMEMBERED)
def broadcast_size(*forms: Form) -> int:
    """Or 0 if the shapes do not fit: NumPy then refuses them in its own words."""
    try:
        return math.prod(np.broadcast_shapes(*(operand.shape for operand in forms)))
    except ValueError:
        return 0


def _dense_strides(dtype: Any, shape: Sequence[int], inner_first: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in inner_first:
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


@lru_cache(REMEMBERED)
def fresh_form(dtype: np.dtype, *operands: Form) -> Form:
    """Of the result that a ufunc would allocate."""
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    walk = np.nditer([*(operand.miniature() for operand in operands), None])
    steps = walk.operands[-1].strides
    inner_first = sorted(range(len(shape)), key=lambda axis: (steps[axis], shape[axis] > 1))
    return form(dtype, shape, _dense_strides(dtype, shape, inner_first))

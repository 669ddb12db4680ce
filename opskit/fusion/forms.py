"""What is known of an operand before it is computed: dtype, shape, strides and place."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opskit.frontend.arguments import WEAK
from opskit.frontend.operands import DeviceArray

REMEMBERED = 4096  # forms, and steps on them

Shape = tuple[int, ...]


class Form:
    """An array without its memory. Forms are shared, so that they hash by identity."""

    def __init__(self, dtype: Any, shape: Shape, strides: Shape, on_device: bool = False) -> None:
        self.dtype, self.shape, self.strides = dtype, shape, strides  # a weak scalar's is its type
        self.ndim, self.size, self.on_device = len(shape), math.prod(shape), on_device
        self.is_scalar = not shape and not on_device

    def unreadable(self, largest_extent: float = math.inf) -> np.ndarray:
        """An array with these axes, for NumPy to lay results out by. It has no memory."""
        shape = [int(min(extent, largest_extent)) for extent in self.shape]
        return as_strided(np.empty(1, self.dtype), shape, self.strides, writeable=False)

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
    return form(array.dtype, array.shape, array.strides, type(array) is DeviceArray)


def _dense_strides(dtype: Any, shape: Sequence[int], inner_first: Sequence[int]) -> Shape:
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in inner_first:
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


@lru_cache(REMEMBERED)
def fresh_form(dtype: np.dtype, *operands: Form) -> Form:
    """Of the result that a ufunc would allocate."""
    arrays = [operand for operand in operands if not operand.is_scalar]
    shape = np.broadcast_shapes(*(operand.shape for operand in arrays))
    corners = [operand.unreadable(2) for operand in arrays]
    walk = np.nditer([*corners, None], op_dtypes=[*(corner.dtype for corner in corners), dtype])
    steps = walk.operands[-1].strides
    inner_first = sorted(range(len(shape)), key=lambda axis: (steps[axis], shape[axis] > 1))
    on_device = any(operand.on_device for operand in arrays)
    return form(dtype, shape, _dense_strides(dtype, shape, inner_first), on_device)

"""Arrays' layouts, such as NumPy would give a result, found without allocating or reading any."""

from collections.abc import Sequence
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

Shape = tuple[int, ...]


class OffHostArray:
    """An array whose values lie elsewhere, as on a GPU. Its layout is described as an ndarray's."""

    dtype: np.dtype
    shape: Shape
    strides: Shape
    key: object  # equal for arrays that differ only in their addresses
    layout: np.ndarray  # over its memory, and so not to be read


class _LayoutView(np.ndarray):
    def __repr__(self) -> str:
        """pytest and debuggers print a frame's variables, which must not read the device."""
        return f"<device array of shape {self.shape} and dtype {self.dtype}>"

    __str__ = __repr__


def layout_view(
    address: int, shape: Shape, dtype: str, strides: Shape | None, read_only: bool
) -> np.ndarray:
    """An ndarray for NumPy to work out layouts on. Its memory is not the host's: never read it."""
    fields = {"shape": shape, "typestr": dtype, "strides": strides, "data": (address, read_only)}
    return np.asarray(SimpleNamespace(__array_interface__=fields)).view(_LayoutView)


def strided_view(array: np.ndarray, offset: int, shape: Shape, strides: Shape) -> np.ndarray:
    """Of the memory around `array`, which the caller keeps alive. It may be that of a device."""
    start, read_only = array.__array_interface__["data"]
    return layout_view(start + offset, shape, array.dtype.str, strides, read_only)


def unreadable(dtype: np.dtype, shape: Shape, strides: Shape) -> np.ndarray:
    """An array for NumPy to work out layouts on. It has no memory beyond one element of zeros."""
    return as_strided(np.zeros(1, dtype), shape, strides)


def allocate(shape: Shape, dtype: np.dtype, strides: Shape) -> np.ndarray:
    """A dense array that owns its memory."""
    if len(shape) < 2:  # this takes half as long
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, None, 0, strides)


def zeros(shape: Shape, dtype: np.dtype, strides: Shape) -> np.ndarray:
    array = allocate(shape, dtype, strides)
    if array.flags.forc:  # the system's fresh pages take no memory until written
        order: Any = "C" if array.flags.c_contiguous else "F"
        del array
        return np.zeros(shape, dtype, order)
    array[...] = np.zeros((), dtype)
    return array


def layout_of(operand: Any) -> Any:
    """An ndarray that is laid out as `operand` is. That of a device array must not be read."""
    return operand.layout if isinstance(operand, OffHostArray) else operand


def broadcast_shape(*shapes: Shape) -> Shape:
    """`np.broadcast_shapes`, which takes only 32 of an array's 64 axes."""
    inward = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(np.broadcast_shapes(*extents)[0] for extents in inward)[::-1]


def axis_order(views: Sequence[np.ndarray], order: Any = "K") -> list[int]:
    """The axes of the operands' broadcast shape, outermost in memory first."""
    if str(order).upper() == "A":
        order = "F" if all(view.flags.f_contiguous for view in views) else "C"
    corners = [as_strided(x, [1 if n == 1 else 2 for n in x.shape], x.strides) for x in views]
    access: Any = [["readonly"]] * len(views) + [["writeonly", "allocate"]]
    dtypes: Any = [None] * len(views) + [np.uint8]
    small = np.nditer([*corners, None], [], access, dtypes, order).operands[-1]
    inward = sorted(range(small.ndim), key=lambda axis: (small.strides[axis], small.shape[axis]))
    return inward[::-1]


def dense_strides(shape: Shape, axes: list[int], itemsize: int) -> Shape:
    strides, step = [0] * len(shape), itemsize
    for axis in reversed(axes):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def fresh_layout(views: Sequence[Any], dtype: np.dtype, order: Any) -> tuple[Shape, Shape]:
    """The shape and strides of an elementwise result."""
    shape = broadcast_shape(*(view.shape for view in views))
    return shape, dense_strides(shape, axis_order(views, order), dtype.itemsize)

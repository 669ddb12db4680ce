"""How NumPy would lay a result out, found without allocating it or reading its operands."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opskit.backends.cuda.producers import Shape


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

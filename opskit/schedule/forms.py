"""What is known of an array before it is computed, and the layouts that NumPy gives results."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np

from opskit.runtime import layouts
from opskit.schedule.sizes import Int, Shape, hint, product

Axes = tuple[int, ...]


class Form(NamedTuple):
    """An array without its memory. An extent that is a `Size` exceeds 1."""

    dtype: np.dtype
    shape: Shape = ()
    strides: Shape = ()
    on_device: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Int:
        return product(self.shape)

    @property
    def elements(self) -> int:
        """The present size, to judge costs by."""
        return int(hint(self.size))

    def is_dense(self, order: Sequence[int]) -> bool:
        """Whether it has no gaps, with its axes in this order from the outermost."""
        steps = dense(self.dtype, self.shape, order).strides
        return all(is_one(n) or a == b for n, a, b in zip(self.shape, self.strides, steps))  # noqa: B905

    @property
    def is_c_contiguous(self) -> bool:
        return self.is_dense(range(self.ndim))

    @property
    def is_f_contiguous(self) -> bool:
        return self.is_dense(range(self.ndim)[::-1])

    @property
    def long_axes(self) -> list[int]:
        """Those with several elements, from the least stride to the greatest."""
        axes = (axis for axis in range(self.ndim)[::-1] if not is_one(self.shape[axis]))
        return sorted(axes, key=lambda axis: abs(self.strides[axis]))

    def may_overlap_itself(self) -> bool:
        reach: Int = self.dtype.itemsize
        for axis in self.long_axes:
            if (stride := abs(self.strides[axis])) < reach:
                return True
            reach += stride * (self.shape[axis] - 1)
        return False


def is_one(extent: Int) -> bool:
    return type(extent) is int and extent == 1


def dense(dtype: np.dtype, shape: Shape, order: Sequence[int], on_device: bool = False) -> Form:
    strides: list[Int] = [0] * len(shape)
    step: Int = dtype.itemsize
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return Form(dtype, shape, tuple(strides), on_device)


def broadcast_shape(*shapes: Shape) -> Shape:
    result = []
    for extents in zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1):
        first, *rest = [n for n in extents if not is_one(n)] or [1]
        if any(n != first for n in rest):
            raise ValueError("the shapes do not broadcast")
        result.append(first)
    return tuple(result[::-1])


def _sketch(form: Form) -> tuple[Axes, Axes]:
    """A shape and strides that have only what decides NumPy's order of the axes."""
    ranks, axes = [0] * form.ndim, [x for x in form.long_axes if form.strides[x] != 0]
    for inner, outer in pairwise([None, *axes]):
        assert outer is not None
        is_tied = inner is not None and abs(form.strides[inner]) == abs(form.strides[outer])
        ranks[outer] = max(ranks) + (not is_tied)
    return tuple(1 if is_one(n) else 2 for n in form.shape), tuple(ranks)


@lru_cache(1024)
def _axis_order(*sketches: tuple[Axes, Axes]) -> Axes:
    return tuple(layouts.axis_order([layouts.unreadable(np.dtype("B"), *x) for x in sketches]))


def axis_order(*forms: Form) -> Axes:
    """The axes of the operands' broadcast shape, outermost first, as a ufunc walks them."""
    ndim = max(form.ndim for form in forms)
    return _axis_order(*map(_sketch, forms)) if ndim > 1 else tuple(range(ndim))


def like(form: Form, dtype: np.dtype, order: str = "K") -> Form:
    """Of `np.empty_like`."""
    axes = list(range(form.ndim))
    if order == "F" or (order != "C" and form.is_f_contiguous and not form.is_c_contiguous):
        axes.reverse()
    elif order == "K" and not form.is_c_contiguous:
        axes.sort(key=lambda axis: -abs(form.strides[axis]))
    return dense(dtype, form.shape, axes, form.on_device)

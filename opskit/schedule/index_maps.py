"""Affine index maps: which element of a value each point of a loop nest reads.

A map has a row for each axis of the value. A row holds the index at the nest's origin, and then
what a turn of each loop adds to it. Slices, transposes and broadcasts compose as such matrices.
"""

from collections.abc import Sequence
from itertools import pairwise

from opskit.schedule.forms import is_one
from opskit.schedule.sizes import Int, Shape

IndexMap = tuple[Shape, ...]


def identity(shape: Shape) -> IndexMap:
    axes = range(len(shape))
    return tuple((0, *(int(k == axis and not is_one(shape[k])) for k in axes)) for axis in axes)


def broadcast(index: IndexMap, shape: Shape) -> IndexMap:
    """The map of an operand of `shape`, from that of the result."""
    if len(index) == len(shape) and not any(map(is_one, shape)):
        return index
    rows = zip(index[len(index) - len(shape) :], shape, strict=True)
    return tuple((0,) * len(row) if is_one(extent) else row for row, extent in rows)


def combine(start: Int, factors: Sequence[Int], index: IndexMap, loops: int) -> Shape:
    """A sum of the rows. With strides for `factors`, it is an offset and each loop's stride."""
    total = [start, *[0] * loops]
    for factor, row in zip(factors, index, strict=True):
        for at, x in enumerate(row if type(factor) is not int or factor else ()):
            if type(x) is not int or x:
                total[at] += factor * x
    return tuple(total)


def compose(view: IndexMap, index: IndexMap, loops: int) -> IndexMap:
    """The map of a view's base, from that of the view."""
    return tuple(combine(start, factors, index, loops) for start, *factors in view)


def cover(indices: Sequence[IndexMap], loops: Shape, shape: Shape) -> bool:
    """Whether they are shifts along one axis that together meet every element of `shape`."""
    steps = [row[1:] for row in identity(loops)]
    if any([row[1:] for row in index] != steps for index in indices):
        return False
    short = [axis for axis, n in enumerate(loops) if n != shape[axis]]
    if len(short) != 1:
        return False
    starts = sorted(index[short[0]][0] for index in indices)
    ends = pairwise([*starts, shape[short[0]]])
    return starts[0] == 0 and all(start + loops[short[0]] >= following for start, following in ends)

"""Affine index maps: which element of a value each point of a loop nest reads.

A map has a row for each axis of the value. A row holds the index at the nest's origin, and then
what a turn of each loop adds to it. Slices, transposes and broadcasts compose as such matrices.
"""

from collections.abc import Sequence
from itertools import combinations, pairwise

from opskit.schedule.forms import is_one
from opskit.schedule.sizes import Int, Shape, product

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


def _moves(indices: Sequence[IndexMap], loops: Shape) -> list[tuple[Int, Int]] | None:
    """The step and the count along each axis, if they are shifts of one box with gaps."""
    steps = [row[1:] for row in indices[0]]
    if any([row[1:] for row in index] != steps for index in indices):
        return None
    moving = [[k for k, step in enumerate(row) if step != 0] for row in steps]
    if len({x[0] for x in moving if x}) < sum(map(len, moving)):  # as along a diagonal
        return None
    return [(row[x[0]], loops[x[0]]) if x else (1, 1) for row, x in zip(steps, moving, strict=True)]


def are_disjoint(indices: Sequence[IndexMap], loops: Shape) -> bool:
    """Whether they are such shifts, and no two share an element, as `x[0::2]` and `x[1::2]`."""

    def misses(one: Shape, other: Shape, move: tuple[Int, Int]) -> bool:
        (step, count), distance = move, abs(one[0] - other[0])
        return distance >= abs(step) * count or distance % abs(step) != 0

    moves = _moves(indices, loops)
    return moves is not None and all(any(map(misses, *x, moves)) for x in combinations(indices, 2))


def cover(indices: Sequence[IndexMap], loops: Shape, shape: Shape) -> bool:
    """Whether they are such shifts, and together meet every element of `shape`."""
    if (moves := _moves(indices, loops)) is None:
        return False
    counts = [count for _, count in moves]
    short = [axis for axis, n in enumerate(counts) if n != shape[axis]]
    if len(short) != 1 or moves[axis := short[0]][0] != 1:
        return len(indices) * product(counts) == product(shape) and are_disjoint(indices, loops)
    starts = sorted(index[axis][0] for index in indices)
    ends = pairwise([*starts, shape[axis]])
    return starts[0] == 0 and all(start + counts[axis] >= following for start, following in ends)

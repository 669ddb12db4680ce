"""Affine index maps: which element of a value each point of a loop nest reads.

A map has a row for each axis of the value. A row holds the index at the nest's origin, and then
what a turn of each loop adds to it. Slices, transposes and broadcasts compose as such matrices.
"""

from collections.abc import Sequence

Shape = tuple[int, ...]
IndexMap = tuple[tuple[int, ...], ...]


def identity(shape: Shape) -> IndexMap:
    axes = range(len(shape))
    return tuple((0, *(int(k == axis and shape[k] > 1) for k in axes)) for axis in axes)


def broadcast(index: IndexMap, shape: Shape) -> IndexMap:
    """The map of an operand of `shape`, from that of the result."""
    rows = zip(index[len(index) - len(shape) :], shape, strict=True)
    return tuple(row if extent > 1 else (0,) * len(row) for row, extent in rows)


def combine(start: int, factors: Sequence[int], index: IndexMap, loops: int) -> tuple[int, ...]:
    """A sum of the rows. With strides for `factors`, it is an offset and each loop's stride."""
    total = [start] + [0] * loops
    for factor, row in zip(factors, index, strict=True):
        total = [so_far + factor * x for so_far, x in zip(total, row, strict=True)]
    return tuple(total)


def compose(view: IndexMap, index: IndexMap, loops: int) -> IndexMap:
    """The map of a view's base, from that of the view."""
    return tuple(combine(start, factors, index, loops) for start, *factors in view)


def reach(shape: Shape, steps: Sequence[int]) -> tuple[int, int]:
    """The least and the greatest sum of steps over a shape."""
    ends = [(extent - 1) * step for extent, step in zip(shape, steps, strict=True)]
    return sum(min(0, end) for end in ends), sum(max(0, end) for end in ends)


def of_view(
    base_shape: Shape, base_strides: Shape, offset: int, shape: Shape, strides: Shape
) -> IndexMap | None:
    """The map of a view into a dense array. None if it merges axes, as `ravel` does."""
    rows = [[0] * (1 + len(shape)) for _ in base_shape]
    inward = sorted((k for k, n in enumerate(base_shape) if n > 1), key=lambda k: -base_strides[k])
    steps = [stride * (extent > 1) for extent, stride in zip(shape, strides, strict=True)]
    for column, step in enumerate((offset, *steps)):
        sign, rest = (-1 if step < 0 else 1), abs(step)
        for axis in inward:
            turns, rest = divmod(rest, base_strides[axis])
            rows[axis][column] = sign * turns
    for (start, *factors), extent in zip(rows, base_shape, strict=True):
        low, high = reach(shape, factors)
        if start + low < 0 or start + high >= extent:
            return None
    return tuple(map(tuple, rows))

"""NumPy's helpers that put slices of their arguments side by side, or take their differences."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opskit.compositions.common import along
from opskit.compositions.parameters import (
    Anything,
    Axes,
    Axis,
    Counts,
    Edge,
    Integer,
    Literal,
    Plain,
    Plains,
    RealList,
    is_scalar,
)
from opskit.compositions.registry import composition
from opskit.frontend.arguments import Fallback
from opskit.internals.numpy_internals import NO_VALUE
from opskit.schedule.sizes import Int
from opskit.trace.rules.elementwise import kind_of
from opskit.trace.symbols import Array

_FORWARD, _BACKWARD = (-1.5, 2.0, -0.5), (0.5, -2.0, 1.5)  # one-sided differences of second order


@composition()
def roll(a: Plain, shift: Counts, axis: Literal) -> Array:
    rolled = a.ravel() if axis is None else a
    offsets: list[Int] = [0] * rolled.ndim
    for at, each in np.broadcast(range(len(shift)), 0 if axis is None else axis):
        offsets[normalize_axis_index(each, rolled.ndim)] += shift[at]
    moves = [
        (each, offset % n)
        for each, (offset, n) in enumerate(zip(offsets, rolled.shape, strict=True))
    ]
    moves = [(each, offset) for each, offset in moves if offset]
    if not moves:
        rolled = np.copy(rolled)
    for each, offset in moves:
        source, rolled, n = rolled, np.empty_like(rolled), rolled.shape[each]
        rolled[along(each, offset, None)] = source[along(each, None, n - offset)]
        rolled[along(each, None, offset)] = source[along(each, n - offset, None)]
    return rolled.reshape(a.shape) if axis is None and a.ndim > 1 else rolled


def joined(arrays: list[Array], axis: int) -> Array:
    """A concatenation, which must be in C order."""
    axis = normalize_axis_index(axis, (first := arrays[0]).ndim)
    for x in arrays:
        if (x.ndim, x.shape[:axis], x.shape[axis + 1 :]) != (
            first.ndim,
            first.shape[:axis],
            first.shape[axis + 1 :],
        ):
            raise ValueError("the shapes do not fit")
        if any(inner < outer for inner, outer in pairwise(x.form.long_axes)):
            raise Fallback("an array is not in C order")
    shape = *first.shape[:axis], sum(x.shape[axis] for x in arrays), *first.shape[axis + 1 :]
    result = np.empty_like(first, np.result_type(*arrays), order="C", shape=shape)
    start: Int = 0
    for x in arrays:
        result[along(axis, start, start + x.shape[axis])] = x
        start += x.shape[axis]
    return result


@composition()
def concatenate(arrays: Plains, axis: Integer = 0) -> Array:
    return joined(arrays, axis)


@composition()
def stack(arrays: Plains, axis: Integer) -> Array:
    if any(x.shape != arrays[0].shape for x in arrays):
        raise ValueError("the shapes differ")
    key = *[slice(None)] * normalize_axis_index(axis, arrays[0].ndim + 1), None
    return joined([x[key] for x in arrays], axis)


@composition(grows=True)
def meshgrid(xi: Plains, indexing: Anything) -> tuple[Array, ...]:
    if len(xi) < 2 or type(indexing) is not str or indexing not in ("xy", "ij"):
        raise Fallback("there are not several coordinates, or the indexing is unknown")
    axes = (1, 0, *range(2, len(xi))) if indexing == "xy" else tuple(range(len(xi)))
    shape = tuple(xi[axis].size for axis in axes)
    grids = tuple(np.empty_like(x, order="C", shape=shape) for x in xi)
    for x, grid, axis in zip(xi, grids, axes, strict=True):
        grid[...] = x.reshape(-1, *[1] * (len(xi) - 1 - axis))
    return grids


def _edge(a: Array, axis: int, value: Any) -> Array:
    if not is_scalar(value):
        return value
    shape = *a.shape[:axis], 1, *a.shape[axis + 1 :]
    return np.full_like(a, value, kind_of(value), order="C", shape=shape)


@composition()
def diff(a: Plain, n: Integer, axis: Axis, prepend: Edge, append: Edge) -> Array:
    if not 0 < n < a.shape[axis]:
        raise Fallback("the order is not positive, or leaves no element")
    parts = [_edge(a, axis, x) for x in (prepend, a, append) if x is not NO_VALUE]
    a = joined(parts, axis) if len(parts) > 1 else a
    differ = np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = differ(a[along(axis, 1, None)], a[along(axis, None, -1)])
    return a


def _slope(f: Array, axis: int, h: Any, edge_order: int) -> Array:
    """Central differences within, and one-sided ones at the two ends."""
    n, slope = f.shape[axis], np.empty_like(f)
    slope[along(axis, 1, -1)] = (f[along(axis, 2, n)] - f[along(axis, 0, -2)]) / (2.0 * h)
    for end, first, weights in ((0, 0, _FORWARD), (n - 1, n - 1 - edge_order, _BACKWARD)):
        x, y = f[along(axis, first, first + 1)], f[along(axis, first + 1, first + 2)]
        if edge_order == 1:
            edge = (y - x) / h
        else:
            z = f[along(axis, first + 2, first + 3)]
            edge = weights[0] / h * x + weights[1] / h * y + weights[2] / h * z
        slope[along(axis, end, end + 1)] = edge
    return slope


@composition()
def gradient(
    f: Plain, varargs: RealList, axis: Axes, edge_order: Integer
) -> Array | tuple[Array, ...]:
    if edge_order not in (1, 2) or len(varargs) not in (0, 1, len(axis)) or not all(varargs):
        raise Fallback("the order or the spacings are unusual")
    if f.dtype == bool or not axis or any(f.shape[each] < 3 for each in axis):
        raise Fallback("the array is of bools, or too short")
    spacings = varargs if len(varargs) == len(axis) else (varargs or [1.0]) * len(axis)
    f = f if f.dtype.kind in "fc" else f.astype(np.float64)
    slopes = tuple(_slope(f, each, h, edge_order) for each, h in zip(axis, spacings, strict=True))
    return slopes[0] if len(axis) == 1 else slopes

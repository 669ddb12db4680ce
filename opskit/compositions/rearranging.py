"""NumPy's helpers that put slices of their arguments side by side, or take their differences."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opskit.compositions.common import Shape, along, appended
from opskit.compositions.parameters import (
    Anything,
    Axes,
    Axis,
    Edge,
    Integer,
    Integers,
    OptionalIntegers,
    Plain,
    Plains,
    RealList,
    described,
)
from opskit.frontend.arguments import Fallback
from opskit.fusion.composition import composition, untraced
from opskit.internals.numpy_internals import NO_VALUE

_FORWARD, _BACKWARD = (-1.5, 2.0, -0.5), (0.5, -2.0, 1.5)  # one-sided differences of second order


@untraced
def _offsets(shape: Shape, shifts: Shape, axes: Shape) -> list[tuple[int, int]]:
    """Each axis that is rolled, and by how much."""
    offsets = [0] * len(shape)
    try:
        for shift, axis in np.broadcast(shifts, axes):
            offsets[normalize_axis_index(axis, len(shape))] += int(shift)
    except ValueError as error:
        raise Fallback("the shifts do not fit the axes") from error
    pairs = enumerate(zip(offsets, shape, strict=True))
    return [(axis, offset % n) for axis, (offset, n) in pairs if n and offset % n]


@composition()
def roll(a: Plain, shift: Integers, axis: OptionalIntegers) -> Any:
    offsets = _offsets(
        (a.size,) if axis is None else a.shape, shift, (0,) if axis is None else axis
    )
    if not offsets:
        raise Fallback("nothing is rolled")
    rolled = a.reshape(-1) if axis is None and a.ndim > 1 else a
    for each, offset in offsets:
        source, rolled = rolled, np.empty_like(rolled)
        rolled[along(each, offset, None)] = source[along(each, None, -offset)]
        rolled[along(each, None, offset)] = source[along(each, -offset, None)]
    return rolled.reshape(a.shape) if axis is None and a.ndim > 1 else rolled


@untraced
def _joined_layout(arrays: list[Any], axis: int) -> tuple[int, Shape, np.dtype]:
    """The axis, shape and dtype of a concatenation, which must be in C order."""
    forms = list(map(described, arrays))
    if not forms or not -forms[0].ndim <= axis < forms[0].ndim:
        raise Fallback("there are no arrays, or they lack the axis")
    axis %= forms[0].ndim
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in forms}) > 1:
        raise Fallback("the shapes do not fit")
    for x in forms:
        steps = [abs(step) for step, extent in zip(x.strides, x.shape, strict=True) if extent > 1]
        if not x.size or any(outer < inner for outer, inner in pairwise(steps)):
            raise Fallback("an array is empty, or not in C order")
    shape = list(forms[0].shape)
    shape[axis] = sum(x.shape[axis] for x in forms)
    return axis, tuple(shape), np.result_type(*(x.dtype for x in forms))


def _joined(arrays: list[Any], axis: int) -> Any:
    axis, shape, dtype = _joined_layout(arrays, axis)
    result, start = np.empty_like(arrays[0], dtype, order="C", shape=shape), 0
    for x in arrays:
        result[along(axis, start, start + x.shape[axis])] = x
        start += x.shape[axis]
    return result


@composition()
def concatenate(arrays: Plains, axis: Integer = 0) -> Any:
    return _joined(arrays, axis)


@untraced
def _new_axis(arrays: list[Any], axis: int) -> tuple[Any, ...]:
    """The key that adds it."""
    shapes = {described(x).shape for x in arrays}
    if len(shapes) != 1 or not -(ndim := len(shapes.pop()) + 1) <= axis < ndim:
        raise Fallback("the shapes differ, or the result would lack the axis")
    return *[slice(None)] * (axis % ndim), None


@composition()
def stack(arrays: Plains, axis: Integer) -> Any:
    key = _new_axis(arrays, axis)
    return _joined([x[key] for x in arrays], axis)


@untraced
def _grid(xi: list[Any], indexing: Any) -> tuple[Shape, Shape]:
    """The axis along which each coordinate runs, and the grid's shape."""
    if len(xi) < 2 or type(indexing) is not str or indexing not in ("xy", "ij"):
        raise Fallback("there are not several coordinates, or the indexing is unknown")
    axes = (1, 0, *range(2, len(xi))) if indexing == "xy" else tuple(range(len(xi)))
    return axes, tuple(described(xi[axis]).size for axis in axes)


@composition(size=lambda xi, **_: math.prod(x.size for x in xi))
def meshgrid(xi: Plains, indexing: Anything) -> Any:
    axes, shape = _grid(xi, indexing)
    grids: Any = ()
    for k in range(len(xi)):
        grid = np.empty_like(xi[k], order="C", shape=shape)
        grid[...] = xi[k].reshape((xi[k].size,) + (1,) * (len(xi) - 1 - axes[k]))
        grids = appended(grids, grid)
    return grids


def _edge(a: Any, axis: int, value: Any) -> Any:
    if np.ndim(value):
        return value
    shape = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
    return np.full_like(a, value, np.result_type(value), order="C", shape=shape)


@composition()
def diff(a: Plain, n: Integer, axis: Axis, prepend: Edge, append: Edge) -> Any:
    if not 0 < n < a.shape[axis]:
        raise Fallback("the order is not positive, or leaves no element")
    if prepend is not NO_VALUE and append is not NO_VALUE:
        a = _joined([_edge(a, axis, prepend), a, _edge(a, axis, append)], axis)
    elif prepend is not NO_VALUE:
        a = _joined([_edge(a, axis, prepend), a], axis)
    elif append is not NO_VALUE:
        a = _joined([a, _edge(a, axis, append)], axis)
    differ = np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = differ(a[along(axis, 1, None)], a[along(axis, None, -1)])
    return a


def _slope(f: Any, axis: int, h: Any, edge_order: int) -> Any:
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


@untraced
def _spacings(f: Any, given: list[Any], axes: Shape, edge_order: int) -> list[Any]:
    f = described(f)
    if edge_order not in (1, 2) or len(given) not in (0, 1, len(axes)) or 0 in given:
        raise Fallback("the order or the spacings are unusual")
    if f.dtype == bool or not axes or min(f.shape[axis] for axis in axes) < 3:
        raise Fallback("the array is of bools, or too short")
    return given if len(given) == len(axes) else (given or [1.0]) * len(axes)


@composition()
def gradient(f: Plain, varargs: RealList, axis: Axes, edge_order: Integer) -> Any:
    spacings = _spacings(f, varargs, axis, edge_order)
    f = f if f.dtype.kind in "fc" else f.astype(np.float64)
    slopes: Any = ()
    for k in range(len(axis)):
        slopes = appended(slopes, _slope(f, axis[k], spacings[k], edge_order))
    return slopes[0] if len(axis) == 1 else slopes

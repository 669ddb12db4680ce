"""NumPy's helpers that put copies of their arguments' slices side by side."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opskit.compositions.common import along, cast, known
from opskit.compositions.parameters import (
    Anything,
    Count,
    Counts,
    Integer,
    Literal,
    OptionalAxis,
    Plain,
    Plains,
    is_scalar,
    plain,
)
from opskit.compositions.registry import composition
from opskit.frontend.arguments import Fallback, NoGain
from opskit.schedule.sizes import Int, symbols_in
from opskit.trace.rules.views import shape_of
from opskit.trace.symbols import Array, as_dtype
from opskit.trace.table import PENDING_ONLY, rule


@composition()
def roll(a: Plain, shift: Counts, axis: Literal) -> Array:
    rolled = a.ravel() if axis is None else a
    offsets: list[Int] = [0] * rolled.ndim
    for at, each in np.broadcast(range(len(shift)), 0 if axis is None else axis):
        offsets[normalize_axis_index(each, rolled.ndim)] += shift[at]
    offsets = [offset % n for offset, n in zip(offsets, rolled.shape, strict=True)]
    if not any(offsets):
        rolled = np.copy(rolled)
    for each, (offset, n) in enumerate(zip(offsets, rolled.shape, strict=True)):
        if offset:
            source, rolled = rolled, np.empty_like(rolled)
            rolled[along(each, offset, None)] = source[along(each, None, n - offset)]
            rolled[along(each, None, offset)] = source[along(each, n - offset, None)]
    return rolled.reshape(a.shape) if axis is None and a.ndim > 1 else rolled


def joined(arrays: list[Array], axis: int, any_order: bool = False) -> Array:
    """A concatenation in C order. NumPy's has that only if the arrays do."""
    axis = normalize_axis_index(axis, (first := arrays[0]).ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for x in arrays:
        if x.ndim != first.ndim or (x.shape[:axis], x.shape[axis + 1 :]) != (before, after):
            raise ValueError("the shapes do not fit")
        if not any_order and any(inner < outer for inner, outer in pairwise(x.form.long_axes)):
            raise Fallback("an array is not in C order")
    shape = *before, sum(x.shape[axis] for x in arrays), *after
    result = np.empty_like(first, np.result_type(*arrays), order="C", shape=shape)
    start: Int = 0
    for x in arrays:
        result[along(axis, start, start + x.shape[axis])] = x
        start += x.shape[axis]
    return result


@composition()
def concatenate(arrays: Plains, axis: Integer = 0) -> Array:
    return joined(arrays, axis)


def _stacked(arrays: list[Array], axis: int, any_order: bool = False) -> Array:
    if any(x.shape != arrays[0].shape for x in arrays):
        raise ValueError("the shapes differ")
    key = *[slice(None)] * normalize_axis_index(axis, arrays[0].ndim + 1), None
    return joined([x[key] for x in arrays], axis, any_order)


@composition()
def stack(arrays: Plains, axis: Integer) -> Array:
    return _stacked(arrays, axis)


@composition()
def hstack(tup: Plains) -> Array:
    return joined(tup, min(1, tup[0].ndim - 1))


@composition()
def vstack(tup: Plains) -> Array:
    return joined([x[None] if x.ndim == 1 else x for x in tup], 0)


@composition()
def dstack(tup: Plains) -> Array:
    return joined([x[(None, ..., None)[x.ndim - 1 :]] if x.ndim < 3 else x for x in tup], 2)


@composition()
def column_stack(tup: Plains) -> Array:
    return joined([x[:, None] if x.ndim == 1 else x for x in tup], 1)


def _nested(x: Any) -> Array:
    if type(x) not in (list, tuple):
        return plain(x)
    if not x or any(map(is_scalar, x)):
        raise NoGain("the list is of numbers")
    items = [*map(_nested, x)]
    if len({each.dtype for each in symbols_in(x)}) > 2:  # type: ignore[attr-defined]
        raise Fallback("a list has many dtypes, which NumPy promotes pair by pair")
    return _stacked(items, 0, any_order=True)


def _converted(x: Any, dtype: Any, copies: bool) -> Array:
    """`np.array` and its kin. They keep an array's order, and give a list C's."""
    found = _nested(x)
    dtype = found.dtype if dtype is None else as_dtype(dtype)
    if found.form.on_device:
        raise Fallback("the array is on a device")
    if found is not x and not np.can_cast(found.dtype, dtype):  # each would be cast on its own
        raise Fallback("the items of a list are rounded")
    return found.astype(dtype) if copies and found is x else cast(found, dtype)


@rule(np.array, inputs=2)
def array(object: Any, dtype: Any = None, *, copy: bool | None = True) -> Array:
    if copy is not True and copy is not None:
        raise Fallback("a copy is forbidden, or is asked for in an unusual way")
    return _converted(object, dtype, copy is True)


@rule(np.asarray, np.asanyarray, inputs=2)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Array:
    if copy is not None or order not in (None, "K"):
        raise Fallback("a copy or an order is asked for")
    is_plain = type(a) is Array and a.kind is np.ndarray and not a.form.on_device
    return a if is_plain and dtype is None else _converted(a, dtype, False)


@rule(np.ascontiguousarray, min_size=PENDING_ONLY)
def ascontiguousarray(a: Any) -> Array:
    x = _converted(a, None, False)
    return x if x.form.is_c_contiguous else x.copy()


def _widths(pad_width: Any, ndim: int) -> list[tuple[Int, Int]]:
    """Before and after each axis."""
    rows = pad_width if isinstance(pad_width, list | tuple) else [pad_width]
    rows = rows if isinstance(rows[0], list | tuple) else [rows]
    pairs = [(x[0], x[-1]) for x in map(shape_of, rows) if len(x) <= 2]
    if len(pairs) != len(rows) or len(rows) not in (1, ndim) or len({*map(len, rows)}) > 1:
        raise ValueError("the widths do not fit the array")
    if any(n < 0 for pair in pairs for n in pair):
        raise ValueError("a width is negative")
    return pairs * (ndim // len(pairs))


def _margin(x: Array, axis: int, width: Int, mode: str, is_first: bool) -> Array:
    """The one after an axis is the mirror image of the one before the mirrored axis."""
    backwards = (*[slice(None)] * axis, slice(None, None, -1))
    x, n, skip = x if is_first else x[backwards], x.shape[axis], int(mode == "reflect")
    if mode == "edge":
        shape = *x.shape[:axis], width, *x.shape[axis + 1 :]
        return np.broadcast_to(x[along(axis, 0, 1)], shape)
    if width + skip > n:
        raise Fallback("the margin is wider than the array")
    if mode == "wrap":
        margin = x[along(axis, n - width, n)]
    else:
        margin = x[along(axis, skip, width + skip)][backwards]
    return margin if is_first else margin[backwards]


@composition()
def pad(array: Plain, pad_width: Anything, mode: Anything, kwargs: Anything) -> Array:
    widths, fill = _widths(pad_width, array.ndim), kwargs.get("constant_values", 0)
    if array.form.is_f_contiguous and not array.form.is_c_contiguous:
        return pad.record(array.T, widths[::-1], mode, **kwargs).T.copy("F")
    if mode == "constant" and kwargs.keys() <= {"constant_values"} and is_scalar(fill):
        sides, fill = list(zip(array.shape, widths, strict=True)), known(_as_scalar, fill)
        padded = np.full_like(array, fill, order="C", shape=[n + a + b for n, (a, b) in sides])
        padded[tuple(slice(a, a + n) for n, (a, _) in sides)] = array
        return padded
    if kwargs or mode not in ("edge", "wrap", "reflect", "symmetric"):
        raise Fallback("the mode of padding, or its options, are not fused")
    result: Any = array
    for axis, (before, after) in enumerate(widths):
        first = [_margin(result, axis, before, mode, True)] if before else []
        last = [_margin(result, axis, after, mode, False)] if after else []
        if first or last:
            result = joined([*first, result, *last], axis, any_order=True)
    return array.copy() if result is array else result


def _as_scalar(x: complex) -> Any:
    """`pad` makes an array of its value first, so that a Python int is an int64."""
    return np.array(x)[()]


def _repeated(a: Array, spread: list[Int], repeated: list[Int], shape: list[Int]) -> Array:
    if any(n <= 0 for n in shape):
        raise Fallback("the result is empty")
    result = np.empty_like(a, order="C", shape=shape)
    result.reshape(repeated)[...] = a.reshape(spread)
    return result


@composition(grows=True)
def tile(A: Plain, reps: Counts) -> Array:
    if not A.form.is_c_contiguous or any(k < 0 for k in reps):
        raise Fallback("the array is not in C order, or a count is negative")
    rank = max(A.ndim, len(reps))
    pairs = list(zip(((1,) * rank + reps)[-rank:], ((1,) * rank + A.shape)[-rank:], strict=True))
    spread = [x for _, n in pairs for x in (1, n)]
    return _repeated(A, spread, [x for pair in pairs for x in pair], [k * n for k, n in pairs])


@composition(grows=True)
def repeat(a: Plain, repeats: Count, axis: OptionalAxis) -> Array:
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    before, n, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    spread, repeated = ([*before, n, k, *after] for k in (1, repeats))
    return _repeated(a, spread, repeated, [*before, n * repeats, *after])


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

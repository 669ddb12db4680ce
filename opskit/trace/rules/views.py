"""Views of arrays that have no values on the host. NumPy itself makes those of the others."""

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from opskit.frontend.arguments import Fallback
from opskit.schedule import index_maps
from opskit.schedule.forms import Form, broadcast_shape, is_one
from opskit.schedule.nodes import Window
from opskit.schedule.sizes import Int, Shape, product
from opskit.trace.operands import MAX_ITEMS
from opskit.trace.recording import recording
from opskit.trace.rules.operators import copy
from opskit.trace.symbols import Array, array, integer, literal
from opskit.trace.table import PENDING_ONLY, Function, rule

_REARRANGING = """
    transpose permute_dims matrix_transpose swapaxes moveaxis rollaxis squeeze expand_dims
    atleast_1d atleast_2d atleast_3d flip fliplr flipud
"""
Make = Callable[[Any, Any], Any]


def _view(
    x: Array, shape: Shape, place: Any, step: tuple[Make, object], covers: bool = True
) -> Array:
    """`place` is the index map into `x`, or else the view's strides if it has none."""
    script = recording()
    shape = tuple(map(script.extent, shape))
    if 0 in shape or not (shape or x.form.on_device):
        raise Fallback("a view is empty, or is of one element")
    outer = x.window or Window(x.form, 0, index_maps.identity(x.shape), True)
    offset, strides, index = outer.offset, place, None
    if all(type(row) is tuple for row in place):
        moves = [True, *(not is_one(n) for n in shape)]
        rows = tuple(tuple(k * does for k, does in zip(row, moves, strict=True)) for row in place)
        offset, *strides = index_maps.combine(offset, x.form.strides, rows, len(shape))
        if outer.index_map is not None:
            index = index_maps.compose(outer.index_map, rows, len(shape))
    form = Form(x.dtype, shape, tuple(strides), x.form.on_device)
    window = Window(form, offset, index, covers and outer.covers)
    steps = (*x.steps, step)
    return script.variable(
        Array(script.add(None), form, x.kind, x.root, window, steps, x.is_writeable)
    )


def _row(start: Int, ndim: int, steps: dict[int, Int]) -> Shape:
    return start, *(steps.get(axis, 0) for axis in range(ndim))


def _bound(given: object, extent: Int, default: Int, low: Int, high: Int) -> Int:
    """As `slice.indices` clamps it."""
    if given is None:
        return default
    at = recording().extent(integer(given))
    return max(at + extent, low) if at < 0 else min(at, high)


def subscript(x: Array, key: Sequence[object]) -> Array:
    """By integers, slices, None and an ellipsis."""
    free = x.ndim - sum(part is not None and part is not ... for part in key)
    ellipses = [at for at, part in enumerate(key) if part is ...]
    if free < 0 or len(ellipses) > 1:
        raise IndexError("too many indices")
    at = ellipses[0] if ellipses else len(key)
    parts = [*key[:at], *[slice(None)] * free, *key[at + 1 :]]
    shape: list[Int] = []
    rows: list[tuple[Int, dict[int, Int]]] = []  # for each axis of `x`, the start and the steps
    extents, covers = iter(x.shape), True
    for part in parts:
        if part is None:
            shape.append(1)
            continue
        n = next(extents)
        if type(part) is not slice:
            start = recording().extent(integer(part))
            length: Int = 1
            if not -n <= start < n:
                raise IndexError("an index is out of bounds")
            rows.append((start + n if start < 0 else start, {}))
        else:
            step = 1 if part.step is None else operator.index(part.step)
            low, high = (0, n) if step > 0 else (-1, n - 1)
            start = _bound(part.start, n, low if step > 0 else high, low, high)
            stop = _bound(part.stop, n, high if step > 0 else low, low, high)
            span = stop - start if step > 0 else start - stop
            length = max(0, (span + abs(step) - 1) // abs(step))
            rows.append((start, {len(shape): step}))
            shape.append(length)
        covers = covers and length == n
    index = tuple(_row(start, len(shape), steps) for start, steps in rows)
    whole = tuple(parts) if shape else (*parts, ...)  # Numba's device arrays take no ellipsis
    return _view(x, tuple(shape), index, (operator.getitem, whole), covers)


def _transpose(x: Any, axes: tuple[int, ...]) -> Any:
    """A tensor's `transpose` takes two axes."""
    return x.permute(axes) if hasattr(x, "permute") else x.transpose(axes)


def transposed(x: Array, axes: Sequence[int]) -> Array:
    index = tuple(_row(0, x.ndim, {axes.index(axis): 1}) for axis in range(x.ndim))
    return _view(x, tuple(x.shape[axis] for axis in axes), index, (_transpose, tuple(axes)))


def _rearranged(function: Function) -> Function:
    """NumPy's function shows on a probe where each axis goes."""

    def record(x: object, *args: object, **keywords: object) -> Array:
        x, marks = array(x), [2**axis for axis in range(array(x).ndim)]
        shape = [1 if is_one(n) else 2 for n in x.shape]
        probe = np.lib.stride_tricks.as_strided(np.zeros(1, "B"), shape, marks)
        found = function(
            probe, *literal(args), **{name: literal(y) for name, y in keywords.items()}
        )
        if found is probe:
            return x
        signs = {
            abs(step): np.sign(step)
            for step, n in zip(found.strides, found.shape, strict=True)
            if n > 1
        }
        x = subscript(
            x, [slice(None, None, int(signs[mark])) if mark in signs else 0 for mark in marks]
        )
        x = transposed(x, [sorted(signs).index(mark) for mark in signs])
        return subscript(x, [slice(None) if n > 1 else None for n in found.shape])

    return record


for _name in _REARRANGING.split():
    rule(getattr(np, _name), min_size=PENDING_ONLY)(_rearranged(getattr(np, _name)))
for _name in ("transpose", "swapaxes", "squeeze"):
    rule(_name, min_size=PENDING_ONLY)(_rearranged(getattr(np.ndarray, _name)))
for _name in ("T", "mT"):
    rule(f".{_name}", min_size=PENDING_ONLY)(_rearranged(operator.attrgetter(_name)))


def shape_of(given: object) -> Shape:
    return tuple(map(integer, given if isinstance(given, tuple | list) else [given]))


@rule(np.broadcast_to, min_size=PENDING_ONLY)
def broadcast_to(x: object, shape: Any) -> Array:
    x, shape = array(x), tuple(map(recording().extent, shape_of(shape)))
    if len(shape) < x.ndim or min(shape, default=1) < 0 or broadcast_shape(shape, x.shape) != shape:
        raise ValueError("the array does not broadcast to the shape")
    index = index_maps.broadcast(index_maps.identity(shape), x.shape)
    view = _view(x, shape, index, (np.broadcast_to, shape))
    view.is_writeable = False
    return view


def _reshaped(x: Array, shape: Shape) -> Array | None:
    """A view in C order, if there is one. Each run of old axes becomes a run of new ones."""
    old = [axis for axis in range(x.ndim) if not is_one(x.shape[axis])]
    new = [axis for axis in range(len(shape)) if not is_one(shape[axis])]
    strides, steps, merges = dict[int, Int](), dict[int, dict[int, Int]](), False
    while old:
        ours, theirs = [old.pop()], [new.pop()]
        while excess := product(x.shape[k] for k in ours) - product(shape[k] for k in theirs):
            if excess < 0:
                ours.append(old.pop())
            else:
                theirs.append(new.pop())
        for inner, outer in pairwise(ours):
            if x.form.strides[outer] != x.form.strides[inner] * x.shape[inner]:
                return None
        counts = accumulate((shape[k] for k in theirs), operator.mul, initial=1)
        steps[ours[0]] = dict(zip(theirs, counts, strict=False))
        strides |= {k: count * x.form.strides[ours[0]] for k, count in steps[ours[0]].items()}
        merges |= len(ours) > 1
    index = tuple(_row(0, len(shape), steps.get(axis, {})) for axis in range(x.ndim))
    place = _row(0, len(shape), strides)[1:] if merges else index
    return _view(x, shape, place, (lambda array, shape: array.reshape(shape), shape))


@rule(np.reshape, min_size=PENDING_ONLY)
def reshape(a: object, /, shape: object, order: str = "C") -> Array:
    x, extents = array(a), list(shape_of(shape))
    unknown = [at for at, n in enumerate(extents) if n < 0]
    if unknown:
        extents[unknown[0]] = x.size // product(extents[: unknown[0]] + extents[unknown[0] + 1 :])
    if order != "C" or len(unknown) > 1 or product(extents) != x.size:
        raise Fallback("the shape does not fit, or the order is not C's")
    wanted = tuple(map(recording().extent, extents))
    view = _reshaped(x, wanted)
    return array(_reshaped(copy(x, "C"), wanted) if view is None else view)


@rule("reshape", min_size=PENDING_ONLY)
def reshape_method(x: object, *shape: object, order: str = "C") -> Array:
    return reshape(x, shape[0] if len(shape) == 1 else shape or None, order)


@rule(np.ravel, "ravel", min_size=PENDING_ONLY)
def ravel(x: object) -> Array:
    return reshape(x if array(x).form.is_c_contiguous else copy(x, "C"), -1)


@rule("flatten")
def flatten(x: object) -> Array:
    return reshape(copy(x, "C"), -1)


def _split(function: Function, fixed_axis: Callable[[Array], int] | None = None) -> None:
    def record(
        ary: object, indices_or_sections: Any, *axis: object, **named: object
    ) -> list[Array]:
        x = array(ary)
        along = fixed_axis(x, *axis, **named) if fixed_axis else _axis(*axis, **named)
        before, cuts = [slice(None)] * range(x.ndim)[along], indices_or_sections
        if not isinstance(cuts, tuple | list):
            count, n = literal(cuts), x.shape[along]
            if not 0 < count <= MAX_ITEMS or (function is not np.array_split and n % count):
                raise Fallback("the sections are many, or are not equal")
            cuts = [k * (n // count) + min(k, n % count) for k in range(1, count)]
        return [subscript(x, [*before, slice(a, b)]) for a, b in pairwise([None, *cuts, None])]

    rule(function, min_size=PENDING_ONLY)(record)


def _axis(axis: object = 0) -> int:
    return operator.index(integer(axis))


_split(np.split)
_split(np.array_split)
_split(np.hsplit, lambda x: min(1, x.ndim - 1))


@rule(np.real, ".real", min_size=PENDING_ONLY)
def real(x: Any) -> Any:
    if x.dtype.kind == "c":
        raise Fallback("the parts of a complex array are views of it")
    return x

"""Indexing by arrays of integers: steps that find each element's offset, and one that loads it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from opskit.frontend.arguments import Fallback
from opskit.ir.builder import INT64, Builder, native
from opskit.runtime import layouts
from opskit.schedule.forms import Form, axis_order, broadcast_shape, dense, is_one, like
from opskit.schedule.nodes import Fragment
from opskit.trace.recording import recording
from opskit.trace.rules.elementwise import converted
from opskit.trace.rules.sources import counting
from opskit.trace.rules.views import ravel, subscript
from opskit.trace.symbols import Array, array, integer, literal
from opskit.trace.table import rule

COST = 1.0  # NumPy's ns for an element that is in the cache


@cache
def _locating(dtype: np.dtype, is_checked: bool) -> Fragment:
    """An index, an extent and a stride give an offset."""
    builder = Builder()
    index = builder.cast(builder.load(0, dtype), INT64)
    extent, stride = (builder.scalar(slot, INT64) for slot in (1, 2))
    builder.store(3, builder.call("locate", INT64, index, extent, stride))
    return Fragment("locate", builder.finish(), ("locate",) if is_checked else (), COST / 2)


@cache
def _loading(dtype: np.dtype, offsets: int) -> Fragment:
    """From a table, at a scalar offset plus several arrays of them."""
    builder = Builder()
    total = builder.scalar(1, INT64)
    for slot in range(2, 2 + offsets):
        total = builder.call("add", INT64, total, builder.load(slot, INT64))
    builder.store(2 + offsets, builder.gather(0, total, dtype))
    return Fragment("take", builder.finish(), (), COST)


def _example(x: Form) -> np.ndarray:
    """Zeros in the same memory order, with at most two elements an axis."""
    shape = tuple(1 if is_one(n) else 2 for n in x.shape)
    strides = layouts.dense_strides(shape, list(axis_order(x)), 8)
    return np.ndarray(shape, np.intp, bytes(8 * 2**x.ndim), 0, strides)


def _split(x: Array, key: Sequence[object]) -> tuple[Array, list[Any]]:
    """The view that the slices give, and what indexes that: arrays, 0, None and an ellipsis.

    None stands for a whole axis. An ellipsis is left only if it stands for no axis.
    """
    free = x.ndim - sum(part is not None and part is not ... for part in key)
    basic, rest = list[object](), list[Any]()
    for part in key:
        if part is ...:
            rest += [None] * free or [...]
        elif part is None or type(part) is slice:
            rest.append(None)
        elif type(part) is not Array:
            at = integer(part)
            rest.append(0)
            part = slice(at, None if at == -1 else at + 1)
        elif part.dtype.kind in "iu" and part.ndim and part.form.on_device == x.form.on_device:
            rest.append(part)
            part = slice(None)
        else:
            raise Fallback("a gather is not fused")
        basic.append(part)
    table = subscript(x, basic)
    return table, rest + [None] * (table.ndim - sum(part is not ... for part in rest))


def gather(
    x: Array, key: Sequence[object], is_take: bool = False, is_checked: bool = True
) -> Array:
    script = recording()
    if script.facts.stores:  # NumPy must be able to make the calls again, to word a bad index
        raise Fallback("a gather follows a pending write")
    is_staged = script.setting.options.engine == "cuda" and not x.form.on_device
    has_gaps = is_staged and not (x.root.form.is_c_contiguous or x.root.form.is_f_contiguous)
    if native(x.dtype) is not x.dtype or has_gaps:
        raise Fallback("the table is byte-swapped, or its copy on the GPU would have other strides")
    table, parts = _split(x, key)
    picks = [at for at, part in enumerate(parts) if part is not None and part is not ...]
    common = broadcast_shape(*(part.shape for part in parts if type(part) is Array))
    # The indices' axes take their place if they are adjacent, and otherwise come first.
    before = sum(x is None for x in parts[: picks[0]]) if picks[-1] - picks[0] < len(picks) else 0
    axes = [part for part in parts if part is not ...]
    whole = [axis for axis, part in enumerate(axes) if part is None]
    extents = [table.shape[axis] for axis in whole]
    shape = (*extents[:before], *common, *extents[before:])
    script.require_work(Form(x.dtype, shape).size)
    small_key: Any = tuple(_example(y.form) if type(y) is Array else y for y in parts)
    example = _example(table.form)[tuple(slice(None) if y is None else y for y in small_key)]
    is_in_order = is_take or example.flags.c_contiguous
    order = range(len(shape)) if is_in_order else layouts.axis_order([example])
    offsets = []
    for axis, (index, extent, stride) in enumerate(
        zip(axes, table.shape, table.form.strides, strict=True)
    ):
        after, checks = len(whole) - before, is_checked and index is not None
        if index is None and not is_one(extent):
            rank = whole.index(axis)
            index = counting(0, 1, dense(INT64, (extent,), [0], x.form.on_device))
            after = len(whole) - 1 - rank + (len(common) if rank < before else 0)
        if type(index) is Array:
            index = subscript(index, [..., *[None] * after]) if after else index
            numbers = [script.number(n, INT64, converted) for n in (extent, stride)]
            offsets += script.step(
                _locating(index.dtype, checks), [index, *numbers], like(index.form, INT64)
            )
    assert table.window
    operands = script.read_base(table), script.number(table.window.offset, INT64, converted)
    form = dense(x.dtype, shape, order, x.form.on_device)
    return script.step(_loading(x.dtype, len(offsets)), [*operands, *offsets], form)[0]


@rule(np.take, "take", inputs=3)
def take(a: object, indices: object, axis: object = None) -> Array:
    x, axis = (ravel(a), 0) if axis is None else (array(a), literal(axis))
    if x.kind is np.memmap or not np.can_cast(array(indices).dtype, np.intp):
        raise Fallback("the table is memory-mapped, or the indices are too wide")
    return gather(x, [*[slice(None)] * range(x.ndim)[axis], indices], is_take=True)

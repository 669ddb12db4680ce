"""Indexing by arrays of integers: steps that find each element's offset, and one that loads it."""

from collections.abc import Sequence
from functools import cache
from itertools import repeat
from typing import Any

import numpy as np

from opskit.frontend.arguments import Fallback
from opskit.ir.builder import INT64, Builder, native
from opskit.runtime import layouts
from opskit.schedule import index_maps
from opskit.schedule.forms import Form, axis_order, broadcast_shape, dense, is_one, like
from opskit.schedule.nodes import Checks, Fragment, Host, Input, Number, Step, View
from opskit.schedule.sizes import Int, product
from opskit.trace.recording import recording
from opskit.trace.rules.elementwise import converted
from opskit.trace.rules.sources import counting
from opskit.trace.rules.views import ravel, subscript
from opskit.trace.symbols import Array, array, integer, literal
from opskit.trace.table import rule

COST = 1.0  # NumPy's ns for an element that is in the cache
MAX_RAMP = 2**16  # elements of several axes, whose offsets are stored
MIN_SPARED = 16  # elements of a formula for each that is gathered to compute it again
MAX_RECOMPUTED = 16  # steps of that formula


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


@cache
def _ramp(itemsize: int) -> Fragment:
    """The offsets within a dense row. A loop that knows this loads whole vectors of the row."""
    builder = Builder()
    size = builder.constant(itemsize, INT64)
    builder.store(0, builder.call("multiply", INT64, builder.index(), size))
    return Fragment("arange", builder.finish(), (), COST / 2, increment=itemsize)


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


def _dense_tail(table: Form, indices: Sequence[object]) -> int:
    """How many of the last axes are whole and lie with no gap, as the rows of `E[tokens]` do."""
    count, elements = 0, product(())
    for index, n, stride in zip(indices[::-1], table.shape[::-1], table.strides[::-1], strict=True):
        has_gap = not is_one(n) and stride != elements * table.dtype.itemsize
        if index is not None or has_gap or (count and elements * n > MAX_RAMP):
            break
        count, elements = count + 1, elements * n
    return 0 if is_one(elements) else count


def _widened(x: Array, axes: int) -> Array:
    return subscript(x, [..., *[None] * axes]) if axes else x


def _located(index: Array, extent: Int, stride: Int, is_checked: bool) -> Array:
    script = recording()
    numbers = [script.number(n, INT64, converted) for n in (extent, stride)]
    return script.step(
        _locating(index.dtype, is_checked), [index, *numbers], like(index.form, INT64)
    )[0]


def _loaded(table: int, start: Int, offsets: Sequence[Array], form: Form) -> Array:
    operands: list[Array | int] = [table, recording().number(start, INT64, converted), *offsets]
    return recording().step(_loading(form.dtype, len(offsets)), operands, form)[0]


def _formula(position: int, picks: int) -> dict[int, Step]:
    """The few steps that compute a value from inputs and from far smaller arrays.

    None, unless gathering those costs little beside computing it all, which may be needed anyway.
    """
    script, steps, wanted = recording(), dict[int, Step](), [position]
    nodes, size, large = script.nodes, script.nodes[position].form.elements, set[int]()
    for at in wanted:
        node = nodes[at]
        source = nodes[node.operands[0]] if type(node) is View else node
        if not source.form.dtype.isnative:
            return {}
        if MIN_SPARED * source.form.elements <= size or at in steps:
            continue
        if type(source) is Input:
            large.add(at)
        elif type(node) is Step and len(steps) < MAX_RECOMPUTED:
            steps[at] = node
            wanted += node.operands
        else:
            return {}
    graphs = [x.fragment.graph for x in steps.values()]
    if any(x.has_index or x.tables or len(x.stores) > 1 for x in graphs):
        return {}
    # With no array to gather from, nothing would check the indices.
    pays = 0 < MIN_SPARED * picks * len(large) <= size
    if not pays or (key := (_formula, position)) in script.facts.shared:
        return {}
    script.facts.shared[key] = ()  # a second gather finds it stored
    return steps


def _computed_at(
    formula: dict[int, Step], indices: list[Array], form: Form, is_checked: bool
) -> Array:
    """`log_p[rows, labels]` is the formula of its gathered operands, so `log_p` is never stored.

    The formula's own steps still report the errors of all elements.
    """
    script, shape, picked = recording(), formula[max(formula)].form.shape, dict[int, int]()
    for at in sorted({*formula, *(x for step in formula.values() for x in step.operands)}):
        own = like(form, (node := script.nodes[at]).form.dtype)
        if type(node) in (Number, Host):
            picked[at] = at
        elif step := formula.get(at):
            operands = tuple(picked[x] for x in step.operands)
            picked[at] = script.compute(Step(own, operands, step.fragment, Checks.NONE), own.size)
        else:
            base, start = (node.operands[0], node.window.offset) if type(node) is View else (at, 0)
            rows = index_maps.broadcast(index_maps.identity(shape), node.form.shape)
            _, *strides = index_maps.combine(0, node.form.strides, rows, len(shape))
            offsets = [*map(_located, indices, shape, strides, repeat(is_checked))]
            picked[at] = _loaded(base, start, offsets, own).position
    return script.variable(Array(picked[at], form))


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
    form = dense(x.dtype, shape, order, x.form.on_device)
    picks_elements = {*map(type, parts)} == {Array} and not is_staged
    if picks_elements and (formula := _formula(script.read(x), form.elements)):
        return _computed_at(formula, parts, form, is_checked)
    offsets, after = [], len(whole) - before
    in_ramp = _dense_tail(table.form, axes)
    for axis, index in enumerate(axes[: table.ndim - in_ramp]):
        extent, stride = table.shape[axis], table.form.strides[axis]
        if index is None and not is_one(extent):
            rank = whole.index(axis)
            later = len(whole) - 1 - rank + (len(common) if rank < before else 0)
            steps = counting(0, stride, dense(INT64, (extent,), [0], x.form.on_device))
            offsets.append(_widened(steps, later))
        elif type(index) is Array:
            offsets.append(_located(_widened(index, after), extent, stride, is_checked))
    if in_ramp:
        row = dense(INT64, table.shape[-in_ramp:], range(in_ramp), x.form.on_device)
        offsets.append(script.step(_ramp(x.dtype.itemsize), [], row)[0])
    assert table.window
    return _loaded(script.read_base(table), table.window.offset, offsets, form)


@rule(np.take, "take", inputs=3)
def take(a: object, indices: object, axis: object = None) -> Array:
    x, axis = (ravel(a), 0) if axis is None else (array(a), literal(axis))
    if x.kind is np.memmap or not np.can_cast(array(indices).dtype, np.intp):
        raise Fallback("the table is memory-mapped, or the indices are too wide")
    return gather(x, [*[slice(None)] * range(x.ndim)[axis], indices], is_take=True)

"""Indexing by arrays of integers: steps that find each element's offset, and one that loads it."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from opskit.frontend.arguments import REFUSALS, Args, Keywords
from opskit.fusion import sources
from opskit.fusion.forms import REMEMBERED, Form, form, form_of, fresh_form
from opskit.fusion.session import is_array
from opskit.fusion.steps import Fragment, shared_step
from opskit.fusion.trace import Trace
from opskit.fusion.tracer import Tracer, form_of_operand, is_inert
from opskit.fusion.views import item, raveled, view_of
from opskit.ir.builder import INT64, Builder
from opskit.ir.graph import NoKernelError, code_of
from opskit.runtime.descriptor import address
from opskit.runtime.layouts import axis_order, broadcast_shape, dense_strides
from opskit.runtime.options import current

INTEGERS = {int, *(np.dtype(code).type for code in "bBhHiIlLqQ")}
COST = 1.0  # NumPy's ns for an element that is in the cache
_NUMBER = form_of(np.zeros((), INT64))


@cache
def _locating(dtype: np.dtype) -> Fragment:
    """An index, an extent and a stride give an offset."""
    builder = Builder()
    index = builder.cast(builder.load(0, dtype), INT64)
    extent, stride = (builder.scalar(slot, INT64) for slot in (1, 2))
    builder.store(3, builder.call("locate", INT64, index, extent, stride))
    return Fragment("locate", builder.finish(), ("locate",), COST / 2)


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
    shape = tuple(min(extent, 2) for extent in x.shape)
    strides = dense_strides(shape, axis_order([x.model]), 8)
    return np.ndarray(shape, np.intp, bytes(8 * 2**x.ndim), 0, strides)


@lru_cache(REMEMBERED)
def _layout(table: Form, key: tuple[Any, ...], is_take: bool) -> tuple[Form, list[int]] | None:
    """The result's form, and for each of the table's axes, the result's axes after its own.

    `key` has a form for an array, 0 for an integer, None for a whole axis, and perhaps an ellipsis.
    """
    examples = [_example(x) if type(x) is Form else slice(None) if x is None else x for x in key]
    try:
        example = _example(table)[tuple(examples)]
        common = broadcast_shape(*(x.shape for x in key if type(x) is Form))
    except (IndexError, ValueError):
        return None
    advanced = [at for at, x in enumerate(key) if type(x) is Form or x == 0]
    axes = [x for x in key if x is not ...]
    whole = [axis for axis, x in enumerate(axes) if x is None]
    are_adjacent = advanced[-1] - advanced[0] < len(advanced)
    before = key[: advanced[0]].count(None) if are_adjacent else 0
    extents = [table.shape[axis] for axis in whole]
    shape = (*extents[:before], *common, *extents[before:])
    trailing = {
        axis: len(whole) - 1 - k + len(common) * (k < before) for k, axis in enumerate(whole)
    }
    order = list(range(len(shape)))
    if not (is_take or example.flags.c_contiguous):
        order = axis_order([example])
    result = form(
        table.dtype, shape, dense_strides(shape, order, table.dtype.itemsize), table.on_device
    )
    return result, [trailing.get(axis, len(whole) - before) for axis in range(table.ndim)]


def _split(trace: Trace, shape: tuple[int, ...], key: Sequence[Any]) -> tuple[Any, Any] | None:
    """The slices that go first, and what then indexes their view, as `_layout` takes it."""
    ellipses, left = (
        sum(x is ... for x in key),
        len(shape) - sum(x is not None and x is not ... for x in key),
    )
    if ellipses > 1 or left < 0:
        return None
    basic, rest, extents = list[Any](), list[Any](), iter(shape)
    for x in key:
        if x is ...:
            rest += [None for _ in zip(range(left), extents, strict=False)] or [...]
        elif x is None or (type(x) is slice and is_inert(x)):
            rest.append(None)
            if x is not None:
                next(extents)
        elif type(x) in INTEGERS and -(extent := next(extents)) <= x < extent:
            x = slice(int(x) % extent, int(x) % extent + 1)
            rest.append(0)
        elif (
            is_array(trace, x)
            and (index := form_of_operand(x)).dtype.kind in "iu"
            and next(extents)
        ):
            x = slice(None)
            rest.append(index)
        else:
            return None
        basic.append(x)
    return tuple(basic), (*rest, *[None] * left * (not ellipses))


def _is_surely_small(trace: Trace, table: Form, indices: Sequence[Any]) -> bool:
    """A bound that is quick to find, for the many small lookups in a loop."""
    shapes = {form_of_operand(x).shape for x in indices}
    picked = 1 if len(indices) == table.ndim else table.size // max(1, min(table.shape))
    size = picked * math.prod(map(math.prod, shapes))
    return size < trace.smallest and not (trace.pending or table.on_device)


def gather(trace: Trace, x: Any, key: Sequence[Any], call: Any, is_take: bool = False) -> Any:
    """`x[key]`, which `call(x, *arrays in key)` gives as well. None if it is not recorded."""
    given, indices = form_of_operand(x), [part for part in key if is_array(trace, part)]
    if not indices or _is_surely_small(trace, given, indices) or not given.dtype.isnative:
        return None
    parts = _split(trace, given.shape, key)
    if not parts or any(form_of_operand(index).on_device != given.on_device for index in indices):
        return None
    if current.get().engine == "cuda" and not (given.on_device or given.model.flags.forc):
        return None  # its copy on the GPU would have other strides
    try:
        code_of(given.dtype)
        model = given.model[parts[0]]
    except (NoKernelError, IndexError, *REFUSALS):
        return None
    table = given.like(model)
    found = _layout(table, parts[1], is_take) if model.size else None
    if not found or not trace.is_worth_recording(found[0], [x, *indices]):
        return None
    (result, trailing), arrays = found, iter(indices)
    trace.begin_gather()
    axes = []
    for kind, extent, stride, after in zip(
        (kind for kind in parts[1] if kind is not ...),
        table.shape,
        table.strides,
        trailing,
        strict=True,
    ):
        if type(kind) is Form:
            index = next(arrays)
        elif extent > 1:
            index = sources.arange(trace, (extent,), {"like": x})
        else:
            continue
        axes.append(
            (
                view_of(trace, index, item((..., *[None] * after))) if after else index,
                kind,
                extent,
                stride,
            )
        )
    if any(index is None for index, *_ in axes):
        return None
    offsets = [
        index * stride
        if kind is None and type(index) is np.ndarray
        else _located(trace, index, extent, stride)
        for index, kind, extent, stride in axes
    ]
    start, source = address(model) - address(given.model), x
    if type(x) is Tracer and x.base is not None:
        start, source = start + x.view.offset, x.base
    scalars = None, _NUMBER, *[None] * len(offsets)
    step = shared_step(_loading(result.dtype, len(offsets)), scalars, (result,))
    operands = [source, np.array(start, INT64), *offsets]
    return trace.record_node(step, call, operands, given=[x, *indices])


def _located(trace: Trace, index: Any, extent: int, stride: int) -> Any:
    given = form_of_operand(index)
    scalars, results = (None, _NUMBER, _NUMBER), (fresh_form(INT64, given),)
    step = shared_step(_locating(given.dtype), scalars, results)
    return trace.record_node(step, None, [index, np.array(extent, INT64), np.array(stride, INT64)])


def _indexed(key: Sequence[Any], table: Any, *indices: Any) -> Any:
    arrays = iter(indices)
    return table[tuple(next(arrays) if x is Form else x for x in key)]


def by_subscript(trace: Trace, x: Any, key: Any) -> Any:
    key = key if type(key) is tuple else (key,)
    call = partial(_indexed, [Form if is_array(trace, part) else part for part in key])
    return gather(trace, x, key, call)


def take(trace: Trace, x: Any, args: Args, keywords: Keywords) -> Any:
    """`x.take(*args, **keywords)` with an array of indices and perhaps an axis, or else None."""
    named = dict(zip(("indices", "axis"), args, strict=False)) | keywords
    if len(named) < len(args) + len(keywords) or named.keys() - {"indices", "axis"}:
        return None
    index, axis, ndim = named.get("indices"), named.get("axis"), form_of_operand(x).ndim
    if type(x) is np.memmap:  # whose class the result keeps
        return None
    if not is_array(trace, index) or not np.can_cast(form_of_operand(index).dtype, np.intp):
        return None
    if axis is None:
        x, axis = x if ndim == 1 else view_of(trace, x, raveled), 0
    if x is None or type(axis) is not int or not -ndim <= axis < ndim:
        return None
    key = *[slice(None)] * (axis % ndim), index
    return gather(trace, x, key, partial(np.take, axis=axis), is_take=True)

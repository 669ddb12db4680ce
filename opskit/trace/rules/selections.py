"""Boolean indexing. The length of `x[m]` is known only once the mask is computed.

Until a flush, a selection stands for all of `x`, and its steps report errors only where the mask is
true. So `y[m] = f(y[m])` is elementwise. One that outlives the flush becomes a gather.
"""

from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, as_result
from opskit.backends.cuda.elementwise import copy_to_host
from opskit.backends.nonzero import table_of
from opskit.frontend import formulas
from opskit.frontend.arguments import Fallback, NoGain
from opskit.ir.builder import INT64, Builder, native
from opskit.schedule.forms import broadcast_shape, dense
from opskit.schedule.nodes import Fragment, Input
from opskit.schedule.sizes import Slot
from opskit.trace.recording import recording
from opskit.trace.rules import gathers
from opskit.trace.rules.elementwise import (
    BOOL,
    apply,
    assigned,
    assigned_operand,
    cast,
    store,
    value_form,
)
from opskit.trace.rules.views import reshape
from opskit.trace.symbols import Array, Scalar, Selection, integer
from opskit.trace.table import Rule
from opskit.trace.tree import Site, Tracer

if TYPE_CHECKING:
    from opskit.trace.recorder import Recorder

SAMPLES, MIN_CHOSEN = 512, 8  # with fewer of so many true, NumPy gains by skipping the rest
MAX_ROW = 16  # elements for each of a mask's, which are all read before it is known


def _is_sparse(mask: np.ndarray) -> bool:
    return bool(np.count_nonzero(mask.flat[:: mask.size // SAMPLES | 1]) < MIN_CHOSEN)


def _check(x: Array, mask: Array) -> None:
    script = recording()
    if (
        not mask.ndim
        or mask.shape != x.shape[: mask.ndim]
        or mask.form.on_device != x.form.on_device
    ):
        raise Fallback("the mask does not fit the array")
    if x.dtype.kind not in "biufc":
        raise Fallback(f"a mask is not fused for dtype {x.dtype}")
    if mask.form.on_device or script.setting.min_size == 1:
        return
    if type(script.nodes[script.read(mask)]) is Input:
        if script.fact(_is_sparse, Slot(mask.position)):
            raise NoGain("the mask selects too little to gain")
    elif x.size > MAX_ROW * mask.size and type(script.nodes[script.read_base(x)]) is Input:
        raise NoGain("the mask of long rows is computed first, as it may select few")


def _widened(mask: Array, x: Array) -> Array:
    return mask[(..., *[None] * (x.ndim - mask.ndim))] if mask.ndim < x.ndim else mask


def select(x: Array, mask: Array) -> Selection:
    _check(x, mask)
    script = recording()
    if not x.dtype.isnative:
        raise Fallback("the array is byte-swapped")
    # Ones in place of the others keep the steps that follow on their fast paths.
    values = apply(formulas.CHOOSE, (_widened(mask, x), x, x.dtype.type(1)))
    copy, key = cast(mask, BOOL), script.read(mask)
    sources = script.snapshot(x), script.snapshot(mask)
    return script.variable(Selection(script.add(None), values, copy, key, *sources))


def assign(x: Array, mask: Array, value: Any) -> None:
    """`x[mask] = value`, for a scalar, a row, or a selection by the same mask."""
    script, dtype = recording(), native(x.dtype)
    _check(x, mask)
    if type(value) is Selection:
        if value.key != script.read(mask) or value.values.shape != x.shape:
            raise Fallback("a scatter is not fused")
        if value.values.dtype != dtype:
            if script.setting.raises:  # NumPy assigns, and only then reports the cast
                raise Fallback("a scatter is not fused")
            value = cast(value, dtype)
        new: Array | int = value.values
    elif type(value := assigned_operand(value, dtype)) is Array:  # such as a colour for each row
        row = x.shape[mask.ndim :]
        if value.ndim > len(row) or broadcast_shape(value.shape, row) != row:
            raise Fallback("a scatter is not fused")
        if value.form.on_device != x.form.on_device or not value.ndim:
            raise Fallback("the value is on another device, or has no axes")
        # The cast of a value that no element takes would still be reported.
        if value.dtype.kind not in "biu" and not np.can_cast(value.dtype, dtype):
            raise Fallback("the value is rounded as it is assigned")
        new = value if value.dtype == dtype else cast(value, dtype)
    else:
        new = script.number(value, dtype, assigned)
    mask = _widened(mask, x)
    store(x, script.step(_choosing(dtype), [mask, new, x], value_form(x))[0], mask)


@cache
def _choosing(dtype: np.dtype) -> Fragment:
    builder = Builder()
    operands = builder.load(0, BOOL), builder.load(1, dtype), builder.load(2, dtype)
    builder.store(3, builder.call("where", dtype, *operands))
    return Fragment("where", builder.finish(), (), 0.3)


@cache
def _listing() -> Fragment:
    builder = Builder()
    builder.store(1, builder.nonzero(0))
    return Fragment("nonzero", builder.finish(), (), gathers.COST)


def _record_gather(x: Array, mask: Array, table: Array, count: Scalar) -> Array:
    script, length = recording(), integer(count)
    script.require_work(length * x.size // mask.size)
    form = dense(INT64, (script.extent(length),), [0], x.form.on_device)
    (index,) = script.step(_listing(), [table], form)
    rows = reshape(x, (-1, *x.shape[mask.ndim :])) if mask.ndim > 1 else x
    return gathers.gather(rows, [index], is_checked=False)


_GATHER = Rule("a selection", lambda x, mask, *_: x[mask], _record_gather, min_size=0)
_SITE = Site()


def gathered(recorder: "Recorder", tracer: Tracer, x: Any, mask: Any) -> None:
    """Make `tracer` stand for `x[mask]`, now that both have their values."""
    least = recorder.setting.min_size * mask.size
    if type(mask) is not DeviceArray and np.count_nonzero(mask) * x.size < least:
        tracer.value = x[mask]  # in less time than the table would take
        return
    on_host, count = table_of(copy_to_host(mask))
    table = mask.uploaded(on_host) if type(mask) is DeviceArray else on_host
    result = recorder.step(_SITE, _GATHER, (x, mask, table, count)) if count else None
    if type(result) is Tracer:
        tracer.position, tracer.value, recorder.tracers[-1] = result.position, None, tracer
    elif type(x) is DeviceArray and not count:  # Numba's arrays take no mask
        tracer.value = x.empty((0, *x.shape[mask.ndim :]), x.dtype)
    else:
        tracer.value = result if type(result) is np.ndarray else as_result(x)[as_result(mask)]

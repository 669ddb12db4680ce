"""Boolean indexing. The length of `x[m]` is known only once the mask is computed.

Until something needs it, a selection stands for all of `x`, and its steps report errors only where
the mask is true. So `y[m] = f(y[m])` is elementwise. Otherwise it becomes a gather.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from operator import methodcaller
from typing import Any
from weakref import ref

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.elementwise import copy_to_host
from opskit.backends.nonzero import table_of
from opskit.frontend import formulas
from opskit.frontend.arguments import Args
from opskit.fusion import gathers
from opskit.fusion.call_sites import setting_now
from opskit.fusion.forms import Form, form
from opskit.fusion.steps import Fragment, Operation, Refusal, shared_step
from opskit.fusion.trace import Trace
from opskit.fusion.tracer import ARRAYS, Tracer, form_of_operand, is_inert, real
from opskit.fusion.views import reshaped, view_of
from opskit.ir.builder import INT64, Builder

CHOOSE, CAST = Operation(formulas.CHOOSE), Operation(formulas.CAST)
WORTH_A_PLAN = 2**17  # selected elements; their number is seldom the same twice
MOST_COST = 16  # NumPy's ns for an element of a selection's steps: the mask may be nearly all false
MOST_HELD = 2  # whole arrays that earlier selections may stand for


@dataclass
class Snapshot:
    """An array as it was. Its `copy` is a step, and is dropped if nothing is written meanwhile."""

    copy: Any
    original: Any = None
    version: int | None = None

    def drop_copy(self, trace: Trace) -> None:
        if self.original is not None and self.version == _version(trace, self.original):
            self.copy = self.original


def _version(trace: Trace, x: Any) -> int | None:
    if trace.is_pending(x):
        return (x if x.base is None else x.base).position
    return None if trace.tape.stores else -1


@dataclass
class Selection:
    values: Snapshot
    mask: Snapshot
    key: tuple[object, int]  # equal for equal masks
    cost: float = 0

    def prepare(self, trace: Trace) -> None:
        """The tape is about to run."""
        for snapshot in (self.values, self.mask):
            if snapshot.version is not None:
                snapshot.drop_copy(trace)
            snapshot.original = None

    def resolve(self, trace: Trace, tracer: Tracer) -> None:
        """The tape has run. Make the tracer an ordinary one."""
        tracer.selection = None
        if trace.is_pending(self.values.copy) or trace.is_pending(self.mask.copy):
            return  # they were lost to an exception
        result = _gathered(trace, self.values.copy, self.mask.copy)
        if type(result) is Tracer and result.value is None:
            tracer.position, tracer.form = result.position, result.form
            trace.tape.holders.append(ref(tracer))
        else:
            tracer.value = result.value if type(result) is Tracer else result
            tracer.form = form_of_operand(tracer.value)


@cache
def _listing() -> Fragment:
    builder = Builder()
    builder.store(1, builder.nonzero(0))
    return Fragment("nonzero", builder.finish(), (), gathers.COST)


def _gathered(trace: Trace, x: Any, mask: Any) -> Any:
    """`x[mask]`, for a mask that has its values."""
    if (result := _recorded(trace, x, mask)) is not None:
        return result
    if trace.is_pending(x) or trace.tape.will_write(trace.unwrapped(x)):
        trace.flush()
    return real(x)[real(mask)]


def _recorded(trace: Trace, x: Any, mask: Any) -> Any:
    given, ndim = form_of_operand(x), form_of_operand(mask).ndim
    flat = -1, *given.shape[ndim:]
    if (
        ndim > 1
        and (x := view_of(trace, x, methodcaller("reshape", flat), lambda y: reshaped(y, flat)))
        is None
    ):
        return None
    mask = mask.value if type(mask) is Tracer else mask
    mask = DeviceArray(mask) if type(mask) not in (*ARRAYS, DeviceArray) else mask
    chosen = copy_to_host(mask)
    size = np.count_nonzero(chosen) * given.size // chosen.size
    if not size or not (trace.smallest == 1 or given.on_device or size >= WORTH_A_PLAN):
        return None
    table, count = table_of(chosen)
    result = form(INT64, (count,), (8,), given.on_device)
    operands = [mask.uploaded(table) if given.on_device else table]
    trace.begin_gather()
    step = shared_step(_listing(), (None,), (result,))
    index = trace.record_node(step, np.flatnonzero, operands, given=[mask])
    return gathers.by_subscript(trace, x, index)


def _key(trace: Trace, mask: Any) -> tuple[object, int]:
    position = trace.position_of(trace.unwrapped(mask))
    return trace.tape.identity, trace.tape.first.get(position, position)


def _new(trace: Trace, selection: Selection, is_derived: bool) -> Tracer:
    tracer = trace.new_tracer(is_derived)
    tracer.selection, trace.pending, trace.has_unsettled = selection, True, True
    trace.selections.append(ref(tracer))
    return tracer


def _is_crowded(trace: Trace, given: Form, operands: Args = ()) -> bool:
    """Whether the other selections would take too much memory, as they stand for whole arrays."""

    def is_too_much(tracers: list[Tracer]) -> bool:
        chosen = [x.selection for x in tracers if not any(x is y for y in operands)]
        wholes = (x.values.copy if x.values.version is None else x.values.original for x in chosen)
        forms = {id(x): x.form for x in wholes if trace.is_pending(x)}.values()
        masks = max(0, len({x.key for x in chosen}) - 1) * given.size
        held = masks + sum(x.size * x.dtype.itemsize for x in forms)
        return held > MOST_HELD * given.size * given.dtype.itemsize

    return (
        len(trace.selections) > MOST_HELD
        and is_too_much(trace.live_selections(looks_closely=False))
        and is_too_much(trace.live_selections())
    )


def select(trace: Trace, x: Any, mask: Any) -> Any:
    """`x[mask]` for a boolean array, or None if it is not recorded."""
    given, chosen = form_of_operand(x), form_of_operand(mask)
    fits = chosen.shape == given.shape[: chosen.ndim] and chosen.on_device == given.on_device
    if not (fits and given.dtype.kind in "biufc" and trace.is_worth_recording(given, ())):
        return None
    if chosen.ndim < given.ndim:
        if trace.is_pending(mask) or trace.tape.will_write(trace.unwrapped(mask)):
            trace.flush()
        return _gathered(trace, x, mask)
    if _is_crowded(trace, given):
        trace.flush()
    # Ones in place of the others keep the steps that follow on their fast paths.
    values = trace.record(CHOOSE, (mask, x, given.dtype.type(1)))
    copy = trace.record(CAST, (mask, np.zeros((), bool)))
    if not (trace.is_pending(values) and trace.is_pending(copy) and given.dtype.isnative):
        return None
    key, versions = _key(trace, mask), [_version(trace, y) for y in (x, mask)]
    selection = Selection(Snapshot(values, x, versions[0]), Snapshot(copy, mask, versions[1]), key)
    return _new(trace, selection, values.is_derived)


def is_selection(x: Any) -> bool:
    return type(x) is Tracer and x.selection is not None


def record(trace: Trace, operands: Args, perform: Callable[[Args], Any], in_place: bool) -> Any:
    """An elementwise step on selections of one mask and scalars, or None.

    `perform` records it on arrays, or gives a `Refusal`.
    """
    if not any(map(is_selection, operands)):
        return None
    trace.make_room()
    chosen = [x.selection for x in operands if is_selection(x)]
    are_scalars = (is_inert(x) and type(x) is not tuple for x in operands if not is_selection(x))
    if len({x.key for x in chosen}) != 1 or not all(are_scalars):
        return None
    cost, work = max(x.cost for x in chosen), trace.tape.work
    if cost > MOST_COST or (in_place and not is_selection(operands[0])):
        return None
    if _is_crowded(trace, chosen[0].values.copy.form, operands):
        return None
    if in_place:
        chosen[0].values.original = chosen[0].values.version = None
    trace.mask = chosen[0].mask.copy
    try:
        result = perform(tuple(x.selection.values.copy if is_selection(x) else x for x in operands))
    finally:
        trace.mask = None
    if type(result) is Refusal:
        return None
    if in_place:
        return operands[0]
    cost += max(0, trace.tape.work - work) / result.form.size
    selection = replace(chosen[0], values=Snapshot(result), cost=cost)
    return _new(trace, selection, result.is_derived)


def assign(trace: Trace, x: Any, mask: Any, value: Any) -> bool:
    """Whether `x[mask] = value` is recorded, for a selection by the same mask."""
    given, chosen = form_of_operand(x), form_of_operand(mask)
    if (
        chosen.dtype != bool
        or not chosen.shape == given.shape == value.selection.mask.copy.form.shape
    ):
        return False
    if value.selection.key != _key(trace, mask) or given.dtype.kind not in "biufc":
        return False
    if value.selection.values.copy.form.dtype != given.dtype:
        if trace.errors_raise(setting_now()):  # NumPy assigns, and only then reports the cast
            return False
        model = np.zeros((), given.dtype.newbyteorder("="))
        value = record(trace, (value,), lambda given: trace.record(CAST, (*given, model)), False)
    if not is_selection(value):
        return False
    operands = value.selection.mask.copy, value.selection.values.copy, x
    return type(trace.record(CHOOSE, operands, x)) is not Refusal

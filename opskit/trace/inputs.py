"""Makes a symbol of a real array, under guards on its dtype, rank, layout and memory."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, cast

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.frontend.arguments import Fallback
from opskit.runtime.descriptor import OVERLAP_EFFORT
from opskit.schedule.forms import Form, is_one
from opskit.schedule.nodes import Input
from opskit.schedule.sizes import Int, Script, Size, Slot, hint
from opskit.trace import aliasing
from opskit.trace.recording import IS_BEING_WRITTEN, recording
from opskit.trace.symbols import Array
from opskit.trace.tree import Tracer


def _earlier(value: int) -> Size | None:
    return next((x for x in recording().facts.extents if x.hint == value), None)


def _measure(source: str, value: int) -> Int:
    """An extent or a stride. One that equals an earlier one is taken to go on doing so."""
    script = recording()
    known = value if abs(value) <= 1 else _earlier(value)
    if known is None:
        return script.extent(Size.at(script.define(source, value)))
    script.guard(f"{source} == {script.source(known)}")
    return known


def guard_dtype(script: Script, source: str, dtype: np.dtype) -> int:
    """Equality overlooks metadata, and tells no long from long long."""
    known = script.constant(dtype)
    is_alike = f"type({source}) is type({known}) and {source} == {known}"
    is_alike += f" and {source}.metadata is None"
    return script.guard(
        f"{source} is {known}" + (f" or {is_alike}" if dtype.metadata is None else "")
    )


def _form(x: np.ndarray | DeviceArray, name: str) -> Form:
    script = recording()
    extents = [script.variable_name() for _ in x.shape]
    script.line(f"[{', '.join(extents)}] = {name}.shape")  # which guards the rank
    shape = tuple(map(_measure, extents, x.shape))
    strides: list[Int] = [0] * x.ndim
    step: Int = x.dtype.itemsize
    long_axes = [k for k in range(x.ndim)[::-1] if not is_one(shape[k])]
    for k in sorted(long_axes, key=lambda k: abs(x.strides[k])):
        is_dense = hint(step) == x.strides[k]
        strides[k] = step if is_dense else _measure(f"{name}.strides[{k}]", x.strides[k])
        step = strides[k] * shape[k] if x.strides[k] else step
    if len(long_axes) == x.ndim:
        script.guard(f"{name}.strides == {script.source(tuple(strides))}")
    else:
        for k in long_axes:
            script.guard(f"{name}.strides[{k}] == {script.source(strides[k])}")
    return Form(x.dtype, shape, tuple(strides), type(x) is DeviceArray)


def _owner(x: Slot) -> Slot:
    """The array that NumPy has allocated the memory of an input for."""
    script, key = recording(), (_owner, x.position)
    if key not in script.facts.shared:
        source = f"{x.source} if {x.source}.flags.owndata else {x.source}.base"
        script.facts.shared[key] = (script.define(source, aliasing.numpys_owner(x.hint)),)
    return Slot(*script.facts.shared[key])


def sharing(x: Slot, other: Slot) -> int:
    """`aliasing.sharing` of two inputs. Most have different owners, which is quick to guard."""
    script = recording()
    if not (script.facts.inputs[x.position] and script.facts.inputs[other.position]):
        return script.fact(aliasing.sharing, x, other)
    if aliasing.numpys_owner(x.hint) is aliasing.numpys_owner(other.hint):
        return script.fact(np.may_share_memory, x, other, OVERLAP_EFFORT)
    script.guard(f"{_owner(x).source} is not {_owner(other).source}")
    return 0


def _guard_memory(x: Slot) -> bool:
    """Whether NumPy has allocated it."""
    script, name, is_numpys = recording(), x.source, aliasing.numpys_owner(x.hint) is not None
    is_view = f"type({name}.base) is {script.constant(np.ndarray)} and {name}.base.flags.owndata"
    if is_numpys:
        script.guard(f"{name}.flags.owndata or {is_view}")
    else:
        script.next.borrows |= script.fact(aliasing.is_borrowed, x)
    return is_numpys


def enter(source: str, x: np.ndarray | DeviceArray, guards: Sequence[int] = ()) -> Array:
    """An array whose type and dtype have these guards."""
    script = recording()
    for other in script.inputs():
        if x is other.hint:
            is_held = (
                f"type({source}) is {script.constant(Tracer)} and ({source} := {source}.value)"
            )
            is_same = f"{source} is {other.source} or ({is_held}) is {other.source}"
            script.guard(is_same, guards if other.position < script.start else ())
            return cast(Array, copy(script.facts.symbols[other.position]))
    slot = Slot(script.define(source, x))
    for other in script.inputs():
        if aliasing.are_same(x, other.hint) and script.fact(aliasing.are_same, slot, other):
            return cast(Array, copy(script.facts.symbols[other.position]))
    script.facts.inputs[slot.position] = isinstance(x, np.ndarray) and _guard_memory(slot)
    if any(sharing(slot, Slot(target)) for target in script.facts.stores):
        raise Fallback(IS_BEING_WRITTEN)
    script.nodes[slot.position] = Input(form := _form(x, slot.source), ())
    return script.variable(Array(slot.position, form, type(x)))


def known_array(function: Callable[..., Any], *args: object) -> Array:
    """The array that `function` gives for values that exist. It is called on every run."""
    script = recording()
    x = script.evaluate(function, *args)
    slot = Slot(script.define(script.call(function, *args), x))
    script.guard(f"type({slot.source}) is {script.constant(type(x))}")
    guard_dtype(script, f"{slot.source}.dtype", x.dtype)
    return enter(slot.source, x)

"""Guards the kind of each operand of a step, and gives it a variable in the step's script."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, described
from opskit.backends.cuda.producers import is_on_device
from opskit.schedule.sizes import Script, Symbolic
from opskit.trace.inputs import guard_dtype
from opskit.trace.operands import ARRAYS, NUMBERS, TIMES, is_constant, is_pending, items_of
from opskit.trace.tree import Tracer


class Leaf(Symbolic):
    """An operand, the script's variable for it, and the lines that guard its type and dtype."""

    def __init__(self, name: str, value: Any, guards: Sequence[int] = ()) -> None:
        self.name, self.value, self.guards = name, value, guards

    @property
    def source(self) -> str:
        return self.name

    @property
    def hint(self) -> Any:
        return self.value

    @property
    def exists(self) -> bool:
        """On the host, where NumPy can compute with it."""
        return type(self.value) not in (Tracer, DeviceArray)


def leaves_in(x: object) -> Iterator[Leaf]:
    if type(x) is Leaf:
        yield x
    else:
        for item in items_of(x) or ():
            yield from leaves_in(item)


def unpacked(script: Script, source: str, items: Any, names: Sequence[str] = ()) -> list[Any]:
    """The items, with a `Leaf` for each operand at any depth."""
    names = names or [script.variable_name() for _ in items]
    script.line(f"[{', '.join(names)}] = {source}")
    return [guarded(script, name, x) for name, x in zip(names, items, strict=True)]


def guarded(script: Script, name: str, x: Any) -> Any:
    """A tracer that has its value takes the same edges as that value."""
    tracer = script.constant(Tracer)
    if is_pending(x):
        return Leaf(name, x, [script.guard(f"type({name}) is {tracer} and {name}.value is None")])
    if type(x) is Tracer or type(x) in ARRAYS or isinstance(x, np.generic):
        kind = script.constant(type(x := x.value if type(x) is Tracer else x))
        has_one = f"type({name}) is {tracer} and type({name} := {name}.value) is {kind}"
        line = script.guard(f"type({name}) is {kind} or {has_one}")
    else:
        line = script.guard(f"type({name}) is {script.constant(type(x))}")
    if type(x) is slice:
        return slice(*unpacked(script, f"{name}.start, {name}.stop, {name}.step", items_of(x)))
    if type(x) in (tuple, list):
        script.guard(f"len({name}) == {len(x)}")
        return type(x)(unpacked(script, name, x))
    if not (type(x) in (*ARRAYS, *NUMBERS, *TIMES, DeviceArray) or is_constant(x)):
        script.guard(f"r.on_device and {script.constant(is_on_device)}({name})")
        script.line(f"{name} = {script.constant(described)}({name}, v)")
        x = described(x, script.values)
    if type(x) in ARRAYS:
        return Leaf(name, x, [line, guard_dtype(script, f"{name}.dtype", x.dtype)])
    if type(x) in (*TIMES, DeviceArray):
        guard_dtype(script, f"{name}.dtype", x.dtype)
    return Leaf(name, x)

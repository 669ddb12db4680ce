"""From a ufunc call whose loop is known to a graph, a plan and its execution."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opskit.compiler.builder import HALF, Builder, find_kernel, loop_of
from opskit.compiler.graph import Graph, Value
from opskit.compiler.recipes import RECIPES
from opskit.frontend import policy
from opskit.frontend.arguments import Arguments
from opskit.frontend.replay import Replay, can_replay
from opskit.frontend.reports import report
from opskit.plans.choice import plan_for
from opskit.plans.elementwise import Operands
from opskit.plans.error_state import watches_underflow
from opskit.plans.operands import DeviceArray
from opskit.plans.options import Options

REPEATS_BEFORE_REPLAY = 50
CAST_BEFOREHAND = 8192  # NumPy casts a vector up to this length before its loop; so do we


class Input(NamedTuple):
    dtype: np.dtype
    is_scalar: bool


def _hides_casts(name: str, loop: tuple[np.dtype, ...], count: int) -> bool:
    """NumPy's float loops that cannot fault, such as `maximum`, clear the flags as they end."""
    return (
        loop[0].kind in "fc" and not find_kernel(name, loop_of(loop[:count], loop[count:])).faults
    )


@lru_cache(4096)
def call_graph(
    name: str,
    loop: tuple[np.dtype, ...],
    inputs: tuple[Input, ...],
    outputs: tuple[np.dtype, ...],
    masked: bool,
    underflow: bool,
) -> Graph:
    """The slots are the inputs, the outputs and then the mask."""
    builder, count = Builder(), len(inputs)
    mask = builder.load(count + len(outputs), np.dtype(bool)) if masked else None
    builder.mask = mask if masked and _hides_casts(name, loop, count) else None
    operands = [
        builder.cast((builder.scalar if is_scalar else builder.load)(slot, dtype), loop[slot])
        for slot, (dtype, is_scalar) in enumerate(inputs)
    ]
    # NumPy casts the inputs whatever the mask says, and with them what the outputs held before.
    for slot, dtype in enumerate(outputs, count):
        if masked and not builder.mask and dtype != loop[slot]:
            builder.cast(builder.load(slot, dtype), loop[slot])  # for its faults alone
    builder.mask = mask
    if name in RECIPES:
        results: Sequence[Value] = [RECIPES[name].build(builder, operands, loop[-1])]
    else:
        results = builder.apply(name, operands, loop[count:])
    for slot, (result, dtype) in enumerate(zip(results, outputs, strict=True), count):
        value = builder.cast(result, dtype)
        if builder.mask:
            value = builder.call(
                "where", value.dtype, builder.mask, value, builder.load(slot, dtype)
            )
        builder.store(slot, value)
    return builder.finish(underflow)


def _with_outputs(graph: Graph, dtypes: Mapping[int, np.dtype]) -> Graph:
    """A graph is shared by equal dtypes, such as long and long long, or two with other metadata."""
    if all(graph.outputs[slot] is dtype for slot, dtype in dtypes.items()):
        return graph
    stores = ((slot, x._replace(dtype=dtypes.get(slot, x.dtype))) for slot, x in graph.stores)
    return replace(graph, stores=tuple(stores))


def _conversion(operand: Any, dtype: np.dtype) -> np.dtype | None:
    """The dtype that an input is converted to before the launch, if any."""
    if type(operand) is DeviceArray:
        return None
    if type(operand) is not np.ndarray or operand.ndim == 0:
        return dtype
    is_short = operand.ndim == 1 and operand.size <= CAST_BEFOREHAND
    return (
        dtype if is_short and operand.dtype != dtype and np.can_cast(operand.dtype, dtype) else None
    )


class Route:
    """A call's way to a kernel. It serves again for operands that differ only in their values."""

    def __init__(
        self, name: str, loop: tuple[np.dtype, ...], arguments: Arguments, options: Options
    ) -> None:
        inputs, count = arguments.inputs, len(arguments.inputs)
        self.name, self.loop = name, loop_of(loop[:count], loop[count:])
        kernel = RECIPES.get(name) or find_kernel(name, self.loop)
        self.steps = RECIPES[name].steps if name in RECIPES else (name,)
        self._zero_division = options.zero_division
        if kernel.shortcuts and np.ndim(inputs[-1]) == 0:
            last = inputs[-1].item() if type(inputs[-1]) is DeviceArray else inputs[-1]
            with np.errstate(all="ignore"):
                shortcut = kernel.shortcuts.get(np.asarray(last, loop[count - 1]).item())
            if shortcut and (last is inputs[-1] or type(inputs[0]) is DeviceArray):
                name, loop, inputs = shortcut, loop[: count - 1] + loop[count:], inputs[:-1]
                kernel = find_kernel(name, loop_of(loop[: count - 1], loop[count - 1 :]))
        conversions = list(map(_conversion, inputs, loop))
        self.conversions = [pair for pair in enumerate(conversions) if pair[1] is not None]
        self._count, self._results = len(inputs), slice(len(inputs), len(loop))
        # Scalars alone are read as arrays, which spares a kernel of their own.
        has_array = any(np.ndim(x) for x in inputs)
        described = tuple(
            Input(x.dtype if dtype is None else dtype, has_array and np.ndim(x) == 0)
            for x, dtype in zip(inputs, conversions, strict=True)
        )
        outputs = tuple(
            dtype if out is None else out.dtype
            for out, dtype in zip(arguments.outputs, loop[len(inputs) :], strict=True)
        )
        casts = zip(
            [x.dtype for x in described] + [*loop[len(inputs) :]],
            loop[: len(inputs)] + outputs,
            strict=True,
        )
        masked = arguments.where is not None
        read_back = zip(outputs, loop[len(inputs) :], strict=True) if masked else ()
        self.discards_imaginary = any(
            old.kind == "c" and new.kind in "iuf"
            for old, new in (*casts, *read_back, *[loop[:2]] * (name == "astype"))
        )
        graph = call_graph(name, loop, described, outputs, masked, watches_underflow())
        fresh = [slot for slot, out in enumerate(arguments.outputs, self._count) if out is None]
        self.graph = _with_outputs(graph, {slot: loop[slot] for slot in fresh})
        widens = HALF in loop and not kernel.raw_halves
        scalars = {slot for slot, x in enumerate(described) if x.is_scalar}
        moved = [dtype for slot, dtype in enumerate(loop) if slot not in scalars]
        self.cost = policy.element_cost((kernel.cost or 0) + widens * policy.HALF_COST, moved)
        is_cast = name in RECIPES or [x.dtype for x in described] + [*outputs] != [*loop]
        self.only_moves_memory = not (kernel.cost or widens or is_cast or masked)
        with np.errstate(all="ignore"):  # an overflowing scalar warns when the call runs
            operands = self.operands(arguments.inputs, arguments.outputs, arguments.where)
        self.plan = plan_for(self.graph, operands, options, self.cost, arguments.order)
        self._repeats = self._last_size = 0
        self._replay: Replay | None = None

    def replay_after(
        self, inputs: tuple[Any, ...], operands: Operands, fresh: bool, options: Options
    ) -> Replay | None:
        """Note that this route has served again; for a size that recurs, there is a shorter way."""
        size = operands[-1].size
        self._repeats, self._last_size = self._repeats + 1 if size == self._last_size else 1, size
        if self._repeats == REPEATS_BEFORE_REPLAY and can_replay(self.plan, inputs, operands):
            self._replay = Replay(self.name, self.plan, inputs, operands, fresh, options)
        return self._replay

    def operands(self, inputs: Any, outputs: Any, where: np.ndarray | None = None) -> Operands:
        operands = [*inputs[: self._count], *outputs]
        for slot, dtype in self.conversions:
            operands[slot] = np.asarray(operands[slot], dtype)
        return operands if where is None else [*operands, where]

    def run(self, operands: Operands) -> list[np.ndarray]:
        faults = self.plan.run(operands)
        if faults:
            for name, bits in zip(self.steps, faults, strict=False):
                report(name, bits, self._zero_division)
        return operands[self._results]

"""From a ufunc call whose loop is known to a plan and its execution."""

from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.planning import plan_for
from opskit.frontend import policy
from opskit.frontend.arguments import Arguments
from opskit.frontend.call_graph import Input, Loop, call_graph, with_outputs
from opskit.frontend.replay import Replay, can_replay
from opskit.frontend.reports import report
from opskit.ir.builder import HALF, find_kernel, loop_of
from opskit.ir.decompositions import DECOMPOSITIONS
from opskit.runtime.elementwise import Operands
from opskit.runtime.error_state import watches_underflow
from opskit.runtime.options import Options

REPEATS_BEFORE_REPLAY = 50
CAST_BEFOREHAND = 8192  # NumPy casts a vector up to this length before its loop; so do we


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


def _kernel_of(name: str, loop: Loop, count: int) -> Any:
    return DECOMPOSITIONS.get(name) or find_kernel(name, loop_of(loop[:count], loop[count:]))


def _after_shortcut(name: str, loop: Loop, inputs: list[Any]) -> tuple[str, Loop, list[Any]]:
    """The call that NumPy makes instead, such as a square for a power by 2."""
    count = len(inputs)
    shortcuts = _kernel_of(name, loop, count).shortcuts
    if shortcuts and np.ndim(inputs[-1]) == 0:
        last = inputs[-1].item() if type(inputs[-1]) is DeviceArray else inputs[-1]
        with np.errstate(all="ignore"):
            shortcut = shortcuts.get(np.asarray(last, loop[count - 1]).item())
        if shortcut and (last is inputs[-1] or type(inputs[0]) is DeviceArray):
            return shortcut, loop[: count - 1] + loop[count:], inputs[:-1]
    return name, loop, inputs


def _discards_imaginary(name: str, loop: Loop, given: Loop, count: int, masked: bool) -> bool:
    """`given` has the dtypes of the `count` inputs and then of the outputs."""
    inward = list(zip(given, loop, strict=True))
    casts = inward if masked else inward[:count]  # under a mask the outputs are read as well
    casts = casts + [(new, old) for old, new in inward[count:]]
    casts += [(loop[0], loop[1])] * (name == "astype")
    return any(old.kind == "c" and new.kind in "iuf" for old, new in casts)


class Route:
    """A call's way to a kernel. It serves again for any call with the same key."""

    def __init__(self, name: str, loop: Loop, arguments: Arguments, options: Options) -> None:
        count, masked = len(arguments.inputs), arguments.where is not None
        self.name, self.loop = name, loop_of(loop[:count], loop[count:])
        self.steps = DECOMPOSITIONS[name].steps if name in DECOMPOSITIONS else (name,)
        self._zero_division = options.zero_division
        name, loop, inputs = _after_shortcut(name, loop, arguments.inputs)
        self._count = count = len(inputs)
        self._results = slice(count, len(loop))

        conversions = list(map(_conversion, inputs, loop))
        self.conversions = [pair for pair in enumerate(conversions) if pair[1] is not None]
        # Scalars alone are read as arrays, which spares a kernel of their own.
        has_array = any(np.ndim(x) for x in inputs)
        described = tuple(
            Input(x.dtype if dtype is None else dtype, has_array and np.ndim(x) == 0)
            for x, dtype in zip(inputs, conversions, strict=True)
        )
        outs = dict(enumerate(arguments.outputs, count))
        outputs = tuple(loop[slot] if out is None else out.dtype for slot, out in outs.items())
        graph = call_graph(name, loop, described, outputs, masked, watches_underflow())
        self.graph = with_outputs(graph, {s: loop[s] for s, out in outs.items() if out is None})
        given = (*(x.dtype for x in described), *outputs)
        self.discards_imaginary = _discards_imaginary(name, loop, given, count, masked)

        kernel = _kernel_of(name, loop, count)
        computing = (kernel.cost or 0) + (HALF in loop and not kernel.raw_halves) * policy.HALF_COST
        moved = [dtype for slot, dtype in enumerate(loop) if slot not in graph.scalars]
        self.cost = policy.element_cost(computing, moved)
        self.only_moves_memory = not (
            computing or masked or name in DECOMPOSITIONS or given != loop
        )
        with np.errstate(all="ignore"):  # an overflowing scalar warns when the call runs
            operands = self.operands(arguments.inputs, arguments.outputs, arguments.where)
        self.plan = plan_for(self.graph, operands, options, self.cost, arguments.order)
        self._repeats = self._last_size = 0
        self.replay: Replay | None = None

    def note_repeat(
        self,
        ufunc: np.ufunc,
        given: tuple[Any, ...],
        keywords: dict[str, Any],
        operands: Operands,
        options: Options,
    ) -> None:
        """This route has served again. For a size that recurs, there is a shorter way."""
        size = operands[self._count].size
        self._repeats, self._last_size = self._repeats + 1 if size == self._last_size else 1, size
        if self._repeats == REPEATS_BEFORE_REPLAY and can_replay(
            self.plan, given, keywords, operands, dict(self.conversions)
        ):
            self.replay = Replay(ufunc, self.plan, given, keywords, operands, options)

    def operands(self, inputs: Any, outputs: Any, where: np.ndarray | None = None) -> Operands:
        operands = [*inputs[: self._count], *outputs]
        for slot, dtype in self.conversions:
            operands[slot] = np.asarray(operands[slot], dtype)
        return operands if where is None else [*operands, where]

    def run(self, operands: Operands) -> list[np.ndarray]:
        errors = self.plan.run(operands)
        if errors:
            for name, bits in zip(self.steps, errors, strict=False):
                report(name, bits, self._zero_division)
        return operands[self._results]

"""From a call of `reduce` to a graph, a plan and its execution."""

import functools
import operator

import numpy as np

from opskit.compiler.builder import Builder
from opskit.frontend.options import Options
from opskit.frontend.plan import Operands
from opskit.frontend.reduce import Call
from opskit.frontend.reduction_plan import ReductionPlan, neutral_value
from opskit.frontend.reports import report, warn, watches_underflow

ARRAY, OUT, WHERE = range(3)


def _operands(call: Call) -> Operands:
    return [call.array, call.out] if call.where is None else [call.array, call.out, call.where]


class ReductionRoute:
    """A reduction's way to a kernel. It serves again for arrays that differ only in values."""

    def __init__(self, name: str, call: Call, options: Options, cost: float) -> None:
        self.name, self.dtype, builder = name, call.dtype, Builder()
        value = builder.load(ARRAY, call.array.dtype)
        mask = None if call.where is None else builder.load(WHERE, np.dtype(bool))
        builder.store(OUT, builder.cast(value, call.dtype))
        graph, operands = builder.finish(watches_underflow()), _operands(call)
        self.plan = ReductionPlan(
            graph, name, operands, call.axes, options, cost, keepdims=call.keepdims, mask=mask
        )
        casts = (call.array.dtype, call.dtype), (call.dtype, getattr(call.out, "dtype", call.dtype))
        self._discards_imaginary = any(old.kind == "c" and new.kind in "iuf" for old, new in casts)

    def run(self, call: Call) -> np.ndarray:
        operands, initial = _operands(call), None
        if call.initial is None:
            initial = neutral_value(self.name, self.dtype)
        elif call.initial is not ...:
            initial = np.empty((), self.dtype)
            initial[()] = call.initial
        if self._discards_imaginary:
            warn(
                "Casting complex values to real discards the imaginary part",
                np.exceptions.ComplexWarning,
            )
        if faults := self.plan.run(operands, initial):
            report("reduce", functools.reduce(operator.or_, faults), "numpy")
        return operands[OUT]

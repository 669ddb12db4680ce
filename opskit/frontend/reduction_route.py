"""From a call of `reduce` to a graph, a plan and its execution."""

import functools
import operator
from typing import Any

import numpy as np

from opskit.backends.planning import reduction_plan_for
from opskit.frontend.reduction_arguments import Call
from opskit.frontend.reports import report, warn_of_imaginary_part
from opskit.ir.builder import Builder
from opskit.runtime.elementwise import Operands
from opskit.runtime.error_state import watches_underflow
from opskit.runtime.options import Options
from opskit.runtime.reduction import neutral_value

ARRAY, OUT, WHERE = range(3)


def _operands(array: Any, out: Any, where: Any) -> Operands:
    return [array, out] if where is None else [array, out, where]


class ReductionRoute:
    """A reduction's way to a kernel. It serves again for arrays that differ only in values."""

    def __init__(self, name: str, call: Call, options: Options, cost: float) -> None:
        self.name, self.dtype, builder = name, call.dtype, Builder()
        value = builder.load(ARRAY, call.array.dtype)
        mask = None if call.where is None else builder.load(WHERE, np.dtype(bool))
        builder.store(OUT, builder.cast(value, call.dtype)._replace(dtype=call.dtype))
        graph, operands = builder.finish(watches_underflow()), _operands(*call[:3])
        self.plan = reduction_plan_for(
            graph, name, operands, call.axes, options, cost, keepdims=call.keepdims, mask=mask
        )
        casts = (call.array.dtype, call.dtype), (call.dtype, getattr(call.out, "dtype", call.dtype))
        self._discards_imaginary = any(old.kind == "c" and new.kind in "iuf" for old, new in casts)

    def run(self, array: Any, out: Any = None, where: Any = None, initial: Any = ...) -> Any:
        operands, start = _operands(array, out, where), None
        if initial is None:
            start = neutral_value(self.name, self.dtype)
        elif initial is not ...:
            start = np.empty((), self.dtype)
            start[()] = initial
        if self._discards_imaginary:
            warn_of_imaginary_part()
        if errors := self.plan.run(operands, start):
            report("reduce", functools.reduce(operator.or_, errors), "numpy")
        return operands[OUT]

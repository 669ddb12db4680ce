"""Inexact functions of a few elements. They need opskit's bits, but would not repay a launch."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy import ndarray

from opskit.backends.cpu.elementwise import warn_of_missing_fma
from opskit.backends.cpu.ufunc_loop import noted, ufunc_loop
from opskit.frontend.calls import plan_call
from opskit.frontend.operators import Operator
from opskit.frontend.reports import report
from opskit.internals.numpy_internals import new_ufunc
from opskit.runtime.options import DEFAULTS, current

MAX_ELEMENTS = 256  # a scalar loop loses 5 to 10 ns on each, and spares 2.5 us of Python


def for_short_calls(operator: Operator) -> Callable[..., Any]:
    """What answers as `operator` does, by way of a real ufunc if the one operand is short."""
    if operator.nargs != 2 or not operator._record.is_transcendental:
        return operator

    @cache
    def ufunc_for(code: str) -> np.ufunc:
        with np.errstate(under="warn"):  # so that the graph looks for it
            graph = plan_call(
                operator, (np.ones(2, code),), {}, DEFAULTS._replace(engine="serial")
            ).graph
        warn_of_missing_fma(graph)
        dtypes = np.dtype(code), *graph.outputs.values()
        return new_ufunc(operator.__name__, (1, 1), (dtypes,), *ufunc_loop(graph), None, False)

    def call(x: Any, /, *rest: object, **keywords: object) -> Any:
        is_short = type(x) is ndarray and x.size <= MAX_ELEMENTS and x.dtype.char in "fd"
        if rest or keywords or not is_short or current.get().engine != "auto":
            return operator(x, *rest, **keywords)
        ufunc, noted.flags = ufunc_for(x.dtype.char), 0
        result = ufunc(x)
        if noted.flags:
            report(operator._record.name, noted.flags, "numpy")
        return result

    return call

"""Inexact functions of a few elements. They need opskit's bits, but would not repay a launch."""

from collections.abc import Callable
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

    options_now, ufuncs = current.get, dict[np.dtype, np.ufunc]()

    def call(x: Any, /, *rest: object, **keywords: object) -> Any:
        if rest or keywords or type(x) is not ndarray or x.size > MAX_ELEMENTS:
            return operator(x, *rest, **keywords)
        if not (ufunc := ufuncs.get(x.dtype)) and x.dtype.char in "fd":
            ufunc = ufuncs[x.dtype] = _ufunc(operator, x.dtype.char)
        if not ufunc or options_now().engine != "auto":
            return operator(x)
        noted.flags = 0
        result = ufunc(x)
        if noted.flags:
            report(operator._record.name, noted.flags, "numpy")
        return result

    return call


def _ufunc(operator: Operator, code: str) -> np.ufunc:
    with np.errstate(under="warn"):  # so that the graph looks for it
        call = plan_call(operator, (np.ones(2, code),), {}, DEFAULTS._replace(engine="serial"))
    warn_of_missing_fma(call.graph)
    dtypes = np.dtype(code), *call.graph.outputs.values()
    return new_ufunc(operator.__name__, (1, 1), (dtypes,), *ufunc_loop(call.graph), None, False)

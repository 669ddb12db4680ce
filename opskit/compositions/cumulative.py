"""Running sums and products. Each is a kernel of its own, after the steps that feed it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, as_operand
from opskit.backends.cuda.producers import is_on_device
from opskit.compositions.registry import Counterpart
from opskit.frontend import accumulate, formulas
from opskit.frontend.arguments import with_array_first
from opskit.frontend.explain import Explanation, explain_call, explain_plan
from opskit.frontend.fallback import fall_back
from opskit.frontend.operators import operator_of
from opskit.runtime.layouts import layout_of
from opskit.trace.operands import ARRAYS
from opskit.trace.rules.unfused import has_own_kernel

_NO_KERNEL = "accumulate has no kernel that gains for this call"


def _flat(a: Any) -> Any:
    if not layout_of(a := as_operand(a)).flags.c_contiguous:
        if type(a) is not DeviceArray:
            return a.ravel()
        a = DeviceArray(formulas.CAST(a, np.zeros((), a.dtype)[()], order="C"))
    return a.rearranged(np.ravel) if type(a) is DeviceArray else a.ravel()


class Running(Counterpart):
    """A NaN counts as `for_nan`, if that is given."""

    def __init__(self, name: str, ufunc: np.ufunc, for_nan: int | None = None) -> None:
        super().__init__(getattr(np, name))
        self._operator, self._for_nan = operator_of(ufunc), for_nan
        has_own_kernel(self, self.reference, *([name] if for_nan is None else []), inputs=3)

    def prepare(
        self, a: Any = None, axis: Any = None, dtype: Any = None, out: Any = None, **unknown: Any
    ) -> tuple[accumulate.AccumulateCall, Callable[[], Any]] | None:
        if unknown or not (type(a) in (*ARRAYS, list, tuple, range) or is_on_device(a)):
            return None
        keywords = {"axis": 0 if axis is None else axis, "dtype": dtype, "out": out}
        array = _flat(a) if axis is None else a
        return accumulate.prepare(self._operator, (array,), keywords, self._for_nan)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        prepared = self.prepare(*(args := with_array_first(args)), **keywords)
        return prepared[1]() if prepared else fall_back(self.reference, args, keywords, _NO_KERNEL)


@explain_call.register(Running)
def _explain(function: Running, /, *args: Any, **keywords: Any) -> Explanation:
    if not (prepared := function.prepare(*args, **keywords)):
        return Explanation("numpy", _NO_KERNEL)
    return explain_plan(prepared[0].plan, prepared[0].label)


cumsum, nancumsum = Running("cumsum", np.add), Running("nancumsum", np.add, 0)
cumprod, nancumprod = Running("cumprod", np.multiply), Running("nancumprod", np.multiply, 1)

"""Running sums and products. Each is a kernel of its own, after the steps that feed it."""

from typing import Any, NamedTuple

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, as_operand
from opskit.compositions.common import add, multiply
from opskit.compositions.parameters import (
    Anything,
    Array,
    Dtype,
    Integer,
    OptionalAxis,
    Out,
    Summable,
)
from opskit.frontend import accumulate, formulas
from opskit.frontend.arguments import Fallback
from opskit.frontend.explain import Explanation, explain_plan
from opskit.frontend.operators import Operator
from opskit.fusion.composition import composition, untraced
from opskit.fusion.evaluation import Access
from opskit.fusion.trace import running
from opskit.fusion.tracer import real
from opskit.runtime.layouts import layout_of


class _Kernel(NamedTuple):
    """What an observer is told of."""

    plan: Any
    label: str

    @property
    def size(self) -> int:
        return int(self.plan.size)

    def explain(self) -> Explanation:
        return explain_plan(self.plan, self.label)


def _flat(a: Any) -> Any:
    if not layout_of(a := as_operand(a)).flags.c_contiguous:
        if type(a) is not DeviceArray:
            return a.ravel()
        a = DeviceArray(formulas.CAST(a, np.zeros((), a.dtype)[()], order="C"))
    return a.rearranged(np.ravel) if type(a) is DeviceArray else a.ravel()


@untraced
def _accumulated(ufunc: Operator, a: Any, axis: Any, dtype: Any, out: Any, for_nan: Any) -> Any:
    trace, keywords = running.trace, {"axis": axis or 0, "dtype": dtype}
    is_derived = trace.observer and trace.observer.is_derived(a)
    trace.flush()

    def run() -> Any:
        array = real(a) if axis is not None else _flat(real(a))
        prepared = accumulate.prepare(ufunc, (array,), keywords | {"out": real(out)}, for_nan)
        if not prepared:
            raise Fallback(f"{ufunc.__name__}.accumulate has no kernel that gains for this call")
        call, result = prepared[0], prepared[1]()
        if observer := trace.observer:
            observer.on_step(call.plan.size)
            observer.on_kernels([_Kernel(call.plan, call.label)])
            if is_derived:
                observer.mark_derived(result)
        return result

    trace.activity += 1
    return trace.evaluate(run, (), {}, Access.WRITE, is_native=False)


@composition(None)
def ufunc_accumulate(
    ufunc: Anything, array: Array, axis: Integer = 0, dtype: Dtype = None, out: Out = None
) -> Any:
    """`ufunc.accumulate`."""
    return _accumulated(ufunc, array, axis, dtype, out, None)


@composition()
def cumsum(a: Summable, axis: OptionalAxis, dtype: Dtype, out: Out) -> Any:
    return _accumulated(add, a, axis, dtype, out, None)


@composition()
def cumprod(a: Array, axis: OptionalAxis, dtype: Dtype, out: Out) -> Any:
    return _accumulated(multiply, a, axis, dtype, out, None)


@composition()
def nancumsum(a: Summable, axis: OptionalAxis, dtype: Dtype, out: Out) -> Any:
    return _accumulated(add, a, axis, dtype, out, 0)


@composition()
def nancumprod(a: Array, axis: OptionalAxis, dtype: Dtype, out: Out) -> Any:
    return _accumulated(multiply, a, axis, dtype, out, 1)

"""From a call of `accumulate` to a plan, and from there to NumPy's result."""

from functools import partial
from operator import index
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opskit.backends.cuda.arrays import DeviceArray, device_arrays
from opskit.backends.cuda.producers import NotOnGpuError
from opskit.backends.planning import accumulation_plan_for, plan_for
from opskit.frontend import methods, policy
from opskit.frontend.arguments import REFUSALS, Args, Fallback, Keywords, with_array_first
from opskit.frontend.fallback import plan_once, planning
from opskit.frontend.reduction_arguments import unwrap_reduction
from opskit.frontend.reports import report
from opskit.frontend.wrapping import wrap_reduction
from opskit.ir.accumulation import accumulation_of
from opskit.runtime.descriptor import address
from opskit.runtime.error_state import watches_underflow
from opskit.runtime.layouts import axis_order, dense_strides, layout_of, layout_view
from opskit.runtime.options import Options, current
from opskit.runtime.plan_cache import key_of

if TYPE_CHECKING:
    from opskit.frontend.operators import Operator

COST = 1.5  # NumPy's ns for an element: each step waits for the last one's store


def _parameters(array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> tuple[Any, ...]:
    if type(out) is tuple and len(out) == 1:
        (out,) = out
    if out is ...:
        raise TypeError("out=... is not an array")
    return array, out, {"axis": axis, "dtype": dtype}


class AccumulateCall:
    """An accumulation's plan. It runs any call with the same key.

    The kernel reads and writes dense memory. Any other array is first copied into the result, and
    accumulated there.
    """

    fewest_threads = 1

    def __init__(
        self, name: str, array: Any, axis: int, dtype: np.dtype, for_nan: Any, options: Options
    ) -> None:
        given, underflow = layout_of(array), watches_underflow()
        self.label, self._options, order = (
            f"{name}.accumulate {dtype}",
            options,
            axis_order([given]),
        )
        self._layout = given.shape, dtype, dense_strides(given.shape, order, dtype.itemsize)
        result = layout_view(dtype.itemsize, given.shape, dtype.str, self._layout[2], False)
        views = [given.transpose(order), result.view(dtype).transpose(order)]
        accumulation = accumulation_of(name, given.dtype, dtype, for_nan, underflow)
        self._gather = None
        if not (views[0].flags.c_contiguous and given.dtype.isnative):
            self._gather = accumulation.terms
            accumulation, views[0] = accumulation_of(name, dtype, dtype, None, underflow), views[1]
        self.plan = accumulation_plan_for(accumulation, views, order.index(axis), options, COST)

    def _takes_results(self, out: Any, array: Any) -> bool:
        to, source = layout_of(out), layout_of(array)
        is_same = address(to) == address(source) and to.strides == source.strides
        is_apart = (is_same and to.dtype == source.dtype) or not np.may_share_memory(to, source)
        return is_apart and (to.shape, to.dtype, to.strides) == self._layout

    def run(self, array: Any, out: Any) -> Any:
        shape, dtype, strides = self._layout
        if out is not None and self._takes_results(out, array):
            result = out
        elif type(array) is DeviceArray:
            result = array.empty(shape, dtype, strides)
        else:
            result = np.ndarray(shape, dtype, None, 0, strides)
        errors = b""
        if self._gather:
            errors, array = self._copy(self._gather, array, result), result
        errors += self.plan.run([array, result])
        if out is not None and result is not out:
            casting = accumulation_of("add", dtype, dtype, None, False).terms
            errors += self._copy(casting, result, out)
        if any(errors):
            report("accumulate", int(np.bitwise_or.reduce(list(errors))), "numpy")
        return result if out is None else out

    def _copy(self, graph: Any, source: Any, target: Any) -> bytes:
        return plan_for(graph, [source, target], self._options, COST).run([source, target])


def plan_accumulate(
    operator: "Operator", args: Args, keywords: Keywords, options: Options, for_nan: Any = None
) -> AccumulateCall:
    """Raises Fallback if no kernel is to run."""
    name = operator.__name__
    with planning(methods.method_of(operator, "accumulate"), args, keywords, options) as options:
        if not operator._record.neutral or operator._record.variant:
            raise Fallback(f"there is no kernel for {name}.accumulate")
        given, target, settings = _parameters(*args, **keywords)
        array, out, _ = unwrap_reduction(given, target, True)
        if isinstance(settings["axis"], bool | np.bool):
            raise TypeError("the axis is a bool")
        if settings["axis"] is None or type(settings["axis"]) is tuple or not array.size:
            raise Fallback("the axis is no integer, or the array is empty")
        axis = normalize_axis_index(index(settings["axis"]), array.ndim)
        signature = (
            {} if settings["dtype"] is None else {"signature": (settings["dtype"], None, None)}
        )
        dtypes = getattr(out, "dtype", None), array.dtype, None
        dtype, *others = operator._resolve(dtypes, casting="unsafe", reduction=True, **signature)
        if out is not None:
            if out.shape != array.shape or not layout_of(out).flags.writeable:
                raise ValueError("the output is read-only, or has another shape")
            if len(device_arrays([array, out])) == 1:
                raise NotOnGpuError("host and device arrays are mixed: move both to one place")
        if set(others) != {dtype} or (out is not None and out.dtype.type is not dtype.type):
            raise Fallback("there is no kernel that casts the running values")
        if "c" in (array.dtype.kind, dtype.kind) and (name, dtype.kind) != ("add", "c"):
            raise Fallback("of complex numbers, only sums have NumPy's bits in a kernel")
        make = partial(AccumulateCall, name, array, axis, dtype, for_nan, options)
        return policy.kernel_call(make, (dtype, array.dtype), array.size, options.engine == "auto")


def prepare(
    operator: "Operator", args: Args, keywords: Keywords, for_nan: Any = None
) -> tuple[AccumulateCall, Any] | None:
    """The call and what runs it, or None if it falls back to NumPy."""
    options = current.get()
    try:
        given, target, settings = _parameters(*args, **keywords)
        array, out, _ = unwrap_reduction(given, target, True)
    except NotOnGpuError:
        raise
    except (Fallback, *REFUSALS):
        return None
    subject = operator, "accumulate", for_nan, out is None or layout_of(out).flags.writeable
    key = key_of(subject, options, (array, out), settings)
    request = operator, (array,), settings | {"out": out}, options, for_nan
    call = operator._plans.get(key) or plan_once(key, plan_accumulate, *request)
    if type(call) is not AccumulateCall:
        return None
    return call, lambda: wrap_reduction(given, target, call.run(array, out))


def accumulate(operator: "Operator", args: Args, keywords: Keywords) -> Any:
    prepared = prepare(operator, args := with_array_first(args), keywords)
    return prepared[1]() if prepared else methods.in_order(operator, "accumulate", args, keywords)

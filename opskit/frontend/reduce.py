"""From a call of `reduce` to a graph and a plan, and from there to NumPy's result."""

import functools
import math
from operator import or_
from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.backends.cuda.producers import NotOnGpuError
from opskit.backends.planning import reduction_plan_for
from opskit.frontend import methods, policy
from opskit.frontend.arguments import REFUSALS, Args, Fallback, Keywords
from opskit.frontend.fallback import call_numpy, plan_once, planning
from opskit.frontend.reduction_arguments import (
    ReductionArguments,
    bind,
    read_reduction,
    unwrap_reduction,
)
from opskit.frontend.reports import report, warn_of_imaginary_part
from opskit.frontend.wrapping import wrap_reduction
from opskit.internals.numpy_internals import NO_VALUE
from opskit.ir.builder import Builder
from opskit.runtime.error_state import watches_underflow
from opskit.runtime.layouts import layout_of
from opskit.runtime.options import Options, current
from opskit.runtime.plan_cache import SETTINGS, key_of, remember
from opskit.runtime.reduction import neutral_value

if TYPE_CHECKING:
    from opskit.frontend.operators import Operator

ARRAY, OUT, WHERE = range(3)
LEAST_WORK = 20_000  # nanoseconds of NumPy's that repay a reduction, which may take two launches
SETTING_TYPES = {int, bool, *SETTINGS}
LONG_ROW = 256  # elements, beside which the start of NumPy's loop counts for little


def _row_length(array: Any, reduced: tuple[int, ...]) -> int:
    """The terms that NumPy's inner loop takes at a time."""
    axes, length = zip(map(abs, array.strides), array.shape, range(array.ndim), strict=True), 1
    inward = sorted((step, extent, axis in reduced) for step, extent, axis in axes if extent > 1)
    for step, extent, is_reduced in inward:
        if (step, is_reduced) != (inward[0][0] * length, inward[0][2]):
            break
        length *= extent
    return length


class ReduceCall:
    """A reduction's graph and plan. It runs any call with the same key."""

    def __init__(self, name: str, arguments: ReductionArguments, options: Options) -> None:
        array, out, where, axes, dtype, keepdims = arguments
        self._name, self._dtype, self.label = name, dtype, f"{name}.reduce {dtype}"
        builder, row = Builder(), _row_length(array, axes)
        value = builder.load(ARRAY, array.dtype)
        mask = None if where is None else builder.load(WHERE, np.dtype(bool))
        builder.store(OUT, builder.cast(value, dtype)._replace(dtype=dtype))
        graph, operands = builder.finish(watches_underflow()), [array, out, where][: 2 + bool(mask)]
        cost = policy.reduction_cost(name, array.dtype, dtype, bool(mask), row)
        self.plan = reduction_plan_for(
            graph, name, operands, axes, options, cost, keepdims=keepdims, mask=mask
        )
        casts = (array.dtype, dtype), (dtype, getattr(out, "dtype", dtype))
        self._discards_imaginary = any(old.kind == "c" and new.kind in "iuf" for old, new in casts)
        self.fewest_threads: float = 1
        if not mask and policy.reduces_in_simd(name, array.dtype, dtype):
            if dtype.kind == "b":
                self.fewest_threads = math.inf
            elif row >= LONG_ROW:
                self.fewest_threads = 2 + policy.fits_the_cache(self.plan)

    def run(self, array: Any, out: Any, where: Any, initial: Any) -> Any:
        operands, start = [array, out] if where is None else [array, out, where], None
        if initial is None:
            start = neutral_value(self._name, self._dtype)
        elif initial is not NO_VALUE:
            start = np.empty((), self._dtype)
            start[()] = initial
        if self._discards_imaginary:
            warn_of_imaginary_part()
        if errors := self.plan.run(operands, start):
            report("reduce", functools.reduce(or_, errors), "numpy")
        return operands[OUT]


def plan_reduce(
    operator: "Operator", args: Args, keywords: Keywords, options: Options
) -> ReduceCall:
    """Raises Fallback if no kernel is to run."""
    name = operator._record.name
    with planning(methods.method_of(operator, "reduce"), args, keywords, options) as options:
        arguments = read_reduction(operator, args, keywords)
        array, out, _, _, dtype, _ = arguments
        if operator.identity is None and dtype.kind == "c" and options.engine != "cuda":
            raise Fallback("the order of the terms decides which complex NaN is the extreme")
        # Size must not decide the order of a float sum.
        rounds = operator.identity is not None and dtype.kind in "fc" and array.size
        rounds = rounds or operator._record.variant
        make = functools.partial(ReduceCall, name, arguments, options)
        dtypes = dtype, array.dtype, getattr(out, "dtype", dtype)
        is_optional = options.engine == "auto" and not rounds
        return policy.kernel_call(make, dtypes, array.size, is_optional, LEAST_WORK)


def _quick_key(operator: "Operator", args: Args, keywords: Keywords, options: Options) -> Any:
    """For a call that may fall back to NumPy, of which the whole key would take a tenth."""
    if not (args and type(a := args[0]) is np.ndarray and options.zero_division == "numpy"):
        return None
    settings = *args[1:], *keywords.values()
    if not SETTING_TYPES.issuperset(kinds := (*map(type, settings),)):
        return None
    return operator, options, a.dtype, a.shape, a.strides, settings, kinds, *keywords


def reduce(operator: "Operator", args: Args, keywords: Keywords) -> Any:
    options, plans = current.get(), operator._plans
    if function := plans.get(quick := _quick_key(operator, args, keywords, options)):
        return call_numpy(function, args, keywords)
    try:
        given, target, where, initial, settings = bind(args, keywords)
        array, out, mask = operands = unwrap_reduction(given, target, where)
    except NotOnGpuError:
        raise
    except (Fallback, *REFUSALS):
        call: ReduceCall | str = "an argument overrides the call, or is refused"
    else:
        subject = operator, "reduce", type(initial), out is None or layout_of(out).flags.writeable
        key = key_of(subject, options, operands, settings)
        if not (call := plans.get(key, "")):
            plain = {"out": out, "initial": initial, "where": True if mask is None else mask}
            call = plan_once(key, plan_reduce, operator, (array,), settings | plain, options)
        if quick and isinstance(plans.get(key), str):
            remember(quick, methods.method_of(operator, "reduce"), plans)
    if isinstance(call, str):
        return methods.in_order(operator, "reduce", args, keywords)
    return wrap_reduction(given, target, call.run(array, out, mask, initial))

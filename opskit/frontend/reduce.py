"""From a call of `reduce` to a graph and a plan, and from there to NumPy's result."""

import functools
import math
from operator import or_
from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, device_arrays
from opskit.backends.cuda.elementwise import copy_on_device, placed_graph
from opskit.backends.cuda.producers import NotOnGpuError
from opskit.backends.execution import Execution
from opskit.frontend import methods, policy
from opskit.frontend.arguments import REFUSALS, Args, Fallback, Keywords, with_array_first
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
from opskit.ir.graph import Graph, Value
from opskit.ir.reduction import walk_of
from opskit.runtime.descriptor import may_overlap_itself
from opskit.runtime.error_state import watches_underflow
from opskit.runtime.layouts import axis_order, dense_strides, layout_of
from opskit.runtime.options import Options, current
from opskit.runtime.plan_cache import SETTINGS, key_of, remember, size_class
from opskit.runtime.reduction import identity_of, neutral_value
from opskit.runtime.stages import Access, Buffer, Fold, Role, Stage

if TYPE_CHECKING:
    from opskit.frontend.operators import Operator

ARRAY, OUT, WHERE = range(3)
MIN_WORK = 20_000  # nanoseconds of NumPy's that repay a reduction
SETTING_TYPES = {int, bool, *SETTINGS}
MAX_LENGTHS = 16  # for which one call keeps its plans
MIN_BYTES_FOR_TWO = 2**23  # threads, which just match NumPy's SIMD loop on half as many
LONG_ROW = 256  # elements, beside which the start of NumPy's loop counts for little

Operand = np.ndarray | DeviceArray


def _row_length(array: Any, reduced: tuple[int, ...]) -> int:
    """The terms that NumPy's inner loop takes at a time."""
    axes, length = zip(map(abs, array.strides), array.shape, range(array.ndim), strict=True), 1
    inward = sorted((step, extent, axis in reduced) for step, extent, axis in axes if extent > 1)
    for step, extent, is_reduced in inward:
        if (step, is_reduced) != (inward[0][0] * length, inward[0][2]):
            break
        length *= extent
    return length


@functools.lru_cache(1024)
def _graph(
    given: np.dtype, dtype: np.dtype, is_masked: bool, underflow: bool
) -> tuple[Graph, Value | None]:
    """With its mask."""
    builder = Builder()
    term = builder.cast(builder.load(ARRAY, given), dtype)._replace(dtype=dtype)
    mask = builder.load(WHERE, np.dtype(bool)) if is_masked else None
    builder.store(OUT, term)
    return builder.finish(underflow), mask


def _given(x: Operand) -> Buffer:
    return Buffer(x.dtype, x.shape, x.strides, type(x) is DeviceArray, Role.GIVEN)


class ReduceCall:
    """A reduction's stage and plan. It runs any call with the same key, or with another length."""

    def __init__(self, name: str, arguments: ReductionArguments, options: Options) -> None:
        array, out, where, axes, dtype, keepdims = arguments
        self._name, self._dtype, self._options, self._axes = name, dtype, options, axes
        mask, row = where is not None, _row_length(array, axes)
        self._cost = policy.reduction_cost(name, array.dtype, dtype, mask, row)
        self._graph, is_term = _graph(array.dtype, dtype, mask, watches_underflow())
        inputs = [layout_of(x) for x in (array, where) if x is not None]
        order = axis_order(inputs) if array.ndim else []
        self._fold, self._walk = (
            Fold(name, axes, is_term, tuple(order)),
            walk_of(array.shape, order, axes),
        )
        self._kept = kept = [axis for axis in range(array.ndim) if keepdims or axis not in axes]
        self._inward = [kept.index(axis) for axis in order if axis in kept]
        self._on_device = DeviceArray in map(type, (array, out, where))
        if self._on_device:  # this refuses host arrays, even if none is read
            placed_graph(self._graph, [array, out, where])
        self._is_tangled = out is not None and may_overlap_itself(layout_of(out))
        self._executions = {
            array.shape: (first := self._execution(array, out, where, out is not None))
        }
        ((_, self.plan),) = first.kernels(sizes=first.measures[0])
        self._identity = identity_of(name, dtype)
        casts = (array.dtype, dtype), (dtype, getattr(out, "dtype", dtype))
        self._discards_imaginary = any(old.kind == "c" and new.kind in "iuf" for old, new in casts)
        self.fewest_threads: float = 1
        if (
            options.engine == "auto"
            and not mask
            and policy.reduces_in_simd(name, array.dtype, dtype)
        ):
            if dtype.kind == "b":
                self.fewest_threads = math.inf
            elif row >= LONG_ROW:
                is_large = size_class(array.size) * array.dtype.itemsize >= MIN_BYTES_FOR_TWO
                self.fewest_threads = 2 if is_large else 3

    @property
    def label(self) -> str:
        return f"{self._name}.reduce {self._dtype}"

    def _execution(self, array: Operand, out: Any, where: Any, into_out: bool) -> Execution:
        """Its buffers are the array, the result, any mask, and the initial value."""
        shape, axes, kept, options = array.shape, self._axes, self._kept, self._options
        extents = tuple([1 if axis in axes else shape[axis] for axis in kept])
        if out is not None and out.shape != extents:
            raise ValueError(f"the output must have the shape {extents}")
        if into_out:
            result = _given(out)
        else:
            dtype = self._dtype if out is None else out.dtype
            strides = dense_strides(extents, self._inward, dtype.itemsize)
            result = Buffer(dtype, extents, strides, self._on_device, Role.RESULT)
        steps = [0] * len(shape)
        for axis, stride in zip(kept, result.strides, strict=True):
            steps[axis] = 0 if axis in axes else stride
        buffers = {ARRAY: _given(array), OUT: result}
        accesses = [Access(ARRAY, 0, array.strides), Access(OUT, 0, tuple(steps))]
        if where is not None:
            buffers[WHERE] = _given(where)
            accesses.append(Access(WHERE, 0, np.broadcast_to(layout_of(where), shape).strides))
        accesses.append(Access(len(buffers)))
        buffers[len(buffers)] = Buffer(self._dtype, (), (), False, Role.GIVEN)
        stage = Stage(self._graph, shape, self._walk, tuple(accesses), self._cost, self._fold)
        return Execution([stage], buffers, options, options.engine == "cuda", {})

    def run(self, array: Any, out: Any, where: Any, initial: Any) -> Any:
        start, execution = self._identity, self._executions.get(array.shape)
        if execution is None:
            if len(self._executions) >= MAX_LENGTHS:
                self._executions.clear()
            execution = self._executions[array.shape] = self._execution(array, None, None, False)
        if initial is None:
            start = neutral_value(self._name, self._dtype)
        elif initial is not NO_VALUE:
            start = np.empty((), self._dtype)
            start[()] = initial
        if self._discards_imaginary:
            warn_of_imaginary_part()
        memory = [array, out, start] if where is None else [array, out, where, start]
        if out is not None and (self._is_tangled or _overlaps(out, array, where)):
            execution = self._execution(array, out, where, False)
        errors = execution.run(memory, device_arrays(memory)[0] if self._on_device else None)
        if out is not None and memory[OUT] is not out:
            _copy(memory[OUT], out, self._options)
        if errors:
            report("reduce", functools.reduce(or_, errors[0]), "numpy")
        return memory[OUT] if out is None else out


def _overlaps(out: Operand, *inputs: Operand | None) -> bool:
    views = (layout_of(x) for x in inputs if x is not None)
    return any(np.may_share_memory(layout_of(out), view) for view in views)


def _copy(result: Any, out: Operand, options: Options) -> None:
    if isinstance(out, DeviceArray):
        copy_on_device(result, out, options)
    else:
        out[...] = result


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
        return policy.kernel_call(make, dtypes, array.size, is_optional, MIN_WORK)


def _quick_key(operator: "Operator", args: Args, keywords: Keywords, options: Options) -> Any:
    """For a plain array and plain settings. Many programs never meet the same length twice."""
    if not (args and type(a := args[0]) is np.ndarray and a.ndim and a.dtype.metadata is None):
        return None
    settings = *args[1:], *keywords.values()
    if not SETTING_TYPES.issuperset(kinds := (*map(type, settings),)):
        return None
    form = a.dtype, a.dtype.num, size_class(len(a)), a.shape[1:], a.strides
    return operator, options, watches_underflow(), form, settings, kinds, *keywords


def reduce(operator: "Operator", args: Args, keywords: Keywords) -> Any:
    options, plans, args = current.get(), operator._plans, with_array_first(args)
    known = plans.get(quick := _quick_key(operator, args, keywords, options))
    if type(known) is ReduceCall:
        result = known.run(args[0], None, None, NO_VALUE)
        return result if result.ndim else result[()]
    if known:
        return call_numpy(known, args, keywords)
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
        is_plain = target is None and mask is None and initial is NO_VALUE
        if quick and isinstance(call, ReduceCall) and is_plain:
            remember(quick, call, plans)
        elif quick and isinstance(plans.get(key), str) and options.zero_division == "numpy":
            remember(quick, methods.method_of(operator, "reduce"), plans)
    if isinstance(call, str):
        return methods.in_order(operator, "reduce", args, keywords)
    return wrap_reduction(given, target, call.run(array, out, mask, initial))

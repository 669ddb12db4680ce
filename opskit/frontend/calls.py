"""From a ufunc call to a graph and a plan, and from there to NumPy's results and warnings."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, as_result
from opskit.backends.planning import plan_for
from opskit.frontend import policy
from opskit.frontend.arguments import (
    Args,
    Arguments,
    Dtypes,
    Keywords,
    outputs_of,
    plain_mask,
    read_arguments,
)
from opskit.frontend.call_graph import Input, call_graph, with_outputs
from opskit.frontend.fallback import fall_back, planning
from opskit.frontend.reports import report, warn_of_imaginary_part, warn_of_unset_outputs
from opskit.frontend.wrapping import wrap_results
from opskit.ir.builder import HALF, find_kernel, loop_of
from opskit.ir.decompositions import DECOMPOSITIONS
from opskit.kernels.installed_numpy import RELEASE
from opskit.runtime.elementwise import Operands
from opskit.runtime.error_state import watches_underflow
from opskit.runtime.options import Options
from opskit.runtime.plan_cache import SCALARS

if TYPE_CHECKING:
    from opskit.frontend.operators import Operator

CAST_BEFOREHAND = 8192  # NumPy casts a vector up to this length before its loop; so do we
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


def scalar_value(x: Any) -> complex | None:
    """Of a number, or of a 0-d array of one. That of a device array waits for the device."""
    if type(x) in (np.ndarray, DeviceArray):
        return x.item() if not x.ndim and x.dtype.kind in "biufc" else None
    return x if type(x) in SCALARS else None


def _conversion(operand: Any, dtype: np.dtype) -> np.dtype | None:
    """The dtype that an input is converted to before the launch, if any."""
    if type(operand) is DeviceArray:
        return None
    if type(operand) is not np.ndarray or operand.ndim == 0:
        return dtype
    is_short = operand.ndim == 1 and operand.size <= CAST_BEFOREHAND
    is_widened = operand.dtype != dtype and np.can_cast(operand.dtype, dtype)
    return dtype if is_short and is_widened else None


def _kernel_of(name: str, loop: Dtypes, count: int) -> Any:
    return DECOMPOSITIONS.get(name) or find_kernel(name, loop_of(loop[:count], loop[count:]))


def _after_shortcut(name: str, loop: Dtypes, inputs: list[Any]) -> tuple[str, Dtypes, list[Any]]:
    """The call that runs instead, such as a square for a power by 2."""
    count, last = len(inputs), inputs[-1]
    shortcuts = _kernel_of(name, loop, count).shortcuts
    keeps_device = type(last) is not DeviceArray or type(inputs[0]) is DeviceArray
    if shortcuts and keeps_device and (value := scalar_value(last)) is not None:
        with np.errstate(all="ignore"):
            if shortcut := shortcuts.get(np.asarray(value).astype(loop[count - 1]).item()):
                return shortcut, loop[: count - 1] + loop[count:], inputs[:-1]
    return name, loop, inputs


def _discards_imaginary(name: str, loop: Dtypes, given: Dtypes, count: int, masked: bool) -> bool:
    """`given` has the dtypes of the `count` inputs and then of the outputs."""
    inward = list(zip(given, loop, strict=True))
    casts = inward if masked else inward[:count]  # under a mask the outputs are read as well
    casts = casts + [(new, old) for old, new in inward[count:]]
    casts += [(loop[0], loop[1])] * (name == "astype")
    return any(old.kind == "c" and new.kind in "iuf" for old, new in casts)


class UfuncCall:
    """A call's graph and plan. It runs any call with the same key."""

    def __init__(
        self, operator: "Operator", loop: Dtypes, arguments: Arguments, options: Options
    ) -> None:
        self.operator, self._zero_division = operator, options.zero_division
        record, self._masked = operator._record, arguments.where is not None
        name = record.variant(arguments.dtypes) if record.variant else record.name
        self.label = f"{operator.__name__} {loop_of(loop[: operator.nin], loop[operator.nin :])}"
        self.steps = DECOMPOSITIONS[name].steps if name in DECOMPOSITIONS else (name,)
        name, loop, inputs = _after_shortcut(name, loop, arguments.inputs)
        self._count = count = len(inputs)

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
        graph = call_graph(name, loop, described, outputs, self._masked, watches_underflow())
        self.graph = with_outputs(graph, {s: loop[s] for s, out in outs.items() if out is None})
        given = (*(x.dtype for x in described), *outputs)
        self.discards_imaginary = _discards_imaginary(name, loop, given, count, self._masked)
        self.warnings: list[Callable[[], object]] = [
            warn_of_imaginary_part
        ] * self.discards_imaginary

        kernel = _kernel_of(name, loop, count)
        computing = (kernel.cost or 0) + (HALF in loop and not kernel.raw_halves) * policy.HALF_COST
        moved = [dtype for slot, dtype in enumerate(loop) if slot not in graph.scalars]
        self.cost = policy.element_cost(computing, moved)
        if operator._reference in _COMPARISONS:  # whose ints may be out of range
            inputs = [0 if type(x) is int else x for x in inputs]
        with np.errstate(all="ignore"):  # an overflowing scalar warns when the call runs
            operands = self._converted([*inputs, *arguments.outputs])
        operands += [arguments.where] * self._masked
        self.plan = plan_for(self.graph, operands, options, self.cost, arguments.order)
        self.is_memory_bound = not (
            computing or self._masked or name in DECOMPOSITIONS or given != loop
        )
        self._is_in_place = id(arguments.outputs[0]) in map(id, inputs)
        arrays = arguments.arrays
        is_on_host = DeviceArray not in map(type, arrays)
        self._is_one_array = operator.nout == 1 and is_on_host and any(x.ndim for x in arrays)

    @property
    def fewest_threads(self) -> int:
        """How many it takes to beat NumPy's loop."""
        if not self.is_memory_bound or self.plan.shape[-1] < policy.SHORT_ROW:
            return 1
        takes_two_passes = self.plan.gathers or self._is_in_place
        return 2 + (takes_two_passes and policy.fits_the_cache(self.plan))

    def _converted(self, operands: Operands) -> Operands:
        for slot, dtype in self.conversions:
            operands[slot] = np.asarray(operands[slot], dtype)
        return operands

    def run(
        self, args: Args, keywords: Keywords, given: tuple[Args, Keywords] | None = None
    ) -> Any:
        """The arguments are plain. If the caller's were not, they are `given` too."""
        operator, count = self.operator, self._count
        operands = [*args[:count], *outputs_of(operator.nin, operator.nout, args, keywords)]
        if self.conversions:
            try:
                self._converted(operands)
            except OverflowError as error:
                return _with_int_out_of_range(operator, *given or (args, keywords), error)
        if self._masked:
            operands.append(plain_mask(keywords["where"]))
        for warn in self.warnings:
            warn()
        if errors := self.plan.run(operands):
            for name, flags in zip(self.steps, errors, strict=False):
                report(name, flags, self._zero_division)
        if self._is_one_array and not given:
            return operands[count]
        if operator.nout == 1 and type(operands[count]) is DeviceArray:
            return as_result(operands[count])
        results = operands[count : count + operator.nout]
        return wrap_results(operator, *given or (args, keywords), results)


def _with_int_out_of_range(
    operator: "Operator", args: Args, keywords: Keywords, error: OverflowError
) -> Any:
    """In a comparison with integers, a Python int that they cannot hold acts as an infinity."""
    is_int = [type(x) is int for x in args[:2]]
    if operator._reference in _COMPARISONS and sum(is_int) == 1 and "signature" not in keywords:
        side = is_int.index(True)
        if np.result_type(getattr(args[1 - side], "dtype", float)).kind in "iu":
            infinity = np.inf if args[side] > 0 else -np.inf
            return operator(*args[:side], infinity, *args[side + 1 :], **keywords)
    return fall_back(operator._reference, args, keywords, error)


def plan_call(operator: "Operator", args: Args, keywords: Keywords, options: Options) -> UfuncCall:
    """Raises Fallback if no kernel is to run."""
    with planning(operator._reference, args, keywords, options) as options:
        arguments = read_arguments(operator.nin, operator.nout, args, keywords)
        loop, arrays = operator._resolve(arguments.dtypes, **arguments.rules), arguments.arrays
        for x, dtype in zip(arguments.inputs, loop, strict=False):
            if type(x) is int and dtype.kind == "b":
                np.int64(x)  # NumPy's way to a bool, on which a huge int overflows
        is_optional = options.engine == "auto" and not policy.needs_kernel(operator, loop, options)
        # np.broadcast takes only 32 axes.
        size = (
            np.nditer(arrays, ["zerosize_ok", "refs_ok"]).itersize if is_optional and arrays else 1
        )
        make = partial(UfuncCall, operator, loop, arguments, options)
        call = policy.kernel_call(make, (*loop, *(x.dtype for x in arrays)), size, is_optional)
    is_fresh = "out" not in keywords and all(out is None for out in arguments.outputs)
    if is_fresh and arguments.where is not None and RELEASE >= (2, 4):
        call.warnings.insert(0, warn_of_unset_outputs)
    if len(args) == 3 and operator._reference in (np.maximum, np.minimum):
        # For NumPy's own warning that a third argument is the output, in versions that have it.
        call.warnings.insert(0, partial(operator._reference, 0, 0, None))
    return call

"""Turns a tape's structure into kernels: one for each shape that has something to deliver."""

import gc
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from operator import or_
from traceback import walk_stack
from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.planning import plan_for, reduction_plan_for
from opskit.frontend.explain import Explanation, explain_plan
from opskit.frontend.policy import reduction_cost
from opskit.fusion.forms import Form
from opskit.fusion.steps import Step
from opskit.fusion.structure import (
    UNDERFLOW,
    ErrorFlags,
    Request,
    Structure,
    form_at,
    needed_for,
    step_of,
    unreported,
)
from opskit.fusion.tracer import is_rewritten
from opskit.ir.builder import Builder
from opskit.ir.graph import UNWATCHED, Graph, Value
from opskit.runtime.layouts import axis_order, broadcast_shape
from opskit.runtime.options import Options

QUICKEST_COMPILATION = 0.05  # seconds


class Assembly:
    """Splices the steps that `roots` need into one builder. `known` values are in memory."""

    def __init__(self, structure: Structure, roots: Iterable[int], known: set[int]) -> None:
        self.builder = Builder()
        self.values: dict[int, Value] = {}
        self.inputs: list[int] = []  # the position that each slot reads
        self.steps: dict[int, str] = {}  # the name at each position that is computed
        self.error_flags: list[tuple[int, int]] = []
        self.cost, self.underflow = 0.0, False
        for position in needed_for(structure, roots, known):
            if position in known or type(structure[position]) is Form:
                self._read(position, form_at(structure, position))
            else:
                self._compute(position, *structure[position])
        self.shape = broadcast_shape(*(form_at(structure, at).shape for at in self.inputs))

    def _read(self, position: int, source: Form) -> None:
        read = self.builder.scalar if source.is_scalar else self.builder.load
        self.values[position] = read(len(self.inputs), source.dtype)
        self.inputs.append(position)

    def _compute(self, position: int, step: Step, checks: int, *operands: int) -> None:
        fragment = step.fragment
        self.builder.step = len(self.error_flags) if checks else UNWATCHED
        if checks:
            self.error_flags += [(position, number) for number in range(len(fragment.names))]
        values = {slot: self.values[operands[slot]] for slot in fragment.reads}
        self.values.update(enumerate(self.builder.splice(fragment.graph, values), position))
        self.steps[position] = fragment.name
        self.cost += fragment.cost
        self.underflow |= checks == UNDERFLOW

    def collect(self, found: bytes, errors: ErrorFlags) -> None:
        for place, bits in zip(self.error_flags, found, strict=False):
            if bits:
                errors[place] = errors.get(place, 0) | bits


class Kernel:
    """One pass over memory."""

    def __init__(
        self,
        structure: Structure,
        assembly: Assembly,
        outputs: Mapping[int, bool],
        options: Options,
    ) -> None:
        """`outputs` tells of each position whether it goes to an array that exists."""
        self.assembly, self._options = assembly, options
        self._outputs = list(outputs)
        for slot, position in enumerate(outputs, len(assembly.inputs)):
            value = assembly.values[position]
            if not outputs[position]:  # the builder does not tell equal dtypes apart
                value = value._replace(dtype=form_at(structure, position).dtype)
            assembly.builder.store(slot, value)
        self.graph: Graph = assembly.builder.finish(assembly.underflow)
        self._slots = assembly.inputs + self._outputs
        fresh = {at: form_at(structure, at) for at, exists in outputs.items() if not exists}
        self._order = _common_order(fresh.values(), assembly.shape)
        # The plan allocates them, unless they differ in memory order.
        self._allocated = list(fresh.items()) if self._order == "K" else []
        self.plan: Any = None

    def run(self, arrays: list[Any], errors: ErrorFlags) -> None:
        """`arrays` holds the memory at each position, and receives that of fresh results."""
        for position, result in self._allocated:
            arrays[position] = _allocate(result, arrays)
        operands = [arrays[position] for position in self._slots]
        if self.plan is None:
            cost = self.assembly.cost
            self.plan = plan_for(self.graph, operands, self._options, cost, self._order)
            found = _run_first(self.plan, operands)
        else:
            found = self.plan.run(operands)
        for slot, position in enumerate(self._outputs, len(self.assembly.inputs)):
            arrays[position] = operands[slot]
        if found:
            self.assembly.collect(found, errors)

    def explain(self) -> Explanation:
        return explain_plan(self.plan, ", ".join(self.assembly.steps.values()))


class Reducer:
    """One pass over memory that reduces the value at `position`, and stores no term."""

    def __init__(
        self, structure: Structure, position: int, request: Request, options: Options
    ) -> None:
        self.assembly = Assembly(structure, [position], set())
        self._request, self._options = request, options
        self._terms, builder = form_at(structure, position), self.assembly.builder
        builder.step = len(self.assembly.error_flags)
        term = builder.cast(self.assembly.values[position], request.dtype)
        builder.store(len(self.assembly.inputs), term._replace(dtype=request.dtype))
        self._graph = builder.finish(self.assembly.underflow or request.checks_underflow)
        self.is_possible = self.assembly.shape == self._terms.shape  # not so after `x[...] = 0`
        self.plan: Any = None

    def run(self, arrays: list[Any], errors: ErrorFlags) -> tuple[Any, int]:
        """The result, and the reduction's own error flags."""
        operands = [*(arrays[position] for position in self.assembly.inputs), None]
        if self.plan is None:
            name, axes, dtype, keepdims, *_ = self._request
            cost = self.assembly.cost + reduction_cost(name, self._terms.dtype, dtype, False)
            # The terms meet in the order in which they would, had they been stored.
            manner: Any = {"keepdims": keepdims, "order": axis_order([self._terms.unreadable()])}
            self.plan = reduction_plan_for(
                self._graph, name, operands, axes, self._options, cost, **manner
            )
            found = _run_first(self.plan, operands)
        else:
            found = self.plan.run(operands)
        self.assembly.collect(found, errors)
        return operands[-1], reduce(or_, found[len(self.assembly.error_flags) :], 0)

    def explain(self) -> Explanation:
        names = [*self.assembly.steps.values(), f"{self._request.name}.reduce"]
        return explain_plan(self.plan, ", ".join(names))


reducer_for = lru_cache(1024)(Reducer)


def _run_first(plan: Any, operands: list[Any]) -> bytes:
    """Numba's compiler leaves cycles that hold our callers' frames, and so their dead tracers."""
    start = time.perf_counter()
    found = plan.run(operands)
    has_compiled = time.perf_counter() - start > QUICKEST_COMPILATION
    if has_compiled and any(is_rewritten(frame.f_code) for frame, _ in walk_stack(None)):
        gc.collect()
    return found


def _allocate(result: Form, arrays: list[Any]) -> Any:
    if result.on_device:
        lead = next(array for array in arrays if type(array) is DeviceArray)
        return lead.empty(result.shape, result.dtype, result.strides)
    return np.ndarray(result.shape, result.dtype, None, 0, result.strides)


def _common_order(results: Iterable[Form], shape: tuple[int, ...]) -> str:
    """The order in which a plan would allocate all of `results` as they are to be, or "K"."""
    for order in "CF":
        if results and all(x.shape == shape and x.is_dense(order) for x in results):
            return order
    return "K"


@lru_cache(1024)
def kernels_for(
    structure: Structure, kept: tuple[int, ...], stored: tuple[int, ...], options: Options
) -> Sequence[Kernel]:
    """Kernels that put the `kept` values in fresh arrays and the `stored` in given ones.

    Small shapes come first, so that larger ones read their results. Stores are all of one shape,
    which comes last, so that they overwrite nothing that is still to be read.
    """
    roots = unreported(structure, set(needed_for(structure, kept + stored, set())))
    for position in kept + stored:
        roots[form_at(structure, position).shape].append(position)
    last = form_at(structure, stored[0]).shape if stored else None
    kernels, known = [], set[int]()
    for shape in sorted(roots, key=lambda shape: (shape == last, np.prod(shape), len(shape))):
        outputs = {at: at in stored for at in sorted(roots[shape]) if at in kept + stored}
        assembly = Assembly(structure, roots[shape], known)
        if not (outputs or assembly.shape):  # after `x[...] = 0`: a plan needs an array to go by
            outputs = {roots[shape][0]: False}
        kernels.append(Kernel(structure, assembly, outputs, options))
        known |= {at for at in outputs if len(structure[step_of(structure, at)][0].results) == 1}
    return kernels

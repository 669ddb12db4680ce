"""Runs a schedule on any values that pass its guards. A new size only fills in descriptors."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from opskit.backends.cpu.compilation import Source
from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.launcher import as_one_call
from opskit.backends.execution import Execution, Runner, compile_together
from opskit.backends.streams import Stream
from opskit.frontend.explain import Explanation, explain_plan
from opskit.internals.numpy_internals import error_state
from opskit.runtime.layouts import strided_view
from opskit.runtime.options import Options
from opskit.runtime.stages import Measures, measures_of, size_classes, structure_of
from opskit.schedule.lowering import Phase, Place, lower
from opskit.schedule.nodes import Goal, Host, Nodes
from opskit.schedule.placement import phases_of
from opskit.schedule.sizes import Script, hint, symbols_in

# Of all the executions that one program keeps. A factorisation has one for each trailing block.
MAX_BOUND_STAGES = 4096
Memory = list[Any]  # a run's values by position, with the results among them once they exist
Hosts = list[tuple[int, Host]]  # by position
Sizes = tuple[object, tuple[Measures, ...]]  # all that plans depend on, and each phase's measures
Bound = list[tuple[int, Phase, Execution, Hosts]]
Errors = dict[Place, int | str | Exception]  # a kernel's flags, a warning, or what the host met

with np.errstate(all="raise"):
    _TRAPPING = error_state.get()
with np.errstate(all="warn", under="ignore"):
    _WARNING = error_state.get()


class Kernel(NamedTuple):
    """One launch, which is one pass over memory, and the names of its steps by position."""

    plan: Runner
    steps: dict[int, str]
    size: int  # of its largest stage

    def explain(self) -> Explanation:
        loop = ", ".join(name for _, name in sorted(self.steps.items()))
        return explain_plan(self.plan, loop or "copy")


class Program:
    """Make it while a script is active, which takes its guards.

    `on_device` has the positions of the inputs on a GPU. Results are allocated beside the first.
    """

    def __init__(self, nodes: Nodes, goal: Goal, options: Options, on_device: list[int]) -> None:
        self._options, self._on_device = options, on_device
        self._on_gpu = on_gpu = bool(on_device) or options.engine == "cuda"
        lowered = lower(nodes, goal, 0 if on_gpu else options.likely_threads)
        self._phases = phases = lowered.phases
        self.has_temporaries = bool(lowered.large())  # that exist whole
        self._first_stream = len(phases) - len(goal.streams)
        self._hosts: list[Hosts] = [[] for _ in range(len(phases) + 1)]
        for position, phase in phases_of(nodes).items():
            if type(node := nodes[position]) is Host:
                self._hosts[phase].append((position, node))
        layouts = [(x.stages, [*x.buffers.values()]) for x in phases]
        measures = tuple(measures_of(x.stages, x.buffers) for x in phases)
        structure: object = layouts
        if not on_gpu:
            classes = size_classes({size: None for sizes, _ in measures for size in sizes})
            structure = classes, [structure_of(x.stages, x.buffers) for x in phases]
        self.sizes = tuple({x.source: x for x in symbols_in(structure)}.values()), measures
        self._layouts = layouts
        self._bound: dict[object, Bound] = {}

    def bind(self, structure: object, memory: Memory, others: Iterable[Source] = ()) -> Bound:
        """The first time, this compiles its kernels, and the `others` beside them."""
        if len(self._bound) * sum(len(x.assemblies) for x in self._phases) >= MAX_BOUND_STAGES:
            self._bound.clear()
        with Script(memory).activated():
            bound, layouts = [], hint(self._layouts)
        for at, (phase, (stages, buffers)) in enumerate(zip(self._phases, layouts, strict=True)):
            numbered, parts = dict(zip(phase.buffers, buffers, strict=True)), phase.parts(stages)
            execution = Execution(stages, numbered, self._options, self._on_gpu, parts)
            bound.append((at, phase, execution, self._hosts[at + 1]))
        if not self._bound:
            compile_together((execution for _, _, execution, _ in bound), others)
        self._bound[structure] = bound
        return bound

    def run(self, sizes: Sizes, memory: Memory) -> Errors:
        """`sizes` has the present values of `self.sizes`. `memory` has room for two more."""
        errors: Errors = {}
        structure, measures = sizes
        if self._hosts[0]:
            _compute(self._hosts[0], memory, errors)
        bound = self._bound.get(structure) or self.bind(structure, memory)
        if self._on_gpu:
            return self._run_on_gpu(bound, memory, errors)
        for at, phase, execution, hosts in bound:
            if at == self._first_stream:
                break
            if any(found := execution.launch(memory, None, measures[at])):
                _note(phase, execution.errors(found), errors)
            for position in phase.frees:
                memory[position] = None
            if hosts:
                _compute(hosts, memory, errors)
        return errors

    def _run_on_gpu(self, bound: Bound, memory: Memory, errors: Errors) -> Errors:
        """All phases are one call, so that a wait for a value also reads the error flags."""
        arrays, token = [*map(memory.__getitem__, self._on_device)], error_state.set(_WARNING)
        try:  # the flags are read only if they would be heard
            given = bound, memory, errors, arrays[0] if arrays else None
            found = as_one_call(arrays, _launch, *given) if arrays else _launch(None, *given)
        finally:
            error_state.reset(token)
        for (_, phase, execution, _), flags in zip(bound, found, strict=True):
            if any(flags):
                _note(phase, execution.errors(flags), errors)
        return errors

    def streams(self, sizes: Sizes, memory: Memory, errors: Errors) -> list[Stream]:
        """The goal's, after a run. Each adds to `errors` as it is read."""

        def stream(at: int, phase: Phase, execution: Execution) -> Stream:
            ((shape, dtype, _),), (stage,) = sizes[1][at][1], phase.stages
            (launch,) = execution.launches
            plan, ((target, *_),) = launch.plan, launch.allocates
            own: Memory = [*memory, *[None] * (target + 1 - len(memory))]

            def compute(start: int, out: np.ndarray) -> None:
                own[target] = strided_view(out, -start * out.itemsize, (1,), out.strides)
                flags = plan.run(own, [start + out.size], start)
                _note(phase, execution.errors([flags]), errors)

            return Stream(dtype, shape, compute, [memory[x] for x in stage.touches - {target}])

        bound = self._bound.get(sizes[0]) or self.bind(sizes[0], memory)
        return [stream(*x[:3]) for x in bound[self._first_stream :]]

    def kernels(self, sizes: Sizes) -> list[Kernel]:
        """Those that a run has launched."""
        found = []
        for (_, phase, execution, _), (own, _) in zip(self._bound[sizes[0]], sizes[1], strict=True):
            for stages, plan in execution.kernels(own):
                steps = {k: v for at in stages for k, v in phase.assemblies[at].names.items()}
                found.append(Kernel(plan, steps, max(own[at] for at in stages)))
        return found


def _launch(
    _call: object, bound: Bound, memory: Memory, errors: Errors, beside: DeviceArray | None
) -> list[list[bytes]]:
    """The flags of each phase's launches on the GPU."""
    found = []
    for _, phase, execution, hosts in bound:
        found.append(execution.launch(memory, beside, execution.measures))
        for position in phase.frees:
            memory[position] = None
        if hosts:
            _compute(hosts, memory, errors)
    return found


def _note(phase: Phase, flags: dict[int, bytes], errors: dict[Place, Any]) -> None:
    for stage, found in flags.items():
        for place, bits in zip(phase.assemblies[stage].places, found, strict=False):
            if bits and place:
                errors[place] = errors.get(place, 0) | bits


def _compute(hosts: Hosts, memory: Memory, errors: Errors) -> None:
    """Whatever these would report must wait for its turn among the kernels' reports."""
    token = error_state.set(_TRAPPING)
    try:
        for position, node in hosts:
            try:
                memory[position] = node.compute(memory)
            except FloatingPointError as error:
                errors[position, 0] = error.with_traceback(None)
                with np.errstate(all="ignore"):
                    memory[position] = node.compute(memory)
            except (ArithmeticError, ValueError, Warning) as alarm:
                errors[position, 0] = alarm.with_traceback(None)
    finally:
        error_state.reset(token)

"""Runs a schedule on any values that pass its guards. A new size only fills in descriptors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opskit.backends.cuda.arrays import device_arrays
from opskit.backends.cuda.launcher import as_one_call
from opskit.backends.execution import Execution, Launch, compile_together
from opskit.frontend.explain import Explanation, explain_plan
from opskit.internals.numpy_internals import error_state
from opskit.runtime.options import Options
from opskit.schedule.lowering import Phase, Place, lower
from opskit.schedule.nodes import Goal, Host, Nodes
from opskit.schedule.placement import phases_of
from opskit.schedule.sizes import Symbolic, evaluator, symbols_in

MAX_SIZES = 64  # for which one program keeps its descriptors
Memory = list[Any]  # a run's values by position, with the results among them once they exist
Hosts = list[tuple[int, Host]]  # by position
Bound = list[tuple[Phase, Execution, Hosts]]
Errors = dict[Place, int | Exception]  # a kernel's flags, or what the host met

with np.errstate(all="raise"):
    _TRAPPING = error_state.get()
with np.errstate(all="warn", under="ignore"):
    _WARNING = error_state.get()


class Kernel(NamedTuple):
    """One launch, which is one pass over memory, and the names of its steps by position."""

    launch: Launch
    steps: dict[int, str]

    @property
    def size(self) -> int:
        return self.launch.size

    def explain(self) -> Explanation:
        loop = ", ".join(name for _, name in sorted(self.steps.items()))
        return explain_plan(self.launch.plan, loop or "copy")


class Program:
    """Make it while a script is active, which takes its guards.

    `device` is the position of an input beside which results are allocated, if any is on a GPU.
    """

    def __init__(self, nodes: Nodes, goal: Goal, options: Options, device: int | None) -> None:
        self._options, self._device = options, device
        self._on_gpu = on_gpu = device is not None or options.engine == "cuda"
        self._phases = lower(nodes, goal, 0 if on_gpu else options.likely_threads)
        self._hosts: list[Hosts] = [[] for _ in range(len(self._phases) + 1)]
        for position, phase in phases_of(nodes).items():
            if type(node := nodes[position]) is Host:
                self._hosts[phase].append((position, node))
        layouts = [
            ([x.stage for x in phase.assemblies], [*phase.buffers.values()])
            for phase in self._phases
        ]
        self.sizes: tuple[Symbolic, ...] = tuple(
            {x.source: x for x in symbols_in(layouts)}.values()
        )
        self._layouts: Callable[[Memory], Any] = evaluator(layouts)
        self._executions: dict[object, Bound] = {}

    def _bind(self, sizes: object, memory: Memory) -> Bound:
        if len(self._executions) >= MAX_SIZES:
            self._executions.clear()
        bound, layouts = [], self._layouts(memory)
        for phase, (stages, buffers), hosts in zip(
            self._phases, layouts, self._hosts[1:], strict=True
        ):
            numbered, parts = dict(zip(phase.buffers, buffers, strict=True)), phase.parts(stages)
            execution = Execution(stages, numbered, self._options, self._on_gpu, parts)
            bound.append((phase, execution, hosts))
        if not self._executions:
            compile_together(execution for _, execution, _ in bound)
        self._executions[sizes] = bound
        return bound

    def run(self, sizes: object, memory: Memory) -> Errors:
        """`sizes` has the present values of `self.sizes`. `memory` has room for two more."""
        errors: Errors = {}
        if self._hosts[0]:
            _compute(self._hosts[0], memory, errors)
        bound = self._executions.get(sizes) or self._bind(sizes, memory)
        if self._on_gpu:
            return self._run_on_gpu(bound, memory, errors)
        for phase, execution, hosts in bound:
            if any(found := execution.launch(memory, None)):
                _note(phase, execution.errors(found), errors)
            for position in phase.frees:
                memory[position] = None
            if hosts:
                _compute(hosts, memory, errors)
        return errors

    def _run_on_gpu(self, bound: Bound, memory: Memory, errors: Errors) -> Errors:
        """All phases are one call, so that a wait for a value also reads the error flags."""
        beside, found = None if self._device is None else memory[self._device], []

        def launch(_call: object) -> None:
            for phase, execution, hosts in bound:
                found.append(execution.launch(memory, beside))
                for position in phase.frees:
                    memory[position] = None
                if hosts:
                    _compute(hosts, memory, errors)

        token = error_state.set(_WARNING)  # the flags are read only if they would be heard
        try:
            as_one_call([beside, *device_arrays(memory)], launch) if beside else launch(None)
        finally:
            error_state.reset(token)
        for (phase, execution, _), flags in zip(bound, found, strict=True):
            _note(phase, execution.errors(flags), errors)
        return errors

    def kernels(self, sizes: object) -> list[Kernel]:
        """Those that a run has launched."""
        return [
            Kernel(x, {k: v for at in x.stages for k, v in phase.assemblies[at].names.items()})
            for phase, execution, _ in self._executions[sizes]
            for x in execution.kernels
        ]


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

"""Runs a schedule on any values that pass its guards. A new size only fills in descriptors."""

from collections.abc import Iterable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from opskit.backends.cpu.compilation import Source
from opskit.backends.cuda.launcher import as_one_call
from opskit.backends.execution import (
    Command,
    Execution,
    Launch,
    Runner,
    Template,
    commands_for,
    compile_together,
    submit,
)
from opskit.backends.streams import Stream
from opskit.frontend.explain import Explanation, explain_plan
from opskit.internals.numpy_internals import error_state
from opskit.runtime.layouts import strided_view
from opskit.runtime.options import Options
from opskit.runtime.stages import Measures, measures_of, size_classes, structure_of
from opskit.schedule.lowering import Phase, Place, lower
from opskit.schedule.nodes import Goal, Host, Nodes
from opskit.schedule.placement import SPARE, phases_of
from opskit.schedule.sizes import Script, active, hint, positions_in, symbols_in

# Of all the executions that one program keeps. A factorisation has one for each trailing block.
MAX_BOUND_STAGES = 4096
MAX_FILLED = 16  # sizes for which one program keeps its descriptors
Memory = list[Any]  # a run's values by position, with the results among them once they exist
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


class Bound(NamedTuple):
    """A program for all sizes that have one structure."""

    executions: list[Execution]  # of each phase
    templates: list[Template]


class Hosts(list[tuple[int, Host]]):
    """What NumPy computes between two phases, by position."""

    def run(self, memory: Memory, _filled: None) -> Errors:
        """Whatever they would report must wait for its turn among the kernels' reports."""
        errors: Errors = {}
        token = error_state.set(_TRAPPING)
        try:
            for position, node in self:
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
        return errors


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
        self._hosts = [Hosts() for _ in range(len(phases) + 1)]
        for position, phase in phases_of(nodes).items():
            if type(node := nodes[position]) is Host:
                self._hosts[phase].append((position, node))
        self._layouts = layouts = [(x.stages, [*x.buffers.values()]) for x in phases]
        measures = tuple(measures_of(x.stages, x.buffers) for x in phases)
        structure: object = layouts
        if not on_gpu:
            structure = [structure_of(x.stages, x.buffers) for x in phases]
        positions = positions_in((structure, measures))
        self._sizes_in = itemgetter(*positions) if positions else lambda _: ()
        with (script := Script(active.get().values)).activated():
            classes = size_classes({size: None for sizes, _ in measures for size in sizes})
            key = tuple({x.source: x for x in symbols_in((classes, structure))}.values())
        self._measure = script.compile("v", f"return {script.source((key, measures))}")
        last = max((x for phase in phases for x in phase.buffers), default=0)
        self._room = [None] * (last + 1 - len(nodes) - SPARE)  # for packed inputs
        self._bound: dict[object, Bound] = {}
        self._commands: dict[object, list[Command]] = {}

    def bind(self, memory: Memory, others: Iterable[Source] = ()) -> Bound:
        """The first time, this compiles its kernels, and the `others` beside them."""
        structure, _ = self._measure(memory)
        if known := self._bound.get(structure):
            return known
        if len(self._bound) * sum(len(x.assemblies) for x in self._phases) >= MAX_BOUND_STAGES:
            self._bound.clear()
        with Script(memory).activated():
            bound, layouts = Bound([], _on_host(self._hosts[0], [])), hint(self._layouts)
        for at, (phase, (stages, buffers)) in enumerate(zip(self._phases, layouts, strict=True)):
            numbered, parts = dict(zip(phase.buffers, buffers, strict=True)), phase.parts(stages)
            execution = Execution(stages, numbered, self._options, self._on_gpu, parts)
            bound.executions.append(execution)
            if at < self._first_stream:
                bound.templates.extend(execution.templates(at, partial(_note, phase)))
                bound.templates.extend(_on_host(self._hosts[at + 1], phase.frees))
        if not self._bound:
            compile_together(bound.executions, others)
        self._bound[structure] = bound
        return bound

    def _fill(self, sizes: object, memory: Memory) -> list[Command]:
        structure, measures = self._measure(memory)
        bound = self._bound.get(structure) or self.bind(memory)
        if len(self._commands) >= MAX_FILLED:
            self._commands.clear()
        commands = self._commands[sizes] = commands_for(bound.templates, measures)
        return commands

    def _executions(self, memory: Memory) -> list[tuple[Phase, Execution, Measures]]:
        _, measures = self._measure(memory)
        return [*zip(self._phases, self.bind(memory).executions, measures, strict=True)]

    def run(self, memory: Memory) -> Errors:
        """`memory` has room for two more values."""
        memory += self._room
        commands = self._commands.get(sizes := self._sizes_in(memory)) or self._fill(sizes, memory)
        found = (
            self._on_the_gpu(commands, memory) if self._on_gpu else submit(commands, memory, None)
        )
        errors: Errors = {}
        for read, flags in found:
            read(flags, errors)
        return errors

    def _on_the_gpu(self, commands: list[Command], memory: Memory) -> Any:
        """All phases are one call, so that a wait for a value also reads the error flags."""
        arrays, token = [*map(memory.__getitem__, self._on_device)], error_state.set(_WARNING)
        try:  # the flags are read only if they would be heard
            if not arrays:
                return submit(commands, memory, None)
            return as_one_call(arrays, lambda _: submit(commands, memory, arrays[0]))
        finally:
            error_state.reset(token)

    def streams(self, memory: Memory, errors: Errors) -> list[Stream]:
        """The goal's, after a run. Each adds to `errors` as it is read."""

        def stream(phase: Phase, execution: Execution, measures: Measures) -> Stream:
            ((shape, dtype, _),), (stage,) = measures[1], phase.stages
            (launch,) = execution.launches
            plan, ((target, *_),) = launch.plan, launch.allocates
            own: Memory = [*memory, *[None] * (target + 1 - len(memory))]

            def compute(start: int, out: np.ndarray) -> None:
                own[target] = strided_view(out, -start * out.itemsize, (1,), out.strides)
                _note(phase, errors, 0, plan.run(own, plan.fill([start + out.size], start)))

            return Stream(dtype, shape, compute, [memory[x] for x in stage.touches - {target}])

        return [stream(*x) for x in self._executions(memory)[self._first_stream :]]

    def kernels(self, memory: Memory) -> list[Kernel]:
        """Those that a run has launched."""
        found = []
        for phase, execution, (own, _) in self._executions(memory):
            for stages, plan in execution.kernels(own):
                steps = {k: v for at in stages for k, v in phase.assemblies[at].names.items()}
                found.append(Kernel(plan, steps, max(own[at] for at in stages)))
        return found


def _on_host(hosts: Hosts, frees: list[int]) -> list[Template]:
    return [(Launch([], hosts, [], frees), 0, _merge, None)] if hosts or frees else []


def _merge(found: Errors, errors: Errors) -> None:
    errors.update(found)


def _note(phase: Phase, errors: dict[Place, Any], stage: int, flags: bytes) -> None:
    for place, bits in zip(phase.assemblies[stage].places, flags, strict=False):
        if bits and place:
            errors[place] = errors.get(place, 0) | bits

"""Runs stages: allocates each buffer when it is first needed, and launches each group."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from opskit.backends.cpu import compilation
from opskit.backends.cpu.pipeline import Pipeline
from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.epilogues import join_epilogues
from opskit.backends.cuda.launcher import as_one_call, forget
from opskit.backends.cuda.reduction import DeviceReduction, StagedReduction
from opskit.backends.planning import plan_for
from opskit.internals.lazy import cached_property
from opskit.runtime.blocking import Group, group_stages
from opskit.runtime.elementwise import Description, Operands, Plan
from opskit.runtime.layouts import Shape, allocate, strided_view, zeros
from opskit.runtime.options import Options
from opskit.runtime.plan_cache import plans, remember
from opskit.runtime.reduction import without_terms
from opskit.runtime.stages import (
    Buffer,
    Layouts,
    Measures,
    Role,
    Stage,
    measures_of,
    size_classes,
    structure_of,
)


def _steps(shape: Shape, strides: Shape, ndim: int) -> Shape:
    """Strides as they are broadcast to `ndim` axes."""
    own = (stride * (extent > 1) for extent, stride in zip(shape, strides, strict=True))
    return (*[0] * (ndim - len(shape)), *own)


class Pass:
    """An elementwise stage on the GPU."""

    def __init__(self, stage: Stage, buffers: Mapping[int, Buffer], options: Options) -> None:
        self._stage, self._buffers, self._options = stage, buffers, options
        self._numbers = [access.buffer for access in stage.accesses]
        self._views = [slot for slot in range(len(stage.accesses)) if self._needs_view(slot)]
        self._plan: Plan | None = None

    def _needs_view(self, slot: int) -> bool:
        """A plan takes an array as it is, if broadcasting gives the same elements."""
        stage, (number, offset, strides) = self._stage, self._stage.accesses[slot]
        if strides is None:
            return False
        shape, own, ndim = self._buffers[number].shape, self._buffers[number].strides, len(strides)
        if offset or len(shape) > ndim or _steps(shape, own, ndim) != strides:
            return True
        if slot in stage.graph.outputs or not stage.writes:
            return shape != stage.shape
        return any(n not in (1, m) for n, m in zip(shape[::-1], stage.shape[::-1], strict=False))

    def describe(self) -> Description:
        return self._plan.describe() if self._plan else ("cuda", "it has not run", "", "")

    def run(self, memory: Operands, _filled: None) -> bytes:
        stage, operands = self._stage, [memory[x] for x in self._numbers]
        for slot in self._views:
            _, offset, strides = stage.accesses[slot]
            operands[slot] = _view(operands[slot], offset, stage.shape, strides)
        if self._plan is None:
            order = "C" if stage.graph.has_index else "K"
            self._plan = plan_for(stage.graph, operands, self._options, stage.cost, order)
        return self._plan.run(operands)


def _view(array: Any, *layout: Any) -> Any:
    if type(array) is DeviceArray:
        return array.strided(*layout)
    return strided_view(array, *layout).view(np.ndarray)


Runner = Pipeline | Pass | DeviceReduction | StagedReduction


def _gpu_runner(group: Group, buffers: Mapping[int, Buffer], options: Options) -> Runner | None:
    """None for a stage on the host among others that are on the device."""
    *epilogue, stage = group.stages
    own = {x: buffers[x] for each in group.stages for x in each.touches}
    if any(x.on_device for x in own.values()):
        return (DeviceReduction if stage.fold else Pass)(stage, own, options, *epilogue)
    if options.engine == "cuda":
        return (StagedReduction if stage.fold else Pass)(stage, own, options)
    return None


# A buffer, its place among the layouts, and what makes it unless it is on a device.
Allocation = tuple[int, int, Callable[[Shape, np.dtype, Shape], np.ndarray] | None]


@dataclass(slots=True)
class Launch:
    """One pass over memory. `stages` are indices. With none, it only allocates."""

    stages: list[int]
    plan: Any  # a Runner, or None
    allocates: list[Allocation]
    frees: list[int]


Reader = Callable[[Any, dict[Any, Any]], None]  # enters a launch's flags among a run's errors
# A launch, and the number of its measures. Then come its reader, and what fills in its descriptors.
Template = tuple[Launch, int, Reader, Callable[[Sequence[int]], object] | None]
# The same for known sizes, with their layouts. A named tuple takes twice as long to unpack.
Command = tuple[Launch, Layouts, Reader, object]


def commands_for(templates: Iterable[Template], measures: Sequence[Measures]) -> list[Command]:
    return [
        (launch, measures[at][1], read, fill and fill(measures[at][0]))
        for launch, at, read, fill in templates
    ]


def submit(
    commands: Iterable[Command], memory: list[Any], beside: DeviceArray | None
) -> list[tuple[Reader, Any]]:
    """The flags that may be set, with their readers. A GPU's are known once its call has ended."""
    found = []
    for launch, layouts, read, filled in commands:
        for x, at, make in launch.allocates:
            shape, dtype, strides = layouts[at]
            memory[x] = (make or beside.empty)(shape, dtype, strides)  # type: ignore[union-attr]
        if launch.plan and ((flags := launch.plan.run(memory, filled)) or beside):
            found.append((read, flags))
        for x in launch.frees:
            if type(memory[x]) is DeviceArray:
                forget(memory[x])
            memory[x] = None
    return found


def _plan(
    stages: list[Stage], buffers: Mapping[int, Buffer], options: Options, on_gpu: bool, parts: Shape
) -> list[Launch]:
    launches, index = [], {stage: at for at, stage in enumerate(stages)}
    unmade: dict[int, Allocation] = {}
    for at, (x, buffer) in enumerate(x for x in buffers.items() if x[1].role is not Role.GIVEN):
        make = None if buffer.on_device else zeros if buffer.role is Role.ZEROS else allocate
        unmade[x] = x, at, make
    last_use: dict[int, list[int]] = {}  # the `frees` of the latest launch to touch a buffer
    threads = 0 if on_gpu else options.likely_threads
    groups = group_stages(stages, buffers, threads, dict(zip(stages, parts, strict=False)))
    for group in join_epilogues(groups, buffers) if on_gpu else groups:
        frees: list[int] = []
        touched = [x for stage in reversed(group.stages) for x in stage.touches - group.windows]
        last_use |= dict.fromkeys(touched, frees)
        allocates = [unmade.pop(x) for x in touched if x in unmade]
        fresh = [x for x, _, make in allocates if make is not zeros]
        own = [index[stage] for stage in reversed(group.stages)]
        plan = _gpu_runner(group, buffers, options) if on_gpu else None
        launches.append(Launch(own, plan or Pipeline(group, own, options, fresh), allocates, frees))
    for x, buffer in buffers.items():
        if buffer.role is Role.TEMPORARY:
            last_use.get(x, []).append(x)
            unmade.pop(x, None)
    return [Launch([], None, [*unmade.values()], []), *launches] if unmade else launches


class Execution:
    """How stages run on any arrays that are laid out as `buffers` says.

    Stages of different `parts` keep their order, and share no launch. On the CPU it also runs
    stages of the same `structure_of` and `size_classes`, given their `measures_of`.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        buffers: Mapping[int, Buffer],
        options: Options,
        on_gpu: bool,
        parts: Mapping[Stage, int],
    ) -> None:
        self._stages, order = stages, tuple(map(parts.__getitem__, stages)) if parts else ()
        stages = [without_terms(x, buffers) if x.fold and not x.size else x for x in stages]
        self.measures, key = measures_of(stages, buffers), None
        if not on_gpu:
            key = (
                Execution,
                options,
                order,
                size_classes(self.measures[0]),
                *structure_of(stages, buffers),
            )
        known = plans.get(key) or remember(key, _plan(stages, buffers, options, on_gpu, order))
        self.launches: list[Launch] = known

    def kernels(self, sizes: Sequence[int]) -> list[tuple[list[int], Runner]]:
        """The stages of each pass, and what describes it at these sizes."""
        return [
            (x.stages, x.plan.resized(sizes) if isinstance(x.plan, Pipeline) else x.plan)
            for x in self.launches
            if x.stages
        ]

    def run(self, memory: list[Any], beside: DeviceArray | None) -> dict[int, bytes]:
        """Put the results into `memory`, which has a place for every buffer.

        Returns the error flags of each stage that has any. Device buffers go on `beside`'s GPU.
        """
        commands = self._own_commands
        if beside:
            found = as_one_call([beside, *memory], lambda _: submit(commands, memory, beside))
        else:
            found = submit(commands, memory, None)
        errors: dict[int, bytes] = {}
        for read, flags in found:
            read(flags, errors)
        return errors

    @cached_property
    def _own_commands(self) -> list[Command]:
        return commands_for(self.templates(0, dict.__setitem__), [self.measures])

    def templates(self, number: int, note: Callable[..., None]) -> list[Template]:
        """Their readers call `note(errors, stage, flags)` for each stage that has any flags."""
        templates = list[Template]()
        for launch in self.launches:
            if launch.stages and not self.measures[0][launch.stages[0]]:
                launch = replace(launch, plan=None)
            fill = launch.plan.fill if isinstance(launch.plan, Pipeline) else None
            templates.append((launch, number, partial(self._read, launch, note), fill))
        return templates

    def _read(
        self, launch: Launch, note: Callable[..., None], flags: bytes, errors: object
    ) -> None:
        for at in launch.stages:
            steps = self._stages[at].steps
            if any(flags[:steps]):
                note(errors, at, bytes(flags[:steps]))
            flags = flags[steps:]


def compile_together(
    executions: Iterable[Execution], others: Iterable[compilation.Source] = ()
) -> None:
    """Compile all their CPU kernels at once. Their first runs would take one at a time."""
    plans = (x.plan for each in executions for x in each.launches if type(x.plan) is Pipeline)
    if sources := [*(source for plan in plans for source in plan.sources()), *others]:
        compilation.prepare(sources)

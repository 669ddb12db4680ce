"""Runs stages: allocates each buffer when it is first needed, and launches each group."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opskit.backends.cpu.pipeline import Pipeline
from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.planning import plan_for, reduction_plan_for
from opskit.runtime.blocking import Group, group_stages, whole_lifetimes
from opskit.runtime.layouts import Shape, allocate, strided_view
from opskit.runtime.options import Options
from opskit.runtime.stages import Buffer, Role, Stage


def _steps(shape: Shape, strides: Shape, ndim: int) -> Shape:
    """Strides as they are broadcast to `ndim` axes."""
    own = (stride * (extent > 1) for extent, stride in zip(shape, strides, strict=True))
    return (*[0] * (ndim - len(shape)), *own)


class Pass:
    """One stage over whole arrays, on any back end."""

    def __init__(self, stage: Stage, buffers: Mapping[int, Buffer], options: Options) -> None:
        self._stage, self._buffers, self._options = stage, buffers, options
        self._numbers = [access.buffer for access in stage.accesses]
        self._views = [slot for slot in range(len(stage.accesses)) if self._needs_view(slot)]
        self.plan: Any = None

    def _needs_view(self, slot: int) -> bool:
        """A plan takes an array as it is, if broadcasting gives the same elements."""
        stage, (number, offset, strides) = self._stage, self._stage.accesses[slot]
        if strides is None or (stage.fold and slot in stage.graph.outputs):
            return False
        shape, own, ndim = self._buffers[number].shape, self._buffers[number].strides, len(strides)
        if offset or len(shape) > ndim or _steps(shape, own, ndim) != strides:
            return True
        if stage.fold or slot in stage.graph.outputs or not stage.writes:
            return shape != stage.shape
        return any(n not in (1, m) for n, m in zip(shape[::-1], stage.shape[::-1], strict=False))

    def run(self, memory: list[Any]) -> list[bytes]:
        stage, operands = self._stage, [memory[x] for x in self._numbers]
        for slot in self._views:
            _, offset, strides = stage.accesses[slot]
            operands[slot] = _view(operands[slot], offset, stage.shape, strides)
        if stage.fold:
            initial = operands.pop()
            if self.plan is None:
                (name, axes, *_), keepdims = stage.fold, operands[-1].ndim == len(stage.shape)
                arguments = stage.graph, name, operands, axes, self._options, stage.cost
                self.plan = reduction_plan_for(*arguments, **stage.manner(keepdims))
            return [self.plan.run(operands, initial)]
        if self.plan is None:
            order = "C" if stage.graph.has_index else "K"
            self.plan = plan_for(stage.graph, operands, self._options, stage.cost, order)
            self.plan.may_stream = all(self._buffers[x].role is Role.GIVEN for x in stage.writes)
        return [self.plan.run(operands)]


def _view(array: Any, *layout: Any) -> Any:
    if type(array) is DeviceArray:
        return array.rearranged(lambda whole: strided_view(whole, *layout))
    return strided_view(array, *layout).view(np.ndarray)


class Launch:
    """One pass over memory. `stages` are indices, and `size` is the largest stage's."""

    def __init__(self, group: Group, stages: list[int], options: Options) -> None:
        self.stages, self.size = stages, group.size
        self.allocates, self.frees = list[int](), list[int]()
        self.runner = (
            Pipeline(group, options)
            if len(stages) > 1
            else Pass(group.stages[0], group.buffers, options)
        )

    @property
    def plan(self) -> Any:
        """For `explain`, once it has run."""
        return getattr(self.runner, "plan", self.runner)


class Execution:
    """How stages run on any arrays that are laid out as `buffers` says.

    Stages of different `parts` keep their order, and share no launch.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        buffers: Mapping[int, Buffer],
        options: Options,
        on_gpu: bool,
        parts: Mapping[Stage, int],
    ) -> None:
        groups = group_stages(stages, buffers, 0 if on_gpu else options.likely_threads, parts)
        index = {stage: at for at, stage in enumerate(stages)}
        self.kernels = [Launch(x, [index[s] for s in x.stages[::-1]], options) for x in groups]
        self._buffers, lives = buffers, whole_lifetimes(groups)
        results = (x for x in buffers if buffers[x].role in (Role.RESULT, Role.ZEROS))
        self._untouched = [x for x in results if x not in lives]
        for x, life in lives.items():
            if buffers[x].role is not Role.GIVEN:
                self.kernels[life[0]].allocates.append(x)
            if buffers[x].role is Role.TEMPORARY:
                self.kernels[life[-1]].frees.append(x)

    def run(self, memory: list[Any], beside: DeviceArray | None) -> dict[int, bytes]:
        """Put the results into `memory`, which has a place for every buffer.

        Returns the error flags of each stage that has any. Device buffers go on `beside`'s GPU.
        """
        errors: dict[int, bytes] = {}
        for x in self._untouched:
            memory[x] = _allocate(self._buffers[x], beside)
        for launch in self.kernels:
            for x in launch.allocates:
                memory[x] = _allocate(self._buffers[x], beside)
            for at, flags in zip(launch.stages, launch.runner.run(memory), strict=False):
                if any(flags):
                    errors[at] = flags
            for x in launch.frees:
                memory[x] = None
        return errors


def _allocate(buffer: Buffer, beside: DeviceArray | None) -> Any:
    dtype, shape, strides, on_device, role, _ = buffer
    if on_device and beside:
        return beside.empty(shape, dtype, strides)
    return allocate(shape, dtype, strides, role is Role.ZEROS)

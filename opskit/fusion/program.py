"""Runs a lowered tape: allocates each buffer when it is first needed, and launches each group."""

import gc
import time
from collections.abc import Mapping
from functools import lru_cache
from traceback import walk_stack
from typing import Any

import numpy as np

from opskit.backends.cpu.pipeline import Pipeline
from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.planning import plan_for, reduction_plan_for
from opskit.frontend.explain import Explanation, explain_plan
from opskit.fusion.lowering import Assembly, lower
from opskit.fusion.structure import ErrorFlags, Goal, Structure
from opskit.fusion.tracer import is_rewritten
from opskit.runtime.blocking import Group
from opskit.runtime.layouts import Shape, allocate, strided_view
from opskit.runtime.options import Options
from opskit.runtime.stages import Buffer, Role, Stage

QUICKEST_COMPILATION = 0.05  # seconds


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


class Kernel:
    """One launch, which is one pass over memory."""

    def __init__(self, group: Group, assemblies: list[Assembly], options: Options) -> None:
        self.assemblies = assemblies
        self.allocates, self.frees = list[int](), list[int]()
        self._runner: Any = (
            Pipeline(group, options)
            if len(assemblies) > 1
            else Pass(assemblies[0].stage, group.buffers, options)
        )
        self.size = group.size

    def run(self, memory: list[Any], errors: ErrorFlags) -> None:
        for assembly, found in zip(self.assemblies, self._runner.run(memory), strict=False):
            for place, bits in zip(assembly.places, found, strict=False):
                if bits and place:
                    errors[place] = errors.get(place, 0) | bits

    def explain(self) -> Explanation:
        names = {at: name for x in self.assemblies for at, name in x.names.items()}
        loop = ", ".join(names[at] for at in sorted(names)) or "copy"
        return explain_plan(getattr(self._runner, "plan", self._runner), loop)


class Program:
    """Kernels that reach a goal on any arrays of a structure's forms."""

    def __init__(self, structure: Structure, goal: Goal, options: Options, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        threads = 0 if on_gpu else options.likely_threads
        lowered = lower(structure, goal, threads)
        groups, assemblies, self._buffers, self._twins = lowered
        self.kernels = [Kernel(x, [assemblies[s] for s in x.stages[::-1]], options) for x in groups]
        self.computed = {at for assembly in assemblies.values() for at in assembly.names}
        self.computed |= {twin for twin, first in self._twins.items() if first in self.computed}
        lives = lowered.lifetimes()
        self._untouched = [x for x in goal.kept if x not in lives]
        for x, life in lives.items():
            if self._buffers[x].role is not Role.GIVEN:
                self.kernels[life[0]].allocates.append(x)
            if self._buffers[x].role is Role.TEMPORARY:
                self.kernels[life[-1]].frees.append(x)
        self._has_run = False

    def run(self, arrays: list[Any], beside: DeviceArray | None) -> tuple[list[Any], ErrorFlags]:
        """The arrays at each position with the kept ones among them, and the error flags."""
        memory, errors, start = [*arrays, None, None], ErrorFlags(), time.perf_counter()
        for x in self._untouched:
            memory[x] = _allocate(self._buffers[x], beside)
        for kernel in self.kernels:
            for x in kernel.allocates:
                memory[x] = _allocate(self._buffers[x], beside)
            kernel.run(memory, errors)
            for x in kernel.frees:
                memory[x] = None
        if not self._has_run:
            self._has_run = True
            _collect_if_compiled(time.perf_counter() - start)
        for twin, first in self._twins.items() if errors else ():
            errors |= {(twin, n): bits for (at, n), bits in errors.items() if at == first}
        return memory[:-2], errors


program_for = lru_cache(1024)(Program)


def _collect_if_compiled(seconds: float) -> None:
    """Numba's compiler leaves cycles that hold our callers' frames, and so their dead tracers."""
    if seconds > QUICKEST_COMPILATION and any(is_rewritten(x.f_code) for x, _ in walk_stack(None)):
        gc.collect()


def _allocate(buffer: Buffer, beside: DeviceArray | None) -> Any:
    dtype, shape, strides, on_device, role, _ = buffer
    if on_device and beside:
        return beside.empty(shape, dtype, strides)
    return allocate(shape, dtype, strides, role is Role.ZEROS)

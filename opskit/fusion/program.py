"""Runs a lowered tape."""

import gc
import time
from functools import lru_cache
from traceback import walk_stack
from typing import Any

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.execution import Execution, Launch
from opskit.frontend.explain import Explanation, explain_plan
from opskit.fusion.lowering import Assembly, lower
from opskit.fusion.structure import ErrorFlags, Goal, Structure
from opskit.fusion.tracer import is_rewritten
from opskit.runtime.options import Options

QUICKEST_COMPILATION = 0.05  # seconds


class Kernel:
    """One launch, which is one pass over memory."""

    def __init__(self, launch: Launch, assemblies: list[Assembly]) -> None:
        self.assemblies, self.size = [assemblies[at] for at in launch.stages], launch.size
        self._launch = launch

    def explain(self) -> Explanation:
        names = {at: name for x in self.assemblies for at, name in x.names.items()}
        loop = ", ".join(names[at] for at in sorted(names)) or "copy"
        return explain_plan(self._launch.plan, loop)


class Program:
    """Kernels that reach a goal on any arrays of a structure's forms."""

    def __init__(self, structure: Structure, goal: Goal, options: Options, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        threads = 0 if on_gpu else options.likely_threads
        _, assemblies, buffers, self._twins, parts = lower(structure, goal, threads)
        self._assemblies = list(assemblies.values())
        self._execution = Execution(list(assemblies), buffers, options, on_gpu, parts)
        self.kernels = [Kernel(x, self._assemblies) for x in self._execution.kernels]
        self.computed = {at for assembly in assemblies.values() for at in assembly.names}
        self.computed |= {twin for twin, first in self._twins.items() if first in self.computed}
        self._has_run = False

    def run(self, arrays: list[Any], beside: DeviceArray | None) -> tuple[list[Any], ErrorFlags]:
        """The arrays at each position with the kept ones among them, and the error flags."""
        memory, errors, start = [*arrays, None, None], ErrorFlags(), time.perf_counter()
        for at, found in self._execution.run(memory, beside).items():
            for place, bits in zip(self._assemblies[at].places, found, strict=False):
                if bits and place:
                    errors[place] = errors.get(place, 0) | bits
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

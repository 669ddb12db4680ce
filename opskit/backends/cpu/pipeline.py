"""Runs a group of stages on the CPU, in one launch of one kernel."""

from collections.abc import Container, Sequence
from copy import copy
from operator import itemgetter

import numpy as np

from opskit.backends.cpu import block_driver as driver
from opskit.backends.cpu import compilation
from opskit.backends.cpu.block_driver import SCRATCH, Code
from opskit.backends.cpu.block_tables import Blocks, Filled
from opskit.backends.cpu.elementwise import OnCpu, warn_of_missing_fma
from opskit.backends.cpu.finiteness import can_be_attempted
from opskit.backends.cpu.launcher import Gufunc, Launcher, sources_to_launch
from opskit.backends.cpu.stage_loops import FoldLoop, Loop, MapLoop
from opskit.backends.cpu.strided_copy import copy_tile
from opskit.internals import HeldSignals
from opskit.ir.graph import Graph
from opskit.runtime.blocking import Group
from opskit.runtime.descriptor import Descriptor
from opskit.runtime.elementwise import Description
from opskit.runtime.layouts import Shape
from opskit.runtime.options import Options
from opskit.runtime.plan_cache import plans, remember
from opskit.runtime.stages import owner_of

MIN_SHARE = 4_000  # of NumPy's ns for a thread. The work is cut no finer than that needs.
SKIPPED_ATTEMPTS = 15  # launches after a failed one, since such data tends to go on failing
_BYTE = np.dtype("B")
_NO_SCRATCH = np.empty(1, _BYTE)


class Kernel:
    """A form that only attempts, and a complete one. Each is compiled when first needed.

    No extent is known to it. `outputs` are the slots that might be read-only.
    """

    def __init__(
        self, codes: tuple[Code, ...], flags: int, slots: int, outputs: Shape, options: Options
    ) -> None:
        self.codes, self._flags, self._slots, self._outputs = codes, flags, slots, outputs
        self._options = options
        self.can_attempt, self.skips = all(can_be_attempted(code.graph) for code in codes), 0
        self.launchers: dict[bool, Launcher] = {}

    def compile(self, only_attempts: bool, plan: OnCpu) -> Launcher:
        for code in self.codes:
            warn_of_missing_fma(code.graph)
        models = [_NO_SCRATCH] * self._slots
        descriptor = Descriptor(Graph((), (), ()), models, {SCRATCH: _NO_SCRATCH})
        descriptor.outputs = list(self._outputs)
        length = len(descriptor.fields) + driver.FIELDS
        source, limit = driver.source_of(self.codes, only_attempts), self._options.thread_limit
        gufunc = Gufunc(source, length, self._flags, limit, plan.grain, plan.is_paced)
        self.launchers[only_attempts] = Launcher(gufunc, descriptor)
        return self.launchers[only_attempts]


class Pipeline(OnCpu):
    """Making one compiles nothing. The `fresh` buffers hold nothing of value before it runs.

    Its stages have these `numbers` among the sizes that `run` is given.
    """

    def __init__(
        self, group: Group, numbers: Sequence[int], options: Options, fresh: Container[int]
    ) -> None:
        self.group, self.options, self.size = group, options, group.size
        self.stages = stages = group.stages[::-1]
        buffers, windows, work, kept = group.buffers, group.windows, 0.0, []
        for stage in stages:
            work += stage.cost * stage.size
            for x in stage.writes:
                if x not in fresh and x not in windows:
                    kept.append(x)
        self.cost, threads = work / (self.size or 1), options.likely_threads
        if options.engine == "auto":
            threads = min(threads, 1 + int(work / MIN_SHARE))
        self.loops: list[Loop]
        if len(group.members) > 1:
            self.loops = [
                FoldLoop([x], buffers, 0, rows.run) if x.fold else MapLoop(x, buffers)
                for x, rows, *_ in group.members[::-1]
            ]
        elif stage.fold:
            self.loops = [FoldLoop(stages, buffers, threads)]
        else:
            self.loops = [MapLoop(stage, buffers)]
        slots, can_run_twice = dict[int, int](), not kept or self._can_run_twice(kept)
        for loop in self.loops:
            if type(loop) is FoldLoop and not can_run_twice:
                loop.code = loop.code._replace(runs_once=True)
            for x, _, _ in loop.accesses:
                if x not in slots and x not in windows:
                    slots[x] = len(slots) + 1
        self._blocks = Blocks(group, self.loops, slots, threads)
        first, *others = slots
        self._operands = itemgetter(*slots) if others else itemgetter(slice(first, first + 1))
        outputs = tuple(map(slots.__getitem__, kept))
        key = self._blocks.codes, self._blocks.flags, len(slots) + 1, outputs, options
        self._kernel: Kernel = plans.get(key) or remember(key, Kernel(*key))
        self._attempts = self._kernel.can_attempt and can_run_twice
        self._numbers = numbers
        self._latest: tuple[Sequence[int] | None, Filled] = None, ([], 0, 0)

    def resized(self, sizes: Sequence[int]) -> "Pipeline":
        """One that describes a run at these sizes."""
        twin = copy(self)
        twin.size = max(sizes[at] for at in self._numbers)
        return twin

    def _can_run_twice(self, kept: Sequence[int]) -> bool:
        """Whether what a failed attempt has stored does no harm."""
        buffers = self.group.buffers
        written = {owner_of(x, buffers) for x in kept}
        return not any(
            stage.graph.store_masks
            or any(owner_of(stage.accesses[x].buffer, buffers) in written for x in stage.inputs)
            for stage in self.stages
        )

    def describe(self) -> Description:
        source = driver.source_of(self._kernel.codes, self._attempts)
        return self._describe(driver.block_nest(), source)

    def sources(self) -> list[compilation.Source]:
        """The sources that its first run would compile."""
        if not self.size or self._attempts in self._kernel.launchers:
            return []
        source = driver.source_of(self._kernel.codes, self._attempts)
        sources = sources_to_launch(source, self.options.thread_limit)
        if self._blocks.copies:
            sources.append((compilation.source_for(copy_tile), "function"))
        return sources

    def run(self, memory: Sequence[np.ndarray], sizes: Sequence[int], start: int = 0) -> bytes:
        """The error flags of all its stages' steps in turn, or no bytes.

        A lone elementwise stage may leave out the elements before `start`.
        """
        known, filled = self._latest
        if start or sizes != known:
            filled = self._fill(sizes, start)
        kernel, attempts = self._kernel, self._attempts
        if kernel.skips > 0 and attempts:
            kernel.skips, attempts = kernel.skips - 1, False
        if not (flags := _launch(kernel.launchers[attempts], filled, self._operands(memory))):
            return flags
        if flags[driver.FAILED]:
            with HeldSignals():  # the attempt may have left an output half written
                complete = kernel.launchers.get(False) or kernel.compile(False, self)
                flags = _launch(complete, filled, self._operands(memory))
            kernel.skips = SKIPPED_ATTEMPTS
        return flags[driver.FIRST_FLAG :]

    def _fill(self, sizes: Sequence[int], start: int) -> Filled:
        if self._attempts not in self._kernel.launchers:
            self._kernel.compile(self._attempts, self)
        own = [sizes[at] for at in self._numbers]
        filled = self._blocks.fill(own, self.options.thread_limit, start)
        self._latest = None if start else sizes, filled
        return filled


def _launch(launcher: Launcher, filled: Filled, operands: Sequence[np.ndarray]) -> bytes:
    (launches, size, cleared), flags = filled, b""
    if size == cleared:
        scratch = np.zeros(size, _BYTE) if size else _NO_SCRATCH
    else:
        scratch = np.empty(size, _BYTE)
        if cleared:
            scratch[-cleared:].fill(0)
    for fields in launches:
        if (found := launcher.try_launch(fields, scratch, *operands)) is False:
            found = launcher.launch(fields, scratch, *operands)
        if found:
            flags = bytes(map(int.__or__, flags, found)) if flags else found
    return flags

"""Runs a group of stages on the CPU, in one launch of one kernel."""

from collections.abc import Callable, Container, Sequence
from copy import copy
from operator import itemgetter
from typing import Any

import numpy as np

from opskit.backends.cpu import block_driver as driver
from opskit.backends.cpu import compilation
from opskit.backends.cpu.block_driver import SCRATCH, Code
from opskit.backends.cpu.block_tables import NO_SCRATCH, Blocks, Filled
from opskit.backends.cpu.elementwise import OnCpu, warn_of_missing_fma
from opskit.backends.cpu.finiteness import can_be_attempted
from opskit.backends.cpu.launcher import Launcher, sources_to_launch
from opskit.backends.cpu.stage_loops import FoldLoop, Loop, MapLoop
from opskit.internals import HeldSignals
from opskit.ir.graph import Graph
from opskit.runtime.blocking import Group
from opskit.runtime.descriptor import Descriptor, Fields
from opskit.runtime.elementwise import Description
from opskit.runtime.layouts import Shape
from opskit.runtime.options import Options
from opskit.runtime.plan_cache import plans, remember
from opskit.runtime.stages import owner_of

MIN_SHARE = 4_000  # of NumPy's ns for a thread. The work is cut no finer than that needs.
MAX_BLOCKS_PER_THREAD = 8  # each takes about 0.1 us to claim and begin, so short work has fewer
SKIPPED_ATTEMPTS = 15  # launches after a failed one, since such data tends to go on failing


def _items_at(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    first, *others = places
    return itemgetter(*places) if others else itemgetter(slice(first, first + 1))


class Kernel:
    """A form that only attempts, and a complete one. Each is compiled when first needed.

    No extent is known to it. `outputs` are the slots that might be read-only.
    """

    def __init__(
        self, codes: tuple[Code, ...], flags: int, slots: int, outputs: Shape, can_run_twice: bool
    ) -> None:
        self.codes, self._flags, self._slots, self._outputs = codes, flags, slots, outputs
        self._skips = 0
        self.attempts = can_run_twice and all(can_be_attempted(code.graph) for code in codes)
        self.launchers: dict[bool, Launcher] = {}
        self.try_launch: Callable[..., bytes | bool]  # of the form whose turn it is

    def compile(self, only_attempts: bool, plan: OnCpu) -> None:
        for code in self.codes:
            warn_of_missing_fma(code.graph)
        models = [NO_SCRATCH] * self._slots
        descriptor = Descriptor(Graph((), (), ()), models, {SCRATCH: NO_SCRATCH})
        descriptor.outputs = list(self._outputs)
        length = len(descriptor.fields) + driver.FIELDS
        source = driver.source_of(self.codes, only_attempts)
        launcher = Launcher(plan.gufunc(source, length, self._flags), descriptor)
        self.try_launch, self.launchers[only_attempts] = launcher.try_launch, launcher

    def skip_attempts(self) -> None:
        self._skips, self.try_launch = SKIPPED_ATTEMPTS, self._skipping

    def _skipping(self, *arguments: object) -> bytes | bool:
        self._skips -= 1
        if self._skips <= 0:
            self.try_launch = self.launchers[True].try_launch
        return self.launchers[False].try_launch(*arguments)


class Pipeline(OnCpu):
    """Making one compiles nothing. The `fresh` buffers hold nothing of value before it runs.

    Its stages have these `numbers` among the sizes that `fill` is given.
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
        per_thread = MAX_BLOCKS_PER_THREAD
        if options.engine == "auto":
            shares = int(work / MIN_SHARE)
            threads, per_thread = min(threads, 1 + shares), min(per_thread, shares // 2 or 1)
        self.loops: list[Loop]
        if len(group.members) > 1:
            self.loops = [
                FoldLoop([x], buffers, 0, run=rows.run) if x.fold else MapLoop(x, buffers, 1)
                for x, rows, *_ in group.members[::-1]
            ]
        elif stage.fold:
            self.loops = [FoldLoop(stages, buffers, threads, per_thread)]
        else:
            self.loops = [MapLoop(stage, buffers, threads)]
        slots, can_run_twice = dict[int, int](), not kept or self._can_run_twice(kept)
        for loop in self.loops:
            if type(loop) is FoldLoop and not can_run_twice:
                loop.code = loop.code._replace(runs_once=True)
            for x, _, _ in loop.accesses:
                if x not in slots and x not in windows:
                    slots[x] = len(slots) + 1
        self._blocks = Blocks(group, self.loops, slots, threads * per_thread)
        assert not (can_run_twice and group.seam)  # a failed attempt repeats only its own launch
        self._operands = _items_at([*slots])
        outputs = tuple(map(slots.__getitem__, kept))
        traits = self._blocks.codes, self._blocks.flags, len(slots) + 1, outputs, can_run_twice
        key = options, *traits
        self._kernel: Kernel = plans.get(key) or remember(key, Kernel(*traits))
        self._sizes, self._limit = _items_at(numbers), options.thread_limit

    def resized(self, sizes: Sequence[int]) -> "Pipeline":
        """One that describes a run at these sizes."""
        twin = copy(self)
        twin.size = max(self._sizes(sizes))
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
        source = driver.source_of(self._kernel.codes, self._kernel.attempts)
        return self._describe(driver.block_nest(), source)

    def sources(self) -> list[compilation.Source]:
        """The sources that its first run would compile."""
        if not self.size or self._kernel.launchers:
            return []
        source = driver.source_of(self._kernel.codes, self._kernel.attempts)
        sources = sources_to_launch(source, self.options.thread_limit)
        sources += [(compilation.source_for(x), "function") for x in self._blocks.routines.values()]
        return sources

    def fill(self, sizes: Sequence[int], start: int = 0) -> Filled:
        """What `run` needs to know of these sizes.

        A lone elementwise stage may leave out the elements before `start`.
        """
        if not self._kernel.launchers:
            self._kernel.compile(self._kernel.attempts, self)
        return self._blocks.fill(self._sizes(sizes), self._limit, start)

    def run(self, memory: Sequence[np.ndarray], filled: Filled) -> bytes:
        """The error flags of all its stages' steps in turn, or no bytes."""
        launches, new_scratch = filled
        scratch, operands, found = new_scratch(), self._operands(memory), b""
        for fields in launches:
            if flags := self._kernel.try_launch(fields, scratch, *operands):
                flags = self._completed(flags, fields, new_scratch, (scratch, *operands))
                found = bytes(map(int.__or__, found, flags)) if found and flags else found or flags
        return found

    def _completed(
        self,
        flags: bytes | bool,
        fields: Fields,
        new_scratch: Callable[[], np.ndarray],
        operands: Sequence[np.ndarray],
    ) -> bytes:
        """The flags of a launch, which may have been declined, or be a failed attempt."""
        kernel = self._kernel
        if isinstance(flags, bool):
            flags = kernel.launchers[kernel.attempts].launch(fields, operands)
        if flags and flags[driver.FAILED]:
            with HeldSignals():  # the attempt may have left an output half written
                if False not in kernel.launchers:
                    kernel.compile(False, self)
                flags = kernel.launchers[False].launch(fields, (new_scratch(), *operands[1:]))
            kernel.skip_attempts()
        return flags[driver.FIRST_FLAG :]

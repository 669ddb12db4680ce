"""Runs a group of stages on the CPU, in one launch of one kernel."""

from array import array
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opskit.backends.cpu import block_driver as driver
from opskit.backends.cpu.block_driver import SCRATCH, Code
from opskit.backends.cpu.codegen import SMALLEST_TILE
from opskit.backends.cpu.elementwise import (
    BEYOND_THE_CACHE,
    OnCpu,
    streaming_pays,
    strided_copy_address,
    warn_of_missing_fma,
)
from opskit.backends.cpu.finiteness import can_be_attempted
from opskit.backends.cpu.launcher import Gufunc, Launcher
from opskit.backends.cpu.stage_loops import FoldLoop, Loop, MapLoop
from opskit.backends.cpu.threads import pool
from opskit.backends.memory import CACHE_LINE
from opskit.internals import deferring_interrupts
from opskit.ir.graph import Graph
from opskit.ir.loops import divide_up
from opskit.runtime.blocking import Group, Member
from opskit.runtime.descriptor import Descriptor, Fields, is_copied
from opskit.runtime.descriptor_fields import DIRECT, SIZE, SLOTS, SPAN, STREAMED, STRIDED_COPY
from opskit.runtime.elementwise import Description
from opskit.runtime.options import Options
from opskit.runtime.plan_cache import plans, remember
from opskit.runtime.stages import Role, owner_of

MAX_BLOCK, BLOCKS_PER_THREAD = 2**15, 8  # elements in a block of a lone loop, and such blocks
MIN_SHARE = 4_000  # of NumPy's ns for a thread. A reduction is cut no finer than that needs.
SKIPPED_ATTEMPTS = 15  # launches after a failed one, since such data tends to go on failing
_NO_SCRATCH = np.empty(1, np.uint8)

Place = tuple[int, int, int]  # an offset in the scratch memory, and what a thread and a block add


class Kernel(NamedTuple):
    """All that a launcher is made from. No extent is among it."""

    loops: tuple[tuple[Code, int], ...]
    slots: int
    outputs: tuple[int, ...]  # that may be read-only
    limit: int
    is_paced: bool


class Pass(NamedTuple):
    """One launch: the fields that it sets, and the table that one of those points to."""

    changes: dict[int, int]
    table: Fields


def _lines(size: int) -> int:
    """With one to spare, so that windows do not compete for the same sets of the cache."""
    return CACHE_LINE * (divide_up(size, CACHE_LINE) + 1)


def _first_fit(sizes: Mapping[int, int], lives: Mapping[int, range]) -> dict[int, int]:
    """Offsets at which no two buffers that are in use together overlap."""
    offsets: dict[int, int] = {}
    for x, life in lives.items():
        at = 0
        for other in sorted(
            (y for y in offsets if life.start in lives[y]), key=offsets.__getitem__
        ):
            if at + sizes[x] > offsets[other]:
                at = max(at, offsets[other] + sizes[other])
        offsets[x] = at
    return offsets


class _Launchers:
    """A kernel that only attempts, and a complete one. Each is compiled when first needed."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._made = kernel, dict[bool, Launcher]()
        self.can_attempt = all(can_be_attempted(code.graph) for code, _ in kernel.loops)
        self.skips = 0

    def get(self, only_attempts: bool, grain: int) -> Launcher:
        if only_attempts not in self._made:
            loops, slots, outputs, limit, is_paced = self._kernel
            for code, _ in loops:
                warn_of_missing_fma(code.graph)
            models = [_NO_SCRATCH] * slots
            descriptor = Descriptor(Graph((), (), ()), models, {SCRATCH: _NO_SCRATCH})
            descriptor.outputs = list(outputs)
            length, steps = len(descriptor.fields) + driver.FIELDS, sum(x for _, x in loops) + 1
            source = driver.source_of(loops, only_attempts)
            gufunc = Gufunc(source, length, steps, limit, grain, is_paced)
            self._made[only_attempts] = Launcher(gufunc, descriptor, [0] * driver.FIELDS)
        return self._made[only_attempts]


class Pipeline(OnCpu):
    """Making one compiles nothing. The `fresh` buffers hold nothing of value before it runs."""

    def __init__(self, group: Group, options: Options, fresh: Container[int]) -> None:
        self.group, self.options, self.size = group, options, group.size
        self.stages, buffers = group.stages[::-1], group.buffers
        work = sum([stage.cost * stage.size for stage in self.stages])
        self.cost = work / (self.size or 1)
        self._threads = options.likely_threads
        if self.is_paced:
            self._threads = min(self._threads, 1 + int(work / MIN_SHARE))
        self.loops: list[Loop]
        if len(group.members) > 1:
            self.loops = [
                FoldLoop([x], buffers, 0) if x.fold else MapLoop(x, buffers) for x in self.stages
            ]
        elif self.stages[0].fold:
            self.loops = [FoldLoop(self.stages, buffers, self._threads)]
        else:
            self.loops = [MapLoop(self.stages[0], buffers)]
        touched = (access.buffer for loop in self.loops for access in loop.accesses)
        self._buffers = [x for x in dict.fromkeys(touched) if x not in group.windows]
        self._slots = {x: slot for slot, x in enumerate(self._buffers, SCRATCH + 1)}
        kept = [x for stage in self.stages for x in stage.writes if x not in fresh]
        outputs = tuple([self._slots[x] for x in kept if x in self._slots])
        codes = tuple([(loop.code, loop.steps) for loop in self.loops])
        self._kernel = Kernel(
            codes, 1 + len(self._slots), outputs, options.thread_limit, self.is_paced
        )
        self._launchers: _Launchers = plans.get(self._kernel) or remember(
            self._kernel, _Launchers(self._kernel)
        )
        self._attempts = self._launchers.can_attempt and (not outputs or self._can_run_twice(kept))
        self._launcher: Launcher | None = None
        self._passes, self._scratch_bytes = list[Pass](), 0
        self._new_scratch = np.zeros if self.loops[0].scratch_bytes else np.empty

    def _can_run_twice(self, kept: Sequence[int]) -> bool:
        """Whether what a failed attempt has stored does no harm."""
        buffers = self.group.buffers
        written = {owner_of(x, buffers) for x in kept if x not in self.group.windows}
        return not any(
            stage.graph.store_masks
            or any(owner_of(stage.accesses[x].buffer, buffers) in written for x in stage.inputs)
            for stage in self.stages
        )

    def describe(self) -> Description:
        source = driver.source_of(self._kernel.loops, self._attempts)
        return self._describe(driver.block_nest(), source)

    def compile(self) -> Launcher:
        """What the first run needs."""
        self._scratch_bytes, self._passes = _Layout(self).finish()
        self._launcher = self._launchers.get(self._attempts, self.grain)
        return self._launcher

    def run(self, memory: Sequence[np.ndarray]) -> bytes:
        """The error flags of all its stages' steps in turn, or no bytes."""
        launcher, launchers = self._launcher or self.compile(), self._launchers
        if launchers.skips > 0 and self._attempts:
            launchers.skips -= 1
            launcher = launchers.get(False, self.grain)
        flags = self._launch(launcher, memory)
        if flags and flags[-1]:
            with deferring_interrupts():  # the attempt may have left an output half written
                flags = self._launch(launchers.get(False, self.grain), memory)
            launchers.skips = SKIPPED_ATTEMPTS
        return flags

    def _launch(self, launcher: Launcher, memory: Sequence[np.ndarray]) -> bytes:
        size, flags = self._scratch_bytes, b""
        operands = [self._new_scratch(size, np.uint8) if size else _NO_SCRATCH]
        operands += map(memory.__getitem__, self._buffers)
        for changes, _table in self._passes:
            if found := launcher.run(operands, changes):
                flags = bytes(map(int.__or__, flags, found)) if flags else found
        return flags


class _Layout:
    """Cuts a pipeline into blocks, and places its windows."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._group, self._loops = pipeline, pipeline.group, pipeline.loops
        self._scratch_bytes = pipeline.loops[0].scratch_bytes
        self._places: dict[int, Place] = {}

    def finish(self) -> tuple[int, list[Pass]]:
        passes = self._in_turns() if len(self._loops) > 1 else [self._alone()]
        return self._scratch_bytes and self._scratch_bytes + CACHE_LINE, passes

    def _alone(self) -> Pass:
        (loop,), size, step = self._loops, self._pipeline.size, 1
        if isinstance(loop, MapLoop):
            self._stream(loop)
        if not loop.scratch_bytes:  # or a run might be counted twice, if its block is done again
            wanted = min(MAX_BLOCK, size // (BLOCKS_PER_THREAD * self._pipeline._threads))
            step = loop.span * max(1, wanted * loop.units // (size * loop.span))
        turn = self._turn(loop, (step, 0, 0, loop.units, 1))
        return self._pass(divide_up(loop.units, step), turn)

    def _stream(self, loop: MapLoop) -> None:
        """Not into a fresh output, whose pages the system has just cleared through the cache."""
        graph, fields, buffers = loop.code.graph, loop.fields, self._group.buffers
        if loop.units * 16 * len(loop.accesses) < BEYOND_THE_CACHE:
            return
        arrays = (graph.loads | graph.outputs).items()
        width = sum(
            dtype.itemsize for slot, dtype in arrays if fields[SLOTS + 2 * slot + 1] < SLOTS
        )
        exist = all(buffers[loop.accesses[x].buffer].role is Role.GIVEN for x in graph.outputs)
        if loop.units * width >= BEYOND_THE_CACHE and exist and streaming_pays():
            fields[SPAN] = max(SMALLEST_TILE, loop.span // 4)
            for at in (SLOTS + 2 * slot + 1 for slot in graph.outputs):
                fields[at] = STREAMED if fields[at] == DIRECT else fields[at]

    def _in_turns(self) -> list[Pass]:
        group, (origin, step, blocks) = self._group, self._group.blocks()
        seam, last = group.quantum * divide_up(group.seam, group.quantum), len(self._loops) - 1
        members = list(zip(self._loops, group.members[::-1], strict=True))

        def one_pass(start: int, length: int, turns: range) -> Pass:
            table = []
            for number, (loop, member) in enumerate(members):
                table += self._member(loop, member, start, step, length * (number in turns))
            return self._pass(blocks, table)

        self._place_windows(step, blocks)
        inside = one_pass(origin, step - seam, range(last + 1))
        if not seam:
            return [inside]
        # The rows that other blocks read are computed first, and stored last.
        for x in group.windows & group.stages[0].touches:
            size = self._window_bytes(x, seam)
            self._places[x] = self._reserve(blocks * size), 0, size
        start = origin + step - seam
        return [
            one_pass(start, seam, range(last)),
            inside,
            one_pass(start, seam, range(last, last + 1)),
        ]

    def _reserve(self, size: int) -> int:
        self._scratch_bytes += _lines(size)
        return self._scratch_bytes - _lines(size)

    def _window_bytes(self, buffer: int, rows: int) -> int:
        span = self._group.spans[buffer]
        assert span
        return _lines(int(span.scale * rows) + max(0, span.last - span.first))

    def _place_windows(self, step: int, blocks: int) -> None:
        if sizes := {x: self._window_bytes(x, step) for x in self._group.windows}:
            offsets = _first_fit(sizes, self._group.lifetimes())
            each, limit = (
                max(offsets[x] + sizes[x] for x in sizes),
                self._pipeline.options.thread_limit,
            )
            start = self._reserve(each * (min(limit, pool().limit, blocks) if limit > 1 else 1))
            self._places = {x: (start + offset, each, 0) for x, offset in offsets.items()}

    def _member(self, loop: Loop, member: Member, start: int, step: int, length: int) -> list[int]:
        """In block b it takes `length` of the group's rows, from `start + b * step`."""
        _, rows, scale, first, last = member
        edges = int(scale * start) + first, int(scale * (start + length - step)) + last
        total = rows.total if length else 0
        return self._turn(
            loop, (int(scale * step), *edges, total, loop.units // rows.total), start, step
        )

    def _turn(self, loop: Loop, rows: tuple[int, ...], start: int = 0, step: int = 0) -> list[int]:
        places, slots = list[int](), self._pipeline._slots
        for number, offset, _ in loop.accesses:
            if number in slots:
                places += slots[number], offset, 0, 0
                continue
            (window, per_thread, per_block), span = self._places[number], self._group.spans[number]
            assert span
            offset += window - int(span.scale * start) - span.first
            places += SCRATCH, offset, per_thread, per_block - int(span.scale * step)
        if loop.scratch_bytes:
            places += SCRATCH, 0, 0, 0
        length = driver.PLACES + len(places) + len(loop.fields)
        return [*rows, len(places) // driver.PLACE_FIELDS, length, *places, *loop.fields]

    def _pass(self, blocks: int, turns: list[int]) -> Pass:
        table, span = array("q", turns), divide_up(self._pipeline.size, blocks)
        tail = SLOTS + 2 * self._pipeline._kernel.slots
        changes = {SIZE: span * blocks, SPAN: span, tail + driver.BLOCKS: blocks}
        changes[tail + driver.TABLE] = table.buffer_info()[0]
        changes[tail + driver.TABLE_BYTES] = 8 * len(table)
        if any(is_copied(loop.fields, len(loop.accesses)) for loop in self._loops):
            changes[STRIDED_COPY] = strided_copy_address()
        return Pass(changes, table)

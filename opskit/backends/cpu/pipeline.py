"""Runs a group of stages in one launch: each thread takes a block through all of them."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from opskit.backends.cpu import block_driver as driver
from opskit.backends.cpu import compilation
from opskit.backends.cpu import reduction_tree as tree
from opskit.backends.cpu.elementwise import CpuPlan, OnCpu
from opskit.backends.cpu.launcher import Gufunc, Launcher, address_of, record
from opskit.backends.cpu.reduction import CpuReductionPlan
from opskit.backends.cpu.reduction_codegen import unit_nest
from opskit.backends.cpu.threads import pool
from opskit.backends.memory import CACHE_LINE
from opskit.ir.graph import Graph
from opskit.ir.loops import divide_up
from opskit.runtime.blocking import BLOCK_BYTES, Group, Member
from opskit.runtime.descriptor import Descriptor, Fields, address
from opskit.runtime.descriptor_fields import BUFFERED, ORIGIN, SIZE, SLOTS, SPAN
from opskit.runtime.elementwise import Description
from opskit.runtime.layouts import unreadable
from opskit.runtime.options import Options
from opskit.runtime.stages import Stage

SCRATCH = 0  # the slot of the windows, seams and partial results


class Patch(NamedTuple):
    at: int
    slot: int = -1
    per_thread: int = 0
    per_block: int = 0
    per_row: int = 0
    per_count: int = 0
    times: int = 1
    over: int = 1


class Turn(NamedTuple):
    """A stage's part in each block, as the driver reads it."""

    stage: Stage
    fields: Fields
    patches: list[Patch]
    rows: tuple[int, int, int, int, int]  # from STEP to ROWS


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


class Pipeline(OnCpu):
    """Making one compiles nothing. `run` takes the memory of each buffer but the windows."""

    def __init__(self, group: Group, options: Options) -> None:
        self.group, self.options, self.stages = group, options, group.stages[::-1]
        self.size = group.size
        self.cost = sum(stage.cost * stage.size for stage in self.stages) / self.size
        self._buffers = sorted(set().union(*(x.touches for x in self.stages)) - group.windows)
        self._slots = {x: slot for slot, x in enumerate(self._buffers, SCRATCH + 1)}
        self._plans = {stage: self._plan(stage) for stage in self.stages}
        self._steps = [stage.graph.steps + bool(stage.fold) for stage in self.stages]
        self._errors_at = dict(zip(self.stages, accumulate(self._steps, initial=0), strict=False))
        self._scratch_bytes, self._records = 0, list[Fields]()
        self._partials: dict[Stage, int] = {}  # where a reduction's first pass leaves them
        self._lock = threading.Lock()  # two threads must not both lay the scratch memory out

    def describe(self) -> Description:
        sources = dict.fromkeys(plan.describe()[-1] for plan in self._plans.values())
        return self._describe(unit_nest(), "\n".join(sources))

    def run(self, memory: Sequence[Any]) -> list[bytes]:
        """The error flags of each stage."""
        with self._lock:
            launchers = self._launchers
        scratch = np.empty(self._scratch_bytes + CACHE_LINE, np.uint8)
        scratch = scratch[-address(scratch) % CACHE_LINE :]
        operands = [scratch, *(memory[x] for x in self._buffers)]
        found = [flags for launcher in launchers if (flags := launcher.run(operands))]
        for stage, offset in self._partials.items():
            own = [memory[access.buffer] for access in stage.accesses]
            later = self._plans[stage].later_passes(own, scratch[offset:])
            found += [bytes(self._errors_at[stage]) + flags for flags in later if flags]
        if not found:
            return []
        flags = np.bitwise_or.reduce([list(x.ljust(sum(self._steps), b"\0")) for x in found])
        return [bytes(x.tolist()) for x in np.split(flags, list(self._errors_at.values())[1:])]

    def _plan(self, stage: Stage) -> Any:
        """Over whole arrays without memory, on one thread."""
        models, options = [], self.options._replace(engine="serial")
        for slot, (number, _, strides) in enumerate(stage.accesses):
            dtype = self.group.buffers[number].dtype
            if strides is None:
                models.append(np.empty((), dtype))
            else:
                model = unreadable(dtype, stage.shape_of(slot), strides)
                models.append(model if stage.fold else model.transpose(stage.walk))
        if stage.fold:
            name, axes, *_ = stage.fold
            manner = stage.manner(keepdims=True)
            return CpuReductionPlan(stage.graph, name, models[:-1], axes, options, 0, **manner)
        plan = CpuPlan(stage.graph, models, options, 0, "C")
        plan.may_stream = False
        return plan

    def _reserve(self, size: int) -> int:
        self._scratch_bytes += _lines(size)
        return self._scratch_bytes - _lines(size)

    def _launcher_of(self, stage: Stage) -> Launcher:
        plan = self._plans[stage]
        return plan.passes[0][1] if stage.fold else plan.launcher

    @cached_property
    def _launchers(self) -> list[Launcher]:
        if not self.group.members:
            blocks = divide_up(self.size * 8, BLOCK_BYTES)
            return [self._launcher(blocks, [self._share(x, blocks) for x in self.stages])]
        group, (origin, step, blocks) = self.group, self.group.blocks()
        members, seam = group.members[::-1], group.quantum * divide_up(group.seam, group.quantum)
        places = dict(self._windows(step, blocks))
        inside = [self._turn(x, places, origin, step, step - seam) for x in members]
        if not seam:
            return [self._launcher(blocks, inside)]
        # The rows that other blocks read are computed first, and stored last.
        for x in group.windows & self.stages[-1].touches:
            size = self._window_bytes(x, seam)
            places[x] = self._reserve(blocks * size), 0, size
        *before, after = (self._turn(x, places, origin + step - seam, step, seam) for x in members)
        return [self._launcher(blocks, turns) for turns in (before, inside, [after])]

    def _window_bytes(self, buffer: int, rows: int) -> int:
        span = self.group.spans[buffer]
        assert span
        return _lines(int(span.scale * rows) + max(0, span.last - span.first))

    def _windows(self, step: int, blocks: int) -> Iterator[tuple[int, tuple[int, int, int]]]:
        """Each one's offset in the scratch memory, and what a thread and a block add to that."""
        sizes = {x: self._window_bytes(x, step) for x in self.group.windows}
        offsets = _first_fit(sizes, self.group.lifetimes())
        each = max((offsets[x] + sizes[x] for x in sizes), default=0)
        limit = self.options.thread_limit
        start = self._reserve(each * (min(limit, pool().limit, blocks) if limit > 1 else 1))
        return ((x, (start + offset, each, 0)) for x, offset in offsets.items())

    def _turn(
        self, member: Member, places: Mapping[int, Any], start: int, step: int, length: int
    ) -> Turn:
        """In block b it takes `length` of the group's rows, from `start + b * step`."""
        stage, rows, scale, first, last = member
        fields, patches = self._launcher_of(stage).fields[:], []
        for slot, (number, offset, _) in enumerate(stage.accesses):
            at, stride = SLOTS + 2 * slot, rows.strides.get(slot, 0)
            if number in places and (span := self.group.spans[number]):
                window, per_thread, per_block = places[number]
                offset += window - int(span.scale * start) - span.first
                per_block -= int(span.scale * step)
                patches.append(Patch(at, SCRATCH, per_thread, per_block, stride))
            else:
                patches.append(Patch(at, self._slots[number], per_row=stride))
            fields[at] = offset
            is_read = any(stage.accesses[x].buffer == number for x in stage.graph.loads)
            if slot in stage.graph.outputs and is_read and fields[at + 1] < SLOTS:
                fields[at + 1] = BUFFERED
        fields[SIZE], row_size = 0, stage.size // rows.total
        patches.append(Patch(ORIGIN, per_row=row_size))
        if stage.fold:
            shape = len(self._plans[stage].descriptor.fields)
            trees, fields[shape + tree.OUTER] = fields[shape + tree.OUTER] // rows.total, 0
            per_unit, strips = fields[shape + tree.TREES], fields[shape + tree.STRIPS]
            patches.append(Patch(shape + tree.OUTER, per_count=trees))
            patches.append(Patch(SIZE, per_count=strips, times=trees, over=per_unit))
            fields[shape + tree.AHEAD] *= stage.touches.isdisjoint(places.keys() - stage.writes)
        else:
            patches.append(Patch(SIZE, per_count=row_size))
        edges = int(scale * start) + first, int(scale * (start + length - step)) + last
        return Turn(stage, fields, patches, (int(scale * step), 1, *edges, rows.total))

    def _share(self, stage: Stage, blocks: int) -> Turn:
        """Each block takes its share of a reduction's units, which go through memory in order."""
        plan = self._plans[stage]
        plan.shares = divide_up(blocks, 8)
        (first, launcher), shape = plan.passes[0], len(plan.descriptor.fields)
        fields = launcher.fields[:]
        fields[SIZE] = 0
        patches = [Patch(SIZE, per_count=1), Patch(shape + tree.FIRST_UNIT, per_row=1)]
        for slot, (number, offset, _) in enumerate(stage.accesses):
            fields[SLOTS + 2 * slot] = offset
            patches.append(Patch(SLOTS + 2 * slot, self._slots[number]))
        if first.bytes_left:
            fields[shape + tree.TARGET] = self._partials[stage] = self._reserve(first.bytes_left)
            patches.append(Patch(shape + tree.TARGET, SCRATCH))
        return Turn(stage, fields, patches, (first.units, blocks, 0, 0, first.units))

    def _launcher(self, blocks: int, turns: Sequence[Turn]) -> Launcher:
        kernels: list[int] = []
        for stage, fields, patches, rows in turns:
            self._records += fields, (listed := record({}, 0, chain(*patches)))
            kernels += self._launcher_of(stage).gufunc.address, address_of(fields), 8 * len(fields)
            kernels += address_of(listed), len(patches), self._errors_at[stage], *rows
        self._records.append(table := record({}, 0, kernels))
        slots = [np.empty(blocks, np.uint8)] * (1 + len(self._buffers))
        descriptor = Descriptor(Graph((), (), ()), slots, {SCRATCH: slots[0]})
        descriptor.fields[SPAN] = 1
        source, length = compilation.source_for(driver.run_blocks), len(descriptor.fields)
        grain = math.ceil(self.grain * blocks / self.size)
        limit = self.options.thread_limit
        gufunc = Gufunc(source, length + driver.FIELDS, sum(self._steps), limit, grain)
        most = 8 * max(len(turn.fields) for turn in turns)
        return Launcher(gufunc, descriptor, (address_of(table), len(turns), most))

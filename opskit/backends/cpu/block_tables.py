"""Cuts a group's loops into blocks, places its windows, and writes the driver's tables."""

from array import array
from collections.abc import Mapping, Sequence

import numpy as np

from opskit.backends.cpu.block_driver import (
    BLOCKS,
    PLACE_FIELDS,
    PLACES,
    SCRATCH,
    TABLE,
    TABLE_BYTES,
)
from opskit.backends.cpu.elementwise import strided_copy_address
from opskit.backends.cpu.stage_loops import Loop, MapLoop
from opskit.backends.cpu.threads import pool
from opskit.backends.memory import CACHE_LINE
from opskit.ir.loops import divide_up
from opskit.runtime.blocking import Group, Member
from opskit.runtime.descriptor import Fields
from opskit.runtime.descriptor_fields import SIZE, SLOTS, SPAN, STRIDED_COPY

MAX_BLOCK, BLOCKS_PER_THREAD = 2**15, 8  # elements in a block of a lone loop, and such blocks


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


class Blocks:
    """`launches` has the fields that each launch sets. `slots` numbers the buffers that are whole.

    The work is cut for `threads`, and up to `limit` may run it.
    """

    def __init__(
        self,
        group: Group,
        loops: Sequence[Loop],
        slots: Mapping[int, int],
        threads: int,
        limit: int,
    ) -> None:
        self._group, self._loops, self._slots = group, loops, slots
        self.launches: list[dict[int, int]] = []
        self._tables: list[Fields] = []
        # Each window's offset in the scratch memory, and what a thread and a block add to that.
        self._places: dict[int, tuple[int, int, int]] = {}
        self.scratch_bytes = loops[0].scratch_bytes
        self.allocate = np.zeros if self.scratch_bytes else np.empty  # for the runs' counters
        if len(loops) == 1:
            self._alone(loops[0], threads)
        else:
            self._in_turns(limit)
        if self.scratch_bytes:
            self.scratch_bytes += CACHE_LINE  # the driver aligns it

    def _alone(self, loop: Loop, threads: int) -> None:
        size, step = self._group.size, 1
        if isinstance(loop, MapLoop):
            loop.stream_if_large(self._group.buffers)
        if not loop.scratch_bytes:  # or a run might be counted twice, if its block is done again
            wanted = min(MAX_BLOCK, size // (BLOCKS_PER_THREAD * threads))
            step = loop.span * (wanted * loop.units // (size * loop.span) or 1)
        self._add_launch(divide_up(loop.units, step), self._turn(loop, (step, 0, 0, loop.units, 1)))

    def _in_turns(self, limit: int) -> None:
        group, (origin, step, blocks) = self._group, self._group.blocks()
        seam, last = group.quantum * divide_up(group.seam, group.quantum), len(self._loops) - 1
        members = list(zip(self._loops, group.members[::-1], strict=True))

        def table(start: int, length: int, turns: range) -> list[int]:
            fields = []
            for number, (loop, member) in enumerate(members):
                fields += self._member(loop, member, start, step, length if number in turns else 0)
            return fields

        self._place_windows(step, min(limit, pool().limit, blocks) if limit > 1 else 1)
        inside = table(origin, step - seam, range(last + 1))
        if not seam:
            return self._add_launch(blocks, inside)
        # The rows that other blocks read are computed first, and stored last.
        for x in group.windows & group.stages[0].touches:
            size = self._window_bytes(x, seam)
            self._places[x] = self._reserve(blocks * size), 0, size
        self._add_launch(blocks, table(origin + step - seam, seam, range(last)))
        self._add_launch(blocks, inside)
        self._add_launch(blocks, table(origin + step - seam, seam, range(last, last + 1)))

    def _reserve(self, size: int) -> int:
        self.scratch_bytes += _lines(size)
        return self.scratch_bytes - _lines(size)

    def _window_bytes(self, buffer: int, rows: int) -> int:
        span = self._group.spans[buffer]
        assert span
        return _lines(int(span.scale * rows) + max(0, span.last - span.first))

    def _place_windows(self, step: int, threads: int) -> None:
        if sizes := {x: self._window_bytes(x, step) for x in self._group.windows}:
            offsets = _first_fit(sizes, self._group.lifetimes())
            each = max(offsets[x] + sizes[x] for x in sizes)
            start = self._reserve(each * threads)
            self._places = {x: (start + offset, each, 0) for x, offset in offsets.items()}

    def _member(self, loop: Loop, member: Member, start: int, step: int, length: int) -> list[int]:
        """In block b it takes `length` of the group's rows, from `start + b * step`."""
        _, rows, scale, first, last = member
        edges = int(scale * start) + first, int(scale * (start + length - step)) + last
        total, row_size = rows.total if length else 0, loop.units // rows.total
        return self._turn(loop, (int(scale * step), *edges, total, row_size), start, step)

    def _turn(self, loop: Loop, rows: tuple[int, ...], start: int = 0, step: int = 0) -> list[int]:
        places: list[int] = []
        for number, offset, _ in loop.accesses:
            if number in self._slots:
                places += self._slots[number], offset, 0, 0
                continue
            (window, per_thread, per_block), span = self._places[number], self._group.spans[number]
            assert span
            offset += window - int(span.scale * start) - span.first
            places += SCRATCH, offset, per_thread, per_block - int(span.scale * step)
        if loop.scratch_bytes:
            places += SCRATCH, 0, 0, 0
        length = PLACES + len(places) + len(loop.fields)
        return [*rows, len(places) // PLACE_FIELDS, length, *places, *loop.fields]

    def _add_launch(self, blocks: int, turns: list[int]) -> None:
        self._tables.append(table := array("q", turns))
        span, tail = divide_up(self._group.size, blocks), SLOTS + 2 * (len(self._slots) + 1)
        changes = {SIZE: span * blocks, SPAN: span, tail + BLOCKS: blocks}
        changes[tail + TABLE], changes[tail + TABLE_BYTES] = table.buffer_info()[0], 8 * len(table)
        for loop in self._loops:
            if loop.copies:
                changes[STRIDED_COPY] = strided_copy_address()
        self.launches.append(changes)

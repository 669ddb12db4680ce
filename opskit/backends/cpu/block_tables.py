"""Cuts a group's loops into blocks, places its windows, and writes the driver's tables."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain, repeat
from struct import Struct

import numpy as np

from opskit.backends.cpu import reduction_units
from opskit.backends.cpu.block_driver import (
    BLOCKS,
    CURSOR_BYTES,
    FIELDS,
    FIRST,
    FIRST_FLAG,
    LAST,
    OFFSET,
    OPERANDS,
    PLACE_FIELDS,
    PLACES,
    ROWS,
    SCRATCH,
    TABLE,
    TABLE_BYTES,
)
from opskit.backends.cpu.elementwise import address_of_routine
from opskit.backends.cpu.stage_loops import Loop, MapLoop
from opskit.backends.cpu.threads import pool
from opskit.backends.memory import CACHE_LINE
from opskit.ir.loops import divide_up
from opskit.runtime.blocking import Group, Member
from opskit.runtime.descriptor import Fields
from opskit.runtime.descriptor_fields import SIZE, SLOTS, SPAN

MAX_BLOCK = 2**15  # elements in a block of a lone loop
_SCRATCH_OFFSET = SLOTS + 2 * SCRATCH
_BYTE = np.dtype("B")
NO_SCRATCH = np.empty(1, _BYTE)
_no_scratch = repeat(NO_SCRATCH).__next__
_CUT = Struct(f"{reduction_units.FIELDS}q")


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


def _scratch(size: int, cleared: int) -> np.ndarray:
    (scratch := np.empty(size, _BYTE))[-cleared:] = 0
    return scratch


Filled = tuple[list[Fields], Callable[[], np.ndarray]]  # each launch's fields, and new scratch


class Blocks:
    """The fields of a group's launches, but for what its stages' outermost extents decide.

    `slots` numbers the buffers that are whole. A lone loop is cut into about so many `blocks`.
    """

    def __init__(
        self, group: Group, loops: Sequence[Loop], slots: Mapping[int, int], blocks: int
    ) -> None:
        self._group, self._loops, self._slots = group, loops, slots
        self._tail = SLOTS + 2 * (len(slots) + 1)
        self.codes = tuple(dict.fromkeys(loop.code for loop in loops))
        *starts, self.flags = accumulate((x.code.steps for x in loops), initial=FIRST_FLAG)
        self._first_flags = dict(zip(loops, starts, strict=True))
        self._table = self._tail + FIELDS + divide_up(self.flags, 8)
        self.routines = {at: x for loop in loops for at, x in loop.routines.items()}
        # Each launch's fields. For each loop that it runs: its number, and the positions of its
        # turn, of its last operand's offset and of its cut.
        self._launches: list[tuple[Fields, list[tuple[int, int, int, int]]]] = []
        # Each window's offset in the scratch memory, and what a thread and a block add to that.
        self._places: dict[int, tuple[int, int, int]] = {}
        self._thread_bytes = self._seam_bytes = 0
        self._row_sizes = [x.rows.size for x in group.members[::-1]] if len(loops) > 1 else []
        if len(loops) > 1:
            self._in_turns()
            return
        if isinstance(loop := loops[0], MapLoop):
            loop.stream_if_large(group.buffers)
        units, self._step = loop.units, 1
        if not loop.cut(2 * group.size)[1]:  # or a run might be counted twice, if it is done again
            wanted = min(MAX_BLOCK, group.size // blocks)
            self._step = loop.span * (wanted * units // (group.size * loop.span or 1) or 1)
        self._add_launch([self._turn(loop, (self._step, 0, 0, 0, 1))], [0])

    def fill(self, sizes: Sequence[int], limit: int, start: int) -> Filled:
        """For stages of these sizes, on up to `limit` threads. A lone one begins at `start`.

        The seams lie before the address of the scratch memory, and after it come the windows and
        the partial results.
        """
        if self._row_sizes:
            cuts = [loop.cut(size) for loop, size in zip(self._loops, sizes)]  # noqa: B905
            totals = [*map(divide_up, sizes, self._row_sizes)]
            blocks = max(1, divide_up(self._group.end(totals) - self._origin, self._step))
            windows = self._thread_bytes * (min(limit, pool().limit, blocks) if limit > 1 else 1)
        else:
            cuts = [cut := self._loops[0].cut(sizes[0])]
            totals, blocks, windows = [cut[0]], divide_up(cut[0] - start, self._step), 0
        launches, end, span = [], windows, divide_up(max(sizes) - start, blocks)
        seams = blocks * self._seam_bytes
        for template, turns in self._launches:
            launches.append(fields := template[:])
            fields[SPAN], fields[SIZE], fields[self._tail + BLOCKS] = span, span * blocks, blocks
            fields[_SCRATCH_OFFSET] = seams
            for at, routine in self.routines.items():
                fields[at] = address_of_routine(routine)
            for number, at, last_offset, cut_at in turns:
                fields[at + ROWS], (_, partials, own) = totals[number], cuts[number]
                if start:
                    fields[at + FIRST] = fields[at + LAST] = start
                if own:
                    fields[last_offset] = end
                    _CUT.pack_into(fields, 8 * cut_at, *own)
                    end += divide_up(partials, CACHE_LINE) * CACHE_LINE
        if not (end or seams):
            return launches, _no_scratch
        size = seams + end + CACHE_LINE  # by which the driver aligns it
        if end == windows:
            return launches, partial(np.empty, size, _BYTE)
        if seams or windows:
            return launches, partial(_scratch, size, end - windows + CACHE_LINE)
        return launches, partial(np.zeros, size, _BYTE)

    def _in_turns(self) -> None:
        group, members = self._group, self._group.members[::-1]
        self._origin, self._step = origin, step = group.blocks()
        seam, last = group.quantum * divide_up(group.seam, group.quantum), len(members) - 1

        def add_launch(start: int, length: int, running: range) -> None:
            pairs = zip(self._loops, members, strict=True)
            self._add_launch([self._member(*x, start, length) for x in pairs], running)

        if sizes := {x: self._window_bytes(x, step) for x in group.windows}:
            offsets = _first_fit(sizes, group.lifetimes())
            self._thread_bytes = max(offsets[x] + sizes[x] for x in sizes)
            self._places = {x: (offset, self._thread_bytes, 0) for x, offset in offsets.items()}
        add_launch(origin, step - seam, range(last + 1))
        if seam:  # the rows that other blocks read are computed first, and stored last
            held = {x: self._window_bytes(x, seam) for x in group.windows & group.stages[0].touches}
            self._seam_bytes = sum(held.values())
            for x, end in zip(held, accumulate(held.values()), strict=True):
                self._places[x] = -end, 0, -self._seam_bytes
            add_launch(origin + step - seam, seam, range(last))
            self._launches.reverse()
            add_launch(origin + step - seam, seam, range(last, last + 1))

    def _window_bytes(self, buffer: int, rows: int) -> int:
        span = self._group.spans[buffer]
        assert span
        return _lines(int(span.scale * rows) + max(0, span.last - span.first))

    def _member(self, loop: Loop, member: Member, start: int, length: int) -> list[int]:
        """In block b it takes `length` of the group's rows, from `start + b * step`."""
        (_, rows, scale, first, last), step = member, self._step
        edges = int(scale * start) + first, int(scale * (start + length - step)) + last
        return self._turn(loop, (int(scale * step), *edges, 0, loop.units // rows.total), start)

    def _turn(self, loop: Loop, rows: tuple[int, ...], start: int = 0) -> list[int]:
        places: list[int] = []
        for number, offset, _ in loop.accesses:
            if number in self._slots:
                places += self._slots[number], offset, 0, 0
                continue
            (window, per_thread, per_block), span = self._places[number], self._group.spans[number]
            assert span
            offset += window - int(span.scale * start) - span.first
            places += SCRATCH, offset, per_thread, per_block - int(span.scale * self._step)
        places += (SCRATCH, 0, 0, 0) * loop.extra_slots
        cursor, cursor_at = loop.cursor.fields, PLACES + len(places) + len(loop.fields)
        own = self.codes.index(loop.code), self._first_flags[loop], isinstance(loop, MapLoop)
        lengths = len(places) // PLACE_FIELDS, cursor_at, cursor_at + len(cursor)
        return [*rows, *own, *lengths, *places, *loop.fields, *cursor]

    def _add_launch(self, turns: list[list[int]], running: Iterable[int]) -> None:
        starts = [*accumulate(map(len, turns), initial=self._table)]
        fields = array("q", chain([0] * self._table, *turns))
        fields[self._tail + TABLE] = self._table
        fields[self._tail + TABLE_BYTES] = 8 * (len(fields) - self._table)
        fields[self._tail + CURSOR_BYTES] = max(loop.cursor.size for loop in self._loops)
        places = []
        for number in running:
            operands = fields[(at := starts[number]) + OPERANDS]
            own = at + PLACES + PLACE_FIELDS * operands
            places.append((number, at, own - PLACE_FIELDS + OFFSET, own + SLOTS + 2 * operands))
        self._launches.append((fields, places))

"""Groups stages so that they take turns on one cache-sized block of their arrays after another.

Each stage's outermost loop is split into rows, and a block is a range of rows. A temporary that is
used within one group then never exists whole: each thread keeps a window of it. Where a stage reads
its neighbouring rows, as a stencil does, the stages before it compute a halo of extra rows.

Groups are formed from the last stage backwards, because a reader decides what must be written.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import takewhile
from typing import NamedTuple

from opskit.ir.loops import divide_up
from opskit.runtime.reduction import can_share_a_loop
from opskit.runtime.stages import Buffer, Role, Stage, owner_of

BLOCK_BYTES = 2**18  # that pass between a block's stages: half of a small second-level cache
# In elements. A block may always have the first size, and never needs to exceed the second.
SMALL_BLOCK, MAX_BLOCK = 2**15, 2**18
MIN_ELEMENTS = 2**12  # for a stage's turn, beside which its start counts for little
MAX_REDUCED_ROW = 2**16  # which one thread reduces in one pass
BLOCKS_PER_THREAD = 4
MIN_ROWS_PER_HALO, ROWS_PER_HALO = 4, 16
WORTH_SHARING = 8  # a stage that is so many times smaller than another gains it nothing

Ratio = int | Fraction


def _ratio(top: Ratio, bottom: int) -> Ratio:
    """Most are whole, and a Fraction takes twenty times as long."""
    return Fraction(top, bottom) if top % bottom else top // bottom


def _reach(shape: Sequence[int], steps: Sequence[int]) -> tuple[int, int]:
    """The least and the greatest sum of steps over a shape."""
    ends = [(extent - 1) * step for extent, step in zip(shape, steps, strict=True)]
    return sum(min(0, end) for end in ends), sum(max(0, end) for end in ends)


class Rows(NamedTuple):
    """A stage's outermost loop: as many of its leading axes as merge into one."""

    total: int
    strides: dict[int, int]  # by slot
    reaches: dict[int, tuple[int, int]]  # the bytes that the first row touches


def rows_of(stage: Stage, buffers: Mapping[int, Buffer]) -> Rows | None:
    """None if a reduction crosses the rows."""
    if not stage.size or (stage.fold and not stage.fold.axes):
        return None
    shape, lead, reduced = stage.shape, list[int](), stage.fold.axes if stage.fold else ()
    arrays = {slot: x.strides for slot, x in enumerate(stage.accesses) if x.strides is not None}
    for axis in takewhile(lambda axis: axis not in reduced, stage.walk):
        if shape[axis] > 1:
            if lead and any(s[lead[-1]] != s[axis] * shape[axis] for s in arrays.values()):
                break
            lead.append(axis)
    total = math.prod(shape[axis] for axis in lead)
    if stage.fold and (not lead or stage.size > total * MAX_REDUCED_ROW):
        return None
    rows, row = Rows(total, {}, {}), tuple(1 if k in lead else n for k, n in enumerate(shape))
    for slot, strides in arrays.items():
        number, offset, _ = stage.accesses[slot]
        itemsize, (low, high) = buffers[number].dtype.itemsize, _reach(row, strides)
        rows.strides[slot] = strides[lead[-1]] if lead else itemsize
        rows.reaches[slot] = offset + low, offset + high + itemsize
    return rows


class Member(NamedTuple):
    """For the group's rows from `b` to `e`, it runs from `scale * b + first` to `scale * e + last`.

    Where `last` exceeds `first`, neighbouring blocks both compute the rows between.
    """

    stage: Stage
    rows: Rows
    scale: Ratio
    first: int
    last: int

    @property
    def halo(self) -> float:
        """In the group's rows."""
        return float((self.last - self.first) / self.scale)

    @property
    def row_size(self) -> float:
        """The elements that it computes for one of the group's rows."""
        return float(self.scale * self.stage.size / self.rows.total)

    def span(self, slot: int) -> "Span | None":
        stride = self.rows.strides.get(slot, 0)
        if stride <= 0:
            return None
        low, high = self.rows.reaches[slot]
        return Span(self.scale * stride, low + self.first * stride, high + (self.last - 1) * stride)


class Span(NamedTuple):
    """The bytes of a buffer that a block touches, in the same terms."""

    scale: Ratio
    first: int
    last: int


def _union(one: Span | None, other: Span | None) -> Span | None:
    if one and other and one.scale == other.scale:
        return Span(one.scale, min(one.first, other.first), max(one.last, other.last))
    return None


class Group:
    """Stages that run in one launch. Without `members`, they are reductions that share a loop."""

    def __init__(
        self,
        seed: Stage,
        buffers: Mapping[int, Buffer],
        whole: set[int],
        threads: int,
        rows: Mapping[Stage, Rows | None],
    ) -> None:
        """No block may write where another reads or writes a buffer that is `whole`."""
        self.buffers, self.threads, self._whole, self._rows = buffers, threads, whole, rows
        self.stages, self.size = [seed], seed.size  # from the last to the first, and the largest
        self.members: list[Member] = []
        self.spans: dict[int, Span | None] = {}
        self.written: set[int] = set()
        self.windows: set[int] = set()
        self.quantum = 1  # rows; a block must not split any member's row
        self.seam = 0  # rows at the end of each block, which other blocks read
        self.deferred = seed.writes if seed.copies_back else set()  # their seams are stored last
        self.is_open = bool(threads and seed.size)
        if threads and (own := rows[seed]):
            self.stages = []
            self.is_open = self._admit(Member(seed, own, 1, 0, 0))
            self.stages = [seed]

    def add(self, stage: Stage) -> bool:
        """Put a stage before the others, if it gains from that."""
        if not self.is_open:
            return False
        rows = self._rows[stage]
        if self.members:
            member = rows and self._place(stage, rows)
            return bool(member and self._admit(member))
        shared = stage.touches & set().union(*(other.touches for other in self.stages))
        is_free = stage.fold and not rows and not stage.writes & shared
        has_terms = any(math.prod(self.buffers[x].shape) >= stage.size > 0 for x in shared)
        if is_free and has_terms and can_share_a_loop([stage, *self.stages]):
            self.stages.append(stage)
        return stage in self.stages

    def _memory(self, stage: Stage) -> Iterator[tuple[int, int, int]]:
        """Each slot, the buffer that owns its memory, and what that adds to its offset."""
        for slot, access in enumerate(stage.accesses):
            yield slot, *(self.buffers[access.buffer].alias or (access.buffer, 0))

    def _place(self, stage: Stage, rows: Rows) -> Member | None:
        """It writes what the group reads, or else keeps step with it on an array that both read."""
        scale, ranges, is_large = None, [], stage.size * WORTH_SHARING >= self.size
        links = [x for x in self._memory(stage) if x[1] in self.spans]
        outputs = [x for x in links if x[0] in stage.graph.outputs]
        for slot, owner, shift in outputs or links:
            span, stride = self.spans[owner], rows.strides.get(slot, 0)
            if span and stride > 0 and (outputs or is_large or owner in self.written):
                scale, (low, high) = scale or _ratio(span.scale, stride), rows.reaches[slot]
                first = (span.first - shift - high) // stride + 1
                ranges.append((first, divide_up(span.last - shift - low, stride)))
        if not scale:
            return None
        first, last = min(first for first, _ in ranges), max(last for _, last in ranges)
        return Member(stage, rows, scale, first, max(first, last) if outputs else first)

    def _admit(self, member: Member) -> bool:
        stage, spans, seam = member.stage, dict(self.spans), self.seam
        written = self.written | stage.writes
        for slot, owner, shift in self._memory(stage):
            span = member.span(slot)
            span = span and Span(span.scale, span.first + shift, span.last + shift)
            spans[owner] = span = _union(spans.get(owner, span), span)
            if owner in written and not span:
                return False
            if span and owner in written and owner in self._whole and span.last > span.first:
                if owner not in self.deferred:
                    return False
                seam = max(seam, -((span.first - span.last) // span.scale))
        quantum = math.lcm(self.quantum, member.scale.denominator)
        members, halo = [member, *self.members], max(seam, member.halo)
        size = max(x.stage.size for x in members)
        most = max(SMALL_BLOCK, min(MAX_BLOCK, size // (BLOCKS_PER_THREAD * self.threads)))
        rows = max(quantum, MIN_ROWS_PER_HALO * halo)
        if size > SMALL_BLOCK and rows * max(x.row_size for x in members) > most:
            return False
        self.spans, self.written, self.quantum, self.seam = spans, written, quantum, seam
        self.stages.append(stage)
        self.members.append(member)
        self.size = size
        return True

    def lifetimes(self) -> dict[int, range]:
        """For each window, the members that run while it is in use, counted from the first."""
        found: dict[int, range] = {}
        for turn, stage in enumerate(reversed(self.stages)):
            for x in sorted(stage.touches & self.windows):
                found[x] = range(found[x].start if x in found else turn, turn + 1)
        return found

    def end(self, totals: Sequence[int]) -> int:
        """The row after its last, if its members from the first on have so many rows."""
        pairs = zip(reversed(self.members), totals, strict=True)
        return max([-((x.last - total) // x.scale) for x, total in pairs])

    def blocks(self) -> tuple[int, int]:
        """The first block's first row, and the rows in a block."""
        quantum, lives = self.quantum, self.lifetimes()
        origin = quantum * min(-x.first // (x.scale * quantum) for x in self.members)
        rows = self.end([x.rows.total for x in reversed(self.members)]) - origin
        scales = {x: float(span.scale) for x, span in self.spans.items() if span}
        turns = range(len(self.stages))
        width = max(sum(scales[x] for x, life in lives.items() if turn in life) for turn in turns)
        shared = [x for x in scales if sum(x in stage.touches for stage in self.stages) > 1]
        width += sum(scales[x] for x in shared if x not in lives)
        halo = max(self.seam, *(x.halo for x in self.members))
        row_size = max(x.row_size for x in self.members)
        step = max(BLOCK_BYTES / (width or 1), min(ROWS_PER_HALO * halo, MAX_BLOCK / row_size))
        step = min(step, rows / (BLOCKS_PER_THREAD * self.threads))
        step = max(step, MIN_ELEMENTS / row_size, MIN_ROWS_PER_HALO * halo, 1)
        return origin, quantum * math.ceil(min(step, rows + self.seam + quantum) / quantum)


def _predecessors(
    stages: Sequence[Stage], buffers: Mapping[int, Buffer]
) -> dict[Stage, set[Stage]]:
    found: dict[Stage, set[Stage]] = {}
    readers: dict[int, list[Stage]] = {}
    writers: dict[int, Stage] = {}
    for stage in stages:
        owners = {owner_of(x, buffers) for x in stage.touches}
        found[stage] = {writers[x] for x in owners if x in writers}
        for x in stage.writes:
            found[stage].update(readers.pop(x, ()))
            writers[x] = stage
        for x in owners - stage.writes:
            readers.setdefault(x, []).append(stage)
    return found


def group_stages(
    stages: Sequence[Stage], buffers: Mapping[int, Buffer], threads: int, parts: Mapping[Stage, int]
) -> list[Group]:
    """In an order in which they may run. With no `threads`, each stage is a group of its own.

    Stages of different `parts` keep their order, and share no group.
    """
    if len(stages) == 1:
        return [Group(stages[0], buffers, set(), 0, {})]
    before, rows = _predecessors(stages, buffers), {x: rows_of(x, buffers) for x in stages}
    always_whole = {x for x, buffer in buffers.items() if buffer.role is not Role.TEMPORARY}
    left, groups, whole = list(stages), list[Group](), set(always_whole)

    def ready() -> list[Stage]:
        waiting = set().union(*(before[stage] for stage in left))
        return [x for x in reversed(left) if x not in waiting and parts.get(x) == part]

    while left:
        part = parts.get(left[-1])
        # Reductions across the rows wait, so that as many as can share their pass.
        seed = max(ready(), key=lambda stage: not stage.fold or bool(rows[stage]))
        group = Group(seed, buffers, whole, threads, rows)
        left.remove(seed)
        while joined := next(filter(group.add, ready()), None):
            left.remove(joined)
        groups.append(group)
        # A temporary that is written in parts may turn out to begin in an earlier group.
        earlier = set().union(*(stage.touches for stage in left))
        begun = group.written & earlier - whole
        if any((span := group.spans[x]) and span.last > span.first for x in begun):
            always_whole |= begun
            left, groups, whole = list(stages), [], set(always_whole)
            continue
        if len(group.members) > 1:
            group.windows = group.written - whole - earlier
        whole = whole.union(*(stage.touches for stage in group.stages))
    return groups[::-1]


def whole_lifetimes(groups: Sequence[Group]) -> dict[int, range]:
    """For each buffer that exists whole, the groups that run while it is in use."""
    found: dict[int, range] = {}
    for turn, group in enumerate(groups):
        for x in set().union(*(stage.touches for stage in group.stages)) - group.windows:
            found[x] = range(found[x].start if x in found else turn, turn + 1)
    return found

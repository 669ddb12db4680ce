"""Groups stages so that they take turns on one cache-sized block of their arrays after another.

Each stage's outermost loop is split into rows, and a block is a range of rows. A temporary that is
used within one group then never exists whole: each thread keeps a window of it. Where a stage reads
its neighbouring rows, as a stencil does, the stages before it compute a halo of extra rows. A
reduction that crosses the rows, such as the sum of all, leaves a partial result for each block.

Groups are formed from the last stage backwards, because a reader decides what must be written.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from opskit.ir.loops import divide_up
from opskit.ir.reduction import MAX_NARROW_ROW, sides_of
from opskit.runtime.reduction import can_share_a_loop
from opskit.runtime.stages import Buffer, Role, Stage, owner_of

BLOCK_BYTES = 2**18  # that pass between a block's stages: half of a small second-level cache
# In elements. A block may always have the first size, and never needs to exceed the second.
SMALL_BLOCK, MAX_BLOCK = 2**15, 2**18
MIN_ELEMENTS = 2**12  # for a stage's turn, beside which its start counts for little
MAX_REDUCED_ROW = 2**16  # which one thread reduces in one pass
RUN = 2**14  # the most terms in a block, for a reduction that crosses the rows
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
    size: int  # the elements in a row
    run: int  # if a reduction crosses them, a row is so many turns of the loop; or else it is 0
    strides: dict[int, int]  # by slot
    reaches: dict[int, tuple[int, int]]  # the bytes that the first row touches


def rows_of(stage: Stage, buffers: Mapping[int, Buffer]) -> Rows | None:
    """None for a reduction that cannot be cut so."""
    shape, fold = stage.shape, stage.fold
    if not stage.size or (fold and not fold.axes):
        return None
    sides = sides_of(shape, fold.order, fold.axes, fold.name) if fold else [stage.walk, (), ()]
    outer, reduced, _ = ([axis for axis in side if shape[axis] > 1] for side in sides)
    arrays = {slot: x.strides for slot, x in enumerate(stage.accesses) if x.strides is not None}
    lead: list[int] = []
    for axis in outer or reduced:
        if lead and any(s[lead[-1]] != s[axis] * shape[axis] for s in arrays.values()):
            break
        lead.append(axis)
    row = [1 if axis in lead else n for axis, n in enumerate(shape)]
    run, width = 0, math.prod(row)
    if fold and not outer:
        if not lead or lead != reduced or width > MAX_NARROW_ROW:
            return None
        # A power of two keeps a sum's order. A lone column leaves so little to merge that its runs
        # can be shorter, and threads then share arrays as small as the loops beside it do.
        row[lead[-1]] = run = 1 << (RUN // max(2, width)).bit_length() - 1
    elif fold and width > MAX_REDUCED_ROW:
        return None
    rows = Rows(divide_up(stage.size, math.prod(row)), math.prod(row), run, {}, {})
    for slot, strides in arrays.items():
        number, offset, _ = stage.accesses[slot]
        itemsize, (low, high) = buffers[number].dtype.itemsize, _reach(row, strides)
        rows.strides[slot] = strides[lead[-1]] * (run or 1) if lead else itemsize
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
        return float(self.scale * self.rows.size)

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
        if threads and (own := rows.get(seed)):
            self.stages = []
            self.is_open = self._admit(Member(seed, own, 1, 0, 0))
            self.stages = [seed]

    def add(self, stage: Stage) -> bool:
        """Put a stage before the others, if it gains from that."""
        if not self.is_open:
            return False
        rows = self._rows.get(stage)
        if self.members:
            member = rows and self._place(stage, rows)
            return bool(member and self._admit(member))
        shared = stage.touches & set().union(*(other.touches for other in self.stages))
        is_free = stage.fold and not rows and not stage.writes & shared
        has_terms = any(math.prod(self.buffers[x].shape) >= stage.size > 0 for x in shared)
        if is_free and has_terms and can_share_a_loop([stage, *self.stages]):
            self.stages.append(stage)
        return stage in self.stages

    def add_unlinked(self, stage: Stage) -> bool:
        """Put in a stage that shares no array with the others, if it reads a temporary.

        With `for ...: x = step(x); totals.append((x * x).sum())`, no step can join before the sums.
        """
        rows = self._rows.get(stage)
        model = next((x for x in self.members if x.stage.size == stage.size), None)
        if not (self.is_open and rows and model):
            return False
        owners = {owner for _, owner, _ in self._memory(stage)}
        if owners - stage.writes <= self._whole or any(self.spans.get(x) for x in owners):
            return False
        scale = _ratio(model.scale * model.rows.size, rows.size)
        return self._admit(Member(stage, rows, scale, 0, 0))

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
        if member.rows.run and not stage.writes.isdisjoint(spans):  # the last block ends its result
            return False
        written = self.written if member.rows.run else self.written | stage.writes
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
        members = [member, *self.members]
        size = max(x.stage.size for x in members)
        most = max(SMALL_BLOCK, min(MAX_BLOCK, size // (BLOCKS_PER_THREAD * self.threads)))
        rows = max(quantum, MIN_ROWS_PER_HALO * max(seam, *(x.halo for x in members)))
        if size > SMALL_BLOCK and rows * max(x.row_size for x in members) > most:
            return False
        # A block that fails is done again, and must not count a second run that it had ended.
        if any(x.rows.run and (seam or x.scale * rows != 1) for x in members):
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

    @property
    def only_reduces(self) -> bool:
        return bool(self.members) and all(x.rows.run for x in self.members)

    def end(self, totals: Sequence[int]) -> int:
        """The row after its last, if its members from the first on have so many rows."""
        pairs = zip(reversed(self.members), totals, strict=True)
        return max([-((x.last - total) // x.scale) for x, total in pairs])

    def blocks(self) -> tuple[int, int]:
        """The first block's first row, and the rows in a block."""
        quantum, lives = self.quantum, self.lifetimes()
        origin = quantum * min(-x.first // (x.scale * quantum) for x in self.members)
        if any(x.rows.run for x in self.members):
            return origin, quantum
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
    uncrossed = {x: own for x, own in rows.items() if own and not own.run}
    always_whole = {x for x, buffer in buffers.items() if buffer.role is not Role.TEMPORARY}
    left, groups, whole = list(stages), list[Group](), set(always_whole)

    def ready(taken: Container[Stage] = ()) -> list[Stage]:
        rest = [x for x in reversed(left) if x not in taken]
        waiting = set().union(*(before[stage] for stage in rest))
        return [x for x in rest if x not in waiting and parts.get(x) == part]

    def gather(seed: Stage, rows: Mapping[Stage, Rows | None]) -> Group:
        group = Group(seed, buffers, whole, threads, rows)
        while True:
            others = ready({*group.stages})
            if not (any(map(group.add, others)) or any(map(group.add_unlinked, others))):
                return group

    while left:
        part = parts.get(left[-1])
        # Reductions across the rows wait, so that as many as can share their pass. A stage that
        # only looks for errors waits longer, for the pass that makes its operands.
        seed = max(ready(), key=lambda x: (bool(x.writes), not x.fold or x in uncrossed))
        if (group := gather(seed, rows)).only_reduces:  # they do better in one loop
            group = gather(seed, uncrossed)
        left = [x for x in left if x not in group.stages]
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

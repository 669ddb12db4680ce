"""The CPU's loop nest for reductions whose innermost axis is kept.

A piece has several rows of terms, and is cut into segments in which no input has a gap. So in
`(w[:, None] * x).sum(axis=0)`, each row of `x` is a segment, and `w` is not repeated in memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from opskit.backends import memory
from opskit.backends.cpu import machine, tiles
from opskit.backends.cpu.reduction_codegen import ReductionSource
from opskit.backends.cpu.reduction_units import EVEN, MAX_HEIGHT
from opskit.backends.memory import field, left_along
from opskit.kernels.primitives import apart, bookkeeping, div, inlined, select
from opskit.runtime.descriptor import MAX_EXTENT
from opskit.runtime.descriptor_fields import COLUMNS, ROWS, SPAN

AHEAD = 2048  # bytes of each row that are prefetched. Whole rows would crowd the first-level cache.


@inlined
def height_at(plan: int, cut: int, corner: int, width: int, pitch: int, left: int) -> int:
    """The rows that pieces take together from index `corner` on, where `left` terms are wanted."""
    height, room = field(cut, MAX_HEIGHT), min(left, field(plan, SPAN))
    if height * width > room:
        height = div(room, width)
    if field(cut, EVEN) < MAX_EXTENT:
        height = min(height, div(left_along(field(cut, EVEN), corner) + pitch - width, pitch))
    return max(1, height)


@apart
@bookkeeping
def next_rows(plan: int, cursor: int, start: int, room: int, height: int, pitch: int) -> int:
    """Move to a piece at index `start`, of up to `room` columns.

    Returns how many segments lie side by side in it. In a segment no input has a gap.
    """
    columns, count, segments = field(plan, COLUMNS), min(room, field(plan, SPAN)), 1
    if columns:
        row = div(start, columns)
        if start == columns * row and count >= columns:
            segments = min(div(count, columns), left_along(field(plan, ROWS), row))
        count = min(count, columns * (row + 1) - start)
    tiles.fetch_segments(plan, cursor, start, count, segments, height, pitch)
    return segments


class DownColumns(ReductionSource):
    """The accumulators are a row at `top`. Registers take a few of them down several rows."""

    along_rows = False
    is_one_loop = True

    def _add_terms(self) -> None:
        out = self.out
        out.line("corner, column, height, is_fresh = start, 0, 0, True")
        with out.block("while corner < end:"):
            out.line("left = limit - position")
            with out.block("if column == 0:"):
                rows = "plan", "cut", "corner", "width", "pitch", "left"
                out.line(f"height = {out.call(height_at, *rows)}")
            piece = "corner + column", "min(width, left) - column", "height", "pitch"
            out.line(f"segments = {out.call(next_rows, 'plan', 'cursor', *piece)}")
            self._read_cursor("start", "_top")
            for number, name in enumerate(self.arrays):
                gap = out.call(field, "cursor", tiles.position_of(number, tiles.GAP))
                out.line(f"{name}_gap = {gap}")
            with out.block("for segment in range(segments):"):
                self._add_segment()
                out.line("column += count")
            with out.block("if column == min(width, left):"):
                self._end_rows()

    def _add_segment(self) -> None:
        """Its last lanes run over into the next one's accumulators, and leave those as they are."""
        out = self.out
        self._enter_row("0")
        self._compute_ahead()
        for slot in self.prefetched:
            self._aim_prefetches(f"in{slot}", self.graph.loads[slot].itemsize)
        with out.block(f"for at in range(0, count, {self.lanes}):"):
            with out.block("if is_fresh:"), self._each_lane():
                self._set_accumulators(self.neutrals)
            with out.block("else:"), self._each_lane():
                self._set_accumulators(self._load_row("top + column + at + lane"))
            with out.block(f"if count - at >= {self.lanes}:"), self._each_row():
                self._add_row("at")
            with out.block("else:"), self._each_row():
                self._add_row("at", "count - at")
            with self._each_lane():
                self._store_accumulators("top + column + at + lane")

    def _end_rows(self) -> None:
        out = self.out
        rest = f"for at in range(column, width if is_fresh else 0, {self.lanes}):"
        with out.block(rest), self._each_lane():
            self._store_row("top + at + lane", self.neutrals)
        out.line("position += height * column")
        out.line("corner += height * pitch - width + column")
        out.line("column, is_fresh = 0, position == limit")
        with out.block("if is_fresh:"):
            self._leave_if_in_doubt()
            self._end_block("width")

    @contextmanager
    def _each_row(self) -> Iterator[None]:
        with self.out.block("for row in range(height):"):
            self._enter_row("row")
            for slot in self.prefetched:
                self._prefetch(f"in{slot}", self.graph.loads[slot].itemsize)
            yield

    def _aim_prefetches(self, name: str, size: int) -> None:
        """Further along each row, and on into the next piece, which the processor is slow to find.

        If the rows follow each other, that piece is asked for in order, which spares up to a fifth.
        """
        out, pitch = self.out, f"{name}_pitch"
        out.line(f"passed, whole = segment * {name}_gap, segments * {name}_gap")
        for part, in_order, along in (
            ("ahead", f"height * ({pitch} + passed)", f"passed + {AHEAD}"),
            ("slope", f"height * {size}", size),
            ("down", size * self.lanes, pitch),
            ("wrap", 0, f"height * {pitch} - whole"),
        ):
            out.line(f"{name}_{part} = {out.call(select, f'{pitch} == whole', in_order, along)}")
        out.line(f"{name}_ahead += {name}_top")
        out.line(f"{name}_turn = {out.call(div, f'whole - passed - {AHEAD}', size)}")

    def _prefetch(self, name: str, size: int) -> None:
        out = self.out
        wrap = out.call(select, f"at < {name}_turn", 0, f"{name}_wrap")
        out.line(f"ahead = {name}_ahead + at * {name}_slope + {wrap} + row * {name}_down")
        for line in range(0, self.lanes * size, memory.CACHE_LINE):
            out.line(out.call(machine.prefetch, f"ahead + {line}"))

    def _enter_row(self, row: str) -> None:
        self.out.line(f"start = corner + column + {row} * pitch")
        for name in self.arrays:
            self.out.line(f"{name} = {name}_top + segment * {name}_gap + {row} * {name}_pitch")
        self._read_steady()

    def _push(self) -> None:
        out = self.out
        with out.block("for _ in range(merges):"):
            out.line("top -= width")
            with out.block(f"if not {self.results.merge('top', 'top', 'top + width', 'width')}:"):
                out.line("return False")

"""The CPU's loop nest for reductions whose innermost axis is kept."""

from collections.abc import Iterator
from contextlib import contextmanager

from opskit.backends import memory
from opskit.backends.cpu import machine
from opskit.backends.cpu.reduction_codegen import ReductionSource
from opskit.backends.cpu.segments import height_at
from opskit.kernels.primitives import div, select

AHEAD = 1024  # bytes of each row that are prefetched. Whole rows would crowd the first-level cache.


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
            self._next_rows("corner + column", "min(width, left) - column", "pitch")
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

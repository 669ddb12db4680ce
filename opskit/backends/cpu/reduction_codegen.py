"""The CPU's loop nest for reductions: it computes each term, and adds it to a vector register.

A finished block is pushed on a stack of rows, where it meets its partners as the digits of a binary
counter do. Results gather at the bottom of that stack, and are finished in batches.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opskit.backends import memory
from opskit.backends.cpu import machine, segments, tiles
from opskit.backends.cpu import reduction_units as units
from opskit.backends.cpu.codegen import LOOP_OPERANDS, Path, TiledSource, evaluate
from opskit.backends.cpu.pieces import arrays_of, computes_ahead
from opskit.backends.cpu.reduction_results import BATCH, ResultsSource
from opskit.backends.cpu.simd import in_registers, widen
from opskit.backends.cpu.tallies import lane_bytes, lane_type, opaque
from opskit.ir.reduction import BLOCK_ROWS, POSITION, Reduction
from opskit.ir.source import Element, Writer, name_of, type_name, typed
from opskit.kernels.primitives import add, apart, popcount, select, trailing_zeros
from opskit.runtime.descriptor import Strides
from opskit.runtime.descriptor_fields import ROWS, SLOTS

# Each lane's number, as wide as its elements. LLVM would compare the loop's own counter as int64,
# and with AVX2 packing that mask takes longer than a short row's sum.
NUMBERS = "numbers"


class ReductionSource(TiledSource):
    """A loop's function over the units from `first` to `last`.

    It returns false if its `path` does not hold. Like the accumulators, what says so and the error
    flags are gathered lane by lane.
    """

    along_rows: bool

    def __init__(
        self,
        out: Writer,
        name: str,
        reduction: Reduction,
        strides: Strides,
        slots: int,
        lanes: int,
        prefetched: Sequence[int],
        path: Path,
    ) -> None:
        super().__init__(reduction.terms, out, strides)
        self.name, self.reduction, self.path, self.lanes = name, reduction, path, lanes
        self.prefetched = prefetched
        self.slots = slots  # the last is for the rows that runs leave, and the cut follows it
        self.arrays = arrays_of(self.graph, stores=False)
        self.results = ResultsSource(out, name, reduction, path, self.along_rows)
        self.step = Element(reduction.step, out)
        self.step.ready, self.step.ready_flags = self.element.ready, self.element.ready_flags
        self.flagged = [] if path is Path.ATTEMPT else self.step.checked_steps
        self.block_rows = BLOCK_ROWS if reduction.depends_on_order else 8 * BLOCK_ROWS
        self.neutrals = [typed(part.dtype, part.neutral) for part in reduction.parts]
        self.accumulators = [f"lanes{k}" for k in range(len(reduction.parts))]
        self.tallies = ["doubts", *(f"errors{step}" for step in self.flagged)]
        self.kinds = dict(zip(self.accumulators, self.results.kinds, strict=True))
        self.kinds |= dict.fromkeys([*self.tallies, NUMBERS], lane_type(reduction.step))

    def define(self) -> None:
        out, results = self.out, self.results
        results.define()
        with out.function(apart, f"{self.name}({LOOP_OPERANDS})"):
            out.line(out.call(widen))
            self._invariants(self.step)
            out.line(f"cut = plan + {8 * (SLOTS + 2 * self.slots)}")
            out.line(f"inner, lanes = {results.of_cut(units.INNER, units.LANES)}")
            size = results.capacity * self.reduction.record_size
            out.line(f"rows = {out.call(memory.scratch, size)}")
            results.planes(results.capacity)
            for name in self.kinds:
                out.line(f"{name} = {out.call(memory.scratch, 16 * self.lanes)}")
            with self._each_lane():
                self._set_accumulators(self.neutrals)
                for name in self.tallies:
                    self._put(name, f"{self.kinds[name]}(0)")
                self._put(NUMBERS, f"{self.kinds[NUMBERS]}(lane)")
            out.line("unit = first")
            with out.block("while unit < last:"):
                self._start_units()
                self._add_terms()
            for step in self.flagged:
                self._tally(f"errors{step}")
                out.line(out.call(machine.merge_errors, "errors", step, "np.uint8(found)"))
            out.line("return True")

    def _start_units(self) -> None:
        """`position` counts a unit's terms, up to the `limit` at which the present block ends."""
        out, tree = self.out, "0"
        found = out.call(units.terms_of, "cut", "unit", "last")
        out.line(f"final, width, terms, start, end, pitch = {found}")
        if any(part.is_position for part in self.reduction.parts):  # which count from this index
            outer = out.call(units.place_of, "cut", "unit")
            tree = f"{outer}[0] * {self.results.of_cut(units.LENGTH)} * inner"
        out.line(f"limit, tree = min(terms, {self.block_rows} * width), {tree}")
        out.line("position, blocks, top, done = 0, 0, 0, unit")

    def _add_terms(self) -> None:
        """Those from `start` to `end`."""
        raise NotImplementedError

    def _push(self) -> None:
        """Merge the block with the `merges` rows below `top`, and leave it at the new `top`."""
        raise NotImplementedError

    def _next_rows(self, start: str, room: str, pitch: str) -> None:
        """Move to a piece of `height` rows, each of `segments` of `count` terms."""
        out, piece = self.out, (start, room, "height", pitch)
        out.line(f"segments = {out.call(segments.next_rows, 'plan', 'cursor', *piece)}")
        self._read_cursor("start", "_top")
        for number, name in enumerate(self.arrays):
            gap = out.call(memory.field, "cursor", tiles.position_of(number, tiles.GAP))
            out.line(f"{name}_gap = {gap}")

    def _end_block(self, kept: str) -> None:
        out = self.out
        waiting, partners = out.call(popcount, "blocks"), out.call(trailing_zeros, "blocks + 1")
        out.line(f"merges = {waiting} if position == terms else {partners}")
        self._push()
        out.line("top, blocks = top + width, blocks + 1")
        with out.block("if position == terms:"):
            out.line("position, blocks, tree = 0, 0, tree + terms")
            self._end_results("1", kept)
        out.line(f"limit = min(terms, position + {self.block_rows} * width)")

    def _end_results(self, count: str, kept: str) -> None:
        """`kept` is how much of a result's row is of use. The next one overwrites the rest."""
        out = self.out
        out.line(f"done, top = done + {count}, (done + {count} - unit) * {kept}")
        with out.block(f"if top >= {BATCH} or done == final:"):
            self._leave_if_in_doubt()
            with out.block(f"if not {self.results.conclude('top')}:"):
                out.line("return False")
            out.line("unit, top = done, 0")

    @contextmanager
    def _each_lane(self, is_simple: bool = True) -> Iterator[None]:
        """A simple loop's vectors are as long as the terms', or each step would cut them."""
        widest = lane_bytes(self.reduction.step)
        is_mixed = any(part.dtype.itemsize < widest for part in self.reduction.parts)
        size = widest if is_simple and is_mixed else 0
        with self.out.block(f"for lane in range({self.lanes}):"):
            yield
            self.out.line(self.out.call(in_registers, size, self.lanes))

    def _get(self, name: str) -> str:
        tag = list(self.kinds).index(name)
        return self.out.call(memory.load_output, name, "lane", self.kinds[name], tag)

    def _put(self, name: str, value: str) -> None:
        tag = list(self.kinds).index(name)
        self.out.line(self.out.call(memory.store_output, name, "lane", value, tag))

    def _set_accumulators(self, values: list[str]) -> None:
        for name, value in zip(self.accumulators, values, strict=True):
            self._put(name, value)

    def _store_accumulators(self, index: str) -> None:
        self._store_row(index, list(map(self._get, self.accumulators)))

    def _store_row(self, index: str, values: list[str]) -> None:
        for k, value in enumerate(values):
            self.out.line(
                self.out.call(memory.store_output, f"part{k}", index, value, len(self.kinds) + k)
            )

    def _load_row(self, index: str) -> list[str]:
        return [
            self.out.call(memory.load_output, f"part{k}", index, kind, len(self.kinds) + k)
            for k, kind in enumerate(self.results.kinds)
        ]

    @contextmanager
    def _updating_lanes(self, is_simple: bool = False) -> Iterator[None]:
        """The body changes each `partial`, and may clear `clean` and add to the `found` flags."""
        out, flags = self.out, [f"found{step}" for step in self.flagged]
        variables = [*self.results.partials, "doubt", *flags]
        changing = [*zip(variables, [*self.accumulators, *self.tallies], strict=True)]
        with self._each_lane(is_simple):
            # All are read before any branch, or LLVM may end up scattering them through pointers.
            for variable, name in [*changing, ("number", NUMBERS)]:
                out.line(f"{variable} = {self._get(name)}")
            out.line("clean = True")
            for flag in flags:
                out.line(f"{flag} = np.uint8({flag})")
            yield
            out.line(f"doubt = {out.call(select, 'clean', 'doubt', -1)}")
            for variable, name in changing:
                self._put(
                    name, f"{self.kinds[name]}({variable})" if variable in flags else variable
                )

    def _add_row(self, first: str, end: str = "", skip: str = "") -> None:
        """A term for each lane from `skip` to `end`. The first lane's has index `first`."""
        out, reduction, partials = self.out, self.reduction, self.results.partials
        known = {reduction.left(k): partial for k, partial in enumerate(partials)}
        if counters := [part.dtype for part in reduction.parts if part.is_position]:
            # The graph takes the widest as it is. With int64, a vector would have half the lanes.
            counter = f"{type_name(max(counters))}(start - tree + {first})"
            out.line(f"first_position = {out.call(opaque, counter)}")
            known[POSITION] = out.call(add, "first_position", "number")
        stored = [value for _, value in reduction.step.stores]
        proven = [value for value, part in zip(stored, reduction.parts, strict=True) if part.proof]
        tests = []
        for name, bound, order in (("end_lane", end, "<"), ("first_lane", skip, ">=")):
            if bound:
                out.line(f"{name} = {out.call(opaque, f'{self.kinds[NUMBERS]}({bound})')}")
                tests.append(f"(number {order} {name})")
        headers = [f"if {' & '.join(tests)}:"] if tests else []
        with self._updating_lanes():
            out.line(f"i = {first} + lane")
            with out.block(*headers, depth=len(headers)):
                evaluate(
                    self.step,
                    lambda x, kind: known.get(x) or self._read(x, kind),
                    Path.ATTEMPT if self.path is Path.HOPEFUL else self.path,
                    proven,
                )
                out.line(f"{', '.join(partials)} = {', '.join(map(name_of, stored))}")

    def _tally(self, name: str) -> None:
        """Into `found`, from all lanes."""
        self.out.line(f"found = {self.kinds[name]}(0)")
        with self._each_lane():
            self.out.line(f"found = {self.kinds[name]}(found | {self._get(name)})")

    def _leave_if_in_doubt(self) -> None:
        self._tally("doubts")
        with self.out.block("if found:"):
            self.out.line("return False")


class AlongRows(ReductionSource):
    """The reduced axis is the innermost. A gap in an input may fall between any two lanes."""

    along_rows = True

    def _add_terms(self) -> None:
        out, lanes = self.out, self.lanes
        with self._pieces("start", "end"):
            self._compute_ahead()
            out.line("at = 0")
            with out.block("while at < count:"):
                out.line(f"taken, skip = min(count - at, limit - position), position & {lanes - 1}")
                with out.block(f"if skip == 0 and taken >= {lanes}:"):
                    out.line(f"taken &= -{lanes}")
                    with out.block(f"for row_at in range(at, at + taken, {lanes}):"):
                        self._add_row("row_at")
                with out.block("else:"):
                    out.line(f"taken = min(taken, {lanes} - skip)")
                    self._add_row("at - skip", "skip + taken", "skip")
                out.line("at, position = at + taken, position + taken")
                with out.block("if position == limit:"):
                    self._end_block("lanes")

    def _push(self) -> None:
        results = self.results
        with self.out.block("for _ in range(merges):"):
            self.out.line("top -= width")
            with self._updating_lanes(results.is_simple):
                results.pair(self._load_row("top + lane"), results.partials)
        with self._each_lane():
            self._store_accumulators("top + lane")
            self._set_accumulators(self.neutrals)


class ShortRows(ReductionSource):
    """Each segment is one block, and has the terms of one result."""

    along_rows = is_one_loop = True

    def _add_terms(self) -> None:
        out = self.out
        out.line(f"whole, at = terms & -{self.lanes}, 0")
        out.line(f"plane = terms * {self._word(ROWS)}")
        with out.block("while start < end:"):
            rows = "plan", "cut", "start", "plane", "plane", "end - start"
            out.line(f"height = 1 if start % plane else {out.call(segments.height_at, *rows)}")
            self._next_rows("start", "min(plane, end - start)", "plane")
            with out.block("for row in range(height):"):
                self._add_results()

    def _add_results(self) -> None:
        out = self.out
        for name in self.arrays:
            out.line(f"{name} = {name}_top + row * {name}_pitch")
        if computes_ahead(self.graph):  # for all segments, whose inputs are then dense
            out.line("count, at = terms * segments, 0")
        self._compute_ahead()
        out.line("left = segments")
        with out.block("while left:"):  # the call that ends a batch would spill registers
            out.line(f"taken = min(left, ({BATCH} - top) >> {out.call(trailing_zeros, 'lanes')})")
            with out.block("for _ in range(taken):"):
                self._add_result()
            out.line("left -= taken")
            self._end_results("taken", "lanes")
        out.line("start += at")

    def _add_result(self) -> None:
        out, lanes = self.out, self.lanes
        self._read_steady()
        out.line("tree = start + at")
        with out.block(f"for row_at in range(at, at + whole, {lanes}):"):
            self._add_row("row_at")
        with out.block("if whole < terms:"):
            self._add_row("at + whole", "terms - whole")
        with self._each_lane():
            self._store_accumulators("top + lane")
            self._set_accumulators(self.neutrals)
        out.line("top += lanes")
        if computes_ahead(self.graph):
            out.line("at += terms")
            return
        out.line("start += terms")
        for name in self.arrays:
            out.line(f"{name} += {name}_gap")

"""The CPU's loop nest for reductions: it computes each term, and adds it to an accumulator.

Along rows the accumulators are the lanes of vector registers. Down columns they are a row in the
first-level cache. Either way a finished block is pushed on a stack of rows, where it meets its
partners as the digits of a binary counter do. Results gather below, and are finished in batches.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from opskit.backends import memory
from opskit.backends.cpu import machine, tiles
from opskit.backends.cpu import reduction_units as units
from opskit.backends.cpu.codegen import INDEX, Path, TiledSource
from opskit.backends.cpu.finiteness import write_finiteness_check
from opskit.backends.cpu.simd import in_registers
from opskit.backends.cpu.tallies import lane_type, tallying_loop
from opskit.ir.graph import Graph
from opskit.ir.reduction import BLOCK_ROWS, POSITION, Reduction
from opskit.ir.source import Element, Writer, name_of, type_name, typed
from opskit.kernels.primitives import div, inlined, out_of_line, popcount, trailing_zeros
from opskit.runtime.descriptor_fields import SLOTS, SPAN

BATCH = 1024  # partial results that gather before they are finished
Reader = Callable[[int, str], str]


class ReductionSource(TiledSource):
    """A function `name(plan, first, last, errors)` over a range of units, and its helpers.

    It returns false if its `path` does not hold. The last of its `slots` is for partial results.
    """

    def __init__(
        self,
        out: Writer,
        name: str,
        reduction: Reduction,
        steady: tuple[int, ...],
        slots: int,
        path: Path,
    ) -> None:
        super().__init__(reduction.terms, out, steady)
        self.name, self.reduction, self.path, self.last_slot = name, reduction, path, slots - 1
        self.cut = f"plan + {8 * (SLOTS + 2 * slots)}"
        self.step = Element(reduction.step, out)
        self.step.ready, self.step.ready_flags = self.element.ready, self.element.ready_flags
        self.kinds = [type_name(part.dtype) for part in reduction.parts]
        self.flagged = [] if path is Path.ATTEMPT else self.step.checked_steps
        self.merge = Element(reduction.merge, out)
        self.merge_flagged = [] if path is Path.ATTEMPT else self.merge.checked_steps

    def define(self) -> None:
        out = self.out
        self._define_pair()
        self._define_merge()
        self._define_conclude()
        with out.function(out_of_line, f"{self.name}(plan, first, last, errors)"):
            self._invariants(self.step)
            out.line(f"cut, span = {self.cut}, {self._word(SPAN)}")
            out.line(f"inner, lanes = {self._of_cut(units.INNER, units.LANES)}")
            out.line(
                f"rows = {out.call(memory.scratch, self.capacity * self.reduction.record_size)}"
            )
            self._planes(self.capacity)
            self._start()
            out.line("unit = first")
            with out.block("while unit < last:"):
                found = out.call(units.terms_of, "cut", "unit", "last")
                out.line(f"width, terms, begin, stop, pitch, extent = {found}")
                self._units()
            self._end()
            out.line("return True")

    def _units(self) -> None:
        """`position` counts a unit's terms, up to the `limit` at which the present block ends."""
        out = self.out
        out.line(f"limit, tree = min(terms, {BLOCK_ROWS} * width), {self._first_of_tree()}")
        out.line("position, blocks, top, gathered = 0, 0, 0, 0")
        with out.block("for segment in range(begin, stop, pitch):"):
            out.line("start, end = segment, segment + extent")
            with self._pieces("min(end, start + span)"):
                self._compute_ahead()
                out.line("at = 0")
                with out.block("while at < count:"):
                    self._add_terms()
                    out.line("at, position = at + taken, position + taken")
                    with out.block("if position == limit:"):
                        self._end_block()

    def _end_block(self) -> None:
        out = self.out
        waiting, partners = out.call(popcount, "blocks"), out.call(trailing_zeros, "blocks + 1")
        out.line(f"merges = {waiting} if position == terms else {partners}")
        self._push()
        out.line("blocks += 1")
        with out.block("if position == terms:"):
            out.line("position, blocks, tree, gathered = 0, 0, tree + terms, gathered + 1")
            out.line(f"top = gathered * {self._kept_width()}")
            with out.block(f"if top >= {BATCH} or start + at == stop:"):
                self._leave_unless_clean()
                with out.block(f"if not {self.name}_conclude(plan, rows, top, unit, errors):"):
                    out.line("return False")
                out.line("unit, top, gathered = unit + gathered, 0, 0")
        out.line(f"limit = min(terms, position + {BLOCK_ROWS} * width)")

    def _first_of_tree(self) -> str:
        """The index of the first term of the outer index, if positions count from it."""
        if not any(part.is_position for part in self.reduction.parts):
            return "0"
        outer = self.out.call(units.place_of, "cut", "unit")
        return f"{outer}[0] * {self._of_cut(units.LENGTH)} * inner"

    def _define_pair(self) -> None:
        """It may merge in place, which could not be done again on a slow path."""
        out, reduction, parts = self.out, self.reduction, range(len(self.kinds))
        names = {reduction.left(k): f"left{k}" for k in parts}
        names |= {reduction.right(k): f"right{k}" for k in parts}
        flags = [f"found{step}" for step in self.merge_flagged]
        path = Path.ATTEMPT if self.path is Path.ATTEMPT else Path.SLOW
        header = f"{self.name}_pair({', '.join([*names.values(), 'clean', *flags])})"
        with out.function(inlined, header):
            self.merge.invariants(self._scalar)
            self._evaluate(self.merge, lambda slot, _: names[slot], path)
            values = [name_of(value) for _, value in reduction.merge.stores]
            out.line(f"return {', '.join([*values, 'clean', *flags])}")

    def _pair(self, left: Sequence[str], right: Sequence[str]) -> None:
        """Into each `partial`. It may clear `clean`, and add to the `found` flags."""
        checks = ["clean", *(f"found{step}" for step in self.merge_flagged)]
        results = ", ".join([*(f"partial{k}" for k in range(len(self.kinds))), *checks])
        self.out.line(f"{results} = {self.name}_pair({', '.join([*left, *right, *checks])})")

    def _define_merge(self) -> None:
        header = f"{self.name}_merge(rows, capacity, to, left, right, count, errors)"
        with self.out.function(out_of_line, header):
            self._planes("capacity")
            self.out.line("holds = True")
            with self._merging_loop("to + i"):
                self._pair(self._loads("left + i"), self._loads("right + i"))
            self.out.line("return holds")

    def _define_conclude(self) -> None:
        """It takes `count` partial results of the units from `unit` on, and stores the results."""
        out, graph = self.out, self.reduction.finish
        with out.function(out_of_line, f"{self.name}_conclude(plan, rows, count, unit, errors)"):
            out.line(f"cut, holds, at = {self.cut}, True, 0")
            out.line(f"inner, lanes, runs = {self._of_cut(units.INNER, units.LANES, units.RUNS)}")
            out.line(f"outer, run, strip = {out.call(units.place_of, 'cut', 'unit')}")
            with out.block("if runs > 1:"):
                self._merge_runs()
            self._planes(self.capacity)
            with out.block("while lanes > 1:"):
                out.line("lanes, count = lanes >> 1, count >> 1")
                self._merge_lanes()
            out.line(f"start = outer * inner + strip * {self._of_cut(units.STRIP)}")
            for slot, dtype in graph.outputs.items():
                buffer = out.call(memory.scratch, (BATCH + self.width) * dtype.itemsize)
                place = out.call(tiles.reserve, "plan", slot, dtype.itemsize, "start", buffer)
                out.line(f"out{slot} = {place}")
            (element := Element(graph, out)).invariants(self._scalar)
            with self._checked_loop(graph, element.checked_steps):
                self._finish(element)
            for slot, dtype in graph.outputs.items():
                where = "plan", slot, dtype.itemsize, "start", "count", f"out{slot}"
                out.line(out.call(tiles.flush, *where))
            out.line("return holds")

    def _merge_runs(self) -> None:
        out, record = self.out, self.reduction.record_size
        out.line(f"partials = {self._word(SLOTS + 2 * self.last_slot)}")
        out.line(f"capacity, strips = {self._of_cut(units.PARTIALS, units.STRIPS)}")
        out.line(f"tree, pitch = outer * strips + strip, lanes * {self._of_cut(units.STRIP)}")
        out.line(
            f"counters, first = partials + (({record} * capacity + 7) & -8), tree * runs * pitch"
        )
        for shared, own, size in self._copies("(first + run * pitch)"):
            out.line(out.call(memory.copy_bytes, shared, own, size))
        with out.block(f"if {out.call(machine.fetch_add, 'counters', 'tree', 1)} + 1 < runs:"):
            out.line("return True")
        out.line("apart = pitch")
        with out.block("while apart < runs * pitch:"):
            with out.block("for to in range(first, first + runs * pitch - apart, 2 * apart):"):
                merge = f"{self.name}_merge(partials, capacity, to, to, to + apart, count, errors)"
                out.line(f"holds &= {merge}")
            out.line("apart *= 2")
        for shared, own, size in self._copies("first"):
            out.line(out.call(memory.copy_bytes, own, shared, size))

    def _copies(self, index: str) -> Iterator[tuple[str, str, str]]:
        for part, before in zip(self.reduction.parts, self._offsets(), strict=False):
            size = part.dtype.itemsize
            shared = f"{_plane('partials', before, 'capacity')} + {size} * {index}"
            yield shared, _plane("rows", before, self.capacity), f"{size} * count"

    def _finish(self, element: Element) -> None:
        out, reduction, totals = self.out, self.reduction, {}
        for k, (part, total) in enumerate(zip(reduction.parts, self._loads("at + i"), strict=True)):
            totals[reduction.left(k)] = self._position(total) if part.is_position else total
            if part.proof:
                out.line(f"clean &= {out.call(part.proof, total)}")
        self._evaluate(element, lambda slot, _: totals[slot], Path.SLOW)
        for slot, value in element.graph.stores:
            out.line(out.call(memory.store_output, f"out{slot}", "i", name_of(value), slot))

    def _loads(self, index: str) -> list[str]:
        kinds = enumerate(self.kinds)
        return [self.out.call(memory.load_input, f"part{k}", index, kind) for k, kind in kinds]

    def _evaluate(self, element: Element, read: Reader, path: Path) -> None:
        """`clean` turns false where the path does not hold, and errors go to the `found` flags."""
        has_precondition = element.has_slow_path and path is not Path.SLOW
        if has_precondition:
            self.out.line("precondition = True")
        element.compute(read, INDEX, slow_path=path is Path.SLOW, speculative=path is Path.ATTEMPT)
        if path is Path.ATTEMPT:
            stores = zip(element.graph.stores, self.reduction.parts, strict=True)
            write_finiteness_check(element, [value for (_, value), part in stores if part.proof])
        else:
            element.note_errors("found")
        if has_precondition:
            self.out.line("clean &= precondition")

    @contextmanager
    def _checked_loop(self, graph: Graph, steps: Sequence[int]) -> Iterator[None]:
        """Over `count` partial results. It reports its errors, and may turn `holds` false."""
        out = self.out
        with tallying_loop(out, graph, ["clean"], [f"found{step}" for step in steps]):
            yield
        out.line("holds &= clean")
        for step in steps:
            out.line(out.call(machine.merge_errors, "errors", step, f"found{step}"))

    @contextmanager
    def _merging_loop(self, to: str) -> Iterator[None]:
        with self._checked_loop(self.reduction.merge, self.merge_flagged):
            yield
            for k in range(len(self.kinds)):
                self.out.line(self.out.call(memory.store_output, f"part{k}", to, f"partial{k}", k))

    def _read_term(self, so_far: Sequence[str]) -> Reader:
        known = {self.reduction.left(k): part for k, part in enumerate(so_far)}
        known[POSITION] = "start - tree + i"
        return lambda slot, kind: known.get(slot) or self._read(slot, kind)

    def _offsets(self) -> Iterator[int]:
        return accumulate((part.dtype.itemsize for part in self.reduction.parts), initial=0)

    def _planes(self, capacity: int | str) -> None:
        """Each part of the `rows` lies in a plane of its own."""
        for k, before in zip(range(len(self.kinds)), self._offsets(), strict=False):
            self.out.line(f"part{k} = {_plane('rows', before, capacity)}")

    def _of_cut(self, *fields: int) -> str:
        return ", ".join(self.out.call(memory.field, "cut", at) for at in fields)

    # What differs between rows and columns.

    @property
    def width(self) -> int:
        """The most elements in a row."""
        raise NotImplementedError

    @property
    def capacity(self) -> int:
        """The elements in all the rows."""
        raise NotImplementedError

    def _kept_width(self) -> str:
        return "width"

    def _position(self, flat: str) -> str:
        return flat

    def _start(self) -> None:
        raise NotImplementedError

    def _add_terms(self) -> None:
        """Some of the piece's terms from `at` on, within the block. `taken` says how many."""
        raise NotImplementedError

    def _push(self) -> None:
        """Merge the block with the `merges` rows below `top`, and leave `top` above the result."""
        raise NotImplementedError

    def _leave_unless_clean(self) -> None:
        pass

    def _merge_lanes(self) -> None:
        """Neighbouring lanes of the rows at index `at`, into `count` partial results."""
        raise NotImplementedError

    def _end(self) -> None:
        raise NotImplementedError


def _plane(rows: str, before: int, capacity: int | str) -> str:
    return f"{rows} + {before} * {capacity}" if before else rows


class AlongRows(ReductionSource):
    """The reduced axis is the innermost. Even the error flags are gathered lane by lane."""

    @property
    def width(self) -> int:
        return self.reduction.lanes

    @property
    def capacity(self) -> int:
        return 2 * (BATCH + self.width)

    @property
    def _tallies(self) -> list[str]:
        return ["doubts", *(f"errors{step}" for step in self.flagged)]

    def _kept_width(self) -> str:
        return "lanes"  # a short row's other lanes are overwritten by the next row's

    @contextmanager
    def _lanes(self) -> Iterator[None]:
        with self.out.block(f"for lane in range({self.reduction.lanes}):"):
            yield
            self.out.line(self.out.call(in_registers))

    def _get(self, name: str, kind: str, tag: int) -> str:
        return self.out.call(memory.load_output, name, "lane", kind, tag)

    def _put(self, name: str, value: str, tag: int) -> None:
        self.out.line(self.out.call(memory.store_output, name, "lane", value, tag))

    def _start(self) -> None:
        out, parts, lanes = self.out, self.reduction.parts, self.reduction.lanes
        for k, part in enumerate(parts):
            out.line(f"lanes{k} = {out.call(memory.scratch, lanes * part.dtype.itemsize)}")
        for name in self._tallies:
            out.line(f"{name} = {out.call(memory.scratch, 8 * lanes)}")
        with self._lanes():
            self._reset()
            for tag, name in enumerate(self._tallies, len(parts)):
                self._put(name, f"{lane_type(self.step.graph)}(0)", tag)

    def _reset(self) -> None:
        for k, part in enumerate(self.reduction.parts):
            self._put(f"lanes{k}", typed(part.dtype, part.neutral), k)

    @contextmanager
    def _updating_lanes(self) -> Iterator[None]:
        """The body changes each `partial`, and may clear `clean` and add to the `found` flags."""
        out, kind = self.out, lane_type(self.step.graph)
        with self._lanes():
            out.line("clean = True")
            for step in self.flagged:
                out.line(f"found{step} = np.uint8(0)")
            for k, own in enumerate(self.kinds):
                out.line(f"partial{k} = {self._get(f'lanes{k}', own, k)}")
            yield
            for k in range(len(self.kinds)):
                self._put(f"lanes{k}", f"partial{k}", k)
            news = ["not clean", *(f"found{step}" for step in self.flagged)]
            for tag, (name, new) in enumerate(
                zip(self._tallies, news, strict=True), len(self.kinds)
            ):
                self._put(name, f"{kind}({self._get(name, kind, tag)} | {kind}({new}))", tag)

    def _add_term(self) -> None:
        so_far = [f"partial{k}" for k in range(len(self.kinds))]
        self._evaluate(self.step, self._read_term(so_far), self.path)
        for k, value in self.step.graph.stores:
            self.out.line(f"partial{k} = {name_of(value)}")

    def _add_terms(self) -> None:
        out, lanes = self.out, self.reduction.lanes
        out.line(f"taken, skip = min(count - at, limit - position), position & {lanes - 1}")
        with out.block(f"if skip == 0 and taken >= {lanes}:"):
            out.line(f"taken &= -{lanes}")
            with (
                out.block(f"for row_at in range(at, at + taken, {lanes}):"),
                self._updating_lanes(),
            ):
                out.line("i = row_at + lane")
                self._add_term()
        with out.block("else:"):
            out.line(f"taken = min(taken, {lanes} - skip)")
            with self._updating_lanes():
                out.line("i = at - skip + lane")
                with out.block("if np.uint32(lane - skip) < np.uint32(taken):"):
                    self._add_term()

    def _push(self) -> None:
        out, parts = self.out, range(len(self.kinds))
        with out.block("for _ in range(merges):"):
            out.line("top -= width")
            with self._updating_lanes():
                self._pair(self._loads("top + lane"), [f"partial{k}" for k in parts])
        with self._lanes():
            for k, kind in enumerate(self.kinds):
                own = self._get(f"lanes{k}", kind, k)
                out.line(out.call(memory.store, f"part{k}", "top + lane", own))
            self._reset()
        out.line("top += width")

    def _tally(self, name: str) -> None:
        """Into `found`, from all lanes."""
        out, kind = self.out, lane_type(self.step.graph)
        tag = len(self.kinds) + self._tallies.index(name)
        out.line(f"found = {kind}(0)")
        with self._lanes():
            out.line(f"found = {kind}(found | {self._get(name, kind, tag)})")

    def _leave_unless_clean(self) -> None:
        self._tally("doubts")
        with self.out.block("if found:"):
            self.out.line("return False")

    def _merge_lanes(self) -> None:
        """Into the other half of the rows, so that the loop cannot overtake itself."""
        self.out.line(f"source, at = at, {self.capacity // 2} - at")
        with self._merging_loop("at + i"):
            self._pair(self._loads("source + 2 * i"), self._loads("source + 2 * i + 1"))

    def _end(self) -> None:
        for step in self.flagged:
            self._tally(f"errors{step}")
            self.out.line(self.out.call(machine.merge_errors, "errors", step, "np.uint8(found)"))


class DownColumns(ReductionSource):
    """Each row of terms is added to a row of accumulators, by an ordinary SIMD loop."""

    @property
    def width(self) -> int:
        return units.max_width(self.reduction)

    @property
    def capacity(self) -> int:
        return BATCH + (units.LEVELS + 1) * self.width

    def _position(self, flat: str) -> str:
        return self.out.call(div, flat, "inner")

    def _start(self) -> None:
        self.out.line("column, is_fresh = 0, True")
        for step in self.flagged:
            self.out.line(f"errors{step} = np.uint8(0)")

    def _add_terms(self) -> None:
        out, parts = self.out, list(enumerate(self.reduction.parts))
        with out.block("if is_fresh:"), out.block("for i in range(top, top + width):"):
            for k, part in parts:
                neutral = typed(part.dtype, part.neutral)
                out.line(out.call(memory.store_output, f"part{k}", "i", neutral, k))
        out.line("taken = min(count - at, limit - position, width - column)")
        out.line("shift, is_fresh = top + column - at, False")
        flags = [f"found{step}" for step in self.flagged]
        with tallying_loop(out, self.step.graph, ["clean"], flags, "at, at + taken"):
            so_far = [
                out.call(memory.load_output, f"part{k}", "shift + i", self.kinds[k], k)
                for k, _ in parts
            ]
            self._evaluate(self.step, self._read_term(so_far), self.path)
            for k, value in self.step.graph.stores:
                out.line(out.call(memory.store_output, f"part{k}", "shift + i", name_of(value), k))
        with out.block("if not clean:"):
            out.line("return False")
        for step in self.flagged:
            out.line(f"errors{step} = np.uint8(errors{step} | found{step})")
        out.line("column = column + taken if column + taken < width else 0")

    def _push(self) -> None:
        out = self.out
        with out.block("for _ in range(merges):"):
            out.line("top -= width")
            merge = (
                f"{self.name}_merge(rows, {self.capacity}, top, top, top + width, width, errors)"
            )
            with out.block(f"if not {merge}:"):
                out.line("return False")
        out.line("top, column, is_fresh = top + width, 0, True")

    def _merge_lanes(self) -> None:
        with self.out.block("for to in range(0, count, inner):"):
            pair = f"rows, {self.capacity}, to, 2 * to, 2 * to + inner, inner, errors"
            self.out.line(f"holds &= {self.name}_merge({pair})")

    def _end(self) -> None:
        for step in self.flagged:
            self.out.line(self.out.call(machine.merge_errors, "errors", step, f"errors{step}"))

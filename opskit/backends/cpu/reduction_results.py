"""The functions that a reduction's loop calls on the CPU, to merge rows and to finish results.

Partial results lie in `rows`, with a plane of `capacity` elements for each of their parts.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from opskit.backends import memory
from opskit.backends.cpu import machine, tiles
from opskit.backends.cpu import reduction_units as units
from opskit.backends.cpu.codegen import Path, evaluate, read_scalar
from opskit.backends.cpu.simd import interleave
from opskit.backends.cpu.strided_copy import OVERRUN
from opskit.backends.cpu.tallies import tallying_loop
from opskit.ir.graph import Graph
from opskit.ir.reduction import Reduction
from opskit.ir.source import Element, Writer, name_of, type_name
from opskit.kernels.primitives import apart, div, inlined

BATCH = 1024  # partial results that gather before they are finished


class ResultsSource:
    """Nothing in them depends on how the terms are computed, so many loops can share them."""

    def __init__(
        self, out: Writer, name: str, reduction: Reduction, path: Path, along_rows: bool
    ) -> None:
        self.out, self.name, self.reduction, self.along_rows = out, name, reduction, along_rows
        self.kinds = [type_name(part.dtype) for part in reduction.parts]
        self.partials = [f"partial{k}" for k in range(len(self.kinds))]
        # A merge may be in place, and so could not be done again on a slow path.
        self._path = Path.ATTEMPT if path is Path.ATTEMPT else Path.SLOW
        self._merge = Element(reduction.merge, out)
        self._flagged = self._steps(self._merge)
        kernels = self._merge.kernels.values()
        self.is_simple = not any(x.slow_path or x.returns_flags for x in kernels)  # to vectorise
        self.width = reduction.lanes if along_rows else units.max_width(reduction)
        self.capacity = 2 * (BATCH + self.width) + (0 if along_rows else units.LEVELS * self.width)

    def define(self) -> None:
        self._define_pair()
        self._define_merge()
        self._define_conclude()

    def planes(self, capacity: int | str) -> None:
        for k, before in enumerate(self._offsets()):
            self.out.line(f"part{k} = {_plane('rows', before, capacity)}")

    def _loads(self, index: str) -> list[str]:
        kinds = enumerate(self.kinds)
        return [self.out.call(memory.load_input, f"part{k}", index, kind) for k, kind in kinds]

    def of_cut(self, *fields: int) -> str:
        return ", ".join(self.out.call(memory.field, "cut", at) for at in fields)

    def pair(self, left: Sequence[str], right: Sequence[str]) -> None:
        """Into each `partial`. It may clear `clean`, and add to the `found` flags."""
        checks = ["clean", *(f"found{step}" for step in self._flagged)]
        results, operands = (
            ", ".join([*self.partials, *checks]),
            ", ".join([*left, *right, *checks]),
        )
        self.out.line(f"{results} = {self.name}_pair({operands})")

    def merge(self, to: str, left: str, right: str, count: str) -> str:
        """A call that merges within the loop's own rows. It gives false if an attempt fails."""
        return f"{self.name}_merge(rows, {self.capacity}, {to}, {left}, {right}, {count}, errors)"

    def conclude(self, count: str) -> str:
        """The same for storing the results of the units from `unit` on."""
        return f"{self.name}_conclude(plan, cut, rows, {count}, unit, errors)"

    def _steps(self, element: Element) -> list[int]:
        return element.checked_steps if self._path is Path.SLOW else []

    def _define_pair(self) -> None:
        out, reduction, parts = self.out, self.reduction, range(len(self.kinds))
        names = {reduction.left(k): f"left{k}" for k in parts}
        names |= {reduction.right(k): f"right{k}" for k in parts}
        checks = ["clean", *(f"found{step}" for step in self._flagged)]
        with out.function(inlined, f"{self.name}_pair({', '.join([*names.values(), *checks])})"):
            self._merge.invariants(lambda slot, kind: "")  # constants alone
            stored = [value for _, value in reduction.merge.stores]
            evaluate(self._merge, lambda slot, _: names[slot], self._path)
            out.line(f"return {', '.join([*map(name_of, stored), *checks])}")

    def _define_merge(self) -> None:
        header = f"{self.name}_merge(rows, capacity, to, left, right, count, errors)"
        with self.out.function(apart, header):
            self.planes("capacity")
            self.out.line("holds = True")
            with self._merging_loop("to + i"):
                self.pair(self._loads("left + i"), self._loads("right + i"))
            self.out.line("return holds")

    def _define_conclude(self) -> None:
        out, graph = self.out, self.reduction.finish
        with out.function(apart, self.conclude("count")):
            out.line("holds, at = True, 0")
            out.line(f"inner, lanes, runs = {self.of_cut(units.INNER, units.LANES, units.RUNS)}")
            out.line(f"outer, run, strip = {out.call(units.place_of, 'cut', 'unit')}")
            with out.block("if runs > 1:"):
                self._merge_runs()
            self.planes(self.capacity)
            with out.block("while lanes > 1:"):
                out.line("lanes, count = lanes >> 1, count >> 1")
                self._merge_lanes()
            out.line(f"start = outer * inner + strip * {self.of_cut(units.STRIP)}")
            for slot, dtype in graph.outputs.items():
                buffer = out.call(memory.scratch, (BATCH + self.width) * dtype.itemsize + OVERRUN)
                place = out.call(tiles.reserve, "plan", slot, dtype.itemsize, "start", buffer)
                out.line(f"out{slot} = {place}")
            self._finish()
            for slot in graph.outputs:
                out.line(out.call(tiles.scatter, "plan", slot, "start", "count", f"out{slot}", 0))
            out.line("return holds")

    def _merge_runs(self) -> None:
        out, record = self.out, self.reduction.record_size
        out.line(f"partials = {out.call(memory.field, 'cut', -2)}")  # the slot before it
        out.line(f"capacity, strips = {self.of_cut(units.PARTIALS, units.STRIPS)}")
        out.line(f"tree, pitch = outer * strips + strip, lanes * {self.of_cut(units.STRIP)}")
        out.line(f"first, ended = tree * runs * pitch, partials + (({record} * capacity + 7) & -8)")
        for shared, own, size in self._copies("(first + run * pitch)"):
            out.line(out.call(memory.copy_bytes, shared, own, size))
        with out.block(f"if {out.call(machine.fetch_add, 'ended', 'tree', 1)} + 1 < runs:"):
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
        for part, before in zip(self.reduction.parts, self._offsets(), strict=True):
            size = part.dtype.itemsize
            shared = f"{_plane('partials', before, 'capacity')} + {size} * {index}"
            yield shared, _plane("rows", before, self.capacity), f"{size} * count"

    def _merge_lanes(self) -> None:
        """Neighbouring lanes of the rows at index `at`, into `count` partial results."""
        if self.along_rows:  # into the other half, so that the loop cannot overtake itself
            self.out.line(f"source, at = at, {self.capacity // 2} - at")
            with self._merging_loop("at + i"):
                self.pair(self._loads("source + 2 * i"), self._loads("source + 2 * i + 1"))
        else:
            with self.out.block("for to in range(0, count, inner):"):
                self.out.line(f"holds &= {self.merge('to', '2 * to', '2 * to + inner', 'inner')}")

    def _finish(self) -> None:
        out, reduction, totals = self.out, self.reduction, {}
        element = Element(reduction.finish, out)
        element.invariants(lambda slot, kind: read_scalar(out, slot, kind))
        with self._checked_loop(reduction.finish, self._steps(element)):
            for k, total in enumerate(self._loads("at + i")):
                part = reduction.parts[k]
                if part.is_position and not self.along_rows:  # it has counted the columns too
                    total = out.call(div, total, "inner")
                if part.proof:
                    out.line(f"clean &= {out.call(part.proof, total)}")
                totals[reduction.left(k)] = total
            evaluate(element, lambda slot, _: totals[slot], self._path)
            for slot, value in reduction.finish.stores:
                out.line(out.call(memory.store_output, f"out{slot}", "i", name_of(value), slot))

    @contextmanager
    def _checked_loop(self, graph: Graph, steps: Sequence[int]) -> Iterator[None]:
        """Over `count` partial results. It reports its errors, and may turn `holds` false."""
        out, each = self.out, self.out.block("for i in range(count):")
        with tallying_loop(out, each, graph, ["clean"], [f"found{step}" for step in steps]):
            yield
            out.line(out.call(interleave, 1))  # it is not worth compiling several copies
        out.line("holds &= clean")
        for step in steps:
            out.line(out.call(machine.merge_errors, "errors", step, f"found{step}"))

    @contextmanager
    def _merging_loop(self, to: str) -> Iterator[None]:
        with self._checked_loop(self.reduction.merge, self._flagged):
            yield
            for k, partial in enumerate(self.partials):
                self.out.line(self.out.call(memory.store_output, f"part{k}", to, partial, k))

    def _offsets(self) -> list[int]:
        return [0, *accumulate(part.dtype.itemsize for part in self.reduction.parts[:-1])]


def _plane(rows: str, before: int, capacity: int | str) -> str:
    return f"{rows} + {before} * {capacity}" if before else rows

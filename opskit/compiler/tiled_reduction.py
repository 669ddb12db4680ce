"""The CPU's schedule for a reduction: a work item is a run of units, and a tile is a row of one."""

from itertools import accumulate

from opskit.compiler import memory, tiles, tree
from opskit.compiler.graph import Load
from opskit.compiler.reduction import Reduction
from opskit.compiler.schedule import Nest
from opskit.compiler.screen import write_screen
from opskit.compiler.source import HEADER, Element, name_of, typed
from opskit.compiler.tiled import TiledSource
from opskit.kernels.primitives import inlined, out_of_line


def part_offsets(reduction: Reduction) -> list[int]:
    """Where each part starts in a row's buffer, and then the buffer's size."""
    sizes = (reduction.row * part.dtype.itemsize for part in reduction.parts)
    # A line between buffers, or the eight that are merged would compete for one set of the cache.
    return [0, *accumulate(size + memory.CACHE_LINE for size in sizes)]


def unit_nest() -> Nest:
    units = Nest.over("unit", "size").split("unit", "share", ("item", "nth"), "tail")
    return Nest(units.statements + Nest.over("turn", "rows").statements)


class TiledReductionSource(TiledSource):
    """The gufunc of a reduction, after the two functions that it calls."""

    def __init__(self, reduction: Reduction) -> None:
        super().__init__(reduction.terms)
        self.reduction, self.tile = reduction, reduction.row
        *self.offsets, self.size = part_offsets(reduction)
        self.own_step = reduction.steps - 1
        self.steps = sorted({*self.steps, self.own_step})

    def text(self) -> str:
        out = self.out
        *units, rows = unit_nest().without("item").statements
        self._define_merge()
        self._define_finish()
        with out.block(HEADER):
            self._prologue()
            self._set_up_tree()
            with out.loops(Nest(tuple(units))):
                out.line(
                    f"outer, strip, first_row, rows = {out.call(tree.locate, 'shape', 'unit')}"
                )
                out.line(f"column = {self.tile} * strip")
                out.line(f"width, row = min({self.tile}, lanes * inner - column), 0")
                with out.loops(Nest((rows,))):
                    self._row()
                self._conclude()
            self._epilogue()
        return out.text()

    def _set_up_tree(self) -> None:
        out = self.out
        out.line(f"shape = plan + 8 * (len(descriptor) - {tree.WORDS})")
        for name in ("span", "inner", "lanes", "source", "target"):
            out.line(f"{name} = {self._shape(getattr(tree, name.upper()))}")
        out.line(f"stack = {out.call(memory.scratch, tree.BUFFERS * self.size)}")
        out.line(f"table = {out.call(memory.scratch, 8 * tree.TABLE_WORDS)}")
        self._pad(f"stack + {tree.NEUTRAL * self.size}", "0", str(self.tile))

    def _row(self) -> None:
        out, size = self.out, self.size
        with out.block("if source:"):
            number = f"outer * {self._shape(tree.ROWS)} + first_row + turn"
            out.line(f"row = source + {size} * (({number}) * {self._shape(tree.STRIPS)} + strip)")
        with out.block("else:"):
            out.line("done = (first_row + turn) * lanes * inner + column")
            out.line("start, count = outer * span + done, min(width, span - done)")
            out.line(f"row = stack + {size} * (turn & {tree.FAN - 1})")
            self._terms()
            self._pad("row", "count", "width")
        self._walk(tree.climb, "turn", "turn == rows - 1", "row", "width")

    def _terms(self) -> None:
        out, first = self.out, self.graph.nodes[0]
        if isinstance(first, Load) and len(self.graph.nodes) == 1:  # a dense row stays where it is
            itemsize = self.reduction.parts[0].dtype.itemsize
            place = out.call(tiles.fetch, "plan", first.slot, itemsize, "start", "count", "row")
            out.line(f"there = {place}")
            with out.block("if count == width:"):
                out.line("row = there")
            with out.block("elif there != row:"):
                out.line(out.call(memory.copy_bytes, "row", "there", f"{itemsize} * count"))
        else:
            self._fetch()
            for slot, part in zip(self.graph.outputs, self._parts("row"), strict=True):
                out.line(f"out{slot} = {part}")
            self._compute()

    def _pad(self, row: str, start: str, end: str) -> None:
        for part, place in zip(self.reduction.parts, self._parts(row), strict=True):
            self.out.line(self.out.call(tree.pad, place, start, end, typed(*part)))

    def _conclude(self) -> None:
        out = self.out
        with out.block("if target:"):
            # A lone row of the array itself may end before a buffer would.
            end = f"{self.offsets[-1]} + {self.reduction.parts[-1].dtype.itemsize} * width"
            out.line(out.call(memory.copy_bytes, f"target + {self.size} * unit", "row", end))
        with out.block("else:"):
            self._walk(tree.fold, "row", "lanes", "inner")
            self._note("finish(plan, row, outer * inner + column, min(width, inner))")

    def _walk(self, step: object, *operands: str) -> None:
        call = self.out.call(step, "merge", "stack", self.size, "table", *operands)
        self.out.line(f"row, met = {call}")
        self._note("met")

    def _note(self, bits: str) -> None:
        self.out.line(f"faults{self.own_step} = np.uint8(faults{self.own_step} | {bits})")

    def _parts(self, row: str) -> list[str]:
        return [f"{row} + {offset}" if offset else row for offset in self.offsets]

    # These two read what was just stored, so their loads claim no region of their own.

    def _define_merge(self) -> None:
        out, graph, rows = self.out, self.reduction.merge_eight, range(tree.FAN)
        element = Element(graph, out)
        places = [(part, f"skip{k} + i") for k in rows for part in self._parts(f"row{k}")]

        def read(slot: int, kind: str) -> str:
            return out.call(memory.load, *places[slot], kind)

        with out.function(out_of_line, "merge(to, rows, skips, count)"):
            for k in rows:
                place = (out.call(memory.word, table, k) for table in ("rows", "skips"))
                out.line(f"row{k}, skip{k} = {', '.join(place)}")
            out.line(f"clean, found{self.own_step} = True, np.uint8(0)")
            with out.block("for i in range(count):"):
                element.compute(read, "", repair=True)
                write_screen(element)
                for (_, value), part in zip(graph.stores, self._parts("to"), strict=True):
                    out.line(out.call(memory.store, part, "i", name_of(value)))
            if element.faulting:
                with out.block("if not clean:"), out.block("for i in range(count):"):
                    element.compute(read, "", repair=True)
                    element.note_faults("found")
            out.line(f"return found{self.own_step}")

    def _define_finish(self) -> None:
        out, graph = self.out, self.reduction.finish
        element, ((slot, value),) = Element(graph, out), graph.stores
        parts, size = dict(zip(graph.loads, self._parts("row"), strict=True)), value.dtype.itemsize
        with out.function(inlined, "finish(plan, row, start, count)"):
            element.invariants(self._scalar)
            buffer = out.call(memory.scratch, self.tile * size)
            out.line(f"to = {out.call(tiles.reserve, 'plan', slot, size, 'start', buffer)}")
            out.line(f"found{self.own_step} = np.uint8(0)")
            with out.block("for i in range(count):"):
                element.compute(
                    lambda slot, kind: out.call(memory.load, parts[slot], "i", kind),
                    "",
                    repair=True,
                )
                element.note_faults("found")
                out.line(out.call(memory.store, "to", "i", name_of(value)))
            out.line(out.call(tiles.flush, "plan", slot, size, "start", "count", "to"))
            out.line(f"return found{self.own_step}")

    def _shape(self, position: int) -> str:
        return self.out.call(memory.word, "shape", position)

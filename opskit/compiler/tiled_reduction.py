"""The CPU's schedule for a reduction: a work item is a run of units, and a tile is a row of one."""

from itertools import accumulate

from opskit.compiler import memory, tiles, tree
from opskit.compiler.reduction import Reduction
from opskit.compiler.schedule import Nest
from opskit.compiler.screen import write_screen
from opskit.compiler.source import HEADER, Element, Writer, name_of, typed
from opskit.compiler.tiled import TiledSource
from opskit.kernels.primitives import inlined


def part_offsets(reduction: Reduction) -> list[int]:
    """Where each part starts in a row's buffer, and then the buffer's size."""
    sizes = (reduction.row * part.dtype.itemsize for part in reduction.parts)
    # A line between buffers, or the eight that are merged would compete for one set of the cache.
    return [0, *accumulate(size + memory.CACHE_LINE for size in sizes)]


def _parts(reduction: Reduction, row: str) -> list[str]:
    return [f"{row} + {offset}" if offset else row for offset in part_offsets(reduction)[:-1]]


def merge_source(reduction: Reduction) -> str:
    """The function that merges eight rows."""
    out, graph = Writer(), reduction.merge_eight
    element, rows = Element(graph, out), range(tree.FAN)
    places = [(part, f"skip{k} + i") for k in rows for part in _parts(reduction, f"row{k}")]

    def read(slot: int, kind: str) -> str:
        return out.call(memory.load_input, *places[slot], kind)

    with out.block("def work(to, rows, skips, start, end, _):"):
        for k in rows:
            place = (out.call(memory.word, table, k) for table in ("rows", "skips"))
            out.line(f"row{k}, skip{k} = {', '.join(place)}")
        out.line("clean, found0 = True, np.uint8(0)")
        with out.block("for i in range(start, end):"):
            element.compute(read, "", repair=True)
            write_screen(element)
            for (slot, value), part in zip(graph.stores, _parts(reduction, "to"), strict=True):
                out.line(out.call(memory.store_output, part, "i", name_of(value), slot))
        if element.faulting:
            with out.block("if not clean:"), out.block("for i in range(start, end):"):
                element.compute(read, "", repair=True)
                element.note_faults("found")
        out.line("return found0")
    return out.text()


def unit_nest() -> Nest:
    units = Nest.over("unit", "size").split("unit", "share", ("item", "nth"), "tail")
    return Nest(units.statements + Nest.over("turn", "rows").statements)


class TiledReductionSource(TiledSource):
    """The gufunc of a reduction, after the function that finishes its results."""

    def __init__(self, reduction: Reduction) -> None:
        super().__init__(reduction.terms)
        self.reduction, self.tile = reduction, reduction.row
        self.size = part_offsets(reduction)[-1]
        self.own_step = reduction.steps - 1
        self.steps = sorted({*self.steps, self.own_step})

    def text(self) -> str:
        out = self.out
        *units, rows = unit_nest().without("item").statements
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
            self._note(out.call(memory.word, "table", tree.FAULTS))
            self._epilogue()
        return out.text()

    def _set_up_tree(self) -> None:
        out = self.out
        out.line(f"shape = plan + 8 * (len(descriptor) - {tree.WORDS})")
        for name in ("span", "inner", "lanes", "source", "target"):
            out.line(f"{name} = {self._shape(getattr(tree, name.upper()))}")
        out.line(f"stack = {out.call(memory.scratch, tree.BUFFERS * self.size)}")
        out.line(f"table = {out.call(memory.scratch, 8 * tree.TABLE_WORDS)}")
        out.line(out.call(memory.store, "table", tree.STACK, "stack"))
        out.line(out.call(memory.store, "table", tree.FAULTS, 0))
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
        operands = "(shape, table, turn, rows, row, width)"
        out.line(f"row = {out.call(memory.call_address, self._shape(tree.WALK), operands)}")

    def _terms(self) -> None:
        out = self.out
        if self.reduction.only_loads:  # a dense row stays where it is
            ((slot, dtype),) = self.graph.loads.items()
            itemsize = dtype.itemsize
            place = out.call(tiles.fetch, "plan", slot, itemsize, "start", "count", "row")
            out.line(f"there = {place}")
            with out.block("if count == width:"):
                out.line("row = there")
            with out.block("elif there != row:"):
                out.line(out.call(memory.copy_bytes, "row", "there", f"{itemsize} * count"))
        else:
            self._fetch()
            for slot, part in zip(self.graph.outputs, _parts(self.reduction, "row"), strict=True):
                out.line(f"out{slot} = {part}")
            self._compute()

    def _pad(self, row: str, start: str, end: str) -> None:
        for part, place in zip(self.reduction.parts, _parts(self.reduction, row), strict=True):
            self.out.line(self.out.call(tree.pad, place, start, end, typed(*part)))

    def _conclude(self) -> None:
        out = self.out
        with out.block("if target:"):
            # A lone row of the array itself may end before a buffer would.
            last, start = self.reduction.parts[-1], part_offsets(self.reduction)[-2]
            end = f"{start} + {last.dtype.itemsize} * width"
            out.line(out.call(memory.copy_bytes, f"target + {self.size} * unit", "row", end))
        with out.block("else:"):
            self._note("finish(plan, row, outer * inner + column, min(width, inner))")

    def _note(self, bits: str) -> None:
        self.out.line(f"faults{self.own_step} = np.uint8(faults{self.own_step} | {bits})")

    def _define_finish(self) -> None:
        out, graph = self.out, self.reduction.finish
        element, ((slot, value),) = Element(graph, out), graph.stores
        parts, size = (
            dict(zip(graph.loads, _parts(self.reduction, "row"), strict=True)),
            value.dtype.itemsize,
        )
        with out.function(inlined, "finish(plan, row, start, count)"):
            element.invariants(self._scalar)
            buffer = out.call(memory.scratch, self.tile * size)
            out.line(f"to = {out.call(tiles.reserve, 'plan', slot, size, 'start', buffer)}")
            out.line(f"found{self.own_step} = np.uint8(0)")
            with out.block("for i in range(count):"):
                element.compute(  # not `load_input`: these may be the kernel's own stores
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

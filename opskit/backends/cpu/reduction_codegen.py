"""The CPU's source for a reduction: the gufunc that all share, and the functions that it calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opskit.backends import memory
from opskit.backends.cpu import machine, scheduler, simd, tiles
from opskit.backends.cpu import reduction_tree as tree
from opskit.backends.cpu.codegen import TiledSource, in_runs
from opskit.backends.cpu.finiteness import write_finiteness_check
from opskit.ir.loops import Nest
from opskit.ir.reduction import Merge, Reduction
from opskit.ir.source import HEADER, Element, Writer, name_of, typed
from opskit.runtime.descriptor_fields import SHARE, SIZE, SLOTS

TURN = 32  # the fewest elements of a row between one round of prefetches and the next


def scratch_sizes(reduction: Reduction) -> tuple[int, int, int]:
    """The bytes of a stage, of a buffer, and from one part of a partial result to the next."""
    row, size = reduction.row, reduction.merge_eight.itemsize
    stage = tree.FAN * row * max(size, reduction.first_merge.itemsize)
    # A line between buffers, or the eight that are merged would compete for one set of the cache.
    buffer = row * size + memory.CACHE_LINE
    return stage, buffer, stage + tree.BUFFERS * buffer


def _parts(reduction: Reduction, first: str) -> list[str]:
    plane = scratch_sizes(reduction)[-1]
    return [first, *(f"{first} + {k * plane}" for k in range(1, len(reduction.parts)))]


def unit_nest() -> Nest:
    return in_runs(Nest.over("unit", "size"), "unit")


def walk_source() -> str:
    """The gufunc, whose tiles are units of work."""
    out = Writer()
    out.name(scheduler.next_run)
    with out.block(HEADER):
        out.line(f"plan = {out.call(memory.address_of, 'descriptor')}")
        out.line(f"size, share = field(plan, {SIZE}), field(plan, {SHARE})")
        out.line(f"shape = plan + 8 * (len(descriptor) - {tree.FIELDS})")
        out.line(f"table = {out.call(memory.scratch, 8 * tree.TABLE_FIELDS)}")
        size = " * ".join(out.call(memory.field, "shape", k) for k in (tree.PARTS, tree.PLANE_SIZE))
        places = out.call(machine.stack_bytes, size), out.call(memory.address_of, "errors")
        out.line(out.call(tree.set_up, "shape", "table", *places))
        first = out.call(memory.field, "shape", tree.FIRST_UNIT)
        with out.loops(unit_nest().without("item")):
            out.line(out.call(tree.walk, "plan", "shape", "table", f"{first} + unit"))
    return out.text()


class TermsSource(TiledSource):
    """Computes a tile of terms, as parts, at `place`. It returns whether they were all finite."""

    def __init__(self, reduction: Reduction) -> None:
        super().__init__(reduction.terms)
        self.tile, self.places = reduction.row, _parts(reduction, "place")

    def text(self) -> str:
        out = self.out
        with out.block("def work(plan, start, count, place, ahead, errors, tile, was_clean):"):
            self._invariants()
            self._clear("errors")
            with out.block("if ahead:"):
                for slot, dtype in self.graph.loads.items():
                    where = "plan", slot, dtype.itemsize, "start + ahead", "count"
                    out.line(out.call(tree.prefetch_tile, *where))
            for slot, place in zip(self.graph.outputs, self.places, strict=True):
                out.line(f"out{slot} = {place}")
            out.line("clean = was_clean != 0")
            self._rows()
            for step in self.steps:
                out.line(out.call(machine.merge_errors, "errors", step, f"errors{step}"))
            out.line("return clean")
        return out.text()


@contextmanager
def loop_over_width(out: Writer, prefetch: Callable[[], None]) -> Iterator[None]:
    """In up to eight turns. Before each, `prefetch` asks for whole rows `k` of a later merge.

    Memory is fastest if it is asked for a row at a time, and never waits long for the next request.
    """
    out.line(f"turns = max(1, min({tree.FAN}, width // {TURN})) if ahead else 1")
    out.line(f"share = {TURN} * (width // ({TURN} * turns))")
    with out.block("for turn in range(turns):"):
        due = f"range(turn * {tree.FAN} // turns, (turn + 1) * {tree.FAN} // turns)"
        with out.block("if ahead:"), out.block(f"for k in {due}:"):
            prefetch()
        out.line("end = (turn + 1) * share if turn + 1 < turns else width")
        with out.block("for i in range(turn * share, end):"):
            yield


def merge_source(reduction: Reduction, merge: Merge, step: int | None) -> str:
    """Merges eight blocks, and returns its error flags. A known `step` counts elements."""
    out, blocks, dense = Writer(), range(tree.FAN), step is not None
    element = Element(merge.graph, out)
    is_scalar = not dense and len(reduction.parts) == 1  # only a product has work to repay gathers

    def place(row: str, part: int, across: str) -> tuple[str, str]:
        start = _parts(reduction, row)[part]
        index = "i" if step == 1 or row == "to" else f"{step} * i"
        return (start, index) if dense else (f"{start} + i * {across}", "0")

    def read(slot: int, kind: str) -> str:
        k, part = divmod(slot, len(merge.parts))
        return out.call(memory.load_input, *place(f"row{k}", part, f"(across & moving{k})"), kind)

    def write() -> None:
        for part, (slot, value) in enumerate(merge.graph.stores):
            where = place("to", part, "to_across")
            out.line(out.call(memory.store_output, *where, name_of(value), slot))
        if is_scalar:
            out.line(out.call(simd.keep_scalar))

    def prefetch() -> None:
        size = f"{merge.itemsize * (step or 0)} * width"
        out.line(out.call(tree.prefetch_row, "table", "k", "offset + ahead", size))

    def fast_path() -> None:
        ((_, result), *_) = merge.graph.stores
        # Without vectors, adding the sums up is the cheapest way to see that all are finite.
        if probes := is_scalar and element.checked and result.dtype.kind in "fc":
            out.line(f"probe = {typed(result.dtype, 0)}")
        with loop_over_width(out, prefetch) if dense else out.block("for i in range(width):"):
            element.compute(read, "", slow_path=False, speculative=True)
            if probes:
                out.line(f"probe += {name_of(result)}")
            else:
                write_finiteness_check(element)
            write()
        if probes:
            out.line("clean = probe - probe == 0")

    with out.block("def work(table, to, to_down, to_across, height, down, width, across, ahead):"):
        element.invariants(lambda slot, kind: "")  # constants alone
        out.line("found0 = np.uint8(0)")
        with out.block("for y in range(height):"):
            out.line("offset, clean, precondition = y * down, True, True")
            for k in blocks:
                out.line(f"moving{k} = {out.call(memory.field, 'table', tree.MOVING + k)}")
                out.line(f"row{k} = {out.call(memory.field, 'table', k)} + (offset & moving{k})")
            if not dense:
                with out.block("if ahead:"):
                    out.line(out.call(tree.prefetch_column, "row0 + ahead", "width", "across"))
            fast_path()
            if element.checked or element.has_slow_path:
                with out.block("if not clean & precondition:"), out.block("for i in range(width):"):
                    element.compute(read, "", slow_path=True)
                    element.note_errors("found")
                    write()
            out.line("to += to_down")
        out.line("return found0")
    return out.text()


def finish_source(reduction: Reduction) -> str:
    """Turns a row of partial results into `count` results from `start`. Returns error flags."""
    out, graph, found = Writer(), reduction.finish, f"found{reduction.steps - 1}"
    element, ((slot, value),) = Element(graph, out), graph.stores
    parts = dict(zip(graph.loads, _parts(reduction, "row"), strict=True))
    size = value.dtype.itemsize

    def scalar(slot: int, kind: str) -> str:
        return out.call(memory.load, out.call(memory.field, "plan", SLOTS + 2 * slot), 0, kind)

    def read(slot: int, kind: str) -> str:
        return out.call(memory.load_input, parts[slot], "i", kind)

    with out.block("def work(plan, row, start, count):"):
        element.invariants(scalar)
        buffer = out.call(memory.scratch, reduction.row * size)
        out.line(f"to = {out.call(tiles.reserve, 'plan', slot, size, 'start', buffer)}")
        out.line(f"{found} = np.uint8(0)")
        with out.block("for i in range(count):"):
            element.compute(read, "", slow_path=True)
            element.note_errors("found")
            out.line(out.call(memory.store_output, "to", "i", name_of(value), slot))
        out.line(out.call(tiles.flush, "plan", slot, size, "start", "count", "to"))
        out.line(f"return {found}")
    return out.text()

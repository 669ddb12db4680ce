"""The CPU's schedule: threads claim runs of tiles, and a tile is one SIMD loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import lru_cache, partial

import numpy as np

from opskit.backends import memory
from opskit.backends.cpu import machine, scheduler, tiles
from opskit.backends.cpu.finiteness import finiteness_check_pays, write_finiteness_check
from opskit.backends.cpu.lockstep import write_locksteps
from opskit.backends.cpu.rare_branches import sparing_rare_branches
from opskit.backends.cpu.rejection import write_rejections
from opskit.backends.cpu.simd import (
    interleave,
    interleaving_pays,
    keep_apart,
    keep_scalar,
    widen,
    widening_pays,
)
from opskit.backends.cpu.tallies import tallying_loop
from opskit.backends.nonzero import list_true
from opskit.ir.builder import find_kernel
from opskit.ir.graph import BLOCK, Apply, Graph, Lane, Nonzero, Value
from opskit.ir.loops import Extent, Loop, Nest, divide_up
from opskit.ir.source import HEADER, Element, Writer, name_of, type_name
from opskit.kernels.primitives import out_of_line
from opskit.runtime.descriptor_fields import SHARE, SIZE, SKIPS, SLOTS, SPAN

FIRST_LEVEL_CACHE = 32 * 1024
SMALLEST_TILE, LARGEST_TILE = 256, 4096
SKIPPED_ATTEMPTS = 16  # after one that fails, since such data tends to go on failing
INDEX = "start + i"


def _lanes(graph: Graph) -> dict[int, Lane]:
    return {number: node for number, node in enumerate(graph.nodes) if isinstance(node, Lane)}


@lru_cache(4096)
def tile_size(graph: Graph) -> int:
    """The most elements of which all operands fit the cache together."""
    if any(find_kernel(x.name, x.loop).is_scalar for x in graph.nodes if isinstance(x, Apply)):
        return SMALLEST_TILE  # its elements may be slow, so threads should share even a few
    dtypes = [*graph.loads.values(), *graph.outputs.values()]
    dtypes += [graph.dtypes[number][0] for number in _lanes(graph)]
    width = sum(dtype.itemsize for dtype in dtypes) or 1
    fitting = 1 << (FIRST_LEVEL_CACHE // width).bit_length() - 1
    return max(SMALLEST_TILE, min(LARGEST_TILE, fitting))


def whole_rows(columns: int, tile: int) -> int:
    """The span of as many rows as fit in a tile, or of an even part of one."""
    if columns > tile:
        return divide_up(columns, divide_up(columns, tile)) if columns < 8 * tile else tile
    return tile - tile % columns if columns else tile


def in_runs(nest: Nest, name: str) -> Nest:
    """Cut a loop into runs, which the gufunc's items claim as they go."""
    nest = nest.split(name, "share", ("run", "turn"), "tail")
    return nest.claimed("run", Loop("item", Extent.of("threads")), "next_run(plan, item)")


def tiled_nest() -> Nest:
    return in_runs(Nest.over("index", "size").split("index", "span", ("tile", "i"), "tail"), "tile")


class Path(Enum):
    """How a loop computes. Where one does not hold, the next takes over."""

    ATTEMPT = "only tests that no error can have happened"
    FAST = "has the rules for errors, and tests the kernels' preconditions"
    SLOW = "has the rules, and takes the kernels' slow paths"


def evaluate(
    element: Element,
    read: Callable[[int, str], str],
    path: Path,
    tested_later: Sequence[Value] = (),
) -> None:
    """`clean` turns false where the path does not hold, and errors go to the `found` flags."""
    has_precondition = element.has_slow_path and path is not Path.SLOW
    if has_precondition:
        element.out.line("precondition = True")
    element.compute(read, INDEX, slow_path=path is Path.SLOW, speculative=path is Path.ATTEMPT)
    if path is Path.ATTEMPT:
        write_finiteness_check(element, tested_later)
    else:
        element.note_errors("found")
    if has_precondition:
        element.out.line("clean &= precondition")


def read_scalar(out: Writer, slot: int, kind: str) -> str:
    return out.call(memory.load, out.call(memory.field, "plan", SLOTS + 2 * slot), 0, kind)


@lru_cache(4096)
def computes_ahead(graph: Graph) -> bool:
    """Whether some node takes a loop of its own, over at most a tile."""
    kernels = Element(graph, Writer()).kernels.values()
    has_lists = any(isinstance(node, Lane | Nonzero) for node in graph.nodes)
    return has_lists or any(kernel.tries or kernel.lockstep for kernel in kernels)


class TiledSource:
    """The gufunc of an elementwise graph. A `steady` input is read once for a row."""

    def __init__(
        self, graph: Graph, out: Writer | None = None, steady: tuple[int, ...] = ()
    ) -> None:
        self.graph, self.out, self.tile = graph, out or Writer(), tile_size(graph)
        self.steady = steady
        self.element = Element(graph, self.out)
        self.steps = self.element.checked_steps
        self.checks_finiteness = finiteness_check_pays(self.element)

    def text(self) -> str:
        out, nest = self.out, tiled_nest().without("item")
        *outer, _, _ = nest.statements  # the loop over a tile's elements is written for each pass
        out.name(scheduler.next_run)
        with out.block(HEADER):
            self._prologue()
            out.line(f"span = {self._word(SPAN)}")
            self._output_buffers()
            with out.loops(Nest(tuple(outer))):
                out.line(f"start, count = span * tile, {nest.loop('i').extent}")
                self._tile()
            out.line(out.call(memory.fence))
            self._report(out.call(memory.address_of, "errors"))
        return out.text()

    def _prologue(self) -> None:
        out = self.out
        out.line(f"plan = {out.call(memory.address_of, 'descriptor')}")
        out.line(f"size, share = {self._word(SIZE)}, {self._word(SHARE)}")
        self._invariants(self.element)
        self._clear("errors")
        out.line("skips, is_rare = 0, True")

    def _invariants(self, element: Element) -> None:
        element.invariants(partial(read_scalar, self.out))
        element.gathers(
            lambda address, kind: self.out.call(memory.load_input, address, 0, kind),
            lambda slot: self._word(SLOTS + 2 * slot),
        )
        self._buffers("in", {x: t for x, t in self.graph.loads.items() if x not in self.steady})

    def _buffers(self, side: str, slots: dict[int, np.dtype]) -> None:
        for slot, dtype in slots.items():
            buffer = self.out.call(memory.scratch, self.tile * dtype.itemsize)
            self.out.line(f"{side}{slot}_buffer = {buffer}")

    def _output_buffers(self) -> None:
        self._buffers("out", self.graph.outputs)
        self._buffers("mask", {slot: mask.dtype for slot, mask in self.graph.store_masks})

    def _tile(self) -> None:
        out, outputs, masks = self.out, self.graph.outputs.items(), dict(self.graph.store_masks)
        out.line("first_index, length = start, count")
        for slot, dtype in outputs:
            place = buffer = f"out{slot}_buffer"
            if slot in masks:
                out.line(f"mask{slot} = mask{slot}_buffer")
            else:
                place = out.call(tiles.reserve, "plan", slot, dtype.itemsize, "start", buffer)
            out.line(f"out{slot} = out{slot}_tile = {place}")
        self._rows()
        for slot, dtype in outputs:
            tile = "first_index", "length", f"out{slot}_tile"
            if slot in masks:
                kind, mask = type_name(dtype), f"mask{slot}_buffer"
                out.line(out.call(tiles.flush_masked, "plan", slot, kind, *tile, mask))
            else:
                out.line(out.call(tiles.flush, "plan", slot, dtype.itemsize, *tile))

    def _rows(self) -> None:
        out = self.out
        out.line("end = start + count")
        with self._pieces("end"):
            self._compute_ahead()
            self._compute()
            for slot, dtype in self.graph.outputs.items():
                out.line(f"out{slot} += {dtype.itemsize} * count")
            for slot, _ in self.graph.store_masks:
                out.line(f"mask{slot} += count")

    @contextmanager
    def _pieces(self, tile_end: str) -> Iterator[None]:
        """Go from `start` to `end`, in pieces of `count` elements in which no input has a gap."""
        out = self.out
        with out.block("while start < end:"):
            out.line(f"count, height = {out.call(tiles.next_rows, 'plan', 'start', tile_end)}")
            for slot, dtype in self.graph.loads.items():
                where = (
                    slot,
                    dtype.itemsize,
                    "start",
                    "count",
                    "height",
                    "count",
                    self._buffer(slot),
                )
                out.line(f"in{slot}, pitch{slot} = {out.call(tiles.fetch_rows, 'plan', *where)}")
            with out.block("for row in range(height):"):
                self._read_steady()
                yield
                out.line("start += count")
                for slot in self.graph.loads:
                    out.line(f"in{slot} += pitch{slot}")

    def _buffer(self, slot: int) -> str:
        return "0" if slot in self.steady else f"in{slot}_buffer"

    def _read_steady(self) -> None:
        for slot in self.steady:
            kind = type_name(self.graph.loads[slot])
            self.out.line(f"steady{slot} = {self.out.call(memory.load, f'in{slot}', 0, kind)}")

    def _compute_ahead(self) -> None:
        """The nodes that take a loop of their own over the piece."""
        lanes = _lanes(self.graph)
        if lanes or widening_pays(self.element.kernels.values()):  # random words are compute-bound
            self.out.line(self.out.call(widen))
        for number, node in lanes.items():
            self._blocks(number, node)
        for number, listed in enumerate(self.graph.nodes):
            if isinstance(listed, Nonzero):
                self._list_true(number, listed)
        write_rejections(self.element, self.tile, self._read, INDEX)
        write_locksteps(self.element, self.tile, self._read, INDEX)

    def _compute(self) -> None:
        """The piece, stored at `out` followed by each slot's number."""
        with sparing_rare_branches(self.element, self.tile, self._read, INDEX, self._store):
            if self.checks_finiteness:
                self._speculative_passes()
            else:
                self._passes()

    def _speculative_passes(self) -> None:
        out = self.out
        with out.block("if skips == 0:"):
            self._pass(Path.ATTEMPT)
            out.line(f"skips = 0 if clean else {SKIPPED_ATTEMPTS}")
        with out.block("if skips:"):
            out.line("skips -= 1")
            self._passes()

    def _blocks(self, number: int, node: Lane) -> None:
        """Compute the blocks that cover the tile, for its elements to read their lanes from."""
        out, dtype, buffer = self.out, self.graph.dtypes[number][0], f"blocks{number}"
        lanes, kernel = BLOCK // dtype.itemsize, find_kernel(node.block, node.block_loop)
        out.line(f"{buffer} = {out.call(memory.scratch, self.tile * dtype.itemsize + BLOCK)}")
        element = f"np.int64({name_of(node.first)}) + start"
        out.line(f"first_block, skip{number} = divmod({element}, {lanes})")
        with out.block(f"for i in range((skip{number} + count + {lanes - 1}) // {lanes}):"):
            operands = ["np.uint64(first_block + i)", *map(name_of, node.operands[1:])]
            out.line(f"block = {out.call(kernel.function, *operands)}")
            for k in range(BLOCK // 8):
                out.line(out.call(memory.store, buffer, f"{BLOCK // 8} * i + {k}", f"block[{k}]"))
        lane = out.call(memory.load_input, buffer, f"skip{number} + i", type_name(dtype))
        self.element.ready[number] = lane

    def _list_true(self, number: int, node: Nonzero) -> None:
        """One search finds the tile's first element, and the others follow it."""
        out, buffer = self.out, f"found_at{number}"
        out.line(f"{buffer} = {out.call(memory.scratch, 8 * self.tile)}")
        out.line(out.call(list_true, f"table{node.slot}", "start", "count", buffer))
        self.element.ready[number] = out.call(memory.load_input, buffer, "i", "np.int64")

    def _passes(self) -> None:
        out = self.out
        self._pass(Path.FAST)
        if self.element.has_slow_path:
            with out.block("if not clean:"):
                self._pass(Path.SLOW)
        for step in self.steps:
            out.line(f"errors{step} = np.uint8(errors{step} | found{step})")

    def _pass(self, path: Path) -> None:
        """A loop over the piece. After it, `clean` says whether its path held."""
        out, element = self.out, self.element
        may_fail = path is Path.ATTEMPT or (path is Path.FAST and element.has_slow_path)
        flags = [] if path is Path.ATTEMPT else [f"found{step}" for step in self.steps]
        with tallying_loop(out, self.graph, ["clean"] * may_fail, flags):
            evaluate(element, self._read, path)
            self._store()
            if interleaving_pays(element.kernels.values(), path is Path.SLOW):
                out.line(out.call(interleave))

    def _store(self) -> None:
        out = self.out
        for slot, value in self.graph.stores:
            out.line(out.call(memory.store_output, f"out{slot}", "i", name_of(value), slot))
        for slot, mask in self.graph.store_masks:
            out.line(out.call(memory.store_output, f"mask{slot}", "i", name_of(mask), slot))

    def _report(self, errors: str) -> None:
        for step in self.steps:
            self.out.line(self.out.call(machine.merge_errors, errors, step, f"errors{step}"))

    def _clear(self, variable: str) -> None:
        for step in self.steps:
            self.out.line(f"{variable}{step} = np.uint8(0)")

    def _read(self, slot: int, kind: str) -> str:
        if slot in self.steady:
            return f"steady{slot}"
        return self.out.call(memory.load_input, f"in{slot}", "i", kind)

    def _word(self, position: int) -> str:
        return self.out.call(memory.field, "plan", position)


class StageSource(TiledSource):
    """A function `name(plan, first, last, errors)` over a range of elements.

    If it `only_attempts`, it returns false where that fails. `plan` is the thread's own.
    """

    def __init__(
        self, out: Writer, name: str, graph: Graph, steady: tuple[int, ...], only_attempts: bool
    ) -> None:
        super().__init__(graph, out, steady)
        self.name, self.only_attempts = name, only_attempts
        self.steps = [] if only_attempts else self.steps

    def define(self) -> None:
        out = self.out
        with out.function(out_of_line, f"{self.name}(plan, first, last, errors)"):
            out.line(out.call(keep_apart))
            self._invariants(self.element)
            self._clear("errors")
            out.line(f"span, skips = {self._word(SPAN)}, {self._word(SKIPS)}")
            self._output_buffers()
            out.line("is_rare = True")
            with out.block("for tile in range((last - first + span - 1) // span):"):
                out.line("start = first + span * tile")
                out.line("count = min(span, last - start)")
                self._tile()
            out.line(out.call(scheduler.put, "plan", SKIPS, "skips"))
            self._report("errors")
            out.line("return True")

    def _compute(self) -> None:
        if not self.only_attempts:
            return super()._compute()
        self._pass(Path.ATTEMPT)
        with self.out.block("if not clean:"):
            self.out.line("return False")


def scalar_source(graph: Graph) -> str:
    """A C function over a ufunc loop's pointers and strides, for short calls and those in order.

    It takes one element at a time, with no set-up, and returns the error flags.
    """
    out = Writer()
    element = Element(graph, out)

    def place(slot: int) -> str:
        start, step = (out.call(memory.field, table, slot) for table in ("args", "steps"))
        return f"{start} + i * {step}"

    with out.block("def work(args, count, steps):"):
        element.invariants(lambda slot, kind: "")  # constants alone
        out.line("errors0 = np.uint8(0)")
        with out.block("for i in range(count):"):
            element.compute(
                lambda slot, kind: out.call(memory.load, place(slot), 0, kind), "i", slow_path=True
            )
            element.note_errors("errors")
            for slot, value in graph.stores:
                out.line(out.call(memory.store, place(slot), 0, name_of(value)))
            out.line(out.call(keep_scalar))
        out.line("return errors0")
    return out.text()

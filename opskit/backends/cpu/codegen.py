"""The CPU's schedule: a work item is a run of tiles, and a tile is one vector loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from opskit.backends import memory
from opskit.backends.cpu import tiles
from opskit.backends.cpu.finiteness import screening_pays, write_screen
from opskit.backends.cpu.simd import interleave, interleaving_pays, widen, widening_pays
from opskit.ir.builder import find_kernel
from opskit.ir.graph import BLOCK, Graph, Lane
from opskit.ir.loops import Nest
from opskit.ir.source import HEADER, Element, Writer, name_of, type_name
from opskit.runtime.descriptor_fields import SHARE, SIZE, SLOTS, SPAN

FIRST_LEVEL_CACHE = 32 * 1024
SMALLEST_TILE, LARGEST_TILE = 256, 4096


def _lanes(graph: Graph) -> dict[int, Lane]:
    return {number: node for number, node in enumerate(graph.nodes) if isinstance(node, Lane)}


def tile_size(graph: Graph) -> int:
    """The most elements of which all operands fit the cache together."""
    dtypes = [*graph.loads.values(), *graph.outputs.values()]
    dtypes += [graph.dtypes[number][0] for number in _lanes(graph)]
    width = sum(dtype.itemsize for dtype in dtypes)
    fitting = 1 << (FIRST_LEVEL_CACHE // width).bit_length() - 1
    return max(SMALLEST_TILE, min(LARGEST_TILE, fitting))


@cache
def tiled_nest() -> Nest:
    nest = Nest.over("index", "size").split("index", "span", ("tile", "i"), "tail")
    return nest.split("tile", "share", ("item", "turn"), "tail")


class TiledSource:
    """The gufunc of an elementwise graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.out, self.tile = graph, Writer(), tile_size(graph)
        self.element = Element(graph, self.out)
        self.steps = self.element.checked_steps
        self.screens = screening_pays(self.element)
        self.interleaves = interleaving_pays(self.element.kernels.values())

    def text(self) -> str:
        out, nest = self.out, tiled_nest().without("item")
        *outer, _, _ = nest.statements  # the loop over a tile's elements is written for each pass
        with out.block(HEADER):
            self._prologue()
            out.line(f"span = {self._word(SPAN)}")
            self._buffers("out", self.graph.outputs)
            with out.loops(Nest(tuple(outer))):
                out.line(f"start, count = span * tile, {nest.loop('i').extent}")
                self._tile()
            out.line(out.call(memory.fence))
            self._epilogue()
        return out.text()

    def _prologue(self) -> None:
        out = self.out
        out.line(f"plan = {out.call(memory.address_of, 'descriptor')}")
        out.line(f"size, share = {self._word(SIZE)}, {self._word(SHARE)}")
        self.element.invariants(self._scalar)
        self._buffers("in", self.graph.loads)
        self._clear("errors")
        if self.screens:
            out.line("clean = True")

    def _buffers(self, side: str, slots: dict[int, np.dtype]) -> None:
        for slot, dtype in slots.items():
            buffer = self.out.call(memory.scratch, self.tile * dtype.itemsize)
            self.out.line(f"{side}{slot}_buffer = {buffer}")

    def _tile(self) -> None:
        out, outputs = self.out, self.graph.outputs.items()
        self._fetch()
        for slot, dtype in outputs:
            place = ("plan", slot, dtype.itemsize, "start", f"out{slot}_buffer")
            out.line(f"out{slot} = {out.call(tiles.reserve, *place)}")
        self._compute()
        for slot, dtype in outputs:
            where = ("plan", slot, dtype.itemsize, "start", "count", f"out{slot}")
            out.line(out.call(tiles.flush, *where))

    def _fetch(self) -> None:
        for slot, dtype in self.graph.loads.items():
            where = ("plan", slot, dtype.itemsize, "start", "count", f"in{slot}_buffer")
            self.out.line(f"in{slot} = {self.out.call(tiles.fetch, *where)}")

    def _compute(self) -> None:
        """The `count` elements from `start`, stored at `out` followed by each slot's number."""
        lanes = _lanes(self.graph)
        if lanes or widening_pays(self.element.kernels.values()):  # random words are dear
            self.out.line(self.out.call(widen))
        for number, node in lanes.items():
            self._blocks(number, node)
        if self.screens:
            self._screened_passes()
        else:
            self._passes()

    def _blocks(self, number: int, node: Lane) -> None:
        """Compute the blocks that cover the tile, for its elements to read their lanes from."""
        out, dtype, buffer = self.out, self.graph.dtypes[number][0], f"blocks{number}"
        lanes, kernel = BLOCK // dtype.itemsize, find_kernel(node.block, node.block_loop)
        out.line(f"{buffer} = {out.call(memory.scratch, self.tile * dtype.itemsize + BLOCK)}")
        out.line(f"first, skip{number} = divmod(np.int64({name_of(node.first)}) + start, {lanes})")
        with out.block(f"for i in range((skip{number} + count + {lanes - 1}) // {lanes}):"):
            operands = ["np.uint64(first + i)", *map(name_of, node.operands[1:])]
            out.line(f"block = {out.call(kernel.function, *operands)}")
            for k in range(BLOCK // 8):
                out.line(out.call(memory.store, buffer, f"{BLOCK // 8} * i + {k}", f"block[{k}]"))
        lane = out.call(memory.load_input, buffer, f"skip{number} + i", type_name(dtype))
        self.element.ready[number] = lane

    def _screened_passes(self) -> None:
        out = self.out
        # Data that fails the screen tends to go on so; it is tried again on every 16th tile.
        with out.block("if clean or turn & 15 == 0:"):
            out.line("clean = precondition = True")
            with self._pass(slow_path=False, screened=True):
                write_screen(self.element)
            out.line("clean &= precondition")
        with out.block("if not clean:"):
            self._passes()

    def _passes(self) -> None:
        out = self.out
        if self.element.has_slow_path:
            out.line("precondition = True")
        self._noting_pass(slow_path=False)
        if self.element.has_slow_path:
            with out.block("if not precondition:"):
                self._noting_pass(slow_path=True)
        for step in self.steps:
            out.line(f"errors{step} = np.uint8(errors{step} | found{step})")

    def _noting_pass(self, slow_path: bool) -> None:
        self._clear("found")
        with self._pass(slow_path):
            self.element.note_errors("found")

    @contextmanager
    def _pass(self, slow_path: bool, screened: bool = False) -> Iterator[None]:
        """A loop over the tile. The caller adds its checks between the values and their stores."""
        out = self.out
        with out.block("for i in range(count):"):
            self.element.compute(
                lambda slot, kind: out.call(memory.load_input, f"in{slot}", "i", kind),
                "start + i",
                slow_path=slow_path,
                screened=screened,
            )
            yield
            for slot, value in self.graph.stores:
                out.line(out.call(memory.store_output, f"out{slot}", "i", name_of(value), slot))
            if self.interleaves and not slow_path:
                out.line(out.call(interleave))

    def _epilogue(self) -> None:
        out = self.out
        for step in self.steps:
            report = out.call(memory.address_of, "errors")
            out.line(out.call(memory.store, report, step, f"errors{step}"))

    def _clear(self, variable: str) -> None:
        for step in self.steps:
            self.out.line(f"{variable}{step} = np.uint8(0)")

    def _scalar(self, slot: int, kind: str) -> str:
        return self.out.call(memory.load, self._word(SLOTS + 2 * slot), 0, kind)

    def _word(self, position: int) -> str:
        return self.out.call(memory.field, "plan", position)

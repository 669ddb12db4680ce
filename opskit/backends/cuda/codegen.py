"""The GPU's schedule: a work item is a thread, and a block of threads strides over the tiles.

Neighbouring threads take neighbouring elements, so that their loads merge. A thread has several
lanes in a tile, and loads them all before it computes the first: memory is slow to answer, and
only many loads in flight keep it busy.
"""

from contextlib import nullcontext
from functools import lru_cache
from typing import NamedTuple

from opskit.backends import memory
from opskit.backends.cuda import device_memory
from opskit.backends.cuda.producers import NotOnGpuError
from opskit.backends.nonzero import nth_true
from opskit.ir.graph import Graph, Value
from opskit.ir.loops import Nest
from opskit.ir.source import HEADER, Element, Writer, name_of, type_name
from opskit.runtime.descriptor_fields import SIZE, SLOTS

THREADS = 256  # in a block
MOST_BLOCKS = 4096  # several times what a GPU holds at once, so that the last to finish are few
BYTES_IN_FLIGHT, MOST_LANES = 32, 8  # for each thread

# Two fields stand before the descriptor that all back ends share: the number of blocks, and the
# index of the first element, which is not 0 where an array goes in pieces.
PREFIX = 2


class Form(NamedTuple):
    """What a kernel may assume. Each form of a graph is compiled when first needed."""

    masked: bool  # the grid overshoots the last element
    dense: bool  # every array is contiguous in the order of iteration
    aligned: bool


def lane_count(graph: Graph) -> int:
    width = sum(dtype.itemsize for dtype in graph.loads.values()) or BYTES_IN_FLIGHT
    return min(MOST_LANES, 1 << ((BYTES_IN_FLIGHT - 1) // width).bit_length())


def grid_nest(lanes: int, masked: bool) -> Nest:
    tile = THREADS * lanes
    nest = Nest.over("index", "size") if masked else Nest.over("index", tile, "blocks", "turns")
    nest = nest.split("index", tile, ("tile", "i"), "mask")
    nest = nest.split("tile", "blocks", ("turn", "block"), "mask")
    return nest.split("i", THREADS, ("lane", "thread"), "mask")


def grid_size(size: int, lanes: int) -> tuple[int, bool]:
    """How many blocks share `size` elements equally, and whether they need the masked form."""
    tiles = Nest.over("index", size).split("index", THREADS * lanes, ("tile", "i"), "mask")
    turns = tiles.split("tile", MOST_BLOCKS, ("turn", "block"), "mask").loop("turn").extent
    nest = tiles.split("tile", turns, ("block", "turn"), "mask")
    return nest.loop("block").extent.number, nest.masked


class GridSource:
    """The gufunc of an elementwise graph."""

    def __init__(self, graph: Graph, form: Form) -> None:
        self.graph, self.form, self.out = graph, form, Writer()
        self.element, self.lanes = Element(graph, self.out), lane_count(graph)
        self.arrays = graph.loads | graph.outputs
        for kernel in self.element.kernels.values():
            if kernel.host_only:
                raise NotOnGpuError(f"{kernel.host_only}, which runs on the CPU only")

    def text(self) -> str:
        out, steps = self.out, self.element.checked_steps
        nest = grid_nest(self.lanes, self.form.masked).without("block").without("thread")
        lanes_at = nest.statements.index(nest.loop("lane"))
        with out.block(HEADER):
            self._prologue()
            for step in steps:
                out.line(f"errors{step} = np.uint8(0)")
            with out.loops(Nest(nest.statements[:lanes_at])):
                self._load_lanes()
                with out.loops(Nest(nest.statements[lanes_at:])):
                    self._lane()
            self._report(steps)
        return out.text()

    def _report(self, steps: list[int]) -> None:
        for step in steps:
            report = self.out.call(memory.address_of, "errors")
            self.out.line(self.out.call(device_memory.merge_errors, report, step, f"errors{step}"))

    def _prologue(self) -> None:
        out = self.out
        out.line(f"prefix = {out.call(memory.address_of, 'descriptor')}")
        out.line(f"blocks = {out.call(memory.field, 'prefix', 0)}")
        out.line(f"origin = {out.call(memory.field, 'prefix', 1)}")
        out.line(f"plan = prefix + {8 * PREFIX}")
        out.line(f"size = {self._field(SIZE)}")
        out.line(f"block, thread = item >> {THREADS.bit_length() - 1}, item & {THREADS - 1}")
        if not self.form.masked:
            out.line(f"turns = size // ({THREADS * self.lanes} * blocks)")
        self._invariants(self.element)
        for slot in self.arrays if self.form.dense else ():
            out.line(f"base{slot} = {self._field(SLOTS + 2 * slot)}")

    def _invariants(self, element: Element) -> None:
        element.invariants(self._scalar)
        element.nth_true = nth_true
        element.gathers(self._load_at, lambda slot: self._field(SLOTS + 2 * slot))

    def _load_lanes(self) -> None:
        out, lanes = self.out, range(self.lanes if self.graph.loads else 0)
        for lane in lanes:
            index = f"{THREADS * self.lanes} * tile + {THREADS * lane} + thread"
            # A masked lane reads the last element, which spares it a branch.
            out.line(f"at{lane} = " + (f"min({index}, size - 1)" if self.form.masked else index))
        for slot in self.graph.loads:
            with out.block(f"in{slot} = ("):
                for lane in lanes:
                    out.line(f"{self._load(slot, f'at{lane}')},")
            out.line(")")

    def _lane(self) -> None:
        out = self.out
        self.element.compute(
            lambda slot, _: out.call(device_memory.pick, f"in{slot}", "lane"),
            "origin + index",
            slow_path=True,
        )
        self.element.note_errors("errors")
        masks = dict(self.graph.store_masks)
        for slot, value in self.graph.stores:
            with out.block(f"if {name_of(masks[slot])}:") if slot in masks else nullcontext():
                self._store(slot, value)

    def _store(self, slot: int, value: Value) -> None:
        out, address = self.out, self._address(slot, "index")
        if self.form.aligned:
            out.line(out.call(device_memory.store_aligned, address, name_of(value)))
        else:
            out.line(out.call(memory.store, address, 0, name_of(value)))

    def _scalar(self, slot: int, kind: str) -> str:
        return self.out.call(device_memory.load_aligned, f"plan + {8 * (SLOTS + 2 * slot)}", kind)

    def _load(self, slot: int, index: str) -> str:
        return self._load_at(self._address(slot, index), type_name(self.arrays[slot]))

    def _load_at(self, address: str, kind: str) -> str:
        if self.form.aligned:
            return self.out.call(device_memory.load_aligned, address, kind)
        return self.out.call(memory.load, address, 0, kind)

    def _address(self, slot: int, index: str) -> str:
        itemsize = self.arrays[slot].itemsize
        if self.form.dense:
            return f"base{slot} + {itemsize} * {index}"
        return self.out.call(device_memory.locate, "plan", SLOTS + 2 * slot, itemsize, index)

    def _field(self, position: int) -> str:
        return self.out.call(memory.field, "plan", position)


@lru_cache(4096)
def source_of(graph: Graph, form: Form) -> str:
    return GridSource(graph, form).text()


class Grid:
    """The threads that compute `size` elements of a graph, and the source that each runs."""

    def __init__(self, graph: Graph, size: int, dense: bool = True, aligned: bool = True) -> None:
        self.graph, self.size = graph, size
        self.blocks, self._masked = grid_size(size, lane_count(graph))
        self.items = THREADS * self.blocks
        self.source = source_of(graph, Form(self._masked, dense, aligned))

    @property
    def nest(self) -> str:
        return "\n".join(grid_nest(lane_count(self.graph), self._masked).lines()[0])

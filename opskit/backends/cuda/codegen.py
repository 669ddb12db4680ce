"""The GPU's schedule: a work item is a thread, and a block of threads strides over the tiles.

Neighbouring threads take neighbouring elements, so that their loads merge. A thread has several
lanes in a tile, and loads them all before it computes the first: memory is slow to answer, and
only many loads in flight keep it busy.
"""

from array import array
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial, reduce
from typing import NamedTuple

from opskit.backends import memory
from opskit.backends.cpu.finiteness import finiteness_check_pays, write_finiteness_check
from opskit.backends.cuda import device_memory
from opskit.backends.cuda.producers import NotOnGpuError
from opskit.backends.cuda.strides import Axes, quotient
from opskit.backends.nonzero import nth_true
from opskit.ir.graph import Graph, Value
from opskit.ir.loops import Extent, Mask, Nest, divide_up
from opskit.ir.source import HEADER, Element, Writer, name_of, type_name
from opskit.kernels.primitives import add, mul
from opskit.runtime.descriptor import Fields
from opskit.runtime.descriptor_fields import SLOTS

THREADS = 256  # in a block
MAX_BLOCKS = 4096  # several times what a GPU holds at once, so that the last to finish are few
BYTES_IN_FLIGHT, MAX_LANES = 32, 8  # for each thread

# These fields stand before the descriptor that all back ends share. A block takes a tile in each of
# its turns. The origin is the first element's index, which is not 0 for a piece of an array.
PREFIX = "blocks", "turns", "size", "origin"


class Form(NamedTuple):
    """What a kernel may assume. Each form of a graph is compiled when first needed."""

    masked: bool  # the grid overshoots the last element
    aligned: bool
    axes: Axes | None = (
        None  # that the arrays share, unless all are dense in the order of iteration
    )


def lane_count(graph: Graph) -> int:
    width = sum(dtype.itemsize for dtype in graph.loads.values()) or BYTES_IN_FLIGHT
    return min(MAX_LANES, 1 << ((BYTES_IN_FLIGHT - 1) // width).bit_length())


def grid_nest(lanes: int, masked: bool) -> Nest:
    tile = THREADS * lanes
    nest = Nest.over("index", tile, "blocks", "turns").split("index", tile, ("tile", "i"), "mask")
    nest = nest.split("tile", "blocks", ("turn", "block"), "mask")
    nest = nest.split("i", THREADS, ("lane", "thread"), "mask")
    return Nest((*nest.statements, Mask("index", Extent.of("size")))) if masked else nest


def grid_prefix(size: int, lanes: int = 1, origin: int = 0) -> Fields:
    """The `PREFIX` of a grid whose blocks share `size` elements equally."""
    tiles = divide_up(size, THREADS * lanes)
    turns = divide_up(tiles, MAX_BLOCKS)
    return array("q", (divide_up(tiles, turns), turns, size, origin))


class GridSource:
    """The gufunc of an elementwise graph."""

    prefix_length = len(PREFIX)

    def __init__(self, graph: Graph, form: Form) -> None:
        self.graph, self.form, self.out = graph, form, Writer()
        self.element, self.lanes = Element(graph, self.out), lane_count(graph)
        self.arrays = graph.loads | graph.outputs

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
                self._compute_lanes(Nest(nest.statements[lanes_at:]))
            self._report(steps)
        return out.text()

    def _report(self, steps: list[int]) -> None:
        for step in steps:
            report = self.out.call(memory.address_of, "errors")
            self.out.line(self.out.call(device_memory.merge_errors, report, step, f"errors{step}"))

    def _prologue(self) -> None:
        out = self.out
        out.line(f"prefix = {out.call(memory.address_of, 'descriptor')}")
        for at, name in enumerate(PREFIX):
            out.line(f"{name} = {out.call(memory.field, 'prefix', at)}")
        out.line(f"plan = prefix + {8 * self.prefix_length}")
        # All are small, and the GPU takes several instructions to multiply in 64 bits.
        out.line("blocks, turns = np.int64(np.uint16(blocks)), np.int32(turns)")
        out.line("number = np.int64(np.uint32(item))")
        out.line(f"block = number >> {THREADS.bit_length() - 1}")
        out.line(f"thread = number & {THREADS - 1}")
        self._invariants(self.element)
        for slot in self.arrays:
            out.line(f"base{slot} = {self._field(SLOTS + 2 * slot)}")
        if self.form.axes:
            self._read_strides(self.form.axes)

    def _invariants(self, element: Element) -> None:
        for kernel in element.kernels.values():
            if kernel.host_only:
                raise NotOnGpuError(f"{kernel.host_only}, which runs on the CPU only")
        element.invariants(self._scalar)
        element.nth_true = nth_true
        element.gathers(
            lambda table, offset, kind: self._load_at(f"{table} + {offset}", kind),
            lambda slot: self._field(SLOTS + 2 * slot),
        )

    def _read_strides(self, axes: Axes) -> None:
        names = ("back", "reciprocal", "shift")
        shifts = {f"{name}{axis}": 0 for axis in range(axes.rank - 1) for name in names}
        for slot in axes.slots:
            unit = self._unit(slot).bit_length() - 1
            shifts |= {f"stride{slot}_{axis}": unit for axis in range(axes.rank)}
        for at, (name, shift) in enumerate(shifts.items(), axes.start):
            value = f"np.int{axes.bits}({self._field(at)})"
            self.out.line(
                f"{name} = np.int{axes.bits}({value} >> {shift})" if shift else f"{name} = {value}"
            )

    def _unit(self, slot: int) -> int:
        """Of a stride, in bytes. One instruction scales an offset, widens it and adds it."""
        return self.arrays[slot].alignment if self.form.aligned else 1

    def _load_lanes(self) -> None:
        out, axes, lanes = self.out, self.form.axes, range(self.lanes)
        kind = f"np.uint{axes.bits}" if axes and self.form.masked else "np.int64"
        for lane in lanes:
            index = f"{kind}({THREADS * self.lanes} * tile + {THREADS * lane} + thread)"
            # A masked lane reads the last element, which spares it a branch.
            index = f"min({index}, {kind}(size - 1))" if self.form.masked else index
            out.line(f"at{lane} = {index}")
            if axes:
                self._split(f"at{lane}", axes)
        for slot in self.graph.loads:
            with out.block(f"in{slot} = ("):
                for lane in lanes:
                    out.line(f"{self._load(slot, f'at{lane}')},")
            out.line(")")

    def _split(self, index: str, axes: Axes) -> None:
        """Name the coordinates of an index after it."""
        out = self.out
        out.line(f"{index}_0 = np.int{axes.bits}({index})")
        for k in range(axes.rank - 1):
            inner, outer = f"{index}_{k}", f"{index}_{k + 1}"
            out.line(f"{outer} = {out.call(quotient, inner, f'reciprocal{k}', f'shift{k}')}")
            out.line(f"{inner} = {out.call(add, inner, out.call(mul, outer, f'back{k}'))}")

    def _compute_lanes(self, lanes: Nest) -> None:
        """Lanes whose results are all finite skip the rules for errors, as a CPU's tile does."""
        out, plain, masks = self.out, Element(self.graph, self.out), dict(self.graph.store_masks)
        plain.kernels = {number: replace(x, attempt=None) for number, x in plain.kernels.items()}
        if checks := finiteness_check_pays(plain):
            out.line("clean = True")
        with out.loops(lanes):
            self._compute_lane()
            if checks:
                write_finiteness_check(plain)
            else:
                self.element.note_errors("errors")
            for k in range(self.form.axes.rank if self.form.axes else 0):
                each = "".join(f"at{lane}_{k}, " for lane in range(self.lanes))
                out.line(f"index_{k} = {out.call(device_memory.pick, f'({each})', 'lane')}")
            for slot, value in self.graph.stores:
                with out.block(f"if {name_of(masks[slot])}:") if slot in masks else nullcontext():
                    self._store(slot, value)
        if checks:
            with out.block("if not clean:"), out.loops(lanes):
                self._compute_lane()
                self.element.note_errors("errors")

    def _compute_lane(self) -> None:
        self.element.compute(
            lambda slot, _: self.out.call(device_memory.pick, f"in{slot}", "lane"),
            "origin + index",
            slow_path=True,
        )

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
        if (axes := self.form.axes) and slot in axes.slots:
            steps = (
                self.out.call(mul, f"{index}_{k}", f"stride{slot}_{k}") for k in range(axes.rank)
            )
            offset = reduce(partial(self.out.call, add), steps)
            return f"base{slot} + {self._unit(slot)} * np.int64({offset})"
        return f"base{slot} + {self.arrays[slot].itemsize} * np.int64({index})"

    def _field(self, position: int) -> str:
        return self.out.call(memory.field, "plan", position)


@lru_cache(4096)
def source_of(graph: Graph, form: Form) -> str:
    return GridSource(graph, form).text()


class Grid:
    """The threads that compute `size` elements of a graph, and the source that each runs."""

    def __init__(
        self, graph: Graph, size: int, axes: Axes | None = None, aligned: bool = True
    ) -> None:
        self.graph, self.size, lanes = graph, size, lane_count(graph)
        self.prefix = blocks, turns, *_ = grid_prefix(size, lanes)
        self.items = THREADS * blocks
        self._masked = size != self.items * turns * lanes
        self.source = source_of(graph, Form(self._masked, aligned, axes))

    @property
    def nest(self) -> str:
        return "\n".join(grid_nest(lane_count(self.graph), self._masked).lines()[0])

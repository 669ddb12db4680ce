"""Elementwise plans for the GPU: on arrays that lie there, or on host arrays a piece at a time."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, cuda
from opskit.backends.cuda.codegen import PREFIX, Grid
from opskit.backends.cuda.launcher import Call, Listener, PendingFlags, as_one_call, placed
from opskit.backends.cuda.producers import NotOnGpuError
from opskit.backends.cuda.strides import Axes, describe_strides
from opskit.ir.builder import Builder
from opskit.ir.graph import Graph, Load, Scalar
from opskit.runtime.descriptor import OverlapError
from opskit.runtime.descriptor_fields import SLOTS
from opskit.runtime.elementwise import Description, Operands, Plan
from opskit.runtime.layouts import fresh_layout, layout_of, layout_view
from opskit.runtime.options import DEFAULTS, Options

if TYPE_CHECKING:
    from opskit.backends.cuda.driver import Memory, Stream

Buffers = dict[int, "Memory"]  # by slot

LARGEST_PIECE = 2**24  # elements; more would gain nothing, and NumPy's buffers are as long
SMALLEST_PIECE = 2**10
_ACCESS = {(True, False): "readonly", (False, True): "writeonly", (True, True): "readwrite"}


def _describe(grid: Grid, elements: str) -> Description:
    return "cuda", f"{elements} the GPU, {grid.items} threads", grid.nest, grid.source


def placed_graph(graph: Graph, operands: Operands) -> Graph:
    """What lies on the device is loaded, and a 0-d array on the host travels as a scalar."""
    for slot in graph.loads | graph.outputs:
        x = operands[slot]
        if isinstance(x, np.ndarray) and (x.ndim or slot in graph.outputs):
            raise NotOnGpuError(
                "host and device arrays are mixed: move them all to the device, or all to the "
                "host; only scalars may differ"
            )
    nodes = tuple(
        (Scalar if isinstance(operands[node.slot], np.ndarray) else Load)(node.slot)
        if isinstance(node, Load | Scalar)
        else node
        for node in graph.nodes
    )
    return replace(graph, nodes=nodes)


class DevicePlan(Plan):
    """For operands of which some are a `DeviceArray`. Results are of the first one's library."""

    def __init__(
        self, graph: Graph, operands: Operands, options: Options, cost: float, order: Any = "K"
    ) -> None:
        graph = placed_graph(graph, operands)
        views = list(map(layout_of, operands))
        present = [views[slot] for slot in graph.loads | graph.outputs if views[slot] is not None]
        layouts = []
        for slot, dtype in graph.outputs.items():
            if operands[slot] is None:
                shape, strides = fresh_layout(present, dtype, order)
                views[slot] = layout_view(dtype.itemsize, shape, dtype.str, strides, False)
                layouts.append((slot, shape, dtype, strides))
        super().__init__(graph, views, options, cost, order)
        self._layouts, self.is_elastic = layouts, False
        if self._tangled:
            raise NotOnGpuError(
                "elements of the output share memory, and the GPU writes them in no fixed order: "
                "pass an output that is not broadcast"
            )
        self._axes: Axes | None = None
        self._fields = self.descriptor.fields[: SLOTS + 2 * len(operands)]
        if self.size > 1 and not self.descriptor.is_dense:
            scattered = {slot: self.strides[slot] for slot in self.descriptor.scattered}
            self._axes, fields = describe_strides(self.shape, scattered, len(self._fields))
            self._fields += fields
        self.grid = Grid(graph, max(1, self.size), self._axes)
        self._listener = Listener(options, graph)
        slots = [slot for slot, x in enumerate(operands) if type(x) is DeviceArray]
        given = {SLOTS + 2 * slot for slot in slots}
        self._beside, pairs = slots[0], self.descriptor.pairs
        self._pairs = [x for x in pairs if x.out in given and x.other in given]  # that may overlap

    def describe(self) -> Description:
        return _describe(self.grid, f"{self.size} elements that lie on")

    def run(self, operands: Operands) -> bytes:
        return as_one_call(operands, self._queue, operands)

    def _queue(self, call: Call, operands: Operands) -> PendingFlags:
        graph, grid = self.graph, self.grid
        for slot, shape, dtype, strides in self._layouts:
            operands[slot] = operands[self._beside].empty(shape, dtype, strides)
        if not self.size:
            return b""
        (fields, are_aligned), is_usual = placed(self._fields, operands, graph.scalars), True
        for slot in graph.outputs:
            is_usual &= operands[slot].is_writeable
        for out, other, low, high, _ in self._pairs:
            is_usual &= not low < fields[out] - fields[other] < high
        try:
            if not is_usual:  # the exact tests take ten times as long
                self.descriptor.bind([*map(layout_of, operands)])
        except OverlapError as overlap:
            return self._run_on_copies(operands, [overlap.slot])
        if not are_aligned:
            grid = Grid(graph, self.size, self._axes, aligned=False)
        flags = self._listener.flags()
        call.stream.launch(grid.source, [grid.prefix], fields, graph.steps, flags)
        call.used(operands, graph.outputs)
        return b"" if flags is None else flags

    def _run_on_copies(self, operands: Operands, slots: Sequence[int]) -> bytes:
        apart = list(operands)
        for slot in slots:
            apart[slot] = copy_on_device(operands[slot], None, self.options)
        return DevicePlan(self.graph, apart, self.options, self.cost, self._order).run(apart)


@cache
def _copy_graph(dtype: np.dtype) -> Graph:
    builder = Builder()
    builder.store(1, builder.load(0, dtype))
    return builder.finish()


def copy_on_device(
    source: DeviceArray, target: DeviceArray | None, options: Options
) -> DeviceArray:
    operands: Operands = [source, target]
    DevicePlan(_copy_graph(source.dtype), operands, options, 0).run(operands)
    return operands[1]


def copy_to_host(array: Any) -> np.ndarray:
    if type(array) is not DeviceArray:
        return np.asarray(array)
    dense = copy_on_device(array, array.empty(array.shape, array.dtype), DEFAULTS)
    values = np.empty(array.shape, array.dtype)
    (cuda.active.stream or dense.stream).download(values, dense.address)
    return values


class StagedPlan(Plan):
    """For host arrays under the `cuda` engine. NumPy's iterator cuts them into dense pieces."""

    @property
    def grid(self) -> Grid:
        """That of the first piece."""
        return Grid(self.graph, max(1, min(self.size, LARGEST_PIECE)))

    def describe(self) -> Description:
        return _describe(self.grid, f"{self.size} elements copied to and from")

    def _launch(self, operands: Operands, size: int | None) -> bytes:
        self.descriptor.bind(operands)  # which objects to read-only and overlapping outputs
        if self.graph.store_masks:
            return self._run_masked(operands)
        return as_one_call([], self._queue, operands)

    def _queue(self, call: Call, operands: Operands) -> PendingFlags:
        stream = call.stream
        length, buffers = self._allocate(stream)
        try:
            return self._run_pieces(call, operands, length, buffers)
        finally:
            stream.synchronize()  # after an error, a copy into a buffer may still be queued
            buffers.clear()  # a compilation leaves cycles that would keep this frame alive

    def _run_masked(self, operands: Operands) -> bytes:
        """Pieces come back whole, so they go into temporaries, with their masks beside them."""
        graph, apart, masks = self.graph, list(operands), []
        for slot, mask in graph.store_masks:
            apart[slot] = operands[slot].copy("K")
            masks.append((len(apart), mask))
            apart.append(np.empty_like(apart[slot], bool))
        whole = replace(graph, stores=(*graph.stores, *masks), store_masks=())
        errors = StagedPlan(whole, apart, self.options, self.cost, self._order).run(apart)
        for (slot, _), mask in zip(graph.store_masks, apart[len(operands) :], strict=True):
            np.copyto(operands[slot], apart[slot], where=mask)
        return errors

    def _allocate(self, stream: "Stream") -> tuple[int, Buffers]:
        """The longest piece that the device has room for, and a buffer for each array."""
        length, dtypes = min(self.size, LARGEST_PIECE), self.graph.loads | self.graph.outputs
        while True:
            try:
                sizes = {slot: length * dtype.itemsize for slot, dtype in dtypes.items()}
                return length, {slot: stream.allocate(size) for slot, size in sizes.items()}
            except MemoryError:
                if length <= SMALLEST_PIECE:
                    raise
                length = 1 << (length - 1).bit_length() - 1

    def _run_pieces(
        self, call: Call, operands: Operands, length: int, buffers: Buffers
    ) -> PendingFlags:
        graph, stream = self.graph, call.stream
        empty = array("q", bytes(8 * (SLOTS + 2 * len(operands))))
        fields, _ = placed(empty, operands, graph.scalars)
        for slot in buffers:
            fields[SLOTS + 2 * slot] = buffers[slot].address
        tables = {slot: stream.allocate(operands[slot].nbytes) for slot in graph.tables}
        for slot, table in tables.items():  # each is dense, and goes whole
            stream.upload(table.address, operands[slot])
            fields[SLOTS + 2 * slot] = table.address
        flags, origin = bytearray(), 0
        with self._pieces(operands, length) as walk:
            for parts in walk:
                piece = dict(zip(buffers, parts if len(buffers) > 1 else [parts], strict=True))
                for slot in graph.loads:
                    stream.upload(buffers[slot].address, piece[slot])
                grid = Grid(graph, next(iter(piece.values())).size)
                grid.prefix[PREFIX.index("origin")] = origin
                stream.launch(grid.source, [grid.prefix], fields, graph.steps, flags)
                for slot in graph.outputs:
                    stream.download(piece[slot], buffers[slot].address)
                origin += grid.size
        return flags

    def _pieces(self, operands: Operands, length: int) -> Any:
        loads, outputs = self.graph.loads, self.graph.outputs
        slots = loads | outputs
        access: Any = [[_ACCESS[slot in loads, slot in outputs], "contig"] for slot in slots]
        arrays, dtypes = [operands[slot] for slot in slots], list(slots.values())
        flags: Any = ["external_loop", "buffered"]
        return np.nditer(arrays, flags, access, dtypes, self._order, "unsafe", buffersize=length)

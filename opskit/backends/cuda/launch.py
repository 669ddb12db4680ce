"""Runs graphs on the GPU: on arrays that lie there, or on host arrays a piece at a time."""

from array import array
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.backends.cuda.codegen import (
    BLOCKS,
    ORIGIN,
    THREADS,
    Form,
    grid_nest,
    grid_size,
    lane_count,
    source_of,
)
from opskit.ir.graph import Graph
from opskit.runtime.descriptor import Descriptor
from opskit.runtime.descriptor_fields import SIZE, SLOTS

if TYPE_CHECKING:
    from opskit.backends.cuda.driver import Memory, Stream

Buffers = dict[int, "Memory"]  # by slot

LARGEST_PIECE = 2**24  # elements; more would gain nothing, and NumPy's buffers are as long
SMALLEST_PIECE = 2**10
_ACCESS = {(True, False): "readonly", (False, True): "writeonly", (True, True): "readwrite"}


def place_scalars(
    fields: "array[int]", scalars: Mapping[int, np.dtype], operands: Sequence[np.ndarray]
) -> None:
    for slot, dtype in scalars.items():
        value = operands[slot].astype(dtype, copy=False).tobytes()  # in native byte order
        fields[SLOTS + 2 * slot : SLOTS + 2 * slot + 2] = array("q", value.ljust(16, b"\0"))


class Launch:
    """A graph and its grid, for `size` elements."""

    def __init__(self, graph: Graph, size: int, dense: bool) -> None:
        self._graph, self._size = graph, size
        self._blocks, masked = grid_size(size, lane_count(graph))
        self.form = Form(masked, dense)
        self.items, self.source = THREADS * self._blocks, source_of(graph, self.form)

    @property
    def nest(self) -> str:
        return "\n".join(grid_nest(lane_count(self._graph), self.form.masked).lines()[0])

    def run(
        self,
        stream: "Stream",
        fields: "array[int]",
        operands: Sequence[np.ndarray],
        wait: bool,
        aligned: bool = True,
        origin: int = 0,
    ) -> bytes:
        """`words` place the arrays and `operands` hold the scalars. Faults need `wait`."""
        fields[SIZE], fields[BLOCKS], fields[ORIGIN] = self._size, self._blocks, origin
        place_scalars(fields, self._graph.scalars, operands)
        source = self.source
        if not aligned:
            source = source_of(self._graph, self.form._replace(aligned=False))
        return stream.launch(source, fields, self.items, self._graph.steps, wait)


class StagedLaunch:
    """A graph for host arrays. NumPy's buffered iterator cuts them into dense pieces."""

    def __init__(self, graph: Graph, descriptor: Descriptor, order: Any) -> None:
        self._graph, self._descriptor, self._order = graph, descriptor, order
        self._dtypes = graph.loads | graph.outputs

    def run(self, operands: Sequence[np.ndarray], size: None = None) -> bytes:
        """There is no other `size`, since a plan for the GPU is remembered by exact shapes."""
        from opskit.backends.cuda import driver as cuda

        self._descriptor.bind(operands)  # which objects to read-only and overlapping outputs
        stream = cuda.stream()
        length, buffers = self._allocate(stream)
        try:
            return self._run_pieces(stream, operands, length, buffers)
        finally:
            buffers.clear()  # a compilation leaves cycles that would keep this frame alive

    def _run_pieces(
        self, stream: "Stream", operands: Sequence[np.ndarray], length: int, buffers: Buffers
    ) -> bytes:
        graph = self._graph
        fields = array("q", bytes(8 * (SLOTS + 2 * len(operands))))
        for slot in buffers:
            fields[SLOTS + 2 * slot] = buffers[slot].address
        errors, origin = np.zeros(graph.steps, np.uint8), 0
        with self._pieces(operands, length) as walk:
            for parts in walk:
                piece = dict(zip(buffers, parts if len(buffers) > 1 else [parts], strict=True))
                for slot in graph.loads:
                    stream.upload(buffers[slot].address, piece[slot])
                size = next(iter(piece.values())).size
                found = Launch(graph, size, True).run(stream, fields, operands, True, origin=origin)
                errors[: len(found)] |= np.frombuffer(found, np.uint8)
                for slot in graph.outputs:
                    stream.download(piece[slot], buffers[slot].address)
                origin += size
        return errors.tobytes() if errors.any() else b""

    def _allocate(self, stream: "Stream") -> tuple[int, Buffers]:
        """The longest piece that the device has room for, and a buffer for each array."""
        length = min(self._descriptor.size, LARGEST_PIECE)
        while True:
            try:
                sizes = {slot: length * dtype.itemsize for slot, dtype in self._dtypes.items()}
                return length, {slot: stream.allocate(size) for slot, size in sizes.items()}
            except MemoryError:
                if length <= SMALLEST_PIECE:
                    raise
                length = 1 << (length - 1).bit_length() - 1

    def _pieces(self, operands: Sequence[np.ndarray], length: int) -> Any:
        loads, outputs = self._graph.loads, self._graph.outputs
        access: Any = [[_ACCESS[x in loads, x in outputs], "contig"] for x in self._dtypes]
        arrays, dtypes = [operands[slot] for slot in self._dtypes], list(self._dtypes.values())
        flags: Any = ["external_loop", "buffered"]
        return np.nditer(arrays, flags, access, dtypes, self._order, "unsafe", buffersize=length)

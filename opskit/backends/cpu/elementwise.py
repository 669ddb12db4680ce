"""Runs graphs on the processor, on one thread or on Numba's pool."""

import ctypes
from array import array
from collections.abc import Sequence
from functools import lru_cache

import llvmlite.binding as llvm
import numpy as np

from opskit.backends.cpu import compilation
from opskit.backends.cpu.codegen import SMALLEST_TILE, TiledSource, tile_size
from opskit.backends.cpu.threads import pool
from opskit.ir.graph import Graph
from opskit.runtime.descriptor import Descriptor
from opskit.runtime.descriptor_fields import SHARE, SIZE, SPAN, STRIDED_COPY

# A gufunc's inner loop, called directly: NumPy's way in costs 3 µs and reports stray flags.
_SerialLoop = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)  # releases the GIL
_ParallelLoop = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 4)  # releases it by itself
ITEM_NUMBERS = array("q", range(4096))
BEYOND_THE_CACHE = 64 * 2**20  # bytes in a call: twice what a common last-level cache holds
STREAMING_PAYS = llvm.get_host_cpu_name().startswith("znver")  # a Skylake Xeon loses a fifth by it


@lru_cache(4096)
def source_of(graph: Graph) -> str:
    return TiledSource(graph).text()


class Frame:
    """The arguments of a gufunc's loop, which cost more to build than to launch."""

    def __init__(self, length: int, steps: int, items: int) -> None:
        self.fields, self.errors = array("q", bytes(8 * length)), array("B", bytes(items * steps))
        self.no_errors = self.errors[:]
        operands = [buffer.buffer_info()[0] for buffer in (ITEM_NUMBERS, self.fields, self.errors)]
        self._block = array("q", (*operands, items, length, 8, 0, steps, 8))
        at = self._block.buffer_info()[0]
        self.pointers = tuple(map(ctypes.c_void_p, (at, at + 24, at + 40, 0)))


class Gufunc:
    """A compiled `work(item, descriptor, faults)`, with `steps` fault bytes for each item."""

    def __init__(self, source: str, steps: int, parallel: bool) -> None:
        if parallel:
            pool()  # its symbols must exist before the code is loaded
        loops = compilation.entries(source, "parallel" if parallel else "cpu")
        self._serial = _SerialLoop(loops["serial"])
        self._parallel = _ParallelLoop(loops["parallel"]) if parallel else self._serial
        self._steps = steps
        self._idle: dict[tuple[int, int], Frame] = {}

    def run(self, fields: "array[int]", items: int, available: int = 0) -> bytes:
        """Run the items, each on a thread of its own if possible; return each step's faults.

        `available` is the pool's size, if the caller has just asked for it.
        """
        shape = len(fields), items
        frame = self._idle.pop(shape, None) or Frame(len(fields), self._steps, items)
        frame.fields[:] = fields
        if items == 1:
            self._serial(*frame.pointers)
        elif items == available and not pool().turn:
            self._parallel(*frame.pointers)
        else:
            self._run_with_care(frame, items)
        if frame.errors != frame.no_errors:
            return np.bitwise_or.reduce(np.reshape(frame.errors, (items, -1))).tobytes()
        self._idle[shape] = frame
        return b""

    def _run_with_care(self, frame: Frame, items: int) -> None:
        threads = pool()
        if threads.turn and not threads.turn.take():
            self._serial(*frame.pointers)
            return
        size = threads.size()
        try:
            threads.resize(items)  # or the last thread would get every item
            self._parallel(*frame.pointers)
        finally:
            threads.resize(size)
            if threads.turn:
                threads.turn.give_back()


def thread_count(limit: int, work: float) -> int:
    """How many threads to use, at most `limit`, for what takes NumPy `work` nanoseconds."""
    if limit == 1:
        return 1
    threads = pool()
    return max(1, int(min(limit, threads.size(), work / threads.grain))) if threads.usable else 1


class Launch:
    """A graph, compiled and ready for operands that are laid out as `descriptor` says.

    It `allocates` if an output is fresh from the system, which clears it through the cache.
    """

    def __init__(
        self, graph: Graph, descriptor: Descriptor, limit: int, work: float, allocates: bool
    ) -> None:
        self._descriptor, self._limit, self._work = descriptor, limit, work
        self._gufunc = compiled(source_of(graph), graph.steps, limit > 1)
        is_large = descriptor.dense_bytes >= BEYOND_THE_CACHE
        self._streams = STREAMING_PAYS and is_large and not allocates
        # Short tiles let the stores of one overlap with the loads of the next.
        self._span = max(SMALLEST_TILE, tile_size(graph) // (4 if self._streams else 1))
        self._items: dict[int, int] = {}  # for each size of the pool
        descriptor.fields[SPAN] = self._span
        if not descriptor.is_dense:
            descriptor.fields[STRIDED_COPY] = compilation.mover()

    def run(self, operands: Sequence[np.ndarray], size: int | None = None) -> bytes:
        fields = self._descriptor.bind(operands, size)
        if self._streams:
            self._descriptor.stream_outputs(fields)
        available = self._limit > 1 and (threads := pool()).usable and threads.size()
        if not (items := self._items.get(available)):
            tiles = -(-self._descriptor.size // self._span)
            items = self._items[available] = min(tiles, thread_count(self._limit, self._work))
        fields[SHARE] = -(-fields[SIZE] // (self._span * items))
        return self._gufunc.run(fields, items, available)


compiled = lru_cache(None)(Gufunc)

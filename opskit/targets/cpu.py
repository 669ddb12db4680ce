"""Runs graphs on the processor, on one thread or on Numba's pool."""

import ctypes
from array import array
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from opskit.compiler.graph import Graph
from opskit.compiler.schedule import Extent
from opskit.compiler.tiled import TiledSource, tile_size, tiled_nest
from opskit.compiler.words import MOVER, SHARE, STREAMED
from opskit.targets import native
from opskit.targets.descriptor import Descriptor
from opskit.targets.threads import pool

# A gufunc's inner loop, called directly: NumPy's way in costs 3 µs and reports stray flags.
_POINTERS = [ctypes.c_size_t] * 4  # operands, extents, strides, and one unused
_SerialLoop = ctypes.CFUNCTYPE(None, *_POINTERS)  # releases the GIL
_ParallelLoop = ctypes.PYFUNCTYPE(None, *_POINTERS)  # releases it by itself
_ITEMS = array("q", range(4096))
STREAM_ABOVE = 24 * 2**20  # bytes of output that would push everything else out of the cache


@lru_cache(4096)
def source_of(graph: Graph) -> str:
    return TiledSource(graph).text()


class Gufunc:
    """A compiled `work(item, descriptor, faults)`, with `steps` fault bytes for each item."""

    def __init__(self, source: str, steps: int, parallel: bool) -> None:
        if parallel:
            pool()  # its symbols must exist before the code is loaded
        loops = native.entries(source, "parallel" if parallel else "cpu")
        self._serial = _SerialLoop(loops["serial"])
        self._parallel = _ParallelLoop(loops["parallel"]) if parallel else None
        self._steps = steps

    def __call__(self, words: "array[int]", items: int) -> bytes:
        """Run the items, each on a thread of its own if possible; return each step's faults."""
        steps = self._steps
        faults = array("B", bytes(items * steps))
        descriptor, length = words.buffer_info()
        operands = _ITEMS.buffer_info()[0], descriptor, faults.buffer_info()[0]
        frame = array("q", (*operands, items, length, 8, 0, steps, 8))
        at = frame.buffer_info()[0]
        if items == 1 or not self._spread(items, at):
            self._serial(at, at + 24, at + 40, 0)
        if not any(faults):
            return b""
        return np.bitwise_or.reduce(np.reshape(faults, (items, steps))).tobytes()

    def _spread(self, items: int, at: int) -> bool:
        threads = pool()
        if self._parallel is None or (threads.turn and not threads.turn.acquire(blocking=False)):
            return False
        size = threads.size()
        try:
            if size != items:  # or the last thread would get every item
                threads.resize(items)
            self._parallel(at, at + 24, at + 40, 0)
        finally:
            if size != items:
                threads.resize(size)
            if threads.turn:
                threads.turn.release()
        return True


def thread_count(limit: int, work: float) -> int:
    """How many threads to use, at most `limit`, for what takes NumPy `work` nanoseconds."""
    if limit == 1:
        return 1
    threads = pool()
    return max(1, int(min(limit, threads.size(), work / threads.grain))) if threads.usable else 1


class Launch:
    """A graph, compiled and ready for operands that are laid out as `descriptor` says."""

    def __init__(self, graph: Graph, descriptor: Descriptor, limit: int, work: float) -> None:
        self._descriptor, self._limit, self._work = descriptor, limit, work
        self._gufunc = _compiled(source_of(graph), graph.steps, limit > 1)
        self._tile = tile_size(graph)
        self._splits: dict[int, tuple[int, int]] = {}
        if not descriptor.is_dense:
            descriptor.words[MOVER] = native.mover()
        self._large = [
            slot
            for slot, dtype in graph.outputs.items()
            if descriptor.size * dtype.itemsize > STREAM_ABOVE
        ]

    def __call__(self, operands: Sequence[np.ndarray], fresh: Sequence[int]) -> bytes:
        words = self._descriptor.bind(operands)
        for slot in self._large:
            if slot not in fresh:  # the system has just zeroed a fresh page, through the cache
                self._descriptor.set_mode(words, slot, STREAMED)
        threads = thread_count(self._limit, self._work)
        words[SHARE], items = self._splits.get(threads) or self._split(threads)
        return self._gufunc(words, items)

    def _split(self, threads: int) -> tuple[int, int]:
        size = self._descriptor.size
        share = -(-size // (self._tile * threads))
        items = _item_count(self._tile).evaluate(size=size, share=share)
        return self._splits.setdefault(threads, (share, items))


_compiled = lru_cache(None)(Gufunc)


@lru_cache(None)
def _item_count(tile: int) -> Extent:
    return tiled_nest(tile).loop("item").extent

"""Elementwise plans that run on the CPU."""

import math
from collections.abc import Iterable, MutableSequence, Sequence
from functools import cache, lru_cache

from opskit.backends.cpu import compilation
from opskit.backends.cpu.codegen import TiledSource, tiled_nest
from opskit.backends.cpu.launcher import Gufunc, Launcher
from opskit.backends.cpu.pieces import (
    MIN_TILE,
    computes_ahead,
    longest_piece,
    tile_size,
    whole_rows,
)
from opskit.backends.cpu.simd import MIN_COST_OF_WIDE
from opskit.backends.cpu.strided_copy import copy_tile
from opskit.backends.cpu.threads import pool
from opskit.backends.cpu.transposes import plan_bands, transpose_tile
from opskit.internals.lazy import cached_property
from opskit.internals.numba_internals import processor
from opskit.ir.builder import find_kernel
from opskit.ir.graph import Apply, Graph
from opskit.ir.loops import Nest
from opskit.ir.source import Element, Writer
from opskit.kernels.primitives import Function
from opskit.runtime.descriptor import Descriptor, is_copied
from opskit.runtime.descriptor_fields import (
    BAND,
    COLUMNS,
    DIRECT,
    SLOTS,
    SPAN,
    STREAMED,
    STRIDED_COPY,
    TRANSPOSE,
)
from opskit.runtime.elementwise import Description, Operands, Plan
from opskit.runtime.error_state import warn
from opskit.runtime.options import Options
from opskit.runtime.plan_cache import size_class

BEYOND_THE_CACHE = 64 * 2**20  # bytes in a call: twice what a common last-level cache holds
MIN_PIECES = 256  # for the threads to share
MAX_STREAMED = 2048  # bytes of an operand's piece


@lru_cache(4096)
def source_of(graph: Graph) -> str:
    return TiledSource(graph).text()


def streaming_pays() -> bool:
    """Non-temporal stores gain a fifth on AMD's Zen, and lose as much on a Skylake Xeon."""
    return processor().name.startswith("znver")


def mark_streamed(slots: Iterable[int], fields: MutableSequence[int]) -> None:
    for slot in slots:
        if fields[mode := SLOTS + 2 * slot + 1] == DIRECT:
            fields[mode] = STREAMED


def stream(graph: Graph, fields: MutableSequence[int], tile: int) -> int:
    """Have dense outputs stored past the cache. Returns the elements of a piece.

    Short pieces let the stores overlap with the next one's loads. A costly kernel leaves the
    processor time to fetch those by itself, and prefetches would only add a tenth.
    """
    kernels = Element(graph, Writer()).kernels.values()
    is_costly = any(x.ulp or x.slow_path or x.long_chain for x in kernels)
    if len(graph.loads) > 1:  # with two inputs to wait for, less will do: `nextafter` is enough
        is_costly |= any(x.errors and (x.cost or 0) >= MIN_COST_OF_WIDE for x in kernels)
    mark_streamed(graph.outputs if is_costly else graph.loads | graph.outputs, fields)
    if computes_ahead(graph):  # each piece takes several rounds of rejection
        return max(MIN_TILE, tile // 4)
    widest = max(x.itemsize for x in (graph.loads | graph.outputs).values())
    return max(MIN_TILE, min(tile // 4, MAX_STREAMED // widest))


@cache
def _warn_once_of_missing_fma() -> None:
    warn(
        "this processor has no FMA instruction, so opskit's inexact functions emulate it and take "
        "up to some hundred times NumPy's time: use NumPy's, or enable FMA in the virtual machine",
        UserWarning,
    )


def warn_of_missing_fma(graph: Graph) -> None:
    kernels = (find_kernel(x.name, x.loop) for x in graph.nodes if isinstance(x, Apply))
    if any(kernel.ulp for kernel in kernels) and not compilation.has_fma():
        _warn_once_of_missing_fma()


def routines_for(fields: Sequence[int], slots: int) -> dict[int, Function]:
    """Those that a descriptor's layouts need, by the fields for their addresses."""
    found: dict[int, Function] = {TRANSPOSE: transpose_tile} if fields[BAND] else {}
    return found | {STRIDED_COPY: copy_tile} if is_copied(fields, slots) else found


address_of_routine = cache(compilation.own_function)


def link_routines(descriptor: Descriptor) -> None:
    for at, routine in routines_for(descriptor.fields, descriptor.slots).items():
        descriptor.fields[at] = address_of_routine(routine)


class OnCpu:
    """What the CPU's plans share. `cost` is NumPy's time for an element, in ns."""

    size: int
    cost: float
    options: Options

    @property
    def is_paced(self) -> bool:
        """Whether a thread must have enough work to pay for waking it. Only "auto" minds."""
        return self.options.engine == "auto" and self.options.thread_limit > 1 and self.cost > 0

    @property
    def threads(self) -> int:
        """The most that a launch takes. It may find that fewer pay."""
        limit = self.options.thread_limit
        if self.is_paced:
            limit = max(1, min(limit, int(size_class(self.size) * self.cost / pool().grain)))
        return min(limit, pool().size()) if limit > 1 else 1

    def gufunc(self, source: str, length: int, steps: int, units: int = 0) -> Gufunc:
        """Its work is counted in so many `units`, or else in elements."""
        cost = self.cost * (self.size / units if units else 1) if self.is_paced else math.inf
        return Gufunc(source, length, steps, self.options.thread_limit, cost, self.is_paced)

    def _describe(self, nest: Nest, source: str) -> Description:
        engine, threads = self.options.engine, self.threads
        reason = f"{self.size} elements on {threads} thread{'s' * (threads > 1)}, engine={engine!r}"
        if engine == "auto":
            engine = "parallel" if threads > 1 else "serial"
        return engine, reason, "\n".join(nest.lines()[0]), source


class CpuPlan(OnCpu, Plan):
    def describe(self) -> Description:
        return self._describe(tiled_nest(), source_of(self.graph))

    @cached_property
    def launcher(self) -> Launcher:
        graph, descriptor, tile = self.graph, self.descriptor, tile_size(self.graph)
        plan_bands(descriptor.fields, graph, self.size)
        # Not into a fresh output, whose pages the system has just cleared through the cache.
        if (
            descriptor.dense_bytes >= BEYOND_THE_CACHE
            and not descriptor.fields[BAND]
            and self.may_stream
            and streaming_pays()
        ):
            tile = stream(graph, descriptor.fields, tile)
        elif descriptor.is_dense and len(self._fresh) == len(graph.outputs):  # none is in place
            tile = max(tile, min(longest_piece(graph), size_class(self.size) // MIN_PIECES))
        descriptor.fields[SPAN] = whole_rows(descriptor.fields[COLUMNS], tile)
        link_routines(descriptor)
        warn_of_missing_fma(graph)
        gufunc = self.gufunc(source_of(graph), len(descriptor.fields), graph.steps)
        return Launcher(gufunc, descriptor)

    def _launch(self, operands: Operands, size: int | None) -> bytes:
        launcher = self.launcher
        return launcher.launch(launcher.with_size(size) if size else launcher.fields, operands)

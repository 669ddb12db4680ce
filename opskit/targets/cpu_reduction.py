"""Runs reductions on the processor. How the work is cut changes no bit of the result."""

import math
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opskit.compiler import tree
from opskit.compiler.reduction import Extents, Reduction, power_of_two_above
from opskit.compiler.tiled_reduction import TiledReductionSource, merge_source, part_offsets
from opskit.compiler.words import MOVER, SHARE, SIZE
from opskit.targets import cpu, native
from opskit.targets.descriptor import Descriptor, address
from opskit.targets.threads import pool

_WALK = "from opskit.compiler.tree import walk as work"
PREFETCH_ABOVE = 2**23  # bytes
UNITS_PER_THREAD = 8  # which evens the threads' shares out


@lru_cache(1024)
def source_of(reduction: Reduction) -> str:
    return TiledReductionSource(reduction).text()


class Pass(NamedTuple):
    """One launch. Each but the last leaves a buffer for each unit, as the rows of the next."""

    units: int
    share: int
    shape: "array[int]"  # the words from SPAN on


def _divide_up(whole: int, part: int) -> int:
    return -(-whole // part)


def _shares_evenly(trees: int, rows: int, run: int, threads: int) -> bool:
    units = trees * _divide_up(rows, run)
    is_exact = trees % threads == 0 or (units % threads == 0 and rows % run == 0)
    return is_exact or units >= UNITS_PER_THREAD * threads


def plan_passes(extents: Extents, row: int, threads: int, ahead: int) -> list[Pass]:
    pitch, rows, passes = extents.lanes * extents.inner, extents.rows, list[Pass]()
    strips = _divide_up(pitch, row)
    trees = extents.outer * strips
    while rows > 1 or not passes:
        run = min(power_of_two_above(rows), tree.LONGEST_RUN)
        while run > tree.FAN and not _shares_evenly(trees, rows, run, threads):
            run //= 2
        runs = _divide_up(rows, run)
        shape = array("q", (extents.length * extents.inner, extents.inner, extents.lanes, strips))
        shape.extend((rows, run, runs, ahead, 0, 0))
        passes.append(Pass(trees * runs, _divide_up(trees * runs, threads), shape))
        rows, threads, ahead = runs, 1, 0  # what is left is little
    return passes


def _lookahead(reduction: Reduction, extents: Extents) -> int:
    """The bytes from a row of a dense array to the one that takes its place in a later merge."""
    itemsize = reduction.parts[0].dtype.itemsize
    if not reduction.only_loads or math.prod(extents[:3]) * itemsize < PREFETCH_ABOVE:
        return 0
    return tree.FAN * max(extents.lanes * extents.inner, reduction.row) * itemsize


class Launch:
    """A reduction, compiled and ready for operands that are laid out as `descriptor` says."""

    def __init__(
        self,
        reduction: Reduction,
        extents: Extents,
        descriptor: Descriptor,
        limit: int,
        work: float,
    ) -> None:
        self._row, self._extents, self._descriptor = reduction.row, extents, descriptor
        self._limit, self._work, self._buffer = limit, work, part_offsets(reduction)[-1]
        helpers = (native.function(source) for source in (_WALK, merge_source(reduction)))
        self._common = array("q", (*helpers, self._buffer, reduction.parts[0].dtype.itemsize))
        self._gufunc = cpu.compiled(source_of(reduction), reduction.steps, limit > 1)
        self._passes: dict[int, list[Pass]] = {}
        self._ahead = _lookahead(reduction, extents) * descriptor.is_dense
        if not descriptor.is_dense:
            descriptor.words[MOVER] = native.mover()

    def run(self, operands: Sequence[np.ndarray]) -> list[bytes]:
        """The faults of each pass."""
        available = self._limit > 1 and pool().usable and pool().size()
        if available not in self._passes:
            threads = cpu.thread_count(self._limit, self._work)
            self._passes[available] = plan_passes(self._extents, self._row, threads, self._ahead)
        placed, faults, source = self._descriptor.bind(operands), [], None
        for units, share, shape in self._passes[available]:
            words, target = placed + self._common + shape, None
            words[SIZE], words[SHARE] = units, share
            if source is not None:
                words[len(placed) + tree.SOURCE] = address(source)
            if words[len(placed) + tree.RUNS] > 1:
                target = np.empty(units * self._buffer, np.uint8)
                words[len(placed) + tree.TARGET] = address(target)
            faults.append(self._gufunc.run(words, _divide_up(units, share)))
            source = target
        return faults

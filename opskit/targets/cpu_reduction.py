"""Runs reductions on the processor. How the work is cut changes no bit of the result."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opskit.compiler import tree
from opskit.compiler.reduction import Extents, Reduction, power_of_two_above
from opskit.compiler.tiled_reduction import TiledReductionSource, part_offsets
from opskit.compiler.words import MOVER, SHARE, SIZE
from opskit.targets import cpu, native
from opskit.targets.descriptor import Descriptor, address
from opskit.targets.threads import pool

UNITS_PER_THREAD = 8  # which evens the threads' shares out


@lru_cache(1024)
def source_of(reduction: Reduction) -> str:
    return TiledReductionSource(reduction).text()


class Pass(NamedTuple):
    """One launch. Each but the last leaves a buffer for each unit, as the rows of the next."""

    units: int
    share: int
    shape: "array[int]"


def _divide_up(whole: int, part: int) -> int:
    return -(-whole // part)


def _shares_evenly(trees: int, rows: int, run: int, threads: int) -> bool:
    units = trees * _divide_up(rows, run)
    is_exact = trees % threads == 0 or (units % threads == 0 and rows % run == 0)
    return is_exact or units >= UNITS_PER_THREAD * threads


def plan_passes(extents: Extents, row: int, threads: int) -> list[Pass]:
    pitch, rows, passes = extents.lanes * extents.inner, extents.rows, list[Pass]()
    strips = _divide_up(pitch, row)
    trees = extents.outer * strips
    while rows > 1 or not passes:
        run = min(power_of_two_above(rows), tree.LONGEST_RUN)
        while run > tree.FAN and not _shares_evenly(trees, rows, run, threads):
            run //= 2
        runs = _divide_up(rows, run)
        span = extents.length * extents.inner
        shape = array("q", (span, extents.inner, extents.lanes, strips, rows, run, runs, 0, 0))
        passes.append(Pass(trees * runs, _divide_up(trees * runs, threads), shape))
        rows, threads = runs, 1  # what is left is little
    return passes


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
        self._gufunc = cpu.compiled(source_of(reduction), reduction.steps, limit > 1)
        self._passes: dict[int, list[Pass]] = {}
        if not descriptor.is_dense:
            descriptor.words[MOVER] = native.mover()

    def run(self, operands: Sequence[np.ndarray]) -> list[bytes]:
        """The faults of each pass."""
        available = self._limit > 1 and pool().usable and pool().size()
        if available not in self._passes:
            threads = cpu.thread_count(self._limit, self._work)
            self._passes[available] = plan_passes(self._extents, self._row, threads)
        placed, faults, source = self._descriptor.bind(operands), [], None
        for units, share, shape in self._passes[available]:
            words, target = placed + shape, None
            words[SIZE], words[SHARE] = units, share
            if source is not None:
                words[len(placed) + tree.SOURCE] = address(source)
            if shape[tree.RUNS] > 1:
                target = np.empty(units * self._buffer, np.uint8)
                words[len(placed) + tree.TARGET] = address(target)
            faults.append(self._gufunc.run(words, _divide_up(units, share)))
            source = target
        return faults

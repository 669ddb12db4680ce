"""Plans of reductions that run on the CPU. How the work is cut changes no bit of the result."""

from array import array
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from opskit.backends.cpu import compilation
from opskit.backends.cpu import reduction_tree as tree
from opskit.backends.cpu.elementwise import CpuPlan, OnCpu, link_strided_copy
from opskit.backends.cpu.launcher import Gufunc, Launcher
from opskit.backends.cpu.reduction_codegen import (
    TermsSource,
    finish_source,
    merge_source,
    scratch_sizes,
    unit_nest,
    walk_source,
)
from opskit.backends.cpu.reduction_unstaged import is_short, unstaged_source
from opskit.backends.cpu.threads import pool
from opskit.ir.loops import divide_up
from opskit.ir.reduction import Extents, Merge, Reduction, power_of_two_above
from opskit.runtime.descriptor import Fields, address
from opskit.runtime.descriptor_fields import SIZE, SPAN
from opskit.runtime.elementwise import Description, Operands
from opskit.runtime.reduction import ReductionPlan

PREFETCH_ABOVE = 2**24  # bytes; within the cache it only slows the loads
FEWEST_UNSTAGED, NARROWEST_UNSTAGED = 2**19, 32  # terms in all, and in a row
SIMD_STEPS = 1, -1, 2  # dense, reversed, and the real parts of complex numbers
UNITS_PER_THREAD = 8  # which evens the threads' shares out
STRIP_MULTIPLE = 64  # elements, so that strips start at a cache line if the row does

Strides = tuple[int, ...]  # along the outer, the reduced and the inner axis


def source_of(reduction: Reduction) -> str:
    """What is compiled for dense operands."""
    sources = [] if reduction.merge_elements else [TermsSource(reduction).text()]
    sources += [merge_source(reduction, reduction.first_merge, 1), finish_source(reduction)]
    return "\n".join([*sources, walk_source()])


@cache  # which keeps it alive for the kernels
def _neutral_row(parts: tuple[bytes, ...], length: int, plane: int) -> np.ndarray:
    return np.frombuffer(b"".join((part * length).ljust(plane) for part in parts), np.uint8)


@lru_cache(1024)
def _merge_fields(reduction: Reduction, merge: Merge, step: int | None) -> tuple[int, ...]:
    """Without a `step`, it has a function for any strides too."""
    dense = compilation.function(merge_source(reduction, merge, step or 1))
    other = 0 if step else compilation.function(merge_source(reduction, merge, None))
    parts = tuple(part.as_array().tobytes() for part in merge.parts)
    absent = _neutral_row(parts, reduction.row * abs(step or 1), scratch_sizes(reduction)[-1])
    last = merge.itemsize * (reduction.row - 1)
    return dense, other, merge.itemsize, address(absent) + last * (step == -1)


@lru_cache(1024)
def _reduction_fields(reduction: Reduction) -> tuple[int, ...]:
    terms = 0 if reduction.merge_elements else compilation.function(TermsSource(reduction).text())
    slot, finish = next(iter(reduction.terms.loads)), compilation.function(finish_source(reduction))
    counts = reduction.steps, len(reduction.parts), reduction.row
    return terms, slot, finish, *counts, *scratch_sizes(reduction)


class Cut(NamedTuple):
    """What a unit of work takes of each extent, at most."""

    trees: int
    strip: int
    run: int


def _shares_evenly(trees: int, rows: int, run: int, threads: int) -> bool:
    units = trees * divide_up(rows, run)
    is_exact = trees % threads == 0 or (units % threads == 0 and rows % run == 0)
    return is_exact or units >= UNITS_PER_THREAD * threads


def _cut(extents: Extents, row: int, threads: int) -> Cut:
    outer, length, inner, lanes = extents
    if inner <= row and length * inner <= tree.FAN * row:
        trees = min(outer, row // (lanes * inner), tree.FAN * row // (length * inner))
        return Cut(trees, inner, extents.rows)
    strips, run = divide_up(inner, row), min(power_of_two_above(extents.rows), tree.LONGEST_RUN)
    while run > tree.FAN and not _shares_evenly(outer * strips, extents.rows, run, threads):
        run //= 2
    return Cut(1, STRIP_MULTIPLE * divide_up(inner, STRIP_MULTIPLE * strips), run)


class Reading(NamedTuple):
    """The fields that say where a pass finds its terms."""

    batch: int
    outer_step: int
    lane_step: int
    inner_step: int
    ahead: int

    def has_gaps(self, extents: Extents) -> bool:
        return extents.lanes > 1 and self.lane_step != extents.inner * self.inner_step


def _reading(extents: Extents, cut: Cut, row: int, size: int, strides: Strides | None) -> Reading:
    """Terms of `size` bytes are read in the array if it has `strides`, or else on the stage."""
    outer, length, inner, lanes = extents
    if strides:
        apart, along, across = strides
        ahead = cut.trees * apart if cut.trees > 1 else tree.FAN * lanes * along
        ahead *= outer * length * inner * size >= PREFETCH_ABOVE
        reading = Reading(0, apart, along, across if inner > 1 else along, ahead)
        if cut.trees == 1 or not reading.has_gaps(extents):
            return reading
    batch = cut.run if length * inner <= tree.FAN * row else tree.FAN
    ahead = cut.trees * length * inner if cut.trees > 1 else tree.FAN * lanes * inner
    ahead *= outer * length * inner * 4 >= PREFETCH_ABOVE
    return Reading(batch, length * inner * size, min(inner, row) * size, size, ahead)


def _unstaged(reduction: Reduction, extents: Extents, cut: Cut, steady: frozenset[int]) -> int:
    """The function that needs no stage, or 0 unless it would repay its compilation."""
    outer, length, inner, lanes = extents
    fills_the_stage = extents.rows <= tree.FAN or length * inner > tree.FAN * reduction.row
    pays = outer * length * inner >= FEWEST_UNSTAGED and lanes * cut.strip >= NARROWEST_UNSTAGED
    if pays and fills_the_stage and not reduction.merge_elements and is_short(reduction, steady):
        return compilation.function(unstaged_source(reduction, steady))
    return 0


class Pass(NamedTuple):
    """One launch. Each but the last leaves a row for each run, as the terms of the next."""

    units: int
    threads: int
    shape: Fields
    bytes_left: int


def plan_passes(
    reduction: Reduction,
    merge: Merge,
    extents: Extents,
    strides: Strides | None,
    threads: int,
    steady: frozenset[int] | None = None,
) -> list[Pass]:
    """The first pass takes its terms by `merge`. Only it has `steady` slots, or any at all."""
    if halves := extents.rows == 1:
        extents = extents._replace(lanes=max(1, extents.lanes // tree.FAN))
    (outer, _, inner, lanes), later = extents, reduction.merge_eight
    cut = _cut(extents, reduction.row, threads)
    reading = _reading(extents, cut, reduction.row, merge.itemsize, strides)
    strips, runs = divide_up(inner, cut.strip), divide_up(extents.rows, cut.run)
    is_narrow = inner < tree.NARROW and (cut.trees > 1 or reading.has_gaps(extents))
    step = next((x for x in SIMD_STEPS if x * merge.itemsize == reading.inner_step), None)
    fields = _merge_fields(reduction, merge, None if is_narrow else step)
    fields += _merge_fields(
        reduction, later, None if is_narrow and cut.trees > 1 and lanes > 1 else 1
    )
    fields += *_reduction_fields(reduction), *extents, extents.rows, halves, *cut, strips, runs
    units = divide_up(outer, cut.trees) * strips * runs
    left = outer * runs * lanes * inner * later.itemsize * len(later.parts) if runs > 1 else 0
    unstaged = 0 if steady is None else _unstaged(reduction, extents, cut, steady)
    first = Pass(units, threads, array("q", (*fields, *reading, unstaged, 0, 0, 0)), left)
    rest = extents._replace(length=runs * lanes)  # which is little
    return [first, *plan_passes(reduction, later, rest, None, 1)] if left else [first]


class CpuReductionPlan(OnCpu, ReductionPlan):
    _copying = CpuPlan
    shares = 1  # the fewest that its units must divide into evenly, as if for so many threads

    def describe(self) -> Description:
        return self._describe(unit_nest(), source_of(self.reduction))

    @cached_property
    def passes(self) -> list[tuple[Pass, Launcher]]:
        reduction, fields, limit = self.reduction, self.descriptor.fields, self.options.thread_limit
        fields[SPAN] = 1
        link_strided_copy(self.descriptor)
        # The pool's full size: `numba.set_num_threads` may give threads back later.
        threads = min(limit, pool().limit, max(1, self.size // self.grain)) if limit > 1 else 1
        passes = plan_passes(
            reduction,
            reduction.first_merge,
            self.extents,
            self._strides,
            max(threads, self.shares),
            self.steady,
        )
        shared = walk_source(), len(fields) + tree.FIELDS, reduction.steps, limit
        gufuncs = (Gufunc(*shared, each.units // each.threads) for each in passes)
        return [
            (each, Launcher(gufunc, self.descriptor, each.shape))
            for each, gufunc in zip(passes, gufuncs, strict=True)
        ]

    def _reduce(self, operands: Operands) -> list[bytes]:
        return self.later_passes(operands, None)

    def later_passes(self, operands: Operands, source: np.ndarray | None) -> list[bytes]:
        """`source` has the first pass's partial results. Without it, that pass runs too."""
        errors, shape_at = [], len(self.descriptor.fields)
        for each, launcher in self.passes[source is not None :]:
            target = np.empty(each.bytes_left, np.uint8) if each.bytes_left else None
            changes = {SIZE: each.units}
            for at, partials in ((tree.SOURCE, source), (tree.TARGET, target)):
                if partials is not None:
                    changes[shape_at + at] = address(partials)
            errors.append(launcher.run(operands, changes))
            source = target
        return errors

"""Reductions as graphs, and the order in which their terms are combined on every target.

The terms of one result are dealt into a table, row by row, whose columns are called lanes. Within a
block of 16 rows, each lane is summed in turn. Then neighbouring blocks are summed in pairs, those
pairs in pairs, and so on. Last, the lanes are summed in pairs in the same way. So any aligned run
of 2**k blocks can be summed apart from the others. A missing term counts as the neutral element,
which changes no bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from opskit.internals.lazy import cached_property
from opskit.ir.accumulators import (
    POSITIONS,
    Accumulator,
    Part,
    Partial,
    accumulator_for,
    unrolled_accumulator,
)
from opskit.ir.builder import INT64, Builder
from opskit.ir.graph import Graph, Value
from opskit.ir.loops import divide_up

Shape = tuple[int, ...]
Sides = tuple[list[int], list[int], list[int]]  # the outer, the reduced and the inner axes

BLOCK_ROWS = 16  # as in NumPy's pairwise sum, whose accuracy this matches
LANE_BYTES, MIN_LANES, MAX_LANES = 128, 16, 64  # where the reduced axis is the innermost
MAX_NARROW_ROW = 512  # elements; elsewhere, lanes widen a row up to this
MAX_UNROLLED, MAX_UNROLLED_PRODUCT = 16, 7
MAX_SHORT = 256  # an extent up to this may decide a reduction's lanes, or a kernel
POSITION = -1  # the slot from which a term's number is loaded. Partial results have those below.


class Folded(NamedTuple):
    """How one of a graph's stores is reduced. The stored value is the term."""

    name: str
    mask: Value | None  # where it is false, the term is left out
    initial: int  # the slot of a scalar of the term's dtype
    result: np.dtype
    step: int  # of its error flags


@dataclass(frozen=True, eq=False)  # each is made once
class Reduction:
    """One or more reductions that share a loop. A partial result has the parts of them all."""

    terms: Graph
    parts: tuple[Part, ...]
    depends_on_order: bool
    lanes: int
    step: Graph  # extends `terms`. It loads the `left` partial result, and stores that and a term.
    merge: Graph  # loads `left` and `right`, and stores their combination
    finish: Graph  # loads `left`, and stores the results

    def left(self, part: int) -> int:
        return POSITION - 1 - part

    def right(self, part: int) -> int:
        return self.left(len(self.parts) + part)

    @cached_property
    def record_size(self) -> int:
        """The bytes of a partial result."""
        return sum(part.dtype.itemsize for part in self.parts)


def fixed_lanes(name: str, dtype: np.dtype) -> int | None:
    """None if the order changes no bit."""
    accumulator = accumulator_for(name, dtype)
    lanes = max(MIN_LANES, LANE_BYTES // accumulator.wide.itemsize)
    return min(MAX_LANES, lanes) if accumulator.depends_on_order else None


def _lanes(graph: Graph, folds: Sequence[Folded], parts: Sequence[Part]) -> int:
    for (_, term), fold in zip(graph.stores, folds, strict=True):
        if lanes := fixed_lanes(fold.name, term.dtype):
            return lanes
    widest = max(x.itemsize for dtypes in (*graph.dtypes, *(x[:1] for x in parts)) for x in dtypes)
    return min(MAX_LANES, max(MIN_LANES, LANE_BYTES // widest))


def _masked(builder: Builder, mask: Value, partial: Partial, parts: Sequence[Part]) -> Partial:
    return tuple(
        builder.call("where", part.dtype, mask, value, builder.constant(part.neutral, part.dtype))
        for part, value in zip(parts, partial, strict=True)
    )


def reduction_of(
    graph: Graph, folds: Sequence[Folded], speculative: bool, is_long: bool
) -> Reduction:
    """If `speculative`, sums flag no errors and products are not scaled: see `Part.proof`."""
    terms = [term for _, term in graph.stores]
    accumulators = [
        accumulator_for(fold.name, term.dtype, speculative, is_long)
        for fold, term in zip(folds, terms, strict=True)
    ]
    parts = tuple(part for accumulator in accumulators for part in accumulator.parts)
    step, merge, finish = Builder.resume(graph), Builder(), Builder()
    lefts, rights = count(POSITION - 1, -1), count(POSITION - 1 - len(parts), -1)
    places = count()
    for (out, term), fold, accumulator in zip(graph.stores, folds, accumulators, strict=True):
        step.step = merge.step = finish.step = fold.step
        slots = [(next(lefts), part.dtype) for part in accumulator.parts]
        so_far, left, total = (
            tuple(builder.load(*slot) for slot in slots) for builder in (step, merge, finish)
        )
        right = tuple(merge.load(next(rights), part.dtype) for part in accumulator.parts)
        entered = accumulator.enter(step, term)
        if fold.name in POSITIONS:
            entered += (step.cast(step.load(POSITION, INT64), accumulator.parts[1].dtype),)
        if fold.mask:
            entered = _masked(step, fold.mask, entered, accumulator.parts)
        stepped = accumulator.step(step, so_far, entered)
        for one, other in zip(stepped, accumulator.pair(merge, left, right), strict=True):
            step.store(place := next(places), one)
            merge.store(place, other)
        result = accumulator.finish(finish, finish.scalar(fold.initial, term.dtype), total)
        finish.store(out, finish.cast(result, fold.result))
    # No merge underflows: a sum that small is exact, and a product is scaled.
    graphs = step.finish(graph.underflow), merge.finish(), finish.finish(graph.underflow)
    depends_on_order = any(accumulator.depends_on_order for accumulator in accumulators)
    return Reduction(graph, parts, depends_on_order, _lanes(graph, folds, parts), *graphs)


class Extents(NamedTuple):
    """The terms as an array in C order, whose middle axis is reduced."""

    outer: int
    length: int
    inner: int
    lanes: int  # a power of two

    @property
    def blocks(self) -> int:
        return divide_up(self.length, BLOCK_ROWS * self.lanes)


def power_of_two_above(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def sides_of(shape: Shape, order: Sequence[int], axes: Shape, name: str = "") -> Sides:
    """`order` is by stride, largest first. A position counts the reduced axes in C order."""
    sides: Sides = [], [], []
    outer, reduced, inner = sides
    for axis in order:
        if axis not in axes:
            inner.append(axis)
            continue
        reduced.append(axis)
        if shape[axis] > 1:
            outer += inner
            inner.clear()
    if name in POSITIONS:
        reduced.sort()
    return sides


def walk_of(shape: Shape, order: Sequence[int], axes: Shape, name: str = "") -> Shape:
    """The axes in order of iteration."""
    outer, reduced, inner = sides_of(shape, order, axes, name)
    return *outer, *reduced, *inner


def extents_of(shape: Shape, sides: Sides, lanes: int) -> Extents:
    """`lanes` are the reduction's own, for where its axis is the innermost."""
    sizes = [1, 1, 1]
    for at, side in enumerate(sides):
        for axis in side:
            sizes[at] *= shape[axis]
    outer, length, inner = sizes
    if inner != 1:
        return Extents(outer, length, inner, lanes_down(length, inner))
    # Merging the lanes of a short row takes longer than adding its terms.
    if MAX_UNROLLED < length <= min(MAX_SHORT, lanes // 2 * BLOCK_ROWS):
        lanes //= 2
    return Extents(outer, length, inner, min(lanes, power_of_two_above(length)))


def lanes_down(length: int, columns: int) -> int:
    return 1 << max(1, min(MAX_NARROW_ROW // columns, length // BLOCK_ROWS)).bit_length() - 1


def max_unrolled(name: str, dtype: np.dtype) -> int:
    """The most terms. A product tests the range of each, which its loop does for less."""
    if name == "multiply" and dtype.kind in "fc":
        return MAX_UNROLLED_PRODUCT if dtype.kind == "f" else 0
    is_plain = name in (*POSITIONS, "add") or type(accumulator_for(name, dtype)) is Accumulator
    return MAX_UNROLLED if is_plain else 0


def unrolled(
    builder: Builder,
    name: str,
    layout: tuple[Shape, list[int], Shape],
    terms: Sequence[Value],
    initial: Value,
    masks: Sequence[Value] = (),
) -> Value:
    """One result as elementwise steps, with the loop's bits. `layout` is as for `walk_of`."""
    accumulator = unrolled_accumulator(name, initial.dtype)
    level = [accumulator.enter(builder, builder.cast(term, initial.dtype)) for term in terms]
    for at in range(len(terms) if name in POSITIONS else 0):
        level[at] += (builder.constant(at, accumulator.parts[1].dtype),)
    for at, mask in enumerate(masks):
        level[at] = _masked(builder, mask, level[at], accumulator.parts)
    if name in POSITIONS or extents_of(layout[0], sides_of(*layout), MIN_LANES).lanes == 1:
        while len(level) > 1:
            level[:2] = [accumulator.step(builder, *level[:2])]
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        level = [accumulator.pair(builder, *two) for two in pairs] + level[len(level) & ~1 :]
    return accumulator.finish(builder, initial, level[0])

"""A reduction as graphs, and the order in which its terms are combined on every target.

The terms of one result are laid out as a table, row by row, whose columns are called lanes. Each
lane is summed pairwise: neighbouring rows in pairs, then those pairs in pairs, and so on. Then the
upper half of the lanes is added to the lower, until one is left. So a term takes part in at most
`ceil(log2(length))` sums, and any aligned block of 2**k rows can be summed apart from the others.
The table is padded with the neutral element, which changes no bit.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opskit.ir.builder import DOUBLE, HALF, INT64, SINGLE, Builder
from opskit.ir.graph import Graph, NoKernelError, Value
from opskit.ir.loops import divide_up
from opskit.kernels.record import record_of

BOOL = np.dtype(bool)
ROW_BYTES = 4096
LONGEST_ROW = 1024  # elements, if the terms are computed: each operand then needs a row's buffer


def neutral(name: str, dtype: np.dtype) -> complex:
    """The neutral element of operator `name`. A datetime or timedelta is given by its count."""
    if (for_dtype := record_of(name).neutral) is None:
        raise NoKernelError(f"there is no kernel for {name}.reduce")
    return for_dtype(dtype)


class Part(NamedTuple):
    """One of the numbers that a partial result consists of."""

    dtype: np.dtype
    neutral: complex

    def as_array(self) -> np.ndarray:
        stored = "q" if self.dtype.kind in "mM" else self.dtype
        return np.array(self.neutral, stored).view(self.dtype)


@dataclass(frozen=True, eq=False)
class Merge:
    """Combines eight terms or partial results. Its step is 0, so reductions share its code."""

    graph: Graph  # loads their parts from slots 0, 1...
    parts: tuple[Part, ...]

    @property
    def itemsize(self) -> int:
        return self.parts[0].dtype.itemsize


@dataclass(frozen=True, eq=False)  # `reduction_of` makes each once, and graphs are slow to hash
class Reduction:
    """The graphs of a reduction. All parts have one itemsize, and slots after the operands'."""

    parts: tuple[Part, ...]
    row: int  # the most elements in a row
    terms: Graph  # stores an element as parts
    merge_two: Graph  # loads partial results from slots 0, 1... and stores one
    merge_eight: Merge
    merge_elements: Merge | None  # replaces `terms` if they are just one array's elements
    finish: Graph  # loads the parts, combines them with the initial value and stores the result

    @property
    def steps(self) -> int:
        return self.finish.steps

    @property
    def first_merge(self) -> Merge:
        return self.merge_elements or self.merge_eight


Partial = tuple[Value, ...]  # a value for each part


class _Accumulator:
    """How partial results are held: in the terms' dtype, except for float16 in float32."""

    def __init__(self, name: str, dtype: np.dtype) -> None:
        self.name, self.wide = name, SINGLE if dtype == HALF else dtype
        self.parts: tuple[Part, ...] = (Part(self.wide, neutral(name, self.wide)),)

    def enter(self, builder: Builder, term: Value) -> Partial:
        return (builder.cast(term, self.wide),)

    def start(self, builder: Builder, initial: Value) -> Partial:
        return self.enter(builder, initial)

    def pair(self, builder: Builder, left: Partial, right: Partial) -> Partial:
        return (builder.call(self.name, self.wide, *left, *right),)

    def merge(self, builder: Builder, level: list[Partial]) -> Partial:
        """Combine up to eight partial results, pairwise."""
        while len(level) > 1:
            level = [self.pair(builder, *two) for two in zip(level[::2], level[1::2], strict=True)]
        return level[0]

    def leave(self, builder: Builder, partial: Partial) -> Value:
        return partial[0]


class _RealProduct(_Accumulator):
    """Held as a float64 and a binary exponent, so that no partial product overflows."""

    def __init__(self) -> None:
        self.name, self.wide, self.parts = "multiply", DOUBLE, (Part(DOUBLE, 1), Part(INT64, 0))

    def enter(self, builder: Builder, term: Value) -> Partial:
        if term.dtype == DOUBLE:
            return builder.apply("moderate", [term], [DOUBLE, INT64])
        return builder.cast(term, DOUBLE), builder.constant(0, INT64)

    def pair(self, builder: Builder, left: Partial, right: Partial) -> Partial:
        (x, m), (y, n) = left, right
        return builder.call("multiply", DOUBLE, x, y), builder.call("add", INT64, m, n)

    def merge(self, builder: Builder, level: list[Partial]) -> Partial:
        """Rescales after four factors: so many moderate or float32 ones cannot overflow."""
        halves, middle = [], len(level) // 2
        for half in (level[:middle], level[middle:]):
            x, m = super().merge(builder, half)
            fraction, n = builder.apply("unscale", [x], [DOUBLE, INT64])
            halves.append((fraction, builder.call("add", INT64, m, n)))
        return self.pair(builder, *halves)

    def leave(self, builder: Builder, partial: Partial) -> Value:
        return builder.call("ldexp", DOUBLE, *partial)


class _ComplexProduct(_Accumulator):
    """Two float64 and one exponent. The smaller may be subnormal, so every step rescales."""

    def __init__(self) -> None:
        self.wide, self.parts = np.dtype("D"), (Part(DOUBLE, 1), Part(DOUBLE, 0), Part(INT64, 0))

    def _scaled(self, builder: Builder, name: str, *operands: Value) -> Partial:
        z, exponent = builder.apply(name, operands, [self.wide, INT64])
        return *(
            builder.call(side, DOUBLE, z) for side in ("real_part", "imaginary_part")
        ), exponent

    def enter(self, builder: Builder, term: Value) -> Partial:
        return self._scaled(builder, "unscale", builder.cast(term, self.wide))

    def pair(self, builder: Builder, left: Partial, right: Partial) -> Partial:
        factors = (builder.call("from_parts", self.wide, *side[:2]) for side in (left, right))
        *z, k = self._scaled(builder, "scaled_product", *factors)
        return *z, builder.call("add", INT64, k, builder.call("add", INT64, left[2], right[2]))

    def leave(self, builder: Builder, partial: Partial) -> Value:
        sides = (builder.call("ldexp", DOUBLE, side, partial[2]) for side in partial[:2])
        return builder.call("from_parts", self.wide, *sides)


class _Optional(_Accumulator):
    """A value, and a 1 if there is any. A user's function may not survive its own identity.

    A log-sum-exp gives NaN for `(-inf, -inf)`, for example. And some operators have no identity.
    """

    def __init__(self, name: str, dtype: np.dtype) -> None:
        self.name, self.wide, self.parts = name, dtype, (Part(dtype, 0),) * 2

    def enter(self, builder: Builder, term: Value) -> Partial:
        return term, builder.constant(1, self.wide)

    def start(self, builder: Builder, initial: Value) -> Partial:
        return initial, builder.constant(int(record_of(self.name).identity is not None), self.wide)

    def pair(self, builder: Builder, left: Partial, right: Partial) -> Partial:
        has_left, has_right = (builder.cast(side[1], BOOL) for side in (left, right))
        builder.mask = both = builder.call("logical_and", BOOL, has_left, has_right)
        total = builder.call(self.name, self.wide, left[0], right[0])
        builder.mask = None
        value, has_any = (
            builder.call("where", self.wide, has_left, *x) for x in zip(left, right, strict=True)
        )
        return builder.call("where", self.wide, both, total, value), has_any


def _accumulator(name: str, dtype: np.dtype) -> _Accumulator:
    if record_of(name).variant:
        return _Optional(name, dtype)
    if name == "multiply" and dtype.kind in "fc":
        return _RealProduct() if dtype.kind == "f" else _ComplexProduct()
    return _Accumulator(name, dtype)


def _builder(step: int, graph: Graph | None = None) -> Builder:
    builder = Builder.resume(graph) if graph else Builder()
    builder.step = step
    return builder


def _stored(builder: Builder, slot: int, partial: Partial, underflow: bool = False) -> Graph:
    for at, value in enumerate(partial, slot):
        builder.store(at, value)
    return builder.finish(underflow)


def _merging(accumulator: _Accumulator, count: int, step: int) -> Graph:
    """No merge underflows: a sum that small is exact, and a product is scaled."""
    builder, slots = _builder(step), itertools.count()
    level = [
        tuple(builder.load(next(slots), p.dtype) for p in accumulator.parts) for _ in range(count)
    ]
    return _stored(builder, next(slots), accumulator.merge(builder, level))


def _only_casts(graph: Graph) -> bool:
    """Whether it stores an array's elements as they are, or after a cast that cannot fail."""
    (slot, given), ((out, term),) = next(iter(graph.loads.items())), graph.stores
    if term.dtype != given and (term.dtype.kind in "mM" or given.kind in "mM"):
        return False
    if not (np.can_cast(given, term.dtype) or term.dtype.kind == "b"):
        return False
    builder = Builder()
    cast = builder.cast(builder.load(slot, given), term.dtype)
    return graph == _stored(builder, out, (cast,), graph.underflow)


def _merging_elements(accumulator: _Accumulator, given: np.dtype, dtype: np.dtype) -> Merge:
    builder = Builder()
    terms = [builder.cast(builder.load(k, given), dtype) for k in range(8)]
    total = accumulator.merge(builder, [accumulator.enter(builder, term) for term in terms])
    number = neutral(accumulator.name, dtype if dtype.kind == "b" else given)
    return Merge(_stored(builder, 8, total), (Part(given, number),))


@lru_cache(1024)
def reduction_of(
    graph: Graph, name: str, mask: Value | None, result: np.dtype, initial: int
) -> Reduction:
    """Reduce what `graph` stores. `initial` is the last slot; it holds a scalar of that dtype."""
    ((out, term),), step = graph.stores, graph.steps
    accumulator = _accumulator(name, term.dtype)

    builder = _builder(step, graph)
    partial = accumulator.enter(builder, term)
    if mask:
        partial = tuple(
            builder.call("where", dtype, mask, value, builder.constant(number, dtype))
            for (dtype, number), value in zip(accumulator.parts, partial, strict=True)
        )
    terms = _stored(builder, initial + 1, partial, graph.underflow)

    builder = _builder(step)
    first = accumulator.start(builder, builder.scalar(initial, term.dtype))
    rest = tuple(builder.load(slot, dtype) for slot, dtype in terms.outputs.items())
    total = accumulator.leave(builder, accumulator.pair(builder, first, rest))
    total = builder.cast(builder.cast(total, term.dtype), result)
    finish = _stored(builder, out, (total,), graph.underflow)

    row, elements = ROW_BYTES // accumulator.wide.itemsize, None
    # No complex element is a neutral factor: `inf * (1 + 0j)` is not `inf`.
    if not mask and _only_casts(graph) and not isinstance(accumulator, _ComplexProduct | _Optional):
        elements = _merging_elements(accumulator, next(iter(graph.loads.values())), term.dtype)
    row = min(row, ROW_BYTES // elements.itemsize if elements else LONGEST_ROW)
    two, eight = (
        _merging(accumulator, 2, step),
        Merge(_merging(accumulator, 8, 0), accumulator.parts),
    )
    return Reduction(accumulator.parts, row, terms, two, eight, elements, finish)


class Extents(NamedTuple):
    """The terms as an array in C order, whose middle axis is reduced."""

    outer: int
    length: int
    inner: int
    lanes: int  # a power of two

    @property
    def rows(self) -> int:
        return divide_up(self.length, self.lanes)


def power_of_two_above(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


SHORT = 128  # a reduction over fewer contiguous elements than this has one lane


LONGEST_UNROLLED = 16
Shape = tuple[int, ...]


def _sides(shape: Shape, order: Sequence[int], axes: Shape) -> tuple[list[int], ...]:
    """The outer, the reduced and the inner axes."""
    end = max((at for at, axis in enumerate(order) if axis in axes and shape[axis] > 1), default=0)
    outer, inner = ([a for a in side if a not in axes] for side in (order[:end], order[end:]))
    return outer, [axis for axis in order if axis in axes], inner


def walk_of(shape: Shape, order: Sequence[int], axes: Shape) -> Shape:
    return tuple(itertools.chain(*_sides(shape, order, axes)))


def arrange(shape: Shape, order: list[int], axes: Shape, row: int) -> tuple[list[int], Extents]:
    """The axes in order of iteration, and the extents. `order` is by stride, largest first."""

    def size(some: list[int]) -> int:
        return math.prod(shape[axis] for axis in some)

    outer, reduced, inner = _sides(shape, order, axes)
    length, lanes = size(reduced), 1
    if length * size(inner) >= SHORT and size(inner) <= row:
        # Use one row if the terms fit in it, else eight rows, else as many as it takes.
        most, lanes = 1 << (row // size(inner)).bit_length() - 1, power_of_two_above(length)
        lanes = lanes if lanes <= most else max(1, min(most, lanes // 8))
    return outer + reduced + inner, Extents(size(outer), length, size(inner), lanes)


def is_unrollable(name: str, dtype: np.dtype, length: int) -> bool:
    return length <= LONGEST_UNROLLED and type(_accumulator(name, dtype)) is _Accumulator


def unrolled(
    builder: Builder,
    name: str,
    layout: tuple[Shape, list[int], Shape],
    terms: Sequence[Value],
    initial: Value,
    masks: Sequence[Value] = (),
) -> Value:
    """One result as elementwise steps, in the tree that `arrange(*layout)` gives its terms."""
    accumulator = _Accumulator(name, dtype := initial.dtype)
    ((wide, absent),) = accumulator.parts
    level = [accumulator.enter(builder, builder.cast(term, dtype)) for term in terms]
    for at, mask in enumerate(masks):
        level[at] = (builder.call("where", wide, mask, *level[at], builder.constant(absent, wide)),)

    def pairs(left: list[Partial], right: list[Partial]) -> list[Partial]:
        merged = [accumulator.pair(builder, *two) for two in zip(left, right, strict=False)]
        return merged + left[len(right) :]

    lanes = arrange(*layout, min(ROW_BYTES // wide.itemsize, LONGEST_ROW))[1].lanes
    rows = [level[start : start + lanes] for start in range(0, len(level), lanes)]
    while len(rows) > 1:
        rows = list(map(pairs, rows[::2], [*rows[1::2], []]))
    (row,) = rows
    while lanes := lanes // 2:
        row = pairs(row[:lanes], row[lanes:])
    (total,) = accumulator.pair(builder, accumulator.enter(builder, initial), row[0])
    return builder.cast(total, dtype)

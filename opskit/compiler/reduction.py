"""A reduction as graphs, and the order in which its terms meet on every target.

The terms of one result are dealt into lanes, a row at a time. Each lane is summed as a binary tree:
neighbouring rows in pairs, then those pairs in pairs, and so on. Then the upper half of the lanes
is added to the lower, until one is left. So a term takes part in `ceil(log2(length))` sums at most,
and any aligned power of two of rows can be summed apart from the others. What is missing at the end
counts as the neutral value, which changes no bit.
"""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opskit.compiler.builder import HALF, INT64, SINGLE, Builder
from opskit.compiler.graph import Graph, Value

ROW_BYTES, LONGEST_ROW = 4096, 1024


def neutral(name: str, dtype: np.dtype) -> Any:
    """The number that operator `name` combines with any other into that other. A time's count."""
    if name == "add":
        return {"f": -0.0, "c": complex(-0.0, -0.0)}.get(dtype.kind, 0)
    if name in ("multiply", "logical_and"):
        return 1
    if name == "bitwise_and":
        return int(~np.zeros((), dtype))
    if name not in ("maximum", "minimum", "fmax", "fmin"):
        return 0
    passes_over_nan, sign = name[0] == "f", -1 if "max" in name else 1
    if dtype.kind in "fc":
        end = math.nan if passes_over_nan else sign * math.inf
        return complex(end, end) if dtype.kind == "c" else end
    if dtype.kind in "mM":
        return -(2**63) if passes_over_nan else sign * (2**63 - 1)
    least, greatest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return least if sign < 0 else greatest


class Part(NamedTuple):
    """One of the numbers that a partial result consists of."""

    dtype: np.dtype
    neutral: Any


@dataclass(frozen=True)
class Reduction:
    """Parts have slots of their own after the operands', in the order of `parts`."""

    parts: tuple[Part, ...]
    terms: Graph  # stores an element as parts
    merge_two: Graph  # loads partial results from slots 0, 1... and stores one
    merge_eight: Graph  # its step is 0 whatever the terms are, so that they share its code
    finish: Graph  # loads the parts, takes the initial value in and stores the result

    @property
    def steps(self) -> int:
        return self.finish.steps

    @property
    def only_loads(self) -> bool:
        """Whether the terms are an array's elements as they are."""
        return len(self.terms.nodes) == len(self.terms.loads) == 1

    @property
    def row(self) -> int:
        """The most elements in a row."""
        return min(LONGEST_ROW, ROW_BYTES // max(part.dtype.itemsize for part in self.parts))


class _Carrier:
    """How partial results are held: float16 as float32, and float products with an exponent."""

    def __init__(self, name: str, dtype: np.dtype) -> None:
        self.name, self.scaled = name, name == "multiply" and dtype.kind in "fc"
        self.wide = (
            np.result_type(dtype, "d") if self.scaled else SINGLE if dtype == HALF else dtype
        )
        self.dtypes = [self.wide, *[INT64] * self.scaled]
        self.parts = tuple(map(Part, self.dtypes, (neutral(name, self.wide), 0)))

    def enter(self, builder: Builder, value: Value) -> tuple[Value, ...]:
        value = builder.cast(value, self.wide)
        return builder.apply("unscale", [value], self.dtypes) if self.scaled else (value,)

    def merge(self, builder: Builder, *values: Value) -> tuple[Value, ...]:
        return builder.apply("scaled_product" if self.scaled else self.name, values, self.dtypes)

    def leave(self, builder: Builder, *values: Value) -> Value:
        if not self.scaled:
            return values[0]
        if self.wide.kind == "f":
            return builder.call("ldexp", self.wide, *values)
        real = np.dtype("d")
        sides = (builder.call(side, real, values[0]) for side in ("real_part", "imaginary_part"))
        scaled = [builder.call("ldexp", real, side, values[1]) for side in sides]
        return builder.call("from_parts", self.wide, *scaled)


def _builder(step: int, graph: Graph | None = None) -> Builder:
    builder = Builder.resume(graph) if graph else Builder()
    builder.step = step
    return builder


def _merging(carrier: _Carrier, count: int, step: int) -> Builder:
    builder, slots = _builder(step), itertools.count()
    level = [tuple(builder.load(next(slots), d) for d in carrier.dtypes) for _ in range(count)]
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=True)
        level = [carrier.merge(builder, *left, *right) for left, right in pairs]
    for value in level[0]:
        builder.store(next(slots), value)
    return builder


@lru_cache(1024)
def reduction_of(
    graph: Graph, name: str, mask: Value | None, result: np.dtype, initial: int
) -> Reduction:
    """Reduce what `graph` stores. `initial` is the last slot; it holds a scalar of that dtype."""
    ((out, term),), step = graph.stores, graph.steps
    carrier = _Carrier(name, term.dtype)
    parts = dict(enumerate(carrier.parts, initial + 1))

    terms = _builder(step, graph)
    for (slot, part), value in zip(parts.items(), carrier.enter(terms, term), strict=True):
        if mask:
            absent = terms.constant(part.neutral, part.dtype)
            value = terms.call("where", part.dtype, mask, value, absent)
        terms.store(slot, value)

    finish = _builder(step)
    first = carrier.enter(finish, finish.scalar(initial, term.dtype))
    rest = [finish.load(slot, part.dtype) for slot, part in parts.items()]
    total = carrier.leave(finish, *carrier.merge(finish, *first, *rest))
    finish.store(out, finish.cast(finish.cast(total, term.dtype), result))
    builders = terms, _merging(carrier, 2, step), _merging(carrier, 8, 0), finish
    return Reduction(carrier.parts, *(builder.finish(graph.underflow) for builder in builders))


class Extents(NamedTuple):
    """The terms as an array in C order, whose middle axis is reduced."""

    outer: int
    length: int
    inner: int
    lanes: int  # a power of two

    @property
    def rows(self) -> int:
        return -(-self.length // self.lanes)


def power_of_two_above(count: int) -> int:
    """The least that is no less than `count`."""
    return 1 << (count - 1).bit_length()


SHORT = 128  # fewer terms than this in a stretch of memory are reduced side by side with others


def arrange(
    shape: tuple[int, ...], order: list[int], axes: tuple[int, ...], row: int
) -> tuple[list[int], Extents]:
    """The axes as they are iterated, from their `order` in memory, outermost first."""

    def size(some: list[int]) -> int:
        return math.prod(shape[axis] for axis in some)

    reduced = [axis for axis in order if axis in axes]
    end = max((at for at, axis in enumerate(order) if axis in axes and shape[axis] > 1), default=0)
    outer, inner = ([a for a in side if a not in axes] for side in (order[:end], order[end:]))
    length, lanes = size(reduced), 1
    if length * size(inner) < SHORT:
        outer, inner = [], outer + inner
    elif size(inner) <= row:
        # One row if the terms fit it, else eight, else as many as need be.
        most, lanes = 1 << (row // size(inner)).bit_length() - 1, power_of_two_above(length)
        lanes = lanes if lanes <= most else max(1, min(most, lanes // 8))
    return outer + reduced + inner, Extents(size(outer), length, size(inner), lanes)

"""Order statistics of each row. Threads copy blocks of rows, which NumPy's SIMD sort then sorts.

What is sorted are keys: integers that are in the order of the numbers, with NaN last. If there are
too few rows to share, each is sorted in several parts, and a bisection finds a rank among those.
Such a row is first clipped to bounds that a sample puts around its ranks, as equal keys sort fast.
"""

import math
from functools import cache
from itertools import chain

import numpy as np

from opskit.backends.cpu.routine import Routine, for_each_unit
from opskit.backends.memory import call_address, field, load, offset_of, put, scratch, store
from opskit.internals.numpy_internals import sort_function
from opskit.ir.loops import divide_up
from opskit.ir.source import Writer, type_name
from opskit.kernels.primitives import Number, div, highest, inlined, lowest, select, width
from opskit.runtime.descriptor_fields import RANK, SLOTS
from opskit.runtime.options import Options

# A launch's arguments. It sorts if SORT is not 0, and picks PICKS ranks from each row.
SOURCE, LENGTH, STRIDE, ROWS, BLOCK, PARTS, KEYS, COUNTS, BOUNDS = range(SLOTS, SLOTS + 9)
MAGNITUDE, INFINITY, FLIP, SORT, PICKS, RANKS, WHICH, OUT, LAYOUT = range(SLOTS + 9, SLOTS + 18)
COST = 2.5  # ns for an element
BLOCK_ELEMENTS, MAX_BLOCK_BYTES = 8192, 2048  # the latter has an address for each row
MIN_STRIDED_BLOCK = 16  # rows, so that whole cache lines are used
MAX_INSERTION = 10  # elements; for so few, a call of NumPy's sort takes longer
BISECTION = 4096  # elements that take as long to sort as a rank takes to find in one part


@inlined
def _flipped(plan: int, x: Number) -> int:
    """A number's key from its bits, and the reverse."""
    x = np.int64(x)
    return x ^ (x >> 63 & field(plan, MAGNITUDE)) ^ field(plan, FLIP)


@inlined
def _part_start(plan: int, part: int) -> int:
    return div(field(plan, LENGTH) * part, field(plan, PARTS))


@inlined
def _make_keys(plan: int, row: int, keys: int, length: int, kind: Number, key: Number) -> int:
    """In place. Returns how many are not NaN."""
    low, high, bounds = lowest(key(0)), highest(key(0)), field(plan, BOUNDS)
    if bounds:
        low = key(_flipped(plan, load(bounds, row, kind)))
        high = key(_flipped(plan, load(bounds, field(plan, ROWS) + row, kind)))
    magnitude, infinity, flip = field(plan, MAGNITUDE), field(plan, INFINITY), field(plan, FLIP)
    count = 0
    for i in range(length):
        x = np.int64(load(keys, i, key))
        is_number = (x & magnitude) <= infinity
        own = key(x ^ (x >> 63 & magnitude) ^ flip)
        clipped = select(own < low, low, select(own > high, high, own))
        store(keys, i, select(is_number, clipped, magnitude))
        count += select(is_number, 1, 0)
    return count


@inlined
def _copy_rows(
    plan: int, rows: int, count: int, keys: int, length: int, kind: Number, key: Number
) -> None:
    stride = field(plan, STRIDE)
    if 8 * stride == width(kind(0)):
        for row in range(count):
            source = field(rows, row)
            for i in range(length):
                store(keys, row * length + i, key(load(source, i, kind)))
    else:
        for first in range(0, length, 8):  # neighbouring rows share these cache lines
            for row in range(count):
                source = field(rows, row)
                for i in range(first, min(length, first + 8)):
                    store(keys, row * length + i, key(load(source + i * stride, 0, kind)))


@inlined
def _sort(plan: int, keys: int, length: int, key: Number) -> None:
    if length > MAX_INSERTION:
        call_address(field(plan, SORT), (keys, length, 0))
        return
    for i in range(1, length):
        carried = load(keys, i, key)
        for j in range(i):
            there = load(keys, j, key)
            store(keys, j, select(there < carried, there, carried))
            carried = select(there < carried, carried, there)
        store(keys, i, carried)


@inlined
def _key_of_rank(plan: int, keys: int, rank: int, key: Number) -> Number:
    if field(plan, PARTS) == 1:
        return np.int64(load(keys, rank, key))
    low, high = np.int64(lowest(key(0))), np.int64(highest(key(0)))
    while low < high:
        middle, up_to_middle = (low & high) + ((low ^ high) >> 1), 0
        for part in range(field(plan, PARTS)):
            start = _part_start(plan, part)
            left, right = start, _part_start(plan, part + 1)
            while left < right:
                at = (left + right) >> 1
                is_within = load(keys, at, key) <= middle
                left, right = select(is_within, at + 1, left), select(is_within, right, at)
            up_to_middle += left - start
        is_enough = up_to_middle > rank
        low, high = select(is_enough, low, middle + 1), select(is_enough, middle, high)
    return low


@inlined
def _pick(plan: int, row: int, keys: int, kind: Number, key: Number) -> None:
    picks = field(plan, PICKS)
    for pick in range(picks):
        which = field(field(plan, WHICH), row) if field(plan, WHICH) else 0
        found = _key_of_rank(plan, keys, field(field(plan, RANKS), which * picks + pick), key)
        store(field(plan, OUT), pick * field(plan, ROWS) + row, kind(_flipped(plan, found)))


@inlined
def select_in_block(plan: int, item: int, unit: int, kind: Number, key: Number) -> None:
    """`kind` has a number's bits. A row is sorted in its thread's place, a part in its own."""
    parts, block, size = field(plan, PARTS), field(plan, BLOCK), width(key(0)) >> 3
    if parts > 1 and field(plan, PICKS):
        _pick(plan, unit, field(plan, KEYS) + size * unit * field(plan, LENGTH), kind, key)
        return
    first, part = divmod(unit, parts)
    first, start = first * block, _part_start(plan, part)
    count, length = min(block, field(plan, ROWS) - first), _part_start(plan, part + 1) - start
    place = select(parts > 1, first, item * block) * field(plan, LENGTH) + start
    keys, rows = field(plan, KEYS) + size * place, scratch(MAX_BLOCK_BYTES)
    for row in range(count):
        offset = offset_of(plan + 8 * (LAYOUT - RANK), first + row) + start * field(plan, STRIDE)
        put(rows, row, field(plan, SOURCE) + offset)
    _copy_rows(plan, rows, count, keys, length, kind, key)
    for row in range(first, first + count):
        numbers = _make_keys(plan, row, keys, length, kind, key)
        put(field(plan, COUNTS), row * parts + part, numbers)
        if field(plan, SORT):
            _sort(plan, keys, length, key)
        _pick(plan, row, keys, kind, key)
        keys += size * length


@cache
def _source(kind: np.dtype, key: np.dtype) -> str:
    with for_each_unit(out := Writer()):
        out.line(out.call(select_in_block, "plan", "item", "unit", *map(type_name, (kind, key))))
    return out.text()


def _bounds(a: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """The lower ones and the upper ones, five standard deviations beyond the outermost ranks."""
    sample = a[..., :: max(61, a.shape[-1] >> 13 | 1)]
    sample = np.sort(sample).reshape(-1, sample.shape[-1])
    counts = np.maximum(1, (sample == sample).sum(axis=1))
    at = np.outer([fractions.min(), fractions.max()], counts) + np.outer([-2.5, 2.5], counts**0.5)
    bounds = sample[np.arange(len(sample)), at.clip(0, counts - 1).astype(np.intp)]
    info = None if a.dtype.kind == "f" else np.iinfo(a.dtype)
    limits = (info.min, info.max) if info else (-np.inf, np.inf)
    return np.where((at < 0) | (at >= counts), np.array(limits, a.dtype)[:, None], bounds).copy()


class Selection:
    """Of the rows along the last axis of a native array. Ranks will be near `fractions`.

    Rows are numbered in the C order of the other axes, which is fastest if it is that of memory.
    """

    def __init__(self, a: np.ndarray, fractions: np.ndarray, options: Options) -> None:
        self._a, size, is_float = a, a.itemsize, a.dtype.kind == "f"
        self._key = np.dtype(f"i{max(4, size)}")  # only these have a SIMD sort on every processor
        kind = np.dtype(f"i{size}") if is_float or size >= 4 else a.dtype
        self.routine, top = Routine(_source(kind, self._key), a.size, COST, options), 8 * size - 1
        self._masks = 0, 0, -(2**top) if a.dtype.kind != kind.kind else 0
        if is_float:
            self._masks = 2**top - 1, int(np.array(np.inf, a.dtype).view(kind)), 0
        self._threads = threads = self.routine.threads
        length, self.rows = a.shape[-1], math.prod(a.shape[:-1])
        parts = min(divide_up(4 * threads, self.rows), length // (BISECTION * 2 * fractions.size))
        block = max(BLOCK_ELEMENTS // length, MIN_STRIDED_BLOCK if a.strides[-1] != size else 1)
        block = min(block, MAX_BLOCK_BYTES // 8, divide_up(self.rows, 4 * threads))
        self._parts, self._block = max(1, parts), 1 if parts > 1 else block
        self._keys: np.ndarray | None = None
        self._counts: np.ndarray | None = None
        self._bounds = _bounds(a, fractions) if parts > 1 else None

    def _launch(self, sorts: bool, picks: int, *places: int | np.ndarray) -> None:
        a, parts, rows, block = self._a, self._parts, self.rows, self._block
        if self._keys is None or self._counts is None:
            held = rows if parts > 1 else block * min(self._threads, divide_up(rows, block))
            self._keys = np.empty((held, a.shape[-1]), self._key)
            self._counts = np.empty((rows, parts), np.int64)
        axes = [*zip(a.shape[-2::-1], a.strides[-2::-1], strict=True)] or [(1, 0)]
        units, sort = divide_up(rows, block) * (1 if picks else parts), sort_function(self._key)
        fields = [a, a.shape[-1], a.strides[-1], rows, block, parts, self._keys, self._counts]
        fields += [0 if self._bounds is None else self._bounds]
        fields += *self._masks, sort if sorts else 0, picks, *places, len(axes), *chain(*axes)
        self.routine.run(units, self._threads, *fields)

    def counts(self) -> np.ndarray:
        """How many numbers each row has that are not NaN. After `pick` that takes no pass."""
        if self._counts is None:
            self._launch(self._parts > 1, 0, 0, 0, 0)
        assert self._counts is not None
        return self._counts.sum(axis=1) if self._parts > 1 else self._counts[:, 0]

    def pick(self, ranks: np.ndarray, which: np.ndarray | int = 0) -> np.ndarray:
        """For each column of `ranks`, each row's number of that rank in `ranks[which[row]]`."""
        if self._parts > 1:
            self.counts()
        out = np.empty((ranks.shape[1], self.rows), self._a.dtype)
        self._launch(True, len(out), np.ascontiguousarray(ranks, np.int64), which, out)
        bits = f"i{out.itemsize}"
        if self._bounds is None or not np.isin(out.view(bits), self._bounds.view(bits)).any():
            return out
        self._bounds = self._counts = None  # the sample may have misled
        return self.pick(ranks, which)

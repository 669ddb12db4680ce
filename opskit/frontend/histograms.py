"""`bincount` and `histogram`. Threads share the counting, but weights meet in NumPy's order."""

import operator
from typing import Any

import numpy as np

from opskit.backends.cpu import scatter
from opskit.backends.cpu.bins import Bins, offset_of_bin
from opskit.backends.cpu.routine import Routine
from opskit.backends.streams import BLOCK, Stream, in_blocks, whole
from opskit.frontend.arguments import Fallback
from opskit.frontend.at import COST, step_of
from opskit.frontend.functions import Call, Function
from opskit.frontend.jobs import Job, host_array, host_operand, require_size
from opskit.frontend.operators import operator_of
from opskit.ir.loops import divide_up
from opskit.kernels.primitives import Function as Finder
from opskit.runtime.options import current, options

NUMPY_BLOCK = 65536  # NumPy's histogram sums the weights of so many numbers, and then those sums
MAX_TABLES = 2**20  # elements that the blocks' sums take at a time
ELEMENTS_PER_BIN = 8  # that a thread must count, to repay clearing and merging its table
MIN_BIN = 16  # ULP; in a narrower bin, NumPy's rounding errors decide where a number goes
PAD = 16  # elements, so that no two threads' tables share a pair of cache lines
THREADS_FOR_A_SEARCH = 4
FIRST_LOOK = 2**14  # indices, whose greatest is the first guess at a table's length
MIN_BINCOUNT, MIN_HISTOGRAM = 2**18, 2**15  # elements
_COUNT, _SUM, _ONE = np.dtype(np.intp), np.dtype(float), np.intp(1)
Operand = np.ndarray | Stream


def _extreme(ufunc: np.ufunc, x: np.ndarray) -> Any:
    """The threads have just written a stream's block, or are about to read it, so they share it."""
    is_shared = x.size >= BLOCK and current.get().engine == "auto"
    with options(engine="parallel" if is_shared else None):
        return operator_of(ufunc).reduce(x)


def _routine(finder: Finder, x: Operand, weights: Operand | None, cost: float) -> Routine:
    if weights is not None and weights.shape != x.shape:
        raise ValueError("the weights have another shape")
    dtypes = (_COUNT, _COUNT) if weights is None else (_SUM, weights.dtype)
    source = scatter.source_of(step_of(np.add, *dtypes), finder, x.dtype, 1, 1, False)
    return Routine(source, x.size, cost, current.get())


def _count(routine: Routine, counts: np.ndarray, size: int, finder: scatter.Arguments) -> None:
    units = max(1, min(routine.threads, size // (ELEMENTS_PER_BIN * len(counts))))
    ones, chunk = np.broadcast_to(_ONE, (size, 1)), divide_up(size, units)
    if units == 1:
        scatter.scatter(routine, counts[None], ones, size, finder)
        return
    tables = np.empty((divide_up(size, chunk), len(counts) + PAD), _COUNT)
    scatter.scatter(routine, tables, ones, chunk, finder, clears=True)
    for own in tables[:, :-PAD]:
        counts += own


def _grown(table: np.ndarray, length: int) -> np.ndarray:
    if length <= len(table):
        return table
    if length < 2 * len(table):  # which spares a copy, and faulting its pages in
        table.resize(length, refcheck=False)
        return table
    longer = np.zeros(length, table.dtype)
    longer[: len(table)] = table
    return longer


def _length_for(indices: np.ndarray) -> int:
    """Of their table. It is 0 if NumPy refuses them."""
    unsigned = indices.view(f"u{indices.itemsize}")  # a negative index is then huge
    top = int(_extreme(np.maximum, unsigned))
    return 0 if top > np.iinfo(indices.dtype).max or top >= 2**59 else top + 1


def _counts(routine: Routine, counts: np.ndarray, x: np.ndarray, _: None) -> Any:
    if not (length := _length_for(x)):
        return NotImplemented
    _count(routine, counts := _grown(counts, length), x.size, (x, x.strides[0]))
    return counts


def _sums(routine: Routine, sums: np.ndarray, x: np.ndarray, weights: np.ndarray) -> Any:
    """A pass for the greatest index would take a third of the time, so the table grows instead."""
    ahead = FIRST_LOOK
    while x.size:
        length = _length_for(x[:ahead])
        if length * ELEMENTS_PER_BIN > x.size:  # growing it again would take longer than that pass
            length = _length_for(x)
        if not length:
            return NotImplemented
        sums = _grown(sums, length)
        end, finder = np.array(x.size, np.int64), (x, x.strides[0], len(sums))
        scatter.scatter(routine, sums[None], weights[:, None], x.size, finder, end)
        x, weights, ahead = x[end:], weights[end:], 4 * ahead
    return sums


@Function
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Call:
    x = host_operand(x, "iu")
    weights = None if weights is None else host_operand(weights, "biuf")
    require_size(x.size, MIN_BINCOUNT)
    if x.ndim != 1 or not np.can_cast(x.dtype, _COUNT) or operator.index(minlength) < 0:
        raise ValueError("x is no vector of indices, or minlength is negative")
    if type(minlength) is bool:
        raise TypeError("minlength is a bool")
    finder: Finder = scatter.offset_of_count if weights is None else scatter.offset_if_within
    routine = _routine(finder, x, weights, COST)
    routine.max_threads = routine.max_threads if weights is None else 1

    def run() -> Any:
        add: Any = _counts if weights is None else _sums
        table = np.zeros(operator.index(minlength), _COUNT if weights is None else _SUM)
        for block in in_blocks(x, weights, min_rows=lambda: len(table)):  # which it may copy
            if (table := add(routine, table, *block)) is NotImplemented:
                break
        return table

    return Call(Job(routine, f"bincount {x.dtype}", run))


def _weights_in_bins(
    routine: Routine, numbers: Operand, weights: Operand, bins: Bins
) -> np.ndarray:
    most = min(
        max(routine.threads, MAX_TABLES // bins.length), divide_up(len(numbers), NUMPY_BLOCK)
    )
    total, tables = np.zeros(bins.count, weights.dtype), np.empty((most, bins.length + PAD))
    for x, own in in_blocks(numbers, weights):
        for start in range(0, len(x), most * NUMPY_BLOCK):
            part = own[start : start + most * NUMPY_BLOCK, None]
            finder = bins.arguments(x[start:])
            scatter.scatter(routine, tables, part, NUMPY_BLOCK, finder, clears=True)
            for sums in tables[: divide_up(len(part), NUMPY_BLOCK), bins.inner]:
                total += sums.astype(total.dtype, copy=False)
    return total


def _rounding_decides(dtype: np.dtype, edges: np.ndarray, are_given: bool) -> bool:
    """Whether NumPy may put a number elsewhere than comparisons in float64 do."""
    largest = np.abs(np.array([edges.min(), edges.max()], float)).max()
    if np.isnan(largest) or edges.dtype.char == "g":
        return True
    if 2**53 <= largest < np.inf and not dtype.kind == edges.dtype.kind == "f":
        return True
    return not are_given and np.diff(edges).min() < MIN_BIN * np.finfo(edges.dtype).eps * largest


@Function
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Call:
    a, bins, range, density = host_operand(a, "iuf"), *map(whole, (bins, range, density))
    given, weights = weights, None if weights is None else host_operand(weights, "biuf")
    require_size(a.size, MIN_HISTOGRAM)
    has_edges = not isinstance(bins, str) and np.ndim(bins) > 0
    if has_edges and (weights is not None or host_array(bins, "iuf").size < 2):
        raise Fallback("between given edges, NumPy sums weights in the order of its own sort")
    precisions = {np.result_type(a.dtype, x, 1.0) for x in (() if range is None else range)}
    if a.dtype.char == "e" or len(precisions) > 1:
        raise Fallback("there is no kernel for float16, or for a range of mixed precisions")
    routine = _routine(offset_of_bin, a, weights, 2 * COST)
    is_few = routine.options.engine == "auto" and routine.threads < THREADS_FOR_A_SEARCH
    if has_edges and is_few and Bins(np.asarray(bins)).steps > 1:
        raise Fallback("on so few threads, NumPy's sort beats a search among uneven edges")

    def run() -> Any:
        is_flat = weights is not None or isinstance(bins, str) or a.ndim == 1
        numbers = a.reshape(-1) if is_flat or isinstance(a, Stream) else a.ravel("K")
        if isinstance(bins, str):
            model = numbers = whole(numbers)
        elif range is None and not has_edges:  # only the extremes count
            ends = np.minimum, np.maximum
            model = np.array([_extreme(end, x) for (x,) in in_blocks(numbers) for end in ends])
        else:
            model = numbers[:1]
        edges = np.histogram_bin_edges(model, bins, range, None if weights is None else model)
        if _rounding_decides(a.dtype, edges, has_edges):
            return NotImplemented
        search = Bins(edges)
        if weights is None:
            counts = np.zeros(search.length, _COUNT)
            for (x,) in in_blocks(numbers):
                _count(routine, counts, x.size, search.arguments(x))
            counts = counts[search.inner].copy()
        else:
            counts = _weights_in_bins(routine, numbers, weights.reshape(-1), search)
            counts = counts.astype(getattr(given, "dtype", counts.dtype), copy=False)  # if swapped
        return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges

    return Call(Job(routine, f"histogram {a.dtype}", run))

"""Scatters: `table[index[i]] = step(table[index[i]], value[i])`, for each `i` in turn.

A unit of work is a chunk of the elements with a table of its own. So what must meet in order is a
single unit. All is scalar, since SIMD gathers take longer than the loads that they replace.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from opskit.backends.cpu import machine
from opskit.backends.cpu.accumulation import note_errors_in_order
from opskit.backends.cpu.routine import Routine, for_each_unit
from opskit.backends.cpu.simd import keep_scalar
from opskit.backends.memory import load, store
from opskit.ir.graph import Graph
from opskit.ir.loops import divide_up
from opskit.ir.source import Element, Writer, name_of, type_name
from opskit.kernels.primitives import Function, Number, from_bits, inlined, mul, select, to_integer
from opskit.runtime.descriptor_fields import SLOTS

# A launch's arguments. For each axis there follow a vector, its stride, and the further arguments
# of the finder, which makes an offset into the table of the vector's element.
_ARGUMENTS = "count chunk tables table_bytes width column values value_row value_column end"
MAX_UNROLLED = 4
STOP = -1  # in place of an offset. The loop then ends, and notes where.
Arguments = Sequence[Any]  # integers and arrays


@inlined
def offset_of_index(index: Number, extent: int, stride: int) -> int:
    """A later load may have to wait for this store's address, so each cycle before it counts."""
    index = np.int64(index)
    if index < 0:
        index += extent
        keep_scalar()  # which keeps this a branch
    return index * stride


@inlined
def offset_of_count(index: Number) -> Number:
    """In a dense table of 8-byte sums, and never negative."""
    return 8 * np.int64(index)


@inlined
def offset_if_within(index: Number, length: int) -> Number:
    """The same, or `STOP` for an index that the table has no room for."""
    return select(np.uint64(index) < np.uint64(length), offset_of_count(index), STOP)


def index_arguments(indices: Sequence[np.ndarray], table: np.ndarray) -> Arguments:
    """A vector for each of the table's leading axes. They must be within bounds."""
    axes = zip(indices, table.shape, table.strides, strict=False)
    return [each for x, extent, stride in axes for each in (x, x.strides[0], extent, stride)]


@inlined
def offset_of_bin(x: Number, origin: int, scale: int, top: int, edges: int, steps: int) -> int:
    """A number's place is how many edges are not above it. A search starts from a guess."""
    x = np.float64(x)
    guess = mul(x - from_bits(x, origin), from_bits(x, scale))
    guess = select(guess > 0, guess, 0)
    place = to_integer(0, select(guess < from_bits(x, top), guess, from_bits(x, top)))
    for step in range(steps, 0, -1):  # LLVM would make a branch of a select
        place += np.int64(load(edges, place + (1 << step) - 1, np.float64) <= x) << step
    return 8 * (place + np.int64(load(edges, place, np.float64) <= x))


class Bins:
    """The search among these edges. Of a table of `length` 8-byte sums, the bins are `inner`."""

    def __init__(self, edges: np.ndarray) -> None:
        edges, bins = edges.astype(float), len(edges) - 1
        with np.errstate(all="ignore"):
            # The last bin is closed, and no number is at or above NaN.
            edges[-1] = np.nextafter(edges[-1], np.inf) if edges[-1] < np.inf else np.nan
            scale = np.nan_to_num(bins / (edges[-1] - edges[0]), posinf=0)
            origin = edges[0] - 0.5 / scale
            guesses = np.fmin(np.fmax((edges - origin) * scale, 0), bins).astype(np.int64)
        # A number in place p lies between edges p - 1 and p, and its guess between theirs.
        errors = np.arange(bins + 1) - guesses
        first, last = min(0, int(errors.min())), max(0, int(errors.max())) + 1
        self.steps = steps = (last - first).bit_length() - 1
        padded = np.concatenate([np.full(-first, -np.inf), edges, np.full(2 << steps, np.nan)])
        self._search = *np.array([origin, scale, bins]).view(np.int64), padded, steps
        self.count, self.length = bins, len(padded) + 1
        self.inner = slice(1 - first, 1 - first + bins)

    def arguments(self, numbers: np.ndarray) -> Arguments:
        return numbers, numbers.strides[0], *self._search


@lru_cache(256)
def source_of(
    step: Graph, finder: Function, kind: np.dtype, axes: int, columns: int, is_checked: bool
) -> str:
    """`step` loads the table's element and the value. `finder` reads arrays of dtype `kind`."""
    element, result = Element(step, out := Writer()), name_of(step.stores[0][1])
    places = "row + j * column", "values + i * value_row + j * value_column"
    names = "vector", "step", *finder.__code__.co_varnames[1 : finder.__code__.co_argcount]
    given = [[f"{name}{axis}" for name in names] for axis in range(axes)]
    offsets = [
        out.call(finder, out.call(load, f"{vector} + i * {stride}", 0, type_name(kind)), *rest)
        for vector, stride, *rest in given
    ]
    with for_each_unit(out):
        for at, name in enumerate(chain(_ARGUMENTS.split(), *given), SLOTS):
            out.line(f"{name} = field(plan, {at})")
        out.line("table, found0 = tables + unit * table_bytes, np.uint8(0)")
        element.invariants(lambda slot, kind: "")  # constants alone
        with out.block("for i in range(unit * chunk, min(count, (unit + 1) * chunk)):"):
            out.line(f"row = table + {' + '.join(offsets)}")
            if finder is offset_if_within:
                with out.block(f"if row == table + {STOP}:"):
                    out.line(out.call(store, "end", 0, "i"))
                    out.line("break")
            with out.block(f"for j in range({columns if columns <= MAX_UNROLLED else 'width'}):"):
                element.compute(lambda at, x: out.call(load, places[at], 0, x), "", slow_path=True)
                if is_checked:
                    note_errors_in_order(element, result)
                out.line(out.call(store, places[0], 0, result))
        out.line(out.call(machine.merge_errors, "address_of(errors)", 0, "found0"))
    return out.text()


def scatter(
    routine: Routine,
    tables: np.ndarray,
    values: np.ndarray,
    chunk: int,
    finder: Arguments,
    end: np.ndarray | int = 0,
) -> int:
    """Returns the error flags. `tables` has an axis for the units first, and for columns last."""
    count, columns = values.shape
    shape = count, chunk, tables, tables.strides[0], columns, tables.strides[-1]
    units = divide_up(count, chunk)
    return routine.run(units, routine.threads, *shape, values, *values.strides, end, *finder)

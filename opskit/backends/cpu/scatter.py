"""Scatters: `table[index[i]] = step(table[index[i]], value[i])`, for each `i` in turn.

A unit of work is a chunk of the elements with a table of its own. So what must meet in order is a
single unit. It is scalar, since SIMD gathers take longer than the loads that they replace.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from opskit.backends.cpu import machine
from opskit.backends.cpu.accumulation import note_errors_in_order
from opskit.backends.cpu.bins import guess_offsets, offset_of_bin
from opskit.backends.cpu.routine import Routine, for_each_unit
from opskit.backends.cpu.simd import keep_scalar
from opskit.backends.memory import load, scratch, store
from opskit.ir.graph import Graph
from opskit.ir.loops import divide_up
from opskit.ir.source import Element, Writer, name_of, type_name
from opskit.kernels.primitives import Function, Number, inlined, select
from opskit.runtime.descriptor_fields import SLOTS

# A launch's arguments. For each axis there follow a vector, its stride, and the further arguments
# of the finder, which makes an offset into the table of the vector's element.
_ARGUMENTS = "count chunk tables table_bytes cleared width column values value_row value_column end"
MAX_UNROLLED, TILE = 4, 256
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
def clear(table: int, count: int) -> None:
    for i in range(count):
        store(table, i, 0)


@contextmanager
def _each_row(out: Writer, offset: str, numbers: np.dtype | None) -> Iterator[None]:
    """A load may wait for every earlier store's address, so bins of `numbers` are found first."""
    out.line("first, last = unit * chunk, min(count, (unit + 1) * chunk)")
    if numbers is None:
        with out.block("for i in range(first, last):"):
            out.line(f"row = table + {offset}")
            yield
        return
    out.line(f"offsets = {out.call(scratch, 8 * TILE)}")
    with out.block(f"for start in range(first, last, {TILE}):"):
        out.line(f"stop = min(last, start + {TILE})")
        tile = "vector0 + start * step0", "stop - start", type_name(numbers), "search0"
        guessed = f"step0 == {numbers.itemsize} and {out.call(guess_offsets, 'offsets', *tile)}"
        with out.block(f"if not ({guessed}):"), out.block("for i in range(start, stop):"):
            out.line(out.call(store, "offsets", "i - start", offset))
            out.line(out.call(keep_scalar))
        with out.block("for i in range(start, stop):"):
            out.line(f"row = table + {out.call(load, 'offsets', 'i - start', 'np.int64')}")
            yield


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
        out.line(out.call(clear, "table", "cleared"))
        element.invariants(lambda slot, kind: "")  # constants alone
        with _each_row(out, " + ".join(offsets), kind if finder is offset_of_bin else None):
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
    clears: bool = False,
) -> int:
    """Returns the error flags. `tables` has an axis for the units first, and for columns last.

    If it `clears`, each thread first zeroes its table of 8-byte sums, which brings it to its cache.
    """
    count, columns = values.shape
    shape = (
        count,
        chunk,
        tables,
        tables.strides[0],
        tables.shape[1] if clears else 0,
        columns,
        tables.strides[-1],
    )
    units = divide_up(count, chunk)
    return routine.run(units, routine.threads, *shape, values, *values.strides, end, *finder)

"""Gathers and scatters tiles of strided, broadcast and byte-swapped operands on the CPU.

It is compiled once and called by address, so that one kernel serves every layout.
"""

import numpy as np

from opskit.backends.memory import copy_bytes, field, load, offset_of, store, swap_bytes
from opskit.kernels.primitives import Number, div, inlined, out_of_line, select
from opskit.runtime.descriptor_fields import AXES, ITEMSIZE, RANK, SWAP

NARROW = 16  # a block with fewer columns is walked column by column


@inlined
def _copy_as(
    dtype: Number, size: int, to: int, to_step: int, source: int, step: int, count: int
) -> None:
    """The first two loops vectorise."""
    if to_step == size and step == 0:
        value = load(source, 0, dtype)
        for i in range(count):
            store(to, i, value)
    elif to_step == size and step == -size:
        for i in range(count):
            store(to, i, load(source, -i, dtype))
    else:
        for i in range(count):
            store(to + i * to_step, 0, load(source + i * step, 0, dtype))


@inlined
def _repeat(buffer: int, done: int, total: int) -> None:
    """Fill `total` bytes with copies of the first `done`, by doubling."""
    while done < total:
        copy_bytes(buffer + done, buffer, min(done, total - done))
        done *= 2


@out_of_line
def _copy_run(size: int, to: int, to_step: int, source: int, step: int, count: int) -> None:
    if to_step == size and step == size:
        copy_bytes(to, source, count * size)
    elif size == 8:
        _copy_as(np.uint64, 8, to, to_step, source, step, count)
    elif size == 4:
        _copy_as(np.uint32, 4, to, to_step, source, step, count)
    elif size == 2:
        _copy_as(np.uint16, 2, to, to_step, source, step, count)
    elif size == 1:
        _copy_as(np.uint8, 1, to, to_step, source, step, count)
    else:
        _copy_as(np.complex128, 16, to, to_step, source, step, count)


@out_of_line
def _swap(unit: int, buffer: int, size: int) -> None:
    if unit == 8:
        for i in range(size >> 3):
            store(buffer, i, swap_bytes(load(buffer, i, np.uint64)))
    elif unit == 4:
        for i in range(size >> 2):
            store(buffer, i, swap_bytes(load(buffer, i, np.uint32)))
    else:
        for i in range(size >> 1):
            store(buffer, i, swap_bytes(load(buffer, i, np.uint16)))


def copy_tile(layout: int, base: int, start: int, count: int, buffer: int, inward: int) -> int:
    """Copy `count` elements between an operand and `buffer`; return where they lie densely."""
    size, unit = field(layout, ITEMSIZE), field(layout, SWAP)
    columns, column_step = field(layout, AXES), field(layout, AXES + 1)
    rows, row_step = columns, 0
    if field(layout, RANK) > 1:
        rows, row_step = field(layout, AXES + 2), field(layout, AXES + 3)
    if unit and not inward:
        _swap(unit, buffer, count * size)
    done = 0
    while done < count:
        # The largest block from here: whole rows if they fit, else part of one.
        there, here = base + offset_of(layout, start + done), buffer + done * size
        row = div(start + done, columns)
        wide = min(columns * (row + 1) - (start + done), count - done)
        if inward and wide == count and column_step == size and not unit:
            return there
        tall = 1
        if wide == columns:
            tall = min(div(count - done, columns), rows * (div(row, rows) + 1) - row)
        if inward and row_step == 0 and tall > 1:  # as for shape (3,) against (n, 3)
            _copy_run(size, here, size, there, column_step, wide)
            _repeat(here, wide * size, wide * tall * size)
            done += wide * tall
            continue
        by_column = (wide < NARROW) & (tall > wide)
        length = select(by_column, tall, wide)
        step = select(by_column, row_step, column_step)
        dense_step = select(by_column, wide * size, size)
        for _ in range(select(by_column, wide, tall)):
            if inward:
                _copy_run(size, here, dense_step, there, step, length)
            else:
                _copy_run(size, there, step, here, dense_step, length)
            there += select(by_column, column_step, row_step)
            here += select(by_column, size, wide * size)
        done += wide * tall
    if unit and inward:
        _swap(unit, buffer, count * size)
    return buffer

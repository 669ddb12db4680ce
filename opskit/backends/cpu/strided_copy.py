"""Gathers and scatters tiles of strided, broadcast and byte-swapped operands on the CPU.

It is compiled once and called by address, so that one kernel serves every layout.
"""

import numpy as np

from opskit.backends.cpu.simd import interleave, unroll_scalar
from opskit.backends.memory import copy_bytes, field, load, offset_of, store, swap_bytes
from opskit.internals.numba_internals import ir, types
from opskit.kernels.primitives import Emitter, Number, div, inlined, out_of_line, primitive
from opskit.runtime.descriptor_fields import AXES, ITEMSIZE, RANK, SWAP

NARROW = 16  # a block with fewer columns is walked column by column
OVERRUN = 32  # bytes after a tile that may be overwritten in a buffer


# A side of a copy: an address, the bytes from element to element, and from run to run.
Side = tuple[int, int, int]


@inlined
def _copy_as(dtype: Number, size: int, to: Side, source: Side, count: int, runs: int) -> None:
    (here, to_step, to_apart), (there, step, apart) = to, source
    for _ in range(runs):
        if to_step == size and step == -size:  # which vectorises
            for i in range(count):
                store(here, i, load(there, -i, dtype))
                interleave(1, 0)
        else:
            for i in range(count):
                store(here + i * to_step, 0, load(there + i * step, 0, dtype))
                unroll_scalar()
        here, there = here + to_apart, there + apart


@primitive(lambda address, word: types.void(types.int64, types.uint64))
def _store_copies(e: Emitter, address: Number, word: Number) -> None:
    b, kind = e.builder, ir.VectorType(e.i64, OVERRUN // 8)
    one = b.insert_element(kind(None), word, e.i32(0))
    copies = b.shuffle_vector(one, one, ir.VectorType(e.i32, kind.count)(None))
    b.store(copies, b.inttoptr(address, kind.as_pointer()), align=1)


@inlined
def _spread_as(dtype: Number, ones: int, here: int, width: int, source: Side, rows: int) -> None:
    """Fill each row of `width` bytes with one value. The next row overwrites what runs over."""
    for row in range(rows if width <= OVERRUN else 0):
        word = np.uint64(load(source[0] + row * source[2], 0, dtype)) * np.uint64(ones)
        _store_copies(here + row * width, word)
        unroll_scalar()
    for row in range(0 if width <= OVERRUN else rows):
        word = np.uint64(load(source[0] + row * source[2], 0, dtype)) * np.uint64(ones)
        for at in range(0, width, OVERRUN):
            _store_copies(here + row * width + at, word)


@inlined
def _spread(size: int, here: int, width: int, source: Side, rows: int) -> None:
    if size == 8:
        _spread_as(np.uint64, 1, here, width, source, rows)
    elif size == 4:
        _spread_as(np.uint32, 0x1_00000001, here, width, source, rows)
    elif size == 2:
        _spread_as(np.uint16, 0x1_0001_0001_0001, here, width, source, rows)
    else:
        _spread_as(np.uint8, 0x01010101_01010101, here, width, source, rows)


@inlined
def _repeat(buffer: int, done: int, total: int) -> None:
    """Fill `total` bytes with copies of the first `done`, by doubling."""
    while done < total:
        copy_bytes(buffer + done, buffer, min(done, total - done))
        done *= 2


@out_of_line
def _copy_runs(size: int, to: Side, source: Side, count: int, runs: int) -> None:
    if to[1] == size and source[1] == size:
        for run in range(runs):
            copy_bytes(to[0] + run * to[2], source[0] + run * source[2], count * size)
    elif size == 8:
        _copy_as(np.uint64, 8, to, source, count, runs)
    elif size == 4:
        _copy_as(np.uint32, 4, to, source, count, runs)
    elif size == 2:
        _copy_as(np.uint16, 2, to, source, count, runs)
    elif size == 1:
        _copy_as(np.uint8, 1, to, source, count, runs)
    else:
        _copy_as(np.complex128, 16, to, source, count, runs)


@out_of_line
def _swap(unit: int, buffer: int, size: int) -> None:
    if unit == 8:
        for i in range(size >> 3):
            store(buffer, i, swap_bytes(load(buffer, i, np.uint64)))
            interleave(1, 0)
    elif unit == 4:
        for i in range(size >> 2):
            store(buffer, i, swap_bytes(load(buffer, i, np.uint32)))
            interleave(1, 0)
    else:
        for i in range(size >> 1):
            store(buffer, i, swap_bytes(load(buffer, i, np.uint16)))
            interleave(1, 0)


@inlined
def _scatter_masked(size: int, to: int, step: int, source: int, count: int, mask: int) -> None:
    for i in range(count):
        if load(mask, i, np.bool_):
            _copy_runs(size, (to + i * step, 0, 0), (source + i * size, 0, 0), 1, 1)


def copy_tile(
    layout: int, base: int, start: int, count: int, buffer: int, inward: int, mask: int
) -> int:
    """Copy `count` elements between an operand and `buffer`; return where they lie densely.

    If `mask` is not 0, it is the address of a bool for each, which says whether to store it.
    """
    size, unit = field(layout, ITEMSIZE), field(layout, SWAP)
    columns, column_step = field(layout, AXES), field(layout, AXES + 1)
    rows, row_step = columns, columns * column_step  # a plan may be run on more than it was for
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
        if mask:
            _scatter_masked(size, there, column_step, here, wide, mask + done)
            done += wide
            continue
        tall = 1
        if wide == columns:
            tall = min(div(count - done, columns), rows * (div(row, rows) + 1) - row)
        dense, spread = (here, size, wide * size), (there, column_step, row_step)
        if inward and column_step == 0 and size <= 8:  # as for shape (n, 1) against (n, 3)
            _spread(size, here, wide * size, spread, tall)
        elif inward and row_step == 0:  # as for shape (3,)
            _copy_runs(size, dense, spread, wide, 1)
            _repeat(here, wide * size, wide * tall * size)
        else:
            length, runs = wide, tall
            if (wide < NARROW) & (tall > wide):
                dense, spread = (here, wide * size, size), (there, row_step, column_step)
                length, runs = tall, wide
            to, source = (dense, spread) if inward else (spread, dense)
            _copy_runs(size, to, source, length, runs)
        done += wide * tall
    if unit and inward:
        _swap(unit, buffer, count * size)
    return buffer

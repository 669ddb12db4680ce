"""Gathers and scatters tiles of strided, broadcast and byte-swapped operands on the CPU.

It is compiled once and called by address, so that one kernel serves every layout. Its vectors are
spelt out, since LLVM would take five times as long to find them.
"""

import numpy as np

from opskit.backends.cpu.simd import unroll_scalar
from opskit.backends.memory import copy_bytes, field, left_along, load, offset_of, store
from opskit.internals.numba_internals import ir, types
from opskit.kernels.primitives import (
    Emitter,
    Number,
    bookkeeping,
    div,
    inlined,
    out_of_line,
    primitive,
)
from opskit.runtime.descriptor_fields import AXES, ITEMSIZE, RANK, SWAP

NARROW = 16  # a block with fewer columns is walked column by column
VECTOR = OVERRUN = 32  # bytes. So many after a tile may be overwritten in a buffer.
MAX_INLINE = 256  # bytes of a row that take less time than a call of `memcpy`


# A side of a copy: an address, the bytes from element to element, and from run to run.
Side = tuple[int, int, int]


def _by_unit(to: object, source: object, unit: object) -> object:
    is_known = isinstance(unit, types.IntegerLiteral)
    return types.void(types.int64, types.int64, unit) if is_known else None


def _copy_vector(e: Emitter, to: Number, source: Number, order: list[int]) -> None:
    b, kind = e.builder, ir.VectorType(e.i8, VECTOR)
    found = b.load(b.inttoptr(source, kind.as_pointer()), align=1)
    moved = b.shuffle_vector(found, found, ir.VectorType(e.i32, VECTOR)(order))
    b.store(moved, b.inttoptr(to, kind.as_pointer()), align=1)


@primitive(_by_unit)
def _copy_reversed(e: Emitter, to: Number, source: Number, unit: int) -> None:
    """A vector, with its units in the opposite order."""
    _copy_vector(e, to, source, [at ^ VECTOR - e.types[2].literal_value for at in range(VECTOR)])


@primitive(_by_unit)
def _copy_swapped(e: Emitter, to: Number, source: Number, unit: int) -> None:
    """A vector, with the bytes of each unit in the opposite order."""
    _copy_vector(e, to, source, [at ^ e.types[2].literal_value - 1 for at in range(VECTOR)])


@inlined
def _copy_as(dtype: Number, to: Side, source: Side, count: int, runs: int) -> None:
    (here, to_step, to_apart), (there, step, apart) = to, source
    for _ in range(runs):
        for i in range(count):
            store(here + i * to_step, 0, load(there + i * step, 0, dtype))
            unroll_scalar()
        here, there = here + to_apart, there + apart


@inlined
def _reverse(size: int, here: int, there: int, count: int) -> int:
    """As many elements as fill whole vectors, from `there` downwards. Returns their number."""
    total = count * size & -VECTOR
    for at in range(0, total, VECTOR):
        to, source = here + at, there + size - VECTOR - at
        if size == 8:
            _copy_reversed(to, source, 8)
        elif size == 4:
            _copy_reversed(to, source, 4)
        elif size == 2:
            _copy_reversed(to, source, 2)
        elif size == 1:
            _copy_reversed(to, source, 1)
        else:
            _copy_reversed(to, source, 16)
    return div(total, size)


@primitive(lambda address, word: types.void(types.int64, word))
def _store_copies(e: Emitter, address: Number, word: Number) -> None:
    b, kind = e.builder, ir.VectorType(word.type, 8 * OVERRUN // word.type.width)
    one = b.insert_element(kind(None), word, e.i32(0))
    copies = b.shuffle_vector(one, one, ir.VectorType(e.i32, kind.count)(None))
    b.store(copies, b.inttoptr(address, kind.as_pointer()), align=1)


@inlined
def _spread_as(dtype: Number, here: int, width: int, source: Side, rows: int) -> None:
    """Fill each row of `width` bytes with one value. The next row overwrites what runs over."""
    (there, _, step), end = source, here + rows * width
    if width <= OVERRUN:
        while here < end:
            _store_copies(here, load(there, 0, dtype))
            here, there = here + width, there + step
    elif width <= 2 * OVERRUN:
        while here < end:
            word = load(there, 0, dtype)
            _store_copies(here, word)
            _store_copies(here + OVERRUN, word)
            here, there = here + width, there + step
    while here < end:
        word = load(there, 0, dtype)
        for at in range(here, here + width, OVERRUN):
            _store_copies(at, word)
        here, there = here + width, there + step


@inlined
def _spread(size: int, here: int, width: int, source: Side, rows: int) -> None:
    if size == 8:
        _spread_as(np.uint64, here, width, source, rows)
    elif size == 4:
        _spread_as(np.uint32, here, width, source, rows)
    elif size == 2:
        _spread_as(np.uint16, here, width, source, rows)
    else:
        _spread_as(np.uint8, here, width, source, rows)


@inlined
def _repeat(buffer: int, done: int, total: int) -> None:
    """Fill `total` bytes with copies of the first `done`, by doubling."""
    while done < total:
        copy_bytes(buffer + done, buffer, min(done, total - done))
        done *= 2


@inlined
def _copy_rows(to: Side, source: Side, width: int, rows: int) -> None:
    """A short row's last vector overlaps the one before."""
    here, there, is_short = to[0], source[0], VECTOR <= width <= MAX_INLINE
    for _ in range(0 if is_short else rows):
        copy_bytes(here, there, width)
        here, there = here + to[2], there + source[2]
    for _ in range(rows if is_short else 0):
        for at in range(0, width - VECTOR, VECTOR):
            _copy_swapped(here + at, there + at, 1)
        _copy_swapped(here + width - VECTOR, there + width - VECTOR, 1)
        here, there = here + to[2], there + source[2]


@out_of_line
def _copy_runs(size: int, to: Side, source: Side, count: int, runs: int) -> None:
    if to[1] == size and source[1] == size:
        _copy_rows(to, source, count * size, runs)
        return
    if to[1] == size and source[1] == -size:
        done = 0
        for run in range(runs):
            done = _reverse(size, to[0] + run * to[2], source[0] + run * source[2], count)
        to, source = (to[0] + done * size, size, to[2]), (source[0] - done * size, -size, source[2])
        count -= done
    if size == 8:
        _copy_as(np.uint64, to, source, count, runs)
    elif size == 4:
        _copy_as(np.uint32, to, source, count, runs)
    elif size == 2:
        _copy_as(np.uint16, to, source, count, runs)
    elif size == 1:
        _copy_as(np.uint8, to, source, count, runs)
    else:
        _copy_as(np.complex128, to, source, count, runs)


@out_of_line
def _swap(unit: int, buffer: int, size: int) -> None:
    """A loop for each unit, since no pass takes a branch out of a `bookkeeping` loop."""
    for at in range(buffer, buffer + size if unit == 8 else 0, VECTOR):
        _copy_swapped(at, at, 8)
    for at in range(buffer, buffer + size if unit == 4 else 0, VECTOR):
        _copy_swapped(at, at, 4)
    for at in range(buffer, buffer + size if unit == 2 else 0, VECTOR):
        _copy_swapped(at, at, 2)


@inlined
def _scatter_masked(size: int, to: int, step: int, source: int, count: int, mask: int) -> None:
    for i in range(count):
        if load(mask, i, np.bool_):
            _copy_runs(size, (to + i * step, 0, 0), (source + i * size, 0, 0), 1, 1)


@inlined
def _copy_block(size: int, dense: Side, spread: Side, wide: int, tall: int, inward: int) -> None:
    is_whole, has_vectors = dense[2] == wide * size, spread[1] == size and wide * size >= VECTOR
    if inward and is_whole and spread[1] == 0 and size <= 8:  # as for (n, 1) against (n, 3)
        _spread(size, dense[0], wide * size, spread, tall)
    elif inward and is_whole and spread[2] == 0 and not has_vectors:  # as for shape (3,)
        _copy_runs(size, dense, spread, wide, 1)
        _repeat(dense[0], wide * size, wide * tall * size)
    else:
        if wide < NARROW and tall > wide and not has_vectors:
            dense, spread = (dense[0], dense[2], size), (spread[0], spread[2], spread[1])
            wide, tall = tall, wide
        to, source = (dense, spread) if inward else (spread, dense)
        _copy_runs(size, to, source, wide, tall)


@bookkeeping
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
    planes, plane_step = 1, 0
    if field(layout, RANK) > 2:
        planes, plane_step = field(layout, AXES + 4), field(layout, AXES + 5)
    if unit and not inward:
        _swap(unit, buffer, count * size)
    done = 0
    while done < count:
        # The largest block from here: whole planes or rows if they fit, else part of a row.
        there, here = base + offset_of(layout, start + done), buffer + done * size
        row = div(start + done, columns)
        wide = min(columns * (row + 1) - (start + done), count - done)
        if inward and wide == count and column_step == size and not unit:
            return there
        if mask:
            _scatter_masked(size, there, column_step, here, wide, mask + done)
            done += wide
            continue
        tall = min(div(count - done, columns), left_along(rows, row)) if wide == columns else 1
        deep, area = 1, wide * tall
        if planes > 1 and area == columns * rows:
            deep = min(div(count - done, area), left_along(planes, div(row, rows)))
        done += area * deep
        # Each is a count, and the steps in the buffer and the operand.
        inner, outer = (tall, wide * size, row_step), (deep, area * size, plane_step)
        if deep > tall and area <= NARROW:  # such a plane is too small to be a block
            inner, outer = outer, inner
        for _ in range(outer[0]):
            dense, spread = (here, size, inner[1]), (there, column_step, inner[2])
            _copy_block(size, dense, spread, wide, inner[0], inward)
            here, there = here + outer[1], there + outer[2]
    if unit and inward:
        _swap(unit, buffer, count * size)
    return buffer

"""How a CPU kernel gets a piece of each operand as dense rows, and puts results back.

A cursor lists a loop's arrays, and `next_piece` moves that along, as NumPy's iterator would.
So the loop has no code for layouts, which would take longer to compile than its arithmetic.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opskit.backends.cpu.machine import prefetch
from opskit.backends.cpu.simd import has_masked_stores, unroll_scalar
from opskit.backends.cpu.strided_copy import OVERRUN
from opskit.backends.memory import (
    CACHE_LINE,
    call_address,
    copy_bytes,
    field,
    left_along,
    load,
    load_input,
    offset_of,
    put,
    store,
    store_output,
    stream_bytes,
)
from opskit.ir.loops import divide_up
from opskit.kernels.primitives import Number, apart, bookkeeping, div, inlined, out_of_line, select
from opskit.runtime.descriptor_fields import (
    AXES,
    BAND,
    COLUMNS,
    COPIED,
    DIRECT,
    PITCH,
    RANK,
    ROWS,
    SLOTS,
    SPAN,
    STREAMED,
    STRIDED_COPY,
    TRANSPOSE,
    TRANSPOSED,
)

# A cursor: the piece's first index, its extents and how far APART its rows begin, the index at
# which to stop, and how many arrays.
# It STREAMS if the inputs are dense, and each output's piece can be stored past the cache.
# For so many pieces as it WAITS, a loop does not make its cheap attempts.
START, WIDTH, HEIGHT, APART, END, INPUTS, ARRAYS, STREAMS, WAITS, CURSOR_FIELDS = range(10)
# Each array follows, the inputs first. STEP is the bytes from row to row of the piece at ADDRESS.
# GAP is those from segment to segment, if its rows have several.
# Its BUFFER is so many bytes on. REPEATED counts the elements of a broadcast row that are there.
SLOT, ITEMSIZE, BUFFER, REPEATED, ADDRESS, STEP, GAP, ARRAY_FIELDS = range(8)
SPARE_BYTES = 1024  # that a buffer has beyond a tile


class Listed(NamedTuple):
    slot: int
    itemsize: int
    buffer_bytes: int


class Cursor(NamedTuple):
    fields: tuple[int, ...]
    size: int  # in bytes, with the buffers that follow the fields


def new_cursor(arrays: Sequence[Listed], inputs: int) -> Cursor:
    fields = [0] * CURSOR_FIELDS
    fields[INPUTS], fields[ARRAYS] = inputs, len(arrays)
    size = CACHE_LINE * divide_up(8 * (CURSOR_FIELDS + ARRAY_FIELDS * len(arrays)), CACHE_LINE)
    for slot, itemsize, buffer_bytes in arrays:
        fields += slot, itemsize, size - 8 * len(fields), 0, 0, 0, 0
        size += buffer_bytes
    return Cursor(tuple(fields), size)


@inlined
def array_at(cursor: int, number: int) -> int:
    return cursor + 8 * (CURSOR_FIELDS + ARRAY_FIELDS * number)


@inlined
def _buffer(array: int) -> int:
    return array + field(array, BUFFER)


@inlined
def seek(cursor: int, start: int, end: int) -> None:
    put(cursor, START, start)
    put(cursor, HEIGHT, 0)
    put(cursor, STREAMS, False)
    put(cursor, END, end)


def position_of(number: int, at: int) -> int:
    """Of an array's field, among the cursor's."""
    return CURSOR_FIELDS + ARRAY_FIELDS * number + at


@inlined
def _copy_tile(plan: int, arguments: tuple[int, ...]) -> int:
    return call_address(field(plan, STRIDED_COPY), arguments)


@inlined
def _gather(plan: int, array: int, start: int, width: int, height: int, step: int) -> int:
    slot, itemsize = SLOTS + 2 * field(array, SLOT), field(array, ITEMSIZE)
    base, layout, buffer = field(plan, slot), plan + 8 * field(plan, slot + 1), _buffer(array)
    rank, count = field(layout, RANK), width * height
    period = field(layout, AXES) if rank == 2 else 1
    is_periodic = rank <= 2 and field(layout, AXES + 2 * rank - 1) == 0
    if step == width and is_periodic and period * itemsize < SPARE_BYTES - OVERRUN:
        if field(array, REPEATED) < period + count:  # every piece is a part of these
            _copy_tile(plan, (layout, base, 0, period + count, buffer, 1, 0))
            put(array, REPEATED, period + count)
        return buffer + (start - period * div(start, period)) * itemsize
    put(array, REPEATED, 0)
    if step == width:
        return _copy_tile(plan, (layout, base, start, count, buffer, 1, 0))
    for row in range(height):
        own = buffer + row * width * itemsize
        found = _copy_tile(plan, (layout, base, start + row * step, width, own, 1, 0))
        if found != own:
            copy_bytes(own, found, width * itemsize)
    return buffer


@inlined
def fetch(plan: int, cursor: int, start: int, width: int, height: int, step: int) -> None:
    """Move to the piece at index `start`, whose rows are `step` indices apart."""
    for at, value in enumerate((start, width, height, step)):
        put(cursor, at, value)
    for number in range(field(cursor, ARRAYS)):
        array, is_input = array_at(cursor, number), number < field(cursor, INPUTS)
        slot, size = SLOTS + 2 * field(array, SLOT), field(array, ITEMSIZE)
        base, mode = field(plan, slot), field(plan, slot + 1)
        address, pitch = _buffer(array), width * size
        if mode == DIRECT or (is_input and mode < SLOTS):
            address, pitch = base + start * size, step * size
        elif mode >= SLOTS and field(plan, mode + PITCH) < COPIED:
            address, pitch = base + offset_of(plan + 8 * mode, start), field(plan, mode + PITCH)
        elif is_input and field(plan, mode + PITCH) == TRANSPOSED:
            call_address(
                field(plan, TRANSPOSE), (plan + 8 * mode, base, start, width, height, address)
            )
        elif is_input:
            address = _gather(plan, array, start, width, height, step)
        put(array, ADDRESS, address)
        put(array, STEP, pitch)


@inlined
def reserve(plan: int, slot: int, itemsize: int, start: int, buffer: int) -> int:
    """The address at which to compute results that are dense, or else are to be scattered."""
    base, mode = field(plan, SLOTS + 2 * slot), field(plan, SLOTS + 2 * slot + 1)
    return select(mode == DIRECT, base + start * itemsize, buffer)


@inlined
def scatter(plan: int, slot: int, start: int, count: int, buffer: int, mask: int) -> bool:
    """Returns false, and stores nothing, if the output is dense."""
    base, mode = field(plan, SLOTS + 2 * slot), field(plan, SLOTS + 2 * slot + 1)
    if mode >= SLOTS:
        _copy_tile(plan, (plan + 8 * mode, base, start, count, buffer, 0, mask))
    return mode >= SLOTS


@inlined
def _prefetch_inputs(plan: int, cursor: int, start: int, count: int) -> None:
    """For the piece after the next."""
    for number in range(field(cursor, INPUTS)):
        array = array_at(cursor, number)
        slot, size = SLOTS + 2 * field(array, SLOT), field(array, ITEMSIZE)
        if field(plan, slot + 1) == STREAMED:
            ahead = field(plan, slot) + (start + 2 * count) * size
            for line in range(ahead, ahead + count * size, CACHE_LINE):
                prefetch(line)


@inlined
def _can_stream(plan: int, array: int, start: int, count: int) -> bool:
    slot, itemsize = SLOTS + 2 * field(array, SLOT), field(array, ITEMSIZE)
    to, size = field(plan, slot) + start * itemsize, count * itemsize
    return field(plan, slot + 1) == STREAMED and (to | size) & 15 == 0 and size >= CACHE_LINE


@inlined
def _flush(plan: int, array: int, start: int, count: int, buffer: int) -> None:
    slot, itemsize = field(array, SLOT), field(array, ITEMSIZE)
    if not scatter(plan, slot, start, count, buffer, 0):
        to, size = field(plan, SLOTS + 2 * slot) + start * itemsize, count * itemsize
        if _can_stream(plan, array, start, count):
            stream_bytes(to, buffer, size)
        else:
            copy_bytes(to, buffer, size)


@inlined
def _streams(plan: int, cursor: int, start: int, count: int) -> bool:
    inputs, arrays = field(cursor, INPUTS), field(cursor, ARRAYS)
    for number in range(inputs, arrays):
        if not _can_stream(plan, array_at(cursor, number), start, count):
            return False
    for number in range(inputs):
        if field(plan, SLOTS + 2 * field(array_at(cursor, number), SLOT) + 1) >= SLOTS:
            return False
    return inputs < arrays


@apart
@bookkeeping
def next_piece(plan: int, cursor: int) -> bool:
    """Store this piece, and move to the next.

    A streamed piece is so short that finding each array's place anew would add a tenth to its time.
    """
    start, width = field(cursor, START), field(cursor, WIDTH)
    if not field(cursor, STREAMS) or start + 2 * width > field(cursor, END):
        return _find_next_piece(plan, cursor)
    put(cursor, START, start + width)
    _prefetch_inputs(plan, cursor, start, width)
    for number in range(field(cursor, INPUTS)):
        array = array_at(cursor, number)
        put(array, ADDRESS, field(array, ADDRESS) + field(array, STEP))
    for number in range(field(cursor, INPUTS), field(cursor, ARRAYS)):
        array = array_at(cursor, number)
        to = field(plan, SLOTS + 2 * field(array, SLOT)) + start * field(array, ITEMSIZE)
        stream_bytes(to, _buffer(array), field(array, STEP))
    return True


@out_of_line
def _find_next_piece(plan: int, cursor: int) -> bool:
    """The largest in which each array has one pitch, or the next along a band."""
    start, width, height = field(cursor, START), field(cursor, WIDTH), field(cursor, HEIGHT)
    columns, rows, span = field(plan, COLUMNS), field(plan, ROWS), field(plan, SPAN)
    if height:
        step = field(cursor, APART)
        run = width * height if step == width else width
        _prefetch_inputs(plan, cursor, start, run)
        for number in range(field(cursor, INPUTS), field(cursor, ARRAYS)):
            array = array_at(cursor, number)
            buffer, at = _buffer(array), start
            while field(array, ADDRESS) == _buffer(array) and at < start + step * height:
                _flush(plan, array, at, run, buffer)
                buffer, at = buffer + run * field(array, ITEMSIZE), at + max(run, step)
        start += width
        rest = step * div(start + step - 1, step) - start if step != width else 0
        if rest:
            fetch(plan, cursor, start, min(width, rest), height, step)
            return True
        start += step * (height - 1)
    left = field(cursor, END) - start
    if left <= 0:
        return False
    width, height = min(left, span), 1
    step = width
    if columns:
        row = div(start, columns)
        step = width = min(columns * (row + 1) - start, width)
        if start == columns * row and left >= columns:
            tallest = max(div(span, columns), field(plan, BAND), 1)
            height = min(tallest, div(left, columns), left_along(rows, row))
        if height > 1:
            step = width = columns
        if width * height > span:
            width = max(8, div(span, 8 * height) * 8)
    fetch(plan, cursor, start, width, height, step)
    put(cursor, STREAMS, not columns and _streams(plan, cursor, start, width))
    return True


@inlined
def flush_masked(
    plan: int,
    slot: int,
    dtype: Number,
    itemsize: int,
    start: int,
    count: int,
    buffer: int,
    mask: int,
) -> None:
    """Store the elements whose byte in `mask` is set."""
    if not scatter(plan, slot, start, count, buffer, mask):
        base = field(plan, SLOTS + 2 * slot)
        if has_masked_stores():
            for i in range(count):
                value = load_input(buffer, i, dtype)
                if load_input(mask, i, np.bool_):
                    store_output(base, start + i, value, 0)
        else:
            for i in range(count):  # with no branch: the other elements go back into the buffer
                to = select(load(mask, i, np.bool_), base + start * itemsize, buffer)
                store(to, i, load(buffer, i, dtype))
                unroll_scalar()

"""How a CPU kernel gets a tile of each operand as dense memory, and puts results back."""

import numpy as np

from opskit.backends.cpu.simd import keep_apart
from opskit.backends.memory import (
    CACHE_LINE,
    call_address,
    copy_bytes,
    field,
    load_input,
    offset_of,
    store_output,
    stream_bytes,
)
from opskit.kernels.primitives import Number, div, inlined, out_of_line, select
from opskit.runtime.descriptor_fields import (
    COLUMNS,
    COPIED,
    DIRECT,
    ITEMSIZE,
    PITCH,
    ROWS,
    SLOTS,
    STREAMED,
    STRIDED_COPY,
)


@inlined
def _copy_tile(plan: int, arguments: tuple[int, ...]) -> int:
    return call_address(field(plan, STRIDED_COPY), arguments)


@inlined
def next_rows(plan: int, start: int, end: int) -> tuple[int, int]:
    """The width and height of the largest block from `start` in which each input has one pitch."""
    columns, rows = field(plan, COLUMNS), field(plan, ROWS)
    if columns == 0:
        return end - start, 1
    row = div(start, columns)
    width = min(columns * (row + 1), end) - start
    if width < columns:
        return width, 1
    return width, min(div(end - start, columns), rows * (div(row, rows) + 1) - row)


@out_of_line
def _fetch_strided(
    plan: int, slot: int, start: int, width: int, height: int, step: int, buffer: int
) -> tuple[int, int]:
    keep_apart()
    base, layout = field(plan, SLOTS + 2 * slot), plan + 8 * field(plan, SLOTS + 2 * slot + 1)
    if field(layout, PITCH) != COPIED:
        return base + offset_of(layout, start), field(layout, PITCH)
    size = width * field(layout, ITEMSIZE)
    if step == width:
        return _copy_tile(plan, (layout, base, start, width * height, buffer, 1, 0)), size
    for row in range(height):
        own = buffer + row * size
        found = _copy_tile(plan, (layout, base, start + row * step, width, own, 1, 0))
        if found != own:
            copy_bytes(own, found, size)
    return buffer, size


@inlined
def fetch_rows(
    plan: int, slot: int, itemsize: int, start: int, width: int, height: int, step: int, buffer: int
) -> tuple[int, int]:
    """The address of an input's block, and the bytes from row to row. Those are `step` indices."""
    if field(plan, SLOTS + 2 * slot + 1) < SLOTS:
        return field(plan, SLOTS + 2 * slot) + start * itemsize, step * itemsize
    return _fetch_strided(plan, slot, start, width, height, step, buffer)


@inlined
def reserve(plan: int, slot: int, itemsize: int, start: int, buffer: int) -> int:
    """The address at which to compute an output's tile."""
    base, mode = field(plan, SLOTS + 2 * slot), field(plan, SLOTS + 2 * slot + 1)
    return select(mode == DIRECT, base + start * itemsize, buffer)


@inlined
def flush(plan: int, slot: int, itemsize: int, start: int, count: int, buffer: int) -> None:
    if field(plan, SLOTS + 2 * slot + 1) != DIRECT:
        _flush_buffer(plan, slot, itemsize, start, count, buffer)


@out_of_line
def _flush_buffer(plan: int, slot: int, itemsize: int, start: int, count: int, buffer: int) -> None:
    keep_apart()
    base, mode = field(plan, SLOTS + 2 * slot), field(plan, SLOTS + 2 * slot + 1)
    to, size = base + start * itemsize, count * itemsize
    if mode == STREAMED and (to | size) & 15 == 0 and size >= CACHE_LINE:
        stream_bytes(to, buffer, size)
    elif mode >= SLOTS:
        _copy_tile(plan, (plan + 8 * mode, base, start, count, buffer, 0, 0))
    else:
        copy_bytes(to, buffer, size)


@inlined
def flush_masked(
    plan: int, slot: int, dtype: Number, start: int, count: int, buffer: int, mask: int
) -> None:
    """`flush` for the elements whose byte in `mask` is set."""
    base, mode = field(plan, SLOTS + 2 * slot), field(plan, SLOTS + 2 * slot + 1)
    if mode >= SLOTS:
        _copy_tile(plan, (plan + 8 * mode, base, start, count, buffer, 0, mask))
    else:
        for i in range(count):
            value = load_input(buffer, i, dtype)
            if load_input(mask, i, np.bool_):
                store_output(base, start + i, value, 0)

"""Gathers the tiles of a transposed input, as in `a + b.T`.

A row of the loop has one element in each of that input's cache lines. So the loop goes along a band
of rows, tile by tile, and each tile is turned over in squares that fit vector registers.
"""

import math
from collections.abc import MutableSequence

import numpy as np

from opskit.backends.cpu.machine import prefetch
from opskit.backends.cpu.pieces import longest_piece, tile_size
from opskit.backends.memory import CACHE_LINE, field, load, offset_of, store
from opskit.internals.numba_internals import ir, types
from opskit.ir.graph import Graph
from opskit.kernels.primitives import Emitter, IrValue, Number, bookkeeping, inlined, primitive
from opskit.runtime.descriptor_fields import (
    AXES,
    BAND,
    COLUMNS,
    COPIED,
    ITEMSIZE,
    PITCH,
    RANK,
    ROWS,
    SLOTS,
    SPAN,
    SWAP,
    TRANSPOSED,
)

VECTOR = 32  # bytes in a side of a square
AHEAD = 32  # columns that are prefetched, which spares a quarter beyond the cache
# Both sides of a large tile are long enough for the processor to prefetch, which spares a third.
TILE_BYTES, MAX_LINES = 112 * 1024, 4
MIN_ELEMENTS = 2**15  # which repay compiling `transpose_tile`
MIN_SIDE, MIN_PLANE = 8, 512  # no tile has more than one plane


def plan_bands(fields: MutableSequence[int], graph: Graph, size: int) -> None:
    """Mark the inputs that are transposed, among the layouts of a descriptor."""
    modes = {slot: fields[SLOTS + 2 * slot + 1] for slot in graph.loads | graph.outputs}
    layouts = {slot: at for slot, at in modes.items() if at >= SLOTS and size >= MIN_ELEMENTS}
    if any(fields[at + SWAP] for slot, at in layouts.items() if slot in graph.outputs):
        return  # swapping one row of its tile would run over into the next
    for slot, at in layouts.items():
        is_copied = slot not in graph.outputs and fields[at + PITCH] == COPIED
        if not is_copied or fields[at + SWAP] or fields[at + RANK] < 2:
            continue
        itemsize, (columns, stride, rows, step) = (
            fields[at + ITEMSIZE],
            fields[at + AXES : at + AXES + 4],
        )
        is_transposed = step == itemsize in (4, 8) and abs(stride) >= CACHE_LINE
        is_large = min(columns, rows) >= MIN_SIDE and columns * rows >= MIN_PLANE
        if is_transposed and is_large and fields[COLUMNS] in (0, columns):
            fields[at + PITCH], fields[BAND] = TRANSPOSED, max(fields[BAND], CACHE_LINE // itemsize)
            fields[COLUMNS], fields[ROWS] = columns, math.gcd(fields[ROWS], rows)
    for at in layouts.values() if fields[BAND] else ():
        if fields[at + RANK] == 1 and fields[at + PITCH] < COPIED:
            fields[at + PITCH] = fields[COLUMNS] * fields[at + AXES + 1]


def enlarge_tiles(fields: MutableSequence[int], graph: Graph, width: int, share: int) -> int:
    """Where buffers may have any size. Returns the elements of a tile.

    An element takes `width` bytes in the buffers. No band grows beyond `share` elements.
    """
    tile, band = tile_size(graph), fields[BAND] * fields[COLUMNS]
    fields[SPAN] = span = max(tile, min(longest_piece(graph), TILE_BYTES // width))
    fields[BAND] *= max(1, min(MAX_LINES, span // tile, share // band))
    return span


def _of_squares(to: object, pitch: object, source: object, stride: object, dtype: object) -> object:
    return types.void(*[types.int64] * 4, dtype)


@primitive(_of_squares)
def _turn_square(
    e: Emitter, to: Number, pitch: Number, source: Number, stride: Number, dtype: Number
) -> None:
    """Each round swaps the blocks beside the diagonals of squares twice as large."""
    b, element = e.builder, e.context.get_data_type(e.types[4].instance_type)
    side = 8 * VECTOR // element.width

    def row(address: IrValue, step: IrValue, at: int) -> IrValue:
        place = b.add(address, b.mul(step, e.i64(at)))
        return b.inttoptr(place, ir.VectorType(element, side).as_pointer())

    rows = [b.load(row(source, stride, at), align=1) for at in range(side)]
    for bit in (1 << k for k in range(side.bit_length() - 1)):
        orders = (
            [side + k - bit if k & bit else k for k in range(side)],
            [side + k if k & bit else k + bit for k in range(side)],
        )
        low, high = map(ir.VectorType(e.i32, side), orders)
        rows = [
            b.shuffle_vector(rows[at & ~bit], rows[at | bit], high if at & bit else low)
            for at in range(side)
        ]
    for at, each in enumerate(rows):
        b.store(each, row(to, pitch, at), align=1)


@inlined
def _transpose(
    dtype: Number, size: int, to: int, source: int, stride: int, width: int, height: int
) -> None:
    """The last square of each side overlaps the one before."""
    side, pitch = VECTOR // size, width * size
    if min(width, height) < side:
        for column in range(width):
            for row in range(height):
                store(to + row * pitch, column, load(source + column * stride, row, dtype))
        return
    for left in range(0, width, side):
        for column in range(left + AHEAD, left + AHEAD + side):
            for line in range(0, height * size + CACHE_LINE - 1, CACHE_LINE):
                prefetch(source + column * stride + min(line, height * size - 1))
        for top in range(0, height, side):
            column, row = min(left, width - side), min(top, height - side)
            here, there = to + row * pitch + column * size, source + column * stride + row * size
            _turn_square(here, pitch, there, stride, dtype)


@bookkeeping
def transpose_tile(layout: int, base: int, start: int, width: int, height: int, buffer: int) -> int:
    """Into `buffer`, whose address it returns."""
    source, stride = base + offset_of(layout, start), field(layout, AXES + 1)
    if field(layout, ITEMSIZE) == 8:
        _transpose(np.uint64, 8, buffer, source, stride, width, height)
    else:
        _transpose(np.uint32, 4, buffer, source, stride, width, height)
    return buffer

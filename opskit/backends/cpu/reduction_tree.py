"""The CPU's walk over a reduction's tree, eight rows at a time.

So many streams keep the memory busy, where two reach half its speed. A unit of work is a run of
one tree's rows, a strip of them if they are longer than a buffer, or several small trees side by
side. Its partial results wait in a stack of buffers like the digits of an octal counter. Terms that
cannot be merged where they lie are first computed or gathered onto a stage of eight tiles,
unless they are a short formula, which is merged straight from the registers.

The walk is compiled once. It calls what is particular to a reduction by address: the functions of
reduction_codegen.py. A merge combines eight blocks of `height` by `width` elements, whose addresses
stand in a table; `down` and `across` are their strides in bytes.
"""

import numpy as np

from opskit.backends.cpu.machine import merge_errors, prefetch
from opskit.backends.cpu.tiles import fetch
from opskit.backends.memory import CACHE_LINE, call_address, copy_bytes, field, store
from opskit.kernels.primitives import div, inlined, out_of_line, select
from opskit.runtime.descriptor_fields import SLOTS

FAN, LEVELS = 8, 3
LONGEST_RUN = FAN**LEVELS
HALVING = (0, 4, 2, 6, 1, 5, 3, 7)  # eighths in this order pair up as three halvings pair them
NARROW = 8  # a block with fewer columns is merged column by column
RESTED = 15  # merges that are staged after one whose terms were not all finite

# The stack has eight buffers for each level but the root's, and four more to fold lanes into.
BUFFERS = FAN * (LEVELS - 1) + 1 + 4

# The table's fields: each block's address, and all ones if it has strides. Then the walk's state.
MOVING = FAN
STAGE, ERRORS, TILES, CLEAN, REST, TABLE_FIELDS = range(2 * FAN, 2 * FAN + 6)

# A merge's fields: its address for a known step, and if not 0 for any; the bytes of what it reads;
# and the address of neutral values, which stand for a block that is missing.
DENSE, STRIDED, ITEMSIZE, ABSENT, MERGE_FIELDS = range(5)

# The fields that end the descriptor. First the reduction's:
MERGE_TERMS, MERGE = 0, MERGE_FIELDS
TERMS = 8  # the address of what computes them, or 0 if they are the elements of this slot:
SLOT = 9
FINISH = 10  # an address
STEPS, PARTS, TILE = range(11, 14)  # counts
STAGE_SIZE, BUFFER_SIZE, PLANE_SIZE = range(14, 17)  # each part has a plane: a stage and a stack
# Then the pass's:
OUTER, LENGTH, INNER, LANES, ROWS = range(17, 22)  # the extents
HALVES = 22  # whether the rows are really the eighths of one
TREES, STRIP, RUN = range(23, 26)  # a unit's outer indices, inner ones and rows, at most
STRIPS, RUNS = 26, 27
BATCH = 28  # the rows that are staged at once, or 0 if the terms are read in the array
OUTER_STEP, LANE_STEP, INNER_STEP = range(29, 32)  # of the terms, in bytes
AHEAD = 32  # if not 0, from terms in a large array to the next merge's: bytes, or staged elements
UNSTAGED = 33  # if not 0, the address of what computes eight rows of terms as it merges them
SOURCE = 34  # if not 0, an earlier pass's results, part after part, which stand for the terms
TARGET = 35  # if not 0, where to leave this pass's
FIRST_UNIT = 36  # not 0 where the units are launched a few at a time
FIELDS = 37

# Height, down, width, across, and the elements from one row of the result to the next.
Block = tuple[int, int, int, int, int]


@inlined
def _prefetch_bytes(start: int, size: int) -> None:
    for line in range(start, start + size, CACHE_LINE):
        prefetch(line)


@inlined
def prefetch_row(table: int, k: int, offset: int, size: int) -> None:
    """A negative `size` is that of a reversed row."""
    if field(table, MOVING + k):
        _prefetch_bytes(field(table, k) + offset + min(size, 0), max(size, -size))


@inlined
def prefetch_tile(plan: int, slot: int, itemsize: int, start: int, count: int) -> None:
    if field(plan, SLOTS + 2 * slot + 1) < SLOTS:
        _prefetch_bytes(field(plan, SLOTS + 2 * slot) + start * itemsize, count * itemsize)


@inlined
def prefetch_column(start: int, count: int, step: int) -> None:
    if step >= CACHE_LINE:
        for i in range(count):
            prefetch(start + i * step)


@inlined
def element_of(table: int, k: int, offset: int) -> int:
    """Where block `k` of unstaged terms starts. A missing one repeats the first, if any."""
    first = select(field(table, MOVING) != 0, field(table, 0), 0)
    return offset + select(field(table, MOVING + k) != 0, field(table, k), first)


@out_of_line
def _choose(merge: int, table: int, first: int, apart: int, count: int, halves: int) -> None:
    """List `count` blocks for the next merge."""
    for k in range(FAN):
        nth = select(halves != 0, HALVING[k], k)
        store(table, k, select(nth < count, first + nth * apart, field(merge, ABSENT)))
        store(table, MOVING + k, select(nth < count, -1, 0))


@out_of_line
def _merge(shape: int, merge: int, table: int, to: int, block: Block, ahead: int) -> None:
    height, down, width, across, pitch = block
    size = field(shape, MERGE + ITEMSIZE)
    is_known = (across == field(merge, ITEMSIZE)) | (field(merge, STRIDED) == 0)
    function = field(merge, select(is_known, DENSE, STRIDED))
    operands = table, to, pitch * size, size, height, down, width, across, ahead
    if width < min(NARROW, height) and field(merge, STRIDED):
        function = field(merge, STRIDED)
        operands = table, to, size, pitch * size, width, across, height, down, ahead
    merge_errors(field(table, ERRORS), field(shape, STEPS) - 1, call_address(function, operands))


@inlined
def _merge_terms(
    shape: int, table: int, to: int, terms: int, left: int, trees: int, columns: int
) -> None:
    """Eight rows, or what there is of them if fewer terms are `left` along the reduced axis."""
    merge, lanes, size = (
        shape + 8 * MERGE_TERMS,
        field(shape, LANES),
        field(shape, MERGE + ITEMSIZE),
    )
    step, across = field(shape, LANE_STEP), field(shape, INNER_STEP)
    full, ahead = div(left, lanes), select(field(shape, BATCH) != 0, 0, field(shape, AHEAD))
    cut = select(full < FAN, left - full * lanes, 0)  # the lanes before it have one row more
    for low, count, rows in ((0, cut, full + 1), (cut, lanes - cut, full)):
        if not count:
            continue
        _choose(merge, table, terms + low * step, lanes * step, rows, field(shape, HALVES))
        if lanes == 1 or step == columns * across:
            block = trees, field(shape, OUTER_STEP), count * columns, across, lanes * columns
        else:  # a gap follows each lane; the unit is then of one tree
            block = count, step, columns, across, columns
        _merge(shape, merge, table, to + low * columns * size, block, ahead)


@inlined
def _merge_unstaged(
    plan: int, shape: int, table: int, to: int, start: int, left: int, trees: int, columns: int
) -> bool:
    """`_merge_terms` from element `start`. False if they may flag errors, and must be staged."""
    if field(table, REST) or not field(shape, UNSTAGED):
        store(table, REST, max(0, field(table, REST) - 1))
        return False
    lanes, inner, size = field(shape, LANES), field(shape, INNER), field(shape, MERGE + ITEMSIZE)
    full, is_clean = div(left, lanes), True
    cut = select(full < FAN, left - full * lanes, 0)
    for low, count, rows in ((0, cut, full + 1), (cut, lanes - cut, full)):
        if count:
            _choose(shape, table, start + low * inner, lanes * inner, rows, field(shape, HALVES))
            results = plan, table, to + low * columns * size, lanes * columns * size
            block = trees, field(shape, LENGTH) * inner, count * columns, field(shape, AHEAD)
            is_clean &= call_address(field(shape, UNSTAGED), results + block) != 0
    store(table, REST, select(is_clean, 0, RESTED))
    return is_clean


@inlined
def _buffer(shape: int, table: int, number: int) -> int:
    return field(table, STAGE) + field(shape, STAGE_SIZE) + number * field(shape, BUFFER_SIZE)


@inlined
def _climb(shape: int, table: int, number: int, is_last: bool, width: int) -> int:
    """Merge each level that the lowest's buffer `number` completes. The last gives the root."""
    level, merge = 0, shape + 8 * MERGE
    while select(is_last, number > 0, number % FAN == FAN - 1):
        first = _buffer(shape, table, level)
        _choose(merge, table, first, field(shape, BUFFER_SIZE), number % FAN + 1, 0)
        level, number = level + FAN, number // FAN
        to = _buffer(shape, table, level + number % FAN)
        _merge(shape, merge, table, to, (1, 0, width, field(merge, ITEMSIZE), width), 0)
    return _buffer(shape, table, level)


@inlined
def _fold(shape: int, table: int, row: int, trees: int, columns: int) -> int:
    lanes, merge, size = field(shape, LANES), shape + 8 * MERGE, field(shape, MERGE + ITEMSIZE)
    while lanes > 1:
        down, shares, lanes = lanes * columns * size, min(lanes, FAN), max(lanes // FAN, 1)
        width = lanes * columns
        _choose(merge, table, row, width * size, shares, 1)
        row += field(shape, BUFFER_SIZE)
        _merge(shape, merge, table, row, (trees, down, width, size, width), 0)
    return row


@inlined
def _stage_tile(plan: int, shape: int, table: int, start: int, count: int, place: int) -> None:
    size = field(shape, MERGE_TERMS + ITEMSIZE)
    if field(shape, SOURCE):
        total = field(shape, OUTER) * field(shape, LENGTH) * field(shape, INNER)
        for part in range(field(shape, PARTS)):
            there = field(shape, SOURCE) + (part * total + start) * size
            copy_bytes(place + part * field(shape, PLANE_SIZE), there, count * size)
    elif field(shape, TERMS):
        tile = plan, start, count, place, field(shape, AHEAD)
        state = field(table, ERRORS), field(table, TILES), field(table, CLEAN)
        store(table, CLEAN, call_address(field(shape, TERMS), tile + state))
        store(table, TILES, field(table, TILES) + 1)
    else:
        there = fetch(plan, field(shape, SLOT), size, start, count, place)
        if there != place:
            copy_bytes(place, there, count * size)


@inlined
def _stage(plan: int, shape: int, table: int, start: int, end: int, columns: int) -> None:
    """A tile is a strip of a row, or else the terms follow one another."""
    place, most = field(table, STAGE), field(shape, TILE)
    advance, width = (field(shape, INNER), columns) if field(shape, STRIPS) > 1 else (most, most)
    for first in range(start, end, advance):
        _stage_tile(plan, shape, table, first, min(width, end - first), place)
        place += most * field(shape, MERGE_TERMS + ITEMSIZE)


@inlined
def _leave(shape: int, root: int, row: int, column: int, count: int) -> None:
    size, pitch = field(shape, MERGE + ITEMSIZE), field(shape, LANES) * field(shape, INNER)
    for part in range(field(shape, PARTS)):
        at = (part * field(shape, OUTER) * field(shape, RUNS) + row) * pitch + column
        here = root + part * field(shape, PLANE_SIZE)
        copy_bytes(field(shape, TARGET) + at * size, here, count * size)


@inlined
def set_up(shape: int, table: int, planes: int, errors: int) -> None:
    store(table, STAGE, planes)
    store(table, ERRORS, errors)
    store(table, TILES, np.int64(0))
    store(table, CLEAN, np.int64(1))
    store(table, REST, np.int64(0))


@inlined
def walk(plan: int, shape: int, table: int, unit: int) -> None:
    """Reduce one unit, and finish its results unless another pass follows."""
    length, inner, lanes = field(shape, LENGTH), field(shape, INNER), field(shape, LANES)
    run, strip = divmod(unit, field(shape, STRIPS))
    group, nth = divmod(run, field(shape, RUNS))
    outer, first = group * field(shape, TREES), nth * field(shape, RUN)
    trees = min(field(shape, TREES), field(shape, OUTER) - outer)
    rows = min(field(shape, RUN), field(shape, ROWS) - first)
    column = strip * field(shape, STRIP)
    columns = min(field(shape, STRIP), inner - column)

    batch, step, root = field(shape, BATCH), lanes * field(shape, LANE_STEP), 0
    terms = field(plan, SLOTS + 2 * field(shape, SLOT)) + outer * field(shape, OUTER_STEP)
    terms += first * step + column * field(shape, INNER_STEP)
    for row in range(0, rows, FAN):
        done, number = (first + row) * lanes, row // FAN
        start, to = (outer * length + done) * inner, _buffer(shape, table, number % FAN)
        left = length - done
        if not _merge_unstaged(plan, shape, table, to, start + column, left, trees, columns):
            if batch and row % batch == 0:
                end = min(start + trees * batch * lanes * inner, (outer + trees) * length * inner)
                _stage(plan, shape, table, start + column, end, columns)
                terms = field(table, STAGE)
            _merge_terms(shape, table, to, terms, left, trees, columns)
        root = _climb(shape, table, number, row + FAN >= rows, trees * lanes * columns)
        terms += FAN * step

    if field(shape, TARGET):
        _leave(shape, root, run, column, lanes * columns)
    else:
        root = _fold(shape, table, root, trees, columns)
        results = plan, root, outer * inner + column, trees * columns
        met = call_address(field(shape, FINISH), results)
        merge_errors(field(table, ERRORS), field(shape, STEPS) - 1, met)

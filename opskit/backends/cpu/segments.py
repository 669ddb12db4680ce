"""A reduction's pieces on the CPU, whose rows are cut into segments in which no input has a gap.

In `(w[:, None] * x).sum(axis=0)` each row of `x` is a segment, so `w` is not repeated in memory.
"""

from opskit.backends.cpu import tiles
from opskit.backends.cpu.reduction_units import EVEN, MAX_HEIGHT
from opskit.backends.cpu.tiles import ADDRESS, GAP, INPUTS, ITEMSIZE, SLOT, STEP, WIDTH
from opskit.backends.memory import field, left_along, offset_of, put
from opskit.kernels.primitives import apart, bookkeeping, div, inlined
from opskit.runtime.descriptor import MAX_EXTENT
from opskit.runtime.descriptor_fields import COLUMNS, COPIED, PITCH, ROWS, SLOTS, SPAN


@inlined
def height_at(plan: int, cut: int, corner: int, width: int, pitch: int, left: int) -> int:
    """The rows that pieces take together from index `corner` on, where `left` terms are wanted."""
    height, room = field(cut, MAX_HEIGHT), min(left, field(plan, SPAN))
    if height * width > room:
        height = div(room, width)
    if field(cut, EVEN) < MAX_EXTENT:
        height = min(height, div(left_along(field(cut, EVEN), corner) + pitch - width, pitch))
    return max(1, height)


@apart
@bookkeeping
def next_rows(plan: int, cursor: int, start: int, room: int, height: int, pitch: int) -> int:
    """Move to a piece at index `start`, of up to `room` columns. Returns its segments."""
    columns, count, segments = field(plan, COLUMNS), min(room, field(plan, SPAN)), 1
    if columns:
        row = div(start, columns)
        if start == columns * row and count >= columns:
            segments = min(div(count, columns), left_along(field(plan, ROWS), row))
        count = min(count, columns * (row + 1) - start)
    width = segments * count
    tiles.fetch(plan, cursor, start, width, height, pitch if height > 1 else width)
    put(cursor, WIDTH, count)
    for number in range(field(cursor, INPUTS)):
        array = tiles.array_at(cursor, number)
        slot, gap = SLOTS + 2 * field(array, SLOT), count * field(array, ITEMSIZE)
        mode = field(plan, slot + 1)
        if mode >= SLOTS and field(plan, mode + PITCH) < COPIED:  # `fetch` has stepped by segments
            gap = field(array, STEP) if segments > 1 else gap
            if height > 1:
                below = field(plan, slot) + offset_of(plan + 8 * mode, start + pitch)
                put(array, STEP, below - field(array, ADDRESS))
        put(array, GAP, gap)
    return segments

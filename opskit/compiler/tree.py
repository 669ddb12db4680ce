"""The CPU's walk over a reduction's tree, a row at a time.

Rows are merged eight at once: so many streams keep the memory busy, where two reach half its speed.
A unit of work is a run of rows, or a strip of them if they are longer than a buffer. Its partial
results wait in a stack of buffers like the digits of an octal counter, and a table lists where.

`merge(to, rows, skips, count)` combines the eight rows whose addresses stand at `rows`, each from
the element whose number stands at `skips`, and returns its faults.
"""

import numpy as np

from opskit.compiler.memory import store, word
from opskit.kernels.primitives import Function, Number, div, inlined, select

FAN, LEVELS = 8, 3
LONGEST_RUN = FAN**LEVELS
# The stack: each level's buffers, the root's, one to fold lanes into, and one of neutral values.
ROOT, SPARE, NEUTRAL, BUFFERS = range(FAN * LEVELS, FAN * LEVELS + 4)
# The table: each level's addresses, the root's, and then the skips.
SKIPS = FAN * (LEVELS + 1)
TABLE_WORDS = SKIPS + FAN
HALVING = (0, 4, 2, 6, 1, 5, 3, 7)  # eighths in this order pair up as three halvings pair them

# The words that end the descriptor.
SPAN = 0  # terms for each index of the outer axis
INNER = 1  # results for each
LANES = 2
STRIPS = 3  # in a row
ROWS = 4
RUN = 5  # rows in a unit
RUNS = 6
SOURCE = 7  # if not 0, the address of an earlier pass's buffers, which stand for the rows
TARGET = 8  # if not 0, where to leave each unit's buffer unfinished
WORDS = 9


@inlined
def locate(shape: int, unit: int) -> tuple[int, int, int, int]:
    """A unit's index on the outer axis, its strip, its first row and its number of rows."""
    rest = div(unit, word(shape, STRIPS))
    outer = div(rest, word(shape, RUNS))
    first = (rest - outer * word(shape, RUNS)) * word(shape, RUN)
    rows = min(word(shape, RUN), word(shape, ROWS) - first)
    return outer, unit - rest * word(shape, STRIPS), first, rows


@inlined
def pad(buffer: int, count: int, width: int, neutral: Number) -> None:
    for i in range(count, width):
        store(buffer, i, neutral)


@inlined
def climb(
    merge: Function, stack: int, size: int, table: int, turn: int, last: bool, row: int, width: int
) -> tuple[int, Number]:
    """Enter row number `turn`, and merge each level that it completes. The last gives the root."""
    faults, level = np.uint8(0), 0
    while True:
        digit = turn & (FAN - 1)
        store(table, level + digit, row)
        if select(last, turn == 0, digit < FAN - 1):
            return row, faults
        turn >>= 3
        if digit:
            for k in range(FAN):
                store(table, SKIPS + k, 0)
                if k > digit:
                    store(table, level + k, stack + NEUTRAL * size)
            row = stack + (level + FAN + (turn & (FAN - 1))) * size
            faults = np.uint8(faults | merge(row, table + 8 * level, table + 8 * SKIPS, width))
        level += FAN


@inlined
def fold(
    merge: Function, stack: int, size: int, table: int, row: int, lanes: int, inner: int
) -> tuple[int, Number]:
    """Merge the lanes until one is left."""
    faults = np.uint8(0)
    while lanes > 1:
        shares, lanes = min(lanes, FAN), max(lanes >> 3, 1)
        for k in range(FAN):
            store(table, k, select(HALVING[k] < shares, row, stack + NEUTRAL * size))
            store(table, SKIPS + k, select(HALVING[k] < shares, HALVING[k] * lanes * inner, 0))
        row = stack + select(row == stack + SPARE * size, ROOT, SPARE) * size
        faults = np.uint8(faults | merge(row, table, table + 8 * SKIPS, lanes * inner))
    return row, faults

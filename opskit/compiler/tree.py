"""The CPU's walk over a reduction's tree, a row at a time.

Rows are merged eight at once: so many streams keep the memory busy, where two reach half its speed.
A unit of work is a run of rows, or a strip of them if they are longer than a buffer. Its partial
results wait in a stack of buffers like the digits of an octal counter, and a table lists where.

`walk` is compiled once and called by address, and so is each operator's merge, whatever graph
gives the terms. A merge takes `(to, rows, skips, start, end)`: it combines those elements of the
eight rows whose addresses stand at `rows`, counting in each from the number that stands at
`skips`, and returns its faults.
"""

from llvmlite import ir
from numba import types

from opskit.compiler.memory import ADDRESS, CACHE_LINE, call_address, store, word
from opskit.kernels.primitives import BYTE, WORD, Emitter, Number, div, inlined, primitive, select

FAN, LEVELS = 8, 3
LONGEST_RUN = FAN**LEVELS
HALVING = (0, 4, 2, 6, 1, 5, 3, 7)  # eighths in this order pair up as three halvings pair them
PREFETCHED = 512  # bytes of each row at a time

# The stack: each level's buffers, the root's, one to fold lanes into, and one of neutral values.
ROOT, SPARE, NEUTRAL, BUFFERS = range(FAN * LEVELS, FAN * LEVELS + 4)
# The table's words: each level's addresses and the root's, then the skips and these two.
SKIPS = FAN * (LEVELS + 1)
STACK, FAULTS, TABLE_WORDS = range(SKIPS + FAN, SKIPS + FAN + 3)

# The words that end the descriptor.
WALK, MERGE = 0, 1  # addresses
BUFFER, ITEMSIZE = 2, 3  # bytes
SPAN = 4  # terms for each index of the outer axis
INNER = 5  # results for each
LANES = 6
STRIPS = 7  # in a row
ROWS = 8
RUN = 9  # rows in a unit
RUNS = 10
AHEAD = 11  # if not 0, the bytes from a row in a large array to one that is merged soon
SOURCE = 12  # if not 0, the address of an earlier pass's buffers, which stand for the rows
TARGET = 13  # if not 0, where to leave each unit's buffer unfinished
WORDS = 14


@inlined
def locate(shape: int, unit: int) -> tuple[int, int, int, int]:
    """A unit's index on the outer axis, its strip, its first row and its number of rows."""
    if word(shape, STRIPS) == word(shape, RUNS) == 1:  # short rows cannot afford to divide
        return unit, 0, 0, word(shape, ROWS)
    rest = div(unit, word(shape, STRIPS))
    outer = div(rest, word(shape, RUNS))
    first = (rest - outer * word(shape, RUNS)) * word(shape, RUN)
    rows = min(word(shape, RUN), word(shape, ROWS) - first)
    return outer, unit - rest * word(shape, STRIPS), first, rows


@inlined
def pad(buffer: int, count: int, width: int, neutral: Number) -> None:
    for i in range(count, width):
        store(buffer, i, neutral)


@primitive(lambda address: types.void(ADDRESS))
def prefetch(e: Emitter, address: Number) -> None:
    """Ask for a line in the second-level cache. Any address will do."""
    line = e.builder.inttoptr(address, BYTE.as_pointer())
    e.call("llvm.prefetch.p0", ir.VoidType(), line, WORD(0), WORD(2), WORD(1))


@inlined
def _buffer(shape: int, table: int, number: int) -> int:
    return word(table, STACK) + number * word(shape, BUFFER)


@inlined
def _merge(shape: int, table: int, level: int, to: int, count: int, ahead: int) -> None:
    rows, skips, itemsize = table + 8 * level, table + 8 * SKIPS, word(shape, ITEMSIZE)
    start = 0
    while start < count:
        end = count
        if ahead:  # the processor's own prefetcher needs longer streams to reach its full speed
            end = min(start + div(PREFETCHED, itemsize), count)
            for k in range(FAN):
                later = word(rows, k) + ahead + itemsize * (word(skips, k) + start)
                for offset in range(0, itemsize * (end - start), CACHE_LINE):
                    prefetch(later + offset)
        met = call_address(word(shape, MERGE), (to, rows, skips, start, end, 0))
        store(table, FAULTS, word(table, FAULTS) | met)
        start = end


@inlined
def _climb(shape: int, table: int, turn: int, last: bool, row: int, width: int) -> int:
    level, ahead = 0, word(shape, AHEAD)
    while True:
        digit = turn & (FAN - 1)
        store(table, level + digit, row)
        if select(last, turn == 0, digit < FAN - 1):
            return row
        turn >>= 3
        if digit:
            for k in range(FAN):
                store(table, SKIPS + k, 0)
                if k > digit:
                    store(table, level + k, _buffer(shape, table, NEUTRAL))
            row = _buffer(shape, table, level + FAN + (turn & (FAN - 1)))
            _merge(shape, table, level, row, width, ahead)
        level, ahead = level + FAN, 0


@inlined
def _fold(shape: int, table: int, row: int, ahead: int) -> int:
    lanes, inner = word(shape, LANES), word(shape, INNER)
    while lanes > 1:
        shares, lanes = min(lanes, FAN), max(lanes >> 3, 1)
        for k in range(FAN):
            store(table, k, select(HALVING[k] < shares, row, _buffer(shape, table, NEUTRAL)))
            store(table, SKIPS + k, select(HALVING[k] < shares, HALVING[k] * lanes * inner, 0))
        row = _buffer(shape, table, select(row == _buffer(shape, table, SPARE), ROOT, SPARE))
        _merge(shape, table, 0, row, lanes * inner, ahead)
        ahead = 0
    return row


def walk(shape: int, table: int, turn: int, rows: int, row: int, width: int) -> int:
    """Enter a unit's row number `turn`, and merge each level that it completes.

    The last row gives the address of the root, its lanes merged unless another pass follows.
    """
    row = _climb(shape, table, turn, turn == rows - 1, row, width)
    if turn < rows - 1 or word(shape, TARGET):
        return row
    return _fold(shape, table, row, select(rows == 1, word(shape, AHEAD), 0))

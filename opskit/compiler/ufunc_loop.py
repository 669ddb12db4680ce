"""A loop with NumPy's calling convention that runs one of opskit's kernels, without the GIL.

One compiled function serves every ufunc: a record of int64 words tells it which kernel to run,
and a second record, shared by all, how to reach the threads and the C library.
"""

import numpy as np

from opskit.compiler.memory import call_address, load, scratch, store, word
from opskit.compiler.words import (
    AXES,
    BUFFERED,
    DIRECT,
    ITEMSIZE,
    MOVER,
    RANK,
    SHARE,
    SIZE,
    SLOTS,
    SWAP,
)
from opskit.kernels.faults import DIVIDE, NEGATIVE_POWER, ZERO_DIVISOR
from opskit.kernels.primitives import div, inlined, out_of_line, select

# A loop's record. LEAST is the fewest elements for the kernel, and GRAIN the fewest for a thread.
ORIGINAL, SERIAL, PARALLEL, INPUTS, OPERANDS, LEAST, GRAIN, TILE, INEXACT, IS_POWER = range(10)
ITEMSIZES = 10
# The shared record. TURN is the lock of a pool that one thread may use at a time, or 0.
LIMIT, GET_THREADS, SET_THREADS, TURN, ACQUIRE, RELEASE, GET_FLAGS, SET_FLAGS = range(8)
MOVER_ADDRESS, ITEM_NUMBERS, LOAD, QUOTIENTS = range(8, 12)

MOST_OPERANDS, MOST_THREADS = 4, 1024
LAYOUT_WORDS = AXES + 2
PLAN_WORDS = SLOTS + MOST_OPERANDS * (2 + LAYOUT_WORDS)
PLAN_BYTES = 8 * PLAN_WORDS


@inlined
def _put(address: int, index: int, value: int) -> None:
    store(address, index, np.int64(value))


@inlined
def _span(base: int, step: int, count: int, size: int) -> tuple[int, int]:
    reach = step * (count - 1)
    return base + select(reach < 0, reach, 0), base + select(reach < 0, 0, reach) + size


@out_of_line
def _depends_on_order(record: int, args: int, steps: int, count: int) -> bool:
    """Whether an element may read what another wrote, as in `reduce` and `accumulate`."""
    for out in range(word(record, INPUTS), word(record, OPERANDS)):
        base, step, size = word(args, out), word(steps, out), word(record, ITEMSIZES + out)
        if count > 1 and abs(step) < size:
            return True
        low, high = _span(base, step, count, size)
        for other in range(out):
            its_size, gap = word(record, ITEMSIZES + other), abs(word(args, other) - base)
            its_low, its_high = _span(word(args, other), word(steps, other), count, its_size)
            in_step = word(steps, other) == step and its_size == size
            # In place, or interleaved as the columns of a table are.
            harmless = in_step and (gap == 0 or size <= gap <= abs(step) - size)
            if count > 1 and low < its_high and its_low < high and not harmless:
                return True
    return False


@out_of_line
def _has_shortcut(record: int, args: int, steps: int) -> bool:
    """`power` by a scalar 2, 0.5 or -1 is to give NumPy's bits."""
    if not (word(record, IS_POWER) and word(record, INEXACT)) or word(steps, 1) != 0:
        return False
    if word(record, ITEMSIZES) == 8:
        exponent = load(word(args, 1), 0, np.float64)
    elif word(record, ITEMSIZES) == 4:
        exponent = load(word(args, 1), 0, np.float32)
    else:
        return False
    return exponent == 2 or exponent == 0.5 or exponent == -1


@out_of_line
def _describe(plan: int, record: int, args: int, steps: int, first: int, count: int) -> None:
    _put(plan, SIZE, count)
    for slot in range(word(record, OPERANDS)):
        size, step = word(record, ITEMSIZES + slot), word(steps, slot)
        # A single element may lie on any part of an input.
        mode = select(count == 1, BUFFERED, DIRECT)
        for other in range(word(record, OPERANDS)):
            mode = select((other != slot) & (word(args, other) == word(args, slot)), BUFFERED, mode)
        if step != size and count > 1:
            mode = SLOTS + 2 * MOST_OPERANDS + LAYOUT_WORDS * slot
            _put(plan, mode + ITEMSIZE, size)
            _put(plan, mode + SWAP, 0)
            _put(plan, mode + RANK, 1)
            _put(plan, mode + AXES, count)
            _put(plan, mode + AXES + 1, step)
        _put(plan, SLOTS + 2 * slot, word(args, slot) + first * step)
        _put(plan, SLOTS + 2 * slot + 1, mode)


@out_of_line
def _launch(plan: int, record: int, shared: int) -> int:
    """Run the kernel's gufunc; return its fault bits."""
    count, tile, turn = word(plan, SIZE), word(record, TILE), word(shared, TURN)
    threads = available = 1
    if count >= 2 * word(record, GRAIN) and word(shared, LIMIT) > 1:
        available = int(np.int32(call_address(word(shared, GET_THREADS), (0,))))
        threads = min(available, word(shared, LIMIT), div(count, word(record, GRAIN)))
    if threads > 1 and turn and not np.int32(call_address(word(shared, ACQUIRE), (turn, 0))):
        threads = 1
    _put(plan, SHARE, div(count + tile * threads - 1, tile * threads))
    _put(plan, MOVER, word(shared, MOVER_ADDRESS))
    frame, faults = scratch(72), scratch(MOST_THREADS)
    for at, value in enumerate(
        (word(shared, ITEM_NUMBERS), plan, faults, threads, PLAN_WORDS, 8, 0, 1, 8)
    ):
        _put(frame, at, value)
    for item in range(threads):
        store(faults, item, np.uint8(0))
    if threads == 1:
        call_address(word(record, SERIAL), (frame, frame + 24, frame + 40, 0))
    else:
        call_address(word(shared, SET_THREADS), (threads,))
        call_address(word(record, PARALLEL), (frame, frame + 24, frame + 40, 0))
        call_address(word(shared, SET_THREADS), (available,))
        if turn:
            call_address(word(shared, RELEASE), (turn,))
    bits = 0
    for item in range(threads):
        bits |= load(faults, item, np.uint8)
    return bits


@out_of_line
def _signal(bits: int, record: int, shared: int, data: int) -> None:
    """Leave the faults where NumPy looks for them."""
    spare = scratch(128)
    bits |= select(bits & ZERO_DIVISOR != 0, DIVIDE, 0)
    for kind in range(4):  # a division that raises this flag, or one that raises none
        at = QUOTIENTS + 4 * kind + 2 * (bits >> kind & 1)
        store(spare, kind, load(shared, at, np.float64) / load(shared, at + 1, np.float64))
    call_address(word(shared, GET_FLAGS), (spare + 32,))  # or the divisions would be dead code
    if bits & NEGATIVE_POWER:  # NumPy's loop raises the exception, for (-1) ** -1
        for at, value in enumerate((spare + 56, spare + 56, spare + 64, 1, 0, 0, 0, -1)):
            _put(spare, at, value)
        call_address(word(record, ORIGINAL), (spare, spare + 24, spare + 32, data))


def run_loop(args: int, extents: int, steps: int, data: int, record: int, shared: int) -> int:
    count = word(extents, 0)
    ours = count >= word(record, LEAST) and not _has_shortcut(record, args, steps)
    in_order = ours and _depends_on_order(record, args, steps, count)
    if not ours or (in_order and not word(record, INEXACT)):
        return call_address(word(record, ORIGINAL), (args, extents, steps, data))
    plan, flags, bits = scratch(PLAN_BYTES), scratch(64), 0
    call_address(word(shared, GET_FLAGS), (flags,))
    while not word(record, SERIAL):  # loading every kernel on entry would take a third of a second
        call_address(word(shared, LOAD), (record,))
    length = select(in_order, 1, count)
    for first in range(0, count, length):
        _describe(plan, record, args, steps, first, length)
        bits |= _launch(plan, record, shared)
    call_address(word(shared, SET_FLAGS), (flags,))  # the quick pass raises flags of no meaning
    if bits:
        _signal(bits, record, shared, data)
    return 0

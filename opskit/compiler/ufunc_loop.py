"""A loop with NumPy's calling convention that runs one of opskit's kernels, without the GIL.

One compiled function serves every ufunc: a record of int64 words tells it which kernel to run,
and a second record, shared by all, how to reach the pool and the C library.
"""

import numpy as np

from opskit.compiler.launch import KERNEL_WORDS, PLAN_BYTES, SERIAL, launch, put
from opskit.compiler.memory import call_address, load, scratch, store, word
from opskit.compiler.words import AXES, BUFFERED, DIRECT, ITEMSIZE, MOVER, RANK, SIZE, SLOTS, SWAP
from opskit.kernels.faults import DIVIDE, NEGATIVE_POWER, ZERO_DIVISOR
from opskit.kernels.primitives import inlined, out_of_line, select

# After a kernel's record. LEAST is the fewest elements for the kernel.
ORIGINAL, INPUTS, OPERANDS, LEAST, INEXACT, IS_POWER = range(KERNEL_WORDS, KERNEL_WORDS + 6)
ITEMSIZES = IS_POWER + 1
# The shared record.
POOL, LIMIT, GET_FLAGS, SET_FLAGS, MOVER_ADDRESS, LOAD, QUOTIENTS = range(7)

MOST_OPERANDS, LAYOUT_WORDS = 4, AXES + 2
LOAD_ATTEMPTS = 3  # a signal's handler may cut one short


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
    put(plan, SIZE, count)
    for slot in range(word(record, OPERANDS)):
        size, step = word(record, ITEMSIZES + slot), word(steps, slot)
        # A single element may lie on any part of an input.
        mode = select(count == 1, BUFFERED, DIRECT)
        for other in range(word(record, OPERANDS)):
            mode = select((other != slot) & (word(args, other) == word(args, slot)), BUFFERED, mode)
        if step != size and count > 1:
            mode = SLOTS + 2 * MOST_OPERANDS + LAYOUT_WORDS * slot
            put(plan, mode + ITEMSIZE, size)
            put(plan, mode + SWAP, 0)
            put(plan, mode + RANK, 1)
            put(plan, mode + AXES, count)
            put(plan, mode + AXES + 1, step)
        put(plan, SLOTS + 2 * slot, word(args, slot) + first * step)
        put(plan, SLOTS + 2 * slot + 1, mode)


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
            put(spare, at, value)
        call_address(word(record, ORIGINAL), (spare, spare + 24, spare + 32, data))


def run_loop(args: int, extents: int, steps: int, data: int, record: int, shared: int) -> int:
    count = word(extents, 0)
    ours = count >= word(record, LEAST) and not _has_shortcut(record, args, steps)
    in_order = ours and _depends_on_order(record, args, steps, count)
    if not ours or (in_order and not word(record, INEXACT)):
        return call_address(word(record, ORIGINAL), (args, extents, steps, data))
    plan, flags, bits = scratch(PLAN_BYTES), scratch(64), 0
    call_address(word(shared, GET_FLAGS), (flags,))
    for _ in range(LOAD_ATTEMPTS):  # loading every kernel on entry would take a third of a second
        if not word(record, SERIAL):
            call_address(word(shared, LOAD), (record,))
    if not word(record, SERIAL):  # Python cannot run, as at its recursion limit
        call_address(word(shared, SET_FLAGS), (flags,))
        return call_address(word(record, ORIGINAL), (args, extents, steps, data))
    put(plan, MOVER, word(shared, MOVER_ADDRESS))
    length = select(in_order, 1, count)
    for first in range(0, count, length):
        _describe(plan, record, args, steps, first, length)
        bits |= launch(plan, record, word(shared, POOL), word(shared, LIMIT))
    call_address(word(shared, SET_FLAGS), (flags,))  # the quick pass raises flags of no meaning
    if bits:
        _signal(bits, record, shared, data)
    return 0

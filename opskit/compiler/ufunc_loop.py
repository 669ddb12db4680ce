"""A loop with NumPy's calling convention that runs one of opskit's kernels, without the GIL.

One compiled function serves every ufunc: a record of int64 words tells it which kernel to run,
and a second record, shared by all, how to reach the pool and the C library. A long call that no
kernel would speed up is split among the threads, each of which runs NumPy's own loop.
"""

import numpy as np

from opskit.compiler.launch import GRAIN, KERNEL_WORDS, PLAN_BYTES, SERIAL, launch, put
from opskit.compiler.memory import address_of, call_address, load, scratch, store, word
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
from opskit.kernels.primitives import inlined, out_of_line, select

# After a kernel's record. LEAST is the fewest elements for the kernel.
ORIGINAL, INPUTS, OPERANDS, LEAST, INEXACT, SHORTCUT = range(KERNEL_WORDS, KERNEL_WORDS + 6)
ITEMSIZES = SHORTCUT + 1
# The shared record, after that of `run_part` as a kernel.
POOL, LIMIT, GET_FLAGS, SET_FLAGS, TAKE_FAULTS = range(KERNEL_WORDS, KERNEL_WORDS + 5)
MOVER_ADDRESS, LOAD, QUOTIENTS = range(TAKE_FAULTS + 1, TAKE_FAULTS + 4)
# The descriptor of `run_part`, after its header.
ARGS, STEPS, DATA, RECORD, FAULTS_OF_THREAD = range(SLOTS, SLOTS + 5)
# Which scalars, as the second operand, leave a call to NumPy's loop.
NO_SCALAR, SIMPLE_EXPONENT, ANY_SCALAR = range(3)

MOST_OPERANDS, LAYOUT_WORDS = 4, AXES + 2
PART_TILE = 4096  # whole vectors, so that NumPy's loop leaves the same elements to its scalar end
LOAD_ATTEMPTS = 3  # a signal's handler may cut one short


@inlined
def _span(base: int, step: int, count: int, size: int) -> tuple[int, int]:
    reach = step * (count - 1)
    return base + select(reach < 0, reach, 0), base + select(reach < 0, 0, reach) + size


@out_of_line
def _depends_on_order(record: int, args: int, steps: int, count: int) -> bool:
    """Whether an element may read what another wrote, as in `reduce`, or two outputs overlap."""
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
            in_place = gap == 0 and other < word(record, INPUTS)
            harmless = in_step and (in_place or size <= gap <= abs(step) - size)
            if count > 1 and low < its_high and its_low < high and not harmless:
                return True
    return False


@out_of_line
def _has_shortcut(record: int, args: int, steps: int) -> bool:
    """Whether NumPy's loop has a way of its own for this scalar, which is quick and exact."""
    if word(record, SHORTCUT) == NO_SCALAR or word(steps, 1) != 0:
        return False
    if word(record, SHORTCUT) == ANY_SCALAR:
        return True
    if word(record, ITEMSIZES) == 8:
        exponent = load(word(args, 1), 0, np.float64)
    elif word(record, ITEMSIZES) == 4:
        exponent = load(word(args, 1), 0, np.float32)
    else:
        return False
    return exponent == 2 or exponent == 0.5 or exponent == -1 or exponent == 1 or exponent == 0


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


def run_part(item: int, descriptor: np.ndarray, faults: np.ndarray) -> None:
    """The gufunc that has each thread call NumPy's own loop on its share of the elements."""
    plan, part, count = address_of(descriptor), scratch(32), scratch(8)
    record, steps = word(plan, RECORD), word(plan, STEPS)
    length = word(plan, SHARE) * PART_TILE
    first = item * length
    if first < word(plan, SIZE):
        put(count, 0, min(length, word(plan, SIZE) - first))
        for slot in range(word(record, OPERANDS)):
            put(part, slot, word(word(plan, ARGS), slot) + first * word(steps, slot))
        call_address(word(plan, FAULTS_OF_THREAD), (0,))  # reading them clears them
        call_address(word(record, ORIGINAL), (part, count, steps, word(plan, DATA)))
        store(address_of(faults), 0, np.uint8(call_address(word(plan, FAULTS_OF_THREAD), (0,))))


@out_of_line
def _split(args: int, count: int, steps: int, data: int, record: int, shared: int) -> int:
    plan = scratch(PLAN_BYTES)
    put(plan, SIZE, count)
    for at, value in enumerate((args, steps, data, record, word(shared, TAKE_FAULTS))):
        put(plan, ARGS + at, value)
    return launch(plan, shared, word(shared, POOL), word(shared, LIMIT))


@out_of_line
def _run_kernel(args: int, count: int, steps: int, length: int, record: int, shared: int) -> int:
    """The elements in order, `length` at a time."""
    plan, bits = scratch(PLAN_BYTES), 0
    put(plan, MOVER, word(shared, MOVER_ADDRESS))
    for first in range(0, count, length):
        _describe(plan, record, args, steps, first, length)
        bits |= launch(plan, record, word(shared, POOL), word(shared, LIMIT))
    return bits


@out_of_line
def _is_loaded(record: int, shared: int) -> bool:
    """Not if Python cannot run, as at its recursion limit."""
    for _ in range(LOAD_ATTEMPTS):  # loading every kernel on entry would take a third of a second
        if not word(record, SERIAL):
            call_address(word(shared, LOAD), (record,))
    return word(record, SERIAL) != 0


def run_loop(args: int, extents: int, steps: int, data: int, record: int, shared: int) -> int:
    count, flags = word(extents, 0), scratch(64)
    by_kernel = count >= word(record, LEAST) and not _has_shortcut(record, args, steps)
    gains = by_kernel or count >= 2 * word(shared, GRAIN)
    in_order = gains and _depends_on_order(record, args, steps, count)
    if not gains or (in_order and not (by_kernel and word(record, INEXACT))):
        return call_address(word(record, ORIGINAL), (args, extents, steps, data))
    call_address(word(shared, GET_FLAGS), (flags,))
    if not by_kernel:
        bits = _split(args, count, steps, data, record, shared)
    elif _is_loaded(record, shared):
        bits = _run_kernel(args, count, steps, select(in_order, 1, count), record, shared)
    else:
        call_address(word(shared, SET_FLAGS), (flags,))
        return call_address(word(record, ORIGINAL), (args, extents, steps, data))
    call_address(word(shared, SET_FLAGS), (flags,))  # the quick pass raises flags of no meaning
    if bits:
        _signal(bits, record, shared, data)
    return 0

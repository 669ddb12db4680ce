"""A loop with NumPy's calling convention that runs one of opskit's kernels, without the GIL.

One compiled function serves every ufunc: a record of int64 words tells it which kernel to run,
and a second record, shared by all, how to reach the pool and the C library. A long call that no
kernel would speed up is split among the threads, each of which runs NumPy's own loop.
"""

import numpy as np

from opskit.backends.cpu.launcher import GRAIN, KERNEL_FIELDS, PLAN_BYTES, SERIAL, launch, put
from opskit.backends.memory import address_of, call_address, field, load, scratch, store
from opskit.kernels.errors import DIVIDE, NEGATIVE_POWER, ZERO_DIVISOR
from opskit.kernels.primitives import inlined, out_of_line, select
from opskit.runtime.descriptor_fields import (
    AXES,
    BUFFERED,
    DIRECT,
    ITEMSIZE,
    RANK,
    SHARE,
    SIZE,
    SLOTS,
    STRIDED_COPY,
    SWAP,
)

# After a kernel's record. LEAST is the fewest elements for the kernel.
ORIGINAL, INPUTS, OPERANDS, LEAST, INEXACT, SHORTCUT = range(KERNEL_FIELDS, KERNEL_FIELDS + 6)
ITEMSIZES = SHORTCUT + 1
# The shared record, after that of `run_part` as a kernel.
POOL, LIMIT, GET_FLAGS, SET_FLAGS, TAKE_ERRORS = range(KERNEL_FIELDS, KERNEL_FIELDS + 5)
MOVER_ADDRESS, LOAD, QUOTIENTS = range(TAKE_ERRORS + 1, TAKE_ERRORS + 4)
# The descriptor of `run_part`, after its header.
ARGS, STEPS, DATA, RECORD, ERRORS_OF_THREAD = range(SLOTS, SLOTS + 5)
# Which scalars, as the second operand, leave a call to NumPy's loop.
NO_SCALAR, SIMPLE_EXPONENT, ANY_SCALAR = range(3)

MOST_OPERANDS, LAYOUT_FIELDS = 4, AXES + 2
PART_TILE = 4096  # whole vectors, so that NumPy's loop leaves the same elements to its scalar end
LOAD_ATTEMPTS = 3  # a signal's handler may cut one short


@inlined
def _span(base: int, step: int, count: int, size: int) -> tuple[int, int]:
    reach = step * (count - 1)
    return base + select(reach < 0, reach, 0), base + select(reach < 0, 0, reach) + size


@out_of_line
def _depends_on_order(record: int, args: int, steps: int, count: int) -> bool:
    """Whether an element may read what another wrote, as in `reduce`, or two outputs overlap."""
    for out in range(field(record, INPUTS), field(record, OPERANDS)):
        base, step, size = field(args, out), field(steps, out), field(record, ITEMSIZES + out)
        if count > 1 and abs(step) < size:
            return True
        low, high = _span(base, step, count, size)
        for other in range(out):
            its_size, gap = field(record, ITEMSIZES + other), abs(field(args, other) - base)
            its_low, its_high = _span(field(args, other), field(steps, other), count, its_size)
            in_step = field(steps, other) == step and its_size == size
            # In place, or interleaved as the columns of a table are.
            in_place = gap == 0 and other < field(record, INPUTS)
            harmless = in_step and (in_place or size <= gap <= abs(step) - size)
            if count > 1 and low < its_high and its_low < high and not harmless:
                return True
    return False


@out_of_line
def _has_shortcut(record: int, args: int, steps: int) -> bool:
    """Whether NumPy's loop has a way of its own for this scalar, which is quick and exact."""
    if field(record, SHORTCUT) == NO_SCALAR or field(steps, 1) != 0:
        return False
    if field(record, SHORTCUT) == ANY_SCALAR:
        return True
    if field(record, ITEMSIZES) == 8:
        exponent = load(field(args, 1), 0, np.float64)
    elif field(record, ITEMSIZES) == 4:
        exponent = load(field(args, 1), 0, np.float32)
    else:
        return False
    return exponent == 2 or exponent == 0.5 or exponent == -1 or exponent == 1 or exponent == 0


@out_of_line
def _describe(plan: int, record: int, args: int, steps: int, first: int, count: int) -> None:
    put(plan, SIZE, count)
    for slot in range(field(record, OPERANDS)):
        size, step = field(record, ITEMSIZES + slot), field(steps, slot)
        # A single element may lie on any part of an input.
        mode = select(count == 1, BUFFERED, DIRECT)
        for other in range(field(record, OPERANDS)):
            mode = select(
                (other != slot) & (field(args, other) == field(args, slot)), BUFFERED, mode
            )
        if step != size and count > 1:
            mode = SLOTS + 2 * MOST_OPERANDS + LAYOUT_FIELDS * slot
            put(plan, mode + ITEMSIZE, size)
            put(plan, mode + SWAP, 0)
            put(plan, mode + RANK, 1)
            put(plan, mode + AXES, count)
            put(plan, mode + AXES + 1, step)
        put(plan, SLOTS + 2 * slot, field(args, slot) + first * step)
        put(plan, SLOTS + 2 * slot + 1, mode)


@out_of_line
def _signal(bits: int, record: int, shared: int, data: int) -> None:
    """Leave the faults where NumPy looks for them."""
    spare = scratch(128)
    bits |= select(bits & ZERO_DIVISOR != 0, DIVIDE, 0)
    for kind in range(4):  # a division that raises this flag, or one that raises none
        at = QUOTIENTS + 4 * kind + 2 * (bits >> kind & 1)
        store(spare, kind, load(shared, at, np.float64) / load(shared, at + 1, np.float64))
    call_address(field(shared, GET_FLAGS), (spare + 32,))  # or the divisions would be dead code
    if bits & NEGATIVE_POWER:  # NumPy's loop raises the exception, for (-1) ** -1
        for at, value in enumerate((spare + 56, spare + 56, spare + 64, 1, 0, 0, 0, -1)):
            put(spare, at, value)
        call_address(field(record, ORIGINAL), (spare, spare + 24, spare + 32, data))


def run_part(item: int, descriptor: np.ndarray, errors: np.ndarray) -> None:
    """The gufunc that has each thread call NumPy's own loop on its share of the elements."""
    plan, part, count = address_of(descriptor), scratch(32), scratch(8)
    record, steps = field(plan, RECORD), field(plan, STEPS)
    length = field(plan, SHARE) * PART_TILE
    first = item * length
    if first < field(plan, SIZE):
        put(count, 0, min(length, field(plan, SIZE) - first))
        for slot in range(field(record, OPERANDS)):
            put(part, slot, field(field(plan, ARGS), slot) + first * field(steps, slot))
        call_address(field(plan, ERRORS_OF_THREAD), (0,))  # reading them clears them
        call_address(field(record, ORIGINAL), (part, count, steps, field(plan, DATA)))
        store(address_of(errors), 0, np.uint8(call_address(field(plan, ERRORS_OF_THREAD), (0,))))


@out_of_line
def _split(args: int, count: int, steps: int, data: int, record: int, shared: int) -> int:
    plan = scratch(PLAN_BYTES)
    put(plan, SIZE, count)
    for at, value in enumerate((args, steps, data, record, field(shared, TAKE_ERRORS))):
        put(plan, ARGS + at, value)
    return launch(plan, shared, field(shared, POOL), field(shared, LIMIT))


@out_of_line
def _run_kernel(args: int, count: int, steps: int, length: int, record: int, shared: int) -> int:
    """The elements in order, `length` at a time."""
    plan, bits = scratch(PLAN_BYTES), 0
    put(plan, STRIDED_COPY, field(shared, MOVER_ADDRESS))
    for first in range(0, count, length):
        _describe(plan, record, args, steps, first, length)
        bits |= launch(plan, record, field(shared, POOL), field(shared, LIMIT))
    return bits


@out_of_line
def _is_loaded(record: int, shared: int) -> bool:
    """Not if Python cannot run, as at its recursion limit."""
    for _ in range(LOAD_ATTEMPTS):  # loading every kernel on entry would take a third of a second
        if not field(record, SERIAL):
            call_address(field(shared, LOAD), (record,))
    return field(record, SERIAL) != 0


def run_loop(args: int, extents: int, steps: int, data: int, record: int, shared: int) -> int:
    count, flags = field(extents, 0), scratch(64)
    by_kernel = count >= field(record, LEAST) and not _has_shortcut(record, args, steps)
    gains = by_kernel or count >= 2 * field(shared, GRAIN)
    in_order = gains and _depends_on_order(record, args, steps, count)
    if not gains or (in_order and not (by_kernel and field(record, INEXACT))):
        return call_address(field(record, ORIGINAL), (args, extents, steps, data))
    call_address(field(shared, GET_FLAGS), (flags,))
    if not by_kernel:
        bits = _split(args, count, steps, data, record, shared)
    elif _is_loaded(record, shared):
        bits = _run_kernel(args, count, steps, select(in_order, 1, count), record, shared)
    else:
        call_address(field(shared, SET_FLAGS), (flags,))
        return call_address(field(record, ORIGINAL), (args, extents, steps, data))
    call_address(field(shared, SET_FLAGS), (flags,))  # the quick pass raises flags of no meaning
    if bits:
        _signal(bits, record, shared, data)
    return 0

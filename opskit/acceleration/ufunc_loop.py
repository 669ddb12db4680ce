"""A loop with NumPy's calling convention that runs one of opskit's kernels, without the GIL.

One compiled function stands behind every ufunc, and a record of int64 fields tells it which kernel
to run. A long call that no kernel would speed up is split among the threads, each of which runs
NumPy's own loop.
"""

import numpy as np

from opskit.backends.cpu.machine import merge_errors, restore_fp_state, save_fp_state
from opskit.backends.cpu.scheduler import next_run, run_on_threads
from opskit.backends.memory import address_of, call_address, field, load, put, scratch, store
from opskit.kernels.errors import DIVIDE, NEGATIVE_POWER, ZERO_DIVISOR
from opskit.kernels.primitives import inlined, out_of_line, select
from opskit.runtime.descriptor_fields import (
    AXES,
    BUFFERED,
    COPIED,
    DIRECT,
    ITEMSIZE,
    PITCH,
    RANK,
    SHARE,
    SIZE,
    SLOTS,
    SPAN,
    STRIDED_COPY,
)

MAX_OPERANDS, LAYOUT_FIELDS = 4, AXES + 2
# The record. A call of fewer than LEAST elements goes straight to NumPy's ORIGINAL loop.
ORIGINAL, LEAST, LEAST_FOR_KERNEL, LEAST_FOR_SPLIT, INPUTS, OPERANDS, INEXACT = range(7)
# What is compiled when first needed: functions, and the records of two gufuncs.
RUN_LOOP, SCALAR_LOOP, COPY_TILE, KERNEL, SPLIT = range(7, 12)
TILE, TAKE_FLAGS, HOISTS_SCALAR, SHORTCUT_COUNT, ITEMSIZES = range(12, 17)
QUOTIENTS = ITEMSIZES + MAX_OPERANDS  # float64 operands that raise each flag
RESULTS = QUOTIENTS + 16  # which nobody reads
SHORTCUTS = RESULTS + 4  # float64 values of a scalar second operand

# The descriptor of `run_part`, after its header.
ARGS, STEPS, DATA, RECORD = range(SLOTS, SLOTS + 4)
PLAN_FIELDS = SLOTS + MAX_OPERANDS * (2 + LAYOUT_FIELDS)
PLAN_BYTES = 8 * (PLAN_FIELDS + 1)  # with the error flags
PART_TILE = 4096  # whole vectors, so that NumPy's loop leaves the same elements to its scalar end
LEAST_FOR_SIMD = 16  # fewer elements do not repay a launch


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


@inlined
def _has_shortcut(record: int, args: int, steps: int) -> bool:
    """Whether NumPy's loop has a way of its own for this scalar, which is fast and exact."""
    found = False
    if field(record, INPUTS) == 2 and field(steps, 1) == 0:
        found, at = field(record, HOISTS_SCALAR) != 0, field(args, 1)
        for number in range(field(record, SHORTCUT_COUNT)):
            is_double = field(record, ITEMSIZES + 1) == 8
            scalar = load(at, 0, np.float64) if is_double else load(at, 0, np.float32)
            found |= scalar == load(record, SHORTCUTS + number, np.float64)
    return found


@out_of_line
def _describe(plan: int, record: int, args: int, steps: int) -> bool:
    """Returns whether any operand is strided."""
    is_strided, operands = False, field(record, OPERANDS)
    for slot in range(operands):
        size, step, mode = field(record, ITEMSIZES + slot), field(steps, slot), DIRECT
        for other in range(operands):
            is_in_place = (other != slot) & (field(args, other) == field(args, slot))
            mode = select(is_in_place, BUFFERED, mode)
        if step != size:
            is_strided, mode = True, SLOTS + 2 * MAX_OPERANDS + LAYOUT_FIELDS * slot
            put(plan, mode + ITEMSIZE, size)
            put(plan, mode + PITCH, COPIED)
            put(plan, mode + RANK, 1)
            put(plan, mode + AXES, field(plan, SIZE))
            put(plan, mode + AXES + 1, step)
        put(plan, SLOTS + 2 * slot, field(args, slot))
        put(plan, SLOTS + 2 * slot + 1, mode)
    return is_strided


@out_of_line
def _signal(flags: int, record: int, data: int) -> None:
    """Raise the processor's flags, which is where NumPy looks for errors."""
    flags |= select(flags & ZERO_DIVISOR != 0, DIVIDE, 0)
    for kind in range(4):  # a division that raises this flag, or one that raises none
        at = QUOTIENTS + 4 * kind + 2 * (flags >> kind & 1)
        quotient = load(record, at, np.float64) / load(record, at + 1, np.float64)
        store(record, RESULTS + kind, quotient)  # or it would be dead code
    if flags & NEGATIVE_POWER:  # NumPy's loop raises the exception, for (-1) ** -1
        spare = scratch(72)
        for at, value in enumerate((spare + 56, spare + 56, spare + 64, 1, 0, 0, 0, -1)):
            put(spare, at, value)
        call_address(field(record, ORIGINAL), (spare, spare + 24, spare + 32, data))


def run_part(item: int, descriptor: np.ndarray, errors: np.ndarray) -> None:
    """The gufunc that has each thread call NumPy's own loop on runs of the elements."""
    plan, part, count = address_of(descriptor), scratch(32), scratch(8)
    record, steps = field(plan, RECORD), field(plan, STEPS)
    length = field(plan, SHARE) * PART_TILE
    while True:
        first = next_run(plan, item) * length
        if first < 0:
            break
        put(count, 0, min(length, field(plan, SIZE) - first))
        for slot in range(field(record, OPERANDS)):
            put(part, slot, field(field(plan, ARGS), slot) + first * field(steps, slot))
        call_address(field(record, ORIGINAL), (part, count, steps, field(plan, DATA)))
        merge_errors(address_of(errors), 0, np.uint8(call_address(field(record, TAKE_FLAGS), (0,))))


@out_of_line
def _choose(args: int, count: int, steps: int, record: int, plan: int) -> int:
    """The field of the record that is to run a long call. `plan` becomes its descriptor."""
    by_kernel = count >= field(record, LEAST_FOR_KERNEL) and not _has_shortcut(record, args, steps)
    if _depends_on_order(record, args, steps, count):
        return SCALAR_LOOP if by_kernel and field(record, INEXACT) else ORIGINAL
    for at in range(PLAN_FIELDS + 1):  # it lies on the stack, and a field that is not used is 0
        put(plan, at, 0)
    put(plan, SIZE, count)
    if by_kernel:
        put(plan, STRIDED_COPY, field(record, COPY_TILE))
        lacks_copy = _describe(plan, record, args, steps) and not field(record, COPY_TILE)
        return COPY_TILE if lacks_copy else KERNEL
    return SPLIT if count >= field(record, LEAST_FOR_SPLIT) else ORIGINAL


def run_loop(args: int, extents: int, steps: int, data: int, record: int) -> int:
    """Returns 0, or else does nothing and returns a field of the record that must be filled."""
    count, plan, state = field(extents, 0), scratch(PLAN_BYTES), scratch(64)
    if count < LEAST_FOR_SIMD and field(record, INEXACT):
        way = select(_has_shortcut(record, args, steps), ORIGINAL, SCALAR_LOOP)
    else:
        way = _choose(args, count, steps, record, plan)
    if way == ORIGINAL:
        call_address(field(record, ORIGINAL), (args, extents, steps, data))
        return 0
    if way == COPY_TILE or not field(record, way):
        return way
    save_fp_state(state)
    if way == SCALAR_LOOP:
        flags = call_address(field(record, way), (args, count, steps))
    else:
        put(plan, SPAN, select(way == KERNEL, field(record, TILE), PART_TILE))
        if way == SPLIT:
            for at, value in enumerate((args, steps, data, record)):
                put(plan, ARGS + at, value)
        flags = run_on_threads(plan, field(record, way), False)
    restore_fp_state(state)  # a fast path raises flags of no meaning
    if flags:
        _signal(flags, record, data)
    return 0

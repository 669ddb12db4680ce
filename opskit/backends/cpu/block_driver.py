"""Compiled code that runs several kernels in turn on one block, each on the calling thread.

It knows nothing of them. For each block it copies a kernel's descriptor, adds linear terms to the
fields that its patches name, and launches the kernel on that.
"""

import numpy as np

from opskit.backends.cpu.machine import merge_errors, stack_bytes
from opskit.backends.cpu.scheduler import LENGTH, STEPS, next_run, put, run_on_threads
from opskit.backends.memory import address_of, copy_bytes, field, load
from opskit.kernels.primitives import Number, div, inlined
from opskit.runtime.descriptor_fields import SHARE, SIZE, SLOTS

# The descriptor ends with the address of the kernels' records, their number, and the most bytes
# that one of their descriptors takes.
KERNELS, KERNEL_COUNT, MOST_BYTES, FIELDS = range(4)
# A kernel's record. In block b it runs the rows from `b * STEP // DIVISOR + FIRST` to
# `(b + 1) * STEP // DIVISOR + LAST`, as far as it has ROWS. Its error flags go to ERRORS_AT.
GUFUNC, TEMPLATE, BYTES, PATCHES, PATCH_COUNT, ERRORS_AT = range(6)
STEP, DIVISOR, FIRST, LAST, ROWS, KERNEL_FIELDS = range(6, 12)
# A patch adds to field AT the address in SLOT, if there is one, and multiples of the thread's
# number, the block's number, its first row, and `ceil(rows * TIMES / OVER)`.
AT, SLOT, PER_THREAD, PER_BLOCK, PER_ROW, PER_COUNT, TIMES, OVER, PATCH_FIELDS = range(9)


@inlined
def _addend(plan: int, patch: int, thread: int, block: int, first: int, rows: int) -> int:
    total = thread * field(patch, PER_THREAD) + block * field(patch, PER_BLOCK)
    total += first * field(patch, PER_ROW)
    if field(patch, SLOT) >= 0:
        total += field(plan, SLOTS + 2 * field(patch, SLOT))
    if field(patch, PER_COUNT):
        over = field(patch, OVER)
        total += div(rows * field(patch, TIMES) + over - 1, over) * field(patch, PER_COUNT)
    return total


@inlined
def _run_kernel(plan: int, kernel: int, own: int, errors: int, thread: int, block: int) -> None:
    step, divisor = field(kernel, STEP), field(kernel, DIVISOR)
    first = max(0, div(block * step, divisor) + field(kernel, FIRST))
    last = min(field(kernel, ROWS), div((block + 1) * step, divisor) + field(kernel, LAST))
    if first < last:
        gufunc = field(kernel, GUFUNC)
        copy_bytes(own, field(kernel, TEMPLATE), field(kernel, BYTES))
        for number in range(field(kernel, PATCH_COUNT)):
            patch = field(kernel, PATCHES) + 8 * PATCH_FIELDS * number
            addend = _addend(plan, patch, thread, block, first, last - first)
            put(own, field(patch, AT), field(own, field(patch, AT)) + addend)
        if run_on_threads(own, gufunc, False):
            for at in range(field(gufunc, STEPS)):
                flags = load(own + 8 * field(gufunc, LENGTH), at, np.uint8)
                merge_errors(errors, field(kernel, ERRORS_AT) + at, flags)


def run_blocks(item: int, descriptor: Number, errors: Number) -> None:
    plan = address_of(descriptor)
    size, share = field(plan, SIZE), field(plan, SHARE)
    table = plan + 8 * (len(descriptor) - FIELDS)
    own, run = stack_bytes(field(table, MOST_BYTES)), next_run(plan, item)
    while run >= 0:
        for block in range(run * share, min(size, (run + 1) * share)):
            for number in range(field(table, KERNEL_COUNT)):
                kernel = field(table, KERNELS) + 8 * KERNEL_FIELDS * number
                _run_kernel(plan, kernel, own, address_of(errors), item, block)
        run = next_run(plan, item)

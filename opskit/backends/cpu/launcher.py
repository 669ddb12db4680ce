"""Launches a kernel's gufunc from compiled code, for calls that Python would be too slow for.

Two records of int64 words steer it: the kernel's, which its callers extend, and the pool's.
"""

import numpy as np

from opskit.backends.memory import call_address, field, load, scratch, store
from opskit.kernels.primitives import div, inlined, out_of_line
from opskit.runtime.descriptor_fields import SHARE, SIZE, SPAN

# A kernel's record. GRAIN is the fewest elements for a thread.
SERIAL, PARALLEL, TILE, GRAIN, KERNEL_FIELDS = range(5)
# The pool's record. TURN is the lock of a pool that one thread may use at a time, or 0.
USABLE, GET_THREADS, SET_THREADS, TURN, ACQUIRE, RELEASE, ITEM_NUMBERS, POOL_FIELDS = range(8)

MOST_THREADS = 1024
MOST_FIELDS = 128  # of a descriptor
PLAN_BYTES = 8 * MOST_FIELDS


@inlined
def put(address: int, index: int, value: int) -> None:
    store(address, index, np.int64(value))


@out_of_line
def launch(plan: int, kernel: int, pool: int, limit: int) -> int:
    """Run a kernel of one step on the descriptor at `plan`; return its fault bits."""
    count, tile, turn = field(plan, SIZE), field(kernel, TILE), field(pool, TURN)
    threads = available = 1
    if count >= 2 * field(kernel, GRAIN) and limit > 1 and field(pool, USABLE):
        available = int(np.int32(call_address(field(pool, GET_THREADS), (0,))))
        threads = min(available, limit, MOST_THREADS, div(count, field(kernel, GRAIN)))
    if threads > 1 and turn and not np.int32(call_address(field(pool, ACQUIRE), (turn, 0))):
        threads = 1
    put(plan, SPAN, tile)
    put(plan, SHARE, div(count + tile * threads - 1, tile * threads))
    frame, errors = scratch(72), scratch(MOST_THREADS)
    numbers = field(pool, ITEM_NUMBERS)
    for at, value in enumerate((numbers, plan, errors, threads, MOST_FIELDS, 8, 0, 1, 8)):
        put(frame, at, value)
    for item in range(threads):
        store(errors, item, np.uint8(0))
    if threads == 1:
        call_address(field(kernel, SERIAL), (frame, frame + 24, frame + 40, 0))
    else:
        call_address(field(pool, SET_THREADS), (threads,))
        call_address(field(kernel, PARALLEL), (frame, frame + 24, frame + 40, 0))
        call_address(field(pool, SET_THREADS), (available,))
        if turn:
            call_address(field(pool, RELEASE), (turn,))
    bits = 0
    for item in range(threads):
        bits |= load(errors, item, np.uint8)
    return bits

"""Launches a kernel's gufunc from compiled code, for calls that Python would be too slow for.

Two records of int64 words steer it: the kernel's, which its callers extend, and the pool's.
"""

import numpy as np

from opskit.compiler.memory import call_address, load, scratch, store, word
from opskit.compiler.words import SHARE, SIZE, SPAN
from opskit.kernels.primitives import div, inlined, out_of_line

# A kernel's record. GRAIN is the fewest elements for a thread.
SERIAL, PARALLEL, TILE, GRAIN, KERNEL_WORDS = range(5)
# The pool's record. TURN is the lock of a pool that one thread may use at a time, or 0.
USABLE, GET_THREADS, SET_THREADS, TURN, ACQUIRE, RELEASE, ITEM_NUMBERS, POOL_WORDS = range(8)

MOST_THREADS = 1024
MOST_WORDS = 128  # of a descriptor
PLAN_BYTES = 8 * MOST_WORDS


@inlined
def put(address: int, index: int, value: int) -> None:
    store(address, index, np.int64(value))


@out_of_line
def launch(plan: int, kernel: int, pool: int, limit: int) -> int:
    """Run a kernel of one step on the descriptor at `plan`; return its fault bits."""
    count, tile, turn = word(plan, SIZE), word(kernel, TILE), word(pool, TURN)
    threads = available = 1
    if count >= 2 * word(kernel, GRAIN) and limit > 1 and word(pool, USABLE):
        available = int(np.int32(call_address(word(pool, GET_THREADS), (0,))))
        threads = min(available, limit, MOST_THREADS, div(count, word(kernel, GRAIN)))
    if threads > 1 and turn and not np.int32(call_address(word(pool, ACQUIRE), (turn, 0))):
        threads = 1
    put(plan, SPAN, tile)
    put(plan, SHARE, div(count + tile * threads - 1, tile * threads))
    frame, faults = scratch(72), scratch(MOST_THREADS)
    numbers = word(pool, ITEM_NUMBERS)
    for at, value in enumerate((numbers, plan, faults, threads, MOST_WORDS, 8, 0, 1, 8)):
        put(frame, at, value)
    for item in range(threads):
        store(faults, item, np.uint8(0))
    if threads == 1:
        call_address(word(kernel, SERIAL), (frame, frame + 24, frame + 40, 0))
    else:
        call_address(word(pool, SET_THREADS), (threads,))
        call_address(word(kernel, PARALLEL), (frame, frame + 24, frame + 40, 0))
        call_address(word(pool, SET_THREADS), (available,))
        if turn:
            call_address(word(pool, RELEASE), (turn,))
    bits = 0
    for item in range(threads):
        bits |= load(faults, item, np.uint8)
    return bits

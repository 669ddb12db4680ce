"""Compiled code that shares a gufunc's work among threads. It needs neither Python nor the GIL.

The work is cut into runs of tiles. Each thread claims the runs of its own range first, so that a
repeated call finds them in its core's cache, and then helps with the others' ranges. So a thread
that starts late, or never, delays nobody.

A thread that loses its core in the middle of a run does. Each launch is therefore timed against
what one thread would have taken, and when launches stop paying, calls stay on one thread a while.
"""

import numpy as np

from opskit.backends.cpu.machine import fetch_add, restore_fp_state, save_fp_state, stack_bytes
from opskit.backends.memory import call_address, field, load, scratch, store
from opskit.kernels.primitives import div, inlined, out_of_line
from opskit.runtime.descriptor_fields import SHARE, SIZE, SPAN, TEAM

# A gufunc's record. GRAIN is the fewest elements for a thread, and LENGTH counts the descriptor's
# fields. A byte of error flags for each of STEPS follows them.
SERIAL, PARALLEL, GRAIN, LIMIT, LENGTH, STEPS, POOL, GUFUNC_FIELDS = range(8)
# The pool's record: C functions, and then its state.
CLAIM, CLOCK, RELEASE_GIL, TAKE_GIL, GET_THREADS, SET_THREADS, ITEM_NUMBERS = range(7)
ADD_TASK, AWAIT_TASKS, TASK_THREADS = range(7, 10)  # all 0, if the layer has no tasks
POOL_LIMIT, EXCLUSIVE, USERS, CREDIT, RESUME_AT, POOL_FIELDS = range(10, 16)
# A launch's team is a block for what all share, which starts with CLAIM, and one for each thread.
TEAM_POOL, THREADS, TILES, RUN_LENGTH = range(1, 5)
NEXT_RUN, END_RUN, VICTIM, TILES_DONE, TIME, TASK_OPERANDS = range(6)
BLOCK_BYTES, FP_STATE_OFFSET = 128, 64  # no two threads' counters share a pair of cache lines

RUNS_PER_THREAD = 8
SHORT_LAUNCH = 256  # grains
# In nanoseconds. What launches have saved may be spent on stalls, up to a few time slices.
MOST_CREDIT, TRIAL_CREDIT = 8_000_000, 200_000
PAUSE_PER_LOSS, LONGEST_PAUSE = 16, 250_000_000


@inlined
def put(address: int, index: int, value: int) -> None:
    store(address, index, np.int64(value))


@inlined
def _now(pool: int) -> int:
    stamp = scratch(16)
    call_address(field(pool, CLOCK), (stamp, 1))  # C's timespec_get, with TIME_UTC
    return field(stamp, 0) * 10**9 + load(stamp + 8, 0, np.int32)


@inlined
def _block(team: int, thread: int) -> int:
    return team + BLOCK_BYTES * (thread + 1)


@inlined
def next_run(plan: int, item: int) -> int:
    """The number of a run that the gufunc's `item` now owns, or -1 once there is none left."""
    team = field(plan, TEAM)
    return call_address(field(team, CLAIM), (team, item))


def claim(team: int, item: int) -> int:
    own, threads = _block(team, item), field(team, THREADS)
    if not field(own, TILES_DONE) and threads > 1:
        # Flush-to-zero and the rounding mode are each thread's own. The caller's must hold for all.
        save_fp_state(own + FP_STATE_OFFSET)
        restore_fp_state(team + FP_STATE_OFFSET)
        put(own, TIME, _now(field(team, TEAM_POOL)))
    for victim in range(field(own, VICTIM), threads):
        other = _block(team, (item + victim) % threads)
        end = field(other, END_RUN)
        run = fetch_add(other, NEXT_RUN, 1) if field(other, NEXT_RUN) < end else end
        if run < end:
            length = field(team, RUN_LENGTH)
            tiles = min(length, field(team, TILES) - run * length)
            put(own, TILES_DONE, field(own, TILES_DONE) + tiles)
            put(own, VICTIM, victim)
            return run
    if threads > 1:
        put(own, TIME, _now(field(team, TEAM_POOL)) - field(own, TIME))
        restore_fp_state(own + FP_STATE_OFFSET)
    return -1


@inlined
def _form_team(team: int, plan: int, pool: int, threads: int, tiles: int) -> None:
    length = max(1, div(tiles, RUNS_PER_THREAD * threads)) if threads > 1 else tiles
    runs = div(tiles + length - 1, length)
    put(plan, TEAM, team)
    put(plan, SHARE, length)
    for at, value in enumerate((field(pool, CLAIM), pool, threads, tiles, length)):
        put(team, at, value)
    for thread in range(threads):
        first, end = div(runs * thread, threads), div(runs * (thread + 1), threads)
        for at, value in enumerate((first, end, 0, 0)):
            put(_block(team, thread), at, value)


@inlined
def _settle_account(pool: int, team: int, start: int) -> None:
    """The thread that did the most tiles shows how long one thread would have taken for all."""
    best = _block(team, 0)
    for thread in range(1, field(team, THREADS)):
        if field(_block(team, thread), TILES_DONE) > field(best, TILES_DONE):
            best = _block(team, thread)
    alone = div(field(best, TIME) * field(team, TILES), field(best, TILES_DONE))
    end = _now(pool)
    credit = min(MOST_CREDIT, field(pool, CREDIT) + alone - (end - start))
    if credit < -TRIAL_CREDIT:
        put(pool, RESUME_AT, end + min(LONGEST_PAUSE, -credit * PAUSE_PER_LOSS))
        credit = 0
    put(pool, CREDIT, credit)  # a race only loses one launch's entry


@inlined
def _run_as_tasks(pool: int, team: int, loop: int, frame: int) -> None:
    """Each item but the caller's is a task for TBB, whose threads are still where they last ran.

    Numba's parallel loop sets up a new arena and moves them there, which takes some microseconds.
    """
    put(frame, 3, 1)
    for item in range(1, field(team, THREADS)):
        operands = _block(team, item) + 8 * TASK_OPERANDS
        for at, value in enumerate((field(frame, 0) + 8 * item, field(frame, 1), field(frame, 2))):
            put(operands, at, value)
        call_address(field(pool, ADD_TASK), (loop, operands, frame + 24, frame + 40, 0))
    call_address(loop, (frame, frame + 24, frame + 40, 0))
    call_address(field(pool, AWAIT_TASKS), (0,))


@out_of_line
def run_on_threads(plan: int, gufunc: int, holds_gil: bool) -> int:
    """Run a gufunc on the descriptor at `plan`. Returns the error flags of all its steps."""
    pool, size, span = field(gufunc, POOL), field(plan, SIZE), field(plan, SPAN)
    tiles, available, start = div(size + span - 1, span), 1, 0
    threads = min(div(size, field(gufunc, GRAIN)), tiles, field(gufunc, LIMIT))
    threads = max(1, min(threads, field(pool, POOL_LIMIT)))
    if threads > 1:
        start = _now(pool)
        if not 0 < field(pool, RESUME_AT) - start <= LONGEST_PAUSE:  # the clock may be set back
            available = int(np.int32(call_address(field(pool, GET_THREADS), (0,))))
        threads = min(threads, available)
    # A task wakes all of TBB's threads, so only a launch that wants them all may add one.
    as_tasks = threads == field(pool, TASK_THREADS) and size < SHORT_LAUNCH * field(gufunc, GRAIN)
    is_user = threads > 1 and (as_tasks or field(pool, EXCLUSIVE) != 0)
    if is_user and fetch_add(pool, USERS, 1):  # one caller at a time
        threads, as_tasks = threads if as_tasks else 1, False
    team, frame = stack_bytes(BLOCK_BYTES * (threads + 1)), scratch(72)
    _form_team(team, plan, pool, threads, tiles)

    # A gufunc's loop takes its operands, extents and strides. Items share the last two operands.
    length = field(gufunc, LENGTH)
    errors, numbers = plan + 8 * length, field(pool, ITEM_NUMBERS)
    for at, value in enumerate((numbers, plan, errors, threads, length, 8, 0, 0, 8)):
        put(frame, at, value)
    arguments = frame, frame + 24, frame + 40, 0
    if threads > 1:
        save_fp_state(team + FP_STATE_OFFSET)
    if threads > 1 and not as_tasks:
        call_address(field(pool, SET_THREADS), (threads,))
        call_address(field(gufunc, PARALLEL), arguments)  # which releases the GIL by itself
        call_address(field(pool, SET_THREADS), (available,))
    else:
        state = call_address(field(pool, RELEASE_GIL), (0,)) if tiles > 1 and holds_gil else 0
        if threads > 1:
            _run_as_tasks(pool, team, field(gufunc, SERIAL), frame)
        else:
            call_address(field(gufunc, SERIAL), arguments)
        if state:
            call_address(field(pool, TAKE_GIL), (state,))
    if threads > 1:
        _settle_account(pool, team, start)
    if is_user:
        fetch_add(pool, USERS, -1)
    flags = 0
    for step in range(field(gufunc, STEPS)):
        flags |= load(errors, step, np.uint8)
    return flags

"""Compiled code that shares a gufunc's work among threads. It needs neither Python nor the GIL.

The work is cut into runs of tiles. Each thread claims the runs of its own range first, so that a
repeated call finds them in its core's cache, and then helps with the others' ranges. So a thread
that starts late, or never, delays nobody.

Each launch is timed, for two reasons. The kernel's own pace says how many threads its next launch
can keep busy. And a thread that loses its core in the middle of a run delays all the others, so
when half as many threads would have been faster, calls use half as many for a while.
"""

import numpy as np

from opskit.backends.cpu.loop_frame import FRAME_BYTES, run_item, run_items
from opskit.backends.cpu.machine import fetch_add, now, restore_fp_state, save_fp_state, stack_bytes
from opskit.backends.cpu.standby import (
    MAX_WAIT,
    are_waiting,
    dismiss,
    is_on_main_thread,
    run_on_standby,
    stay,
)
from opskit.backends.memory import call_address, field, load, put, scratch
from opskit.kernels.primitives import bookkeeping, div, inlined, out_of_line
from opskit.runtime.descriptor_fields import SHARE, SIZE, SPAN, TEAM

# A gufunc's record. PACE is an element's time, in ps. If it IS_TIMED, each launch measures it.
# LENGTH counts the descriptor's fields. A byte of error flags for each of STEPS follows them.
SERIAL, PARALLEL, PACE, IS_TIMED, LIMIT, LENGTH, STEPS, POOL, GUFUNC_FIELDS = range(9)
# The pool's record: C functions, and then its state.
CLAIM, CLOCK, RELEASE_GIL, TAKE_GIL, GET_THREADS, SET_THREADS, ITEM_NUMBERS = range(7)
RUN_THREAD, START_THREAD, JOIN_THREAD = range(7, 10)  # all 0, unless launches start their threads
STANDBY = 10  # the record of the workers that wait, or 0 unless the layer is TBB
POOL_LIMIT, MIN_WORK, CREDIT, CEILING, PAUSE, RESUME_AT, LAST_END, POOL_FIELDS = range(11, 19)
# A launch's team is a block for what all share, which starts with CLAIM, and one for each thread.
TEAM_POOL, THREADS, TILES, RUN_LENGTH = range(1, 5)
TEAM_STANDBY = 5  # where its workers are to wait afterwards, or 0
NEXT_RUN, END_RUN, VICTIM, TILES_DONE, TIME, HANDLE, ITEM, FRAME = range(8)
BLOCK_BYTES, FP_STATE_OFFSET = 128, 64  # no two threads' counters share a pair of cache lines

RUNS_PER_THREAD = 8
# The least ns of work for a worker that does not wait. To call one takes 4 to 14 µs on Zen 3 and 5.
IDLE_WORK, SLEEPING_WORK = 9_000, 18_000
SHORT_LAUNCH = 250_000  # ns for each thread. A longer one repays an arena.
# In nanoseconds. What launches have saved may be spent on stalls, up to a few time slices.
MAX_CREDIT, TRIAL_CREDIT = 8_000_000, 200_000
PAUSE_PER_LOSS, MAX_PAUSE = 16, 250_000_000


@inlined
def _now(pool: int) -> int:
    return now(field(pool, CLOCK))


@inlined
def _block(team: int, thread: int) -> int:
    return team + BLOCK_BYTES * (thread + 1)


@inlined
def next_run(plan: int, item: int) -> int:
    """The number of a run that the gufunc's `item` now owns, or -1 once there is none left."""
    team = field(plan, TEAM)
    return call_address(field(team, CLAIM), (team, item))


@bookkeeping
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
    if field(team, TEAM_STANDBY):
        stay(field(team, TEAM_STANDBY))
    return -1


@inlined
def _form_team(team: int, plan: int, pool: int, threads: int, tiles: int) -> None:
    length = max(1, div(tiles, RUNS_PER_THREAD * threads)) if threads > 1 else tiles
    runs = div(tiles + length - 1, length)
    put(plan, TEAM, team)
    put(plan, SHARE, length)
    for at, value in enumerate((field(pool, CLAIM), pool, threads, tiles, length, 0)):
        put(team, at, value)
    for thread in range(threads):
        first, end = div(runs * thread, threads), div(runs * (thread + 1), threads)
        for at, value in enumerate((first, end, 0, 0)):
            put(_block(team, thread), at, value)


@inlined
def _time_alone(team: int) -> int:
    """The thread that did the most tiles shows how long one thread would have taken for all."""
    best = _block(team, 0)
    for thread in range(1, field(team, THREADS)):
        if field(_block(team, thread), TILES_DONE) > field(best, TILES_DONE):
            best = _block(team, thread)
    return div(field(best, TIME) * field(team, TILES), field(best, TILES_DONE))


@inlined
def _set_ceiling(pool: int, threads: int, pause: int, time: int) -> None:
    put(pool, CEILING, threads)
    put(pool, PAUSE, pause)
    put(pool, RESUME_AT, time + pause)


@inlined
def _ceiling(pool: int, time: int) -> int:
    """The most threads that pay at present. It doubles after each pause, and is 0 if lifted."""
    ceiling = field(pool, CEILING)
    if ceiling and not 0 < field(pool, RESUME_AT) - time <= MAX_PAUSE:  # the clock may be set back
        is_stale = abs(time - field(pool, RESUME_AT)) > field(pool, PAUSE)
        ceiling = 0 if is_stale or 2 * ceiling >= field(pool, POOL_LIMIT) else 2 * ceiling
        _set_ceiling(pool, ceiling, field(pool, PAUSE) >> 1, time)
    return ceiling


@inlined
def _settle_account(pool: int, threads: int, alone: int, start: int, end: int) -> None:
    credit = min(MAX_CREDIT, field(pool, CREDIT) + div(alone, threads >> 1) - (end - start))
    if credit < -TRIAL_CREDIT:
        _set_ceiling(pool, threads >> 1, min(MAX_PAUSE, -credit * PAUSE_PER_LOSS), end)
        credit = 0
    put(pool, CREDIT, credit)  # a race only loses one launch's entry


@inlined
def _min_work(pool: int, time: int, has_standby: bool) -> int:
    """A worker that is woken soon after a launch mostly stays for more, and so counts as awake."""
    if not 0 <= time - field(pool, LAST_END) < MAX_WAIT:
        return max(field(pool, MIN_WORK), SLEEPING_WORK)
    return max(field(pool, MIN_WORK), 0 if has_standby else IDLE_WORK)


@inlined
def _elements_in(gufunc: int, time: int) -> int:
    return 1 + div(1000 * time, field(gufunc, PACE))


@bookkeeping
def run_thread(block: int) -> int:
    """What a thread does that a launch has started."""
    run_item(field(block, FRAME), field(block, ITEM))
    return 0


@inlined
def _run_on_new_threads(pool: int, team: int, frame: int) -> None:
    """If the system refuses a thread, the others take its runs."""
    threads, started = field(team, THREADS), 1
    while started < threads:
        block = _block(team, started)
        put(block, ITEM, started)
        put(block, FRAME, frame)
        request = block + 8 * HANDLE, 0, field(pool, RUN_THREAD), block
        if np.int32(call_address(field(pool, START_THREAD), request)):
            break
        started += 1
    run_item(frame, 0)
    for item in range(1, started):
        call_address(field(pool, JOIN_THREAD), (field(_block(team, item), HANDLE), 0))


@out_of_line
def run_on_threads(plan: int, gufunc: int, holds_gil: bool) -> int:
    """Run a gufunc on the descriptor at `plan`. Returns the error flags of all its steps."""
    pool, size, span = field(gufunc, POOL), field(plan, SIZE), field(plan, SPAN)
    tiles, available = div(size + span - 1, span), np.int64(1)
    limit = min(tiles, field(gufunc, LIMIT), field(pool, POOL_LIMIT))
    start = _now(pool) if limit > 1 else 0
    standby = field(pool, STANDBY) if limit > 1 else 0
    has_standby = standby != 0 and is_on_main_thread(standby)
    grain = _elements_in(gufunc, _min_work(pool, start, has_standby))
    threads = max(1, min(limit, div(size, grain)))
    if threads > 1:
        available = np.int64(np.int32(call_address(field(pool, GET_THREADS), (0,))))
        ceiling = _ceiling(pool, start)
        threads = min(threads, available, ceiling if ceiling else threads)
    team, frame = stack_bytes(BLOCK_BYTES * (threads + 1)), scratch(FRAME_BYTES)
    _form_team(team, plan, pool, threads, tiles)

    # Items share the last two operands.
    length, serial = field(gufunc, LENGTH), field(gufunc, SERIAL)
    errors, numbers = plan + 8 * length, field(pool, ITEM_NUMBERS)
    for at, value in enumerate((numbers, plan, errors, threads, length, 8, 0, 0, 8, serial)):
        put(frame, at, value)
    if threads > 1:
        save_fp_state(team + FP_STATE_OFFSET)
    is_short = size < _elements_in(gufunc, threads * SHORT_LAUNCH)
    may_stay = has_standby and threads > 1 and is_short
    is_awaited = may_stay and are_waiting(standby, threads)
    if threads > 1 and not is_awaited and not field(pool, RUN_THREAD):
        if standby:
            dismiss(standby)
            put(team, TEAM_STANDBY, standby if may_stay else 0)
        call_address(field(pool, SET_THREADS), (threads,))
        run_items(field(gufunc, PARALLEL), frame)  # it releases the GIL
        call_address(field(pool, SET_THREADS), (available,))
        end = _now(pool)
    else:
        state = call_address(field(pool, RELEASE_GIL), (0,)) if tiles > 1 and holds_gil else 0
        if is_awaited:
            run_on_standby(standby, threads, frame)
        elif threads > 1:
            _run_on_new_threads(pool, team, frame)
        else:
            run_items(serial, frame)
        end = _now(pool) if limit > 1 else 0
        if state:
            call_address(field(pool, TAKE_GIL), (state,))
    alone = _time_alone(team) if threads > 1 else end - start
    if limit > 1:
        put(pool, LAST_END, end)
    if threads > 1:
        _settle_account(pool, threads, alone, start, end)
    if alone > 0 and field(gufunc, IS_TIMED):
        put(gufunc, PACE, max(1, div(1000 * alone, size)))
    flags = 0
    for step in range(field(gufunc, STEPS)):
        flags |= load(errors, step, np.uint8)
    return flags

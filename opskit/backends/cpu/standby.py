"""Compiled code that keeps TBB's workers at hand from one short launch to the next.

Numba's parallel loop makes an arena for each launch, and moves the workers there. On two Zen 3
cores that takes 4 µs at some times, and 14 at others. So a worker that has run an item stays
in its arena for a moment, and watches a mailbox for the next launch.

Only workers add tasks, so none is left over where TBB has no workers. Only the main thread's
launches take part, since at exit Numba waits for all tasks and then frees their group.
"""

import numpy as np

from opskit.backends.cpu.loop_frame import run_item
from opskit.backends.cpu.machine import compare_exchange, load_atomic, now
from opskit.backends.memory import call_address, field, put
from opskit.kernels.primitives import bookkeeping, inlined

# The record has C functions, a thread and a time. A mailbox for each slot of an arena follows.
CLOCK, YIELD, ADD_TASK, SLOT_IN_ARENA, SERVE, THIS_THREAD, MAIN_THREAD, DISMISSED_AT = range(8)
MAILBOX_BYTES = 128
# What a mailbox holds, or else a launch's frame. The worker adds TAKEN to that while it runs it.
ABSENT, WAITING, TAKEN = 0, 2, 1
# In nanoseconds. A fused loop's Python takes up to about 100 µs from one launch to the next.
MAX_WAIT, MAX_SPIN = 200_000, 20_000


@inlined
def _mailbox(standby: int, slot: int) -> int:
    return standby + MAILBOX_BYTES * slot


@inlined
def _waited(standby: int, since: int) -> int:
    """The time since then. After a while, this offers the core to whoever else wants it."""
    time = now(field(standby, CLOCK)) - since
    if not 0 <= time < MAX_SPIN:  # the clock may be set back
        call_address(field(standby, YIELD), (0,))
    return time


@inlined
def _is_wanted(standby: int, since: int) -> bool:
    time = _waited(standby, since)
    return 0 <= time < MAX_WAIT and not 0 < load_atomic(standby + 8 * DISMISSED_AT) - since <= time


@inlined
def _slot(standby: int) -> int:
    """0 on the thread that has launched."""
    return int(np.int32(call_address(field(standby, SLOT_IN_ARENA), (0,))))


@inlined
def _add_task(standby: int, since: int) -> None:
    call_address(field(standby, ADD_TASK), (field(standby, SERVE), standby, since, 0, 0))


@inlined
def stay(standby: int) -> None:
    """At the end of an item of Numba's loop. A worker runs its own task before it leaves."""
    if _slot(standby):
        _add_task(standby, now(field(standby, CLOCK)))


@bookkeeping
def serve(standby: int, since: int) -> int:
    slot = _slot(standby)
    mailbox = _mailbox(standby, slot)
    if not (slot and _is_wanted(standby, since) and compare_exchange(mailbox, ABSENT, WAITING)):
        return 0
    _add_task(standby, since)  # for a worker that has come too late for an item
    while _is_wanted(standby, since) or not compare_exchange(mailbox, WAITING, ABSENT):
        frame = load_atomic(mailbox)
        if frame != WAITING and compare_exchange(mailbox, frame, frame + TAKEN):
            run_item(frame, slot)
            compare_exchange(mailbox, frame + TAKEN, WAITING)
            since = now(field(standby, CLOCK))
    return 0


@inlined
def is_on_main_thread(standby: int) -> bool:
    return call_address(field(standby, THIS_THREAD), (0,)) == field(standby, MAIN_THREAD)


@inlined
def are_waiting(standby: int, threads: int) -> bool:
    for slot in range(1, threads):  # noqa: SIM110
        if load_atomic(_mailbox(standby, slot)) != WAITING:
            return False
    return True


@inlined
def dismiss(standby: int) -> None:
    """Numba's loop is about to need the workers."""
    put(standby, DISMISSED_AT, now(field(standby, CLOCK)))


@inlined
def run_on_standby(standby: int, threads: int, frame: int) -> None:
    """The caller's item takes over the work of any that has not begun."""
    for slot in range(1, threads):
        compare_exchange(_mailbox(standby, slot), WAITING, frame)
    run_item(frame, 0)
    since = now(field(standby, CLOCK))
    for slot in range(1, threads):
        compare_exchange(_mailbox(standby, slot), frame, WAITING)
        while load_atomic(_mailbox(standby, slot)) == frame + TAKEN:
            _waited(standby, since)

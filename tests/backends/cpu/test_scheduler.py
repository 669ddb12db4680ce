"""Threads claim their work as they go, and stop being used when that stops paying."""

import time

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import opskit
from opskit.backends.cpu import scheduler, standby
from opskit.backends.cpu.threads import pool
from tests.support.threads import forget_losses, simulating, spying_on

X = np.ones(2**19)


def test_a_slow_threads_share_is_taken_over():
    with opskit.options(threads=2), opskit.accelerate(exact=True):
        X + X
        with spying_on(np.add, lambda part: 0.002 if part.on_caller else 0.5) as parts:
            assert np.array_equal(X + X, 2 * X)
    assert sum(part.count for part in parts) == X.size
    assert sum(part.count for part in parts if part.on_caller) >= 0.8 * X.size


def test_after_a_stall_calls_stay_on_one_thread_for_a_while():
    with opskit.options(threads=2), opskit.accelerate(exact=True):
        X + X
        with spying_on(np.add, lambda part: 0.01 if part.on_caller else 0.6) as parts:
            while all(part.on_caller for part in parts):
                X + X
            parts.clear()
            X + X
            assert [part.count for part in parts] == [X.size]
            time.sleep(scheduler.MAX_PAUSE / 1e9)
            X + X
            assert len(parts) > 2


def test_threadpoolctl_limits_each_launch():
    with opskit.options(threads=2), opskit.accelerate(exact=True):
        X + X
        with spying_on(np.add) as parts:
            with threadpool_limits(1):
                X + X
            assert [part.count for part in parts] == [X.size]
            X + X
            assert len(parts) > 2


def accelerated(x):
    with opskit.accelerate(exact=True):
        return x % x


CALLS = {
    "accelerated": accelerated,
    "elementwise": lambda x: opskit.remainder(x, x),
    "draw": lambda x: opskit.random.default_rng(0).random(x.size),
    "along rows": lambda x: opskit.add.accumulate(x, axis=1),
    "down columns": lambda x: opskit.add.accumulate(x, axis=0),
    "a sum": lambda x: opskit.add.reduce(x, None),
    "sums of rows": lambda x: opskit.add.reduce(x, 1),
    "sums of columns": lambda x: opskit.add.reduce(x, 0),
    "rows in turn": opskit.fuse(lambda x: x / x.sum(axis=1, keepdims=True)),
}


@pytest.mark.parametrize("cores", [8, 64, 256])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_threads_follow_the_kernels_own_time(call, cores):
    x = np.ones((256, 4096))
    with opskit.options(engine="auto"), simulating(cores) as machine:
        for wakings in (1, 3, 20, 10_000, 5):
            machine.work = (wakings + 0.5) * max(pool().grain, scheduler.IDLE_WORK)
            for _ in range(2):
                forget_losses()
                call(x)
            paying = min(wakings, cores, machine.tiles)
            assert 0.6 * paying < machine.threads <= paying
            assert machine.tiles >= min(cores, 50)  # no part that is one thread's is large


@pytest.mark.parametrize("cores", [8, 64, 256])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_thread_that_may_be_asleep_needs_more_work(call, cores):
    if not pool().has_standby:
        pytest.skip("needs TBB")
    x, found = np.ones((256, 4096)), []
    with opskit.options(engine="auto"), simulating(cores, has_standby=True) as machine:
        machine.work = 2.1 * scheduler.SLEEPING_WORK
        for pause in (0, 0, standby.MAX_WAIT, 0, -(10**6)):
            machine.now += pause
            forget_losses()
            call(x)
            found.append(machine.threads)
    waiting = min(cores, machine.tiles, int(machine.work / pool().grain))
    assert 0.6 * waiting < found[1] <= waiting  # each gets whole rows
    assert found[2:] == [2, found[1], 2]


def test_stalls_halve_the_threads_and_calm_doubles_them():
    def threads():
        opskit.remainder(x, x)
        return machine.threads

    x = np.ones(2**18)
    with opskit.options(engine="parallel"), simulating(64) as machine:
        machine.work = 10**7  # and since it runs items in turn, each launch stalls
        assert [threads() for _ in range(6)] == [64, 32, 16, 8, 4, 2]
        machine.work = 0
        for expected in (4, 8, 16, 32, 64):
            machine.wait_out_the_pause()
            assert [threads(), threads()] == [expected] * 2

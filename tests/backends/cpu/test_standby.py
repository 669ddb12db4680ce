"""TBB's workers wait for the next short launch, and leave when none comes."""

import ctypes
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import opskit
from opskit.backends.cpu import launcher, scheduler, standby
from opskit.backends.cpu.threads import pool, pool_record
from tests.support.processes import run
from tests.support.threads import forget_losses

Word = ctypes.c_int64
X = np.arange(2.0**16)


def until(condition, action=lambda: time.sleep(0.001)):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        action()


def launch_briefly():
    """A histogram's cost is not measured, so a slow machine does not make it count as long."""
    forget_losses()
    assert opskit.histogram(X, 4, (0, X.size))[0].tolist() == [X.size // 4] * 4


@pytest.fixture
def waiting():
    """A worker that waits. The clock all but stands still, and Numba's launches are counted."""
    if not pool().has_standby or pool().size() < 2:
        pytest.skip("needs two of TBB's threads")
    with opskit.options(threads=2):
        launch_briefly()
        record = (Word * 32).from_address(pool_record[scheduler.STANDBY])
        found = SimpleNamespace(ticks=itertools.count(time.time_ns() * 100), launches=0)
        found.has_left = lambda: record[standby.MAILBOX_BYTES // 8] == standby.ABSENT
        set_threads = ctypes.CFUNCTYPE(None, ctypes.c_int)(pool_record[scheduler.SET_THREADS])

        @ctypes.CFUNCTYPE(Word, Word, Word)
        def clock(stamp, _):
            (Word * 2).from_address(stamp)[:] = divmod(next(found.ticks) // 100, 10**9)
            return 1

        @ctypes.CFUNCTYPE(Word, Word)
        def counting(threads):
            found.launches += 1
            return set_threads(threads) or 0

        before = pool_record[:]
        until(found.has_left)
        record[standby.CLOCK] = launcher.address_of(clock)
        pool_record[scheduler.SET_THREADS] = launcher.address_of(counting)
        try:
            until(lambda: not found.has_left(), launch_briefly)
            found.launches = 0
            yield found
        finally:
            pool_record[scheduler.SET_THREADS] = before[scheduler.SET_THREADS]
            record[standby.CLOCK] = before[scheduler.CLOCK]
            until(found.has_left)  # or it would call a clock that is gone


def test_short_launches_make_no_arena(waiting):
    for _ in range(100):
        launch_briefly()
    assert waiting.launches == 0


def test_a_long_launch_takes_the_workers_back(waiting):
    with opskit.options(engine="parallel"):  # whose launches all count as long
        opskit.add(X, X)
        forget_losses()
        opskit.add(X, X)
    assert waiting.launches > 0
    until(waiting.has_left)


@pytest.mark.parametrize("jump", [standby.MAX_WAIT, -(10**9)])
def test_a_worker_leaves_in_time_or_if_the_clock_is_set_back(waiting, jump):
    waiting.ticks = itertools.count(next(waiting.ticks) + 100 * jump)
    until(waiting.has_left)


def test_other_threads_launch_beside_the_main_one():
    def check(seed):
        rng = np.random.default_rng(seed)
        for size in rng.integers(10_000, X.size, 200):
            forget_losses()
            x = X[:size]
            assert opskit.sum(opskit.fmod(x, seed + 2.0)) == (np.arange(size) % (seed + 2)).sum()

    with ThreadPoolExecutor(4) as threads:
        others = threads.map(check, range(8))
        check(8)
        list(others)


def test_a_process_forks_and_ends_while_its_workers_wait():
    code = """
    import os, numpy as np, opskit
    x = np.arange(2.0**16)
    def burst():
        return all([opskit.sum(x) == x.size * (x.size - 1) / 2 for _ in range(300)])
    for _ in range(20):
        assert burst()
        if not (child := os.fork()):
            os._exit(not burst())
        assert os.waitpid(child, 0)[1] == 0
    print(burst())
    """
    assert run(code) == "True"


def test_exit_does_not_wait_for_a_daemon_threads_launch():
    code = """
    import threading, time, numpy as np, opskit
    @opskit.vectorize
    def work(n):
        total = 0.0
        for k in range(n):
            total = (total + k) ** 0.5
        return total
    def job():
        for _ in range(1000):
            work(np.full(2**14, 3))
        is_ready.set()
        work(np.full(2**14, 10**12))  # which the earlier calls' pace takes for short
    work(np.full(2**14, 3))
    is_ready = threading.Event()
    threading.Thread(target=job, daemon=True).start()
    is_ready.wait()
    time.sleep(0.2)
    print("done")
    """
    assert run(code) == "done"

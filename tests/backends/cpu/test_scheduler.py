"""Threads claim their work as they go, and stop being used when that stops paying."""

import time

import numpy as np

import opskit
from opskit.backends.cpu import scheduler
from tests.support.threads import spying_on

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
            time.sleep(scheduler.LONGEST_PAUSE / 1e9)
            X + X
            assert len(parts) > 2

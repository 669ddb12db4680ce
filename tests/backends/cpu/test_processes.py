"""Imports, threads and forks."""

import os

import pytest

from tests.support.processes import run, start

LAYERS = ["omp", "workqueue"]
PRELUDE = """
import multiprocessing, os, sys, threading
import numpy as np, opskit
x, sevens = np.arange(2.0**18), np.full(2**18, 7.0)
def right(_=None):
    return np.array_equal(opskit.fmod(x, sevens), np.arange(x.size) % 7)
"""


def test_importing_and_small_calls_leave_numba_alone():
    calls = "opskit.remainder([7, 8], 3); opskit.divide(np.ones((50, 50)), 2, order='F')"
    assert run(PRELUDE + calls + "\nprint('numba' in sys.modules)") == "False"


@pytest.mark.parametrize("layer", LAYERS)
def test_many_threads_at_once(layer):
    code = """
from concurrent.futures import ThreadPoolExecutor
print(all(ThreadPoolExecutor(8).map(right, range(300))))
import numba
print(numba.threading_layer(), multiprocessing.get_start_method(allow_none=True))
"""
    assert run(PRELUDE + code, NUMBA_THREADING_LAYER=layer).split() == ["True", layer, "None"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("layer", LAYERS)
def test_a_forked_child_computes(layer):
    code = """
assert all(map(right, range(60)))  # often enough to be replayed
multiprocessing.set_start_method("fork")
with multiprocessing.Pool(2) as pool:
    print(pool.map_async(right, range(4)).get(300), right())
"""
    assert run(PRELUDE + code, NUMBA_THREADING_LAYER=layer) == f"{[True] * 4} True"


def test_threads_follow_numba_and_the_options():
    code = """
import numba
def threads():
    assert right()
    return opskit.explain(opskit.fmod, x, 7.0).reason.split(" on ")[1].split()[0]
print(threads())
with opskit.options(threads=3):
    print(threads(), numba.get_num_threads())
numba.set_num_threads(2)
print(threads())
"""
    assert run(PRELUDE + code, NUMBA_NUM_THREADS=5).split() == ["5", "3", "5", "2"]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_threads_follow_the_affinity():
    code = """
os.environ.pop("NUMBA_NUM_THREADS", None)
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
print(right(), opskit.explain(opskit.fmod, x, 7.0).engine)
"""
    assert run(PRELUDE + code) == "True serial"


def test_the_environment_sets_the_default_engine():
    code = PRELUDE + "print(opskit.explain(opskit.fmod, 1.0, 2.0).engine)"
    assert run(code, OPSKIT_ENGINE="serial") == "serial"
    refused = start("-c", "import opskit", OPSKIT_ENGINE="fast").communicate()[1]
    assert "OPSKIT_ENGINE must be one of" in refused


def test_threads_that_come_first_together_share_one_pool():
    code = """
    import multiprocessing
    from concurrent.futures import ThreadPoolExecutor
    from opskit.backends.cpu.threads import pool
    with ThreadPoolExecutor(4) as threads:
        pools = set(threads.map(lambda _: pool(), range(4)))
    print(len(pools), multiprocessing.get_start_method(allow_none=True))
    """
    assert run(code) == "1 None"

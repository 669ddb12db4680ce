"""Imports, threads and forks."""

import os
import platform
import sys
import sysconfig
from importlib import metadata

import pytest

from opskit.backends.cpu import threads
from tests.support.processes import run, start

HAS_TBB = any(metadata.distributions(name="tbb"))
LAYERS = ["omp", "workqueue", *["tbb"] * HAS_TBB]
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
assert all(map(right, range(3)))
multiprocessing.set_start_method("fork")
with multiprocessing.Pool(2) as pool:
    print(pool.map_async(right, range(4)).get(300), right())
"""
    assert run(PRELUDE + code, NUMBA_THREADING_LAYER=layer) == f"{[True] * 4} True"


@pytest.mark.parametrize("owner", ["sys.modules[__name__]", "sys"])
def test_nothing_reads_freed_memory_at_exit(owner):
    code = f"""
class Last:
    def __del__(self, x=x, add=np.add, fmod=np.fmod, write=os.write):
        write(1, b"%d %d" % (add(x, x)[-1], fmod(x, 10)[-1]))
def for_ever(x=x, fmod=np.fmod):
    while True:
        fmod(x, 10)
assert right() and opskit.vectorize(lambda a, b: a - b).accumulate(x[:3])[-1] == -3
opskit.accelerate()
x + x, np.fmod(x, 10)
{owner}.last = Last()
if {owner} is sys:
    threading.Thread(target=for_ever, daemon=True).start()
"""
    # glibc then overwrites whatever is freed.
    tunables = "glibc.malloc.perturb=255:glibc.malloc.tcache_count=0"
    allocator = "default" if sysconfig.get_config_var("Py_GIL_DISABLED") else "malloc"
    assert run(PRELUDE + code, PYTHONMALLOC=allocator, GLIBC_TUNABLES=tunables) == "524286 3"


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


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/outside", {"cpu.max": "50000 100000"}, 1),
        ("2:cpu,cpuacct:/a\n0::/", {"cpu,cpuacct/a/cpu.cfs_quota_us": "200000"}, 2),
        ("2:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_threads_follow_the_cpu_quota(groups, files, cpus, tmp_path, monkeypatch):
    for name, text in (files | {"own": groups, "cpu,cpuacct/a/cpu.cfs_period_us": 100000}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(threads, "CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    cause = "the CPU quota" if cpus < 64 else "the cores available"
    assert threads.limit_from_environment() == (cpus, cause)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_call_returns_although_the_layer_has_no_workers():
    code = """
import numba, time
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
opskit.fmod(np.tile(x, 16), 7.0)
time.sleep(0.3)
calls = lambda: [opskit.fmod(x[:30_000], 7.0) for _ in range(50)]
other = threading.Thread(target=calls, daemon=True)
other.start()
other.join(120)
os._exit(other.is_alive())
"""
    run(PRELUDE + code, NUMBA_NUM_THREADS=len(os.sched_getaffinity(0)))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_process_on_one_core_ends_after_a_fork():
    code = """
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
assert right()
if not (child := os.fork()):
    os._exit(0)
print(os.waitpid(child, 0)[1])
"""
    assert run(PRELUDE + code) == "0"


def test_the_workqueue_is_left_to_other_numba_code():
    code = """
import numba
theirs = numba.njit(parallel=True)(lambda x: np.sqrt(x).sum())
opskit.accelerate()
theirs(x), x % sevens
calls = lambda: print(all(right() and (x % sevens)[9] == 2 for _ in range(200)))
other = threading.Thread(target=calls)
other.start()
while other.is_alive():
    theirs(x)
"""
    assert run(PRELUDE + code, NUMBA_THREADING_LAYER="workqueue", NUMBA_NUM_THREADS=2) == "True"


def test_threadpoolctl_limits_a_pool_that_starts_later():
    code = """
from threadpoolctl import threadpool_limits
plan = lambda: opskit.explain(opskit.fmod, x, 7.0).reason.split(" on ")[1].split()[0]
with threadpool_limits(2):
    print("numba" in sys.modules, plan())
print(plan())
"""
    assert run(PRELUDE + code, NUMBA_NUM_THREADS=5).split() == ["False", "2", "5"]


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


@pytest.mark.skipif(not HAS_TBB, reason="TBB has no wheel here")
def test_the_layer_is_tbb_where_pip_has_installed_it():
    assert run(PRELUDE + "right(); import numba; print(numba.threading_layer())") == "tbb"


@pytest.mark.parametrize(
    ("variables", "threads", "cause"),
    [
        ({"OMP_NUM_THREADS": "1"}, 1, "OMP_NUM_THREADS"),
        ({"OMP_NUM_THREADS": "1,4"}, 1, "OMP_NUM_THREADS"),
        ({"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "2"}, 2, "NUMBA_NUM_THREADS"),
        ({"OMP_NUM_THREADS": "many"}, None, "the cores available"),
    ],
)
def test_omp_num_threads_is_honoured(variables, threads, cause, monkeypatch):
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    code = """
from opskit.cli.housekeeping import info
print(opskit.explain(opskit.fmod, x, 7.0).reason)
info()
"""
    printed = run(PRELUDE + code, **variables)
    assert f"limited by {cause})" in printed
    assert not threads or f"on {threads} thread" in printed


# PyTorch's threads are those of GNU OpenMP, which these tests use directly.
OPENMP = """
import ctypes
gomp = ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)
def team_size():
    members = []
    body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(members.append)
    gomp.GOMP_parallel(body, None, 2, 0)
    return len(members)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and GNU OpenMP")


@on_linux
@pytest.mark.parametrize("layer", LAYERS)
def test_another_librarys_threads_are_left_alone_and_work_in_a_child(layer):
    code = """
gomp.omp_set_num_threads(1)
assert right()
import numba
@numba.njit(parallel=True)
def own_loop():
    return sum([np.ones(9).sum()])
def child(_):
    return team_size(), own_loop(), right()
print(gomp.omp_get_max_threads())
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.map_async(child, [0]).get(120), right())
"""
    printed = run(PRELUDE + OPENMP + code, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=2)
    assert printed == "1\n(2, 9.0, True) True"


@on_linux
def test_omp_num_threads_holds_for_a_library_that_loads_later():
    code = PRELUDE + "assert right()" + OPENMP + "print(gomp.omp_get_max_threads())"
    assert run(code, NUMBA_THREADING_LAYER="omp", OMP_NUM_THREADS=3, NUMBA_NUM_THREADS=2) == "3"


@on_linux
@pytest.mark.parametrize("layer", LAYERS)
def test_a_fork_beside_working_threads(layer):
    code = """
done = threading.Event()
def work():
    while not done.is_set():
        assert right()
        started.set()
started, worker = threading.Event(), threading.Thread(target=work)
worker.start()
started.wait()
for _ in range(10):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map_async(right, [0]).get(120) == [True]
done.set()
print("finished")
"""
    assert run(PRELUDE + code, NUMBA_THREADING_LAYER=layer).endswith("finished")


@on_linux
@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets a bit of x86's MXCSR")
@pytest.mark.parametrize("layer", LAYERS)
def test_flushing_to_zero_holds_for_every_element_or_none(layer):
    code = """
import ctypes
libm, state = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
tiny = np.full(2**22, 1e-300)
with opskit.options(engine="parallel"):
    for flushes in (False, True, False):
        libm.fegetenv(state)
        state[7] = state[7] & ~0x8040 | 0x8040 * flushes
        libm.fesetenv(state)
        print(*{np.count_nonzero(opskit.multiply(tiny, 1e-10).view("q")) for _ in range(5)})
"""
    printed = run(PRELUDE + code, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=2)
    assert printed.split() == [str(2**22), "0", str(2**22)]

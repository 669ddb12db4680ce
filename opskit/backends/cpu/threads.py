"""Starts Numba's thread pool without disturbing other libraries, and says how much of it to use.

Numba's first choice of layer is TBB, whose caller takes the work of a thread that does not come,
and which survives a fork. Where TBB has no wheels, Numba takes OpenMP or its own workqueue.
"""

import atexit
import ctypes
import math
import os
import sys
import threading
from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import threadpoolctl

from opskit.backends.cpu import scheduler
from opskit.internals import HeldSignals, LazyModule
from opskit.internals.cpython_objects import immortal
from opskit.internals.numba_internals import (
    numba,
    openmp_pool,
    pool_function,
    started_layer,
    tbb_pool,
)
from opskit.runtime.plan_cache import plans

metadata, multiprocessing = map(LazyModule, ("importlib.metadata", "multiprocessing"))

MAX_THREADS = 1024
_TBB_LIBRARIES = ("libtbb.so.12", "tbb12.dll")
_OMP_PAUSE_HARD = 2
_LOST = "a fork that the pool did not survive"
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
pool_record = immortal(array("q", bytes(8 * scheduler.POOL_FIELDS)))  # all launches read this one


def _load_tbb() -> None:
    """pip puts the library where the loader does not look. Once it is loaded, Numba finds it."""
    with suppress(metadata.PackageNotFoundError, OSError):
        for file in metadata.files("tbb") or ():
            if file.name in _TBB_LIBRARIES:
                ctypes.CDLL(str(file.locate()))


def _gnu_openmp() -> ctypes.CDLL | None:
    """The runtime that Numba shares with PyTorch and others, if any of them has loaded it."""
    with suppress(AttributeError, OSError):  # Windows has no RTLD_NOLOAD
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    return None


def _quotas() -> Iterator[int]:
    """In CPUs, of this process's control group and of those above it, in version 2 or 1."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for level in (Path(group), *Path(group).parents):
            folder = CGROUPS / controllers / level.relative_to("/")
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / x).read_text() for x in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def limit_from_environment() -> tuple[int, str]:
    """With its cause. Numba ignores quotas, and OMP_NUM_THREADS, which joblib and Dask set."""
    for_numba, for_openmp = (
        int(count) if (count := os.environ.get(name, "").split(",")[0].strip()).isdecimal() else 0
        for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS")
    )
    if for_numba:
        return for_numba, "NUMBA_NUM_THREADS"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [(for_openmp or sys.maxsize, "OMP_NUM_THREADS"), (cores or 1, "the cores available")]
    return min(limits + [(x, "the CPU quota") for x in _quotas()], key=lambda pair: pair[0])


def _openmp_threads() -> dict[str, int]:
    """Of each runtime that is loaded, for this thread."""
    found = threadpoolctl.ThreadpoolController().select(user_api="openmp").info()
    return {runtime["prefix"]: runtime["num_threads"] for runtime in found}


def _start_numba() -> None:
    """Starting fixes the start method of multiprocessing, and OpenMP's number of threads."""
    _load_tbb()
    method, counts = multiprocessing.get_start_method(allow_none=True), _openmp_threads()
    numba.get_num_threads()
    multiprocessing.set_start_method(method, force=True)
    if numba.threading_layer() == "tbb":
        # Numba has queued a first task. With no worker to run it, a fork would lose it, and the
        # exit would wait for it for ever.
        ctypes.CFUNCTYPE(None)(tbb_pool("synchronize"))()
    if numba.threading_layer() == "omp":
        # If Numba has only now loaded the runtime, a new thread still has its default.
        defaults: dict[str, int] = {}
        reader = threading.Thread(target=lambda: defaults.update(_openmp_threads()))
        reader.start()
        reader.join()
        threadpoolctl.threadpool_limits(defaults | counts)


class Pool:
    """The started pool. opskit uses at most `limit` of its threads, because of `limited_by`."""

    def __init__(self) -> None:
        self.starter = None if started_layer() else threading.get_ident()
        if self.starter:
            _start_numba()
        self.layer: str = numba.threading_layer()
        pool_record[scheduler.GET_THREADS] = pool_function("get_num_threads")
        pool_record[scheduler.SET_THREADS] = pool_function("set_num_threads")
        self._mask = ctypes.PYFUNCTYPE(ctypes.c_int)(pool_record[scheduler.GET_THREADS])
        # The workqueue aborts if two threads enter it, and other libraries enter it unasked.
        self.starts_threads = self.layer == "workqueue" and os.name == "posix"
        self.has_standby = self.layer == "tbb" and os.name == "posix"
        # The least work, in ns, that pays for a thread at best. One that waits starts within 1 µs.
        self.grain = 60_000 if self.starts_threads else 1_500 if self.has_standby else 9_000
        limit, cause = limit_from_environment()
        if self.layer in _lost_layers:
            limit, cause = 1, _LOST
        elif self.layer == "workqueue" and not self.starts_threads:
            limit, cause = 1, "the workqueue layer"
        self.restrict(min(limit, numba.config.NUMBA_NUM_THREADS, MAX_THREADS), cause)

    def restrict(self, limit: int, cause: str) -> None:
        self.limit, self.limited_by = limit, cause
        pool_record[scheduler.POOL_LIMIT] = min(limit, Controller.limit or limit)

    def size(self) -> int:
        """The threads that this thread may use now, after threadpoolctl and `set_num_threads`."""
        return min(pool_record[scheduler.POOL_LIMIT], int(self._mask()))


class Controller(threadpoolctl.LibController):
    """threadpoolctl finds a pool by a loaded library. opskit has none, so it names NumPy's."""

    user_api = internal_api = "opskit"
    filename_prefixes = ("_multiarray_umath",)
    limit = 0  # for the whole process

    @staticmethod
    def threads() -> int:
        """It starts no pool."""
        return Controller.limit or (_pool.limit if _pool else limit_from_environment()[0])

    def get_num_threads(self) -> int:
        return self.threads()

    def set_num_threads(self, num_threads: int) -> None:
        Controller.limit = max(0, num_threads)
        plans.clear()  # some have left a call to NumPy for want of threads
        if _pool:
            _pool.restrict(_pool.limit, _pool.limited_by)

    def get_version(self) -> str:
        return str(sys.modules["opskit"].__version__)


def pool() -> Pool:
    global _pool
    if not _pool:
        with _starting, HeldSignals():
            _pool = _pool or Pool()
    return _pool


def _before_fork() -> None:
    """A child inherits a pool's books but not its threads, and would wait for them for ever."""
    global _openmp_is_stopped, _tbb_is_stopped
    # Numba stops TBB itself, but only from the thread that started it, and if no other uses it.
    is_alone = threading.active_count() == 1
    _tbb_is_stopped = bool(_pool and is_alone and _pool.starter == threading.get_ident())
    stop = _pool and _pool.layer == "omp" and getattr(_gnu_openmp(), "omp_pause_resource_all", None)
    _openmp_is_stopped = bool(stop and stop(_OMP_PAUSE_HARD) == 0)  # they restart on demand


def _after_fork() -> None:
    global _starting
    _starting = threading.Lock()
    layer = started_layer()
    if _openmp_is_stopped:  # or Numba would kill a child that runs parallel code of its own
        ctypes.CFUNCTYPE(None, ctypes.c_int)(openmp_pool("launch_threads"))(0)
    elif layer == "omp" or _gnu_openmp():
        _lost_layers.add("omp")
    if layer == "tbb" and not _tbb_is_stopped:
        _lost_layers.add("tbb")
    if _pool and _pool.layer in _lost_layers:
        _pool.restrict(1, _LOST)


@atexit.register
def _leave_pool() -> None:
    """Numba is about to take it down, while finalisers and daemon threads may still call us."""
    if _pool:
        _pool.restrict(1, "Python's exit")


_pool: Pool | None = None
_starting = threading.Lock()
_lost_layers: set[str] = set()
_openmp_is_stopped = _tbb_is_stopped = False
threadpoolctl.register(Controller)
if os.name == "posix":
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
    _processes = sys.modules.get("multiprocessing")
    if _processes and _processes.parent_process() and _processes.get_start_method(True) == "fork":
        _after_fork()  # opskit is imported only in the child

"""Starts Numba's thread pool without disturbing other libraries, and says how much of it to use.

Numba's first choice of layer is TBB, whose caller takes the work of a thread that does not come,
and which survives a fork. Where TBB has no wheels, Numba takes OpenMP or its own workqueue.
"""

import ctypes
import os
import sys
import threading
from contextlib import suppress

from opskit.internals import LazyModule, deferring_interrupts
from opskit.internals.numba_internals import numba, openmp_pool, pool_function, started_layer

metadata, multiprocessing = map(LazyModule, ("importlib.metadata", "multiprocessing"))

MOST_THREADS = 1024
_TBB_LIBRARIES = ("libtbb.so.12", "tbb12.dll")
_OMP_PAUSE_HARD = 2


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


def _limit_from_environment() -> tuple[int, str]:
    """Numba ignores OMP_NUM_THREADS, by which joblib, Dask and batch systems share a machine."""
    size = min(numba.config.NUMBA_NUM_THREADS, MOST_THREADS)
    if "NUMBA_NUM_THREADS" in os.environ:
        return size, "NUMBA_NUM_THREADS"
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and 0 < int(outermost) <= size:
        return int(outermost), "OMP_NUM_THREADS"
    return size, "the cores available"


class Pool:
    """The started pool. opskit uses at most `limit` of its threads, because of `limited_by`."""

    def __init__(self) -> None:
        _load_tbb()
        self.starter = None if started_layer() else threading.get_ident()
        # Starting fixes the start method of multiprocessing, and OpenMP's number of threads.
        method, openmp = multiprocessing.get_start_method(allow_none=True), _gnu_openmp()
        openmp_threads = openmp and openmp.omp_get_max_threads()
        numba.get_num_threads()
        multiprocessing.set_start_method(method, force=True)
        if openmp:
            openmp.omp_set_num_threads(openmp_threads)

        self.layer: str = numba.threading_layer()
        self.get_threads, self.set_threads = map(
            pool_function, ("get_num_threads", "set_num_threads")
        )
        self._mask = ctypes.PYFUNCTYPE(ctypes.c_int)(self.get_threads)
        self.is_exclusive = self.layer == "workqueue"  # which aborts if two threads enter it
        # The least work, in NumPy's nanoseconds, that pays for waking a thread.
        self.grain = 200_000 if self.layer == "workqueue" else 4_000
        self.limit, self.limited_by = _limit_from_environment()
        if self.layer in _lost_layers:
            self.abandon()

    def size(self) -> int:
        """The threads that this thread may use now, after `numba.set_num_threads`."""
        return min(self.limit, int(self._mask()))

    def abandon(self) -> None:
        self.limit, self.limited_by = 1, "a fork that the pool did not survive"


def pool() -> Pool:
    global _pool
    if not _pool:
        with _starting, deferring_interrupts():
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
    layer = started_layer() if "numba" in sys.modules else None
    if _openmp_is_stopped:  # or Numba would kill a child that runs parallel code of its own
        ctypes.CFUNCTYPE(None, ctypes.c_int)(openmp_pool("launch_threads"))(0)
    elif layer == "omp" or _gnu_openmp():
        _lost_layers.add("omp")
    if layer == "tbb" and not _tbb_is_stopped:
        _lost_layers.add("tbb")
    if _pool and _pool.layer in _lost_layers:
        _pool.abandon()


_pool: Pool | None = None
_starting = threading.Lock()
_lost_layers: set[str] = set()
_openmp_is_stopped = _tbb_is_stopped = False
if os.name == "posix":
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
    _processes = sys.modules.get("multiprocessing")
    if _processes and _processes.parent_process() and _processes.get_start_method(True) == "fork":
        _after_fork()  # opskit is imported only in the child

"""Numba's thread pool, and when it may be used. Importing this does not import Numba."""

import ctypes
import os
import sys
import threading
from contextlib import suppress
from functools import cache, partial


def _openmp_is_loaded() -> bool:
    numba_pool = sys.modules.get("numba.np.ufunc.parallel")
    if getattr(numba_pool, "_threading_layer", None) == "omp":
        return True
    with suppress(OSError):  # another library's threads, such as PyTorch's
        return bool(ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD))
    return False


def _after_fork() -> None:
    global _inherited_openmp, _starting
    _inherited_openmp, _starting = _openmp_is_loaded(), threading.Lock()
    _started.clear()
    pool.cache_clear()


class Turn:
    """A lock that compiled code can take as well."""

    def __init__(self) -> None:
        api, pointer = ctypes.pythonapi, ctypes.c_void_p
        self.address = ctypes.PYFUNCTYPE(pointer)(("PyThread_allocate_lock", api))()
        acquire = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, ctypes.c_int)
        self.take = partial(acquire(("PyThread_acquire_lock", api)), self.address, 0)  # or not
        release = ctypes.PYFUNCTYPE(None, pointer)
        self.give_back = partial(release(("PyThread_release_lock", api)), self.address)


class Pool:
    """The started pool. `size()` follows NUMBA_NUM_THREADS and `numba.set_num_threads`."""

    def __init__(self) -> None:
        import multiprocessing

        import llvmlite.binding as llvm
        import numba

        method = multiprocessing.get_start_method(allow_none=True)
        numba.get_num_threads()  # starts the threads, and fixes the start method on its way
        multiprocessing.set_start_method(method, force=True)
        self.layer: str = numba.threading_layer()
        # Numba's own two functions take a lock between processes, which costs more than a launch.
        self.size = ctypes.PYFUNCTYPE(ctypes.c_int)(llvm.address_of_symbol("get_num_threads"))
        self.resize = ctypes.PYFUNCTYPE(None, ctypes.c_int)(
            llvm.address_of_symbol("set_num_threads")
        )
        # GNU OpenMP does not survive a fork, and the workqueue aborts if two threads enter it.
        self.usable = not (self.layer == "omp" and _inherited_openmp)
        self.turn = Turn() if self.layer == "workqueue" else None
        # The least work, in NumPy's nanoseconds, that pays for waking a thread.
        self.grain = 200_000 if self.layer == "workqueue" else 4_000


@cache
def pool() -> Pool:
    with _starting:  # threads that came first together would each have a turn of their own
        if not _started:
            _started.append(Pool())
        return _started[0]


_starting = threading.Lock()
_started: list[Pool] = []
_inherited_openmp = False
if os.name == "posix":
    os.register_at_fork(after_in_child=_after_fork)
    _processes = sys.modules.get("multiprocessing")
    if _processes and _processes.parent_process() and _processes.get_start_method(True) == "fork":
        _after_fork()  # imported only in the child

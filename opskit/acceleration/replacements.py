"""Replacement loops: their records, compiling their parts on first need, and installing them."""

import ctypes
import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable
from functools import cache

import numpy as np

from opskit.acceleration import ufunc_loop as fields
from opskit.acceleration.entry_points import entry_points
from opskit.acceleration.selection import Candidate, chosen_loops, signatures, split_loops
from opskit.backends.cpu import compilation, strided_copy
from opskit.backends.cpu.launcher import Gufunc, address_of, record
from opskit.backends.cpu.pieces import tile_size
from opskit.backends.cpu.threads import MAX_THREADS
from opskit.internals.cpython_objects import immortal
from opskit.internals.numba_internals import is_busy_on_this_thread
from opskit.internals.numpy_internals import ufunc_api, ufunc_named
from opskit.ir.builder import find_kernel
from opskit.kernels.record import Kernel, catalogue
from opskit.runtime.error_state import warn

MIN_WORK = 4_000  # nanoseconds of NumPy's that repay a launch which runs no Python
MIN_SPLIT = 2**18  # elements for threads to share; fewer stay in one core's cache, and gain nothing
PART_COST = 0.2  # about what NumPy takes for one of them, in ns
_ReplaceLoop = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, *[ctypes.c_void_p] * 3)

_by_record: dict[int, "Replacement"] = {}
_gufuncs: dict[str, Gufunc] = {}  # by source
_this_thread = threading.local()
_thread_limit = 1


def allow_threads(limit: int) -> None:
    global _thread_limit
    if limit != _thread_limit:
        _thread_limit = limit
        for gufunc in list(_gufuncs.values()):
            gufunc.set_limit(limit)


def _gufunc(source: str, cost: float, is_timed: bool = False) -> int:
    made = Gufunc(source, fields.PLAN_FIELDS, 1, MAX_THREADS, cost, is_timed, from_python=False)
    gufunc = _gufuncs.setdefault(source, made)
    gufunc.set_limit(_thread_limit)
    return address_of(immortal(gufunc.record))


def _quotients() -> list[int]:
    """For each error flag in turn: operands whose quotient raises none, and two that raise it."""
    huge, tiny = np.finfo(float).max, np.finfo(float).smallest_normal
    raising = [(1, 0), (huge, tiny), (tiny, huge), (0, 0)]
    return list(np.array([(1, 1, *pair) for pair in raising], float).view(np.int64).ravel())


def _exact_shortcuts(kernel: Kernel | None) -> list[float]:
    """The scalars for which NumPy's loop has the same bits."""
    shortcuts = kernel.shortcuts if kernel else {}
    return [x for x, name in shortcuts.items() if not find_kernel(name, "d->d").has_own_bits]


class Replacement:
    """One loop of one ufunc. Its record and its code are never freed: a thread may be inside."""

    def __init__(self, ufunc: np.ufunc, signature: tuple[int, ...], loop: Candidate) -> None:
        self._ufunc, self._signature = ufunc, (ctypes.c_int * len(signature))(*signature)
        self._loop, self.entry, kernel = loop, 0, loop.kernel
        least = 1 if loop.inexact else int(MIN_WORK / loop.cost) if kernel else sys.maxsize
        shortcuts = np.array(_exact_shortcuts(kernel), float).view(np.int64)
        values = {
            fields.LEAST: min(least, MIN_SPLIT),
            fields.LEAST_FOR_KERNEL: least,
            fields.LEAST_FOR_SPLIT: MIN_SPLIT,
            fields.INPUTS: ufunc.nin,
            fields.OPERANDS: ufunc.nargs,
            fields.INEXACT: loop.inexact,
            fields.HOISTS_SCALAR: bool(kernel and kernel.numpy_hoists_scalar),
            fields.SHORTCUT_COUNT: len(shortcuts),
            **dict(enumerate((dtype.itemsize for dtype in loop.dtypes), fields.ITEMSIZES)),
            **dict(enumerate(_QUOTIENTS, fields.QUOTIENTS)),
        }
        self.record = immortal(record(values, fields.SHORTCUTS, shortcuts))
        _by_record[address_of(self.record)] = self

    def compile(self, field: int) -> None:
        """Fill a field of the record. It is written last, since other threads go by it."""
        loop, own = self._loop, self.record
        if not compilation.has_fma():
            own[fields.LEAST] = sys.maxsize
        elif field == fields.RUN_LOOP:
            own[field] = compilation.own_function(fields.run_loop)
        elif field == fields.SCALAR_LOOP:
            own[field] = compilation.function(loop.scalar_source())
        elif field == fields.COPY_TILE:
            own[field] = compilation.own_function(strided_copy.copy_tile)
        elif field == fields.KERNEL:
            own[fields.TILE] = tile_size(loop.graph)
            own[field] = _gufunc(loop.gufunc_source(), loop.cost, is_timed=True)
        else:
            own[fields.TAKE_FLAGS] = ufunc_api("getfperr")
            own[field] = _gufunc(compilation.source_for(fields.run_part), PART_COST)

    def install(self) -> None:
        self._swap(self.entry, address_of(self.record) + 8 * fields.ORIGINAL)

    def remove(self) -> None:
        self._swap(self.record[fields.ORIGINAL], ctypes.byref(ctypes.c_void_p()))

    def _swap(self, loop: int, previous: object) -> None:
        if _replace_loop()(self._ufunc, loop, self._signature, previous) != 0:
            raise RuntimeError(f"NumPy would not replace a loop of {self._ufunc.__name__}")


_QUOTIENTS = _quotients()


@cache
def _replace_loop() -> Callable[..., int]:
    return _ReplaceLoop(ufunc_api("ReplaceLoopBySignature"))


def _fill(address: int, field: int) -> None:
    """Called within a ufunc. Numba itself calls ufuncs, as it is imported and as it compiles."""
    if vars(_this_thread) or is_busy_on_this_thread():
        return
    replacement = _by_record[address]
    try:
        _this_thread.is_filling = True
        replacement.compile(field)
    except RecursionError:
        pass  # a later call may have more room
    except Exception as error:
        replacement.record[fields.LEAST] = sys.maxsize
        name = replacement._ufunc.__name__
        warn(f"opskit leaves a loop of {name} to NumPy: {error!r}", UserWarning)
    finally:
        vars(_this_thread).clear()


def _ufunc_of(name: str) -> object:
    if not catalogue()[name].special:
        return ufunc_named(name)
    has_scipy = importlib.util.find_spec("scipy")
    return has_scipy and getattr(importlib.import_module("scipy.special"), name)


@cache
def replacements(inexact: bool) -> list[Replacement]:
    """Those for the inexact operators, or those for the exact ones. Nothing is compiled yet."""
    made = [
        Replacement(ufunc, signature, loop)
        for loop in chosen_loops() + split_loops()
        if loop.inexact == inexact and isinstance(ufunc := _ufunc_of(loop.name), np.ufunc)
        for signature in signatures(ufunc, loop.codes)
    ]
    entries = entry_points([address_of(each.record) for each in made], _fill)
    for each, entry in zip(made, entries, strict=True):
        each.entry = entry
    return made

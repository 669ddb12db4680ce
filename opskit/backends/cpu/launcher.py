"""The one way to run a gufunc on the CPU: through the compiled scheduler, by address.

NumPy's way into a gufunc costs 3 µs, and reports the stray flags that a fast path raises.
"""

import ctypes
import os
import threading
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from opskit.backends.cpu import binding, compilation, scheduler, standby
from opskit.backends.cpu.threads import MAX_THREADS, pool, pool_record
from opskit.internals.cpython_objects import immortal
from opskit.internals.numba_internals import pool_function, tbb_pool
from opskit.runtime.descriptor import Descriptor, Fields
from opskit.runtime.descriptor_fields import SIZE

_ITEM_NUMBERS = immortal(array("q", range(MAX_THREADS)))
_METH_FASTCALL, _NAME = 0x80, immortal(array("b", b"compiled\0"))
_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_size_t, ctypes.py_object, ctypes.py_object
)(("PyCFunction_NewEx", ctypes.pythonapi))


def record(values: Mapping[int, int], length: int, rest: Iterable[int] = ()) -> Fields:
    """int64 fields for compiled code to read, by position."""
    return array("q", [*(values.get(at, 0) for at in range(length)), *rest])


def address_of(thing: Any) -> int:
    """Of a record, or of a C function."""
    if isinstance(thing, array):
        return thing.buffer_info()[0]
    return ctypes.cast(thing, ctypes.c_void_p).value or 0


def c_function(name: str, on_windows: str = "") -> int:
    if os.name == "nt":
        return address_of(ctypes.CDLL("ucrtbase")[on_windows or name])
    return address_of(ctypes.CDLL(None)[name])


@cache
def python_function(name: str) -> int:
    return address_of(ctypes.pythonapi[name])


@cache
def _method_definition(function: Callable[..., int]) -> Fields:
    entry = compilation.own_function(function)
    return immortal(array("q", [address_of(_NAME), entry, _METH_FASTCALL, 0]))


def builtin(function: Callable[..., int], fields: Fields, held: object = None) -> Any:
    """`function(array_of_fields, arguments, count)`, compiled. ctypes takes five times as long."""
    own = np.frombuffer(fields, np.int64)
    return _new_builtin(address_of(_method_definition(function)), own, held)  # which holds both


@cache
def _pool_address() -> int:
    for at, address in {
        scheduler.CLAIM: compilation.own_function(scheduler.claim),
        scheduler.CLOCK: c_function("timespec_get", "_timespec64_get"),
        scheduler.RELEASE_GIL: python_function("PyEval_SaveThread"),
        scheduler.TAKE_GIL: python_function("PyEval_RestoreThread"),
        scheduler.ITEM_NUMBERS: address_of(_ITEM_NUMBERS),
    }.items():
        pool_record[at] = address
    return address_of(pool_record)


def _standby_record() -> int:
    values = {
        standby.CLOCK: c_function("timespec_get"),
        standby.YIELD: c_function("sched_yield"),
        standby.ADD_TASK: tbb_pool("add_task"),
        standby.SLOT_IN_ARENA: pool_function("get_thread_id"),
        standby.THIS_THREAD: python_function("PyThread_get_thread_ident"),
        standby.MAIN_THREAD: threading.main_thread().ident or 0,
        standby.SERVE: compilation.own_function(standby.serve),
    }
    return address_of(immortal(record(values, MAX_THREADS * standby.MAILBOX_BYTES // 8)))


@cache
def _connect_pool() -> None:
    pool_record[scheduler.MIN_WORK] = pool().grain
    if pool().starts_threads:
        pool_record[scheduler.START_THREAD] = c_function("pthread_create")
        pool_record[scheduler.JOIN_THREAD] = c_function("pthread_join")
        pool_record[scheduler.RUN_THREAD] = compilation.own_function(scheduler.run_thread)
    if pool().has_standby:
        pool_record[scheduler.STANDBY] = _standby_record()


def threads_functions() -> list[Callable[..., int]]:
    """What other threads run, beside a gufunc's own loop."""
    if pool().starts_threads:
        return [scheduler.run_thread]
    return [standby.serve] if pool().has_standby else []


def sources_to_launch(
    source: str, limit: int, from_python: bool = True
) -> list[compilation.Source]:
    """A gufunc's on at most `limit` threads, and then those of the functions that launch it."""
    shared: list[Callable[..., int]] = [scheduler.claim]
    if from_python:
        shared.append(binding.bind_and_launch)
    if limit > 1:
        shared += threads_functions()
    own: compilation.Source = source, "parallel" if limit > 1 else "cpu"
    return [own, *((compilation.source_for(x), "function") for x in shared)]


@cache
def _loops(source: str, limit: int, from_python: bool) -> dict[str, int]:
    compilation.prepare(needed := sources_to_launch(source, limit, from_python))
    if limit > 1:
        _connect_pool()  # whose symbols must exist before the code is loaded
    return compilation.entries(*needed[0])


class Gufunc:
    """A compiled `work(item, descriptor, errors)`, for descriptors of `length` fields.

    It runs on at most `limit` threads, and on fewer if an element's `cost` in ns does not pay
    for them. If it `is_timed`, that cost is only the first guess: each launch measures it.
    It is launched `from_python`, or else by other compiled code.
    """

    def __init__(
        self,
        source: str,
        length: int,
        steps: int,
        limit: int,
        cost: float,
        is_timed: bool = False,
        from_python: bool = True,
    ) -> None:
        loops = _loops(source, limit, from_python)
        values = {
            scheduler.SERIAL: loops["serial"],
            scheduler.PARALLEL: loops.get("parallel", 0),
            scheduler.PACE: 1 + int(min(1000 * cost, 2**60)),
            scheduler.IS_TIMED: is_timed,
            scheduler.LIMIT: limit,
            scheduler.LENGTH: length,
            scheduler.STEPS: steps,
            scheduler.POOL: _pool_address(),
        }
        self.record = record(values, scheduler.GUFUNC_FIELDS)
        self.address = address_of(self.record)
        self.length, self.steps = length, steps

    def set_limit(self, limit: int) -> None:
        """To 1, or to any if it was made with a limit above 1."""
        self.record[scheduler.LIMIT] = limit


def bound(gufunc: Gufunc, descriptor: Descriptor | None = None) -> Callable[..., bytes]:
    """`binding.bind_and_launch` for them. Without a descriptor, it takes no operands."""
    values = {
        binding.GUFUNC: gufunc.address,
        binding.GET_BUFFER: python_function("PyObject_GetBuffer"),
        binding.RELEASE_BUFFER: python_function("PyBuffer_Release"),
        binding.NEW_BYTES: python_function("PyBytes_FromStringAndSize"),
        binding.NEW_BOOL: python_function("PyBool_FromLong"),
    }
    rest: Iterable[int] = ()
    if descriptor:
        values |= {binding.OUTPUTS: len(descriptor.outputs), binding.PAIRS: len(descriptor.pairs)}
        values[binding.OWN_SIZE] = descriptor.size
        rest = chain(descriptor.outputs, *descriptor.pairs)
    return builtin(binding.bind_and_launch, record(values, binding.BINDING_FIELDS, rest), gufunc)


class Launcher:
    """Runs a gufunc on operands that are laid out as `descriptor` says.

    `fields` are what the kernel reads: the descriptor's, and then any `extra` ones.
    """

    def __init__(self, gufunc: Gufunc, descriptor: Descriptor, extra: Iterable[int] = ()) -> None:
        self.gufunc, self._descriptor = gufunc, descriptor
        self.fields = descriptor.fields + record({}, 0, extra) + record({}, -(-gufunc.steps // 8))
        self.try_launch: Callable[..., Any] = bound(gufunc, descriptor)  # True if it declines

    def with_size(self, size: int) -> Fields:
        fields = self.fields[:]
        fields[SIZE] = size
        return fields

    def launch(self, fields: Fields, operands: Sequence[np.ndarray]) -> bytes:
        """Each step's error flags, or no bytes. `fields` may differ from its own, or be more."""
        if (flags := self.try_launch(fields, *operands)) is True:
            return self.try_launch(self._descriptor.bind(operands, fields))
        return flags

"""The records through which compiled code launches kernels: see compiler/launch.py."""

import ctypes
import os
from array import array
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from opskit.backends.cpu import launcher as launch
from opskit.backends.cpu.elementwise import ITEM_NUMBERS
from opskit.backends.cpu.threads import pool

_pool_record = array("q", bytes(8 * launch.POOL_FIELDS))


def record(fields: Mapping[int, int], length: int, rest: Iterable[int] = ()) -> "array[int]":
    return array("q", [*(fields.get(at, 0) for at in range(length)), *rest])


def address_of(thing: Any) -> int:
    """Of a record, or of a C function."""
    if isinstance(thing, array):
        return thing.buffer_info()[0]
    return ctypes.cast(thing, ctypes.c_void_p).value or 0


@cache
def pool_address() -> int:
    threads = pool()
    fields = {
        launch.USABLE: threads.usable,
        launch.GET_THREADS: address_of(threads.size),
        launch.SET_THREADS: address_of(threads.resize),
        launch.TURN: threads.turn.address if threads.turn else 0,
        launch.ACQUIRE: address_of(ctypes.pythonapi.PyThread_acquire_lock),
        launch.RELEASE: address_of(ctypes.pythonapi.PyThread_release_lock),
        launch.ITEM_NUMBERS: address_of(ITEM_NUMBERS),
    }
    _pool_record[:] = record(fields, launch.POOL_FIELDS)
    return address_of(_pool_record)


def _after_fork() -> None:
    if _pool_record[launch.GET_THREADS]:  # the child has a pool of its own, or none
        pool_address.__wrapped__()


if os.name == "posix":
    os.register_at_fork(after_in_child=_after_fork)

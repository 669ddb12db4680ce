"""An allocator for NumPy that hands the memory of one large array on to the next of its size.

`malloc` gives such memory back to the system, which then clears each page anew. That took up to
half the time of a solver's loop. To allocate any other size, as many bytes are first freed. So
the arrays and the kept blocks together take no more than the arrays alone have at some time.
"""

import os
from collections.abc import Callable

from opskit.backends.cpu import compilation
from opskit.backends.cpu.launcher import address_of, record
from opskit.backends.cpu.machine import fetch_add
from opskit.backends.memory import call_address, field, put
from opskit.internals import numpy_allocators
from opskit.internals.cpython_objects import immortal
from opskit.kernels.primitives import bookkeeping, inlined

MIN_BYTES, MAX_BLOCKS = 2**17, 32  # glibc keeps smaller blocks by itself
MAX_BYTES = 2**28  # in all, since memory that is not NumPy's makes no room
# The pool: NumPy's own functions, and then its state. A thread that is not the only one of its
# VISITORS passes it by. SMALL counts the bytes of small arrays for which it has yet to make room.
# Each block's address and size follow, from the oldest on.
MALLOC, CALLOC, FREE, IS_OPEN, VISITORS, SMALL, KEPT, COUNT, BLOCKS = range(9)
_ALL = 2**62
_pool = immortal(record({}, BLOCKS + 2 * MAX_BLOCKS))


@inlined
def _remove(pool: int, number: int) -> int:
    block, count = field(pool, BLOCKS + 2 * number), field(pool, COUNT) - 1
    put(pool, KEPT, field(pool, KEPT) - field(pool, BLOCKS + 2 * number + 1))
    for at in range(BLOCKS + 2 * number, BLOCKS + 2 * count):
        put(pool, at, field(pool, at + 2))
    put(pool, COUNT, count)
    return block


@inlined
def _make_room(pool: int, size: int) -> None:
    while size > 0 and field(pool, COUNT):
        freed = field(pool, BLOCKS + 1)
        call_address(field(pool, FREE), (0, _remove(pool, 0), freed))
        size -= freed


@inlined
def _take(pool: int, size: int, may_be_used: bool) -> int:
    """A block of that size, or 0 once there is room for one."""
    block = 0
    if size < MIN_BYTES:
        size += field(pool, SMALL)
        put(pool, SMALL, size if size < 8 * MIN_BYTES else 0)
        size, may_be_used = 0 if size < 8 * MIN_BYTES else size, False
    if size and field(pool, COUNT):
        if not fetch_add(pool, VISITORS, 1):
            number = field(pool, COUNT) - 1 if may_be_used else -1  # the newest is in the cache
            while number >= 0 and field(pool, BLOCKS + 2 * number + 1) != size:
                number -= 1
            block = _remove(pool, number) if number >= 0 else 0
            _make_room(pool, 0 if block else size)
        fetch_add(pool, VISITORS, -1)
    return block


@bookkeeping
def allocate(pool: int, size: int) -> int:
    return _take(pool, size, True) or call_address(field(pool, MALLOC), (0, size))


@bookkeeping
def allocate_zeros(pool: int, count: int, itemsize: int) -> int:
    """Fresh pages take no memory until they are written."""
    _take(pool, count * itemsize, False)
    return call_address(field(pool, CALLOC), (0, count, itemsize))


@bookkeeping
def free(pool: int, block: int, size: int) -> int:
    """A pool that is closed is emptied too."""
    is_kept = False
    if size < MIN_BYTES:
        put(pool, SMALL, max(0, field(pool, SMALL) - size))
    else:
        if not fetch_add(pool, VISITORS, 1):
            count, kept = field(pool, COUNT), field(pool, KEPT) + size
            is_kept = (
                bool(field(pool, IS_OPEN) and block) and count < MAX_BLOCKS and kept <= MAX_BYTES
            )
            if is_kept:
                put(pool, BLOCKS + 2 * count, block)
                put(pool, BLOCKS + 2 * count + 1, size)
                put(pool, COUNT, count + 1)
                put(pool, KEPT, kept)
            _make_room(pool, 0 if field(pool, IS_OPEN) else _ALL)
        fetch_add(pool, VISITORS, -1)
    if not is_kept:
        call_address(field(pool, FREE), (0, block, size))
    return 0


_FUNCTIONS: list[Callable[..., int]] = [allocate, allocate_zeros, free]
_handlers: list[tuple[object, Callable[[int, int, int], None]]] = []  # racing threads use the first


def sources() -> list[compilation.Source]:
    """Those that `start` would compile."""
    return [] if _handlers else [(compilation.source_for(x), "function") for x in _FUNCTIONS]


def _new_handler() -> tuple[object, Callable[[int, int, int], None]]:
    """With its `free`. An array holds its handler, and may outlive this module."""
    compilation.prepare(sources())
    malloc, calloc, own_free = map(compilation.own_function, _FUNCTIONS)
    _, _pool[MALLOC], _pool[CALLOC], realloc, _pool[FREE] = numpy_allocators.default_allocator()
    allocator = numpy_allocators.Allocator(address_of(_pool), malloc, calloc, realloc, own_free)
    return numpy_allocators.new_handler(b"opskit", allocator), numpy_allocators.FREE(own_free)


def start() -> None:
    """For this thread's arrays, unless the user has chosen an allocator. Always `stop` it."""
    if not _handlers:
        _handlers.append(_new_handler())
    if numpy_allocators.get_handler() is numpy_allocators.DEFAULT_HANDLER:
        numpy_allocators.set_handler(_handlers[0][0])
    _pool[IS_OPEN] = 1


def stop() -> None:
    """It frees the blocks of all threads."""
    _pool[IS_OPEN] = 0
    for handler, own_free in _handlers[:1]:
        own_free(address_of(_pool), 0, _ALL)
        if numpy_allocators.get_handler() is handler:
            numpy_allocators.set_handler(numpy_allocators.DEFAULT_HANDLER)


if os.name == "posix":  # a worker that is forked within a call never ends that call
    os.register_at_fork(after_in_child=stop)

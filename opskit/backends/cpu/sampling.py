"""The serial steps of shuffling and of weighted choice, as C functions over addresses."""

import ctypes
from functools import cache

import numpy as np

from opskit.backends.cpu import compilation
from opskit.backends.cpu.machine import prefetch
from opskit.backends.cpu.simd import keep_scalar
from opskit.backends.memory import field, load, store
from opskit.kernels.primitives import Function, Number, inlined, mul, select

AHEAD = 128  # items between a prefetch and its use. With 32, Zen 5 takes two fifths longer.


@cache
def _compiled(function: Function, holds_gil: bool) -> Function:
    kind = ctypes.PYFUNCTYPE if holds_gil else ctypes.CFUNCTYPE
    prototype = kind(ctypes.c_int64, *[ctypes.c_int64] * function.__code__.co_argcount)
    return prototype(compilation.own_function(function))


def run(function: Function, *operands: int | np.ndarray, holds_gil: bool = False) -> None:
    """An array stands for its address."""
    numbers = (x.ctypes.data if isinstance(x, np.ndarray) else x for x in operands)
    _compiled(function, holds_gil)(*numbers)


@inlined
def _exchange(here: int, there: int, kind: Number) -> None:
    first, second = load(here, 0, kind), load(there, 0, kind)
    store(here, 0, second)
    store(there, 0, first)


def swap_items(items: int, stride: int, size: int, partners: int, count: int) -> int:
    """Fisher and Yates's shuffle, for items of `size` bytes."""
    for i in range(count):
        here, there = items + stride * i, items + stride * field(partners, i)
        prefetch(items + stride * field(partners, min(i + AHEAD, count - 1)))
        if size == 8:
            _exchange(here, there, np.int64)
        elif size == 4:
            _exchange(here, there, np.int32)
        else:
            for at in range(0, size & -8, 8):
                _exchange(here + at, there + at, np.int64)
            for at in range(size & -8, size):
                _exchange(here + at, there + at, np.int8)
                keep_scalar()
    return 0


@inlined
def _find(table: int, mask: int, place: int) -> int:
    """Its slot, or a free one. A slot holds a place plus 1, and its item less the place."""
    slot = place & mask
    while field(table, 2 * slot) != 0 and field(table, 2 * slot) != place + 1:
        slot = (slot + 1) & mask
    return 2 * slot


def swap_sparsely(table: int, mask: int, partners: int, count: int) -> int:
    """Replace the partners by the start of a shuffled range. `table` starts as zeros."""
    for i in range(count):
        j = field(partners, i)
        prefetch(table + 16 * (field(partners, min(i + AHEAD, count - 1)) & mask))
        mine, slot = i + field(table, _find(table, mask, i) + 1), _find(table, mask, j)
        store(partners, i, j + field(table, slot + 1))
        store(table, slot, j + 1)
        store(table, slot + 1, mine - j)
    return 0


def search(sums: int, guide: int, buckets: int, fractions: int, count: int) -> int:
    """Replace each fraction by the index of the first sum above it. The last sum is 1.

    A guide table (Chen and Asau, 1974) says where to start. `buckets` is a power of two.
    """
    index = 0
    for bucket in range(buckets):
        while mul(load(sums, index, np.float64), buckets) <= bucket:
            index += 1
        store(guide, bucket, index)
    for i in range(count):
        fraction = load(fractions, i, np.float64)
        index = field(guide, np.int64(mul(fraction, buckets)))
        index += select(load(sums, index, np.float64) <= fraction, 1, 0)  # spares most a branch
        while load(sums, index, np.float64) <= fraction:
            index += 1
        store(fractions, i, index)
    return 0

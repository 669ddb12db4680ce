"""Compiled code that numbers the commonest calls, in a tenth of the time that `key_of` takes.

Those are calls on Python numbers and dense arrays of one shape, with no keyword but `out`. Two that
have the same number have the same elastic key. It spares a call 1.3 of its 3 µs on Zen 5.
"""

from array import array
from functools import cache

import numpy as np

from opskit.backends.cpu.launcher import builtin, python_function
from opskit.backends.memory import call_address, field, load, scratch
from opskit.internals.numpy_internals import (
    C_CONTIGUOUS,
    DATA_OFFSET,
    DTYPE_OFFSET,
    FLAGS_OFFSET,
    RANK_OFFSET,
    SHAPE_OFFSET,
    TYPE_OFFSET,
)
from opskit.kernels.primitives import bookkeeping, inlined
from opskit.runtime.plan_cache import PLAIN_DTYPES

# The record has C functions, a name, and then types and dtypes. It ends with 0.
_FUNCTIONS = ["Tuple_Size", "Tuple_GetItem", "Dict_Size", "Dict_GetItem"]
_FUNCTIONS += ["Long_AsLongLongAndOverflow", "Long_FromLongLong"]
TUPLE_SIZE, TUPLE_ITEM, DICT_SIZE, DICT_ITEM, READ_INT, NEW_INT, OUT, NDARRAY, INT = range(9)
_OBJECTS = "out", np.ndarray, int, float, *PLAIN_DTYPES
MAX_OPERANDS, KIND_BITS = 8, 5


@inlined
def _kind(record: int, x: int) -> int:
    """The position of a number's type or of a dense array's dtype in the record, or else 0."""
    kind = field(x + TYPE_OFFSET, 0)
    if kind == field(record, NDARRAY) and load(x + FLAGS_OFFSET, 0, np.uint32) & C_CONTIGUOUS:
        kind = field(x + DTYPE_OFFSET, 0)
    elif kind == field(record, INT):
        overflow = scratch(8)
        call_address(field(record, READ_INT), (x, overflow))
        if load(overflow, 0, np.int32):
            return 0
    at = INT
    while field(record, at) and field(record, at) != kind:
        at += 1
    return at if field(record, at) else 0


@inlined
def _size_if_alike(x: int, model: int) -> int:
    size, rank = 1, load(x + RANK_OFFSET, 0, np.int32)
    if rank != load(model + RANK_OFFSET, 0, np.int32):
        return 0
    for axis in range(np.int64(rank)):
        extent = field(field(x + SHAPE_OFFSET, 0), axis)
        if extent != field(field(model + SHAPE_OFFSET, 0), axis):
            return 0
        size *= extent
    return size


@inlined
def _number(record: int, args: int, keywords: int) -> int:
    given = call_address(field(record, TUPLE_SIZE), (args,))
    count = given + call_address(field(record, DICT_SIZE), (keywords,))
    if count > min(given + 1, MAX_OPERANDS):
        return 0
    kinds, model, size, first, second, x = count - given, 0, 0, 0, 0, 0
    for at in range(count):
        if at < given:
            x = call_address(field(record, TUPLE_ITEM), (args, at))
        else:
            x = call_address(field(record, DICT_ITEM), (keywords, field(record, OUT)))
        kind = _kind(record, x) if x else 0
        if not kind:
            return 0
        if field(x + TYPE_OFFSET, 0) == field(record, NDARRAY):
            model = model if model else x
            size = _size_if_alike(x, model)
            if size < 2:
                return 0
        first, second = x if at == 0 else first, x if at == 1 else second
        kinds = kinds << KIND_BITS | kind
    dropped = 0
    while size >> dropped >= 8:  # as `size_class` does
        dropped += 1
    is_in_place = (count > 2) & ((x == first) | (x == second))
    return (kinds << 10 | is_in_place << 9 | dropped << 3 | size >> dropped) if size else 0


@bookkeeping
def number_of_call(bound: int, arguments: int, count: int) -> int:
    record = field(bound + DATA_OFFSET, 0)
    found = _number(record, field(arguments, 0), field(arguments, 1))
    return call_address(field(record, NEW_INT), (found,))


def number(args: tuple[object, ...], keywords: dict[str, object]) -> int:
    """0 for any other call, and for all until `start`, since small calls must not import Numba."""
    return 0


@cache
def start() -> None:
    functions = (python_function(f"Py{name}") for name in _FUNCTIONS)
    globals()["number"] = builtin(number_of_call, array("q", [*functions, *map(id, _OBJECTS), 0]))

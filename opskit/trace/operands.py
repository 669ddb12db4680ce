"""What an operand of a recorded call can be."""

from collections.abc import Callable, Iterable, Sequence
from types import EllipsisType, NoneType, UnionType
from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, as_result
from opskit.backends.cuda.producers import is_on_device
from opskit.internals.numpy_internals import NO_VALUE
from opskit.random.recipes import Method
from opskit.trace.tree import Tracer

# Other subclasses change the operators.
ARRAYS: frozenset[type] = frozenset({np.ndarray, np.memmap})
# These are values, so a new one finds the same edge.
NUMBERS: frozenset[type] = frozenset(
    {int, float, complex, *(np.dtype(x).type for x in "?bBhHiIlLqQefdFD")}
)
NUMBERS_AND_BOOL = NUMBERS | {bool}
TIMES: frozenset[type] = frozenset({np.datetime64, np.timedelta64})
# An edge holds for one of these alone, as it does for one dtype.
CONSTANTS: frozenset[type] = frozenset(
    {bool, str, type, NoneType, EllipsisType, UnionType, type(NO_VALUE), Method}
)
MAX_ITEMS = 64  # of a list or a tuple
MAX_DEPTH = 4  # of tuples or lists within each other, which are searched for arrays
MAX_OPERANDS = 128  # of a call, with the items at every depth
_BASIC_KEYS = frozenset({int, str, NoneType, EllipsisType, np.int64})
_BOUNDS = NUMBERS_AND_BOOL | {NoneType}
_KNOWN = ARRAYS | NUMBERS | TIMES | CONSTANTS | {Tracer, DeviceArray}


def is_constant(x: object) -> bool:
    return type(x) in CONSTANTS or issubclass(type(x), np.dtype)


def is_pending(x: object) -> bool:
    return type(x) is Tracer and x.value is None


def is_basic_key(key: Any) -> bool:
    """Whether it gives a view or an element, and reads no array. An inner tuple is a gather."""
    for x in key if type(key) is tuple else (key,):
        if type(x) is slice:
            if not _BOUNDS.issuperset((type(x.start), type(x.stop), type(x.step))):
                return False
        elif type(x) not in _BASIC_KEYS:
            return False
    return True


def items_of(x: Any) -> Sequence[Any] | None:
    """Of a slice, a list or a tuple."""
    if type(x) is slice:
        return x.start, x.stop, x.step
    return x if type(x) in (tuple, list) else None


def foreign_type(args: Iterable[Any], on_device: bool) -> type | None:
    """That of the first operand which no rule knows. Device arrays are known if `on_device`."""
    operands = [*args]
    for x in operands:
        kind = type(x.value if type(x) is Tracer else x)
        if kind in _KNOWN or issubclass(kind, np.dtype):
            continue
        room = min(MAX_ITEMS, MAX_OPERANDS - len(operands))
        if (items := items_of(x)) is not None and len(items) <= room:
            operands += items
        elif not (on_device and is_on_device(x)):
            return kind
    return None


def has_sequence(args: Iterable[object]) -> bool:
    return not {list, tuple}.isdisjoint(map(type, args))


def real(x: Any) -> Any:
    """What other code gets for `x`, which must not be pending."""
    if type(x) is not Tracer:
        return x
    if (value := x.value) is None:
        raise RuntimeError("this array was lost when its fused function failed to compute it")
    return as_result(value) if type(value) is DeviceArray else value


def invoke(function: Callable[..., Any], args: Sequence[object], names: Sequence[str]) -> Any:
    """The last of the arguments have these `names`."""
    if not names:
        return function(*args)
    count = len(args) - len(names)
    return function(*args[:count], **dict(zip(names, args[count:], strict=True)))

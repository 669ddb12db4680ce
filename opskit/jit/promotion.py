"""The dtypes in a body: NumPy's promotion, in which Python's numbers are weak."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from opskit.ir.builder import INT64
from opskit.jit.program import Scalar, Unsupported

UINT64 = np.dtype("Q")
_WEAK = {"i": 0, "f": 0.0, "c": 0j}


def is_number(x: object) -> bool:
    return isinstance(x, Scalar | int | float | complex | np.bool | np.number)


def is_weak(x: Any) -> bool:
    return x.is_weak if type(x) is Scalar else not isinstance(x, np.generic | bool)


def dtype_of(x: Any) -> np.dtype:
    if not is_number(x):
        raise Unsupported(f"a number is needed, not {type(x).__name__}")
    if isinstance(x, int) and is_weak(x):
        return INT64
    return x.dtype if type(x) is Scalar else np.asarray(x).dtype


def fits(x: Any, dtype: np.dtype) -> bool:
    """Whether an integer dtype surely holds the integer `x`."""
    if type(x) is Scalar:
        return np.can_cast(x.dtype, dtype)
    return np.iinfo(dtype).min <= int(x) <= np.iinfo(dtype).max


def common(values: Sequence[Any]) -> tuple[np.dtype, bool]:
    """The dtype in which numbers meet, and whether it is weak.

    A Python int that may not fit makes it 64 bits wide, where NumPy would raise OverflowError.
    """
    weak = [x for x in values if is_weak(x)]
    strong = [dtype_of(x) for x in values if not is_weak(x)]
    dtype = np.result_type(*strong, *(_WEAK[dtype_of(x).kind] for x in weak))
    if dtype.kind in "iu" and not all(fits(x, dtype) for x in weak):
        if not all(fits(x, INT64) or fits(x, UINT64) for x in weak):
            raise Unsupported("an integer does not fit in 64 bits")
        is_signed = dtype != UINT64 and all(fits(x, INT64) for x in weak)
        dtype = INT64 if is_signed else UINT64
    return dtype, bool(weak) and dtype != UINT64 and all(x.kind == "b" for x in strong)


def is_same(x: Any, y: Any) -> bool:
    if x is y or type(x) is not type(y) or type(x) is Scalar:
        return x is y
    if isinstance(x, tuple):
        return len(x) == len(y) and all(map(is_same, x, y))
    return (is_number(x) or type(x) is str) and repr(x) == repr(y)


def join(values: Sequence[Any], variables: Collection[Scalar] = (), is_total: bool = True) -> Any:
    """What stands for any of `values`: with a variable wherever they differ.

    One of `variables` is used again if its type will do. Unless it `is_total`, there is also a path
    that brings no value.
    """
    first = values[0]
    if isinstance(first, tuple):
        if all(isinstance(x, tuple) and len(x) == len(first) for x in values):
            items = [join(parts, variables, is_total) for parts in zip(*values, strict=True)]
            return tuple.__new__(type(first), items)
    elif all(is_same(first, x) for x in values) and (is_total or not is_number(first)):
        return first
    elif all(map(is_number, values)):
        kind = common(values)
        is_kept = type(first) is Scalar and first in variables
        return first if is_kept and (first.dtype, first.is_weak) == kind else Scalar(*kind)
    raise Unsupported("a variable holds things of different kinds")


def scalars_in(value: Any) -> list[Scalar]:
    if isinstance(value, tuple):
        return [scalar for item in value for scalar in scalars_in(item)]
    return [value] * (type(value) is Scalar)

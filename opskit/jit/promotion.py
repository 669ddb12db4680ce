"""The types in a body. Integers meet in 64 bits, and floats as in NumPy or as in Numba."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opskit.ir.builder import INT64
from opskit.jit.program import WEAK, Scalar, Type, Unsupported

UINT64 = np.dtype("Q")
# What a uint64 makes with a negative constant: `return -1` beside one must not be 2**64 - 1.
SIGNED = Type(INT64, "q")
_PYTHON_ZEROS = {"i": 0, "u": 0, "f": 0.0, "c": 0j}


def is_number(x: object) -> bool:
    return isinstance(x, Scalar | int | float | complex | np.bool | np.number)


def type_of(x: Any) -> Type:
    if not is_number(x):
        raise Unsupported(f"a number is needed, not {type(x).__name__}")
    if type(x) is Scalar:
        return Type(x.dtype, x.meets_as)
    if isinstance(x, np.generic | bool):
        return Type(np.asarray(x).dtype)
    if isinstance(x, int):
        return Type(INT64 if x < 2**63 else UINT64, WEAK)
    return Type(np.asarray(x).dtype, WEAK)


def dtype_of(x: Any) -> np.dtype:
    return type_of(x).dtype


def is_weak(x: Any) -> bool:
    return type_of(x).meets_as == WEAK


def fits(x: Any, dtype: np.dtype) -> bool:
    """Whether an integer dtype surely holds the integer `x`."""
    if type(x) is Scalar:
        return np.can_cast(x.dtype, dtype)
    return np.iinfo(dtype).min <= int(x) <= np.iinfo(dtype).max


def common(values: Sequence[Any], as_numba: bool) -> Type:
    """The type in which numbers are computed together. In Numba no number is weak."""
    types = list(map(type_of, values))
    has_floats = any(x.dtype.kind in "fc" for x in types)
    if as_numba and has_floats:
        types = [Type(x.dtype) for x in types]
    weak = [_PYTHON_ZEROS[x.dtype.kind] for x in types if x.meets_as == WEAK]
    strong = [np.dtype(x.meets_as or x.dtype) for x in types if x.meets_as != WEAK]
    dtype = np.result_type(*strong, *weak)
    stays_weak = weak and all(x.kind == "b" for x in strong)
    if dtype.kind == "b" or has_floats:
        return Type(dtype, WEAK if stays_weak else "")
    if UINT64 not in (x.dtype for x in types):
        nominal = dtype.char if dtype.itemsize < 8 else ""
        return SIGNED if SIGNED in types else Type(INT64, WEAK if stays_weak else nominal)
    if SIGNED in types or any(type(x) is not Scalar and x < 0 for x in values):
        return SIGNED
    return Type(UINT64, WEAK if stays_weak else "")


def either(values: Sequence[Any], as_numba: bool) -> Type:
    """The type of a variable that holds any of these numbers."""
    first, *others = map(type_of, values)
    return first if all(x == first for x in others) else common(values, as_numba)


def is_same(x: Any, y: Any) -> bool:
    if x is y or type(x) is not type(y) or type(x) is Scalar:
        return x is y
    if isinstance(x, tuple):
        return len(x) == len(y) and all(map(is_same, x, y))
    return (is_number(x) or type(x) is str) and repr(x) == repr(y)


def scalars_in(value: Any) -> list[Scalar]:
    if isinstance(value, tuple):
        return [scalar for item in value for scalar in scalars_in(item)]
    return [value] * (type(value) is Scalar)

"""What the way of a call depends on, so that it can be remembered: everything but its values."""

from typing import Any

import numpy as np
from numpy import ndarray

from opskit.plans.producers import is_on_device
from opskit.plans.sizes import size_class

SCALARS: set[Any] = {bool, int, float, complex, *(np.dtype(c).type for c in "?bBhHiIlLqQefdFD")}
_SETTINGS = {str, type, type(None)}

# A key starts with whether the operands go to a plan as they are, and whether any size would do.
IS_PLAIN, IS_DENSE = range(2)
Key = tuple[Any, ...]


def key_of(values: tuple[Any, ...], by_value: bool, by_class: bool, setting: Any) -> Key | None:
    """For a call's operands and keywords' values, or None if it cannot be remembered.

    Scalars count `by_value`, or by their type alone. With `by_class`, dense arrays of one shape
    count by the class of their size, since many programs never meet the same length twice.
    """
    parts: list[Any] = []
    arrays, is_plain = [], True
    for x in values:
        kind = type(x)
        if kind is not ndarray:
            if kind in SCALARS:
                if kind is int and not -(2**63) <= x < 2**63:  # which has another dtype
                    return None
                parts.append((kind, x) if by_value or kind is bool else kind)
                continue
            if not isinstance(x, ndarray):
                if (part := _other_part(x)) is None:
                    return None
                parts.append(part)
                continue
            if is_on_device(x):
                return None
            x, is_plain = np.asarray(x), False
        if (dtype := x.dtype).metadata is not None:
            return None
        # Equal dtypes may differ, as long and long long do.
        parts.append((kind, dtype.num, dtype, x.ndim))
        if x.ndim:
            arrays.append(x)
        elif by_value:
            parts.append(x.tobytes())
    if not arrays:
        return is_plain and ndarray not in map(type, values), False, setting, *parts
    shape, size = arrays[0].shape, arrays[0].size
    by_class = by_class and size > 1
    for x in arrays:
        if not (by_class and x.shape == shape and x.flags.c_contiguous and x.dtype.isnative):
            return is_plain, False, setting, *parts, *[(x.shape, x.strides) for x in arrays]
    return is_plain, True, setting, *parts, size_class(size)


def _other_part(x: Any) -> Any:
    if type(x) in _SETTINGS:
        return "setting", x
    dtype = x.dtype if type(x) in (np.datetime64, np.timedelta64) else x
    if isinstance(dtype, np.dtype) and dtype.metadata is None:
        return type(x), dtype.num, dtype
    return None

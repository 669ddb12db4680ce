"""A cache of plans, and the key of a call: everything about it but its values."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy import ndarray

from opskit.runtime.error_state import watches_underflow
from opskit.runtime.layouts import OffHostArray
from opskit.runtime.options import Options

MAX_PLANS = 4096
PLAIN_DTYPES = [*map(np.dtype, "?bBhHiIlLqQefdFD")]
SCALARS: set[type] = {bool, int, float, complex, *(x.type for x in PLAIN_DTYPES)}
SETTINGS: set[type] = {str, type, type(None), type(...)}
# NumPy has one object for each of these. Its identity tells long from long long, which are equal.
_code_by_id = {id(x): x.char for x in PLAIN_DTYPES}.get

# A key ends with whether it stands for dense arrays of any shape within a class of sizes.
Key = tuple[object, ...]
T = TypeVar("T")
plans: dict[Key | None, Any] = {}


def size_class(size: int) -> int:
    """`size` cut to its three leading bits, which takes off less than a fifth."""
    dropped = size.bit_length() - 3
    return size >> dropped << dropped if dropped > 0 else size


def _time_code(dtype: np.dtype) -> str | None:
    """With its unit."""
    is_plain = dtype.kind in "mM" and dtype.isnative and dtype.metadata is None
    return dtype.str if is_plain else None


def key_of(
    subject: object,
    options: Options,
    operands: Sequence[object],
    keywords: Mapping[str, object],
    is_elastic: bool = False,
) -> Key | None:
    """None if an argument is no plain array, scalar or setting. Only keywords count by value.

    Many programs never meet the same length twice. So if the plan `is_elastic`, dense arrays of
    one shape count by their class of sizes alone.
    """
    values: Sequence[Any] = (*operands, *keywords.values()) if keywords else operands
    parts: list[object] = []
    shape, size = None, 0
    for x in values:
        code = (_code_by_id(id(x.dtype)) or _time_code(x.dtype)) if type(x) is ndarray else None
        if code and x.flags.c_contiguous:
            if not shape:
                shape, size = x.shape, x.size
            elif x.shape != shape:
                code = None
            if code and shape:
                parts.append(code)
                continue
        if (part := _part(x, len(parts) >= len(operands))) is None:
            return None
        parts.append(part)
        if is_elastic:
            is_elastic = type(x) is type or (type(x) is not tuple and getattr(x, "ndim", 0) == 0)
    is_in_place = len(values) > 2 and (x is values[0] or x is values[1])
    is_elastic = is_elastic and size > 1
    form = size_class(size) if is_elastic else shape
    return subject, options, watches_underflow(), is_in_place, form, *keywords, *parts, is_elastic


def _part(x: Any, by_value: bool) -> object:
    kind = type(x)
    if kind in SCALARS:
        if kind is int and not -(2**63) <= x < 2**63:  # which NumPy gives another dtype
            return None
        return (kind, x) if by_value else kind
    if kind in SETTINGS:
        return kind, x
    if isinstance(x, OffHostArray):
        return x.key
    if kind is tuple and by_value:
        parts = tuple(_part(item, by_value) for item in x)
        return None if None in parts else parts
    is_array = kind is ndarray
    dtype = x.dtype if is_array or kind in (np.datetime64, np.timedelta64) else x
    if not isinstance(dtype, np.dtype) or dtype.metadata is not None:  # equality overlooks it
        return None
    return kind, dtype.num, dtype, is_array and (x.shape, x.strides)


def remember(key: Key | None, plan: T, plans: dict[Key | None, Any] = plans) -> T:
    if key is not None:
        if len(plans) >= MAX_PLANS:
            plans.clear()
        plans[key] = plan
    return plan

"""What the way of a call depends on, so that it can be remembered: everything but its values."""

from operator import attrgetter
from typing import Any

import numpy as np
from numpy import ndarray

from opskit.backends.cuda.producers import is_on_device
from opskit.frontend.arguments import is_in_place
from opskit.runtime.error_state import watches_underflow
from opskit.runtime.options import Options
from opskit.runtime.sizes import size_class

SCALARS: set[Any] = {bool, int, float, complex, *(np.dtype(c).type for c in "?bBhHiIlLqQefdFD")}
_SETTINGS = {str, type, type(None)}
_layout = attrgetter("__class__", "dtype", "shape", "strides")

# A key starts with whether no operand or result needs wrapping, and whether they are dense.
IS_PLAIN, IS_DENSE = range(2)
Key = tuple[Any, ...]


def given_outputs(ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if "out" not in keywords:
        return args[ufunc.nin :]
    out = keywords["out"]
    return out if type(out) is tuple else (out,)


def key_of(
    ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any], options: Options
) -> Key | None:
    """None for a call that cannot be remembered."""
    values, is_plain = args, True
    parts: list[Any] = [options, watches_underflow(), len(args), *keywords]
    if keywords or len(args) > ufunc.nin:
        outputs = given_outputs(ufunc, args, keywords)
        for name, value in keywords.items():
            values += outputs if name == "out" else (value,)
        parts += len(outputs), outputs and is_in_place(args[: ufunc.nin], outputs)
    arrays, by_value = [], ufunc is np.power  # which has shortcuts for some exponents
    for x in values:
        kind = type(x)
        if kind is not ndarray:
            if not isinstance(x, ndarray):
                if (part := _part(x, by_value)) is None:
                    return None
                parts.append(part)
                continue
            if is_on_device(x):
                return None
            x, is_plain = np.asarray(x), False
        if (dtype := x.dtype).metadata is not None:
            return None
        parts += kind, dtype.num, dtype, x.ndim  # long and long long are equal, but not the same
        if x.ndim:
            arrays.append(x)
        elif by_value:
            parts.append(x.tobytes())
    if not arrays:
        return is_plain and ndarray not in map(type, values), False, *parts
    if "order" not in keywords and _are_dense(arrays):
        return is_plain, True, *parts, size_class(arrays[0].size)  # lengths seldom recur exactly
    return is_plain, False, *parts, *[(x.shape, x.strides) for x in arrays]


def outline_of(args: tuple[Any, ...], keywords: dict[str, Any], options: Options) -> list[Any]:
    """Quicker than a key, and enough to tell that NumPy serves again, unless it holds a None."""
    values = (*args, *keywords.values())
    parts = [_layout(x) if isinstance(x, ndarray) else _part(x, False) for x in values]
    return [options, len({*map(id, values)}), *keywords, *parts]  # one value fewer is in place


def _are_dense(arrays: list[np.ndarray]) -> bool:
    shape = arrays[0].shape
    for x in arrays:
        if x.shape != shape or not (x.flags.c_contiguous and x.dtype.isnative):
            return False
    return arrays[0].size > 1


def _part(x: Any, by_value: bool) -> Any:
    """What counts of an argument that is no array, or None if that is unknown."""
    kind = type(x)
    if kind in SCALARS:
        if kind is int and not -(2**63) <= x < 2**63:  # which has another dtype
            return None
        return (kind, x) if by_value or kind is bool else kind
    if kind in _SETTINGS:
        return kind, x
    dtype = x.dtype if kind in (np.datetime64, np.timedelta64) else x
    if isinstance(dtype, np.dtype) and dtype.metadata is None:
        return kind, dtype.num, dtype
    return None

"""NumPy's helpers that take differences along an axis."""

from typing import Any

import numpy as np

from opskit.compositions.common import along
from opskit.compositions.joining import joined
from opskit.compositions.parameters import Axes, Axis, Edge, Integer, Plain, RealList, is_scalar
from opskit.compositions.registry import composition
from opskit.frontend.arguments import Fallback
from opskit.internals.numpy_internals import NO_VALUE
from opskit.trace.rules.elementwise import kind_of
from opskit.trace.symbols import Array

_FORWARD, _BACKWARD = (-1.5, 2.0, -0.5), (0.5, -2.0, 1.5)  # one-sided differences of second order


def _edge(a: Array, axis: int, value: Any) -> Array:
    if not is_scalar(value):
        return value
    shape = *a.shape[:axis], 1, *a.shape[axis + 1 :]
    return np.full_like(a, value, kind_of(value), order="C", shape=shape)


@composition()
def diff(a: Plain, n: Integer, axis: Axis, prepend: Edge, append: Edge) -> Array:
    if not 0 < n < a.shape[axis]:
        raise Fallback("the order is not positive, or leaves no element")
    parts = [_edge(a, axis, x) for x in (prepend, a, append) if x is not NO_VALUE]
    a = joined(parts, axis) if len(parts) > 1 else a
    differ = np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = differ(a[along(axis, 1, None)], a[along(axis, None, -1)])
    return a


def _slope(f: Array, axis: int, h: Any, edge_order: int) -> Array:
    """Central differences within, and one-sided ones at the two ends."""
    n, slope = f.shape[axis], np.empty_like(f)
    slope[along(axis, 1, -1)] = (f[along(axis, 2, n)] - f[along(axis, 0, -2)]) / (2.0 * h)
    for end, first, weights in ((0, 0, _FORWARD), (n - 1, n - 1 - edge_order, _BACKWARD)):
        x, y = f[along(axis, first, first + 1)], f[along(axis, first + 1, first + 2)]
        if edge_order == 1:
            edge = (y - x) / h
        else:
            z = f[along(axis, first + 2, first + 3)]
            edge = weights[0] / h * x + weights[1] / h * y + weights[2] / h * z
        slope[along(axis, end, end + 1)] = edge
    return slope


@composition()
def gradient(
    f: Plain, varargs: RealList, axis: Axes, edge_order: Integer
) -> Array | tuple[Array, ...]:
    if edge_order not in (1, 2) or len(varargs) not in (0, 1, len(axis)) or not all(varargs):
        raise Fallback("the order or the spacings are unusual")
    if f.dtype == bool or not axis or any(f.shape[each] < 3 for each in axis):
        raise Fallback("the array is of bools, or too short")
    spacings = varargs if len(varargs) == len(axis) else (varargs or [1.0]) * len(axis)
    f = f if f.dtype.kind in "fc" else f.astype(np.float64)
    slopes = tuple(_slope(f, each, h, edge_order) for each, h in zip(axis, spacings, strict=True))
    return slopes[0] if len(axis) == 1 else slopes

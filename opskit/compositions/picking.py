"""NumPy's helpers that pick elements by their positions."""

from typing import Any

import numpy as np

from opskit.compositions.common import INTP, Value
from opskit.compositions.parameters import Array, Axis, Count, Plain
from opskit.compositions.registry import composition
from opskit.frontend.arguments import Fallback
from opskit.schedule.forms import dense
from opskit.schedule.sizes import Int
from opskit.trace.rules.gathers import gather
from opskit.trace.rules.sources import counting


def _positions(a: Array, axis: int, start: Int = 0) -> Any:
    """Those along one axis, which broadcast against `a`."""
    found = counting(start, 1, dense(INTP, (a.shape[axis],), [0], a.form.on_device))
    return found[(..., *[None] * (a.ndim - 1 - axis))]


@composition()
def take_along_axis(arr: Array, indices: Array, axis: Axis) -> Value:
    if indices.dtype.kind not in "iu" or indices.ndim != arr.ndim:
        raise ValueError("the indices are no integers, or have another rank")
    return gather(arr, [indices if k == axis else _positions(arr, k) for k in range(arr.ndim)])


def _is_below(m: Plain, k: Int) -> Any:
    """Or on the diagonal."""
    if m.ndim < 2 or abs(k) > 2**62:
        raise Fallback("the array is a vector, or the diagonal is far away")
    return _positions(m, m.ndim - 2) >= _positions(m, m.ndim - 1, -k)


@composition()
def tril(m: Plain, k: Count) -> Any:
    return np.where(_is_below(m, k), m, m.dtype.type(0))


@composition()
def triu(m: Plain, k: Count) -> Any:
    return np.where(_is_below(m, k - 1), m.dtype.type(0), m)

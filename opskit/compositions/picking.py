"""NumPy's helpers that pick elements by their positions."""

from typing import Any

import numpy as np

from opskit.compositions.common import INTP, Value
from opskit.compositions.parameters import Anything, Array, Axis, Plain
from opskit.compositions.registry import composition
from opskit.frontend.arguments import Fallback
from opskit.schedule.forms import dense
from opskit.schedule.sizes import Int
from opskit.trace.rules.elementwise import kind_of
from opskit.trace.rules.gathers import gather
from opskit.trace.rules.sources import counting
from opskit.trace.symbols import integer


def _positions(a: Array, axis: int, start: Int = 0) -> Any:
    """Those along one axis, which broadcast against `a`."""
    found = counting(start, 1, dense(INTP, (a.shape[axis],), [0], a.form.on_device))
    return found[(..., *[None] * (a.ndim - 1 - axis))]


@composition()
def take_along_axis(arr: Array, indices: Array, axis: Axis) -> Value:
    if indices.dtype.kind not in "iu" or indices.ndim != arr.ndim:
        raise ValueError("the indices are no integers, or have another rank")
    return gather(arr, [indices if k == axis else _positions(arr, k) for k in range(arr.ndim)])


def _is_below(m: Plain, k: object, shift: int) -> Any:
    """Or on the diagonal `k + shift`. NumPy computes in the type of `k`, which may overflow."""
    if m.ndim < 2 or kind_of(k) is not int or abs(integer(k)) > 2**62:
        raise Fallback("the array is a vector, or the diagonal is no small int")
    return _positions(m, m.ndim - 2) >= _positions(m, m.ndim - 1, -integer(k) - shift)


@composition()
def tril(m: Plain, k: Anything) -> Any:
    return np.where(_is_below(m, k, 0), m, m.dtype.type(0))


@composition()
def triu(m: Plain, k: Anything) -> Any:
    return np.where(_is_below(m, k, -1), m.dtype.type(0), m)

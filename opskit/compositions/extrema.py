"""The least and the greatest elements, and where they stand."""

import numpy as np

from opskit.compositions.common import (
    INTP,
    Value,
    alarm_if,
    in_c_order,
    leave_bools_to_numpy,
    without_nans,
)
from opskit.compositions.parameters import Axes, Flag, Initial, Mask, OptionalAxis, Ordered, Out
from opskit.compositions.registry import MIN_QUICK_BYTES, composition
from opskit.frontend.arguments import Fallback
from opskit.ir.builder import native
from opskit.trace.rules.reductions import fold, reduce_by

# On Zen 5, NumPy takes 6 ns for a KiB. To start a row it takes 85 ns in `max`, 30 in `max` down the
# columns and 15 in `argmax`. That copies the whole array to search any axis but the last.
COMPARED_ROW, SEARCHED_ROW = (2**14, 2**12), (2**11, MIN_QUICK_BYTES)


def _extreme(name: str, ufunc: np.ufunc) -> object:
    def body(
        a: Ordered, axis: Axes, out: Out, keepdims: Flag, initial: Initial, where: Mask
    ) -> Value:
        result = reduce_by(ufunc, a, axis, None, out, keepdims, initial, where)
        if name.startswith("nan") and result.dtype.kind in "fcmM":
            alarm_if(result != result, RuntimeWarning, "All-NaN slice encountered")
        return result

    body.__name__ = name
    return composition(row_bytes=COMPARED_ROW)(body)


min, max = _extreme("min", np.minimum), _extreme("max", np.maximum)
amin, amax = _extreme("amin", np.minimum), _extreme("amax", np.maximum)
nanmin, nanmax = _extreme("nanmin", np.fmin), _extreme("nanmax", np.fmax)


@composition()
def ptp(a: Ordered, axis: Axes, out: Out, keepdims: Flag) -> Value:
    greatest = reduce_by(np.maximum, a, axis, None, out, keepdims)
    return np.subtract(greatest, reduce_by(np.minimum, a, axis, None, None, keepdims), out=out)


def _position(name: str, worst: float | None = None) -> object:
    """The least index at which the extreme is met. With a `worst` value, a NaN counts as that."""

    def body(a: Ordered, axis: OptionalAxis, out: Out, keepdims: Flag) -> Value:
        axes = tuple(range(a.ndim)) if axis is None else (axis,)
        if out is not None and out.dtype != INTP:
            raise Fallback("the output is not of dtype intp")
        if axes[-1] == a.ndim - 1:
            leave_bools_to_numpy(a)
        if worst is not None and a.dtype.kind == "f":
            is_empty = reduce_by(np.logical_and, np.isnan(a), axes)
            alarm_if(is_empty, ValueError, "All-NaN slice encountered")
            a = without_nans(a, worst)
        first = fold(name.removeprefix("nan"), a, axes, (native(a.dtype), INTP), keepdims)
        if out is None:
            return in_c_order(first)
        if out.shape != first.shape:
            raise ValueError("the output has another shape")
        out[...] = first
        return out

    body.__name__ = name
    return composition(row_bytes=SEARCHED_ROW if worst is None else None)(body)


argmin, nanargmin = _position("argmin"), _position("nanargmin", np.inf)
argmax, nanargmax = _position("argmax"), _position("nanargmax", -np.inf)

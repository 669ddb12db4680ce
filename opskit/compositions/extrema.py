"""The least and the greatest elements, and where they stand."""

from typing import Any

import numpy as np

from opskit.compositions.common import (
    Shape,
    anywhere,
    fmax,
    fmin,
    in_c_order,
    length_of,
    maximum,
    minimum,
    warn_if,
)
from opskit.compositions.parameters import (
    Axes,
    Flag,
    Initial,
    Mask,
    OptionalAxis,
    Ordered,
    Out,
    described,
)
from opskit.frontend.arguments import Fallback
from opskit.frontend.operators import Operator
from opskit.fusion.composition import composition, untraced


def _extreme(name: str, ufunc: Operator) -> Any:
    skips_nans = name.startswith("nan")

    def body(
        a: Ordered, axis: Axes, out: Out, keepdims: Flag, initial: Initial, where: Mask
    ) -> Any:
        result = ufunc.reduce(a, axis, None, out, keepdims, initial, where)
        if skips_nans and result.dtype.kind in "fcmM":
            warn_if(result != result, "All-NaN slice encountered")
        return result

    body.__name__ = name
    return composition()(body)


min, max = _extreme("min", minimum), _extreme("max", maximum)
amin, amax = _extreme("amin", minimum), _extreme("amax", maximum)
nanmin, nanmax = _extreme("nanmin", fmin), _extreme("nanmax", fmax)


@composition()
def ptp(a: Ordered, axis: Axes, out: Out, keepdims: Flag) -> Any:
    greatest = maximum.reduce(a, axis, None, out, keepdims)
    least = minimum.reduce(a, axis, None, None, keepdims)
    return np.subtract(greatest, least) if out is None else np.subtract(out, least, out=out)


@untraced
def _numbering(a: Any, axis: int | None, out: Any) -> tuple[Shape, Shape, Any]:
    """The axes to reduce, and the shape and dtype of the indices that count along them."""
    a = described(a)
    if not a.size or (out is not None and described(out).dtype != np.intp):
        raise Fallback("the array is empty, or the output is not of dtype intp")
    axes = tuple(range(a.ndim)) if axis is None else (axis,)
    shape = tuple(extent if each in axes else 1 for each, extent in enumerate(a.shape))
    is_narrow = a.dtype.itemsize <= 4 and length_of(a.shape, axes) < 2**31  # twice the lanes
    return axes, shape, np.int32 if is_narrow else np.int64


def _position(name: str, ufunc: Operator, worst: Any = None) -> Any:
    """The least index at which the extreme is met. With a `worst` value, a NaN counts as that."""

    def body(a: Ordered, axis: OptionalAxis, out: Out, keepdims: Flag) -> Any:
        axes, shape, dtype = _numbering(a, axis, out)
        length, skips_nans = length_of(a.shape, axes), worst is not None and a.dtype.kind == "f"
        best = (_SKIPPING[ufunc] if skips_nans else ufunc).reduce(a, axes, None, None, True)
        if skips_nans:
            is_best = np.where(a != a, worst, a) == best
        else:
            is_best = (a == best) | (a != a) if a.dtype.kind in "fmM" else a == best
        indices = np.where(is_best, np.arange(length, dtype=dtype, like=a).reshape(shape), length)
        first = minimum.reduce(indices, axes, None, None, keepdims)
        del is_best, indices
        if skips_nans and anywhere(best != best):
            raise ValueError("All-NaN slice encountered")
        if out is None:
            return in_c_order(first.astype(np.intp, copy=False))
        if out.shape != first.shape:
            raise ValueError(
                f"output array does not match result of np.{name.removeprefix('nan')}."
            )
        out[...] = first
        return out

    body.__name__ = name
    return composition()(body)


_SKIPPING = {minimum: fmin, maximum: fmax}
argmin, nanargmin = _position("argmin", minimum), _position("nanargmin", minimum, np.inf)
argmax, nanargmax = _position("argmax", maximum), _position("nanargmax", maximum, -np.inf)

"""The least and the greatest elements, and where they stand."""

from typing import Any

import numpy as np

from opskit.compositions.common import (
    INTP,
    Shape,
    cast,
    counter_for,
    fmax,
    fmin,
    in_c_order,
    leave_bools_to_numpy,
    length_of,
    maximum,
    minimum,
    raise_if,
    warn_if,
    without_nans,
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
from opskit.frontend.arguments import Fallback, NoGain
from opskit.frontend.operators import Operator
from opskit.fusion.composition import composition, untraced
from opskit.fusion.trace import running
from opskit.fusion.tracer import ARRAYS, real
from opskit.runtime.options import current

SEARCHED = 2**14  # elements in a block
# NumPy searches a dense row in one pass, with SIMD from this length. The kernels take two passes,
# and need so many threads to draw level, unless both wait for memory: for long rows past the cache.
NUMPYS_SIMD_ROW, THREADS_TO_DRAW_LEVEL = 64, 8
LONG_ROW, CACHE_BYTES = 2048, 2**26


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
def _numbering(a: Any, axis: int | None, out: Any) -> tuple[Shape, Shape]:
    """The axes to reduce, and the shape of the indices that count along them."""
    a = described(a)
    if not a.size or (out is not None and described(out).dtype != np.intp):
        raise Fallback("the array is empty, or the output is not of dtype intp")
    axes = tuple(range(a.ndim)) if axis is None else (axis,)
    shape = tuple(extent if each in axes else 1 for each, extent in enumerate(a.shape))
    return axes, shape


@untraced
def _leave_dense_rows_to_numpy(a: Any, row: int) -> None:
    """It would copy an array that is strided, unaligned or read-only."""
    options = current.get()
    if type(a) in ARRAYS and a.flags.carray and options.engine == "auto" and row >= NUMPYS_SIMD_ROW:
        has_simd = a.dtype.isnative and (a.dtype.kind in "iu" or a.dtype.char in "fd")
        waits_for_memory = row >= LONG_ROW and a.nbytes > CACHE_BYTES
        if has_simd and not waits_for_memory and options.likely_threads < THREADS_TO_DRAW_LEVEL:
            raise NoGain("NumPy searches dense rows faster than so few threads")


@untraced
def _can_be_searched(a: Any) -> bool:
    """Whether it is long, lies in C order on the host, and no pending step would have to run."""
    is_long = type(a) in ARRAYS and a.size >= 16 * SEARCHED and a.flags.c_contiguous
    return is_long and not running.trace.pending and current.get().engine != "cuda"


def _search(a: Any, extreme: Operator, name: str, worst: Any) -> Any:
    """In one pass: it finds the block that has the extreme, and reads only that one again."""
    whole = a.size - a.size % SEARCHED
    return _within_block(
        a, extreme.reduce(a[:whole].reshape(-1, SEARCHED), 1), extreme, name, worst
    )


@untraced
def _within_block(a: Any, extremes: Any, extreme: Operator, name: str, worst: Any) -> Any:
    running.trace.flush()
    extremes = np.append(real(extremes), extreme.reduce(a[-SEARCHED:]))  # with the rest
    start = SEARCHED * getattr(np, name)(extremes)
    block = a[start : start + SEARCHED]
    return start + getattr(np, name)(block if worst is None else without_nans(block, worst))


def _position(name: str, ufunc: Operator, worst: Any = None) -> Any:
    """The least index at which the extreme is met. With a `worst` value, a NaN counts as that."""
    skipping = fmin if ufunc is minimum else fmax

    def body(a: Ordered, axis: OptionalAxis, out: Out, keepdims: Flag) -> Any:
        axes, shape = _numbering(a, axis, out)
        dtype = counter_for(a, axes)
        length, skips_nans = length_of(a.shape, axes), worst is not None and a.dtype.kind == "f"
        extreme = skipping if skips_nans else ufunc
        if axes[-1] == a.ndim - 1:
            leave_bools_to_numpy(a)
            if not skips_nans:
                _leave_dense_rows_to_numpy(a, length)
        if len(axes) == a.ndim and out is None and _can_be_searched(a):
            first = _search(a.reshape(-1), extreme, name, worst if skips_nans else None)
            return np.full((1,) * a.ndim, first) if keepdims else first
        best = extreme.reduce(a, axes, None, None, True)
        if skips_nans:
            is_best = np.where(a != a, worst, a) == best
        else:
            is_best = (a == best) | (a != a) if a.dtype.kind in "fmM" else a == best
        indices = np.where(is_best, np.arange(length, dtype=dtype, like=a).reshape(shape), length)
        first = minimum.reduce(indices, axes, None, None, keepdims)
        first = first if out is not None else in_c_order(cast(first, INTP))
        del is_best, indices
        if skips_nans:
            raise_if(best != best, ValueError, "All-NaN slice encountered")
        if out is None:
            return first
        if out.shape != first.shape:
            raise ValueError(
                f"output array does not match result of np.{name.removeprefix('nan')}."
            )
        out[...] = first
        return out

    body.__name__ = name
    return composition()(body)


argmin, nanargmin = _position("argmin", minimum), _position("nanargmin", minimum, np.inf)
argmax, nanargmax = _position("argmax", maximum), _position("nanargmax", maximum, -np.inf)

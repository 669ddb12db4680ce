"""What the compositions share."""

import math
from functools import partial
from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.producers import is_on_device
from opskit.compositions.parameters import described
from opskit.frontend.arguments import NoGain
from opskit.frontend.operators import operator_of
from opskit.fusion.call_sites import CallSite, warnings_raise
from opskit.fusion.composition import untraced
from opskit.fusion.replay import Rehearsal
from opskit.fusion.trace import running
from opskit.fusion.tracer import ARRAYS, form_of_operand, real
from opskit.runtime.error_state import warn
from opskit.runtime.options import current

Shape = tuple[int, ...]

# opskit's own, so that a body has the same bits where it runs without a trace.
add, multiply = map(operator_of, (np.add, np.multiply))
logical_and, logical_or = map(operator_of, (np.logical_and, np.logical_or))
minimum, maximum, fmin, fmax = map(operator_of, (np.minimum, np.maximum, np.fmin, np.fmax))
BOOL, HALF, SINGLE, DOUBLE, INTP = map(np.dtype, "?efdn")


@untraced
def length_of(shape: Shape, axes: Shape) -> int:
    return math.prod([shape[axis] for axis in axes])


@untraced
def counter_for(a: Any, axes: Shape) -> np.dtype:
    """A dtype that counts the elements along `axes`, in as many SIMD lanes as they take."""
    a = described(a)
    is_narrow = a.dtype.itemsize <= 4 and length_of(a.shape, axes) < 2**31
    return np.dtype(np.int32) if is_narrow else INTP


@untraced
def reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    kept = [axis for axis in range(len(shape)) if keepdims or axis not in axes]
    return tuple([1 if axis in axes else shape[axis] for axis in kept])


@untraced
def along(axis: int, start: int | None, stop: int | None) -> tuple[slice, ...]:
    """The key that slices one axis."""
    return *[slice(None)] * axis, slice(start, stop)


@untraced
def appended(results: tuple[Any, ...], x: Any) -> tuple[Any, ...]:
    """A longer tuple. Python's `+` would run the pending steps."""
    running.trace.note_holder(results := (*results, x), results)
    return results


@untraced
def _is_scalar(x: Any) -> bool:
    return isinstance(x, np.generic)


def cast(x: Any, dtype: np.dtype) -> Any:
    """`astype` with no needless copy. A scalar's method would run the pending steps."""
    if x.dtype == dtype:
        return x
    return dtype.type(x) if _is_scalar(x) else x.astype(dtype)


@untraced
def _is_in_c_order(x: Any) -> bool:
    return form_of_operand(x).model.flags.c_contiguous


def in_c_order(x: Any) -> Any:
    return x if x.ndim < 2 or _is_in_c_order(x) else x.copy()


def as_scalar(x: Any) -> Any:
    """The only element. Unlike a subscript, this lets it stay pending."""
    return add.reduce(x, None, None, None, False, -0.0)


def squared(x: Any) -> Any:
    """The square of the modulus."""
    return np.square(x.real) + np.square(x.imag) if x.dtype.kind == "c" else np.square(x)


def without_nans(a: Any, value: Any) -> Any:
    return np.where(np.isnan(a), value, a) if a.dtype.kind in "fc" else a


@untraced
def anywhere(condition: Any) -> bool:
    """Whether it holds for some element. This runs the pending steps, and waits for a GPU."""
    (condition,) = running.trace.settled((condition,))
    if running.trace.is_pending(condition):
        running.trace.flush()
    condition = real(condition)
    if is_on_device(condition):
        return bool(DeviceArray(logical_or.reduce(condition, None)).item())
    return bool(condition.any() if type(condition) is np.ndarray else condition)


@untraced
def warn_if(condition: Any, message: str) -> None:
    """A pending condition is looked at once it is computed, so that it costs no pass."""
    trace = running.trace
    is_pending = trace.is_pending(condition)
    if type(trace) is Rehearsal:
        trace.alarms.append((condition, partial(warn, message, RuntimeWarning)))
    elif is_pending and not (trace.counts_warnings or warnings_raise()):
        site = CallSite.here()
        trace.afterwards.append(lambda: site.warn([message] * anywhere(condition)))
    elif anywhere(condition):
        CallSite.here().warn([message])


@untraced
def raise_if(condition: Any, kind: type[Exception], message: str) -> None:
    def fail() -> None:
        raise kind(message)

    if type(trace := running.trace) is Rehearsal:
        trace.alarms.append((condition, fail))
    elif anywhere(condition):
        fail()


@untraced
def leave_bools_to_numpy(a: Any) -> None:
    """It stops at the first that settles the result, or else takes 64 at a time."""
    if type(a) in ARRAYS and a.dtype == BOOL and current.get().engine == "auto":
        raise NoGain("NumPy is as fast for bools that lie in memory")

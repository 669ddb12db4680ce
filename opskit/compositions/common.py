"""What the compositions share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.elementwise import copy_to_host
from opskit.frontend.arguments import NoGain
from opskit.schedule.forms import Axes, Form
from opskit.schedule.nodes import Input
from opskit.schedule.sizes import Int, product
from opskit.trace.recording import recording
from opskit.trace.symbols import Array, Scalar

Value = Array | Scalar
BOOL, HALF, SINGLE, DOUBLE, INTP = map(np.dtype, "?efdn")


def length_of(a: Array, axes: Axes) -> Int:
    return product(a.shape[axis] for axis in axes)


def counter_for(a: Array, axes: Axes) -> np.dtype:
    """A dtype that counts the elements along `axes`, in as many SIMD lanes as they take."""
    is_narrow = a.dtype.itemsize <= 4 and length_of(a, axes) < 2**31
    return np.dtype(np.int32) if is_narrow else INTP


def along(axis: int, start: Int | None, stop: Int | None) -> tuple[slice, ...]:
    """The key that slices one axis."""
    return *[slice(None)] * axis, slice(start, stop)


def known(function: Callable[..., object], *args: object) -> Any:
    """A scalar that follows from sizes and from the scalars among the arguments."""
    return recording().known(function, *args)


def holds(test: Callable[..., bool], *args: object) -> bool:
    """A question about the same."""
    return recording().fact(test, *args)


def cast(x: Any, dtype: np.dtype) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def in_c_order(x: Any) -> Any:
    return x if x.ndim < 2 or x.form.is_c_contiguous else x.copy()


def squared(x: Any) -> Any:
    """The square of the modulus."""
    return np.square(x.real) + np.square(x.imag) if x.dtype.kind == "c" else np.square(x)


def without_nans(a: Array, value: float) -> Any:
    return np.where(np.isnan(a), value, a) if a.dtype.kind in "fc" else a


def _anywhere(condition: Any) -> bool:
    return bool((copy_to_host(condition) if type(condition) is DeviceArray else condition).any())


def _sound(condition: Any, kind: type[Exception], message: str) -> None:
    if _anywhere(condition):
        raise kind(message)


def alarm_if(condition: Any, kind: type[Exception], message: str) -> None:
    """Warn or raise if it holds anywhere. That is looked at only once it is computed."""
    if not (type(condition) is Scalar and condition.is_known) or condition:
        script, is_warning = recording(), issubclass(kind, Warning)
        script.expect(raises=not is_warning, warns=is_warning)
        script.on_host(_sound, (condition, kind, message), Form(BOOL))


def as_bool(x: Value) -> Scalar:
    """Python's, of one element. That waits for a GPU."""
    script = recording()
    return script.variable(Scalar(script.on_host(_anywhere, [x], Form(BOOL)), bool, False))


def leave_to_numpy(a: Array, why: str) -> None:
    """Unless the engine was chosen, or the array is on a GPU or is still to be computed."""
    script = recording()
    exists = type(script.nodes[script.read(a)]) is Input and not a.form.on_device
    if exists and script.setting.options.engine == "auto":
        raise NoGain(why)


def leave_bools_to_numpy(a: Array) -> None:
    """It stops at the first that settles the result, or else takes 64 at a time."""
    if a.dtype == BOOL:
        leave_to_numpy(a, "NumPy is as fast for bools that lie in memory")

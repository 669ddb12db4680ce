"""Views of arrays that have no values on the host: pending ones, and those on a device."""

from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.frontend.arguments import REFUSALS
from opskit.fusion.forms import form_of
from opskit.fusion.structure import view_node
from opskit.fusion.trace import Trace
from opskit.fusion.tracer import ARRAYS, Tracer, viewed
from opskit.runtime.descriptor import address
from opskit.runtime.layouts import layout_of

Function = Callable[[Any], Any]


def item(key: Any) -> Function:
    return partial(_item, key)


def _item(key: Any, array: Any) -> Any:
    return getitem(array, key)


def view_of(trace: Trace, x: Any, function: Function, on_layout: Function | None = None) -> Any:
    """`function(x)`, or None if that must wait for the values or raises an error.

    It is tried on an array without memory, so it must not read, or else `on_layout` stands for it.
    """
    array = x.value if type(x) is Tracer else x
    if array is not None and type(array) not in (*ARRAYS, DeviceArray):
        array = DeviceArray(array)
    model = x.form.model if array is None else layout_of(array)
    try:
        result = (on_layout or function)(model)
    except (*REFUSALS, LookupError):
        return None
    if result is model or type(array) in ARRAYS:
        return x if result is model else result
    is_derived = bool(trace.observer and trace.observer.is_derived(x))
    if array is not None:
        tracer = trace.new_tracer(is_derived)
        tracer.value = array.viewed(function, result)
        tracer.form = form_of(tracer.value)
        return tracer
    if not result.size or not (result.ndim or x.form.on_device) or trace.is_crowded():
        return None
    base, offset, writeable = (
        x if x.base is None else x.base,
        address(result) - address(model),
        result.flags.writeable,
    )
    if x.base is not None:
        offset, writeable = offset + x.view.offset, writeable and x.view.writeable
    tracer = trace.new_tracer(is_derived, x.position, x.form.like(result))
    tracer.base, tracer.view = base, view_node(base.form, offset, tracer.form, writeable)
    steps = (*(() if x.base is None else x.make.args[0]), (function, on_layout or function))
    tracer.make = partial(viewed, steps)
    return tracer


def reshaped(array: np.ndarray, *args: Any, **keywords: Any) -> np.ndarray:
    """Raises ValueError where `reshape` would copy."""
    if keywords.get("copy") is not None:
        raise ValueError("a copy is asked about")
    return array.reshape(*args, **dict[str, Any](keywords, copy=False))


def raveled(array: np.ndarray) -> np.ndarray:
    if not array.flags.c_contiguous:
        raise ValueError("ravel would copy")
    return array.reshape(-1)

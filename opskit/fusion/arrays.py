"""The arrays that can be traced, and the state of a tracer."""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.producers import is_on_device
from opskit.fusion.forms import Form
from opskit.runtime.descriptor import OVERLAP_EFFORT
from opskit.runtime.layouts import layout_of

ARRAYS = {np.ndarray, np.memmap}  # any other subclass has its own idea of the operators


class Lazy:
    """`_value` is an array, or else the form of what is pending at `_position` on the tape."""

    __slots__ = ("__weakref__", "_form", "_position", "_trace", "_value")
    _form: Form
    _position: Any
    _trace: Any
    _value: Any


def is_traceable(x: Any) -> bool:
    """Whether `x` gets a tracer. A table does, for the sake of its columns."""
    if type(x) in ARRAYS:
        return x.ndim > 0 and x.dtype.kind in "biufcmMV" and not x.dtype.hasobject
    return is_on_device(x)


def overlap(one: Any, other: Any) -> bool:
    return np.may_share_memory(layout_of(one), layout_of(other), max_work=OVERLAP_EFFORT)


def owner_of(array: np.ndarray) -> np.ndarray:
    """The array of which this one is a view."""
    base = array.base
    while base is not None:
        array = base if type(base) in ARRAYS else array
        base = getattr(base, "base", None)
    return array


class Exposure:
    """The memory that has been handed out, and so may be read or written unseen."""

    def __init__(self) -> None:
        self._owners: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
        self._of_devices = False  # whose arrays do not tell their owners

    def add(self, array: Any) -> None:
        if type(array) is DeviceArray:
            self._of_devices = True
        else:
            owner = owner_of(array)
            self._owners[id(owner)] = owner

    def __contains__(self, array: Any) -> bool:
        if type(array) is DeviceArray:
            return self._of_devices
        return id(owner_of(array)) in self._owners

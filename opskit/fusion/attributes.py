"""Reading and writing attributes. Most run no code, and so leave the pending steps alone."""

from functools import lru_cache
from operator import attrgetter
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.containers import library_of
from opskit.fusion import callees
from opskit.fusion.evaluation import NATIVE
from opskit.fusion.trace import Trace
from opskit.fusion.tracer import (
    ARRAYS,
    Method,
    Tracer,
    form_of_operand,
    is_inert,
    is_scalar,
    is_unsettled,
    real,
)
from opskit.fusion.views import view_of


class _Model(NamedTuple):
    field: int


_DESCRIPTIONS = {"dtype", "shape", "strides", "ndim", "size", "itemsize", "nbytes"}
_IN_THE_SHADOW = {"dtype", "ndim", "name", "dims"}
_PLAIN_DESCRIPTORS = {FunctionType, BuiltinFunctionType, MemberDescriptorType, MethodDescriptorType}
_PLAIN_DESCRIPTORS |= {staticmethod, classmethod, ClassMethodDescriptorType, type(_Model.field)}
_PLAIN_BASES = (object, SimpleNamespace, ModuleType, tuple, list, dict, np.ufunc)
_ABSENT = object()


@lru_cache(4096)
def _class_attribute(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _ABSENT)


def _is_plain(kind: type, name: str, hook: str) -> bool:
    """Whether the class has neither a descriptor that computes `name`, nor a `hook` of its own."""
    found = type(_class_attribute(kind, name))
    is_value = (
        found in _PLAIN_DESCRIPTORS or not hasattr(found, "__get__") or found in callees.FUSED
    )
    return is_value and any(getattr(kind, hook) is getattr(base, hook) for base in _PLAIN_BASES)


@lru_cache(4096)
def is_plain_store(kind: Any, name: str) -> bool:
    return kind is not Tracer and _is_plain(kind, name, "__setattr__")


@lru_cache(4096)
def _is_plain_load(kind: type, name: str) -> bool:
    is_fallen_back_on = _class_attribute(kind, name) is _ABSENT and hasattr(kind, "__getattr__")
    return _is_plain(kind, name, "__getattribute__") and not is_fallen_back_on


def get_inherited(trace: Trace, x: object, name: str) -> None:
    """`super().name`, which may be that of any base class."""
    if trace.pending and not all(_is_plain_load(base, name) for base in type(x).__mro__):
        trace.interrupt(f"reading {name} runs other code")


def _of_array(trace: Trace, x: Any, name: str, is_method: bool) -> Any:
    """`x` is a tracer of an array, or a device array."""
    if is_method or (type(x) is Tracer and callable(vars(np.ndarray).get(name))):
        return Method(x, name)
    if name in _DESCRIPTIONS:
        if type(x) is not Tracer:
            return getattr(DeviceArray(x), name)
        return getattr(x.form if hasattr(x.form, name) else x.form.model, name)
    is_view = name in ("T", "mT") or (name == "real" and form_of_operand(x).dtype.kind != "c")
    if is_view and (view := view_of(trace, x, attrgetter(name))) is not None:
        return view
    return trace.interrupt(f"{name} needs the pending steps", (x,), reads=trace.is_pending(x))


def get_attribute(trace: Trace, x: Any, name: str, is_method: bool) -> Any:
    kind: Any = type(x)
    if is_unsettled(x) and not (is_scalar(x) and (is_method or name in _DESCRIPTIONS)):
        trace.settled((x,))
    if kind is Tracer:
        if x.term and name in _IN_THE_SHADOW:
            return getattr(x.term.shadow, name)
        if x.position is not None or type(x.value) is DeviceArray:
            return _of_array(trace, x, name, is_method)
        if x.term:
            return trace.interrupt(f"{name} needs the real object", (x,), reads=True)
        kind = type(x := real(x))
    if trace.on_device and trace.is_device_array(x):
        return _of_array(trace, x, name, is_method)
    if name == "f_locals":
        trace.interrupt("local variables are looked at")
        trace.show_locals()
    found = _class_attribute(kind, name)
    is_property = type(found) is property and not hasattr(kind, "__getattr__")
    if is_property and (getter := callees.rewritten_helper(trace, found.fget, (x,))):
        return getter(x)
    if not trace.pending or kind in ARRAYS or is_inert(x) or _is_plain_load(kind, name):
        return NATIVE
    if library_of(x):
        if trace.session.is_harmless_attribute(x, name):
            return NATIVE
        return trace.interrupt(f"{name} needs the real object", (x,), reads=True)
    return trace.interrupt(f"reading {name} runs other code")

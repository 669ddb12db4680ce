"""Reading attributes. Most run no code, and so leave the pending steps alone."""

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
from opskit.backends.cuda.producers import is_on_device
from opskit.capture.capture import Capture, Method, is_inert
from opskit.capture.containers import is_container, is_harmless_attribute
from opskit.capture.frames import rewritten_frames
from opskit.capture.helpers import ABSENT, Wrapper, class_attribute, helper_for
from opskit.trace.operands import ARRAYS, is_pending, real
from opskit.trace.table import ATTRIBUTES, METHODS, NATIVE
from opskit.trace.tree import ROOT, Site, Tracer


class _Model(NamedTuple):
    field: int


_PLAIN_DESCRIPTORS = {FunctionType, BuiltinFunctionType, MemberDescriptorType, MethodDescriptorType}
_PLAIN_DESCRIPTORS |= {staticmethod, classmethod, ClassMethodDescriptorType, type(_Model.field)}
_PLAIN_BASES = (object, SimpleNamespace, ModuleType, tuple, list, dict, np.ufunc)
_PLAIN_LOOKUPS = {id(base.__getattribute__) for base in _PLAIN_BASES}
_OBJECTS_LOOKUP = object.__getattribute__


def _is_plain(x: object, kind: type, name: str) -> bool:
    """Whether reading the attribute, as `kind` has it, runs no code of anyone's."""
    found = class_attribute(kind, name)
    if found is ABSENT and (hasattr(kind, "__getattr__") or kind is ModuleType):
        return name in getattr(x, "__dict__", ()) and id(kind.__getattribute__) in _PLAIN_LOOKUPS
    is_value = type(found) in _PLAIN_DESCRIPTORS or not hasattr(type(found), "__get__")
    return (is_value or isinstance(found, Wrapper)) and id(kind.__getattribute__) in _PLAIN_LOOKUPS


def get_inherited(capture: Capture, x: object, name: str) -> None:
    """`super().name`, which may be that of any base class."""
    if capture.state is not ROOT and not all(_is_plain(x, base, name) for base in type(x).__mro__):
        capture.interrupt(f"reading {name} runs other code")


def _of_array(capture: Capture, site: Site, x: object, name: str, is_called: bool) -> Any:
    """`x` is pending, or is on a device."""
    if capture.containers and type(x) is Tracer and x.value is None:
        if name in ("dtype", "ndim", "name", "dims"):
            return getattr(capture.containers.terms[x.position].shadow, name)
        return capture.interrupt(f"{name} needs the real object", (x,))
    if id(x) in capture.methods:
        return capture.interrupt(f"reading {name} runs other code")
    if is_called:
        return Method(x, name)
    if name in METHODS and is_pending(x):
        return capture.bound(Method(x, name))
    if name in ATTRIBUTES:
        return capture.step(site, ATTRIBUTES[name], (x,))
    return capture.interrupt(f"{name} needs the pending steps", (x,) if is_pending(x) else ())


def get_attribute(capture: Capture, site: Site, x: Any, name: str, is_called: bool) -> Any:
    """The attribute, or NATIVE."""
    if type(x) is Tracer and (x.value is None or type(x.value) is DeviceArray):
        return _of_array(capture, site, x, name, is_called)
    kind = type(x := real(x))
    if capture.on_device and is_on_device(x):
        return _of_array(capture, site, x, name, is_called)
    if name == "f_locals":
        capture.interrupt("local variables are looked at")
        capture.show_locals(rewritten_frames())
    found = class_attribute(kind, name)
    is_field = found is ABSENT and not hasattr(kind, "__getattr__")
    if (is_field or type(found) is FunctionType) and kind.__getattribute__ is _OBJECTS_LOOKUP:
        return NATIVE  # the commonest case, which is decided first
    # An AttributeError in a getter would lead on to `__getattr__`.
    is_property = type(found) is property and not hasattr(kind, "__getattr__")
    if (
        is_property
        and id(kind.__getattribute__) in _PLAIN_LOOKUPS
        and (getter := helper_for(capture, found.fget, (x,)))
    ):
        return getter(x)
    if capture.state is ROOT or kind in ARRAYS or is_inert(x) or _is_plain(x, kind, name):
        return NATIVE
    if is_container(x):
        is_harmless = is_harmless_attribute(x, name)
        return NATIVE if is_harmless else capture.interrupt(f"{name} needs the real object", (x,))
    return capture.interrupt(f"reading {name} runs other code")

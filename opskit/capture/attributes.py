"""Reading attributes. Most run no code, and so leave the pending steps alone."""

from types import FunctionType
from typing import Any

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.producers import is_on_device
from opskit.capture.capture import Capture, Method, is_inert
from opskit.capture.containers import is_container, is_harmless_attribute
from opskit.capture.frames import rewritten_frames
from opskit.capture.helpers import helper_for
from opskit.trace.lookups import PLAIN_LOOKUPS, class_attribute, defines_none, is_plain_attribute
from opskit.trace.operands import ARRAYS, is_pending, real
from opskit.trace.table import ATTRIBUTES, METHODS, NATIVE
from opskit.trace.tree import ROOT, Site, Tracer

_OBJECTS_LOOKUP = object.__getattribute__


def get_inherited(capture: Capture, x: object, name: str) -> None:
    """`super().name`, which may be that of any base class."""
    if capture.state is not ROOT and not all(
        is_plain_attribute(x, base, name) for base in type(x).__mro__
    ):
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
    if defines_none(kind, name, "__getattr__", "__getattribute__"):
        return NATIVE  # the commonest cases, a field and a method, are decided first
    found = class_attribute(kind, name)
    if type(found) is FunctionType and kind.__getattribute__ is _OBJECTS_LOOKUP:
        return NATIVE
    # An AttributeError in a getter would lead on to `__getattr__`.
    is_property = type(found) is property and not hasattr(kind, "__getattr__")
    if (
        is_property
        and id(kind.__getattribute__) in PLAIN_LOOKUPS
        and (getter := helper_for(capture, found.fget, (x,)))
    ):
        return getter(x)
    if capture.state is ROOT or kind in ARRAYS or is_inert(x) or is_plain_attribute(x, kind, name):
        return NATIVE
    if is_container(x):
        is_harmless = is_harmless_attribute(x, name)
        return NATIVE if is_harmless else capture.interrupt(f"{name} needs the real object", (x,))
    return capture.interrupt(f"reading {name} runs other code")

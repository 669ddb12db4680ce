"""Which attributes of an object can be read without running any code."""

from collections.abc import Callable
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

ABSENT = object()


class Wrapper:
    """What `fuse` returns. Rewritten code calls the function within."""

    __wrapped__: Callable[..., Any]


class _Model(NamedTuple):
    field: int


_PLAIN_DESCRIPTORS = {FunctionType, BuiltinFunctionType, MemberDescriptorType, MethodDescriptorType}
_PLAIN_DESCRIPTORS |= {staticmethod, classmethod, ClassMethodDescriptorType, type(_Model.field)}
_PLAIN_BASES = (object, SimpleNamespace, ModuleType, tuple, list, dict, np.ufunc)
PLAIN_LOOKUPS = {id(base.__getattribute__) for base in _PLAIN_BASES}


def class_attribute(kind: type, name: str) -> Any:
    """It is looked up each time, since a class may be changed."""
    for base in kind.__mro__:
        if name in (namespace := base.__dict__):
            return namespace[name]
    return ABSENT


def defines_none(kind: type, *names: str) -> bool:
    """Whether no class but `object` has any of them. `hasattr` is slow to say no."""
    for base in kind.__mro__[:-1]:  # noqa: SIM110
        if not base.__dict__.keys().isdisjoint(names):
            return False
    return True


def is_plain_attribute(x: object, kind: type, name: str) -> bool:
    """Whether reading the attribute, as `kind` has it, runs no code of anyone's."""
    if defines_none(kind, name, "__getattr__", "__getattribute__"):
        return True
    found = class_attribute(kind, name)
    if found is ABSENT and (hasattr(kind, "__getattr__") or kind is ModuleType):
        return name in getattr(x, "__dict__", ()) and id(kind.__getattribute__) in PLAIN_LOOKUPS
    if type(found) is MemberDescriptorType and hasattr(
        kind, "__getattr__"
    ):  # the slot may be unset
        return False
    is_value = type(found) in _PLAIN_DESCRIPTORS or not hasattr(type(found), "__get__")
    return (is_value or isinstance(found, Wrapper)) and id(kind.__getattribute__) in PLAIN_LOOKUPS

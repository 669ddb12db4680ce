"""The handlers by which NumPy allocates its arrays' memory (NEP 49). They have only a C API."""

import ctypes
from typing import NamedTuple

from opskit.internals import unsupported
from opskit.internals.cpython_objects import immortal
from opskit.internals.numpy_internals import c_function, capsule_pointer

FREE = ctypes.PYFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)
_SET, _GET, _DEFAULT = (c_function("_ARRAY_API", slot) for slot in (304, 305, 306))
_CAPSULE_NAME, _VERSION = immortal(b"mem_handler"), 1
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)

# The present handler is a context variable.
get_handler = ctypes.PYFUNCTYPE(ctypes.py_object)(_GET)
set_handler = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(_SET)
DEFAULT_HANDLER = ctypes.py_object.from_address(_DEFAULT).value


class Allocator(NamedTuple):
    """Addresses. Each function takes the `context` first, and `free` takes the size last."""

    context: int
    malloc: int
    calloc: int
    realloc: int
    free: int


class _Handler(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("allocator", ctypes.c_size_t * len(Allocator._fields)),
    )


def default_allocator() -> Allocator:
    """Its functions ignore their context."""
    handler = _Handler.from_address(capsule_pointer(DEFAULT_HANDLER, _CAPSULE_NAME))
    if (allocator := Allocator(*handler.allocator)).context:
        raise unsupported("numpy", "its allocator has a state")
    return allocator


def new_handler(name: bytes, allocator: Allocator) -> object:
    handler = immortal(_Handler(name, _VERSION, (*allocator,)))
    return _new_capsule(ctypes.addressof(handler), _CAPSULE_NAME, None)

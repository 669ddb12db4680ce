"""NumPy's private names, its C API, and the one field of its objects that is read raw."""

import ctypes
from functools import cache
from typing import Any

import numpy as np

from opskit.internals import private, unsupported

_CORE = "numpy._core._multiarray_umath"

# Holds the current np.errstate. `np.geterr()` takes ten times as long as reading it.
error_state = private(_CORE, "_extobj_contextvar")
# The default of `initial=`, which wrappers pass on.
NO_VALUE = private("numpy", "_NoValue")

# Indexed by id(array) >> 3, this is PyArrayObject's `data`, the first field after CPython's own.
# `.ctypes.data` costs 25 times as much.
DATA_POINTERS = (ctypes.c_int64 * 2**59).from_address(object.__basicsize__)

# Slots in the ufunc C API. Within one major version, NumPy only appends to the table.
_UFUNC_API = {"getfperr": 28, "ReplaceLoopBySignature": 30, "GiveFloatingpointErrors": 46}
_MAJOR_VERSION = "2"


def check_array_layout() -> None:
    """A wrong offset reads another field of the same object, so the check itself is safe."""
    array = np.zeros(3)[1:]
    if DATA_POINTERS[id(array) >> 3] != array.ctypes.data:
        raise unsupported("numpy", "its arrays keep their data pointer elsewhere")


@cache
def ufunc_api(name: str) -> int:
    """The address of the C function `PyUFunc_<name>`."""
    if np.__version__.partition(".")[0] != _MAJOR_VERSION:
        raise unsupported("numpy", "its C API may have other slots")
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(private(_CORE, "_UFUNC_API"), None)
    return int(table[_UFUNC_API[name]])


def ufunc_named(name: str) -> Any:
    """NumPy's elementwise ufunc, or None. That of `clip` has no public name."""
    found = getattr(private("numpy._core", "umath"), name, None)
    return found if isinstance(found, np.ufunc) and not found.signature else None


check_array_layout()

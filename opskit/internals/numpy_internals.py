"""NumPy's private names, its C API, and the fields of an array that are read raw."""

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

# Where PyArrayObject has its fields, after CPython's own, of which the type is the last.
TYPE_OFFSET, DATA_OFFSET, RANK_OFFSET, SHAPE_OFFSET, DTYPE_OFFSET, FLAGS_OFFSET = (
    object.__basicsize__ + 8 * word for word in (-1, 0, 1, 2, 5, 6)
)
C_CONTIGUOUS, WRITEABLE, WARN_ON_WRITE = 1, 0x400, 1 << 31
# Indexed by id(array) >> 3, this is an array's address. `.ctypes.data` costs 25 times as much.
DATA_POINTERS = (ctypes.c_int64 * 2**59).from_address(DATA_OFFSET)

# Slots in the ufunc C API. Within one major version, NumPy only appends to the table.
_UFUNC_API = {"getfperr": 28, "ReplaceLoopBySignature": 30, "GiveFloatingpointErrors": 46}
_UFUNC_API["FromFuncAndDataAndSignatureAndIdentity"] = 42
_GET_ARR_FUNCS, _QUICKSORT = 365, 33  # a slot in the array C API, and one in PyArray_ArrFuncs
_MAJOR_VERSION = "2"


def check_array_layout() -> None:
    """It reads nothing outside the objects, and follows no pointer."""
    for array in (np.zeros(3)[1:], np.broadcast_to(0.0, 3)):
        if (
            np.ndarray.__basicsize__ < FLAGS_OFFSET + 4
            or DATA_POINTERS[id(array) >> 3] != array.ctypes.data
            or ctypes.c_int.from_address(id(array) + FLAGS_OFFSET).value != array.flags.num
            or ctypes.c_int.from_address(id(array) + RANK_OFFSET).value != array.ndim
            or ctypes.c_size_t.from_address(id(array) + DTYPE_OFFSET).value != id(array.dtype)
            or ctypes.c_size_t.from_address(id(array) + TYPE_OFFSET).value != id(np.ndarray)
            or bool(array.flags.num & WRITEABLE) != array.flags.writeable
        ):
            raise unsupported("numpy", "its arrays have another layout in memory")


capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def c_function(table: str, slot: int) -> int:
    if np.__version__.partition(".")[0] != _MAJOR_VERSION:
        raise unsupported("numpy", "its C API may have other slots")
    return ctypes.c_size_t.from_address(
        capsule_pointer(private(_CORE, table), None) + 8 * slot
    ).value


@cache
def ufunc_api(name: str) -> int:
    """The address of the C function `PyUFunc_<name>`."""
    return c_function("_UFUNC_API", _UFUNC_API[name])


@cache
def sort_function(dtype: np.dtype) -> int:
    """The address of `sort(start, length, NULL)`, which needs no GIL for numbers."""
    functions_of = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object)
    if not (sort := functions_of(c_function("_ARRAY_API", _GET_ARR_FUNCS))(dtype)[_QUICKSORT]):
        raise unsupported("numpy", "its dtypes have no sort function")
    return int(sort)


_ufunc_memory: list[object] = []  # a ufunc does not own the tables that it is made from


@cache
def new_ufunc(
    name: str,
    arity: tuple[int, int],
    loops: tuple[tuple[np.dtype, ...], ...],
    function: int,
    data: bytes,
    identity: complex | None,
    is_reorderable: bool,
) -> np.ufunc:
    """A ufunc whose every loop is the C function at address `function`, which is passed `data`."""
    pointer, integer, buffer = ctypes.c_void_p, ctypes.c_int, ctypes.create_string_buffer(data)
    tables = [
        (pointer * len(loops))(*[x] * len(loops)) for x in (function, ctypes.addressof(buffer))
    ]
    codes, label = bytes(dtype.num for loop in loops for dtype in loop), name.encode()
    _ufunc_memory.append((buffer, tables, codes, label))
    kinds: Any = [pointer] * 3 + [integer] * 4 + [pointer, pointer, integer, pointer]
    make = ctypes.PYFUNCTYPE(ctypes.py_object, *kinds, ctypes.py_object)
    # PyUFunc_IdentityValue, PyUFunc_ReorderableNone and PyUFunc_None.
    kind = -3 if identity is not None else -2 if is_reorderable else -1
    call = make(ufunc_api("FromFuncAndDataAndSignatureAndIdentity"))
    return call(*tables, codes, len(loops), *arity, kind, label, None, 0, None, identity)


def first_loop(ufunc: np.ufunc) -> int:
    """Its address. PyUFuncObject starts with four ints, and then points to its loops."""
    fields = id(ufunc) + object.__basicsize__
    if (ctypes.c_int * 3).from_address(fields)[:] != [ufunc.nin, ufunc.nout, ufunc.nargs]:
        raise unsupported("numpy", "its ufuncs have another layout in memory")
    return int(ctypes.POINTER(ctypes.c_size_t).from_address(fields + 16)[0])


def ufunc_named(name: str) -> Any:
    """NumPy's elementwise ufunc, or None. That of `clip` has no public name."""
    found = getattr(private("numpy._core", "umath"), name, None)
    return found if isinstance(found, np.ufunc) and not found.signature else None


check_array_layout()

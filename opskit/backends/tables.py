"""Constant arrays that a kernel reads by address, so that its machine code need not hold them.

The code names a symbol, which holds the address. The name is a digest of the values, so the code
is right in any process, and operators with equal tables share one copy.
"""

import ctypes
import hashlib
from functools import cache
from weakref import WeakValueDictionary

import numpy as np

from opskit.backends.cuda.device_memory import GLOBAL, load_aligned
from opskit.backends.memory import load_input
from opskit.internals.numba_internals import ir, llvm
from opskit.ir.builder import native
from opskit.kernels.primitives import Emitter, Number

# By their symbols. The operators that read them keep them alive.
tables: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()


@cache
def _cell(symbol: str) -> ctypes.c_int64:
    """Machine code is never freed, and finds here whichever copy is alive."""
    cell = ctypes.c_int64()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(cell))  # which must outlive this module at exit
    llvm.add_symbol(symbol, ctypes.addressof(cell))
    return cell


def snapshot(array: np.ndarray) -> tuple[str, np.ndarray]:
    """A symbol, and the copy that it points to for as long as the caller keeps that."""
    values = np.array(array, native(array.dtype), order="C").reshape(-1)
    symbol = f"table_{values.dtype.name}_{hashlib.sha256(values.data).hexdigest()[:32]}"
    values = tables.setdefault(symbol, values)
    _cell(symbol).value = values.ctypes.data
    return symbol, values


def read(symbol: str, e: Emitter, index: Number) -> Number:
    """Emit the load of an element. On the GPU each module has the symbol as a variable."""
    builder = e.builder
    if (cell := builder.module.globals.get(symbol)) is None:
        cell = ir.GlobalVariable(builder.module, e.i64, symbol, GLOBAL if e.on_gpu else 0)
        if e.on_gpu:
            cell.linkage, cell.initializer = "weak", e.i64(0)
    address = builder.load(cell)
    if e.on_gpu:
        offset = builder.mul(index, e.i64(np.dtype(str(e.result)).itemsize))
        return load_aligned(e, builder.add(address, offset), None)
    address.set_metadata("invariant.load", builder.module.add_metadata([]))
    return load_input(e, address, index, None)

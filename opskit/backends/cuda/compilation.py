"""From a gufunc's source to machine code for the GPU, by way of numba-cuda. It needs no device."""

import importlib
import importlib.metadata
import re
from array import array
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numba
import numpy as np
from numba.cuda import codegen, dispatcher
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import nvvm
from numba.cuda.cudadrv.driver import _Linker

from opskit.internals.numba_internals import compiling
from opskit.ir.source import LAYOUT, SIGNATURE
from opskit.runtime import disk_cache as disk

OLDEST_GPU = (7, 5)  # every GPU is given the same PTX, which is the one that the tests run
# No multiply may be contracted, whether or not a kernel's author thought of it.
NVVM_OPTIONS = {"arch": "compute_{}{}".format(*OLDEST_GPU), "opt": 3, "fma": False}
_TOOLS = importlib.metadata.version("numba-cuda"), numba.__version__


@cache
def _import_array_support() -> None:
    """numba-cuda 0.30 overloads `np.row_stack`, which NumPy 2.5 has removed."""
    with patch.object(np, "row_stack", vars(np).get("row_stack", lambda arrays: None), create=True):
        importlib.import_module("numba.cuda.np.arrayobj")


@global_compiler_lock
def _compile(source: str) -> str:
    _import_array_support()
    oldest = SimpleNamespace(compute_capability=OLDEST_GPU)
    # Numba would go on to make PTX with options of its own, and load it on the current device.
    with (
        compiling(source) as work,
        patch.object(dispatcher, "get_current_device", lambda: oldest),
        patch.object(dispatcher._Kernel, "bind", lambda kernel: None),
        patch.object(codegen.CUDACodeLibrary, "get_asm_str", lambda library: ""),
    ):
        gufunc = numba.guvectorize([SIGNATURE], LAYOUT, target="cuda")(work)
    ((_, launcher),) = gufunc.kernelmap.values()
    (kernel,) = launcher.overloads.values()
    modules = list(dict.fromkeys(kernel.library.llvm_strs))  # a helper is listed once for each use
    return nvvm.compile_ir(modules, **NVVM_OPTIONS).decode().rstrip("\0")


def _cached(key: str, make: Callable[[], bytes]) -> bytes:
    payload = disk.read(key)
    if payload is None:
        payload = make()
        disk.write(key, payload)
    return payload


def ptx_of(source: str) -> str:
    """The PTX of the gufunc `work(item, descriptor, faults)` in `source`."""
    key = disk.key_of(source, NVVM_OPTIONS, _TOOLS, nvvm.NVVM().get_version())
    return _cached(key, lambda: _compile(source).encode()).decode()


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """Machine code for a GPU of that compute capability."""

    def link() -> bytes:
        linker = _Linker(cc=capability)
        linker.add_ptx(ptx.encode())
        return bytes(linker.complete().code)

    return _cached(disk.key_of(ptx, capability, _TOOLS), link)


def entry_of(ptx: str) -> bytes:
    (name,) = re.findall(r"\.entry (\w+)", ptx)
    return name.encode()


def parameters(items: int, numbers: int, descriptor: int, length: int, errors: int) -> "array[int]":
    """The entry's parameters. All items get the same `length` words and the same fault bytes."""
    # Numba passes an array as two owners, its size, item size, address, shape and strides.
    frame = array("q", (0, 0, items, 8, numbers, items, 8))
    frame.extend((0, 0, items * length, 8, descriptor, items, length, 0, 8))
    frame.extend((0, 0, items, 1, errors, items, 0))
    return frame

"""The two engines on which tests reach the CUDA target: `ptx` is emulated and `cuda` is real."""

import shutil
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from tests.emulator import libcuda

GPU_ENGINES = [
    pytest.param("ptx", marks=pytest.mark.ptx),
    pytest.param("cuda", marks=pytest.mark.cuda),
]


class Gpu:
    """Moves arrays to and from the device. `emulator` is None on a real one."""

    def __init__(self, emulator=None):
        self.emulator = emulator

    def to_device(self, a):
        """One of Numba's device arrays, with the strides and the alignment of `a`."""
        from numba.cuda.cudadrv.devicearray import DeviceNDArray
        from numba.cuda.cudadrv.driver import MemoryPointer

        from opskit.backends.cuda import driver as cuda

        a, stream = np.asarray(a), cuda.stream()
        low, high = byte_bounds(a)
        memory = stream.allocate(high - low + 16)
        start = memory.address + low % 16
        if a.size:
            stream.upload(start, _bytes_at(low, high - low))
            stream.synchronize()
        pointer = MemoryPointer(None, start + a.ctypes.data - low, high - low, memory)
        with stream.device.current():
            return DeviceNDArray(a.shape, a.strides, a.dtype, gpu_data=pointer)

    def to_host(self, x):
        """A device array's values with its strides. A tuple is converted item by item."""
        from opskit.backends.cuda.arrays import DeviceArray

        if isinstance(x, tuple):
            return tuple(map(self.to_host, x))
        x = DeviceArray(x)
        if not x.size:
            return np.empty(x.shape, x.dtype)
        low, high = byte_bounds(x.layout)
        memory = np.empty(high - low, np.uint8)
        x.stream.download(memory, low)
        return np.ndarray(x.shape, x.dtype, memory, x.layout.ctypes.data - low, x.strides)


def _bytes_at(address, size):
    layout = {"shape": (size,), "typestr": "|u1", "data": (address, True)}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def choose_driver(is_real):
    """A process has one driver, so the tests of the other kind are skipped."""
    if not is_real and sys.platform == "linux" and find_spec("numba_cuda") and shutil.which("cc"):
        libcuda.install()


def _is_emulated():
    return bool(libcuda.install.cache_info().currsize)


@contextmanager
def emulated_gpu():
    if not _is_emulated():
        pytest.skip("the emulator needs Linux, cc and the cuda extra, and beside a GPU -m ptx")
    from opskit.backends.cuda import compilation
    from opskit.backends.cuda import driver as cuda

    def assemble(ptx, capability):
        emulator.assembled[code := compilation.assemble(ptx, capability)] = ptx
        return code

    emulator = libcuda.emulator()
    emulator.launches.clear()
    emulator.counts.clear()
    with patch.object(cuda, "assemble", assemble), emulator.objecting():
        cuda.require_gpu()  # numba-cuda would remember a failure at its start for good
        yield Gpu(emulator)
        for device in (0, 1):
            emulator.finish(None, device)
    assert not emulator.contexts, "a context was left current"
    assert not emulator.capture_mode, "the thread's capture mode was left changed"


@contextmanager
def real_gpu(required):
    if _is_emulated():
        pytest.skip("there is no GPU, or -m ptx has put the emulator in its place")
    try:
        from opskit.backends.cuda import driver as cuda

        cuda.require_gpu()
    except (ImportError, RuntimeError) as error:
        (pytest.fail if required else pytest.skip)(str(error))
    yield Gpu()

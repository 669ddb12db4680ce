"""The two engines on which tests reach the CUDA target: `ptx` is emulated and `cuda` is real."""

import shutil
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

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


@cache
def _emulated():
    """The emulator, and the replacements that put it in the driver's place."""
    from numba.cuda.cudadrv.driver import MemoryPointer

    from opskit.backends.cuda import driver as cuda
    from tests.emulator.driver import EmulatedDriver

    emulator, assemble = EmulatedDriver(), cuda.assemble

    def assemble_but_load_ptx(ptx, capability):
        assert assemble(ptx, capability).startswith(b"\x7fELF")
        return ptx.encode()

    def memalloc(size):
        memory = cuda.Memory(cuda.device(emulator.cuCtxGetDevice()), size)
        return MemoryPointer(None, memory.address, size, memory)

    own_caches = {"_devices": {}, "_stream": cache(cuda._stream.__wrapped__)}
    replaced = {"driver": emulator, "assemble": assemble_but_load_ptx, **own_caches}
    return emulator, replaced, SimpleNamespace(memalloc=memalloc)


@contextmanager
def emulated_gpu():
    cuda = pytest.importorskip("opskit.backends.cuda.driver", exc_type=ImportError)
    if not shutil.which("cc"):
        pytest.skip("running PTX on the host needs a C compiler")
    emulator, replaced, context = _emulated()
    emulator.launches.clear()
    emulator.counts.clear()
    with (
        patch.multiple(cuda, **replaced),
        patch.object(cuda.binding, "cuEventQuery", emulator.query_event),
        patch("numba.cuda.cudadrv.devices.get_context", lambda: context),
        patch("numba.cuda.cudadrv.devices.reset", emulator.reset),
    ):
        yield Gpu(emulator)
        for device in (0, 1):
            emulator.finish(None, device)
    assert not emulator.cuCtxGetCurrent(), "a context was left current"
    assert not emulator.capture_mode, "the thread's capture mode was left changed"


@contextmanager
def real_gpu(required):
    try:
        from opskit.backends.cuda import driver as cuda

        cuda.require_gpu()
    except (ImportError, RuntimeError) as error:
        (pytest.fail if required else pytest.skip)(str(error))
    yield Gpu()

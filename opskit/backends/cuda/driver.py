"""The GPU's driver: devices, their memory, and the streams that copy and launch.

Everything that reaches the device is a call on `driver`, so the tests can put an emulator there.
"""

import math
import threading
import weakref
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from opskit.backends.cuda.codegen import MOST_BLOCKS, THREADS
from opskit.backends.cuda.compilation import OLDEST_GPU, assemble, entry_of, ptx_of
from opskit.backends.cuda.internals import (
    CudaAPIError,
    CudaDriverError,
    CudaSupportError,
    DeviceNDArray,
    binding,
    driver,
    numba_stream,
    parameters,
)
from opskit.ir.loops import divide_up
from opskit.runtime.descriptor import address

DEFAULT_STREAM = 1  # CUDA's legacy stream, as `__cuda_array_interface__` numbers it
ON_THE_HOST = "NumPy arrays and another engine than 'cuda'"


def require_gpu() -> None:
    try:
        driver.cuInit(0)  # numba-cuda's own start lets a second thread past before it is done
    except (CudaDriverError, CudaSupportError) as error:
        why = "the CUDA driver could not be loaded: install NVIDIA's driver, release 580 or later"
        if "CUDA_ERROR_NO_DEVICE" in str(error):
            why = "the CUDA driver finds no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES"
        elif "CUDA_ERROR_NOT_INITIALIZED" in str(error) or "before forking" in str(error):
            why = (
                "the CUDA driver cannot start, as in a process forked from one that has used it: "
                "start processes with the 'spawn' method"
            )
        raise RuntimeError(f"{why}, or use {ON_THE_HOST}") from error
    if driver.cuDriverGetVersion() // 1000 < binding.CUDA_VERSION // 1000:
        raise RuntimeError(
            f"the CUDA driver is too old: install release 580 or later, or use {ON_THE_HOST}"
        )


def current_device() -> int:
    """The device that this thread last chose, through whichever library."""
    require_gpu()
    return int(driver.cuCtxGetDevice()) if int(driver.cuCtxGetCurrent()) else 0


def device_holding(pointer: int) -> int:
    require_gpu()
    ordinal = binding.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(driver.cuPointerGetAttribute(ordinal, pointer))


class Device:
    """A GPU's primary context, which CuPy, PyTorch and Numba share. `with` makes it current."""

    def __init__(self, ordinal: int) -> None:
        require_gpu()
        self.ordinal, handle = ordinal, driver.cuDeviceGet(ordinal)
        self.name = driver.cuDeviceGetName(256, handle).partition(b"\0")[0].decode()
        names = binding.CUdevice_attribute
        self.capability = (
            driver.cuDeviceGetAttribute(names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle),
            driver.cuDeviceGetAttribute(names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle),
        )
        if self.capability < OLDEST_GPU:
            raise RuntimeError(
                f"GPU {ordinal} has compute capability {self.capability}, and opskit needs "
                f"{OLDEST_GPU}: use a newer GPU, or {ON_THE_HOST}"
            )
        self._context = driver.cuDevicePrimaryCtxRetain(handle)
        self._functions: dict[str, Any] = {}

    def __enter__(self) -> None:
        driver.cuCtxPushCurrent(self._context)

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def out_of_memory(self, size: int) -> MemoryError:
        return MemoryError(
            f"GPU {self.ordinal} has no room for {size:,} bytes: free device memory, pass out=, or "
            "pass NumPy arrays under options(engine='cuda'), which go through the GPU in pieces"
        )

    def allocating(self, size: int, call: Callable[..., Any], *args: Any) -> Any:
        """Make a call that takes `size` bytes of this device."""
        try:
            with self:
                return call(*args)
        except CudaAPIError as error:
            if error.code != binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            raise self.out_of_memory(size) from None

    def function(self, source: str) -> Any:
        if source not in self._functions:
            ptx = ptx_of(source)
            code = assemble(ptx, self.capability)
            module = self.allocating(len(code), driver.cuModuleLoadData, code)
            with self:
                self._functions[source] = driver.cuModuleGetFunction(module, entry_of(ptx))
        return self._functions[source]

    @cached_property
    def item_numbers(self) -> "Memory":
        """The gufunc's loop operand: 0, 1, 2 and so on, for the largest grid."""
        numbers = np.arange(MOST_BLOCKS * THREADS, dtype=np.int64)
        memory, queue = Memory(self, numbers.nbytes), stream(self.ordinal)
        queue.upload(memory.address, numbers)
        queue.synchronize()  # other streams read them too
        return memory


device = cache(Device)


class Memory:
    """Bytes on a device. They are freed with this object, once the work queued so far is done."""

    def __init__(self, owner: Device, size: int) -> None:
        self.address, self.size = int(owner.allocating(size, driver.cuMemAlloc, size or 1)), size
        weakref.finalize(self, self._free, driver, owner._context, self.address).atexit = False

    @staticmethod
    def _free(driver: Any, context: Any, pointer: int) -> None:
        with suppress(CudaDriverError):  # after a fork or a fatal error there is nothing to free
            driver.cuCtxPushCurrent(context)
            try:
                driver.cuCtxSynchronize()
                driver.cuMemFree(pointer)
            finally:
                driver.cuCtxPopCurrent()


class Stream:
    """A queue of work on a device, as one thread sees it. Get it from `stream`."""

    def __init__(self, owner: Device, handle: int) -> None:
        self.device, self.handle = owner, handle
        self._workspace = Memory(owner, 4096)

    def allocate(self, size: int) -> Memory:
        return Memory(self.device, size)

    def numba_array(self, shape: Any, dtype: np.dtype, strides: Any, bound_to: Any = 0) -> Any:
        """One of Numba's arrays, which names this stream or else the Numba stream `bound_to`."""
        if not bound_to and self.handle != DEFAULT_STREAM:
            bound_to = numba_stream(self.handle)
        size = math.prod(shape) * dtype.itemsize
        return self.device.allocating(size, DeviceNDArray, shape, strides, dtype, bound_to)

    def upload(self, to: int, values: np.ndarray) -> None:
        """Queue a copy of a contiguous array."""
        with self.device:
            driver.cuMemcpyHtoDAsync(to, address(values), values.nbytes, self.handle)

    def download(self, values: np.ndarray, source: int) -> None:
        """Fill a contiguous array, once the work queued so far is done."""
        with self.device:
            driver.cuMemcpyDtoHAsync(address(values), source, values.nbytes, self.handle)
            driver.cuStreamSynchronize(self.handle)

    def synchronize(self) -> None:
        with self.device:
            driver.cuStreamSynchronize(self.handle)

    def order(self, earlier: int, later: int) -> None:
        """Have what stream `later` is given from now on wait for what `earlier` holds now."""
        with self.device:
            event = driver.cuEventCreate(int(binding.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            driver.cuEventRecord(event, earlier)
            driver.cuStreamWaitEvent(later, event, 0)
            driver.cuEventDestroy(event)

    def queue_gufunc(self, source: str, items: int, fields: "array[int]", steps: int) -> int:
        """Queue the gufunc in `source` with a thread for each item, compiling it if need be.

        Returns the address of its error flags: a byte for each of the `steps`, at first zero.
        """
        function, numbers = self.device.function(source), self.device.item_numbers
        message = fields.tobytes() + bytes(steps + -steps % 8)
        if len(message) > self._workspace.size:
            self._workspace = self.allocate(2 * len(message))
        # A stream does one thing at a time, so all its launches share one workspace.
        descriptor, length = self._workspace.address, len(fields)
        errors = descriptor + 8 * length
        frame = parameters(items, numbers.address, descriptor, length, errors)
        first = frame.buffer_info()[0]
        pointers = array("q", range(first, first + 8 * len(frame), 8))
        grid = divide_up(items, THREADS), 1, 1, THREADS, 1, 1
        with self.device:
            if int(driver.cuStreamIsCapturing(self.handle)):  # a replay would read a dead `message`
                raise RuntimeError(
                    "opskit's calls cannot be captured in a CUDA graph: make this one outside it"
                )
            driver.cuMemcpyHtoDAsync(descriptor, message, len(message), self.handle)
            driver.cuLaunchKernel(function, *grid, 0, self.handle, pointers.buffer_info()[0], 0)
        return errors


@lru_cache(256)
def _stream(ordinal: int, handle: int, _thread: threading.Thread) -> Stream:
    return Stream(device(ordinal), handle)


def stream(ordinal: int | None = None, handle: int = DEFAULT_STREAM) -> Stream:
    """The stream with that handle, by default on the current device."""
    ordinal = current_device() if ordinal is None else ordinal
    return _stream(ordinal, handle, threading.current_thread())

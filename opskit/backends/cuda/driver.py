"""The GPU's driver: devices, their memory, and the streams that copy and launch."""

import math
import re
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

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
    is_reached,
    numba_stream,
    parameters,
)
from opskit.backends.cuda.producers import DEFAULT_STREAM
from opskit.backends.tables import tables
from opskit.ir.loops import divide_up
from opskit.runtime.descriptor import address
from opskit.runtime.layouts import Shape

ON_THE_HOST = "NumPy arrays and another engine than 'cuda'"
CAPTURED = "opskit's calls cannot be captured in a CUDA graph: make this one outside it"
# Beyond either limit a call waits for the oldest. Two may always be queued, to keep the GPU busy.
MOST_HELD_CALLS, MOST_HELD_BYTES = 64, 2**30

_RELAXED = binding.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_UNTIMED = int(binding.CUevent_flags.CU_EVENT_DISABLE_TIMING)
_CAPTURE_ERRORS = (
    binding.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,  # the default stream waits for a capture
    binding.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
)

T = TypeVar("T")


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


class HeldCall(NamedTuple):
    """What queued work reads and writes. A memory pool would reuse it as soon as it is dropped."""

    event: object
    size: int  # in bytes
    owners: tuple[object, ...]


class Device:
    """A GPU's primary context, which CuPy, PyTorch and Numba share, and all that opskit has in it.

    Get it from `device`. Plans keep none of this, so they outlive `numba.cuda.close()`.
    """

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
        self._handle = handle
        self._context = driver.cuDevicePrimaryCtxRetain(handle)
        self._context_id = driver.cuCtxGetId(self._context)
        self._functions: dict[str, object] = {}
        self._tables: dict[str, Memory] = {}
        self._held, self._held_bytes, self._lock = deque[HeldCall](), 0, threading.RLock()

    @property
    def is_alive(self) -> bool:
        """False after a fork or a reset. A reopened context keeps its handle, not its id."""
        try:
            _, is_active = driver.cuDevicePrimaryCtxGetState(self._handle)
            return bool(is_active) and driver.cuCtxGetId(self._context) == self._context_id
        except CudaDriverError:
            return False

    @contextmanager
    def current(self) -> Iterator[None]:
        """Direct the block's calls on the driver to this device."""
        driver.cuCtxPushCurrent(self._context)
        # In any other mode, allocating or waiting ruins a graph capture on an unrelated stream.
        mode = driver.cuThreadExchangeStreamCaptureMode(_RELAXED)
        try:
            yield
        except CudaAPIError as error:
            if error.code in _CAPTURE_ERRORS:
                raise RuntimeError(CAPTURED) from error
            raise
        finally:
            driver.cuThreadExchangeStreamCaptureMode(mode)
            driver.cuCtxPopCurrent()

    def synchronize(self) -> None:
        """Wait for every stream."""
        with self.current():
            driver.cuCtxSynchronize()

    def allocating(self, size: int, call: Callable[..., T], *args: object) -> T:
        """Make a call, on the driver or a library, that takes `size` bytes of this device."""
        try:
            with self.current():
                return call(*args)
        except CudaAPIError as error:
            if error.code != binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise
        except MemoryError:
            pass
        if not self._held:
            raise MemoryError(
                f"GPU {self.ordinal} has no room for {size:,} bytes: free device memory, pass "
                "out=, or pass NumPy arrays under options(engine='cuda'), which go through the GPU "
                "in pieces"
            )
        self.release(wait=True)
        return self.allocating(size, call, *args)

    def free(self, pointer: int) -> None:
        if self.is_alive:  # or the address may be someone else's by now
            with suppress(CudaDriverError), self.current():  # a fatal error leaves nothing to free
                driver.cuMemFree(pointer)

    def hold(self, call: HeldCall) -> None:
        with self._lock:
            self._held.append(call)
            self._held_bytes += call.size

    def release(self, wait: bool = False) -> None:
        """Let go of the held calls that are done, or with `wait` of all, oldest first."""
        held = self._held
        if not held:
            return
        with self._lock, self.current():
            while held:
                too_many = len(held) >= MOST_HELD_CALLS or self._held_bytes >= MOST_HELD_BYTES
                if wait or (too_many and len(held) > 1):
                    driver.cuEventSynchronize(held[0].event)
                elif not is_reached(held[0].event):
                    break
                self._held_bytes -= held[0].size
                driver.cuEventDestroy(held.popleft().event)

    def function(self, source: str) -> object:
        if source not in self._functions:
            ptx = ptx_of(source)
            code = assemble(ptx, self.capability)
            module = self.allocating(len(code), driver.cuModuleLoadData, code)
            for symbol in re.findall(r"\.global .* (table_\w+)", ptx):
                self._link(source, module, symbol)
            with self.current():
                self._functions[source] = driver.cuModuleGetFunction(module, entry_of(ptx))
        return self._functions[source]

    def _link(self, source: str, module: object, symbol: str) -> None:
        """Point a module's variable to a table. Once that is dropped, the module is stale."""
        values = tables[symbol]
        if symbol not in self._tables:
            self._tables[symbol] = self._uploaded(values)
            weakref.finalize(values, self._drop_table, symbol).atexit = False
        weakref.finalize(values, self._functions.pop, source, None).atexit = False
        with self.current():
            cell, _ = driver.cuModuleGetGlobal(module, symbol.encode())
        self._upload(int(cell), np.array(self._tables[symbol].address))

    def _drop_table(self, symbol: str) -> None:
        if self.is_alive:
            with suppress(CudaDriverError):
                self.synchronize()  # a queued kernel may still read it
        del self._tables[symbol]

    def _upload(self, to: int, values: np.ndarray) -> None:
        queue = stream(self.ordinal)
        queue.upload(to, values)
        queue.synchronize()  # other streams read them too

    def _uploaded(self, values: np.ndarray) -> "Memory":
        memory = Memory(self, values.nbytes)
        self._upload(memory.address, values)
        return memory

    @cached_property
    def item_numbers(self) -> "Memory":
        """The gufunc's loop operand: 0, 1, 2 and so on, for the largest grid."""
        return self._uploaded(np.arange(MOST_BLOCKS * THREADS, dtype=np.int64))


class Memory:
    """Bytes on a device. They are freed with this object, which must outlive the work on them."""

    def __init__(self, owner: Device, size: int) -> None:
        self.address, self.size = int(owner.allocating(size, driver.cuMemAlloc, size or 1)), size
        weakref.finalize(self, owner.free, self.address).atexit = False


class Stream:
    """A queue of work on a device, as one thread sees it. Get it from `stream` for each call."""

    def __init__(self, owner: Device, handle: int) -> None:
        self.device, self.handle = owner, handle
        self._workspace: Memory | None = None

    def allocate(self, size: int) -> Memory:
        return Memory(self.device, size)

    def numba_array(self, shape: Shape, dtype: np.dtype, strides: Shape, own: object = 0) -> object:
        """One of Numba's arrays, whose interface names this stream.

        `own` is Numba's object for the stream, if there is one, which the array then keeps alive.
        """
        if not own or self.handle == DEFAULT_STREAM:
            own = numba_stream(self.handle)
        size = math.prod(shape) * dtype.itemsize
        return self.device.allocating(size, DeviceNDArray, shape, strides, dtype, own)

    def upload(self, to: int, values: np.ndarray) -> None:
        """Queue a copy of a contiguous array."""
        with self.device.current():
            driver.cuMemcpyHtoDAsync(to, address(values), values.nbytes, self.handle)

    def download(self, values: np.ndarray, source: int) -> None:
        """Fill a contiguous array, once the work queued so far is done."""
        with self.device.current():
            driver.cuMemcpyDtoHAsync(address(values), source, values.nbytes, self.handle)
        self.synchronize()

    def synchronize(self) -> None:
        with self.device.current():
            driver.cuStreamSynchronize(self.handle)
        self.device.release()

    def _event(self) -> object:
        """An event that follows the work queued so far."""
        event = driver.cuEventCreate(_UNTIMED)
        driver.cuEventRecord(event, self.handle)
        return event

    def follow(self, other: "Stream") -> None:
        """Have the work that this stream is given from now on wait for what `other` has now."""
        with self.device.current():
            event = other._event()
            driver.cuStreamWaitEvent(self.handle, event, 0)
            driver.cuEventDestroy(event)

    def hold(self, size: int, *owners: object) -> None:
        """Keep the owners of `size` bytes alive until the work queued so far is done."""
        with self.device.current():
            self.device.hold(HeldCall(self._event(), size, (self._workspace, *owners)))

    def queue_gufunc(self, source: str, items: int, fields: "array[int]", steps: int) -> int:
        """Queue the gufunc in `source` with a thread for each item, compiling it if need be.

        Returns the address of its error flags: a byte for each of the `steps`, at first zero.
        """
        function, numbers = self.device.function(source), self.device.item_numbers
        message = fields.tobytes() + bytes(steps + -steps % 8)
        # A stream does one thing at a time, so all its launches share one workspace.
        if not self._workspace or len(message) > self._workspace.size:
            self._workspace = self.allocate(max(4096, 2 * len(message)))
        descriptor, length = self._workspace.address, len(fields)
        errors = descriptor + 8 * length
        frame = parameters(items, numbers.address, descriptor, length, errors)
        first = frame.buffer_info()[0]
        pointers = array("q", range(first, first + 8 * len(frame), 8))
        grid = divide_up(items, THREADS), 1, 1, THREADS, 1, 1
        with self.device.current():
            driver.cuMemcpyHtoDAsync(descriptor, message, len(message), self.handle)
            driver.cuLaunchKernel(function, *grid, 0, self.handle, pointers.buffer_info()[0], 0)
        return errors


_devices: dict[int, Device] = {}


def device(ordinal: int) -> Device:
    known = _devices.get(ordinal)
    if not (known and known.is_alive):
        known = _devices[ordinal] = Device(ordinal)
    return known


@lru_cache(256)
def _stream(owner: Device, handle: int, _thread: threading.Thread) -> Stream:
    return Stream(owner, handle)


def stream(ordinal: int | None = None, handle: int = DEFAULT_STREAM) -> Stream:
    """The stream with that handle, by default on the current device, ready to be given work.

    All work on the device starts here, so a graph capture is refused before anything is done.
    """
    owner = device(current_device() if ordinal is None else ordinal)
    with owner.current():
        if int(driver.cuStreamIsCapturing(handle)):  # a replay would read a dead descriptor
            raise RuntimeError(CAPTURED)
    owner.release()
    return _stream(owner, handle, threading.current_thread())

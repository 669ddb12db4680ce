"""The GPU's driver: devices, their memory, and the streams that copy and launch."""

import ctypes
import math
import re
import threading
import weakref
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, lru_cache
from operator import or_
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from opskit.backends.cuda.codegen import MAX_BLOCKS, THREADS
from opskit.backends.cuda.compilation import OLDEST_GPU, assemble, entry_of, ptx_of
from opskit.backends.cuda.internals import (
    FRAME_BYTES,
    CudaAPIError,
    CudaDriverError,
    CudaSupportError,
    DeviceNDArray,
    binding,
    current_context,
    driver,
    is_reached,
    numba_context,
    numba_stream,
    set_parameters,
)
from opskit.backends.cuda.producers import DEFAULT_STREAM
from opskit.backends.tables import tables
from opskit.internals.lazy import cached_property
from opskit.runtime.descriptor import Fields, address
from opskit.runtime.layouts import Shape

ON_THE_HOST = "NumPy arrays and another engine than 'cuda'"
CAPTURED = "opskit's calls cannot be captured in a CUDA graph: make this one outside it"
# Beyond either limit a call waits for the oldest. Two may always be queued, to keep the GPU busy.
MAX_HELD_CALLS, MAX_HELD_BYTES = 64, 2**30
PAGE_BYTES = 2**16  # for the descriptors of some 250 launches
MAX_KEPT_SCRATCH = 2**23  # bytes, for each stream

_RELAXED = binding.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_UNTIMED = int(binding.CUevent_flags.CU_EVENT_DISABLE_TIMING)
_CAPTURE_ERRORS = (
    binding.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,  # the default stream waits for a capture
    binding.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
)

_ORDINAL = binding.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
_UNCHANGED = nullcontext()

T = TypeVar("T")


class _Active(threading.local):
    stream: "Stream | None" = None  # while `on_stream` runs, and so its device is current


active = _Active()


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


@cache
def device_count() -> int:
    require_gpu()
    return int(driver.cuDeviceGetCount())


def device_holding(pointer: int) -> int:
    if not pointer:  # an empty array may have no address
        return current_device()
    try:
        return int(driver.cuPointerGetAttribute(_ORDINAL, pointer))
    except (CudaDriverError, CudaSupportError):
        require_gpu()
        raise


def _refuse_capture(error: Any) -> None:
    if error.code in _CAPTURE_ERRORS:
        raise RuntimeError(CAPTURED) from error


class Owner(Protocol):
    """Keeps memory alive."""

    nbytes: int


class HeldCall(NamedTuple):
    """What queued work reads and writes. A memory pool would reuse it as soon as it is dropped."""

    event: object
    size: int  # in bytes
    owners: list[Owner]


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
        self.context_id = int(driver.cuCtxGetId(self._context))
        self._functions: dict[str, object] = {}
        self.spare_events: list[object] = []
        self.spare_pages = defaultdict[int, list[tuple[int, Memory]]](list)  # by size
        self._tables: dict[str, Memory] = {}
        self._held, self._held_bytes, self._lock = deque[HeldCall](), 0, threading.RLock()

    @property
    def is_alive(self) -> bool:
        """False after a fork or a reset. A reopened context keeps its handle, not its id."""
        try:
            _, is_active = driver.cuDevicePrimaryCtxGetState(self._handle)
            return bool(is_active) and driver.cuCtxGetId(self._context) == self.context_id
        except CudaDriverError:
            return False

    def current(self) -> AbstractContextManager[None]:
        """Direct the block's calls on the driver to this device."""
        return _UNCHANGED if active.stream and active.stream.device is self else self._pushed()

    @contextmanager
    def _pushed(self) -> Iterator[None]:
        driver.cuCtxPushCurrent(self._context)
        # In any other mode, allocating or waiting ruins a graph capture on an unrelated stream.
        mode = driver.cuThreadExchangeStreamCaptureMode(_RELAXED)
        try:
            yield
        except CudaAPIError as error:
            _refuse_capture(error)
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
        if active.stream and active.stream.owners:  # among which are the call's dead temporaries
            active.stream.synchronize()
        elif not self._held:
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
                too_many = len(held) >= MAX_HELD_CALLS or self._held_bytes >= MAX_HELD_BYTES
                if wait or (too_many and len(held) > 1):
                    driver.cuEventSynchronize(held[0].event)
                elif not is_reached(held[0].event):
                    break
                self._held_bytes -= held[0].size
                self.spare_events.append(held.popleft().event)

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
        queue = active.stream or stream(self.ordinal)
        queue.upload(to, values)
        queue.synchronize()  # other streams read them too

    def _uploaded(self, values: np.ndarray) -> "Memory":
        memory = Memory(self, values.nbytes)
        self._upload(memory.address, values)
        return memory

    @cached_property
    def numbas_allocator(self) -> Callable[[int], object]:
        """Numba would look its context up for each array, which takes a third of the time."""
        with self.current():
            return numba_context().memalloc

    @cached_property
    def item_numbers(self) -> "Memory":
        """The gufunc's loop operand: 0, 1, 2 and so on, for the largest grid."""
        return self._uploaded(np.arange(MAX_BLOCKS * THREADS, dtype=np.int64))


class Memory:
    """Bytes on a device. They are freed with this object, which must outlive the work on them."""

    def __init__(self, owner: Device, size: int) -> None:
        self.address, self.nbytes = int(owner.allocating(size, driver.cuMemAlloc, size or 1)), size
        weakref.finalize(self, owner.free, self.address).atexit = False


class Page:
    """Pinned host memory that descriptors are copied from, and as much on the device.

    A copy reads the host's bytes when the stream gets to it, so whatever is queued holds its page.
    """

    nbytes = 0  # as far as the limit on held calls goes: many of them share it

    def __init__(self, owner: Device, size: int) -> None:
        try:
            self.host, memory = owner.spare_pages[size].pop()
        except IndexError:
            memory = Memory(owner, size)
            self.host = int(owner.allocating(size, driver.cuMemHostAlloc, size, 0))
        weakref.finalize(self, owner.spare_pages[size].append, (self.host, memory)).atexit = False
        self.address, self.size, self.used = memory.address, size, 0
        self.bytes = memoryview((ctypes.c_char * size).from_address(self.host)).cast("B")


class Stream:
    """A queue of work on a device, as one thread sees it. Get it from `stream` for each call."""

    def __init__(self, owner: Device, handle: int) -> None:
        self.device, self.handle, self.place = owner, handle, (owner.ordinal, handle)
        self.call: Any = None  # the launcher's, while there is one
        self.owners: dict[int, Owner] = {}  # by id, what the work since a wait or `hold` uses
        # The error flags that the next wait reads: where they lie, how many, and where they go.
        self.unread: list[tuple[Page, int, int, bytearray]] = []
        self.own, self._frame = binding.CUstream(handle), array("q", bytes(FRAME_BYTES))
        first = self._frame.buffer_info()[0]
        self._pointers = array("q", range(first, first + FRAME_BYTES, 8))  # to each parameter
        self._pointers_at = self._pointers.buffer_info()[0]
        self._numbas = numba_stream(handle)
        self._page: Page | None = None
        self._scratch: Memory | None = None

    def scratch(self, size: int) -> Memory:
        """For partial results, until the next call of this. A stream does one thing at a time."""
        if size > MAX_KEPT_SCRATCH:
            return self.allocate(size)
        if not self._scratch or self._scratch.nbytes < size:
            self._scratch = self.allocate(size)
        return self._scratch

    def allocate(self, size: int) -> Memory:
        return Memory(self.device, size)

    def numba_array(self, shape: Shape, dtype: np.dtype, strides: Shape, own: object = 0) -> object:
        """One of Numba's arrays, whose interface names this stream.

        `own` is Numba's object for the stream, if there is one, which the array then keeps alive.
        """
        if not own or self.handle == DEFAULT_STREAM:
            own = self._numbas
        size, owner = math.prod(shape) * dtype.itemsize, self.device
        if not size:
            return owner.allocating(size, DeviceNDArray, shape, strides, dtype, own)
        memory = owner.allocating(size, owner.numbas_allocator, size)
        return DeviceNDArray(shape, strides, dtype, own, memory)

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
        """Wait for the work queued so far, and read its error flags."""
        if active.stream is not self:
            return on_stream(self.place, lambda _: self.wait())
        self.wait()

    def wait(self) -> None:
        """The same, within `on_stream`."""
        unread, self.unread, copied = self.unread, [], None
        for page, start, _, _ in unread:
            if page is not copied:  # its descriptors come back unchanged
                there, size, copied = page.address + start, page.used - start, page
                driver.cuMemcpyDtoHAsync(page.host + start, there, size, self.own)
        driver.cuStreamSynchronize(self.own)
        for page, start, count, flags in unread:
            if any(found := page.bytes[start : start + count]):
                flags[:] = map(or_, found, flags or bytes(count))
        self.owners = {}
        if self._page:
            self._page.used = 0
        self.device.release()

    def _event(self) -> object:
        """An event that follows the work queued so far."""
        try:
            event = self.device.spare_events.pop()
        except IndexError:
            event = driver.cuEventCreate(_UNTIMED)
        driver.cuEventRecord(event, self.own)
        return event

    def follow(self, other: "Stream") -> None:
        """Have the work that this stream is given from now on wait for what `other` has now."""
        driver.cuStreamWaitEvent(self.own, event := other._event(), 0)
        self.device.spare_events.append(event)

    def hold(self) -> None:
        """Keep the owners alive until the work queued so far is done."""
        owners = [*self.owners.values()]
        self.device.hold(HeldCall(self._event(), sum(x.nbytes for x in owners), owners))
        self.owners = {}

    def launch(
        self, source: str, prefixes: Sequence[Fields], fields: Fields, steps: int, flags: Any
    ) -> None:
        """Queue the gufunc in `source` once for each of the `prefixes` of its descriptor.

        All threads share a byte of error flags for each of the `steps`. If any is set, the next
        wait merges them into the bytearray `flags`.
        """
        owner, page, own, pointers = self.device, self._page, self.own, self._pointers_at
        function, numbers = owner.function(source), owner.item_numbers.address
        at, length = steps + -steps % 8, len(prefixes[0]) + len(fields)
        message = bytes(at) + (body := fields.tobytes()).join(prefixes) + body
        if not page or page.used + len(message) > page.size:
            page = self._page = Page(owner, max(PAGE_BYTES, 1 << len(message).bit_length()))
        start = page.used
        page.used, errors = start + len(message), page.address + start
        page.bytes[start : page.used] = message
        self.owners[id(page)] = page
        driver.cuMemcpyHtoDAsync(errors, page.host + start, len(message), own)
        for prefix in prefixes:
            blocks = prefix[0]
            set_parameters(self._frame, THREADS * blocks, numbers, errors + at, length, errors)
            driver.cuLaunchKernel(function, blocks, 1, 1, THREADS, 1, 1, 0, own, pointers, 0)
            at += 8 * length
        if flags is not None:
            self.unread.append((page, start, steps, flags))


_devices: dict[int, Device] = {}


def device(ordinal: int) -> Device:
    known = _devices.get(ordinal)
    if not (known and known.is_alive):
        known = _devices[ordinal] = Device(ordinal)
    return known


@lru_cache(256)
def _stream(owner: Device, handle: int, _thread: threading.Thread) -> Stream:
    return Stream(owner, handle)


def on_stream(place: tuple[int, int] | None, work: Callable[..., T], *args: Any) -> T:
    """`work(stream, *args)`, with the device current, by default on this thread's device.

    All work on the device starts here, so a graph capture is refused before anything is done.
    """
    ordinal, handle = place or (current_device(), DEFAULT_STREAM)
    owner, outer = _devices.get(ordinal), active.stream
    if not owner or current_context() != owner.context_id:
        with device(ordinal)._pushed():
            return on_stream((ordinal, handle), work, *args)
    own = _stream(owner, handle, threading.current_thread())
    mode = driver.cuThreadExchangeStreamCaptureMode(_RELAXED)  # as in `Device._pushed`
    try:
        if driver.cuStreamIsCapturing(own.own):  # a replay would read a dead descriptor
            raise RuntimeError(CAPTURED)
        active.stream = own
        if not outer:  # a call waits for no earlier one once it has begun
            owner.release()
        return work(own, *args)
    except CudaAPIError as error:
        _refuse_capture(error)
        raise
    finally:
        active.stream = outer
        driver.cuThreadExchangeStreamCaptureMode(mode)


def stream(ordinal: int | None = None, handle: int = DEFAULT_STREAM) -> Stream:
    """The stream with that handle, ready to be given work. Within a call, by default its own."""
    if (own := active.stream) and (ordinal is None or own.place == (ordinal, handle)):
        return own
    return on_stream(None if ordinal is None else (ordinal, handle), lambda found: found)

"""Takes the place of numba-cuda's `driver`, and objects to whatever a real one would not forgive.

Streams are as lazy as CUDA allows: work runs only once the host or another stream waits for it.
So a missing wait gives a wrong answer every time.
"""

import ctypes
import gc
import itertools
import re
import subprocess
import tempfile
import threading
import time
from collections import defaultdict, deque
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from numba.cuda.cudadrv.driver import CudaAPIError, binding

from opskit.runtime import disk_cache as disk
from tests.emulator.translator import contractable, translate

DEVICE = 1 << 62  # as in prelude.h
FLAGS = ["-O0", "-shared", "-fPIC", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv"]


MODES = binding.CUstreamCaptureMode


def _error(name):
    return CudaAPIError(getattr(binding.CUresult, f"CUDA_ERROR_{name}"), name)


@cache
def host_kernel(ptx):
    assert not contractable(ptx), "the assembler may contract a multiply"
    source = translate(ptx)
    key = disk.key_of(source, FLAGS)
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        if code := disk.read(key):
            library.write_bytes(code)
        else:
            command = ["cc", *FLAGS, "-x", "c", "-", "-o", library, "-lm"]
            subprocess.run(command, input=source.encode(), check=True)
            disk.write(key, library.read_bytes())
        launch = ctypes.PyDLL(str(library)).launch
    launch.argtypes, launch.restype = [ctypes.c_uint64] * 5, ctypes.c_uint64
    return launch


class EmulatedDriver:
    """Two devices of compute capability 9.0. A context is its device's number plus one."""

    def __init__(self):
        self.capacity = 2**40  # bytes, of both devices together
        self.launches = []  # the stream, the number of threads and the PTX of each
        self.counts = defaultdict(int)  # "uploaded" and "downloaded" bytes, "waits", "allocations"
        self._blocks = {}  # by address: the device and the memory
        self._queues = defaultdict(deque)  # by device and stream
        self._events, self._handles = {}, itertools.count(100)
        self._threads, self._lock = threading.local(), threading.RLock()
        self._context_ids = {}  # by device, while its primary context is active
        self._capture = None

    # For tests

    def adopt(self, memory, device=0):
        """Declare a contiguous host array to be device memory; return its address there."""
        self._blocks[DEVICE + memory.ctypes.data] = device, memory
        return DEVICE + memory.ctypes.data

    def disown(self, address):
        """Forget memory; return its device."""
        return self._blocks.pop(address)[0]

    def queue(self, stream, work, device=0):
        self._queues[device, stream].append(work)

    def finish(self, stream=None, device=0):
        """Run what a stream holds, or else what every stream of the device does."""
        with self._working():
            for (owner, handle), queue in reversed(list(self._queues.items())):
                while queue and owner == device and stream in (None, handle):
                    queue.popleft()()

    @contextmanager
    def _working(self):
        with self._lock:
            gc.disable()  # a finalizer would free memory in the middle of the device's work
            try:
                yield
            except BaseException:
                self._queues.clear()  # or a copy would land in host memory that is gone by then
                raise
            finally:
                gc.enable()

    def reset(self):
        """Destroy both contexts. They come back with the same handles, but nothing else does."""
        for state in (self._context_ids, self._blocks, self._queues, self._events):
            state.clear()

    @contextmanager
    def capturing(self, stream, blocking=False):
        """Capture a graph on a stream, in the global mode. Nothing may ruin it or add to it."""
        self._capture = SimpleNamespace(stream=stream, blocking=blocking, ruined=False)
        try:
            yield
            assert not self._capture.ruined, "the capture was ruined"
        finally:
            self._capture = None

    def _check_capture(self, stream=None, unsafe=False, forbidden=False):
        """A thread in the relaxed mode may make an `unsafe` call, but not a `forbidden` one."""
        if capture := self._capture:
            forbidden |= stream == capture.stream or (stream == 1 and capture.blocking)
            if forbidden or (unsafe and self.capture_mode != MODES.CU_STREAM_CAPTURE_MODE_RELAXED):
                capture.ruined = True
                raise _error("STREAM_CAPTURE_UNSUPPORTED")

    @property
    def capture_mode(self):
        return getattr(self._threads, "mode", MODES.CU_STREAM_CAPTURE_MODE_GLOBAL)

    @property
    def used(self):
        return sum(memory.nbytes for _, memory in list(self._blocks.values()))

    # Devices and contexts

    @property
    def _contexts(self):
        return vars(self._threads).setdefault("contexts", [])

    def cuInit(self, flags):
        assert flags == 0

    def cuDriverGetVersion(self):
        return binding.CUDA_VERSION

    def cuDeviceGet(self, ordinal):
        assert ordinal in (0, 1)
        return ordinal

    def cuDeviceGetName(self, length, device):
        return b"Emulated GPU\0".ljust(length)

    def cuDeviceGetAttribute(self, attribute, device):
        return {"MAJOR": 9, "MINOR": 0}[attribute.name.partition("COMPUTE_CAPABILITY_")[2]]

    def cuDevicePrimaryCtxRetain(self, device):
        self._context_ids.setdefault(device, next(self._handles))
        return device + 1

    def cuDevicePrimaryCtxGetState(self, device):
        return 0, int(device in self._context_ids)

    def cuCtxGetId(self, context):
        return self._context_ids[context - 1]

    def cuCtxPushCurrent(self, context):
        if context - 1 not in self._context_ids:
            raise _error("CONTEXT_IS_DESTROYED")
        self._contexts.append(context)

    def cuCtxPopCurrent(self):
        return self._contexts.pop()

    def cuCtxGetCurrent(self):
        return self._contexts[-1] if self._contexts else 0

    def cuCtxGetDevice(self):
        assert self._contexts, "no context is current"
        return self._contexts[-1] - 1

    def cuCtxSynchronize(self):
        self._check_capture(forbidden=True)
        self.counts["waits"] += 1
        self.finish(None, self.cuCtxGetDevice())

    # Memory

    def cuMemAlloc(self, size):
        assert size > 0
        self._check_capture(unsafe=True)
        self.counts["allocations"] += 1
        if self.used + size > self.capacity:
            raise _error("OUT_OF_MEMORY")
        memory = np.full(size + 255, 0xA5, np.uint8)
        return self.adopt(memory[-memory.ctypes.data % 256 :][:size], self.cuCtxGetDevice())

    def cuMemFree(self, address):
        self._check_capture(unsafe=True)
        assert self.disown(address) == self.cuCtxGetDevice()

    def _holder(self, address, size):
        for start, (device, memory) in list(self._blocks.items()):
            if start <= address <= start + memory.nbytes - size:
                return device
        raise _error("INVALID_VALUE")

    def cuPointerGetAttribute(self, attribute, address):
        assert attribute == binding.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return self._holder(address, 1)

    def _copy(self, on_device, to, source, size, stream):
        self._check_capture(stream)
        device = self.cuCtxGetDevice()

        def copy():
            assert self._holder(on_device, size) == device
            ctypes.memmove(to, source, size)

        self.queue(stream, copy, device)

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        self.counts["uploaded"] += size
        staged = source if isinstance(source, bytes) else ctypes.string_at(source, size)
        self._copy(to, to - DEVICE, staged, size, stream)

    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        self.counts["downloaded"] += size
        self._copy(source, to, source - DEVICE, size, stream)

    def cuMemcpyDtoDAsync(self, to, source, size, stream):
        self._copy(to, to - DEVICE, source - DEVICE, size, stream)

    # Streams and events

    def cuStreamSynchronize(self, stream):
        self._check_capture(stream, unsafe=True)
        self.counts["waits"] += 1
        self.finish(stream, self.cuCtxGetDevice())

    def cuStreamIsCapturing(self, stream):
        assert self._contexts, "no context is current"
        if self._capture and self._capture.blocking and stream == 1:
            raise _error("STREAM_CAPTURE_IMPLICIT")
        return binding.CUstreamCaptureStatus(bool(self._capture) and stream == self._capture.stream)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous, self._threads.mode = self.capture_mode, mode
        return previous

    def cuEventCreate(self, flags):
        return next(self._handles)

    def cuEventRecord(self, event, stream):
        self._check_capture(stream)
        queue, reached = self._queues[self.cuCtxGetDevice(), stream], []
        queue.append(lambda: reached.append(time.perf_counter()))
        self._events[event] = queue, reached

    def cuStreamWaitEvent(self, stream, event, flags):
        self._check_capture(stream)
        self.queue(stream, partial(self._run_until, *self._events[event]), self.cuCtxGetDevice())

    def _run_until(self, queue, reached):
        while not reached:
            queue.popleft()()

    def cuEventSynchronize(self, event):
        self._check_capture(unsafe=True)
        self.counts["waits"] += 1
        with self._working():
            self._run_until(*self._events[event])

    def query_event(self, event):
        """The binding's own `cuEventQuery`, which returns its status."""
        self._check_capture(unsafe=True)
        codes = binding.CUresult
        return (codes.CUDA_SUCCESS if self._events[event][1] else codes.CUDA_ERROR_NOT_READY,)

    def cuEventElapsedTime(self, *events):
        (start,), (end,) = (self._events[event][1] for event in events)
        return 1000 * (end - start)

    def cuEventDestroy(self, event):
        del self._events[event]

    # Kernels

    def cuModuleLoadData(self, code):
        """`code` is the PTX; see `emulated_gpu`."""
        self._check_capture(unsafe=True)
        self.counts["allocations"] += 1
        return self.cuCtxGetId(self.cuCtxGetCurrent()), code.decode()

    def cuModuleGetFunction(self, module, name):
        context_id, ptx = module
        parameters = re.search(rf"\.entry {name.decode()}\((.*?)\)", ptx, re.DOTALL)[1]
        assert set(re.findall(r"\.param (\S+)", parameters)) == {".u64"}
        return context_id, ptx, parameters.count(".param"), host_kernel(ptx)

    def cuLaunchKernel(self, function, *arguments):
        (context_id, ptx, count, kernel), device = function, self.cuCtxGetDevice()
        blocks, y, z, threads, *rest, stream, pointers, extra = arguments
        self._check_capture(stream)
        if context_id != self._context_ids[device]:
            raise _error("INVALID_HANDLE")
        assert (y, z, *rest, extra) == (1, 1, 1, 1, 0, 0)
        assert 0 < blocks < 2**31
        assert 0 < threads <= 1024
        given = (ctypes.POINTER(ctypes.c_int64) * count).from_address(pointers)
        values = np.array([pointer[0] for pointer in given])
        self.launches.append((stream, blocks * threads, ptx))

        def run():
            own = [(at, x) for at, (owner, x) in list(self._blocks.items()) if owner == device]
            spans = np.array(sorted((at, at + memory.nbytes) for at, memory in own))
            frame = values.ctypes.data + 8 * np.arange(count)
            stray = kernel(blocks, threads, frame.ctypes.data, spans.ctypes.data, len(spans))
            assert not stray, f"a misaligned or stray access at {stray - 1:#x}"

        self.queue(stream, run, device)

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
from functools import cache
from pathlib import Path

import numpy as np
from numba.cuda.cudadrv.driver import CudaAPIError, binding

from opskit.runtime import disk_cache as disk
from tests.emulator.translator import contractable, translate

DEVICE = 1 << 62  # as in prelude.h
FLAGS = ["-O0", "-shared", "-fPIC", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv"]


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
        self.counts = defaultdict(int)  # bytes "uploaded" and "downloaded", and "waits"
        self._blocks = {}  # by address: the device and the memory
        self._queues = defaultdict(deque)  # by device and stream
        self._events, self._handles = {}, itertools.count(100)
        self._threads, self._lock = threading.local(), threading.RLock()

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
        with self._lock:
            gc.disable()  # a finalizer would free memory in the middle of the device's work
            try:
                for (owner, handle), queue in reversed(list(self._queues.items())):
                    while queue and owner == device and stream in (None, handle):
                        queue.popleft()()
            except BaseException:
                self._queues.clear()  # or a copy would land in host memory that is gone by then
                raise
            finally:
                gc.enable()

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
        return device + 1

    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)

    def cuCtxPopCurrent(self):
        return self._contexts.pop()

    def cuCtxGetCurrent(self):
        return self._contexts[-1] if self._contexts else 0

    def cuCtxGetDevice(self):
        assert self._contexts, "no context is current"
        return self._contexts[-1] - 1

    def cuCtxSynchronize(self):
        self.finish(None, self.cuCtxGetDevice())

    # Memory

    def cuMemAlloc(self, size):
        assert size > 0
        if self.used + size > self.capacity:
            raise CudaAPIError(binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY, "out of memory")
        memory = np.full(size + 255, 0xA5, np.uint8)
        return self.adopt(memory[-memory.ctypes.data % 256 :][:size], self.cuCtxGetDevice())

    def cuMemFree(self, address):
        assert self.disown(address) == self.cuCtxGetDevice()

    def _holder(self, address, size):
        for start, (device, memory) in list(self._blocks.items()):
            if start <= address <= start + memory.nbytes - size:
                return device
        raise CudaAPIError(binding.CUresult.CUDA_ERROR_INVALID_VALUE, "not device memory")

    def cuPointerGetAttribute(self, attribute, address):
        assert attribute == binding.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return self._holder(address, 1)

    def _copy(self, on_device, to, source, size, stream):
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
        self.counts["waits"] += 1
        self.finish(stream, self.cuCtxGetDevice())

    def cuStreamIsCapturing(self, stream):
        assert self._contexts, "no context is current"
        return binding.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE

    def cuEventCreate(self, flags):
        return next(self._handles)

    def cuEventRecord(self, event, stream):
        queue, reached = self._queues[self.cuCtxGetDevice(), stream], []
        queue.append(lambda: reached.append(time.perf_counter()))
        self._events[event] = queue, reached

    def cuStreamWaitEvent(self, stream, event, flags):
        queue, reached = self._events[event]

        def wait():
            while not reached:
                queue.popleft()()

        self.queue(stream, wait, self.cuCtxGetDevice())

    def cuEventElapsedTime(self, *events):
        (start,), (end,) = (self._events[event][1] for event in events)
        return 1000 * (end - start)

    def cuEventDestroy(self, event):
        del self._events[event]

    # Kernels

    def cuModuleLoadData(self, code):
        """`code` is the PTX; see `emulated_gpu`."""
        return self.cuCtxGetDevice(), code.decode()

    def cuModuleGetFunction(self, module, name):
        device, ptx = module
        parameters = re.search(rf"\.entry {name.decode()}\((.*?)\)", ptx, re.DOTALL)[1]
        assert set(re.findall(r"\.param (\S+)", parameters)) == {".u64"}
        return device, ptx, parameters.count(".param"), host_kernel(ptx)

    def cuLaunchKernel(self, function, *arguments):
        device, ptx, count, kernel = function
        blocks, y, z, threads, *rest, stream, pointers, extra = arguments
        assert (device, y, z, *rest, extra) == (self.cuCtxGetDevice(), 1, 1, 1, 1, 0, 0)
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

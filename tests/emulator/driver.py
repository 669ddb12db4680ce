"""The functions of the CUDA driver, which object to whatever a real one would not forgive.

Streams are as lazy as CUDA allows: work runs only once the host or another stream waits for it.
So a missing wait gives a wrong answer every time.
"""

import ctypes
import gc
import itertools
import os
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
from cuda.bindings import driver as binding

from opskit.runtime import disk_cache as disk
from tests.emulator.translator import contractable, translate

DEVICE = 1 << 62  # as in prelude.h
FLAGS = ["-O0", "-shared", "-fPIC", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv"]
LEGACY, MODES = binding.CU_STREAM_LEGACY, binding.CUstreamCaptureMode


class DriverError(Exception):
    """A status that a real driver returns as well, by its name after CUDA_ERROR_."""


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
        loaded = ctypes.PyDLL(str(library))
    loaded.launch.argtypes, loaded.launch.restype = [ctypes.c_uint64] * 5, ctypes.c_uint64
    return loaded


class EmulatedDriver:
    """Two devices of compute capability 9.0. A context is its device's number plus one."""

    def __init__(self):
        self.capacity = 2**40  # bytes, of both devices together
        self.version, self.capability = binding.CUDA_VERSION, (9, 0)
        self.assembled = {}  # the PTX of each piece of machine code, which runs in its place
        self.objections = []  # exceptions, which cannot cross the C interface
        self.launches = []  # the stream, the number of threads and the PTX of each
        self.counts = defaultdict(int)  # "uploaded" and "downloaded" bytes, "waits", "allocations"
        self._blocks = {}  # by address: the device and the memory
        self._pinned = []
        self._queues = defaultdict(deque)  # by device and stream
        self._events, self._loaded, self._handles = {}, {}, itertools.count(100)
        self._threads, self._lock = threading.local(), threading.RLock()
        self._context_ids = {}  # by device, while its primary context is active
        self._capture, self._process = None, os.getpid()

    def call(self, name, *arguments):
        """The status of a function that was called from C."""
        try:
            if os.getpid() != self._process:
                raise DriverError("NOT_INITIALIZED")
            getattr(self, name)(*arguments)
        except DriverError as error:
            return getattr(binding.CUresult, f"CUDA_ERROR_{error}")
        except BaseException as error:
            self.objections.append(error)
            return binding.CUresult.CUDA_ERROR_UNKNOWN
        return binding.CUresult.CUDA_SUCCESS

    # For tests

    @contextmanager
    def objecting(self):
        """Raise the first objection to the block's calls, in place of the status that they got."""
        try:
            yield
        finally:
            objections, self.objections = self.objections, []
            if objections:
                raise objections[0]

    def adopt(self, memory, device=0):
        """Declare a contiguous host array to be device memory; return its address there."""
        self._blocks[DEVICE + memory.ctypes.data] = device, memory
        return DEVICE + memory.ctypes.data

    def disown(self, address):
        del self._blocks[address]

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
            forbidden |= stream == capture.stream or (stream == LEGACY and capture.blocking)
            if forbidden or (unsafe and self.capture_mode != MODES.CU_STREAM_CAPTURE_MODE_RELAXED):
                capture.ruined = True
                raise DriverError("STREAM_CAPTURE_UNSUPPORTED")

    @property
    def capture_mode(self):
        return getattr(self._threads, "mode", MODES.CU_STREAM_CAPTURE_MODE_GLOBAL)

    @property
    def used(self):
        return sum(memory.nbytes for _, memory in list(self._blocks.values()))

    # Devices and contexts

    @property
    def contexts(self):
        """This thread's stack."""
        return vars(self._threads).setdefault("contexts", [])

    @property
    def _device(self):
        if not self.contexts:
            raise DriverError("INVALID_CONTEXT")
        if self.contexts[-1] - 1 not in self._context_ids:
            raise DriverError("CONTEXT_IS_DESTROYED")
        return self.contexts[-1] - 1

    def cuInit(self, flags):
        assert flags == 0

    def cuDriverGetVersion(self, version):
        version[0] = self.version

    def cuDeviceGetCount(self, count):
        count[0] = 2

    def cuDeviceGet(self, device, ordinal):
        assert ordinal in (0, 1)
        device[0] = ordinal

    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, b"Emulated GPU".ljust(length, b"\0"), length)

    def cuDeviceGetUuid(self, uuid, device):
        ctypes.memset(uuid, device, 16)

    def cuDeviceGetAttribute(self, value, attribute, device):
        part = binding.CUdevice_attribute(attribute).name.partition("COMPUTE_CAPABILITY_")[2]
        value[0] = self.capability[["MAJOR", "MINOR"].index(part)]

    def cuDevicePrimaryCtxRetain(self, context, device):
        self._context_ids.setdefault(device, next(self._handles))
        context[0] = device + 1

    def cuDevicePrimaryCtxReset(self, device):
        """The context comes back with the same handle, but nothing in it does."""
        self._context_ids.pop(device, None)
        self._blocks = {at: block for at, block in self._blocks.items() if block[0] != device}
        for owner, stream in list(self._queues):
            if owner == device:
                del self._queues[owner, stream]

    def cuDevicePrimaryCtxGetState(self, device, flags, is_active):
        flags[0], is_active[0] = 0, device in self._context_ids

    def cuCtxGetId(self, context, number):
        number[0] = self._context_ids[context - 1 if context else self._device]

    def cuCtxPushCurrent(self, context):
        if context - 1 not in self._context_ids:
            raise DriverError("CONTEXT_IS_DESTROYED")
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context):
        context[0] = self.contexts.pop()

    def cuCtxSetCurrent(self, context):
        self.contexts[-1:] = [context] if context else []

    def cuCtxGetCurrent(self, context):
        context[0] = self.contexts[-1] if self.contexts else 0

    def cuCtxGetDevice(self, device):
        device[0] = self._device

    def cuCtxSynchronize(self):
        self._check_capture(forbidden=True)
        self.counts["waits"] += 1
        self.finish(None, self._device)

    # Memory

    def cuMemGetInfo(self, free, total):
        free[0], total[0] = max(0, self.capacity - self.used), self.capacity

    def cuMemAlloc(self, address, size):
        assert size > 0
        self._check_capture(unsafe=True)
        self.counts["allocations"] += 1
        if self.used + size > self.capacity:
            raise DriverError("OUT_OF_MEMORY")
        memory = np.full(size + 255, 0xA5, np.uint8)
        address[0] = self.adopt(memory[-memory.ctypes.data % 256 :][:size], self._device)

    def cuMemHostAlloc(self, address, size, flags):
        assert self.contexts
        self._check_capture(unsafe=True)
        self.counts["allocations"] += 1
        self._pinned.append(memory := np.full(size, 0xA5, np.uint8))
        ctypes.c_uint64.from_address(address).value = memory.ctypes.data

    def cuMemFree(self, address):
        """It needs no current context: Numba's own `close` pops them all, and then frees."""
        self._check_capture(unsafe=True)
        self.disown(address)

    def _holder(self, address, size):
        for start, (device, memory) in list(self._blocks.items()):
            if start <= address <= start + memory.nbytes - size:
                return device
        raise DriverError("INVALID_VALUE")

    def cuPointerGetAttribute(self, value, attribute, address):
        assert attribute == binding.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        ctypes.c_int.from_address(value).value = self._holder(address, 1)

    def _copy(self, on_device, to, source, size, stream):
        device = self._device

        def copy():
            assert self._holder(on_device, size) == device
            ctypes.memmove(to, source, size)

        self._stream(stream).append(copy)

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        """Pinned memory is read when the stream gets there. The driver stages any other at once."""
        self.counts["uploaded"] += size
        if not any(0 <= source - x.ctypes.data <= x.nbytes - size for x in self._pinned):
            self.counts["staged"] += size
            source = ctypes.string_at(source, size)
        self._copy(to, to - DEVICE, source, size, stream)

    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        self.counts["downloaded"] += size
        self._copy(source, to, source - DEVICE, size, stream)

    def cuMemcpyDtoDAsync(self, to, source, size, stream):
        self._copy(to, to - DEVICE, source - DEVICE, size, stream)

    def cuMemcpyHtoD(self, to, source, size):
        self.cuMemcpyHtoDAsync(to, source, size, LEGACY)
        self.cuStreamSynchronize(LEGACY)

    def cuMemcpyDtoH(self, to, source, size):
        self.cuMemcpyDtoHAsync(to, source, size, LEGACY)
        self.cuStreamSynchronize(LEGACY)

    # Streams and events

    def _stream(self, handle):
        """The queue that work is about to be added to."""
        self._check_capture(handle or LEGACY)
        return self._queues[self._device, handle or LEGACY]

    def cuStreamCreate(self, stream, flags):
        stream[0] = next(self._handles)

    def cuStreamDestroy(self, stream):
        """It needs no current context, since a stream knows its own."""
        for device, handle in list(self._queues):
            if handle == stream:
                self.finish(stream, device)

    def cuStreamSynchronize(self, stream):
        self._check_capture(stream or LEGACY, unsafe=True)
        self.counts["waits"] += 1
        self.finish(stream or LEGACY, self._device)

    def cuStreamIsCapturing(self, stream, status):
        assert self.contexts, "no context is current"
        if self._capture and self._capture.blocking and stream == LEGACY:
            raise DriverError("STREAM_CAPTURE_IMPLICIT")
        status[0] = bool(self._capture) and stream == self._capture.stream

    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self._threads.mode = self.capture_mode, mode[0]

    def cuEventCreate(self, event, flags):
        event[0] = next(self._handles)

    def cuEventRecord(self, event, stream):
        queue, reached = self._stream(stream), []
        queue.append(lambda: reached.append(time.perf_counter()))
        self._events[event] = queue, reached

    def cuStreamWaitEvent(self, stream, event, flags):
        self._stream(stream).append(partial(self._run_until, *self._events[event]))

    def _run_until(self, queue, reached):
        while not reached:
            queue.popleft()()

    def cuEventSynchronize(self, event):
        self._check_capture(unsafe=True)
        self.counts["waits"] += 1
        with self._working():
            self._run_until(*self._events[event])

    def cuEventQuery(self, event):
        self._check_capture(unsafe=True)
        if not self._events[event][1]:
            raise DriverError("NOT_READY")

    def cuEventElapsedTime(self, milliseconds, *events):
        (start,), (end,) = (self._events[event][1] for event in events)
        milliseconds[0] = 1000 * (end - start)

    def cuEventDestroy(self, event):
        del self._events[event]

    # Kernels

    def cuModuleLoadData(self, module, image):
        self._check_capture(unsafe=True)
        self.counts["allocations"] += 1
        header = ctypes.string_at(image, 64)  # of an ELF file, which fixes the file's length
        assert header.startswith(b"\x7fELF")
        alike = (code for code in list(self.assembled) if code.startswith(header))
        (code,) = (code for code in alike if code == ctypes.string_at(image, len(code)))
        module[0] = next(self._handles)
        self._loaded[module[0]] = self._context_ids[self._device], self.assembled[code], {}

    def cuModuleGetGlobal(self, address, size, module, name):
        """Of a variable of eight bytes. A launch copies it into the kernel's own."""
        (_, ptx, variables), name = self._loaded[module], ctypes.string_at(name).decode()
        assert re.search(rf"\.weak \.global .*\.u64 {name}\b", ptx)
        variables[name] = np.zeros(1, np.int64)
        address[0], size[0] = self.adopt(variables[name], self._device), 8

    def cuModuleGetFunction(self, function, module, name):
        context_id, ptx, variables = self._loaded[module]
        entry = re.search(rf"\.entry {ctypes.string_at(name).decode()}\((.*?)\)", ptx, re.DOTALL)
        widths = re.findall(r"\.param (\S+)", entry[1])
        assert set(widths) == {".u64"}
        function[0] = next(self._handles)
        self._loaded[function[0]] = context_id, ptx, len(widths), host_kernel(ptx), variables

    def cuLaunchKernel(self, function, *arguments):
        (context_id, ptx, count, kernel, variables), device = self._loaded[function], self._device
        blocks, y, z, threads, *rest, stream, pointers, extra = arguments
        queue = self._stream(stream)
        if context_id != self._context_ids[device]:
            raise DriverError("INVALID_HANDLE")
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
            for name, value in variables.items():
                ctypes.c_int64.in_dll(kernel, name).value = value[0]
            stray = kernel.launch(blocks, threads, frame.ctypes.data, spans.ctypes.data, len(spans))
            assert not stray, f"a misaligned or stray access at {stray - 1:#x}"

        queue.append(run)

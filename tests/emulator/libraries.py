"""As much of CuPy and of PyTorch's CUDA side as opskit and its tests use, over the emulator."""

import math
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from tests.emulator.driver import DEVICE


class Streams:
    """A library's current stream on each device."""

    def __init__(self, default):
        self.current = {0: default, 1: default}

    @contextmanager
    def other(self, device=0):
        previous, self.current[device] = self.current[device], 77
        yield
        self.current[device] = previous


def imitate_cupy(emulator):
    streams, devices = Streams(1), [0]

    class Device:
        def __init__(self, ordinal):
            self.id = ordinal

        def __enter__(self):
            devices.append(self.id)
            return self

        def __exit__(self, *_):
            devices.pop()

    def alloc(size):
        if emulator.used + size > emulator.capacity:
            raise MemoryError("Out of memory allocating")
        memory = np.empty(max(size, 1), np.uint8)
        emulator.adopt(memory, devices[-1])
        return memory

    class ndarray:
        __module__ = "cupy"

        def __init__(self, shape, dtype, memptr, strides=None):
            self.values = np.ndarray(shape, dtype, memptr, 0, strides)
            self.device = Device(devices[-1])

        def __array_ufunc__(self, *args, **keywords):
            raise AssertionError("CuPy's own kernel was asked for")

        @property
        def __cuda_array_interface__(self):
            address = DEVICE + self.values.ctypes.data if self.values.size else 0
            own = {"data": (address, False), "stream": streams.current[devices[-1]]}
            return self.values.__array_interface__ | own

        def __iadd__(self, number):
            queued = lambda: np.add(self.values, number, self.values)  # noqa: E731
            emulator.queue(streams.current[self.device.id], queued, self.device.id)
            return self

        def get(self):
            emulator.finish(streams.current[self.device.id], self.device.id)
            return self.values.copy("K")

    def asarray(a):
        array = ndarray(a.shape, a.dtype, alloc(a.nbytes), np.empty_like(a).strides)
        array.values[...] = a
        return array

    def stream(non_blocking):
        return streams.other(devices[-1])

    cuda = SimpleNamespace(alloc=alloc, Device=Device, Stream=stream)
    return SimpleNamespace(ndarray=ndarray, asarray=asarray, cuda=cuda)


def imitate_torch_cuda(torch, emulator, monkeypatch):
    """Has `.cuda()` give host tensors that claim to be on the device. The rest is PyTorch's own."""
    streams = Streams(0)

    class Tensor(torch.Tensor):
        is_cuda, device = True, torch.device("cuda", 0)

        def data_ptr(self):
            storage = torch.empty(0, dtype=torch.uint8).set_(self.untyped_storage())
            emulator.adopt(storage.as_subclass(torch.Tensor).numpy())
            return DEVICE + super().data_ptr()

        def new_empty_strided(self, shape, strides, dtype):
            if emulator.used + math.prod(shape) * dtype.itemsize > emulator.capacity:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().new_empty_strided(shape, strides, dtype=dtype)

        def __iadd__(self, number):
            emulator.queue(streams.current[0] or 1, lambda: self.add_(number))
            return self

        def cpu(self):
            emulator.finish(streams.current[0] or 1)
            return self.as_subclass(torch.Tensor).clone()

    def current_stream(device):
        return SimpleNamespace(cuda_stream=streams.current[device.index])

    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor.clone().as_subclass(Tensor))
    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    monkeypatch.setattr(torch.cuda, "Stream", streams.other)
    monkeypatch.setattr(torch.cuda, "stream", lambda context: context)

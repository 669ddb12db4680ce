"""What `__cuda_array_interface__` leaves unsaid, for each library that makes device arrays."""

import math
import sys
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.runtime.layouts import Shape

if TYPE_CHECKING:
    from opskit.backends.cuda.driver import Stream

# An array's address, shape, dtype and strides, and whether it is read-only. Then come its stream or
# None, whether work may be queued on a stream that it does not name, and its device or None.
Described = tuple[int, Shape, Any, Shape | None, bool, int | None, bool, int | None]
LibraryArray = Any  # as the caller knows it: a CuPy array, a tensor and so on

DEFAULT_STREAM = 1  # CUDA's legacy stream, as `__cuda_array_interface__` numbers it
PLAIN = {np.ndarray, list, tuple, str, type, type(None), *np.ScalarType}  # never on a device
# DLPack's devices whose memory is the host's: the CPU, CUDA's and ROCm's pinned memory, and Metal.
_HOST_DEVICES = {1, 3, 11, 8}
_TORCH_DTYPES = {np.dtype(code).name for code in "?bBhHiIqQefdFD"}


class NotOnGpuError(TypeError):
    """A call that is meant for the GPU cannot run there. The message names the cure."""


def _described(array: LibraryArray, device: int | None = None, stream: int = 0) -> Described:
    """From its interface, and what the library tells besides."""
    try:
        said = array.__cuda_array_interface__
        (start, read_only), shape, dtype = said["data"], tuple(said["shape"]), said["typestr"]
    except Exception as error:  # each library raises another kind
        raise NotOnGpuError(
            f"this {type(array).__name__} is on a device, but has no usable CUDA array interface "
            f"({error}): pass cupy.from_dlpack(array), or copy it to the host"
        ) from error
    if said.get("mask") is not None:
        raise NotOnGpuError("a device array with a mask is not supported: pass it as where=")
    strides, stream = tuple(said.get("strides") or ()) or None, stream or said.get("stream")
    # From version 3, no stream means that no work is queued. Before, it meant nothing.
    may_be_busy = not stream and said.get("version", 0) < 3
    return start, shape, dtype, strides, read_only, stream, may_be_busy, device


class Producer:
    """Any library. Results are Numba's device arrays, which all the others accept."""

    has_ordered_pool = False  # memory that is freed goes only to later work on the same stream

    def is_on_device(self, array: LibraryArray) -> bool:
        """Some libraries have one class for every device, whose interface raises on the host.

        It may also raise on the device, for a dtype or a layout. DLPack tells which it is.
        """
        kind = type(array)
        try:
            if hasattr(array, "__cuda_array_interface__"):
                return True
            is_broken = False
        except Exception:
            is_broken = True
        if not hasattr(kind, "__dlpack_device__"):
            return is_broken
        try:
            return array.__dlpack_device__()[0] not in _HOST_DEVICES
        except Exception:  # as PyArrow's does for an array with nulls
            return hasattr(kind, "__cuda_array_interface__")

    def describe(self, array: LibraryArray) -> Described:
        return _described(array)

    def wait_for(self, array: LibraryArray, stream: "Stream") -> None:
        """Wait until an array is complete, whose interface does not say which stream fills it."""
        stream.device.synchronize()

    def empty(
        self, model: LibraryArray, stream: "Stream", shape: Shape, dtype: np.dtype, strides: Shape
    ) -> LibraryArray:
        """A dense array on the device of `model`, for use on `stream`."""
        return stream.numba_array(shape, dtype, strides)

    def written(self, array: LibraryArray) -> None:
        """Note that a kernel has been queued that changes the array."""


class Numba(Producer):
    def is_on_device(self, array: LibraryArray) -> bool:
        return True

    def describe(self, array: LibraryArray) -> Described:
        """Its interface is slow, and has no strides for a broadcast array."""
        start, stream = array.device_ctypes_pointer.value or 0, int(array.stream) or None
        return start, array.shape, array.dtype, array.strides, False, stream, False, None

    def empty(
        self, model: LibraryArray, stream: "Stream", shape: Shape, dtype: np.dtype, strides: Shape
    ) -> LibraryArray:
        return stream.numba_array(shape, dtype, strides, model.stream)


class CuPy(Producer):
    has_ordered_pool = True

    def is_on_device(self, array: LibraryArray) -> bool:
        return True

    def describe(self, array: LibraryArray) -> Described:
        with array.device as device:  # or it would name the current stream of another device
            return _described(array, device.id)

    def empty(
        self, model: LibraryArray, stream: "Stream", shape: Shape, dtype: np.dtype, strides: Shape
    ) -> LibraryArray:
        cupy, size = sys.modules["cupy"], math.prod(shape) * dtype.itemsize
        with model.device:
            memory = stream.device.allocating(size, cupy.cuda.alloc, size)
            return cupy.ndarray(shape, dtype, memory, strides)


class PyTorch(Producer):
    has_ordered_pool = True

    def is_on_device(self, array: LibraryArray) -> bool:
        return bool(array.is_cuda)

    def describe(self, array: LibraryArray) -> Described:
        if array.requires_grad:
            raise NotOnGpuError(
                "the tensor requires gradients, and opskit's operators have none: pass "
                "tensor.detach(), or use PyTorch's operator"
            )
        if array.is_conj() or array.is_neg():  # which the interface does not mention
            raise NotOnGpuError(
                "the tensor is a lazily conjugated or negated view: pass "
                "tensor.resolve_conj().resolve_neg()"
            )
        if str(array.dtype).removeprefix("torch.") not in _TORCH_DTYPES:
            raise NotOnGpuError(f"there is no kernel for {array.dtype}: cast the tensor")
        stream = sys.modules["torch"].cuda.current_stream(array.device).cuda_stream
        return _described(array, array.device.index, stream or DEFAULT_STREAM)

    def empty(
        self, model: LibraryArray, stream: "Stream", shape: Shape, dtype: np.dtype, strides: Shape
    ) -> LibraryArray:
        torch, steps = sys.modules["torch"], [stride // dtype.itemsize for stride in strides]
        if dtype.name not in _TORCH_DTYPES:
            raise NotOnGpuError(f"PyTorch has no dtype {dtype}: pass CuPy's or Numba's arrays")

        def allocate() -> LibraryArray:
            try:
                return model.new_empty_strided(shape, steps, dtype=getattr(torch, dtype.name))
            except torch.OutOfMemoryError as error:
                raise MemoryError from error

        return stream.device.allocating(math.prod(shape) * dtype.itemsize, allocate)

    def written(self, array: LibraryArray) -> None:
        # Autograd then refuses to go back through a graph that saved the old values.
        sys.modules["torch"].autograd.graph.increment_version(array)


class Jax(Producer):
    def is_on_device(self, array: LibraryArray) -> bool:
        """Both protocols raise for a sharded array, wherever it lies."""
        return any(device.platform != "cpu" for device in array.devices())

    def wait_for(self, array: LibraryArray, stream: "Stream") -> None:
        array.block_until_ready()  # its work may not even have reached the device yet


_PRODUCERS = {"cupy": CuPy(), "jax": Jax(), "numba": Numba(), "torch": PyTorch()}


@cache
def producer_of(kind: type) -> Producer:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((_PRODUCERS[name] for name in packages if name in _PRODUCERS), Producer())


def is_on_device(operand: object) -> bool:
    """Whether `operand` is a library's device array, even one that `describe` will refuse."""
    kind: type = type(operand)
    if kind in PLAIN:
        return False
    if hasattr(kind, "__cuda_array_interface__") or (
        hasattr(kind, "__dlpack_device__") and not issubclass(kind, np.ndarray)
    ):
        return producer_of(kind).is_on_device(operand)
    return "__cuda_array_interface__" in getattr(operand, "__dict__", ())

"""What `__cuda_array_interface__` leaves unsaid, for each library that makes device arrays."""

import math
import sys
from functools import cache
from typing import Any

import numpy as np

_TORCH_DTYPES = {np.dtype(code).name for code in "?bBhHiIqQefdFD"}

Interface = dict[str, Any]
Shape = tuple[int, ...]
PLAIN = {np.ndarray, list, tuple, str, type, type(None), *np.ScalarType}  # never on a device


class NotOnGpuError(TypeError):
    """A call that is meant for the GPU cannot run there. The message names the cure."""


class Producer:
    """Any library. Results are Numba's device arrays, which all the others accept."""

    def is_on_device(self, array: Any) -> bool:
        """Some libraries have one class for every device, whose interface raises on the host."""
        return hasattr(array, "__cuda_array_interface__")

    def describe(self, array: Any) -> Interface:
        """The array's interface, with the ordinal of its "device" if the library tells."""
        return array.__cuda_array_interface__

    def empty(self, model: Any, stream: Any, shape: Shape, dtype: np.dtype, strides: Shape) -> Any:
        """A dense array on the device of `model`, for use on `stream`."""
        return stream.numba_array(shape, dtype, strides)

    def written(self, array: Any) -> None:
        """Note that a kernel has been queued that changes the array."""


class Numba(Producer):
    def describe(self, array: Any) -> Interface:
        # Its interface calls a broadcast array contiguous.
        return {**array.__cuda_array_interface__, "strides": array.strides}

    def empty(self, model: Any, stream: Any, shape: Shape, dtype: np.dtype, strides: Shape) -> Any:
        return stream.numba_array(shape, dtype, strides, model.stream)


class CuPy(Producer):
    def is_on_device(self, array: Any) -> bool:
        return True

    def describe(self, array: Any) -> Interface:
        with array.device as device:  # or it would name the current stream of another device
            return {**array.__cuda_array_interface__, "device": device.id}

    def empty(self, model: Any, stream: Any, shape: Shape, dtype: np.dtype, strides: Shape) -> Any:
        cupy, size = sys.modules["cupy"], math.prod(shape) * dtype.itemsize
        try:
            with model.device:
                return cupy.ndarray(shape, dtype, cupy.cuda.alloc(size), strides)
        except MemoryError as error:
            raise stream.device.out_of_memory(size) from error


class PyTorch(Producer):
    def is_on_device(self, array: Any) -> bool:
        return array.is_cuda

    def describe(self, array: Any) -> Interface:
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
        return {**array.__cuda_array_interface__, "device": array.device.index, "stream": stream}

    def empty(self, model: Any, stream: Any, shape: Shape, dtype: np.dtype, strides: Shape) -> Any:
        torch, steps = sys.modules["torch"], [stride // dtype.itemsize for stride in strides]
        if dtype.name not in _TORCH_DTYPES:
            raise NotOnGpuError(f"PyTorch has no dtype {dtype}: pass CuPy's or Numba's arrays")
        try:
            return model.new_empty_strided(shape, steps, dtype=getattr(torch, dtype.name))
        except torch.OutOfMemoryError as error:
            raise stream.device.out_of_memory(math.prod(shape) * dtype.itemsize) from error

    def written(self, array: Any) -> None:
        # Autograd then refuses to go back through a graph that saved the old values.
        sys.modules["torch"].autograd.graph.increment_version(array)


_PRODUCERS = {"cupy": CuPy(), "numba": Numba(), "torch": PyTorch()}


@cache
def producer_of(kind: Any) -> Producer:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((_PRODUCERS[name] for name in packages if name in _PRODUCERS), Producer())


def is_on_device(operand: Any) -> bool:
    """Whether `operand` is a library's device array."""
    kind: Any = type(operand)
    if kind in PLAIN:
        return False
    if hasattr(kind, "__cuda_array_interface__"):
        return producer_of(kind).is_on_device(operand)
    return "__cuda_array_interface__" in getattr(operand, "__dict__", ())

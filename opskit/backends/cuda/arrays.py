"""Operands in, results out: a caller's array becomes an ndarray or a `DeviceArray`, and back.

A `Plan` takes either. Importing this does not load Numba.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from opskit.backends.cuda.producers import (
    DEFAULT_STREAM,
    PLAIN,
    Described,
    LibraryArray,
    NotOnGpuError,
    Producer,
    is_on_device,
    producer_of,
)
from opskit.internals import LazyModule
from opskit.runtime.descriptor import address
from opskit.runtime.layouts import OffHostArray, Shape, layout_view
from opskit.runtime.options import Options

if TYPE_CHECKING:
    from opskit.backends.cuda import driver as cuda
else:
    cuda = LazyModule("opskit.backends.cuda.driver")  # which needs the cuda extra


def _layout_attributes(view: np.ndarray) -> dict[str, Any]:
    if not view.dtype.isnative:
        raise NotOnGpuError(f"there is no GPU kernel for dtype {view.dtype}: swap its bytes")
    names = "dtype", "itemsize", "shape", "strides", "ndim", "size", "nbytes"
    own = {"layout": view, "address": address(view), "aligned": view.flags.aligned}
    own |= {"is_writeable": view.flags.writeable, "key": (view.dtype.str, view.shape, view.strides)}
    return own | {name: getattr(view, name) for name in names}


@lru_cache(256)  # A pool hands out the same addresses again and again. A layout owns no memory.
def _attributes_at(start: int, shape: Shape, dtype: Any, *rest: Any) -> dict[str, Any]:
    return _layout_attributes(layout_view(start, shape, np.dtype(dtype).str, *rest))


@lru_cache(256)
def _attributes_of(producer: Producer, described: Described) -> dict[str, Any]:
    """With no `place` if there are several GPUs, since a freed address may move to another."""
    *layout, stream, may_be_busy, ordinal = described
    own = {"producer": producer, "names_stream": bool(stream), "may_be_busy": may_be_busy}
    if ordinal is None and cuda.device_count() == 1:
        ordinal = cuda.device_holding(described[0])
    if ordinal is not None:
        own["place"] = ordinal, stream or DEFAULT_STREAM
    return _attributes_at(*layout) | own


class DeviceArray(OffHostArray):
    """An array in a GPU's memory. It has a layout like an ndarray, but no values on the host."""

    __array_ufunc__ = None
    address: int
    itemsize: int
    ndim: int
    size: int
    nbytes: int
    aligned: bool
    is_writeable: bool
    producer: Producer
    names_stream: bool
    may_be_busy: bool
    place: tuple[int, int]  # the device, and the stream on which the producer queues work
    is_view = False
    makers: tuple[Callable[[Any], Any], ...] = ()  # of the views that lead here from `original`

    def __init__(self, original: LibraryArray, place: tuple[int, int] | None = None) -> None:
        producer = producer_of(original.__class__)
        self.__dict__ = own = _attributes_of(producer, said := producer.describe(original)).copy()
        self.original = original
        if place:
            self.place = place
        elif "place" not in own:
            start, *_, stream, _, _ = said
            self.place = cuda.device_holding(start), stream or DEFAULT_STREAM

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise NotOnGpuError("this call has no GPU kernel: copy the device array to the host first")

    def __repr__(self) -> str:
        return repr(self.layout)

    @property
    def stream(self) -> "cuda.Stream":
        return cuda.stream(*self.place)

    def rearranged(self, view_of: Callable[[np.ndarray], np.ndarray]) -> "DeviceArray":
        """A view, as `view_of` makes it of an ndarray. It must neither copy nor read values."""
        return self._view(_layout_attributes(view_of(self.layout)))

    def strided(self, offset: int, shape: Shape, strides: Shape) -> "DeviceArray":
        start, read_only = self.address + offset, not self.is_writeable
        return self._view(_attributes_at(start, shape, self.dtype, strides, read_only))

    def _view(self, attributes: dict[str, Any]) -> "DeviceArray":
        view = object.__new__(DeviceArray)
        view.__dict__ = {**vars(self), **attributes, "is_view": True}
        return view

    def viewed(self, make: Callable[[Any], Any], layout: np.ndarray) -> "DeviceArray":
        """A view of which its library need know nothing. `make` gives the library's own."""
        view = self.rearranged(lambda _: layout)
        view.makers = (*self.makers, make)
        return view

    def empty(self, shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> "DeviceArray":
        """A dense array from the same library, on the same device. By default in C order."""
        if strides is None:
            strides = layout_view(1, shape, dtype.str, None, False).strides
        made = self.producer.empty(self.original, self.stream, shape, dtype, strides)
        return DeviceArray(made, self.place)

    def uploaded(self, values: np.ndarray) -> "DeviceArray":
        """A host array's copy, beside this array."""
        copy = self.empty(values.shape, values.dtype)
        self.stream.upload(copy.address, np.ascontiguousarray(values))
        return copy

    def item(self) -> Any:
        """The first element, as a NumPy scalar. This waits for the device."""
        value, stream = np.empty((), self.dtype), self.stream
        if self.may_be_busy:
            self.producer.wait_for(self.original, stream)
        stream.download(value, self.address)
        return value[()]


def as_operand(x: Any, dtype: Any = None) -> Any:
    """`np.asarray(x, dtype)`, but a device array stays where and what it is."""
    if type(x) not in PLAIN:
        if type(x) is DeviceArray:
            return x
        if is_on_device(x):
            return DeviceArray(x)
    return np.asarray(x, dtype)


def described(original: LibraryArray, known: Iterable[object]) -> DeviceArray:
    """`DeviceArray(original)`, which takes microseconds, unless that is among the `known`."""
    for x in known:
        if type(x) is DeviceArray and x.original is original and not x.is_view:
            return x
    return DeviceArray(original)


def device_arrays(operands: Iterable[object]) -> list[DeviceArray]:
    return [x for x in operands if type(x) is DeviceArray]


def as_result(operand: Any) -> Any:
    """What the caller gets for an operand that a plan has filled."""
    if type(operand) is DeviceArray:
        makers, operand = operand.makers, operand.original
        for make in makers:
            operand = make(operand)
    return operand


def has_device_array(values: Iterable[Any]) -> bool:
    """Whether any is a device array, or a tuple with one as `out` may be."""
    for x in values:
        if type(x) in PLAIN:
            if type(x) is tuple and has_device_array(x):
                return True
        elif type(x) is DeviceArray or is_on_device(x):
            return True
    return False


def wants_gpu(options: Options, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether a call is meant for the GPU, so that it must not fall back to NumPy."""
    return options.engine == "cuda" or has_device_array((*args, *keywords.values()))


def _host_model(x: Any) -> Any:
    """For an array, zeros of its shape and dtype that take no memory."""
    if type(x) is tuple:
        return tuple(map(_host_model, x))
    if has_device_array([x]):
        x = as_operand(x).layout
    elif not isinstance(x, np.ndarray):
        return x
    zero, strides = np.zeros(1, x.dtype), (0,) * x.ndim
    return np.lib.stride_tricks.as_strided(zero, x.shape, strides, writeable=x.flags.writeable)


def refuse_for_gpu(
    function: Any, args: tuple[Any, ...], keywords: dict[str, Any], why: BaseException
) -> NoReturn:
    """For a call that is meant for the GPU, and that on the host would be left to `function`."""
    if isinstance(why, NotOnGpuError):
        raise why
    if isinstance(why, TypeError | ValueError | OverflowError):  # NumPy has its own message
        models = {key: _host_model(x) for key, x in keywords.items()}
        with np.errstate(all="ignore"):
            if function(*_host_model(args), **models) is NotImplemented:
                raise why
    raise NotOnGpuError(
        f"{function.__name__} cannot run on the GPU, because {why}: convert the operands, or "
        "pass NumPy arrays under another engine than 'cuda'"
    ) from None

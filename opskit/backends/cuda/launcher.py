"""Launches kernels on the GPU: on which stream, with which descriptor, and whether to wait."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, cuda
from opskit.ir.graph import Graph
from opskit.ir.source import Element, Writer
from opskit.kernels.errors import ZERO_DIVISOR
from opskit.runtime.descriptor_fields import SLOTS
from opskit.runtime.error_state import error_modes
from opskit.runtime.options import Options

if TYPE_CHECKING:
    from opskit.backends.cuda.driver import Stream

T = TypeVar("T")
# A bytearray that stands for bytes. It stays empty unless an error flag is set, and that is known
# only once the outermost call has ended.
PendingFlags: TypeAlias = Any


class Listener:
    """Knows whether an error flag could warn or raise. If not, a call need not wait to read any."""

    def __init__(self, options: Options, *graphs: Graph) -> None:
        elements = [Element(graph, Writer()) for graph in graphs]
        kernels = [element.kernels[node] for element in elements for node in element.checked]
        only_warns = 0 if options.zero_division == "raise" else ZERO_DIVISOR
        self._may_flag = bool(kernels)
        self._may_raise = any(kernel.raises & ~only_warns for kernel in kernels)

    def flags(self) -> PendingFlags | None:
        """A place for the error flags, if they must be read."""
        if self._may_raise or (self._may_flag and {*error_modes().values()} != {"ignore"}):
            return bytearray()
        return None


def place_scalars(
    fields: "array[int]", scalars: Mapping[int, np.dtype], operands: Sequence[np.ndarray]
) -> None:
    """The device cannot read a scalar on the host, so its two descriptor fields hold its value."""
    for slot, dtype in scalars.items():
        value = operands[slot].astype(dtype, copy=False).tobytes()  # in native byte order
        fields[SLOTS + 2 * slot : SLOTS + 2 * slot + 2] = array("q", value.ljust(16, b"\0"))


class Call:
    """The launches of one call. They share a stream, and it waits at most once, at its end.

    Its work keeps its place in the work of each library whose arrays it uses.
    """

    def __init__(self, stream: "Stream") -> None:
        self.stream, self._must_wait = stream, False
        self._others: dict[tuple[int, int], Stream] = {}
        self._waited_for: set[int] = set()

    def admit(self, arrays: Sequence[DeviceArray]) -> None:
        """Have the next launch come after whatever fills these arrays."""
        stream, others = self.stream, self._others
        for x in arrays:
            if x.place != stream.place and x.size and x.place not in others:
                if x.place[0] != stream.place[0]:
                    raise ValueError(
                        f"the operands are on GPUs {stream.place[0]} and {x.place[0]}: move them "
                        "to one device"
                    )
                stream.follow(others.setdefault(x.place, cuda.stream(*x.place)))
            if x.may_be_busy and id(x.original) not in self._waited_for:
                x.producer.wait_for(x.original, stream)
                self._waited_for.add(id(x.original))
                self._must_wait = True  # there is no stream to tell of this work

    def used(self, arrays: Sequence[DeviceArray], outputs: Sequence[DeviceArray]) -> None:
        """After a launch. A memory pool would reuse an array as soon as it is dropped."""
        owners = self.stream.owners
        for x in arrays:
            owners[id(x.original)] = x.original, x.nbytes
        for x in outputs:
            x.producer.written(x.original)
            self._must_wait |= not x.names_stream

    def end(self) -> None:
        stream = self.stream
        if stream.owners and (self._must_wait or stream.unread):
            stream.synchronize()
        elif stream.owners:
            for other in self._others.values():
                other.follow(stream)
            stream.hold()


def as_one_call(arrays: Sequence[DeviceArray], work: Callable[..., T], *args: Any) -> T:
    """`work(call, *args)`, as part of the call under way, or else on the first array's stream."""
    if (stream := cuda.active.stream) and (call := stream.call):
        call.admit(arrays)
        return work(call, *args)
    return cuda.on_stream(arrays[0].place if arrays else None, _new_call, arrays, work, args)


def forget(temporary: DeviceArray) -> None:
    """Let a pool reuse a temporary of the call under way, if only later work would get it."""
    stream = cuda.active.stream
    if stream and temporary.producer.has_ordered_pool and temporary.place == stream.place:
        stream.owners.pop(id(temporary.original), None)


def _new_call(
    stream: "Stream", arrays: Sequence[DeviceArray], work: Callable[..., T], args: Any
) -> T:
    (call := Call(stream)).admit(arrays)
    try:
        stream.call = call
        return work(call, *args)
    finally:
        stream.call = None
        call.end()

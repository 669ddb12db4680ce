"""Launches kernels on the GPU: on which stream, with which descriptor, and whether to wait."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from struct import Struct
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, cuda
from opskit.ir.graph import Graph
from opskit.ir.source import Element, Writer
from opskit.kernels.errors import ZERO_DIVISOR
from opskit.runtime.descriptor import Fields
from opskit.runtime.descriptor_fields import SLOTS
from opskit.runtime.error_state import error_modes
from opskit.runtime.options import Options

if TYPE_CHECKING:
    from opskit.backends.cuda.driver import Stream

T = TypeVar("T")
_pack_scalar = Struct("16s").pack_into
_SILENT = dict.fromkeys(np.geterr(), "ignore")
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
        if self._may_raise or (self._may_flag and error_modes() != _SILENT):
            return bytearray()
        return None


def placed(
    unbound: Fields, operands: Sequence[Any], scalars: Mapping[int, np.dtype]
) -> tuple[Fields, bool]:
    """A descriptor for these operands, and whether all their device arrays are aligned.

    The device cannot read a scalar on the host, so that lies in its slot's two fields.
    """
    fields, at, are_aligned = unbound[:], SLOTS, True
    for x in operands:
        if type(x) is DeviceArray:
            fields[at] += x.address
            are_aligned &= x.aligned
        at += 2
    for slot, dtype in scalars.items():
        x = operands[slot]
        x = x if x.dtype is dtype else x.astype(dtype)  # in native byte order
        _pack_scalar(fields, 8 * (SLOTS + 2 * slot), x.tobytes())
    return fields, are_aligned


class Call:
    """The launches of one call. They share a stream, and it waits at most once, at its end.

    Its work keeps its place in the work of each library whose arrays it uses.
    """

    def __init__(self, stream: "Stream") -> None:
        self.stream, self._must_wait = stream, False
        self._others: dict[tuple[int, int], Stream] = {}
        self._waited_for: set[int] = set()

    def admit(self, operands: Sequence[Any]) -> None:
        """Have the next launch come after whatever fills the device arrays among these."""
        place = self.stream.place
        for x in operands:
            if type(x) is DeviceArray and (x.place != place or x.may_be_busy):
                self._follow(x)

    def _follow(self, x: DeviceArray) -> None:
        stream, others = self.stream, self._others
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

    def used(self, operands: Sequence[Any], outputs: Iterable[int]) -> None:
        """After a launch. A memory pool would reuse an array as soon as it is dropped."""
        owners = self.stream.owners
        for x in operands:
            if type(x) is DeviceArray:
                owners[id(x.original)] = x
        for slot in outputs:
            x = operands[slot]
            x.producer.written(x.original)
            self._must_wait |= not x.names_stream

    def end(self) -> None:
        stream = self.stream
        if stream.owners and (self._must_wait or stream.unread):
            stream.wait()
        elif stream.owners:
            for other in self._others.values():
                other.follow(stream)
            stream.hold()


def as_one_call(operands: Sequence[Any], work: Callable[..., T], *args: Any) -> T:
    """`work(call, *args)`, within the call under way, or on the first device array's stream."""
    if (stream := cuda.active.stream) and (call := stream.call):
        call.admit(operands)
        return work(call, *args)
    for x in operands:
        if type(x) is DeviceArray:
            return cuda.on_stream(x.place, _new_call, operands, work, args)
    return cuda.on_stream(None, _new_call, operands, work, args)


def forget(temporary: DeviceArray) -> None:
    """Let a pool reuse a temporary of the call under way, if only later work would get it."""
    stream = cuda.active.stream
    if stream and temporary.producer.has_ordered_pool and temporary.place == stream.place:
        stream.owners.pop(id(temporary.original), None)


def _new_call(stream: "Stream", operands: Sequence[Any], work: Callable[..., T], args: Any) -> T:
    (call := Call(stream)).admit(operands)
    try:
        stream.call = call
        return work(call, *args)
    finally:
        stream.call = None
        call.end()

"""Launches kernels on the GPU: on which stream, with which descriptor, and whether to wait."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, cuda, device_arrays
from opskit.backends.cuda.codegen import THREADS
from opskit.ir.graph import Graph
from opskit.ir.source import Element, Writer
from opskit.kernels.errors import ZERO_DIVISOR
from opskit.runtime.descriptor_fields import SIZE, SLOTS
from opskit.runtime.error_state import error_modes
from opskit.runtime.layouts import Shape
from opskit.runtime.options import Options

if TYPE_CHECKING:
    from opskit.backends.cuda.driver import Stream


class Listener:
    """Knows whether an error flag could warn or raise. If not, a call need not wait to read any."""

    def __init__(self, options: Options, *graphs: Graph) -> None:
        elements = [Element(graph, Writer()) for graph in graphs]
        kernels = [element.kernels[node] for element in elements for node in element.checked]
        only_warns = 0 if options.zero_division == "raise" else ZERO_DIVISOR
        self._may_flag = bool(kernels)
        self._may_raise = any(kernel.raises & ~only_warns for kernel in kernels)

    def must_wait(self) -> bool:
        heard = self._may_raise or any(mode != "ignore" for mode in error_modes().values())
        return self._may_flag and heard


def place_scalars(
    fields: "array[int]", scalars: Mapping[int, np.dtype], operands: Sequence[np.ndarray]
) -> None:
    """The device cannot read a scalar on the host, so its two descriptor fields hold its value."""
    for slot, dtype in scalars.items():
        value = operands[slot].astype(dtype, copy=False).tobytes()  # in native byte order
        fields[SLOTS + 2 * slot : SLOTS + 2 * slot + 2] = array("q", value.ljust(16, b"\0"))


def launch(
    stream: "Stream",
    source: str,
    fields: "array[int]",
    *,
    size: int,
    blocks: int,
    steps: int,
    wait: bool,
    origin: int = 0,
) -> bytes:
    """Queue the gufunc in `source` for `size` elements, of which the first has index `origin`.

    All threads share a byte of error flags for each of the `steps`. With `wait`, these are
    returned once the kernel is done, unless they are all zero.
    """
    fields[SIZE] = size
    descriptor = array("q", (blocks, origin)) + fields  # see PREFIX in codegen.py
    errors = stream.queue_gufunc(source, THREADS * blocks, descriptor, steps)
    if not wait:
        return b""
    found = np.empty(steps, np.uint8)
    stream.download(found, errors)
    return found.tobytes() if any(found.tobytes()) else b""


def _other_streams(arrays: Sequence[DeviceArray]) -> list["Stream"]:
    """Those that the arrays name, but for the first array's."""
    own = arrays[0].place
    places = {x.place for x in arrays if x.size} - {own}
    for ordinal, _ in places:
        if ordinal != own[0]:
            raise ValueError(
                f"the operands are on GPUs {own[0]} and {ordinal}: move them to one device"
            )
    return [cuda.stream(*place) for place in places]


def allocate_beside(
    operands: Sequence[object], shape: Shape, dtype: np.dtype, strides: Shape | None = None
) -> DeviceArray:
    """An array from the first device array's library, unless the launch would be refused."""
    arrays = device_arrays(operands)
    _other_streams(arrays)
    return arrays[0].empty(shape, dtype, strides)


@contextmanager
def on_one_stream(
    arrays: Sequence[DeviceArray], outputs: Sequence[DeviceArray], waits: bool
) -> Iterator["Stream"]:
    """The first array's stream. The block's work on it keeps its place in each producer's work.

    `waits` tells whether the block itself waits for its work.
    """
    stream, others = arrays[0].stream, _other_streams(arrays)
    owners = {id(x.original): x for x in arrays}.values()
    for x in owners:
        if x.may_be_busy:
            x.producer.wait_for(x.original, stream)
    for other in others:
        stream.follow(other)
    yield stream
    for x in outputs:
        x.producer.written(x.original)
    if waits:
        return
    if any(x.may_be_busy for x in arrays) or not all(x.names_stream for x in outputs):
        stream.synchronize()  # there is no stream to tell of this work
    else:
        for other in others:
            other.follow(stream)
        stream.hold(sum(x.layout.nbytes for x in owners), *(x.original for x in owners))

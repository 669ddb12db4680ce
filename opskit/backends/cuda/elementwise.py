"""Elementwise plans that run on the GPU."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, layout_of, layout_view
from opskit.backends.cuda.launch import LARGEST_PIECE, Launch, StagedLaunch
from opskit.backends.cuda.producers import NotOnGpuError
from opskit.ir.builder import Builder
from opskit.ir.graph import Apply, Graph, Load, Scalar
from opskit.ir.source import Element, Writer
from opskit.runtime.descriptor import OverlapError
from opskit.runtime.elementwise import Operands, Plan
from opskit.runtime.error_state import error_modes
from opskit.runtime.layouts import fresh_layout
from opskit.runtime.options import Options

if TYPE_CHECKING:
    from opskit.backends.cuda.driver import Stream


class StagedPlan(Plan):
    """For host arrays under the `cuda` engine."""

    @cached_property
    def _launch(self) -> Any:
        return StagedLaunch(self.graph, self.descriptor, self._order)

    @property
    def grid(self) -> Launch:
        """The launch for the first piece."""
        return Launch(self.graph, max(1, min(self.size, LARGEST_PIECE)), dense=True)


def placed_graph(graph: Graph, operands: Operands) -> Graph:
    """What lies on the device is loaded, and a 0-d array on the host travels as a scalar."""
    for slot in graph.loads | graph.outputs:
        x = operands[slot]
        if isinstance(x, np.ndarray) and (x.ndim or slot in graph.outputs):
            raise NotOnGpuError(
                "host and device arrays are mixed: move them all to the device, or all to the "
                "host; only scalars may differ"
            )
    nodes = tuple(
        (Scalar if isinstance(operands[node.slot], np.ndarray) else Load)(node.slot)
        if isinstance(node, Load | Scalar)
        else node
        for node in graph.nodes
    )
    return replace(graph, nodes=nodes)


@cache
def _copy_graph(dtype: np.dtype) -> Graph:
    builder = Builder()
    builder.store(1, builder.load(0, dtype))
    return builder.finish()


def copy_on_device(source: DeviceArray, target: DeviceArray | None, options: Options) -> Any:
    operands = [source, target]
    DevicePlan(_copy_graph(source.dtype), operands, options, 0).run(operands)
    return operands[1]


class Listener:
    """Knows whether a fault would be heard of. If not, a call returns while the device works."""

    def __init__(self, options: Options, *graphs: Graph) -> None:
        self._can_fault = any(Element(graph, Writer()).checked_steps for graph in graphs)
        self._can_raise = options.zero_division == "raise" or any(
            isinstance(node, Apply) and node.name == "power" and node.loop[0] in "bhiq"
            for graph in graphs
            for node in graph.nodes
        )

    def must_wait(self) -> bool:
        heard = self._can_raise or any(mode != "ignore" for mode in error_modes().values())
        return self._can_fault and heard


@contextmanager
def on_one_stream(operands: Operands, outputs: Iterable[int]) -> Iterator["Stream"]:
    """The first device array's stream. The block's work on it keeps its place in the others'."""
    arrays = [x for x in operands if type(x) is DeviceArray]
    stream = arrays[0].stream
    others = {x.stream for x in arrays if x.size} - {stream}
    for other in others:
        if other.device.ordinal != stream.device.ordinal:
            raise ValueError(
                f"the operands are on GPUs {stream.device.ordinal} and {other.device.ordinal}: "
                "move them to one device"
            )
    for other in others:
        stream.order(other.handle, stream.handle)
    yield stream
    for other in others:
        stream.order(stream.handle, other.handle)
    for slot in outputs:
        operands[slot].producer.written(operands[slot].original)


class DevicePlan(Plan):
    """For operands of which some are a `DeviceArray`. Results are of the first one's library."""

    def __init__(
        self, graph: Graph, operands: Operands, options: Options, cost: float, order: Any = "K"
    ) -> None:
        graph = placed_graph(graph, operands)
        views = list(map(layout_of, operands))
        present = [views[slot] for slot in graph.loads | graph.outputs if views[slot] is not None]
        layouts = []
        for slot, dtype in graph.outputs.items():
            if operands[slot] is None:
                shape, strides = fresh_layout(present, dtype, order)
                views[slot] = layout_view(dtype.itemsize, shape, dtype.str, strides, False)
                layouts.append((slot, shape, dtype, strides))
        super().__init__(graph, views, options, cost, order)
        self._layouts = layouts
        if self._tangled:
            raise NotOnGpuError(
                "elements of the output share memory, and the GPU writes them in no fixed order: "
                "pass an output that is not broadcast"
            )
        self.grid = Launch(graph, max(1, self.size), self.descriptor.is_dense)
        self._listener = Listener(options, graph)

    def run(self, operands: Operands) -> bytes:
        lead = next(x for x in operands if type(x) is DeviceArray)
        for slot, shape, dtype, strides in self._layouts:
            operands[slot] = lead.empty(shape, dtype, strides)
        if not self.size:
            return b""
        views = list(map(layout_of, operands))
        try:
            fields = self.descriptor.bind(views)
        except OverlapError as overlap:
            return self._run_on_copies(operands, [overlap.slot])
        aligned = all(view.flags.aligned for view in views)
        with on_one_stream(operands, self.graph.outputs) as stream:
            return self.grid.run(stream, fields, views, self._listener.must_wait(), aligned)

    def _run_on_copies(self, operands: Operands, slots: Sequence[int]) -> bytes:
        apart = list(operands)
        for slot in slots:
            apart[slot] = copy_on_device(operands[slot], None, self._options)
        return DevicePlan(self.graph, apart, self._options, self._cost, self._order).run(apart)

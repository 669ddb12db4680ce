"""Plans of reductions that run on the GPU."""

from functools import cached_property
from typing import Any

import numpy as np

from opskit.backends.cuda import reduction_launch as gpu_reduction
from opskit.backends.cuda.arrays import DeviceArray, layout_of
from opskit.backends.cuda.elementwise import (
    DevicePlan,
    Listener,
    StagedPlan,
    on_one_stream,
    placed_graph,
)
from opskit.backends.cuda.producers import Shape
from opskit.ir.graph import Graph
from opskit.runtime.descriptor import address
from opskit.runtime.elementwise import Operands
from opskit.runtime.reduction import ReductionPlan


class GpuReductionPlan(ReductionPlan):
    @cached_property
    def passes(self) -> list[gpu_reduction.Pass]:
        return gpu_reduction.plan_passes(self.extents) if self.size else []


class DeviceReductionPlan(GpuReductionPlan):
    """For operands of which some are a `DeviceArray`. The result is of the first one's library."""

    _copying = DevicePlan

    def __init__(self, graph: Graph, name: str, operands: Operands, *args: Any, **kw: Any) -> None:
        graph = placed_graph(graph, operands)
        super().__init__(graph, name, list(map(layout_of, operands)), *args, **kw)
        reduction = self.reduction
        self._listener = Listener(self._options, reduction.terms, reduction.finish)

    def _allocate(
        self, operands: Operands, shape: Shape, dtype: np.dtype, strides: Any = None
    ) -> Any:
        return next(x for x in operands if type(x) is DeviceArray).empty(shape, dtype, strides)

    def _reduce(self, operands: Operands) -> list[bytes]:
        views, held = list(map(layout_of, operands)), []

        def allocate(size: int) -> np.ndarray:
            held.append(self._allocate(operands, (size,), np.dtype(np.uint8)))
            return held[-1].layout

        fields, wait = self.descriptor.bind(views), self._listener.must_wait()
        with on_one_stream(operands, [self._slot]) as stream:
            return gpu_reduction.launch(
                self.reduction, self.passes, stream, fields, views, allocate, wait
            )


class StagedReductionPlan(GpuReductionPlan):
    """For host arrays under the `cuda` engine. They are copied to the device whole."""

    _copying = StagedPlan

    def _reduce(self, operands: Operands) -> list[bytes]:
        from opskit.backends.cuda import driver as cuda

        (*given, initial), stream = operands, cuda.stream()
        dense = [x.astype(x.dtype.newbyteorder("="), copy=not x.flags.forc) for x in given]
        staged: Operands = list(dense)
        for slot, x in enumerate(dense):
            if x.ndim or slot == self._slot:
                staged[slot] = DeviceArray(stream.numba_array(x.shape, x.dtype, x.strides))
            if x.ndim and slot != self._slot:
                stream.upload(address(staged[slot].layout), x)
        errors = self._remade(DeviceReductionPlan, staged).run(staged, initial)
        stream.download(dense[self._slot], address(staged[self._slot].layout))
        given[self._slot][...] = dense[self._slot]
        return [errors]

"""Plans of reductions for the GPU, which merge the terms in passes."""

from array import array
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opskit.backends.cuda import reduction_codegen as codegen
from opskit.backends.cuda.arrays import DeviceArray, cuda, device_arrays
from opskit.backends.cuda.codegen import grid_size
from opskit.backends.cuda.elementwise import DevicePlan, StagedPlan, placed_graph
from opskit.backends.cuda.launcher import (
    Listener,
    allocate_beside,
    launch,
    on_one_stream,
    place_scalars,
)
from opskit.ir.graph import Graph
from opskit.ir.loops import divide_up
from opskit.ir.reduction import Extents, power_of_two_above
from opskit.runtime.descriptor import address
from opskit.runtime.elementwise import Description, Operands
from opskit.runtime.layouts import Shape, layout_of
from opskit.runtime.reduction import ReductionPlan


class Pass(NamedTuple):
    results: int
    blocks: int
    fields: "array[int]"  # which end its descriptor


def plan_passes(extents: Extents) -> list[Pass]:
    """Rows are merged first and lanes then, the upper half with the lower."""
    passes = list[Pass]()
    while extents.length > 1 or not passes:
        rows = min(power_of_two_above(extents.rows), codegen.MOST_LEAVES)
        offsets, lanes = [row * extents.lanes for row in range(rows)], extents.lanes
        while lanes > 1 and len(offsets) < codegen.MOST_LEAVES:
            lanes //= 2
            offsets += [offset + lanes for offset in offsets]
        kept = divide_up(extents.rows, rows) * lanes
        fields = array("q", bytes(8 * codegen.FIELDS))
        fields[codegen.LENGTH], fields[codegen.ADVANCE] = extents.length, rows * extents.lanes
        fields[codegen.LANES], fields[codegen.KEPT] = lanes, kept
        fields[codegen.INNER], fields[codegen.LEAVES] = extents.inner, len(offsets)
        fields[codegen.OFFSETS : codegen.OFFSETS + len(offsets)] = array("q", offsets)
        results = extents.outer * kept * extents.inner
        passes.append(Pass(results, grid_size(results, 1)[0], fields))
        extents = extents._replace(length=kept, lanes=lanes)
    return passes


class GpuReductionPlan(ReductionPlan):
    @cached_property
    def passes(self) -> list[Pass]:
        return plan_passes(self.extents) if self.size else []

    def describe(self) -> Description:
        """The engine, the reason for it, the loop nest and the source."""
        reason = f"{self.size} elements in {len(self.passes)} passes on the GPU"
        nest = "\n".join(codegen.subtree_nest().lines()[0])
        return "cuda", reason, nest, codegen.source_of(self.reduction, True)


class DeviceReductionPlan(GpuReductionPlan):
    """For operands of which some are a `DeviceArray`. The result is of the first one's library."""

    _copying = DevicePlan

    def __init__(self, graph: Graph, name: str, operands: Operands, *args: Any, **kw: Any) -> None:
        graph = placed_graph(graph, operands)
        super().__init__(graph, name, list(map(layout_of, operands)), *args, **kw)
        reduction = self.reduction
        self._listener = Listener(self.options, reduction.terms, reduction.finish)

    def _allocate(
        self, operands: Operands, shape: Shape, dtype: np.dtype, strides: Shape | None = None
    ) -> DeviceArray:
        return allocate_beside(operands, shape, dtype, strides)

    def _reduce(self, operands: Operands) -> list[bytes]:
        reduction, views = self.reduction, list(map(layout_of, operands))
        source = codegen.source_of(reduction, all(view.flags.aligned for view in views))
        placed = self.descriptor.bind(views)
        place_scalars(placed, reduction.terms.scalars | reduction.finish.scalars, views)
        # Passes write to two buffers in turn, since each leaves less than the one before.
        sizes = [one.results * codegen.record_size(reduction) for one in self.passes[:-1][:2]]
        buffers = [self._allocate(operands, (size,), np.dtype(np.uint8)) for size in sizes]
        arrays, wait = device_arrays(operands) + buffers, self._listener.must_wait()
        errors, filled, steps = [], 0, reduction.steps
        with on_one_stream(arrays, [operands[self._slot]], wait) as stream:
            for number, (size, blocks, own_fields) in enumerate(self.passes):
                fields = placed + own_fields
                fields[len(placed) + codegen.SOURCE] = filled
                if number < len(self.passes) - 1:
                    filled = address(buffers[number % 2].layout)
                    fields[len(placed) + codegen.TARGET] = filled
                errors.append(
                    launch(stream, source, fields, size=size, blocks=blocks, steps=steps, wait=wait)
                )
        return errors


class StagedReductionPlan(GpuReductionPlan):
    """For host arrays under the `cuda` engine. They are copied to the device whole."""

    _copying = StagedPlan

    def _reduce(self, operands: Operands) -> list[bytes]:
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

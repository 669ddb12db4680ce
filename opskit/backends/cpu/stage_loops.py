"""Describes a stage to its loop on the CPU. For new extents this only does arithmetic."""

from collections.abc import Mapping, Sequence

from opskit.backends.cpu.block_driver import FoldCode, MapCode
from opskit.backends.cpu.codegen import tile_size, whole_rows
from opskit.backends.cpu.reduction_units import cut_for, max_width
from opskit.runtime.descriptor import add_layouts, merged_axes
from opskit.runtime.descriptor_fields import BUFFERED, COLUMNS, SLOTS, SPAN
from opskit.runtime.reduction import Folding
from opskit.runtime.stages import Buffer, Stage, owner_of

# Elements in a row along which an input has one value. For a shorter row it is repeated in a
# buffer, so that an elementwise loop can run on across the rows.
MIN_STEADY, MIN_STEADY_IN_FOLD = 128, 4


class MapLoop:
    """Of an elementwise stage. Its units of work are elements."""

    scratch_bytes = 0

    def __init__(self, stage: Stage, buffers: Mapping[int, Buffer]) -> None:
        graph, shape, walk, accesses = stage.graph, stage.shape, stage.walk, stage.accesses
        self.accesses, self.units, self.steps = accesses, stage.size, stage.steps
        self.fields = fields = [0] * (SLOTS + 2 * len(accesses))
        arrays = {
            slot: (buffers[number].dtype, merged_axes(shape, strides or (0,) * len(shape), walk))
            for slot, (number, _, strides) in enumerate(accesses)
            if slot in graph.loads or slot in graph.outputs
        }
        inputs = graph.loads.keys() - graph.outputs.keys()
        self.code = MapCode(graph, add_layouts(fields, arrays, inputs, MIN_STEADY))
        fields[SPAN] = self.span = whole_rows(fields[COLUMNS], tile_size(graph))
        read = {owner_of(accesses[slot].buffer, buffers) for slot in graph.loads}
        for slot in graph.outputs:
            if (
                owner_of(accesses[slot].buffer, buffers) in read
                and not fields[SLOTS + 2 * slot + 1]
            ):
                fields[SLOTS + 2 * slot + 1] = BUFFERED


class FoldLoop:
    """Of reductions that share it. `threads` share their results, or else it is 0."""

    span = 1

    def __init__(
        self, stages: Sequence[Stage], buffers: Mapping[int, Buffer], threads: int
    ) -> None:
        folding = Folding(stages, buffers)
        reduction, extents, shape = folding.exact, folding.extents, folding.shape
        self.accesses, self.steps = folding.accesses, folding.steps
        self.cut = cut = cut_for(extents, max_width(reduction), threads)
        trees, slots = extents.outer * cut.strips, len(self.accesses) + 1
        self.units, self.fields = trees * cut.runs, [0] * (SLOTS + 2 * slots) + list(cut)
        # Partial results, and then for each tree the number of its runs that have ended.
        self.scratch_bytes = cut.partials and cut.partials * reduction.record_size + 8 * (trees + 1)
        graph, arrays = reduction.terms, {}
        for slot, (number, _, strides) in enumerate(self.accesses):
            if slot in graph.loads or slot in graph.outputs:
                walk = folding.kept if slot in graph.outputs else folding.walk
                axes = merged_axes(shape, strides or (0,) * len(shape), walk)
                arrays[slot] = buffers[number].dtype, axes
        min_steady = MIN_STEADY_IN_FOLD if extents.inner == 1 else MIN_STEADY
        steady = add_layouts(self.fields, arrays, graph.loads, min_steady)
        self.code = FoldCode(reduction, folding.speculative, steady, slots, extents.inner == 1)
        self.fields[SPAN] = whole_rows(self.fields[COLUMNS], tile_size(graph))


Loop = MapLoop | FoldLoop

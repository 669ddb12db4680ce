"""Describes a stage to its loop on the CPU. Only `cut` depends on a long outermost extent."""

from collections.abc import Mapping, Sequence

from opskit.backends.cpu.block_driver import FoldCode, MapCode
from opskit.backends.cpu.elementwise import (
    BEYOND_THE_CACHE,
    mark_streamed,
    routines_for,
    stream,
    streaming_pays,
)
from opskit.backends.cpu.in_place import lay_out
from opskit.backends.cpu.pieces import (
    MIN_TILE,
    computes_ahead,
    cursor_for,
    longest_piece,
    tile_size,
    whole_rows,
)
from opskit.backends.cpu.reduction_layouts import along_rows, down_columns
from opskit.backends.cpu.reduction_units import FIELDS, UNITS_PER_THREAD, cut_for, max_width
from opskit.backends.cpu.short_rows import row_layout
from opskit.backends.cpu.transposes import enlarge_tiles, plan_bands
from opskit.ir.graph import Gather
from opskit.ir.loops import divide_up
from opskit.ir.reduction import lanes_down
from opskit.runtime.descriptor import MAX_EXTENT, add_layouts, is_buffered, merged_axes
from opskit.runtime.descriptor_fields import BAND, BUFFERED, COLUMNS, DIRECT, SLOTS, SPAN
from opskit.runtime.reduction import Folding
from opskit.runtime.stages import Buffer, Role, Stage, owner_of


class MapLoop:
    """Of an elementwise stage. Its units of work are elements."""

    extra_slots = 0

    def __init__(self, stage: Stage, buffers: Mapping[int, Buffer], threads: int) -> None:
        graph, shape, walk, accesses = stage.graph, stage.shape, stage.walk, stage.accesses
        self.accesses, self.units = accesses, stage.size
        self.fields = fields = [0] * (SLOTS + 2 * len(accesses))
        arrays, read = {}, set()
        for slot in graph.loads | graph.outputs:
            number, _, strides = accesses[slot]
            arrays[slot] = buffers[number].dtype, merged_axes(shape, strides, walk)
            if slot in graph.loads:
                read.add(owner_of(number, buffers))
        # An output that is also read is stored only once its piece is final.
        held = {x for x in graph.outputs if owner_of(accesses[x].buffer, buffers) in read}
        held.update(slot for slot, _ in graph.store_masks)
        if short_rows := row_layout(stage, buffers):
            add_layouts(fields, arrays, arrays.keys() - held, 0, graph.loads, 0)
            self.code = MapCode(graph, (), short_rows)
        else:
            self.code = lay_out(stage, fields, arrays, held)
            plan_bands(fields, graph, stage.size)
        self.routines = routines_for(fields, len(accesses))
        self.span = whole_rows(fields[COLUMNS], tile_size(graph))
        longest = whole_rows(fields[COLUMNS], longest_piece(graph))
        fields[SPAN] = self.span if self.routines or held else longest
        for at in (SLOTS + 2 * slot + 1 for slot in held):
            fields[at] = BUFFERED if fields[at] == DIRECT else fields[at]
        in_place, span = [*(graph.loads if short_rows else dict(self.code.strides))], 0
        if fields[BAND]:
            in_place = [x for x in arrays if not is_buffered(fields, x)]
            width = sum(arrays[x][0].itemsize for x in arrays if x not in in_place)
            span = enlarge_tiles(fields, graph, width, stage.size // (UNITS_PER_THREAD * threads))
            self.span = max(self.span, fields[BAND] * fields[COLUMNS])
        self.cursor = cursor_for(graph, tuple(in_place), span=span)

    def cut(self, size: int) -> tuple[int, int, Sequence[int]]:
        """The units, the bytes of scratch memory, and the fields that follow the slots."""
        return size, 0, ()

    def stream_if_large(self, buffers: Mapping[int, Buffer]) -> None:
        """Not into a fresh output, whose pages the system has just cleared through the cache."""
        graph, fields = self.code.graph, self.fields
        if self.units * 16 * len(self.accesses) < BEYOND_THE_CACHE or fields[BAND]:
            return
        # Among several gathers, Zen 5 loses track of the inputs and takes up to 2.5 times as long.
        if sum(isinstance(x, Gather) for x in graph.nodes) > 1 and not graph.ramps:
            mark_streamed(graph.loads, fields)
            fields[SPAN] = whole_rows(fields[COLUMNS], MIN_TILE)
            return
        arrays = (graph.loads | graph.outputs).items()
        width = sum(x.itemsize for slot, x in arrays if fields[SLOTS + 2 * slot + 1] < SLOTS)
        exist = all(buffers[self.accesses[x].buffer].role is Role.GIVEN for x in graph.outputs)
        if self.units * width >= BEYOND_THE_CACHE and exist and streaming_pays():
            fields[SPAN] = stream(graph, fields, self.span)


class FoldLoop:
    """Of reductions that share it. With no `threads`, a unit is a `run`, or else a result."""

    span = extra_slots = 1

    def __init__(
        self,
        stages: Sequence[Stage],
        buffers: Mapping[int, Buffer],
        threads: int,
        per_thread: int = 1,
        run: int = 0,
    ) -> None:
        folding = Folding(stages, buffers)
        reduction, extents, shape = folding.exact, folding.extents, folding.shape
        self.accesses = accesses = folding.accesses
        strip, own = cut_for(extents, max_width(reduction), threads, per_thread)
        self._extents, self._cut = extents, (strip, run or own)
        self._record_size = reduction.record_size
        graph, slots = reduction.terms, len(accesses) + 1
        self.fields = fields = [0] * (SLOTS + 2 * slots + FIELDS)
        arrays = {}
        for slot in graph.loads | graph.outputs:
            number, _, strides = accesses[slot]
            walk = folding.walk if slot in graph.loads else folding.kept
            arrays[slot] = buffers[number].dtype, merged_axes(shape, strides, walk)
        lay_out_for = along_rows if extents.inner == 1 else down_columns
        layout = self._layout = lay_out_for(folding, fields, arrays)
        self.routines, fields[SPAN] = routines_for(fields, slots), MAX_EXTENT
        if self.routines or computes_ahead(graph):
            fields[SPAN] = whole_rows(fields[COLUMNS], tile_size(graph))
        code = layout.strides, slots, layout.nest, layout.lanes, layout.prefetched
        self.code = FoldCode(reduction, folding.speculative, *code, folding.steps)
        self.cursor = cursor_for(graph, tuple(dict(layout.strides)), stores=False)
        self.units = self.cut(stages[0].size)[0]

    def cut(self, size: int) -> tuple[int, int, Sequence[int]]:
        """Scratch memory has partial results, and then for each tree how many runs have ended."""
        (outer, length, inner, lanes), (strip, run) = self._extents, self._cut
        if outer > 1:
            outer = size // (length * inner)
        else:
            length = size // inner
            lanes = lanes_down(length, inner) if inner > 1 else lanes
        strips, runs = divide_up(inner, strip), divide_up(length, run)
        trees = outer * strips
        partials = trees * runs * lanes * strip if runs > 1 else 0
        scratch = partials and partials * self._record_size + 8 * (trees + 1)
        fields = length, inner, lanes, strip, strips, run, runs, partials
        return trees * runs, scratch, (*fields, self._layout.height, self._layout.even)


Loop = MapLoop | FoldLoop

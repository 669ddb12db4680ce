"""Runs reductions on the GPU, which merges the terms in passes."""

from array import array
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opskit.backends.cuda import reduction_codegen as codegen
from opskit.backends.cuda.arrays import DeviceArray, cuda, device_arrays
from opskit.backends.cuda.codegen import grid_size
from opskit.backends.cuda.elementwise import placed_graph
from opskit.backends.cuda.launcher import Call, Listener, PendingFlags, as_one_call, place_scalars
from opskit.ir.loops import divide_up
from opskit.ir.reduction import BLOCK_ROWS, Extents, power_of_two_above
from opskit.runtime.descriptor import Fields, add_layouts, address, merged_axes
from opskit.runtime.descriptor_fields import SLOTS
from opskit.runtime.elementwise import Description, Operands
from opskit.runtime.layouts import layout_of, strided_view
from opskit.runtime.options import Options
from opskit.runtime.reduction import Folding
from opskit.runtime.stages import Access, Buffer, Role, Stage

MIN_THREADS = 2**18  # in the first pass, if there are so many blocks: what a large GPU holds
MIN_LANES = 8  # that neighbouring threads of the first pass read, if a row has more terms than this
ABSENT = 2**62  # an offset beyond any length


class Pass(NamedTuple):
    results: int
    blocks: int
    fields: Fields  # which end its descriptor, but for the strides


def plan_passes(extents: Extents) -> list[Pass]:
    """Rows are merged first, and lanes once one row is left."""
    (outer, length, inner, lanes), passes = extents, list[Pass]()
    while length > 1 or not passes:
        pitch = lanes if passes else lanes * BLOCK_ROWS
        height, most = divide_up(length, pitch), codegen.MAX_LEAVES * codegen.IN_FLIGHT
        if not passes:
            spare = power_of_two_above(divide_up(outer * height * lanes * inner, MIN_THREADS))
            most = codegen.MAX_LEAVES if length <= BLOCK_ROWS else min(spare, codegen.MAX_LEAVES)
            if inner == 1 and length > BLOCK_ROWS:
                most = min(most, power_of_two_above(height) * max(1, lanes // MIN_LANES))
        rows = min(power_of_two_above(height), most)
        group = min(lanes, most // rows)
        offsets = [row * pitch + lane for lane in range(group) for row in range(rows)]
        kept = divide_up(height, rows) * lanes // group
        fields = array("q", [0] * codegen.OFFSETS + offsets)
        fields.extend([ABSENT] * (codegen.STRIDES - len(fields)))
        fields[codegen.LENGTH], fields[codegen.ADVANCE] = length, rows * pitch
        fields[codegen.GROUP], fields[codegen.PITCH] = group, lanes
        fields[codegen.LANES], fields[codegen.KEPT] = lanes // group, kept
        fields[codegen.INNER] = inner
        fields[codegen.LEAVES] = divide_up(len(offsets), codegen.IN_FLIGHT if passes else 1)
        passes.append(Pass(outer * kept * inner, grid_size(outer * kept * inner, 1)[0], fields))
        length, lanes = kept, lanes // group
    return passes


def _placed(stage: Stage, buffers: Mapping[int, Buffer]) -> Stage:
    own = (buffers[access.buffer] for access in stage.accesses)
    models = [None if x.on_device else np.empty((0,) * len(x.shape)) for x in own]
    return replace(stage, graph=placed_graph(stage.graph, models))


class DeviceReduction:
    """For a stage of which some buffers are a `DeviceArray`."""

    def __init__(self, stage: Stage, buffers: Mapping[int, Buffer], options: Options) -> None:
        self.size, self._folding = stage.size, Folding([_placed(stage, buffers)], buffers)
        folding, graph, shape = self._folding, self._folding.exact.terms, stage.shape
        self.passes = plan_passes(folding.extents)
        self._listener = Listener(options, folding.exact.step, folding.exact.finish)
        fields, arrays, self._strides = [0] * SLOTS, {}, array("q")
        # Whether the offset and the strides keep to each element's alignment.
        self._is_affine = self._is_regular = True
        for slot, (number, offset, strides) in enumerate(folding.accesses):
            dtype, strides = buffers[number].dtype, strides or (0,) * len(shape)
            fields += offset, 0
            self._is_regular &= not any(x % dtype.alignment for x in (offset, *strides))
            if slot in graph.loads or slot in graph.outputs:
                walk = folding.kept if slot in graph.outputs else folding.walk
                arrays[slot] = dtype, merged_axes(shape, strides, walk)
        for slot in graph.loads:
            for side in folding.sides:
                axes = merged_axes(shape, folding.accesses[slot].strides, side)
                self._strides.append(axes[0][1] if axes else 0)
                self._is_affine &= len(axes) <= 1
        add_layouts(fields, arrays, ())
        self._fields = array("q", fields)
        # Passes write to two buffers in turn, since each leaves less than the one before.
        record = codegen.record_size(folding.exact)
        self._sizes = [16 * divide_up(one.results * record, 16) for one in self.passes[:-1][:2]]
        self._sources: dict[bool, str] = {}

    def _source(self, aligned: bool) -> str:
        folding = self._folding
        if aligned not in self._sources:  # a reduction is slow to hash
            forms = folding.exact, folding.speculative, self._is_affine, aligned
            self._sources[aligned] = codegen.source_of(*forms)
        return self._sources[aligned]

    def describe(self) -> Description:
        reason = f"{self.size} elements in {len(self.passes)} passes on the GPU"
        return "cuda", reason, "\n".join(codegen.subtree_nest().lines()[0]), self._source(True)

    def run(self, memory: Operands) -> bytes:
        operands = [memory[x.buffer] for x in self._folding.accesses]
        arrays = device_arrays(operands)
        return as_one_call(arrays, self._queue, operands, arrays)

    def _queue(self, call: Call, operands: Operands, arrays: list[DeviceArray]) -> PendingFlags:
        reduction, flags = self._folding.exact, self._listener.flags()
        views, placed = list(map(layout_of, operands)), self._fields[:]
        for slot, view in enumerate(views):
            placed[SLOTS + 2 * slot] += address(view)
        place_scalars(placed, reduction.terms.scalars | reduction.finish.scalars, views)
        source = self._source(self._is_regular and all(x.layout.flags.aligned for x in arrays))
        scratch, filled = call.stream.scratch(sum(self._sizes)), 0
        for number, (size, blocks, own_fields) in enumerate(self.passes):
            fields = placed + own_fields + self._strides
            fields[len(placed) + codegen.SOURCE] = filled
            if number < len(self.passes) - 1:
                filled = scratch.address + number % 2 * self._sizes[0]
                fields[len(placed) + codegen.TARGET] = filled
            call.launch(source, fields, size, blocks, self._folding.steps, flags)
        call.stream.owners[id(scratch)] = scratch, scratch.size
        call.used(arrays, [operands[slot] for slot in reduction.terms.outputs])
        return b"" if flags is None else flags


class StagedReduction:
    """For host arrays under the `cuda` engine. They are copied to the device whole."""

    def __init__(self, stage: Stage, buffers: Mapping[int, Buffer], options: Options) -> None:
        self._stage, self._options, self.size = stage, options, stage.size
        moved = {
            x: one._replace(on_device=bool(one.shape) or x in stage.writes)
            for x, one in buffers.items()
        }
        self.describe = DeviceReduction(stage, moved, options).describe

    def run(self, memory: Operands) -> bytes:
        stage, stream, ((out, _),) = self._stage, cuda.stream(), self._stage.graph.stores
        staged, buffers, accesses = list[np.ndarray | DeviceArray](), dict[int, Buffer](), []
        for slot, (number, offset, strides) in enumerate(stage.accesses):
            view = memory[number]
            if strides is not None:
                pairs = zip(stage.shape_of(slot), strides, strict=True)
                shape = tuple(extent if stride else 1 for extent, stride in pairs)
                view = strided_view(view, offset, shape, strides).view(np.ndarray)
            dense = view.astype(view.dtype.newbyteorder("="), copy=not view.flags.forc)
            if strides is not None:
                strides = tuple(x * (n > 1) for n, x in zip(shape, dense.strides, strict=True))
            moves = strides is not None or slot == out or slot in stage.graph.tables
            buffers[slot] = Buffer(dense.dtype, dense.shape, dense.strides, moves, Role.GIVEN)
            accesses.append(Access(slot, 0, strides))
            if not moves:
                staged.append(dense)
                continue
            staged.append(
                copy := DeviceArray(stream.numba_array(dense.shape, dense.dtype, dense.strides))
            )
            if slot == out:
                result = view, dense, copy
            else:
                stream.upload(address(copy.layout), dense)
        stage = replace(stage, accesses=tuple(accesses))
        errors = DeviceReduction(stage, buffers, self._options).run(staged)
        view, dense, copy = result
        stream.download(dense, address(copy.layout))
        view[...] = dense
        return errors

"""Runs reductions on the GPU, which merges the terms in passes."""

from array import array
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from opskit.backends.cuda import reduction_codegen as codegen
from opskit.backends.cuda.arrays import DeviceArray, cuda
from opskit.backends.cuda.codegen import Form, grid_prefix
from opskit.backends.cuda.elementwise import placed_graph
from opskit.backends.cuda.epilogues import append_epilogue
from opskit.backends.cuda.launcher import Call, Listener, PendingFlags, as_one_call, placed
from opskit.backends.cuda.strides import Axes, describe_strides, reciprocal_of
from opskit.ir.loops import divide_up
from opskit.ir.reduction import BLOCK_ROWS, Extents, power_of_two_above
from opskit.runtime.descriptor import merged_axes
from opskit.runtime.descriptor_fields import SLOTS
from opskit.runtime.elementwise import Description, Operands
from opskit.runtime.layouts import strided_view
from opskit.runtime.options import Options
from opskit.runtime.reduction import Folding
from opskit.runtime.stages import Access, Buffer, Role, Stage

MIN_THREADS = 2**17  # in the first pass, if there are so many blocks: what a large GPU holds
MIN_LANES = 8  # that neighbouring threads of the first pass read, if a row has more terms than this
MAX_DEPTH = (codegen.MAX_LEAVES * codegen.IN_FLIGHT).bit_length() - 1  # of a later pass's subtree


def plan_passes(extents: Extents) -> list[codegen.Pass]:
    """Rows are merged first, and lanes once one row is left."""
    (outer, length, inner, lanes), passes = extents, list[codegen.Pass]()
    source, filled = -1, 0
    while length > 1 or not passes:
        gap = lanes if passes else lanes * BLOCK_ROWS
        height = divide_up(length, gap)
        if passes:  # which share the levels equally, since each lasts as long as one thread does
            levels = (height * lanes - 1).bit_length()
            most = 1 << divide_up(levels, divide_up(levels, MAX_DEPTH))
        else:
            spare = power_of_two_above(divide_up(outer * height * lanes * inner, MIN_THREADS))
            most = codegen.MAX_LEAVES if length <= BLOCK_ROWS else min(spare, codegen.MAX_LEAVES)
            if inner == 1 and length > BLOCK_ROWS:
                most = min(most, power_of_two_above(height) * max(1, lanes // MIN_LANES))
        rows = min(power_of_two_above(height), most)
        group = min(lanes, most // rows)
        kept = divide_up(height, rows) * lanes // group
        records = source, filled if kept > 1 else -1
        subtree = rows.bit_length() - 1, rows * group, (lanes // group).bit_length() - 1, kept
        reciprocals = *reciprocal_of(2 * inner), *reciprocal_of(2 * kept)
        shape = length, inner, extents.length * inner
        passes.append(codegen.Pass(*shape, lanes, gap, *subtree, *records, *reciprocals))
        length, lanes, source, filled = kept, lanes // group, filled, filled + outer * kept * inner
    return passes


def _on_device(stage: Stage, buffers: Mapping[int, Buffer]) -> Stage:
    own = (buffers[access.buffer] for access in stage.accesses)
    models = [None if x.on_device else np.empty((0,) * len(x.shape)) for x in own]
    return replace(stage, graph=placed_graph(stage.graph, models))


class DeviceReduction:
    """For a stage of which some buffers are a `DeviceArray`."""

    def __init__(
        self, stage: Stage, buffers: Mapping[int, Buffer], options: Options, *epilogue: Stage
    ) -> None:
        self.size, self._folding = stage.size, Folding([_on_device(stage, buffers)], buffers)
        for following in epilogue:
            append_epilogue(self._folding, following, buffers)
        folding, graph, shape = self._folding, self._folding.exact.terms, stage.shape
        passes, outer = plan_passes(folding.extents), folding.extents.outer
        self._prefixes = [grid_prefix(outer * x.kept * x.inner) + array("q", x) for x in passes]
        records = outer * sum(x.kept * x.inner for x in passes[:-1])
        self._scratch = records * codegen.record_size(folding.exact)
        self._listener = Listener(options, folding.exact.step, folding.exact.finish)
        fields, walked, tail, is_affine = array("q", [0] * SLOTS), {}, [], True
        self._is_regular = True  # the offsets and the strides keep to each element's alignment
        for number, offset, strides in folding.accesses:
            fields.extend((offset, 0))
            unit = buffers[number].dtype.alignment
            self._is_regular &= not any(x % unit for x in (offset, *(strides or ())))
        for slot in graph.loads | folding.exact.finish.outputs:
            strides = folding.accesses[slot].strides or (0,) * len(shape)
            walked[slot] = tuple(strides[axis] for axis in folding.walk)
            for side in folding.sides:
                axes = merged_axes(shape, strides, side)
                tail.append(axes[0][1] if axes else 0)
                is_affine &= len(axes) <= 1
        self._axes: Axes | None = None
        if not is_affine:
            extents = tuple(shape[axis] for axis in folding.walk)
            self._axes, more = describe_strides(extents, walked, len(fields))
            fields += more
        self._fields, self._sources = fields + array("q", tail), dict[bool, str]()
        self._scalars = graph.scalars | folding.exact.finish.scalars

    def _source(self, aligned: bool) -> str:
        if aligned not in self._sources:
            folding, form = self._folding, Form(masked=True, aligned=aligned, axes=self._axes)
            self._sources[aligned] = codegen.source_of(folding.exact, folding.speculative, form)
        return self._sources[aligned]

    def describe(self) -> Description:
        reason = f"{self.size} elements in {len(self._prefixes)} passes on the GPU"
        return "cuda", reason, "\n".join(codegen.subtree_nest().lines()[0]), self._source(True)

    def run(self, memory: Operands, _filled: None = None) -> bytes:
        operands = [memory[x.buffer] for x in self._folding.accesses]
        return as_one_call(operands, self._queue, operands)

    def _queue(self, call: Call, operands: Operands) -> PendingFlags:
        fields, are_aligned = placed(self._fields, operands, self._scalars)
        source, flags = self._source(self._is_regular and are_aligned), self._listener.flags()
        fields.append((scratch := call.stream.scratch(self._scratch)).address)
        call.stream.launch(source, self._prefixes, fields, self._folding.steps, flags)
        call.stream.owners[id(scratch)] = scratch  # a launch may have waited
        call.used(operands, self._folding.exact.terms.outputs)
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

    def run(self, memory: Operands, _filled: None = None) -> bytes:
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
                stream.upload(copy.address, dense)
        stage = replace(stage, accesses=tuple(accesses))
        errors = DeviceReduction(stage, buffers, self._options).run(staged)
        view, dense, copy = result
        stream.download(dense, copy.address)
        view[...] = dense
        return errors

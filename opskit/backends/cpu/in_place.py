"""Decides which operands of an elementwise stage its loop uses where they lie.

That spares a copy, but a stride that the loop knows is another kernel, and each row that it starts
ends in narrower vectors.
"""

from collections.abc import Container, Mapping
from functools import lru_cache
from itertools import chain

import numpy as np

from opskit.backends.cpu.block_driver import MapCode
from opskit.backends.cpu.codegen import Records
from opskit.backends.cpu.pieces import MIN_TILE
from opskit.backends.cpu.short_rows import MIN_ELEMENTS, STEPS_PER_COPY
from opskit.backends.cpu.simd import MAX_SHUFFLED, is_costly
from opskit.ir.graph import Graph
from opskit.ir.source import Element, Writer
from opskit.runtime.descriptor import MAX_STRIDE, MIN_ROW_BYTES, Axes, add_layouts
from opskit.runtime.stages import Access, Stage

# Elements in a row along which an input has one value. For a shorter row it is repeated in a
# buffer, so that the loop can run on across the rows.
MIN_STEADY = 128
MIN_LONE_COLUMN = 2**18  # elements, which repay a kernel for the stride of just one input

Arrays = Mapping[int, tuple[np.dtype, Axes]]  # by slot


@lru_cache(4096)
def _is_cheap(graph: Graph) -> bool:
    """Whether copying its operands would cost more than narrower vectors do."""
    kernels, arrays = Element(graph, Writer()).kernels.values(), graph.loads | graph.outputs
    return len(kernels) <= STEPS_PER_COPY * len(arrays) and not any(map(is_costly, kernels))


def _shortest_rows(graph: Graph, arrays: Arrays) -> tuple[int, int]:
    """The elements of a steady row, and the bytes of a dense one."""
    is_narrow = any(x.itemsize < 4 for x in (graph.loads | graph.outputs).values())
    planes = (axes[0][0] * axes[1][0] for _, axes in arrays.values() if len(axes) > 2)
    has_small_planes = any(plane < MIN_TILE for plane in planes)  # each would be a piece
    if graph.ramps or (_is_cheap(graph) and not (is_narrow or has_small_planes)):
        return MIN_STEADY // 4, MIN_ROW_BYTES // 2
    return MIN_STEADY, MIN_ROW_BYTES


def _columns(stage: Stage, arrays: Arrays) -> list[int]:
    """The inputs that share a layout, as a table's columns do, or that are long and near."""
    inputs, found = [arrays[slot] for slot in stage.graph.loads], []
    for slot in stage.graph.loads:
        dtype, axes = arrays[slot]
        is_long = stage.size >= MIN_LONE_COLUMN and abs(axes[0][1]) <= MAX_SHUFFLED * dtype.itemsize
        if is_long or inputs.count(arrays[slot]) > 1:
            found.append(slot)
    return found


def _records(stage: Stage, arrays: Arrays, held: Container[int]) -> Records:
    """The outputs that are all the columns of an array. Each would be scattered on its own."""
    slots = {stage.accesses[x]: x for x in stage.graph.outputs if x not in held}
    found, most = [], MAX_STRIDE if _is_cheap(stage.graph) else MAX_SHUFFLED
    for (number, offset, strides), first in slots.items() if stage.size >= MIN_ELEMENTS else ():
        dtype, ((_, stride), *_) = arrays[first]
        if dtype.itemsize < stride <= most * dtype.itemsize:
            places = range(offset, offset + stride, dtype.itemsize)
            columns = [slots.get(Access(number, at, strides), -1) for at in places]
            if -1 not in columns and stride % dtype.itemsize == 0:
                found.append(tuple(columns))
    return tuple(found)


def lay_out(stage: Stage, fields: list[int], arrays: Arrays, held: Container[int]) -> MapCode:
    """Add the layouts to `fields`. The outputs that are `held` always go through a buffer."""
    graph, records = stage.graph, _records(stage, arrays, held)
    free, interleaved = [x for x in arrays if x not in held], _columns(stage, arrays)
    steady, row_bytes = _shortest_rows(graph, arrays)
    interleaved += chain(*records)
    known = add_layouts(fields, arrays, free, steady, interleaved, row_bytes, graph.ramps)
    return MapCode(graph, known, records=tuple(x for x in records if x[0] in dict(known)))

"""Chooses a reduction's loop nest on the CPU, and the inputs that it reads where they lie."""

import operator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from opskit.backends.cpu.down_columns import DownColumns
from opskit.backends.cpu.in_place import Arrays
from opskit.backends.cpu.pieces import MIN_TILE, computes_ahead
from opskit.backends.cpu.reduction_codegen import AlongRows, ReductionSource, ShortRows
from opskit.ir.reduction import BLOCK_ROWS
from opskit.runtime.descriptor import MAX_EXTENT, Axes, Strides, add_layouts, is_buffered
from opskit.runtime.descriptor_fields import COLUMNS, ROWS
from opskit.runtime.reduction import Folding

MIN_STEADY = 4  # elements. A loop along the rows starts each of them anyway.
MIN_SHORT_LANES = 4  # each number of lanes is another kernel
# Terms down the columns, which repay a loop of their own. If an input has to be copied or computed
# ahead, or its rows are uneven, pieces have too few rows for such short segments.
MIN_SEGMENT, MIN_FLAT_SEGMENT = 8, 128
MAX_PLANES = 256  # of short rows in a piece, which is as good as any number
# Long rows side by side, of one input and of each of several. All may share a set of the cache.
MAX_STREAMS, MAX_SHARED_STREAMS = 8, 4


class Layout(NamedTuple):
    nest: type[ReductionSource]
    strides: Strides
    lanes: int  # in registers
    prefetched: tuple[int, ...] = ()  # slots
    # The cut's MAX_HEIGHT and EVEN.
    height: int = 0
    even: int = 0


def along_rows(folding: Folding, fields: list[int], arrays: Arrays) -> Layout:
    graph, (_, length, _, lanes) = folding.exact.terms, folding.extents
    if length > MIN_TILE:
        strides = add_layouts(fields, arrays, graph.loads, MIN_STEADY, ramps=graph.ramps)
        return Layout(AlongRows, strides, lanes)
    fields[COLUMNS], is_ahead = length, computes_ahead(graph)
    in_place = [x for x in graph.loads if not (is_ahead or _segment(arrays[x][1], 0) % length)]
    strides = add_layouts(fields, arrays, in_place, 0, min_row_bytes=0, ramps=graph.ramps)
    evens = (_even_terms(arrays[x][1], length * fields[ROWS]) for x in in_place)
    even = min(evens, default=MAX_EXTENT)
    return Layout(ShortRows, strides, max(MIN_SHORT_LANES, lanes), height=MAX_PLANES, even=even)


def down_columns(folding: Folding, fields: list[int], arrays: Arrays) -> Layout:
    graph, lanes, extents = folding.exact.terms, folding.exact.lanes, folding.extents
    inputs, width = {slot: arrays[slot][1] for slot in graph.loads}, extents.lanes * extents.inner
    segments = {x: _segment(axes, MAX_EXTENT) for x, axes in inputs.items()}
    terms = extents.length * extents.inner
    evens = {x: _even_terms(axes, extents.inner, terms) for x, axes in inputs.items()}
    is_tall = not computes_ahead(graph) and all(
        _has_plain_rows(*arrays[x]) and segments[x] >= MIN_SEGMENT and evens[x] >= 2 * width
        for x in inputs
    )
    in_place = [x for x in inputs if is_tall or segments[x] >= MIN_FLAT_SEGMENT]
    strides = add_layouts(fields, arrays, in_place, 0, min_row_bytes=0, ramps=graph.ramps)
    in_place, columns = [x for x in in_place if not is_buffered(fields, x)], fields[COLUMNS]
    prefetched = tuple(x for x in in_place if all(step for _, step in inputs[x]))
    streams = MAX_STREAMS if len(prefetched) == 1 else MAX_SHARED_STREAMS
    height = streams if prefetched and (columns or width) >= MIN_TILE else BLOCK_ROWS
    if 0 < columns <= lanes // 2:
        lanes //= 2
    return Layout(
        DownColumns,
        strides,
        lanes,
        prefetched,
        1 if computes_ahead(graph) else height,
        min((evens[x] for x in in_place), default=MAX_EXTENT),
    )


def _segment(axes: Axes, without_gaps: int) -> int:
    return axes[0][0] if len(axes) > 1 else without_gaps


def _has_plain_rows(dtype: np.dtype, axes: Axes) -> bool:
    return dtype.isnative and (not axes or axes[0][1] in (0, dtype.itemsize))


def _even_terms(axes: Axes, row: int, most: int = MAX_EXTENT) -> int:
    """Within so many, an input's rows of `row` terms lie one step apart. Only `most` need to."""
    ends = accumulate((extent for extent, _ in axes[:-1]), operator.mul)
    return next((x for x in ends if row < x < most), MAX_EXTENT)

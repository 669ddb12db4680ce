"""Finds the stages that do better with a formula for each of their few columns.

In `rgba[..., :3] * rgba[..., 3:]`, a loop that runs on across the pixels would copy both inputs
element by element. One over the pixels reads each channel where it lies.
"""

import math
from collections.abc import Mapping

from opskit.backends.cpu.simd import MAX_SHUFFLED
from opskit.ir.builder import find_kernel
from opskit.ir.graph import Apply
from opskit.runtime.descriptor import MAX_STRIDE, merged_axes
from opskit.runtime.stages import Buffer, Stage, owner_of
from opskit.schedule.forms import Axes
from opskit.schedule.sizes import hint

MIN_ELEMENTS = 2**18  # which repay a longer kernel, and one for each number of columns
MIN_TERMS = 2**16  # which repay a loop apart from their reduction
MAX_COLUMNS, MIN_ROWS, MAX_STEPS = 4, 64, 48


def axes_to_unroll(stage: Stage, buffers: Mapping[int, Buffer]) -> Axes:
    """Its innermost ones, or none. Only its size leaves a guard, and only if that decides."""
    axes = _copied_axes(hint(stage), buffers)
    return axes if axes and stage.size >= MIN_ELEMENTS else ()


def _copied_axes(stage: Stage, buffers: Mapping[int, Buffer]) -> Axes:
    graph, shape = stage.graph, stage.shape
    if stage.fold or stage.size < MIN_ROWS or graph.has_index or graph.store_masks:
        return ()
    outer, inner = [axis for axis in stage.walk if shape[axis] > 1], list[int]()
    arrays = [stage.accesses[slot].strides for slot in graph.loads | graph.outputs]
    while any(merged_axes(shape, x, outer)[0][0] < MIN_ROWS for x in arrays):
        if len(outer) == 1 or shape[outer[-1]] > MAX_COLUMNS:
            return ()
        inner.insert(0, outer.pop())
    columns = math.prod(shape[axis] for axis in inner)
    if not 1 < columns <= MAX_STRIDE:
        return ()
    kernels = [find_kernel(x.name, x.loop) for x in graph.nodes if isinstance(x, Apply)]
    is_long = any(x.ulp or x.slow_path or x.returns_flags for x in kernels)
    if is_long or columns * len(kernels) > MAX_STEPS:
        return ()
    is_copied = False
    for slot, dtype in (graph.loads | graph.outputs).items():
        number, _, strides = stage.accesses[slot]
        assert strides
        extent, step = merged_axes(shape, strides, stage.walk)[0]
        pitch, size = strides[outer[-1]], dtype.itemsize
        if slot in graph.outputs:
            fits = step == size and extent >= columns * MIN_ROWS
        else:  # an output that is also read would go through a buffer for each column
            is_near = abs(pitch) <= max(MAX_SHUFFLED, columns) * size
            fits = is_near and owner_of(number, buffers) not in stage.writes
        if not (fits and buffers[number].dtype.isnative and pitch % size == 0):
            return ()
        is_copied |= extent <= columns and pitch != 0  # a repeated row is copied only once
    return tuple(inner) if is_copied else ()


def reads_columns(fold: Stage) -> bool:
    """Whether a reduction does better if an elementwise loop computes its terms.

    That loop loads a table's columns in place, which halves the time of `(v * v).sum(1).max()`.
    """
    stage, columns = hint(fold), 0
    for slot, dtype in stage.graph.loads.items() if stage.size >= MIN_ROWS else ():
        extent, step = merged_axes(stage.shape, stage.accesses[slot].strides, stage.walk)[0]
        columns += extent >= MIN_ROWS and dtype.itemsize < abs(step) <= MAX_STRIDE * dtype.itemsize
    return columns > 1 and fold.size >= MIN_TERMS

"""Runs reductions on arrays that lie on the GPU."""

from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opskit.backends.cuda import reduction_codegen as grid
from opskit.backends.cuda.codegen import BLOCKS, THREADS, grid_size
from opskit.backends.cuda.launch import place_scalars
from opskit.ir.loops import divide_up
from opskit.ir.reduction import Extents, Reduction, power_of_two_above
from opskit.runtime.descriptor import address
from opskit.runtime.descriptor_fields import SIZE

if TYPE_CHECKING:
    from opskit.backends.cuda.driver import Stream


class Pass(NamedTuple):
    results: int
    blocks: int
    shape: "array[int]"


def plan_passes(extents: Extents) -> list[Pass]:
    """Rows are merged first and lanes then, the upper half with the lower."""
    passes = list[Pass]()
    while extents.length > 1 or not passes:
        rows = min(power_of_two_above(extents.rows), grid.MOST_LEAVES)
        offsets, lanes = [row * extents.lanes for row in range(rows)], extents.lanes
        while lanes > 1 and len(offsets) < grid.MOST_LEAVES:
            lanes //= 2
            offsets += [offset + lanes for offset in offsets]
        kept = divide_up(extents.rows, rows) * lanes
        fields = (
            extents.length,
            rows * extents.lanes,
            lanes,
            kept,
            extents.inner,
            len(offsets),
            0,
            0,
        )
        shape = array("q", (*fields, *offsets, *[0] * (grid.MOST_LEAVES - len(offsets))))
        results = extents.outer * kept * extents.inner
        passes.append(Pass(results, grid_size(results, 1)[0], shape))
        extents = extents._replace(length=kept, lanes=lanes)
    return passes


def launch(
    reduction: Reduction,
    passes: Sequence[Pass],
    stream: "Stream",
    placed: "array[int]",
    operands: Sequence[np.ndarray],
    allocate: Callable[[int], np.ndarray],
    wait: bool,
) -> list[bytes]:
    """`allocate` gives so many bytes on the device. With `wait`, each pass's faults come back."""
    source = grid.source_of(reduction, all(x.flags.aligned for x in operands))
    place_scalars(placed, reduction.terms.scalars | reduction.finish.scalars, operands)
    # Passes write to either end in turn, and each leaves less than the one before.
    record = grid.record_size(reduction)
    sizes = [16 * divide_up(one.results * record, 16) for one in passes[:-1][:2]]
    start = address(allocate(sum(sizes))) if sizes else 0
    errors, filled = [], 0
    for number, (results, blocks, shape) in enumerate(passes):
        fields = placed + shape
        fields[SIZE], fields[BLOCKS], fields[len(placed) + grid.SOURCE] = results, blocks, filled
        if number < len(passes) - 1:
            filled = fields[len(placed) + grid.TARGET] = start + sizes[0] * (number % 2)
        errors.append(stream.launch(source, fields, THREADS * blocks, reduction.steps, wait))
    return errors

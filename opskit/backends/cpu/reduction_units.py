"""Cuts a reduction into units of work for the CPU's threads. No cut changes a bit of the result.

A unit is a run of blocks, in a strip of the columns, for one index of the outer axis. Where results
take several runs, each leaves a row of partial results, and the last to end merges them all. So
there is one launch, and different results are merged by different threads.
"""

from opskit.backends.memory import field
from opskit.ir.loops import divide_up
from opskit.ir.reduction import BLOCK_ROWS, MAX_NARROW_ROW, Extents, Reduction
from opskit.kernels.primitives import div, inlined

ROW_BYTES = 8192  # of accumulators down the columns, which stay in the first-level cache
MIN_STRIP = 64  # columns, and a strip is a multiple of it
LEVELS = 8  # rows that may wait for their partners
# Blocks in a run. The least leaves a 64th of the work to the thread that merges the runs.
MIN_RUN, MAX_RUN = 4, 2 ** (LEVELS - 1)
UNITS_PER_THREAD = 4  # which evens the threads' shares out
FEW_RUNS, MIN_OWN_STRIP = 8, 256  # with so many columns for each, threads take strips instead

# The fields that follow a reduction's slots. RUN counts indices of the reduced axis, and
# PARTIALS the results in all the rows that runs leave.
LENGTH, INNER, LANES, STRIP, STRIPS, RUN, RUNS, PARTIALS = range(8)
# A piece of segments has up to MAX_HEIGHT rows. An input's step from row to row may change at
# each multiple of EVEN terms.
MAX_HEIGHT, EVEN, FIELDS = range(8, 11)


def max_width(reduction: Reduction) -> int:
    """The most elements in a row of accumulators."""
    return max(MAX_NARROW_ROW, ROW_BYTES // reduction.record_size // MIN_STRIP * MIN_STRIP)


def cut_for(extents: Extents, width: int, threads: int, per_thread: int) -> tuple[int, int]:
    """The columns in a strip and the indices in a run. With no `threads`, a result is one run."""
    (outer, _, inner, lanes), blocks = extents, extents.blocks
    strips, run = divide_up(inner, width), MAX_RUN if threads else blocks
    if threads > 1:
        wanted = divide_up(min(per_thread, UNITS_PER_THREAD) * threads, outer)
        # So few runs would be uneven: 66 rows make one of 64 and one of 2. Strips are even.
        has_few_runs = blocks < MIN_RUN * min(wanted, FEW_RUNS)
        if has_few_runs and lanes == 1 and inner >= MIN_OWN_STRIP * threads:
            wanted = min(wanted, threads)
            strips = wanted * divide_up(strips, wanted)
        while run > MIN_RUN and strips * (blocks // run) < wanted > strips:
            run //= 2
        if lanes == 1:
            strips = max(strips, divide_up(wanted, divide_up(blocks, run)))
    return min(inner, MIN_STRIP * divide_up(inner, MIN_STRIP * strips)), run * lanes * BLOCK_ROWS


@inlined
def place_of(cut: int, unit: int) -> tuple[int, int, int]:
    """Its outer index, its run and its strip."""
    rest = div(unit, field(cut, STRIPS))
    outer = div(rest, field(cut, RUNS))
    return outer, rest - outer * field(cut, RUNS), unit - rest * field(cut, STRIPS)


@inlined
def terms_of(cut: int, unit: int, last: int) -> tuple[int, int, int, int, int, int]:
    """The terms of as many units, from this one to `last`, as follow each other without a gap.

    Returns the unit after those, the width of their rows and the terms of each. Then come the
    indices at which the terms start and end, and the step from row to row.
    """
    outer, run, strip = place_of(cut, unit)
    length, inner, first = field(cut, LENGTH), field(cut, INNER), run * field(cut, RUN)
    column, height = strip * field(cut, STRIP), min(field(cut, RUN), length - first)
    start, width = (outer * length + first) * inner + column, min(field(cut, STRIP), inner - column)
    if width < inner:
        return unit + 1, width, height * width, start, start + height * inner, inner
    final, width = last if field(cut, RUNS) == 1 else unit + 1, field(cut, LANES) * inner
    return final, width, height * inner, start, start + (final - unit) * height * inner, width

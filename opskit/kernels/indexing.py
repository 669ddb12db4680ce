"""The arithmetic of a gather: from an index to the offset of its element."""

import numpy as np

from opskit.kernels.errors import OUT_OF_BOUNDS, error_flag
from opskit.kernels.primitives import Number, inlined, select
from opskit.kernels.record import kernel


@inlined
def _out_of_bounds(index: Number, extent: Number, stride: Number, offset: Number) -> Number:
    return error_flag(OUT_OF_BOUNDS, (index >= extent) | (index < -extent))


@kernel("locate", ("qqq->q",), errors=_out_of_bounds, raises=OUT_OF_BOUNDS)
def locate(index: Number, extent: Number, stride: Number) -> Number:
    """A bad index gives the first element, so that no lane ever reads outside the table."""
    wrapped = select(index < 0, index + extent, index)
    return select(np.uint64(wrapped) < np.uint64(extent), wrapped * stride, 0)

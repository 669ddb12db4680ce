"""How real arrays share memory. Edges check these facts again on every call."""

import numpy as np
from numpy import may_share_memory, ndarray

from opskit.internals.numpy_internals import WARN_ON_WRITE, WRITEABLE
from opskit.runtime.descriptor import OVERLAP_EFFORT, address
from opskit.runtime.layouts import OffHostArray, layout_of

UNKNOWN = 2  # beside 0 and 1, for whether two arrays share memory
Real = ndarray | OffHostArray


def numpys_owner(x: ndarray) -> ndarray | None:
    """That of the commonest arrays: those that NumPy has allocated, and their views."""
    if x.flags.owndata:  # a write-back copy also has a base
        return x
    return x.base if type(x.base) is ndarray and x.base.flags.owndata else None


def _lender(x: object) -> object:
    """What lends an array its memory. None if NumPy has allocated that, or it is a device's."""
    if not isinstance(x, ndarray) or x.flags.owndata:
        return None
    while (base := getattr(x, "base", None)) is not None:
        x = base
    return None if isinstance(x, ndarray) and x.flags.owndata else x


def is_borrowed(x: ndarray) -> bool:
    """`SharedMemory` unmaps its block when it dies, whatever arrays lie there. A memmap cannot."""
    return _lender(x) is not None and np.memmap not in (type(x), type(x.base))


def sharing(x: Real, other: Real) -> int:
    """Addresses do not show that one file is mapped twice."""
    ours, theirs = _lender(x), _lender(other)
    if ours is not None and theirs is not None and ours is not theirs:
        return UNKNOWN
    return int(may_share_memory(layout_of(x), layout_of(other), OVERLAP_EFFORT))


def is_writeable(x: Real) -> bool:
    """Reading `flags.writeable` would warn for the results of `np.broadcast_arrays`."""
    return bool(layout_of(x).flags.num & (WRITEABLE | WARN_ON_WRITE) == WRITEABLE)


def are_same(one: Real, other: Real) -> bool:
    """Whether they are the same view, and so one variable."""
    x, y = (one, other) if type(one) is type(other) is ndarray else map(layout_of, (one, other))
    return (
        address(x) == address(y)
        and (x.shape, x.strides, type(one)) == (y.shape, y.strides, type(other))
        and x.dtype is y.dtype
        and not (x.flags.num ^ y.flags.num) & (WRITEABLE | WARN_ON_WRITE)
    )


def distance(x: Real, origin: Real) -> int:
    return address(layout_of(x)) - address(layout_of(origin))

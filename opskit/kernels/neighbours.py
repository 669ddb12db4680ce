"""Adjacent floats. Those of one sign are ordered as their bits are."""

import numpy as np

from opskit.kernels.faults import OVERFLOW, fault
from opskit.kernels.halves import QUIET_NAN, widen
from opskit.kernels.primitives import (
    Number,
    add,
    bits,
    fabs,
    from_bits,
    inlined,
    isfinite,
    isinf,
    isnan,
    like,
    lowest,
    select,
    smallest_normal,
)
from opskit.kernels.record import kernel, loops


@inlined
def _step(pattern: Number, x: Number, y: Number) -> Number:
    """The signed bits of `x`'s neighbour toward `y`, given those of `x`."""
    smallest = add(select(y < 0, lowest(pattern), 0), 1)
    return select(x == 0, smallest, add(pattern, select((x < y) == (x > 0), like(pattern, 1), -1)))


@inlined
def _overflows(x: Number, y: Number, result: Number) -> Number:
    return fault(OVERFLOW, isinf(result) & isfinite(x))


@inlined
def _underflows(x: Number, y: Number, result: Number) -> bool:
    return (fabs(result) < smallest_normal(x)) & (x != y)


@kernel("nextafter", loops("xx->x", "fd"), faults=_overflows, underflow=_underflows, cost=4)
def nextafter(x: Number, y: Number) -> Number:
    moved = select(x == y, y, from_bits(x, _step(bits(x), x, y)))
    return select(isnan(x) | isnan(y), x + y, moved)


@inlined
def _half_overflows(x: Number, y: Number, result: Number) -> Number:
    return _overflows(widen(x), widen(y), widen(result))


@kernel("nextafter", ("ee->e",), faults=_half_overflows, raw_halves=True, cost=4)
def nextafter_of_halves(x: Number, y: Number) -> Number:
    a, b = widen(x), widen(y)
    moved = select(a == b, y, _step(bits(x), a, b))  # NumPy 2.4 returns x, even from 0.0 to -0.0
    return select(isnan(a) | isnan(b), np.uint16(QUIET_NAN), moved)

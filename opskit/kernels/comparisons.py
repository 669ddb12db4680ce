"""The six comparisons, each built for every kind of operand from Python's own relation."""

import operator

import numpy as np

from opskit.kernels.classification import has_nan, isnat
from opskit.kernels.errors import INVALID, error_flag
from opskit.kernels.primitives import Function, Number, inlined, isnan, like, select, unsigned
from opskit.kernels.record import COMPLEXES, FLOATS, INTEGERS, TIMES, kernel, loops


@inlined
def _deciding_parts(x: Number, y: Number) -> tuple[Number, Number]:
    """Complex numbers are ordered by their real parts, and then by their imaginary ones."""
    tied = x.real == y.real
    return select(tied, x.imag, x.real), select(tied, y.imag, y.real)


@inlined
def _unordered_errors(x: Number, y: Number, result: bool) -> Number:
    a, b = _deciding_parts(x, y)
    return error_flag(INVALID, isnan(a) | isnan(b))


def _comparison(name: str, relation: Function) -> None:
    if_unordered = relation(np.nan, np.nan)
    is_order = relation(0, 1) != relation(1, 0)

    def named(function: Function) -> Function:
        """Generated source imports a kernel by its name, such as `less_of_times`."""
        function.__name__ = function.__qualname__ = f"{name}_{function.__name__}"
        return globals().setdefault(function.__name__, function)

    @kernel(name, loops("xx->?", "?" + INTEGERS + FLOATS))
    @named
    def of_reals(x: Number, y: Number) -> bool:
        return relation(x, y)

    @kernel(name, ("qQ->?", "Qq->?"), cost=0.7)
    @named
    def of_mixed_signs(x: Number, y: Number) -> bool:
        x_below, y_below = x < like(x, 0), y < like(y, 0)
        by_bits = relation(unsigned(x), unsigned(y))
        return select(x_below | y_below, relation(y_below, x_below), by_bits)

    @kernel(
        name, loops("xx->?", COMPLEXES), errors=_unordered_errors if is_order else None, cost=1.5
    )
    @named
    def of_complexes(x: Number, y: Number) -> bool:
        a, b = _deciding_parts(x, y)
        return select(has_nan(x) | has_nan(y), if_unordered, relation(a, b))

    @kernel(name, loops("xx->?", TIMES), cost=0.7)
    @named
    def of_times(x: Number, y: Number) -> bool:
        return select(isnat(x) | isnat(y), if_unordered, relation(x, y))


_comparison("equal", operator.eq)
_comparison("not_equal", operator.ne)
_comparison("less", operator.lt)
_comparison("less_equal", operator.le)
_comparison("greater", operator.gt)
_comparison("greater_equal", operator.ge)

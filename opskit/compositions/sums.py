"""Sums, products and counts."""

import numpy as np

from opskit.compositions.common import (
    BOOL,
    INTP,
    Value,
    cast,
    counter_for,
    leave_bools_to_numpy,
    leave_to_numpy,
    without_nans,
)
from opskit.compositions.parameters import Array, Axes, Dtype, Flag, Initial, Mask, Out, Summable
from opskit.compositions.registry import MIN_ALONE, composition
from opskit.frontend.arguments import Fallback
from opskit.kernels.installed_numpy import RELEASE
from opskit.trace.rules.reductions import reduce_by


def _total(name: str, ufunc: np.ufunc, for_nan: int | None) -> object:
    def body(
        a: Summable,
        axis: Axes,
        dtype: Dtype,
        out: Out,
        keepdims: Flag,
        initial: Initial,
        where: Mask,
    ) -> Value:
        if a.dtype.kind in "biu" and dtype is None and out is None and a.size < MIN_ALONE:
            leave_to_numpy(a, "there are too few integers to gain")
        terms = a if for_nan is None else without_nans(a, for_nan)
        return reduce_by(ufunc, terms, axis, dtype, out, keepdims, initial, where)

    body.__name__ = name
    return composition(rounds=True)(body)


sum, nansum = _total("sum", np.add, None), _total("nansum", np.add, 0)
prod, nanprod = _total("prod", np.multiply, None), _total("nanprod", np.multiply, 1)


@composition()
def any(a: Array, axis: Axes, out: Out, keepdims: Flag, where: Mask) -> Value:
    leave_bools_to_numpy(a)
    return reduce_by(np.logical_or, a, axis, bool, out, keepdims, where=where)


@composition()
def all(a: Array, axis: Axes, out: Out, keepdims: Flag, where: Mask) -> Value:
    leave_bools_to_numpy(a)
    return reduce_by(np.logical_and, a, axis, bool, out, keepdims, where=where)


@composition()
def count_nonzero(a: Array, axis: Axes, keepdims: Flag) -> Value:
    if len(axis) == a.ndim:
        if RELEASE < (2, 3) and not a.form.on_device:
            raise Fallback("this NumPy may give the count as a Python int")
        leave_bools_to_numpy(a)
    return cast(reduce_by(np.add, cast(a, BOOL), axis, counter_for(a, axis), None, keepdims), INTP)

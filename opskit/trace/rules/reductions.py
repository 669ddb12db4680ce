"""`ufunc.reduce` and `ufunc.outer`. A reduction's terms come straight from the steps before it."""

from functools import partial
from typing import Any, NoReturn

import numpy as np

from opskit.frontend.arguments import Fallback, NoGain
from opskit.frontend.operators import Operator, operator_of
from opskit.frontend.policy import reduction_cost
from opskit.frontend.reduction_arguments import read_reduction
from opskit.internals.numpy_internals import NO_VALUE
from opskit.ir.builder import native
from opskit.runtime.reduction import identity_of
from opskit.schedule.forms import Axes, axis_order, broadcast_shape, dense
from opskit.schedule.nodes import Reduce
from opskit.trace.recording import recording
from opskit.trace.rules.elementwise import BOOL, apply, assign, assigned
from opskit.trace.rules.operators import UFUNC_METHODS
from opskit.trace.rules.unfused import HAS_OWN_KERNEL
from opskit.trace.symbols import Array, Scalar, array, as_dtype, literal

_COMPARING = ("argmin", "argmax", "minimum", "maximum", "fmin", "fmax")


def fold(
    name: str,
    terms: Array,
    axes: Axes,
    dtypes: tuple[np.dtype, np.dtype],
    keepdims: bool,
    initial: object = NO_VALUE,
    mask: Array | None = None,
) -> Array | Scalar:
    """`dtypes` are those of the loop and of the result."""
    script, (loop, dtype), arrays = recording(), dtypes, [terms] if mask is None else [terms, mask]
    if initial is NO_VALUE:
        start = identity_of({"argmin": "minimum", "argmax": "maximum"}.get(name, name), loop)
        number = script.number(0, loop, lambda *_: start)
    else:
        number = script.number(initial, loop, assigned)
    order = axis_order(*(x.form for x in arrays))
    kept = tuple(k for k in range(terms.ndim) if keepdims or k not in axes)
    shape = tuple(1 if axis in axes else terms.shape[axis] for axis in kept)
    inward = [kept.index(axis) for axis in order if axis in kept]
    form = dense(dtype, shape, inward, terms.form.on_device)
    only_compares = name in _COMPARING and np.can_cast(terms.dtype, loop)
    is_inexact = bool({terms.dtype.kind, loop.kind} & set("fc")) and not only_compares
    cost = reduction_cost(name, terms.dtype, loop, mask is not None)
    first, *masks = map(script.read, arrays)
    checks = script.checks(is_inexact, is_inexact)
    node = Reduce(form, (first, number, *masks), name, terms.form, axes, kept, order, cost, checks)
    position = script.compute(node, terms.size)
    is_scalar = not shape and not form.on_device
    return script.variable(Scalar(position, dtype, False) if is_scalar else Array(position, form))


def reduce(
    own: Operator,
    x: object,
    axis: object = 0,
    dtype: object = None,
    out: Any = None,
    keepdims: object = False,
    initial: object = NO_VALUE,
    where: object = True,
) -> Any:
    terms, out = array(x), out[0] if type(out) is tuple and len(out) == 1 else out
    mask, corner = None if where is True else array(where), (1,) * terms.ndim
    settings = {
        "axis": literal(axis),
        "dtype": dtype if dtype is None else as_dtype(dtype),
        "keepdims": literal(keepdims),
    }
    settings["out"] = None if out is None else np.empty((), array(out).dtype)
    settings["where"] = True if mask is None else np.ones(corner, bool)
    settings["initial"] = initial if initial is NO_VALUE or initial is None else 0
    call = read_reduction(own, (np.empty(corner, terms.dtype),), settings)
    native(terms.dtype), native(call.dtype)
    if terms.dtype.kind == "c" and (call.dtype.kind in "iuf" or own.identity is None):
        raise Fallback("complex numbers are cast to reals, or have no order")
    if mask is not None:
        fits = mask.dtype == BOOL and mask.form.on_device == terms.form.on_device
        if not fits or broadcast_shape(mask.shape, terms.shape) != terms.shape:
            raise Fallback("the mask does not fit the array")
    if not terms.ndim or not own.is_pure:
        raise Fallback("the array has no axes, or the operator is not pure")
    dtypes = call.dtype, call.dtype
    result = fold(own._record.name, terms, call.axes, dtypes, call.keepdims, initial, mask)
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError("the output has another shape")
    assign(out, result)
    return out


def reduce_by(ufunc: np.ufunc, *args: object, **keywords: object) -> Any:
    """`ufunc.reduce`, for a composition."""
    return reduce(operator_of(ufunc), *args, **keywords)


total = partial(reduce_by, np.add)


def outer(own: Operator, a: object, b: object) -> Any:
    if own.nin != 2 or np.memmap in (array(a).kind, array(b).kind):
        raise Fallback("outer takes a binary operator and two plain arrays")
    return apply(own, (array(a)[(..., *[None] * array(b).ndim)], b))


def in_order(own: Operator, *_: object, **__: object) -> NoReturn:
    raise NoGain(HAS_OWN_KERNEL)


UFUNC_METHODS.update(reduce=reduce, outer=outer, accumulate=in_order)

"""SciPy's `softmax` and its kin. Each subtracts the greatest element, so that nothing overflows."""

from typing import Any

import numpy as np

from opskit.compositions.common import Value
from opskit.compositions.parameters import Axes, Flag, OptionalOperand, Reals, is_scalar
from opskit.compositions.registry import composition
from opskit.frontend.arguments import Fallback
from opskit.schedule.forms import broadcast_shape
from opskit.trace.recording import ignoring
from opskit.trace.rules.reductions import reduce_by, total


def _finite_top(x: Reals, axis: Axes) -> Any:
    top = reduce_by(np.maximum, x, axis, keepdims=True)
    return np.where(np.isfinite(top), top, 0) if top.dtype.kind == "f" else top


@composition("scipy.special", rounds=True)
def softmax(x: Reals, axis: Axes = None) -> Value:  # type: ignore[assignment]
    """`exp(x) / sum(exp(x))` along `axis`, as `scipy.special.softmax`."""
    powers = np.exp(x - reduce_by(np.maximum, x, axis, keepdims=True))
    return powers / total(powers, axis, keepdims=True)


@composition("scipy.special", rounds=True)
def log_softmax(x: Reals, axis: Axes = None) -> Value:  # type: ignore[assignment]
    """`log(softmax(x))` without its underflow, as `scipy.special.log_softmax`."""
    shifted = x - _finite_top(x, axis)
    sums = total(np.exp(shifted), axis, keepdims=True)
    with ignoring("divide"):
        logarithm = np.log(sums)
    return shifted - logarithm


@composition("scipy.special", rounds=True)
def logsumexp(
    a: Reals,
    axis: Axes = None,  # type: ignore[assignment]
    b: OptionalOperand = None,
    keepdims: Flag = False,
    return_sign: Flag = False,
) -> Value | tuple[Value, ...]:
    """`log(sum(b * exp(a)))` along `axis` without its overflow, as `scipy.special.logsumexp`."""
    dtype = np.result_type(a, *([] if b is None else [b]), 1.0)
    if dtype.kind == "c" or not (
        b is None or is_scalar(b) or broadcast_shape(a.shape, b.shape) == a.shape
    ):
        raise Fallback("the weights are complex, or do not broadcast to the array's shape")
    if len(axis) == a.ndim and not keepdims:  # a scalar's logarithm would be NumPy's
        both = logsumexp.record(a, axis, b, True, return_sign)
        found = tuple(total(x, None, initial=-0.0) for x in (both if return_sign else [both]))
        return found if return_sign else found[0]
    x = a.astype(dtype, copy=False)
    if b is not None:
        x = np.where(b == 0, -np.inf, x)
    with ignoring("divide", "over", "invalid"):
        top = _finite_top(x, axis)
        # The greatest terms are summed apart, or they would round the rest away: [0, -40] is 4e-18.
        is_top = x == top
        terms = np.exp(x - top) if b is None else b * np.exp(x - top)
        greatest = total(
            is_top if b is None else np.where(is_top, b, 0), axis, dtype, None, keepdims
        )
        rest = total(np.where(is_top, 0, terms), axis, dtype, None, keepdims)
        sums, is_minor = greatest + rest, abs(rest) < abs(greatest)
        whole = np.log(abs(np.where(is_minor, greatest, sums)))
        result = np.log1p(np.where(is_minor, rest / greatest, 0)) + whole
        result = result + (top if keepdims else top.reshape(result.shape))
        if b is not None and not return_sign:
            result = result + np.where(sums < 0, dtype.type(np.nan), 0)
    return (result, np.sign(sums)) if return_sign else result

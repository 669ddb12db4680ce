"""SciPy's `softmax` and its kin. Each subtracts the greatest element, so that nothing overflows."""

from typing import Any

import numpy as np

from opskit.compositions.common import add, as_scalar, maximum
from opskit.compositions.parameters import Axes, Flag, OptionalOperand, Reals, described
from opskit.frontend.arguments import WEAK, Fallback
from opskit.frontend.operators import operator_of
from opskit.fusion.composition import composition, untraced

exp, log, log1p = map(operator_of, (np.exp, np.log, np.log1p))


def _finite_top(x: Any, axis: Any) -> Any:
    top = maximum.reduce(x, axis, None, None, True)
    return np.where(np.isfinite(top), top, 0) if top.dtype.kind == "f" else top


@composition("scipy.special", rounds=True)
def softmax(x: Reals, axis: Axes = None) -> Any:
    """`exp(x) / sum(exp(x))` along `axis`, as `scipy.special.softmax`."""
    powers = exp(x - maximum.reduce(x, axis, None, None, True))
    return powers / add.reduce(powers, axis, None, None, True)


@composition("scipy.special", rounds=True)
def log_softmax(x: Reals, axis: Axes = None) -> Any:
    """`log(softmax(x))` without its underflow, as `scipy.special.log_softmax`."""
    shifted = x - _finite_top(x, axis)
    total = add.reduce(exp(shifted), axis, None, None, True)
    with np.errstate(divide="ignore"):
        logarithm = log(total)
    return shifted - logarithm


@untraced
def _float_dtype(a: Any, b: Any) -> np.dtype:
    """Of `logsumexp`, whose weights must broadcast to `a`."""
    a, others = described(a), [] if b is None else [b if type(b) in WEAK else described(b).dtype]
    shape = () if b is None or np.isscalar(b) else described(b).shape
    dtype = np.result_type(a.dtype, *others, 1.0)
    pairs = zip(shape[::-1], a.shape[::-1], strict=False)
    if len(shape) > a.ndim or not all(one in (1, other) for one, other in pairs):
        raise Fallback("the weights do not broadcast to the array's shape")
    if dtype.kind == "c" or not a.size:
        raise Fallback("the weights are complex, or the array is empty")
    return dtype


@composition("scipy.special", rounds=True)
def logsumexp(
    a: Reals,
    axis: Axes = None,
    b: OptionalOperand = None,
    keepdims: Flag = False,
    return_sign: Flag = False,
) -> Any:
    """`log(sum(b * exp(a)))` along `axis` without its overflow, as `scipy.special.logsumexp`."""
    dtype = _float_dtype(a, b)
    if len(axis) == a.ndim and not keepdims:
        found = logsumexp(a, axis, b, True, return_sign)
        return (as_scalar(found[0]), as_scalar(found[1])) if return_sign else as_scalar(found)
    a = a.astype(dtype, copy=False)
    if b is not None:
        a = np.where(b == 0, -np.inf, a)
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        top = _finite_top(a, axis)
        # The greatest terms are summed apart, or they would round the rest away: [0, -40] is 4e-18.
        is_top = a == top
        terms = exp(a - top) if b is None else b * exp(a - top)
        if b is None:
            greatest = add.reduce(is_top, axis, dtype, None, keepdims)
        else:
            greatest = add.reduce(np.where(is_top, b, 0), axis, dtype, None, keepdims)
        rest = add.reduce(np.where(is_top, 0, terms), axis, dtype, None, keepdims)
        del a, is_top, terms
        total, is_minor = greatest + rest, abs(rest) < abs(greatest)
        whole = log(abs(np.where(is_minor, greatest, total)))
        result = log1p(np.where(is_minor, rest / greatest, 0)) + whole
        result = result + (top if keepdims else top.reshape(result.shape))
        if b is not None and not return_sign:
            result = result + np.where(total < 0, dtype.type(np.nan), 0)
    return (result, np.sign(total)) if return_sign else result

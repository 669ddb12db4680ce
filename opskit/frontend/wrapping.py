"""Gives results the type that NumPy would: scalars, subclasses and masked arrays."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, as_result
from opskit.frontend.arguments import Args, Keywords, outputs_of
from opskit.runtime.error_state import warn

if TYPE_CHECKING:
    from opskit.frontend.operators import Operator

_SCALAR_PRIORITY = -1_000_000.0


def _wrapper(inputs: Sequence[Any]) -> Any:
    """The `__array_wrap__` of the first input of highest priority. Subclasses win ties."""
    best, found = None, None
    for operand in inputs:
        if type(operand) is np.ndarray:
            priority, wrap = 0.0, None
        elif np.isscalar(operand):
            priority, wrap = _SCALAR_PRIORITY, None
        elif (wrap := getattr(operand, "__array_wrap__", None)) is None:
            continue
        else:
            priority = getattr(operand, "__array_priority__", 0.0)
            priority = float(priority) if isinstance(priority, int | float | np.number) else 0.0
        if best is None or priority > best or (priority == best == 0 and wrap and not found):
            best, found = priority, wrap
    return found


def _call_wrapper(wrap: Any, result: np.ndarray, context: Any, scalar: bool) -> Any:
    try:
        return wrap(result, context, scalar)
    except TypeError:
        try:
            wrapped = wrap(result, context)
        except TypeError:
            wrapped = wrap(result)
    warn(
        "__array_wrap__ must accept context and return_scalar arguments (positionally) in the "
        "future. (Deprecated NumPy 2.0)",
        DeprecationWarning,
    )
    return wrapped


def _wrap(wrap: Any, result: Any, context: Any, unpacks: bool) -> Any:
    """If it `unpacks`, a 0-d result on the host becomes a scalar."""
    if type(result) is DeviceArray:
        return as_result(result)
    is_scalar = unpacks and result.ndim == 0
    if wrap is None:
        return result[()] if is_scalar else result
    return _call_wrapper(wrap, result, context, is_scalar)


def wrap_results(operator: "Operator", args: Args, keywords: Keywords, results: list[Any]) -> Any:
    """The arguments are as the caller passed them."""
    inputs, outputs = args[: operator.nin], outputs_of(operator.nin, operator.nout, args, keywords)
    shown = inputs + outputs if any(out is not None for out in outputs) else inputs
    shared = _wrapper(inputs) if keywords.get("subok", True) else None
    ufunc = operator._reference if isinstance(operator._reference, np.ufunc) else operator
    wrapped = []
    for number, (out, result) in enumerate(zip(outputs, results, strict=True)):
        wrap, unpacks = shared, out is None and keywords.get("out") is not ...
        if isinstance(out, np.ndarray):
            wrap, result = (None if type(out) is np.ndarray else out.__array_wrap__), out
        wrapped.append(_wrap(wrap, result, (ufunc, shown, number), unpacks))
    return wrapped[0] if operator.nout == 1 else tuple(wrapped)


def wrap_reduction(array: Any, out: Any, result: Any) -> Any:
    """`array` and `out` are as the caller passed them."""
    if isinstance(out, np.ndarray):
        return out
    wrap = None if type(result) is DeviceArray else _wrapper([array])
    return _wrap(wrap, result, None, out is None)

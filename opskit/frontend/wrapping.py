"""Gives results the type that NumPy would: scalars, subclasses and masked arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opskit.frontend.reports import warn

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


def wrap_results(
    ufunc: np.ufunc, given: Sequence[Any], results: Sequence[np.ndarray], subok: bool, scalars: bool
) -> Any:
    """`given` holds the caller's inputs and outputs. With `scalars`, 0-d results are unpacked."""
    inputs, outputs = given[: ufunc.nin], given[ufunc.nin :]
    shown = tuple(given if any(out is not None for out in outputs) else inputs)
    shared = _wrapper(inputs) if subok else None
    wrapped = []
    for number, (out, result) in enumerate(zip(outputs, results, strict=True)):
        wrap, scalar = shared, scalars and out is None and result.ndim == 0
        if out is not None:
            wrap, result = (None if type(out) is np.ndarray else out.__array_wrap__), out
        if wrap is None:
            wrapped.append(result[()] if scalar else result)
        else:
            wrapped.append(_call_wrapper(wrap, result, (ufunc, shown, number), scalar))
    return wrapped[0] if ufunc.nout == 1 else tuple(wrapped)


def wrap_reduction(array: Any, result: np.ndarray, scalars: bool) -> Any:
    """A fresh result of reducing `array`, as the caller passed it."""
    wrap, scalar = _wrapper([array]), scalars and result.ndim == 0
    if wrap is None:
        return result[()] if scalar else result
    return _call_wrapper(wrap, result, None, scalar)

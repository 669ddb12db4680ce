"""`outer` as a broadcast call, and the methods that must go in order, which NumPy serves."""

from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, as_operand, has_device_array
from opskit.backends.cuda.producers import NotOnGpuError
from opskit.frontend import policy
from opskit.frontend.arguments import Fallback, overrides, refuse_overrides
from opskit.runtime.options import current

METHODS = ("reduce", "outer", "accumulate", "reduceat", "at")
MOST_AXES = 64


def outer_operands(ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Two arrays on which the plain call is `outer`."""
    if len(args) != 2 or ufunc.nin != 2 or any(isinstance(x, np.matrix) for x in args):
        raise Fallback("outer takes a binary operator and two arrays, neither a matrix")
    out = keywords.get("out")
    refuse_overrides(*args, *(out if type(out) is tuple else (out,)), keywords.get("where"))
    first, second = (x if isinstance(x, np.ndarray) else as_operand(x) for x in args)
    if first.ndim + second.ndim > MOST_AXES:
        raise Fallback("the result has too many axes")
    shape = first.shape + (1,) * second.ndim
    if type(first) is DeviceArray:
        return first.rearranged(lambda view: view.reshape(shape)), second
    first = first.reshape(shape)
    if first.shape != shape:
        raise Fallback(f"{type(first).__name__} does not keep the shape that it is given")
    return first, second


def _divides_integers(method: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    operands = {"outer": args, "at": args[::2]}.get(method, args[:1] or [keywords.get("array")])
    if any(map(overrides, operands)):
        return False
    dtypes = [keywords["dtype"]] if keywords.get("dtype") else map(np.asarray, operands)
    return np.result_type(*dtypes).kind in "bium"


def in_order(ufunc: np.ufunc, method: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    name, serve = ufunc.__name__, getattr(ufunc, method)
    if has_device_array((*args, *keywords.values())):  # NumPy might copy it to the host
        raise NotOnGpuError(f"{name}.{method} has no GPU kernel: copy the array to the host first")
    strict = current.get().zero_division == "raise" and name in policy.INTEGER_DIVISIONS
    if not (strict and _divides_integers(method, args, keywords)):
        return serve(*args, **keywords)
    try:
        with np.errstate(divide="raise"):
            return serve(*args, **keywords)
    except FloatingPointError as error:
        if str(error).startswith("divide by zero"):
            raise ZeroDivisionError(f"integer division by zero in {name}.{method}") from None
        raise

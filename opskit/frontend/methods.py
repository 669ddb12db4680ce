"""`outer` as a broadcast call, and the methods that must go in order, which fall back to NumPy."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, as_operand, has_device_array
from opskit.backends.cuda.producers import NotOnGpuError
from opskit.frontend import policy
from opskit.frontend.arguments import Args, Fallback, Keywords, overrides, refuse_overrides
from opskit.frontend.fallback import call_on_host
from opskit.runtime.options import current

if TYPE_CHECKING:
    from opskit.frontend.operators import Operator

METHODS = ("reduce", "outer", "accumulate", "reduceat", "at")
MOST_AXES = 64


def outer_operands(operator: "Operator", args: Args, keywords: Keywords) -> Any:
    """Two arrays on which the plain call is `outer`."""
    if len(args) != 2 or operator.nin != 2 or any(isinstance(x, np.matrix) for x in args):
        raise Fallback("outer takes a binary operator and two arrays, neither a matrix")
    refuse_overrides(*args, keywords.get("out"), keywords.get("where"))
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


def _divides_integers(method: str, args: Args, keywords: Keywords) -> bool:
    operands = {"outer": args, "at": args[::2]}.get(method, args[:1] or [keywords.get("array")])
    if any(map(overrides, operands)):
        return False
    dtypes = [keywords["dtype"]] if keywords.get("dtype") else map(np.asarray, operands)
    return np.result_type(*dtypes).kind in "bium"


def method_of(operator: "Operator", method: str) -> Callable[..., Any]:
    """That of NumPy's or SciPy's ufunc."""
    ufunc = operator._reference
    if operator._record.special:
        ufunc = getattr(import_module("scipy.special"), operator.__name__)
    return getattr(ufunc, method)


def in_order(operator: "Operator", method: str, args: Args, keywords: Keywords) -> Any:
    name, function = operator.__name__, method_of(operator, method)
    if has_device_array((*args, *keywords.values())):  # NumPy might copy it to the host
        raise NotOnGpuError(f"{name}.{method} has no GPU kernel: copy the array to the host first")
    strict = current.get().zero_division == "raise" and policy.divides_integers(operator._record)
    if not (strict and _divides_integers(method, args, keywords)):
        return call_on_host(function, args, keywords)
    try:
        with np.errstate(divide="raise"):
            return call_on_host(function, args, keywords)
    except FloatingPointError as error:
        if str(error).startswith("divide by zero"):
            raise ZeroDivisionError(f"integer division by zero in {name}.{method}") from None
        raise

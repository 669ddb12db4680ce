"""The ufunc methods whose result depends on the order of evaluation. NumPy serves them."""

from typing import Any

import numpy as np

from opskit.frontend import policy
from opskit.frontend.arguments import overrides
from opskit.frontend.operands import holds_device_array
from opskit.frontend.options import current
from opskit.frontend.producers import NotOnGpuError


def _divides_integers(method: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    operands = {"outer": args, "at": args[::2]}.get(method, args[:1] or [keywords.get("array")])
    if any(map(overrides, operands)):
        return False
    dtypes = [keywords["dtype"]] if keywords.get("dtype") else map(np.asarray, operands)
    return np.result_type(*dtypes).kind in "bium"


def in_order(ufunc: np.ufunc, method: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    name, serve = ufunc.__name__, getattr(ufunc, method)
    if holds_device_array((*args, *keywords.values())):  # NumPy might copy it to the host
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

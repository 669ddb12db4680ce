"""Operators that NumPy has no ufunc for, by which `where`, `round` and `astype` reach a kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opskit.frontend.arguments import Dtypes, Fallback
from opskit.frontend.operators import Operator

BOOL, DOUBLE = np.dtype(bool), np.dtype("d")


def _operator(name: str, nin: int, loop: Callable[..., Dtypes]) -> Operator:
    """`loop` maps the operands' dtypes to the loop's."""

    def resolve(dtypes: Dtypes, casting: str) -> Dtypes:
        return tuple(dtype if dtype.isnative else dtype.newbyteorder() for dtype in loop(*dtypes))

    def decline(*args: object, **keywords: object) -> object:
        return NotImplemented  # the function then calls NumPy with what its own caller passed

    decline.__name__ = name
    return Operator(name, (nin, 1), resolve, decline)


def _choice_loop(condition: Any, x: Any, y: Any, out: None) -> Dtypes:
    common = np.result_type(*(kind() if isinstance(kind, type) else kind for kind in (x, y)))
    return BOOL, common, common, common


def _rounding_loop(x: np.dtype, first: type, second: type, out: np.dtype | None) -> Dtypes:
    """NumPy scales integers in float64, and takes each step after the first within `out`."""
    if x.kind not in "iufc":
        raise Fallback(f"there is no kernel for round on dtype {x}")
    wide = DOUBLE if x.kind in "iu" else x
    step = np.finfo(wide).dtype
    if out is None or x.kind == "c" or out.kind in "iu":
        return wide, step, step, x
    return wide, step, out, out


def _cast_loop(x: np.dtype, model: np.dtype, out: np.dtype | None) -> Dtypes:
    return x, model, model


CHOOSE = _operator("where", 3, _choice_loop)
ROUND_TO_PLACES = _operator("round_to_places", 3, _rounding_loop)
ROUND_TO_TENS = _operator("round_to_tens", 3, _rounding_loop)
CAST = _operator("astype", 2, _cast_loop)  # to the dtype of its second operand, a scalar

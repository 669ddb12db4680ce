"""Stand-ins for the ufuncs that NumPy lacks, so that `where`, `round` and `astype` can take an
operator's way to a kernel. Each states its loop's dtypes and nothing else.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opskit.frontend.arguments import Fallback
from opskit.frontend.operators import Operator

Loop = tuple[np.dtype, ...]
BOOL, DOUBLE = np.dtype(bool), np.dtype("d")


class Formula:
    """As much of a ufunc as an operator uses. `loop` maps the operands' dtypes to the loop's."""

    nout, ntypes, types, identity, signature = 1, 0, (), None, None
    _resolve_dtypes_and_context = _get_strided_loop = None

    def __init__(self, name: str, nin: int, loop: Callable[..., Loop]) -> None:
        self.__name__, self.nin, self.nargs, self._loop = name, nin, nin + 1, loop

    def resolve_dtypes(self, dtypes: tuple[Any, ...], casting: str) -> Loop:
        loop = self._loop(*dtypes)
        return tuple(dtype if dtype.isnative else dtype.newbyteorder() for dtype in loop)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return NotImplemented  # the function then calls NumPy with what its own caller passed


def _operator(name: str, nin: int, loop: Callable[..., Loop]) -> Operator:
    formula: Any = Formula(name, nin, loop)
    return Operator(formula)


def _choice_loop(condition: Any, x: Any, y: Any, out: None) -> Loop:
    common = np.result_type(*(kind() if isinstance(kind, type) else kind for kind in (x, y)))
    return BOOL, common, common, common


def _rounding_loop(x: np.dtype, first: type, second: type, out: np.dtype | None) -> Loop:
    """NumPy scales integers in float64, and takes each step after the first within `out`."""
    if x.kind not in "iufc":
        raise Fallback(f"there is no kernel for round on dtype {x}")
    wide = DOUBLE if x.kind in "iu" else x
    step = np.finfo(wide).dtype
    if out is None or x.kind == "c" or out.kind in "iu":
        return wide, step, step, x
    return wide, step, out, out


def _cast_loop(x: np.dtype, model: np.dtype, out: np.dtype | None) -> Loop:
    return x, model, model


CHOOSE = _operator("where", 3, _choice_loop)
ROUND_TO_PLACES = _operator("round_to_places", 3, _rounding_loop)
ROUND_TO_TENS = _operator("round_to_tens", 3, _rounding_loop)
CAST = _operator("astype", 2, _cast_loop)  # to the dtype of its second operand, a scalar

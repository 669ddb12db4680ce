"""Whether arrays are close or equal."""

import math
from typing import Any

import numpy as np

from opskit.compositions.common import DOUBLE, along, anywhere, cast, logical_or
from opskit.compositions.parameters import Array, Flag, Operand, Real, described
from opskit.frontend.arguments import WEAK, Fallback
from opskit.fusion.composition import composition, untraced
from opskit.fusion.forms import SCALAR_FORMS
from opskit.runtime.layouts import broadcast_shape

FIRST_PIECE, GROWTH = 2**12, 8  # elements, and from each piece to the next


@untraced
def _require_finite(*tolerances: Any) -> None:
    if not all(map(math.isfinite, tolerances)):
        raise Fallback("a tolerance is not finite")


@untraced
def _is_python_scalar(x: Any) -> bool:
    return type(x) in (bool, *WEAK)


def _close(a: Any, b: Any, settings: tuple[Any, Any, bool]) -> Any:
    rtol, atol, equal_nan = settings
    if _is_python_scalar(b):
        b = b if type(b) is complex else float(b)
    elif b.dtype.kind not in "fc":
        b = cast(b, DOUBLE)
    with np.errstate(invalid="ignore"):
        is_close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return is_close | (np.isnan(a) & np.isnan(b)) if equal_nan else is_close


@composition()
def isclose(a: Operand, b: Operand, rtol: Real, atol: Real, equal_nan: Flag) -> Any:
    _require_finite(rtol, atol)
    return _close(a, b, (rtol, atol, equal_nan))


@untraced
def _pieces(*operands: Any) -> list[tuple[Any, ...]]:
    """Ever longer slices of one axis, as a key for each operand, or None if it lacks it."""
    forms: list[Any] = [None if type(x) in SCALAR_FORMS else described(x) for x in operands]
    try:
        shape = broadcast_shape(*(x.shape for x in forms if x is not None))
    except ValueError as error:
        raise Fallback("the shapes do not fit") from error
    largest = max((x for x in forms if x is not None), key=lambda x: x.size)
    if not math.prod(shape) or not shape:
        raise Fallback("the arrays are empty, or have no axes")
    # Counted from the last. Of the long axes, the outermost in memory has the densest slices.
    back = max(
        range(1, largest.ndim + 1),
        key=lambda k: (min(largest.shape[-k], GROWTH**2), abs(largest.strides[-k])),
    )
    edges = [shape[-back]]
    while edges[-1] > 1 and edges[-1] * math.prod(shape) // shape[-back] > GROWTH * FIRST_PIECE:
        edges.append(-(-edges[-1] // GROWTH))
    has_axis = [x is not None and x.ndim >= back and x.shape[-back] > 1 for x in forms]
    return [
        tuple(
            along(x.ndim - back, start, stop) if has else None
            for x, has in zip(forms, has_axis, strict=True)
        )
        for start, stop in zip([0, *edges[:0:-1]], edges[::-1], strict=True)
    ]


def _holds_everywhere(test: Any, a: Any, b: Any, settings: Any) -> bool:
    """It stops after the first piece that fails."""
    for one, other in _pieces(a, b):
        holds = test(a[one] if one else a, b[other] if other else b, settings)
        fails = logical_or.reduce(~holds, None)
        del holds
        if anywhere(fails):
            return False
    return True


@composition()
def allclose(a: Operand, b: Operand, rtol: Real, atol: Real, equal_nan: Flag) -> bool:
    _require_finite(rtol, atol)
    return _holds_everywhere(_close, a, b, (rtol, atol, equal_nan))


def _equal(a: Any, b: Any, equal_nan: bool) -> Any:
    return (a == b) | ((a != a) & (b != b)) if equal_nan else a == b


@composition()
def array_equal(a1: Array, a2: Array, equal_nan: Flag) -> bool:
    return a1.shape == a2.shape and _holds_everywhere(_equal, a1, a2, equal_nan)

"""Whether arrays are close or equal."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opskit.compositions.common import DOUBLE, along, as_bool, cast, holds, known
from opskit.compositions.parameters import Array, Flag, Operand, Real, is_scalar
from opskit.compositions.registry import Composition, composition
from opskit.frontend.arguments import Args, Fallback, Keywords
from opskit.trace.operands import ARRAYS
from opskit.trace.recorder import Recorder
from opskit.trace.recording import ignoring
from opskit.trace.rules.elementwise import kind_of
from opskit.trace.rules.reductions import reduce_by
from opskit.trace.symbols import Scalar
from opskit.trace.table import NATIVE

FIRST_PIECE, GROWTH = 2**12, 8  # elements, and from each piece to the next


@composition()
def isclose(a: Operand, b: Operand, rtol: Real, atol: Real, equal_nan: Flag) -> Any:
    if not (holds(math.isfinite, rtol) and holds(math.isfinite, atol)):
        raise Fallback("a tolerance is not finite")
    if is_scalar(b) and (kind_of(b) is int or type(b) is bool):
        b = known(float, b)
    elif np.dtype(kind_of(b)).kind not in "fc":
        b = cast(b, DOUBLE)
    with ignoring("invalid"):
        is_close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return is_close | (np.isnan(a) & np.isnan(b)) if equal_nan else is_close


def _pieces(a: np.ndarray, b: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Ever longer slices of one axis. Of the long axes, the outermost has the densest slices."""
    axis = max(range(a.ndim), key=lambda k: (min(a.shape[k], GROWTH**2), abs(a.strides[k])))
    edges = [a.shape[axis]]
    while edges[-1] > 1 and edges[-1] * a.size // a.shape[axis] > GROWTH * FIRST_PIECE:
        edges.append(-(-edges[-1] // GROWTH))
    for start, stop in zip([0, *edges[:0:-1]], edges[::-1], strict=True):
        yield a[along(axis, start, stop)], b[along(axis, start, stop)]


class _Everywhere(Composition):
    """On its own, it stops after the first piece that fails."""

    def run(self, recorder: Recorder, args: Args, keywords: Keywords) -> Any:
        are_arrays = len(args) > 1 and ARRAYS.issuperset(map(type, args[:2]))
        if not are_arrays or args[0].shape != args[1].shape or args[0].size <= FIRST_PIECE:
            return super().run(recorder, args, keywords)
        for pair in _pieces(*args[:2]):
            found = super().run(recorder, (*pair, *args[2:]), keywords)
            if found is NATIVE and recorder.declined:
                return found
            if not (self.reference(*pair, *args[2:], **keywords) if found is NATIVE else found):
                return False
        return True


@_Everywhere
def allclose(a: Operand, b: Operand, rtol: Real, atol: Real, equal_nan: Flag) -> Scalar:
    return as_bool(reduce_by(np.logical_and, isclose.record(a, b, rtol, atol, equal_nan), None))


@_Everywhere
def array_equal(a1: Array, a2: Array, equal_nan: Flag) -> Scalar | bool:
    if a1.shape != a2.shape:
        return False
    are_equal = (a1 == a2) | ((a1 != a1) & (a2 != a2)) if equal_nan else a1 == a2
    return as_bool(reduce_by(np.logical_and, are_equal, None))

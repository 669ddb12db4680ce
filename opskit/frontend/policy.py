"""Which calls the `auto` engine leaves to NumPy. Deciding on a small one does not load Numba."""

import math
from collections.abc import Iterable

import numpy as np

SMALLEST_GAIN = 8192  # elements; below it not even the dearest operator repays a compilation
LEAST_WORK = 8_000  # nanoseconds of NumPy's that repay a launch
LEAST_WORK_IN_A_LOOP = 4_000  # and one from within a ufunc, which runs no Python
LEAST_WORK_IN_A_REDUCTION = 20_000  # which may take two launches
NANOSECONDS_PER_BYTE = 0.0125  # of an operator that only moves memory, within the cache
WORK_WITHIN_THE_CACHE = 800_000  # nanoseconds of that, for 64 MB
SHORT_ROW = 32  # elements; NumPy starts its loop anew for each row, or copies the rows
ROW_COST = 10.0  # nanoseconds for that start, in a reduction
LONG_ROW = 256  # elements, beside which it counts for little
HALF_COST = 3.0  # NumPy converts float16 in software

_TRANSCENDENTAL = """
    exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh
    arcsinh arccosh arctanh cbrt hypot power float_power logaddexp logaddexp2 erf erfc ndtr expit
"""
# The dtypes in which NumPy's bits are not opskit's. There, size must not decide who answers.
OWN_ANSWERS = {
    **dict.fromkeys(_TRANSCENDENTAL.split(), "efd"),
    **dict.fromkeys(["exp", "log"], "efdFD"),
    **dict.fromkeys(["multiply", "square", "absolute", "sign", "sqrt"], "FD"),
    "nextafter": "e",  # NumPy 2.4 steps from 0.0 to -0.0 wrongly
}
INTEGER_DIVISIONS = {"floor_divide", "fmod", "remainder", "divmod"}


def needs_kernel(name: str, dtype: np.dtype, zero_division: str) -> bool:
    """Whether NumPy would answer otherwise than opskit, for a loop that starts with `dtype`."""
    if zero_division == "raise" and name in INTEGER_DIVISIONS and dtype.kind in "ium":
        return True
    return dtype.char in OWN_ANSWERS.get(name, "")


def element_cost(stated: float | None, dtypes: Iterable[np.dtype]) -> float:
    """About what NumPy takes for an element, in ns, from the cost in a kernel's record."""
    return max(stated or 0, NANOSECONDS_PER_BYTE * sum(dtype.itemsize for dtype in dtypes))


def reduces_in_vectors(name: str, given: np.dtype, loop: np.dtype) -> bool:
    """Whether NumPy reduces a long row as fast as memory gives it."""
    is_serial = name.endswith("xor") if loop.kind == "b" else name == "multiply"
    is_cast = not np.can_cast(given, loop, "equiv")
    return not is_cast and loop.kind in "biuf" and loop.char != "e" and not is_serial


def reduction_cost(
    name: str, given: np.dtype, loop: np.dtype, masked: bool, row: float = math.inf
) -> float:
    """About what NumPy takes for a term of a reduction, in ns, with `row` terms in a row."""
    if masked or loop.char == "e":
        return HALF_COST + ROW_COST / row
    return element_cost(0.25 * (not reduces_in_vectors(name, given, loop)), [loop]) + ROW_COST / row

"""Decides whether a kernel would gain over NumPy, from what NumPy takes for a call."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
from numpy import ndarray

from opskit.backends.cpu.compilation import has_fma
from opskit.frontend.arguments import Args, Dtypes, Fallback, Keywords
from opskit.ir.graph import NoKernelError, code_of
from opskit.kernels.errors import ZERO_DIVISOR
from opskit.kernels.record import Record
from opskit.runtime.options import Options
from opskit.runtime.plan_cache import SCALARS, SETTINGS, size_class

if TYPE_CHECKING:
    from opskit.frontend.operators import Operator

SMALLEST_GAIN = 8192  # elements; below it no operator repays a compilation
TINY = 90  # two arrays of so many broadcast to fewer than that
MIN_WORK = 8_000  # nanoseconds of NumPy's that repay a launch
NANOSECONDS_PER_BYTE = 0.0125  # of a memory-bound operator, within the cache
WORK_WITHIN_THE_CACHE = 800_000  # nanoseconds of that, for 64 MB
SHORT_ROW = 32  # elements; NumPy starts its loop anew for each row, or copies the rows
ROW_COST = 10.0  # nanoseconds for that start, in a reduction
HALF_COST = 3.0  # NumPy converts float16 in software
_ALIASES = {code: code_of(np.dtype(code)) for code in "lL"}
_NO_ARRAYS = SCALARS | SETTINGS | {type(np.dtype(kind)) for kind in SCALARS}


class KernelCall(Protocol):
    plan: Any

    @property
    def fewest_threads(self) -> float: ...


Call = TypeVar("Call", bound=KernelCall)


def kernel_call(
    make: Callable[[], Call], dtypes: Dtypes, size: int, is_optional: bool, least: int = MIN_WORK
) -> Call:
    """The call that `make` plans, unless it has no kernel or would not gain.

    A call `is_optional` under engine="auto" if NumPy's answer is opskit's.
    """
    if is_optional and size < SMALLEST_GAIN:
        raise Fallback(f"{size} elements are too few to gain")
    try:
        for dtype in dtypes:
            code_of(dtype)
        call = make()
    except NoKernelError as error:
        raise Fallback(error) from None
    if is_optional:
        if size_class(size) * call.plan.cost < least:
            raise Fallback(f"{size} elements are too few to gain for so fast an operator")
        if call.fewest_threads == math.inf:
            raise Fallback("NumPy stops at the first element that settles the result")
        if not has_fma():
            raise Fallback("this processor has no FMA instruction, which the kernels are built on")
        if call.fewest_threads > call.plan.threads:
            raise Fallback("the call is memory-bound, and so few threads cannot gain")
    return call


def size_limits(record: Record) -> dict[str, float]:
    """By dtype code, the size below which `kernel_call` leaves an operator's calls to NumPy."""
    limits: dict[str, float] = {}
    for loop, kernel in record.kernels.items():
        if len(set(loop.partition("->")[0])) == 1 and loop[0] not in "emM":
            cost = element_cost(kernel.cost, map(np.dtype, loop.replace("->", "")))
            limits[loop[0]] = max(SMALLEST_GAIN, MIN_WORK / cost)
    limits |= {alias: limits[code] for alias, code in _ALIASES.items() if code in limits}
    return limits | dict.fromkeys(record.own_bits, 0)


def is_small(
    args: Args, keywords: Keywords, options: Options, limits: Mapping[str, float], own_bits: str
) -> bool:
    """A test for the commonest calls that are too small to gain, quicker than making their key."""
    if "d" in own_bits or options.engine != "auto" or options.zero_division != "numpy":
        return False
    shape, has_tiny = None, False
    for x in (*args, *keywords.values()) if keywords else args:
        if type(x) is not ndarray:
            if type(x) not in _NO_ARRAYS or (own_bits and type(x) not in (int, float)):
                return False
        elif (size := x.size) <= TINY and not own_bits:
            has_tiny = True
        elif size >= limits.get(x.dtype.char, SMALLEST_GAIN):
            return False
        elif shape is None:
            shape = x.shape
        elif x.shape != shape:  # which may broadcast to many elements
            return False
    return shape is None or not has_tiny


def divides_integers(record: Record) -> bool:
    return any(kernel.raises & ZERO_DIVISOR for kernel in record.kernels.values())


def needs_kernel(operator: "Operator", loop: Dtypes, options: Options) -> bool:
    """Whether NumPy would answer otherwise than opskit. Size must then not decide who answers."""
    if options.zero_division == "raise" and loop[0].kind in "ium":
        return divides_integers(operator._record)
    return loop[0].char in operator._own_bits


def fits_the_cache(plan: Any) -> bool:
    return bool(size_class(plan.size) * plan.cost < WORK_WITHIN_THE_CACHE)


def element_cost(stated: float | None, dtypes: Iterable[np.dtype]) -> float:
    """About what NumPy takes for an element, in ns, from the cost in a kernel's record."""
    return max(stated or 0, NANOSECONDS_PER_BYTE * sum(dtype.itemsize for dtype in dtypes))


def reduces_in_simd(name: str, given: np.dtype, loop: np.dtype) -> bool:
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
    return element_cost(0.25 * (not reduces_in_simd(name, given, loop)), [loop]) + ROW_COST / row

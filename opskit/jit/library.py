"""What a body's functions of `math`, `cmath`, NumPy and Python mean, in terms of operators.

Those with no operator of their own are written here as a user might, and translated with the body.
"""

import cmath
import math
import operator
import sys
from typing import Any

import numpy as np

from opskit import special
from opskit.frontend import functions
from opskit.frontend.operators import Operator, operator_of
from opskit.jit.sequences import Range
from opskit.kernels.primitives import Function, Number

_SAME_NAMES = "cbrt copysign cos cosh degrees exp exp2 expm1 fabs fmod frexp gcd isfinite isinf "
_SAME_NAMES += "isnan lcm ldexp log10 log1p log2 modf nextafter radians sin sinh sqrt tan tanh"
_NAMES = {name: name for name in _SAME_NAMES.split()}
_NAMES |= {f"a{x}": f"arc{x}" for x in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")}
OPERATORS: dict[Any, Operator] = {
    getattr(module, name): operator_of(getattr(np, numpys))
    for module in (math, cmath)
    for name, numpys in _NAMES.items()
    if hasattr(module, name)
}
OPERATORS |= {getattr(math, x): getattr(special, x) for x in special.__all__ if hasattr(math, x)}


def from_scipy(function: Any) -> Any:
    """opskit's operator for a ufunc of `scipy.special`. Any other object is returned as it is."""
    name = function.__name__ if type(function) is np.ufunc else ""
    is_scipys = name and function is getattr(sys.modules.get("scipy.special"), name, None)
    return getattr(special, name, function) if is_scipys else function


def integer_power(x: Number, n: Number) -> Number:
    """For a Python int that is no constant. LLVM folds it for the counter of an unrolled loop."""
    power = x**0
    if isinstance(x, complex):  # which has no kernel for a power
        rest = abs(n)
        while rest:
            power, rest = power * x if rest & 1 else power, rest >> 1
            x = x * x if rest else x
        return power if n >= 0 else x**0 / power
    if not 0 <= n < 16:
        return np.power(x, n)
    for bit in (8, 4, 2, 1):
        power = power * power * (x if n & bit else x**0)
    return power


def in_range(start: Number, step: Number, length: Number, x: Number) -> Number:
    last = start + (length - 1) * step
    if not (length and min(start, last) <= x <= max(start, last)):
        return False
    return np.int64(x) == x and (np.int64(x) - start) % step == 0


def stepped_range(start: Number, stop: Number, step: Number) -> Range:
    if step == 0:
        raise ValueError("range() arg 3 must not be zero")
    if step == 1:
        return Range(start, step, max(stop - start, 0))
    return Range(start, step, max(-((start - stop) // step), 0))


def _enumerate(iterable: Any, start: Number = 0) -> Any:
    return zip(range(start, start + len(iterable)), iterable)  # noqa: B905


def _sum(iterable: Any, start: Number = 0) -> Number:
    for item in iterable:
        start = start + item
    return start


def _contains(sequence: Any, x: Number) -> Number:
    found = False
    for item in sequence:
        found = found | (item == x)
    return found


def _round_to_places(a: Number, decimals: Number = 0) -> Number:
    if isinstance(a, int):
        if not -19 < decimals < 0:
            return a if decimals >= 0 else a * 0
        unit = 10**-decimals
        units, rest = divmod(a, unit)
        return (units + (rest + (units & 1) > unit // 2)) * unit  # a tie goes to the even one
    scale = 10.0 ** abs(decimals)
    return np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale


def _round(number: Number, ndigits: Number = None) -> Number:
    return int(_round_to_places(number)) if ndigits is None else _round_to_places(number, ndigits)


def _log(x: Number, base: Number = None) -> Number:
    return np.log(x) if base is None else np.log(x) / np.log(base)


def _hypot(x: Number, *others: Number) -> Number:
    length = np.fabs(x)
    for other in others:
        length = np.hypot(length, other)
    return length


def _sinc(x: Number) -> Number:
    return 1.0 if x == 0 else np.sin(np.pi * x) / (np.pi * x)


def _clip(a: Number, a_min: Number, a_max: Number) -> Number:
    a = a if a_min is None else np.maximum(a, a_min)
    return a if a_max is None else np.minimum(a, a_max)


def _isclose(a: Number, b: Number, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Number:
    if math.isinf(a) or math.isinf(b):
        return a == b
    return abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol)


def _phase(z: Number) -> Number:
    return np.arctan2(z.imag, z.real)


def _where(condition: Number, x: Number, y: Number) -> Number:
    return x if condition else y


EQUIVALENTS: dict[Any, Function] = {
    enumerate: _enumerate,
    sum: _sum,
    operator.contains: _contains,
    round: _round,
    math.floor: lambda x: int(np.floor(x)),
    math.ceil: lambda x: int(np.ceil(x)),
    math.trunc: lambda x: int(x),
    math.pow: lambda x, y: (x * 1.0) ** y,
    math.log: _log,
    math.hypot: _hypot,
    math.isclose: _isclose,
    cmath.log: lambda z, base=None: _log(complex(z), base),
    cmath.phase: _phase,
    cmath.polar: lambda z: (abs(z), _phase(z)),
    cmath.rect: lambda r, phi: complex(r * np.cos(phi), r * np.sin(phi)),
    np.angle: _phase,
    np.real: lambda z: z.real,
    np.imag: lambda z: z.imag,
    np.sinc: _sinc,
}
EQUIVALENTS |= dict.fromkeys((np.where, functions.where), _where)
EQUIVALENTS |= dict.fromkeys((np.clip, functions.clip), _clip)
EQUIVALENTS |= dict.fromkeys((np.round, np.around, functions.round), _round_to_places)

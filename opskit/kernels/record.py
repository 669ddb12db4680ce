"""The record of a kernel. Tests, benchmark rows and the docs' tables derive from it."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from opskit import kernels
from opskit.kernels.primitives import Function, inlined

# One code for each dtype. The last two are carried as int64, and float16 as uint16.
SIGNED, UNSIGNED, FLOATS, COMPLEXES, TIMES = "bhiq", "BHIQ", "efd", "FD", "mM"
INTEGERS = SIGNED + UNSIGNED
NUMBERS = "?" + INTEGERS + FLOATS + COMPLEXES


@dataclass(frozen=True, eq=False)
class Kernel:
    """One operator on some of its loops.

    `function` takes the operands and returns the results, in exactly the loop's types. It has no
    branch, so that it vectorises. Where `holds(*operands)` is false, `repair(*operands)` gives the
    results instead. `faults` and `underflow` take the operands and then the results; the first
    returns fault bits and the second a bool.
    """

    name: str
    loops: tuple[str, ...]
    function: Function
    precondition: Function | None = None
    slow_path: Function | None = None
    errors: Function | None = None
    underflow: Function | None = None
    # A cheaper form for a tile's first try. It also returns whether that is right and faultless.
    attempt: Function | None = None
    # May fault although its float results are all finite, so that they cannot be used as a screen.
    finite_errors: bool = False
    # The error bound of an inexact kernel. An exact one has NumPy's bits.
    ulp: float | None = None
    # About what NumPy takes for an element, in ns. None means that memory bounds it.
    cost: float | None = None
    # Takes float16 as its bits. Otherwise it is widened to float32, and the result rounded back.
    raw_halves: bool = False
    # `function` takes a zero of the result's type after the operands.
    takes_model: bool = False
    # An interval of ordinary inputs for each operand, for benchmarks and accuracy sweeps.
    domain: tuple[tuple[float, float], ...] = ()
    # Values of a scalar last operand, each with the unary operator that NumPy then runs instead.
    shortcuts: Mapping[float, str] = field(default_factory=dict)


_registry: dict[str, dict[str, Kernel]] = {}


def loops(pattern: str, codes: str) -> tuple[str, ...]:
    """`pattern` with `x` standing for each code in turn: `loops("xx->?", "fd")`."""
    return tuple(pattern.replace("x", code) for code in codes)


def kernel(name: str, its_loops: tuple[str, ...], **facts: Any) -> Callable[[Function], Function]:
    """Register a scalar function as operator `name`. Stack it to serve several records."""

    def register(function: Function) -> Function:
        record = Kernel(name, its_loops, inlined(function), **facts)
        _registry.setdefault(name, {}).update(dict.fromkeys(its_loops, record))
        return function

    return register


@cache
def catalogue() -> Mapping[str, Mapping[str, Kernel]]:
    """Every kernel, by operator name and then by loop."""
    for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}."):
        importlib.import_module(module.name)
    return _registry

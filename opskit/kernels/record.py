"""One record for each operator: its kernels, and every other fact about it.

The front end, fusion, `accelerate`, the tests, the benchmarks and the docs' tables all read these.
The decorators only take notes, so reading a record does not import Numba.
"""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from opskit import kernels
from opskit.kernels.primitives import Function, inlined

# NumPy's type characters, one for each dtype. Kernels carry times as int64, and float16 as uint16.
SIGNED, UNSIGNED, FLOATS, COMPLEXES, TIMES = "bhiq", "BHIQ", "efd", "FD", "mM"
INTEGERS = SIGNED + UNSIGNED
NUMBERS = "?" + INTEGERS + FLOATS + COMPLEXES

Decorator = Callable[[Function], Function]


@dataclass(frozen=True, eq=False)
class Kernel:
    """An operator's scalar function for some of its loops.

    `function` is the fast path. It takes the operands and returns the results, in exactly the
    loop's types, and has no branch, so that it compiles to SIMD instructions.
    """

    name: str
    loops: tuple[str, ...]
    function: Function
    # Where `precondition(*operands)` is false, `slow_path(*operands)` gives the results instead.
    precondition: Function | None = None
    slow_path: Function | None = None
    # The rules for floating-point exceptions, which take the operands and then the results.
    # `errors` returns error flags. `underflow` returns a bool, and runs only if np.errstate asks.
    errors: Function | None = None
    underflow: Function | None = None
    # Those of its error flags that become a Python exception whatever np.errstate says.
    raises: int = 0
    # A faster form that the CPU tries first. It returns the result, and a bool that is true if
    # that result is right and raises no floating-point exception.
    attempt: Function | None = None
    # An `attempt` that leaves out work which few elements need, and fails for those.
    cheap_attempt: Function | None = None
    # Makes it a rejection method: `function` takes the number of a try before the operands, and
    # returns the result and whether it is accepted. The last try's result stands in any case.
    tries: int = 0
    # Its steps form so long a chain that even a graph of many others gains by interleaving.
    long_chain: bool = False
    # May flag an error although its float results are finite, so no finiteness check can skip it.
    finite_errors: bool = False
    # The error bound of an inexact kernel, in ULP. An exact one has NumPy's bits.
    ulp: float | None = None
    # An exact kernel that follows IEEE 754 where NumPy has a bug.
    corrects_numpy: bool = False
    # About what NumPy takes for an element, in ns. None means that it is memory-bound.
    cost: float | None = None
    # Takes float16 as its bits. Otherwise it is widened to float32, and the result rounded back.
    raw_halves: bool = False
    # `function` takes a zero of the result's type after the operands.
    takes_model: bool = False
    # An interval of ordinary inputs for each operand, for benchmarks and accuracy sweeps.
    domain: tuple[tuple[float, float], ...] = ()
    # Values of a scalar last operand, each with the unary operator that then runs instead.
    shortcuts: Mapping[float, str] = field(default_factory=dict)
    # NumPy's loop is as fast as the kernel whenever its last operand is a scalar.
    numpy_hoists_scalar: bool = False

    # The rest is for the kernels that `vectorize` makes.
    # Both paths also take whether the element is needed and whether to detect underflow, and also
    # return the error flags and the precondition. `errors` and `underflow` are never called.
    returns_flags: bool = False
    # It loops, or calls other code. So it is no SIMD code, and must not be given wrong operands.
    is_scalar: bool = False
    # Computes a tile on the CPU, in SIMD code after all, and detects no underflow. It takes
    # a count, and the addresses of whether each is needed, the operands, the results and the flags.
    lockstep: Function | None = None
    # Why it cannot run on the GPU.
    host_only: str = ""

    @property
    def has_own_bits(self) -> bool:
        """Whether NumPy may answer otherwise, so that no call of any size may fall back to it."""
        return self.ulp is not None or self.corrects_numpy


@dataclass(frozen=True, eq=False)
class Record:
    """An operator. `kernel` adds to its kernels, and `describe` sets the other fields."""

    name: str
    kernels: dict[str, Kernel] = field(default_factory=dict)  # by loop, such as "dd->d"
    # Gives a dtype's neutral element, `e` with `op(x, e) == x`. Stating it lets `reduce` reorder
    # its terms. It is not NumPy's `identity`: only -0.0 leaves every sum as it is.
    neutral: Callable[[np.dtype], complex] | None = None
    # A docstring puts the operator in `opskit.special`, as SciPy's ufunc of the same name.
    special: str = ""
    # Dtypes in which `accelerate` uses the kernel although its stated cost is low.
    accelerated: str = ""
    # Scalars, by type and value, for which ndarray's Python operator calls another ufunc.
    operator_shortcuts: Mapping[tuple[type, float], str] = field(default_factory=dict)

    # Only a user's operator has these. From a call's dtypes, `variant` names the record with its
    # kernel. Its `neutral` only fills the places of missing terms, which are never combined.
    variant: Callable[[Sequence[Any]], str] | None = None
    identity: complex | None = None
    exceptions: list[Any] = field(default_factory=list)  # one for each of `errors.RAISED`

    # The rest is for the tests of a transcendental function.
    # The true value, as `reference(mpmath, x)`. Without one, it is NumPy's or SciPy's long double.
    reference: Function | None = None
    # Inputs to sample closely, such as where the formula changes or cancels.
    hard_points: tuple[float, ...] = ()
    # Pins the results of each loop. `python -m tests.support.digests NAME` prints this mapping.
    digests: Mapping[str, str] = field(default_factory=dict)

    def dtypes_where(self, test: Callable[[Kernel], object]) -> str:
        """The codes of the first operand, for the kernels that pass `test`."""
        return "".join({loop[0]: None for loop, kernel in self.kernels.items() if test(kernel)})

    @property
    def own_bits(self) -> str:
        """The dtypes in which NumPy may answer otherwise."""
        if self.variant:
            return np.typecodes["All"]
        return self.dtypes_where(lambda kernel: kernel.has_own_bits)

    @property
    def is_transcendental(self) -> bool:
        """Whether it is inexact for real floats, as `exp` is. That includes `cbrt` and `hypot`.

        A shortcut, such as `cube`, is no function of its own and has no `domain`.
        """
        return not set(FLOATS).isdisjoint(self.dtypes_where(lambda x: x.ulp and x.domain))


_records: dict[str, Record] = {}
# Those that `vectorize` makes, while their operators live. A user's operator is "name#1", since any
# two may share a name.
private_records: WeakValueDictionary[str, Record] = WeakValueDictionary()


def loops(pattern: str, codes: str) -> tuple[str, ...]:
    """`pattern` with `x` standing for each code in turn: `loops("xx->?", "fd")`."""
    return tuple(pattern.replace("x", code) for code in codes)


def kernel(name: str, its_loops: tuple[str, ...], **facts: Any) -> Decorator:
    """Make a scalar function a kernel of operator `name`. Stack it for several operators."""

    def register(function: Function) -> Function:
        by_loop = dict.fromkeys(its_loops, Kernel(name, its_loops, inlined(function), **facts))
        _records.setdefault(name, Record(name)).kernels.update(by_loop)
        return function

    return register


def describe(name: str, **facts: Any) -> Decorator:
    """State facts of operator `name` as a whole, above one of its kernels."""
    _records[name] = replace(_records.get(name, Record(name)), **facts)
    return lambda function: function


@cache
def catalogue() -> Mapping[str, Record]:
    """Every operator's record, by name."""
    for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}."):
        importlib.import_module(module.name)
    return _records


def record_of(name: str) -> Record:
    """An operator with no kernel has an empty one."""
    return catalogue().get(name) or private_records.get(name) or Record(name)

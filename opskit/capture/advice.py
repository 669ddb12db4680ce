"""What `explain` tells a user about a piece of work: who ran it, why, and what might help."""

import operator
import sys
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from opskit.capture.capture import Method
from opskit.capture.helpers import is_library_file
from opskit.frontend.arguments import Args
from opskit.frontend.explain import explain
from opskit.frontend.operators import Operator, operator_of
from opskit.frontend.policy import SMALLEST_GAIN
from opskit.trace.operands import invoke, real
from opskit.trace.table import Rule


class Verdict(NamedTuple):
    runner: str
    reason: str
    remedy: str = ""


_BATCH = "use larger batches, or write the steps for one element with opskit.vectorize"
_SMALL = f"the arrays are too small to gain, with fewer than {SMALLEST_GAIN:,} elements"
FUSED = Verdict("a kernel", "fused")
ALONE = Verdict("a kernel", "this call has a kernel of its own, which no other step shares")
ROUNDED = Verdict(
    "a kernel", "too small to fuse, but it must give the bits of a large call", _BATCH
)
SMALL = Verdict("NumPy", _SMALL, _BATCH)
NO_KERNEL = Verdict("NumPy", "a kernel would gain nothing here")
ERRATIC = Verdict("NumPy", "this line kept needing new kernels", "use np.where for its branches")
PLAIN_LOOP = Verdict("Python", "this loop has no large arrays, so it runs as written", _BATCH)
PYTHON = Verdict("Python or a library", "plain code, or an object's own indexing or attribute")

# By some words of a graph break's cause.
_REMEDIES = {
    "one element of": "keep an axis, as in y[:1] for y[0]",
    "reduction is needed": "test it less often, or choose with np.where",
    "is stored outside": "keep it in a local variable until the end, or write in place",
    "handler": "keep the try statement outside the fused function",
    "of type MaskedArray": "use a plain array, with NaN or np.where for its mask",
    "no kernel for dtype": "convert to a dtype of plain numbers first",
    "scatter": "write through a slice or a mask if you can",
}
_NAMES = {"numpy": "NumPy", "scipy": "SciPy", "dask": "Dask", "torch": "PyTorch"}


def remedy_for(cause: str) -> str:
    return next((remedy for words, remedy in _REMEDIES.items() if words in cause), "")


def _library(module: str) -> str:
    """The user's own code and the standard library are both just Python."""
    package = module.partition(".")[0]
    is_installed = is_library_file(getattr(sys.modules.get(package), "__file__", None) or "")
    is_python = package in sys.stdlib_module_names or not is_installed
    return "Python" if is_python else _NAMES.get(package, package)


def of_operation(cause: str, operands: Iterable[Any]) -> Verdict:
    """An operation that was not fused is run by the library of its operands."""
    libraries = {_library(str(type(real(x)).__module__)) for x in operands}
    other = min(libraries - {"NumPy", "Python", "opskit"}, default="")
    if not other and ("runs other code" in cause or "is stored" in cause):
        return PYTHON
    if other and "the real object" in cause:
        return Verdict(other, f"of {other}'s operations, only arithmetic on large arrays fuses")
    return Verdict(other or min(libraries & {"NumPy"}, default="Python"), cause, remedy_for(cause))


def of_own_call(rule: Rule, args: Args, names: tuple[str, ...], is_large: bool) -> Verdict:
    """opskit's counterpart of a function was called, and may have left the work to NumPy."""
    own: Any = rule.own
    if rule.function in (operator.pow, operator.ipow):
        own, exponent = operator_of(np.power), real(args[1])
        shortcuts = own._record.operator_shortcuts  # NumPy's, as for `x ** 2`
        if type(exponent) in (int, float) and (type(exponent), exponent) in shortcuts:
            return NO_KERNEL if is_large else SMALL
    is_operators = isinstance(getattr(own, "__self__", None), Operator)
    if is_operators or type(own) not in (FunctionType, MethodType, partial):
        said = invoke(partial(explain, own), [*map(real, args)], names)
        if said.engine == "numpy":
            return Verdict("NumPy", said.reason, remedy_for(said.reason)) if is_large else SMALL
    return ALONE if is_large else ROUNDED


def _is_users(function: Any) -> bool:
    return type(function) is FunctionType and not is_library_file(function.__code__.co_filename)


def of_call(function: Any, cause: str, operands: Iterable[Any]) -> Verdict:
    """A call of other code than the fused function's own."""
    if type(function) is Method:
        return of_operation(cause, [function.owner])
    owner = getattr(function, "__self__", None)
    is_method = owner is not None and not isinstance(owner, ModuleType | type)
    module = getattr(type(owner) if is_method else function, "__module__", None)
    module = str(module or type(function).__module__)
    runner, name, remedy = _library(module), cause.removesuffix(" is not fused"), ""
    if module.startswith("numpy.random"):
        remedy = "swap in opskit.random, whose draws fuse; it gives other numbers for a seed"
    elif runner == "opskit":
        return Verdict(runner, f"{name} runs by itself; give it to explain to learn how")
    elif runner == "NumPy" and not is_method and name in sys.modules["opskit"].__all__:
        remedy = f"swap in opskit.{name}"
    elif runner != "Python" and any(type(x) in (FunctionType, MethodType) for x in operands):
        remedy = "if it calls a function of yours, decorate that with opskit.fuse"
    elif _is_users(getattr(function, "__func__", function)):
        cause = f"{name} runs as written: it has no large arrays, or is not code that can be fused"
    return Verdict(runner, cause, remedy)

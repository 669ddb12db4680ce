"""`opskit.vectorize`, and the pickles of its operators."""

import functools
import uuid
from types import FunctionType
from typing import Any

import numpy as np

from opskit.frontend.operators import Operator
from opskit.frontend.pickling import by_value, named
from opskit.internals.numba_frontend import read_signature
from opskit.internals.numba_internals import types
from opskit.ir.builder import loop_of
from opskit.jit.calls import dtype_named
from opskit.jit.definition import Definition
from opskit.jit.promotion import is_number
from opskit.jit.reference import Reference
from opskit.kernels.primitives import Function

# So that a worker which is sent an operator with every task translates it once.
_by_token: dict[str, Operator] = {}


def _loop(signature: Any) -> str:
    if isinstance(signature, str) and "->" in signature:
        sides = [list(map(np.dtype, side)) for side in signature.split("->")]
    else:
        operands, result = read_signature(signature)
        if result is None:
            raise TypeError(f"the signature {signature!r} has no result type")
        results = result if isinstance(result, types.BaseTuple) else [result]
        sides = [list(map(dtype_named, side)) for side in (operands, results)]  # type: ignore[arg-type]
    if not all(side and all(x is not None and x.kind in "biufc" for x in side) for side in sides):
        raise TypeError(f"the signature {signature!r} must take and return numbers")
    return loop_of(*sides)


def _operator(function: Function, loops: tuple[str, ...], identity: Any, token: str) -> Operator:
    op = _by_token[token] = Reference(Definition(function, loops, identity)).operator
    vars(op)["_by_value"] = copy = by_value(function)

    def pickled() -> Any:
        """By name if the decorator took the function's name, as the function then cannot be."""
        if named(op.__module__, op.__qualname__) is not op:
            return restore, (function, loops, identity, token)
        # A worker may have another `__main__`.
        return (
            (restore, (copy, loops, identity, token))
            if op.__module__ == "__main__"
            else op.__qualname__
        )

    op._pickled = pickled
    return op


def restore(function: Function, loops: tuple[str, ...], identity: Any, token: str) -> Operator:
    """Pickles name this function and hold its arguments, so both must stay as they are."""
    name = function.__qualname__.removesuffix("._by_value")
    found = named(function.__module__, name)
    if getattr(found, "_by_value", None) is function:
        return found
    return _by_token.get(token) or _operator(function, loops, identity, token)


def vectorize(
    ftylist_or_function: Any = (),
    *,
    identity: Any = None,
    target: str = "cpu",
    nopython: bool = True,
    cache: bool = True,
    fastmath: Any = False,
) -> Any:
    """Make an operator like `opskit.add` of a scalar function, as `numba.vectorize` makes a ufunc.

    In the function, `math.exp`, `np.exp` and their kin mean opskit's kernels.

    Parameters
    ----------
    ftylist_or_function
        The function, or signatures such as `["float64(float64, int64)"]` to get a decorator.
        Without signatures, the operands keep their dtypes and the result's is inferred.
    identity
        The result of an empty `reduce`, or "reorderable". Either lets `reduce` run in parallel.
    target, nopython, cache, fastmath
        Numba's, which change nothing here.
    """
    given = ftylist_or_function
    if not is_number(identity) and identity not in (None, "reorderable"):
        raise ValueError(f"identity must be a number, 'reorderable' or None, not {identity!r}")
    if not isinstance(given, str | list | tuple | None) and not hasattr(given, "return_type"):
        return _decorate((), identity, given)
    loops = tuple(map(_loop, given or () if isinstance(given, list | tuple | None) else [given]))
    if len({(len(loop), loop.index("->")) for loop in loops}) > 1:
        raise TypeError("the signatures differ in their numbers of operands or results")
    return functools.partial(_decorate, loops, identity)


def _decorate(loops: tuple[str, ...], identity: Any, given: Any) -> Operator:
    function = getattr(given, "py_func", given)  # which `numba.njit` may have had first
    if type(function) is not FunctionType:
        raise TypeError(f"vectorize takes a Python function or a list of signatures, not {given!r}")
    if not (loops or function.__code__.co_argcount):
        raise TypeError(f"{function.__name__} must have a positional parameter for each operand")
    op = _operator(function, loops, identity, uuid.uuid4().hex)
    op._reference.definition.compile_signatures()  # type: ignore[attr-defined]
    return op

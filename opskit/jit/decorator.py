"""`opskit.vectorize`, and the pickles of its operators."""

import functools
import uuid
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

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
_by_token: WeakValueDictionary[str, Operator] = WeakValueDictionary()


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


def _operator(
    function: Function, loops: tuple[str, ...], identity: Any, token: str, reorderable: bool
) -> Operator:
    nin = loops[0].index("->") if loops else function.__code__.co_argcount
    start, reorders = (None, True) if isinstance(identity, str) else (identity, reorderable)
    op = _by_token[token] = Reference(Definition(function, loops, start, reorders, nin)).operator
    settings = loops, identity, token, reorderable
    vars(op)["_by_value"] = copy = by_value(function)

    def pickled() -> Any:
        """By name if the decorator took the function's name, as the function then cannot be."""
        if named(op.__module__, op.__qualname__) is not op:
            return restore, (function, *settings)
        # A worker may have another `__main__`.
        return (restore, (copy, *settings)) if op.__module__ == "__main__" else op.__qualname__

    op._pickled = pickled
    return op


def restore(
    function: Function, loops: tuple[str, ...], identity: Any, token: str, reorderable: bool = False
) -> Operator:
    """Pickles name this function and hold its arguments, so a new one needs a default."""
    name = function.__qualname__.removesuffix("._by_value")
    found = named(function.__module__, name)
    if getattr(found, "_by_value", None) is function:
        return found
    return _by_token.get(token) or _operator(function, loops, identity, token, reorderable)


def vectorize(
    ftylist_or_function: Any = (),
    *,
    identity: Any = None,
    reorderable: bool = False,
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
        Without signatures, the result's dtype is inferred for each call.
    identity
        The value that `reduce` starts from. "reorderable" is Numba's word for `reorderable=True`.
    reorderable
        Whether `reduce` may take its terms in any order, and so run on every core and the GPU.
    target, nopython, cache, fastmath
        Numba's, which change nothing here.
    """
    given = ftylist_or_function
    if not is_number(identity) and identity not in (None, "reorderable"):
        raise ValueError(f"identity must be a number, 'reorderable' or None, not {identity!r}")
    if not isinstance(reorderable, bool | np.bool):
        raise TypeError(f"reorderable must be a bool, not {reorderable!r}")
    if not isinstance(given, str | list | tuple | None) and not hasattr(given, "return_type"):
        return _decorate((), identity, reorderable, given)
    loops = tuple(map(_loop, given or () if isinstance(given, list | tuple | None) else [given]))
    if len({(len(loop), loop.index("->")) for loop in loops}) > 1:
        raise TypeError("the signatures differ in their numbers of operands or results")
    return functools.partial(_decorate, loops, identity, reorderable)


def _decorate(loops: tuple[str, ...], identity: Any, reorderable: bool, given: Any) -> Operator:
    function = getattr(given, "py_func", given)  # which `numba.njit` may have had first
    if type(function) is not FunctionType:
        raise TypeError(f"vectorize takes a Python function or a list of signatures, not {given!r}")
    if not (loops or function.__code__.co_argcount):
        raise TypeError(f"{function.__name__} must have a positional parameter for each operand")
    op = _operator(function, loops, identity, uuid.uuid4().hex, reorderable)
    op._reference.definition.compile_signatures()  # type: ignore[attr-defined]
    return op

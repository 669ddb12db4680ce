"""From a function and the dtypes of its operands to typed blocks, or to a short TypeError."""

import linecache
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from opskit.frontend.arguments import Dtypes
from opskit.internals.numba_frontend import numba_ir
from opskit.internals.numba_internals import compiler_lock
from opskit.ir.builder import DOUBLE, INT64
from opskit.jit.foreign import where
from opskit.jit.interpreter import DeadEnd, Interpreter
from opskit.jit.program import Region, Scalar, Unsupported
from opskit.kernels.primitives import Function


class Body(NamedTuple):
    region: Region
    results: tuple[Scalar, ...]
    exceptions: list[Any]  # the operator's earlier ones, and then its own
    is_pure: bool  # none of it is left to Numba


def translate(
    function: Function,
    operands: Sequence[Scalar],
    outputs: Dtypes | None = None,
    widens: bool = False,
    exceptions: Sequence[Any] = (),
) -> Body:
    """A function that cannot be translated is left to Numba, and the translation starts again."""
    foreign: dict[Function, Unsupported] = {}
    start = numba_ir.Loc(function.__code__.co_filename, function.__code__.co_firstlineno)
    while True:
        machine = Interpreter(list(exceptions), foreign, start)
        try:
            with compiler_lock():
                result = machine.inline(function, tuple(operands), {}, widens)
            results = machine.as_results(result, outputs)
        except DeadEnd:
            raise _refusal(function, operands, "it never returns", start) from None
        except Unsupported as error:
            if error.function and error.function not in foreign:
                foreign[error.function] = error
                continue
            # Numba knows best why it refuses, provided that it names a line.
            why = next((x for x in (error, *foreign.values()) if x.place), error)
            raise _refusal(function, operands, why, why.place or machine.last_return) from None
        variables = tuple(Scalar(x.dtype) for x in results)
        machine.block.assign(variables, results)
        return Body(machine.region, variables, machine.exceptions, machine.is_pure)


def probe(function: Function, nin: int) -> Body | None:
    """Before any call has given the operands' dtypes. Nearly every body takes integers."""
    for dtype in (INT64, DOUBLE):
        with suppress(TypeError):
            return translate(function, [Scalar(dtype) for _ in range(nin)])
    return None


def _refusal(function: Function, operands: Sequence[Scalar], why: object, place: Any) -> TypeError:
    dtypes = ", ".join(x.dtype.name for x in operands)
    text = linecache.getline(place.filename, place.line).strip()
    message = f"cannot compile {function.__name__}({dtypes}): {why}\n  File {where(place)}"
    return TypeError(message + f"\n    {text}" * bool(text))

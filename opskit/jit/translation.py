"""From a function and the dtypes of its operands to typed blocks, or to a short TypeError."""

import linecache
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from opskit.frontend.arguments import Args, Dtypes, Keywords
from opskit.internals.numba_frontend import numba_ir
from opskit.internals.numba_internals import compiler_lock
from opskit.ir.builder import DOUBLE, INT64
from opskit.jit.foreign import Failure, where
from opskit.jit.interpreter import DeadEnd, Interpreter
from opskit.jit.program import Block, Region, Scalar, Unsupported
from opskit.kernels.primitives import Function


class Body(NamedTuple):
    region: Region
    end: Block  # which sets the results
    results: tuple[Scalar, ...]
    exceptions: list[Any]  # the operator's earlier ones, and then its own
    failures: list[Failure]
    kept: list[object]  # whoever runs the body must keep it alive, for these
    is_pure: bool  # none of it is left to Numba


def translate(
    function: Function,
    operands: Sequence[Scalar],
    outputs: Dtypes | None = None,
    exceptions: Sequence[Any] = (),
    names: Sequence[str] = (),
    as_numba: bool = False,
) -> Body:
    """A function that cannot be translated is left to Numba, and the translation starts again.

    The last operands are passed by these `names`.
    """
    whole: dict[Function, Unsupported] = {}
    start = numba_ir.Loc(function.__code__.co_filename, function.__code__.co_firstlineno)
    while True:
        machine = Interpreter(list(exceptions), whole, start)
        try:
            with compiler_lock():
                result = machine.inline(function, *by_name(operands, names), as_numba)
            results = machine.as_results(result, outputs)
        except DeadEnd:
            raise _refusal(function, operands, "it never returns", start) from None
        except Unsupported as error:
            if type(error) is Unsupported and error.function and error.function not in whole:
                whole[error.function] = error
                continue
            # Numba knows best why it refuses, provided that it names a line.
            why = next((x for x in (error, *whole.values()) if x.place), error)
            first = next(iter(whole.values()), why)
            text = why if str(first) == str(why) else f"{first}, and Numba says: {why}"
            raise _refusal(function, operands, text, why.place or machine.last_return) from None
        variables = tuple(Scalar(x.dtype) for x in results)
        machine.block.assign(variables, results)
        found = machine.exceptions, machine.failures, machine.kept, machine.is_pure
        return Body(machine.region, machine.block, variables, *found)


def by_name(operands: Sequence[Any], names: Sequence[str]) -> tuple[Args, Keywords]:
    count = len(operands) - len(names)
    return tuple(operands[:count]), dict(zip(names, operands[count:], strict=True))


def probe(function: Function, nin: int, names: Sequence[str]) -> Body | None:
    """Before any call has given the operands' dtypes. Nearly every body takes integers."""
    for dtype in (INT64, DOUBLE):
        with suppress(TypeError):
            return translate(function, [Scalar(dtype) for _ in range(nin)], names=names)
    return None


def _refusal(function: Function, operands: Sequence[Scalar], why: object, place: Any) -> TypeError:
    dtypes = ", ".join(x.dtype.name for x in operands)
    text = linecache.getline(place.filename, place.line).strip()
    message = f"cannot compile {function.__name__}({dtypes}): {why}\n  File {where(place)}"
    return TypeError(f"{message}\n    {text}" if text else message)

"""Calls that the translator leaves to Numba, such as of `math.gamma` or of a recursive helper.

Numba compiles them in each process, and a kernel calls them by address. So they need the CPU.
"""

import os
import re
import sys
from functools import cache
from typing import Any

import numpy as np

from opskit.internals.numba_frontend import call_compiled, compile_function, numba_ir
from opskit.internals.numba_internals import cgutils, jit_enabled, numba, types
from opskit.ir.builder import loop_of
from opskit.jit.arithmetic import BOOL, Arithmetic
from opskit.jit.codegen import primitive_operator
from opskit.jit.program import Unsupported
from opskit.jit.promotion import scalars_in
from opskit.kernels.primitives import Emitter, Function, Number
from opskit.runtime.error_state import PACKAGE

# Each compiled function, with the operands for which it last raised an exception.
_failures: list[tuple[Function, np.ndarray]] = []


def where(place: Any) -> str:
    return f'"{place.filename}", line {place.line}'


@cache
def jitted(function: Function) -> Any:
    with jit_enabled():
        return numba.njit(error_model="numpy")(function)


def last_exception() -> BaseException:
    """A kernel returns only a flag, so the call that failed is made again from Python."""
    for function, failure in _failures:
        *operands, has_failed = failure.item()
        if has_failed:
            failure[()] = (*operands, False)
            try:
                function(*operands)
            except Exception as error:
                return error
    return RuntimeError("a function that Numba compiled for opskit.vectorize raised an exception")


def _wrapper(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Function:
    """The call as a function of its scalars."""
    scalars, constants = scalars_in((*args, *keywords.values())), dict[str, Any]()

    def text(x: Any) -> str:
        if not scalars_in(x):
            constants[name := f"constant{len(constants)}"] = x
            return name
        if type(x) is tuple:
            return f"({', '.join(map(text, x))},)"
        return f"{text(type(x))}(*{text(tuple(x))})" if isinstance(x, tuple) else names[x]

    names = {x: f"x{k}" for k, x in enumerate(scalars)}
    parameters = ", ".join(f"x{k}" for k in range(len(scalars)))
    given = [*map(text, args), *(f"{name}={text(x)}" for name, x in keywords.items())]
    source = f"lambda {parameters}: {text(function)}({', '.join(given)})"
    return eval(compile(source, "<opskit call>", "eval"), constants)


def _refusal(error: Exception) -> Unsupported:
    """Numba's message runs to pages. Its first cause and its first line of the user's are kept."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    lines = [x.strip() for x in text.splitlines() if x.strip() and not x.startswith("Failed in")]
    refusal = Unsupported(" ".join(lines[:2] if lines[0].endswith(":") else lines[:1])[:300])
    ours = PACKAGE, os.path.dirname(sys.modules["numba"].__file__ or "") + os.sep
    for file, line in re.findall(r'File "(.*)", line (\d+)', text):
        if file != "<opskit call>" and not os.path.abspath(file).startswith(ours):
            refusal.place = numba_ir.Loc(os.path.abspath(file), int(line))
            break
    return refusal


def call(
    code: Arithmetic, function: Any, args: tuple[Any, ...], keywords: dict[str, Any], cause: str
) -> tuple[Any, Any]:
    """The result, and whether the call has raised an exception instead."""
    scalars = scalars_in((*args, *keywords.values()))
    dtypes = [x.dtype for x in scalars]
    try:
        wrapper, kinds = jitted(_wrapper(function, args, keywords)), map(numba.from_dtype, dtypes)
        signature, address = compile_function(wrapper, tuple(kinds))
    except Exception as error:
        raise _refusal(error) from None
    kind = signature.return_type
    is_tuple, is_none = isinstance(kind, types.BaseTuple), kind == types.none
    parts = [*map(types.unliteral, kind if is_tuple else [types.boolean if is_none else kind])]
    if not all(isinstance(part, types.Number | types.Boolean) for part in parts):
        raise Unsupported(f"a number is needed, not {kind}")
    failure = np.zeros((), np.dtype([("", dtype) for dtype in (*dtypes, BOOL)], align=True))
    _failures.append((wrapper, failure))

    def emit(e: Emitter, *operands: Number) -> Number:
        failed, value = call_compiled(e.context, e.builder, signature, address, operands)
        with cgutils.if_unlikely(e.builder, failed):
            record = cgutils.make_anonymous_struct(e.builder, [*operands, failed])
            to = e.builder.inttoptr(e.i64(failure.ctypes.data), record.type.as_pointer())
            e.builder.store(record, to)
        values = cgutils.unpack_tuple(e.builder, value) if is_tuple else [value]
        return e.context.make_tuple(
            e.builder, e.result, [*([failed] if is_none else values), failed]
        )

    results = [*(np.dtype(str(part)) for part in parts), BOOL]
    name, typed = f"numba_{failure.ctypes.data:x}_{address:x}", types.Tuple([*parts, types.boolean])
    primitive_operator(
        name, loop_of(dtypes, results), emit, typed(*signature.args), cost=20, host_only=cause
    )
    *values, failed = code.kernel(name, scalars, dtypes + results)
    if is_tuple:
        return tuple.__new__(getattr(kind, "instance_class", tuple), values), failed
    return None if is_none else values[0], failed

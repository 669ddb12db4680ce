"""Calls that the translator leaves to Numba, such as of `math.gamma` or of a recursive helper.

Numba compiles them in each process, and a kernel calls them by address. So they need the CPU.
"""

import os
import re
import sys
import uuid
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from opskit.internals.numba_frontend import (
    call_compiled,
    compile_function,
    declared_signatures,
    is_helper,
    numba_ir,
)
from opskit.internals.numba_internals import cgutils, jit_enabled, numba, types
from opskit.ir.builder import INT64, loop_of
from opskit.jit.arithmetic import BOOL
from opskit.jit.codegen import primitive_operator
from opskit.jit.library import from_scipy
from opskit.jit.program import Unsupported
from opskit.jit.promotion import fits, scalars_in
from opskit.jit.sequences import Sequences, refuse_stand_ins
from opskit.kernels.primitives import Emitter, Function, Number
from opskit.runtime.error_state import PACKAGE

# A compiled call, with the operands for which it last raised an exception.
Failure = tuple[Function, np.ndarray]


def where(place: Any) -> str:
    return f'"{place.filename}", line {place.line}'


def _names(code: CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*inner)


def _checked(value: Any, names: set[str], copies: dict[Any, Any]) -> Any:
    """With a copy that checks its bounds for each helper. Numba's option does not reach callees.

    `names` are those that the caller's code uses.
    """
    if isinstance(value, ModuleType):
        used = {x: vars(value)[x] for x in names & vars(value).keys()}
        found = {x: _checked(used[x], names - {x}, copies) for x in used}
        if all(found[x] is used[x] for x in used):
            return value
        vars(module := ModuleType(value.__name__)).update(vars(value) | found)
        return module
    if type(value) in (list, tuple):  # Numba takes no list for a constant
        return tuple(_checked(x, names, copies) for x in value)
    is_jitted = numba.extending.is_jitted(value)
    if not (is_jitted or is_helper(value)):
        return from_scipy(value)
    if value not in copies:
        own = value.py_func if is_jitted else value
        code, scope, names = own.__code__, dict(own.__globals__), _names(own.__code__)
        cells = tuple(CellType() for _ in code.co_freevars)
        copy = FunctionType(code, scope, own.__name__, own.__defaults__, cells)
        copy.__kwdefaults__ = own.__kwdefaults__
        model = "python" if code.co_exceptiontable else "numpy"  # a `try` may be for a division
        jit = numba.njit(boundscheck=True, error_model=model, locals=getattr(value, "locals", {}))
        copies[value] = dispatcher = jit(copy)
        scope |= {x: _checked(scope[x], names, copies) for x in names & scope.keys()}
        for cell, old in zip(cells, own.__closure__ or (), strict=True):
            cell.cell_contents = _checked(old.cell_contents, names, copies)
        for signature in (declared := declared_signatures(value) if is_jitted else ()):
            dispatcher.compile(signature)
        dispatcher.disable_compile(bool(declared))
    return copies[value]


def exception(failures: list[Failure], make: Function, *arguments: Any) -> BaseException:
    """That of a call that failed, which is made again from Python, or else `make(*arguments)`."""
    failed = [(call, noted.item()[:-1]) for call, noted in failures if noted.item()[-1]]
    for _, noted in failures:
        noted[()] = 0
    for call, operands in failed:
        try:
            call(*operands)
        except Exception as error:
            return error
    return make(*arguments)


def _noting(
    code: Sequences, operands: list[Any], results: list[Any], emit: Function, cause: str
) -> tuple[Any, np.ndarray]:
    """The results of the code that `emit` writes, and where its operands are noted if it fails.

    The last result is whether it has failed.
    """
    dtypes, kinds = [x.dtype for x in operands], [*map(numba.from_dtype, results)]
    noted = np.zeros((), np.dtype([("", dtype) for dtype in (*dtypes, BOOL)], align=True))
    address, loop = noted.ctypes.data, loop_of(dtypes, results)

    def noting(e: Emitter, *operands: Number) -> Number:
        *values, failed = emit(e, *operands)
        with cgutils.if_unlikely(e.builder, failed):
            record = cgutils.make_anonymous_struct(e.builder, [*operands, failed])
            e.builder.store(record, e.builder.inttoptr(e.i64(address), record.type.as_pointer()))
        return e.context.make_tuple(e.builder, e.result, [*values, failed])

    # Its code holds addresses, so no other process may find it in the disk cache.
    name, signature = (
        f"numba_{uuid.uuid4().hex}",
        types.Tuple(kinds)(*map(numba.from_dtype, dtypes)),
    )
    primitive_operator(name, loop, noting, signature, cost=20, host_only=cause)
    return code.kernel(name, operands, dtypes + results), noted


def note(
    code: Sequences, condition: Any, cause: str, make: Function, *arguments: Any
) -> tuple[Any, Failure]:
    """For an exception that has no error flag of its own. Returns the condition."""

    def throw(_: bool) -> None:
        raise make(*arguments)

    operands = [code.cast(condition, BOOL)]
    (_, failed), noted = _noting(code, operands, [BOOL, BOOL], lambda e, x: (x, x), cause)
    return failed, (throw, noted)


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
    text = re.sub(r"\x1b\[\d+m", "", str(error) or repr(error))
    lines = [x.strip() for x in text.splitlines() if x.strip() and not x.startswith("Failed in")]
    refusal = Unsupported(" ".join(lines[:2] if lines[0].endswith(":") else lines[:1])[:300])
    ours = PACKAGE, os.path.dirname(sys.modules["numba"].__file__ or "") + os.sep
    for file, line in re.findall(r'File "(.*)", line (\d+)', text):
        if file != "<opskit call>" and not os.path.abspath(file).startswith(ours):
            refusal.place = numba_ir.Loc(os.path.abspath(file), int(line))
            break
    return refusal


def call(
    code: Sequences,
    function: Any,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    cause: str,
    copies: dict[Any, Any],
) -> tuple[Any, Any, Failure]:
    """The result, and whether the call has raised an exception instead."""
    refuse_stand_ins(*args, *keywords.values())
    scalars = [
        code.cast(x, INT64) if x.dtype.kind in "iu" and fits(x, INT64) else x
        for x in scalars_in((*args, *keywords.values()))
    ]
    try:
        with jit_enabled():
            wrapper = _checked(_wrapper(function, args, keywords), set(), copies)
            kinds = tuple(numba.from_dtype(x.dtype) for x in scalars)
            signature, address = compile_function(wrapper, kinds)
    except Exception as error:
        raise _refusal(error) from None
    kind = signature.return_type
    is_tuple, is_none = isinstance(kind, types.BaseTuple), kind == types.none
    parts = [*map(types.unliteral, kind if is_tuple else [types.boolean if is_none else kind])]
    if not all(isinstance(part, types.Number | types.Boolean) for part in parts):
        raise Unsupported(f"a number is needed, not {kind}")

    def emit(e: Emitter, *operands: Number) -> Number:
        failed, value = call_compiled(e.context, e.builder, signature, address, operands)
        values = cgutils.unpack_tuple(e.builder, value) if is_tuple else [value]
        return *([failed] if is_none else values), failed

    results = [*(np.dtype(str(part)) for part in parts), BOOL]
    (*values, failed), noted = _noting(code, scalars, results, emit, cause)
    if is_tuple:
        return (
            tuple.__new__(getattr(kind, "instance_class", tuple), values),
            failed,
            (wrapper, noted),
        )
    return None if is_none else values[0], failed, (wrapper, noted)

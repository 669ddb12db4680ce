"""Lets users' own `numba.njit` code call an operator on scalars."""

from functools import cache
from typing import Any

import numpy as np

from opskit.backends.cpu.lowering.flow import Value
from opskit.backends.cpu.lowering.functions import Functions
from opskit.frontend.operators import Operator
from opskit.frontend.reports import exception_of
from opskit.internals.numba_frontend import raise_exception, typing_context
from opskit.internals.numba_internals import cgutils, numba, types
from opskit.jit.calls import dtype_named
from opskit.jit.kernel import kernel_of
from opskit.jit.program import Scalar
from opskit.jit.translation import Body, translate
from opskit.kernels.errors import NEGATIVE_POWER, RAISED

_typing: set[Operator] = set()  # under Numba's lock
_bodies: list[Body] = []  # Numba never frees the code that reads their tables


def _intrinsic(op: Operator, dtypes: list[np.dtype]) -> Any:
    """Like Numba's own functions, it reports no floating-point exception."""
    operands = [Scalar(dtype) for dtype in dtypes]
    if op in _typing:
        raise numba.TypingError(f"{op.__name__} calls itself: let a `numba.njit` helper recurse")
    _typing.add(op)
    try:
        body = translate(lambda *args: op(*args), operands)
    finally:
        _typing.remove(op)
    _bodies.append(body)
    kernel = kernel_of(op.__name__, "", body, operands)
    kinds = [numba.from_dtype(x.dtype) for x in body.results]
    result = types.BaseTuple.from_types(kinds) if kinds[1:] else kinds[0]

    def emit(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        if body.kept:  # so Numba keeps the caller off the disk: another process lacks the tables
            context.add_dynamic_addr(builder, id(body), "opskit")
        given = list(map(Value, signature.args[0], cgutils.unpack_tuple(builder, packed[0])))
        given += [Value(types.boolean, bit) for bit in (cgutils.true_bit, cgutils.false_bit)]
        value = Functions(context, "").call(builder, kernel.slow_path or kernel.function, given)
        *results, flags, _ = cgutils.unpack_tuple(builder, value.ir)
        for flag in (x for x in (NEGATIVE_POWER, *RAISED) if x & kernel.raises):
            is_set = cgutils.is_not_null(builder, builder.and_(flags, flags.type(flag)))
            with cgutils.if_unlikely(builder, is_set):
                raise_exception(context, builder, exception_of(op.__name__, flag, body.exceptions))
        return context.make_tuple(builder, result, results) if kinds[1:] else results[0]

    return numba.extending.intrinsic(lambda _, packed: (result(packed), emit))


@cache
def numba_type(op: Operator) -> Any:
    def handle(*operands: Any) -> None: ...

    handle.__name__ = handle.__qualname__ = op.__name__  # for Numba's messages

    # The caller's `fastmath` would be inherited.
    @numba.extending.overload(handle, jit_options={"fastmath": False, "forceinline": True})
    def implement(*operands):  # type: ignore[no-untyped-def]  # Numba compares the annotations
        dtypes = [dtype_named(types.unliteral(kind)) for kind in operands]
        if len(dtypes) != op.nin or any(dtype is None for dtype in dtypes):
            raise numba.TypingError(f"compiled code calls {op.__name__} on {op.nin} scalars")
        call = _intrinsic(op, dtypes)
        return lambda *operands: call(operands)

    typing_context().refresh()
    return typing_context().resolve_value_type(handle)


Operator._numba_type_ = property(numba_type)  # type: ignore[attr-defined]  # as `numba.typeof` asks

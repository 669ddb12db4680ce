"""An LLVM function for a kernel's `work`, and for each helper in each of its types."""

import ast
import inspect
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from opskit.backends.cpu.lowering.expressions import Expressions
from opskit.backends.cpu.lowering.flow import Flow, NumbaType, Value
from opskit.backends.cpu.lowering.parts import symbol_of
from opskit.backends.cpu.lowering.statements import Body
from opskit.internals.numba_internals import GENERATED, cgutils, ir, types
from opskit.internals.numba_pipeline import call_function, new_function, return_from_function
from opskit.kernels.primitives import APART, IS_INLINED, Function, IrValue
from opskit.runtime.disk_cache import SOURCES


def _functions_in(statements: Sequence[ast.stmt]) -> Iterator[tuple[int, ast.FunctionDef]]:
    """Each with its first line, which is a decorator's if it has one."""
    for node in statements:
        if isinstance(node, ast.FunctionDef):
            yield min([node.lineno, *(x.lineno for x in node.decorator_list)]), node
        yield from _functions_in(getattr(node, "body", ()))


@cache
def _definitions(module: str) -> dict[int, ast.FunctionDef]:
    source = SOURCES.get(module) or inspect.getsource(sys.modules[module])
    return dict(_functions_in(ast.parse(source).body))


class Functions:
    """Those of one module. `source` is the text of any that are generated."""

    def __init__(self, context: Any, source: str) -> None:
        self._context, self._generated = context, dict(_functions_in(ast.parse(source).body))
        self._defined: dict[tuple[Function, tuple[NumbaType, ...]], tuple[IrValue, NumbaType]] = {}

    def call(self, builder: Any, function: Function, operands: Sequence[Value]) -> Value:
        key = function, tuple(operand.type for operand in operands)
        if key not in self._defined:
            self._defined[key] = self._define(builder, *key)
        callee, kind = self._defined[key]
        result = self._context.get_value_type(kind)
        return Value(kind, call_function(builder, callee, result, [x.ir for x in operands]))

    def _call_helper(self, builder: Any, callee: Function, given: Sequence[Value]) -> Value | None:
        if callee in APART:
            word = self._context.get_value_type(types.int64)
            shape, name = ir.FunctionType(word, [word] * len(given)), symbol_of(callee.__name__)
            operands = [self._context.cast(builder, x.ir, x.type, types.int64) for x in given]
            declared = cgutils.get_or_insert_function(builder.module, shape, name)
            return Value(types.int64, builder.call(declared, operands))
        return self.call(builder, callee, given) if callee in IS_INLINED else None

    def _define(
        self, caller: Any, function: Function, kinds: Sequence[NumbaType]
    ) -> tuple[IrValue, NumbaType]:
        module, context = function.__module__, self._context
        definitions = self._generated if module == GENERATED else _definitions(module)
        definition = definitions[function.__code__.co_firstlineno]
        callee, operands = new_function(caller, definition.name, map(context.get_value_type, kinds))
        if function not in IS_INLINED:  # `work`, whose attributes would be lost in a wrapper
            callee.attributes.add("noinline")
        elif IS_INLINED[function]:
            callee.attributes.add("alwaysinline")
        names = (name.arg for name in definition.args.args)
        variables = dict(zip(names, map(Value, kinds, operands), strict=True))
        flow = Flow(context, ir.IRBuilder(callee.append_basic_block()), variables)
        result = Body(Expressions(flow, function, self._call_helper)).run(definition.body)
        return_from_function(flow.builder, result.ir)
        return callee, result.type

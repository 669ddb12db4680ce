"""An LLVM function for a kernel's `work`, and for each helper in each of its types."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Sequence
from functools import cache
from typing import Any

from opskit.backends.cpu.lowering.expressions import Expressions
from opskit.backends.cpu.lowering.flow import Flow, NumbaType, Value
from opskit.backends.cpu.lowering.parts import symbol_of
from opskit.backends.cpu.lowering.statements import Body
from opskit.backends.memory import CACHE_LINE
from opskit.internals.numba_internals import GENERATED, cgutils, ir, set_function_attribute, types
from opskit.internals.numba_pipeline import call_function, new_function, return_from_function
from opskit.kernels.primitives import APART, IS_INLINED, Function, IrValue
from opskit.runtime.disk_cache import SOURCES


def _functions_in(source: str) -> dict[int, ast.FunctionDef]:
    """By their first lines, which are a decorator's if they have one."""
    found = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    return {min([x.lineno, *(y.lineno for y in x.decorator_list)]): x for x in found}


@cache
def _definition_of(module: str, first_line: int) -> ast.FunctionDef:
    """The whole module would take many times as long to parse."""
    lines = (SOURCES.get(module) or inspect.getsource(sys.modules[module])).splitlines(True)
    if module in SOURCES and not (rest := lines[first_line - 1 :])[0].startswith(" "):
        return _functions_in("".join(rest).partition("\n\n\n")[0])[1]  # as it is formatted
    return _functions_in(textwrap.dedent("".join(inspect.getblock(lines[first_line - 1 :]))))[1]


def _is_one_step(definition: ast.FunctionDef) -> bool:
    """A call of it would be more instructions than its body."""
    *before, last = definition.body
    is_step = type(getattr(last, "value", None)) in (ast.Call, ast.BinOp)
    return is_step and len(before) == bool(ast.get_docstring(definition, False))


class Functions:
    """Those of one module. `source` is the text of any that are generated."""

    def __init__(self, context: Any, source: str) -> None:
        self._context, self._generated = context, _functions_in(source)
        self._defined: dict[tuple[Function, tuple[NumbaType, ...]], tuple[IrValue, NumbaType]] = {}

    def call(self, builder: Any, function: Function, operands: Sequence[Value]) -> Value:
        module, line = function.__module__, function.__code__.co_firstlineno
        definition = self._generated[line] if module == GENERATED else _definition_of(module, line)
        if IS_INLINED.get(function) and _is_one_step(definition):
            return self._body(builder, function, definition, [Value(*x[:2]) for x in operands])
        key = function, tuple(operand.type for operand in operands)
        if key not in self._defined:
            self._defined[key] = self._define(builder, definition, *key)
        callee, kind = self._defined[key]
        result = self._context.get_value_type(kind)
        return Value(kind, call_function(builder, callee, result, [x.ir for x in operands]))

    def _body(
        self, builder: Any, function: Function, definition: ast.FunctionDef, given: Sequence[Value]
    ) -> Value:
        variables = dict(zip((name.arg for name in definition.args.args), given, strict=True))
        code = Expressions(Flow(self._context, builder, variables), function, self._call_helper)
        return Body(code).run(definition.body)

    def _call_helper(self, builder: Any, callee: Function, given: Sequence[Value]) -> Value | None:
        if callee in APART:
            word = self._context.get_value_type(types.int64)
            shape, name = ir.FunctionType(word, [word] * len(given)), symbol_of(callee.__name__)
            operands = [self._context.cast(builder, x.ir, x.type, types.int64) for x in given]
            declared = cgutils.get_or_insert_function(builder.module, shape, name)
            return Value(types.int64, builder.call(declared, operands))
        return self.call(builder, callee, given) if callee in IS_INLINED else None

    def _define(
        self,
        caller: Any,
        definition: ast.FunctionDef,
        function: Function,
        kinds: Sequence[NumbaType],
    ) -> tuple[IrValue, NumbaType]:
        shapes = map(self._context.get_value_type, kinds)
        callee, operands = new_function(caller, definition.name, shapes)
        builder = ir.IRBuilder(callee.append_basic_block())
        if function not in IS_INLINED:  # `work`, whose attributes would be lost in a wrapper
            callee.attributes.add("noinline")
            callee.attributes.alignstack = CACHE_LINE  # or a spilled vector may straddle two
            # A large frame must not leap over the page that guards a thread's small stack.
            set_function_attribute(builder, "probe-stack", "inline-asm")
        elif IS_INLINED[function]:
            callee.attributes.add("alwaysinline")
        result = self._body(builder, function, definition, [*map(Value, kinds, operands)])
        return_from_function(builder, result.ir)
        return callee, result.type

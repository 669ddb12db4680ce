"""The expressions that a kernel may use."""

import ast
import builtins
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, reduce
from itertools import pairwise
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from opskit.backends.cpu.lowering.flow import RESULT, Flow, NumbaType, Value
from opskit.internals.numba_internals import cgutils, ir, numba, types
from opskit.internals.numba_pipeline import attribute, builtin
from opskit.kernels.primitives import PRIMITIVES, Emitter, Function

_OPERATORS: dict[type[ast.AST], Function] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_number_class = cache(lambda kind: numba.typeof(kind))  # which is slow to find
# Emits a call of a helper, at the builder. It gives None for any other function.
HelperCall = Callable[[Any, Function, Sequence[Value]], Value | None]


def _is_literal(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return _is_literal(node.right) and _is_literal(node.left)
    return (
        _is_literal(node.operand) if isinstance(node, ast.UnaryOp) else type(node) is ast.Constant
    )


def _type_of(known: object) -> NumbaType | None:
    """None for a module or a function."""
    if type(known) in (FunctionType, ModuleType):
        return None
    if type(known) is type and np.generic in known.__mro__:
        return _number_class(known)
    is_builtin = getattr(known, "__module__", None) == "builtins"
    return None if is_builtin or inspect.isroutine(known) else numba.typeof(known)


@lru_cache(4096)
def _integer(number: int) -> Value:
    """Numba's way is slow, and llvmlite prints each constant only once."""
    return Value(types.int64, ir.IntType(64)(number), number)


@lru_cache(4096)
def _literal_type(number: int) -> NumbaType:
    return types.literal(number)


class Expressions(Flow):
    def __init__(self, flow: Flow, function: Function, call_helper: HelperCall) -> None:
        super().__init__(flow.context, flow.builder, flow.variables)
        self._function, self._call_helper = function, call_helper
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._scopes = {k: cell.cell_contents for k, cell in cells}, function.__globals__

    def refuse(self, node: ast.expr | ast.stmt) -> NotImplementedError:
        place = f"{self._function.__module__}.{self._function.__name__}"
        return NotImplementedError(f"a kernel cannot use `{ast.unparse(node)}` as {place} does")

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Name(name) if name in self.variables:
                return self.variables[name]
            case ast.Name(name) if name not in self._function.__code__.co_varnames:
                own, shared = self._scopes
                scope = own if name in own else shared if name in shared else vars(builtins)
                if name in scope:
                    return self.constant(scope[name])
            case ast.Call(callee, operands, []):
                return self._call(self.value(callee), self.values(operands))
            case ast.Constant(number):
                return self.constant(number)
            case ast.BinOp() | ast.UnaryOp() if _is_literal(node):
                # Python's compiler folds these, with integers of any size.
                return self.constant(eval(compile(ast.Expression(node), "<constant>", "eval")))
            case ast.BinOp(left, op, right):
                return self.operate(op, left, right)
            case ast.UnaryOp(op, operand):
                return self.operate(op, operand)
            case ast.Compare():
                return self._first_that_is(False, self._comparisons(node), len(node.ops))
            case ast.BoolOp(op, terms):
                return self._first_that_is(type(op) is ast.Or, map(self.value, terms), len(terms))
            case ast.IfExp(test, then, other):
                paths = []
                for path, choice in zip(self.fork(self.value(test)), (then, other), strict=True):
                    self.resume(path)
                    paths.append(self.leave(self.value(choice)))
                return self.result_of(paths)
            case ast.Tuple(items):
                return self.pack(self.values(items))
            case ast.Attribute(base, name):
                owner = self.value(base)
                if owner.type is None:
                    return self.constant(getattr(owner.known, name))
                return Value(*attribute(self.context, self.builder, owner.type, owner.ir, name))
            case ast.Subscript(base, ast.Slice(low, high, None)):
                start, stop = (ast.literal_eval(end) if end else None for end in (low, high))
                return self.pack(self.unpack(self.value(base))[start:stop])
            case ast.Subscript(base, position):
                whole, index = self.value(base), self.value(position)
                if index.known is not None:
                    return self.unpack(whole)[index.known]
                return self.builtin(operator.getitem, whole, index)
        raise self.refuse(node)

    def values(self, nodes: Sequence[ast.expr]) -> list[Value]:
        found = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                found += self.items(node.value)
            else:
                found.append(self.value(node))
        return found

    def items(self, node: ast.expr) -> list[Value]:
        """Of a tuple, which is not built only to be taken apart."""
        return self.values(node.elts) if type(node) is ast.Tuple else self.unpack(self.value(node))

    def constant(self, known: Any) -> Value:
        if isinstance(known, tuple):
            return self.pack([self.constant(item) for item in known])
        if type(known) is int and -(2**63) < known < 2**63:
            return _integer(known)
        if (kind := _type_of(known)) is None:
            return Value(None, None, known)
        return Value(kind, self.context.get_constant_generic(self.builder, kind, known), known)

    def pack(self, items: Sequence[Value]) -> Value:
        kind = types.BaseTuple.from_types([item.type for item in items])
        return Value(kind, self.context.make_tuple(self.builder, kind, [x.ir for x in items]))

    def unpack(self, whole: Value) -> list[Value]:
        items = cgutils.unpack_tuple(self.builder, whole.ir, len(whole.type))
        return list(map(Value, whole.type, items))

    def operate(self, op: ast.AST, *nodes: ast.expr) -> Value:
        return self.builtin(_OPERATORS[type(op)], *self.values(nodes))

    def builtin(self, function: Function, *operands: Value) -> Value:
        signature, emit = builtin(self.context, function, tuple(x.type for x in operands))
        return Value(signature.return_type, emit(self.builder, self._fit(operands, signature)))

    def _fit(self, operands: Sequence[Value], signature: Any) -> list[Any]:
        return [self.cast(*pair) for pair in zip(operands, signature.args, strict=True)]

    def _call(self, callee: Value, operands: list[Value]) -> Value:
        function, kinds = callee.known, [operand.type for operand in operands]
        if isinstance(callee.type, types.NumberClass):
            (operand,), kind = operands, callee.type.instance_type
            return Value(kind, self.cast(operand, kind))
        if typing := PRIMITIVES.get(function):
            literals = (
                _literal_type(x.known) if type(x.known) is int else x.type for x in operands
            )
            signature = typing(*kinds) or typing(*literals)
            emitter = Emitter(self.context, self.builder, signature)
            return Value(signature.return_type, function(emitter, *self._fit(operands, signature)))
        # Numba would compile these three from Python.
        if function in (min, max) and set(kinds) == {types.int64}:
            return reduce(
                lambda x, y: self._extreme("<" if function is min else ">", x, y), operands
            )
        if function is int and kinds == [types.int32]:
            return operands[0]
        result = self._call_helper(self.builder, function, operands)
        return result or self.builtin(function, *operands)

    def _extreme(self, order: str, x: Value, y: Value) -> Value:
        is_beyond = self.builder.icmp_signed(order, y.ir, x.ir)
        return Value(x.type, self.builder.select(is_beyond, y.ir, x.ir))

    def _comparisons(self, node: ast.Compare) -> Iterator[Value]:
        pairs = pairwise(map(self.value, [node.left, *node.comparators]))
        for op, pair in zip(node.ops, pairs, strict=True):
            yield self.builtin(_OPERATORS[type(op)], *pair)

    def _first_that_is(self, truth: bool, terms: Iterator[Value], count: int) -> Value:
        """Or else the last, as `and` and `or` choose. A term is computed only if it is reached."""
        paths = []
        for _ in range(count - 1):
            term = self.variables[RESULT] = next(terms)
            if_true, if_false = self.fork(term)
            paths.append(if_true if truth else if_false)
            self.resume(if_false if truth else if_true)
        return self.result_of([*paths, self.leave(next(terms))])

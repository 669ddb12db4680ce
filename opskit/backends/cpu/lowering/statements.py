"""The statements that a kernel may use: assignments, branches and loops."""

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from opskit.backends.cpu.lowering.expressions import Expressions
from opskit.backends.cpu.lowering.flow import RESULT, Path, Value
from opskit.internals.numba_internals import set_loop_hints, types


class _Jumps(NamedTuple):
    """The paths that have left a loop's body."""

    breaks: list[Path]
    continues: list[Path]


def _assigned(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """The variables of statements' targets. `ast.walk` would also visit every expression."""
    for node in nodes:
        match node:
            case ast.Assign(targets) | ast.Tuple(targets):
                yield from _assigned(targets)
            case ast.Name(name) | ast.AugAssign(ast.Name(name)):
                yield name
            case ast.For(target, _, body):
                yield from _assigned([target, *body])
            case ast.If(_, body, other) | ast.While(_, body, other):
                yield from _assigned([*body, *other])


class Body:
    """A function's statements. A method that returns a bool says whether its end can be reached."""

    def __init__(self, code: Expressions) -> None:
        self._code = code
        self._returns: list[Path] = []
        self._loops: list[_Jumps] = []

    def run(self, statements: Sequence[ast.stmt]) -> Value:
        self._block([*statements, ast.Return(None)])
        return self._code.result_of(self._returns)

    def _block(self, statements: Sequence[ast.stmt]) -> bool:
        return all(map(self._statement, statements))

    def _statement(self, node: ast.stmt) -> bool:
        code = self._code
        match node:
            case ast.Assign([ast.Tuple(targets)], expression):
                for pair in zip(targets, code.items(expression), strict=True):
                    self._assign(*pair)
            case ast.Assign(targets, expression):
                value = code.value(expression)
                for target in targets:
                    self._assign(target, value)
            case ast.AugAssign(target, op, expression):
                self._assign(target, code.operate(op, target, expression))
            case ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case ast.Expr(expression):
                code.value(expression)
            case ast.Return(result):
                value = code.value(result) if result else code.constant(None)
                self._returns.append(Path(code.builder.block, {RESULT: value}))
                return False
            case ast.Break() | ast.Continue():
                breaks, continues = self._loops[-1]
                (breaks if isinstance(node, ast.Break) else continues).append(code.leave())
                return False
            case ast.If(test, then, other):
                paths = []
                for path, branch in zip(code.fork(code.value(test)), (then, other), strict=True):
                    code.resume(path)
                    paths += [code.leave()] if self._block(branch) else []
                return code.join(paths)
            case ast.While(test, _, []):
                return self._loop(node, lambda: code.value(test))
            case ast.For(_, ast.Call(ast.Name("range"), bounds, []), _, []):
                return self._count(node, code.values(bounds))
            case ast.For(ast.Tuple(targets), ast.Call(ast.Name("enumerate"), [items], []), _, []):
                pairs = [(code.constant(k), x) for k, x in enumerate(code.items(items))]
                return self._unroll(node, targets, pairs)
            case ast.For(target, items, _, []):
                return self._unroll(node, [target], [(x,) for x in code.items(items)])
            case _:
                raise code.refuse(node)
        return True

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name):
                self._code.variables[name] = value
            case ast.Tuple(targets):
                for pair in zip(targets, self._code.unpack(value), strict=True):
                    self._assign(*pair)
            case _:
                raise self._code.refuse(target)

    def _turn(self, body: Sequence[ast.stmt]) -> _Jumps:
        self._loops.append(jumps := _Jumps([], []))
        if self._block(body):
            jumps.continues.append(self._code.leave())
        return self._loops.pop()

    def _unroll(
        self, node: ast.For, targets: Sequence[ast.expr], turns: Iterable[Sequence[Value]]
    ) -> bool:
        exits = []
        for values in turns:
            for pair in zip(targets, values, strict=True):
                self._assign(*pair)
            breaks, continues = self._turn(node.body)
            exits += breaks
            if not self._code.join(continues):
                return self._code.join(exits)
        return self._code.join([*exits, self._code.leave()])

    def _count(self, node: ast.For, bounds: Sequence[Value]) -> bool:
        code, builder, counter = self._code, self._code.builder, f"<loop {len(self._loops)}>"
        if code.unify(bounds) != types.int64:
            raise code.refuse(node.iter)
        zero, one = code.constant(0), code.constant(1)
        given = [zero, *bounds, one] if len(bounds) == 1 else [*bounds, one]
        start, stop, step = (code.cast(bound, types.int64) for bound in given[:3])
        code.variables[counter] = Value(types.int64, start)

        def advance() -> Value:
            at = code.variables[counter].ir
            code.variables[counter] = Value(types.int64, builder.add(at, step, flags=["nsw"]))
            code.variables[RESULT] = Value(types.int64, at)
            if given[2].known is not None:
                order = "<" if given[2].known > 0 else ">"
                return Value(types.boolean, builder.icmp_signed(order, at, stop))
            below, above = (builder.icmp_signed(order, at, stop) for order in "<>")
            rises = builder.icmp_signed(">", step, zero.ir)
            return Value(types.boolean, builder.select(rises, below, above))

        return self._loop(node, advance, counter)

    def _loop(self, node: ast.For | ast.While, test: Callable[[], Value], *state: str) -> bool:
        """If a turn widens a variable's type, the loop is written again with that type."""
        code, entry, blocks = self._code, self._code.leave(), self._code.builder.function.blocks
        names = [*state, *(x for x in _assigned([node]) if x in entry.variables)]
        kinds, marks = (
            {x: entry.variables[x].type for x in names},
            (len(blocks), len(self._returns)),
        )
        while True:
            kept = {name: x for name, x in entry.variables.items() if name not in names}
            code.resume(header := code.new_block(kept, kinds))
            exits = []
            if (condition := test()).known is not True:
                inside, outside = code.fork(condition)
                exits.append(outside)
                code.resume(inside)
            if isinstance(node, ast.For):
                self._assign(node.target, code.variables.pop(RESULT))
            breaks, continues = self._turn(node.body)
            wider = {
                name: kind
                for name in kinds
                if all(name in path.variables for path in continues)
                and (kind := code.unify([path.variables[name] for path in (header, *continues)]))
            }
            if wider == kinds:
                break
            kinds = wider
            del blocks[marks[0] :], self._returns[marks[1] :]
        for path in (*continues, entry):  # the jump back comes first, for `simd.interleave`
            code.jump(path, header, kinds)
            if path is not entry and not path.block.terminator.metadata:
                set_loop_hints(path.block.terminator)
        return code.join([*exits, *breaks])

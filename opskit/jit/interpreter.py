"""Runs a function's bytecode on abstract values, and so writes its typed blocks.

Numba reads the bytecode, so a function needs no source. Constants are folded, helpers are inlined
and short loops are unrolled, which leaves most bodies with no loop to keep them from vectorising.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from opskit.frontend.arguments import Args
from opskit.internals.numba_frontend import numba_ir, read_code
from opskit.jit import foreign, library
from opskit.jit.calls import Calls
from opskit.jit.program import Block, List, Scalar, Unsupported, meeting
from opskit.jit.promotion import is_same, join, scalars_in
from opskit.jit.sequences import Iterator, is_tuple
from opskit.kernels.errors import RAISED
from opskit.kernels.primitives import Function

MOST_UNROLLED = 160  # operations in all the turns of a loop
LONGEST_TUPLE = 32  # that is unrolled whatever it costs, since its items may differ in type
DEEPEST_RECURSION = 4
RETURN = -1  # a label, and the variable that holds the result there
Variables = dict[Any, Any]


class Edge(NamedTuple):
    """A way to a label. Its block does not yet say where it leads."""

    block: Block
    variables: Variables


Edges = dict[int, list[Edge]]  # by the label that they lead to


class DeadEnd(Exception):
    """Every way through a call raises an exception."""


class Interpreter(Calls):
    """Numba compiles the `foreign` functions whole. `place` is where it is in the user's code."""

    def __init__(self, exceptions: list[Any], foreign: dict[Function, Any], place: Any) -> None:
        super().__init__(widens=False)
        self.exceptions, self._foreign, self.place = exceptions, foreign, place
        self.last_return, self.is_pure = place, True
        self._stack: list[Function] = []
        self.read_code = cache(read_code)

    def flag_of(self, make: Function, *arguments: Any) -> int:
        """The error flag that stands for the exception `make(*arguments)`."""
        if (make, arguments) not in self.exceptions:
            if len(self.exceptions) == len(RAISED):
                raise Unsupported(f"it raises more than {len(RAISED)} different exceptions")
            self.exceptions.append((make, arguments))
        return RAISED[self.exceptions.index((make, arguments))]

    def inline(self, function: Function, args: Args, keywords: dict[str, Any], widens: bool) -> Any:
        if function in self._foreign:
            why = self._foreign[function]
            return self.call_numba(foreign.jitted(function), args, keywords, why)
        try:
            bound = inspect.signature(function, follow_wrapped=False).bind(*args, **keywords)
        except TypeError as error:
            raise Unsupported(f"{function.__name__} is called wrongly: {error}") from None
        bound.apply_defaults()
        outer, self.widens = (self.widens, self.place), widens
        self._stack.append(function)
        try:
            if self._stack.count(function) > DEEPEST_RECURSION:
                raise Unsupported("it is recursive")
            return Frame(self, function, list(bound.arguments.values())).run()
        except Unsupported as error:
            if not error.function and function.__module__ != library.__name__:
                error.function, error.place = function, error.place or self.place
            raise
        finally:
            self._stack.pop()
            self.widens, self.place = outer

    def call_numba(
        self, function: Any, args: Args, keywords: dict[str, Any], why: Unsupported | None = None
    ) -> Any:
        name = getattr(function, "__name__", "a function")
        cause = f"{name} is left to Numba" + f" because {why}" * bool(why)
        cause += f" (file {foreign.where(why.place if why else self.place)})"
        result, failed = foreign.call(self, function, args, keywords, cause)
        self.is_pure = False
        raising, self.block = self.block.fork(failed)
        raising.raise_if(True, self.flag_of(foreign.last_exception))
        return result

    def merge(self, edges: Sequence[Edge]) -> Variables:
        """Go on where the edges meet."""
        variables = _joined(edges)
        for edge in edges:
            _assign(edge, variables)
        self.block = meeting([edge.block for edge in edges], self.region)
        return variables


def _joined(edges: Sequence[Edge], reused: Sequence[Scalar] = ()) -> Variables:
    columns = defaultdict(list)
    for edge in edges:
        for name, value in edge.variables.items():
            columns[name].append(value)
    return {name: join(xs, reused, len(xs) == len(edges)) for name, xs in columns.items()}


def _assign(edge: Edge, variables: Variables) -> None:
    for name, value in edge.variables.items():
        edge.block.assign(variables[name], value)


class Frame:
    """One call of a function."""

    def __init__(self, machine: Interpreter, function: Function, arguments: list[Any]) -> None:
        self._machine, self._arguments = machine, arguments
        self._is_users = function.__module__ != library.__name__
        try:
            self._code = machine.read_code(function)
        except Exception as error:
            raise Unsupported(str(error).partition("\n")[0]) from None
        if function.__code__.co_exceptiontable:
            raise Unsupported("it handles exceptions")

    def run(self) -> Any:
        machine, edges = self._machine, defaultdict(list)
        edges[self._code.order[0]].append(Edge(machine.block, {}))
        self._region(self._code.order, edges)
        returns = [edge for edge in edges[RETURN] if edge.variables[RETURN] is not None]
        for edge in edges[RETURN] if returns else ():
            if edge.variables[RETURN] is None:
                edge.block.raise_if(True, machine.flag_of(TypeError, "the function returned None"))
        if not edges[RETURN]:
            raise DeadEnd
        return machine.merge(returns or edges[RETURN])[RETURN]

    def _region(self, labels: Sequence[int], edges: Edges) -> None:
        """The labels are in topological order. A loop takes all of its own at once."""
        for label in labels:
            if arriving := edges.pop(label, None):
                run = self._loop if label in self._code.loops else self._block
                run(label, self._machine.merge(arriving), edges)

    def _turn(self, header: int, variables: Variables) -> Edges:
        """One turn of a loop: the edges that leave it, and those that go back to its header."""
        edges: Edges = defaultdict(list)
        self._block(header, variables, edges)
        self._region(self._code.loops[header], edges)
        return edges

    def _loop(self, header: int, variables: Variables, edges: Edges) -> None:
        machine, spent = self._machine, 0
        while (turns := self._turns_left(header, variables)) is not None:
            before, sequence = machine.operations, variables[self._code.iterators[header]].sequence
            must_unroll = is_tuple(sequence) and turns <= LONGEST_TUPLE
            if not must_unroll and max(spent, 1) * turns > MOST_UNROLLED:
                break
            found = self._turn(header, variables)
            back, spent = found.pop(header, None), machine.operations - before
            _extend(edges, found)
            if not back:
                return
            variables = machine.merge(back)
        # Until a turn changes no type, and no constant into a variable.
        entry, own, region = Edge(machine.block, variables), list[Scalar](), machine.region
        while True:
            machine.region = []
            machine.block = loop = meeting([], machine.region)
            found = self._turn(header, variables)
            back = found.pop(header, [])
            wider = _joined([Edge(loop, variables), *back], own)
            if is_same(tuple(wider.values()), tuple(variables.values())):
                break
            outer = scalars_in(tuple(entry.variables.values()))
            variables, own = wider, [x for x in scalars_in(tuple(wider.values())) if x not in outer]
        entry.block.assign(tuple(own), (0,) * len(own))  # for any that only the loop sets
        for edge in (entry, *back):
            _assign(edge, variables)
            edge.block.target = loop
        region.append(machine.region)
        machine.region = region
        _extend(edges, found)

    def _turns_left(self, header: int, variables: Variables) -> int | None:
        """Of a `for` loop, if that is a constant."""
        match variables.get(self._code.iterators.get(header)):
            case Iterator(_, int(length), int(position)):
                return length - position
        return None

    def _block(self, label: int, variables: Variables, edges: Edges) -> None:
        machine, variables = self._machine, dict(variables)

        def go(block: Block, target: int) -> None:
            live = {name: x for name, x in variables.items() if name in self._code.live[target]}
            edges[target].append(Edge(block, live))

        def read(variable: Any) -> Any:
            if variables.get(variable.name, numba_ir.UNDEFINED) is numba_ir.UNDEFINED:
                raise Unsupported("a variable is not assigned")
            return variables[variable.name]

        for statement in self._code.blocks[label].body:
            if self._is_users:
                machine.place = statement.loc
            match type(statement).__name__:
                case "Assign":
                    try:
                        value = self._evaluate(statement.value, read, variables)
                    except DeadEnd:
                        return
                    except (AttributeError, LookupError, TypeError, ValueError) as error:
                        raise Unsupported(str(error)) from error
                    variables[statement.target.name] = value
                case "Jump":
                    go(machine.block, statement.target)
                case "Branch":
                    test = machine.truth(read(statement.cond))
                    if type(test) is not Scalar:
                        return go(machine.block, statement.truebr if test else statement.falsebr)
                    if_true, if_false = machine.block.fork(test)
                    go(if_true, statement.truebr)
                    go(if_false, statement.falsebr)
                case "Return":
                    machine.last_return = machine.place
                    edges[RETURN].append(Edge(machine.block, {RETURN: read(statement.value)}))
                case "Raise" if statement.exception:
                    raised = read(statement.exception)
                    parts = (raised,) if isinstance(raised, type) else (type(raised), *raised.args)
                    machine.block.raise_if(True, machine.flag_of(*parts))
                case _:
                    raise Unsupported("it changes a container")

    def _evaluate(self, node: Any, read: Callable[[Any], Any], variables: Variables) -> Any:
        machine = self._machine
        match node.op if isinstance(node, numba_ir.Expr) else type(node).__name__:
            case "Arg":
                return self._arguments[node.index]
            case "Global" if node.value is numba_ir.UNDEFINED:
                raise Unsupported(f"name {node.name!r} is not defined")
            case "Const" | "Global" | "FreeVar":
                return node.value
            case "Var":
                return read(node)
            case "cast":
                return read(node.value)
            case "undef":
                return numba_ir.UNDEFINED
            case "unary":
                return machine.call(node.fn, (read(node.value),), {})
            case "binop" | "inplace_binop" as kind:
                function = node.fn if kind == "binop" else node.immutable_fn
                return machine.call(function, (read(node.lhs), read(node.rhs)), {})
            case "call" if not node.varkwarg:
                rest = machine.items(read(node.vararg)) if node.vararg else ()
                keywords = {name: read(x) for name, x in node.kws}
                return machine.call(read(node.func), (*map(read, node.args), *rest), keywords)
            case "getattr":
                return machine.attribute(read(node.value), node.attr)
            case "getitem":
                return machine.subscript(read(node.value), read(node.index))
            case "static_getitem":
                return machine.subscript(read(node.value), node.index)
            case "build_tuple":
                return tuple(map(read, node.items))
            case "build_list":
                return List(map(read, node.items))
            case "exhaust_iter":
                if len(items := machine.items(read(node.value))) != node.count:
                    raise Unsupported(f"{len(items)} values are unpacked into {node.count}")
                return items
            case "getiter":
                return Iterator(sequence := read(node.value), machine.length(sequence), 0)
            case "iternext":
                variables[node.value.name], item, is_valid = machine.advance(read(node.value))
                return item, is_valid
            case "pair_first" | "pair_second" as kind:
                return read(node.value)[kind == "pair_second"]
        raise Unsupported("it builds an object that is no tuple")


def _extend(edges: Edges, more: Edges) -> None:
    for label, found in more.items():
        edges[label] += found

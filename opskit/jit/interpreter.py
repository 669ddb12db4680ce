"""Runs a function's bytecode on abstract values, and so writes its typed blocks.

Numba reads the bytecode, so a function needs no source. Constants are folded, helpers are inlined
and short loops are unrolled, which leaves most bodies with no loop to keep them from vectorising.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from opskit.frontend.arguments import Args, Keywords
from opskit.internals.numba_frontend import numba_ir, read_code
from opskit.jit import foreign, library
from opskit.jit.calls import Calls
from opskit.jit.program import Block, List, Scalar, Unsupported, meeting
from opskit.jit.promotion import either, is_number, is_same, scalars_in, type_of
from opskit.jit.sequences import Iterator, as_value, holds_tuple
from opskit.kernels.errors import RAISED
from opskit.kernels.primitives import Function

MAX_UNROLLED = 256  # operations in all the turns of a loop
MAX_LITERAL_TURNS = 32  # of a loop whose turns may differ in type, as over a tuple
MAX_RECURSION = 4
FOREIGN_ERROR = "a function that Numba compiled for opskit.vectorize raised an exception"
RETURN = -1  # a label, and the variable that holds the result there
_PYTHONS_ERRORS = ArithmeticError, AttributeError, LookupError, TypeError, ValueError
Variables = dict[Any, Any]


class Edge(NamedTuple):
    """A way to a label. Its block does not yet say where it leads."""

    block: Block
    variables: Variables


Edges = dict[int, list[Edge]]  # by the label that they lead to


class DeadEnd(Exception):
    """Every way through a call raises an exception."""


class Interpreter(Calls):
    """Numba compiles the functions in `whole`. `place` is where it is in the user's code."""

    def __init__(self, exceptions: list[Any], whole: dict[Function, Any], place: Any) -> None:
        super().__init__()
        self.exceptions, self._whole, self.place = exceptions, whole, place
        self.last_return, self.is_pure = place, True
        self.failures: list[foreign.Failure] = []
        self._stack: list[Function] = []
        self._copies: dict[Any, Any] = {}
        self.read_code = cache(read_code)

    def raise_if(self, condition: Any, make: Function, *arguments: Any) -> None:
        """Each of the first exceptions has an error flag. Any other is noted in host memory."""
        if (listed := (make, arguments)) not in self.exceptions:
            if len(self.exceptions) == len(RAISED):
                cause = f"it raises more than {len(RAISED)} different exceptions"
                cause += f" (file {foreign.where(self.place)})"
                return self._fail(*foreign.note(self, condition, cause, make, *arguments))
            self.exceptions.append(listed)
        self.block.raise_if(condition, RAISED[self.exceptions.index(listed)])

    def _fail(self, failed: Scalar, failure: foreign.Failure) -> None:
        """Any flag will do, since a noted failure goes before the flag's own exception."""
        self.failures.append(failure)
        self.exceptions[:] = self.exceptions or [(RuntimeError, (FOREIGN_ERROR,))]
        self.block.raise_if(failed, RAISED[0])

    def inline(self, function: Function, args: Args, keywords: Keywords, as_numba: bool) -> Any:
        if function in self._whole:
            return self.call_numba(function, args, keywords, self._whole[function])
        try:
            bound = inspect.signature(function, follow_wrapped=False).bind(*args, **keywords)
        except TypeError as error:
            raise Unsupported(f"{function.__name__} is called wrongly: {error}") from None
        bound.apply_defaults()
        outer, self.as_numba = (self.as_numba, self.place), as_numba
        self._stack.append(function)
        try:
            if self._stack.count(function) > MAX_RECURSION:
                raise Unsupported("it is recursive")
            return Frame(self, function, list(bound.arguments.values())).run()
        except Unsupported as error:
            if not error.function and function.__module__ != library.__name__:
                error.function, error.place = function, error.place or self.place
            raise
        finally:
            self._stack.pop()
            self.as_numba, self.place = outer

    def call_numba(
        self, function: Any, args: Args, keywords: Keywords, why: Unsupported | None = None
    ) -> Any:
        name = getattr(function, "__name__", "a function")
        cause = f"{name} is left to Numba" + (f" because {why}" if why else "")
        cause += f" (file {foreign.where(why.place if why else self.place)})"
        result, failed, failure = foreign.call(self, function, args, keywords, cause, self._copies)
        self.is_pure = False
        self.operations += MAX_UNROLLED  # each turn would be compiled again
        self.block, rest = self.block.fork(failed)
        self._fail(failed, failure)
        self.block = rest
        return result

    def join(self, values: Sequence[Any], reused: Collection[Scalar], is_total: bool) -> Any:
        """What stands for any of `values`: with a variable wherever they differ.

        One of `reused` is taken if its type will do. Unless it `is_total`, there is also a path
        that brings no value.
        """
        first = values[0]
        if isinstance(first, tuple):
            if all(isinstance(x, tuple) and len(x) == len(first) for x in values):
                items = [self.join(parts, reused, is_total) for parts in zip(*values, strict=True)]
                return tuple.__new__(type(first), items)
        elif all(is_same(first, x) for x in values) and (is_total or not is_number(first)):
            return first
        elif all(map(is_number, values)):
            kind = either(values, self.as_numba)
            is_kept = type(first) is Scalar and first in reused and type_of(first) == kind
            return first if is_kept else Scalar(*kind)
        raise Unsupported("a variable holds things of different kinds")

    def joined(self, edges: Sequence[Edge], reused: Collection[Scalar] = ()) -> Variables:
        columns = defaultdict(list)
        for edge in edges:
            for name, value in edge.variables.items():
                columns[name].append(value)
        return {name: self.join(xs, reused, len(xs) == len(edges)) for name, xs in columns.items()}

    def convert(self, value: Any, joined: Any, assigns: bool = False) -> Any:
        """`value` in the types of what stands for it after a join, and also in its variables."""
        if isinstance(joined, tuple):
            items = map(partial(self.convert, assigns=assigns), value, joined)
            return tuple.__new__(type(joined), items)
        if type(joined) is Scalar and joined is not value:
            value = self.cast(self.checked(value, joined.dtype), *type_of(joined))
            if assigns:
                self.block.assign([joined], [value])
        return value

    def leave(self, edge: Edge, variables: Variables) -> None:
        self.block = edge.block
        for name, value in edge.variables.items():
            self.convert(value, variables[name], assigns=True)

    def merge(self, edges: Sequence[Edge]) -> Variables:
        """Go on where the edges meet."""
        variables = self.joined(edges)
        for edge in edges:
            self.leave(edge, variables)
        self.block = meeting([edge.block for edge in edges], self.region)
        return variables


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
                machine.block = edge.block
                machine.raise_if(True, TypeError, "the function returned None")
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
        outer, self._machine.unread = self._machine.unread, set()
        self._block(header, variables, edges)
        self._region(self._code.loops[header], edges)
        self._machine.unread = outer
        return edges

    def _loop(self, header: int, variables: Variables, edges: Edges) -> None:
        """A loop is typed as a whole, so that unrolling it changes no result."""
        machine, name = self._machine, self._code.iterators.get(header)
        entry, region, unread = Edge(machine.block, variables), machine.region, machine.unread
        turns = variables[name].length if name and type(variables[name].length) is int else None
        is_short = turns is not None and turns <= MAX_LITERAL_TURNS
        if is_short and holds_tuple(variables[name].sequence):
            return self._unroll(header, variables, edges, {})
        try:
            loop, typed, found, cost = self._typed_turn(header, entry)
        except Unsupported:
            if not is_short:
                raise
            # It may need its counter as a constant, as `FUNCTIONS[k](x)` does.
            machine.block, machine.region, machine.unread = entry.block, region, unread
            return self._unroll(header, variables, edges, {})
        if turns is not None and max(cost, 1) * turns <= MAX_UNROLLED:
            machine.block, machine.region = entry.block, region
            variables = variables | {name: variables[name]._replace(is_literal=False)}
            return self._unroll(header, variables, edges, typed | {name: None})
        own = scalars_in(tuple(x for name, x in typed.items() if name not in variables))
        entry.block.assign(own, [0] * len(own))  # which only the loop sets
        for edge in (entry, *found.pop(header, [])):
            machine.leave(edge, typed)
            edge.block.target = loop
        region.append(machine.region)
        machine.region = region
        _extend(edges, found)

    def _typed_turn(self, header: int, entry: Edge) -> tuple[Block, Variables, Edges, float]:
        """A turn that changes no type, and no constant into a variable, in a region of its own.

        Returns its first block, the variables there, its edges and its number of operations.
        """
        machine, variables, own = self._machine, entry.variables, list[Scalar]()
        outer, start = scalars_in(tuple(variables.values())), machine.operations
        while True:
            machine.region, machine.operations = [], start
            machine.block = loop = meeting([], machine.region)
            found = self._turn(header, variables)
            wider = machine.joined([Edge(loop, variables), *found[header]], own)
            if is_same(tuple(wider.values()), tuple(variables.values())):
                return loop, variables, found, machine.operations - start
            variables, own = wider, [x for x in scalars_in(tuple(wider.values())) if x not in outer]

    def _unroll(self, header: int, variables: Variables, edges: Edges, typed: Variables) -> None:
        """Each turn starts with its variables in the types that `typed` has for them."""
        machine = self._machine
        while True:
            variables = {name: machine.convert(x, typed.get(name)) for name, x in variables.items()}
            found = self._turn(header, variables)
            back = found.pop(header, None)
            _extend(edges, found)
            if not back:
                return
            variables = machine.merge(back)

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
                    except _PYTHONS_ERRORS as error:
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
                    machine.raise_if(True, *parts)
                case _:
                    raise Unsupported("it changes a container")

    def _evaluate(self, node: Any, read: Callable[[Any], Any], variables: Variables) -> Any:
        machine = self._machine
        match node.op if isinstance(node, numba_ir.Expr) else type(node).__name__:
            case "Arg":
                return as_value(self._arguments[node.index])
            case "Global" if node.value is numba_ir.UNDEFINED:
                raise Unsupported(f"name {node.name!r} is not defined")
            case "Const" | "Global" | "FreeVar":
                return as_value(node.value)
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
            case "build_set":
                return List(machine.of_constants(set, tuple(map(read, node.items))))
            case "exhaust_iter":
                if len(items := machine.items(read(node.value))) != node.count:
                    raise Unsupported(f"{len(items)} values are unpacked into {node.count}")
                return items
            case "getiter":
                sequence = machine.consume(read(node.value))
                return Iterator(sequence, machine.length(sequence), 0)
            case "iternext":
                variables[node.value.name], item, is_valid = machine.advance(read(node.value))
                return item, is_valid
            case "pair_first" | "pair_second" as kind:
                return read(node.value)[kind == "pair_second"]
        raise Unsupported("it builds an object that is no tuple")


def _extend(edges: Edges, more: Edges) -> None:
    for label, found in more.items():
        edges[label] += found

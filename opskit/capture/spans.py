"""Finds the spans of straight code whose operations one hook can answer for.

The widest have calls of NumPy's functions, attributes and assignments, and so may be several
statements. Where their hook declines, those of the plain expressions within them take over.
"""

import builtins
import operator
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from opskit.capture.instructions import CONSTANT_LOADS, UNARY, is_subscript, overwrites
from opskit.internals.cpython_bytecode import Instruction
from opskit.trace.expressions import ATTRIBUTE, CALL, references_in
from opskit.trace.rules.operators import BY_SYMBOL
from opskit.trace.table import FUNCTIONS, METHODS, Rule, rule_for
from opskit.trace.tree import Operation, Reference, Site

MAX_LENGTH = 256  # instructions

_VARIABLES = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL")
_NULL = object()  # with which the interpreter pads a call


class Reach(IntEnum):
    EXPRESSION = 0  # operators and subscripts
    STORE = 1  # and a store to a subscript, which ends the span
    CALLS = 2  # and calls, attributes and `@`
    STATEMENTS = 3  # and assignments to local variables


class Span(NamedTuple):
    """An operand is the load of a variable, or else the depth of a value on the stack.

    Each of the `sinks` takes one of the `results` in turn. A further one stays on the stack.
    """

    first: int
    last: int
    operands: tuple[Instruction | int, ...]
    operations: tuple[Operation, ...]
    sinks: tuple[Instruction, ...]
    results: tuple[Reference, ...]


class _EndOfSpanError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _EndOfSpanError


def _is_literal(x: object) -> bool:
    if type(x) is tuple:
        return all(type(item) is not tuple and _is_literal(item) for item in x)
    return type(x) in (bool, int, float, complex, str, slice, type(None), type(...))


def _is_numpys(name: str) -> bool:
    return any(rule_for(vars(module).get(name)) for module in (np, np.linalg))


class _Reader:
    """Runs instructions on references. Operations count up from 0, and operands down from -1."""

    def __init__(self, reach: Reach) -> None:
        self.reach, self.stack = reach, list[object]()
        self.operands: list[Instruction | int] = []
        self.operations: list[Operation] = []
        self.sinks: list[Instruction] = []
        self.results: list[Reference] = []
        self.steps = 0  # the sinks, and the operations other than attributes
        self.slices = 0  # each takes as long to guard as an operator takes to record
        self._called_attributes = 0
        self._variables: dict[str, Reference] = {}
        self._taken, self._unused = 0, set[Reference]()  # from the stack below the span
        self._names: tuple[str, ...] = ()  # of the next call's last arguments

    def is_closed(self) -> bool:
        """A value from the stack that no operation takes might be NULL."""
        return not self._unused and [*map(type, self.stack)] in ([], [Reference])

    def is_worthwhile(self) -> bool:
        """`np.exp(x)` alone takes one hook anyway, and two if its span declines."""
        spared = len(self.operations) + self.slices - self._called_attributes
        return self.steps > len(self.sinks) and spared > 1

    def _operand(self, x: Instruction | int) -> Reference:
        self.operands.append(x)
        return Reference(-len(self.operands))

    def _reach_down(self, count: int) -> None:
        while len(self.stack) < count:
            self._taken += 1
            self.stack.insert(0, taken := self._operand(self._taken))
            self._unused.add(taken)

    def _pop(self, count: int) -> tuple[object, ...]:
        self._reach_down(count)
        return tuple(self.stack.pop() for _ in range(count))[::-1]

    def _operate(self, site: Site, each: Instruction, rule: Rule, args: tuple[object, ...]) -> None:
        line = (each.position and each.position.lineno) or 0
        self.stack.append(Reference(len(self.operations)))
        if self._unused:
            self._unused.difference_update(references_in(args))
        self.operations.append(Operation(site, rule, args, self._names, line))
        self.steps, self._names = self.steps + (rule is not ATTRIBUTE), ()

    def _apply(self, site: Site, each: Instruction, function: object, count: int) -> None:
        args = self._pop(count)
        args = (*args[1:], args[0]) if function is operator.setitem else args
        values = args[::2] if is_subscript(each) else args
        _require(all(type(x) is not tuple for x in values))
        self._operate(site, each, FUNCTIONS[id(function)], args)

    def _has_a_rule(self, callee: object) -> bool:
        """As far as its name tells. The hook finds out for certain."""
        if type(callee) is not Reference:
            return False
        if callee < 0:
            name = getattr(self.operands[-1 - callee], "value", "")
            return name == "abs" or (name not in vars(builtins) and _is_numpys(name))
        if self.operations[callee].rule is not ATTRIBUTE:
            return False
        owner, name = self.operations[callee].args
        return owner != self._variables.get("math") and (name in METHODS or _is_numpys(str(name)))

    def _call(self, site: Site, each: Instruction) -> None:
        if each.name == "CALL_KW":
            (self._names,) = self._pop(1)  # type: ignore[assignment]
        args, pair = self._pop(each.arg), self._pop(2)
        callees = [x for x in pair if x is not _NULL]
        _require(len(callees) == 1 and self._has_a_rule(callees[0]))
        self._called_attributes += callees[0] >= 0  # type: ignore[operator]
        self._operate(site, each, CALL, (*callees, *args))

    def _sink(self, each: Instruction) -> None:
        (value,) = self._pop(1)
        if type(value) is not Reference:
            raise _EndOfSpanError
        self.sinks.append(each)
        self.steps += 1
        self.results.append(value)
        if each.name == "STORE_FAST":
            self._variables[each.value] = value

    def read(self, site: Site, each: Instruction, constants: Sequence[object]) -> None:
        name, stack = each.name, self.stack
        if name in _VARIABLES:
            if each.value not in self._variables:  # only the first load checks that it is bound
                self._variables[each.value] = self._operand(each)
            stack.append(self._variables[each.value])
        elif name in CONSTANT_LOADS:
            _require(_is_literal(each.value))
            stack.append(each.value)
            self.slices += type(each.value) in (slice, tuple)
        elif name in ("BUILD_SLICE", "BUILD_TUPLE"):
            items = self._pop(each.arg)
            stack.append(slice(*items) if name == "BUILD_SLICE" else items)
            self.slices += name == "BUILD_SLICE"
        elif name in ("COPY", "SWAP"):
            self._reach_down(each.arg)
            if name == "COPY":
                stack.append(stack[-each.arg])
            else:
                stack[-1], stack[-each.arg] = stack[-each.arg], stack[-1]
        elif name == "STORE_SUBSCR":
            _require(self.reach >= Reach.STORE)
            self._apply(site, each, operator.setitem, 3)
            stack.pop()
        elif is_subscript(each):
            self._apply(site, each, operator.getitem, 2)
        elif name in UNARY:
            self._apply(site, each, UNARY[name], 1)
        elif name in ("BINARY_OP", "COMPARE_OP"):
            _require(self.reach >= Reach.CALLS or "@" not in each.value)
            self._apply(site, each, BY_SYMBOL[each.value], 2)
        else:
            self._read_beyond_operators(site, each, constants)
        if pads_a_call(each):
            _require(self.reach >= Reach.CALLS)
            stack.insert(len(stack) - (name != "PUSH_NULL"), _NULL)

    def _read_beyond_operators(
        self, site: Site, each: Instruction, constants: Sequence[object]
    ) -> None:
        _require(self.reach >= Reach.CALLS)
        if each.name in ("LOAD_ATTR", "LOAD_METHOD"):
            (owner,) = self._pop(1)
            _require(type(owner) is Reference)  # and no literal, as in `", ".join`
            self._operate(site, each, ATTRIBUTE, (owner, each.value))
        elif each.name == "KW_NAMES":
            self._names = constants[each.arg]  # type: ignore[assignment]
        elif each.name in ("CALL", "CALL_KW"):
            self._call(site, each)
        elif each.name in ("STORE_FAST", "POP_TOP"):
            _require(self.reach >= Reach.STATEMENTS)
            self._sink(each)
        else:
            _require(each.name in ("PRECALL", "PUSH_NULL"))


def pads_a_call(each: Instruction) -> bool:
    """Whether it pushes a NULL, or the object of a method."""
    flagged = ("LOAD_GLOBAL", "LOAD_ATTR") if sys.version_info >= (3, 12) else ("LOAD_GLOBAL",)
    return each.name in ("PUSH_NULL", "LOAD_METHOD") or (each.name in flagged and each.arg & 1 == 1)


class Spans:
    """Of a function's instructions. `sites` has the hook of each."""

    def __init__(
        self, instructions: list[Instruction], sites: Sequence[Site], constants: Sequence[object]
    ) -> None:
        self._instructions, self._sites, self._constants = instructions, sites, constants
        self._entries = {
            y for x in instructions for y in (x.target, x.handler and x.handler.target)
        }

    def _longest_from(self, first: int, reach: Reach) -> Span | None:
        reader, found, instructions = _Reader(reach), None, self._instructions
        with suppress(_EndOfSpanError):
            for at, each in enumerate(instructions[first : first + MAX_LENGTH], first):
                _require(at == first or each not in self._entries)
                _require(each.handler == instructions[first].handler)
                _require(not overwrites(instructions[at - 1], each))
                steps = reader.steps
                reader.read(self._sites[at], each, self._constants)
                if reader.steps > steps and reader.is_closed() and reader.is_worthwhile():
                    parts = reader.operands, reader.operations, reader.sinks
                    found = Span(first, at, *map(tuple, (*parts, [*reader.results, *reader.stack])))  # type: ignore[arg-type]
                _require(each.name != "STORE_SUBSCR")  # what follows often waits for the write
        return found

    def _of_reach(self, reach: Reach) -> Iterator[Span]:
        first = 0
        while first < len(self._instructions):
            if span := self._longest_from(first, reach):
                yield span
            first = (span.last if span else first) + 1

    def nested(self, widest: Reach) -> list[Span]:
        """The narrow ones first. One that only adds an assignment to another would gain nothing."""
        found: dict[tuple[Site, ...], Span] = {}
        for reach in (Reach.EXPRESSION, Reach.STORE, widest):
            for span in self._of_reach(reach):
                found.setdefault(tuple(x.site for x in span.operations), span)
        return [*found.values()]

"""A function's instructions in one form for every Python, and the expressions among them."""

import operator
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import CodeType
from typing import NamedTuple

from opskit.internals.cpython_bytecode import Instruction, disassemble
from opskit.trace.rules.operators import BY_SYMBOL
from opskit.trace.table import FUNCTIONS, Function
from opskit.trace.tree import Operation, Reference, Site

SUBSCRIPT = next(x for x in disassemble((lambda a, b: a[b]).__code__) if "BINARY" in x.name)
CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
UNARY: dict[str, Function] = {"UNARY_NEGATIVE": operator.neg, "UNARY_POSITIVE": operator.pos}
UNARY |= {"UNARY_INVERT": operator.invert}
_VARIABLES = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_NAME")
_TO_BOOL = 16 if sys.version_info >= (3, 13) else 0  # in the argument of COMPARE_OP


def _parts(each: Instruction) -> list[tuple[str, int, object]]:
    """The name, argument and value of each instruction that a compound one stands for."""
    name = each.name.replace("_BORROW", "")  # a tracer's references are counted, and so owned
    if len(names := re.findall("[A-Z]+_FAST", name)) == 2:
        return [*zip(names, divmod(each.arg, 16), each.value, strict=True)]
    if name == "BINARY_SLICE":
        return [("BUILD_SLICE", 2, 2), (SUBSCRIPT.name, SUBSCRIPT.arg, SUBSCRIPT.value)]
    if name == "STORE_SLICE":
        return [("BUILD_SLICE", 2, 2), ("STORE_SUBSCR", 0, None)]
    if name == "COMPARE_OP" and each.arg & _TO_BOOL:
        return [(name, each.arg ^ _TO_BOOL, each.value), ("TO_BOOL", 0, None)]
    return [(name, each.arg, each.value)]


def simple_instructions(code: CodeType) -> list[Instruction]:
    found = []
    for each in disassemble(code):
        (each.name, each.arg, each.value), *others = _parts(each)
        found += [each, *(replace(each, name=x, arg=arg, value=y) for x, arg, y in others)]
    return found


def is_subscript(each: Instruction) -> bool:
    is_operator = each.name == "BINARY_OP" and each.value == "[]"
    return is_operator or each.name in ("BINARY_SUBSCR", "STORE_SUBSCR")


def _operator(each: Instruction) -> tuple[Function, int] | None:
    """With its number of operands."""
    if is_subscript(each):
        return (operator.setitem, 3) if each.name == "STORE_SUBSCR" else (operator.getitem, 2)
    if each.name in ("BINARY_OP", "COMPARE_OP") and "@" not in each.value:
        return BY_SYMBOL[each.value], 2
    return (UNARY[each.name], 1) if each.name in UNARY else None


def _is_variable(each: Instruction) -> bool:
    return each.name in _VARIABLES or (each.name == "LOAD_GLOBAL" and not each.arg & 1)


def _is_literal(x: object) -> bool:
    if type(x) is tuple:
        return all(type(item) is not tuple and _is_literal(item) for item in x)
    return type(x) in (bool, int, float, complex, str, slice, type(None), type(...))


def _effect(each: Instruction, following: Instruction) -> tuple[int, int] | None:
    """What it takes from the stack and what it leaves there, if it may be within an expression."""
    if found := _operator(each):
        return None if each.name == "STORE_SUBSCR" else (found[1], 1)
    if _is_variable(each) or (each.name in CONSTANT_LOADS and _is_literal(each.value)):
        return 0, 1
    is_key = is_subscript(following) or following.name == "COPY"
    if each.name == "BUILD_SLICE" or (each.name == "BUILD_TUPLE" and is_key):
        return each.arg, 1
    return (each.arg, each.arg + (each.name == "COPY")) if each.name in ("COPY", "SWAP") else None


def _is_work(each: Instruction) -> bool:
    """A slice takes as long to guard as an operator takes to record."""
    is_key = each.name in CONSTANT_LOADS and type(each.value) in (slice, tuple)
    return is_key or each.name == "BUILD_SLICE" or bool(_operator(each))


class Span(NamedTuple):
    """An expression. Its operands are values `taken` from the stack, and then its variables.

    References count those, and then the operations.
    """

    first: int
    last: int
    taken: int
    loads: list[Instruction]
    operations: tuple[Operation, ...]


def _read(instructions: list[Instruction], sites: Sequence[Site], span: range, taken: int) -> Span:
    loads: dict[str, Instruction] = {}
    for each in filter(_is_variable, map(instructions.__getitem__, span)):
        loads.setdefault(each.value, each)  # only the first checks that it is bound
    stack: list[object] = [*map(Reference, range(taken))]
    operations: list[Operation] = []

    def popped(count: int) -> tuple[object, ...]:
        return tuple(stack.pop() for _ in range(count))[::-1]

    for at in span:
        if found := _operator(each := instructions[at]):
            (function, count), line = found, (each.position and each.position.lineno) or 0
            args = popped(2) + popped(1) if function is operator.setitem else popped(count)
            stack.append(Reference(taken + len(loads) + len(operations)))
            operations.append(Operation(sites[at], FUNCTIONS[id(function)], args, line))
        elif _is_variable(each):
            stack.append(Reference(taken + [*loads].index(each.value)))
        elif each.name == "SWAP":
            stack[-1], stack[-each.arg] = stack[-each.arg], stack[-1]
        elif each.name.startswith("BUILD"):
            items = popped(each.arg)
            stack.append(slice(*items) if each.name == "BUILD_SLICE" else items)
        else:
            stack.append(stack[-each.arg] if each.name == "COPY" else each.value)
    return Span(span[0], span[-1], taken, [*loads.values()], tuple(operations))


def expressions_in(instructions: list[Instruction], sites: Sequence[Site]) -> Iterator[Span]:
    """From the last. One that ends in a store comes before those of its value and its key."""
    entries = {y for x in instructions for y in (x.target, x.handler and x.handler.target)}
    end = len(instructions)
    for last, each in reversed([*enumerate(instructions)]):
        if last >= end or not (found := _operator(each)):
            continue
        first, taken = last, found[1]
        while taken and instructions[first] not in entries:
            effect = _effect(instructions[first - 1], instructions[first])
            if not effect or effect[1] > taken:
                break
            first, taken = first - 1, taken + effect[0] - effect[1]
        if sum(map(_is_work, instructions[first : last + 1])) > 1:
            end = last if each.name == "STORE_SUBSCR" else first
            yield _read(instructions, sites, range(first, last + 1), taken)

"""A function's instructions in one form for every Python."""

import operator
import re
import sys
from dataclasses import replace
from types import CodeType

from opskit.internals.cpython_bytecode import Instruction, disassemble
from opskit.trace.table import Function

SUBSCRIPT = next(x for x in disassemble((lambda a, b: a[b]).__code__) if "BINARY" in x.name)
CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
UNARY: dict[str, Function] = {"UNARY_NEGATIVE": operator.neg, "UNARY_POSITIVE": operator.pos}
UNARY |= {"UNARY_INVERT": operator.invert}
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


def overwrites(earlier: Instruction, each: Instruction) -> bool:
    """As `x = None` and `x = y` do, which may be meant to free what `x` had."""
    return each.name.startswith("STORE_") and earlier.name.startswith(
        (*CONSTANT_LOADS, "LOAD_FAST")
    )

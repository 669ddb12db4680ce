"""Takes a code object apart and puts it together again, with its jumps, handlers and lines.

These formats are CPython's own, and each release may change them. `is_known_format` checks them.
"""

import dis
import opcode
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from inspect import CO_GENERATOR
from itertools import groupby, pairwise
from types import CodeType
from typing import Any, NamedTuple

NEWEST_PYTHON = (3, 15)
ENDS_FLOW = ("RETURN_VALUE", "RETURN_CONST", "RERAISE", "RAISE_", "JUMP_FORWARD", "JUMP_BACKWARD")


class Handler(NamedTuple):
    target: "Instruction"
    depth: int
    pushes_offset: bool


@dataclass(eq=False)
class Instruction:
    name: str
    arg: int = 0
    value: Any = None  # what `dis` makes of the argument
    target: "Instruction | None" = None  # of a jump
    handler: Handler | None = None
    position: dis.Positions | None = None
    offset: int = 0  # in the code that it came from


def disassemble(code: CodeType) -> list[Instruction]:
    bytecode: Any = dis.Bytecode(code)
    at: dict[int, Instruction] = {}
    instructions, jumps, prefixes = [], [], []
    for each in bytecode:
        prefixes.append(each.offset)
        if each.opname == "EXTENDED_ARG":
            continue
        value = each.argrepr if each.opname == "BINARY_OP" else each.argval
        instructions.append(
            Instruction(each.opname, each.arg or 0, value, None, None, each.positions, prefixes[0])
        )
        at |= dict.fromkeys(prefixes, instructions[-1])
        prefixes.clear()
        if each.opcode in dis.hasjrel:
            jumps.append(instructions[-1])
    for jump in jumps:
        jump.target = at[jump.value]
    for entry in bytecode.exception_entries:
        handler = Handler(at[entry.target], entry.depth, entry.lasti)
        for offset in range(entry.start, entry.end, 2):
            if offset in at:
                at[offset].handler = handler
    return instructions


def stack_effect(each: Instruction, jumps: bool = False) -> int:
    number = dis.opmap[each.name]
    return dis.stack_effect(number, each.arg if number >= dis.HAVE_ARGUMENT else None, jump=jumps)


def stack_depths(code: CodeType, instructions: list[Instruction]) -> dict[Instruction, int]:
    """The values on the stack before each instruction that can be reached."""
    following = dict(pairwise(instructions))
    is_resumed = sys.version_info < (3, 13) and code.co_flags & CO_GENERATOR  # with a value sent
    depths, unvisited = dict[Instruction, int](), [(instructions[0], int(bool(is_resumed)))]
    while unvisited:
        each, depth = unvisited.pop()
        if each in depths:
            continue
        depths[each] = depth
        if each.handler:
            unvisited.append(
                (each.handler.target, each.handler.depth + 1 + each.handler.pushes_offset)
            )
        if each.target:
            unvisited.append((each.target, depth + stack_effect(each, jumps=True)))
        if not each.name.startswith(ENDS_FLOW):
            unvisited.append((following[each], depth + stack_effect(each)))
    return depths


@cache
def _caches(name: str) -> int:
    """The units that follow an instruction, for the interpreter to specialise it in."""
    table = vars(opcode)["_inline_cache_entries"]
    return int(table[dis.opmap[name]] if isinstance(table, list) else table.get(name, 0))


def _digits(number: int) -> list[int]:
    """In base 64, from the lowest."""
    return [number >> shift & 63 for shift in range(0, number.bit_length() or 1, 6)]


def _continued(digits: list[int]) -> list[int]:
    return [*(digit | 64 for digit in digits[:-1]), digits[-1]]


@lru_cache(4096)
def _line_entry(length: int, step: int | None, lines: int, *columns: int | None) -> bytes:
    """In the long form, or with no `step` from the line before, in the form for no place."""
    if step is None:
        return bytes([128 | 15 << 3 | length - 1])
    numbers = abs(step) << 1 | (step < 0), lines, *(0 if x is None else x + 1 for x in columns)
    return bytes(
        [128 | 14 << 3 | length - 1, *(y for x in numbers for y in _continued(_digits(x)))]
    )


def _line_table(first_line: int, spans: list[tuple[Instruction, int]]) -> Iterator[bytes]:
    line = first_line
    for instruction, units in spans:
        start, end, *columns = instruction.position or (None,) * 4
        for done in range(0, units, 8):
            if start is None:
                yield _line_entry(min(8, units - done), None, 0)
            else:
                yield _line_entry(
                    min(8, units - done), start - line, (end or start) - start, *columns
                )
                line = start


def _exception_table(
    spans: list[tuple[Instruction, int]], starts: dict[Instruction, int]
) -> Iterator[int]:
    for handler, group in groupby(spans, lambda span: span[0].handler):
        if handler:
            covered = list(group)
            numbers = [starts[covered[0][0]], sum(units for _, units in covered)]
            numbers += starts[handler.target], handler.depth << 1 | handler.pushes_offset
            first, *rest = (byte for x in numbers for byte in _continued(_digits(x)[::-1]))
            yield from (first | 128, *rest)


def assemble(model: CodeType, instructions: list[Instruction], **changes: Any) -> CodeType:
    """`model` with these instructions, and any other `changes` of `CodeType.replace`."""
    spans: list[tuple[Instruction, int]] = []
    widths = {
        each: 1 + max(each.arg.bit_length() - 1, 0) // 8 * (not each.target)
        for each in instructions
    }
    while True:  # a jump that needs an EXTENDED_ARG lengthens the jumps across it
        spans = [(each, widths[each] + _caches(each.name)) for each in instructions]
        starts, args, offset = {}, {}, 0
        for each, units in spans:
            starts[each], offset = offset, offset + units
        for each, units in spans:
            args[each] = (
                abs(starts[each.target] - starts[each] - units) if each.target else each.arg
            )
        grown = {each: widths[each] + 1 for each in instructions if args[each] >> 8 * widths[each]}
        if not grown:
            break
        widths |= grown
    code = bytearray()
    for each in instructions:
        *high, low = args[each].to_bytes(widths[each])
        code += bytes(part for byte in high for part in (dis.EXTENDED_ARG, byte))
        code += bytes((dis.opmap[each.name], low)) + bytes(2 * _caches(each.name))
    return model.replace(
        co_code=bytes(code),
        co_linetable=b"".join(_line_table(model.co_firstlineno, spans)),
        co_exceptiontable=bytes(_exception_table(spans, starts)),
        **changes,
    )


@cache
def is_known_format() -> bool:
    """Whether code with jumps, handlers and long arguments comes back as it was."""
    if sys.implementation.name != "cpython" or sys.version_info[:2] > NEWEST_PYTHON:
        return False
    source = "for x in y:\n try:\n  " + "z = f(x) + 1;" * 40 + "\n finally:\n  pass"
    code = compile(source, "<check>", "exec")
    again = assemble(code, disassemble(code))
    return all(
        read(again) == read(code)
        for read in (lambda x: (x.co_code, x.co_exceptiontable), lambda x: [*x.co_positions()])
    )

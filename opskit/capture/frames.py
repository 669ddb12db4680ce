"""The frames of rewritten code, and their dead variables, whose values need never reach memory."""

import re
import sys
from bisect import bisect_right
from collections.abc import Container, Iterable
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

from opskit.internals.cpython_bytecode import ENDS_FLOW, Instruction, disassemble
from opskit.internals.cpython_objects import local_values
from opskit.trace.tree import Tracer

MAX_FORMULA = 100_000  # characters that are searched for names
# Code that uses one of these may read any variable by its name.
_INSPECTING = {"locals", "vars", "eval", "exec", "breakpoint", "query", "evaluate", "set_trace"}
_INSPECTING |= {"f_locals", "_getframe", "currentframe"}


class Rewritten:
    """The last constant of rewritten code. The original loops follow `plain`, an offset."""

    def __init__(self, plain: int) -> None:
        self.plain = plain
        self.liveness: tuple[list[int], list[frozenset[str]]] | None = None  # found on first need


def is_rewritten(code: CodeType) -> bool:
    return bool(code.co_consts) and type(code.co_consts[-1]) is Rewritten


def rewritten_frames(entry: CodeType | None = None) -> list[FrameType]:
    """From the innermost, and as far as the nearest frame of the `entry`."""
    frames, frame = [], sys._getframe().f_back
    while frame and frame.f_code is not entry:
        constants = frame.f_code.co_consts
        if constants and type(constants[-1]) is Rewritten:
            frames.append(frame)
        frame = frame.f_back
    return frames


@lru_cache(256)
def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text)


def _unnamed(names: frozenset[str], values: Iterable[object]) -> frozenset[str]:
    """A formula in a string may name a variable."""
    for x in values:
        if type(x) is str:
            names = names.difference(_words(x) if len(x) < MAX_FORMULA else names)
    return names


def _analysed(code: CodeType) -> tuple[list[int], list[frozenset[str]]]:
    """The offsets of the instructions, and the variables that are dead before each."""
    instructions = disassemble(code)
    names = frozenset(() if _INSPECTING & set(code.co_names) else code.co_varnames)
    names -= {*code.co_varnames[:1]} if "super" in code.co_names else set()  # which reads `self`
    names = _unnamed(names - {*code.co_cellvars}, code.co_consts)
    bits = {name: 1 << number for number, name in enumerate(names)}
    live: dict[Instruction | None, int] = dict.fromkeys([*instructions, None], 0)
    has_changed = True
    while has_changed:
        has_changed = False
        for each, following in reversed([*pairwise([*instructions, None])]):
            assert each
            found = live[each.target] | (0 if each.name.startswith(ENDS_FLOW) else live[following])
            if each.name.startswith("LOAD_FAST"):
                found |= bits.get(each.value, 0)
            elif each.name in ("STORE_FAST", "DELETE_FAST"):
                found &= ~bits.get(each.value, 0)
            found |= live[each.handler.target] if each.handler else 0
            has_changed |= found != live[each]
            live[each] = found
    dead = {mask: frozenset(x for x in names if not bits[x] & mask) for mask in {*live.values()}}
    return [each.offset for each in instructions], [dead[live[each]] for each in instructions]


def in_dead_variables(frames: Iterable[FrameType], holders: Container[int]) -> list[int]:
    """The identity of what each dead variable has, if that is a tracer or one of the `holders`."""
    found: list[int] = []
    for frame in frames:
        mark = (code := frame.f_code).co_consts[-1]
        offsets, dead = mark.liveness = mark.liveness or _analysed(code)
        if (names := dead[bisect_right(offsets, frame.f_lasti) - 1]) and not frame.f_trace:
            values = local_values(frame)
            visible = *values.values(), *map(frame.f_globals.get, code.co_names)
            if id(str) in map(id, map(type, visible)):  # a metaclass may have its own `==`
                names = _unnamed(names, visible)
            for x in map(values.get, names):
                if type(x) is Tracer or id(x) in holders:
                    found.append(id(x))
    return found

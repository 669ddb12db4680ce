"""Finds the tracers that only dead variables hold. Their values need never reach memory."""

import re
from bisect import bisect_right
from collections import Counter
from functools import lru_cache
from types import CodeType, FrameType

from opskit.fusion.tracer import Tracer, is_rewritten
from opskit.internals.cpython_bytecode import ENDS_FLOW, Instruction, disassemble
from opskit.internals.cpython_objects import local_values, references_to

# Code that uses one of these may read any variable by its name.
_INSPECTING = {"locals", "vars", "eval", "exec", "breakpoint", "query", "evaluate", "set_trace"}
_INSPECTING |= {"f_locals", "_getframe", "currentframe"}


def _reads_and_writes(instruction: Instruction) -> tuple[set[str], set[str]]:
    name, value = instruction.name, instruction.value
    names = value if type(value) is tuple else (value,)
    if name == "STORE_FAST_LOAD_FAST":
        return {names[1]}, {names[0]}
    if name.startswith("LOAD_FAST"):
        return set(names), set()
    return set(), set(names) if name.startswith(("STORE_FAST", "DELETE_FAST")) else set()


def _words(texts: list[object]) -> set[str]:
    return {word for text in texts if type(text) is str for word in re.findall(r"\w+", text)}


@lru_cache(1024)
def _analysed(code: CodeType, _identity: int) -> tuple[list[int], list[frozenset[str]]]:
    """The offsets of the instructions, and the variables that are dead before each."""
    instructions = disassemble(code)
    live = {each: set[str]() for each in instructions}
    effects = list(map(_reads_and_writes, instructions))
    steps = list(zip(instructions, [*instructions[1:], None], effects, strict=True))
    has_changed = True
    while has_changed:
        has_changed = False
        for each, following, (reads, writes) in reversed(steps):
            successors = [each.target, None if each.name.startswith(ENDS_FLOW) else following]
            found = set().union(*(live[x] for x in successors if x)) - writes | reads
            found |= live[each.handler.target] if each.handler else set()
            has_changed |= found != live[each]
            live[each] = found
    names = frozenset(() if _INSPECTING & set(code.co_names) else code.co_varnames)
    names -= {*code.co_cellvars, *_words([x.value for x in instructions if x.name == "LOAD_CONST"])}
    return [each.offset for each in instructions], [names - live[each] for each in instructions]


def _in_dead_variables(frame: FrameType) -> list[int]:
    """The identity of each one's tracer. A formula in a string may name a variable, too."""
    offsets, dead = _analysed(code := frame.f_code, id(code))
    if not (names := dead[bisect_right(offsets, frame.f_lasti) - 1]):
        return []
    values = local_values(frame)
    names -= _words([*values.values(), *map(frame.f_globals.get, code.co_names)])
    return [id(x) for name in names if type(x := values.get(name)) is Tracer]


def without_the_dead(tracers: list[Tracer], frame: FrameType | None) -> None:
    """Remove them from the list, which is in the order of their making."""
    counts = Counter[int]()
    while frame:
        if is_rewritten(frame.f_code) and not frame.f_trace:
            counts.update(_in_dead_variables(frame))
        frame = frame.f_back
    for at in reversed(range(len(tracers))):
        if counts[id(tracers[at])] == references_to(tracers, at):
            dead = tracers.pop(at)
            dead.position = dead.base = dead.selection = None  # it has kept others alive

"""Rewrites a function's bytecode, so that each instruction first shows its operands to a hook.

The hook returns the operands that the instruction is then run on, in the function's own frame. So
tracebacks, warnings, closures and `super()` work as ever, and no source is needed.

A span of straight code first shows all its operands to one hook, which mostly spares the others.

Each loop also gets a copy of its original instructions, which takes over once the loop has shown
that it has nothing to fuse. Code with an instruction that is not listed here is not rewritten.

A module's code is rewritten likewise, but none of its variables ever holds a tracer.
"""

import inspect
import sys
from collections import Counter
from copy import copy
from dataclasses import replace
from itertools import pairwise
from types import CodeType

import numpy as np

from opskit.capture import hooks, iteration, operations
from opskit.capture.frames import Rewritten
from opskit.capture.instructions import (
    SUBSCRIPT,
    UNARY,
    is_subscript,
    overwrites,
    simple_instructions,
)
from opskit.capture.spans import Reach, Span, Spans, pads_a_call
from opskit.internals.cpython_bytecode import (
    ENDS_FLOW,
    Handler,
    Instruction,
    assemble,
    disassemble,
    is_known_format,
    stack_depths,
    stack_effect,
)
from opskit.runtime.error_state import PACKAGE
from opskit.trace.tree import Site

# These only move references within the frame, or take no value that could be an array.
_UNHOOKED = """
    NOP RESUME NOT_TAKEN POP_TOP COPY SWAP END_FOR POP_ITER MAKE_CELL COPY_FREE_VARS
    LOAD_CONST LOAD_SMALL_INT LOAD_COMMON_CONSTANT LOAD_ASSERTION_ERROR LOAD_BUILD_CLASS
    LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR STORE_FAST
    DELETE_FAST LOAD_DEREF LOAD_CLOSURE DELETE_DEREF DELETE_GLOBAL MAKE_FUNCTION
    SET_FUNCTION_ATTRIBUTE BUILD_STRING KW_NAMES PRECALL CALL CALL_KW
    JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_NONE
    POP_JUMP_BACKWARD_IF_NOT_NONE RETURN_VALUE RETURN_CONST RETURN_GENERATOR
    PUSH_EXC_INFO POP_EXCEPT CHECK_EXC_MATCH RERAISE LOAD_NAME DELETE_NAME SETUP_ANNOTATIONS
"""
_TESTS = """
    TO_BOOL UNARY_NOT POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP
    POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_TRUE
    POP_JUMP_BACKWARD_IF_FALSE
"""
# For each other instruction: how many operands its hook takes, and the hook.
_HOOKS: dict[str, tuple[int, hooks.Hook]] = {
    **dict.fromkeys(_TESTS.split(), (1, hooks.TRUTH)),
    **dict.fromkeys(["CONVERT_VALUE", "FORMAT_SIMPLE"], (1, hooks.FORMAT)),
    **dict.fromkeys(["STORE_GLOBAL", "STORE_NAME", "STORE_DEREF"], (1, hooks.STORE)),
    "MAP_ADD": (2, hooks.STORE),
    **dict.fromkeys(["LIST_EXTEND", "LIST_TO_TUPLE", "DICT_MERGE", "DICT_UPDATE"], (1, hooks.COPY)),
    **dict.fromkeys(["DELETE_ATTR", "SET_ADD", "SET_UPDATE", "IMPORT_FROM"], (1, hooks.OTHER)),
    **dict.fromkeys(["GET_LEN", "MATCH_MAPPING", "MATCH_SEQUENCE"], (1, hooks.OTHER)),
    **dict.fromkeys(["DELETE_SUBSCR", "MATCH_KEYS", "IMPORT_NAME"], (2, hooks.OTHER)),
    **dict.fromkeys(["CHECK_EG_MATCH", "PREP_RERAISE_STAR", "CALL_INTRINSIC_2"], (2, hooks.OTHER)),
    "IMPORT_STAR": (1, hooks.OTHER),
    "BUILD_TEMPLATE": (2, hooks.OTHER),
    "GET_ITER": (1, iteration.Iterate()),
    "UNPACK_EX": (1, hooks.COPY),
    "MATCH_CLASS": (3, hooks.OTHER),
    "WITH_EXCEPT_START": (1, hooks.EXIT),
    "FORMAT_WITH_SPEC": (2, hooks.FORMAT),
    "CONTAINS_OP": (2, hooks.CONTAINS),
    "IS_OP": (2, hooks.Identity()),
    "BEFORE_WITH": (1, hooks.Enter()),
    "YIELD_VALUE": (1, iteration.Yield()),
    "STORE_SUBSCR": (3, operations.SetItem()),
    **{name: (1, operations.UnaryOperator(function)) for name, function in UNARY.items()},
}
_DISPLAYS = {"BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP"}
_UNHOOKED_NAMES = frozenset(_UNHOOKED.split())
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_UNARY_POSITIVE = 5  # as an argument of CALL_INTRINSIC_1
_NULL_FOLLOWS_CALLEE = sys.version_info >= (3, 13)
_IF_TRUE = "POP_JUMP_IF_TRUE" if sys.version_info >= (3, 12) else "POP_JUMP_FORWARD_IF_TRUE"
_IF_NONE = _IF_TRUE.replace("TRUE", "NONE")
_LOAD_CELL = "LOAD_FAST" if sys.version_info >= (3, 13) else "LOAD_CLOSURE"
_ITERATOR_DEPTH = 2 if sys.version_info >= (3, 15) else 1  # it has an index above it
MAX_FUNCTIONS = 4096
# By identity, since code from two files may be equal, and hashing it takes a microsecond.
_known: dict[int, tuple[CodeType, tuple[CodeType, bool] | None]] = {}
_BINDINGS = ("STORE_FAST", "STORE_DEREF")
_RELEASES = ("DELETE_FAST", "DELETE_DEREF", "DELETE_GLOBAL", "DELETE_NAME")


class _UnknownInstructionError(Exception):
    pass


def _subscript() -> Instruction:
    return Instruction(SUBSCRIPT.name, SUBSCRIPT.arg)


def _drop(count: int) -> list[Instruction]:
    """So many values from below the top one."""
    pops = [Instruction("POP_TOP") for _ in range(count)]
    return [Instruction("SWAP", count + 1), *pops] if count else []


class _Rewriter:
    """Gives each instruction's replacement.

    The interpreter pads a call with a NULL, which no tuple may hold. Here a constant takes its
    place until the call's hook has run.
    """

    def __init__(self, code: CodeType) -> None:
        self.code, self.constants = code, list(code.co_consts)
        self.original = simple_instructions(code)
        self._depths = stack_depths(code, self.original)
        self._bindings = Counter(x.value for x in self.original if x.name in _BINDINGS)
        self._bindings.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        self._latest = hooks.Hook()  # that was put into the code

    def load(self, constant: object) -> Instruction:
        self.constants.append(constant)
        return Instruction("LOAD_CONST", len(self.constants) - 1)

    def _ask_about(self, count: int, hook: hooks.Hook) -> list[Instruction]:
        """Replace the top `count` operands by `hook[operands]`."""
        if count > 1 and type(hook) is hooks.Barrier:
            hook = hooks.Barriers(hook)
        self._latest = hook = copy(hook)
        hook.is_users = not self.code.co_filename.startswith(PACKAGE)
        hook.stands_in = not hook.is_users
        call = [self.load(hook), Instruction("SWAP", 2), _subscript()]
        return [Instruction("BUILD_TUPLE", count), *call] if count > 1 else call

    def _unless_done(self, count: int, hook: hooks.Hook, done: Instruction) -> list[Instruction]:
        test = [Instruction("UNPACK_SEQUENCE", 2), Instruction(_IF_TRUE, target=done)]
        return [*self._ask_about(count, hook), *test]

    def hook(self, count: int, hook: hooks.Hook, *then: Instruction) -> list[Instruction]:
        """`then` runs on the values that the hook gives. Several come back reversed."""
        unpack = [Instruction("UNPACK_SEQUENCE", count)] if count > 1 else []
        if not isinstance(hook, hooks.Shortcut):
            return [*self._ask_about(count, hook), *unpack, *then]
        if type(hook) in (operations.SetItem, operations.SetAttribute):  # which have no result
            done, then = Instruction("POP_TOP"), (*then, self.load(None))
        else:
            done = Instruction("NOP")
        return [*self._unless_done(count, hook, done), *unpack, *then, done]

    def ask(self, hook: hooks.Hook) -> list[Instruction]:
        """Push the answer of a hook that takes no operand."""
        return [self.load(hook), Instruction("COPY", 1), _subscript()]

    def show(self, loads: list[Instruction], hook: hooks.Hook) -> list[Instruction]:
        """Show a hook what `loads` push, and leave the stack as it was."""
        return [*loads, *self.hook(1, hook), Instruction("POP_TOP")]

    def _below_callee(self) -> list[Instruction]:
        return [self.load(hooks.NULL), Instruction("SWAP", 2)]

    def _call(self, count: int, hook: hooks.Hook, arguments: int, last: int) -> list[Instruction]:
        """With the real NULL, a call of a Python function takes no room on the C stack."""
        unpack = Instruction("UNPACK_SEQUENCE", 2)
        null = [Instruction("PUSH_NULL"), Instruction("SWAP", 2)]
        callee = [unpack, *null] if _NULL_FOLLOWS_CALLEE else [*null, unpack]
        asking = self._unless_done(count, hook, self.original[last + 1])
        return [*asking, *callee, Instruction("UNPACK_SEQUENCE", arguments)]

    def _call_hook(self, at: int) -> list[Instruction]:
        """It stands before the instructions that prepare a call, which must stay together."""
        group = self.original[at : at + 3]
        names, earlier = [each.name for each in group], self.original[at - 1].name
        if names[0] == "KW_NAMES" or names[:2] == ["LOAD_CONST", "CALL_KW"]:
            keywords = self.code.co_consts[group[0].arg]
        elif names[0] in ("PRECALL", "CALL") and earlier not in ("KW_NAMES", "PRECALL"):
            keywords = ()
        else:
            return []
        last = next(k for k, name in enumerate(names) if name in ("CALL", "CALL_KW"))
        return self._call(
            group[last].arg + 2, operations.Call(keywords), group[last].arg, at + last
        )

    def _starred_call(self, at: int) -> list[Instruction]:
        has_keywords = self.original[at].arg & 1 or sys.version_info >= (3, 14)
        keywords = [] if has_keywords else [Instruction("BUILD_MAP", 0)]
        call = replace(self.original[at], arg=int(sys.version_info < (3, 14)))
        return [*keywords, *self._call(4, operations.StarredCall(), 2, at), call]

    def _cell(self, number: int) -> list[Instruction]:
        cells = [Instruction(_LOAD_CELL, number), Instruction("BUILD_LIST", 1)]
        return self.show(cells, hooks.Cell())

    def _parameters(self) -> list[Instruction]:
        """The interpreter itself has put some of the arguments into cells, a tuple or a dict."""
        code, result = self.code, list[Instruction]()
        first = code.co_argcount + code.co_kwonlyargcount
        stars = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
        for number, name in enumerate(code.co_varnames[: first + stars]):
            is_cell = name in code.co_cellvars
            if number >= first:
                load = Instruction("LOAD_DEREF" if is_cell else "LOAD_FAST", number)
                result += self.show([load], hooks.Display())
            if is_cell:
                result += self._cell(number)
        return result

    def _hook_for(self, instruction: Instruction) -> tuple[int, hooks.Hook]:
        name, arg = instruction.name, instruction.arg
        if name in _HOOKS:
            return _HOOKS[name]
        if is_subscript(instruction):
            return 2, operations.GetItem()
        if name in ("BINARY_OP", "COMPARE_OP"):
            return 2, operations.BinaryOperator(instruction.value)
        if name == "CALL_INTRINSIC_1":
            return _HOOKS["UNARY_POSITIVE"] if arg == _UNARY_POSITIVE else (1, hooks.COPY)
        if name == "UNPACK_SEQUENCE":
            return 1, iteration.Unpack(arg)
        if name == "STORE_ATTR":
            return 2, operations.SetAttribute(instruction.value)
        if name == "FORMAT_VALUE":
            return 1 + (arg >> 2 & 1), hooks.FORMAT
        if name == "BUILD_INTERPOLATION":
            return 2 + (arg & 1), hooks.OTHER
        if name in ("RAISE_VARARGS", "BUILD_SET"):
            return arg, hooks.OTHER
        raise _UnknownInstructionError(name)

    def _release(self, at: int) -> list[Instruction]:
        """Before an object may die."""
        if (name := self.original[at].name) in ("RETURN_VALUE", "RETURN_CONST"):
            if self.code.co_flags & inspect.CO_GENERATOR:
                return self.show([self.load(None)], iteration.Yield())
            return [*self.ask(hooks.Release(is_return=True)), Instruction("POP_TOP")]
        if overwrites(self.original[at - 1], self.original[at]) or name in _RELEASES:
            return [*self.ask(hooks.Release(is_return=False)), Instruction("POP_TOP")]
        if name in _BINDINGS and self._bindings[self.original[at].value] > 1:
            return [*self.ask(hooks.Rebind()), Instruction("POP_TOP")]
        return []

    def _binds_in_module(self, at: int) -> bool:
        """Whether a comprehension in a module's code stores an item, from Python 3.12 on.

        The stores after its loop put earlier values back, which may be NULL.
        """
        if self.code.co_flags & inspect.CO_OPTIMIZED:
            return False
        if not self.original[at].name.startswith("STORE_FAST"):
            return False
        while self.original[at].name.startswith(("STORE_FAST", "SWAP", "NOP")):
            at -= 1
        return self.original[at].name not in ("END_FOR", "POP_TOP", "POP_ITER")

    def replacement(self, at: int) -> list[Instruction]:
        instruction = replace(self.original[at])
        name, arg = instruction.name, instruction.arg
        following = self.original[(at + 1) % len(self.original)]
        if name == "RESUME" and not arg & 3:
            return [instruction, *self._parameters()]
        if self._binds_in_module(at):  # `f_locals` cannot write it, so a tracer would stay there
            return self.hook(1, hooks.STORE, instruction)
        if name in _UNHOOKED_NAMES:
            return [*self._call_hook(at), *self._release(at), instruction]
        if name == "STORE_DEREF" and instruction.value in self.code.co_cellvars:
            return [*self._release(at), instruction, *self._cell(arg)]
        if name == "FOR_ITER":
            next_item = iteration.NextItem(following.name == "UNPACK_SEQUENCE")
            return [*self.show([Instruction("COPY", _ITERATOR_DEPTH)], next_item), instruction]
        if name == "PUSH_NULL":
            if following.name == "FOR_ITER":  # it stands for the index
                return [instruction]
            if following.name == "CALL_FUNCTION_EX":  # it stands for the keywords
                return [Instruction("BUILD_MAP", 0)]
            return self._below_callee() if _NULL_FOLLOWS_CALLEE else [self.load(hooks.NULL)]
        if name == "LOAD_GLOBAL":
            return [replace(instruction, arg=arg & ~1), *(self._below_callee() if arg & 1 else [])]
        if name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            has_flag = sys.version_info >= (3, 12)
            is_method = bool(arg & 1) if name == "LOAD_SUPER_ATTR" else pads_a_call(instruction)
            reading: hooks.Hook = operations.GetAttribute(instruction.value, is_method)
            if name == "LOAD_SUPER_ATTR":
                reading = operations.Super(instruction.value)
            load = Instruction(name.replace("METHOD", "ATTR"), arg & ~int(has_flag))
            hooked = self.hook(1, reading, load)
            if name != "LOAD_SUPER_ATTR" and self.original[at - 1].name.startswith("LOAD_"):
                # Most are of `np`, which needs no hook.
                test = [Instruction("COPY", 1), self.load(np), Instruction("IS_OP")]
                hooked[:0] = [*test, Instruction(_IF_TRUE, target=load)]
            return [*hooked, *(self._below_callee() if is_method else [])]
        if name == "LOAD_SPECIAL":
            return [*self.hook(1, hooks.SpecialMethod(arg)), *self._below_callee()]
        if name == "CALL_FUNCTION_EX":
            return self._starred_call(at)
        if name == "BUILD_SLICE":
            return [instruction, *self.hook(1, hooks.Slice())]
        if name in _DISPLAYS:  # a subscript's hook looks into its key by itself
            is_key = name == "BUILD_TUPLE" and is_subscript(following)
            keys = self.hook(2 * arg, hooks.Keys()) if arg and name == "BUILD_MAP" else []
            after = self.hook(1, hooks.Display()) if arg and not is_key else []
            return [*keys, instruction, *after]
        if name == "LIST_APPEND":
            return [instruction, *self.show([Instruction("COPY", arg)], hooks.Append())]
        count, hook = self._hook_for(instruction)
        return self.hook(count, hook, instruction) if count else [instruction]

    def _as_written(self, span: Span) -> list[Instruction]:
        """Its own instructions. A tuple that stays below them has the values of any tracers."""
        found, depth = list[Instruction](), 1
        numbers = {getattr(x, "value", x): number for number, x in enumerate(span.operands)}

        def operand(key: object) -> list[Instruction]:
            return [Instruction("COPY", depth), self.load(numbers[key]), _subscript()]

        for taken in [x for x in reversed(span.operands) if type(x) is int]:
            found, depth = found + operand(taken), depth + 1
        for each in self.original[span.first : span.last + 1]:
            if each.name.startswith("LOAD_FAST") and each.value in numbers:
                found += operand(each.value)  # only a local can keep a tracer past a flush
            else:
                found.append(replace(each))
            if each.name == "STORE_FAST":
                numbers.pop(each.value, None)
            depth += stack_effect(each)
        return found + ([Instruction("POP_TOP")] if depth == 1 else _drop(1))

    def _join(self, span: Span, parts: list[list[Instruction]]) -> None:
        """Put one hook before the `parts` that replace a span's instructions."""
        by_parts, done, first = (
            Instruction("POP_TOP"),
            Instruction("NOP"),
            self.original[span.first],
        )
        recorded = Instruction("UNPACK_SEQUENCE", len(span.results))
        # The error of an unbound variable is raised again, after the operations before it.
        handler, before = Handler(by_parts, self._depths[first], False), list[Instruction]()
        for x in span.operands:
            if isinstance(x, int):
                before.append(Instruction("COPY", x + len(before)))
            else:
                before.append(Instruction(x.name, x.arg - pads_a_call(x), x.value, None, handler))
        before += [Instruction("BUILD_TUPLE", len(span.operands))]
        before += self._ask_about(1, operations.Expression(span.operations, span.results))
        before += [Instruction("COPY", 1), Instruction(_IF_NONE, target=by_parts)]
        before += _drop(sum(type(x) is int for x in span.operands))
        before += [Instruction("UNPACK_SEQUENCE", 2), Instruction(_IF_TRUE, target=recorded)]
        for each in (*before, by_parts):
            each.position = first.position
        before += [*self._as_written(span), Instruction("JUMP_FORWARD", target=done), recorded]
        before += [*map(replace, span.sinks), Instruction("JUMP_FORWARD", target=done), by_parts]
        for earlier, each in pairwise(before):  # so that a debugger sees the lines in turn
            each.position = each.position or (first if each is recorded else earlier).position
        parts[span.first][:0] = before
        parts[span.last].append(done)

    def loops(self) -> dict[int, int]:
        """Each loop's last instruction, by its first. The way back from a handler is no loop."""
        index = {each: at for at, each in enumerate(self.original)}
        ends, unvisited, reached = dict[int, int](), [0], set()
        while unvisited:
            if (at := unvisited.pop()) not in reached:
                reached.add(at)
                each = self.original[at]
                unvisited += [at + 1] * (not each.name.startswith(ENDS_FLOW))
                if each.target:
                    unvisited.append(to := index[each.target])
                    if to <= at:
                        ends[to] = max(at, ends.get(to, at))
        if sys.version_info >= (3, 12):  # FOR_ITER skips what it expects at its target
            for first in ends:
                for at, each in enumerate(self.original[first:], first):
                    if at <= ends[first] and each.name == "FOR_ITER" and each.target:
                        ends[first] = max(ends[first], index[each.target] + _NULL_FOLLOWS_CALLEE)
        return ends

    def plain_copy(
        self, first: int, last: int, labels: dict[Instruction, Instruction]
    ) -> list[Instruction]:
        """A loop as it was written. Every way out leads back into the rewritten code."""
        copies = {each: replace(each) for each in self.original[first : last + 1]}

        def way_back(to: Instruction) -> Instruction:
            jump = replace(to, name="JUMP_BACKWARD", target=labels[to])
            _relink(jump, labels)
            return jump

        exits = [way_back(to) for to in self.original[last + 1 : last + 2]]
        for each in copies.values():
            if each.target and each.target not in copies and "BACKWARD" not in each.name:
                exits.append(way_back(each.target))
                each.target = exits[-1]
            _relink(each, labels | copies)
        return [*copies.values(), *exits]

    def rewritten(self) -> CodeType:
        loops, parts, sites = self.loops(), [], list[Site]()
        for at in range(len(self.original)):
            parts.append(self.replacement(at))
            sites.append(self._latest)
        has_locals = self.code.co_flags & inspect.CO_OPTIMIZED
        spans = Spans(self.original, sites, self.code.co_consts)
        found = spans.nested(Reach.STATEMENTS if has_locals else Reach.CALLS)
        for span in found:
            if self.original[span.first] in self._depths:  # or it is never reached
                self._join(span, parts)
        room = max([0, *(len(x.operands) + len(x.results) for x in found)])
        exits, rounds = dict[int, list[Instruction]](), dict[Instruction, Instruction]()
        for first in loops:  # a test on the way in and one for each round, which jump to the copy
            loop, exits[first] = iteration.Loop(), [Instruction(_IF_TRUE), Instruction(_IF_TRUE)]
            each_round = [*self.ask(loop), exits[first][1]]
            if self.original[first].name == "FOR_ITER":  # its hook is shown the iterator
                each_round[1].arg += _ITERATOR_DEPTH
            rounds[self.original[first]] = each_round[0]
            parts[first][:0] = [*self.ask(iteration.LoopEntry(loop)), exits[first][0], *each_round]
        labels = {each: part[0] for each, part in zip(self.original, parts, strict=True)}
        instructions = []
        for each, part in zip(self.original, parts, strict=True):
            for new in part:
                new.position, new.handler = (
                    new.position or each.position,
                    new.handler or each.handler,
                )
                if new.target in rounds and "BACKWARD" in new.name:
                    new.target = rounds[new.target]
                _relink(new, labels)
            instructions += part
        hooked = len(instructions)
        for first, last in loops.items():
            plain = self.plain_copy(first, last, labels | rounds)
            for jump in exits[first]:
                jump.target = plain[0]
            instructions += plain
        code = assemble(
            self.code,
            instructions,
            co_consts=tuple(self.constants),
            co_stacksize=self.code.co_stacksize + 4 + room,
        )
        is_generator = loops and code.co_flags & inspect.CO_GENERATOR
        mark = Rewritten(disassemble(code)[hooked].offset if is_generator else len(code.co_code))
        return code.replace(co_consts=(*self.constants, mark))

    def has_try(self) -> bool:
        """The handler of a `with` statement does not count: its hook sees the context manager."""
        pairs = zip(self.original, self.original[1:], strict=False)
        return any(x.name == "PUSH_EXC_INFO" and y.name != "WITH_EXCEPT_START" for x, y in pairs)


def _relink(instruction: Instruction, labels: dict[Instruction, Instruction]) -> None:
    if instruction.target:
        instruction.target = labels.get(instruction.target, instruction.target)
    if handler := instruction.handler:
        instruction.handler = handler._replace(target=labels.get(handler.target, handler.target))


def _rewrite(code: CodeType) -> tuple[CodeType, bool] | None:
    is_generator = code.co_flags & _SUSPENDS and code.co_name != "<genexpr>"
    if is_generator or not is_known_format():
        return None
    rewriter = _Rewriter(code)
    try:
        return rewriter.rewritten(), rewriter.has_try()
    except _UnknownInstructionError:
        return None


def rewrite(code: CodeType) -> tuple[CodeType, bool] | None:
    """The rewritten code and whether it has a `try`, or None if it cannot be rewritten."""
    if not (known := _known.get(id(code))):
        if len(_known) >= MAX_FUNCTIONS:
            _known.clear()
        known = _known[id(code)] = code, _rewrite(code)
    return known[1]

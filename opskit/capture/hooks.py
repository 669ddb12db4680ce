"""What rewritten code shows its operands to, just before each instruction.

`hook[operands]` returns the real values for the instruction to run on. Unless that is one of the
few harmless ones here, all that is pending has run by then. So no other code ever meets a tracer.

A `Shortcut` may spare the instruction. It returns `(True, result)` or `(False, real values)`.
"""

import operator
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from types import CellType, MethodType, ModuleType
from typing import Any

import numpy as np
from numpy import ndarray

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.producers import is_on_device
from opskit.capture import attributes, calls, objects
from opskit.capture.calls import SEQUENCES, Redirect, is_rewritten_generator
from opskit.capture.capture import IDLE_ROUNDS, Capture, is_inert, running
from opskit.capture.containers import is_container
from opskit.capture.helpers import ABSENT, class_attribute
from opskit.internals.cpython_objects import references_to
from opskit.trace.operands import ARRAYS, NUMBERS, is_pending, real
from opskit.trace.rules.operators import BY_SYMBOL
from opskit.trace.symbols import NEEDS_REDUCTION, Scalar
from opskit.trace.table import ATTRIBUTES, FUNCTIONS, NATIVE, Rule
from opskit.trace.tree import ROOT, Site, Tracer

Answer = tuple[bool, Any]
# On the stack in place of the interpreter's own, which no tuple may hold. From Python 3.14 on,
# the handler of a `with` statement calls it, with `__exit__` as the first argument.
NULL = partial(operator.call)
STORED = "an array is stored outside the function's own variables"
MAX_ROWS = 16  # of a pending array that is iterated over
_GETITEM, _SETITEM = FUNCTIONS[id(operator.getitem)], FUNCTIONS[id(operator.setitem)]
_NUMBERS = NUMBERS | {bool}
_TRACED = _NUMBERS | ARRAYS | {Tracer}
_COMPARISONS = ("<", "<=", "==", "!=", ">", ">=")
_BASIC = frozenset({int, slice, str, type(None), type(...), np.int64})
_ITERATORS: set[type] = {
    type(iter(x)) for x in list[Any](([], (), {}, {}.values(), range(0), reversed([])))
}
_ITERATORS |= {list, tuple, str, range}  # which Python 3.15 walks without an iterator
_PAIRING = {zip, enumerate, type(iter({}.items()))}  # their tuples would hide a tracer
_OVER_ARRAY = type(iter(np.empty(0)))
_VIEWS = tuple(type(getattr({}, name)()) for name in ("items", "keys", "values"))
_SPECIAL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")


class Hook(Site):
    def __getitem__(self, operands: Any) -> Any:
        raise NotImplementedError


class Shortcut(Hook):
    pass


class Barrier(Hook):
    """For an instruction that is never recorded. Pending steps run first, unless it is harmless."""

    def __init__(
        self, cause: str, is_harmless: Callable[[Capture, Any], bool], reads: bool = False
    ):
        self._cause, self._is_harmless, self._reads = cause, is_harmless, reads

    def __getitem__(self, x: Any) -> Any:
        capture = running.capture
        if capture.state is not ROOT and not self._is_harmless(capture, x):
            capture.interrupt(self._cause, (x,) if self._reads else ())
        return real(x) if type(x) is Tracer else x


class Barriers(Hook):
    """The same for an instruction of several operands."""

    def __init__(self, each: Hook) -> None:
        self._each = each

    def __getitem__(self, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple([self._each[x] for x in operands[::-1]])


def _is_inert(_: Capture, x: object) -> bool:
    return is_inert(x)


def _never(_: Capture, x: object) -> bool:
    return False


def _is_transparent(capture: Capture, iterator: Any, is_unpacked: bool = False) -> bool:
    """Whether Python takes its next item without running other code or missing a write."""
    kind = type(iterator)
    if kind in _PAIRING and (is_unpacked or not capture.holders):
        parts = iterator.__reduce__()[1] if kind in (zip, enumerate) else ()
        return all(type(x) is int or _is_transparent(capture, x) for x in parts)
    if kind is _OVER_ARRAY:
        arrays = iterator.__reduce__()[1]
        return all(type(x) is ndarray for x in arrays) and capture.may_read(arrays)
    return kind in _ITERATORS


def _is_iterable(capture: Capture, x: Any) -> bool:
    """Making its iterator takes no item."""
    x = x.value if type(x) is Tracer else x
    is_known = type(x) in (*_VIEWS, *_PAIRING, *_ITERATORS, dict, ndarray)
    return is_known or is_rewritten_generator(x)


TRUTH = Barrier("bool() needs the values", lambda _, x: type(x) in SEQUENCES or is_inert(x), True)
FORMAT = Barrier("format() needs the values", _is_inert, True)
VALUE = Barrier("a key or a bound needs the values", _is_inert, True)
CONTAINS = Barrier("`in` needs the values", lambda _, x: type(x) is dict or is_inert(x), True)
ITERATE = Barrier("an object is iterated over", _is_iterable)
COPY = Barrier(
    "a sequence is unpacked",
    lambda capture, x: not capture.has_tracers(x) if type(x) in SEQUENCES else is_inert(x),
)
STORE = Barrier(STORED, _never)
OTHER = Barrier("other code runs", _never)
# Without handlers the context is harmless, and a step that raised here would keep it from ending.
EXIT = Barrier("other code runs", lambda capture, _: not capture.has_handlers)


class Identity(Hook):
    """A pending array is another object than all others. NumPy has only two bools."""

    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, ...]:
        x, y = operands
        if x is not None and y is not None and (is_pending(x) or is_pending(y)):
            capture = running.capture
            if all(is_pending(each) or type(each) in (bool, np.bool) for each in operands):
                symbols = capture.state.facts().symbols
                positions = [each.position for each in operands if is_pending(each)]
                if Scalar in {type(symbols.get(at)) for at in positions}:
                    capture.interrupt(NEEDS_REDUCTION)
        return x if is_pending(x) else real(x), y if is_pending(y) else real(y)


class Display(Hook):
    """After a tuple, list or dict is built."""

    def __getitem__(self, holder: Any) -> Any:
        return running.capture.hold(holder)


class Append(Hook):
    def __getitem__(self, holder: list[Any]) -> None:
        running.capture.hold(holder, holder[-1:])


class Cell(Hook):
    """After a store into one of the function's own cells."""

    def __getitem__(self, cells: list[CellType]) -> None:
        capture = running.capture
        if capture.state is not ROOT or capture.has_results:
            capture.holders.pop(id(cells[0]), None)
            is_shared = references_to(cells, 0) > 1  # with a closure, which a thread may be running
            if id(capture.hold(cells[0])) in capture.holders and is_shared:
                capture.interrupt(STORED)


class Slice(Hook):
    """After one is built. No slice keeps a tracer."""

    def __getitem__(self, x: slice) -> slice:
        if type(x.start) is Tracer or type(x.stop) is Tracer or type(x.step) is Tracer:
            return slice(VALUE[x.start], VALUE[x.stop], VALUE[x.step])
        return x


class Keys(Hook):
    """Before a dict is built from keys and values in turn. It hashes the keys."""

    def __getitem__(self, operands: tuple[Any, ...]) -> list[Any]:
        return [x if at % 2 else VALUE[x] for at, x in enumerate(operands)][::-1]


class Enter(Hook):
    def __getitem__(self, context: Any) -> Any:
        calls.enter(running.capture, context)
        return real(context)


class SpecialMethod(Hook):
    """From Python 3.14 on, a context manager's two methods are looked up, and then called."""

    def __init__(self, number: int) -> None:
        self._name = _SPECIAL_METHODS[number]

    def __getitem__(self, context: Any) -> Any:
        calls.enter(running.capture, context)
        kind = type(context := real(context))
        if (method := class_attribute(kind, self._name)) is ABSENT:
            raise TypeError(
                f"{kind.__name__!r} object does not support the context manager protocol"
            )
        return method.__get__(context, kind) if hasattr(method, "__get__") else method


class Release(Hook):
    """Before variables die, whose finalisers may read what is still to be written, or free it."""

    def __init__(self, is_return: bool) -> None:
        self._is_return = is_return

    def __getitem__(self, _: object) -> None:
        state = (capture := running.capture).state
        if state.borrows or (self._is_return and state.targets):
            capture.flush()


class LoopEntry(Hook):
    """True if the loop has had nothing to fuse, and is to run in its original instructions."""

    def __init__(self, loop: "Loop") -> None:
        self._loop = loop

    def __getitem__(self, _: object) -> bool:
        capture = running.capture
        rounds = capture.idle.get(self._loop, (0, 0))[1] if capture.state is ROOT else 0
        if rounds >= IDLE_ROUNDS:
            if capture.has_results:
                capture.show_locals([sys._getframe(1)])
            return True
        capture.idle[self._loop] = capture.activity, rounds
        return False


class Loop(Hook):
    """The same before each round. A flush here, and not just anywhere, lets traces repeat."""

    def __getitem__(self, _: object) -> bool:
        capture = running.capture
        activity, rounds = capture.idle.get(self) or (capture.activity, 0)
        if capture.state is not ROOT and capture.state.should_end(capture.activity - activity):
            capture.flush()
        rounds = rounds + 1 if activity == capture.activity else 0
        capture.idle[self] = capture.activity, rounds
        if rounds < IDLE_ROUNDS:
            return False
        capture.interrupt("a loop has nothing to fuse")
        capture.show_locals([sys._getframe(1)])
        return True


class NextItem(Hook):
    def __init__(self, is_unpacked: bool) -> None:
        self._is_unpacked = is_unpacked

    def __getitem__(self, iterator: Any) -> None:
        if type(iterator) in _ITERATORS:
            return
        capture = running.capture
        if is_rewritten_generator(iterator):
            consumer = sys._getframe(1)
            capture.consumers[id(iterator.gi_frame)] = id(consumer), consumer.f_lasti
        elif (capture.state is not ROOT or capture.consumers) and not _is_transparent(
            capture, iterator, self._is_unpacked
        ):
            capture.consumers.clear()
            capture.interrupt("an object is iterated over")


class Yield(Hook):
    """A generator expression leaves work pending only to the loop or hook that has resumed it."""

    REACH = 32  # bytes from that loop's hook to its FOR_ITER

    def __getitem__(self, x: Any) -> Any:
        capture, frame = running.capture, sys._getframe(1)
        consumer, at = capture.consumers.pop(id(frame), (None, 0))
        back = frame.f_back
        if back and id(back) == consumer and (at is None or 0 < back.f_lasti - at <= self.REACH):
            return x
        capture.interrupt("a generator yields to other code")
        return real(x)


def _rows(capture: Capture, site: Site, x: Any) -> list[Any] | None:
    """The views that iterating over a short pending array would give."""
    if not is_pending(x) or capture.containers:
        return None
    shape = capture.step(site, ATTRIBUTES["shape"], (x,))
    if shape is NATIVE or len(shape) < 2 or shape[0] > MAX_ROWS:
        return None
    rows: list[Any] = []
    for at in range(shape[0]):
        rows.append(calls.result_of(capture, site, operator.getitem, (x, at)))
        capture.hold(rows, rows[-1:])
    return rows


class Iterate(Hook):
    def __getitem__(self, x: Any) -> Any:
        return x if type(x) is range else _rows(running.capture, self, x) or ITERATE[x]


class Unpack(Hook):
    """Before `x, y = ...`. Takes the items of a generator expression or a `map`, even tracers."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __getitem__(self, x: Any) -> Any:
        if type(x) in (tuple, list) or (isinstance(x, tuple) and objects.is_named_tuple(type(x))):
            return x
        capture, items = running.capture, list[Any]()
        parts: Any = x.__reduce__()[1] if type(x) is map else [None]
        function, *sources = parts
        if len(sources) == 1 and type(sources[0]) in _ITERATORS:
            for item in islice(sources[0], self._count + 1):
                items.append(calls.result_of(capture, self, function, (item,)))
                capture.hold(items, items[-1:])
        elif is_rewritten_generator(x):
            while len(items) <= self._count and x.gi_frame:
                if not is_rewritten_generator(x):
                    capture.interrupt("an object is iterated over")
                capture.consumers[id(x.gi_frame)] = id(sys._getframe()), None
                items += islice(x, 1)
                capture.hold(items, items[-1:])
        elif rows := _rows(capture, self, x):
            items = rows
        else:
            is_read = type(x) in ARRAYS and capture.may_read([x])
            return x if is_read else (COPY if not is_pending(x) else OTHER)[x]
        return iter(items)  # a list would change the words of an error


class UnaryOperator(Shortcut):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._rule, self._name = FUNCTIONS[id(function)], f"__{function.__name__}__"

    def __getitem__(self, x: Any) -> Answer:
        if type(x) in _NUMBERS:
            return False, x
        capture = running.capture
        if type(x) in _TRACED or (result := objects.apply_method(capture, self._name, x)) is NATIVE:
            result = capture.step(self, self._rule, (x,))
        return (False, real(x)) if result is NATIVE else (True, result)


class BinaryOperator(Shortcut):
    def __init__(self, symbol: str) -> None:
        self._rule, self._symbol = FUNCTIONS[id(BY_SYMBOL[symbol])], symbol

    def __getitem__(self, operands: tuple[Any, Any]) -> Answer:
        x, y = operands
        if type(x) in _NUMBERS and type(y) in _NUMBERS:
            return False, (y, x)
        capture = running.capture
        if (type(x) in _TRACED and type(y) in _TRACED) or (
            result := self._on_objects(x, y)
        ) is NATIVE:
            result = capture.step(self, self._rule, operands, ())
        if result is not NATIVE:
            return True, result
        return False, (real(y) if type(y) is Tracer else y, real(x) if type(x) is Tracer else x)

    def _on_objects(self, x: Any, y: Any) -> Any:
        capture, function, symbol = running.capture, self._rule.function, self._symbol
        if type(x) in (list, tuple) and symbol in ("+", "*") and type(y) in (type(x), int):
            return capture.hold(function(x, y))
        if symbol in _COMPARISONS or type(x) is str:
            return NATIVE
        return objects.operate(capture, function, symbol, x, y)


def _is_array(capture: Capture, x: Any) -> bool:
    if type(x) is Tracer:
        return (
            not capture.containers if x.value is None else type(x.value) in (*ARRAYS, DeviceArray)
        )
    return type(x) in ARRAYS or (capture.on_device and is_on_device(x))


def _is_basic(key: Any) -> bool:
    return _BASIC.issuperset(map(type, key)) if type(key) is tuple else type(key) in _BASIC


class Subscript(Shortcut):
    """If its key `is_literal`, as a stencil's are, a pending array's step has no guards on it."""

    def __init__(self, is_literal: bool) -> None:
        self._is_literal = is_literal
        self._at_key: Rule | None = None

    def _rule_at(self, key: object, general: Rule) -> Rule:
        def at_key(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda x, *value: function(x, key, *value)

        self._at_key = replace(
            general, function=at_key(general.function), record=at_key(general.record)
        )
        return self._at_key


class GetItem(Subscript):
    def __getitem__(self, operands: tuple[Any, Any]) -> Answer:
        (x, key), capture = operands, running.capture
        if type(x) is Tracer and type(x.value) is ndarray:
            x = x.value
        if type(x) in ARRAYS and (self._is_literal or _is_basic(key)):  # a view touches no element
            is_element = capture.state.targets and not isinstance(x[key], ndarray)
            if is_element and not capture.may_read([x]):
                capture.flush()
            return False, (key, x)
        if type(key) is tuple and not self._is_literal:
            capture.hold(key)
        if _is_array(capture, x):
            if self._is_literal:
                result = capture.step(self, self._at_key or self._rule_at(key, _GETITEM), (x,))
            else:
                result = capture.step(self, _GETITEM, (x, key))
            if result is not NATIVE:
                return True, result
        elif (
            type(x) not in SEQUENCES
            and (result := objects.apply_method(capture, "__getitem__", x, key)) is not NATIVE
        ):
            return True, result
        elif capture.state is not ROOT:
            is_sequence = type(x) in (*SEQUENCES, str, range)
            is_sequence = (
                is_sequence or class_attribute(type(x), "__getitem__") is tuple.__getitem__
            )
            if is_sequence and type(key) is slice and capture.has_tracers(x) and is_inert(key):
                return True, capture.hold(x[key])
            is_column = type(key) is str and not is_pending(x) and is_container(real(x))
            if not (is_sequence and is_inert(key)) and not is_column:
                read = (x,) if capture.is_container(x) else ()
                capture.interrupt("a subscript runs other code", read)
        return False, (real(key), real(x))


class SetItem(Subscript):
    def __getitem__(self, operands: tuple[Any, Any, Any]) -> Answer:
        (value, x, key), capture = operands, running.capture
        if type(x) is Tracer and type(x.value) is ndarray:
            x = x.value
        rule = _SETITEM
        args: tuple[object, ...] = x, key, value
        if type(x) in ARRAYS and (self._is_literal or _is_basic(key)):
            try:  # the trace then sees only the elements that are written
                args = x[key], ..., value
            except (IndexError, KeyError, TypeError, ValueError):  # NumPy words it below
                args = (None,)
        elif self._is_literal:
            rule, args = self._at_key or self._rule_at(key, _SETITEM), (x, value)
        elif type(key) is tuple:
            capture.hold(key)
        if _is_array(capture, args[0]):
            if capture.step(self, rule, args) is not NATIVE:
                return True, None
        elif capture.state is not ROOT:
            is_own = (
                type(x) in (list, dict) and type(key) in (int, str) and id(x) in capture.holders
            )
            if is_own and not capture.may_raise(capture.state.hazard):
                x[key] = value
                capture.hold(x)
                return True, None
            capture.interrupt(STORED)
        return False, (real(key), real(x), real(value))


class GetAttribute(Shortcut):
    def __init__(self, name: str, is_called: bool) -> None:
        self._name, self._is_called = name, is_called

    def __getitem__(self, x: Any) -> Answer:
        # Reading an array's attribute touches no element.
        if type(x) is ndarray or (type(x) is ModuleType and self._name in x.__dict__):
            return False, x
        result = attributes.get_attribute(running.capture, self, x, self._name, self._is_called)
        return (False, real(x)) if result is NATIVE else (True, result)


class SetAttribute(Shortcut):
    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, operands: tuple[Any, Any]) -> Answer:
        (value, x), capture = operands, running.capture
        if capture.state is not ROOT:
            if objects.assign(capture, x, self._name, value):
                return True, None
            if type(x) in (*ARRAYS, Tracer):
                capture.interrupt(f"assigning to {self._name} is not fused", (x,))
            capture.interrupt(STORED)
        return False, (real(x), real(value))


class Super(Hook):
    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, x: Any) -> Any:
        attributes.get_inherited(running.capture, x, self._name)
        return real(x)


class Call(Shortcut):
    """The last of its arguments have these `names`. Its real values are those, and the callee."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names

    def __getitem__(self, operands: tuple[Any, ...]) -> Answer:
        # Python gives a decorator or a comprehension its first argument in place of the NULL.
        first = 2 if operands[0] is NULL else 1
        function, args = operands[first - 1], operands[first:]
        result = calls.call(capture := running.capture, self, function, args, self._names)
        if result is NATIVE:
            if capture.has_results:
                function = real(function) if type(function) is Tracer else function
                args = tuple(map(real, args)) if Tracer in map(type, args) else args
        elif type(result) is Redirect:
            function = result.function
        else:
            return True, result
        if first == 1:
            bind = partial if args[0] is None else MethodType
            function, args = bind(function, args[0]), args[1:]
        return False, (args[::-1], function)


class StarredCall(Shortcut):
    def __getitem__(self, operands: tuple[Any, ...]) -> Answer:
        (_, function, args, keywords), capture = operands, running.capture
        are_plain = type(keywords) is dict and all(type(x) is str for x in keywords)
        if type(args) not in (tuple, list) or not are_plain:
            capture.interrupt("a sequence is unpacked")
            return False, ((keywords, real(args)), real(function))
        result = calls.call(capture, self, function, (*args, *keywords.values()), (*keywords,))
        if result is NATIVE:
            keywords = {name: real(x) for name, x in keywords.items()}
            return False, ((keywords, (*map(real, args),)), real(function))
        return (
            (False, ((keywords, args), result.function))
            if type(result) is Redirect
            else (True, result)
        )

"""Derives one edge for all the operations of a span, such as `y = np.sqrt(a[1:] * 2) + self.b`.

It records what their own edges would record in turn, but makes no tracer for a part, and returns
`(True, results)`. If nothing is to be recorded, it returns `(False, real operands)`. If any part
needs more, such as a flush, it returns NATIVE, and each then takes its own edge.
"""

import math
import operator
from collections.abc import Iterator
from operator import getitem, invert, mul, pow, setitem
from typing import Any, NamedTuple

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.frontend.arguments import Args, Fallback, NoGain
from opskit.runtime.error_state import error_state
from opskit.schedule.sizes import hint, symbols_in
from opskit.trace.edges import DECLINES, Derivation
from opskit.trace.guards import Leaf, guarded, leaves_in
from opskit.trace.lookups import is_plain_attribute
from opskit.trace.operands import ARRAYS, NUMBERS_AND_BOOL, foreign_type, is_basic_key, items_of
from opskit.trace.recording import IS_BEING_WRITTEN
from opskit.trace.rules.operators import BY_SYMBOL
from opskit.trace.settings import Line
from opskit.trace.symbols import Scalar, Symbol
from opskit.trace.table import ATTRIBUTES, FUNCTIONS, METHODS, NATIVE, Function, Rule, rule_for
from opskit.trace.tree import OBJECTS, ROOT, Edge, Operation, Reference, Tracer

# These stand for whichever rule an operation's operands turn out to have.
ATTRIBUTE, CALL = (Rule(x.__name__, x, x) for x in (getattr, operator.call))
MAX_AXES = 32  # of np.broadcast

_CONTAINERS = frozenset({list, tuple, dict})  # of which an expression may take items
_OPERATORS = {function for symbol, function in BY_SYMBOL.items() if "@" not in symbol}
_SYMBOLS = {BY_SYMBOL[symbol]: f" {symbol} " for symbol in ("+", "-", "*", "/", "//", "%")}


class _Method(NamedTuple):
    owner: Reference
    rule: Rule


def references_in(x: object) -> Iterator[Reference]:
    if type(x) is Reference:
        yield x
    for item in items_of(x) or ():
        yield from references_in(item)


def _trapped(trapping: object, function: Function, *args: object) -> object:
    """An error of NumPy's scalars is for the user's own line to report."""
    token = error_state.set(trapping)
    try:
        return function(*args)
    finally:
        error_state.reset(token)


def _plain_attribute(x: object, name: str) -> object:
    if type(x) is Tracer or not is_plain_attribute(x, type(x), name):
        raise Fallback(f"reading {name} runs other code")
    return getattr(x, name)


def _is_below(least: int, *arrays: np.ndarray) -> bool:
    """An empty array must not hide the others."""
    return math.prod(n or 1 for n in np.broadcast(*arrays).shape) < least


def _are_on_host(args: Args) -> bool:
    return all(type(x) is Leaf and x.exists for x in symbols_in(args))


def _is_subscript(each: Operation) -> bool:
    return each.rule.function in (getitem, setitem)


def _is_elementwise(each: Operation) -> bool:
    return each.rule.function in _OPERATORS or bool(each.rule.for_containers and not each.names)


def _has_own_bits(each: Operation, operands: Args) -> bool:
    """`x ** 2` is a product."""
    is_square = each.rule.function is pow and type(each.args[1]) is int and each.args[1] == 2
    test = (FUNCTIONS[id(mul)] if is_square else each.rule).prefers_own
    return bool(test and test(hint(operands)))


class ExpressionDerivation(Derivation):
    """`_parts` has what each `Reference` stands for so far: a leaf, a symbol or a method."""

    def edge(self) -> Edge:
        site, args = self.call_made.site, self.call_made.args
        self.is_shared, self._is_recording = True, False
        self._computed: dict[str, Any] = {}  # by their sources
        self._objects: set[Leaf] = set()  # that no rule knows, and containers
        self._elements: set[int] = set()  # the operations that have read one
        try:
            if not site.is_erratic:
                names = [self.variable_name() for _ in args]
                self.line(f"[{', '.join(names)}] = args")
                self._parts = {-1 - k: x for k, x in enumerate(map(self._leaf, names, args))}
                return self._joined(self._look_up(site.operations))
        except DECLINES as why:
            # One of the operations would flush, and those before it would be stored for nothing.
            if self._is_recording and self.origin.targets and not isinstance(why, NoGain):
                return self.retried()
        return self.ending(f"return {self.constant(NATIVE)}")

    def _joined(self, operations: dict[int, Operation]) -> Edge:
        parts, site = self._parts, self.call_made.site
        arguments = [*map(self._arguments, operations.values())]
        self._resolved(site.results)
        if self._guard_unrecorded([*operations.values()], arguments):
            operands = (self.source(parts[-1 - k]) for k in range(len(self.call_made.args)))
            return self.ending(f"return False, ({', '.join(operands)},)")
        for each, args in zip(operations.values(), arguments, strict=True):
            if not [*references_in(args)] and any(type(x) in ARRAYS for x in hint(args)):
                self._require_work(each, args)  # here, so that all states share the edge
        self.is_shared = False
        if self.setting.calls_back:
            raise Fallback("other code may run between two operations")
        if self.is_erratic(*(x.site for x in operations.values())):
            raise Fallback("a site is erratic")
        for at in range(len(site.operations)):
            if at in self._elements and self.state.targets:
                raise Fallback(IS_BEING_WRITTEN)
            if at in operations:
                parts[at] = self._number(operations[at]) or self._step(operations[at])
        if any(hazard := self.state.hazard):  # a traceback must show the operation that failed
            may_raise = f"r.may_raise({self.constant(hazard)})"
            self.line(f"if r.has_handlers and {may_raise}: return {self.constant(NATIVE)}")
        return self.recorded(f"True, ({''.join(map(self._result, site.results))})")

    def _result(self, reference: Reference) -> str:
        is_leaf = type(x := self._parts[reference]) is Leaf and type(x.value) is not DeviceArray
        if not (is_leaf or x is None or isinstance(x, Symbol)):
            raise Fallback("a result is no array and no number")
        return f"{self.answer(x)}, "

    # Operands

    def _leaf(self, name: str, x: object) -> Any:
        """A container's items and an object's attributes are guarded only as they are taken."""
        if type(x) in _CONTAINERS:
            self.guard(f"type({name}) is {self.constant(type(x))}")
        elif not foreign_type([x], self.on_device):
            return guarded(self, name, x)
        self._objects.add(leaf := Leaf(name, x))
        return leaf

    def _decline_object(self, x: Leaf) -> None:
        if type(x.value) not in _CONTAINERS:
            self.guard(f"{self.constant(foreign_type)}([{x.name}], r.on_device)")
        raise Fallback("an operand is a container, or of a type that no rule knows")

    def _resolved(self, x: Any) -> Any:
        """With a part in place of each reference, unless that has no value yet."""
        if type(x) is slice:
            return slice(*self._resolved((x.start, x.stop, x.step)))
        if type(x) is tuple:
            return tuple(map(self._resolved, x))
        if type(part := self._parts.get(x, x) if type(x) is Reference else x) is _Method:
            raise Fallback("a method is not called at once")
        return part

    def _arguments(self, each: Operation) -> Args:
        """A store's target is the view that it writes, so that the trace sees no other element."""
        args = self._resolved(each.args)
        for x in self._objects.intersection(leaves_in(args)):
            self._decline_object(x)
        view = self._item(*args[:2]) if each.rule.function is setitem else None
        if view is not None and args[0].value.dtype.hasobject:
            raise Fallback("an item of an array of objects is no view")
        return args if view is None else (view, ..., args[2])

    # What the script computes among its guards. It may be done again, so it must be cheap.

    def _look_up(self, operations: tuple[Operation, ...]) -> dict[int, Operation]:
        """The items, attributes and callees that exist, with their keys. Returns what remains."""
        in_keys, remaining = set[int](), {}
        for at, each in reversed([*enumerate(operations)]):
            if at in in_keys or _is_subscript(each):
                in_keys.update(references_in(each.args if at in in_keys else each.args[1]))
        for at, each in enumerate(operations):
            if _is_subscript(each):
                self._guard_key(each.args[1])
            if each.rule is CALL:
                each = self._with_rule(each)
            if at in self.call_made.site.results:  # two variables must not get one view
                self._computed.clear()
            if each.rule is ATTRIBUTE:
                found, each = self._attribute(each)
            elif each.rule.function is getitem:
                x, key = self._resolved(each.args)
                found = self._item(x, key)
                if found is not None and type(x.value) in ARRAYS and not self._is_view(x, found):
                    self._elements.add(at)
            else:
                found = self._number(each) if at in in_keys else None
            if found is None:
                remaining[at] = each
            else:
                self._parts[at] = found
        return remaining

    @staticmethod
    def _is_view(x: Leaf, item: object) -> bool:
        return type(hint(item)) in ARRAYS and not x.value.dtype.hasobject

    def _guard_key(self, key: object) -> None:
        x = self._parts.get(key) if type(key) is Reference else None
        if type(key) is Reference and type(x) is Leaf and type(x.value) is tuple:
            if foreign_type([x.value], self.on_device):
                self._decline_object(x)
            self._parts[key] = guarded(self, x.name, x.value)

    def _computed_by(self, function: Function, *args: object) -> Any:
        if (source := self.call(function, *args)) not in self._computed:
            value, name = self.evaluate(function, *args), self.variable_name()
            if function in _SYMBOLS and {int, float}.issuperset(map(type, hint(args))):
                self.line(f"{name} = {_SYMBOLS[function].join(map(self.source, args))}")
                self._computed[source] = Leaf(name, value)  # its type follows from theirs
            else:
                self.line(f"{name} = {source}")
                self._computed[source] = self._leaf(name, value)
        return self._computed[source]

    def _attribute(self, each: Operation) -> tuple[object, Operation]:
        """Its value, or None if that is still to be recorded, and the operation with its rule."""
        (x,), (owner, name) = self._resolved(each.args[:1]), each.args
        assert type(owner) is Reference and type(name) is str
        if type(x) is Leaf and x in self._objects:
            if is_numpys := x.value is np and name in vars(np):  # any other name may warn
                self.guard(f"{x.name} is {self.constant(np)}")
            return self._computed_by(getattr if is_numpys else _plain_attribute, x, name), each
        if type(x) is not Reference and type(hint(x)) not in (*ARRAYS, Tracer, DeviceArray):
            raise Fallback("the attribute is no array's")
        if name in METHODS:
            return _Method(owner, METHODS[name]), each
        each = each._replace(rule=ATTRIBUTES[name], args=(owner,))
        return (self._computed_by(getattr, x, name) if type(x) is Leaf and x.exists else None), each

    def _with_rule(self, call: Operation) -> Operation:
        callee = self._parts[call.args[0]]  # type: ignore[index]
        if type(callee) is _Method:
            return call._replace(rule=callee.rule, args=(callee.owner, *call.args[1:]))
        function = hint(callee)
        rule = rule_for(function) if type(function) is np.ufunc else FUNCTIONS.get(id(function))
        if not rule:
            raise Fallback("the call has no rule")
        self.guard(f"{callee.name} is {self.constant(function)}")
        return call._replace(rule=rule, args=call.args[1:])

    def _item(self, x: Any, key: Any) -> Any:
        if type(x) is not Leaf or not _are_on_host((x, key)) or [*references_in(key)]:
            return None
        for leaf in self._objects.intersection(leaves_in(key)):
            self._decline_object(leaf)
        is_item = type(x.value) in _CONTAINERS and type(hint(key)) in (int, str)
        if is_item or (type(x.value) in ARRAYS and is_basic_key(hint(key))):
            return self._computed_by(getitem, x, key)
        return None

    def _number(self, each: Operation) -> Any:
        args, function = self._resolved(each.args), each.rule.function
        is_known = _is_elementwise(each) and _are_on_host(args)
        kinds = {*map(type, hint(args))} if is_known else {object}
        # `~True` warns that it is deprecated.
        if not kinds <= NUMBERS_AND_BOOL or (function is invert and bool in kinds):
            return None
        if function in _OPERATORS and not any(issubclass(kind, np.generic) for kind in kinds):
            return self._computed_by(function, *args)
        found = self._computed_by(_trapped, self.setting.trapping, function, *args)
        if type(hint(found)) in ARRAYS:  # equal calls must not share it
            raise Fallback("numbers give an array, as in `np.where`")
        return found

    # Whether to record

    def _guard_unrecorded(self, operations: list[Operation], arguments: list[Args]) -> bool:
        """Whether they take numbers alone, or small arrays while nothing is pending."""
        operands = tuple(x for args in arguments for x in args)
        # A gather, or a view of a part, is no broadcast of the operands.
        for each, args in zip(operations, arguments, strict=True):
            is_whole = _is_subscript(each) and args[1] is ...
            if not ((is_whole or _is_elementwise(each)) and _are_on_host(args)):
                return False
        if self._elements and self.state.targets:
            raise Fallback(IS_BEING_WRITTEN)
        arrays = [*dict.fromkeys(x for x in leaves_in(operands) if type(x.value) in ARRAYS)]
        if not arrays and not any(map(_is_subscript, operations)):
            return True
        if self.state is not ROOT:
            if self.are_small(arrays):
                raise Fallback("each operation overtakes the pending steps by itself")
            return False
        if any(_has_own_bits(each, operands) for each in operations):
            return False
        least = self.setting.min_size
        are_short = all(x.value.size < least and x.value.ndim <= MAX_AXES for x in arrays)
        return self.are_small(arrays) or (are_short and self.fact(_is_below, least, *arrays))

    def _require_work(self, each: Operation, args: Args) -> None:
        self.has_work = not _are_on_host(args)
        if not self.has_work and self.are_small([*leaves_in(args)], each.rule):
            raise Fallback("a part is small")

    def _step(self, each: Operation) -> object:
        self._require_work(each, args := self._arguments(each))
        if self.state is OBJECTS or self.state.is_closed:
            raise Fallback("the trace takes no more steps")
        call = self.call_made._replace(site=each.site, rule=each.rule, names=each.names)
        line = call.line._replace(number=each.line) if type(call.line) is Line else None
        self._is_recording = True
        result = self.record(call._replace(args=self.symbols(args), line=line))
        self._is_recording = False
        if result is not None and (not isinstance(result, Symbol) or _is_known(result)):
            raise Fallback("the rules would compute with a number, and report its errors")
        return result


def _is_known(x: Symbol) -> bool:
    return type(x) is Scalar and x.is_known

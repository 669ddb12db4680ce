"""Derives one edge for all the operations of an expression, such as `a[1:] * 2 + b`.

It records what their own edges would record in turn, but makes no tracer for a part, and returns
`(True, result)`. If nothing is to be recorded, it returns `(False, real operands)`. If any part
needs more, such as a flush, it returns NATIVE, and each then takes its own edge.
"""

from collections.abc import Iterator
from operator import getitem, invert, mul, pow, setitem
from typing import Any

import numpy as np

from opskit.frontend.arguments import Args, Fallback
from opskit.runtime.error_state import error_state
from opskit.schedule.sizes import hint, symbols_in
from opskit.trace.edges import DECLINES, Derivation
from opskit.trace.guards import Leaf, guarded, leaves_in
from opskit.trace.operands import ARRAYS, NUMBERS, foreign_type, is_basic_key, items_of
from opskit.trace.recording import IS_BEING_WRITTEN
from opskit.trace.symbols import Scalar
from opskit.trace.table import FUNCTIONS, NATIVE, Function
from opskit.trace.tree import OBJECTS, ROOT, Edge, Operation, Reference

CONTAINERS = frozenset({list, tuple, dict})  # of which an expression may take items
MAX_AXES = 32  # of np.broadcast
_NUMBERS = NUMBERS | {bool}


def _trapped(trapping: object, function: Function, *args: object) -> object:
    """An error of NumPy's scalars is for the user's own line to report."""
    token = error_state.set(trapping)
    try:
        return function(*args)
    finally:
        error_state.reset(token)


def _is_below(least: int, *arrays: np.ndarray) -> bool:
    return np.broadcast(*arrays).size < least


def _are_on_host(args: Args) -> bool:
    return all(type(x) is Leaf and x.exists for x in symbols_in(args))


def _is_subscript(each: Operation) -> bool:
    return each.rule.function in (getitem, setitem)


def _references(x: object) -> Iterator[Reference]:
    if type(x) is Reference:
        yield x
    for item in items_of(x) or ():
        yield from _references(item)


def _has_own_bits(each: Operation, operands: Args) -> bool:
    """`x ** 2` is a product."""
    is_square = each.rule.function is pow and type(each.args[1]) is int and each.args[1] == 2
    test = (FUNCTIONS[id(mul)] if is_square else each.rule).prefers_own
    return bool(test and test(hint(operands)))


class ExpressionDerivation(Derivation):
    """`_parts` has what each `Reference` stands for: a leaf, a symbol, or None so far."""

    answer = "True, {}"

    def edge(self) -> Edge:
        site, args = self.call_made.site, self.call_made.args
        self.is_shared = True
        self._computed: dict[str, Any] = {}  # by their sources
        try:
            if not site.is_erratic:
                names = [self.variable_name() for _ in args]
                self.line(f"[{', '.join(names)}] = args")
                self._parts: list[Any] = [*map(self._leaf, names, args)]
                return self._joined(dict(enumerate(site.operations, len(args))))
        except DECLINES:
            pass
        return self.ending(f"return {self.constant(NATIVE)}")

    def _joined(self, operations: dict[int, Operation]) -> Edge:
        self._take_items(operations)
        parts = self._parts
        remaining = {at: x for at, x in operations.items() if parts[at] is None}
        arguments = [*map(self._arguments, remaining.values())]
        if self._guard_unrecorded([*remaining.values()], arguments):
            operands = map(self.source, parts[: min(operations)])
            return self.ending(f"return False, ({', '.join(operands)},)")
        self.is_shared = False
        if self.state is OBJECTS or self.state.is_closed:
            raise Fallback("the trace takes no more steps")
        if self.setting.calls_back:
            raise Fallback("other code may run between two operations")
        if self.is_erratic(*(x.site for x in remaining.values())):
            raise Fallback("a site is erratic")
        for at, each in remaining.items():
            parts[at] = self._number(each) or self._step(each)
        if any(hazard := self.state.hazard):  # a traceback must show the operation that failed
            may_raise = f"r.may_raise({self.constant(hazard)})"
            self.line(f"if r.has_handlers and {may_raise}: return {self.constant(NATIVE)}")
        return self.recorded(parts[-1])

    # Operands

    def _leaf(self, name: str, x: object) -> Any:
        """A container's items are guarded only as they are taken."""
        if type(x) not in CONTAINERS:
            return self._guard_whole(name, x)
        self.guard(f"type({name}) is {self.constant(type(x))}")
        return Leaf(name, x)

    def _guard_whole(self, name: str, x: object) -> Any:
        if foreign_type([x], self.on_device):
            self.guard(f"{self.constant(foreign_type)}([{name}], r.on_device)")
            raise Fallback("an operand is of a type that no rule knows")
        return guarded(self, name, x)

    def _resolved(self, x: Any) -> Any:
        """With a part in place of each reference, unless that has no value yet."""
        if type(x) is slice:
            return slice(*self._resolved((x.start, x.stop, x.step)))
        if type(x) is tuple:
            return tuple(map(self._resolved, x))
        has_value = type(x) is Reference and self._parts[x] is not None
        return self._parts[x] if has_value else x

    def _arguments(self, each: Operation) -> Args:
        """A store's target is the view that it writes, so that the trace sees no other element."""
        args = self._resolved(each.args)
        if any(type(x.value) in CONTAINERS for x in leaves_in(args)):
            raise Fallback("a container is an operand")
        view = self._item(*args[:2]) if each.rule.function is setitem else None
        if view is not None and args[0].value.dtype.hasobject:
            raise Fallback("an item of an array of objects is no view")
        return args if view is None else (view, ..., args[2])

    # What the script computes among its guards. It may be done again, so it must be cheap.

    def _take_items(self, operations: dict[int, Operation]) -> None:
        """Those of containers and of arrays that exist, and the arithmetic in their keys."""
        parts, in_keys = self._parts, set[int]()
        for at, each in reversed(operations.items()):
            if at in in_keys or _is_subscript(each):
                in_keys.update(_references(each.args if at in in_keys else each.args[1]))
        for at, each in operations.items():
            if _is_subscript(each) and type(key := each.args[1]) is Reference:
                is_tuple = type(parts[key]) is Leaf and type(parts[key].value) is tuple
                if is_tuple:
                    parts[key] = self._guard_whole(parts[key].name, parts[key].value)
            if each.rule.function is getitem:
                parts.append(self._item(*self._resolved(each.args)))
            else:
                parts.append(self._number(each) if at in in_keys else None)

    def _computed_by(self, function: Function, *args: object) -> Any:
        if (source := self.call(function, *args)) not in self._computed:
            value, name = self.evaluate(function, *args), self.variable_name()
            self.line(f"{name} = {source}")
            self._computed[source] = self._leaf(name, value)
        return self._computed[source]

    def _item(self, x: Any, key: Any) -> Any:
        if type(x) is not Leaf or not _are_on_host((x, key)) or any(True for _ in _references(key)):
            return None
        if type(x.value) in CONTAINERS and type(hint(key)) in (int, str):
            return self._computed_by(getitem, x, key)
        if type(x.value) not in ARRAYS or not is_basic_key(hint(key)):
            return None
        found = self._computed_by(getitem, x, key)
        if self.state.targets and type(hint(found)) not in ARRAYS:  # an element, and so no view
            raise Fallback(IS_BEING_WRITTEN)
        return found

    def _number(self, each: Operation) -> Leaf | None:
        args, function = self._resolved(each.args), each.rule.function
        kinds = {*map(type, hint(args))} if _are_on_host(args) else {object}
        # `~True` warns that it is deprecated.
        if _is_subscript(each) or not kinds <= _NUMBERS or (function is invert and bool in kinds):
            return None
        if any(issubclass(kind, np.generic) for kind in kinds):
            return self._computed_by(_trapped, self.setting.trapping, function, *args)
        return self._computed_by(function, *args)

    # Whether to record

    def _guard_unrecorded(self, operations: list[Operation], arguments: list[Args]) -> bool:
        """Whether they take numbers alone, or small arrays while nothing is pending."""
        operands = tuple(x for args in arguments for x in args)
        pairs = zip(operations, arguments, strict=True)
        # A gather, or a view of a part, is no broadcast of the operands.
        if any(_is_subscript(x) and args[1] is not ... for x, args in pairs):
            return False
        if not all(_are_on_host(args) for args in arguments):
            return False
        arrays = [*dict.fromkeys(x for x in operands if type(hint(x)) in ARRAYS)]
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

    def _step(self, each: Operation) -> object:
        args, call = self._arguments(each), self.call_made
        self.has_work = not _are_on_host(args)
        if not self.has_work and self.are_small([*leaves_in(args)]):
            raise Fallback("a part is small")
        line = call.line and call.line._replace(number=each.line)
        result = self.record(
            call._replace(site=each.site, rule=each.rule, args=self.symbols(args), line=line)
        )
        if type(result) is Scalar and result.is_known:
            raise Fallback("the rules would compute with an element, and report its errors")
        return result

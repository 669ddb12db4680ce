"""Derives one edge for all the operations of an expression, such as `a[1:] * 2 + b`.

It does what their own edges would do in turn, but makes no tracer for a part. If any part needs
more, such as a flush, it returns NATIVE, and each then takes its own edge. If the interpreter is to
run them all, it returns a tuple of the real operands.
"""

from operator import getitem, mul, pow, setitem
from typing import Any

import numpy as np

from opskit.frontend.arguments import Args, Fallback
from opskit.runtime.error_state import error_state
from opskit.schedule.sizes import Slot, hint, symbols_in
from opskit.trace.aliasing import sharing
from opskit.trace.edges import DECLINES, Derivation
from opskit.trace.guards import Leaf, guarded, leaves_in
from opskit.trace.operands import ARRAYS, BASIC_KEYS, NUMBERS, foreign_type, items_of
from opskit.trace.recording import IS_BEING_WRITTEN
from opskit.trace.symbols import Symbol
from opskit.trace.table import FUNCTIONS, NATIVE, Function
from opskit.trace.tree import OBJECTS, ROOT, Edge, Operation, Reference

CONTAINERS = frozenset({list, tuple, dict})  # of which an expression may take items
_PYTHONS = frozenset({bool, int, float, complex})
_NUMERIC = _PYTHONS | NUMBERS | ARRAYS


def _trapped(trapping: object, function: Function, *args: object) -> object:
    """An error is for the user's own line to report, and after those of the pending steps."""
    token = error_state.set(trapping)
    try:
        return function(*args)
    finally:
        error_state.reset(token)


def _is_below(least: int, *arrays: np.ndarray) -> bool:
    return np.broadcast(*arrays).size < least


def _exist(args: Args) -> bool:
    return all(type(x) is Leaf and x.exists for x in symbols_in(args))


def _is_basic(key: object) -> bool:
    if type(key) in (tuple, slice):
        return all(map(_is_basic, items_of(key) or ()))
    return type(hint(key)) in BASIC_KEYS


def _has_own_bits(each: Operation, operands: Args) -> bool:
    """`x ** 2` is a product."""
    is_square = each.rule.function is pow and type(each.args[1]) is int and each.args[1] == 2
    test = (FUNCTIONS[id(mul)] if is_square else each.rule).prefers_own
    return bool(test and test(hint(operands)))


class ExpressionDerivation(Derivation):
    """`_parts` has what each `Reference` stands for: a leaf, a symbol, or None so far."""

    def edge(self) -> Edge:
        site, args = self.call_made.site, self.call_made.args
        if not (self.state is OBJECTS or self.state.is_closed or site.is_erratic):
            names = [self.variable_name() for _ in args]
            self.line(f"[{', '.join(names)}] = args")
            self._computed: dict[str, Any] = {}  # by their sources
            try:
                self._parts: list[Any] = [*map(self._leaf, names, args)]
                return self._joined(site.operations, names)
            except DECLINES:
                pass
        return self.ending(f"return {self.constant(NATIVE)}")

    def _joined(self, operations: tuple[Operation, ...], names: list[str]) -> Edge:
        parts, left = self._parts, dict[int, Operation]()
        for each in operations:
            if each.rule.function in (getitem, setitem) and type(key := each.args[1]) is Reference:
                parts[key] = self._as_key(parts[key])
            parts.append(self._at_once(each.rule.function, self._given(each.args)))
            if parts[-1] is None:
                left[len(parts) - 1] = each
        if not left or self._are_all_small([*left.values()]):
            return self.ending(f"return ({', '.join(names)},)")
        if self.is_erratic(*(x.site for x in operations)):
            raise Fallback("a site is erratic")
        for at, each in left.items():
            found = self._overtaking(each)
            parts[at] = result = self._step(each) if found is None else found
        if not isinstance(result, Symbol | None) and type(hint(result)) not in _NUMERIC:
            raise Fallback("a guard may have replaced the item")
        return self.recorded(result)

    # Operands

    def _leaf(self, name: str, x: object) -> Any:
        """A container's items are guarded only as they are taken."""
        if type(x) not in CONTAINERS:
            return self._known(name, x)
        self.guard(f"type({name}) is {self.constant(type(x))}")
        return Leaf(name, x)

    def _as_key(self, x: Any) -> Any:
        return self._known(x.name, x.value) if type(x) is Leaf and type(x.value) is tuple else x

    def _known(self, name: str, x: object) -> Any:
        if foreign_type([x], self.on_device):
            self.guard(f"{self.constant(foreign_type)}([{name}], r.on_device)")
            raise Fallback("an operand is of a type that no rule knows")
        return guarded(self, name, x)

    def _given(self, x: Any) -> Any:
        """An operation's arguments. A part that has no value yet stays a reference."""
        if type(x) is slice:
            return slice(*self._given((x.start, x.stop, x.step)))
        if type(x) is tuple:
            return tuple(map(self._given, x))
        has_value = type(x) is Reference and self._parts[x] is not None
        return self._parts[x] if has_value else x

    def _arguments(self, each: Operation) -> Args:
        """A store's target is the view that it writes, so that the trace sees no other element."""
        args = self._given(each.args)
        if any(type(x.value) in CONTAINERS for x in leaves_in(args)):
            raise Fallback("a container is an operand")
        target: Any = args[0].value if type(args[0]) is Leaf else None
        if each.rule.function is not setitem or type(target) not in ARRAYS:
            return args
        if target.dtype.hasobject:
            raise Fallback("an item of an array of objects is no view")
        view = self._at_once(getitem, args[:2])
        return args if view is None else (view, ..., args[2])

    # What the script computes by itself, among its guards

    def _computed_by(self, function: Function, *args: object) -> Any:
        if (source := self.call(function, *args)) not in self._computed:
            value, name = self.evaluate(function, *args), self.variable_name()
            self.line(f"{name} = {source}")
            self._computed[source] = self._leaf(name, value)
        return self._computed[source]

    def _at_once(self, function: Function, args: Args) -> Any:
        """An item, a view, or Python's own arithmetic. None for any other operation."""
        if function is setitem or not _exist(args):
            return None
        kinds = [*map(type, hint(args))]
        if function is not getitem:
            return self._computed_by(function, *args) if _PYTHONS.issuperset(kinds) else None
        if type(args[0]) is Leaf and kinds[0] in CONTAINERS and kinds[1] in (int, str):
            return self._computed_by(getitem, *args)
        if kinds[0] not in ARRAYS or not _is_basic(args[1]):
            return None
        found = self._computed_by(getitem, *args)
        if self.state.targets and (
            type(hint(found)) not in ARRAYS or hint(args[0]).dtype.hasobject
        ):
            raise Fallback(IS_BEING_WRITTEN)  # as an element may be
        return found

    def _overtaking(self, each: Operation) -> Any:
        """The same, or NumPy's arithmetic on scalars and small arrays if that only reads."""
        args, rule = self._given(each.args), each.rule
        if rule.function in (getitem, setitem):
            return self._at_once(rule.function, args)
        if not _exist(args) or not _NUMERIC.issuperset(map(type, hint(args))):
            return None
        if arrays := [x for x in leaves_in(args) if type(x.value) in ARRAYS]:
            only_reads = rule.inputs and not any(x.value.dtype.hasobject for x in arrays)
            if not only_reads or _has_own_bits(each, args) or not self._are_few(arrays):
                return None
            targets = [*map(Slot, self.state.targets)]
            if targets and any(any(self.fact(sharing, x, *targets)) for x in arrays):
                raise Fallback(IS_BEING_WRITTEN)
        return self._computed_by(_trapped, self.setting.trapping, rule.function, *args)

    # Whether to record

    def _are_few(self, arrays: list[Leaf]) -> bool:
        """Whether they broadcast to few elements. The exact test takes a microsecond."""
        least = self.setting.min_size
        are_short = all(x.value.size < least for x in arrays)
        return self.are_small(arrays) or (are_short and self.fact(_is_below, least, *arrays))

    def _are_all_small(self, left: list[Operation]) -> bool:
        """Whether nothing is pending, and NumPy would get each of the operations that are left."""
        leaves = [x for part in self._parts for x in leaves_in(part)]
        if self.state is not ROOT or not all(x.exists for x in leaves):
            return False
        operands: Args = ()
        for each in left:
            operands += (args := self._arguments(each))
            if each.rule.function in (getitem, setitem) and args[1] is not ...:
                return False  # a gather, or a view of a part, is no broadcast of the operands
        if any(_has_own_bits(each, operands) for each in left):
            return False
        return self._are_few([*dict.fromkeys(x for x in operands if type(hint(x)) in ARRAYS)])

    def _step(self, each: Operation) -> object:
        args, call = self._arguments(each), self.call_made
        self.has_work = not _exist(args)
        if not self.has_work and self.are_small([*leaves_in(args)]):
            raise Fallback("a part is small")
        line = call.line and call.line._replace(number=each.line)
        return self.record(
            call._replace(site=each.site, rule=each.rule, args=self.symbols(args), line=line)
        )

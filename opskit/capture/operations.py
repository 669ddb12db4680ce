"""The hooks of the instructions that may be recorded: operators, subscripts, attributes, calls."""

import operator
from collections.abc import Callable
from functools import partial
from types import MethodType, ModuleType
from typing import Any

from numpy import ndarray

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.producers import is_on_device
from opskit.capture import attributes, calls, objects
from opskit.capture.calls import SEQUENCES, Redirect
from opskit.capture.capture import Capture, Method, is_inert, running
from opskit.capture.containers import is_container
from opskit.capture.hooks import NULL, STORED, Answer, Hook, Shortcut
from opskit.trace.lookups import class_attribute
from opskit.trace.operands import (
    ARRAYS,
    MAX_ITEMS,
    NUMBERS_AND_BOOL,
    is_basic_key,
    is_pending,
    real,
)
from opskit.trace.rules.operators import BY_SYMBOL
from opskit.trace.table import FUNCTIONS, NATIVE, Rule
from opskit.trace.tree import ROOT, Operation, Reference, Tracer

_GETITEM, _SETITEM = FUNCTIONS[id(operator.getitem)], FUNCTIONS[id(operator.setitem)]
_TRACED = NUMBERS_AND_BOOL | ARRAYS | {Tracer}
_COMPARISONS = ("<", "<=", "==", "!=", ">", ">=")


class UnaryOperator(Shortcut):
    rule: Rule

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.rule, self._name = FUNCTIONS[id(function)], f"__{function.__name__}__"

    def __getitem__(self, x: Any) -> Answer:
        if type(x) in NUMBERS_AND_BOOL:
            return False, x
        capture = running.capture
        if type(x) in _TRACED or (result := objects.apply_method(capture, self._name, x)) is NATIVE:
            result = capture.step(self, self.rule, (x,))
        return (False, real(x)) if result is NATIVE else (True, result)


class BinaryOperator(Shortcut):
    rule: Rule

    def __init__(self, symbol: str) -> None:
        self.rule, self._symbol = FUNCTIONS[id(BY_SYMBOL[symbol])], symbol

    def __getitem__(self, operands: tuple[Any, Any]) -> Answer:
        x, y = operands
        if type(x) in NUMBERS_AND_BOOL and type(y) in NUMBERS_AND_BOOL:
            return False, (y, x)
        capture = running.capture
        if (type(x) in _TRACED and type(y) in _TRACED) or (
            result := self._on_objects(x, y)
        ) is NATIVE:
            result = capture.step(self, self.rule, operands, ())
        if result is not NATIVE:
            return True, result
        return False, (real(y) if type(y) is Tracer else y, real(x) if type(x) is Tracer else x)

    def _on_objects(self, x: Any, y: Any) -> Any:
        capture, function, symbol = running.capture, self.rule.function, self._symbol
        if type(x) in (list, tuple) and symbol in ("+", "*") and type(y) in (type(x), int):
            return capture.hold(function(x, y))
        if symbol in _COMPARISONS or type(x) is str:
            return NATIVE
        return objects.operate(capture, function, symbol, x, y)


def _is_array(capture: Capture, x: Any) -> bool:
    if type(x) is Tracer:
        if x.value is None:
            return not capture.containers
        return type(x.value) in (*ARRAYS, DeviceArray)
    return type(x) in ARRAYS or (capture.on_device and is_on_device(x))


class Expression(Hook):
    """Before a span of operations. It answers for them all, as a `Shortcut` does.

    With None, each shows its operands to its own hook.
    """

    rule: Rule

    def __init__(self, operations: tuple[Operation, ...], results: tuple[Reference, ...]) -> None:
        self.operations, self.results, self.rule = operations, results, operations[-1].rule

    def __getitem__(self, operands: tuple[Any, ...]) -> Answer | None:
        for x in operands:
            if type(x) not in NUMBERS_AND_BOOL:
                break
        else:
            return False, operands
        if (capture := running.capture).is_watched or capture.has_finalisers:
            return None
        answer = capture.step(self, self.rule, operands, ())
        return None if answer is NATIVE else answer


class GetItem(Shortcut):
    def __getitem__(self, operands: tuple[Any, Any]) -> Answer:
        (x, key), capture = operands, running.capture
        if type(x) is Tracer and type(x.value) is ndarray:
            x = x.value
        if type(x) in ARRAYS and is_basic_key(key):  # a view touches no element
            is_element = capture.state.targets and not isinstance(x[key], ndarray)
            if is_element and not capture.may_read([x]):
                capture.flush()
            return False, (key, x)
        if type(key) is tuple:
            capture.hold(key)
        if _is_array(capture, x):
            result = capture.step(self, _GETITEM, (x, key))
        else:
            result = _item_of_object(capture, x, key)
        return (False, (real(key), real(x))) if result is NATIVE else (True, result)


def _item_of_object(capture: Capture, x: Any, key: object) -> Any:
    is_sequence = type(x) in (*SEQUENCES, str, range)
    if not is_sequence:
        if (result := objects.apply_method(capture, "__getitem__", x, key)) is not NATIVE:
            return result
        is_sequence = class_attribute(type(x), "__getitem__") is tuple.__getitem__
    if capture.state is ROOT:
        return NATIVE
    if is_sequence and is_inert(key):
        return capture.hold(x[key]) if type(key) is slice and capture.has_tracers(x) else NATIVE
    is_label = type(key) is str and not is_pending(x) and is_container(real(x))
    if is_label and not capture.state.targets:  # a column is not read yet, but an element is
        return NATIVE
    return capture.interrupt("a subscript runs other code", (x,) if capture.is_container(x) else ())


class SetItem(Shortcut):
    def __getitem__(self, operands: tuple[Any, Any, Any]) -> Answer:
        (value, x, key), capture = operands, running.capture
        if type(x) is Tracer and type(x.value) is ndarray:
            x = x.value
        args: tuple[object, ...] = x, key, value
        if type(x) in ARRAYS and is_basic_key(key):
            try:  # the trace then sees only the elements that are written
                args = None if x.dtype.hasobject else x[key], ..., value  # an item is no view
            except (IndexError, KeyError, TypeError, ValueError):  # NumPy words it below
                args = (None,)
        elif type(key) is tuple:
            capture.hold(key)
        if _is_array(capture, args[0]):
            if capture.step(self, _SETITEM, args) is not NATIVE:
                return True, None
        elif capture.state is not ROOT:
            is_own = (
                type(x) in (list, dict) and type(key) in (int, str) and id(x) in capture.holders
            )
            if is_own and len(x) <= MAX_ITEMS and not capture.may_raise(capture.state.hazard):
                x[key] = capture.item_for(x, value)
                capture.is_exposed |= capture.has_tracers(value)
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
            if capture.has_results and id(Tracer) in map(id, map(type, operands)):
                function, args = real(function), (*map(real, args),)
            if type(function) is Method:  # its warnings must name the user's line
                function = function.bound()
        elif type(result) is Redirect:
            (function,) = result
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
        if type(result) is Redirect:
            return False, ((keywords, args), result[0])
        return True, result

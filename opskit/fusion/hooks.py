"""What rewritten code shows its operands to, just before each instruction.

`hook[operands]` returns what the instruction is to run on instead. That is a `Done` if the
operation was recorded. Otherwise it is the real values, once the pending steps have run that the
instruction could disturb or observe. So no other code ever meets a tracer.
"""

import operator
import sys
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

from numpy import int64, ndarray, ufunc

from opskit.fusion import attributes, callees, calls, indexing
from opskit.fusion.call_sites import in_turn
from opskit.fusion.evaluation import NATIVE
from opskit.fusion.forms import SCALAR_FORMS
from opskit.fusion.stepwise import Site
from opskit.fusion.trace import Trace, running
from opskit.fusion.tracer import Tracer, is_inert, real

_BASIC = {int, slice, str, type(None), type(...), int64}
_TRUTH = "bool() needs the values"
_SEQUENCES = {tuple, list, dict}
_OVER_LISTS: set[type] = {type(iter([])), type(reversed([]))}
_ITERATORS = {type(iter(x)) for x in list[Any](((), {}, {}.values(), {}.items(), range(0)))}
_ITERATORS |= _OVER_LISTS
_SPECIAL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")


class Done:
    """An operand on which any operator, subscript or call gives a result that is already known."""

    __slots__ = ("result",)

    def __init__(self, result: object) -> None:
        self.result = result

    def __call__(self, /, *_: object, **__: object) -> object:
        return self.result


for _name in (*calls.UFUNCS, operator.getitem, operator.setitem):
    setattr(Done, f"__{_name.__name__.strip('_')}__", Done.__call__)


class _DoneAttribute(Done):
    __slots__ = ()

    def __getattribute__(self, _: str) -> object:
        return object.__getattribute__(self, "result")


def _real(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(real, operands[::-1]))


class Hook:
    site: Site | None = None  # unless it stands in one of opskit's compositions

    def __getitem__(self, operands: Any) -> Any:
        raise NotImplementedError

    def _at_site(self) -> Trace:
        trace = running.trace
        trace.site = self.site or trace.site
        return trace


class Barrier(Hook):
    """For an instruction that is never recorded. Pending steps run first, unless it `is_safe`."""

    def __init__(self, cause: str, is_safe: Callable[[Trace, Any], bool], reads: bool = False):
        self._cause, self._is_safe, self._reads = cause, is_safe, reads

    def __getitem__(self, x: Any) -> Any:
        trace = running.trace
        if trace.has_unsettled:
            (x,) = trace.settled((x,), self._cause == _TRUTH)
        if trace.pending and not self._is_safe(trace, x):
            trace.interrupt(self._cause, (x,), self._reads)
        return real(x) if type(x) is Tracer else x


class Barriers(Hook):
    """The same for an instruction of several operands."""

    def __init__(self, each: Hook) -> None:
        self._each = each

    def __getitem__(self, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple([self._each[x] for x in operands[::-1]])


def _is_inert(_: Trace, x: object) -> bool:
    return is_inert(x)


def _is_sequence(_: Trace, x: object) -> bool:
    """Python walks these without running other code. Their tracers only move to the stack."""
    return (
        type(x) in _SEQUENCES
        or is_inert(x)
        or _is_transparent(x)
        or callees.is_rewritten_generator(x)
    )


def _is_plain_sequence(trace: Trace, x: object) -> bool:
    return (type(x) in _SEQUENCES and not trace.has_tracers(x)) or is_inert(x)


def _may_be_stored(trace: Trace, x: object) -> bool:
    """A store must not outrun a step that may raise."""
    return not (trace.has_tracers(x) or trace.tape.may_raise)


def _is_transparent(iterator: Any, is_wrapped: bool = False) -> bool:
    """A list may have gained tracers, which `zip` and `enumerate` would hide in their tuples."""
    if type(iterator) in (zip, enumerate):
        return all(type(x) is int or _is_transparent(x, True) for x in iterator.__reduce__()[1])
    if is_wrapped and type(iterator) in _OVER_LISTS:
        return not running.trace.has_tracers(iterator.__reduce__()[1][0])
    return type(iterator) in _ITERATORS


TRUTH = Barrier(_TRUTH, lambda _, x: type(x) in _SEQUENCES or is_inert(x), True)
FORMAT = Barrier("format() needs the values", _is_inert, True)
VALUE = Barrier("a key or a bound needs the values", _is_inert, True)
CONTAINS = Barrier("`in` needs the values", lambda _, x: type(x) is dict or is_inert(x), True)
ITERATE = Barrier("an object is iterated over", _is_sequence)
COPY = Barrier("a sequence is unpacked", _is_plain_sequence)
STORE = Barrier("an array is stored outside the function's own variables", _may_be_stored)
OTHER = Barrier("other code runs", lambda trace, x: False)
# Without handlers the context is harmless, and a step that raised here would keep it from ending.
EXIT = Barrier("other code runs", lambda trace, _: not trace.has_handlers)


class Unpack(Hook):
    """Before `x, y = ...`. Takes the items of a generator expression or a `map`, even tracers."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __getitem__(self, x: Any) -> Any:
        if type(x) is tuple:
            return x
        trace, items = running.trace, list[Any]()
        parts: Any = x.__reduce__()[1] if type(x) is map else [None]
        function, *sources = parts
        if len(sources) == 1 and type(sources[0]) in _ITERATORS:
            for item in islice(sources[0], self._count + 1):
                call = partial(callees.invoke, trace, function, (item,), {})
                items.append(in_turn(call, trace.flush) if type(function) is ufunc else call())
                trace.note_holder(items, items[-1:])
        elif callees.is_rewritten_generator(x):
            while len(items) <= self._count and x.gi_frame:
                trace.consumers[id(x.gi_frame)] = id(sys._getframe()), None
                items += islice(x, 1)
                trace.note_holder(items, items[-1:])
        else:
            return ITERATE[x]
        return iter(items)  # a list would change the words of an error


class Identity(Hook):
    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, ...]:
        return tuple([x if type(x) is not Tracer or x.value is None else real(x) for x in operands])


class Display(Hook):
    """After a tuple, list or dict is built."""

    def __getitem__(self, holder: Any) -> Any:
        running.trace.note_holder(holder, holder.values() if type(holder) is dict else holder)
        return holder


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


class Append(Hook):
    def __getitem__(self, holder: list[Any]) -> None:
        running.trace.note_holder(holder, holder[-1:])


class Enter(Hook):
    def __getitem__(self, context: Any) -> Any:
        callees.enter(running.trace, context)
        return real(context)


class SpecialMethod(Hook):
    """Python 3.14 looks a context manager's two methods up, and then calls them."""

    def __init__(self, number: int) -> None:
        self._name = _SPECIAL_METHODS[number]

    def __getitem__(self, context: Any) -> Any:
        callees.enter(running.trace, context)
        context = real(context)
        kind = type(context)
        for base in kind.__mro__:
            if (method := vars(base).get(self._name)) is not None:
                return method.__get__(context, kind) if hasattr(method, "__get__") else method
        raise TypeError(f"{kind.__name__!r} object does not support the context manager protocol")


class Loop:
    """True once a loop has nothing to fuse, and is to go on in its original instructions."""

    def __bool__(self) -> bool:
        trace = running.trace
        if is_idle := trace.is_idle(self):
            trace.interrupt("a loop has nothing to fuse")
            trace.show_locals(sys._getframe(1))
        return is_idle


class NextItem(Hook):
    def __getitem__(self, iterator: Any) -> Any:
        trace = running.trace
        if callees.is_rewritten_generator(iterator):
            consumer = sys._getframe(1)
            trace.consumers[id(iterator.gi_frame)] = id(consumer), consumer.f_lasti
        elif (trace.pending or trace.consumers) and not _is_transparent(iterator):
            trace.consumers.clear()
            trace.interrupt("an object is iterated over")
        return iterator


class Yield(Hook):
    """A generator expression may hand a tracer only to the loop or hook that has resumed it."""

    REACH = 24  # bytes from that loop's hook to its FOR_ITER

    def __getitem__(self, x: Any) -> Any:
        trace, frame = running.trace, sys._getframe(1)
        consumer, at = trace.consumers.pop(id(frame), (None, 0))
        back = frame.f_back
        if back and id(back) == consumer and (at is None or 0 < back.f_lasti - at <= self.REACH):
            return x
        trace.interrupt("a generator yields to other code")
        return real(x)


class UnaryOperator(Hook):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._operator = calls.python_operator(function)

    def __getitem__(self, x: Any) -> Any:
        result = NATIVE if type(x) in SCALAR_FORMS else self._operator.apply(self._at_site(), (x,))
        return real(x) if result is NATIVE else Done(result)


class BinaryOperator(Hook):
    def __init__(self, symbol: str) -> None:
        self._operator = calls.python_operator(calls.BY_SYMBOL[symbol])

    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, Any]:
        x, y = operands
        if type(x) in SCALAR_FORMS and type(y) in SCALAR_FORMS:
            return y, x
        result = self._operator.apply(self._at_site(), operands)
        if result is NATIVE:
            return real(y) if type(y) is Tracer else y, real(x) if type(x) is Tracer else x
        return None, Done(result)


def _hides_tracers(key: Any) -> bool:
    return type(key) is tuple and Tracer in map(type, key)


def _has_array(key: Any) -> bool:
    return not _BASIC.issuperset(map(type, key)) if type(key) is tuple else type(key) not in _BASIC


class GetItem(Hook):
    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, Any]:
        (x, key), trace = operands, running.trace
        if type(x) is ndarray and not (trace.has_traced or _has_array(key)):
            return key, x
        if trace.has_unsettled:
            x, key = trace.settled(operands)
        if _has_array(key) and (result := indexing.gathered(self._at_site(), x, key)) is not None:
            return None, Done(result)
        if type(key) is Tracer or _hides_tracers(key):
            key = indexing.settled(trace, key)
        elif type(x) is ndarray and not (trace.pending or trace.observer):
            return key, x
        result = indexing.get_item(trace, x, key)
        return (real(key), real(x)) if result is NATIVE else (None, Done(result))


class SetItem(Hook):
    def __getitem__(self, operands: tuple[Any, Any, Any]) -> tuple[Any, ...]:
        (value, x, key), trace = operands, running.trace
        if not trace.has_traced and type(x) is ndarray and x.size < trace.smallest:
            return key, x, value
        if trace.has_unsettled:
            if indexing.assigns_selection(trace, x, key, value):
                return None, Done(None), None
            value, x, key = trace.settled(operands)
        if _hides_tracers(key):
            key = indexing.settled(trace, key)
        if indexing.set_item(self._at_site(), x, key, value) is NATIVE:
            return real(key), real(x), real(value)
        return None, Done(None), None


class GetAttribute(Hook):
    def __init__(self, name: str, is_method: bool) -> None:
        self._name, self._is_method = name, is_method

    def __getitem__(self, x: Any) -> Any:
        if type(x) is ndarray:  # reading an attribute touches no element
            return x
        result = attributes.get_attribute(running.trace, x, self._name, self._is_method)
        return real(x) if result is NATIVE else _DoneAttribute(result)


class Super(Hook):
    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, x: Any) -> Any:
        attributes.get_inherited(running.trace, x, self._name)
        return real(x)


class SetAttribute(Hook):
    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, Any]:
        (value, x), trace = operands, running.trace
        kind: type = type(x)
        if trace.pending and not attributes.is_plain_store(kind, self._name):
            trace.interrupt(f"assigning to {self._name} is not fused", (x,), reads=True)
        return real(x), STORE[value]


class Call(Hook):
    """The last of its arguments have these `names`."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names

    def __getitem__(self, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        at, args, keywords = int(operands[0] is operator.call), operands, {}
        if self._names:
            args = operands[: -len(self._names)]
            keywords = dict(zip(self._names, operands[len(args) :], strict=True))
        result = callees.call(self._at_site(), operands[at], args[at + 1 :], keywords)
        if result is NATIVE:
            return _real(operands)
        if type(result) is callees.Redirect:
            return *operands[:at:-1], result.function, *operands[:at]
        return *[None] * (len(operands) - 1), Done(result)


class StarredCall(Hook):
    def __getitem__(self, operands: tuple[Any, ...]) -> tuple[Any, Any]:
        (_, function, args, keywords), trace = operands, self._at_site()
        if type(args) in (tuple, list) and type(keywords) is dict:
            if trace.has_unsettled:  # the interpreter may be given both as they are
                args, keywords = trace.settled(tuple(args)), trace.settled_keywords(keywords)
            result = callees.call(trace, function, tuple(args), keywords)
        else:
            result = trace.interrupt("a sequence is unpacked")
        if result is NATIVE:
            return (keywords, real(args)), real(function)
        if type(result) is callees.Redirect:
            return (keywords, args), result.function
        return ({}, ()), Done(result)

"""The hooks of loops, generator expressions and unpacking."""

import operator
import sys
from itertools import islice
from typing import Any

import numpy as np
from numpy import ndarray

from opskit.capture import calls, objects
from opskit.capture.calls import is_rewritten_generator
from opskit.capture.capture import IDLE_ROUNDS, Capture, running
from opskit.capture.hooks import COPY, OTHER, Barrier, Hook
from opskit.trace.operands import ARRAYS, is_pending, real
from opskit.trace.table import ATTRIBUTES, NATIVE
from opskit.trace.tree import MAX_STEPS, MIN_LONG_ROUND, ROOT, Site, Tracer

MAX_ROWS = 16  # of a pending array that is iterated over
_ITERATORS: set[type] = {
    type(iter(x)) for x in list[Any](([], (), {}, {}.values(), range(0), reversed([])))
}
_ITERATORS |= {list, tuple, str, range}  # which Python 3.15 walks without an iterator
_PAIRING = {zip, enumerate, type(iter({}.items()))}  # their tuples would hide a tracer
_OVER_ARRAY = type(iter(np.empty(0)))
_VIEWS = tuple(type(getattr({}, name)()) for name in ("items", "keys", "values"))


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


ITERATE = Barrier("an object is iterated over", _is_iterable)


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

    _is_long = False  # whether its rounds have been too many for one trace

    def __getitem__(self, iterator: Any) -> bool:
        capture = running.capture
        activity, rounds = capture.idle.get(self) or (capture.activity, 0)
        state, calls = capture.state, capture.activity - activity
        if state.may_end or (calls >= MIN_LONG_ROUND and state is not ROOT):
            left = sys.maxsize
            if type(iterator) in _ITERATORS:
                left = operator.length_hint(iterator)
                self._is_long |= 2 * (state.calls + calls * left) > MAX_STEPS
            if state.should_end(calls, left, self._is_long):
                capture.flush()
        rounds = 0 if calls else rounds + 1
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
        row = calls.result_of(capture, site, operator.getitem, (x, at))
        rows.append(capture.item_for(rows, row))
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
                result = calls.result_of(capture, self, function, (item,))
                items.append(capture.item_for(items, result))
        elif is_rewritten_generator(x):
            while len(items) <= self._count and x.gi_frame:
                if not is_rewritten_generator(x):
                    capture.interrupt("an object is iterated over")
                capture.consumers[id(x.gi_frame)] = id(sys._getframe()), None
                items += islice(x, 1)
                capture.hold(items)
        elif rows := _rows(capture, self, x):
            items = rows
        else:
            is_read = type(x) in ARRAYS and capture.may_read([x])
            return x if is_read else (COPY if not is_pending(x) else OTHER)[x]
        return iter(items)  # a list would change the words of an error

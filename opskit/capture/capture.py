"""The recorder of a fused call. It knows where rewritten code has put the tracers."""

import gc
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from types import CellType, CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from opskit.capture.containers import PendingContainers, is_container
from opskit.capture.frames import in_dead_variables, rewritten_frames
from opskit.frontend.arguments import Args
from opskit.internals.cpython_objects import (
    UNSHARED,
    references_to,
    replace_in_tuple,
    replace_locals,
)
from opskit.trace.operands import (
    ARRAYS,
    CONSTANTS,
    MAX_DEPTH,
    MAX_ITEMS,
    NUMBERS,
    TIMES,
    invoke,
    is_pending,
    real,
)
from opskit.trace.plans import Selected
from opskit.trace.recorder import Recorder
from opskit.trace.table import NATIVE, Rule
from opskit.trace.tree import OBJECTS, ROOT, Site, Tracer

IDLE_ROUNDS = 16  # after so many with nothing to fuse, a loop or a helper runs as written
Rewrite = Callable[[CodeType], tuple[CodeType, bool] | None]  # with whether it has a `try`
T = TypeVar("T")
_INERT = {*NUMBERS, *TIMES, *CONSTANTS, range, bytes, np.longdouble, np.clongdouble, np.str_}


def is_inert(x: Any, depth: int = MAX_DEPTH) -> bool:
    """Whether using `x` surely runs no other code, and reaches no array's memory."""
    if (kind := type(x)) is Tracer:
        return x.value is not None and is_inert(x.value)
    if kind is tuple:
        return depth > 0 and len(x) <= MAX_ITEMS and all(map(is_inert, x, repeat(depth - 1)))
    if kind is slice:
        return _INERT.issuperset((type(x.start), type(x.stop), type(x.step)))
    return kind in _INERT or issubclass(kind, np.dtype)


class Method(NamedTuple):
    """A method of a tracer or a device array, between its lookup and its call."""

    owner: object
    name: str

    def bound(self) -> Any:
        return getattr(real(self.owner), self.name)

    def __call__(self, /, *args: object, **keywords: object) -> object:
        return self.bound()(*args, **keywords)


class Capture(Recorder):
    """This thread's hooks use the one in `running`.

    `package` is the function's own, whose helpers are rewritten even if it is installed.
    """

    has_finalisers = False  # whether it has made an object whose death runs Python code
    entry: CodeType | None = None  # the code that has called the function, while that runs

    def __init__(self, rewrite: Rewrite, package: str = "") -> None:
        Recorder.__init__(self)  # `super()` takes as long as a call
        self.rewrite, self.package = rewrite, package
        self.containers: PendingContainers | None = None
        self.holders: dict[int, Any] = {}  # the containers and cells that have pending tracers
        self.methods: dict[int, tuple[Tracer, Method]] = {}  # that are not called at once
        self.consumers: dict[int, tuple[int, int | None]] = {}  # who resumed a generator, and where
        self.idle: dict[object, tuple[int, int]] = {}  # the activity when last seen, and the rounds
        self.unfinished: list[object] = []  # the objects whose `__init__` is running
        self.pinned: dict[int, object] = {}  # users' operators, which the tree does not keep alive

    def nested(self) -> Recorder:
        """For what containers hold, which may be Dask arrays in their turn."""
        return Capture(self.rewrite)

    def calls_library(self, function: Any) -> bool:
        """A watched capture is told of each call of other code. Does that code read arrays?"""
        return False

    def expect_handlers(self) -> None:
        """Code with a `try` is about to start. It must not catch what an earlier step raises."""
        if self.containers or self.may_raise(self.state.hazard):
            self.interrupt("a step may raise, and a handler follows")
        self.has_handlers = True

    def is_idle(self, place: object) -> bool:
        """Counts a call of a helper."""
        activity, rounds = self.idle.get(place, (-1, 0))
        rounds = rounds + 1 if activity == self.activity else 0
        self.idle[place] = self.activity, rounds
        return rounds >= IDLE_ROUNDS

    # Where the tracers are

    def has_tracers(self, x: object) -> bool:
        return is_pending(x) or id(x) in self.holders

    def hold(self, holder: T) -> T:
        """A container or a cell, whose tracers must be replaced before other code sees it."""
        if self.state is not ROOT or self.has_results:
            for x in holder if isinstance(holder, tuple | list) else _items(holder).values():
                if type(x) is Tracer or id(x) in self.holders:
                    if not self.has_results or _replace_tracers(holder, self.holders):
                        self.holders[id(holder)] = holder
                    break
        return holder

    def item_for(self, holder: object, x: object) -> object:
        """What to put into a container or an object for `x`. It is held if that has tracers."""
        if not self.has_tracers(x):
            return real(x)
        self.holders[id(holder)] = holder
        return x

    def bound(self, method: Method) -> Tracer:
        """What stands for a pending array's method, as in `x.reshape(*shape)`."""
        tracer = Tracer()
        tracer.position, tracer.value = -1, None
        self.methods[id(tracer)] = tracer, method
        return tracer

    def show_locals(self, frames: Iterable[FrameType]) -> None:
        """Put real values into the variables of rewritten code. Nothing may be pending."""
        for frame in frames if self.has_results else ():
            replace_locals(frame, Tracer, lambda x: x if x.value is None else real(x))

    def _references(self) -> tuple[int, ...]:
        if holders := self.holders:
            for key in reversed([*holders]):  # a dead one must not keep its tracers alive
                if not references_to(holders, key):
                    del holders[key]
        if methods := self.methods:
            for key in [key for key, pair in methods.items() if not references_to(pair, 0)]:
                del methods[key]
        counts = (*map(sys.getrefcount, self.tracers),)
        if not (self.state.is_large and self.entry and counts and max(counts) > UNSHARED):
            return counts
        if not (dead := in_dead_variables(rewritten_frames(self.entry), holders)):
            return counts
        for key in reversed(holders):  # the outer ones were mostly made later
            if references_to(holders, key) <= dead.count(key):
                dead += map(id, _items(holders[key]).values())
        return (*map(operator.sub, counts, map(dead.count, map(id, self.tracers))),)

    def _finish(self, selections: Sequence[Selected]) -> None:
        if not (self.methods or self.holders):
            return Recorder._finish(self, selections)
        # The gather of one selection may flush and forget them, while the next is still to come.
        holders = {**self.holders} if selections else {}
        try:
            super()._finish(selections)
        finally:
            self.holders.update(holders)
            self._show_results()

    def _show_results(self) -> None:
        for key, (tracer, method) in [*self.methods.items()]:
            if not is_pending(method.owner):
                del self.methods[key]
                tracer.value = method.bound()
        for holder in self.holders.values():
            _replace_tracers(holder, self.holders)
        if self.state is ROOT:
            self.holders.clear()

    # Objects that no rule knows

    def _run(self) -> None:
        if not (containers := self.containers):
            return Recorder._run(self)
        counts = self._references()
        live = [x for x, count in zip(self.tracers, counts, strict=True) if count > UNSHARED]
        self.state, self.containers, self.tracers = ROOT, None, live
        for tracer, value in zip(live, containers.evaluate(live, self.nested), strict=True):
            tracer.value = value
        self._finish(())

    def is_container(self, x: object) -> bool:
        return self.state is OBJECTS if is_pending(x) else is_container(real(x))

    def on_objects(self, site: Site, rule: Rule, args: Args, names: tuple[str, ...]) -> Any:
        if any(map(self.is_container, args)):
            return self._on_containers(rule, args, names)
        self.interrupt(self.why_foreign(args), args)
        plain = [*map(real, args)]
        is_ordinary = all(type(x) in (*ARRAYS, list, tuple) or is_inert(x) for x in plain)
        if is_ordinary and rule.own and rule.prefers_own and rule.prefers_own(plain):
            return invoke(rule.own, plain, names)
        return NATIVE

    def _may_be_heard(self, rule: Rule, args: Args) -> bool:
        """Whether a step on containers may raise, and so must run in its turn."""
        exponent = real(args[-1]) if "pow" in rule.name and not is_pending(args[-1]) else None
        is_safe = isinstance(exponent, float) or (type(exponent) is int and exponent >= 0)
        refuses = "pow" in rule.name and not is_safe  # an integer to a negative power
        if refuses or self.setting.raises or self.setting.raises_on_zero:
            return True
        return (self.has_handlers or self.is_exposed) and self.may_raise(OBJECTS.hazard)

    def _on_containers(self, rule: Rule, args: Args, names: tuple[str, ...]) -> Any:
        if rule.for_containers and not names and not self._may_be_heard(rule, args):
            if self.state is not OBJECTS or (self.containers and self.containers.is_full):
                self.flush()
            containers = self.containers or PendingContainers()
            has_own_bits = rule.prefers_own and rule.prefers_own([_FLOATS])
            min_size = 1 if has_own_bits else self.setting.min_size
            tracer = containers.record(rule.for_containers(), args, min_size)
            if tracer is not None:
                self.state, self.containers = OBJECTS, containers
                self.tracers.append(tracer)
                self.activity += 1
                return tracer
        self.interrupt(f"{rule.name} needs the real object", args if self.state is not ROOT else ())
        is_ufunc = rule.for_containers and type(rule.function) is np.ufunc
        if is_ufunc and rule.prefers_own and rule.own and not names:
            return rule.own(*map(real, args))
        return NATIVE


_FLOATS = np.zeros(1)


def _items(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, tuple | list):
        return dict(enumerate(holder))
    if type(holder) is CellType:
        return dict(enumerate(gc.get_referents(holder)))  # which may be empty
    if type(holder) is dict:
        return holder
    state: Any = object.__getstate__(holder)  # an instance's dict, or that and its slots
    return (state[0] or {}) | state[1] if type(state) is tuple else state or {}


def _replace_tracers(holder: Any, holders: dict[int, Any]) -> bool:
    """Those that have their values. Returns whether any is left, at any depth."""
    is_left = False
    for key, x in [*_items(holder).items()]:
        if type(x) is not Tracer or x.value is None:
            is_left |= type(x) is Tracer or id(x) in holders
        elif isinstance(holder, tuple):
            replace_in_tuple(holder, key, real(x))
        elif type(holder) is CellType:
            holder.cell_contents = real(x)
        elif type(holder) in (list, dict):
            holder[key] = real(x)
        else:
            object.__setattr__(holder, key, real(x))
    return is_left


class _Inactive(Capture):
    """For a generator expression that outlives its call. It records nothing."""

    def step(self, site: Site, rule: Rule, args: Args, names: tuple[str, ...] = ()) -> Any:
        return NATIVE


class _Running(threading.local):
    capture: Capture

    def __init__(self) -> None:
        self.capture = _Inactive(lambda _: None)
        self.capture.has_results = True


running = _Running()

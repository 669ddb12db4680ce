"""Derives an edge of the tree: decides what becomes of a call, and compiles that with its guards.

An edge takes the recorder `r`, its values `v`, and a call's rule, arguments and names.
"""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from opskit.backends.cpu.compilation import has_fma
from opskit.backends.cuda.arrays import DeviceArray, as_result, described
from opskit.backends.cuda.producers import is_on_device
from opskit.frontend.arguments import REFUSALS, Fallback, NoGain
from opskit.schedule.sizes import Script
from opskit.trace.inputs import enter, guard_dtype
from opskit.trace.operands import (
    ARRAYS,
    NUMBERS,
    TIMES,
    foreign_type,
    has_sequence,
    invoke,
    is_constant,
    is_pending,
    items_of,
    real,
)
from opskit.trace.recording import Recording
from opskit.trace.symbols import Scalar, Symbol
from opskit.trace.table import NATIVE, PENDING_ONLY
from opskit.trace.tree import MAX_INPUTS, MAX_STEPS, OBJECTS, ROOT, Call, Edge, State, Tracer

MAX_SMALL_STEPS = 48  # on pending values, which NumPy would run sooner than they are recorded
_PARAMETERS = "r, v, rule, args, names"


class Leaf(NamedTuple):
    """An operand that is no container, and the edge's variable for it."""

    name: str
    value: Any


def _leaves(x: Any) -> Iterator[Leaf]:
    if type(x) is Leaf:
        yield x
    else:
        for item in items_of(x) or ():
            yield from _leaves(item)


def _unpacked(script: Script, source: str, items: Any, names: Sequence[str] = ()) -> list[Any]:
    """Guards the kind of each item. Returns them with a `Leaf` for each operand."""
    names = names or [script.variable_name() for _ in items]
    script.line(f"[{', '.join(names)}] = {source}")
    return [_guarded(script, name, x) for name, x in zip(names, items, strict=True)]


def _guarded(script: Script, name: str, x: Any) -> Any:
    tracer = script.constant(Tracer)
    if is_pending(x):
        script.guard(f"type({name}) is {tracer} and {name}.value is None")
        return Leaf(name, x)
    if type(x) is Tracer or type(x) in ARRAYS or isinstance(x, np.generic):
        kind = script.constant(type(x := x.value if type(x) is Tracer else x))
        has_one = f"type({name}) is {tracer} and type({name} := {name}.value) is {kind}"
        script.guard(f"type({name}) is {kind} or {has_one}")
    else:
        script.guard(f"type({name}) is {script.constant(type(x))}")
    if type(x) is slice:
        return slice(*_unpacked(script, f"{name}.start, {name}.stop, {name}.step", items_of(x)))
    if type(x) in (tuple, list):
        script.guard(f"len({name}) == {len(x)}")
        return type(x)(_unpacked(script, name, x))
    if not (type(x) in (*ARRAYS, *NUMBERS, *TIMES, DeviceArray) or is_constant(x)):
        script.guard(f"r.on_device and {script.constant(is_on_device)}({name})")
        script.line(f"{name} = {script.constant(described)}({name}, v)")
        x = described(x, script.values)
    if type(x) in (*ARRAYS, *TIMES, DeviceArray):
        guard_dtype(script, f"{name}.dtype", x.dtype)
    return Leaf(name, x)


class _Derivation(Recording):
    def __init__(self, state: State, values: list[Any], call: Call) -> None:
        super().__init__(state, values, call.setting)
        self._call, self._site = call, self.constant(call.site)
        self._operands: dict[int, str] = {}  # the source of each, by its symbol's identity
        self._tracers: list[str] = []  # the lines that make those of the results
        rule, names, setting = map(self.constant, (call.rule, call.names, call.setting))
        self.guard(f"rule is {rule} and r.setting is {setting} and names == {names}")

    def edge(self, on_device: bool) -> Edge:
        call, state = self._call, self.state
        on_objects = f"return r.on_objects({self._site}, rule, args, names)"
        if foreign_type(call.args, on_device):
            self.guard(f"{self.constant(foreign_type)}(args, r.on_device)")
            return self.compile(_PARAMETERS, on_objects)
        if call.site.is_erratic and not on_device and has_sequence(call.args):
            # One edge for every length, as in a loop that takes the mean of a growing list.
            self.guard(f"not r.on_device and {self.constant(has_sequence)}(args)")
            return self.compile(_PARAMETERS, on_objects)
        self._arguments = [self.variable_name() for _ in call.args]
        args = tuple(_unpacked(self, "args", call.args, self._arguments))
        self._leaves = leaves = [leaf for x in args for leaf in _leaves(x)]
        self.has_work = any(type(x.value) in (Tracer, DeviceArray) for x in leaves)
        if state is OBJECTS and any(is_pending(x.value) for x in leaves):
            return self.compile(_PARAMETERS, on_objects)
        least = self.setting.min_size if call.rule.min_size is None else call.rule.min_size
        if is_small := self._is_below(least):
            if not (call.rule.rounds and state is ROOT):
                return self._unrecorded()
            self.has_work = True
        is_erratic = call.site.is_erratic and not on_device
        self.guard(f"({self._site}.is_erratic and not r.on_device) is {is_erratic}")
        if is_erratic or state is OBJECTS or state.is_closed:
            return self._unrecorded() if state is ROOT else self._retried()
        # The edge keeps a copy of the reason, since a traceback would keep the arrays.
        try:
            return self._recorded(self._symbols(args), is_small)
        except Fallback as why:
            declined, is_refused = type(why)(str(why)), bool(why.__cause__)
        except (*REFUSALS, ArithmeticError, AttributeError, LookupError) as error:
            declined, is_refused = Fallback(f"the call is left to NumPy to refuse: {error}"), True
        declined.__cause__ = ValueError(str(declined)) if is_refused else None
        return self._unrecorded() if is_small else self._declined(declined)

    def _is_below(self, least: int) -> bool:
        """Whether the operands all exist on the host, and broadcast to fewer elements."""
        if any(type(x.value) in (Tracer, DeviceArray) for x in self._leaves) or not least:
            return False
        arrays = [x for x in self._leaves if type(x.value) in ARRAYS]
        if least == PENDING_ONLY or not arrays:
            return True
        names, (first, *others) = [x.name for x in arrays], [x.value for x in arrays]
        test = f"{' * '.join(f'{x}.size' for x in names)} < {least}"
        is_below = math.prod(x.size for x in (first, *others)) < least
        if others:
            test += f" or {names[0]}.size < {least} and {' == '.join(f'{x}.shape' for x in names)}"
            is_below |= first.size < least and all(x.shape == first.shape for x in others)
        self.guard(test if is_below else f"not ({test})")
        return is_below

    # A call that is not recorded

    def _retried(self, *first: str) -> Edge:
        return self.compile(_PARAMETERS, *first, f"return r.retry({self._site}, rule, args, names)")

    def _declined(self, why: Fallback) -> Edge:
        note = f"r.declined = {self.constant(why)}"
        if self.state is not ROOT and not (
            type(why) is NoGain and self._is_below(self.setting.min_size)
        ):
            return self._retried(note)
        if type(why) is NoGain:
            return self._unrecorded(note)
        return self._unrecorded(note, f"r.interrupt({self.constant(str(why))}, args)")

    def _unrecorded(self, *first: str) -> Edge:
        """A call on real operands. If it only reads, it may overtake the pending steps."""
        _, _, rule, args, names, *_ = self._call
        values = [x.value for x in self._leaves if not is_constant(x.value)]
        is_own = DeviceArray in map(type, values) or (rule.prefers_own and rule.prefers_own(values))
        own, lines = rule.own if is_own else None, [*first]
        plain = f"({''.join(f'{x}, ' for x in self._arguments)})"
        if DeviceArray in map(type, values):
            plain = f"(*map({self.constant(real)}, args),)"
        if self.state is not ROOT:
            arrays = [x for x in self._leaves if type(x.value) in ARRAYS]
            only_reads = len(args) - len(names) <= rule.inputs and "out" not in names
            if only_reads and not any(x.value.dtype.hasobject for x in arrays):
                function = self.constant(own or rule.function)
                read = "".join(f"{x.name}, " for x in arrays if self.state.targets)
                given = f"{function}, {plain}, names, ({read}), {rule.warns}"
                lines.append(f"result = r.overtake({given})")
                lines.append(f"if result is not {self.constant(NATIVE)}: return result")
            lines.append("r.flush()")
        if not own:
            return self.compile(_PARAMETERS, *lines, f"return {self.constant(NATIVE)}")
        made = f"{self.constant(own)}{plain}"
        if names:
            made = f"{self.constant(invoke)}({self.constant(own)}, {plain}, names)"
        return self.compile(_PARAMETERS, *lines, "r.activity += 1", f"return {made}")

    # A call that is recorded

    def _symbols(self, x: Any) -> Any:
        if type(x) is slice:
            return slice(*self._symbols((x.start, x.stop, x.step)))
        if type(x) is not Leaf:
            return type(x)([self._symbols(item) for item in x])
        name, x = x
        if isinstance(x, np.dtype):
            guard_dtype(self, name, x)
            if x.metadata is not None:
                raise Fallback("a dtype has metadata")
        elif is_constant(x):
            self.guard(f"{name} == {self.constant(x)}")
        if is_constant(x):
            return x
        if type(x) is Tracer:
            self.guard(f"{name}.position == {x.position}")
            symbol = copy(self.facts.symbols[x.position])
        elif isinstance(x, np.ndarray | DeviceArray):
            symbol = enter(name, x)
        else:
            symbol = self.scalar(name, x)
        is_wrapped = type(x) is DeviceArray
        self._operands[id(symbol)] = f"{self.constant(as_result)}({name})" if is_wrapped else name
        return symbol

    def _result(self, x: Any) -> str:
        if id(x) in self._operands:
            return self._operands[id(x)]
        if type(x) in (tuple, list) and any(isinstance(item, Symbol) for item in x):
            items = "".join(f"{self._result(item)}, " for item in x)
            return f"r.hold(({items}))" if type(x) is tuple else f"r.hold([{items}])"
        if not isinstance(x, Symbol) or (type(x) is Scalar and x.is_known):
            return self.source(x)
        name = f"t{x.position}"
        self._tracers.append(f"{name} = {self.constant(Tracer)}(); {name}.position = {x.position}")
        self._tracers.append(f"{name}.value = None; r.tracers.append({name})")
        return name

    def _recorded(self, args: tuple[object, ...], is_small: bool) -> Edge:
        """A step that `is_small` runs at once, so that NumPy gets those that follow it."""
        state, following, call = self.state, self.next, self._call
        if len(self.facts.calls) >= MAX_STEPS or len(self.facts.inputs) > MAX_INPUTS:
            raise Fallback("the trace is full")
        result = invoke(call.rule.record, args, call.names)
        returned = f"return {self._result(result)}"
        if not self._tracers and following.steps == state.steps:  # such as `x.shape`
            return self.compile(_PARAMETERS, returned)
        self.require_work(0)
        if self.setting.min_size > 1 and not has_fma():
            raise NoGain("this processor has no FMA instruction, which the kernels are built on")
        if following.small_steps > state.small_steps >= MAX_SMALL_STEPS:
            raise Fallback("the trace is full")
        self.facts.calls[self.start] = call._replace(args=args, result=result)
        self.facts.guards.update(dict.fromkeys(self.guards))
        following.added, following.count = self.facts.beyond(state.facts()), len(self.values)
        following.calls, following.inputs = len(self.facts.calls), len(self.facts.inputs)
        new = "".join(f"v[{at}], " for at in range(self.start, following.count))
        # An interrupt between any two of these lines leaves the step either whole or undone.
        lines = [f"v[{self.start}:] = ({new})", f"r.state = {self.constant(following)}"]
        lines += [*self._tracers, "r.activity += 1"]
        if is_small:
            lines.append("r.flush()")
        elif any(following.hazard):
            is_heard = (
                "r.has_handlers or r.is_exposed" if following.hazard.raises else "r.has_handlers"
            )
            is_heard = "True" if self.setting.calls_back else is_heard
            lines.append(f"if {is_heard}: r.flush_if_it_may_raise()")
        return self.compile(_PARAMETERS, *lines, returned)


def derive(state: State, values: list[Any], call: Call, on_device: bool) -> Edge:
    """`call` has the real arguments."""
    script = _Derivation(state, values, call)
    with script.activated():
        return script.edge(on_device)

"""Derives an edge of the tree: decides what becomes of a call, and compiles that with its guards.

An edge takes the recorder `r`, its values `v`, and a call's rule, arguments and names.
"""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from opskit.backends.cpu.compilation import has_fma
from opskit.backends.cuda.arrays import DeviceArray, as_result
from opskit.frontend.arguments import REFUSALS, Args, Fallback, LeftToNumpy, NoGain
from opskit.trace.guards import Leaf, leaves_in, unpacked
from opskit.trace.inputs import enter, guard_dtype
from opskit.trace.operands import (
    ARRAYS,
    foreign_type,
    has_sequence,
    invoke,
    is_constant,
    is_pending,
    real,
)
from opskit.trace.plans import Plan
from opskit.trace.recording import Recording
from opskit.trace.settings import Line
from opskit.trace.symbols import Array, Scalar, Symbol
from opskit.trace.table import NATIVE, PENDING_ONLY, Rule
from opskit.trace.tree import (
    MAX_INPUTS,
    MAX_STEPS,
    MIN_LONG_ROUND,
    OBJECTS,
    ROOT,
    SHARED,
    Call,
    Edge,
    Tracer,
)

if TYPE_CHECKING:
    from opskit.trace.recorder import Recorder

MAX_SMALL_STEPS = 48  # on pending values, which NumPy would run sooner than they are recorded
DECLINES = (Fallback, *REFUSALS, ArithmeticError, AttributeError, LookupError)  # if a rule raises


class Derivation(Recording):
    """The script of an edge that may record calls. `call` has the real arguments."""

    is_shared = False  # it depends on the state no more than `State.shared` does

    def __init__(self, recorder: "Recorder", call: Call) -> None:
        super().__init__(recorder.state, recorder.values, call.setting)
        self.call_made, self.on_device, self.origin = call, recorder.on_device, recorder.state
        self.is_watched = recorder.is_watched
        self._pending = {id(x): number for number, x in enumerate(recorder.tracers)}
        self._symbols: dict[Leaf, object] = {}
        self._operands: dict[int, str] = {}  # the source of each, by its symbol's identity
        self._tracers: list[str] = []  # the lines that make those of the results
        self.guard(f"r.setting is {self.constant(call.setting)}")

    def edge(self) -> Edge:
        raise NotImplementedError

    def ending(self, *lines: str) -> Edge:
        return self.compile("r, v, rule, args, names", *lines)

    def retried(self, *first: str) -> Edge:
        site = self.constant(self.call_made.site)
        return self.ending(*first, f"return r.retry({site}, rule, args, names)")

    def is_erratic(self, *sites: Any) -> bool:
        """NumPy cannot take over on a device."""
        if not any(site.is_erratic for site in sites):
            return False
        self.guard("r.on_device" if self.on_device else "not r.on_device")
        return not self.on_device

    def are_small(self, leaves: Sequence[Leaf], rule: Rule | None = None) -> bool:
        """Whether they all exist, and broadcast to too few elements to be recorded."""
        least = self.setting.min_size if not rule or rule.min_size is None else rule.min_size
        if not all(x.exists for x in leaves) or not least:
            return False
        arrays = {x.name: x.value for x in leaves if type(x.value) in ARRAYS}
        if least == PENDING_ONLY or not arrays:
            return True
        largest = max(arrays, key=lambda name: arrays[name].size)
        is_small = f"{largest}.size < {least}"
        in_all = f"{' * '.join(f'({x}.size or 1)' for x in arrays)} < {least}"
        are_alike = " == ".join(f"{x}.shape" for x in arrays)
        if arrays[largest].size >= least:
            found, test = False, f"not {is_small}"
        elif math.prod(x.size or 1 for x in arrays.values()) < least:
            found, test = True, in_all
        elif len({x.shape for x in arrays.values()}) == 1:
            found, test = True, f"{is_small} and {are_alike}"
        else:
            found, test = False, f"not ({in_all} or {are_alike})"
        self.guard(test)
        return found

    def symbols(self, x: Any) -> Any:
        """`x` with a symbol for each leaf."""
        if type(x) is slice:
            return slice(*self.symbols((x.start, x.stop, x.step)))
        if type(x) in (tuple, list):
            return type(x)(map(self.symbols, x))
        if type(x) is Leaf and x not in self._symbols:
            self._symbols[x] = self._symbol(x)
        return self._symbols[x] if type(x) is Leaf else x

    def _symbol(self, leaf: Leaf) -> object:
        name, x = leaf.name, leaf.value
        if isinstance(x, np.dtype):
            guard_dtype(self, name, x)
            if x.metadata is not None:
                raise Fallback("a dtype has metadata")
        elif is_constant(x):
            self.guard(f"{name} == {self.constant(x)}")
        if is_constant(x):
            return x
        if type(x) is Tracer:
            self.guard(f"{name} is r.tracers[@{self._pending[id(x)]}]", leaf.guards)
            symbol = copy(self.facts.symbols[x.position])
        elif isinstance(x, np.ndarray | DeviceArray):
            symbol = enter(name, x, leaf.guards)
        else:
            symbol = self.scalar(name, x)
        is_wrapped = type(x) is DeviceArray
        self._operands[id(symbol)] = f"{self.constant(as_result)}({name})" if is_wrapped else name
        return symbol

    def _is_pending(self, x: object) -> bool:
        """Whether a rule's result needs a new tracer."""
        if type(x) in (tuple, list):
            return any(map(self._is_pending, x))  # type: ignore[call-overload]
        is_known = id(x) in self._operands or (type(x) is Scalar and x.is_known)
        return isinstance(x, Symbol) and not is_known

    def record(self, call: Call) -> object:
        """Run a call's rule, and move to the state after it. Its arguments are symbols."""
        state, following = self.state, self.next
        if len(self.facts.calls) >= MAX_STEPS or len(self.facts.inputs) > MAX_INPUTS:
            raise Fallback("the trace is full")
        self.reports_as = ""
        result = invoke(call.rule.record, call.args, call.names)
        call = call._replace(start=state.count, result=result, reports_as=self.reports_as)
        if not self._is_pending(result) and following.steps == state.steps:  # such as `x.shape`
            return result
        self.require_work(0)
        if self.setting.min_size > 1 and not has_fma():
            raise NoGain("this processor has no FMA instruction, which the kernels are built on")
        if following.small_steps > state.small_steps >= MAX_SMALL_STEPS:
            raise Fallback("the trace is full")
        if call.site.stands_in:
            call = call._replace(line=self.define(self.call(Line.here), Line.here()))
        self.facts.calls[state.count] = call
        following.count = len(self.values)
        self.state, self.next = following, replace(following, edges={}, plans={})
        return result

    def answer(self, x: Any) -> str:
        """The source of what the edge returns for a result."""
        if id(x) in self._operands:
            return self._operands[id(x)]
        if type(x) in (tuple, list) and any(isinstance(item, Symbol) for item in x):
            items = "".join(f"{self.answer(item)}, " for item in x)
            return f"r.hold(({items}))" if type(x) is tuple else f"r.hold([{items}])"
        if not self._is_pending(x):
            return self.source(x)
        self._operands[id(x)] = name = f"t{len(self._tracers)}"
        self._tracers.append(f"{name} = {self.constant(Tracer)}(); {name}.position = @{x.position}")
        self._tracers.append(f"{name}.value = None; r.tracers.append({name})")
        return name

    def complete_state(self) -> str:
        """Returns the source of the values that it adds."""
        state = self.state
        state.added, state.count = self.facts.beyond(self.origin.facts()), len(self.values)
        state.shared = SHARED[bool(state.targets)]
        state.calls, state.inputs = len(self.facts.calls), len(self.facts.inputs)
        state.may_end = bool(state.targets) or state.should_end(MIN_LONG_ROUND, MAX_STEPS, False)
        return "".join(f"v[{at}], " for at in range(self.start, state.count))

    def recorded(self, returned: str, flushes: bool = False) -> Edge:
        """The edge to the present state. If it `flushes`, its result is real."""
        origin, state = self.origin, self.state
        if state is origin:
            return self.ending(f"return {returned}")
        new = self.complete_state()
        # An interrupt between any two of these lines leaves the step either whole or undone.
        lines = [f"v[@{self.start}:] = ({new})", f"r.state = {self.constant(state)}"]
        lines += [*self._tracers, f"r.activity += {state.calls - origin.calls}"]
        if flushes:
            return self.ending(*lines, "r.flush()", f"return {self.constant(real)}({returned})")
        if any(state.hazard):
            is_heard = "r.has_handlers or r.is_exposed" if state.hazard.raises else "r.has_handlers"
            is_heard = "True" if self.setting.calls_back else is_heard
            lines.append(f"if {is_heard}: r.flush_if_it_may_raise()")
        return self.ending(*lines, f"return {returned}")


class CallDerivation(Derivation):
    def edge(self) -> Edge:
        call, state = self.call_made, self.state
        if call.rule is not call.site.rule:
            self.guard(
                f"rule is {self.constant(call.rule)} and names == {self.constant(call.names)}"
            )
        on_objects = f"return r.on_objects({self.constant(call.site)}, rule, args, names)"
        if foreign_type(call.args, self.on_device):
            self.guard(f"{self.constant(foreign_type)}(args, r.on_device)")
            self.is_shared = True
            return self.ending(on_objects)
        if call.site.is_erratic and not self.on_device and has_sequence(call.args):
            # One edge for every length, as in a loop that takes the mean of a growing list.
            self.guard(f"not r.on_device and {self.constant(has_sequence)}(args)")
            return self.ending(on_objects)
        self._arguments = [self.variable_name() for _ in call.args]
        args = tuple(unpacked(self, "args", call.args, self._arguments))
        self._leaves = leaves = [leaf for x in args for leaf in leaves_in(x)]
        if state is OBJECTS and any(is_pending(x.value) for x in leaves):
            return self.ending(on_objects)
        is_small = self.are_small(leaves, call.rule)
        if is_small and not (call.rule.rounds and state is ROOT):
            self.is_shared = True
            return self._unrecorded()
        if self.is_erratic(call.site) or state is OBJECTS or state.is_closed:
            return self._unrecorded() if state is ROOT else self.retried()
        self.has_work = is_small or not all(x.exists for x in leaves)
        return self._attempted(args, is_small)

    def _attempted(self, args: Args, is_small: bool) -> Edge:
        """A step that `is_small` runs at once, so that NumPy gets those that follow it."""
        try:
            result = self.record(self.call_made._replace(args=self.symbols(args)))
        # The edge keeps a copy of the reason, since a traceback would keep the arrays.
        except Fallback as why:
            declined, is_refused = type(why)(str(why)), bool(why.__cause__)
        except DECLINES as error:
            declined, is_refused = Fallback(f"the call is left to NumPy to refuse: {error}"), True
        else:
            alone = (is_small or self.call_made.rule.is_alone) and self._run_alone(result)
            return alone or self.recorded(self.answer(result), is_small)
        declined.__cause__ = ValueError(str(declined)) if is_refused else None
        return self._unrecorded(why=declined) if is_small else self._declined(declined)

    def _run_alone(self, result: object) -> Edge | None:
        """A call that is a whole trace has just one plan, which its edge can hold.

        None if the recorder is needed: to watch, to make a store whole, or to word an error.
        """
        state = self.state
        is_plain = not (state.targets or state.is_closed or state.hazard.raises or self.on_device)
        if not (is_plain and type(result) in (Array, Scalar) and self._is_pending(result)):
            return None
        self.guard("r.is_watched" if self.is_watched else "not r.is_watched")
        if self.is_watched:
            return None
        values, position = self.complete_state(), cast(Symbol, result).position
        plan = Plan(state, self.values, {0: position})
        if not plan.program:
            return None
        guards, run, report, value = map(
            self.constant, (plan.guards, plan.program.run, plan.report, plan.value_of(0))
        )
        return self.ending(
            f"if {guards}(memory := [{values}None, None]) is MISS: return MISS",
            "r.activity += 1",
            f"if errors := {run}(memory): {report}(errors, memory)",
            f"return {value}(memory)",
        )

    def _declined(self, why: Fallback) -> Edge:
        note, is_no_gain = f"r.declined = {self.constant(why)}", isinstance(why, NoGain)
        if self.state is not ROOT and not (is_no_gain and self.are_small(self._leaves)):
            return self.retried(note)
        if is_no_gain:
            return self._unrecorded(note, why=why)
        return self._unrecorded(note, f"r.interrupt({self.constant(str(why))}, args)")

    def _unrecorded(self, *first: str, why: Fallback | None = None) -> Edge:
        """A call on real operands. If it only reads, it may overtake the pending steps."""
        _, _, rule, args, names, *_ = self.call_made
        values = [x.value for x in self._leaves if not is_constant(x.value)]
        is_own = type(why) is not LeftToNumpy and rule.prefers_own and rule.prefers_own(values)
        if is_own and rule.warns and type((x := self._leaves[0]).value) in ARRAYS:
            is_own = x.value.size > 0  # an empty one has no bits of ours, but has warnings
            self.guard(f"{x.name}.size {'>' if is_own else '=='} 0")
        own, lines = rule.own if is_own or DeviceArray in map(type, values) else None, [*first]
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
            return self.ending(*lines, f"return {self.constant(NATIVE)}")
        made = f"{self.constant(own)}{plain}"
        if names:
            made = f"{self.constant(invoke)}({self.constant(own)}, {plain}, names)"
        return self.ending(*lines, "r.activity += 1", f"return {made}")

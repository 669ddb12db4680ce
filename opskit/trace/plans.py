"""How a state is flushed: by kernels, or else by making its calls after all, one by one."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from itertools import chain, pairwise
from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.streams import whole
from opskit.frontend.reports import report
from opskit.internals.lazy import cached_property
from opskit.schedule.nodes import Goal, Host, Input, Nodes, Reduce, Step
from opskit.schedule.program import Errors, Memory, Program
from opskit.schedule.sizes import MISS, Script, Slot, evaluator, symbols_in
from opskit.trace import aliasing
from opskit.trace.operands import invoke
from opskit.trace.recording import Recording
from opskit.trace.settings import under
from opskit.trace.symbols import Array, Selection, Snapshot, Symbol, ViewSteps
from opskit.trace.tree import Call, Site, State, Tracer

# In one kernel. Compiling is linear only up to half of these, where loops are cut.
MAX_KERNEL_STEPS, MAX_KERNEL_INPUTS = 64, 24
# A trace of up to so many steps is not cut for its length on the CPU. A formula of 270 steps runs
# twice as fast in one loop as in nine, and compiles in a quarter of the time.
MAX_UNCUT_STEPS = 384
# Once a loop has been compiled whole for so many counts of rounds, it is cut into short kernels.
MAX_LENGTHS, MAX_SHARED_STEPS = 4, 16
# Each round of `for ...: x = x + np.sin(x)` is a loop of its own. In one loop the polynomials
# would wait for each other, and each would be compiled.
MIN_COSTLY_ROUNDS = 6  # twice the loops that they then take, with what precedes and follows them
MAX_PATHS = 24  # different runs of steps that one site may have compiled
MAX_SELECTIONS = 2  # that outlive a flush, since each takes the memory of the whole array


Selected = tuple[Tracer, Any, Any]  # an array and its mask, which are still to be gathered


def _guards(script: Script) -> Callable[[Memory], object]:
    return script.compile("v", "return None")


def _viewed(array: Any, steps: ViewSteps) -> Any:
    for function, argument in steps:
        if type(array) is DeviceArray:
            make = lambda x, f=function, y=argument: f(x, y)  # noqa: E731
            array = array.viewed(make, make(array.layout))
        else:
            array = function(array, argument)
    return array


def _varies_in_length(calls: Sequence[Call]) -> bool:
    """Whether these sites have made traces of many lengths, as a loop of `n` rounds does."""
    first, sites = calls[0].site, hash(frozenset(x.site for x in calls))
    if sum(known == sites for known, _ in first.lengths) >= MAX_LENGTHS:
        return True
    if first.is_users and len(first.lengths) < MAX_PATHS:
        first.lengths |= {(sites, len(calls))}
    return False


def _cuts(calls: Sequence[Call], nodes: Nodes, on_gpu: bool) -> list[int]:
    """The calls that begin a kernel. Cutting where we cut before lets a loop's rounds share one."""
    cuts, sites, steps, inputs = [0], set[Site](), 0, 0
    added = [nodes[x.start : y.start] for x, y in pairwise(calls)] + [nodes[calls[-1].start :]]
    is_long = on_gpu or sum(isinstance(x, Step | Reduce) for x in nodes) > MAX_UNCUT_STEPS
    most = MAX_KERNEL_STEPS if is_long else math.inf
    most = MAX_SHARED_STEPS if _varies_in_length(calls) else most
    costly = Counter(
        call.site
        for call, own in zip(calls, added, strict=True)
        if not on_gpu and any(type(x) is Step and x.fragment.has_long_chain for x in own)
    )
    met = set[Site]()  # in the present kernel
    for number, (call, own) in enumerate(zip(calls, added, strict=True)):
        fullness = max(steps / most, inputs / MAX_KERNEL_INPUTS)
        is_next_round = call.site in met and costly[call.site] >= MIN_COSTLY_ROUNDS
        if is_next_round or fullness >= 1 or (fullness >= 0.5 and call.site in sites):
            cuts.append(number)
            sites.add(call.site)
            met, steps, inputs = set(), 0, 0
        met.add(call.site)
        steps += sum(isinstance(x, Step | Reduce) for x in own)
        inputs += sum(isinstance(x, Input) for x in own)
    return cuts


def _may_compile(paths: list[tuple[Site, ...]]) -> bool:
    """The one rule: a trace is compiled unless all the sites of some kernel keep finding new ways.

    A loop that ends sooner or later finds none, since one of its paths begins the other.
    """
    found = {site: site.paths for path in paths for site in path}
    for path in paths:
        for site in set(path):
            if not any(x[: len(path)] == path[: len(x)] for x in found[site]):
                found[site] += (path,)
    spent = {site for site, known in found.items() if site.is_users and len(known) > MAX_PATHS}
    erratic = [path for path in paths if spent.issuperset(path)]
    for site, known in found.items():
        site.paths = known[: MAX_PATHS + 1]
    for site in chain(*erratic):
        site.give_up()
    return not erratic


class Plan:
    """For any values that pass its `guards`. `live` has the position of each tracer in use."""

    def __init__(self, state: State, values: list[Any], live: dict[int, int]) -> None:
        calls = state.facts().calls
        self.live, self.calls, self._starts = live, list(calls.values()), list(calls)
        script = Recording(state, values, self.calls[-1].setting)
        facts, self._options = script.facts, script.setting.options
        self._settings = facts.settings
        self._nodes = nodes = Nodes(map(facts.nodes.get, range(state.count)))
        self.on_device = [at for at in facts.inputs if nodes.form(at).on_device]
        on_gpu = bool(self.on_device) or self._options.engine == "cuda"
        cuts = _cuts(self.calls, nodes, on_gpu)
        paths = [tuple(x.site for x in self.calls[a:b]) for a, b in pairwise([*cuts, None])]
        self.program: Program | None = None
        self._trial: tuple[Program, Callable[[Memory], object]] | None = None
        self._kept, self._delivery, self._results = set[int](), Script(), dict[int, str]()
        read = {at for x in facts.nodes.values() for at in x.operands}
        overlaps = state.is_closed or any(x.overlaps for x in facts.stores.values())
        self.can_run_twice = not state.targets or (read.isdisjoint(state.targets) and not overlaps)
        with script.activated():
            selections = list[str]()
            for at, position in live.items():
                if type(x := facts.symbols[position]) is Selection:
                    selections.append(f"(t[{at}], {self._selected(script, x)}), ")
                else:
                    self._results[at] = self._result(script, x)
            starts = tuple(self._starts[x] for x in cuts[1:])
            streams = self._plan_last_call(script) if state.is_closed else ()
            self._goal = Goal(frozenset(self._kept), (*facts.stores.values(),), starts, streams)
            if on_gpu or (len(selections) <= MAX_SELECTIONS and _may_compile(paths)):
                self.program = Program(nodes, self._goal, self._options, self.on_device)
        self.has_temporaries = bool(self.program and self.program.has_temporaries)
        lines = (f"t[{at}].value = {source}" for at, source in self._results.items())
        # It gives the tracers `t` their values, and returns the selections among them.
        self.deliver: Callable[[Memory, list[Tracer]], Sequence[Selected]] = self._delivery.compile(
            "v, t", *lines, f"return ({''.join(selections)})"
        )
        self.guards = _guards(script)  # which give MISS if they fail

    def value_of(self, tracer: int) -> Callable[[Memory], Any]:
        """What gives one live result after a run, where no tracer is waiting for it."""
        return self._delivery.compile("v", f"return {self._results[tracer]}")

    def _selected(self, script: Recording, x: Selection) -> str:
        values, mask = script.snapshot(x.values), script.snapshot(x.mask)
        if not script.facts.stores:  # or the arrays themselves may have changed
            is_unchanged = values.position == x.values.position
            values, mask = (is_unchanged and x.source_array) or values, x.source_mask
        return f"{self._value(values)}, {self._value(mask)}"

    def _result(self, script: Recording, x: Symbol) -> str:
        if type(x) is Array and type(script.nodes[x.root.position]) is Input:
            return self._value(Snapshot(x.root.position, x.steps))  # it sees what is stored there
        if type(x) is Array:
            return self._value(script.snapshot(x))
        self._kept.add(x.position)
        return x.source

    def _value(self, x: Snapshot) -> str:
        self._kept.add(x.position)
        slot = Slot(x.position)
        return self._delivery.call(_viewed, slot, x.steps) if x.steps else slot.source

    def _plan_last_call(self, script: Recording) -> tuple[int, ...]:
        """Its streams. An array that must exist anyway is none."""
        call, streams = self.calls[-1], list[int]()
        arrays = [x for x in symbols_in(call.args) if type(x) is Array]
        given = [x for x in arrays if x.position not in script.facts.streams]
        stored = self._kept | {script.version(x) for x in given}

        def source(x: Any) -> str:
            if type(x) is Array and script.version(x) not in stored:
                streams.append(script.facts.streams[x.position])
                return f"s[{len(streams) - 1}]"
            if type(x) is Array:
                return self._result(script, x)
            self._kept.update(y.position for y in symbols_in(x) if isinstance(y, Symbol))
            return self._delivery.source(x)

        def with_items(x: Any) -> str:
            if type(x) not in (tuple, list):
                return source(x)
            return f"{type(x).__name__}([{', '.join(map(source, x))}])"

        arguments = ", ".join(map(with_items, call.args))
        self._arguments = self._delivery.compile("v, s", f"return [{arguments}]")
        return tuple(streams)

    def make_last_call(self, memory: Memory, errors: Errors) -> bool:
        """That of a closed trace, after its kernels. False if it is refused, and wrote nothing."""
        call, messages = self.calls[-1], list[str]()
        assert self.program and call.rule.own
        args = self._arguments(memory, streams := self.program.streams(memory, errors))
        read = (x for each in streams for x in each.operands)
        last = len(self._nodes) - 1
        try:
            if call.result is None and any(aliasing.sharing(args[0], x) for x in read):
                args = [*map(whole, args)]  # or its first block could change what the next reads
            with under(call.setting, messages.append):
                _keep(call, invoke(call.rule.own, args, call.names), memory)
        except MemoryError:  # it may have written some blocks, and so must not be made again
            errors[last, len(messages)] = MemoryError(f"{call.rule.name} ran out of memory")
        except Exception:
            return False
        errors.update({(last, number): x for number, x in enumerate(messages)})
        return True

    def has_errors(self, state: State, values: list[Any]) -> bool:
        """Whether any step would report one. It computes no result, and writes nothing."""
        trial = self._trial  # which another thread may replace
        if not trial or trial[1](values) is MISS:
            script = Recording(state, values, self.calls[-1].setting)
            with script.activated():
                goal = Goal(frozenset(), (), self._goal.cuts)
                program = Program(self._nodes, goal, self._options, self.on_device)
            trial = self._trial = program, _guards(script)
        return bool(trial[0].run([*values, None, None]))

    def report(self, errors: Errors, memory: Memory) -> None:
        """As if each step had run in its turn."""
        for twin, node in enumerate(self._nodes):
            if isinstance(node, Step | Reduce) and node.twin is not None:
                errors |= {(twin, n): x for (at, n), x in errors.items() if at == node.twin}
        reported = defaultdict[int, int](int)  # by the calls that report under one name
        for (position, number), error in sorted(errors.items()):
            call, node = self.calls[bisect_right(self._starts, position) - 1], self._nodes[position]
            setting = self._settings.get(position, call.setting)
            with under(setting, call.warning(memory)) as warn:
                if isinstance(error, int):
                    name = node.fragment.names[number] if type(node) is Step else "reduce"
                    if call.reports_as:
                        name, error = call.reports_as, error & ~reported[call.start]
                        reported[call.start] |= error
                    report(name, error, call.setting.options.zero_division)
                elif isinstance(error, str | Warning):
                    warn(str(error))
                elif isinstance(error, FloatingPointError) and type(node) is Host:
                    node.compute(memory)
                else:
                    raise copy(error)  # the traceback must not keep the arrays in a cycle

    @cached_property
    def _replays(self) -> list[tuple[Callable[[Memory], Any], list[int]]]:
        """For each call, what gives its arguments, and the variables that it is the last to use."""
        last = {
            x.position: number
            for number, call in enumerate(self.calls)
            for x in symbols_in((call.args, call.result))
            if isinstance(x, Slot)
        }
        return [
            (evaluator(call.args), [at for at, ending in last.items() if ending == number])
            for number, call in enumerate(self.calls)
        ]

    def replay(self, memory: Memory) -> None:
        """Make the calls as the plain function would. Each variable's value goes into `memory`."""
        live = set(self.live.values())
        for call, (arguments, dying) in zip(self.calls, self._replays, strict=True):
            _make(call, arguments(memory), memory)
            for position in set(dying) - live:
                memory[position] = None


def _make(call: Call, args: Sequence[object], memory: Memory) -> None:
    rule = call.rule
    own = rule.own if rule.prefers_own and rule.prefers_own(_leaves(args)) else None
    with under(call.setting, call.warning(memory)):
        _keep(call, invoke(own or rule.function, args, call.names), memory)


def _keep(call: Call, values: Any, memory: Memory) -> None:
    symbols: Any = call.result
    if not isinstance(symbols, tuple | list):
        symbols, values = [symbols], [values]
    for symbol, value in zip(symbols, values, strict=True):
        if isinstance(symbol, Symbol) and symbol.position >= call.start:
            memory[symbol.position] = value


def _leaves(args: Sequence[object]) -> list[object]:
    return [x for x in args if isinstance(x, np.ndarray | np.generic | complex | list | tuple)]

"""Walks the trace tree. A step that was seen before is one look-up, and a flush is another."""

from collections.abc import Iterable, Sequence
from itertools import chain
from sys import getrefcount
from typing import Any, TypeVar

from opskit.backends.cpu import recycling
from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.elementwise import copy_to_host
from opskit.frontend.arguments import Args, Fallback
from opskit.frontend.policy import SMALLEST_GAIN
from opskit.internals import HeldSignals
from opskit.internals.cpython_objects import UNSHARED, without_collections
from opskit.kernels.errors import OUT_OF_BOUNDS
from opskit.runtime.error_state import error_state
from opskit.runtime.options import current
from opskit.schedule.program import Errors, Memory
from opskit.schedule.sizes import MISS
from opskit.trace import aliasing, tree
from opskit.trace.edges import CallDerivation
from opskit.trace.expressions import ExpressionDerivation
from opskit.trace.operands import ARRAYS, foreign_type, invoke
from opskit.trace.plans import Plan, Selected
from opskit.trace.rules.selections import gathered
from opskit.trace.settings import Line, Setting, setting_for, warnings_raise
from opskit.trace.table import NATIVE, Function, Rule
from opskit.trace.tree import ROOT, Call, Edge, Hazard, Site, Tracer

T = TypeVar("T")
_errors_now, _options_now = error_state.get, current.get  # bound once: each step asks
Names = tuple[str, ...]  # of a call's last arguments


def derive(recorder: "Recorder", call: Call) -> tuple[Edge, bool]:
    """With whether the edge is to be shared."""
    kind = ExpressionDerivation if call.site.operations else CallDerivation
    with without_collections(), (script := kind(recorder, call)).activated():
        return script.edge(), script.is_shared


class Recorder:
    """The pending work of one call. Always `flush` it in the end."""

    may_recycle = recycles = False  # the memory of large arrays. Whoever allows that must stop it.
    is_watched = False  # whether it wants to hear of every flush, and of every graph break

    def __init__(self, min_size: int = SMALLEST_GAIN) -> None:
        self.min_size = min_size  # elements of a step that is worth recording
        self.state = ROOT
        self.values: list[Any] = []
        self.tracers: list[Tracer] = []
        self.on_device = False  # whether device arrays are traced, or are their library's objects
        self.has_results = False  # whether variables may hold tracers that have their values
        self.has_handlers = False  # whether code is running that could catch an exception
        self.is_exposed = False  # whether a tracer is in a list that would outlive an exception
        self.counts_warnings = False  # a warning is then as visible as an exception
        self.activity = 0  # counts the operations that opskit has recorded or run
        self.declined: Fallback | None = None  # why the last call that had a rule was not recorded
        self._errors: object = None
        self._options: object = None
        self.setting: Setting

    def step(self, site: Site, rule: Rule, args: Args, names: Names = ()) -> Any:
        """A call's result, which may be a tracer, or NATIVE."""
        if _errors_now() is not self._errors or _options_now() is not self._options:
            self._errors, self._options = _errors_now(), _options_now()
            self.setting = setting_for(self._errors, self._options, self.min_size)
        for edge in self.state.edges.get(site, ()):
            if (result := edge(self, self.values, rule, args, names)) is not MISS:
                return result
        for edge in self.state.shared.get(site, ()):
            if (result := edge(self, self.values, rule, args, names)) is not MISS:
                return result
        return self._miss(site, rule, args, names)

    def _miss(self, site: Site, rule: Rule, args: Args, names: Names) -> Any:
        state, line = self.state, Line.here() if site.is_users else None
        call = Call(state.count, site, rule, args, names, None, self.setting, line)
        edge, is_shared = derive(self, call)
        if tree.grow(state.shared if is_shared else state.edges, site, edge):
            site.note_eviction()
        if (result := edge(self, self.values, rule, args, names)) is MISS:
            return self.interrupt("an operand changed while it was looked at")
        return result

    # What edges call

    def retry(self, site: Site, rule: Rule, args: Args, names: Names) -> Any:
        self._run()
        return self.step(site, rule, args, names)

    def overtake(
        self, function: Function, args: Args, names: Names, read: Args, warns: bool
    ) -> Any:
        """Make a call ahead of the pending steps. NATIVE if it has to wait for them after all."""
        if read and not self.may_read(read):
            return NATIVE
        token = error_state.set(error_state.get() if warns else self.setting.trapping)
        try:
            return invoke(function, args, names) if names else function(*args)
        except Exception:  # it is made again, so that it reports after the earlier steps
            return NATIVE
        finally:
            error_state.reset(token)

    def flush_if_it_may_raise(self) -> None:
        if self.may_raise(self.state.hazard):
            self.interrupt("a step that may raise stands within reach of a handler")

    def on_objects(self, site: Site, rule: Rule, args: Args, names: Names) -> Any:
        """A call with an operand that no rule knows."""
        self.flush()
        self.declined = Fallback(self.why_foreign(args))
        return NATIVE

    def why_foreign(self, args: Args) -> str:
        return f"an operand is of type {(foreign_type(args, self.on_device) or list).__name__}"

    def interrupt(self, cause: str, operands: Sequence[object] = ()) -> Any:
        """Run all that is pending, before code that is not fused. That may read the `operands`."""
        self.flush()
        return NATIVE

    def hold(self, holder: T) -> T:
        """A new container, which may have tracers."""
        return holder

    # What may happen while work is pending

    def may_read(self, operands: Iterable[Any]) -> bool:
        """Whether NumPy can read these without running other code, or missing a pending write."""
        targets = [self.values[at] for at in self.state.targets]
        return not any(
            x.dtype.hasobject or any(aliasing.sharing(x, target) for target in targets)
            for x in operands
            if type(x) in ARRAYS
        )

    def may_raise(self, hazard: Hazard) -> bool:
        """Only other code can change the warnings' filters, and a flush comes before that."""
        return hazard.raises or (hazard.warns and (self.counts_warnings or warnings_raise()))

    # Flushing

    def flush(self) -> None:
        while self.state is not ROOT:  # a second time for the gathers of selections
            self._run()

    def _references(self) -> tuple[int, ...]:
        """The reference count of each tracer. One that has `UNSHARED` is not needed."""
        return (*map(getrefcount, self.tracers),)

    def _run(self) -> None:
        state, values, counts = self.state, self.values, self._references()
        del values[state.count :]
        for plan in state.plans.get(counts, ()):
            if plan.guards(values) is not MISS:
                break
        else:
            tree.grow(state.plans, counts, plan := self._plan_for(counts))
        if state.is_large and self.may_recycle and (self.has_results or plan.has_temporaries):
            if plan.program and (allocator := recycling.sources()):
                plan.program.bind(values, allocator)  # alone, it would leave a core idle
            self.recycles = True
            recycling.start()
        memory = [*values, None, None]
        if plan.can_run_twice:
            errors = self._complete(plan, memory)
        else:
            with HeldSignals():  # a handler could raise between a store and its being struck off
                errors = self._complete(plan, memory)
        if errors:
            plan.report(errors, memory)

    def _plan_for(self, counts: tuple[int, ...]) -> Plan:
        """The same tracers have other counts once the interpreter has specialised the code."""
        live = {at: x.position for at, x in enumerate(self.tracers) if counts[at] > UNSHARED}
        for plan in chain(*self.state.plans.values()):
            if plan.live == live and plan.guards(self.values) is not MISS:
                return plan
        with without_collections():
            return Plan(self.state, self.values, live)

    def _complete(self, plan: Plan, memory: Memory) -> Errors | None:
        """None if the kernels have written nothing, and NumPy has made the calls instead."""
        state, program, errors = self.state, plan.program, None
        try:
            is_risky = state.targets and self.may_raise(state.hazard_before_store)
            if program and not (is_risky and plan.has_errors(state, self.values)):
                errors = program.run(memory)
        except MemoryError:  # the steps before the one that fails must still take effect
            if plan.on_device:
                raise
        if errors is not None and state.is_closed and not plan.make_last_call(memory, errors):
            errors = None
        if errors and not state.targets and any(map(_is_bad_index, errors.values())):
            # NumPy words the error, from the very index.
            self.values[:] = [copy_to_host(x) if type(x) is DeviceArray else x for x in self.values]
            errors = None
        if errors is None:
            self._replay(plan)
        else:
            self._finish(plan.deliver(memory, self.tracers))
        return errors

    def _replay(self, plan: Plan) -> None:
        with HeldSignals():
            memory, self.values = self.values, []
            try:
                plan.replay(memory)
            finally:
                for at, position in plan.live.items():
                    self.tracers[at].value = memory[position]
                self._finish(())

    def _finish(self, selections: Sequence[Selected]) -> None:
        """The tracers have their values, apart from these."""
        self.state, self.values, self.tracers, self.is_exposed = ROOT, [], [], False
        self.has_results = True
        for each in selections:
            gathered(self, *each)


def _is_bad_index(error: object) -> bool:
    return type(error) is int and bool(error & OUT_OF_BOUNDS)

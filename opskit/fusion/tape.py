"""The steps that have been recorded and not yet run, and the memory that they read and write."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import ref

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.elementwise import copy_on_device
from opskit.frontend.reports import report
from opskit.fusion import program, stepwise
from opskit.fusion.call_sites import CallSite, Setting, attentively, under
from opskit.fusion.forms import Form, fresh_form
from opskit.fusion.steps import Operation, Step
from opskit.fusion.structure import SILENT, ErrorFlags
from opskit.fusion.tracer import Tracer, overlap
from opskit.runtime.descriptor import address
from opskit.runtime.options import DEFAULTS

if TYPE_CHECKING:
    from opskit.fusion.breaks import Observer

View = tuple[int, Form]  # an address and a form name an array's elements


@dataclass(slots=True)
class Origin:
    """How a step was called, so that it can be run by itself and report at its own line."""

    operation: Operation
    scalars: dict[int, Any]  # as they were given, by slot
    setting: Setting
    target: Any = None  # an array, or the position of a pending one
    call_site: CallSite | None = None  # only if it is checked for floating-point errors


def _private(array: Any) -> Any:
    """A view whose shape nobody can change."""
    return array if type(array) is DeviceArray else array.view(np.ndarray)


class Tape:
    """Values by position. A view that is stored into overlaps no other view of the tape."""

    def __init__(self) -> None:
        self.structure: list[Any] = []
        self.arrays: list[Any] = []  # of the values that lie in memory
        self.origins: dict[int, Origin] = {}
        self.holders: list[ref[Tracer]] = []
        self.views: dict[View, int] = {}  # the position of each view's latest value
        self.stores: dict[View, Any] = {}
        self.memory: list[Any] = []  # the array of each view
        self.kept: set[int] = set()  # computed into memory even if no tracer waits for them
        self.reduced_at: set[object] = set()  # the places in the code that have reduced its values
        self.opener: stepwise.Site | None = None  # of the first step
        self._staged: list[tuple[int, Any]] = []
        self.steps, self.work, self.largest_bytes, self.options = 0, 0.0, 0, DEFAULTS
        self.may_raise = self.on_device = False
        self.is_derived = True  # whether every step stems from the function's arguments

    def position_of(self, array: Any, form: Form) -> int:
        """Of the latest value of an array, which is added if it is new."""
        view = address(array.layout if form.on_device else array), form
        position = self.views.get(view)
        if position is None:
            position = self.views[view] = len(self.arrays)
            array = _private(array)
            self.structure.append(form)
            self.arrays.append(array)
            self.memory.append(array)
        return position

    def add_step(self, step: Step, checks: int, operands: list[int], origin: Origin) -> int:
        position = len(self.arrays)
        self.structure.append((step, checks, *operands))
        self.arrays.append(None)
        if len(step.results) == 2:
            self.structure.append(None)
            self.arrays.append(None)
        self.origins[position], self.options = origin, origin.setting.options
        self.steps += 1
        self.work += step.work
        if step.nbytes > self.largest_bytes:
            self.largest_bytes = step.nbytes
        return position

    def add_store(self, array: Any, view: View, position: int) -> bool:
        """Returns false if the value needs a temporary. The tape must then run at once."""
        array, is_known = _private(array), view in self.views
        if view in self.stores or sum(overlap(array, x) for x in self.memory) <= is_known:
            self.memory += [array] * (not is_known)
            self.views[view], self.stores[view] = position, array
            return True
        step, *rest = self.structure[position]
        dense = fresh_form(array.dtype.newbyteorder("="), view[1])
        self.structure[position] = (step.into(dense), *rest)
        self.kept.add(position)
        self._staged.append((position, array))
        return False

    def will_write(self, array: Any) -> bool:
        return any(overlap(array, target) for target in self.stores.values())

    def deserves_kernel(self, subject: object, observer: "Observer | None", goal: Hashable) -> bool:
        """`goal` is what the kernel would deliver."""
        if observer or self.on_device or self.options.engine != "auto":
            return True
        first = self.structure[next(iter(self.origins))][0]
        if self.opener and self.opener.gives_up(first.size, self.steps, self.work):
            return False
        steps = [(x[0].fragment, *x[1:]) for x in self.structure if type(x) is tuple]
        return stepwise.compiling_pays(subject, (goal, *steps), self.work)

    def run(self, subject: object, observer: "Observer | None") -> None:
        """Store, fill the tracers that still wait, and report floating-point errors."""
        live: dict[Any, Tracer] = {
            x.position: x for weak in self.holders if (x := weak()) is not None
        }
        kept = tuple(sorted(self.kept.union(live)))
        stored = tuple([self.views[view] for view in self.stores])
        try:
            if not self.deserves_kernel(subject, observer, (kept, stored)):
                return self._run_stepwise(live)
            try:
                errors = self._run_kernels(kept, stored, observer)
            except MemoryError:  # the steps before the one that fails must still take effect
                if self.on_device or self._staged:
                    raise
                return self._run_stepwise(live)
        finally:
            for position, tracer in live.items():
                tracer.position, tracer.value = None, self.arrays[position]
                if observer and tracer.is_derived and tracer.value is not None:
                    observer.mark_derived(tracer.value)
        self.report(errors)

    def _run_kernels(
        self, kept: tuple[int, ...], stored: tuple[int, ...], observer: "Observer | None"
    ) -> ErrorFlags:
        arrays, errors = self.arrays[:], ErrorFlags()
        for position, array in zip(stored, self.stores.values(), strict=False):
            arrays[position] = array
        kernels = program.kernels_for(tuple(self.structure), kept, stored, self.options)
        with attentively(self.on_device or self.options.engine == "cuda"):
            for kernel in kernels:
                kernel.run(arrays, errors)
        for position, array in self._staged:
            if type(array) is DeviceArray:
                copy_on_device(arrays[position], array, self.options)
            else:
                np.copyto(array, arrays[position])
        self.arrays = arrays
        if observer:
            observer.on_kernels(kernels)
        return errors

    def _run_stepwise(self, live: dict[int, Tracer]) -> None:
        arrays, structure = self.arrays, self.structure
        reads = {at: [*structure[at][2:], x.target] for at, x in self.origins.items()}
        last_use = {x: at for at, used in reads.items() for x in used if type(x) is int}
        self.memory.clear()
        for position, origin in self.origins.items():
            (step, checks, *places), target = structure[position], origin.target
            operands = [origin.scalars.get(slot, arrays[at]) for slot, at in enumerate(places)]
            arrays[position] = target = arrays[target] if type(target) is int else target
            with under(origin.setting, origin.call_site if checks else None):
                results = stepwise.perform(origin.operation, operands, target)
            if target is None:
                count = len(step.results)
                arrays[position : position + count] = results if count > 1 else [results]
            del operands, results, target
            for at in (*reads[position], *range(position, position + len(step.results))):
                if type(at) is int and last_use.get(at, 0) <= position and at not in live:
                    arrays[at] = None

    def check(self, observer: "Observer | None") -> ErrorFlags:
        """Find the floating-point errors, and leave the steps and the stores pending."""
        errors = self._run_kernels((), (), observer)
        self.silence(self.origins)
        self.may_raise = False
        return errors

    def silence(self, positions: Iterable[int]) -> None:
        """These steps have been computed, and are not to report when they are computed again."""
        for position in positions:
            step, _, *operands = self.structure[position]
            self.structure[position] = (step, SILENT, *operands)

    def report(self, errors: ErrorFlags) -> None:
        """As if each step had run in its turn."""
        for (position, number), flags in sorted(errors.items()):
            origin = self.origins[position]
            with under(origin.setting, origin.call_site):
                name = self.structure[position][0].fragment.names[number]
                report(name, flags, origin.setting.options.zero_division)

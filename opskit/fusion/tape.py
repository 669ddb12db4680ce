"""The steps that have been recorded and not yet run, and the memory that they read and write."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any
from weakref import ref

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.elementwise import copy_to_host
from opskit.frontend.reports import report
from opskit.fusion import program, stepwise
from opskit.fusion.call_sites import CallSite, Setting, attentively, under, warnings_raise
from opskit.fusion.forms import Form
from opskit.fusion.liveness import without_the_dead
from opskit.fusion.structure import SILENT, ErrorFlags, Goal, Node, Store, Update, View, form_at
from opskit.fusion.tracer import Tracer, overlap
from opskit.runtime.blocking import WORTH_SHARING
from opskit.runtime.descriptor import address
from opskit.runtime.layouts import layout_of, unreadable
from opskit.runtime.options import DEFAULTS

if TYPE_CHECKING:
    from opskit.fusion.breaks import Observer

Place = tuple[int, Form]  # an address and a form name an array's elements
SECOND_LEVEL_CACHE, BEYOND_THE_CACHE = (
    2**20,
    1.5,
)  # bytes, and how much longer NumPy takes past them
BAD_INDEX, OTHER_ERROR = 1, 2  # the bits of `Tape.may_raise`
WORTH_SPARING = 2**19  # bytes of a value, whose storing takes longer than finding that it is dead


@dataclass(slots=True)
class Origin:
    """How a step was called, so that it can be run by itself and report at its own line."""

    operation: Any  # what `stepwise.perform` takes, or None if a later step's call includes it
    setting: Setting
    operands: list[int]  # by position
    scalars: dict[int, Any]  # as they were given, by slot
    target: Any = None  # an array, or the position of a pending one
    call_site: CallSite | None = None  # only if it is checked for floating-point errors


class Tape:
    """Values by position. No array overlaps more than one that is stored into."""

    def __init__(self) -> None:
        self.structure: list[Any] = []
        self.arrays: list[Any] = []  # of the values that lie in memory
        self.origins: dict[int, Origin] = {}
        self.holders: list[ref[Tracer]] = []
        self.places: dict[Place, int] = {}  # the position of the latest value in each
        self.stores: dict[Place, Store] = {}
        self.memory: dict[int, Any] = {}  # the arrays that are read or written, by position
        self.cuts: list[int] = []
        self.host_steps: list[int] = []
        self.identity = object()  # which keeps none of its arrays alive
        self.sites: set[stepwise.Site | None] = set()
        self.device_array: DeviceArray | None = None  # beside which results are allocated
        self.steps = self.small_steps = self.compositions = self.largest = self.largest_bytes = 0
        self.steps_at_cut = self.arrays_at_cut = 0
        self.work, self.options, self.may_raise = 0.0, DEFAULTS, 0
        self.is_derived = True  # whether every step stems from the function's arguments
        self._seen: dict[tuple[Any, ...], int] = {}  # the first step of each kind since the cut
        self.first: dict[int, int] = {}  # for a value that repeats an earlier one

    def position_of(self, array: Any, form: Form) -> int:
        """Of the latest value of an array, which is added if it is new."""
        place = address(array.layout if form.on_device else array), form
        position = self.places.get(place)
        if position is None:
            if form.on_device:
                self.device_array = self.device_array or array
            else:
                array = array.view(np.ndarray)  # whose shape nobody can change
            position = self.places[place] = self.add_value(array, form)
            self.memory[position] = array
        return position

    def add_value(self, value: Any, entry: Any) -> int:
        self.structure.append(entry)
        self.arrays.append(value)
        return len(self.arrays) - 1

    def add(
        self,
        node: Node,
        checks: int,
        operands: list[int],
        origin: Origin,
        values: list[Any] | None = None,
    ) -> int:
        """`values` are its operands' first positions, and its scalars' bytes.

        With them, a step that repeats an earlier one is noted, and later steps read that one.
        """
        position, first = len(self.arrays), self.first
        if values is not None:
            earlier = self._seen.setdefault((node, *values), position)
            if earlier != position:
                operands = self.structure[earlier][2:]
                first |= {position + part: earlier + part for part in range(len(node.results))}
            elif first:
                operands = list(map(first.get, operands, operands))
        self.structure.append((node, checks, *operands))
        self.arrays.append(None)
        if len(node.results) == 2:
            self.add_value(None, None)
        self.origins[position], self.options = origin, origin.setting.options
        self.steps += 1
        self.work += node.work
        if node.size > self.largest:
            self.largest = node.size
        if node.nbytes > self.largest_bytes:
            self.largest_bytes = node.nbytes
        return position

    @cached_property
    def warnings_raise(self) -> bool:
        """Only other code can change the filters, and the tape runs before that does."""
        return warnings_raise()

    def cut(self) -> None:
        """The next step begins another kernel."""
        self.cuts.append(len(self.arrays))
        self.steps_at_cut, self.arrays_at_cut = self.steps, len(self.memory)
        self._seen.clear()

    def add_store(self, array: Any, place: Place, position: int) -> None:
        if earlier := self.stores.get(place):
            self.stores[place] = earlier._replace(value=position)
        else:
            target = self.position_of(array, place[1])
            others = (x for x in self.memory.items() if x[0] != target and overlap(array, x[1]))
            overlaps = tuple((at, address(layout_of(x)) - place[0]) for at, x in others)
            self.stores[place] = Store(position, target, overlaps)
            if overlaps:  # their values are out of date
                stale = dict(overlaps)
                self.places = {key: at for key, at in self.places.items() if at not in stale}
        self.places[place] = position

    def shares_with_a_store(self, array: Any) -> bool:
        """Whether it overlaps a target, or an array that does."""
        stores = self.stores.values()
        positions = (at for x in stores for at in (x.target, *dict(x.overlaps)))
        return any(overlap(array, self.memory[at]) for at in positions)

    def will_write(self, array: Any) -> bool:
        return any(overlap(array, self.memory[store.target]) for store in self.stores.values())

    def live(self) -> list[Tracer]:
        """The tracers that may yet be read."""
        tracers = [
            x for x in map(ref.__call__, self.holders) if x is not None and x.position is not None
        ]
        if tracers and self.largest_bytes >= WORTH_SPARING:
            without_the_dead(tracers, sys._getframe())
        return tracers

    def goal(
        self, kept: Iterable[int] = (), *, stores: bool = False, checks_all: bool = True
    ) -> Goal:
        stored = tuple(self.stores.values()) if stores else ()
        return Goal(tuple(sorted(kept)), stored, tuple(self.cuts), checks_all)

    def _gain(self) -> float:
        """What NumPy would take for the steps, less what recording and launching them takes."""
        recording = self.steps * stepwise.WORK_OF_A_STEP
        recording += self.compositions * stepwise.WORK_OF_A_COMPOSITION
        work = self.work * (BEYOND_THE_CACHE if self.largest_bytes > SECOND_LEVEL_CACHE else 1)
        return work - recording - stepwise.WORK_OF_A_LAUNCH

    def deserves_kernel(self, subject: object, observer: "Observer | None", goal: Goal) -> bool:
        if observer or self.device_array or self.options.engine != "auto":
            return True
        if any(self.sites) and self._gain() < 0:  # they are learning not to record it again
            return False
        outline = [(x[0].outline, *x[1:]) if type(x) is tuple else None for x in self.structure]
        kernels = 1
        if self.cuts:
            pieces = (outline[start:end] for start, end in pairwise([0, *self.cuts, len(outline)]))
            kernels = len({tuple([x[0] for x in piece if x]) for piece in pieces})
        aim = goal.kept, *(store.value for store in goal.stores)
        shapes = hash((goal, *self.structure))
        return stepwise.compiling_pays(
            subject, (aim, *outline), self.work, kernels, shapes, self.steps
        )

    def run(self, subject: object, observer: "Observer | None") -> None:
        """Store, fill the tracers that still wait, and report floating-point errors."""
        if not (observer or self.device_array or self.options.engine != "auto"):
            for site in filter(None, self.sites):
                site.learn(self.largest, self._gain())
        live = self.live()
        held = {x.position for x in live if x.base is None}
        goal = self.goal(self._to_keep(held), stores=True)
        try:
            if not self.deserves_kernel(subject, observer, goal):
                return self._run_stepwise(held)
            try:
                self.arrays, errors = self._run_kernels(goal, observer)
            except MemoryError:  # the steps before the one that fails must still take effect
                if self.device_array:
                    raise
                return self._run_stepwise(held)
            self.report(errors, self.arrays)
        finally:
            for tracer in live:
                tracer.fill(self.arrays, observer)

    def run_scalars(self, subject: object, observer: "Observer | None", others_wait: bool) -> bool:
        """Fill the tracers of scalars, and leave the others pending. False if that does not pay."""
        live = self.live()
        if not (
            others_wait
            or self.stores
            or any(x.form.size * WORTH_SHARING > self.largest for x in live)
        ):
            return False
        scalars = [x for x in live if x.form.is_scalar]
        goal = self.goal(self._to_keep({x.position for x in scalars}), checks_all=False)
        if not self.deserves_kernel(subject, observer, goal):
            return False
        computed = self._program(goal).computed
        arrays, errors = self._run_kernels(goal, observer)
        if errors:  # which must keep their turn among the other steps' reports
            return False
        try:
            with np.errstate(all="raise"):
                for position in self.host_steps:
                    self._perform_on_host(position, arrays)
        except FloatingPointError:  # and so must these
            return False
        self._silence(computed)
        for position in self.host_steps:
            del self.origins[position]
        self.host_steps = []
        self._seen = {key: at for key, at in self._seen.items() if at not in goal.kept}
        for tracer in scalars:
            tracer.fill(arrays, observer)
        return True

    def _to_keep(self, held: set[Any]) -> set[int]:
        read = (self.origins[position].operands for position in self.host_steps)
        return held.union(*read).difference(self.host_steps)

    def _program(self, goal: Goal) -> "program.Program":
        on_gpu = bool(self.device_array) or self.options.engine == "cuda"
        return program.program_for(tuple(self.structure), goal, self.options, on_gpu)

    def _run_kernels(self, goal: Goal, observer: "Observer | None") -> tuple[list[Any], ErrorFlags]:
        lowered = self._program(goal)
        with attentively(lowered.on_gpu):
            found = lowered.run(self.arrays, self.device_array)
        if observer:
            observer.on_kernels(lowered.kernels)
        return found

    def _run_stepwise(self, kept: set[Any]) -> None:
        arrays, structure = self.arrays, self.structure
        origins = {at: origin for at, origin in self.origins.items() if origin.operation}
        reads = {at: [*x.operands, x.target] for at, x in origins.items()}
        last_use = {x: at for at, used in reads.items() for x in used if type(x) is int}
        self.memory.clear()
        for position, origin in origins.items():
            (node, checks, *_), target = structure[position], origin.target
            operands = [origin.scalars.get(k, arrays[at]) for k, at in enumerate(origin.operands)]
            arrays[position] = target = arrays[target] if type(target) is int else target
            if position + 1 in origins and type(structure[position + 1][0]) is Update:
                # A step that raises has written into its view, and so the update stands.
                arrays[position + 1] = arrays[origins[position + 1].operands[0]]
            with under(origin.setting, origin.call_site if checks else None):
                results = stepwise.perform(origin.operation, operands, target)
            if target is None:
                count = len(node.results)
                arrays[position : position + count] = results if count > 1 else [results]
            del operands, results, target
            for at in (*reads[position], *range(position, position + len(node.results))):
                if type(at) is int and last_use.get(at, 0) <= position and at not in kept:
                    arrays[at] = None

    def check(self, observer: "Observer | None") -> None:
        """Report the floating-point errors, and leave the steps and the stores pending."""
        _, errors = self._run_kernels(self.goal(), observer)
        self._silence(self.origins.keys() - self.host_steps)
        self.may_raise = 0
        self.report(errors, None)

    def _silence(self, positions: Iterable[int]) -> None:
        """These steps have been computed, and are not to report when they are computed again."""
        for position in positions:
            node, _, *operands = self.structure[position]
            self.structure[position] = (node, SILENT, *operands)

    def report(self, errors: ErrorFlags, arrays: list[Any] | None) -> None:
        """As if each step had run in its turn. With `arrays`, the host's steps run in theirs."""
        turns = errors | {(position, 0): 0 for position in self.host_steps if arrays}
        for (position, number), flags in sorted(turns.items()):
            origin: Any = self.origins[position]
            if not origin.operation:  # a part of a gather
                self._raise_index_error(position)
            with under(origin.setting, origin.call_site):
                if arrays and not flags:
                    self._perform_on_host(position, arrays)
                else:
                    name = self.structure[position][0].names[number]
                    report(name, flags, origin.setting.options.zero_division)

    def _perform_on_host(self, position: int, arrays: list[Any]) -> None:
        origin = self.origins[position]
        arrays[position] = origin.operation(*(arrays[x] for x in origin.operands))

    def _raise_index_error(self, position: int) -> None:
        """NumPy words it, from the gather's own call on its indices and a table of zeros."""
        later = (at for at in self.origins if at > position and not _is_view(self.structure[at]))
        gather: Any = next(self.origins[at] for at in later if self.origins[at].operation)
        table, *indices = gather.operands
        values = {at: self.structure[at][2] for at in indices if _is_view(self.structure[at])}
        kept = {values.get(at, at) for at in indices} - self.memory.keys()
        arrays, _ = self._run_kernels(self.goal(kept, checks_all=False), None)
        for at, base in values.items():
            arrays[at] = self.origins[at].operation(arrays[base])
        shape = form_at(tuple(self.structure), table).shape
        zeros = unreadable(np.dtype(bool), shape, (0,) * len(shape))
        gather.operation(zeros, *(copy_to_host(arrays[at]) for at in indices))


def _is_view(entry: Any) -> bool:
    return type(entry) is tuple and type(entry[0]) is View

"""Turns a tape's structure into stages over buffers, and groups those into launches."""

import math
from itertools import count
from typing import NamedTuple

import numpy as np

from opskit.fusion.forms import Form
from opskit.fusion.placement import Loops, Placement, term_maps
from opskit.fusion.steps import Step
from opskit.fusion.structure import UNDERFLOW, Goal, Reduce, Structure, View, form_at, step_of
from opskit.ir import views
from opskit.ir.builder import Builder
from opskit.ir.graph import UNWATCHED, Value
from opskit.ir.reduction import unrolled
from opskit.ir.views import IndexMap
from opskit.runtime.blocking import WORTH_SHARING, Group, group_stages, whole_lifetimes
from opskit.runtime.stages import Access, Buffer, Fold, Role, Stage

MOST_ATTEMPTS = 3
MOST_TEMPORARIES = 3  # at once, of the largest stage's size
_BYTE = np.dtype("B")


class Assembly:
    """Builds the stage of a loop nest. Slots are numbered as met, so like nests share a kernel."""

    def __init__(self, placement: Placement, nest: Loops) -> None:
        self._placement, self._structure, self._nest = placement, placement.structure, nest
        self._builder, self._slots = Builder(), dict[Access, int]()
        self._values: dict[tuple[int, IndexMap], list[Value]] = {}
        self._cost, self._underflow = 0.0, False
        self.names: dict[int, str] = {}  # of the steps that it computes, by position
        self.places: list[tuple[int, int] | None] = []  # of each step's error flags
        self._first_place: dict[int, int] = {}
        self.stage = self._elementwise() if nest.reduces is None else self._reduction(nest.reduces)

    def _elementwise(self) -> Stage:
        nest = self._nest
        outputs = sorted(nest.outputs, key=lambda output: output[0])
        values = [self._value(position, nest.index) for position, _ in outputs]
        for position in sorted(nest.checked):
            self._value(position, nest.index)
        if not outputs:
            self._span_the_shape()
        return self._finish(values, [access for _, access in outputs], None)

    def _reduction(self, position: int) -> Stage:
        nest, (node, checks, terms, initial, *mask) = self._nest, self._structure[position]
        term, *masks = (self._operand(x, nest.index) for x in (terms, *mask))
        self._span_the_shape()
        self._begin(position, node, checks)
        (result,), home = node.results, self._placement.homes[position]
        term = self._builder.cast(term, result.dtype)._replace(dtype=result.dtype)
        index = views.broadcast(tuple(nest.index[axis] for axis in node.kept), result.shape)
        out = nest.access(home, 0, self._placement.buffers[home].strides, index)
        fold = Fold(node.name, node.axes, masks[0] if masks else None, node.order)
        stage = self._finish([term], [out, Access(initial)], fold)
        own = (position, 0) if checks else None
        self.places = [*[*self.places, own][: stage.graph.steps], own]
        return stage

    def _span_the_shape(self) -> None:
        """A plan goes by its arrays. If the nest reads none, it is given a byte to repeat."""
        if all(access.strides is None for access in self._slots):
            buffers, shape = self._placement.buffers, self._nest.shape
            first = self._nest.checked[0] if self._nest.reduces is None else self._nest.reduces
            on_device, number = form_at(self._structure, first).on_device, len(self._structure)
            buffers[number + on_device] = Buffer(_BYTE, (1,), (1,), on_device, Role.TEMPORARY)
            access = Access(number + on_device, 0, (0,) * len(shape))
            self._builder.load(self._slot(access), _BYTE)

    def _finish(self, values: list[Value], accesses: list[Access], fold: Fold | None) -> Stage:
        for slot, value in enumerate(values, len(self._slots)):
            self._builder.store(slot, value)
        graph, nest = self._builder.finish(self._underflow), self._nest
        cost = self._cost or 0.025 * values[0].dtype.itemsize if values else self._cost
        copies = nest.stores and self._placement.copies_back
        return Stage(graph, nest.shape, nest.walk, (*self._slots, *accesses), cost, fold, copies)

    def _slot(self, access: Access) -> int:
        return self._slots.setdefault(access, len(self._slots))

    def _operand(self, position: int, index: IndexMap) -> Value:
        return self._value(
            position, views.broadcast(index, form_at(self._structure, position).shape)
        )

    def _value(self, position: int, index: IndexMap) -> Value:
        owner, nest = step_of(self._structure, position), self._nest
        entry, form = self._structure[owner], form_at(self._structure, position)
        if owner in nest.inlined:
            if (owner, index) not in self._values:
                self._values[owner, index] = self._compute(owner, index, *entry)
            return self._values[owner, index][position - owner]
        if type(entry) is Form and form.is_scalar:
            return self._builder.scalar(self._slot(Access(position)), form.dtype)
        if type(entry) is tuple and type(view := entry[0]) is View:
            if view.index is not None:
                return self._value(entry[2], views.compose(view.index, index, len(nest.shape)))
            access = nest.access(self._placement.homes[entry[2]], view.offset, form.strides, index)
        else:
            home = self._placement.homes[position]
            access = nest.access(home, 0, self._placement.buffers[home].strides, index)
        return self._builder.load(self._slot(access), form.dtype)

    def _begin(self, position: int, node: Step | Reduce, checks: int) -> None:
        """The next nodes are those of this step."""
        if checks and position not in self._first_place:
            self._first_place[position] = len(self.places)
            self.places += [(position, number) for number in range(len(node.names))]
        self._builder.step = self._first_place[position] if checks else UNWATCHED
        self.names[position] = node.fragment.name if type(node) is Step else f"{node.name}.reduce"  # type: ignore[union-attr]
        self._cost += node.cost
        self._underflow |= checks == UNDERFLOW

    def _compute(
        self, position: int, index: IndexMap, node: Step | Reduce, checks: int, *operands: int
    ) -> list[Value]:
        if isinstance(node, Reduce):
            maps = term_maps(node, index, len(self._nest.shape))
            terms, initial, *masks = ([self._operand(x, each) for each in maps] for x in operands)
            self._begin(position, node, checks)
            layout = node.terms.shape, list(node.order), node.axes
            return [unrolled(self._builder, node.name, layout, terms, initial[0], *masks)]
        fragment, homes = node.fragment, self._placement.homes
        values = {slot: self._operand(operands[slot], index) for slot in fragment.reads}
        tables = {slot: self._slot(Access(homes[operands[slot]])) for slot in fragment.tables}
        self._begin(position, node, checks)
        return self._builder.splice(fragment.graph, values, tables)


class Lowered(NamedTuple):
    groups: list[Group]
    assemblies: dict[Stage, Assembly]
    buffers: dict[int, Buffer]
    twins: dict[int, int]
    parts: dict[Stage, int]

    def temporaries(self) -> list[tuple[int, int, range]]:
        """Of those, each temporary with its size and its lifetime."""
        whole = whole_lifetimes(self.groups)
        lives = (x for x in whole.items() if self.buffers[x[0]].role is Role.TEMPORARY)
        return [(x, math.prod(self.buffers[x].shape), life) for x, life in lives]

    def peak(self) -> int:
        """The most elements that temporaries have at once."""
        found = self.temporaries()
        starts = {life.start for *_, life in found}
        return max((sum(n for _, n, life in found if turn in life) for turn in starts), default=0)


def _overtakes(stage: Stage) -> bool:
    """Whether it reads other elements of an array than the one that it is storing."""
    outputs = [stage.accesses[slot] for slot in stage.graph.outputs]
    return any(x.buffer in stage.writes and x not in outputs for x in stage.accesses)


def lower(structure: Structure, goal: Goal, threads: int) -> Lowered:
    """If many temporaries would exist at once, the steps keep their order at each of them."""
    free = _lower(structure, goal, threads, False)
    largest = max((group.size for group in free.groups), default=0)
    if free.peak() <= MOST_TEMPORARIES * largest:
        return free
    large = (x for x, size, _ in free.temporaries() if size * WORTH_SHARING > largest)
    steps = (step_of(structure, x) for x in large if x < len(structure))
    cuts = {*goal.cuts, *(x + len(structure[x][0].results) for x in steps)}
    ordered = _lower(structure, goal._replace(cuts=tuple(sorted(cuts))), threads, True)
    return ordered if ordered.peak() + largest < free.peak() else free


def _lower(structure: Structure, goal: Goal, threads: int, keeps_order: bool) -> Lowered:
    """A large temporary that cannot stay in the cache is computed again, where that is easy."""
    repeated: set[int] = set()
    copies_back = any(store.overlaps for store in goal.stores)
    for attempt in count(1):
        placement = Placement(structure, goal, repeated, copies_back)
        assemblies = {x.stage: x for x in (Assembly(placement, nest) for nest in placement.nests)}
        if goal.stores and not copies_back and _overtakes(list(assemblies)[-1]):
            copies_back = True
            continue
        buffers = placement.buffers
        parts = {x: nest.segment for x, nest in zip(assemblies, placement.nests, strict=True)}
        parts = parts if keeps_order else {}
        groups = group_stages(list(assemblies), buffers, threads, parts)
        largest = max((stage.size for stage in assemblies), default=0)
        large = {
            x
            for group in groups
            for stage in group.stages
            for x in stage.writes - group.windows
            if buffers[x].role is Role.TEMPORARY
            and math.prod(buffers[x].shape) * WORTH_SHARING > largest
        }
        easy = {
            step_of(structure, x)
            for stage in assemblies
            if not stage.fold and large.isdisjoint(stage.touches - stage.writes)
            for x in stage.writes & large
        }
        if easy <= repeated or attempt >= MOST_ATTEMPTS:
            break
        repeated |= easy
    return Lowered(groups, assemblies, buffers, placement.twins, parts)

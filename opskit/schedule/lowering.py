"""Turns a trace's nodes into stages over buffers, in phases between which the host computes."""

import math
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from itertools import accumulate, count, product
from typing import NamedTuple

import numpy as np

from opskit.ir.builder import Builder
from opskit.ir.graph import UNWATCHED, Value
from opskit.ir.reduction import unrolled
from opskit.runtime.blocking import WORTH_SHARING, group_stages, whole_lifetimes
from opskit.runtime.stages import Access, Buffer, Fold, Role, Stage, owner_of
from opskit.schedule import index_maps
from opskit.schedule.columns import axes_to_unroll, reads_columns
from opskit.schedule.index_maps import IndexMap
from opskit.schedule.nests import MAX_PARTS, MAX_UNLIKE_PARTS, Loops
from opskit.schedule.nodes import Checks, Goal, Host, Nodes, Number, Reduce, Step, Update, View
from opskit.schedule.packing import with_packing
from opskit.schedule.placement import SPARE, Placement, term_maps
from opskit.schedule.sizes import hint

MAX_ATTEMPTS = 3
COPY_COST = 0.025  # NumPy's ns for a byte
MAX_TEMPORARIES = 1  # of the largest stage's size, beyond what NumPy would hold at once
_BYTE = np.dtype("B")
Place = tuple[int, int]  # of error flags: a step's position, and the number within the step


class Assembly:
    """Builds the stage of a loop nest. Slots are numbered as met, so like nests share a kernel."""

    def __init__(self, placement: Placement, nest: Loops) -> None:
        self._placement, self._nodes, self.nest = placement, placement.nodes, nest
        self._builder, self._slots = Builder(), dict[Access, int]()
        self._values: dict[tuple[int, IndexMap], list[Value]] = {}
        self._sources: dict[tuple[int, IndexMap], tuple[int, IndexMap]] = {}
        self._cost, self._underflow = 0.0, False
        self.names: dict[int, str] = {}  # of the steps that it computes, by position
        self.places: list[Place | None] = []
        self._first_place: dict[int, int] = {}
        self.stage = self._elementwise() if nest.reduces is None else self._reduction(nest.reduces)

    def _elementwise(self) -> Stage:
        nest = self.nest
        columns = [*nest.columns()]
        outputs = [(*each, x.index) for x in columns for each in x.outputs]
        outputs.sort(key=lambda output: output[0])
        values = [self._operand(position, index) for position, _, index in outputs]
        masks = {access: self._operand(x, nest.index) for access, x in nest.masks.items()}
        for position, column in product(sorted(nest.checked), columns):
            self._operand(position, column.index)
        if not outputs:
            self._span_the_shape(nest.checked[0])
        accesses = [access for _, access, _ in outputs]
        for slot, (value, access) in enumerate(
            zip(values, accesses, strict=True), len(self._slots)
        ):
            self._builder.store(slot, value, masks.get(access))
        self._cost = self._cost or sum(COPY_COST * value.dtype.itemsize for value in values)
        return self._finish(accesses, None)

    def _reduction(self, position: int) -> Stage:
        nest, node = self.nest, self._nodes[position]
        assert type(node) is Reduce
        terms, initial, *mask = node.operands
        term, *masks = (self._operand(x, nest.index) for x in (terms, *mask))
        self._span_the_shape(position)
        self._begin(position, node)
        home, dtype = self._placement.homes[position], self._nodes.form(initial).dtype
        self._builder.store(len(self._slots), self._builder.cast(term, dtype)._replace(dtype=dtype))
        index = index_maps.broadcast(tuple(nest.index[axis] for axis in node.kept), node.form.shape)
        out = nest.access(home, 0, node.form.strides, index)
        fold = Fold(node.name, node.axes, masks[0] if masks else None, node.order)
        stage = self._finish([out, Access(initial)], fold)
        own = (position, 0) if node.checks else None
        self.places = [*[*self.places, own][: stage.graph.steps], own]
        return stage

    def _span_the_shape(self, position: int) -> None:
        """A plan goes by its arrays. If the nest reads none, it is given a byte to repeat."""
        if all(access.strides is None for access in self._slots):
            on_device = self._nodes.form(position).on_device
            number = len(self._nodes) + on_device
            self._placement.buffers[number] = Buffer(_BYTE, (1,), (1,), on_device, Role.TEMPORARY)
            self._builder.load(self._slot(Access(number, 0, (0,) * len(self.nest.shape))), _BYTE)

    def _finish(self, outputs: list[Access], fold: Fold | None) -> Stage:
        graph, nest = self._builder.finish(self._underflow), self.nest
        accesses, copies = (*self._slots, *outputs), nest.stores and self._placement.copies_back
        shape = tuple(1 if k in nest.unrolls else n for k, n in enumerate(nest.shape))
        return Stage(graph, shape, nest.walk, accesses, self._cost, fold, copies)  # type: ignore[arg-type]

    def _slot(self, access: Access) -> int:
        return self._slots.setdefault(access, len(self._slots))

    def _operand(self, position: int, index: IndexMap) -> Value:
        """`index` is its reader's. A long chain of steps would overflow a recursion."""
        unfinished = [wanted := self._source(position, index)]
        while unfinished:
            if not self._is_missing(*(source := unfinished.pop())):
                continue
            owner, at = self._nodes.owner(source[0]), source[1]
            operands = (self._source(*x) for x in self._operands_of(owner, at))
            if missing := [x for x in operands if self._is_missing(*x)]:
                unfinished += [source, *missing[::-1]]
            else:
                self._values[owner, at] = self._compute(owner, at)
        return self._read(*wanted)

    def _source(self, position: int, index: IndexMap) -> tuple[int, IndexMap]:
        """The value that an operand comes from, through views and pieces, and the map into that."""
        if not (found := self._sources.get(key := (position, index))):
            found = self._sources[key] = self._find_source(position, index)
        return found

    def _find_source(self, position: int, index: IndexMap) -> tuple[int, IndexMap]:
        index = index_maps.broadcast(index, self._nodes.form(position).shape)
        node = self._nodes[position]
        if type(node) is View and node.window.index_map is not None:
            inner = index_maps.compose(node.window.index_map, index, len(self.nest.shape))
            return self._source(node.operands[0], inner)
        if type(node) is Update and position in self.nest.inlined:
            ends = zip(node.box() or (), index, strict=True)
            if all(not x or x[0] <= origin < x[1] for x, (origin, *_) in ends):
                return self._source(node.operands[1], node.within(index))
            return self._source(node.operands[0], index)
        return position, index

    def _is_missing(self, position: int, index: IndexMap) -> bool:
        owner = self._nodes.owner(position)
        return owner in self.nest.inlined and (owner, index) not in self._values

    def _operands_of(self, position: int, index: IndexMap) -> list[tuple[int, IndexMap]]:
        node = self._nodes[position]
        if type(node) is Reduce:
            return [*product(node.operands, term_maps(node, index, len(self.nest.shape)))]
        assert type(node) is Step
        return [(node.operands[slot], index) for slot in node.fragment.reads]

    def _read(self, position: int, index: IndexMap) -> Value:
        owner, node, nest = self._nodes.owner(position), self._nodes.at(position), self.nest
        if owner in nest.inlined:
            return self._values[owner, index][position - owner]
        if type(node) in (Number, Host):
            return self._builder.scalar(self._slot(Access(position)), node.form.dtype)
        base, offset = (
            (node.operands[0], node.window.offset) if type(node) is View else (position, 0)
        )
        access = nest.access(self._placement.homes[base], offset, node.form.strides, index)
        increment = x.fragment.increment if type(x := self._nodes[base]) is Step else 0
        return self._builder.load(self._slot(access), node.form.dtype, increment)

    def _begin(self, position: int, node: Step | Reduce) -> None:
        """The next nodes of the graph are those of this step."""
        if isinstance(node, Step):
            name, steps, cost = node.fragment.name, len(node.fragment.names), node.fragment.cost
        else:
            name, steps, cost = f"{node.name}.reduce", 1, node.cost
        if node.checks and position not in self._first_place:
            self._first_place[position] = len(self.places)
            self.places += [(position, number) for number in range(steps)]
        self._builder.step = self._first_place[position] if node.checks else UNWATCHED
        self.names[position] = name
        self._cost += cost
        self._underflow |= node.checks is Checks.UNDERFLOW

    def _compute(self, position: int, index: IndexMap) -> list[Value]:
        node = self._nodes[position]
        if type(node) is Reduce:
            maps = term_maps(node, index, len(self.nest.shape))
            terms, initial, *masks = ([self._operand(x, at) for at in maps] for x in node.operands)
            self._begin(position, node)
            self._cost += node.cost * (len(maps) - 1)
            layout = hint(node.terms.shape), list(node.order), node.axes
            result = unrolled(self._builder, node.name, layout, terms, initial[0], *masks)
            return [self._builder.cast(result, node.form.dtype)]
        assert type(node) is Step
        fragment, homes, operands = node.fragment, self._placement.homes, node.operands
        values = {slot: self._operand(operands[slot], index) for slot in fragment.reads}
        tables = {slot: self._slot(Access(homes[operands[slot]])) for slot in fragment.tables}
        self._begin(position, node)
        return self._builder.splice(fragment.graph, values, tables)


class Phase(NamedTuple):
    """What one `Execution` runs. Its stages and buffers have `Size`s."""

    assemblies: list[Assembly]
    buffers: dict[int, Buffer]
    frees: list[int]  # temporaries that earlier phases have left
    keeps_order: bool  # of the segments, which then share no launch

    @property
    def stages(self) -> list[Stage]:
        return [x.stage for x in self.assemblies]

    def parts(self, stages: list[Stage]) -> dict[Stage, int]:
        if not self.keeps_order:
            return {}
        return {x: each.nest.turn.segment for x, each in zip(stages, self.assemblies, strict=True)}


def _phases(placement: Placement, assemblies: list[Assembly], keeps_order: bool) -> list[Phase]:
    """A buffer is allocated in the first phase that touches it, and given to the later ones."""
    buffers, lives = placement.buffers, dict[int, list[int]]()
    for each in assemblies:
        for x in each.stage.touches:
            lives.setdefault(x, []).append(each.nest.turn.phase)
    lives |= {x: [0] for x in buffers if x not in lives and buffers[x].role is not Role.GIVEN}
    for x, life in lives.items():  # a stream may be the first to touch zeros, but allocates none
        if life[0] > placement.last_phase and x < len(placement.nodes):
            life.insert(0, placement.last_phase)
    phases = []
    for turn in range(1 + max([placement.last_phase, *(x.turn.phase for x in placement.nests)])):
        own = [x for x in assemblies if x.nest.turn.phase == turn]
        phases.append(phase := Phase(own, {}, [], keeps_order))
        for x, life in lives.items():
            if turn in life:
                buffer = buffers[x]
                if turn == life[-1] > life[0] and buffer.role is Role.TEMPORARY:
                    phase.frees.append(x)
                if turn > life[0]:
                    buffer = buffer._replace(role=Role.GIVEN)
                elif turn < life[-1] and buffer.role is Role.TEMPORARY:
                    buffer = buffer._replace(role=Role.RESULT)
                is_last = turn == placement.last_phase
                phase.buffers[x] = buffer if is_last else buffer._replace(alias=None)
    return phases


class Lowered(NamedTuple):
    phases: list[Phase]
    # The temporaries that exist whole at the present sizes: their elements, and when they live.
    temporaries: dict[int, tuple[int, range]]
    largest: int  # stage

    def is_large(self, elements: int) -> bool:
        return elements * WORTH_SHARING > self.largest

    def large(self) -> set[int]:
        return {x for x, (n, _) in self.temporaries.items() if self.is_large(n)}

    def assembled(self, nodes: Nodes) -> set[int]:
        """The temporaries that are put together from pieces, as a roll is."""
        buffers = (each for phase in self.phases for each in phase.buffers.items())
        own = (x for x, buffer in buffers if buffer.role is Role.TEMPORARY and x < len(nodes))
        return {x for x in own if type(nodes[x]) is Update}

    def scattered_terms(self, nodes: Nodes) -> frozenset[int]:
        """Those of the reductions that read several large temporaries, or an assembled one.

        A sum cannot be cut at a roll's seam, nor into blocks across rows that have gaps. A loop
        that stores its terms can. One temporary may then do for all.
        """
        large, assembled = self.large(), self.assembled(nodes)
        return self.terms_where(
            nodes, lambda x: len(x.touches & large) > 1 or not assembled.isdisjoint(x.touches)
        )

    def terms_where(self, nodes: Nodes, test: Callable[[Stage], bool]) -> frozenset[int]:
        """Those of the reductions whose stages pass. Only a computed value can be stored."""
        folds = (x for phase in self.phases for x in phase.assemblies if x.stage.fold)
        found = (x.nest.reduces for x in folds if test(x.stage))
        terms = (nodes.at(x).operands[0] for x in found if x is not None)
        return frozenset(x for x in terms if isinstance(nodes[x], Step | Reduce))

    def peak(self) -> int:
        """The most elements that temporaries have at once."""
        found = self.temporaries.values()
        starts = {life.start for _, life in found}
        return max((sum(n for n, life in found if turn in life) for turn in starts), default=0)


def _groups(phase: Phase, threads: int) -> Iterator[object]:
    stages = hint(phase.stages)
    buffers = {x: hint(buffer) for x, buffer in phase.buffers.items()}
    yield from group_stages(stages, buffers, threads, phase.parts(stages))


def _overtakes(stage: Stage, buffers: Mapping[int, Buffer]) -> bool:
    """Whether it reads other elements of an array than the one that it is storing."""
    outputs = [stage.accesses[slot] for slot in stage.graph.outputs]
    written = (x for x in stage.accesses if owner_of(x.buffer, buffers) in stage.writes)
    return any(x not in outputs for x in written)


def _by_columns(placement: Placement, whole: Assembly) -> Assembly:
    nest = whole.nest
    axes = () if nest.counts else axes_to_unroll(whole.stage, placement.buffers)
    return Assembly(placement, replace(nest, unrolls=axes)) if axes else whole


def _packed(placement: Placement, assembly: Assembly, numbers: Iterator[int]) -> Iterator[Assembly]:
    if assembly.nest.turn.phase <= placement.last_phase:  # a stream is one stage
        *packs, assembly.stage = with_packing(assembly.stage, placement.buffers, numbers)
        for stage in packs:
            pack = copy(assembly)
            pack.stage, pack.names, pack.places = stage, {}, []
            yield pack
    yield assembly


def _plain_peak(nodes: Nodes) -> int:
    """The most elements that step after step would keep for later steps."""
    ends: dict[int, int] = {}
    for position, node in enumerate(nodes):
        for x in node.operands if isinstance(node, Step | Reduce) else ():
            while type(operand := nodes.at(x)) in (View, Update):
                x = operand.operands[0]
            if isinstance(operand, Step | Reduce):
                ends[x] = position
    changes = [0] * (len(nodes) + 1)
    for start, end in ends.items():
        changes[start] += nodes.form(start).elements
        changes[end + 1] -= nodes.form(start).elements
    return max(accumulate(changes))


def lower(nodes: Nodes, goal: Goal, threads: int) -> Lowered:
    """If many temporaries would exist at once, the steps keep their order at each of them."""
    free = _lower(nodes, goal, threads, False)
    if threads and (terms := free.terms_where(nodes, reads_columns)):
        storing = _lower(nodes, wanted := goal._replace(stored=terms), threads, False)
        if storing.peak() <= free.peak():  # the terms pass through the cache
            free, goal = storing, wanted
    if threads and (terms := free.scattered_terms(nodes)):
        storing = _lower(nodes, goal._replace(stored=goal.stored | terms), threads, False)
        free = min(free, storing, key=lambda x: (x.peak(), len(x.assembled(nodes))))
    if free.peak() <= MAX_TEMPORARIES * free.largest + _plain_peak(nodes):
        return free
    ends = (nodes.results(nodes.owner(x))[-1] + 1 for x in free.large() if x < len(nodes))
    ordered = _lower(nodes, goal._replace(cuts=tuple(sorted({*goal.cuts, *ends}))), threads, True)
    return ordered if ordered.peak() + free.largest < free.peak() else free


def _lower(nodes: Nodes, goal: Goal, threads: int, keeps_order: bool) -> Lowered:
    """A large temporary that cannot stay in the cache is computed again, where that is easy."""
    repeated: set[int] = set()
    copies_back, max_parts = False, MAX_PARTS
    for attempt in count(1):
        placement = Placement(nodes, goal, repeated, copies_back, max_parts, threads > 0)
        by_nest = [[Assembly(placement, x) for x in nest.parts()] for nest in placement.nests]
        if any(len({x.stage.graph for x in parts}) > MAX_UNLIKE_PARTS for parts in by_nest):
            max_parts = MAX_UNLIKE_PARTS
            continue
        assemblies = [x for parts in by_nest for x in parts]
        if threads:
            assemblies = [_by_columns(placement, x) for x in assemblies]
        storing = (x.stage for x in assemblies if x.nest.stores)
        if not copies_back and any(_overtakes(x, placement.buffers) for x in storing):
            copies_back = True
            continue
        if threads:
            numbers = count(len(nodes) + SPARE + len(goal.streams))
            assemblies = [y for x in assemblies for y in _packed(placement, x, numbers)]
        phases, buffers = _phases(placement, assemblies, keeps_order), placement.buffers
        lives = whole_lifetimes([x for phase in phases for x in _groups(phase, threads)])  # type: ignore[misc]
        temporaries = {
            x: (math.prod(hint(buffers[x].shape)), life)
            for x, life in lives.items()
            if buffers[x].role is Role.TEMPORARY
        }
        lowered = Lowered(
            phases, temporaries, max((x.elements for x in placement.nests), default=0)
        )
        # What a stage reads from a window has several readers, and would be repeated for each.
        dear = {
            x
            for x, buffer in buffers.items()
            if buffer.role is Role.TEMPORARY and lowered.is_large(math.prod(hint(buffer.shape)))
        }
        large = lowered.large()
        easy = {
            nodes.owner(x)
            for stage in (x.stage for x in assemblies)
            if not stage.fold and dear.isdisjoint(stage.touches - stage.writes)
            for x in stage.writes & large
            if x < len(nodes)  # the others are packed inputs
        }
        if easy <= repeated or attempt >= MAX_ATTEMPTS:
            break
        repeated |= easy
    return lowered

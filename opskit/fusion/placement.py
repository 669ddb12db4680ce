"""Decides where each value of a tape is computed: within the loops that read it, or into a buffer.

It walks the tape backwards, so that it knows every reader of a value when it comes to that.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from opskit.fusion.forms import REMEMBERED, Form, fresh_form
from opskit.fusion.steps import Fill, Fragment, Step
from opskit.fusion.structure import (
    Goal,
    HostStep,
    Reduce,
    Store,
    Structure,
    Update,
    View,
    form_at,
    step_of,
)
from opskit.ir import views
from opskit.ir.reduction import is_unrollable, walk_of
from opskit.ir.views import IndexMap
from opskit.runtime.layouts import Shape, axis_order, dense_strides, strided_view
from opskit.runtime.stages import Access, Buffer, Role

MOST_COPIES = 64  # steps that reading a value at several places may add to one loop
MOST_REPEATS = 4  # times that an element may be computed to spare a buffer
CHEAP = 0.4  # NumPy's ns for an element of a step that only waits for memory


@dataclass(eq=False)
class Loops:
    """A loop nest that is to become a stage. They run in the order of their `rank`."""

    shape: Shape
    walk: tuple[int, ...]
    segment: int
    depth: int  # the most loop nests of its segment that must follow it
    outputs: list[tuple[int, Access]] = field(default_factory=list)  # by the values' positions
    checked: list[int] = field(default_factory=list)  # computed for their error flags alone
    inlined: set[int] = field(default_factory=set)
    reduces: int | None = None
    stores: bool = False

    def __post_init__(self) -> None:
        self.size, self.index = int(np.prod(self.shape)), views.identity(self.shape)

    @property
    def rank(self) -> tuple[int, int, bool]:
        return self.segment, -self.depth, self.stores

    def access(self, buffer: int, offset: int, strides: Shape, index: IndexMap) -> Access:
        offset, *steps = views.combine(offset, strides, index, len(self.shape))
        return Access(buffer, offset, tuple(steps))


# Who reads a value and how, and whether that meets every element. Without a map, it needs a buffer.
Uses = dict[tuple[Loops, IndexMap | None], bool]


@lru_cache(REMEMBERED)
def _walk(form: Form) -> tuple[int, ...]:
    """Axes of one element come first, so that like layouts compare equal."""
    order = axis_order([form.model]) if form.ndim else []
    return tuple(sorted(order, key=lambda axis: -1 if form.shape[axis] > 1 else -2 - axis))


def _key(form: Form, segment: int, depth: int) -> tuple[object, ...]:
    """Values with one key share their loops."""
    return form.shape, _walk(form), form.on_device, segment, depth


def term_maps(node: Reduce, index: IndexMap, loops: int) -> list[IndexMap]:
    """Where each term of a result lies, in the order of their combining."""
    rows, maps = dict(zip(node.kept, index, strict=True)), []
    reduced = [axis for axis in node.order if axis in node.axes]
    for place in np.ndindex(*(node.terms.shape[axis] for axis in reduced)):
        rows |= {axis: (at, *[0] * loops) for axis, at in zip(reduced, place, strict=True)}
        maps.append(tuple(rows[axis] for axis in range(node.terms.ndim)))
    return maps


class Placement:
    """`repeated` are values to compute again for each reader, as their buffers would be large.

    If it `copies_back`, each stored value goes through a buffer, as its target is still being read.
    """

    def __init__(
        self, structure: Structure, goal: Goal, repeated: Collection[int], copies_back: bool
    ) -> None:
        self.copies_back = copies_back
        self.structure, self._goal, self._repeated = structure, goal, set(repeated)
        self.nests: list[Loops] = []
        self.buffers: dict[int, Buffer] = {}  # one for a chain of updates, at its last position
        self.homes: dict[int, int] = {}  # the buffer of each value that has one
        self.twins: dict[int, int] = {}  # a repeated step, and the first that equals it
        self._shared: dict[tuple[object, ...], Loops] = {}
        self._uses: dict[int, Uses] = defaultdict(dict)
        self._heirs: dict[int, tuple[Loops, Access]] = {}  # the update that replaces a value
        self._cones = self._find_cones()
        for store in goal.stores:
            self._store(store)
        for position in reversed(range(len(structure))):
            if type(entry := structure[position]) is Form:
                self._new_buffer(position, Role.GIVEN)
            elif entry and type(entry[0]) is not HostStep:
                self._visit(position, *entry)
        for store in goal.stores:
            for position, offset in store.overlaps:
                alias = store.target, offset
                self.buffers[position] = self.buffers[position]._replace(alias=alias)
        self.nests.sort(key=lambda nest: nest.rank)

    def _segment(self, position: int) -> int:
        return bisect_right(self._goal.cuts, position)

    def _find_cones(self) -> dict[int, int]:
        """A bit for each step that inlining a value may bring along, unrolled copies included."""
        cones, first, bit = dict[int, int](), dict[object, int](), 1
        for position, entry in enumerate(self.structure):
            if type(entry) is not tuple:
                continue
            node, checks, *operands = entry
            cone = 0
            for x in operands:
                if self._segment(x) == self._segment(position):
                    cone |= cones.get(step_of(self.structure, x), 0)
            own = int(type(node) is Step)
            if type(node) is Reduce:
                own = self._unrolled_steps(node, cone)
            if own or type(node) is View:
                cones[position], bit = cone | bit * ((1 << own) - 1), bit << own
            if (
                checks
                and type(node) is not HostStep
                and first.setdefault(entry, position) != position
            ):
                self.twins[position] = first[entry]
        return cones

    @staticmethod
    def _unrolled_steps(node: Reduce, cone: int) -> int:
        """What unrolling it would add, or 0 if it keeps its loop."""
        result = node.results[0]
        length = node.size // result.size
        steps = length * (cone.bit_count() + 1)
        fits = result.size > 1 and steps <= MOST_COPIES
        return (
            steps - cone.bit_count()
            if fits and is_unrollable(node.name, result.dtype, length)
            else 0
        )

    def _new_buffer(self, position: int, role: Role) -> int:
        form = form_at(self.structure, position)
        if role is Role.TEMPORARY and form.ndim:  # a stored value has its target's form
            form = fresh_form(form.dtype.newbyteorder("="), form)
        self.buffers[position] = Buffer(form.dtype, form.shape, form.strides, form.on_device, role)
        self.homes[position] = position
        return position

    def _role(self, position: int) -> Role:
        return Role.RESULT if position in self._goal.kept else Role.TEMPORARY

    def _write(self, nest: Loops, position: int, buffer: int) -> None:
        nest.outputs.append(
            (position, nest.access(buffer, 0, self.buffers[buffer].strides, nest.index))
        )

    def _use(self, position: int, nest: Loops, index: IndexMap | None, covers: bool) -> None:
        if index is not None:
            index = views.broadcast(index, form_at(self.structure, position).shape)
        uses = self._uses[position]
        uses[nest, index] = covers or uses.get((nest, index), False)

    def _new_nest(self, shape: Shape, walk: tuple[int, ...], segment: int, depth: int) -> Loops:
        self.nests.append(Loops(shape, walk, segment, depth))
        return self.nests[-1]

    def _shared_nest(self, form: Form, segment: int, depth: int) -> Loops:
        if (key := _key(form, segment, depth)) not in self._shared:
            self._shared[key] = self._new_nest(form.shape, _walk(form), segment, depth)
        return self._shared[key]

    def _store(self, store: Store) -> None:
        """Stores come last, so that they overwrite nothing that is still to be read."""
        first = form_at(self.structure, self._goal.stores[0].target)
        segment, depth = len(self._goal.cuts), -self.copies_back
        nest = self._shared_nest(first, segment, depth)
        nest.stores = True
        self._write(nest, store.value, self._new_buffer(store.target, Role.GIVEN))
        self._use(store.value, nest, None if self.copies_back else nest.index, True)

    def _depth(self, segment: int, uses: Uses, joins: Form | None = None) -> int:
        """Before all readers, or with one that reads in place a value of the form `joins`."""
        depth = 0
        for nest, index in uses:
            if nest.segment == segment:
                is_joined = joins and self._shared.get(_key(joins, segment, nest.depth)) is nest
                depth = max(depth, nest.depth + (not is_joined or index != nest.index))
        return depth

    def _visit(self, position: int, node: object, checks: int, *operands: int) -> None:
        if type(node) is View:
            for (nest, index), covers in self._uses[position].items():
                if index is not None and node.index is not None:
                    index = views.compose(node.index, index, len(nest.shape))
                    self._use(operands[0], nest, index, covers and node.covers)
                else:
                    self._use(operands[0], nest, None, False)
            return
        assert isinstance(node, Step | Reduce | Update)
        parts = range(position, position + len(node.results))
        for part in parts:
            self._hand_down(part)
        uses = {key: covers for part in parts for key, covers in self._uses[part].items()}
        stays = [x for x in parts if x in self._goal.kept or x in self.homes]
        is_checked = bool(checks) and position not in self.twins
        if not (uses or stays or (is_checked and self._goal.checks_all)):
            return
        segment = self._segment(position)
        if isinstance(node, Update):
            return self._update(position, node, uses, *operands)
        if type(node) is Reduce and position not in self._cones:
            terms = node.terms
            walk = walk_of(terms.shape, node.order, node.axes)
            nest = self._new_nest(terms.shape, walk, segment, self._depth(segment, uses))
            nest.reduces = position
            self._home(position)
            for operand in operands:
                self._use(operand, nest, nest.index, True)
            return
        result = node.results[0]
        if stays or not self._is_inlined(position, node, is_checked, uses):
            if type(node) is Step and self._needs_no_stage(position, node.fragment):
                return
            nest = self._shared_nest(result, segment, self._depth(segment, uses, result))
            for part in (x for x in parts if x in stays or self._uses[x]):
                if part in stays or any(reader is not nest for reader, _ in self._uses[part]):
                    self._write(nest, part, self._home(part))
            uses = {(nest, nest.index): True}
        elif is_checked and not any(uses.values()):
            nest = self._shared_nest(result, segment, 0)
            nest.checked.append(position)
            uses[nest, nest.index] = True
        for (nest, index), covers in uses.items():
            assert index is not None
            nest.inlined.add(position)
            if type(node) is Reduce:
                for operand in operands:
                    for each in term_maps(node, index, len(nest.shape)):
                        self._use(operand, nest, each, covers)
            elif type(node) is Step:
                for slot in node.fragment.reads:
                    self._use(operands[slot], nest, index, covers)
                for slot in node.fragment.tables:
                    self._use(operands[slot], nest, None, False)
        if position in self._repeated:
            self._repeated.update(step_of(self.structure, x) for x in operands)

    def _home(self, position: int) -> int:
        if position not in self.homes:
            self._new_buffer(position, self._role(position))
        return self.homes[position]

    def _needs_no_stage(self, position: int, fragment: Fragment) -> bool:
        """The system's fresh pages are zeros, and take no memory until they are written."""
        if type(fragment) is not Fill:
            return False
        buffer = self.buffers[home := self._home(position)]
        if fragment.name == "zeros" and buffer.role is Role.RESULT and not buffer.on_device:
            self.buffers[home] = buffer._replace(role=Role.ZEROS)
            return True
        return fragment.name == "empty"

    def _is_inlined(self, position: int, node: Step | Reduce, is_checked: bool, uses: Uses) -> bool:
        result, segment = node.results[0], self._segment(position)
        copies: dict[Loops, int] = defaultdict(int)
        for nest, index in uses:
            if index is None or (
                type(node) is Step and node.fragment.has_index and not _counts(nest, index, result)
            ):
                return False
            copies[nest] += 1
        operands = self.structure[position][2:]
        is_cheap = node.cost <= CHEAP
        are_given = all(type(self.structure[x]) is Form for x in operands)
        is_constant = is_cheap and all(form_at(self.structure, x).is_scalar for x in operands)
        if are_given and (is_constant or (type(node) is Step and node.fragment.only_copies)):
            return True
        steps = self._cones[position].bit_count()
        if any(
            nest.segment != segment or (n - 1) * steps > MOST_COPIES for nest, n in copies.items()
        ):
            return False
        work = sum(nest.size * count for nest, count in copies.items())
        if position in self._repeated:
            return work <= MOST_REPEATS * result.size
        if is_checked and uses and not any(uses.values()):
            return False
        reads_buffers = all(
            type(self.structure[x]) is Form or form_at(self.structure, x).size < result.size
            for x in operands
        )
        return work <= result.size * (2 if is_cheap and reads_buffers and type(node) is Step else 1)

    def _update(self, position: int, node: Update, uses: Uses, old: int, new: int) -> None:
        segment, (region,) = self._segment(position), node.region.results
        nest = self._new_nest(region.shape, _walk(region), segment, self._depth(segment, uses))
        access = nest.access(self._home(position), node.region.offset, region.strides, nest.index)
        nest.outputs.append((new, access))
        self._use(new, nest, nest.index, True)
        self._heirs[old] = nest, access

    def _hand_down(self, position: int) -> None:
        """Put a value into the buffer of its update: in place, or as a copy if it is still read."""
        if position not in self._heirs:
            return
        (update, region), form = self._heirs[position], form_at(self.structure, position)
        uses, segment = self._uses[position], self._segment(position)

        def is_harmless(nest: Loops, index: IndexMap | None) -> bool:
            if nest is not update or index is None:
                return False
            read = nest.access(region.buffer, 0, form.strides, index)
            return read == region or _are_apart(form.dtype, nest.shape, read, region)

        if position not in self._goal.kept and all(is_harmless(*use) for use in uses):
            self.homes[position] = region.buffer
            uses[update, None] = False
        else:
            depth = self._depth(segment, {(update, None): False})
            nest = self._shared_nest(form, segment, depth)
            self._write(nest, position, region.buffer)
            self._use(position, nest, nest.index, True)


def _are_apart(dtype: np.dtype, shape: Shape, *accesses: Access) -> bool:
    origin = np.empty(1, dtype)
    one, other = (strided_view(origin, x.offset, shape, x.strides or ()) for x in accesses)
    return not np.may_share_memory(one, other, max_work=1000)  # type: ignore[arg-type]


def _counts(nest: Loops, index: IndexMap, value: Form) -> bool:
    """Whether the nest meets the value's elements one after another in C order, from the first."""
    strides = dense_strides(value.shape, list(range(value.ndim)), 1)
    walk = [axis for axis in nest.walk if nest.shape[axis] > 1]
    steps = dense_strides(nest.shape, walk, 1)
    is_in_order = nest.reduces is not None or walk == sorted(walk)
    return is_in_order and views.combine(0, strides, index, len(nest.shape)) == (0, *steps)

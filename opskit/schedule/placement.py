"""Decides where each value of a trace is computed: in the loops that read it, or into a buffer.

It walks the trace backwards, so that it knows every reader of a value when it comes to that.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection
from functools import reduce
from itertools import product as combinations
from operator import index as literal
from operator import or_

import numpy as np

from opskit.ir.reduction import max_unrolled, walk_of
from opskit.runtime.descriptor import MAX_STRIDE, MIN_ROW_BYTES
from opskit.runtime.layouts import strided_view
from opskit.runtime.stages import Access, Buffer, Role
from opskit.schedule import index_maps
from opskit.schedule.forms import Axes, Form, axis_order, dense, is_one
from opskit.schedule.index_maps import IndexMap
from opskit.schedule.nests import MAX_PARTS, Loops, Turn
from opskit.schedule.nodes import (
    Contents,
    Goal,
    Host,
    Input,
    Nodes,
    Number,
    Reduce,
    Step,
    Store,
    Update,
    View,
)
from opskit.schedule.sizes import Int, Shape, active, hint, product

MAX_COPIES = 64  # steps that reading a value at several places may add to one loop
MAX_UNROLLED_STEPS = 256  # that short reductions may add to one loop in all
MIN_LARGE, MAX_COSTLY_COPIES = 2**20, 32  # one value of so many elements may take all those steps
# A loop computes so many steps twice, of up to so many of NumPy's ns each, sooner than it stores
# them. A difference of fluxes then takes a fifth less.
MAX_LIGHT, LIGHT = 8, 1.0
MAX_COSTLY = 6  # other steps in all the columns of one loop. Loops of their own may share a kernel.
MAX_ACCUMULATED = 4  # updates that become one formula: the neighbours in two dimensions
MAX_REPEATS = 4  # times that an element may be computed to spare a buffer
MIN_UNROLLED = 2**13  # terms in all, which repay a kernel for each length of a short reduction
MIN_CHAINED = 2**16  # terms, which repay a loop apart from their reduction
SPARE = 2  # buffers that follow the nodes' own: a byte on the host, and one on the device
CHEAP = 0.4  # NumPy's ns for an element of a step that only waits for memory


# Who reads a value and how, and whether that meets every element. Without a map, it needs a buffer.
Uses = dict[tuple[Loops, IndexMap | None], bool]


def _walk(form: Form) -> Axes:
    """Axes of one element come first, so that like layouts compare equal."""
    return tuple(sorted(axis_order(form), key=lambda k: -2 - k if is_one(form.shape[k]) else -1))


def term_maps(node: Reduce, index: IndexMap, loops: int) -> list[IndexMap]:
    """Where each term of a result lies, in the order of their combining."""
    rows, maps = dict(zip(node.kept, index, strict=True)), []
    reduced = [axis for axis in node.order if axis in node.axes]
    for place in combinations(*(range(literal(node.terms.shape[axis])) for axis in reduced)):
        rows |= {axis: (at, *[0] * loops) for axis, at in zip(reduced, place, strict=True)}
        maps.append(tuple(rows[axis] for axis in range(node.terms.ndim)))
    return maps


def phases_of(nodes: Nodes) -> dict[int, int]:
    """The first phase in which each value can be had. The host waits for the kernels before it."""
    phases: dict[int, int] = {}
    for position, node in enumerate(nodes):
        if node:
            waits = (type(node) is Host and type(nodes[x]) is not Host for x in node.operands)
            firsts = (phases[x] + wait for x, wait in zip(node.operands, waits, strict=True))
            phases[position] = max(firsts, default=0)
    return phases


class Placement:
    """`repeated` are values to compute again for each reader, as their buffers would be large.

    If it `copies_back`, each stored value goes through a buffer, as its target is still being read.
    No nest is cut into more than `max_parts`.
    """

    def __init__(
        self,
        nodes: Nodes,
        goal: Goal,
        repeated: Collection[int],
        copies_back: bool,
        max_parts: int,
        on_cpu: bool,
    ) -> None:
        self._max_parts = max_parts
        self.nodes, self.copies_back, self._goal = nodes, copies_back, goal
        self._repeated, self._phases = set(repeated), phases_of(nodes)
        kernels = (phase for x, phase in self._phases.items() if type(nodes[x]) is not Host)
        self.last_phase = max(kernels, default=0)
        self._awaited = {at for x in nodes if type(x) is Host for at in x.operands}
        self._kept = goal.kept | self._awaited
        self.nests: list[Loops] = []
        self.buffers: dict[int, Buffer] = {}  # one for a chain of updates, at its last position
        self.homes: dict[int, int] = {}  # the buffer of each value that has one
        self._shared: dict[tuple[object, ...], Loops] = {}
        self._uses: dict[int, Uses] = defaultdict(dict)
        # The one that replaces a value, and all the updates of that buffer in its nest.
        self._updates: dict[int, tuple[Loops, Access, list[Update]]] = {}
        self._pieces: set[int] = set()  # the rest of each chain of updates that is read in pieces
        self._readers = Counter(at for x in nodes if x for at in x.operands)
        self._costly = 0  # the bits of the cones' steps that are not light
        self._cones = self._find_cones()
        self._chained = self._find_chained() if on_cpu else set()
        for position, node in enumerate(nodes):
            if type(node) in (Input, Number, Host):
                self._new_buffer(position, Role.GIVEN)
        for store in goal.stores:
            self._store(store)
        for number, position in enumerate(goal.streams):
            self._stream(number, position)
        for position in reversed(range(len(nodes))):
            if isinstance(node := nodes[position], View):
                self._visit_view(position, node)
            elif isinstance(node, Step | Reduce | Update):
                self._visit(position, node)
        busy = (x for x in self.nests if x.outputs or x.checked or x.reduces is not None)
        self.nests = sorted(busy, key=lambda nest: (nest.turn, nest.stores))

    def _segment(self, position: int) -> int:
        return bisect_right(self._goal.cuts, position)

    def _find_cones(self) -> dict[int, int]:
        """A bit for each step that inlining a value may bring along, unrolled copies included."""
        cones, bit = dict[int, int](), 1
        for position, node in enumerate(self.nodes):
            if not isinstance(node, Step | Reduce | View):
                continue
            if type(node) is Step and node.fragment.is_stored:
                continue
            cone = 0
            for x in node.operands:
                if self._segment(x) == self._segment(position):
                    cone |= cones.get(self.nodes.owner(x), 0)
            own = int(type(node) is Step)
            if type(node) is Reduce:
                own = self._unrolled_steps(node, cone)
            if own or type(node) is View:
                if own and not (type(node) is Step and node.fragment.cost <= LIGHT):
                    self._costly |= bit
                cones[position], bit = cone | bit * ((1 << own) - 1), bit << own
        return cones

    def _fits(self, cone: int, copies: int, elements: Int) -> bool:
        """Whether so many copies of some steps, over so many elements in all, repay compiling."""
        steps, costly = copies * cone.bit_count(), copies * (cone & self._costly).bit_count()
        may_fit = steps <= MAX_UNROLLED_STEPS and costly <= MAX_COSTLY_COPIES
        return steps <= MAX_COPIES or (may_fit and elements >= MIN_LARGE)

    def _unrolled_steps(self, node: Reduce, cone: int) -> int:
        """What unrolling it would add, or 0 if it keeps its loop."""
        length = product(node.terms.shape[axis] for axis in node.axes)
        if is_one(node.form.size) or not (most := max_unrolled(node.name, node.form.dtype)):
            return 0
        if not (0 < length <= most and node.terms.size >= MIN_UNROLLED):
            return 0
        copies = literal(length)
        fits = self._fits(cone, copies, node.terms.size)
        return copies + (copies - 1) * cone.bit_count() if fits else 0

    def _find_chained(self) -> set[int]:
        """Values such as `log1p(exp(x))`, in which one polynomial waits for another.

        A reduction's lanes are too few to hide that, so a loop of their own takes a quarter less.
        Nor can it go back to marked elements, so a kernel with a cheap attempt counts as two.
        """
        depths: dict[int, int] = {}
        for position, node in enumerate(self.nodes):
            is_free = position not in self._kept
            if type(node) is Step and is_free and node.form.elements >= MIN_CHAINED:
                before = max((depths.get(x, 0) for x in node.operands), default=0)
                depths[position] = (
                    before + node.fragment.has_long_chain + node.fragment.has_cheap_attempt
                )
        return {position for position, depth in depths.items() if depth > 1}

    def _new_buffer(self, position: int, role: Role) -> int:
        self.buffers[position] = Buffer(*self.nodes.form(position), role)  # type: ignore[arg-type]
        self.homes[position] = position
        return position

    def _home(self, position: int) -> int:
        if position not in self.homes:
            self._new_buffer(position, Role.RESULT if position in self._kept else Role.TEMPORARY)
        return self.homes[position]

    def _write(self, nest: Loops, position: int, buffer: int) -> None:
        access = nest.access(buffer, 0, self.buffers[buffer].strides, nest.index)
        nest.outputs.append((position, access))

    def _use(self, position: int, nest: Loops, index: IndexMap | None, covers: bool) -> None:
        if index is not None:
            index = index_maps.broadcast(index, self.nodes.form(position).shape)
        uses = self._uses[position]
        uses[nest, index] = covers or uses.get((nest, index), False)

    def _new_nest(self, shape: Shape, walk: Axes, turn: Turn) -> Loops:
        self.nests.append(Loops(shape, walk, turn))
        return self.nests[-1]

    def _shared_nest(self, form: Form, turn: Turn) -> Loops:
        if (key := (form.shape, _walk(form), form.on_device, turn)) not in self._shared:
            self._shared[key] = self._new_nest(form.shape, _walk(form), turn)
        return self._shared[key]

    def _store(self, store: Store) -> None:
        """Stores come last, so that they overwrite nothing that is still to be read."""
        turn = Turn(self.last_phase, len(self._goal.cuts), int(self.copies_back))
        nest, region = self._shared_nest(self._goal.stores[0].region.form, turn), store.region
        access = nest.access(store.target, region.offset, region.form.strides, nest.index)
        nest.stores = True
        nest.outputs.append((store.value, access))
        if store.mask is not None:
            nest.masks[access] = store.mask
        for x in (store.value, *([] if store.mask is None else [store.mask])):
            self._use(x, nest, None if self.copies_back else nest.index, True)
        for other, offset in store.overlaps:
            self.buffers[other] = self.buffers[other]._replace(alias=(store.target, offset))  # type: ignore[arg-type]

    def _stream(self, number: int, position: int) -> None:
        """It is one stage, in a phase of its own that the program leaves to its reader."""
        dtype, shape, *_ = self.nodes.form(position)
        walk, buffer = tuple(range(len(shape))), len(self.nodes) + SPARE + number
        turn = Turn(self.last_phase + 1 + number, len(self._goal.cuts), 0)
        (nest := self._new_nest(shape, walk, turn)).counts = True
        self.buffers[buffer] = Buffer(*dense(dtype, shape, walk), Role.RESULT)  # type: ignore[arg-type]
        self._write(nest, position, buffer)
        self._use(position, nest, nest.index, True)

    def _turn(self, position: int, uses: Uses, joins: Form | None = None) -> Turn:
        """Before all readers, or with one that reads in place a value of the form `joins`.

        A reduction comes as early as it can, so that several of one array share their pass.
        """
        phase = min([self.last_phase, *(nest.turn.phase for nest, _ in uses)])
        if (not joins and type(self.nodes[position]) is Reduce) or position in self._awaited:
            phase = self._phases[position]
        segment, lead = self._segment(position), 0
        for nest, index in uses:
            if nest.turn[:2] == (phase, segment):
                key = joins and (joins.shape, _walk(joins), joins.on_device, nest.turn)
                is_joined = key and self._shared.get(key) is nest and index == nest.index
                lead = min(lead, nest.turn.lead - (not is_joined))
        return Turn(phase, segment, lead)

    def _visit_view(self, position: int, node: View) -> None:
        for (nest, index), covers in self._uses[position].items():
            if index is not None and node.window.index_map is not None:
                index = index_maps.compose(node.window.index_map, index, len(nest.shape))
                self._use(node.operands[0], nest, index, covers and node.window.covers)
            else:
                self._use(node.operands[0], nest, None, False)

    def _visit(self, position: int, node: Step | Reduce | Update) -> None:
        parts = self.nodes.results(position)
        for part in parts:
            self._hand_down(part)
        uses = {key: covers for part in parts for key, covers in self._uses[part].items()}
        stays = [x for x in parts if x in self._kept or x in self.homes]
        is_checked = not isinstance(node, Update) and bool(node.checks) and node.twin is None
        if not (uses or stays or is_checked):
            return
        if isinstance(node, Update):
            is_piece = position in self._pieces or self._only_rearranges(position)
            if stays or not (is_piece and self._read_in_pieces(position, node, uses)):
                self._update(position, node, uses)
            return
        if type(node) is Reduce and position not in self._cones:
            walk = walk_of(hint(node.terms.shape), node.order, node.axes)
            nest = self._new_nest(node.terms.shape, walk, self._turn(position, uses))
            nest.reduces = position
            self._home(position)
            for operand in node.operands:
                self._use(operand, nest, nest.index, True)
            return
        if is_checked and self._meet_all_together(uses, node.form):
            uses = dict.fromkeys(uses, True)
        if stays or not self._is_inlined(position, node, is_checked, uses):
            if type(node) is Step and self._needs_no_stage(position, node.fragment.contents):
                return
            nest = self._own_nest(position, node, uses)
            for part in (x for x in parts if x in stays or self._uses[x]):
                if part in stays or any(reader is not nest for reader, _ in self._uses[part]):
                    self._write(nest, part, self._home(part))
            uses = {(nest, nest.index): True}
        elif is_checked and not any(uses.values()):
            nest = self._own_nest(position, node, {})
            nest.checked.append(position)
            uses[nest, nest.index] = True
        for (nest, index), covers in uses.items():
            assert index is not None
            self._inline(position, node, nest, index, covers)
        if position in self._repeated:
            self._repeated.update(map(self.nodes.owner, node.operands))

    def _meet_all_together(self, uses: Uses, form: Form) -> bool:
        """As `f[1:]` and `f[:-1]` do. A loop that reads pieces may skip what it has a map of."""
        nests, indices = {nest for nest, _ in uses}, [x for _, x in uses if x is not None]
        if len(nests) != 1 or not 1 < len(indices) == len(uses):
            return False
        (nest,) = nests
        reads_pieces = any(type(self.nodes[x]) is Update for x in nest.inlined)
        return not reads_pieces and index_maps.cover(indices, nest.shape, form.shape)

    def _own_nest(self, position: int, node: Step | Reduce, uses: Uses) -> Loops:
        """One of the value's shape. Each part of a cut nest would count a range from 0 again."""
        nest = self._shared_nest(node.form, self._turn(position, uses, node.form))
        counts = type(node) is Step and node.fragment.graph.has_index
        if (nest.cuts and counts) or self._is_full(nest, position):
            return self._new_nest(
                nest.shape, nest.walk, nest.turn._replace(lead=nest.turn.lead - 1)
            )
        return nest

    def _is_full(self, nest: Loops, position: int) -> bool:
        """Twelve monthly means in one loop take longer to compile than in twelve loops."""
        return type(self.nodes[position]) is Reduce and nest.unrolled > MAX_UNROLLED_STEPS

    def _inline(
        self, position: int, node: Step | Reduce, nest: Loops, index: IndexMap, covers: bool
    ) -> None:
        nest.inlined.add(position)
        nest.counts |= type(node) is Step and node.fragment.graph.has_index
        if isinstance(node, Reduce):
            nest.unrolled += self._cones[position].bit_count()
            for operand, each in combinations(
                node.operands, term_maps(node, index, len(nest.shape))
            ):
                self._use(operand, nest, each, covers)
            return
        for slot in node.fragment.reads:
            self._use(node.operands[slot], nest, index, covers)
        for slot in node.fragment.tables:
            self._use(node.operands[slot], nest, None, False)

    def _needs_no_stage(self, position: int, contents: Contents | None) -> bool:
        """The system's fresh pages are zeros, and take no memory until they are written."""
        if not contents:
            return False
        buffer = self.buffers[home := self._home(position)]
        if contents is Contents.ZEROS and buffer.role is Role.RESULT and not buffer.on_device:
            self.buffers[home] = buffer._replace(role=Role.ZEROS)
            return True
        return contents is Contents.ANYTHING

    def _is_inlined(self, position: int, node: Step | Reduce, is_checked: bool, uses: Uses) -> bool:
        has_index = type(node) is Step and node.fragment.graph.has_index
        if any(x is None or (has_index and not _counts(nest, x, node.form)) for nest, x in uses):
            return False
        if (type(node) is Step and node.fragment.is_stored) or position in self._goal.stored:
            return False
        operands = [self.nodes.at(x) for x in node.operands]
        is_cheap = type(node) is Step and node.fragment.cost <= CHEAP
        if is_cheap and all(type(x) in (Number, Host) for x in operands):
            return True
        if type(node) is Step and node.fragment.only_copies and type(operands[0]) in (Input, View):
            return True
        copies = Counter(nest for nest, _ in uses)
        cone, size = self._cones[position], node.form.elements
        for nest, count in copies.items():
            fits = self._fits(cone, count - 1, node.form.size) and not self._is_full(nest, position)
            if not fits or nest.turn.segment != self._segment(position):
                return False
        work = sum(_reads(nest, index, size) for nest, index in uses)
        if position in self._repeated:
            return work <= MAX_REPEATS * size
        if is_checked and uses and not any(uses.values()):
            return False
        totals = (self.nodes.form(x.reduces) for x in copies if x.reduces is not None)
        if position in self._chained and any(is_one(x.size) for x in totals):
            return False  # along an axis, another shape might need the whole buffer
        reads_buffers = all(type(x) is Input or x.form.elements < size for x in operands)
        is_light = len(copies) == 1 and cone.bit_count() <= MAX_LIGHT and not cone & self._costly
        return work <= size * (2 if (is_cheap and reads_buffers) or is_light else 1)

    def _read_in_pieces(self, position: int, node: Update, uses: Uses) -> bool:
        """Cut its readers, so that each part reads one piece. False if they cannot be cut so."""
        if (box := node.box()) is None:
            return False
        cuts = {nest: nest.cuts for nest, _ in uses}
        for nest, index in uses:
            if (
                index is None
                or (found := nest.cut(cuts[nest], index, box, self._max_parts)) is None
            ):
                return False
            cuts[nest] = found
        for (nest, index), covers in uses.items():
            assert index is not None
            nest.cuts = cuts[nest]
            nest.inlined.add(position)
            self._use(node.operands[0], nest, index, covers and self._accumulates(node))
            self._use(node.operands[1], nest, node.within(index), covers)
        self._pieces.add(node.operands[0])
        return True

    def _only_rearranges(self, position: int) -> bool:
        """Whether a chain of updates only copies constants, and values that need memory anyway."""
        pieces, sources = list[int](), Counter[int]()
        while type(node := self.nodes[position]) is Update and len(pieces) < MAX_PARTS:
            position, new = node.operands
            pieces.append(new)
        for node in map(self.nodes.at, [position, *pieces]):
            if not (type(node) is Step and node.fragment.only_copies):
                return False
            source = self.nodes.at(at := node.operands[0])
            sources[source.operands[0] if type(source) is View else at] += 1
        given = (Input, Number, Host)
        return all(
            n > 1 or type(self.nodes[x]) in given or x in self._kept for x, n in sources.items()
        )

    def _accumulates(self, node: Update) -> bool:
        """Whether its new elements are computed from those that they replace, as by `+=`."""
        new = self.nodes.at(node.operands[1])
        return type(new) is Step and any(
            type(x) is View and x.operands == node.operands[:1] and x.window == node.region
            for x in (self.nodes[new.operands[slot]] for slot in new.fragment.reads)
        )

    def _is_one_formula(self, position: int) -> bool:
        """As `y = 2 * x; y[1:] -= x[:-1]; y[:-1] -= x[1:]` is, apart from its two ends."""
        for _ in range(MAX_ACCUMULATED + 1):
            if type(node := self.nodes[position]) is not Update:
                return type(node) is Step
            position, is_most = node.operands[0], 2 * node.region.form.elements > node.form.elements
            if not (is_most and self._accumulates(node)) or self._readers[position] > 2:
                return False
        return False

    def _update(self, position: int, node: Update, uses: Uses) -> None:
        (old, new), region = node.operands, node.region.form
        if self._is_one_formula(position):
            nest = self._shared_nest(node.form, self._turn(position, uses))
            if self._read_in_pieces(position, node, {(nest, nest.index): True}):
                return self._write(nest, position, self._home(position))
        beside = self._beside(position, node)
        nest, others = beside or (self._shared_nest(region, self._turn(position, uses)), [])
        access = nest.access(self._home(position), node.region.offset, region.strides, nest.index)
        nest.outputs.append((new, access))
        self._use(new, nest, nest.index, True)
        self._updates[old] = nest, access, [*others, node]

    def _beside(self, position: int, node: Update) -> tuple[Loops, list[Update]] | None:
        """The next updates and their nest, if they fill the neighbouring columns.

        So `np.stack([u, v], axis=1)` reads its inputs once, and fills each cache line at once.
        """
        if position not in self._updates or self._readers[node.operands[0]] > 1:
            return None
        (nest, _, others), own = self._updates[position], node.region
        is_free = self._uses[position].keys() == {(nest, None)} and not nest.cuts
        is_near = abs(hint(own.offset - others[-1].region.offset)) < MIN_ROW_BYTES
        if not (is_free and is_near and nest.turn.segment == self._segment(position)):
            return None
        cone = reduce(or_, (self._cones.get(x.operands[1], 0) for x in (node, *others)))
        if cone.bit_count() > MAX_UNROLLED_STEPS or (cone & self._costly).bit_count() > MAX_COSTLY:
            return None
        maps = [x.region.index_map for x in (node, *others) if x.region.index_map is not None]
        fits = len(others) < len(maps) <= MAX_STRIDE and own.form.shape == nest.shape
        return (nest, others) if fits and index_maps.are_disjoint(maps, nest.shape) else None

    def _hand_down(self, position: int) -> None:
        """Put a value into the buffer of its update: in place, or as a copy if it is still read."""
        if position not in self._updates:
            return
        (update, region, _), form = self._updates[position], self.nodes.form(position)
        uses = self._uses[position]

        def is_harmless(nest: Loops, index: IndexMap | None) -> bool:
            if nest is not update or index is None:
                return False
            read = nest.access(region.buffer, 0, form.strides, index)
            return read == region or active.get().fact(
                _are_apart, form.dtype, nest.shape, read, region
            )

        if position not in self._kept and all(is_harmless(*use) for use in uses):
            self.homes[position] = region.buffer
            uses[update, None] = False
        else:
            nest = self._shared_nest(form, self._turn(position, {(update, None): False}, form))
            self._write(nest, position, region.buffer)
            self._use(position, nest, nest.index, True)


def _reads(nest: Loops, index: IndexMap | None, size: int) -> int:
    """The elements that it reads of a value. Of a piece, only one of its parts reads any."""
    moves = [
        any(type(k) is not int or k for k in steps) for steps in zip(*index or (), strict=True)
    ]
    repeats = any(not (does or is_one(n)) for does, n in zip(moves[1:], nest.shape, strict=False))
    return nest.elements if repeats or not moves else min(size, nest.elements)


def _are_apart(dtype: np.dtype, shape: tuple[int, ...], *accesses: Access) -> bool:
    origin = np.empty(1, dtype)
    one, other = (strided_view(origin, x.offset, shape, x.strides or ()) for x in accesses)
    return not np.may_share_memory(one, other, max_work=1000)  # type: ignore[arg-type]


def _counts(nest: Loops, index: IndexMap, value: Form) -> bool:
    """Whether the nest meets the value's elements one after another in C order, from the first."""
    byte = np.dtype("B")
    strides = dense(byte, value.shape, range(value.ndim)).strides
    walk = [axis for axis in nest.walk if not is_one(nest.shape[axis])]
    steps = dense(byte, nest.shape, walk).strides
    is_in_order = nest.reduces is not None or (walk == sorted(walk) and not nest.cuts)
    return is_in_order and index_maps.combine(0, strides, index, len(nest.shape)) == (0, *steps)

"""The GPU's schedule for a reduction: in each pass, a thread merges one small subtree.

In the first pass a leaf of that tree is a block of one lane's terms. A pass leaves its partial
results in memory, laid out as its terms were but with fewer rows or lanes, and in the next a leaf
is eight of those. Neighbouring threads take neighbouring lanes, so that their loads merge.
"""

from collections.abc import Iterable
from functools import lru_cache

from opskit.backends import memory
from opskit.backends.cuda import device_memory
from opskit.backends.cuda.codegen import Form, GridSource, grid_nest
from opskit.ir.graph import Graph
from opskit.ir.loops import Nest
from opskit.ir.reduction import BLOCK_ROWS, POSITION, Reduction
from opskit.ir.source import HEADER, Element, name_of, type_name, typed
from opskit.kernels.primitives import div, inlined
from opskit.runtime.descriptor_fields import SLOTS

LEVELS = 4
MAX_LEAVES = 2**LEVELS
IN_FLIGHT = 8  # loads of each array, which a thread starts before it waits for the first

# The fields that end the descriptor. The first four count along the reduced axis.
LENGTH = 0
ADVANCE = 1  # from a subtree to the one below it
GROUP = 2  # from a subtree to the one beside it
PITCH = 3  # from term to term of a block
LANES = 4  # that the pass leaves
KEPT = 5  # rows times lanes that it leaves
INNER = 6
LEAVES = 7
SOURCE = 8  # if not 0, the address of the last pass's results
TARGET = 9  # if not 0, where to leave the results unfinished
OFFSETS = 10  # of each block or partial result from the first, in the order in which they pair up
STRIDES = OFFSETS + IN_FLIGHT * MAX_LEAVES  # each input's, along the three extents


@inlined
def subtree(shape: int, index: int) -> tuple[int, int, int]:
    """A result's indices on the outer and the inner axis, and its first leaf's between them."""
    rest = div(index, memory.field(shape, INNER))
    outer = div(rest, memory.field(shape, KEPT))
    kept = rest - outer * memory.field(shape, KEPT)
    row = div(kept, memory.field(shape, LANES))
    lane = kept - row * memory.field(shape, LANES)
    first = row * memory.field(shape, ADVANCE) + lane * memory.field(shape, GROUP)
    return outer, index - rest * memory.field(shape, INNER), first


def record_size(reduction: Reduction) -> int:
    """The bytes of a partial result. Its parts lie side by side, the widest first."""
    widest = max(part.dtype.itemsize for part in reduction.parts)
    return reduction.record_size + -reduction.record_size % widest


def subtree_nest() -> Nest:
    return Nest(grid_nest(1, True).statements + Nest.over("leaf", "leaves").statements)


class GridReductionSource(GridSource):
    """The gufunc of a reduction, after the functions that it calls.

    If its inputs are `affine`, each has one stride along each extent, and needs no division.
    """

    def __init__(
        self, exact: Reduction, speculative: Reduction, affine: bool, aligned: bool
    ) -> None:
        super().__init__(exact.terms, Form(masked=True, dense=False, aligned=aligned))
        self.reduction, self.affine, self.parts = exact, affine, range(len(exact.parts))
        # A product must be scaled here, since one thread cannot have all the others start again.
        self.speculative = speculative if len(speculative.parts) == len(exact.parts) else exact
        self.arrays = exact.terms.loads | exact.finish.outputs
        graphs = exact.step, exact.merge, exact.finish
        self.steps = sorted({x for graph in graphs for x in Element(graph, self.out).checked_steps})
        self.flags = [f"errors{step}" for step in self.steps]

    def text(self) -> str:
        out, loads = self.out, self.graph.loads
        *results, leaves = subtree_nest().without("block").without("thread").statements
        self._define_step("step", self.reduction.step)
        self._define_step("attempt", self.speculative.step)
        self._define_merge()
        self._define_finish()
        with out.block(HEADER):
            self._prologue()
            out.line(f"shape = prefix + 8 * (len(descriptor) - {STRIDES + 3 * len(loads)})")
            fields = {"length": LENGTH, "pitch": PITCH, "inner": INNER, "leaves": LEAVES}
            for name, at in (fields | {"source": SOURCE, "target": TARGET}).items():
                out.line(f"{name} = {out.call(memory.field, 'shape', at)}")
            out.line(f"flags = {_tuple('np.uint8(0)' for _ in self.flags)}")
            neutral = _tuple(typed(x.dtype, x.neutral) for x in self.reduction.parts)
            out.line(f"neutral = {neutral}")
            with out.loops(Nest(tuple(results))):
                out.line(f"outer, column, first = {out.call(subtree, 'shape', 'index')}")
                out.line(f"partial = {' = '.join(f'left{k}' for k in range(LEVELS))} = neutral")
                with out.loops(Nest((leaves,))):
                    with out.block("if source:"):
                        self._merge_partials()
                    with out.block("else:"):
                        self._add_block()
                    self._climb()
                self._conclude()
            self._unpack_flags()
            self._report(self.steps)
        return out.text()

    def _merge_partials(self) -> None:
        out, level = self.out, [f"partial{k}" for k in range(IN_FLIGHT)]
        for k, name in enumerate(level):
            out.line(f"along = first + field(shape, {OFFSETS + k} + {IN_FLIGHT} * leaf)")
            out.line(f"{name} = neutral")
            with out.block("if along < length:"):
                places = self._record("source", "((outer * length + along) * inner + column)")
                loads = (out.call(device_memory.load_aligned, *place) for place in places)
                out.line(f"{name} = {_tuple(loads)}")
        while len(level) > 1:
            for left, right in zip(level[::2], level[1::2], strict=True):
                out.line(f"{left}, flags = merge({left}, {right}, flags)")
            level = level[::2]
        out.line("partial = partial0")

    def _add_block(self) -> None:
        """A whole block is attempted with its loads in flight. Any other goes term by term."""
        out = self.out
        out.line(f"start = first + field(shape, {OFFSETS} + leaf)")
        for k, slot in enumerate(self.graph.loads if self.affine else ()):
            apart, down, across = (f"field(shape, {STRIDES + 3 * k + n})" for n in range(3))
            out.line(f"down{slot} = {down}")
            out.line(f"base{slot} = {self._field_of(slot)} + outer * {apart} + column * {across}")
        out.line(f"partial, clean = neutral, start + {BLOCK_ROWS - 1} * pitch < length")
        with out.block("if clean:"):
            with out.block(f"for half in range({BLOCK_ROWS // IN_FLIGHT}):"):
                out.line(f"along = start + {IN_FLIGHT} * half * pitch")
                for slot in self.graph.loads:
                    with out.block(f"in{slot} = ("):
                        for k in range(IN_FLIGHT):
                            out.line(f"{self._term(slot, f'{k} * pitch')},")
                    out.line(")")
                with out.block(f"for k in range({IN_FLIGHT}):"):
                    picks = (out.call(device_memory.pick, f"in{x}", "k") for x in self.graph.loads)
                    self._call_step("attempt", "along + k * pitch", picks)
            for k, part in enumerate(self.speculative.parts):
                if part.proof:
                    out.line(f"clean &= {out.call(part.proof, f'partial[{k}]')}")
        with out.block("if not clean:"):
            out.line("partial, along = neutral, start")
            with out.block(f"while along < min(length, start + {BLOCK_ROWS} * pitch):"):
                self._call_step("step", "along", (self._term(x, "0") for x in self.graph.loads))
                out.line("along += pitch")

    def _field_of(self, slot: int) -> str:
        return self._field(SLOTS + 2 * slot)

    def _term(self, slot: int, beyond: str) -> str:
        """An input's element that lies `beyond` the index `along`."""
        if not self.affine:
            return self._load(slot, f"(outer * length + along + {beyond}) * inner + column")
        address = f"base{slot} + along * down{slot} + {beyond} * down{slot}"
        return self._load_at(address, type_name(self.arrays[slot]))

    def _call_step(self, name: str, position: str, inputs: Iterable[str]) -> None:
        index = f"(outer * length + {position}) * inner + column"
        operands = ", ".join(["plan", "partial", "flags", position, index, *inputs])
        self.out.line(f"partial, flags = {name}({operands})")

    def _climb(self) -> None:
        """Count in binary, with a variable for each digit so that all stay in registers."""
        out = self.out
        for level in range(LEVELS):
            digits = 2 ** (level + 1) - 1
            with out.block(f"if leaf & {digits} == {digits}:"):
                out.line(f"partial, flags = merge(left{level}, partial, flags)")
            with out.block(f"elif leaf & {digits} == {digits >> 1}:"):
                out.line(f"left{level} = partial")

    def _conclude(self) -> None:
        out = self.out
        with out.block("if target:"):
            for k, (address, _) in enumerate(self._record("target", "index")):
                out.line(out.call(device_memory.store_aligned, address, f"partial[{k}]"))
        with out.block("else:"):
            out.line("flags = finish(plan, index, partial, flags)")

    def _record(self, base: str, index: str) -> list[tuple[str, str]]:
        """The address and the type of each part."""
        sizes = [part.dtype.itemsize for part in self.reduction.parts]
        start, places = f"{base} + {record_size(self.reduction)} * {index}", []
        for k, part in enumerate(self.reduction.parts):
            before = sum(size for at, size in enumerate(sizes) if (-size, at) < (-sizes[k], k))
            places.append((f"{start} + {before}", type_name(part.dtype)))
        return places

    def _unpack_flags(self) -> None:
        if self.flags:
            self.out.line(f"{_tuple(self.flags)} = flags")

    def _compute(self, graph: Graph, names: dict[int, str]) -> str:
        """Write a helper's statements, and name the values that it stores."""
        element = Element(graph, self.out)
        self._unpack_flags()
        self._invariants(element)
        element.compute(lambda slot, _: names[slot], "index", slow_path=True)
        element.note_errors("errors")
        return _tuple(name_of(value) for _, value in graph.stores)

    def _left(self) -> dict[int, str]:
        return {self.reduction.left(k): f"left[{k}]" for k in self.parts}

    def _define_step(self, name: str, graph: Graph) -> None:
        inputs = {slot: f"in{slot}" for slot in self.graph.loads}
        operands = ", ".join(["plan", "left", "flags", "position", "index", *inputs.values()])
        with self.out.function(inlined, f"{name}({operands})"):
            partial = self._compute(graph, inputs | self._left() | {POSITION: "position"})
            self.out.line(f"return {partial}, {_tuple(self.flags)}")

    def _define_merge(self) -> None:
        right = {self.reduction.right(k): f"right[{k}]" for k in self.parts}
        with self.out.function(inlined, "merge(left, right, flags)"):
            partial = self._compute(self.reduction.merge, self._left() | right)
            self.out.line(f"return {partial}, {_tuple(self.flags)}")

    def _define_finish(self) -> None:
        with self.out.function(inlined, "finish(plan, index, left, flags)"):
            self._compute(self.reduction.finish, self._left())
            for slot, value in self.reduction.finish.stores:
                self._store(slot, value)
            self.out.line(f"return {_tuple(self.flags)}")


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items).rstrip()})"


@lru_cache(1024)
def source_of(exact: Reduction, speculative: Reduction, affine: bool, aligned: bool) -> str:
    return GridReductionSource(exact, speculative, affine, aligned).text()

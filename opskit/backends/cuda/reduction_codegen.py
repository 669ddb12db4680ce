"""The GPU's schedule for a reduction: in each pass, a thread merges one small subtree.

In the first pass a leaf of that tree is a block of one lane's terms. A pass leaves its partial
results in memory, laid out as its terms were but with fewer rows or lanes, and in the next a leaf
is eight of those. Neighbouring threads take neighbouring lanes, so that their loads merge.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from opskit.backends import memory
from opskit.backends.cuda import device_memory
from opskit.backends.cuda.codegen import PREFIX, Form, GridSource, grid_nest
from opskit.backends.cuda.strides import quotient
from opskit.ir.graph import Graph
from opskit.ir.loops import Nest
from opskit.ir.reduction import BLOCK_ROWS, POSITION, Reduction
from opskit.ir.source import HEADER, Element, name_of, type_name, typed
from opskit.kernels.primitives import inlined

STACK = "left0", "left1", "left2", "left3"  # the totals of subtrees that await their neighbours
MAX_LEAVES = 2 ** len(STACK)
IN_FLIGHT = 8  # loads of each array, which a thread starts before it waits for the first


class Pass(NamedTuple):
    """The fields that follow the grid's in a descriptor's prefix.

    Its terms are an array of `length` by `inner` for each outer index, whose first axis is reduced.
    A subtree takes `members` blocks or partial results: some rows of one lane, then of the next.
    """

    length: int
    inner: int
    span: int  # the first pass's length times inner
    pitch: int  # from term to term of a block, which is the number of lanes
    gap: int  # from row to row of a subtree
    depth: int  # a subtree has 2**depth rows
    members: int
    width: int  # the pass leaves 2**width lanes
    kept: int  # rows times lanes that it leaves
    source: int  # the last pass's first record in the scratch memory, or -1
    target: int  # where to leave the results unfinished, or -1
    inner_reciprocal: int  # of twice the extent, since 1 has none
    inner_shift: int
    kept_reciprocal: int
    kept_shift: int


def record_size(reduction: Reduction) -> int:
    """The bytes of a partial result. Its parts lie side by side, the widest first."""
    widest = max(part.dtype.itemsize for part in reduction.parts)
    return reduction.record_size + -reduction.record_size % widest


def subtree_nest() -> Nest:
    return Nest(grid_nest(1, True).statements + Nest.over("leaf", "leaves").statements)


class GridReductionSource(GridSource):
    """The gufunc of a reduction, after the functions that it calls.

    Unless its form has axes, it is affine: each array has one stride along each of the three
    extents. The descriptor ends with those strides, and then the address of the scratch memory.
    """

    prefix_length = len(PREFIX) + len(Pass._fields)

    def __init__(self, exact: Reduction, speculative: Reduction, form: Form) -> None:
        super().__init__(exact.terms, form)
        self.reduction, self.affine, self.parts = exact, not form.axes, range(len(exact.parts))
        # A product must be scaled here, since one thread cannot have all the others start again.
        self.speculative = speculative if len(speculative.parts) == len(exact.parts) else exact
        self.arrays, self.record = exact.terms.loads | exact.finish.outputs, record_size(exact)
        graphs = exact.step, exact.merge, exact.finish
        self.steps = sorted({x for graph in graphs for x in Element(graph, self.out).checked_steps})
        self.flags = [f"errors{step}" for step in self.steps]

    def text(self) -> str:
        out = self.out
        *results, leaves = subtree_nest().without("block").without("thread").statements
        self._define_step("step", self.reduction.step)
        self._define_step("attempt", self.speculative.step)
        self._define_merge()
        with out.block(HEADER):
            self._prologue()
            out.line(f"tail = prefix + 8 * (len(descriptor) - {3 * len(self.arrays) + 1})")
            out.line(f"flags = {_tuple('np.uint8(0)' for _ in self.flags)}")
            neutral = _tuple(typed(x.dtype, x.neutral) for x in self.reduction.parts)
            out.line(f"neutral = {neutral}")
            with out.loops(Nest(tuple(results))):
                self._find_subtree()
                out.line(f"partial = {' = '.join(STACK)} = neutral")
                with out.block(f"if {self._read('source')} < 0:"):
                    self._find_inputs()
                    out.line("leaves = np.int32(members)")
                    with out.loops(Nest((leaves,))):
                        self._add_block()
                        self._climb()
                with out.block("else:"):
                    out.line(f"records = {self._record('source', 'head')}")
                    out.line(f"leaves = np.int32((members + {IN_FLIGHT - 1}) // {IN_FLIGHT})")
                    with out.loops(Nest((leaves,))):
                        self._merge_partials()
                        self._climb()
                self._conclude()
            self._unpack_flags()
            self._report(self.steps)
        return out.text()

    def _read(self, name: str) -> str:
        return self.out.call(memory.field, "prefix", len(PREFIX) + Pass._fields.index(name))

    def _quotient(self, index: str, extent: str) -> str:
        fields = (self._read(f"{extent}_{part}") for part in ("reciprocal", "shift"))
        return self.out.call(quotient, f"2 * {index}", *fields)

    def _find_subtree(self) -> None:
        """Its indices on the outer and the inner axis, and its first term's between them."""
        out = self.out
        for name in ("length", "inner", "kept"):
            out.line(f"{name} = {self._read(name)}")
        for name in ("pitch", "gap", "depth", "members", "width"):
            out.line(f"{name} = np.int64(np.uint16({self._read(name)}))")
        out.line(f"rest = {self._quotient('index', 'inner')}")
        out.line(f"outer, column = {self._quotient('rest', 'kept')}, index - rest * inner")
        out.line("own = rest - outer * kept")
        out.line("row, lane = own >> width, own & ((1 << width) - 1)")
        out.line("first = (row * gap << depth) + lane * (members >> depth)")
        out.line("last_row = np.int32((1 << depth) - 1)")
        # Offsets from the first term are small, and in 32 bits they take half the registers.
        out.line("reach = np.int32(min(length - first, 1 << 30))")
        out.line("head = (outer * length + first) * inner + column")

    def _offset(self, number: str) -> str:
        """Of a subtree's block or partial result, in the order in which they pair up."""
        return f"np.int32(({number} & last_row) * gap + (np.uint32({number}) >> depth))"

    def _merge_partials(self) -> None:
        out, level = self.out, [f"partial{k}" for k in range(IN_FLIGHT)]
        for k, name in enumerate(level):
            out.line(f"{name}, nth = neutral, np.int32({IN_FLIGHT} * leaf + {k})")
            out.line(f"along = {self._offset('nth')}")
            with out.block("if (nth < members) & (along < reach):"):
                places = self._parts_at(f"records + along * (inner * {self.record})")
                loads = (out.call(device_memory.load_aligned, *place) for place in places)
                out.line(f"{name} = {_tuple(loads)}")
        while len(level) > 1:
            for left, right in zip(level[::2], level[1::2], strict=True):
                out.line(f"{left}, flags = merge({left}, {right}, flags)")
            level = level[::2]
        out.line("partial = partial0")

    def _stride(self, slot: int, side: int) -> str:
        return self.out.call(memory.field, "tail", 3 * list(self.arrays).index(slot) + side)

    def _address(self, slot: int, index: str) -> str:
        """If the arrays are affine, that of the first element on the reduced axis."""
        if not self.affine:
            return super()._address(slot, index)
        offset = f"outer * {self._stride(slot, 0)} + column * {self._stride(slot, 2)}"
        return f"base{slot} + {offset}"

    def _find_inputs(self) -> None:
        for slot in self.graph.loads if self.affine else ():
            self.out.line(f"down{slot} = {self._stride(slot, 1)}")
            self.out.line(f"first{slot} = {self._address(slot, '')} + first * down{slot}")

    def _add_block(self) -> None:
        """A whole block is attempted with its loads in flight. Any other goes term by term."""
        out, loads = self.out, self.graph.loads
        out.line(f"start = {self._offset('leaf')}")
        out.line(f"partial, clean = neutral, np.int32(start + {BLOCK_ROWS - 1} * pitch) < reach")
        with out.block("if clean:"):
            self._point_to_block()
            with out.block(f"for half in range({BLOCK_ROWS // IN_FLIGHT}):"):
                for k in range(IN_FLIGHT):
                    self._load_next(f"_{k}")
                for slot in loads:
                    out.line(f"in{slot} = {_tuple(f'term{slot}_{k}' for k in range(IN_FLIGHT))}")
                with out.block(f"for k in range({IN_FLIGHT}):"):
                    picks = (out.call(device_memory.pick, f"in{x}", "k") for x in loads)
                    self._call_step("attempt", f"start + ({IN_FLIGHT} * half + k) * pitch", picks)
            for k, part in enumerate(self.speculative.parts):
                if part.proof:
                    out.line(f"clean &= {out.call(part.proof, f'partial[{k}]')}")
        with out.block("if not clean:"):
            self._point_to_block()
            out.line("partial, along = neutral, start")
            with out.block(f"while along < min(reach, np.int32(start + {BLOCK_ROWS} * pitch)):"):
                self._load_next("")
                self._call_step("step", "along", (f"term{x}" for x in loads))
                out.line("along = np.int32(along + pitch)")

    def _point_to_block(self) -> None:
        self.out.line("at = head + start * inner")
        for slot in self.graph.loads if self.affine else ():
            self.out.line(f"at{slot} = first{slot} + start * down{slot}")

    def _load_next(self, suffix: str) -> None:
        """Each input's element in one row of a block."""
        out = self.out
        if self.form.axes:
            self._split("at", self.form.axes)
            out.line("at += pitch * inner")
        for slot, dtype in self.graph.loads.items():
            address = f"at{slot}" if self.affine else self._address(slot, "at")
            out.line(f"term{slot}{suffix} = {self._load_at(address, type_name(dtype))}")
            if self.affine:
                out.line(f"at{slot} += pitch * down{slot}")

    def _call_step(self, name: str, offset: str, inputs: Iterable[str]) -> None:
        place = f"first + {offset}", f"head + ({offset}) * inner"
        self.out.line(
            f"partial, flags = {name}({', '.join(['plan, partial, flags', *place, *inputs])})"
        )

    def _climb(self) -> None:
        """Count in binary. The stack has a variable for each digit, to stay in registers."""
        out = self.out
        out.line("digits = np.uint32(leaf)")
        with out.block("while digits & 1:"):
            out.line(f"partial, flags = merge({STACK[0]}, partial, flags)")
            out.line(f"{', '.join(STACK[:-1])} = {', '.join(STACK[1:])}")
            out.line("digits = np.uint32(digits >> 1)")
        out.line(f"{', '.join(STACK)} = partial, {', '.join(STACK[:-1])}")

    def _conclude(self) -> None:
        out = self.out
        with out.block(f"if {self._read('target')} >= 0:"):
            for k, (address, _) in enumerate(self._parts_at(self._record("target", "index"))):
                out.line(out.call(device_memory.store_aligned, address, f"partial[{k}]"))
        with out.block("else:"):
            out.line("left = partial")
            self._compute(self.reduction.finish, self._left())
            if self.form.axes:  # a result has the index of its first term
                out.line(f"index = outer * {self._read('span')} + column")
                self._split("index", self.form.axes)
            for slot, value in self.reduction.finish.stores:
                self._store(slot, value)
            out.line(f"flags = {_tuple(self.flags)}")

    def _record(self, area: str, index: str) -> str:
        scratch = f"field(tail, {3 * len(self.arrays)})"
        return f"{scratch} + {self.record} * ({self._read(area)} + {index})"

    def _parts_at(self, record: str) -> list[tuple[str, str]]:
        """The address and the type of each."""
        sizes, places = [part.dtype.itemsize for part in self.reduction.parts], []
        for k, part in enumerate(self.reduction.parts):
            before = sum(size for at, size in enumerate(sizes) if (-size, at) < (-sizes[k], k))
            places.append((f"{record} + {before}", type_name(part.dtype)))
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


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items).rstrip()})"


@lru_cache(1024)
def source_of(exact: Reduction, speculative: Reduction, form: Form) -> str:
    return GridReductionSource(exact, speculative, form).text()

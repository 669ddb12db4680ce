"""The GPU's schedule for a reduction: in each pass, a thread merges one small subtree.

A pass leaves its partial results in memory, laid out as its terms were but with fewer rows or
lanes, and the next pass takes them for its terms. Neighbouring threads take neighbouring lanes.
"""

from collections.abc import Iterable
from functools import lru_cache

from opskit.backends import memory
from opskit.backends.cuda import device_memory
from opskit.backends.cuda.codegen import Form, GridSource, grid_nest
from opskit.ir.loops import Nest
from opskit.ir.reduction import Reduction
from opskit.ir.source import HEADER, Element, name_of, type_name, typed
from opskit.kernels.primitives import div, inlined

LEVELS = 5
MOST_LEAVES = 2**LEVELS

# The fields that end the descriptor. The first three count terms along the reduced axis.
LENGTH = 0
ADVANCE = 1  # from a subtree to the one below it
LANES = 2  # that the pass leaves
KEPT = 3  # rows times lanes that it leaves
INNER = 4
LEAVES = 5
SOURCE = 6  # if not 0, the address of the last pass's results
TARGET = 7  # if not 0, where to leave the results unfinished
OFFSETS = 8  # of each leaf from the first, in the order in which they pair up
FIELDS = OFFSETS + MOST_LEAVES


@inlined
def subtree(shape: int, index: int) -> tuple[int, int, int]:
    """A result's indices on the outer and the inner axis, and its first leaf's between them."""
    rest = div(index, memory.field(shape, INNER))
    outer = div(rest, memory.field(shape, KEPT))
    kept = rest - outer * memory.field(shape, KEPT)
    row = div(kept, memory.field(shape, LANES))
    first = row * memory.field(shape, ADVANCE) + kept - row * memory.field(shape, LANES)
    return outer, index - rest * memory.field(shape, INNER), first


def record_size(reduction: Reduction) -> int:
    """The bytes of a partial result. Its parts lie side by side, the widest first."""
    return sum(part.dtype.itemsize for part in reduction.parts)


def subtree_nest() -> Nest:
    return Nest(grid_nest(1, True).statements + Nest.over("leaf", "leaves").statements)


class GridReductionSource(GridSource):
    """The gufunc of a reduction, after the two functions that it calls."""

    def __init__(self, reduction: Reduction, aligned: bool) -> None:
        super().__init__(reduction.terms, Form(masked=True, dense=False, aligned=aligned))
        self.reduction, self.own_step = reduction, reduction.steps - 1
        self.arrays = reduction.terms.loads | reduction.finish.outputs

    def text(self) -> str:
        out, steps = self.out, sorted({*self.element.checked_steps, self.own_step})
        *results, leaves = subtree_nest().without("block").without("thread").statements
        self._define_merge()
        self._define_finish()
        with out.block(HEADER):
            self._prologue()
            out.line(f"shape = prefix + 8 * (len(descriptor) - {FIELDS})")
            fields = {"length": LENGTH, "inner": INNER, "leaves": LEAVES}
            for name, at in (fields | {"source": SOURCE, "target": TARGET}).items():
                out.line(f"{name} = {out.call(memory.field, 'shape', at)}")
            for step in steps:
                out.line(f"errors{step} = np.uint8(0)")
            waiting = " = ".join(f"left{level}" for level in range(LEVELS))
            out.line(f"neutral = {_tuple(typed(*part) for part in self.reduction.parts)}")
            with out.loops(Nest(tuple(results))):
                out.line(f"outer, column, first = {out.call(subtree, 'shape', 'index')}")
                out.line(f"partial = {waiting} = neutral")
                with out.loops(Nest((leaves,))):
                    self._leaf()
                    self._climb()
                self._conclude()
            self._report(steps)
        return out.text()

    def _leaf(self) -> None:
        out = self.out
        out.line(f"along = first + {out.call(memory.field, 'shape', f'{OFFSETS} + leaf')}")
        out.line("at = (outer * length + along) * inner + column")
        with out.block("if along >= length:"):
            out.line("partial = neutral")
        with out.block("elif source:"):
            places = self._record("source", "at")
            out.line(
                f"partial = {_tuple(out.call(device_memory.load_aligned, *p) for p in places)}"
            )
        with out.block("else:"):
            self.element.compute(lambda slot, _: self._load(slot, "at"), "at", slow_path=True)
            self.element.note_errors("errors")
            out.line(f"partial = {_tuple(name_of(value) for _, value in self.graph.stores)}")

    def _climb(self) -> None:
        """Count in binary, with a variable for each digit so that all stay in registers."""
        out = self.out
        for level in range(LEVELS):
            digits = 2 ** (level + 1) - 1
            with out.block(f"if leaf & {digits} == {digits}:"):
                out.line(f"partial, met = merge(left{level}, partial)")
                self._note("met")
            with out.block(f"elif leaf & {digits} == {digits >> 1}:"):
                out.line(f"left{level} = partial")

    def _conclude(self) -> None:
        out = self.out
        with out.block("if target:"):
            for k, (address, _) in enumerate(self._record("target", "index")):
                out.line(out.call(device_memory.store_aligned, address, f"partial[{k}]"))
        with out.block("else:"):
            self._note("finish(plan, index, partial)")

    def _record(self, base: str, index: str) -> list[tuple[str, str]]:
        """The address and the type of each part."""
        places, address = [], f"{base} + {record_size(self.reduction)} * {index}"
        for part in self.reduction.parts:
            places.append((address, type_name(part.dtype)))
            address += f" + {part.dtype.itemsize}"
        return places

    def _note(self, bits: str) -> None:
        self.out.line(f"errors{self.own_step} = np.uint8(errors{self.own_step} | {bits})")

    def _compute(self, element: Element, inputs: list[str]) -> str:
        """Write a helper's statements, and name its error flags."""
        names = dict(zip(element.graph.loads, inputs, strict=True))
        self.out.line(f"found{self.own_step} = np.uint8(0)")
        element.compute(lambda slot, _: names[slot], "", slow_path=True)
        element.note_errors("found")
        return f"found{self.own_step}"

    def _define_merge(self) -> None:
        graph, parts = self.reduction.merge_two, range(len(self.reduction.parts))
        with self.out.function(inlined, "merge(left, right)"):
            inputs = [f"{side}[{k}]" for side in ("left", "right") for k in parts]
            found = self._compute(Element(graph, self.out), inputs)
            self.out.line(f"return {_tuple(name_of(value) for _, value in graph.stores)}, {found}")

    def _define_finish(self) -> None:
        graph, parts = self.reduction.finish, range(len(self.reduction.parts))
        with self.out.function(inlined, "finish(plan, index, partial)"):
            element = Element(graph, self.out)
            element.invariants(self._scalar)
            found = self._compute(element, [f"partial[{k}]" for k in parts])
            self._store(*graph.stores[0])
            self.out.line(f"return {found}")


def _tuple(items: Iterable[str]) -> str:
    return f"({', '.join(items)},)"


@lru_cache(1024)
def source_of(reduction: Reduction, aligned: bool) -> str:
    return GridReductionSource(reduction, aligned).text()

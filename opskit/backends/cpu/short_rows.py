"""An elementwise loop whose rows are so short that it unrolls them, as for (n, 8) by (8, 8).

Any other loop runs on across short rows, and so has each broadcast operand repeated in a buffer.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from opskit.backends import memory
from opskit.backends.cpu.codegen import Path, StageSource, evaluate
from opskit.backends.cpu.pieces import computes_ahead
from opskit.backends.cpu.simd import in_registers, keep_scalar
from opskit.backends.cpu.tallies import lane_type
from opskit.ir.graph import Graph
from opskit.ir.reduction import MAX_UNROLLED
from opskit.ir.source import Element, Writer, name_of
from opskit.runtime.stages import Buffer, Stage

MIN_SPARED, MIN_ELEMENTS = 2, 2**13  # copies, and of so many elements, that repay such a kernel
MIN_LANES = 4  # a shorter row has no vectors, which takes one more spared copy to repay
MAX_PITCH = 256  # bytes from row to row; each is another kernel
STEPS_PER_COPY = 3  # whose narrower vectors cost as much as a copy that is spared
MAX_COST = 1.0  # NumPy's ns for a step. Dearer ones gain more from whole vectors.


class RowLayout(NamedTuple):
    length: int
    steps: tuple[tuple[int, int, int], ...]  # each input's slot, its stride and its pitch in bytes


def row_layout(stage: Stage, buffers: Mapping[int, Buffer]) -> RowLayout | None:
    """None if the stage is better left to the usual loop."""
    graph, axes = stage.graph, [axis for axis in stage.walk if stage.shape[axis] > 1]
    if len(axes) < 2 or stage.shape[axes[-1]] > MAX_UNROLLED or stage.size < MIN_ELEMENTS:
        return None
    steps = []
    for slot, dtype in graph.loads.items():
        number, _, strides = stage.accesses[slot]
        assert strides
        stride, pitch = strides[axes[-1]], strides[axes[-2]]
        is_near = stride in (0, dtype.itemsize) and 0 <= pitch <= MAX_PITCH
        if not (is_near and buffers[number].dtype.isnative):
            return None
        steps.append((slot, stride // dtype.itemsize, pitch))
    spared = sum(pitch > 0 and not stride for _, stride, pitch in steps)
    if spared < MIN_SPARED + (stage.shape[axes[-1]] < MIN_LANES):
        return None
    if graph.has_index or graph.store_masks or graph.tables or computes_ahead(graph):
        return None
    kernels = Element(graph, Writer()).kernels.values()
    if len(kernels) >= STEPS_PER_COPY * spared or any(x.cheap_attempt for x in kernels):
        return None
    for x in kernels:
        if x.ulp or x.slow_path or x.is_scalar or x.returns_flags or (x.cost or 0) > MAX_COST:
            return None
    return RowLayout(stage.shape[axes[-1]], tuple(steps))


class ShortRowSource(StageSource):
    """A row's last vector overlaps the one before, as a masked one takes twice as long on Zen 3.

    Conditions and flags are gathered lane by lane, or each row would wait for the last one's.
    """

    def __init__(
        self, out: Writer, name: str, graph: Graph, layout: RowLayout, only_attempts: bool
    ) -> None:
        super().__init__(out, name, graph, (), only_attempts)
        length = layout.length
        self._length, self._steps = length, {slot: x for slot, *x in layout.steps}
        self._lanes = 1 if length < MIN_LANES else max(MIN_LANES, length & -length)
        self._kind = lane_type(graph)

    @contextmanager
    def _rows(self) -> Iterator[None]:
        yield

    def _pass(self, path: Path) -> None:
        out, length, lanes = self.out, self._length, self._lanes
        tallies = ["doubt"] if path is Path.ATTEMPT else [f"found{step}" for step in self.steps]
        for name in tallies:
            out.line(f"{name}_lanes, {name} = {out.call(memory.scratch, 8 * lanes)}, np.uint8(0)")
        with self._each_lane():
            self._put(tallies, [0] * len(tallies))
        with (
            out.block(f"if count == {length}:"),
            out.block("for row in range(height):"),
            out.block(f"for at in range(0, {length}, {lanes}):"),
            self._each_lane(),
        ):
            out.line(f"i = min(at, {length - lanes}) + lane")
            self._compute_element(path, tallies)
        with out.block("else:"), out.block("for i in range(count):"):  # as where a stream is cut
            out.line("row, lane = 0, 0")
            self._compute_element(path, tallies)
            out.line(out.call(keep_scalar))
        for tag, name in enumerate(tallies):
            out.line(f"{name} = np.uint8(0)")
            with out.block(f"for lane in range({lanes}):"):
                out.line(f"{name} = np.uint8({name} | {self._get(tag, name)})")
        out.line("clean = not doubt" if path is Path.ATTEMPT else "clean = True")

    def _compute_element(self, path: Path, tallies: list[str]) -> None:
        out = self.out
        out.line("clean = True")
        for tag, name in enumerate(tallies):
            out.line(f"{name}_before, {name} = {self._get(tag, name)}, np.uint8(0)")
        evaluate(self.element, self._read, path)
        for slot, value in self.graph.stores:
            row = f"out{slot} + row * out{slot}_pitch"
            out.line(out.call(memory.store_output, row, "i", name_of(value), slot))
        found = ["-np.int64(not clean)"] if path is Path.ATTEMPT else tallies
        self._put(tallies, [f"{x}_before | {y}" for x, y in zip(tallies, found, strict=True)])

    @contextmanager
    def _each_lane(self) -> Iterator[None]:
        with self.out.block(f"for lane in range({self._lanes}):"):
            yield
            self.out.line(self.out.call(in_registers, 0, self._lanes))

    def _get(self, tag: int, name: str) -> str:
        return self.out.call(memory.load_output, f"{name}_lanes", "lane", self._kind, -1 - tag)

    def _put(self, tallies: list[str], values: Sequence[object]) -> None:
        for tag, (name, value) in enumerate(zip(tallies, values, strict=True)):
            place = f"{name}_lanes", "lane", f"{self._kind}({value})", -1 - tag
            self.out.line(self.out.call(memory.store_output, *place))

    def _read(self, slot: int, kind: str) -> str:
        stride, pitch = self._steps[slot]
        return self.out.call(memory.load_input, f"in{slot} + {pitch} * row", f"{stride} * i", kind)

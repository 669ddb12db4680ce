"""The CPU's schedule: threads claim runs of tiles, and a tile is one SIMD loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from functools import partial

import numpy as np

from opskit.backends import memory
from opskit.backends.cpu import machine, marks, scheduler, tiles
from opskit.backends.cpu.finiteness import finiteness_check_pays, write_finiteness_check
from opskit.backends.cpu.lockstep import write_locksteps
from opskit.backends.cpu.pieces import (
    arrays_of,
    buffer_bytes,
    computes_ahead,
    cursor_for,
    lanes_of,
    longest_piece,
    tile_size,
)
from opskit.backends.cpu.rejection import write_rejections
from opskit.backends.cpu.simd import (
    MAX_SHUFFLED,
    interleave,
    keep_scalar,
    vectors_per_turn,
    widen,
    widening_pays,
)
from opskit.backends.cpu.tallies import tallying_loop
from opskit.backends.nonzero import list_true
from opskit.ir.builder import find_kernel
from opskit.ir.graph import BLOCK, Graph, Lane, Nonzero, Value
from opskit.ir.loops import Extent, Loop, Nest
from opskit.ir.source import HEADER, Element, Writer, name_of, type_name
from opskit.kernels.primitives import apart
from opskit.runtime.descriptor import RAMP, Strides
from opskit.runtime.descriptor_fields import SHARE, SIZE, SKIPS, SLOTS, SPAN

SKIPPED_TILES = 16  # after an attempt that fails, since such data tends to go on failing
INDEX = "start + i"
LOOP_OPERANDS = "plan, cursor, errors, first, last"  # alike, so that groups share their `run_loop`
Records = tuple[tuple[int, ...], ...]  # each has the outputs that are all the columns of an array


def in_runs(nest: Nest, name: str) -> Nest:
    """Cut a loop into runs, which the gufunc's items claim as they go."""
    nest = nest.split(name, "share", ("run", "turn"), "tail")
    return nest.claimed("run", Loop("item", Extent.of("threads")), "next_run(plan, item)")


def tiled_nest() -> Nest:
    return in_runs(Nest.over("index", "size").split("index", "span", ("tile", "i"), "tail"), "tile")


class Path(Enum):
    """How a loop computes. Where one does not hold, the next takes over."""

    ATTEMPT = "only tests that no error can have happened"
    HOPEFUL = "attempts a reduction's terms, but has the rules for merging its partial results"
    FAST = "has the rules for errors, and tests the kernels' preconditions"
    SLOW = "has the rules, and takes the kernels' slow paths"


def evaluate(
    element: Element,
    read: Callable[[int, str], str],
    path: Path,
    tested_later: Sequence[Value] = (),
) -> None:
    """`clean` turns false where the path does not hold, and errors go to the `found` flags."""
    has_precondition = element.has_slow_path and path is not Path.SLOW
    if has_precondition:
        element.out.line("precondition = True")
    element.compute(read, INDEX, slow_path=path is Path.SLOW, speculative=path is Path.ATTEMPT)
    if path is Path.ATTEMPT:
        write_finiteness_check(element, tested_later)
    else:
        element.note_errors("found")
    if has_precondition:
        element.out.line("clean &= precondition")


def read_scalar(out: Writer, slot: int, kind: str) -> str:
    return out.call(memory.load, out.call(memory.field, "plan", SLOTS + 2 * slot), 0, kind)


class TiledSource:
    """The gufunc of an elementwise graph. An input of stride 0 is read once for a row."""

    # LLVM is then told that no piece is empty, or it would copy the loop for that case. Beside a
    # slow path, that hint doubles the time of `floor_divide`'s.
    is_one_loop = False

    def __init__(self, graph: Graph, out: Writer | None = None, strides: Strides = ()) -> None:
        self.graph, self.out, self.tile = graph, out or Writer(), tile_size(graph)
        self.strides, self.columns = dict(strides), dict[int, tuple[int, int]]()
        self.steady = [slot for slot, stride in strides if stride in (0, RAMP)]
        self.element = Element(graph, self.out)
        self.steps = self.element.checked_steps
        self.checks_finiteness = finiteness_check_pays(self.element)
        self.arrays = arrays_of(graph, stores=True)

    def text(self) -> str:
        out = self.out
        out.name(scheduler.next_run)
        with out.block(HEADER):
            out.line(f"plan = {out.call(memory.address_of, 'descriptor')}")
            out.line(f"size, share, span = {', '.join(map(self._word, (SIZE, SHARE, SPAN)))}")
            fields, size = cursor_for(self.graph)
            out.line(f"cursor = {out.call(memory.scratch, size)}")
            with out.block(f"for at, word in enumerate({fields}):"):
                out.line(out.call(memory.put, "cursor", "at", "word"))
            self._prologue("0")
            with (
                out.loops(Nest(tiled_nest().without("item").statements[:1])),
                self._pieces("run * share * span", "min(size, (run + 1) * share * span)"),
            ):
                self._row()
            out.line(out.call(memory.fence))
            self._report(out.call(memory.address_of, "errors"))
        return out.text()

    def _prologue(self, skips: str) -> None:
        out, masks = self.out, dict(self.graph.store_masks)
        for slot, mask in masks.items():
            out.line(f"out{slot}_buffer = {self._buffer(self.graph.outputs[slot])}")
            out.line(f"mask{slot}_buffer = {self._buffer(mask.dtype)}")
        self._invariants(self.element)
        self._clear("errors")
        out.line(f"skips = {skips}")

    def _invariants(self, element: Element) -> None:
        """Scalars and tables."""
        out = self.out
        element.invariants(partial(read_scalar, out))
        element.gathers(
            partial(out.call, memory.load_gathered), lambda x: self._word(SLOTS + 2 * x)
        )

    def _buffer(self, dtype: np.dtype) -> str:
        return self.out.call(memory.scratch, buffer_bytes(self.tile, dtype))

    def _row(self) -> None:
        out, outputs, masks = self.out, self.graph.outputs, dict(self.graph.store_masks)
        for slot in masks:
            out.line(f"out{slot}, mask{slot} = out{slot}_buffer, mask{slot}_buffer")
        self._compute_ahead()
        self._compute()
        for slot in masks:
            kind = type_name(outputs[slot]), outputs[slot].itemsize
            piece = "start", "count", f"out{slot}", f"mask{slot}"
            out.line(out.call(tiles.flush_masked, "plan", slot, *kind, *piece))

    @contextmanager
    def _pieces(self, start: str, end: str) -> Iterator[None]:
        """Go over a range, in rows of `count` elements from `start` in which no array has a gap."""
        out = self.out
        out.line(out.call(tiles.seek, "cursor", start, end))
        with out.block(f"while {out.call(tiles.next_piece, 'plan', 'cursor')}:"):
            self._read_cursor("start", "")
            with self._rows():
                yield

    def _read_cursor(self, start: str, suffix: str) -> None:
        """Into variables: `start`, the extents, and each array's address and pitch."""
        places = {start: tiles.START, "count": tiles.WIDTH, "height": tiles.HEIGHT}
        places["row_step"] = tiles.APART
        for number, name in enumerate(self.arrays):
            places[name + suffix] = tiles.position_of(number, tiles.ADDRESS)
            places[f"{name}_pitch"] = tiles.position_of(number, tiles.STEP)
        for name, at in places.items():
            value = self.out.call(memory.field, "cursor", at)
            is_extent = self.is_one_loop and at in (tiles.WIDTH, tiles.HEIGHT)
            self.out.line(f"{name} = max(1, {value})" if is_extent else f"{name} = {value}")

    @contextmanager
    def _rows(self) -> Iterator[None]:
        with self.out.block("for row in range(height):"):
            self._read_steady()
            yield
            self.out.line("start += row_step")
            for name in self.arrays:
                self.out.line(f"{name} += {name}_pitch")

    def _read_steady(self) -> None:
        for slot in self.steady:
            kind = type_name(self.graph.loads[slot])
            self.out.line(f"steady{slot} = {self.out.call(memory.load, f'in{slot}', 0, kind)}")

    def _compute_ahead(self) -> None:
        """The nodes that take a loop of their own over the piece."""
        lanes = lanes_of(self.graph)
        if lanes or widening_pays(self.element.kernels.values()):  # random words are compute-bound
            self.out.line(self.out.call(widen))
        for number, node in lanes.items():
            self._blocks(number, node)
        for number, listed in enumerate(self.graph.nodes):
            if isinstance(listed, Nonzero):
                self._list_true(number, listed)
        write_rejections(self.element, self.tile, self._read, INDEX)
        write_locksteps(self.element, self.tile, self._read, INDEX)

    def _compute(self) -> None:
        """The piece, stored at `out` followed by each slot's number."""
        with self._unless_cheap(Path.SLOW):
            if self.checks_finiteness:
                self._speculative_passes()
            else:
                self._passes()

    @contextmanager
    def _unless_cheap(self, path: Path) -> Iterator[None]:
        """Marked elements take this `path`. The block computes a piece that has too many."""
        out, element = self.out, self.element
        if not marks.has_cheap_attempt(element):
            yield
            return
        with marks.marking(out, longest_piece(self.graph), self._takes_slow_paths(path)):
            evaluate(marks.with_cheap_attempts(element), self._read, Path.ATTEMPT)
            self._store()
            marks.mark_unless_clean(out)
            self._hint(Path.ATTEMPT)
        with out.block("if are_few:"):
            self._loop(path, marks.each_marked(out))
            self._note_errors()
        with out.block("else:"):
            yield

    def _speculative_passes(self) -> None:
        out = self.out
        with out.block("if skips == 0:"):
            self._pass(Path.ATTEMPT)
            out.line(f"skips = 0 if clean else {SKIPPED_TILES * self.tile}")
        with out.block("if skips:"):
            out.line("skips = max(0, skips - count)")
            self._passes()

    def _blocks(self, number: int, node: Lane) -> None:
        """Compute the blocks that cover the tile, for its elements to read their lanes from."""
        out, dtype, buffer = self.out, self.graph.dtypes[number][0], f"blocks{number}"
        lanes, kernel = BLOCK // dtype.itemsize, find_kernel(node.block, node.block_loop)
        out.line(f"{buffer} = {out.call(memory.scratch, self.tile * dtype.itemsize + BLOCK)}")
        element = f"np.int64({name_of(node.first)}) + start"
        out.line(f"first_block, skip{number} = divmod({element}, {lanes})")
        with out.block(f"for i in range((skip{number} + count + {lanes - 1}) // {lanes}):"):
            operands = ["np.uint64(first_block + i)", *map(name_of, node.operands[1:])]
            out.line(f"block = {out.call(kernel.function, *operands)}")
            for k in range(BLOCK // 8):
                out.line(out.call(memory.store, buffer, f"{BLOCK // 8} * i + {k}", f"block[{k}]"))
        lane = out.call(memory.load_input, buffer, f"skip{number} + i", type_name(dtype))
        self.element.ready[number] = lane

    def _list_true(self, number: int, node: Nonzero) -> None:
        """One search finds the tile's first element, and the others follow it."""
        out, buffer = self.out, f"found_at{number}"
        out.line(f"{buffer} = {out.call(memory.scratch, 8 * self.tile)}")
        out.line(out.call(list_true, f"table{node.slot}", "start", "count", buffer))
        self.element.ready[number] = out.call(memory.load_input, buffer, "i", "np.int64")

    def _passes(self) -> None:
        out = self.out
        self._pass(Path.FAST)
        if self.element.has_slow_path:
            with out.block("if not clean:"):
                self._pass(Path.SLOW)
        self._note_errors()

    def _note_errors(self) -> None:
        for step in self.steps:
            self.out.line(f"errors{step} = np.uint8(errors{step} | found{step})")

    def _pass(self, path: Path) -> None:
        """Over the piece. After it, `clean` says whether its path held."""
        self._loop(path, self.out.block("for i in range(count):"))

    def _loop(self, path: Path, each: AbstractContextManager[None]) -> None:
        out, element = self.out, self.element
        may_fail = path is Path.ATTEMPT or (path is Path.FAST and element.has_slow_path)
        flags = [] if path is Path.ATTEMPT else [f"found{step}" for step in self.steps]
        with tallying_loop(out, each, self.graph, ["clean"] * may_fail, flags):
            evaluate(element, self._read, path)
            self._store()
            self._hint(path)

    def _takes_slow_paths(self, path: Path) -> bool:
        return path is Path.SLOW and self.element.has_slow_path

    def _hint(self, path: Path) -> None:
        out, kernels = self.out, self.element.kernels.values()
        if any(column >= MAX_SHUFFLED for _, column in self.columns.values()):
            out.line(out.call(keep_scalar))
        elif vectors := vectors_per_turn(kernels, len(self.arrays), self._takes_slow_paths(path)):
            out.line(out.call(interleave, vectors))

    def _store(self) -> None:
        out = self.out
        for slot, value in self.graph.stores:
            index = "i"
            if slot in self.columns:  # from one address, LLVM shuffles them into whole vectors
                slot, column = self.columns[slot]
                index = f"{self.strides[slot]} * i + {column}"
            out.line(out.call(memory.store_output, f"out{slot}", index, name_of(value), slot))
        for slot, mask in self.graph.store_masks:
            out.line(out.call(memory.store_output, f"mask{slot}", "i", name_of(mask), slot))

    def _report(self, errors: str) -> None:
        for step in self.steps:
            self.out.line(self.out.call(machine.merge_errors, errors, step, f"errors{step}"))

    def _clear(self, variable: str) -> None:
        for step in self.steps:
            self.out.line(f"{variable}{step} = np.uint8(0)")

    def _read(self, slot: int, kind: str) -> str:
        if slot in self.steady:
            is_ramp = self.strides[slot] == RAMP
            return f"steady{slot} + {self.graph.ramps[slot]} * i" if is_ramp else f"steady{slot}"
        index = f"{self.strides[slot]} * i" if slot in self.strides else "i"
        return self.out.call(memory.load_input, f"in{slot}", index, kind)

    def _word(self, position: int) -> str:
        return self.out.call(memory.field, "plan", position)


class StageSource(TiledSource):
    """A loop's function over the cursor's piece.

    If it `only_attempts`, it returns false where that fails. `plan` is the thread's own. The driver
    moves the cursor, since each loop would take a sixth longer to compile if it did so itself.
    """

    def __init__(
        self,
        out: Writer,
        name: str,
        graph: Graph,
        strides: Strides,
        only_attempts: bool,
        records: Records = (),
    ) -> None:
        super().__init__(graph, out, strides)
        self.columns = {slot: (x[0], at) for x in records for at, slot in enumerate(x)}
        self.name, self.only_attempts = name, only_attempts
        self.steps = [] if only_attempts else self.steps
        self.is_one_loop = only_attempts and not computes_ahead(graph)

    def define(self) -> None:
        out = self.out
        with out.function(apart, f"{self.name}({LOOP_OPERANDS})"):
            self._prologue(self._word(SKIPS))
            self._read_cursor("start", "")
            with self._rows():
                self._row()
            out.line(out.call(memory.put, "plan", SKIPS, "skips"))
            self._report("errors")
            out.line("return True")

    def _compute(self) -> None:
        if not self.only_attempts:
            return super()._compute()
        with self._unless_cheap(Path.ATTEMPT):
            self._pass(Path.ATTEMPT)
        with self.out.block("if not clean:"):
            self.out.line("return False")


def scalar_source(graph: Graph) -> str:
    """A C function over a ufunc loop's pointers and strides, for short calls and those in order.

    It takes one element at a time, with no set-up, and returns the error flags.
    """
    out = Writer()
    element = Element(graph, out)

    def place(slot: int) -> str:
        start, step = (out.call(memory.field, table, slot) for table in ("args", "steps"))
        return f"{start} + i * {step}"

    with out.block("def work(args, count, steps):"):
        element.invariants(lambda slot, kind: "")  # constants alone
        out.line("errors0 = np.uint8(0)")
        with out.block("for i in range(count):"):
            element.compute(
                lambda slot, kind: out.call(memory.load, place(slot), 0, kind), "i", slow_path=True
            )
            element.note_errors("errors")
            for slot, value in graph.stores:
                out.line(out.call(memory.store, place(slot), 0, name_of(value)))
            out.line(out.call(keep_scalar))
        out.line("return errors0")
    return out.text()

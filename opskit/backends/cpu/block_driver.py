"""The gufunc of a group of stages: each thread takes a block through their loops in turn.

The launch's descriptor has a slot for each buffer. After its error flags comes a table with a turn
for each loop: its rows in a block, where its operands lie, its own descriptor and a new cursor.
Each thread copies the table, and puts the operands' addresses into that copy for each block.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from opskit.backends import memory
from opskit.backends.cpu import machine, scheduler, tiles
from opskit.backends.cpu.codegen import LOOP_OPERANDS, Path, Records, StageSource, in_runs
from opskit.backends.cpu.finiteness import can_be_attempted
from opskit.backends.cpu.reduction_codegen import ReductionSource
from opskit.backends.cpu.short_rows import RowLayout, ShortRowSource
from opskit.backends.memory import CACHE_LINE, copy_bytes, field, put
from opskit.ir.graph import Graph
from opskit.ir.loops import Nest
from opskit.ir.reduction import Reduction
from opskit.ir.source import HEADER, Element, Writer
from opskit.kernels.primitives import apart, inlined
from opskit.runtime.descriptor import Strides
from opskit.runtime.descriptor_fields import SHARE, SLOTS, STRIDED_COPY, TRANSPOSE

SCRATCH = 0  # the slot of the windows, seams and partial results
# These follow the slots. TABLE is a position, and CURSOR_BYTES the size of the largest cursor.
TABLE, TABLE_BYTES, CURSOR_BYTES, BLOCKS, FIELDS = range(5)
FAILED, FIRST_FLAG = range(2)  # among the error flags: whether an attempt has failed
# A turn. In block b it runs the rows from `b * STEP + FIRST` to `(b + 1) * STEP + LAST`, as far as
# it has ROWS, and each row is ROW_SIZE of its elements or units. It has LENGTH fields. LOOP is its
# loop's number, and FLAGS the position of its error flags. It ends with a new CURSOR.
STEP, FIRST, LAST, ROWS, ROW_SIZE, LOOP, FLAGS, IS_MAP, OPERANDS, CURSOR, LENGTH, PLACES = range(12)
# An operand's place: a SLOT of the launch, and the bytes from there.
SLOT, OFFSET, PER_THREAD, PER_BLOCK, PLACE_FIELDS = range(5)


class MapCode(NamedTuple):
    """All that shapes the source of an elementwise loop."""

    graph: Graph
    strides: Strides
    short_rows: RowLayout | None = None
    records: Records = ()

    @property
    def steps(self) -> int:
        return self.graph.steps


class FoldCode(NamedTuple):
    """The same for a loop of reductions."""

    exact: Reduction
    speculative: Reduction
    strides: Strides
    slots: int
    nest: Callable[..., ReductionSource]
    lanes: int
    prefetched: tuple[int, ...]  # slots
    steps: int
    runs_once: bool = False  # its launch cannot be attempted first, and so the loop tries by itself

    @property
    def graph(self) -> Graph:
        return self.exact.step


Code = MapCode | FoldCode


@inlined
def enter(plan: int, turn: int, thread: int, block: int, cursor: int) -> tuple[int, int, int]:
    """A loop's descriptor for a block, and the range that it has there. `cursor` is set to it."""
    own = turn + 8 * (PLACES + PLACE_FIELDS * field(turn, OPERANDS))
    for at in (STRIDED_COPY, TRANSPOSE):
        put(own, at, field(plan, at))
    for slot in range(field(turn, OPERANDS)):
        place = turn + 8 * (PLACES + PLACE_FIELDS * slot)
        base = field(plan, SLOTS + 2 * field(place, SLOT))
        if field(place, SLOT) == SCRATCH:
            base = (base + CACHE_LINE - 1) & -CACHE_LINE
            base += thread * field(place, PER_THREAD) + block * field(place, PER_BLOCK)
        put(own, SLOTS + 2 * slot, base + field(place, OFFSET))
    first = max(0, block * field(turn, STEP) + field(turn, FIRST))
    last = min(field(turn, ROWS), (block + 1) * field(turn, STEP) + field(turn, LAST))
    size, at = field(turn, ROW_SIZE), field(turn, CURSOR)
    copy_bytes(cursor, turn + 8 * at, 8 * (field(turn, LENGTH) - at))
    tiles.seek(cursor, first * size, last * size)
    return own, first * size, last * size


def block_nest() -> Nest:
    return in_runs(Nest.over("block", "blocks"), "block")


def _define(out: Writer, name: str, code: Code, only_attempts: bool) -> list[str]:
    """The names of a loop's functions. Each takes over where the one before does not hold."""
    if isinstance(code, MapCode):
        if code.short_rows:
            ShortRowSource(out, name, code.graph, code.short_rows, only_attempts).define()
        else:
            StageSource(out, name, code.graph, code.strides, only_attempts, code.records).define()
        return [name]
    element, paths = Element(code.graph, out), {name: Path.ATTEMPT}
    if any(kernel.host_only for kernel in element.kernels.values()):  # it must not run twice
        paths = {name: Path.SLOW}
    elif not only_attempts:
        paths = {name: Path.FAST} | ({f"{name}_slow": Path.SLOW} if element.has_slow_path else {})
        if code.runs_once and can_be_attempted(code.graph):  # the rules take three times as long
            paths = {f"{name}_hopeful": Path.HOPEFUL} | paths
    for each, path in paths.items():
        reduction = code.speculative if path is Path.ATTEMPT else code.exact
        layout = code.strides, code.slots, code.lanes, code.prefetched
        code.nest(out, each, reduction, *layout, path).define()
    return list(paths)


@lru_cache(1024)
def source_of(codes: tuple[Code, ...], only_attempts: bool) -> str:
    """Each loop's number is its place in `codes`. `work` is the same for any."""
    out = Writer()
    out.name(scheduler.next_run)
    loops = [_define(out, f"loop{at}", code, only_attempts) for at, code in enumerate(codes)]
    with out.function(apart, f"run_loop(number, {LOOP_OPERANDS})"):
        for number, names in enumerate(loops):
            with out.block(f"if number == {number}:"):
                out.line("return " + " or ".join(f"{name}({LOOP_OPERANDS})" for name in names))
        out.line("return True")

    def word(record: str, at: int) -> str:
        return out.call(field, record, at)

    with out.block(HEADER):
        addresses = (out.call(memory.address_of, x) for x in ("descriptor", "errors"))
        out.line(f"plan, report = {', '.join(addresses)}")
        out.line(f"tail = plan + 8 * (len(descriptor) - {FIELDS})")
        out.line(f"blocks, share = {word('tail', BLOCKS)}, {word('plan', SHARE)}")
        out.line(f"size = {word('tail', TABLE_BYTES)}")
        out.line(f"table = {out.call(machine.stack_bytes, 'size')}")
        out.line(out.call(memory.copy_bytes, "table", f"plan + 8 * {word('tail', TABLE)}", "size"))
        out.line(f"cursor = {out.call(machine.stack_bytes, word('tail', CURSOR_BYTES))}")
        with out.loops(block_nest().without("item")):
            out.line("own = table")
            has_failed = out.call(memory.load, "report", FAILED, "np.bool_")
            with out.block(f"while own < table + size and not {has_failed}:"):
                entered = out.call(enter, "plan", "own", "item", "block", "cursor")
                out.line(f"fields, first, last = {entered}")
                flags = f"report + {word('own', FLAGS)}"
                run = f"run_loop({word('own', LOOP)}, fields, cursor, {flags}, first, last)"
                out.line("holds = 1")
                with out.block(f"if {word('own', IS_MAP)}:"):
                    next_piece = out.call(tiles.next_piece, "fields", "cursor")
                    with out.block(f"while holds and {next_piece}:"):
                        out.line(f"holds = np.int64({run})")
                with out.block("elif first < last:"):
                    out.line(f"holds = np.int64({run})")
                out.line(out.call(machine.merge_errors, "report", FAILED, "np.uint8(not holds)"))
                out.line(f"own += 8 * {word('own', LENGTH)}")
        out.line(out.call(memory.fence))
    return out.text()

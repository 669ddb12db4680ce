"""The gufunc of a group of stages: each thread takes a block through their loops in turn.

The launch's descriptor has a slot for each buffer. After its error flags comes a table with a turn
for each loop: its rows in a block, where its operands lie, and its own descriptor. Each thread
copies the table, and puts the operands' addresses into that copy for each block.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from opskit.backends import memory
from opskit.backends.cpu import machine, scheduler
from opskit.backends.cpu.codegen import Path, StageSource, in_runs
from opskit.backends.cpu.reduction_codegen import ReductionSource
from opskit.backends.cpu.scheduler import put
from opskit.backends.cpu.simd import keep_apart
from opskit.backends.memory import CACHE_LINE, field
from opskit.ir.graph import Graph
from opskit.ir.loops import Nest
from opskit.ir.reduction import Reduction
from opskit.ir.source import HEADER, Element, Writer
from opskit.kernels.primitives import out_of_line
from opskit.runtime.descriptor_fields import SHARE, SLOTS, STRIDED_COPY

SCRATCH = 0  # the slot of the windows, seams and partial results
TABLE_BYTES, BLOCKS, FIELDS = range(3)  # which follow the slots
# A turn. In block b it runs the rows from `b * STEP + FIRST` to `(b + 1) * STEP + LAST`, as far as
# it has ROWS, and each row is ROW_SIZE of its elements or units. LENGTH counts its fields.
STEP, FIRST, LAST, ROWS, ROW_SIZE, OPERANDS, LENGTH, PLACES = range(8)
# An operand's place: a SLOT of the launch, and the bytes from there.
SLOT, OFFSET, PER_THREAD, PER_BLOCK, PLACE_FIELDS = range(5)


class MapCode(NamedTuple):
    """All that shapes the source of an elementwise loop."""

    graph: Graph
    steady: tuple[int, ...]

    @property
    def steps(self) -> int:
        return self.graph.steps


class FoldCode(NamedTuple):
    """The same for a loop of reductions."""

    exact: Reduction
    speculative: Reduction
    steady: tuple[int, ...]
    slots: int
    nest: Callable[..., ReductionSource]
    lanes: int
    steps: int

    @property
    def graph(self) -> Graph:
        return self.exact.step


Code = MapCode | FoldCode


@out_of_line
def enter(plan: int, turn: int, thread: int, block: int) -> tuple[int, int, int, int]:
    """A loop's descriptor for a block, the range that it has there, and the next turn."""
    keep_apart()
    own = turn + 8 * (PLACES + PLACE_FIELDS * field(turn, OPERANDS))
    put(own, STRIDED_COPY, field(plan, STRIDED_COPY))
    for slot in range(field(turn, OPERANDS)):
        place = turn + 8 * (PLACES + PLACE_FIELDS * slot)
        base = field(plan, SLOTS + 2 * field(place, SLOT))
        if field(place, SLOT) == SCRATCH:
            base = (base + CACHE_LINE - 1) & -CACHE_LINE
            base += thread * field(place, PER_THREAD) + block * field(place, PER_BLOCK)
        put(own, SLOTS + 2 * slot, base + field(place, OFFSET))
    first = max(0, block * field(turn, STEP) + field(turn, FIRST))
    last = min(field(turn, ROWS), (block + 1) * field(turn, STEP) + field(turn, LAST))
    size = field(turn, ROW_SIZE)
    return own, first * size, last * size, turn + 8 * field(turn, LENGTH)


def block_nest() -> Nest:
    return in_runs(Nest.over("block", "blocks"), "block")


def _define(out: Writer, name: str, code: Code, only_attempts: bool) -> list[str]:
    """The names of a loop's functions. Each takes over where the one before does not hold."""
    if isinstance(code, MapCode):
        StageSource(out, name, *code, only_attempts).define()
        return [name]
    element, paths = Element(code.graph, out), {name: Path.ATTEMPT}
    if any(kernel.host_only for kernel in element.kernels.values()):  # it must not run twice
        paths = {name: Path.SLOW}
    elif not only_attempts:
        paths = {name: Path.FAST} | ({f"{name}_slow": Path.SLOW} if element.has_slow_path else {})
    for each, path in paths.items():
        reduction = code.speculative if path is Path.ATTEMPT else code.exact
        code.nest(out, each, reduction, code.steady, code.slots, code.lanes, path).define()
    return list(paths)


def flag_fields(codes: tuple[Code, ...]) -> int:
    """That the loops' error flags and one more take up."""
    return sum(code.steps for code in codes) // 8 + 1


@lru_cache(1024)
def source_of(codes: tuple[Code, ...], only_attempts: bool) -> str:
    """A flag after those of all the loops' steps says that an attempt has failed."""
    out, failed = Writer(), sum(code.steps for code in codes)
    out.name(scheduler.next_run)
    names = {
        code: _define(out, f"loop{number}", code, only_attempts)
        for number, code in enumerate(dict.fromkeys(codes))
    }

    def word(at: int) -> str:
        return out.call(field, "tail", at)

    with out.block(HEADER):
        addresses = (out.call(memory.address_of, x) for x in ("descriptor", "errors"))
        out.line(f"plan, report = {', '.join(addresses)}")
        out.line(f"tail = plan + 8 * (len(descriptor) - {FIELDS})")
        out.line(f"blocks, share = {word(BLOCKS)}, field(plan, {SHARE})")
        out.line(f"table = {out.call(machine.stack_bytes, word(TABLE_BYTES))}")
        table = f"report + {8 * flag_fields(codes)}"
        out.line(out.call(memory.copy_bytes, "table", table, word(TABLE_BYTES)))
        with out.loops(block_nest().without("item")):
            has_failed = out.call(memory.load, "report", failed, "np.bool_")
            out.line(f"following, holds = table, not {has_failed}")
            at = 0
            for code in codes:
                entered = out.call(enter, "plan", "following", "item", "block")
                out.line(f"own, first, last, following = {entered}")
                with out.block("if holds and first < last:"):
                    calls = (f"{name}(own, first, last, report + {at})" for name in names[code])
                    out.line(f"holds = {' or '.join(calls)}")
                at += code.steps
            out.line(out.call(machine.merge_errors, "report", failed, "np.uint8(not holds)"))
        out.line(out.call(memory.fence))
    return out.text()

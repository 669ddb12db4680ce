"""Runs a body's loops in SIMD code on the CPU, by taking a group of elements through them in step.

Each variable is an array with a lane for each element, and each stretch of code between the ends of
loops is a pass over the lanes. Once the lanes that have left a loop have idled for long enough, the
others are packed to the front. The passes are attempts: a lane that meets anything unusual drops
out, and its element takes the slow path afterwards.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby

from opskit.backends import memory
from opskit.backends.cpu.simd import widen
from opskit.ir.builder import INT64
from opskit.ir.source import type_name
from opskit.jit.codegen import END, BodyWriter
from opskit.jit.program import Block, Region, Scalar, blocks_of
from opskit.kernels.primitives import Number, inlined, out_of_line, select

LANES = 256
PLANE = 8 * LANES + memory.CACHE_LINE  # bytes; the line spreads the planes over the cache's sets
MULTIPLE = 16  # of the lanes in a pass, which then has no scalar tail
PATIENCE = 4  # the idle turns for each lane that cost about as much as packing
STRAGGLERS = 3  # so few lanes finish their loop sooner one by one
DROPPED = -2


@inlined
def swap(plane: int, i: int, j: int, kind: Number) -> None:
    first, second = memory.load(plane, i, kind), memory.load(plane, j, kind)
    memory.store(plane, i, second)
    memory.store(plane, j, first)


def _padded(count: str) -> str:
    return f"({count} + {MULTIPLE - 1}) & -{MULTIPLE}"


def _stretches(region: Region) -> Iterator[Region]:
    """The blocks of each pass."""
    for is_block, items in groupby(region, lambda item: isinstance(item, Block)):
        if is_block:
            yield list(items)
        else:
            yield from (x for loop in items if isinstance(loop, list) for x in _stretches(loop))


class LockstepWriter:
    def __init__(self, body: BodyWriter) -> None:
        self._body, self._out, names = body, body.out, body.names
        uses = Counter(x for part in _stretches(body.region) for x in self._used(part))
        uses.update([*body.operands, *body.results])
        # Any other is set and used within one pass.
        self._kept = [x for x in names if uses[x] > 1]
        dtypes = {"at": INT64, "element": INT64}
        dtypes |= {name: dtype for x in self._kept for name, dtype in body.parts(x).items()}
        self._planes = {name: (k, type_name(dtypes[name])) for k, name in enumerate(dtypes)}

    def _used(self, part: Region) -> list[Scalar]:
        used = {x for block, _ in blocks_of(part) for x in (*block.reads, *block.writes)}
        return [x for x in self._body.names if x in used]

    def _variables(self, scalars: Iterable[Scalar]) -> list[str]:
        return [name for x in scalars if x in self._kept for name in self._body.parts(x)]

    def _load(self, *names: str) -> None:
        for name in names:
            slot, kind = self._planes[name]
            value = self._out.call(memory.load_output, f"{name}_lanes", "i", kind, slot)
            self._out.line(f"{name} = {value}")

    def _store(self, *names: str) -> None:
        for name in names:
            slot, _ = self._planes[name]
            self._out.line(self._out.call(memory.store_output, f"{name}_lanes", "i", name, slot))

    def function(self) -> None:
        """As `Kernel.lockstep`."""
        body, out = self._body, self._out
        places = ", ".join(f"{body.names[x]}_at" for x in (*body.operands, *body.results))
        with out.function(out_of_line, f"lockstep(count, needed_at, {places}, flags_at)"):
            out.line(out.call(widen))
            for name in self._planes:
                out.line(f"{name}_lanes = {out.call(memory.scratch, PLANE)}")
            with out.block(f"for first in range(0, count, {LANES}):"):
                out.line(f"size = min({LANES}, count - first)")
                out.line(f"width0 = {_padded('size')}")
                with out.block("for i in range(size):"):
                    self._enter()
                with out.block("for i in range(size, width0):"):
                    out.line(f"at, element = {END}, -1")
                    self._store("at", "element")
                self._region(body.region, 0, END)
                with out.block("for i in range(width0):"):
                    self._load("at", "element")
                    with out.block("if element >= 0:"):
                        self._leave()

    def _given(self, x: Scalar) -> str:
        place = f"{self._body.names[x]}_at"
        return self._out.call(memory.load_input, place, "element", type_name(x.dtype))

    def _enter(self) -> None:
        body, out = self._body, self._out
        out.line("element = first + i")
        is_needed = out.call(memory.load_input, "needed_at", "element", "np.bool_")
        out.line(f"at = {out.call(select, is_needed, 0, END)}")
        for x in self._kept:
            body.write(x, self._given(x)) if x in body.operands else body.clear(x)
        self._store(*self._planes)

    def _leave(self) -> None:
        body, out = self._body, self._out
        self._load(*self._variables(body.results))
        names = ", ".join(f"result{k}" for k in range(len(body.results)))
        out.line(f"{names}, flags = {', '.join(map(body.read, body.results))}, np.uint8(0)")
        with out.block(f"if at == {DROPPED}:"):
            operands = ", ".join(map(self._given, body.operands))
            out.line(f"{names}, flags, _ = slow_path({operands}, True, False)")
        for k, x in enumerate(body.results):
            out.line(out.call(memory.store, f"{body.names[x]}_at", "element", f"result{k}"))
        out.line(out.call(memory.store, "flags_at", "element", "flags"))

    def _region(self, region: Region, depth: int, header: int) -> None:
        """Leaves in `active` how many lanes go back to `header`."""
        stretch: Region = []
        for item in region:
            if isinstance(item, Block):
                stretch.append(item)
            else:
                self._pass(stretch, depth, self._body.header_of(item))
                self._loop(item, depth + 1)
                stretch = []
        self._pass(stretch, depth, header)

    def _pass(self, part: Region, depth: int, header: int) -> None:
        body, out, used = self._body, self._out, self._used(part)
        written = {x for block, _ in blocks_of(part) for x in block.writes}
        out.line("active = 0")
        with out.block(f"for i in range(width{depth}):"):
            self._load("at", *self._variables(used))
            for x in (x for x in used if x not in self._kept):
                body.clear(x)
            out.line("clean = precondition = True")
            body.statements(part, "attempt")
            out.line(f"at = {out.call(select, 'clean & precondition', 'at', DROPPED)}")
            self._store("at", *self._variables(x for x in used if x in written))
            out.line(f"active += at == {header}")

    def _loop(self, loop: Region, depth: int) -> None:
        out, header, width, idle = (
            self._out,
            self._body.header_of(loop),
            f"width{depth}",
            f"idle{depth}",
        )
        out.line(f"{width}, {idle} = width{depth - 1}, 0")
        with out.block(f"while active > {STRAGGLERS}:"):
            out.line(f"{idle} += {width} - active")
            with out.block(f"if {idle} > {PATIENCE} * {width} and {_padded('active')} < {width}:"):
                self._pack(width, header)
                out.line(f"{width}, {idle} = {_padded('active')}, 0")
            self._region(loop, depth, header)
        with out.block("if active:"):
            self._pass([loop], depth, header)

    def _pack(self, width: str, header: int) -> None:
        out = self._out
        out.line("j = 0")
        with out.block(f"for i in range({width}):"):
            self._load("at")
            with out.block(f"if at == {header}:"):
                for name, (_, kind) in self._planes.items():
                    out.line(out.call(swap, f"{name}_lanes", "i", "j", kind))
                out.line("j += 1")

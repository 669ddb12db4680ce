"""Accumulations on the CPU. Each chain goes in order, and threads share the chains.

Where chains lie side by side, a strip of them advances in SIMD. Otherwise a few advance together
in registers, since each step must wait for the one before.
"""

from functools import lru_cache

from opskit.backends import memory
from opskit.backends.cpu import machine, simd
from opskit.backends.cpu.elementwise import OnCpu
from opskit.backends.cpu.launcher import Launcher
from opskit.backends.cpu.routine import for_each_unit, unit_nest
from opskit.internals.lazy import cached_property
from opskit.ir.accumulation import ARRAY, OUT, RUNNING, Accumulation
from opskit.ir.loops import divide_up
from opskit.ir.source import Element, Writer, name_of, type_name
from opskit.kernels.primitives import isfinite
from opskit.runtime import accumulation as fields
from opskit.runtime.accumulation import AccumulationPlan
from opskit.runtime.descriptor_fields import SLOTS, SPAN
from opskit.runtime.elementwise import Description, Operands

TOGETHER = 4  # chains in registers
STRIP_BYTES = 16 * 1024  # of running values, which stay in the first-level cache
STRIP_MULTIPLE = 64  # elements, so that two threads seldom share a cache line


def note_errors_in_order(element: Element, result: str) -> None:
    """But for underflow, a sum or product of floats flags nothing while it is finite."""
    graph, out = element.graph, element.out
    if element.checked and graph.stores[0][1].dtype.char in "fd" and not graph.underflow:
        with out.block(f"if not {out.call(isfinite, result)}:"):
            element.note_errors("found")
            out.line(out.call(simd.keep_scalar))  # which keeps this a branch
    else:
        element.note_errors("found")


class AccumulationSource:
    """The gufunc. A unit of work is `together` chains, or if that is 0, a strip."""

    def __init__(self, accumulation: Accumulation, together: int) -> None:
        self.graph, self.out, self.together = accumulation.step, Writer(), together
        self.element, self.dtype = Element(self.graph, self.out), accumulation.start.dtype
        self.result = name_of(self.graph.stores[0][1])

    def text(self) -> str:
        out, kind = self.out, type_name(self.dtype)
        with for_each_unit(out):
            out.line(f"shape = plan + 8 * (len(descriptor) - {fields.FIELDS})")
            out.line(f"source, target = field(plan, {SLOTS}), field(plan, {SLOTS + 2 * OUT})")
            for name in ("chains", "length", "inner", "strip"):
                out.line(f"{name} = field(shape, {getattr(fields, name.upper())})")
            out.line(f"start = {out.call(memory.load, f'shape + {8 * fields.START}', 0, kind)}")
            out.line("found0 = np.uint8(0)")
            self.element.invariants(lambda slot, kind: "")  # constants alone
            self._chains() if self.together else self._strip()
            report = out.call(memory.address_of, "errors")
            out.line(out.call(machine.merge_errors, report, 0, "found0"))
        return out.text()

    def _step(self, running: str, element: str) -> None:
        inputs = {RUNNING: running, ARRAY: element}
        self.element.compute(lambda slot, _: inputs[slot], "", slow_path=True)

    def _element(self, at: str) -> str:
        return self.out.call(memory.load_input, "source", at, type_name(self.graph.loads[ARRAY]))

    def _strip(self) -> None:
        out = self.out
        out.line("outer, column = divmod(unit, (inner + strip - 1) // strip)")
        out.line("width = min(strip, inner - column * strip)")
        out.line(f"running = {out.call(memory.scratch, STRIP_BYTES)}")
        with out.block("for i in range(width):"):
            out.line(out.call(memory.store, "running", "i", "start"))
        with out.block("for row in range(length):"):
            out.line("at = (outer * length + row) * inner + column * strip")
            with out.block("for i in range(width):"):
                running = out.call(memory.load, "running", "i", type_name(self.dtype))
                self._step(running, self._element("at + i"))
                self.element.note_errors("found")
                out.line(out.call(memory.store_output, "running", "i", self.result, RUNNING))
                out.line(out.call(memory.store_output, "target", "at + i", self.result, OUT))

    def _chains(self) -> None:
        out, chains = self.out, range(self.together)
        for k in chains:  # a short last unit computes its last chain more than once
            out.line(
                f"outer, column = divmod(min({self.together} * unit + {k}, chains - 1), inner)"
            )
            out.line(f"at{k}, running{k} = outer * length * inner + column, start")
        with out.block("for row in range(length):"):
            for k in chains:
                out.line(f"element{k} = {self._element(f'at{k} + row * inner')}")
            for k in chains:
                self._step(f"running{k}", f"element{k}")
                note_errors_in_order(self.element, self.result)
                out.line(f"running{k} = {self.result}")
            for k in chains:
                out.line(out.call(memory.store, "target", f"at{k} + row * inner", f"running{k}"))


@lru_cache(1024)
def source_of(accumulation: Accumulation, together: int) -> str:
    return AccumulationSource(accumulation, together).text()


class CpuAccumulationPlan(OnCpu, AccumulationPlan):
    @property
    def _together(self) -> int:
        return 0 if self.inner > TOGETHER else 1 if self.chains == 1 else TOGETHER

    def describe(self) -> Description:
        return self._describe(unit_nest(), source_of(self.accumulation, self._together))

    @cached_property
    def _launch(self) -> tuple[Launcher, int]:
        """With the number of its units."""
        outer, threads, strip = self.chains // self.inner, self.threads, 0
        if self._together:
            units = divide_up(self.chains, self._together)
        else:
            strips = divide_up(self.inner * self.accumulation.start.dtype.itemsize, STRIP_BYTES)
            strips = divide_up(strips, threads) * threads if outer < threads else strips
            strip = STRIP_MULTIPLE * divide_up(self.inner, STRIP_MULTIPLE * strips)
            units = outer * divide_up(self.inner, strip)
        self.descriptor.fields[SPAN] = 1
        source = source_of(self.accumulation, self._together)
        gufunc = self.gufunc(source, len(self.descriptor.fields) + fields.FIELDS, 1, units)
        return Launcher(gufunc, self.descriptor, self.fields(strip)), units

    def run(self, operands: Operands) -> bytes:
        launcher, units = self._launch
        return launcher.launch(launcher.with_size(units), operands)

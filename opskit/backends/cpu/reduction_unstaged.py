"""Merges eight rows of a short formula's terms as it computes them, so that none is stored.

It has no error rules. It only says whether all was finite, and if not, the rows are staged.
"""

from functools import lru_cache

from opskit.backends import memory
from opskit.backends.cpu import reduction_tree as tree
from opskit.backends.cpu import tiles
from opskit.backends.cpu.finiteness import write_finiteness_check
from opskit.backends.cpu.reduction_codegen import loop_over_width
from opskit.ir.graph import Apply, Constant, Index, Load, Scalar
from opskit.ir.reduction import Reduction
from opskit.ir.source import Element, Writer, name_of, typed
from opskit.kernels.primitives import inlined, select
from opskit.runtime.descriptor_fields import ORIGIN, SLOTS

MOST_KERNELS, MOST_STREAMS = 16, 3  # each is there eight times, and a stream takes a register
MOST_COST = 4  # of NumPy's ns for a term
ROWS = range(tree.FAN)


def is_short(reduction: Reduction, steady: frozenset[int]) -> bool:
    """Whether the terms wait for memory rather than for the processor."""
    graph = reduction.terms
    kernels = Element(graph, Writer()).kernels.values()
    return (
        all(type(node) in (Apply, Constant, Index, Load, Scalar) for node in graph.nodes)
        and not (graph.underflow or any(x.ulp or x.tries or x.returns_flags for x in kernels))
        and len(reduction.parts) == 1
        and sum(x.cost or 0 for x in kernels) <= MOST_COST
        and len(kernels) <= MOST_KERNELS
        and len(graph.loads.keys() - steady) <= MOST_STREAMS
    )


def _define_merge(out: Writer, reduction: Reduction) -> None:
    element = Element(reduction.merge_eight.graph, out)
    with out.function(inlined, f"merge({', '.join(f'term{k}' for k in ROWS)})"):
        out.line("clean = True")
        element.compute(lambda slot, _: f"term{slot}", "", slow_path=True)
        write_finiteness_check(element)
        out.line(f"return {name_of(element.graph.stores[0][1])}, clean")


def _fetch_rows(out: Writer, reduction: Reduction, steady: frozenset[int]) -> None:
    for k in ROWS:
        out.line(f"start{k} = {out.call(tree.element_of, 'table', k, 'y * down')}")
    for slot, dtype in reduction.terms.loads.items():
        for k in ROWS[:1] if slot in steady else ROWS:
            buffer = out.call(memory.scratch, reduction.row * dtype.itemsize)
            where = "plan", slot, dtype.itemsize, f"start{k}", "width", buffer
            out.line(f"in{slot}_{k} = {out.call(tiles.fetch, *where)}")


@lru_cache(1024)
def unstaged_source(reduction: Reduction, steady: frozenset[int]) -> str:
    """The `steady` slots are the same in all eight rows."""
    out, graph = Writer(), reduction.terms
    element, ((slot, term),), (part,) = Element(graph, out), graph.stores, reduction.parts

    def scalar(slot: int, kind: str) -> str:
        return out.call(memory.load, out.call(memory.field, "plan", SLOTS + 2 * slot), 0, kind)

    def compute(k: int) -> None:
        def read(slot: int, kind: str) -> str:
            return out.call(memory.load_input, f"in{slot}_{k * (slot not in steady)}", "i", kind)

        element.compute(read, f"origin + start{k} + i", slow_path=False)
        write_finiteness_check(element)
        out.line(f"term{k} = {out.call(select, f'is_there{k}', name_of(term), typed(*part))}")

    def prefetch() -> None:
        out.line("later = element_of(table, k, y * down + ahead)")
        for stream in sorted(graph.loads.keys() - steady):
            where = "plan", stream, graph.loads[stream].itemsize, "later", "width"
            out.line(out.call(tree.prefetch_tile, *where))

    _define_merge(out, reduction)
    with out.block("def work(plan, table, to, to_down, height, down, width, ahead):"):
        element.invariants(scalar)
        out.line(
            f"origin, clean, precondition = {out.call(memory.field, 'plan', ORIGIN)}, True, True"
        )
        for k in ROWS:
            out.line(f"is_there{k} = field(table, {tree.MOVING + k}) != 0")
        with out.block("for y in range(height):"):
            _fetch_rows(out, reduction, steady)
            with loop_over_width(out, prefetch):
                for k in ROWS:
                    compute(k)
                out.line(f"merged, was_finite = merge({', '.join(f'term{k}' for k in ROWS)})")
                out.line("clean &= was_finite")
                out.line(out.call(memory.store_output, "to", "i", "merged", slot))
            out.line("to += to_down")
        out.line("return clean & precondition")
    return out.text()

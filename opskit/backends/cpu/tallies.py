"""Gathers a loop's conditions and error flags in SIMD lanes as wide as its elements.

LLVM would gather them in narrower ones. With AVX2, packing each mask takes up to five instructions.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from opskit.internals.numba_internals import ir
from opskit.ir.graph import Graph
from opskit.ir.reduction import POSITION
from opskit.ir.source import Writer
from opskit.kernels.primitives import Emitter, Number, primitive


@primitive(lambda x: x(x))
def opaque(e: Emitter, x: Number) -> Number:
    """An integer whose value and use LLVM cannot see, so that it keeps its width."""
    return e.builder.asm(ir.FunctionType(x.type, [x.type]), "", "=r,0", [x], side_effect=False)


def lane_bytes(graph: Graph) -> int:
    """At least two, which can count a piece's elements."""
    dtypes = [x for slot, x in graph.loads.items() if slot != POSITION]
    dtypes += graph.outputs.values()
    return max([2, *(x.itemsize // (1 + (x.kind == "c")) for x in dtypes)])


def lane_type(graph: Graph) -> str:
    return f"np.int{8 * lane_bytes(graph)}"


@contextmanager
def tallying_loop(
    out: Writer,
    each: AbstractContextManager[None],
    graph: Graph,
    conditions: Sequence[str],
    flags: Sequence[str],
) -> Iterator[None]:
    """The loop `each`, whose body may clear the `conditions` and add to the `flags`.

    After it, a condition is true if it was so for every element.
    """
    lane = lane_type(graph)
    for name in (*conditions, *flags):
        out.line(f"{name}_tally = {out.call(opaque, f'{lane}(0)')}")
    with each:
        for name in (*conditions, *flags):
            out.line(f"{name} = {'True' if name in conditions else 'np.uint8(0)'}")
        yield
        for name in conditions:
            out.line(f"{name}_tally = {lane}({name}_tally + {lane}(not {name}))")
        for name in flags:
            out.line(f"{name}_tally = {lane}({name}_tally | {lane}({name}))")
    for name in (*conditions, *flags):
        tally = out.call(opaque, f"{name}_tally")
        out.line(f"{name} = {tally} == 0" if name in conditions else f"{name} = np.uint8({tally})")

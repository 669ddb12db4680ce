"""Computes ahead, for a whole tile, each user's operator that takes its elements in step."""

from collections.abc import Callable
from dataclasses import replace

from opskit.backends import memory
from opskit.ir.graph import Apply
from opskit.ir.source import Element, name_of, type_name


def write_locksteps(
    element: Element, tile: int, read: Callable[[int, str], str], index: str
) -> None:
    graph, out = element.graph, element.out
    for number, kernel in element.kernels.items():
        if kernel.host_only:  # which may draw a random number, so must not be computed twice
            return
        node = graph.nodes[number]
        if not (isinstance(node, Apply) and kernel.lockstep) or (
            graph.underflow and kernel.underflow
        ):
            continue
        given = [name_of(node.mask) if node.mask else "True", *map(name_of, node.operands)]
        sizes = [1, *(x.dtype.itemsize for x in node.operands)]
        sizes += [*(dtype.itemsize for dtype in graph.dtypes[number]), 1]
        buffers = [f"lanes{number}_{k}" for k in range(len(sizes))]
        for name, size in zip(buffers, sizes, strict=True):
            out.line(f"{name} = {out.call(memory.scratch, tile * size)}")
        earlier = Element(replace(graph, nodes=graph.nodes[:number]), out)
        earlier.ready = element.ready
        with out.block("for i in range(count):"):
            earlier.compute(read, index, slow_path=True)
            for name, value in zip(buffers, given, strict=False):
                out.line(out.call(memory.store, name, "i", value))
        out.line(out.call(kernel.lockstep, "count", *buffers))
        kinds = [*map(type_name, graph.dtypes[number]), "np.uint8"]
        *results, element.ready_flags[number] = (
            out.call(memory.load, name, "i", kind)
            for name, kind in zip(buffers[len(given) :], kinds, strict=True)
        )
        element.ready[number] = ", ".join(results)

"""Rejection sampling in SIMD loops.

A loop that ends when its element is accepted would not vectorise. So the first try runs over the
whole tile, the rejected elements are packed together, and the next try runs over those.
"""

from collections.abc import Callable

from opskit.backends import memory
from opskit.backends.cpu.simd import VECTORS, interleave
from opskit.ir.graph import Apply, Constant, Gather, Scalar, Value
from opskit.ir.source import Element, name_of, type_name
from opskit.kernels.primitives import inlined

VECTOR = 8  # a try runs over whole vectors: one element of a scalar tail costs as much as they do
_CELL = 8  # bytes that a buffer has for an element


@inlined
def keep_rejected(count: int, values: int, rejected: int, places: int, results: int) -> int:
    """Store the values, and leave in `rejected` the indices of its flags. Returns how many."""
    kept = 0
    for j in range(count):
        memory.store(results, memory.field(places, j), memory.field(values, j))
        flag = memory.field(rejected, j)
        memory.store(rejected, kept, j)
        kept += flag
    return kept


@inlined
def pack(buffer: int, indices: int, count: int) -> None:
    for j in range(count):
        memory.store(buffer, j, memory.field(buffer, memory.field(indices, j)))


def write_rejections(
    element: Element, tile: int, read: Callable[[int, str], str], index: str
) -> None:
    """Compute ahead, for a tile of `count` elements, each node whose kernel has tries."""
    graph, out = element.graph, element.out
    buffers: list[str] = []

    def buffer(name: str) -> str:
        if name not in buffers:  # the nodes share all but their results
            buffers.append(name)
            out.line(f"{name} = {out.call(memory.scratch, _CELL * (tile + VECTOR))}")
        return name

    for number, node in enumerate(graph.nodes):
        if isinstance(node, Apply) and element.kernels[number].tries:
            varying = [
                x for x in node.operands if not isinstance(graph.nodes[x.node], Scalar | Constant)
            ]
            held = {x: buffer(f"operands{k}") for k, x in enumerate(varying)}
            for name in ("places", "values", "rejected", f"results{number}"):
                buffer(name)
            with out.block("for i in range(count):"):
                element.compute(read, index, slow_path=True, only=_sources(element, varying))
                for value, name in held.items():
                    out.line(out.call(memory.store, name, "i", name_of(value)))
                out.line(out.call(memory.store, "places", "i", "i"))
            _write_tries(element, number, node, held)


def _sources(element: Element, values: list[Value]) -> set[int]:
    needed = {value.node for value in values}
    for number, node in reversed(list(enumerate(element.graph.nodes))):
        if number in needed and isinstance(node, Gather):
            needed.add(node.offset.node)
        elif number in needed and isinstance(node, Apply) and number not in element.ready:
            needed.update(x.node for x in (*node.operands, node.mask) if x)
    return needed


def _write_tries(element: Element, number: int, node: Apply, held: dict[Value, str]) -> None:
    out, kernel, (dtype,) = element.out, element.kernels[number], element.graph.dtypes[number]
    assert all(x.itemsize == _CELL for x in (dtype, *(value.dtype for value in held)))
    operands = [
        out.call(memory.load_input, held[x], "j", type_name(x.dtype)) if x in held else name_of(x)
        for x in node.operands
    ]
    out.line("pending = count")
    with out.block(f"for retry in range({kernel.tries}):"):
        with out.block(f"for j in range((pending + {VECTOR - 1}) & -{VECTOR}):"):
            out.line(f"value, accepted = {out.call(kernel.function, 'retry', *operands)}")
            out.line(out.call(memory.store_output, "values", "j", "value", 0))

            out.line(out.call(memory.store_output, "rejected", "j", "np.int64(not accepted)", 1))
            out.line(out.call(interleave, VECTORS))
        places = "values", "rejected", "places", f"results{number}"
        out.line(f"pending = {out.call(keep_rejected, 'pending', *places)}")
        with out.block("if pending == 0:"):
            out.line("break")
        for name in ("places", *held.values()):
            out.line(out.call(pack, name, "rejected", "pending"))
    element.ready[number] = out.call(memory.load_input, f"results{number}", "i", type_name(dtype))

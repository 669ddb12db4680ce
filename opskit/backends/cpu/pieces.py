"""How long a piece of a graph's loop may be on the CPU, and the buffers that it needs."""

from collections.abc import Container
from functools import lru_cache

import numpy as np

from opskit.backends.cpu import tiles
from opskit.ir.builder import find_kernel
from opskit.ir.graph import Apply, Graph, Lane, Nonzero
from opskit.ir.loops import divide_up
from opskit.ir.source import Element, Writer

FIRST_LEVEL_CACHE = 32 * 1024
MIN_TILE, MAX_TILE = 256, 4096
MAX_PIECE = 2**15  # elements, which a tally or a list of marks counts in 16 bits


def lanes_of(graph: Graph) -> dict[int, Lane]:
    return {number: node for number, node in enumerate(graph.nodes) if isinstance(node, Lane)}


@lru_cache(4096)
def tile_size(graph: Graph) -> int:
    """The most elements of which all operands fit the cache together."""
    if any(find_kernel(x.name, x.loop).is_scalar for x in graph.nodes if isinstance(x, Apply)):
        return MIN_TILE  # its elements may be slow, so threads should share even a few
    dtypes = [*graph.loads.values(), *graph.outputs.values()]
    dtypes += [graph.dtypes[number][0] for number in lanes_of(graph)]
    width = sum(dtype.itemsize for dtype in dtypes) or 1
    fitting = 1 << (FIRST_LEVEL_CACHE // width).bit_length() - 1
    return max(MIN_TILE, min(MAX_TILE, fitting))


def whole_rows(columns: int, tile: int) -> int:
    """The span of as many rows as fit in a tile, or of an even part of one."""
    if columns > tile:
        return divide_up(columns, divide_up(columns, tile)) if columns < 8 * tile else tile
    return tile - tile % columns if columns else tile


@lru_cache(4096)
def computes_ahead(graph: Graph) -> bool:
    """Whether some node takes a loop of its own, over at most a tile."""
    kernels = Element(graph, Writer()).kernels.values()
    has_lists = any(isinstance(node, Lane | Nonzero) for node in graph.nodes)
    return has_lists or any(kernel.tries or kernel.lockstep for kernel in kernels)


@lru_cache(4096)
def longest_piece(graph: Graph) -> int:
    """If every operand is used where it lies. Each new piece upsets the processor's prefetching."""
    element = Element(graph, Writer())
    if graph.store_masks or computes_ahead(graph):
        return tile_size(graph)  # since each of these has buffers of its own
    return MAX_TILE if element.has_slow_path else MAX_PIECE  # one element may slow a whole piece


def buffer_bytes(elements: int, dtype: np.dtype) -> int:
    return elements * dtype.itemsize + tiles.SPARE_BYTES


def arrays_of(graph: Graph, stores: bool) -> dict[str, tuple[int, np.dtype]]:
    """A cursor's, by their variables: the inputs, and any unmasked outputs if it `stores`."""
    masks = dict(graph.store_masks)
    outputs = [x for x in graph.outputs.items() if stores and x[0] not in masks]
    return {f"in{x[0]}": x for x in graph.loads.items()} | {f"out{x[0]}": x for x in outputs}


@lru_cache(4096)
def cursor_for(
    graph: Graph, in_place: Container[int] = (), stores: bool = True, span: int = 0
) -> tiles.Cursor:
    """For pieces of a tile, or of `span` elements. An array that is `in_place` gets no buffer."""
    span = span or tile_size(graph)
    arrays = [
        tiles.Listed(slot, dtype.itemsize, 0 if slot in in_place else buffer_bytes(span, dtype))
        for slot, dtype in arrays_of(graph, stores).values()
    ]
    return tiles.new_cursor(arrays, len(graph.loads))

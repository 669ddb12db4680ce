"""The graph of one ufunc call: its operator between the casts, under the mask."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opskit.frontend.arguments import Dtypes
from opskit.ir.builder import Builder, find_kernel, loop_of
from opskit.ir.decompositions import DECOMPOSITIONS
from opskit.ir.graph import Graph, Value


class Input(NamedTuple):
    dtype: np.dtype
    is_scalar: bool


def _hides_casts(name: str, loop: Dtypes, count: int) -> bool:
    """NumPy's float loops that flag no error, such as `maximum`, clear the flags as they end."""
    return (
        loop[0].kind in "fc" and not find_kernel(name, loop_of(loop[:count], loop[count:])).errors
    )


@lru_cache(4096)
def call_graph(
    name: str,
    loop: Dtypes,
    inputs: tuple[Input, ...],
    outputs: tuple[np.dtype, ...],
    masked: bool,
    underflow: bool,
) -> Graph:
    """The slots are the inputs, the outputs and then the mask."""
    builder, count = Builder(), len(inputs)
    mask = builder.load(count + len(outputs), np.dtype(bool)) if masked else None
    builder.mask = mask if masked and _hides_casts(name, loop, count) else None
    operands = [
        builder.cast((builder.scalar if is_scalar else builder.load)(slot, dtype), loop[slot])
        for slot, (dtype, is_scalar) in enumerate(inputs)
    ]
    # NumPy casts the inputs whatever the mask says, and with them what the outputs held before.
    for slot, dtype in enumerate(outputs, count):
        if masked and not builder.mask and dtype != loop[slot]:
            builder.cast(builder.load(slot, dtype), loop[slot])  # for its error flags alone
    builder.mask = mask
    if name in DECOMPOSITIONS:
        results: Sequence[Value] = [DECOMPOSITIONS[name].build(builder, operands, loop[-1])]
    else:
        results = builder.apply(name, operands, loop[count:])
    for slot, (result, dtype) in enumerate(zip(results, outputs, strict=True), count):
        builder.store(slot, builder.cast(result, dtype), mask)
    return builder.finish(underflow)


def with_outputs(graph: Graph, dtypes: Mapping[int, np.dtype]) -> Graph:
    """A graph is shared by equal dtypes, such as long and long long, or two with other metadata."""
    if all(graph.outputs[slot] is dtype for slot, dtype in dtypes.items()):
        return graph
    stores = ((slot, x._replace(dtype=dtypes.get(slot, x.dtype))) for slot, x in graph.stores)
    return replace(graph, stores=tuple(stores))

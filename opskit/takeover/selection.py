"""Which of NumPy's loops are worth replacing, and the machine code for them."""

from functools import cache
from typing import NamedTuple

import numpy as np

from opskit.compiler.builder import loop_of
from opskit.compiler.graph import Graph
from opskit.compiler.tiled import tile_size
from opskit.frontend import policy
from opskit.frontend.route import Input, call_graph
from opskit.kernels.record import Kernel, catalogue
from opskit.targets import cpu

SPECIAL = ("erf", "erfc", "ndtr", "expit")
# Memory bounds these, but a second core still helps, not least with the faults of fresh pages.
ARITHMETIC = ("add", "subtract", "multiply", "divide", "square", "sqrt")


class Loop(NamedTuple):
    name: str
    codes: str
    inexact: bool
    cost: float
    tile: int
    source: str


def _gains(kernel: Kernel, codes: str) -> bool:
    if set(codes) & set("mM") or not (
        isinstance(getattr(np, kernel.name, None), np.ufunc) or kernel.name in SPECIAL
    ):
        return False
    if kernel.name in ARITHMETIC and codes[0] in "efd":
        return True
    if kernel.name == "nextafter" and codes[0] == "e":  # would change NumPy's step between zeros
        return False
    return kernel.cost is not None and (kernel.ulp is not None or kernel.cost >= 2)


def dense_graph(name: str, codes: str, underflow: bool) -> Graph:
    """The graph of a call whose operands are all arrays of the loop's own dtypes."""
    inputs, outputs = (tuple(map(np.dtype, side)) for side in codes.split("->"))
    arrays = tuple(Input(dtype, False) for dtype in inputs)
    return call_graph(name, inputs + outputs, arrays, outputs, False, underflow)


def _loop(kernel: Kernel, codes: str) -> Loop:
    graph = dense_graph(kernel.name, codes, underflow=True)  # a loop cannot see np.errstate
    stated = (kernel.cost or 0) + ("e" in codes) * policy.HALF_COST
    cost = policy.element_cost(stated, map(np.dtype, codes.replace("->", "")))
    inexact = kernel.ulp is not None
    return Loop(kernel.name, codes, inexact, cost, tile_size(graph), cpu.source_of(graph))


@cache
def chosen_loops() -> list[Loop]:
    every = [pair for kernels in catalogue().values() for pair in kernels.items()]
    return [_loop(kernel, codes) for codes, kernel in every if _gains(kernel, codes)]


def signatures(ufunc: np.ufunc, codes: str) -> set[tuple[int, ...]]:
    """The type numbers of `ufunc`'s loops for `codes`: int64 is both long and long long."""
    found: set[tuple[int, ...]] = set()
    for types in ufunc.types:
        inputs, outputs = ([*map(np.dtype, side)] for side in types.split("->"))
        if not set(types) & set("gGO") and loop_of(inputs, outputs) == codes:
            found.add(tuple(dtype.num for dtype in inputs + outputs))
    return found

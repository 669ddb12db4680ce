"""Which of NumPy's loops are worth replacing, and the machine code for them."""

from functools import cache
from typing import NamedTuple

import numpy as np

from opskit.acceleration.ufunc_loop import ANY_SCALAR, NO_SCALAR, SIMPLE_EXPONENT
from opskit.backends.cpu import elementwise as cpu
from opskit.backends.cpu.codegen import tile_size
from opskit.frontend import policy
from opskit.frontend.call_graph import Input, call_graph
from opskit.ir.builder import loop_of
from opskit.ir.graph import Graph
from opskit.kernels.record import Kernel, catalogue

SPECIAL = ("erf", "erfc", "ndtr", "expit")
# The dtypes in which a kernel gains although its record states no cost, or a low one.
_ALSO_DEAR = dict.fromkeys(["add", "subtract", "multiply", "divide", "square"], "e")
_ALSO_DEAR["sqrt"] = "efd"
# Memory bounds these, and more threads draw more of it. They get no kernel, which would copy each
# tile that it writes in place, and spread a scalar over one, in two to four times NumPy's time.
_CHEAP = """
    add subtract multiply divide square negative absolute maximum minimum clip rint floor ceil
    less less_equal greater greater_equal equal not_equal
    bitwise_and bitwise_or bitwise_xor left_shift right_shift
"""


class Loop(NamedTuple):
    """One without a source is only split among threads."""

    name: str
    codes: str
    inexact: bool = False
    shortcut: int = NO_SCALAR
    cost: float = 0
    tile: int = 0
    source: str = ""


def _gains(kernel: Kernel, codes: str) -> bool:
    if set(codes) & set("mM") or not (
        isinstance(getattr(np, kernel.name, None), np.ufunc) or kernel.name in SPECIAL
    ):
        return False
    if codes[0] in _ALSO_DEAR.get(kernel.name, ""):
        return True
    if kernel.name == "nextafter" and codes[0] == "e":  # would change NumPy's step between zeros
        return False
    return kernel.cost is not None and (kernel.ulp is not None or kernel.cost >= 2)


def dense_graph(name: str, codes: str, underflow: bool) -> Graph:
    """The graph of a call whose operands are all arrays of the loop's own dtypes."""
    inputs, outputs = (tuple(map(np.dtype, side)) for side in codes.split("->"))
    arrays = tuple(Input(dtype, False) for dtype in inputs)
    return call_graph(name, inputs + outputs, arrays, outputs, False, underflow)


def _shortcut(name: str, code: str) -> int:
    if name == "power" and code in "fd":
        return SIMPLE_EXPONENT
    multiplies_and_shifts = name == "floor_divide" and np.dtype(code).kind in "iu"
    return ANY_SCALAR if multiplies_and_shifts else NO_SCALAR


def _loop(kernel: Kernel, codes: str) -> Loop:
    graph = dense_graph(kernel.name, codes, underflow=True)  # a loop cannot see np.errstate
    stated = (kernel.cost or 0) + ("e" in codes) * policy.HALF_COST
    cost = policy.element_cost(stated, map(np.dtype, codes.replace("->", "")))
    inexact, shortcut = kernel.ulp is not None, _shortcut(kernel.name, codes[0])
    return Loop(kernel.name, codes, inexact, shortcut, cost, tile_size(graph), cpu.source_of(graph))


@cache
def chosen_loops() -> list[Loop]:
    """Those that get a kernel."""
    every = [pair for record in catalogue().values() for pair in record.kernels.items()]
    return [_loop(kernel, codes) for codes, kernel in every if _gains(kernel, codes)]


def split_loops() -> list[Loop]:
    return [
        Loop(name, codes)
        for name in _CHEAP.split()
        for codes, kernel in catalogue()[name].kernels.items()
        if set(codes.partition("->")[0]) <= set("iIqQfd") and not _gains(kernel, codes)
    ]


def signatures(ufunc: np.ufunc, codes: str) -> set[tuple[int, ...]]:
    """The type numbers of `ufunc`'s loops for `codes`: int64 is both long and long long."""
    found: set[tuple[int, ...]] = set()
    for types in ufunc.types:
        inputs, outputs = ([*map(np.dtype, side)] for side in types.split("->"))
        if not set(types) & set("gGO") and loop_of(inputs, outputs) == codes:
            found.add(tuple(dtype.num for dtype in inputs + outputs))
    return found

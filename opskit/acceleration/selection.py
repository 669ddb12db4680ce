"""Which of NumPy's loops are worth replacing, and the source of their kernels."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np

from opskit.backends.cpu.codegen import scalar_source
from opskit.backends.cpu.elementwise import source_of
from opskit.frontend import policy
from opskit.frontend.call_graph import Input, call_graph
from opskit.ir.builder import loop_of
from opskit.ir.graph import Graph
from opskit.kernels.record import Kernel, Record, catalogue

LEAST_COST = 2  # NumPy's ns for an element, from which an exact kernel gains
# These are memory-bound, and more threads draw more bandwidth. They get no kernel: it would copy
# each tile that it writes in place, and spread a scalar over one, in 2 to 4 times NumPy's time.
_SPLIT = """
    add subtract multiply divide square negative absolute maximum minimum clip rint floor ceil
    less less_equal greater greater_equal equal not_equal
    bitwise_and bitwise_or bitwise_xor left_shift right_shift
"""


def dense_graph(name: str, codes: str, underflow: bool) -> Graph:
    """The graph of a call whose operands are all arrays of the loop's own dtypes."""
    inputs, outputs = (tuple(map(np.dtype, side)) for side in codes.split("->"))
    arrays = tuple(Input(dtype, False) for dtype in inputs)
    return call_graph(name, inputs + outputs, arrays, outputs, False, underflow)


class Candidate(NamedTuple):
    """A ufunc's loop. Without a kernel, NumPy's own is only split among threads."""

    name: str
    codes: str
    kernel: Kernel | None

    def __str__(self) -> str:
        return f"{self.name} {self.codes}"

    @property
    def inexact(self) -> bool:
        return bool(self.kernel and self.kernel.ulp)

    @property
    def dtypes(self) -> list[np.dtype]:
        return [np.dtype(code) for code in self.codes.replace("->", "")]

    @property
    def cost(self) -> float:
        stated = (self.kernel and self.kernel.cost) or 0
        return policy.element_cost(stated + ("e" in self.codes) * policy.HALF_COST, self.dtypes)

    @property
    def graph(self) -> Graph:
        return dense_graph(self.name, self.codes, underflow=True)  # a loop cannot see np.errstate

    def gufunc_source(self) -> str:
        return source_of(self.graph)

    def scalar_source(self) -> str:
        return scalar_source(self.graph)


def _gains(record: Record, codes: str) -> bool:
    kernel, ufunc = record.kernels[codes], getattr(np, record.name, None)
    if set(codes) & set("mM") or kernel.corrects_numpy:  # which exact=True must not
        return False
    is_costly = kernel.cost is not None and (kernel.ulp is not None or kernel.cost >= LEAST_COST)
    is_public = isinstance(ufunc, np.ufunc) or bool(record.special)
    return is_public and (is_costly or codes[0] in record.accelerated)


def chosen_loops() -> list[Candidate]:
    """Those that get a kernel."""
    return [
        Candidate(name, codes, kernel)
        for name, record in catalogue().items()
        for codes, kernel in record.kernels.items()
        if _gains(record, codes)
    ]


def split_loops() -> list[Candidate]:
    return [
        Candidate(name, codes, None)
        for name in _SPLIT.split()
        for codes in catalogue()[name].kernels
        if set(codes.partition("->")[0]) <= set("iIqQfd") and not _gains(catalogue()[name], codes)
    ]


def signatures(ufunc: np.ufunc, codes: str) -> set[tuple[int, ...]]:
    """The type numbers of `ufunc`'s loops for `codes`: int64 is both long and long long."""
    return _signatures_by_loop(ufunc).get(codes, set())


@cache
def _signatures_by_loop(ufunc: np.ufunc) -> dict[str, set[tuple[int, ...]]]:
    found: dict[str, set[tuple[int, ...]]] = defaultdict(set)
    for types in ufunc.types:
        if not set(types) & set("gGO"):
            inputs, outputs = ([*map(np.dtype, side)] for side in types.split("->"))
            found[loop_of(inputs, outputs)].add(tuple(dtype.num for dtype in inputs + outputs))
    return found

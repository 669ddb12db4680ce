"""NumPy functions that decompose into several kernels, or none. Each adds its nodes to a graph.

`where` and `clip` need no entry here. Each is one kernel, which `Builder.apply` finds by name.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from opskit.ir.builder import Builder
from opskit.ir.graph import Value


class Decomposition(NamedTuple):
    build: Callable[[Builder, Sequence[Value], np.dtype], Value]  # from operands to the result
    # What NumPy calls each step in a warning. They are numbered on from the builder's `step`.
    steps: tuple[str, ...]
    # As in a kernel's record.
    cost: float | None = None
    raw_halves: bool = False
    shortcuts: Mapping[float, str] = {}


def _astype(builder: Builder, operands: Sequence[Value], result: np.dtype) -> Value:
    return builder.cast(operands[0], result)


def _round(
    scale: str, unscale: str, builder: Builder, operands: Sequence[Value], result: np.dtype
) -> Value:
    """The operands are a number and a power of ten for each direction, in that step's dtype."""
    x, first, second = operands
    start, rounded = builder.step, []
    for number, part in enumerate(filter(None, builder.parts(x))):
        builder.step = start + 2 * number
        scaled = builder.cast(builder.call(scale, first.dtype, part, first), second.dtype)
        whole = builder.call("rint", second.dtype, scaled)
        builder.step += 1
        rounded.append(builder.call(unscale, second.dtype, whole, second))
    builder.step = start + 4
    value = builder.call("from_parts", x.dtype, *rounded) if x.dtype.kind == "c" else rounded[0]
    return builder.cast(value, result)


def _rounding(scale: str, unscale: str) -> Decomposition:
    return Decomposition(
        partial(_round, scale, unscale), (scale, unscale) * 2 + ("cast",), cost=0.8
    )


DECOMPOSITIONS = {
    "astype": Decomposition(_astype, ("cast",)),
    "round_to_places": _rounding("multiply", "divide"),
    "round_to_tens": _rounding("divide", "multiply"),
}

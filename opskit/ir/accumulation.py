"""An accumulation as graphs. Along its axis, each term joins the running value in turn."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from opskit.ir.accumulators import Part, neutral
from opskit.ir.builder import Builder
from opskit.ir.graph import Graph, Value

ARRAY, OUT, RUNNING = range(3)  # slots; the last is no operand, but a variable of the kernel


@dataclass(frozen=True, eq=False)
class Accumulation:
    terms: Graph  # stores an element as a term
    step: Graph  # stores the running value that follows an element
    start: Part  # neutral, so that the first term stays as it is


def _term(builder: Builder, given: np.dtype, dtype: np.dtype, for_nan: int | None) -> Value:
    x = builder.load(ARRAY, given)
    if for_nan is not None and given.kind in "fc":
        instead = builder.cast(builder.constant(for_nan, np.dtype("f")), x.dtype)
        x = builder.call("where", x.dtype, builder.call("isnan", np.dtype(bool), x), instead, x)
    return builder.cast(x, dtype)._replace(dtype=dtype)


@lru_cache(1024)
def accumulation_of(
    name: str, given: np.dtype, dtype: np.dtype, for_nan: int | None, underflow: bool
) -> Accumulation:
    """`name`.accumulate in `dtype`, of elements whose NaNs may stand `for_nan`."""
    terms, step = Builder(), Builder()
    terms.store(OUT, _term(terms, given, dtype, for_nan))
    operands = step.load(RUNNING, dtype), _term(step, given, dtype, for_nan)
    step.store(OUT, step.call(name, dtype, *operands))
    start = Part(dtype, neutral(name, dtype))
    return Accumulation(terms.finish(underflow), step.finish(underflow), start)

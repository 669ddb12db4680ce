"""Lays an accumulation over a dense array and a result that lies as it does."""

import math
from array import array

import numpy as np

from opskit.ir.accumulation import ARRAY, OUT, Accumulation
from opskit.runtime.descriptor import Descriptor
from opskit.runtime.elementwise import Description, Operands
from opskit.runtime.options import Options

# The fields that end the descriptor. A chain is the elements along the axis, for one index on each
# of the others.
CHAINS, LENGTH, INNER, STRIP, START = range(5)
FIELDS = START + 2


class AccumulationPlan:
    """`views` are the array and the result, transposed into C order, and `axis` is one of theirs.

    The two may be one array, but must not overlap otherwise. `cost` is as for a `Plan`.
    """

    def __init__(
        self,
        accumulation: Accumulation,
        views: list[np.ndarray],
        axis: int,
        options: Options,
        cost: float,
    ) -> None:
        self.accumulation, self.options, self.cost = accumulation, options, cost
        self.axis, shape = axis, views[ARRAY].shape
        self.size, self.length, self.inner = (
            math.prod(shape),
            shape[axis],
            math.prod(shape[axis + 1 :]),
        )
        self.chains = self.size // self.length
        self.descriptor = Descriptor(accumulation.step, views, {x: views[x] for x in (ARRAY, OUT)})

    def fields(self, strip: int = 0) -> "array[int]":
        start = self.accumulation.start.as_array().tobytes().ljust(16, b"\0")
        return array("q", (self.chains, self.length, self.inner, strip)) + array("q", start)

    def describe(self) -> Description:
        raise NotImplementedError

    def run(self, operands: Operands) -> bytes:
        """Returns the error flags, if there are any."""
        raise NotImplementedError

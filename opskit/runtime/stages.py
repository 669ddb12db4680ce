"""A stage is one graph over strided views of numbered buffers: a pass that any back end can run."""

import math
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opskit.ir.graph import Graph, Value
from opskit.runtime.layouts import Shape


class Role(Enum):
    GIVEN = "exists already"
    RESULT = "is allocated, and outlives the stages"
    ZEROS = "is a result that starts as zeros"
    TEMPORARY = "need only hold what is still to be read"


class Buffer(NamedTuple):
    dtype: np.dtype
    shape: Shape
    strides: Shape
    on_device: bool
    role: Role
    alias: tuple[int, int] | None = None  # a buffer that it overlaps, and its offset from that

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Access(NamedTuple):
    buffer: int
    offset: int = 0
    strides: Shape | None = None  # along the stage's axes; None for a scalar or a gather's table


class Fold(NamedTuple):
    """The reduction that ends a stage. Its initial value is the stage's last operand."""

    name: str
    axes: Shape
    mask: Value | None
    order: tuple[int, ...]  # the axes as the terms would lie in memory, which orders a float sum


@dataclass(frozen=True, eq=False)
class Stage:
    graph: Graph
    shape: Shape
    walk: tuple[int, ...]  # the axes in order of iteration
    accesses: tuple[Access, ...]  # by slot
    cost: float  # NumPy's ns for an element
    fold: Fold | None = None
    copies_back: bool = False  # it only stores temporaries into arrays that earlier stages read

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def touches(self) -> set[int]:
        return {access.buffer for access in self.accesses}

    @cached_property
    def writes(self) -> set[int]:
        return {self.accesses[slot].buffer for slot in self.graph.outputs}

    def shape_of(self, slot: int) -> Shape:
        """Of an operand's view. A reduction's result keeps its axes."""
        reduced = self.fold.axes if self.fold and slot in self.graph.outputs else ()
        return tuple(1 if axis in reduced else n for axis, n in enumerate(self.shape))

    def manner(self, keepdims: bool) -> dict[str, Any]:
        """The keywords of its `ReductionPlan`."""
        assert self.fold
        return {"keepdims": keepdims, "mask": self.fold.mask, "order": list(self.fold.order)}

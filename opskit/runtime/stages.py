"""A stage is one graph over strided views of numbered buffers: a pass that any back end can run."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np

from opskit.internals.lazy import cached_property
from opskit.ir.accumulators import POSITIONS
from opskit.ir.graph import Graph, Value
from opskit.ir.reduction import MAX_SHORT
from opskit.runtime.layouts import Shape


class Role(Enum):
    GIVEN = "exists already"
    RESULT = "is allocated, and outlives the stages"
    ZEROS = "is a result that starts as zeros"
    TEMPORARY = "need only hold what is still to be read"

    __hash__ = object.__hash__  # an Enum's own is written in Python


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

    name: str  # of an operator, or "argmin" or "argmax"
    axes: Shape
    mask: Value | None
    order: tuple[int, ...]  # the axes as the terms would lie in memory, which orders a float sum


@dataclass(eq=False)  # never changed, but a frozen one is slow to make for each new size
class Stage:
    graph: Graph
    shape: Shape
    walk: tuple[int, ...]  # the axes in order of iteration
    accesses: tuple[Access, ...]  # by slot
    cost: float  # NumPy's ns for an element
    fold: Fold | None = None
    copies_back: bool = False  # it only stores temporaries into arrays that earlier stages read
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)

    @cached_property
    def touches(self) -> set[int]:
        return {x.buffer for x in self.accesses}

    @cached_property
    def writes(self) -> set[int]:
        return {self.accesses[slot].buffer for slot in self.graph.outputs}

    @property
    def steps(self) -> int:
        """That have error flags. A reduction's own come last."""
        return self.graph.steps + bool(self.fold)

    @property
    def inputs(self) -> Iterable[int]:
        """The slots that it reads."""
        return self.graph.loads | self.graph.scalars | self.graph.tables

    def shape_of(self, slot: int) -> Shape:
        """Of an operand's view. A reduction's result keeps its axes."""
        reduced = self.fold.axes if self.fold and slot in self.graph.outputs else ()
        return tuple(1 if axis in reduced else n for axis, n in enumerate(self.shape))


def owner_of(buffer: int, buffers: Mapping[int, Buffer]) -> int:
    """The buffer whose memory it lies in."""
    alias = buffers[buffer].alias
    return alias[0] if alias else buffer


Layouts = Sequence[tuple[Shape, np.dtype, Shape]]  # of the buffers that are not given
Measures = tuple[Sequence[int], Layouts]  # with the size of each stage


def measures_of(stages: Sequence[Stage], buffers: Mapping[int, Buffer]) -> Measures:
    """What a plan does not fix. Equal dtypes may yet differ, as in their metadata."""
    made = (x for x in buffers.values() if x.role is not Role.GIVEN)
    return tuple(x.size for x in stages), tuple((x.shape, x.dtype, x.strides) for x in made)


def size_classes(sizes: Iterable[int]) -> tuple[int, ...]:
    """A plan suits stages whose sizes differ from its own by less than a factor of two."""
    return tuple(n.bit_length() for n in sizes)


def structure_of(stages: Sequence[Stage], buffers: Mapping[int, Buffer]) -> list[object]:
    """All that a plan depends on, beside `size_classes`. It omits the long outermost extents."""
    found: list[object] = [(x, b.dtype, b.role, b.alias) for x, b in buffers.items()]
    extents: list[int] = []
    for stage in stages:
        shape, fold = list(stage.shape), stage.fold
        for axis in stage.walk:
            if shape[axis] > 1:
                # Positions are counted over several axes in C order, whatever the walk.
                is_sorted = fold and fold.name in POSITIONS and len(fold.axes) > 1
                is_columns = fold and all(stage.shape[k] == 1 for k in fold.axes)
                if shape[axis] > MAX_SHORT and not (is_sorted or is_columns):
                    extents.append(shape[axis])
                    shape[axis] = -1 - extents.index(shape[axis])
                break
        found += stage.graph, stage.walk, stage.accesses, stage.cost, fold, stage.copies_back
        found.append(tuple(shape))
    return found

"""A loop nest that is to become a stage, or several if it reads a value that lies in pieces."""

import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from itertools import product as combinations
from typing import NamedTuple

from opskit.runtime.stages import Access
from opskit.schedule import index_maps
from opskit.schedule.forms import Axes, is_one
from opskit.schedule.index_maps import IndexMap
from opskit.schedule.nodes import Box
from opskit.schedule.sizes import Int, Shape, hint, product

MAX_PARTS = 27  # as a periodic stencil in three dimensions has
MAX_UNLIKE_PARTS = 9  # each of which is another loop to compile, as at the edges of a `pad`
Cuts = frozenset[tuple[int, Int]]  # each is a loop, and the turn at which another part begins


class Turn(NamedTuple):
    """Loop nests run in this order."""

    phase: int  # the host computes between two phases
    segment: int  # between two cuts of the trace
    lead: int  # less the most nests of its phase and segment that must follow it


@dataclass(eq=False)
class Loops:
    shape: Shape
    walk: Axes
    turn: Turn
    outputs: list[tuple[int, Access]] = field(default_factory=list)  # by the values' positions
    masks: dict[Access, int] = field(default_factory=dict)  # of the outputs that have one
    checked: list[int] = field(default_factory=list)  # computed for their error flags alone
    inlined: set[int] = field(default_factory=set)
    reduces: int | None = None
    stores: bool = False
    counts: bool = False  # a step needs its element's number, as a range or a draw does
    cuts: Cuts = frozenset()
    unrolled: int = 0  # the steps that its short reductions have added
    unrolls: Axes = ()  # its own loops that become a formula for each column
    index: IndexMap = ()  # into its values. A part's has that part's origin.

    def __post_init__(self) -> None:
        self.elements: int = hint(product(self.shape))
        self.index = self.index or index_maps.identity(self.shape)

    def access(self, buffer: int, offset: Int, strides: Shape, index: IndexMap) -> Access:
        offset, *steps = index_maps.combine(offset, strides, index, len(self.shape))
        return Access(buffer, offset, tuple(steps))  # type: ignore[arg-type]

    def columns(self) -> Iterator["Loops"]:
        """A part for each place along the loops that it `unrolls`, or else itself."""
        if not self.unrolls:
            return iter([self])
        ends = [
            range(operator.index(n) + 1) if k in self.unrolls else (0, n)
            for k, n in enumerate(self.shape)
        ]
        return self._boxes(ends)

    def cut(self, cuts: Cuts, index: IndexMap, box: Box, most: int) -> Cuts | None:
        """`cuts`, and those where `index` enters or leaves a box. None if it cannot be cut so."""
        if self.reduces is not None or self.counts:
            return None
        for (origin, *steps), ends in zip(index, box, strict=True):
            moves = [(loop, step) for loop, step in enumerate(steps) if step != 0]
            if not (ends and moves):
                continue
            if len(moves) > 1 or abs(moves[0][1]) != 1:
                return None
            ((loop, step),) = moves
            for at in (end - origin if step > 0 else origin - end + 1 for end in ends):
                if 0 < at < self.shape[loop] and not any(x == (loop, at) for x in cuts):
                    cuts |= {(loop, at)}
        counts = (1 + sum(x == loop for x, _ in cuts) for loop in range(len(self.shape)))
        return cuts if math.prod(counts) <= most else None

    def parts(self) -> Iterator["Loops"]:
        if not self.cuts:
            yield self
            return
        assert not self.counts
        ends = [
            [0, *sorted(at for x, at in self.cuts if x == k), n] for k, n in enumerate(self.shape)
        ]
        yield from self._boxes(ends)

    def _boxes(self, ends: Iterable[Iterable[Int]]) -> Iterator["Loops"]:
        return map(self._part, combinations(*map(pairwise, ends)))

    def _part(self, box: tuple[tuple[Int, Int], ...]) -> "Loops":
        lengths = (stop - start for start, stop in box)
        shape = tuple(n if n > 1 else operator.index(n) for n in lengths)
        within = tuple(
            (start, *(int(k == axis and not is_one(shape[k])) for k in range(len(box))))
            for axis, (start, _) in enumerate(box)
        )
        part = replace(self, shape=shape, index=index_maps.compose(self.index, within, len(box)))
        moved = {
            x: part.access(x.buffer, x.offset, x.strides or (), within) for _, x in self.outputs
        }
        part.outputs = [(position, moved[x]) for position, x in self.outputs]
        part.masks = {moved[x]: position for x, position in self.masks.items()}
        return part

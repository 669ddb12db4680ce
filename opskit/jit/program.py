"""A typed body: nested blocks, each of which is a graph, and the values that pass between them.

A value is a `Scalar`, a tuple of values, or any other object, which is then a constant.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opskit.ir.builder import DOUBLE, HALF, Builder
from opskit.ir.graph import Value

DEEPEST = 40  # Python's parser takes a hundred levels of indentation


class Unsupported(Exception):
    """The translator lacks something that a function uses. Numba may yet compile the function."""

    place: Any = None  # Numba's location of the statement
    function: Any = None


@dataclass(eq=False)
class Scalar:
    """A number that is known only when the kernel runs. A weak one is a Python number."""

    dtype: np.dtype
    is_weak: bool = False
    origin: "tuple[Block, Value] | None" = None  # None for a variable that several blocks assign


@dataclass(eq=False)
class Block:
    """Straight-line code. It ends in a branch, a jump or an exception, and its merges follow it.

    A merge runs if a jump has named it. One that `is_loop` runs for as long as jumps name it.
    """

    parent: "Block | None" = None
    is_loop: bool = False
    is_closed: bool = False  # a loop that has been translated
    builder: Builder = field(default_factory=Builder)
    reads: dict[Scalar, int] = field(default_factory=dict)  # each with its slot
    writes: dict[Scalar, Value] = field(default_factory=dict)
    branch: "tuple[Value, Block, Block] | None" = None
    target: "Block | None" = None
    raises: int = 0  # an error flag
    merges: "list[Block]" = field(default_factory=list)

    def value(self, x: Any, dtype: np.dtype) -> Value:
        """A scalar or a constant number as a node of this block."""
        if type(x) is not Scalar:
            with np.errstate(all="ignore"):
                number = np.asarray(x).astype(dtype)
            constant = self.builder.constant(number.item(), DOUBLE if dtype == HALF else dtype)
            return self.builder.cast(constant, dtype)
        home, value = x.origin or (None, None)
        if home is not self or value is None:
            if home and value:
                home.writes[x] = value
            value = self.builder.load(self.reads.setdefault(x, len(self.reads)), x.dtype)
        return self.builder.cast(value, dtype)

    def scalar(self, value: Value, is_weak: bool = False) -> Scalar:
        return Scalar(value.dtype, is_weak and value.dtype.char in "lqdD", (self, value))

    def fork(self, test: Scalar) -> "tuple[Block, Block]":
        self.branch = self.value(test, np.dtype(bool)), Block(self), Block(self)
        return self.branch[1:]

    def assign(self, variables: Any, values: Any) -> None:
        """Give each variable its value. What else `variables` holds, `values` holds too."""
        if isinstance(variables, tuple):
            for pair in zip(variables, values, strict=True):
                self.assign(*pair)
        elif type(variables) is Scalar and variables is not values:
            self.writes[variables] = self.value(values, variables.dtype)

    def lineage(self) -> "list[Block]":
        """From the outermost block to this one."""
        return [*self.parent.lineage(), self] if self.parent else [self]

    def walk(self) -> "Iterator[Block]":
        yield self
        for block in (*(self.branch[1:] if self.branch else ()), *self.merges):
            yield from block.walk()


def meeting(blocks: Sequence[Block]) -> Block:
    """Where to go on after any of these. A lone block goes on itself, unless it leaves a loop."""
    lineages = zip(*(block.lineage() for block in blocks), strict=False)
    shared = [level[0] for level in lineages if len(set(level)) == 1]
    shared = shared[: next((n for n, x in enumerate(shared) if x.is_closed), None)]
    innermost_loop = max((n for n, x in enumerate(shared) if x.is_loop), default=0)
    parent = shared[: max(DEEPEST, innermost_loop + 1)][-1]
    if parent is blocks[0]:
        return parent
    parent.merges.append(merge := Block(parent))
    for block in blocks:
        block.target = merge
    return merge

"""A typed body: blocks, each of which is a graph, and the values that pass between them.

A value is a `Scalar`, a tuple of values, or any other object, which is then a constant.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opskit.ir.builder import DOUBLE, HALF, Builder
from opskit.ir.graph import Value

# Blocks in order, each of which runs if a jump has named it. A list among them is a loop. It runs
# for as long as jumps name its first block.
Region: TypeAlias = "list[Block | Region]"
DEEPEST = 40  # Python's parser takes a hundred levels of indentation
WEAK = "weak"


class Unsupported(Exception):
    """The translator lacks something that a function uses. Numba may yet compile the function."""

    place: Any = None  # Numba's location of the statement
    function: Any = None


class TooLarge(Unsupported):
    """An integer that Numba would silently wrap, so it is not asked."""

    def __str__(self) -> str:
        return "an integer does not fit in 64 bits"


class List(tuple[Any, ...]):
    """A list that is only ever read. Any change to it is `Unsupported`."""


class Type(NamedTuple):
    """How a number is held, and what it counts as beside a float, if not as its dtype.

    That is WEAK for a Python number. A sum of uint8 is held as an int64 and counts as a uint8, so
    that it widens no float32.
    """

    dtype: np.dtype
    meets_as: str = ""


@dataclass(eq=False)
class Scalar:
    """A number that is known only when the kernel runs. It starts with the fields of a `Type`."""

    dtype: np.dtype
    meets_as: str = ""
    origin: "tuple[Block, Value] | None" = None  # None for a variable that several blocks assign


@dataclass(eq=False)
class Block:
    """Straight-line code, which ends in a branch, a jump or the end of the body."""

    region: Region
    depth: int = 0  # the branches above it
    builder: Builder = field(default_factory=Builder)
    reads: dict[Scalar, int] = field(default_factory=dict)  # each with its slot
    writes: dict[Scalar, Value] = field(default_factory=dict)
    branch: "tuple[Value, Block, Block] | None" = None
    target: "Block | None" = None
    raises: list[tuple[Value, int]] = field(default_factory=list)  # conditions and error flags

    def value(self, x: Any, dtype: np.dtype) -> Value:
        """A scalar or a constant number as a node of this block."""
        if type(x) is not Scalar:
            if type(x) is int and dtype.kind in "iu" and not -(2**63) <= x < 2**64:
                raise TooLarge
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

    def scalar(self, value: Value, meets_as: str = "") -> Scalar:
        keeps = value.dtype.char in ("lqLQdD" if meets_as == WEAK else "lq")
        return Scalar(value.dtype, meets_as if keeps else "", (self, value))

    def raise_if(self, condition: Any, flag: int) -> None:
        """A block goes on to its end even so, but no loop takes another turn."""
        self.raises.append((self.value(condition, np.dtype(bool)), flag))

    def fork(self, test: Scalar) -> "tuple[Block, Block]":
        below = self.region, self.depth + 1
        self.branch = self.value(test, np.dtype(bool)), Block(*below), Block(*below)
        return self.branch[1:]

    def assign(self, variables: Sequence[Scalar], values: Sequence[Any]) -> None:
        for variable, x in zip(variables, values, strict=True):
            self.writes[variable] = self.value(x, variable.dtype)

    def walk(self) -> "Iterator[Block]":
        yield self
        for block in self.branch[1:] if self.branch else ():
            yield from block.walk()


def blocks_of(region: Region, depth: int = 0) -> Iterator[tuple[Block, int]]:
    """Each, with the number of loops around it."""
    for item in region:
        if isinstance(item, Block):
            yield from ((block, depth) for block in item.walk())
        else:
            yield from blocks_of(item, depth + 1)


def meeting(blocks: Sequence[Block], region: Region) -> Block:
    """Where to go on after any of these. A lone block goes on itself, unless it leaves a loop."""
    if len(blocks) == 1 and blocks[0].region is region and blocks[0].depth < DEEPEST:
        return blocks[0]
    region.append(merge := Block(region))
    for block in blocks:
        block.target = merge
    return merge

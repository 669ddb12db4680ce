"""Expression graphs: what is computed for one element, whatever the layout or the target.

Operands are numbered by slot. A graph reads some slots, applies kernels and stores into others.
Kernel calls are numbered by step. Each step stands for one NumPy call and has its own error flags,
so that a warning can name the call that caused it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opskit.internals.lazy import cached_property

BLOCK = 32  # bytes in the block of results that a `Lane` is part of
UNWATCHED = -1  # the step of a call whose floating-point exceptions are ignored
_CODES = {(np.dtype(code).kind, np.dtype(code).itemsize): code for code in "?bBhHiIqQefdFDmM"}


class NoKernelError(TypeError):
    """opskit has no kernel for this operator, dtype or cast."""


def code_of(dtype: np.dtype) -> str:
    """The letter that stands for `dtype` in a kernel's loops."""
    code = _CODES.get((dtype.kind, dtype.itemsize))
    if code is None or dtype.char in "gG" or dtype.isbuiltin == 2:  # 2 marks a user's dtype
        raise NoKernelError(f"there is no kernel for dtype {dtype}")
    return code


def literal(number: complex) -> str:
    """A number as source."""
    if isinstance(number, complex):
        return f"complex({literal(number.real)}, {literal(number.imag)})"
    return repr(number).replace("inf", "np.inf").replace("nan", "np.nan")


class Value(NamedTuple):
    """One result of a node."""

    node: int
    part: int
    dtype: np.dtype


@dataclass(frozen=True)
class Load:
    """The current element of an array."""

    slot: int
    increment: int = 0  # of a ramp: by so much, each element in memory exceeds the one before


@dataclass(frozen=True)
class Scalar:
    """A 0-d operand, read once. Its value is not in the graph, so a new one compiles nothing."""

    slot: int


@dataclass(frozen=True)
class Constant:
    """A number of opskit's own choosing, as Python source."""

    text: str


@dataclass(frozen=True)
class Index:
    """The element's position in the order of iteration."""


@dataclass(frozen=True)
class Gather:
    """The element that lies `offset` bytes from the first of an array. It must be within that."""

    slot: int
    offset: Value


@dataclass(frozen=True)
class Nonzero:
    """Where a mask has its n-th true element, if n is the `Index`. `slot` has the mask's table."""

    slot: int


@dataclass(frozen=True)
class Apply:
    """A kernel's call. It sets the error flags of `step`, for the elements where `mask` is true."""

    name: str
    loop: str
    operands: tuple[Value, ...]
    step: int = 0
    mask: Value | None = None


@dataclass(frozen=True, kw_only=True)
class Lane(Apply):
    """A call whose result is one lane of a block that consecutive elements share.

    Philox, for example, gives several random words at a time. The first operand is `first` plus the
    index, and the others are scalars. The results of kernel `block` for 0, 1, 2..., concatenated,
    are this kernel's for 0, 1, 2..., so a back end may compute each block just once.
    """

    block: str
    block_loop: str
    first: Value


Node = Load | Scalar | Constant | Index | Gather | Nonzero | Apply


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    dtypes: tuple[tuple[np.dtype, ...], ...]  # of each node's results
    stores: tuple[tuple[int, Value], ...]
    underflow: bool = False  # whether to detect underflow, which is slow
    # A slot that is listed here is written only where its bool value is true.
    store_masks: tuple[tuple[int, Value], ...] = ()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.nodes, self.dtypes, self.stores, self.underflow, self.store_masks))

    @cached_property
    def steps(self) -> int:
        return 1 + max([0, *(node.step for node in self.nodes if isinstance(node, Apply))])

    @cached_property
    def loads(self) -> dict[int, np.dtype]:
        """The dtype of each slot that is read as an array."""
        return self._slots(Load)

    @cached_property
    def ramps(self) -> dict[int, int]:
        """The increment of each input that has one."""
        return {x.slot: x.increment for x in self.nodes if isinstance(x, Load) and x.increment}

    @cached_property
    def scalars(self) -> dict[int, np.dtype]:
        return self._slots(Scalar)

    @cached_property
    def tables(self) -> dict[int, np.dtype]:
        return self._slots(Gather) | self._slots(Nonzero)

    @cached_property
    def has_index(self) -> bool:
        return any(isinstance(node, Index | Nonzero) for node in self.nodes)

    @cached_property
    def outputs(self) -> dict[int, np.dtype]:
        return {slot: value.dtype for slot, value in self.stores}

    def _slots(self, kind: type[Load | Scalar | Gather | Nonzero]) -> dict[int, np.dtype]:
        pairs = zip(self.nodes, self.dtypes, strict=True)
        return {node.slot: dtypes[0] for node, dtypes in pairs if isinstance(node, kind)}

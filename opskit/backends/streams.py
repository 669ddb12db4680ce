"""Arrays that never exist whole: their reader has a stage compute one block after another."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opskit.runtime.layouts import Shape
from opskit.runtime.options import current

BLOCK = 2**17  # elements for each thread, beside which the Python for a block counts for little


@dataclass(eq=False)
class Stream:
    """`compute(start, out)` fills a vector with the elements from `start` on, in C order."""

    dtype: np.dtype
    shape: Shape
    compute: Callable[[int, np.ndarray], None]
    operands: list[np.ndarray]  # which must not change while it is read
    _block: np.ndarray = field(default_factory=lambda: np.empty(0))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *shape: int) -> "Stream":
        return replace(self, shape=np.broadcast_to(0, self.size).reshape(shape).shape)

    def __getitem__(self, rows: slice) -> np.ndarray:
        """The next such call overwrites its result."""
        (start, stop, _), width = rows.indices(len(self)), self.size // len(self)
        if self._block.size < (size := (stop - start) * width):
            self._block = np.empty(size, self.dtype)
        self.compute(start * width, block := self._block[:size])
        return block.reshape(-1, *self.shape[1:])


def whole(x: Any) -> Any:
    """An argument with an array in place of each stream."""
    if type(x) in (tuple, list) and Stream in map(type, x):
        return type(x)(map(whole, x))
    if type(x) is not Stream:
        return x
    x.compute(0, (array := np.empty(x.shape, x.dtype)).reshape(-1))
    return array


def in_blocks(*operands: Any, min_rows: Callable[[], int] = int) -> Iterator[list[Any]]:
    """The same rows of each operand that is not None. Without a stream, they are one block."""
    start, count = 0, len(operands[0])
    widths = [x.size // count for x in operands if type(x) is Stream]
    rows = max(1, BLOCK * current.get().likely_threads // max(widths)) if widths else count
    while start < count:
        stop = start + max(rows, min_rows())
        yield [x if x is None else x[start:stop] for x in operands]
        start = stop

"""Finds a mask's n-th true element, so that `flatnonzero` needs no array of its result.

The table holds the number of words, and then two fields for every 64 elements of the mask: how many
before them are true, and their bits.
"""

import numpy as np

from opskit.backends.memory import field, store
from opskit.kernels.primitives import inlined, trailing_zeros


def table_of(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """With the number of true elements."""
    packed = np.packbits(mask, bitorder="little")
    words = np.concatenate([packed, np.zeros(-packed.size % 8, np.uint8)]).view("<u8")
    table, counts = np.zeros(2 + 2 * words.size, np.int64), np.bitwise_count(words)
    table[0], table[2::2] = words.size, words.view("<i8")
    np.cumsum(counts, dtype=np.int64, out=table[3::2])
    return table, int(table[-1])


@inlined
def _seek(table: int, n: int) -> tuple[int, int]:
    """The word that has the n-th true element, and its bits from that one on."""
    low, high = 0, field(table, 0)
    while high - low > 1:
        middle = (low + high) >> 1
        if field(table, 1 + 2 * middle) <= n:
            low = middle
        else:
            high = middle
    bits = field(table, 2 + 2 * low)
    for _ in range(n - field(table, 1 + 2 * low)):
        bits &= bits - 1
    return low, bits


@inlined
def nth_true(table: int, n: int) -> int:
    word, bits = _seek(table, n)
    return 64 * word + trailing_zeros(bits)


@inlined
def list_true(table: int, first: int, count: int, to: int) -> None:
    """Store `nth_true` of `count` numbers from `first`."""
    word, bits = _seek(table, first)
    for i in range(count):
        while bits == 0:
            word += 1
            bits = field(table, 2 + 2 * word)
        store(to, i, 64 * word + trailing_zeros(bits))
        bits &= bits - 1

"""The order of a float sum, as docs/statistics.md states it."""

from functools import reduce

import numpy as np


def lanes_of(length, inner, dtype):
    if inner == 1:
        lanes = max(16, 128 // np.dtype(dtype).itemsize)
        return lanes // 2 if 16 < length <= 8 * lanes else lanes
    return 2 ** int(np.log2(max(1, min(512 // inner, length // 16))))


def in_order(terms, lanes, combine=np.add):
    """Reduce the first axis. What is missing is left out."""

    def merged(left, right):
        return np.concatenate([combine(left[: len(right)], right), left[len(right) :]])

    def in_pairs(level):
        while len(level) > 1:
            pairs = zip(level[::2], level[1::2], strict=False)
            level = [merged(*pair) for pair in pairs] + level[len(level) // 2 * 2 :]
        return level[0]

    rows = [terms[at : at + lanes] for at in range(0, len(terms), lanes)]
    row = in_pairs([reduce(merged, rows[at : at + 16]) for at in range(0, len(rows), 16)])
    return in_pairs([row[at : at + 1] for at in range(len(row))])[0]

"""The order of a float sum, as docs/methods.md states it."""

import numpy as np


def in_pairs(terms, lanes, combine=np.add):
    """Reduce the first axis. What is missing is left out."""
    rows = [terms[at : at + lanes] for at in range(0, len(terms), lanes)]

    def merged(left, right):
        return np.concatenate([combine(left[: len(right)], right), left[len(right) :]])

    while len(rows) > 1:
        pairs = zip(rows[::2], rows[1::2], strict=False)
        rows = [merged(*pair) for pair in pairs] + rows[len(rows) // 2 * 2 :]
    (row,) = rows
    while lanes > 1:
        lanes //= 2
        row = merged(row[:lanes], row[lanes:])
    return row[0]

"""Building graphs."""

import numpy as np

from opskit.ir.builder import Builder
from opskit.ir.graph import Lane

UINT64 = np.dtype("Q")


def random_word(builder, first, position, key):
    return builder.lane("word_of_64", "words_of_64", UINT64, first, position, key)


def test_splice_remaps_the_first_operand_of_a_lane():
    inner = Builder()
    inner.store(3, random_word(inner, *(inner.scalar(slot, UINT64) for slot in range(3))))

    outer = Builder()
    key, position, first = (outer.scalar(slot, UINT64) for slot in range(3))  # in another order
    (word,) = outer.splice(inner.finish(), {0: first, 1: position, 2: key})

    lane = outer.finish().nodes[word.node]
    assert isinstance(lane, Lane)
    assert lane.first == first
    assert random_word(outer, first, position, key) == word  # equal nodes are merged

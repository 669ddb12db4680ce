"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), and the counters of stream format 1.

Pairs of 32-bit words travel as one uint64, the first in its lower half. A counter is

    bits 0-55   the index of the 128-bit block, or for a retry that of the element
    bits 56-63  the series: one for first tries with each width of word, then one for each retry
    bits 64-127 the position of the call in the generator's stream

No number that this file gives may ever change: seeds and saved states rely on it.
"""

import numpy as np

from opskit.kernels.primitives import Number, add, inlined, mul, select
from opskit.kernels.record import kernel

Words = tuple[Number, ...]

ROUNDS = 10
MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)
SERIES_32, SERIES_64, SERIES_128, FIRST_RETRY, SERIES_END = 0, 1, 2, 3, 256
TRIES, SECOND_GAMMA = 64, 128  # a rejection method's limit, and the first series of beta's divisor
ONE, TWO, HALF, SERIES_SHIFT = map(np.uint64, (1, 2, 32, 56))


@inlined
def lower(pair: Number) -> Number:
    return pair & np.uint64(0xFFFFFFFF)


@inlined
def upper(pair: Number) -> Number:
    return pair >> HALF


# Within the rounds each word has a 64-bit SIMD lane, whose upper half is junk that nothing reads.


@inlined
def _unpack(first: Number, second: Number) -> Words:
    return first, upper(first), second, upper(second)


@inlined
def _pack(words: Words) -> Words:
    return lower(words[0]) | words[1] << HALF, lower(words[2]) | words[3] << HALF


@inlined
def _round(words: Words, key: Number, turn: int) -> Words:
    a, b, c, d = words
    key_a, key_c = add(key, mul(KEY_STEPS[0], turn)), add(upper(key), mul(KEY_STEPS[1], turn))
    from_a, from_c = mul(lower(a), MULTIPLIERS[0]), mul(lower(c), MULTIPLIERS[1])
    return upper(from_c) ^ (b ^ key_a), from_c, upper(from_a) ^ (d ^ key_c), from_a


@kernel("philox", ("QQQ->QQ",))
def philox(first: Number, second: Number, key: Number) -> Words:
    words = _unpack(first, second)
    for turn in range(ROUNDS):
        words = _round(words, key, turn)
    return _pack(words)


@inlined
def block(series: int, number: Number, position: Number, key: Number) -> Words:
    return philox(np.uint64(series) << SERIES_SHIFT | number, position, key)


@inlined
def _two_blocks(series: int, pair: Number, position: Number, key: Number) -> Words:
    """Blocks `2 * pair` and the next, interleaved to hide the latency of each round."""
    first = np.uint64(series) << SERIES_SHIFT | pair << ONE
    even, odd = _unpack(first, position), _unpack(first | ONE, position)
    for turn in range(ROUNDS):
        even, odd = _round(even, key, turn), _round(odd, key, turn)
    return _pack(even) + _pack(odd)


@kernel("words_of_32", ("QQQ->QQQQ",))
def words_of_32(pair: Number, position: Number, key: Number) -> Words:
    return _two_blocks(SERIES_32, pair, position, key)


@kernel("words_of_64", ("QQQ->QQQQ",))
def words_of_64(pair: Number, position: Number, key: Number) -> Words:
    return _two_blocks(SERIES_64, pair, position, key)


@inlined
def _half(first: Number, second: Number, number: Number) -> Number:
    return select(number & ONE == ONE, second, first)


@inlined
def _quarter(first: Number, second: Number, number: Number) -> Number:
    pair = _half(first, second, number >> ONE)
    return _half(lower(pair), upper(pair), number)


@kernel("word_of_32", ("QQQ->I",))
def word_of_32(element: Number, position: Number, key: Number) -> Number:
    first, second = block(SERIES_32, element >> TWO, position, key)
    return np.uint32(_quarter(first, second, element))


@kernel("word_of_64", ("QQQ->Q",))
def word_of_64(element: Number, position: Number, key: Number) -> Number:
    first, second = block(SERIES_64, element >> ONE, position, key)
    return _half(first, second, element)


@kernel("word_of_128", ("QQQ->QQ",))
def word_of_128(element: Number, position: Number, key: Number) -> Words:
    return block(SERIES_128, element, position, key)


@inlined
def word_of(series: int, element: Number, position: Number, key: Number) -> Words:
    """The element's word of 32, 64 or 128 bits, placed at the top of 128 bits."""
    first, second = block(series, element >> np.uint64(SERIES_128 - series), position, key)
    narrow = select(
        series == SERIES_32, _quarter(first, second, element) << HALF, _half(first, second, element)
    )
    return select(series == SERIES_128, first, 0), select(series == SERIES_128, second, narrow)

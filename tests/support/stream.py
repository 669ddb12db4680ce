"""Stream format 1 in Python's integers, written from docs/random.md."""

from fractions import Fraction

import numpy as np


def philox(counter, key):
    a, b, c, d = (counter >> shift & 2**32 - 1 for shift in (0, 32, 64, 96))
    k, m = key % 2**32, key >> 32
    for _ in range(10):
        high_a, low_a = divmod(a * 0xD2511F53, 2**32)
        high_c, low_c = divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = high_c ^ b ^ k, low_c, high_a ^ d ^ m, low_a
        k, m = (k + 0x9E3779B9) % 2**32, (m + 0xBB67AE85) % 2**32
    return a | b << 32 | c << 64 | d << 96


def width_for(count):
    margin = 1 if count.bit_count() == 1 else 2**16
    return min(width for width in (32, 64, 128) if count * margin <= 2**width)


class Stream:
    """One call's numbers."""

    def __init__(self, seed, position=0):
        low, high = np.random.SeedSequence(seed).generate_state(2).tolist()
        self.key, self.position = low | high << 32, position

    def block(self, series, number):
        return philox(number | series << 56 | self.position << 64, self.key)

    def word(self, width, element):
        number, lane = divmod(element, 128 // width)
        return (self.block((32, 64, 128).index(width), number) >> lane * width) % 2**width

    def below(self, count, element, word=None):
        width, series = width_for(count), 3
        word = self.word(width, element) if word is None else word
        while word * count % 2**width < 2**width % count:
            width, word, series = 128, self.block(series, element), series + 1
        return word * count >> width

    def fraction(self, dtype, element):
        width, precision = 8 * np.dtype(dtype).itemsize, np.finfo(dtype).nmant + 1
        return Fraction(self.word(width, element) >> width - precision, 2**precision)

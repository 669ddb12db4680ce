"""Finds a number's place among a histogram's edges: how many of them are not above it."""

import numpy as np

from opskit.backends.memory import load, load_input, store_output
from opskit.kernels.primitives import Number, bits, fabs, inlined, mul, select, to_integer

# The float64 fields of a search. PADDING counts the infinities that stand before the real edges.
ORIGIN, SCALE, BINS, SLACK, PADDING, EDGES = range(6)
_ROUNDER = 2.0**52


class Bins:
    """The search among these edges. Of a table of `length` 8-byte sums, the bins are `inner`."""

    def __init__(self, edges: np.ndarray) -> None:
        edges, bins, places = edges.astype(float), len(edges) - 1, np.arange(0.5, len(edges))
        with np.errstate(all="ignore"):
            # The last bin is closed, and no number is at or above NaN.
            edges[-1] = np.nextafter(edges[-1], np.inf) if edges[-1] < np.inf else np.nan
            scale = np.nan_to_num(bins / (edges[-1] - edges[0]), posinf=0)
            origin = edges[0] - 0.5 / scale
            guesses = (edges - origin) * scale
        np.fmin(np.fmax(guesses, 0, out=guesses), bins + 1, out=guesses)
        misses = np.subtract(guesses, places, out=places)
        margin, first, last = max(misses.max(), -misses.min()), 0, 1  # exact, if below a quarter
        if margin >= 0.25:
            # A number in place p lies between edges p - 1 and p, and its guess between theirs.
            errors = np.arange(len(edges)) - np.minimum(guesses.astype(np.int64), bins)
            first, last = min(0, int(errors.min())), max(0, int(errors.max())) + 1
        self.steps = (last - first).bit_length() - 1
        fields = origin, scale, bins, 0.5 - margin if margin < 0.25 else 0, -first
        ends = np.full(-first, -np.inf), edges, np.full(2 << self.steps, np.nan)
        self._search = np.concatenate([fields, *ends])
        self.count, self.length = bins, len(self._search) - EDGES + 1
        self.inner = slice(1 - first, 1 - first + bins)

    def arguments(self, numbers: np.ndarray) -> tuple[np.ndarray, int, np.ndarray, int]:
        return numbers, numbers.strides[0], self._search, self.steps


@inlined
def _field(search: int, at: int) -> Number:
    return load_input(search, at, np.float64)


@inlined
def _guess(x: Number, search: int, top: Number) -> Number:
    """It never falls as `x` rises. In the middle of an even bin, it is that bin's place."""
    guess = mul(np.float64(x) - _field(search, ORIGIN), _field(search, SCALE))
    guess = select(guess > 0, guess, 0)
    return select(guess < top, guess, top)


@inlined
def offset_of_bin(x: Number, search: int, steps: int) -> int:
    place = to_integer(0, _guess(x, search, _field(search, BINS)))
    edges, x = search + 8 * EDGES, np.float64(x)
    for step in range(steps, 0, -1):  # LLVM would make a branch of a select
        place += np.int64(load(edges, place + (1 << step) - 1, np.float64) <= x) << step
    return 8 * (place + np.int64(load(edges, place, np.float64) <= x))


@inlined
def guess_offsets(offsets: int, numbers: int, count: int, dtype: Number, search: int) -> bool:
    """In SIMD lanes, with no look at an edge. False if a guess is as far off as some edge's."""
    slack, top, doubts = _field(search, SLACK), _field(search, BINS) + 1, np.int64(0)
    first = np.int64(_field(search, PADDING)) - bits(_ROUNDER)
    for i in range(count if slack > 0 else 0):
        guess = _guess(load_input(numbers, i, dtype), search, top)
        doubts += np.int64(fabs(guess + _ROUNDER - _ROUNDER - guess) >= slack)
        store_output(offsets, i, 8 * (bits(guess + _ROUNDER) + first), 0)
    return slack > 0 and doubts == 0

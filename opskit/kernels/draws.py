"""Turns random words into bounded integers and floats, with no bias. Part of stream format 1.

To draw one of n integers, multiply a word of w bits by the count n and keep the bits above the
lowest w. Rejecting a product whose lowest w bits are below the threshold 2^w mod n makes every draw
equally likely (Lemire, 2019). Unless n is a power of two, which needs no rejection, the word is at
least 16 bits wider than n, so fewer than one word in 2^16 is rejected.

The count may be 2^64, so the kernels take the `span`, which is one less. The operands after it
locate the element in the stream, so that a rejected word can be replaced.
"""

import numpy as np

from opskit.kernels.philox import (
    FIRST_RETRY,
    HALF,
    ONE,
    SERIES_32,
    SERIES_64,
    SERIES_128,
    SERIES_END,
    block,
    lower,
    upper,
    word_of,
)
from opskit.kernels.primitives import (
    Number,
    add,
    bits,
    fma,
    from_bits,
    inlined,
    mul,
    out_of_line,
    select,
    sub,
)
from opskit.kernels.record import kernel

ZERO = np.uint64(0)


@inlined
def _never_rejects(span: Number) -> bool:
    return span & add(span, 1) == ZERO


@inlined
def _series_for(span: Number) -> int:
    needed = select(_never_rejects(span), span >> np.uint64(16), span)
    fits_32 = needed < np.uint64(2**16)
    return select(fits_32, SERIES_32, select(needed < np.uint64(2**48), SERIES_64, SERIES_128))


@inlined
def _times_count(word: Number, span: Number, carry: Number) -> tuple[Number, Number]:
    """`word * (span + 1) + carry`, lower half first. SIMD multiplies only 32-bit limbs."""
    # Two limbs can be added to a product of two without overflow.
    low = mul(lower(word), lower(span)) + lower(word) + lower(carry)
    cross = mul(upper(word), lower(span)) + upper(word) + upper(low)
    middle = mul(lower(word), upper(span)) + lower(cross) + upper(carry)
    return lower(low) | middle << HALF, mul(upper(word), upper(span)) + upper(cross) + upper(middle)


@inlined
def _wide_times_count(low: Number, high: Number, span: Number) -> tuple[Number, Number, Number]:
    bottom, carry = _times_count(low, span, ZERO)
    middle, draw = _times_count(high, span, carry)
    return bottom, middle, draw


@out_of_line
def _threshold(width: int, span: Number) -> Number:
    """2^width mod the count."""
    rest = select(span == ZERO, ZERO, ONE)
    for _ in range(width):
        room = sub(span, rest)
        rest = select(rest > room, sub(sub(rest, room), 1), add(rest, rest))
    return rest


@out_of_line
def _retry(span: Number, element: Number, position: Number, key: Number) -> Number:
    """Draw again from 128-bit words that only this element uses. Under one in 2^64 is rejected."""
    threshold, draw = _threshold(128, span), ZERO
    for series in range(FIRST_RETRY, SERIES_END):
        low, high = block(series, element, position, key)
        bottom, middle, draw = _wide_times_count(low, high, span)
        if middle != ZERO or bottom >= threshold:
            break
    return draw


# A fast path skips the threshold, which is less than the count. Its precondition is that the
# product's low bits are at least the count.


@inlined
def _product_32(word: Number, span: Number) -> Number:
    return mul(np.uint64(word), lower(span)) + np.uint64(word)


@inlined
def _precondition_32(
    word: Number, span: Number, element: Number, position: Number, key: Number
) -> bool:
    return (np.uint32(_product_32(word, span)) > np.uint32(span)) | _never_rejects(span)


@out_of_line
def _slow_path_32(
    word: Number, span: Number, element: Number, position: Number, key: Number
) -> Number:
    product = _product_32(word, span)
    if lower(product) < _threshold(32, span):
        return _retry(span, element, position, key)
    return upper(product)


@kernel("draw_from_32", ("IQQQQ->Q",), precondition=_precondition_32, slow_path=_slow_path_32)
def draw_32(word: Number, span: Number, element: Number, position: Number, key: Number) -> Number:
    return upper(_product_32(word, span))


@inlined
def _precondition_64(
    word: Number, span: Number, element: Number, position: Number, key: Number
) -> bool:
    return (_times_count(word, span, ZERO)[0] > span) | _never_rejects(span)


@out_of_line
def _slow_path_64(
    word: Number, span: Number, element: Number, position: Number, key: Number
) -> Number:
    bottom, draw = _times_count(word, span, ZERO)
    return _retry(span, element, position, key) if bottom < _threshold(64, span) else draw


@kernel("draw_from_64", ("QQQQQ->Q",), precondition=_precondition_64, slow_path=_slow_path_64)
def draw_64(word: Number, span: Number, element: Number, position: Number, key: Number) -> Number:
    return _times_count(word, span, ZERO)[1]


@inlined
def _precondition_128(
    low: Number, high: Number, span: Number, element: Number, position: Number, key: Number
) -> bool:
    return _wide_times_count(low, high, span)[1] != ZERO


@out_of_line
def _slow_path_128(
    low: Number, high: Number, span: Number, element: Number, position: Number, key: Number
) -> Number:
    bottom, middle, draw = _wide_times_count(low, high, span)
    if middle == ZERO and bottom < _threshold(128, span):
        return _retry(span, element, position, key)
    return draw


@kernel("draw_from_128", ("QQQQQQ->Q",), precondition=_precondition_128, slow_path=_slow_path_128)
def draw_128(
    low: Number, high: Number, span: Number, element: Number, position: Number, key: Number
) -> Number:
    return _wide_times_count(low, high, span)[2]


# With an array of bounds, the width of the word differs from element to element.


@kernel("word_for_span", ("QQQQ->QQ",))
def word_for(span: Number, element: Number, position: Number, key: Number) -> tuple[Number, Number]:
    return word_of(_series_for(span), element, position, key)


@inlined
def _precondition_any(
    low: Number, high: Number, span: Number, element: Number, position: Number, key: Number
) -> bool:
    series, middle = _series_for(span), _wide_times_count(low, high, span)[1]
    doubtful = select(series == SERIES_32, span << HALF, select(series == SERIES_64, span, 0))
    return (middle > doubtful) | _never_rejects(span)


@out_of_line
def _slow_path_any(
    low: Number, high: Number, span: Number, element: Number, position: Number, key: Number
) -> Number:
    if _series_for(span) == SERIES_32:
        return _slow_path_32(upper(high), span, element, position, key)
    if _series_for(span) == SERIES_64:
        return _slow_path_64(high, span, element, position, key)
    return _slow_path_128(low, high, span, element, position, key)


kernel("draw_from_any", ("QQQQQQ->Q",), precondition=_precondition_any, slow_path=_slow_path_any)(
    draw_128
)


@kernel("fraction", ("I->f",))
def single_fraction(word: Number) -> Number:
    """The top 24 bits over 2^24."""
    return mul(np.float32(np.int32(word >> 8)), 2.0**-24)


@kernel("fraction", ("Q->d",))
def double_fraction(word: Number) -> Number:
    """The top 53 bits over 2^53. AVX2 cannot convert int64, so 52 are put in a float's fraction."""
    leading = from_bits(1.0, bits(1.0) | bits(word >> np.uint64(12))) - 1.0
    return leading + select(word & np.uint64(1 << 11) != ZERO, 2.0**-53, 0)


@kernel("stretch", ("ffff->f", "dddd->d"))
def stretch(fraction: Number, low: Number, width: Number, last: Number) -> Number:
    """`low + fraction * width`. That could round up to the bound, so stop at `last` below it."""
    value = fma(fraction, width, low)
    return select(value < last, value, last)

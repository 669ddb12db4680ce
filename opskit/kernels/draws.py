"""Random words made into numbers, with no bias. Part of stream format 1.

A word of w bits times a count of n choices has the draw above bit w. Rejecting the products whose
lower w bits are below 2^w mod n leaves each draw equally many words (Lemire, 2019). The word is 16
bits wider than the count unless nothing can be rejected, so fewer than one in 2^16 is.

A count goes up to 2^64, so kernels take the `span`, which is one less. The operands after it say
whose word it is, for a retry.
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
    """`word * (span + 1) + carry`, lower half first. Vector units multiply only 32-bit limbs."""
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
def _surplus(width: int, span: Number) -> Number:
    """2^width mod the count."""
    rest = select(span == ZERO, ZERO, ONE)
    for _ in range(width):
        room = sub(span, rest)
        rest = select(rest > room, sub(sub(rest, room), 1), add(rest, rest))
    return rest


@out_of_line
def _retry(span: Number, element: Number, position: Number, key: Number) -> Number:
    """Whole blocks of the element's own. Each is rejected less than once in 2^64."""
    surplus, draw = _surplus(128, span), ZERO
    for series in range(FIRST_RETRY, SERIES_END):
        low, high = block(series, element, position, key)
        bottom, middle, draw = _wide_times_count(low, high, span)
        if middle != ZERO or bottom >= surplus:
            break
    return draw


# Each quick form holds where the lower bits reach the count, which is more than the surplus.


@inlined
def _product_32(word: Number, span: Number) -> Number:
    return mul(np.uint64(word), lower(span)) + np.uint64(word)


@inlined
def _precondition_32(
    word: Number, span: Number, element: Number, position: Number, key: Number
) -> bool:
    return (np.uint32(_product_32(word, span)) > np.uint32(span)) | _never_rejects(span)


@out_of_line
def _exact_32(word: Number, span: Number, element: Number, position: Number, key: Number) -> Number:
    product = _product_32(word, span)
    if lower(product) < _surplus(32, span):
        return _retry(span, element, position, key)
    return upper(product)


@kernel("draw_from_32", ("IQQQQ->Q",), precondition=_precondition_32, slow_path=_exact_32)
def draw_32(word: Number, span: Number, element: Number, position: Number, key: Number) -> Number:
    return upper(_product_32(word, span))


@inlined
def _precondition_64(
    word: Number, span: Number, element: Number, position: Number, key: Number
) -> bool:
    return (_times_count(word, span, ZERO)[0] > span) | _never_rejects(span)


@out_of_line
def _exact_64(word: Number, span: Number, element: Number, position: Number, key: Number) -> Number:
    bottom, draw = _times_count(word, span, ZERO)
    return _retry(span, element, position, key) if bottom < _surplus(64, span) else draw


@kernel("draw_from_64", ("QQQQQ->Q",), precondition=_precondition_64, slow_path=_exact_64)
def draw_64(word: Number, span: Number, element: Number, position: Number, key: Number) -> Number:
    return _times_count(word, span, ZERO)[1]


@inlined
def _precondition_128(
    low: Number, high: Number, span: Number, element: Number, position: Number, key: Number
) -> bool:
    return _wide_times_count(low, high, span)[1] != ZERO


@out_of_line
def _exact_128(
    low: Number, high: Number, span: Number, element: Number, position: Number, key: Number
) -> Number:
    bottom, middle, draw = _wide_times_count(low, high, span)
    if middle == ZERO and bottom < _surplus(128, span):
        return _retry(span, element, position, key)
    return draw


@kernel("draw_from_128", ("QQQQQQ->Q",), precondition=_precondition_128, slow_path=_exact_128)
def draw_128(
    low: Number, high: Number, span: Number, element: Number, position: Number, key: Number
) -> Number:
    return _wide_times_count(low, high, span)[2]


# With an array of bounds, each element has a width of its own.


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
def _exact_any(
    low: Number, high: Number, span: Number, element: Number, position: Number, key: Number
) -> Number:
    if _series_for(span) == SERIES_32:
        return _exact_32(upper(high), span, element, position, key)
    if _series_for(span) == SERIES_64:
        return _exact_64(high, span, element, position, key)
    return _exact_128(low, high, span, element, position, key)


kernel("draw_from_any", ("QQQQQQ->Q",), precondition=_precondition_any, slow_path=_exact_any)(
    draw_128
)


@kernel("fraction", ("I->f",))
def single_fraction(word: Number) -> Number:
    """The top 24 bits over 2^24."""
    return mul(np.float32(np.int32(word >> 8)), 2.0**-24)


@kernel("fraction", ("Q->d",))
def double_fraction(word: Number) -> Number:
    """The top 53 bits over 2^53. AVX2 cannot convert them, so 52 become a number from 1 to 2."""
    leading = from_bits(1.0, bits(1.0) | bits(word >> np.uint64(12))) - 1.0
    return leading + select(word & np.uint64(1 << 11) != ZERO, 2.0**-53, 0)


@kernel("stretch", ("ffff->f", "dddd->d"))
def stretch(fraction: Number, low: Number, width: Number, last: Number) -> Number:
    """Rounding could reach the upper bound, so `last` is the number before it."""
    value = fma(fraction, width, low)
    return select(value < last, value, last)

"""A draw as nodes of a graph, and the graph of a random fill."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from opskit.ir.builder import INT64, Builder, native
from opskit.ir.graph import UNWATCHED, Graph, Value
from opskit.random.recipes import Method

UINT32, UINT64 = np.dtype("I"), np.dtype("Q")
# The slots. An element's number in the stream is its index plus its offset.
OUT, OFFSET, POSITION, KEY = range(4)  # and then the recipe's parameters


class Source:
    """An element's place in the stream, and its random words."""

    def __init__(
        self, builder: Builder, index: Value, offset: Value | None, stream: Sequence[Value]
    ) -> None:
        self.builder, self._first = builder, offset or builder.constant(0, UINT64)
        self._is_in_order = index == builder.index()
        element = builder.call("add", UINT64, self._first, builder.cast(index, UINT64))
        self.place = element, *stream

    def word(self, width: int) -> Value:
        name, carrier = f"word_of_{width}", UINT32 if width == 32 else UINT64
        if self._is_in_order:  # neighbours then share their block
            block = f"words_of_{width}"
            return self.builder.lane(name, block, carrier, self._first, *self.place[1:])
        return self.builder.call(name, carrier, *self.place)


def _integers(source: Source, method: Method, low: Value, span: Value) -> Value:
    builder, width = source.builder, method.case
    if width is None:
        word = builder.apply("word_for_span", [span, *source.place], [UINT64] * 2)
    elif width == 128:
        word = builder.apply("word_of_128", source.place, [UINT64] * 2)
    else:
        word = (source.word(width),)
    draw = builder.call(f"draw_from_{width or 'any'}", UINT64, *word, span, *source.place)
    return builder.cast(builder.call("add", UINT64, low, draw), INT64)


def _fractions(source: Source, method: Method) -> Value:
    word = source.word(8 * method.dtype.itemsize)
    return source.builder.call("fraction", native(method.dtype), word)


def _uniform(source: Source, method: Method, *bounds: Value) -> Value:
    fraction = _fractions(source, method)
    return source.builder.call("stretch", fraction.dtype, fraction, *bounds)


_METHODS: dict[str, Callable[..., Value]] = {
    "integers": _integers,
    "fractions": _fractions,
    "uniform": _uniform,
}


def add_draw(
    builder: Builder,
    method: Method,
    index: Value,
    operands: Sequence[Value],
    offset: Value | None = None,
) -> Value:
    """The draw of element `index`, an int64, plus `offset`, a scalar. It raises no warning.

    `operands` are the position and the key, both scalars, and then the recipe's parameters.
    """
    outer = builder.step, builder.mask
    builder.step, builder.mask = UNWATCHED, None
    source = Source(builder, index, offset, operands[:2])
    value = builder.cast(_METHODS[method.name](source, method, *operands[2:]), method.dtype)
    builder.step, builder.mask = outer
    return value


@cache
def fill_graph(method: Method, operands: tuple[tuple[np.dtype, bool], ...]) -> Graph:
    """`operands` gives the dtype of each slot from the offset on, and whether it has axes."""
    builder = Builder()
    offset, *values = (
        (builder.load if is_array else builder.scalar)(slot, dtype)
        for slot, (dtype, is_array) in enumerate(operands, OFFSET)
    )
    if operands[0][1]:
        index = builder.call("add", INT64, builder.cast(offset, INT64), builder.index())
        builder.store(OUT, add_draw(builder, method, index, values))
    else:
        builder.store(OUT, add_draw(builder, method, builder.index(), values, offset))
    return builder.finish()


@cache
def philox_graph() -> Graph:
    """The slots are the result's two halves, the counter's two halves and the key."""
    builder = Builder()
    operands = [builder.load(slot, UINT64) for slot in (2, 3, 4)]
    for slot, half in enumerate(builder.apply("philox", operands, [UINT64] * 2)):
        builder.store(slot, half)
    return builder.finish()

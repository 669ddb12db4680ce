"""The graph of a random fill."""

from functools import cache

import numpy as np

from opskit.ir.builder import INT64, Builder, native
from opskit.ir.graph import Graph, Value
from opskit.random.recipes import Kind

UINT32, UINT64 = np.dtype("I"), np.dtype("Q")
# The slots. An element's number in the stream is its index plus its offset.
OUT, POSITION, KEY, OFFSET = range(4)  # and then the recipe's parameters


@cache
def fill_graph(kind: Kind, dtype: np.dtype, width: int | None, arrays: tuple[bool, ...]) -> Graph:
    """`arrays` says, of the offset and of each parameter, whether it has axes."""
    builder, real = Builder(), native(dtype)
    stream = builder.scalar(POSITION, UINT64), builder.scalar(KEY, UINT64)
    offset, *parameters = (
        (builder.load if is_array else builder.scalar)(
            slot, real if kind == "uniform" and slot != OFFSET else UINT64
        )
        for slot, is_array in enumerate(arrays, OFFSET)
    )
    element = builder.call("add", UINT64, offset, builder.cast(builder.index(), UINT64))

    word: tuple[Value, ...]
    name, carrier = f"word_of_{width}", UINT32 if width == 32 else UINT64
    if width is None:
        word = builder.apply("word_for_span", [parameters[1], element, *stream], [UINT64] * 2)
    elif width == 128:
        word = builder.apply(name, [element, *stream], [UINT64] * 2)
    elif arrays[0]:
        word = builder.apply(name, [element, *stream], [carrier])
    else:
        word = (builder.lane(name, f"words_of_{width}", carrier, offset, *stream),)

    if kind == "integers":
        low, span = parameters
        draw = builder.call(f"draw_from_{width or 'any'}", UINT64, *word, span, element, *stream)
        value = builder.cast(builder.cast(builder.call("add", UINT64, low, draw), INT64), real)
    else:
        value = builder.call("fraction", real, *word)
        if kind == "uniform":
            value = builder.call("stretch", real, value, *parameters)
    builder.store(OUT, value)
    return builder.finish()


@cache
def philox_graph() -> Graph:
    """The slots are the result's two halves, the counter's two halves and the key."""
    builder = Builder()
    operands = [builder.load(slot, UINT64) for slot in (2, 3, 4)]
    for slot, half in enumerate(builder.apply("philox", operands, [UINT64] * 2)):
        builder.store(slot, half)
    return builder.finish()

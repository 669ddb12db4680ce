"""A draw as nodes of a graph, and the graph of a random fill."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from opskit.ir.builder import DOUBLE, INT64, Builder, native
from opskit.ir.graph import UNWATCHED, Graph, Value
from opskit.kernels.philox import FIRST_RETRY, SECOND_GAMMA
from opskit.random.recipes import LARGE, SMALL, UNIT, Method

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

    def halves(self) -> tuple[Value, ...]:
        """Those of the 128-bit word."""
        return self.builder.apply("word_of_128", self.place, [UINT64] * 2)

    def exponential(self, half: int) -> Value:
        return self.real("exponential_variate", self.real("centred", self.halves()[half]))

    def real(self, name: str, *operands: Value) -> Value:
        return self.builder.call(name, DOUBLE, *operands)


def _integers(source: Source, method: Method, low: Value, span: Value) -> Value:
    builder, width = source.builder, method.case
    if width is None:
        word = builder.apply("word_for_span", [span, *source.place], [UINT64] * 2)
    elif width == 128:
        word = source.halves()
    else:
        word = (source.word(width),)
    draw = builder.call(f"draw_from_{width or 'any'}", UINT64, *word, span, *source.place)
    return builder.cast(builder.call("add", UINT64, low, draw), INT64)


def _partners(source: Source, method: Method, last: Value) -> Value:
    element = source.place[0]
    return _integers(
        source, method, element, source.builder.call("subtract", UINT64, last, element)
    )


def _fractions(source: Source, method: Method) -> Value:
    word = source.word(8 * method.dtype.itemsize)
    return source.builder.call("fraction", native(method.dtype), word)


def _uniform(source: Source, method: Method, *bounds: Value) -> Value:
    fraction = _fractions(source, method)
    return source.builder.call("stretch", fraction.dtype, fraction, *bounds)


def _standard(source: Source, method: Method, variate: str) -> Value:
    if (dtype := native(method.dtype)) == DOUBLE:
        u = source.real("centred", source.word(64))
    else:
        u = source.builder.call("centred", dtype, source.word(32), *source.place)
    return source.builder.call(variate, dtype, u)


def _normal(source: Source, method: Method, mean: Value, deviation: Value) -> Value:
    z = _standard(source, method, "normal_variate")
    return source.real("add", mean, source.real("multiply", deviation, z))


def _lognormal(source: Source, method: Method, *parameters: Value) -> Value:
    return source.real("exp", _normal(source, method, *parameters))


def _exponential(source: Source, method: Method, scale: Value) -> Value:
    return source.real("multiply", scale, _standard(source, method, "exponential_variate"))


def _race(source: Source, method: Method, weight: Value) -> Value:
    """The factor keeps the time finite for a subnormal weight, and the sum makes -0.0 positive."""
    factor, zero = (source.builder.constant(x, DOUBLE) for x in (2.0**60, 0.0))
    rate = source.real("add", source.real("multiply", weight, factor), zero)
    return source.real("divide", _standard(source, method, "exponential_variate"), rate)


def _tried_gamma(source: Source, shape: Value, series: int) -> Value:
    first = source.builder.constant(series, INT64)
    return source.real("gamma_variate", shape, first, *source.place)


def _gamma(source: Source, method: Method, shape: Value, scale: Value) -> Value:
    is_one = method.case == UNIT
    variate = source.exponential(0) if is_one else _tried_gamma(source, shape, FIRST_RETRY)
    if method.case is None:
        variate = source.real("gamma_to_one", variate, source.exponential(0), shape)
    return source.real("multiply", scale, variate)


def _chisquare(source: Source, method: Method, df: Value) -> Value:
    half, two = (source.builder.constant(x, DOUBLE) for x in (0.5, 2.0))
    return _gamma(source, method, source.real("multiply", df, half), two)


def _beta(source: Source, method: Method, a: Value, b: Value) -> Value:
    variates = _tried_gamma(source, a, FIRST_RETRY), _tried_gamma(source, b, SECOND_GAMMA)
    if method.case == LARGE:
        return source.real("beta_variate", *variates)
    return source.real("beta_below_one", *variates, *map(source.exponential, (0, 1)), a, b)


def _standard_t(source: Source, method: Method, df: Value) -> Value:
    angle = source.real("centred", source.halves()[1])
    return source.real("t_variate", source.exponential(0), angle, df)


def _count(source: Source, method: Method, *parameters: Value) -> Value:
    """A Poisson or binomial variate."""
    builder, terms = source.builder, []
    if method.case != LARGE:
        u = source.real("fraction", source.word(64))
        terms.append(builder.call(f"small_{method.name}", INT64, u, *parameters))
    if method.case != SMALL:
        terms.append(builder.call(f"large_{method.name}", INT64, *parameters, *source.place))
    return builder.call("add", INT64, *terms) if method.case is None else terms[0]


_METHODS: dict[str, Callable[..., Value]] = {
    "integers": _integers,
    "fractions": _fractions,
    "uniform": _uniform,
    "standard_normal": partial(_standard, variate="normal_variate"),
    "normal": _normal,
    "lognormal": _lognormal,
    "standard_exponential": partial(_standard, variate="exponential_variate"),
    "exponential": _exponential,
    "gamma": _gamma,
    "chisquare": _chisquare,
    "beta": _beta,
    "standard_t": _standard_t,
    "poisson": _count,
    "binomial": _count,
    "partners": _partners,
    "race": _race,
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

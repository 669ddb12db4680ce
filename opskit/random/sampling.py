"""Shuffles, and samples from a population. Kernels draw the numbers, and the host applies them."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from opskit.backends.cpu import sampling as serial
from opskit.ir.builder import DOUBLE, INT64
from opskit.random import recipes
from opskit.random.distributions import real_numbers
from opskit.random.fill import draw_array
from opskit.random.recipes import Method, Recipe
from opskit.runtime.layouts import Shape

SPARSE = 16  # from so many items for each one drawn, a hash table is faster than the whole range


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _partners(length: int, count: int, stream: tuple[int, int]) -> np.ndarray:
    """For each `i` below `count`, an integer from `i` up to `length`."""
    last = np.array(max(length - 1, 0), "Q")
    return draw_array(Recipe(Method("partners", INT64), (last,)), (count,), stream)


def distinct(length: int, count: int, stream: tuple[int, int]) -> np.ndarray:
    """The first `count` of a shuffled `arange(length)`."""
    partners = _partners(length, count, stream)
    if length > SPARSE * count:
        table = np.zeros((_power_of_two(2 * count), 2), INT64)
        serial.run(serial.swap_sparsely, table, len(table) - 1, partners, count)
        return partners
    items = np.arange(length, dtype=INT64)
    serial.run(serial.swap_items, items, 8, 8, partners, count)
    return items if count == length else items[:count].copy()


def shuffle(items: np.ndarray, stream: tuple[int, int]) -> None:
    """Along the first axis."""
    length, first = len(items), items[:1]
    # The gaps in a view of some fields are other fields' data.
    if type(items) in (np.ndarray, np.memmap) and first.flags.forc and not items.dtype.names:
        operands = items, items.strides[0], first.nbytes, _partners(length, length, stream), length
        serial.run(serial.swap_items, *operands, holds_gil=items.dtype.hasobject)
    else:
        items[...] = items[distinct(length, length, stream)]


def _weights(p: Any, length: int) -> np.ndarray:
    weights = real_numbers("p", p)
    if weights.ndim != 1:
        raise ValueError("p must be 1-dimensional")
    if weights.size != length:
        raise ValueError(f"a and p must have same size, not {length} and {weights.size}")
    if math.isnan(least := weights.min(initial=0)):
        raise ValueError("Probabilities contain NaN")
    if least < 0:
        raise ValueError(f"Probabilities are not non-negative: one is {least}")
    given = np.asarray(p).dtype
    slack = max(np.finfo(x).eps for x in (DOUBLE, given) if x.kind == "f")
    with np.errstate(over="ignore"):
        if abs((total := weights.sum()) - 1) > math.sqrt(slack):
            raise ValueError(f"Probabilities do not sum to 1, but to {total}")
    return weights


def _race(weights: np.ndarray, count: int, stream: tuple[int, int]) -> np.ndarray:
    """The first items to finish, where each takes an exponential time with its weight as rate."""
    times = draw_array(Recipe(Method("race", DOUBLE), (weights,)), weights.shape, stream)
    first = np.flatnonzero(times <= np.partition(times, count - 1)[count - 1])
    order = np.argsort(times := times[first])
    if np.any((ordered := times[order])[1:] == ordered[:-1]):  # a tie must not favour an index
        lots = draw_array(
            recipes.integers(0, 2**64 - 1, np.dtype("Q"), False), weights.shape, stream
        )
        order = np.lexsort((lots[first], times))
    return first[order[:count]]


class Population(NamedTuple):
    """What `choice` draws from: `items` along `axis`, or else the integers below `length`."""

    items: np.ndarray | None
    axis: int
    length: int
    sums: np.ndarray | None = None  # of the weights, for a choice with replacement

    @property
    def dtype(self) -> np.dtype:
        return INT64 if self.items is None else self.items.dtype

    @property
    def other_axes(self) -> tuple[Shape, Shape]:
        """The extents before and after the sample's own."""
        shape = () if self.items is None else self.items.shape
        return shape[: self.axis], shape[self.axis + 1 :]

    def pick(self, numbers: np.ndarray) -> Any:
        """The items for indices, or for fractions if it has `sums`. Those are overwritten."""
        if self.sums is not None:
            guide = np.empty(_power_of_two(min(4 * self.length, numbers.size)), INT64)
            serial.run(serial.search, self.sums, guide, guide.size, numbers, numbers.size)
            numbers = numbers.view(INT64)
        if self.items is None:
            return numbers
        before, after = self.other_axes
        # By a flat index, since `take` would unwrap a lone item.
        taken = self.items.take(numbers.ravel(), self.axis)
        return taken.reshape(before + numbers.shape + after)


def population_of(a: Any, axis: int) -> Population:
    items = np.asarray(a)
    if items.ndim:
        axis = np.lib.array_utils.normalize_axis_index(axis, items.ndim)
        return Population(items, axis, items.shape[axis])
    if not hasattr(items.item(), "__index__"):
        raise ValueError(f"a must be a sequence or an integer, not {type(a)}")
    if (length := operator.index(items.item())) > 2**63:
        raise ValueError(f"a is out of bounds for int64: {length}")
    return Population(None, 0, max(length, 0))


class Choice:
    """A checked call of `choice`. With replacement it is an elementwise draw, by its `recipe`."""

    def __init__(self, population: Population, shape: Shape, replace: bool, p: Any) -> None:
        length, count = population.length, math.prod(shape)
        if count and not length:
            what = "must be a positive integer" if population.items is None else "cannot be empty"
            raise ValueError(f"a {what} unless no samples are taken")
        self.population, self.shape = population, shape
        self._weights = weights = None if p is None else _weights(p, length)
        self.recipe: Recipe | None = None
        if not count or (replace and weights is None):
            self.recipe = recipes.integers(0, max(length, 1), INT64, False)
        elif replace and weights is not None:
            sums = np.cumsum(weights)
            with np.errstate(under="ignore"):
                self.population = population._replace(sums=np.divide(sums, sums[-1], out=sums))
            self.recipe = recipes.fractions(DOUBLE)
        elif count > length:
            raise ValueError(
                "Cannot take a larger sample than population when replace is False: "
                f"{count} of {length}"
            )
        elif weights is not None and count > np.count_nonzero(weights != 0):
            raise ValueError("Fewer non-zero entries in p than size")

    def numbers(self, stream: tuple[int, int]) -> np.ndarray:
        """What the population picks by."""
        if self.recipe:
            return draw_array(self.recipe, self.shape, stream)
        count = math.prod(self.shape)
        if self._weights is None:
            return distinct(self.population.length, count, stream).reshape(self.shape)
        return _race(self._weights, count, stream).reshape(self.shape)

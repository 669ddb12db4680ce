"""Checks a draw's bounds, and turns them into the operands of its kernel."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

SMALL, UNIT, LARGE = range(3)  # the cases of a distribution whose parameters change its method


class Method(NamedTuple):
    """All that a draw's nodes depend on."""

    name: str
    dtype: np.dtype
    # What the parameters' range selects, such as the width of a word. None if it varies with them.
    case: int | None = None


class Recipe(NamedTuple):
    """What to draw. The parameters broadcast against the result."""

    method: Method
    parameters: tuple[np.ndarray, ...] = ()

    @property
    def dtype(self) -> np.dtype:
        return self.method.dtype


def whole_numbers(name: str, given: Any) -> np.ndarray:
    """An array that compares and subtracts exactly: of integers, or else of Python's ints."""
    values = np.asarray(given)
    if values.dtype.kind in "biu":
        return values.astype("B") if values.dtype.kind == "b" else values
    if values.dtype.kind not in "fO":
        raise TypeError(f"{name} must be integers, not {values.dtype}")

    def exactly(value: Any) -> int:
        if not isinstance(value, int | float | np.integer | np.floating | np.bool_):
            raise TypeError(f"{name} must be integers, not {value!r}")
        if isinstance(value, float | np.floating) and not value.is_integer():
            raise ValueError(f"{name} must be a whole number, not {value}")
        return int(value)

    # From `given` again: NumPy makes floats of a list that neither int64 nor uint64 holds.
    return np.asarray(np.frompyfunc(exactly, 1, 1)(np.asarray(given, object)), object)


@lru_cache(64)
def whole_range(dtype: np.dtype) -> tuple[int, int]:
    """The least and the greatest of the consecutive integers that `dtype` holds."""
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtype.char in "efd":
        reach = 2 ** (np.finfo(dtype).nmant + 1)
        return -reach, reach
    raise TypeError(f"random integers fill bool, integer and float arrays, not {dtype}")


def _check_range(low: int, high: int, dtype: np.dtype, endpoint: bool) -> None:
    least, greatest = whole_range(dtype)
    if low >= high + endpoint:
        raise ValueError(f"low {'>' if endpoint else '>='} high: low is {low} and high is {high}")
    if low < least or high + endpoint - 1 > greatest:
        name, bound = ("low", low) if low < least else ("high", high)
        raise ValueError(
            f"{name} is out of bounds for {dtype.name}: {bound}, where it holds the integers "
            f"from {least} to {greatest}"
        )


def _first_where(wrong: Any, *arrays: np.ndarray) -> list[Any]:
    return [x.item(np.argmax(wrong)) for x in np.broadcast_arrays(*arrays)]


def word_width(count: int) -> int:
    """The bits that an element takes to choose among `count` values."""
    spare = 16 if count & (count - 1) else 0  # a power of two rejects nothing
    return next(width for width in (32, 64, 128) if count << spare <= 2**width)


@lru_cache(256)
def _one_range(low: int, high: int, dtype: np.dtype, endpoint: bool) -> Recipe:
    _check_range(low, high, dtype, endpoint)
    count = high + endpoint - low
    parameters = np.array(low % 2**64, "Q"), np.array(count - 1, "Q")
    return Recipe(Method("integers", dtype, word_width(count)), parameters)


def _wrapped(values: np.ndarray) -> np.ndarray:
    return np.asarray(values % 2**64 if values.dtype == object else values).astype("Q")


def integers(low: Any, high: Any, dtype: np.dtype, endpoint: bool) -> Recipe:
    """The parameters are `low` modulo 2^64, and the count of values less one."""
    if high is None:
        low, high = 0, low
    if type(low) is int and type(high) is int:
        return _one_range(low, high, dtype, endpoint)
    low, high = whole_numbers("low", low), whole_numbers("high", high)
    if low.ndim == high.ndim == 0:
        return _one_range(int(low), int(high), dtype, endpoint)
    least, greatest = whole_range(dtype)
    wrong = (low > high if endpoint else low >= high) | (low < least)
    wrong |= high > greatest + (not endpoint)
    if wrong.any():
        bad_low, bad_high = _first_where(wrong, low, high)
        _check_range(bad_low, bad_high, dtype, endpoint)
    low = _wrapped(low)
    span = _wrapped(high) - low - np.uint64(not endpoint)
    return Recipe(Method("integers", dtype), (low, span))


def floating(name: str, dtype: np.dtype) -> Method:
    if dtype.char not in "fd":
        raise TypeError(f"dtype must be float32 or float64, not {dtype}")
    return Method(name, dtype)


def fractions(dtype: np.dtype) -> Recipe:
    return Recipe(floating("fractions", dtype))


def uniform(low: Any, high: Any, dtype: np.dtype) -> Recipe:
    """The parameters are `low`, the interval's width and the last number in it."""
    method, given = floating("uniform", dtype), (np.asarray(low), np.asarray(high))
    if any(bound.dtype.kind not in "biufO" for bound in given):
        raise TypeError(f"low and high must be real, not {given[0].dtype} and {given[1].dtype}")
    with np.errstate(all="ignore"):
        low, high = (bound.astype(dtype.char) for bound in given)
        width, last = np.asarray(high - low), np.asarray(np.nextafter(high, low))
    for wrong, cause in (
        (~np.isfinite(width), f"high - low is not finite in {dtype.name}"),
        (given[0] > given[1], "low > high"),
    ):
        if np.any(wrong):
            bad_low, bad_high = _first_where(wrong, *given)
            raise ValueError(f"{cause}: low is {bad_low} and high is {bad_high}")
    return Recipe(method, (low, width, last))

"""Functions that draw from one generator for the whole process."""

from typing import Any

import numpy as np

from opskit.random.deferred import elementwise
from opskit.random.generator import Generator

_made: dict[str, Generator] = {}  # on first use, since it imports numpy.random


def _generator() -> Generator:
    return _made.get("shared") or _made.setdefault("shared", Generator())


def seed(seed: Any = None) -> None:
    """Make this module's functions give the numbers of `Generator(seed)`."""
    _made["shared"] = Generator(seed)


@elementwise
def randint(
    low: Any, high: Any = None, size: Any = None, dtype: Any = int, *, chunks: Any = None
) -> Any:
    """Integers in [low, high), or in [0, low). See `Generator.integers`."""
    return _generator().integers(low, high, size, dtype, chunks=chunks)


def random_(a: Any, low: Any = None, high: Any = None) -> Any:
    """Fill `a` with integers and return it. See `Generator.random_`."""
    return _generator().random_(a, low, high)


@elementwise
def random(size: Any = None, dtype: Any = np.float64, *, chunks: Any = None) -> Any:
    """Floats in [0, 1). See `Generator.random`."""
    return _generator().random(size, dtype, chunks=chunks)


@elementwise
def uniform(
    low: Any = 0.0,
    high: Any = 1.0,
    size: Any = None,
    dtype: Any = np.float64,
    *,
    chunks: Any = None,
) -> Any:
    """Floats in [low, high). See `Generator.uniform`."""
    return _generator().uniform(low, high, size, dtype, chunks=chunks)

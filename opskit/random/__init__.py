"""Unbiased random numbers that are the same on every core count, layout and device.

The stream is Philox4x32-10 in opskit's format version 1. It is not NumPy's stream, and it is not
for cryptography.
"""

from typing import TYPE_CHECKING

import numpy as np

from opskit.random.blocks import philox4x32
from opskit.random.generator import Generator, default_rng
from opskit.random.shared import randint, random, random_, seed, uniform

__all__ = [
    "Generator",
    "default_rng",
    "philox4x32",
    "randint",
    "random",
    "random_",
    "seed",
    "uniform",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """NumPy's names are not passed on, since `seed` would then govern only some draws."""
        advice = (
            f": use numpy.random.{name}, which has its own seed"
            if name in np.random.__all__
            else ""
        )
        raise AttributeError(f"module 'opskit.random' has no attribute {name!r}{advice}")

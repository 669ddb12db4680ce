"""Every loop of every ufunc that has a kernel, from the kernels' records."""

import random
from typing import NamedTuple

import numpy as np
import pytest

import opskit
from opskit.kernels.record import Kernel, catalogue


class Loop(NamedTuple):
    name: str
    codes: str
    kernel: Kernel

    def __str__(self):
        return f"{self.name}-{self.codes.replace('->', '_')}"

    @property
    def inputs(self):
        codes = self.codes.partition("->")[0]
        return [np.dtype(f"{code}8[s]" if code in "mM" else code) for code in codes]


LOOPS = [
    Loop(name, codes, kernel)
    for name, record in catalogue().items()
    if isinstance(getattr(np, name, None), np.ufunc) and hasattr(opskit, name)
    for codes, kernel in record.kernels.items()
]
EXACT_LOOPS = [loop for loop in LOOPS if loop.kernel.ulp is None]


def sampled(cases, count, seed=0):
    """Parameters of which a seeded `count` run by default, and the rest under `exhaustive`."""
    chosen = set(random.Random(seed).sample(range(len(cases)), min(count, len(cases))))
    return [
        pytest.param(case, id=str(case), marks=() if at in chosen else pytest.mark.exhaustive)
        for at, case in enumerate(cases)
    ]

"""A draw in a fused function gives what the plain steps give."""

import numpy as np
import pytest

import opskit
from opskit.random import Generator

N = 2**17
RATES = np.linspace(0, 30, 64)


def compound(rng):
    claims = rng.poisson(RATES, (N // 64, 64))
    return claims * rng.gamma(0.5, 2, claims.shape) + rng.standard_normal(claims.shape, "f")


def shuffled(rng):
    x = rng.poisson(30, N) + 1
    before = x * 2
    rng.shuffle(x)
    return before - x


FORMULAS = {
    "a shuffle": shuffled,
    "several draws": compound,
    "a sum": lambda rng: (rng.binomial(1000, 0.3, N) - 300).sum(),
    "a view": lambda rng: rng.standard_gamma(3, (N // 64, 64)).T[::-2] + 1,
    "a gather": lambda rng: rng.poisson(30, N)[np.arange(N) // 3] * 2,
    "a drawn parameter": lambda rng: rng.poisson(rng.gamma(9, 2, N)) + rng.permutation(N),
}


@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_the_numbers_and_the_state_are_the_same(formula, target):
    fused, plain = Generator(0), Generator(0)
    assert np.array_equal(opskit.fuse(formula)(fused), formula(plain))
    assert fused.state == plain.state

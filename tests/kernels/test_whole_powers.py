"""`x**3` and `x**4` are mostly products, yet have the bits of a power by an array of exponents."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opskit

pytestmark = pytest.mark.parametrize("n", [3, 4])


def by_logarithm(x, n):
    return opskit.power(x, np.full(x.shape, n, x.dtype))


def assert_same_bits(found, expected):
    assert_array_equal(found, expected, strict=True)
    is_number = ~np.isnan(expected)
    assert_array_equal(np.signbit(found[is_number]), np.signbit(expected[is_number]))


def test_every_float32_significand(n):
    x = np.arange(0x3F800000, 0x40000000, dtype="u4").view("f")
    assert "list_marks" in opskit.explain(opskit.power, x, n)
    assert np.array_equal(opskit.power(x, n), by_logarithm(x, n))


def test_float64_results_whose_logarithm_is_least_exact(n):
    x = np.random.default_rng(n).uniform(1.3, 1.6, 2**23) ** (1 / n)
    x[np.arange(x.size) % 2**10 > 2**8] = 1  # so that no piece has too many in doubt
    assert np.array_equal(opskit.power(x, n), by_logarithm(x, n))


@pytest.mark.parametrize("code", "fd")
def test_the_whole_range_among_ordinary_numbers(n, code):
    rng, x = np.random.default_rng(n), np.full(2**20, -1.5, code)
    x[::8] = rng.integers(0, 256, x.nbytes // 8, np.uint8).view(code)
    x[1:7] = 0.0, -0.0, np.inf, -np.inf, np.nan, np.finfo(code).smallest_subnormal
    with np.errstate(all="ignore"):
        assert_same_bits(opskit.power(x, n), by_logarithm(x, n))
        assert_same_bits(opskit.fuse(lambda x: -(x**n))(x), -by_logarithm(x, n))


def test_one_overflow_or_underflow_is_reported(n):
    x = np.linspace(1, 2, 50_000)
    for power in (opskit.power, opskit.fuse(lambda x, n: 1 / (1 + x**n))):
        for value, error in ((1e120, "over"), (1e-120, "under")):
            x[33_333] = value
            with np.errstate(**{error: "raise"}), pytest.raises(FloatingPointError, match="power"):
                power(x, n)


def test_marked_elements_are_found_in_any_layout(n):
    def update(u, scale, power):
        inner = u[1:-1, 1:-1]
        ramp = np.arange(inner.shape[1])
        inner += power(u[2:, 1:-1] * scale, n) - power(u[:-2, 2:] + ramp, n)
        return np.stack([power(u, n), u], -1), power(u.T[::2], n)

    rng = np.random.default_rng(n)
    for columns in (50, 131, 1001):
        u, scale = rng.normal(size=(300, columns)), rng.normal(size=(298, 1))
        expected = update(v := u.copy(), scale, by_logarithm)
        found = opskit.fuse(update)(u, scale, np.power)
        for one, other in zip((u, *found), (v, *expected), strict=True):
            assert_array_equal(one, other)
    x, mask = rng.normal(size=70_001), rng.random(70_001) < 0.5
    expected = np.where(mask, by_logarithm(x, n), x)
    assert_array_equal(opskit.power(x, n, out=x, where=mask), expected)


def test_a_constant_that_is_in_doubt(n):
    x = np.random.default_rng(n).uniform(1, 2, 10_000).astype("f")
    misrounded = x[by_logarithm(x, n) != (x.astype("d") ** n).astype("f")]
    x = np.repeat(misrounded[:4], 50_000)
    assert x.size == 200_000
    assert_array_equal(opskit.fuse(lambda x: x**n + 0)(x), by_logarithm(x, n))

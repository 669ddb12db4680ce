"""The inexact complex operators: bounds against mpmath, special values against NumPy."""

import mpmath
import numpy as np
import pytest

import opskit
from tests.support.loops import LOOPS
from tests.support.oracle import assert_same_bits
from tests.support.values import combinations, ordinary, random_bits

TRUTH = {
    "multiply": lambda x, y: x * y,
    "square": lambda z: z * z,
    "absolute": abs,
    "sign": mpmath.sign,
    "sqrt": mpmath.sqrt,
}
INEXACT = [loop for loop in LOOPS if loop.name in TRUTH and loop.codes[0] in "FD"]


def samples(loop, count):
    rng = np.random.default_rng(0)
    dtype, info = loop.inputs[0], np.finfo(loop.inputs[0])

    def near(size):
        return (rng.uniform(-1, 1, 2 * count) * size).astype(info.dtype).view(dtype)

    for _ in loop.inputs:
        if loop.name in ("multiply", "square"):  # the bound assumes no overflow or underflow
            yield np.concatenate([ordinary(dtype, count, rng), near(2)])
        else:
            ends = near(info.max), near(info.smallest_normal), near(50 * info.smallest_subnormal)
            z = np.concatenate([*ends, near(2), random_bits(dtype, count, rng)])
            yield z[np.isfinite(z) & (z.imag != 0)]


def worst_error(loop, count):
    operands = list(samples(loop, count))
    results, info = getattr(opskit, loop.name)(*operands), np.finfo(loop.inputs[0])
    worst = 0
    with mpmath.workprec(160):
        for ours, *given in zip(results.tolist(), *(x.tolist() for x in operands), strict=True):
            true = mpmath.mpc(TRUTH[loop.name](*map(mpmath.mpc, given)))
            for part, exact in ((ours.real, true.real), (ours.imag, true.imag)):
                size = abs(true if loop.name in ("multiply", "square") else exact)
                if size <= float(info.max):
                    exponent = max(mpmath.frexp(size)[1] - 1, info.minexp)
                    worst = max(worst, mpmath.ldexp(abs(part - exact), info.nmant - exponent))
                    assert not np.isnan(part)
    return worst


@pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("loop", INEXACT, ids=str)
def test_error_is_within_the_bound(loop, count, target):
    assert worst_error(loop, count) <= loop.kernel.ulp


def special_parts(values):
    """Zeros, infinities and NaNs as they are, and the rest by their signs."""
    parts = values.view(np.finfo(values.dtype).dtype)
    return np.where(np.isfinite(parts) & (parts != 0), np.sign(parts), parts)


@pytest.mark.parametrize("loop", INEXACT, ids=str)
def test_special_values_are_numpys(loop, target):
    operands = combinations(*loop.inputs)
    with np.errstate(all="ignore"):
        ours, theirs = (getattr(module, loop.name)(*operands) for module in (opskit, np))
    assert_same_bits(special_parts(ours), special_parts(theirs))


def test_a_product_reports_its_errors(target):
    huge, infinite = np.array([1e200 + 0j]), np.array([complex(np.inf, 0)])
    with pytest.warns(RuntimeWarning, match="overflow encountered in multiply"):
        opskit.multiply(huge, huge)
    with pytest.warns(RuntimeWarning, match="invalid value encountered in square"):
        opskit.square(infinite)


def test_sign_is_a_direction_even_where_the_modulus_overflows(target):
    # NumPy 2.4 answers 1j.
    np.testing.assert_allclose(opskit.sign(np.array([1.5e308 + 1.5e308j])), (1 + 1j) / 2**0.5)

"""The division family where its kernels' error analysis has the least margin."""

import numpy as np
import pytest

import opskit
from tests.support.oracle import assert_matches_numpy
from tests.support.values import random_bits

FAMILY = ["floor_divide", "fmod", "remainder", "divmod"]


@pytest.mark.parametrize("name", [*FAMILY, "divide"])
@pytest.mark.parametrize("code", "?bB")
def test_all_pairs_of_bytes(name, code, target):
    values = np.arange(256).astype(code)
    assert_matches_numpy(name, values[:, None], values)


@pytest.mark.parametrize("name", FAMILY)
@pytest.mark.parametrize("code", "hHiIqQ")
def test_integers_beside_a_multiple(name, code, target):
    rng, info = np.random.default_rng(2), np.iinfo(code)
    for size in {info.bits, min(info.bits, 50), min(info.bits, 51)}:
        x, y = (random_bits(code, 30_000, rng) >> (info.bits - size) for _ in "xy")
        y >>= rng.integers(0, size, y.size, code)
        y[y == 0] = 1
        for step in (-1, 0, 1):
            assert_matches_numpy(name, x - np.fmod(x, y) + np.array(step).astype(code), y)


@pytest.mark.parametrize("name", FAMILY)
@pytest.mark.parametrize("code", "iIqQ")
def test_all_pairs_of_integers_near_a_power_of_two(name, code, target):
    powers = np.uint64(1) << np.arange(np.iinfo(code).bits, dtype="Q")
    near = (powers[:, None] + np.array([-129, -1, 0, 1, 129]).astype("Q")).ravel()
    values = np.concatenate([near, -near]).astype(code)
    assert_matches_numpy(name, np.repeat(values, values.size), np.tile(values, values.size))


@pytest.mark.parametrize("name", FAMILY)
@pytest.mark.parametrize("code", "efd")
def test_floats_beside_a_multiple(name, code, target):
    rng, info = np.random.default_rng(3), np.finfo(code)
    # One size of quotient at a time: a single large one would send its tile to the slow path.
    for power in (1, info.nmant // 2, *range(info.nmant - 3, info.nmant + 3)):
        for scale in (1, info.smallest_normal / 4):
            y = (rng.uniform(-2, 2, 4000) * scale).astype(code)
            x = (y * np.floor(rng.uniform(-0.99, 0.99, y.size) * 2.0**power)).astype(code)
            for near in (x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)):
                assert_matches_numpy(name, near, y)


@pytest.mark.exhaustive
@pytest.mark.parametrize("code", "hH")
def test_all_pairs_of_16_bit_integers(code):
    x = np.arange(2**16).astype(code)
    with opskit.options(engine="parallel"):
        for y in x[1:-1]:
            quotient, rest = opskit.divmod(x, y)
            assert np.array_equal(quotient, x // y)
            assert np.array_equal(rest, x - quotient * y)


@pytest.mark.parametrize("name", FAMILY)
@pytest.mark.parametrize("size", [1, 10, 100_000])
@pytest.mark.parametrize("chosen", ["auto", "parallel"])
def test_zero_division_can_raise_at_every_size(name, size, chosen):
    x, y = np.ones(size, "i4"), np.ones(size, "i4")
    with opskit.options(engine=chosen, zero_division="raise"), np.errstate(all="ignore"):
        getattr(opskit, name)(x, y)
        y[-1] = 0
        with pytest.raises(ZeroDivisionError, match=name):
            getattr(opskit, name)(x, y)
        getattr(opskit, name)(x.astype("f8"), y.astype("f8"))


def test_zero_division_raises_in_methods():
    x = np.array([6, 0])
    with opskit.options(zero_division="raise"):
        for call in (opskit.remainder.reduce, opskit.fmod.accumulate):
            with pytest.raises(ZeroDivisionError):
                call(x)
        with pytest.raises(ZeroDivisionError):
            opskit.floor_divide.outer(x, x)
        with pytest.warns(RuntimeWarning):
            assert opskit.floor_divide.reduce(x.astype(float)) == np.inf


def test_in_place_true_division_of_integers_is_refused(engine):
    a = np.arange(100_000)
    with pytest.raises(TypeError, match="Cannot cast ufunc 'divide' output"):
        opskit.div(a, 2, out=a)
    assert np.array_equal(a, np.arange(100_000))


def test_fmod_of_an_integer_by_a_float_promotes(target):
    assert_matches_numpy("fmod", np.arange(-6, 6).reshape(3, 4), 2.5)


def test_aliases():
    assert opskit.div is opskit.divide is opskit.true_divide
    assert opskit.mod is opskit.remainder

"""datetime64 and timedelta64: mixed units, NaT, and quotients too large for one float."""

import numpy as np
import pytest

import opskit
from tests.support.loops import sampled
from tests.support.oracle import assert_matches_numpy
from tests.support.values import ordinary, random_bits, specials

SIZE = 9001  # too long for NumPy to cast beforehand
UNITS = ("Y", "M", "W", "D", "h", "15m", "s", "7ms", "us", "ns")


def times(dtype, seed=0):
    rng = np.random.default_rng(seed)
    parts = specials(dtype), ordinary(dtype, SIZE, rng), random_bits(dtype, SIZE, rng)
    return rng.permutation(np.concatenate(parts))


def check(name, *args):
    assert opskit.explain(getattr(opskit, name), *args).engine != "numpy"
    assert_matches_numpy(name, *args)


@pytest.mark.parametrize("units", sampled([(a, b) for a in UNITS for b in UNITS if a != b], 5))
def test_timedelta_changes_its_unit(units, target):
    check("astype", times(f"m8[{units[0]}]"), f"m8[{units[1]}]")


@pytest.mark.parametrize(
    ("name", "left", "right"),
    [
        ("add", "M8[D]", "m8[h]"),
        ("subtract", "M8[ns]", "M8[s]"),
        ("less", "M8[W]", "M8[15m]"),
        ("not_equal", "m8[Y]", "m8[M]"),
        ("divmod", "m8[s]", "m8[7ms]"),
        ("divide", "m8[D]", "m8[h]"),
        ("maximum", "m8", "m8[s]"),
        ("add", "M8[s]", "i"),
    ],
)
def test_mixed_units_meet_in_the_finer(name, left, right, target):
    x, y = times(left), times(right, 1)
    check(name, x, np.resize(y, x.size))


def test_a_result_is_cast_to_the_unit_of_out(target):
    x, y = times("M8[ms]"), times("m8[ms]", 1)
    ours, theirs = np.zeros((2, x.size), "M8[s]")
    assert opskit.explain(opskit.add, x, y, out=ours).engine != "numpy"
    opskit.add(x, y, out=ours)
    np.testing.assert_array_equal(ours, np.add(x, y, out=theirs))


def test_calendar_units_are_numpys_to_cast(target):
    months, days = (np.arange(-SIZE, SIZE).astype(f"M8[{unit}]") for unit in "MD")
    assert "calendar" in opskit.explain(opskit.subtract, months, days)
    assert_matches_numpy("subtract", months, days)
    assert_matches_numpy("astype", days, "M8[Y]")
    check("less", days, np.datetime64("1971-03"))  # a scalar is cast beforehand
    check("add", months, np.timedelta64(1, "Y"))


@pytest.mark.parametrize(
    ("name", "left", "right"),
    [("add", "M8[s]", "M8[s]"), ("add", "m8[Y]", "m8[D]"), ("less", "m8[D]", "m8[as]")],
)
def test_units_that_do_not_meet_are_refused(name, left, right, target):
    assert_matches_numpy(name, times(left), times(right))


def test_quotients_are_exact_beside_every_multiple(target):
    rng = np.random.default_rng(0)
    y = rng.integers(2**62, size=10**5) >> rng.integers(62, size=10**5) | 1
    x = rng.integers(-(2**62), 2**62, y.size) // y * y + rng.integers(-1, 2, y.size)
    check("divmod", x.view("m8[ns]"), y.view("m8[ns]"))
    check("divide", x.view("m8[ns]"), -y)


@pytest.mark.parametrize(("name", "factor"), [("multiply", 2.0), ("divide", 0.5)])
def test_a_timedelta_scaled_beyond_int64_is_nat(name, factor, target):
    x = np.array([2**62, -(2**62) - 2**10, 2**62 - 2**9], "m8[s]")
    with pytest.warns(RuntimeWarning, match=f"invalid value encountered in {name}"):
        scaled = getattr(opskit, name)(x, np.full(3, factor))
    np.testing.assert_array_equal(scaled, np.array(["NaT", "NaT", 2**63 - 2**10], "m8[s]"))


def test_a_zero_timedelta_divisor_can_be_made_to_raise():
    x = np.arange(3).astype("m8[s]")
    with opskit.options(zero_division="raise"), pytest.raises(ZeroDivisionError):
        opskit.divmod(x, x)

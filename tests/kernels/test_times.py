"""datetime64 and timedelta64: mixed units, NaT, and quotients too large for one float."""

from functools import partial

import numpy as np
import pytest

import opskit
from opskit.kernels.installed_numpy import CHECKS_TIME_OVERFLOW
from tests.support.loops import sampled
from tests.support.oracle import assert_matches_numpy, assert_same_outcome, outcome, overflows
from tests.support.values import combinations, ordinary, random_bits, specials

SIZE = 9001  # too long for NumPy to cast beforehand
UNITS = ("Y", "M", "W", "D", "h", "15m", "s", "7ms", "us", "ns")


def times(dtype, seed=0):
    rng = np.random.default_rng(seed)
    parts = specials(dtype), ordinary(dtype, SIZE, rng), random_bits(dtype, SIZE, rng)
    return rng.permutation(np.concatenate(parts))


def check(name, *args):
    assert opskit.explain(getattr(opskit, name), *args).engine != "numpy"
    assert_matches_numpy(name, *args)


def check_each(function, *operands):
    """`function(module, *operands)`, of which some elements may overflow."""
    ours, theirs = partial(function, opskit), partial(function, np)
    refused = overflows(theirs, *operands)
    assert overflows(ours, *(x[refused][:3000] for x in operands)).all()
    kept = [x[~refused] for x in operands]
    assert_same_outcome(outcome(ours, *kept), outcome(theirs, *kept), kept)


@pytest.mark.parametrize("units", sampled([(a, b) for a in UNITS for b in UNITS if a != b], 5))
def test_timedelta_changes_its_unit(units, target):
    x, dtype = times(f"m8[{units[0]}]"), f"m8[{units[1]}]"
    assert opskit.explain(opskit.astype, x, dtype).engine != "numpy"
    check_each(lambda module, x: module.astype(x, dtype), x)


@pytest.mark.parametrize(
    ("source", "dtype", "top", "bottom"),
    [("s", "ms", 1000, 1), ("s", "m", 1, 60), ("7ms", "5ms", 7, 5)],
)
def test_a_change_of_unit_at_the_edge_of_int64(source, dtype, top, bottom, target):
    highest, lowest = (2**63 - 1) // top, -((2**63 - bottom) // top)
    x = np.array(
        [highest - 1, highest, min(highest + 1, 2**63 - 1), *range(lowest - 1, lowest + 2)]
    )
    check_each(lambda module, x: module.astype(x, f"m8[{dtype}]"), x.view(f"m8[{source}]"))


@pytest.mark.parametrize(
    ("name", "right"), [("add", "m8[s]"), ("subtract", "m8[s]"), ("multiply", "q")]
)
def test_an_overflow_wraps_or_raises_as_in_this_numpy(name, right, target):
    check_each(lambda module, *x: getattr(module, name)(*x), *combinations("m8[s]", right))


@pytest.mark.skipif(not CHECKS_TIME_OVERFLOW, reason="this NumPy wraps")
@pytest.mark.parametrize(
    "call",
    [
        lambda x: opskit.add(x, x),
        lambda x: opskit.multiply(2, x),
        lambda x: opskit.add.reduce(x),
        lambda x: opskit.add.accumulate(x.reshape(100, -1)),
        opskit.fuse(lambda x: (x + x > x) | (x < x)),
    ],
)
def test_an_overflow_raises_whatever_errstate_says(call, every_target):
    with np.errstate(all="ignore"), pytest.raises(OverflowError, match="Overflow"):
        call(np.full(100_000, 2**62, "m8[s]"))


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
    y = np.resize(y, x.size)
    assert opskit.explain(getattr(opskit, name), x, y).engine != "numpy"
    check_each(lambda module, *x: getattr(module, name)(*x), x, y)


def test_a_result_is_cast_to_the_unit_of_out(target):
    x, y = (ordinary(dtype, SIZE, np.random.default_rng(0)) for dtype in ("M8[ms]", "m8[ms]"))
    x[1] = y[2] = "NaT"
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
def test_a_timedelta_scaled_beyond_int64_is_this_platforms(name, factor, target):
    x = np.array([2**62, -(2**62) - 2**10, 2**62 - 2**9], "m8[s]")
    check(name, x, np.full(3, factor))


def test_a_zero_timedelta_divisor_can_be_made_to_raise():
    x = np.arange(3).astype("m8[s]")
    with opskit.options(zero_division="raise"), pytest.raises(ZeroDivisionError):
        opskit.divmod(x, x)

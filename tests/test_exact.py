"""The exact operators, beyond what their records test."""

import subprocess
import sys

import numpy as np
import pytest

import opskit
from opskit.compiler.graph import code_of
from opskit.frontend.policy import OWN_ANSWERS
from opskit.kernels.record import catalogue
from tests.support.loops import EXACT_LOOPS, sampled
from tests.support.oracle import assert_matches_numpy, assert_same_bits, fault_bits
from tests.support.values import specials

UFUNCS = {u.__name__: u for u in vars(np).values() if isinstance(u, np.ufunc) and not u.signature}
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
HALVES = np.arange(2**16, dtype="H").view("e")
HALVES = np.append(HALVES[~np.isnan(HALVES)], np.float16("nan"))  # less the signalling NaNs


def test_every_loop_of_numpys_has_a_kernel():
    missing = []
    for name, ufunc in (*UFUNCS.items(), ("clip", np._core.umath.clip)):
        for types in ufunc.types:
            is_complex_transcendental = "d" in OWN_ANSWERS.get(name, "") and types[0] in "FD"
            if not set(types) & set("gGO") and not is_complex_transcendental:
                loop = "".join(c if c in "->" else code_of(np.dtype(c)) for c in types)
                missing += [(name, loop)] * (loop not in catalogue().get(name, {}))
    assert not missing


@pytest.mark.parametrize("loop", [x for x in EXACT_LOOPS if x.codes.startswith("e->")], ids=str)
def test_every_float16(loop, target):
    assert_matches_numpy(loop.name, HALVES)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["add", "subtract", "multiply"])
def test_every_float16_with_a_spread_of_others(name, target):
    for others in np.array_split(HALVES[::17], 30):
        assert_matches_numpy(name, HALVES, others[:, None])


WITHOUT_HALF_INSTRUCTIONS = """
import numpy as np, opskit
from tests.support.oracle import assert_matches_numpy
from tests.test_exact import HALVES
with opskit.options(engine="serial"):
    for factor in (1, 0.75, 3.001, 2.0**-9):
        assert_matches_numpy("multiply", HALVES, factor)
"""


def test_float16_needs_no_conversion_instructions(monkeypatch, pytestconfig):
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    command = [sys.executable, "-c", WITHOUT_HALF_INSTRUCTIONS]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)


@pytest.mark.parametrize("case", sampled([(n, d) for n in COMPARISONS for d in "bBqQ"], 3))
def test_comparison_with_a_python_int_of_any_size(case, target):
    (name, dtype), x = case, specials(case[1])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    # In and out of range by turns: a remembered call must not serve the other kind.
    for number in (high + 1, high, low - 1, low, 10**400, high - 1, -(10**400)):
        assert opskit.explain(getattr(opskit, name), x, number).engine != "numpy"
        assert_matches_numpy(name, x, number)
        assert_matches_numpy(name, number, x)


def test_other_operators_refuse_a_python_int_that_does_not_fit(target):
    for number in (1, 300, 2**70):
        assert_matches_numpy("add", specials("b"), number)
    assert_matches_numpy("less", specials("b"), 300, signature="bb->?")


@pytest.mark.parametrize("exponent", [-2, np.array([1] * 9000 + [-(2**63)])])
def test_negative_integer_power_raises(exponent, target):
    with pytest.raises(ValueError, match="Integers to negative integer powers are not allowed"):
        opskit.power(np.arange(9001), exponent)


def test_integer_reciprocal_of_zero_warns(target):
    zero = np.zeros(1, "i")
    assert fault_bits(opskit.reciprocal, zero) == fault_bits(np.reciprocal, zero) != 0


@pytest.mark.parametrize("dtype", "fd")
def test_ldexp_rounds_once_among_subnormals(dtype, target):
    info = np.finfo(dtype)
    x = np.random.default_rng(0).uniform(-1, 1, 200).astype(dtype)
    shifts = np.arange(info.minexp - info.nmant - 3, info.minexp + 3, dtype="i")
    assert_matches_numpy("ldexp", x, shifts[:, None])
    assert_matches_numpy(
        "ldexp", info.smallest_subnormal * x.round(), info.maxexp - shifts[:, None]
    )


@pytest.mark.parametrize(
    ("name", "operands", "expected"),
    [
        ("left_shift", (np.ones(19, "i8"), np.full(19, 64, "i8")), np.zeros(19, "i8")),
        ("equal", (np.array([2**62 + 1], "u8"), np.array([2**62], "i8")), np.array([False])),
        ("add", (np.array([2**60], "u8"), 1), np.array([2**60 + 1], "u8")),
        ("add", (np.array([2**53]), np.array([1])), np.array([2**53 + 1])),
        ("add", (np.array([1, 256], ">u2"), np.array([2, 1], ">u2")), np.array([3, 257], "u2")),
        ("sign", (np.full(64, np.nan),), np.full(64, np.nan)),
    ],
)
def test_inputs_that_other_libraries_get_wrong(name, operands, expected, engine):
    assert_same_bits(getattr(opskit, name)(*operands), expected)


def test_a_product_is_rounded_before_it_is_subtracted(engine):
    a = np.array([4097.0], "f4")
    assert opskit.subtract(opskit.multiply(a, a), opskit.multiply(a, a)) == 0


def test_adding_a_transpose_in_place(engine):
    a = np.arange(360000.0).reshape(600, 600)
    assert_same_bits(a + a.T, opskit.add(a, a.T, out=a))


def test_multiply_keeps_a_mask(engine):
    assert opskit.multiply(np.ma.array([2.0, 9.0], mask=[False, True]), 3).tolist() == [6, None]


def test_auto_weighs_the_operators_cost_and_the_size():
    def engine(name, dtype, size):
        x = np.ones(size, dtype)
        return opskit.explain(getattr(opskit, name), x, x).engine

    with opskit.options(engine="auto"):
        assert engine("gcd", "q", 100) == engine("add", "f", 10**4) == "numpy"
        assert "numpy" not in (engine("gcd", "q", 10**4), engine("add", "e", 10**4))

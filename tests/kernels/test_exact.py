"""The exact operators, beyond what their records test."""

import platform

import numpy as np
import pytest

import opskit
from opskit.ir.graph import code_of
from opskit.kernels.errors import DIVIDE, INVALID
from opskit.kernels.record import catalogue
from tests.support.loops import EXACT_LOOPS, sampled
from tests.support.oracle import assert_matches_numpy, error_flags
from tests.support.processes import run
from tests.support.values import specials

UFUNCS = {u.__name__: u for u in vars(np).values() if isinstance(u, np.ufunc) and not u.signature}
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
HALVES = np.arange(2**16, dtype="H").view("e")
HALVES = np.append(HALVES[~np.isnan(HALVES)], np.float16("nan"))  # less the signalling NaNs
ONLY_ON_X86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs x86")


def test_every_loop_of_numpys_has_a_kernel():
    missing = []
    for name, ufunc in (*UFUNCS.items(), ("clip", np._core.umath.clip)):
        for types in ufunc.types:
            is_complex_transcendental = "d" in catalogue()[name].own_bits and types[0] in "FD"
            if not set(types) & set("gGO") and not is_complex_transcendental:
                loop = "".join(c if c in "->" else code_of(np.dtype(c)) for c in types)
                missing += [(name, loop)] * (loop not in catalogue()[name].kernels)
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
from tests.kernels.test_exact import HALVES
with opskit.options(engine="serial"):
    for factor in (1, 0.75, 3.001, 2.0**-9):
        assert_matches_numpy("multiply", HALVES, factor)

import numba
from opskit.internals.numba_internals import make_declarations
from opskit.kernels.primitives import has_half_instructions
make_declarations()
print(numba.njit(lambda: has_half_instructions())())
"""


@ONLY_ON_X86
def test_float16_needs_no_conversion_instructions():
    assert (
        run(WITHOUT_HALF_INSTRUCTIONS, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == "False"
    )


@pytest.mark.parametrize("case", sampled([(n, d) for n in COMPARISONS for d in "bBqQ"], 3))
def test_comparison_with_a_python_int_of_any_size(case, target):
    (name, dtype), x = case, specials(case[1])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    # In and out of range by turns: a remembered call must not be reused for the other kind.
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
    """NumPy casts 1.0 / 0 to an integer, and what that flags is up to the processor."""
    assert error_flags(opskit.reciprocal, np.zeros(1, "i")) == DIVIDE | INVALID


@pytest.mark.parametrize("dtype", "fd")
def test_ldexp_rounds_once_among_subnormals(dtype, target):
    info = np.finfo(dtype)
    x = np.random.default_rng(0).uniform(-1, 1, 200).astype(dtype)
    shifts = np.arange(info.minexp - info.nmant - 3, info.minexp + 3, dtype="i")
    assert_matches_numpy("ldexp", x, shifts[:, None])
    assert_matches_numpy(
        "ldexp", info.smallest_subnormal * x.round(), info.maxexp - shifts[:, None]
    )


@pytest.mark.parametrize("dtype", "fd")
def test_ldexp_carries_any_exponent_to_any_other(dtype, target):
    """Its factors change at the ends of the normal range; a shift may span that range twice."""
    info = np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp, 7)
    x = np.ldexp(np.random.default_rng(0).uniform(1, 2, exponents.size), exponents).astype(dtype)
    assert_matches_numpy(
        "ldexp", x, np.arange(-3 * info.maxexp, 3 * info.maxexp, dtype="i")[:, None]
    )


def test_auto_weighs_the_operators_cost_and_the_size():
    def engine(name, dtype, size):
        x = np.ones(size, dtype)
        return opskit.explain(getattr(opskit, name), x, x).engine

    with opskit.options(engine="auto"):
        assert engine("gcd", "q", 100) == engine("add", "f", 10**4) == "numpy"
        assert "numpy" not in (engine("gcd", "q", 10**4), engine("add", "e", 10**4))
    with opskit.options(engine="auto", threads=1):
        assert (engine("add", "d", 10**6), engine("gcd", "q", 10**6)) == ("numpy", "serial")


CALLS_THAT_CANNOT_GAIN = """
import sys, numpy as np, opskit
x = np.arange(5000.0)
opskit.where(x > 1, opskit.add(x, 1), opskit.clip(x, 1, 2))
opskit.astype(opskit.round(x.tolist(), 1), int)
assert "numba" not in sys.modules

from opskit.backends.cpu import compilation
x = np.ones(20_000, "f")
opskit.maximum(x, x), opskit.astype(x, "i"), opskit.less(x, 2)
print(compilation.entries.cache_info().misses)
"""


def test_auto_compiles_nothing_for_calls_that_cannot_gain():
    assert run(CALLS_THAT_CANNOT_GAIN) == "0"

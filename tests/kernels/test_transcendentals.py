"""The transcendental functions: error bounds, special values, exact cases and one answer."""

import itertools
import json
import os
import pickle
import subprocess
import sys

import mpmath
import numpy as np
import pytest

import opskit
from opskit.kernels.record import catalogue
from scripts import fit_coefficients, measure_accuracy
from tests.kernels.test_exact import ONLY_ON_X86
from tests.support import accuracy
from tests.support.accuracy import LOOPS, hard_inputs, ours, theirs, ulp_errors, worst_case
from tests.support.digests import digest, pinned
from tests.support.llvm import optimised
from tests.support.loops import sampled
from tests.support.oracle import assert_matches_numpy, assert_same_bits, error_flags
from tests.support.processes import ROOT, finish, start
from tests.support.values import LAYOUTS, combinations, ordinary, random_bits

UNDERFLOW = 4
FLOATS = pytest.mark.parametrize("dtype", "efd")
NEEDS_LONG_DOUBLE = pytest.mark.skipif(not accuracy.HAS_LONG_DOUBLE, reason="no wider reference")
BY_NAME = {str(loop): loop for loop in LOOPS}


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def test_errors_are_measured_in_last_places():
    tiny, huge = np.finfo("f").smallest_subnormal, np.finfo("f").max
    actual = np.array([1, 2, tiny, huge, np.inf, 0.0, np.nan, 1, np.nan], "f")
    true = np.array([1 + 2.0**-24, 2 - 2.0**-23, 0, 1e99, 1e99, -0.0, 1, np.nan, np.nan])
    expected, swept = [0.5, 1, 1, 1, 0, np.inf, np.inf, np.inf, 0], np.empty(true.size)
    assert measure_accuracy.largest_error(actual, -true, -1.0, swept) == np.inf
    assert ulp_errors(actual, true).tolist() == swept.tolist() == expected


@NEEDS_LONG_DOUBLE
@pytest.mark.parametrize("loop", LOOPS, ids=str)
def test_error_is_within_its_bound(loop, target):
    if loop.codes == "e->e":
        operands = [accuracy.every_half()]
    else:
        operands = hard_inputs(loop, 500 if accuracy.is_slow_to_check(loop) else 3000)
    assert opskit.explain(ours(loop.name), *operands).engine != "numpy"
    error, at = worst_case(loop, operands)
    assert error <= loop.kernel.ulp, at


@pytest.mark.parametrize("name", ["log", "log2", "log10"])
def test_the_float16_logarithms_are_those_of_float32_rounded(name, target):
    x = accuracy.every_half()
    assert_same_bits(ours(name)(x), ours(name)(x.astype("f")).astype("e"), [x])


@pytest.mark.parametrize("name", sorted(set(opskit.special.__all__) & set(catalogue())))
def test_special_functions_take_every_half_as_scipy_does(name):
    operands = [accuracy.every_half()] * theirs(name).nin
    actual, expected = ours(name)(*operands), theirs(name)(*operands)
    assert actual.dtype == expected.dtype
    eps = np.finfo(actual.dtype).eps
    floor = eps if name == "gammaln" else 2000 * np.finfo(actual.dtype).smallest_normal
    np.testing.assert_allclose(actual, expected, 2000 * eps, floor)
    assert pickle.loads(pickle.dumps(ours(name))) is ours(name)


@pytest.mark.parametrize("name", ["ndtri", "gammaln", "xlogy"])
def test_special_functions_have_scipys_dtypes(name):
    operands = [True, 1, 0.5, *(np.ones(2, code) for code in ("?", "b", "H", "i", "f", ">f4", "d"))]
    for some in itertools.product(operands, repeat=theirs(name).nin):
        assert ours(name)(*some).dtype == theirs(name)(*some).dtype, some


def test_huge_angles_against_mpmath(target):
    """One for each exponent, so every digit of 2/pi counts, and none rests on the C library."""
    x = np.ldexp(np.random.default_rng(0).uniform(0.5, 1, 1000), np.arange(25, 1025))
    x = np.append(x, accuracy.NEAREST_TO_HALF_PI)
    for name in ("sin", "cos", "tan"):
        with mpmath.workprec(80):
            for angle, actual in zip(x.tolist(), ours(name)(x).tolist(), strict=True):
                assert abs(getattr(mpmath, name)(angle) - actual) < np.spacing(abs(actual)), angle


def test_huge_float32_angles_at_both_ends_of_each_exponent(target):
    """The digits of 2/pi are chosen by bands of exponents."""
    powers = np.ldexp(np.float32(1), np.arange(16, 127))
    x = np.concatenate([powers, np.nextafter(2 * powers, 0), [np.finfo("f").max]])
    for name in ("sin", "cos", "tan"):
        assert worst_case(BY_NAME[f"{name}-f_f"], [x])[0] <= 1


def _landmarks(x):
    """Keeps NaN, infinities and signs. A subnormal counts as zero, which SciPy's expit gives."""
    parts = x.view(np.finfo(x.dtype).dtype)
    is_normal = abs(parts) >= np.finfo(parts.dtype).smallest_normal
    return np.where(np.isfinite(parts), np.copysign(is_normal, parts), parts)


@pytest.mark.parametrize("loop", LOOPS, ids=str)
def test_special_values_and_warnings_are_numpys(loop, target):
    operands, functions = combinations(*loop.inputs), (ours(loop.name), theirs(loop.name))
    operands = [x[~accuracy.scipy_overflows(loop.name, operands[0])] for x in operands]
    if sys.platform == "win32" and (loop.codes[0] in "FD" or loop.name in ("hypot", "logaddexp2")):
        pytest.skip("Windows' C library has other flags for NaN, and other signs near zero")
    assert_same_bits(*(_landmarks(function(*operands)) for function in functions))
    for at in range(operands[0].size):
        one = [x[at : at + 1] for x in operands]
        actual, expected = (error_flags(f, *one, under="ignore") & ~UNDERFLOW for f in functions)
        if loop.name == "power" and np.isinf(one[1]):
            expected = 0  # as IEEE 754 has it, and NumPy too unless it uses AVX-512
        assert actual == expected, one


@pytest.mark.parametrize(
    ("name", "operands", "reported"),
    [
        ("exp", [-720.0], True),
        ("exp", [-1e300], True),
        ("exp", [-700.0], False),
        ("exp", [-np.inf], False),
        ("exp2", [-1030.5], True),
        ("exp2", [-1030.0], False),
        ("exp2", [-1080.0], True),
        ("power", [1e-200, 1.6], True),
        ("power", [0.0, 1.6], False),
        ("power", [0.3, np.inf], False),
        ("logaddexp", [0.0, -800.0], True),
        ("logaddexp", [0.0, -np.inf], False),
    ],
)
def test_underflow_is_reported_on_request(name, operands, reported):
    """NumPy is no oracle here: it reports the exact `exp2(-1030.0)` unless it uses AVX-512."""
    assert error_flags(ours(name), *(np.array([x]) for x in operands)) == UNDERFLOW * reported


@FLOATS
def test_logarithms_of_whole_powers_are_exact(dtype, target):
    info = np.finfo(dtype)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    powers = np.ldexp(1.0, twos).astype(dtype)
    assert_same_bits(opskit.log2(powers), twos.astype(dtype))
    assert_same_bits(opskit.exp2(twos.astype(dtype)), powers)
    tens = np.arange(np.ceil(np.log10(info.smallest_normal)), np.log10(info.max), dtype=int)
    assert_same_bits(opskit.log10(np.array([f"1e{n}" for n in tens], dtype)), tens.astype(dtype))


@FLOATS
def test_roots_and_powers_that_fit_are_exact(dtype, target):
    whole = 2 ** (np.finfo(dtype).nmant + 1)
    roots = np.arange(-int(whole ** (1 / 3)), int(whole ** (1 / 3)))
    assert_same_bits(opskit.cbrt((roots**3).astype(dtype)), roots.astype(dtype))

    cases = [(b, n, b**n) for b in range(-300, 300) for n in range(54) if abs(b**n) <= whole]
    base, exponent, power = np.array(cases, dtype).T
    assert_same_bits(opskit.power(base, exponent), power)
    assert_same_bits(opskit.float_power(base, exponent), power.astype("d"))

    m, n = np.tril_indices(30, -1)
    for unit in (1, np.finfo(dtype).smallest_subnormal, 2.0 ** (np.finfo(dtype).maxexp - 11)):
        a, b, c = np.array([m * m - n * n, 2 * m * n, m * m + n * n], dtype) * unit
        assert_same_bits(opskit.hypot(a, b), c)


@pytest.mark.parametrize("dtype", "fd")
def test_values_at_zero_and_one_are_exact(dtype, target):
    at_zero = {"exp": 1, "cos": 1, "cosh": 1, "erfc": 1, "ndtr": 0.5, "expit": 0.5}
    at_one = {"arcsin": np.pi / 2, "arctan": np.pi / 4}
    for x, cases in ((0, at_zero | {"arccos": np.pi / 2}), (1, at_one), (-1, {"arccos": np.pi})):
        for name, value in cases.items():
            assert_same_bits(ours(name)(np.full(3, x, dtype)), np.full(3, value, dtype))


@FLOATS
@pytest.mark.parametrize("exponent", [2, 1, 0.5, 0, -1])
def test_power_by_a_common_scalar_has_numpys_bits(exponent, dtype, target):
    rng = np.random.default_rng(0)
    anything = accuracy.every_half() if dtype == "e" else random_bits(dtype, 5000, rng)
    for x in (*combinations(dtype), ordinary(dtype, 5000, rng), anything):
        with np.errstate(all="warn", under="ignore"):
            assert_matches_numpy("power", x, exponent)


@pytest.mark.parametrize("loop", LOOPS, ids=str)
def test_digest(loop, target):
    assert digest(loop) == pinned()[str(loop)]


@pytest.mark.parametrize("loop", sampled(LOOPS, 12))
def test_digest_on_one_thread(loop):
    with opskit.options(engine="serial"):
        assert digest(loop) == pinned()[str(loop)]


@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param(
            ["exp-e_e", "log-d_d", "sin-f_f", "tan-d_d", "power-dd_d", "cbrt-f_f", "erfc-f_f"],
            id="some",
        ),
        pytest.param(list(BY_NAME), id="all", marks=pytest.mark.exhaustive),
    ],
)
def test_digests_on_a_generic_processor(chosen):
    """On x86 it has neither wide vectors nor instructions for fma, rounding and float16."""
    setting = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "OPSKIT_ENGINE": "serial"}
    command = [sys.executable, "-m", "tests.support.digests", *chosen]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | setting)
    assert json.loads(printed) == {name: pinned()[name] for name in chosen}


@pytest.mark.parametrize("name", ["exp-f_f", "sin-d_d", "cos-f_f", "arctan2-dd_d", "exp-D_D"])
def test_a_result_depends_on_neither_size_layout_nor_neighbours(name):
    """Random bits send their whole tile through the slow path; alone, most elements avoid it."""
    function, operands = ours(BY_NAME[name].name), hard_inputs(BY_NAME[name], 40)
    together = function(*operands)
    alone = np.array([function(*one) for one in zip(*operands, strict=True)])
    assert_same_bits(alone, together, operands)
    for arrange in LAYOUTS.values():
        assert_same_bits(function(*map(arrange, operands)), together, operands)


@pytest.mark.parametrize("loop", [loop for loop in LOOPS if loop.kernel.attempt], ids=str)
def test_a_tile_of_ordinary_numbers_gets_the_same_bits(loop, target):
    """Alone, a value is given the kernel's `attempt`; among the others, its fast path."""
    function, (x,) = ours(loop.name), hard_inputs(loop, 40)
    assert_same_bits(np.array([function(one) for one in x]), function(x), [x])


def test_the_simd_loop_is_interleaved():
    """The hint rests on how Numba emits a loop, and nothing else would show that it was lost."""
    with opskit.options(engine="serial"):
        source = opskit.explain(opskit.special.erf, np.ones(9000)).source
    steps = [
        optimised(text, "cpu").count("@llvm.fma.v")
        for text in (source, source.replace("interleave(4)", "pass"))
    ]
    assert steps[0] > steps[1]


@ONLY_ON_X86
@pytest.mark.parametrize(("name", "is_wide"), [("exp", True), ("negative", False)])
def test_only_a_compute_bound_kernel_takes_512_bits_on_intel(name, is_wide):
    """Compiled for such a processor, and never run."""
    with opskit.options(engine="serial"):
        source = opskit.explain(getattr(opskit, name), np.ones(9000)).source
    script = "from tests.support.llvm import optimised\n"
    script += f"print(optimised({source!r}, 'cpu'))"
    intel = {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": ""}
    module = finish(start("-c", script, **intel))
    assert ("store <8 x double>" if is_wide else "store <4 x double>") in module


def has_complex_loop(name):
    return any(types.endswith("D") for types in theirs(name).types)


@pytest.mark.parametrize("name", [name for name in accuracy.NAMES if has_complex_loop(name)])
def test_a_complex_loop_without_a_kernel_falls_back(name):
    operands = [np.full(3, 0.3 + 0.4j)] * theirs(name).nin
    falls_back = "D" not in catalogue()[name].own_bits
    assert (opskit.explain(ours(name), *operands).engine == "numpy") == falls_back
    if falls_back:
        assert_same_bits(ours(name)(*operands), theirs(name)(*operands))


def test_the_table_of_errors_is_current():
    """`python -m scripts.measure_accuracy NAME` writes a missing row."""
    assert list(measure_accuracy.published_rows()) == LOOPS


@pytest.mark.exhaustive
def test_the_script_reproduces_the_coefficients():
    assert fit_coefficients.source() == fit_coefficients.TARGET.read_text()

"""Each distribution against SciPy's, and its arguments against NumPy's."""

import inspect
import re

import numpy as np
import pytest
from scipy import special, stats

from opskit.random import Generator

SIZE, UNLIKELY = 2**19, 1e-4
# The probabilities at which bins end, far into both tails.
TAIL = np.array([2e-5, 1e-4, 1e-3, 5e-3])
LEVELS = np.concatenate([TAIL, np.linspace(0.02, 0.98, 49), 1 - TAIL[::-1]])

LAWS = {
    "normal": (stats.norm, [(0, 1), (-1e10, 1e-2), (0, 1e300)]),
    "lognormal": (lambda m, s: stats.lognorm(s, scale=np.exp(m)), [(0, 1), (-5, 100), (3, 1e-9)]),
    "exponential": (lambda scale: stats.expon(scale=scale), [(1,), (1e-300,)]),
    "gamma": (
        lambda shape, scale: stats.gamma(shape, scale=scale),
        [(1e-4, 1), (0.05, 1e9), (0.999, 1), (1, 2), (1.001, 1), (3, 0.1), (500, 1), (1e5, 1)],
    ),
    "chisquare": (stats.chi2, [(0.1,), (1,), (2,), (7,)]),
    "beta": (
        stats.beta,
        [(1e-3, 2e-3), (0.5, 0.5), (0.2, 9), (3, 0.4), (1, 1), (2, 5), (1e6, 3), (1e5, 1e5)],
    ),
    "standard_t": (stats.t, [(0.1,), (1,), (2.5,), (30,), (1e15,)]),
    "poisson": (stats.poisson, [(1e-4,), (0.5,), (9.999,), (10,), (14.05,), (321.7,), (1e5,)]),
    "binomial": (
        stats.binom,
        [(1, 0.3), (19, 0.5), (20, 0.5), (23, 0.46), (100, 0.95), (1000, 0.6), (10**15, 2e-14)],
    ),
}
CASES = [(name, case) for name, (_, cases) in LAWS.items() for case in cases]
NAMES = [*LAWS, "standard_normal", "standard_exponential", "standard_gamma"]


def assert_is_distributed_as(drawn, law):
    edges = law.ppf(LEVELS)
    if drawn.dtype.kind == "f":  # floats are too coarse at either end of a gamma or a beta
        edges = edges[((abs(edges) > 1e-306) | (edges < 0)) & (abs(edges - 1) > 1e-10)]
    edges = np.unique(edges[law.sf(edges) > 1e-5])
    found = np.bincount(np.searchsorted(edges, drawn), minlength=edges.size + 1)
    expected = np.diff(law.cdf(edges), prepend=0, append=1) * drawn.size
    assert edges.size
    assert stats.chisquare(found, expected).pvalue > UNLIKELY


@pytest.mark.parametrize(("name", "parameters"), CASES, ids=str)
def test_the_distribution_is_scipys(name, parameters, target):
    drawn = getattr(Generator(CASES.index((name, parameters))), name)(*parameters, SIZE)
    assert_is_distributed_as(drawn, LAWS[name][0](*parameters))
    ranks = stats.rankdata(drawn[:50_000])
    assert abs(np.corrcoef(ranks[1:], ranks[:-1])[0, 1]) < 0.02


def test_float32_has_the_same_distributions(target):
    assert_is_distributed_as(Generator(0).standard_normal(SIZE, "f"), stats.norm())
    assert_is_distributed_as(Generator(1).standard_exponential(SIZE, "f"), stats.expon())
    assert_is_distributed_as(Generator(2).standard_gamma(2.5, SIZE, "f"), stats.gamma(2.5))


def test_float32_tails_go_beyond_24_bits(target):
    """Of 2**29 draws, about 4 normals and 32 exponentials."""
    generator, out, normals, exponentials = Generator(0), np.empty(2**20, "f"), 0, 0
    for _ in range(2**9):
        generator.standard_normal(dtype="f", out=out)
        normals += int(out.max() > 5.768) + int(out.min() < -5.768)
        exponentials += int(generator.standard_exponential(dtype="f", out=out).max() > 16.64)
    assert 1 <= normals <= 12
    assert 15 <= exponentials <= 52


@pytest.mark.parametrize(
    ("name", "parameters", "mean", "variance"),
    [
        ("poisson", [1e12], 10**12, 1e12),
        ("poisson", [2.0**63 - 2.0**40], 2**63 - 2**40, 2.0**63),
        ("binomial", [2**63 - 1, 0.75], 3 * 2**61, 3 * 2.0**59),
        ("binomial", [10**18, 1e-6], 10**12, 1e12),
        ("standard_gamma", [1e12], 1e12, 1e12),
        ("standard_gamma", [1e24], 1e24, 1e24),
        ("standard_t", [np.inf], 0, 1),
    ],
)
def test_huge_parameters_tend_to_the_normal(name, parameters, mean, variance, target):
    drawn = getattr(Generator(1), name)(*parameters, SIZE)
    assert_is_distributed_as((drawn - mean) / variance**0.5, stats.norm())
    if drawn.dtype.kind == "i":  # a float64 would leave the low bits empty
        assert stats.chisquare(np.bincount(drawn % 64, minlength=64)).pvalue > UNLIKELY


def test_the_hat_covers_every_probability():
    """Else BTRS would be biased, by less than a sample shows. Poisson's law is the least rate."""
    means = np.concatenate([np.arange(10, 30, 0.03), np.geomspace(30, 1e4, 50)])[:, None]
    for r in (1e-9, 0.01, 0.1, 0.3, 0.46, 0.5):
        n = np.ceil(means / r)
        m, s = n * r, np.sqrt(n * r * (1 - r))
        b = 1.15 + 2.53 * s
        a, k = 0.0248 * b + 0.01 * r - 0.0873, np.floor(m + s * np.linspace(-6, 6, 80))
        far = abs(k - m) + 0.5  # the end of k's interval at which the hat is lowest
        x = (half := a / b + 0.25 + far / (2 * b)) - np.sqrt(half**2 - far / (2 * b))
        hat = (2.83 + 5.1 / b) * s / (a / (0.5 - x) ** 2 + b)
        assert (stats.binom.pmf(k, n, r) / stats.binom.pmf(np.floor(m + r), n, r) < hat).all()


def test_the_ends_of_the_parameters_ranges(target):
    g, n = Generator(2), 5000
    with np.errstate(all="raise"):
        for drawn, value in [
            (g.normal(3, 0, n), 3),
            (g.lognormal(1e3, 1, n), np.inf),
            (g.exponential(0, n), 0),
            (g.gamma(0, 1, n), 0),
            (g.gamma(5e-324, 1, n), 0),
            (g.gamma(1.7e308, 1, n), 1.7e308),
            (g.gamma(np.inf, 1, n), np.inf),
            (g.standard_gamma(1e300, n, "f"), np.inf),
            (g.beta(1.7e308, 1.7e308, n), 0.5),
            (g.poisson(0, n), 0),
            (g.binomial(0, 0.5, n), 0),
            (g.binomial(2**63 - 1, 0, n), 0),
            (g.binomial(2**63 - 1, 1, n), 2**63 - 1),
        ]:
            assert (drawn == value).all()
        coins = g.beta(1e-320, 3e-320, n)
    assert set(coins) == {0, 1}
    assert abs(coins.mean() - 0.25) < 0.02
    # Where the square has overflowed, but not the draw itself.
    assert abs(np.isinf(g.standard_t(0.002, n)).mean() - special.exp10(-308.25 * 0.002)) < 0.02


@pytest.mark.parametrize("name", [name for name in LAWS if name not in ("poisson", "binomial")])
def test_a_nan_parameter_gives_nan(name, target):
    parameters = np.array([[np.nan, 0.5, 2, -np.nan], [2, 2, np.nan, 0.5]])[: len(LAWS[name][1][0])]
    drawn = getattr(Generator(3), name)(*parameters)
    assert np.array_equal(np.isnan(drawn), np.isnan(parameters).any(0))


REFUSED = [
    ("normal", 0, -1),
    ("normal", 0, -0.0),
    ("lognormal", 0, [np.nan, -1]),
    ("exponential", [0, -0.0]),
    ("standard_gamma", -1e-300),
    ("gamma", [1, -1], 1),
    ("gamma", 1, -np.inf),
    ("beta", 0, 1),
    ("beta", 1, [np.nan, 0]),
    ("chisquare", 0),
    ("standard_t", [1, -1]),
    ("poisson", -1),
    ("poisson", np.nan),
    ("poisson", [1, np.nan]),
    ("poisson", 9.2233720065e18),
    ("binomial", -1, 0.5),
    ("binomial", 5, 1.01),
    ("binomial", [5, 6], [0.5, -0.1]),
    ("binomial", 5, np.nan),
]


@pytest.mark.parametrize("call", REFUSED, ids=str)
def test_a_parameter_out_of_range_gets_numpys_error_and_changes_nothing(call):
    name, *parameters = call
    with pytest.raises(ValueError, match=r"[<>]|large") as numpys:
        getattr(np.random.default_rng(0), name)(*parameters)
    generator, out = Generator(4), np.ones(2, "q" if name in ("poisson", "binomial") else "d")
    with pytest.raises(ValueError, match=re.escape(str(numpys.value))):
        getattr(generator, name)(*parameters, out=out)
    assert generator.state == Generator(4).state
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda g: g.normal(1j), TypeError, "must be real"),
        (lambda g: g.normal(None), TypeError, "NoneType"),
        (lambda g: g.poisson("1"), TypeError, "lam must be real"),
        (lambda g: g.binomial(2.5, 0.5), ValueError, "whole number"),
        (lambda g: g.binomial(2**63, 0.5), OverflowError, "int64"),
        (lambda g: g.standard_normal(3, "e"), TypeError, "float32 or float64"),
        (lambda g: g.normal(out=np.ones(3, "f")), TypeError, "out has dtype float32"),
        (lambda g: g.beta([1, 2], 1, 3), ValueError, "broadcast"),
        (lambda g: g.gamma(1, 1, -1), ValueError, "negative"),
    ],
)
def test_other_refusals(call, error, cause):
    with pytest.raises(error, match=cause):
        call(generator := Generator(5))
    assert generator.state == Generator(5).state


@pytest.mark.parametrize("name", NAMES)
def test_shapes_and_types_are_numpys(name, target):
    count = len(LAWS[name][1][0]) if name in LAWS else int(name == "standard_gamma")
    for first, size in [(1, None), (1, ()), (1, (2, 0)), ([1, 1], None), ([[1], [1]], (3, 2, 4))]:
        parameters = [first, first][:count]
        ours, theirs = (
            getattr(g, name)(*parameters, size=size) for g in (Generator(), np.random.default_rng())
        )
        assert (type(ours), np.shape(ours)) == (type(theirs), np.shape(theirs))
        assert np.result_type(ours) == np.result_type(theirs)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="it has no signatures")
@pytest.mark.parametrize("name", [*NAMES, "permutation", "shuffle", "choice"])
def test_signatures_start_as_numpys(name):
    ours, theirs = (
        [(x.name, x.default) for x in inspect.signature(getattr(g, name)).parameters.values()]
        for g in (Generator(), np.random.default_rng())
    )
    assert ours[: len(theirs)] == theirs

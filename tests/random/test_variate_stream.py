"""The distributions' numbers: the documented methods, their digests, and what they ignore."""

import hashlib

import numpy as np
import pytest
from mpmath import mp
from scipy.stats import poisson

import opskit
from opskit.backends.planning import plan_for
from opskit.ir.builder import Builder
from opskit.random import Generator
from opskit.runtime.options import current
from tests.support.loops import sampled
from tests.support.values import LAYOUTS
from tests.support.variates import Variates

SHAPES = np.array([0.01, 0.5, 1, 1.001, 2.5, 40, 1e6, 1e12])
RATES = np.array([0, 1e-3, 0.7, 9.99, 10, 14.05, 999.5, 2.0**62])
TRIALS = np.array([0, 1, 19, 20, 1000, 10**6, 10**12, 2**62])
CHANCES = np.array([1, 0.3, 0.5, 0.5, 0.995, 0.7, 1e-12, 0.25])
PARAMETERS = {
    "standard_gamma": [SHAPES],
    "beta": [SHAPES, SHAPES[[1, 0, 2, 1, 4, 2, 7, 3]]],
    "standard_t": [SHAPES + 0.1],
    "poisson": [RATES],
    "binomial": [TRIALS, CHANCES],
}
SEED = 8381  # it has a 32-bit word near each end, which float32 extends
WEIGHTS = np.arange(64) / 2016

# These may never change.
DIGESTS = {
    "normal": (lambda g: g.normal(-1, 3, 9999), "43be43346bb9be6d"),
    "normal float32": (lambda g: g.standard_normal(9999, "f"), "1d6658984e4bc9f3"),
    "normal float32 tails": (
        lambda g: Generator(SEED).standard_normal(2**18, "f"),
        "1aa0284784a9553f",
    ),
    "lognormal": (lambda g: g.lognormal(-1, 3, 9999), "2c9324bf1f7a8d0f"),
    "exponential": (lambda g: g.exponential(3, 9999), "1566f1dcf375cce5"),
    "exponential float32": (lambda g: g.standard_exponential(9999, "f"), "f146536a2aa17f81"),
    "gamma": (lambda g: g.gamma(SHAPES, 3, (2000, 8)), "033af09571e53942"),
    "gamma float32": (lambda g: g.standard_gamma(2.5, 9999, "f"), "535462780c52e6bd"),
    "chisquare": (lambda g: g.chisquare(3, 9999), "c64db261e804d091"),
    "beta": (lambda g: g.beta(*PARAMETERS["beta"], (2000, 8)), "8e7a75b9e4f3579d"),
    "standard_t": (lambda g: g.standard_t(SHAPES, (2000, 8)), "43adc98e1a110515"),
    "poisson": (lambda g: g.poisson(RATES, (2000, 8)), "8b11adfc36109a9c"),
    "binomial": (lambda g: g.binomial(TRIALS, CHANCES, (2000, 8)), "1c943fc8ffde9224"),
    "permutation": (lambda g: g.permutation(70_000), "970ccd887e35a7e8"),
    "choice": (lambda g: g.choice(64, 9999, p=WEIGHTS), "0492c3dc93630e15"),
    "sample": (lambda g: g.choice(10**15, 9999, False), "736e02cb489fa3f0"),
    "weighted sample": (lambda g: g.choice(64, 60, False, WEIGHTS), "4455ec43a1a19cc7"),
}


def assert_is_pinned(name):
    draw, digest = DIGESTS[name]
    assert hashlib.sha256(draw(Generator(2011).advance(2)).tobytes()).hexdigest()[:16] == digest, (
        "seeds and saved states rely on these numbers: undo the change, and do not pin it anew"
    )


@pytest.mark.parametrize("name", DIGESTS)
def test_the_draws_are_pinned(name, target):
    assert_is_pinned(name)


@pytest.mark.parametrize("name", sampled(list(DIGESTS), 3))
def test_the_draws_are_pinned_on_one_thread(name):
    with opskit.options(engine="serial"):
        assert_is_pinned(name)


def assert_follows(drawn, indices, reference, ulps):
    with mp.workprec(200):
        expected = np.array([drawn.dtype.type(reference(int(i))) for i in indices])
    tolerance = ulps * np.finfo(drawn.dtype).eps if ulps else 0
    assert (abs(drawn[indices] - expected) <= tolerance * abs(expected)).all()


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("name", ["standard_normal", "standard_exponential"])
def test_inversion_follows_the_format(name, dtype, target):
    words = Generator(SEED).integers(0, 2**32, 2**18, "I")
    ends = [words.argmin(), words.argmax()]
    assert (words[ends] + np.uint32(256) < 512).all()
    drawn, formula = getattr(Generator(SEED), name)(2**18, dtype), getattr(Variates(SEED), name)
    indices = np.flatnonzero(abs(drawn[:200]) > 0.3).tolist()
    assert_follows(drawn, [*indices, *ends], lambda i: formula(i, dtype), 4)
    nearest = abs(drawn).argmin()  # where the rounding of u shows
    assert abs(drawn[nearest] - formula(int(nearest), dtype)) < np.finfo(dtype).eps


@pytest.mark.parametrize("name", PARAMETERS)
def test_each_element_follows_the_format(name, target):
    parameters = [np.tile(x, 30) for x in PARAMETERS[name]]
    drawn, formula = getattr(Generator(1), name)(*parameters), getattr(Variates(1), name)
    ulps = 1000 if drawn.dtype.kind == "f" else 0  # a power magnifies the error of its base
    assert_follows(
        drawn, range(240), lambda i: formula(i, *(x[i].item() for x in parameters)), ulps
    )


def test_the_derived_draws_are_their_formulas(target):
    def draw(name, *parameters):
        return getattr(Generator(2), name)(*parameters, size=999)

    z, gamma = draw("standard_normal"), draw("standard_gamma", 2.5)
    assert np.array_equal(draw("normal", -1, 3), -1 + 3 * z)
    assert np.array_equal(draw("lognormal", -1, 3), opskit.exp(-1 + 3 * z))
    assert np.array_equal(draw("exponential", 3), 3 * draw("standard_exponential"))
    assert np.array_equal(draw("gamma", 2.5, 3), 3 * gamma)
    assert np.array_equal(draw("chisquare", 5), 2 * gamma)
    assert np.array_equal(Generator(2).standard_gamma(2.5, 999, "f"), gamma.astype("f"))


@pytest.mark.parametrize("name", PARAMETERS)
def test_an_element_depends_on_its_own_parameters_alone(name, target):
    """A scalar parameter takes a kernel for its own case, and an array one for them all."""
    together = getattr(Generator(3), name)(*PARAMETERS[name], (1500, 8))
    for column, parameters in enumerate(zip(*PARAMETERS[name], strict=True)):
        alone = getattr(Generator(3), name)(*parameters, (1500, 8))
        assert np.array_equal(alone[:, column], together[:, column])
    assert getattr(Generator(3), name)(*parameters) == alone[0, 0]
    for size in (1, 7, 9, 33, 2049):
        assert np.array_equal(getattr(Generator(3), name)(*parameters, size), alone.ravel()[:size])


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layout_changes_nothing(layout, target):
    shapes = np.tile(SHAPES, (700, 1))
    expected, out = Generator(4).standard_gamma(shapes), layout(shapes.copy())
    assert np.array_equal(Generator(4).standard_gamma(out), expected)
    assert Generator(4).standard_gamma(out, out=out) is out
    assert np.array_equal(out, expected)


def test_parameters_may_overlap_the_result(target):
    a = np.tile(SHAPES, 2000)
    expected = Generator(5).standard_gamma(a[::-1].copy())
    assert np.array_equal(Generator(5).standard_gamma(a[::-1], out=a), expected)


def run(nodes, *inputs):
    """What `nodes(builder, *loads)` gives."""
    builder, operands = Builder(), [*inputs, None]
    loads = [builder.load(slot, x.dtype) for slot, x in enumerate(inputs)]
    builder.store(len(inputs), nodes(builder, *loads))
    plan_for(builder.finish(), operands, current.get(), 1).run(operands)
    return operands[-1]


@pytest.mark.parametrize(("word", "dtype"), ["If", "Qd"])
def test_words_of_all_zeros_or_all_ones_give_finite_draws(word, dtype):
    top, dtype = np.iinfo(word).max, np.dtype(dtype)
    place = [np.zeros(1, "Q")] * 3 * (word == "I")
    words = np.array([0, top, top // 2, top // 2 + 1], word)
    u = run(lambda b, *x: b.call("centred", dtype, *x), words, *place)
    z = run(lambda b, x: b.call("normal_variate", dtype, x), u)
    e = run(lambda b, x: b.call("exponential_variate", dtype, x), u)
    assert np.isfinite([z, e]).all()
    assert z[0] < -6.2 < 6.2 < z[1]
    assert e[0] > 22 > 1e-9 > e[1] > 0
    np.testing.assert_allclose([*z[2:], *e[2:]], [0, 0, np.log(2), np.log(2)], atol=1e-7)


def test_the_greatest_fraction_gives_a_possible_count():
    u, rates = np.array([1 - 2.0**-53]), np.linspace(0, 9.99, 1000)
    counts = run(lambda b, *x: b.call("small_poisson", np.dtype("q"), *x), u, rates)
    assert (poisson.sf(counts, rates) < 1e-14).all()
    assert (poisson.pmf(counts, rates) > 1e-19).all()
    n = np.arange(20)[:, None]
    counts = run(lambda b, *x: b.call("small_binomial", np.dtype("q"), *x), u, n, rates / 20)
    assert (counts <= n).all()

"""Permutations, shuffles and samples."""

import collections
import itertools
import math

import numpy as np
import pytest
from scipy.stats import chisquare

from opskit.random import Generator, sampling
from tests.support.stream import Stream
from tests.support.values import LAYOUTS

WEIGHTS = np.array([0, 0.5, 0.3, 0, 0.15, 0.05, 0])


@pytest.mark.parametrize(("length", "count"), [(0, 0), (1, 1), (300, 300), (99, 20), (400, 24)])
def test_a_permutation_follows_the_format(length, count):
    items, stream = list(range(length)), Stream(0)
    for i in range(length):
        j = i + stream.below(length - i, i)
        items[i], items[j] = items[j], items[i]
    assert Generator(0).permutation(length).tolist() == items
    assert Generator(0).choice(length, count, replace=False).tolist() == items[:count]


def test_a_sparse_sample_is_the_start_of_the_permutation():
    assert np.array_equal(
        Generator(1).choice(90_000, 5_500, False), Generator(1).permutation(90_000)[:5_500]
    )
    huge = Generator(1).choice(2**63, 5, False)
    assert huge.tolist() == [i + Stream(1).below(2**63 - i, i) for i in range(5)]


def test_every_order_is_equally_likely():
    generator = Generator(2)
    found = collections.Counter(generator.permutation(4).tobytes() for _ in range(6000))
    assert len(found) == 24
    assert chisquare(list(found.values())).pvalue > 1e-3


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", ["b", "e", "f", "q", "D"])
def test_a_shuffle_applies_the_permutation(layout, dtype):
    for shape, axis in [((99,), 0), ((9, 11), 0), ((9, 11), -1), ((3, 11, 3), 1), ((5, 0), 0)]:
        x = np.arange(math.prod(shape)).astype(dtype).reshape(shape)
        expected, shuffled = x.take(Generator(3).permutation(shape[axis]), axis), layout(x.copy())
        assert np.array_equal(Generator(3).permutation(shuffled, axis), expected)
        assert np.array_equal(shuffled, x)
        assert Generator(3).shuffle(shuffled, axis) is None
        assert np.array_equal(shuffled, expected)


def test_a_shuffle_of_other_containers(tmp_path):
    order, words = Generator(4).permutation(50), [str(i) * i for i in range(50)]
    pairs = [[i, i] for i in range(50)]
    for x in (words[:], pairs, collections.deque(words), bytearray(range(50))):
        expected = [x[i] for i in order]
        Generator(4).shuffle(x)
        assert list(x) == expected

    mapped = np.memmap(tmp_path / "items", "i", "w+", shape=50)
    mapped[:] = range(50)
    masked = np.ma.array(np.arange(50), mask=np.arange(50) % 3 == 0)
    for x in (*(np.array(words, kind) for kind in "OUT"), mapped, masked):
        expected = x[order].tolist()
        Generator(4).shuffle(x)
        assert x.tolist() == expected

    table = np.array([(i, i, i) for i in range(50)], "i,h,d")
    Generator(4).shuffle(table[["f0", "f2"]])
    assert table.tolist() == [(j, i, j) for i, j in enumerate(order)]


@pytest.mark.parametrize(("length", "size"), [(1, 9), (7, 1), (7, 5000), (3000, 5), (3000, 20_000)])
def test_a_choice_follows_the_format(length, size):
    p = np.random.default_rng(0).random(length) ** 20 * (np.arange(length) % 3 == 0)
    sums = np.cumsum(p := p / p.sum())
    expected = np.searchsorted(sums / sums[-1], Generator(5).random(size), "right")
    assert np.array_equal(Generator(5).choice(length, size, p=p), expected)
    assert np.array_equal(Generator(5).choice(length, size), Generator(5).integers(0, length, size))
    with np.errstate(divide="ignore"):
        order = np.argsort(Generator(5).standard_exponential(length) / p)[: min(size, length // 3)]
    assert np.array_equal(Generator(5).choice(length, order.size, False, p), order)


def test_an_item_of_weight_0_is_never_drawn():
    found = np.bincount(Generator(6).choice(7, 10**5, p=WEIGHTS), minlength=7)
    assert not found[WEIGHTS == 0].any()
    assert chisquare(found[WEIGHTS > 0], WEIGHTS[WEIGHTS > 0] * 10**5).pvalue > 1e-3
    choice = sampling.Choice(sampling.population_of(7, 0), (3,), True, WEIGHTS)
    assert choice.population.pick(np.array([0, 0.8, 1 - 2.0**-53])).tolist() == [1, 4, 5]
    with np.errstate(all="raise"):
        assert Generator(6).choice(4, 2, False, [-0.0, 5e-324, 1, 0]).tolist() == [2, 1]


def test_a_weighted_sample_draws_one_item_after_another():
    generator, pairs = Generator(7), list(itertools.permutations(np.flatnonzero(WEIGHTS), 2))
    found = collections.Counter(tuple(generator.choice(7, 2, False, WEIGHTS)) for _ in range(5000))
    expected = [5000 * WEIGHTS[i] * WEIGHTS[j] / (1 - WEIGHTS[i]) for i, j in pairs]
    assert chisquare([found[pair] for pair in pairs], expected).pvalue > 1e-3


def test_ties_favour_no_order(monkeypatch):
    def with_equal_times(recipe, shape, stream, drawn=sampling.draw_array):
        return np.ones(shape) if recipe.method.name == "race" else drawn(recipe, shape, stream)

    monkeypatch.setattr(sampling, "draw_array", with_equal_times)
    generator, p = Generator(8), np.full(4, 0.25)
    found = collections.Counter(tuple(generator.choice(4, 2, False, p)) for _ in range(1200))
    assert len(found) == 12
    assert chisquare(list(found.values())).pvalue > 1e-3


@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize("size", [None, (), 0, 2, (1, 2)], ids=str)
@pytest.mark.parametrize(
    ("a", "axis"),
    [(3, 0), ([1.5, 2, 3], 0), (["a", "b", "c"], -1), ([{}, {}, {}], 0), (np.ones((2, 3, 4)), 1)],
)
def test_the_shapes_and_types_of_a_choice_are_numpys(a, axis, size, replace):
    for p in (None, np.array([0.1, 0.2, 0.7], "f")):
        ours, theirs = (
            g.choice(a, size, replace, p, axis) for g in (Generator(), np.random.default_rng())
        )
        assert (type(ours), np.shape(ours)) == (type(theirs), np.shape(theirs))
        assert np.asarray(ours).dtype == np.asarray(theirs).dtype


@pytest.mark.parametrize("replace", [True, False])
def test_a_choice_fills_out(replace):
    a, out = np.arange(40.0).reshape(2, 10, 2), np.zeros((2, 3, 2, 4))[..., ::2]
    assert Generator(9).choice(a, None, replace, axis=1, out=out) is out
    assert np.array_equal(out, a[:, Generator(9).choice(10, (3, 2), replace)])


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda g: g.choice(4, 3, False, [0, 0.5, 0.5, 0]), ValueError, "Fewer non-zero"),
        (lambda g: g.choice(3, 4, False), ValueError, "larger sample"),
        (lambda g: g.choice(0), ValueError, "positive integer"),
        (lambda g: g.choice([], 1), ValueError, "cannot be empty"),
        (lambda g: g.choice(3.0), ValueError, "sequence or an integer"),
        (lambda g: g.choice(2**63 + 1), ValueError, "int64"),
        (lambda g: g.choice(3, -1), ValueError, "negative"),
        (lambda g: g.choice(3, p=[1, 0]), ValueError, "same size"),
        (lambda g: g.choice(2, p=[[1, 0]]), ValueError, "1-dimensional"),
        (lambda g: g.choice(2, p=[np.nan, 1]), ValueError, "NaN"),
        (lambda g: g.choice(2, p=[-1, 2]), ValueError, "non-negative"),
        (lambda g: g.choice(2, p=[0.5, 0.4999]), ValueError, "sum to 1"),
        (lambda g: g.choice(2, p=[1e308, 1e308]), ValueError, "sum to 1"),
        (lambda g: g.choice(2, 3, out=np.ones(2, "q")), ValueError, "out has"),
        (lambda g: g.choice(2, out=np.ones(2)), TypeError, "out has dtype"),
        (lambda g: g.permutation(2.0), np.exceptions.AxisError, "dimension 0"),
        (lambda g: g.shuffle(np.ones(2), 1), np.exceptions.AxisError, "axis 1"),
        (lambda g: g.shuffle(np.broadcast_to(1, 3)), ValueError, "read-only"),
        (lambda g: g.shuffle((1, 2)), TypeError, "not tuple"),
        (lambda g: g.shuffle([[1], [2]], 1), NotImplementedError, "ndarray"),
    ],
)
def test_a_refusal_leaves_the_state(call, error, cause):
    with pytest.raises(error, match=cause):
        call(generator := Generator(10))
    assert generator.state == Generator(10).state


def test_each_call_takes_one_position():
    g = Generator(11)
    g.permutation(0), g.permutation([1, 2]), g.shuffle([]), g.choice(0, 0), g.choice(7, 9)
    g.choice(7, 2, False), g.choice(7, 2, False, WEIGHTS), g.choice(7, 2, True, WEIGHTS)
    assert g.state["position"] == 8

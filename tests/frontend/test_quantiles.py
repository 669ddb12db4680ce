"""The quantiles against NumPy's: bits, dtypes, memory order, warnings and errors."""

import tracemalloc

import numpy as np
import pytest

import opskit
from opskit.backends.cpu.threads import pool
from tests.support.oracle import (
    assert_matches_numpy,
    assert_same_bits,
    assert_same_outcome,
    outcome,
    since_numpy,
)
from tests.support.values import LAYOUTS

NAMES = ["median", "quantile", "percentile", "nanmedian", "nanquantile", "nanpercentile"]
METHODS = """
    inverted_cdf averaged_inverted_cdf closest_observation interpolated_inverted_cdf hazen weibull
    linear median_unbiased normal_unbiased lower higher midpoint nearest
""".split()  # noqa: SIM905
QS = [0.3, 0.5, 0, 1, [0, 1], np.float32(0.7), np.array(0.25), np.linspace(0, 1, 9), [0.9, 1e-3]]
QS += [np.array([0.1, 0.5], "f")]


def table(shape, code, rng, nans=0.0):
    if np.dtype(code).kind != "f":
        limits = np.iinfo(code)
        return rng.integers(
            limits.min // 2, limits.max // 2 if limits.min else limits.max, shape, code
        )
    a = np.array((rng.normal(size=shape) * 9).round(rng.choice([0, 9])) + 0.0, code)
    a[rng.random(shape) < nans] = np.nan
    return a


def random_call(rng):
    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    name, rank = one_of(*NAMES), rng.integers(4)
    shape = tuple(one_of(1, 2, 3, 4, 9, 20) for _ in range(rank))
    shape = one_of(shape, shape, shape, (3, 700, 2), (40_001,), (20_000, 2))
    a = table(shape, one_of(*"ddddfffebBhHiIlL"), rng, one_of(0, 0.02, 0.3, 0.9))
    axes = tuple(int(x) for x in rng.permutation(a.ndim)[: rng.integers(1, 3)])
    axis = one_of(None, axes, *axes) if a.size < 9000 else one_of(None, 0)
    keywords = {"axis": axis, "keepdims": one_of(False, False, True)}
    args = (one_of(*LAYOUTS.values())(a),)
    if "median" not in name:
        q = one_of(*QS)
        args += (q if "quantile" in name else [100 * x for x in q] if type(q) is list else 100 * q,)
        keywords["method"] = one_of("linear", *METHODS)
    return name, args, keywords


@pytest.mark.parametrize("seed", range(4))
def test_random_calls(seed, target):
    rng = np.random.default_rng(seed)
    for _ in range(400):
        name, (a, *q), keywords = random_call(rng)
        before, native = a.copy(), a if a.dtype.isnative else a.astype(a.dtype.newbyteorder())
        ours = outcome(getattr(opskit, name), a, *q, **keywords)
        if not np.asarray(ours.result).dtype.isnative:  # as NumPy leaves it, if it runs the call
            native = a
        assert_same_outcome(ours, outcome(getattr(np, name), native, *q, **keywords))
        assert_same_bits(a, before)


@pytest.mark.parametrize("method", METHODS)
def test_every_count_of_numbers(method, engine):
    a = np.random.default_rng(0).normal(size=(33, 32))
    a[np.triu_indices(32)] = np.nan
    for rows in (a, a[5:]):
        assert_matches_numpy("nanquantile", rows, np.arange(41) / 40, axis=1, method=method)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("axis", [None, 1])
def test_infinities_and_overflows(name, axis, target):
    top = np.finfo(float).max
    a = np.array([[1, np.inf, np.inf], [-np.inf, np.nan, np.inf], [top] * 3, [-top, top, np.nan]])
    for rows in (a, a[:1], a[1:2], a[2:3], a[3:], a[:, :2], np.tile(a, 201)):
        assert_matches_numpy(name, rows, *[0.5] * ("median" not in name), axis=axis)


@pytest.mark.parametrize("others", [1e9, np.nan, -np.nan])
def test_a_sample_that_misleads(others, engine):
    a = np.random.default_rng(0).normal(size=(2, 61_000))
    a[0, ::61] = others  # the very elements from which a long row's bounds are guessed
    for name in ("median", "nanmedian"):
        assert_matches_numpy(name, a, axis=1)


@since_numpy(2, 4)
@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_runs_lists_and_maps_too(name, tmp_path):
    a, q = table((400, 100), "d", np.random.default_rng(1), 0.001), [0.5] * ("median" not in name)
    np.save(tmp_path / "a.npy", a)
    function, expected = getattr(opskit, name), getattr(np, name)(a, *q, axis=0)
    with opskit.options(engine="auto"):
        for given in (a.tolist(), np.load(tmp_path / "a.npy", mmap_mode="r")):
            assert "select_in_block" in opskit.explain(function, given, *q, axis=0).source
            assert_same_bits(function(given, *q, axis=0), expected)
        out = np.empty(100)
        assert function(a, *q, axis=0, out=out) is out
        assert_same_bits(out, expected)
        assert "too few" in opskit.explain(function, a[:9], *q).reason
        assert "MaskedArray" in opskit.explain(function, np.ma.array(a), *q).reason


@pytest.mark.parametrize(
    "wrong",
    [{"q": 1.5}, {"q": np.nan}, {"axis": 2}, {"axis": (0, 0)}, {"method": "median"}, {"out": 3}],
    ids=str,
)
def test_numpy_words_a_refusal(wrong, target):
    for name in ("quantile", "nanquantile"):
        assert_matches_numpy(name, np.ones((9, 9)), **{"q": 0.5} | wrong)


@pytest.mark.parametrize("axis", [0, 1])
def test_memory_stays_at_a_block_for_each_thread(axis, target):
    a = np.ones((1000, 1000))
    opskit.nanquantile(a, 0.5, axis)
    tracemalloc.start()
    opskit.nanquantile(a, 0.5, axis)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000 * (2 + pool().size())


def test_the_gpu_refuses_by_name():
    with opskit.options(engine="cuda"), pytest.raises(TypeError, match="median cannot run on the"):
        opskit.median(np.ones(9))


def test_the_nanmedian_of_large_halves_and_of_a_broadcast_array_is_numpys():
    plane = np.random.default_rng(0).normal(size=(30, 41))
    for x in (np.full((4000, 10), 40_000, "e"), np.broadcast_to(plane, (40, 30, 41))):
        with np.errstate(over="ignore"), opskit.options(engine="parallel"):
            ours, theirs = opskit.nanmedian(x, -1), np.nanmedian(x, -1)
        assert np.array_equal(ours, theirs) and ours.strides == theirs.strides

"""The statistics in compiled kernels: accuracy, one order, memory, containers and the GPU."""

import random
import tracemalloc
import warnings

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import opskit
from tests.compositions.test_statistics import assert_agree, outcome
from tests.support.oracle import assert_matches_numpy, assert_same_bits

nan, inf = np.nan, np.inf


def table(shape=(300, 1000), nans=0.1):
    rng = np.random.default_rng(0)
    return np.where(rng.random(shape) < nans, nan, rng.normal(3, 2, shape))


def test_a_count_of_float32_does_not_stall():
    ones = np.broadcast_to(np.float32(1), 2**25)
    assert (opskit.nanmean(ones), opskit.nanstd(ones)) == (1, 0)


@pytest.mark.parametrize("repeats", [1, 2**18 + 1])
def test_a_large_mean_cancels_no_digits(repeats):
    assert opskit.var(np.tile(1e9 + np.arange(3.0), repeats)) == 2 / 3


def test_traps_of_small_arrays(interpreted):
    assert_same_bits(opskit.nansum(np.full(4, 2**30, np.int32)), np.int64(2**32))
    assert_same_bits(opskit.mean(np.full(4, 2**62)), np.float64(2**62))
    assert (opskit.argmax([2, nan, 3, nan]), opskit.nanargmax([1, 7, 7, 0])) == (1, 1)
    assert opskit.argmax(np.asfortranarray([[0, 7], [7, 0]])) == 1
    for name in ("var", "nanvar"):
        assert_matches_numpy(name, [1.0, 2.0], ddof=2)
    for name in ("nanargmin", "nanmin"):
        assert_matches_numpy(name, np.array([[1, 2], [nan, nan]]), axis=1)


def test_the_same_bits_however_it_runs():
    a = table()
    results = [opskit.nanstd(a, 1), opskit.nanstd(a, 1), opskit.fuse(np.nanstd)(a, 1)]
    results.append(np.concatenate([opskit.nanstd(rows, 1) for rows in np.split(a, 10)]))
    with opskit.options(engine="serial"):
        results.append(opskit.nanstd(a, 1))
    for result in results:
        assert_same_bits(result, results[0])
    assert_allclose(results[0], np.nanstd(a, 1), 1e-14)


@pytest.mark.parametrize("name, axis", [("nanmean", 1), ("var", None), ("nanargmax", 1)])
def test_a_repeated_call_sees_new_values_and_reports_again(name, axis):
    ours, theirs, a = getattr(opskit, name), getattr(np, name), table(nans=0)
    for value in (1, nan, 2, inf, nan):
        a = a + 1
        a[7] = value
        assert_agree(name, outcome(ours, a, axis), outcome(theirs, a, axis))
    with warnings.catch_warnings(record=True, action="always") as caught:
        opskit.nanmean(a, 1)
    assert [w.filename for w in caught] == [__file__]


@pytest.mark.parametrize("name", ["nanstd", "nanargmax", "var"])
def test_no_copy_of_the_input(name):
    a, function = table((1024, 2048)), getattr(opskit, name)
    function(a, 1)
    tracemalloc.start()
    try:
        for call in (function, opskit.fuse(getattr(np, name))):
            call(a, 1)
        assert tracemalloc.get_traced_memory()[1] < a.nbytes / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["argmax", "nanargmax"])
def test_the_search_of_a_long_array(name):
    size = 2**18 + 77
    for places in ([0], [2**14 - 1, 2**14], [size - 78, size - 1], [size - 1], [size - 77]):
        for rest, value in ((0, 1), (0, nan), (nan, -inf), (nan, nan), (nan, 1)):
            a = np.full(size, float(rest))
            a[places] = value
            with opskit.options(engine="parallel"):
                assert_matches_numpy(name, a)
    with opskit.options(engine="parallel"):
        assert_matches_numpy(name, table(), keepdims=True)


def test_dense_rows_are_searched_in_one_kernel():
    a = np.random.default_rng(0).normal(size=(3000, 200))
    with opskit.options(engine="auto", threads=2):
        assert [x.loop for x in opskit.explain(opskit.argmax, a, 1).kernels] == ["argmax.reduce"]
        fused = opskit.fuse(lambda x: x.argmin(1) + (x * x).argmax(1), strict=True)
        assert_array_equal(opskit.argmax(a, 1), a.argmax(1), strict=True)
        assert_array_equal(fused(a), fused.__wrapped__(a), strict=True)


@pytest.mark.parametrize(
    ("name", "columns", "axis", "has_kernel"),
    [
        ("max", 2**15, 1, False),
        ("max", 512, 1, True),
        ("max", 100, 0, True),
        ("argmin", 4096, 1, False),
        ("argmin", 100, 1, True),
        ("argmin", 4096, 0, True),
        ("argmin", 100, None, False),
    ],
)
def test_numpy_keeps_a_small_extreme_only_if_it_has_few_rows(name, columns, axis, has_kernel):
    a = np.random.default_rng(0).random((2**17 // columns, columns), "f")
    with opskit.options(engine="auto", threads=2):
        assert bool(opskit.explain(getattr(opskit, name), a, axis).kernels) is has_kernel
        assert_matches_numpy(name, a, axis)


def test_computed_terms_have_the_same_order():
    fused = opskit.fuse(lambda a, mean, axis: np.square(a - mean).sum(axis))
    draw, rng = random.Random(0), np.random.default_rng(0)
    for _ in range(150):
        shape = [draw.choice([1, 2, 3, 9, 33, 70, 257, 600, 4100, 9000]) for _ in range(3)]
        if np.prod(shape) <= 2**19:
            a, axis = rng.normal(size=shape), draw.choice([0, 1, 2, (1, 2), (0, 2)])
            a = draw.choice([a, a[:, ::-1], a[..., : max(1, shape[2] - 1)]])
            a[tuple(map(draw.randrange, a.shape))] = draw.choice([1, 1, nan, 1e200])
            mean = rng.normal(size=a.sum(axis, keepdims=True).shape)
            with opskit.options(engine="parallel"):
                ours = outcome(fused, a, mean, axis)
            theirs = outcome(
                lambda *x: opskit.add.reduce(np.square(x[0] - x[1]), x[2]), a, mean, axis
            )
            assert_same_bits(ours[0], theirs[0])
            assert ours[1:] == theirs[1:]


@pytest.mark.parametrize("name", ["allclose", "array_equal"])
def test_a_comparison_stops_at_the_first_difference(interpreted, name):
    a, function = table((600, 500), nans=0), getattr(opskit, name)
    for place in ((0, 0), (9, 499), (10, 0), (74, 3), (75, 0), (599, 499)):
        b = a.copy()
        b[place] = nan
        assert function(a, b) is False and function(b.T, a.T) is False
        assert function(b, b.copy(), equal_nan=True) is True
    assert function(a, a[:, :1] * 0 + a) is True
    assert function(a * 0, a[0] * 0) is (name == "allclose")
    early, late = (opskit.explain(function, a, x).kernels for x in (a + 1, b))
    assert len(early) == 1 < len(late)


SOFTMAX = ["softmax", "log_softmax", "logsumexp"]


@pytest.mark.parametrize("name", SOFTMAX)
def test_softmax_and_its_kin_are_scipys(interpreted, name):
    ours, theirs = getattr(opskit.special, name), getattr(scipy.special, name)
    rows = [
        [0, -40, -inf],
        [1e4, 1e4, 3],
        [inf, 0, 1],
        [-inf] * 3,
        [nan, 1, 2],
        [-1e4, -1e4 - 1, -2e4],
    ]
    for a in (np.array(rows), np.array(rows, "f").T, np.arange(6).reshape(2, 3)):
        for axis in (None, 0, -1, (0, 1)):
            with np.errstate(all="ignore"):
                our, their = opskit.fuse(theirs, strict=True)(a, axis), theirs(a, axis)
                assert_same_bits(ours(a, axis), our)
            assert (type(our), our.dtype) == (type(their), their.dtype)
            assert_allclose(our, their, 10 * np.finfo(their.dtype).eps, 1e-40)


def test_logsumexp_with_weights(interpreted):
    a = np.array([[1, 2, 3], [5, 5, -1], [inf, 0, 1], [-inf, -inf, -inf], [9, 9, 9.0]])
    for b in (2, -0.5, [1, -1, 0.5], [0, 1, -1], np.arange(15).reshape(5, 3), np.float32(3)):
        for keywords in ({"axis": 1}, {"axis": 1, "keepdims": True, "return_sign": True}):
            ours, theirs = (m.special.logsumexp(a, b=b, **keywords) for m in (opskit, scipy))
            assert_allclose(ours, theirs, 1e-14, strict=True)


def test_a_table_is_standardised_in_one_kernel(interpreted):
    def standardised(x):
        return (x - np.nanmean(x, 1, keepdims=True)) / np.nanstd(x, 1, keepdims=True)

    with warnings.catch_warnings(action="default"):
        said = opskit.explain(opskit.fuse(standardised, strict=True), a := table())
        assert_allclose(opskit.fuse(standardised)(a), standardised(a), 1e-9)
    assert sum(f"{a.size} elements" in x.reason for x in said.kernels) == 1 and not said.breaks


def test_other_objects_get_what_numpy_gives_them():
    pd, xr, da = map(pytest.importorskip, ("pandas", "xarray", "dask.array"))
    a = table((5, 4))
    others = pd.Series(a[0]), xr.DataArray(a), np.ma.masked_invalid(a), a.view(np.recarray)
    for x in (*others, a.astype(object), a.astype("g"), a.tolist()):
        for name in ("sum", "nanmean", "std", "cumsum", "argmax"):
            (ours, *our), (theirs, *their) = (outcome(getattr(m, name), x, 0) for m in (opskit, np))
            assert (type(ours), our) == (type(theirs), their)
            assert_allclose(np.asarray(ours, float), np.asarray(theirs, float), 1e-14)
    lazy = opskit.nanstd(da.from_array(a, 2), axis=1)
    assert isinstance(lazy, da.Array)
    assert_allclose(lazy.compute(), np.nanstd(a, axis=1))


ON_THE_GPU = [("nanmean", 1)]
MORE = [(x, axis) for x in ("mean", "nanstd", "nanmin", "ptp", "nanargmax") for axis in (0, None)]


@pytest.mark.parametrize(
    "name, axis", ON_THE_GPU + [pytest.param(*x, marks=pytest.mark.exhaustive) for x in MORE]
)
def test_on_the_gpu(gpu, name, axis):
    a, function = table((40, 30), nans=0.1 * name.startswith("nan")), getattr(opskit, name)
    with opskit.options(engine="serial"):
        expected = function(a, axis)
    assert_array_equal(gpu.to_host(function(gpu.to_device(a), axis)), expected, strict=True)
    assert_same_bits(function(a, axis), expected)


@pytest.mark.exhaustive
def test_comparisons_and_softmax_on_the_gpu(gpu):
    a = table((40, 30), nans=0)
    x, y = gpu.to_device(a), gpu.to_device(a + 1e-9)
    assert opskit.allclose(x, y) is True and opskit.array_equal(x, y) is False
    for name in SOFTMAX:
        result = getattr(opskit.special, name)(x, 1)
        assert_allclose(gpu.to_host(result), getattr(scipy.special, name)(a, 1), 1e-13)

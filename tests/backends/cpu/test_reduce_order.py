"""Float sums and products: accurate, in one order on every engine, and over any graph."""

import math
from unittest.mock import patch

import numpy as np
import pytest

import opskit
from opskit.backends.cuda.arrays import NotOnGpuError, as_operand
from opskit.runtime.plan_cache import plans
from tests.support.oracle import assert_same_bits, assert_same_outcome, outcome
from tests.support.trees import in_order, lanes_of
from tests.support.values import LAYOUTS, ordinary

# Reduced along the middle axis: short and ragged rows, strips, and several runs.
SHAPES = [(1, n, 1) for n in (1, 3, 127, 128, 200, 513, 4097, 70_001, 300_000)]
SHAPES += [(50, 7, 3), (3, 70, 2), (2, 1500, 3), (3, 70, 200), (1, 600, 513), (2, 3, 1100)]
# Small trees, of which the CPU finishes many at a time.
SMALL = [
    (700, 3, 1),
    (70, 100, 1),
    (70, 200, 1),
    (9, 520, 1),
    (40, 3, 50),
    (20, 65, 9),
    (5, 9, 300),
]


def terms(shape, dtype="d"):
    return ordinary(dtype, math.prod(shape), np.random.default_rng(0)).reshape(shape)


def expected(a, combine=np.add):
    return in_order(a.swapaxes(0, 1), lanes_of(*a.shape[1:], a.dtype), combine)


@pytest.mark.parametrize("shape", SHAPES + SMALL, ids=str)
def test_one_order_on_any_number_of_threads(shape):
    a = terms(shape)
    total, factors = expected(a), 1 + a / 2**12
    for setting in ({"engine": "auto"}, {"engine": "serial"}, {"engine": "parallel"}):
        with opskit.options(**setting):
            assert_same_bits(opskit.add.reduce(a, 1), total)
    assert_same_bits(opskit.multiply.reduce(factors, 1), expected(factors, np.multiply))


@pytest.mark.parametrize("shape", [(3, 130, 1), (1, 70_001, 1), (2, 1500, 3)], ids=str)
def test_the_order_in_float32_and_beside_nan(shape, target):
    a = terms(shape, "f")
    assert_same_bits(opskit.add.reduce(a, 1), expected(a))
    a[0, 77] = np.nan
    assert_same_bits(opskit.add.reduce(a, 1), expected(a))


@pytest.mark.parametrize("second", [1, 8, 64, 512, 4096, 69_999])
def test_overflow_at_any_level_is_reported(second, target):
    a = np.zeros(70_000)
    a[[0, second]] = 1e308
    for same in (a, np.repeat(a, 2)[::2]):
        with pytest.warns(RuntimeWarning, match="overflow encountered in reduce"):
            assert opskit.add.reduce(same) == np.inf


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_same_order_on_the_gpu(shape, gpu):
    a = terms(shape)
    assert_same_bits(gpu.to_host(opskit.add.reduce(gpu.to_device(a), 1)), expected(a))


@pytest.mark.parametrize("layout", sorted(set(LAYOUTS) - {"fortran"}))
def test_only_the_order_of_the_axes_in_memory_counts(layout, every_target):
    a = terms((2, 1500, 3))
    assert_same_bits(opskit.add.reduce(LAYOUTS[layout](a), 1), expected(a))
    assert_same_bits(opskit.add.reduce(LAYOUTS[layout](a).T, 1), expected(a).T)


@pytest.mark.parametrize("shape", [*SMALL, (2, 5000, 1), (2, 700, 20), (2, 20, 600)], ids=str)
def test_gaps_along_any_axis_change_no_bit(shape, target):
    a = terms(shape)
    for axis in range(3):
        padded = np.concatenate([a, a + np.nan], axis)[tuple(map(slice, shape))]
        strided = np.repeat(a, 2, axis).swapaxes(0, axis)[::2].swapaxes(0, axis)
        for same in (padded, strided, np.flip(np.flip(a, axis).copy(), axis)):
            assert_same_bits(opskit.add.reduce(same, 1), expected(a))


@pytest.mark.parametrize("shape", [(1, 2**21 + 64, 1), (21_000, 100, 1), (1, 2100, 1100)], ids=str)
def test_more_runs_than_threads_need(shape, engine):
    a = terms(shape)
    assert_same_bits(opskit.add.reduce(a, 1), expected(a))


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("shape", [(70, 100, 1), (2, 300_000, 1), (1, 90, 600)], ids=str)
def test_a_product_has_the_same_bits_however_its_factors_are_scaled(shape, dtype, target):
    info, rng = np.finfo(dtype), np.random.default_rng(1)
    a, shifts = rng.uniform(1, 1.0001, shape).astype(dtype), np.zeros(shape, "i")
    shifts[:, :16], shifts[:, -16:] = info.maxexp - 2, 2 - info.maxexp
    shifts[:, 20], shifts[:, 30:32], a[:, 20] = info.minexp - 10, (10 - info.minexp) // 2, 1
    with patch.dict(plans, clear=True):  # or an earlier failure would skip the plain attempt
        assert_same_bits(*(opskit.multiply.reduce(x, 1) for x in (a, np.ldexp(a, shifts))))


def test_complex_products_agree_with_the_gpu(gpu):
    a = np.exp(1j * terms((5, 700)))
    a[0, 3], a[1, 5], a[2] = np.inf, 0, -1
    keywords = {"axis": 1, "where": terms((700,)) > -1}
    on_gpu = outcome(opskit.multiply.reduce, a, **keywords)
    with opskit.options(engine="parallel"):
        assert_same_outcome(on_gpu, outcome(opskit.multiply.reduce, a, **keywords))
    np.testing.assert_allclose(on_gpu.result[1:], np.prod(a[1:], **keywords), rtol=1e-13)


@pytest.mark.parametrize("shape", [(10**6,), (10**6, 3), (10**4, 1100)])
def test_sums_are_as_accurate_as_pairwise(shape, target):
    total = opskit.add.reduce(np.full(shape, 0.1, "f"))
    exact = shape[0] * float(np.float32(0.1))
    assert np.abs(total.astype("d") - exact).max() <= 2e-7 * exact


def test_float16_is_summed_in_float32(target):
    assert opskit.add.reduce(np.ones((5000, 2), "e")).tolist() == [5000, 5000]


@pytest.mark.parametrize("shape", [(70, 5, 1), (3, 700, 1), (2, 90, 600)], ids=str)
def test_a_complex_product_has_the_same_bits_however_its_factors_are_scaled(shape, target):
    a = np.exp(1j * terms(shape))
    scaled = a.copy()
    scaled[:, :2] *= 2.0**900
    scaled[:, -2:] *= 2.0**-900
    with patch.dict(plans, clear=True):  # or an earlier failure would skip the plain attempt
        assert_same_bits(*(opskit.multiply.reduce(x, 1) for x in (a, scaled)))


def test_a_product_that_is_subnormal_on_its_way_loses_no_bit(target):
    a = np.ones(64)
    a[::16] = 1e-160 / 3, 1e-160, 1e160, 1e160
    with patch.dict(plans, clear=True):
        assert opskit.multiply.reduce(a) == pytest.approx(1 / 3, rel=1e-15)


def test_keywords_on_the_device(gpu):
    a = np.rint(terms((6, 70, 5))).transpose(1, 2, 0)
    on_device, mask = gpu.to_device(a), a[0] > 0
    for keywords in ({"axis": (0, 2), "keepdims": True}, {"axis": 1, "initial": 2}, {"axis": None}):
        total = gpu.to_host(opskit.add.reduce(on_device, **keywords))
        theirs = outcome(np.asarray, np.add.reduce(a, **keywords))
        assert_same_outcome(theirs._replace(result=total), theirs)
    masked = opskit.add.reduce(on_device, where=gpu.to_device(mask))
    assert np.array_equal(gpu.to_host(masked), a.sum(0, where=mask))
    assert gpu.to_host(opskit.add.reduce(gpu.to_device(a[:0, 0]), initial=3)).tolist() == [3] * 6
    first = as_operand(on_device).rearranged(lambda view: view[0])
    opskit.add.reduce(on_device, out=first)
    assert np.array_equal(gpu.to_host(on_device)[0], a.sum(0))
    assert opskit.explain(opskit.add.reduce, on_device).engine == "cuda"


def test_outer_on_the_device(gpu):
    x, y = terms((3, 4)), terms((5,))
    assert_same_bits(gpu.to_host(opskit.add.outer(*map(gpu.to_device, (x, y)))), np.add.outer(x, y))


def test_refusals_on_the_device(gpu):
    a = gpu.to_device(np.ones((0, 3)))
    with pytest.raises(np.exceptions.AxisError):
        opskit.add.reduce(a, 2)
    with pytest.raises(ValueError, match="no identity"):
        opskit.maximum.reduce(a)
    with pytest.raises(NotOnGpuError, match="order"):
        opskit.subtract.reduce(a)
    with pytest.raises(NotOnGpuError, match="mixed"):
        opskit.add.reduce(a, out=np.ones(3))

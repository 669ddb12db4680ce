"""Gathers of whole rows, and of a few elements of a formula."""

import tracemalloc

import numpy as np
import pytest

import opskit
from tests.support.fused import assert_fuses

pytestmark = pytest.mark.filterwarnings("default::RuntimeWarning")

OF_ROWS = {
    "rows": lambda table, i: table[i] + 1,
    "parts of rows": lambda table, i: table[i, 1:-2] + 1,
    "reversed rows": lambda table, i: table[i] + table[i][:, ::-1] + table[i, ::-1],
    "transposed rows": lambda table, i: table[i].T.copy(),
    "a column of rows": lambda table, i: table[i] * table[i][:, 3:4],
    "sums along rows": lambda table, i: (table[i] * table[i[::-1]]).sum(axis=1),
    "sums of rows": lambda table, i: table[i.reshape(-1, 20)].sum(axis=1),
    "a sum of all": lambda table, i: table[i].sum(),
    "planes": lambda table, i: table.reshape(len(table), 7, -1)[i] + 1,
    "rows of planes": lambda table, i: table.reshape(2, 25, -1)[:, i % 25] + 1,
}


@pytest.mark.parametrize("name", OF_ROWS)
def test_rows_of_any_length(target, name):
    rng = np.random.default_rng(0)
    for length in (7, 35, 161, 7007):
        given = rng.integers(-99, 99, (50, length)), rng.integers(-50, 50, 240)
        assert_fuses(OF_ROWS[name], lambda given=given: given, strict=True)


def test_rows_on_the_gpu(gpu):
    given = np.arange(700).reshape(50, 14), np.arange(-20, 20)
    assert_fuses(OF_ROWS["planes"], lambda: given, strict=True)


def picked(x, bias, i, j):
    shifted = (x + bias) * 4 - x.max(axis=1, keepdims=True)
    return np.where(shifted > 0, shifted, shifted[:, :1] if len(i) < 9 else x[::-1])[i, j]


def few_of_many(rows, count, planted=1.0, bad=0):
    rng = np.random.default_rng(0)
    x, bias = rng.uniform(-1, 1, (rows, 40)), rng.uniform(-1, 1, 40)
    x[3, 5] = planted
    return lambda: (x, bias, indices(rows, count) + bad, indices(40, count))


def indices(extent, count):
    return np.random.default_rng(extent).integers(-extent, extent, count)


@pytest.mark.parametrize("count", [8, 30])
@pytest.mark.parametrize(("planted", "bad"), [(1.0, 0), (1e308, 0), (np.inf, 0), (1.0, 30)])
def test_a_formula_reports_for_the_elements_that_are_not_picked(interpreted, count, planted, bad):
    assert_fuses(picked, few_of_many(30, count, planted, bad))


def test_a_bad_index_into_a_constant_raises(interpreted):
    assert_fuses(lambda x, _, i, j: (np.ones(x.shape) * x.max())[i, j], few_of_many(30, 9, bad=30))


def test_a_formula_is_picked_as_it_was_before_its_operand_changed(interpreted):
    def function(x, bias, i, j):
        scale = bias * 2
        y = x * scale
        scale[1:] += 1
        first = y[i, j]
        y += scale
        return first, y[i, j], scale

    assert_fuses(function, few_of_many(30, 20))


def test_a_formula_is_not_stored_for_a_few_of_its_elements(target):
    arguments, fused = few_of_many(50_000, 20_000), opskit.fuse(picked)
    assert_fuses(picked, arguments, strict=True)
    given = arguments()
    with opskit.options(threads=2):
        fused(*given)
        tracemalloc.start()
        try:
            fused(*given)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < given[0].nbytes / 5

"""Reductions that close a fused function, or stand within one."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import opskit
from tests.support.fused import assert_fuses
from tests.support.oracle import assert_same_outcome, outcome


def whole_numbers(dtype="d", shape=(60, 7, 5)):
    """Their sums are exact, so that NumPy's order gives opskit's bits."""
    return lambda: list(np.random.default_rng(0).integers(-4, 5, (2, *shape)).astype(dtype))


def assert_one_kernel(function, arguments):
    assert_fuses(function, arguments, strict=True)
    with np.errstate(all="ignore"):
        first, *rest = opskit.explain(opskit.fuse(function), *arguments()).kernels
    assert ".reduce" in first.loop
    assert all(kernel.loop.startswith("divide") for kernel in rest)  # which ends a mean


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)])
@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("name", ["sum", "mean"])
def test_axes(interpreted, name, axis, keepdims):
    def function(a, b):
        product = a * b
        return getattr(product, name)(axis, keepdims=keepdims)

    assert_one_kernel(function, whole_numbers())


CLOSINGS = {
    "max": (lambda a, b: np.max(a - b, axis=1), "b"),
    "min": (lambda a, b: np.minimum.reduce(a - b), "b"),
    "any": (lambda a, b: (a - b).any(axis=2), "b"),
    "all": (lambda a, b: np.all(a != b, 2), "b"),
    "dtype": (lambda a, b: (a * b).sum(dtype="b"), "b"),
    "mean of integers": (lambda a, b: np.mean(a * b), "b"),
    "mean of halves": (lambda a, b: np.mean(a - b, axis=0), "e"),
}


@pytest.mark.parametrize("name", CLOSINGS)
def test_each_kind(interpreted, name):
    function, dtype = CLOSINGS[name]
    assert_one_kernel(function, whole_numbers(dtype))


@pytest.mark.parametrize("size", [5, 3000])
def test_a_float_sum_has_the_bits_of_the_unfused_one(size):
    def arguments():
        return [x.T for x in np.random.default_rng(0).normal(size=(2, 7, size))]

    def plain(a, b):
        return [opskit.add.reduce(a * b, axis) for axis in (None, 0, 1)]

    def function(a, b):
        return [(a * b).sum(), (a * b).sum(0), (a * b).sum(1)]

    assert_fuses(function, arguments, plain)


def test_steps_and_the_sum_report_in_their_order(interpreted):
    def function(a, b):
        unused = np.sqrt(a)
        quotient = a / b
        a %= b
        return quotient.sum(), unused

    assert_fuses(function, whole_numbers())


def test_errors_of_a_compiled_reduction(target):
    assert_one_kernel(lambda a, b: (a / b).sum(axis=2), lambda: [np.eye(9)[None]] * 2)
    assert_one_kernel(lambda a, b: (a / b).sum(), lambda: (np.full(99, 1e308), np.ones(99)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CLOSINGS)
def test_each_kind_compiled(every_target, name):
    function, dtype = CLOSINGS[name]
    assert_one_kernel(function, whole_numbers(dtype))


def test_terms_are_not_stored(target):
    fused = opskit.fuse(lambda a, b: ((product := a * b).sum(), product.mean()))
    a, b = whole_numbers(shape=(2**19,))()
    fused(a, b)
    tracemalloc.start()
    try:
        assert fused(a, b) == ((a @ b), (a @ b) / a.size)
        assert tracemalloc.get_traced_memory()[1] < a.nbytes / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("columns", [64, 2048])
def test_chained_terms_pass_through_a_window(engine, axis, columns):
    x = np.random.default_rng(0).normal(size=(2**21 // columns, columns))
    x[5, 5] = 1e3

    def function(x):
        return np.log1p(np.exp(x)).sum(axis)

    fused = opskit.fuse(function)
    expected = outcome(lambda x: opskit.sum(opskit.log1p(opskit.exp(x)), axis), x)
    assert_same_outcome(outcome(fused, x), expected)
    tracemalloc.start()
    try:
        with np.errstate(over="ignore"):
            fused(x)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 5
    finally:
        tracemalloc.stop()


def test_a_loop_that_tests_convergence_takes_linear_time(interpreted):
    def function(a, b):
        for _ in range(40):
            a = a + b
            if (a > 1000).any():
                break
        return a

    assert_fuses(function, whole_numbers())
    said = opskit.explain(opskit.fuse(function), *whole_numbers()())
    assert sum(len(kernel.loop.split(",")) for kernel in said.kernels) <= 3 * 40
    assert said.breaks[0].cause == "a reduction is needed before later steps"


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a + b).sum(axis=5),
        lambda a, b: (a + b).max(dtype="f"),
        lambda a, b: (a + b).sum(axis=[0]),
        lambda a, b: (a[:0] + 1).mean(),
        lambda a, b: (a[:0] + 1).min(),
        lambda a, b: np.sum(a + b, where=a > 0, initial=3),
        lambda a, b: np.sum(a + b, 0, None, b[0]),
        lambda a, b: (a + 1j).max(),
        lambda a, b: np.subtract.reduce(a + b),
    ],
)
def test_unusual_calls_are_numpys(interpreted, function):
    assert_fuses(function, whole_numbers())


def test_on_the_device(gpu):
    def function(a, b):
        return (a * b).mean(axis=0)

    a, b = whole_numbers()()
    result = opskit.fuse(function, strict=True)(gpu.to_device(a), gpu.to_device(b))
    assert_array_equal(gpu.to_host(result), function(a, b), strict=True)
    assert_one_kernel(function, whole_numbers())


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("dtypes", ["fd", "df", "bq", "dhf"])
def test_positions_of_several_widths_share_a_loop(dtypes, axis):
    def function(x):
        return [x.astype(dtype).argmax(axis) for dtype in dtypes], x.argmin(axis)

    x = np.random.default_rng(0).uniform(-100, 100, (301, 299))
    assert_equal(opskit.fuse(function)(x), function(x))


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m.mean(x),
        lambda m, x: m.sum(x, axis=0, keepdims=True),
        lambda m, x: m.std(x[::2].T, axis=-1, ddof=1),
        lambda m, x: m.nanmean(x * np.nan),
        lambda m, x: m.mean(x[:0]),
        lambda m, x: m.sum(x, axis=5),
        lambda m, x: m.sum(x.astype(int)),
        lambda m, x: m.sum(x.tolist()),
        lambda m, x: m.sum(x[0, 0]),
        lambda m, x: m.prod(x * 1e200),
        lambda m, x: m.sum(x, axis=1, out=x[:, 0]),
        lambda m, x: m.average(x, axis=0, weights=x + 1, returned=True)[1],
    ],
)
def test_a_small_float_reduction_answers_as_it_does_alone(call):
    def small():
        return np.random.default_rng(0).random((40, 3))

    fused, expected = opskit.fuse(call), outcome(lambda: call(opskit, small()))
    for _ in range(2):
        assert_same_outcome(outcome(lambda: fused(np, small())), expected)


def _relax(x, axis):
    new = np.sin(x) * 3 - 0.5 * x
    return new, np.add.reduce(new * new, axis), np.argmax(new, axis), np.max(new - x, axis)


@pytest.mark.parametrize("engine", ["serial", "parallel"])
@pytest.mark.parametrize(("dtype", "row"), [("d", ()), ("f", (7,)), ("d", (300,))], ids=str)
def test_reductions_across_the_rows_share_the_pass_that_stores_their_terms(engine, dtype, row):
    fused, rng, axis = opskit.fuse(_relax), np.random.default_rng(0), 0
    for size in (9_000, 2**14, 2**14 + 300, 2**15 + 1, 50_001, 70_000, 131_000, 400_003):
        x = rng.normal(size=(size // int(np.prod(row)), *row)).astype(dtype)
        x.flat[-3] = 1e22 if size == 70_000 and dtype == "d" else 1  # which takes the slow path
        with opskit.options(engine=engine):
            new, *found = fused(x, axis)
        assert_array_equal(new, opskit.sin(x) * 3 - 0.5 * x)
        expected = opskit.sum(new * new, axis), np.argmax(new, axis), np.max(new - x, axis)
        assert_equal(found, expected)
    assert len(opskit.explain(fused, x, axis).kernels) == 1


@pytest.mark.parametrize(("dtype", "width"), [("d", 7), ("f", 16), ("h", 2), ("M8[s]", 3)])
def test_the_search_of_short_rows_is_part_of_a_formula(target, dtype, width):
    x = np.random.default_rng(0).integers(0, 3, (5000, width)).astype(dtype)
    if x.dtype.kind != "i":
        x[::3, 1] = x[::5, -1] = "nan" if x.dtype.kind == "f" else "NaT"

    def function(x):
        return x.argmin(axis=1) * 2 + np.argmax(x[:, ::-1], 1, keepdims=True)[:, 0]

    assert_fuses(function, lambda: [x])
    assert len(opskit.explain(opskit.fuse(function), x).kernels) == 1


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("dtype", ["f", "d"])
def test_the_first_nan_or_tie_is_the_position(target, dtype, axis):
    rng = np.random.default_rng(0)
    for planted in (np.nan, np.inf, -np.inf, -0.0):
        x = rng.integers(0, 50, (301, 299)).astype(dtype)
        x.flat[[-1, *rng.integers(0, x.size, 3)]] = planted
        assert_fuses(lambda x: (x.argmin(axis), x.argmax(axis)), lambda x=x: [x])


@pytest.mark.parametrize("width", [5, 11, 16, 17])
def test_rows_of_interleaved_columns(target, width):
    def function(x):
        return x.sum(axis=1) + x[:, ::-1].max(axis=1) * x[:, 1] - x[:, -1]

    x = np.random.default_rng(0).integers(-9, 9, (5003, width)).astype("f")
    assert_fuses(function, lambda: [x], strict=True)
    assert_fuses(function, lambda: [x[::-1, 1:]], strict=True)


def test_a_sum_that_overflows_beside_a_store_warns_once():
    def function(x, y):
        y += x * 2
        return y.sum()

    def arguments():
        return np.ones(100_000), np.where(np.arange(100_000) % 40_000, 1, 1e308)

    assert_fuses(function, arguments)


@pytest.mark.parametrize(
    "statistic",
    [
        lambda x: x[:0].mean(),
        lambda x: np.average(x[:0]),
        lambda x: x[:1].std(ddof=1),
        lambda x: np.nanvar(x[:0]),
    ],
)
def test_a_small_statistic_beside_pending_steps_warns_once(statistic):
    assert_fuses(lambda x: (x + 1, statistic(x)), lambda: [np.arange(20_000.0)])


@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize(
    "planted",
    [
        {},
        {5: np.nan},
        {70_000: 1e200},  # a term overflows
        {7: 1e154, 23: 1e154},  # a lane's sum does
        {7: 1e154, 99_999: 1e154},  # only the total does, if it is of all
        {50_000: np.inf},
    ],
)
def test_a_reduction_that_shares_its_pass_with_an_update_in_place(target, axis, planted):
    def function(x, y):
        x -= 2 * y
        return (x * x).sum(axis)

    def arguments():
        x, y = whole_numbers(shape=(100, 1000))()
        x.flat[list(planted)] = list(planted.values())
        return [x, y]

    assert_fuses(function, arguments)
    (kernel,) = opskit.explain(function, *whole_numbers(shape=(100, 1000))()).kernels
    assert "hopeful" in kernel.source

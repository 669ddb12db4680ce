"""Views, gathers, masks and reductions within one graph: bits, launches and memory."""

import re
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opskit
from opskit.backends.cuda.arrays import DeviceArray
from opskit.runtime import blocking
from opskit.schedule import columns, packing, placement
from opskit.trace import plans, recording
from tests.support.array_programs import array_program
from tests.support.fused import assert_fuses
from tests.support.oracle import assert_same_bits

pytestmark = pytest.mark.filterwarnings("default::RuntimeWarning")  # or each write is checked first


def uniform(*shapes):
    return [np.random.default_rng(seed).uniform(1, 9, shape) for seed, shape in enumerate(shapes)]


def laplacian(z):
    return z[:-2, 1:-1] + z[2:, 1:-1] + z[1:-1, :-2] + z[1:-1, 2:] - 4 * z[1:-1, 1:-1]


# Each takes a table, and the module whose inexact functions and sums it is to use.


def softmax(x, own):
    e = own.exp(x - x.max(axis=1, keepdims=True))
    return e / own.sum(e, axis=1, keepdims=True)


def nearest(x, own):
    points, centres = x.reshape(-1, 4)[:, :3], x[0, :24].reshape(8, 3)
    return own.sum((points[:, None] - centres) ** 2, axis=2).argmin(axis=1)


def stencil_of_a_stencil(x, own):
    return laplacian(laplacian(x))


def periodic(x, own):
    return np.roll(x, 1, 0) + np.roll(x, -1, 1) - 2 * x


def in_place(x, own):
    x[1:-1, 1:-1] += 0.2 * laplacian(x)


def lookup(x, own):
    i = (x * 3).astype(int)
    return x[0][i] - x[1][-i]


def under_a_mask(x, own):
    y = x - 5
    y[y > 0] = np.sqrt(y[y > 0])
    return y


def padded(x, own):
    frame = np.ones((len(x) + 2, x.shape[1] + 2))
    frame[1:-1, 1:-1] = x * 2
    return laplacian(frame) + np.arange(x.size).reshape(x.shape)


def long_formula(x, own):
    above, below = x + 1, x - 1
    for k in range(40):
        above, below = above * 0.5 + below, below * x - k
    return above


def extremes(x, own):
    return x.min(), own.mean(x * x), (x + 1).max()


ONE_LAUNCH = [softmax, nearest, stencil_of_a_stencil, periodic, in_place, lookup, under_a_mask]
ONE_LAUNCH += [padded, long_formula, extremes]


def check(function, shape):
    assert_fuses(
        lambda x: function(x, np),
        lambda: uniform(shape),
        lambda x: function(x, opskit),
        strict=True,
    )


@pytest.mark.parametrize("function", ONE_LAUNCH)
def test_one_launch_and_no_large_temporary(target, function):
    check(function, (2001, 1000))
    fused, (x,) = opskit.fuse(function), uniform((2001, 1000))
    assert sum(kernel.loop != "arange" for kernel in opskit.explain(fused, x, np).kernels) == 1
    with opskit.options(threads=2):
        fused(x, np)
        tracemalloc.start()
        try:
            result = fused(x, np)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak - getattr(result, "nbytes", 0) < x.nbytes / 5


@pytest.mark.parametrize("axis", [None, 0])
def test_a_sum_of_rolls_stores_only_its_terms(target, axis):
    def energy(x, own):
        return own.sum(x * (np.roll(x, 1, 0) + np.roll(x, -2, 1)), axis)

    check(energy, (701, 700))
    kernels = opskit.explain(opskit.fuse(energy), *uniform((701, 700)), np).kernels
    assert [x.loop for x in kernels] == ["roll, roll, add, multiply", "add.reduce"]


def mean_under_a_mask(x, own):
    return own.mean(x[x > 3] * 2), x[own.sum(x, axis=1) > 160]


@pytest.mark.parametrize("function", [*ONE_LAUNCH, mean_under_a_mask])
def test_staged_on_the_gpu(gpu, function):
    check(function, (9, 32))


@pytest.mark.parametrize("function", [softmax, periodic, in_place, lookup, under_a_mask])
def test_on_device_arrays(gpu, function):
    (x,) = uniform((9, 32))
    there = gpu.to_device(x)
    result = opskit.fuse(function, strict=True)(there, np)
    with opskit.options(engine="serial"):
        expected = function(x, opskit)
    assert_array_equal(gpu.to_host(there), x)
    if expected is not None:
        assert_array_equal(gpu.to_host(result), expected, strict=True)


def test_a_view_of_a_device_array_that_is_written_shares_its_memory(gpu):
    @opskit.fuse
    def tail(x):
        view = x[1:]
        np.negative(x, out=x)
        return view

    x = gpu.to_device(np.arange(4.0))
    with DeviceArray(x).stream.device.current():  # or Numba's indexing leaves a context behind
        view = tail(x)
    opskit.negative(x, out=x)
    assert gpu.to_host(view).tolist() == [1, 2, 3]


@pytest.mark.parametrize("shape", [(5, 7), (1000, 100), (3, 70_000)])
def test_a_sum_under_a_mask_has_the_order_of_the_unfused_one(target, shape):
    check(mean_under_a_mask, shape)


@pytest.mark.parametrize("length", [2, 3, 7, 13])
@pytest.mark.parametrize("inner", [1, 70])
def test_an_unrolled_sum_has_the_order_of_the_unfused_one(target, length, inner, monkeypatch):
    monkeypatch.setattr(placement, "MIN_UNROLLED", 0)
    (x,) = uniform((50, length, inner))
    fused = opskit.fuse(lambda x: (x * 0.1).sum(axis=1))
    assert_same_bits(fused(x), opskit.add.reduce(x * 0.1, axis=1))


def factors(dtype, length):
    """Moderate rows, rows whose partial products leave the range, and rows of special values."""
    rng, info = np.random.default_rng(length), np.finfo(dtype)
    exponents = rng.integers(info.minexp, info.maxexp - 1, (3, 700, length))
    x = np.ldexp(rng.uniform(-2, 2, exponents.shape), exponents // [[[64]], [[8]], [[1]]])
    special = [0.0, -0.0, np.inf, -np.inf, info.max, info.smallest_subnormal, 0.3]
    return np.concatenate([*x, rng.choice(special, (700, length))]).astype(dtype)


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("length", [2, 3, 7])
def test_an_unrolled_product_has_the_bits_and_errors_of_the_loop(
    target, dtype, length, monkeypatch
):
    def function(x, np=np):
        return np.prod(-x, axis=1, initial=1.7), np.prod(x, axis=1, where=x != 0.3)

    monkeypatch.setattr(placement, "MIN_UNROLLED", 0)
    for x in np.split(factors(dtype, length), 4):
        assert_fuses(function, lambda x=x: [x], lambda x: function(x, opskit))


def test_an_unrolled_product_on_the_gpu(gpu, monkeypatch):
    monkeypatch.setattr(placement, "MIN_UNROLLED", 0)
    x = factors("d", 3)[::50]
    with np.errstate(all="ignore"):
        found = opskit.fuse(lambda x: (-x).prod(axis=1))(gpu.to_device(x))
        assert_same_bits(gpu.to_host(found), opskit.prod(-x, axis=1))


@pytest.mark.parametrize("bad", [12, -13, 2**62])
def test_a_bad_index_raises_even_where_it_is_discarded(every_target, bad):
    def function(table, i):
        table += 1
        return np.where(i < 12, table[i * 1], 0)

    assert_fuses(function, lambda: (np.arange(12.0), np.array([3, -12, bad, 20])))


def test_a_bad_index_on_the_device(gpu):
    table, i = gpu.to_device(np.ones((3, 4))), gpu.to_device(np.array([[1, 4]]))
    with pytest.raises(IndexError, match="index 5 is out of bounds for axis 1 with size 4"):
        opskit.fuse(lambda table, i: table[:, i + 1])(table, i)


def test_a_permutation_in_place(target):
    def function(x, order):
        x[:] = x[order]

    assert_fuses(function, lambda: (*uniform(50_000), np.arange(50_000)[::-1]), strict=True)


def test_steps_report_for_the_selected_elements_alone(interpreted):
    def function(x, limit):
        chosen = x > limit
        x[chosen] = 1 / (x[chosen] - 3)

    for limit in (2, 3):
        assert_fuses(function, lambda limit=limit: (np.arange(9.0), limit), strict=True)


def test_a_step_reports_for_elements_that_a_slice_leaves_out(interpreted):
    assert_fuses(lambda x: (1 / x)[1:] + 1, lambda: [np.arange(9.0)], strict=True)


def test_a_repeated_subexpression_is_computed_once_and_reported_twice(interpreted):
    def function(x):
        return np.sqrt(x - 2) + np.sqrt(x - 2)

    assert_fuses(function, lambda: [np.arange(9.0)], strict=True)
    with np.errstate(all="ignore"):
        (kernel,) = opskit.explain(opskit.fuse(function), np.arange(9.0)).kernels
    assert kernel.loop == "subtract, sqrt, add"


def test_a_dead_variable_is_not_stored_unless_a_string_names_it(target):
    pd = pytest.importorskip("pandas")

    def function(x):
        twice, thrice = x * 2, x * 3
        x += twice * thrice
        del thrice
        return x.tolist()[:1]

    def by_name(x):
        limit = x * 2  # noqa: F841
        return len(pd.DataFrame({"a": x[::-1]}).query("a > @limit"))

    (x,) = uniform(2**17)
    (kernel,) = opskit.explain(opskit.fuse(function), x).kernels
    assert len(set(re.findall(r"store_output\((\w+)", kernel.source))) == 1
    assert opskit.fuse(by_name)(x) == by_name(x)


def test_an_operators_name_means_nothing(target):
    @opskit.vectorize
    def zeros(x):
        return x + 1

    assert_array_equal(opskit.fuse(lambda x: zeros(x * 2))(np.ones(5)), np.full(5, 3.0))


def test_host_and_device_arrays_of_one_shape(gpu):
    there, here = opskit.fuse(lambda x: (x + 1, np.ones(x.shape) * 2))(gpu.to_device(np.ones(5)))
    assert_array_equal(gpu.to_host(there), here, strict=True)


def test_draws_are_nodes(every_target):
    def price(rng):
        return np.maximum(np.exp(0.2 * rng.standard_normal(5000)) - 1, 0).mean(), rng.random(7)

    def plain(rng):
        gain = np.maximum(opskit.exp(0.2 * rng.standard_normal(5000)) - 1, 0)
        return opskit.mean(gain), rng.random(7)

    fused = opskit.fuse(price)
    assert_same_bits(fused(opskit.random.Generator(1)), plain(opskit.random.Generator(1)))
    loops = [kernel.loop for kernel in opskit.explain(fused, opskit.random.Generator(1)).kernels]
    assert any("exp" in loop and "normal" in loop and "add.reduce" in loop for loop in loops)


def _loops_of(function, x):
    """The distinct ones that a call compiles."""
    assert_fuses(function, lambda: [x])
    source = opskit.explain(opskit.fuse(function), x).source
    return re.findall(r"def loop\d+\(.*?return True", source, re.DOTALL)


def test_a_wide_filter_on_a_padded_image_compiles_few_loops(interpreted):
    def erode(image):
        padded, (height, width) = np.pad(image, 2, "edge"), image.shape
        for i in range(5):
            for j in range(5):
                image = np.minimum(image, padded[i : i + height, j : j + width])
        return image

    loops = _loops_of(erode, np.arange(10_000).reshape(100, -1) % 97)
    assert 0 < len(loops) <= 9


def test_a_difference_of_light_fluxes_is_one_loop(interpreted):
    def step(u):
        flux = np.where(u[1:] > 0, u[1:], u[:-1]) * u[1:]
        return flux[1:] - flux[:-1]

    assert len(_loops_of(step, np.arange(-500.0, 500))) == 1


@pytest.mark.parametrize(
    "reading",
    [
        lambda f: f[1:] - f[:-1],
        lambda f: f[2:] - f[1:-1],
        lambda f: f[1:-1] - f[:-2],
        lambda f: f[:2] - f[-2:],
        lambda f: f[1:, 1:] - f[:-1, 1:],
        lambda f: f[:, 1:] - f[:, :-1],
    ],
)
def test_a_step_that_is_read_at_two_shifts_reports_for_every_element(interpreted, reading):
    for at in ((0, 0), (2, 0), (4, 3), (2, 2)):
        x = np.ones((5, 4))
        x[at] = 1e308
        assert_fuses(lambda x: reading(x * 10 + 1), lambda x=x: [x])


def second_difference(x):
    y = 2 * x
    y[1:] -= x[:-1]
    y[:-1] -= x[1:]
    return y


def five_points(x):
    y = second_difference(x)
    y[:, 1:] -= x[:, :-1]
    y[:, :-1] -= x[:, 1:]
    return y


@pytest.mark.parametrize("function", [second_difference, five_points])
@pytest.mark.parametrize("planted", [1.0, 1e308, np.inf])
def test_updates_of_most_of_a_value_report_at_its_edges_too(interpreted, function, planted):
    for at in ((0, 0), (0, 2), (3, 3), (6, 5)):
        x = uniform((7, 6))[0]
        x[at], x[at[0] - 1, at[1]] = planted, planted
        assert_fuses(function, lambda x=x: [x.copy()])
        assert_fuses(function, lambda x=x: [x.T.copy().T])


def test_updates_of_most_of_a_value_are_one_formula(target):
    def energy(x):
        return np.max(x * second_difference(x))

    (x,) = uniform(50_000)
    assert_fuses(energy, lambda: [x])
    loops = [each.loop for each in opskit.explain(opskit.fuse(energy), x).kernels]
    assert any(loop.count("subtract") == 2 and "multiply" in loop for loop in loops)


@pytest.mark.parametrize("shift", [-3, -1, 0, 1, 4000, 30_000])
@pytest.mark.parametrize("step", [1, -1])
def test_a_store_beside_another_view_of_its_memory(target, shift, step):
    def function(out, x, whole):
        out[1:] += x[1:] * 2
        out[:] = out - x
        return x + 1

    def arguments():
        (whole,) = uniform(70_000)
        return whole[10:20_010], whole[10 + shift : 20_010 + shift][::step], whole

    assert_fuses(function, arguments)


def test_many_short_reductions_do_not_make_one_huge_loop(interpreted):
    def monthly(x):
        return [(x[month::24] * 2 + 1).sum(axis=0) // 10 for month in range(24)]

    loops = _loops_of(monthly, np.arange(240_000).reshape(240, -1))
    assert 100 < max(loop.count("\n") for loop in loops) < 1200


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(placement, "MIN_UNROLLED", 0)
    monkeypatch.setattr(columns, "MIN_ROWS", 2)
    monkeypatch.setattr(columns, "MIN_ELEMENTS", 8)
    monkeypatch.setattr(columns, "MIN_TERMS", 8)
    for name in ("MIN_ELEMENTS", "MIN_REPEATS", "MIN_ROW"):
        monkeypatch.setattr(packing, name, 2)
    monkeypatch.setattr("opskit.backends.cpu.in_place.MIN_ELEMENTS", 8)
    for name in ("MIN_ELEMENTS", "BLOCK_BYTES", "ROWS_PER_HALO", "MIN_ROWS_PER_HALO"):
        monkeypatch.setattr(blocking, name, 1)


def check_programs(seeds, most_lines=10):
    for seed in seeds:
        program = array_program(seed, most_lines)
        assert_fuses(program.function(), program.arguments)


def counts(quick, full):
    return pytest.mark.parametrize(
        "count", [quick, pytest.param(full, marks=pytest.mark.exhaustive)]
    )


@counts(200, 5000)
def test_random_programs(interpreted, tiny_blocks, count):
    check_programs(range(count))


@counts(80, 2000)
def test_random_programs_cut_anywhere(interpreted, tiny_blocks, monkeypatch, count):
    monkeypatch.setattr(plans, "MAX_KERNEL_STEPS", 4)
    monkeypatch.setattr(recording, "LARGE", 0)
    monkeypatch.setattr(blocking, "SMALL_BLOCK", 8)
    check_programs(range(count))


@counts(100, 1000)
def test_random_programs_whose_reductions_take_many_runs(interpreted, monkeypatch, count):
    monkeypatch.setattr(blocking, "RUN", 32)
    monkeypatch.setattr(blocking, "MAX_NARROW_ROW", 16)
    check_programs(range(count))


@counts(300, 3000)
def test_random_programs_step_by_step(interpreted, one_by_one, count):
    check_programs(range(count))


@counts(15, 300)
def test_random_programs_compiled(target, tiny_blocks, count):
    check_programs(range(count), most_lines=6)

"""Fused functions as compiled kernels: bits, floating-point errors, memory and the cache."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opskit
from opskit.backends.cpu import compilation
from tests.support.fused import assert_fuses
from tests.support.oracle import overflows
from tests.support.values import LAYOUTS, combinations, ordinary, random_bits, specials


def blend(a, b):
    return (2 * a + 3 * b) / (a * b + 4.1)


def uniform(*shapes):
    return [np.random.default_rng(seed).uniform(1, 9, shape) for seed, shape in enumerate(shapes)]


def test_every_step_reports_its_own_errors(every_target):
    assert_fuses(blend, lambda: combinations("d", "d"), strict=True)


def test_one_floating_point_error_among_many_clean_tiles(target):
    def arguments():
        a, b = uniform(100_000, 100_000)
        a[77_777] = b[77_777] = 1e200  # only the divisor overflows: the quotient is a finite 0
        return a, b

    assert_fuses(blend, arguments)


def test_nothing_is_contracted_or_widened(every_target):
    def function(single, half, small):
        return single * single - single * single, half * half + half, (small * small) // 3

    def arguments():
        rng = np.random.default_rng(0)
        return np.full(500, 4097, "f"), ordinary("e", 500, rng), ordinary("b", 500, rng)

    assert_fuses(function, arguments, strict=True)


@pytest.mark.parametrize("size", [10, 20_000])
def test_inexact_steps_give_opskits_bits(size):
    special = pytest.importorskip("scipy.special")

    def formula(numpy, scipy):
        return lambda a: numpy.exp(-a) * scipy.erf(a / 9) + opskit.special.expit(a)

    plain = formula(opskit, opskit.special)
    assert_fuses(formula(np, special), lambda: uniform(size), plain)


def integer_divisions(a, b):
    return np.where(b != 0, a % b, np.fmod(a, 7)) + a // 5


def test_integer_divisions(every_target):
    assert_fuses(integer_divisions, lambda: combinations("q", "q"), strict=True)
    fused, a = opskit.fuse(integer_divisions, strict=True), np.arange(9)
    with opskit.options(zero_division="raise"):
        assert_array_equal(fused(a, a + 1), integer_divisions(a, a + 1))
        with pytest.raises(ZeroDivisionError, match="in remainder"):
            fused(a, a)  # in the branch that `where` discards


@pytest.mark.parametrize("dtype", ["q", "Q"])
def test_wide_integers_by_any_scalar(every_target, dtype):
    def function(a, divisor):
        return *divmod(a, divisor), np.fmod(a, divisor), a // divisor - a % divisor

    rng = np.random.default_rng(0)
    spread = random_bits(dtype, 2000, rng) >> rng.integers(0, 64, 2000, dtype)
    for divisor in (*specials(dtype), *spread[:60]):
        multiples = spread // max(divisor, 1) * divisor
        a = np.concatenate([specials(dtype), spread, multiples, multiples - 1, ~spread])
        assert_fuses(function, lambda a=a, divisor=divisor: (a, divisor))
    assert "precondition &=" not in opskit.explain(opskit.fuse(function), a, 7).source


def test_an_unused_step_still_reports(every_target):
    def function(a):
        np.sqrt(a - 5)

    assert_fuses(function, lambda: uniform(100))


def test_times(target):
    def function(start, length):
        end = start + length
        return end, (end - np.datetime64("2020-01-01")) / np.timedelta64(1, "h") > 2

    operands = combinations("M8[s]", "m8[ms]")
    fits = ~overflows(function, *operands)
    assert_fuses(function, lambda: [x[fits] for x in operands], strict=True)


def test_layouts_sizes_and_scalars_share_one_kernel(target):
    fused = opskit.fuse(lambda a, b, c: (c * a + b) / (a * b + 4.1))
    fused(*uniform((900, 3), (3,)), 2)  # which also compiles the routine that gathers
    compiled = compilation.entries.cache_info().misses
    for scale, layout in enumerate(LAYOUTS.values()):
        for shapes in [((900, 3), (3,)), ((40, 30, 3), (40, 30, 1)), (5000 + scale, 1)]:
            a, b = map(layout, uniform(*shapes))
            assert_array_equal(fused(a, b, scale + 0.5), fused.__wrapped__(a, b, scale + 0.5))
    assert compilation.entries.cache_info().misses <= compiled + 1  # for one value along long rows


def relax(u, source):
    source *= 0.5
    source[source > 3] = 0
    u[1:-1] = 0.5 * (u[2:] + u[:-2]) + source[1:-1]
    return u


def test_writes(every_target):
    assert_fuses(relax, lambda: uniform(5000, 5000))


def scaled_in_place(a, b):
    scale = np.where(b > 5, b + 1, 0)
    a *= scale


@pytest.mark.parametrize(("function", "outputs"), [(blend, 1), (scaled_in_place, 0)])
def test_no_full_size_temporary(target, function, outputs):
    fused, (a, b) = opskit.fuse(function), uniform(2**19, 2**19)
    fused(a.copy(), b)
    tracemalloc.start()
    try:
        fused(a, b)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert outputs * a.nbytes <= peak < (outputs + 0.05) * a.nbytes


def test_device_arrays_stay_on_the_device(gpu):
    def function(a, b):
        a += 1
        return opskit.multiply(a, b) - np.clip(b, 2, 4), np.where(a > b, a, 0).astype("f")

    a, b = uniform((50, 3), (3,))
    there = gpu.to_device(a), gpu.to_device(b)
    with opskit.options(engine="auto"):
        said = opskit.explain(opskit.fuse(function), *there)
        results = opskit.fuse(function, strict=True)(*there)
    assert (said.engine, said.breaks) == ("cuda", [])
    assert {type(x) for x in results} == {type(there[0])}
    for ours, theirs in zip((*results, there[0]), (*function(a, b), a), strict=True):
        assert_array_equal(gpu.to_host(ours), theirs, strict=True)


def test_device_stencils_errors_and_mistakes(gpu):
    def smooth(u):
        with np.errstate(all="warn"):
            u[1:-1] = (u[2:] + u[:-2]) / 0

    u = gpu.to_device(np.arange(1.0, 100))
    with np.errstate(all="ignore"), pytest.warns(RuntimeWarning, match="divide by zero"):
        opskit.fuse(smooth)(u)
    assert_array_equal(gpu.to_host(u), [1, *[np.inf] * 97, 99])
    with pytest.raises(TypeError, match="host and device arrays are mixed"):
        opskit.fuse(blend)(u, np.ones(99))


@pytest.mark.parametrize("columns", [129, 130, 350, 1033, 4099])
def test_a_stencil_on_rows_of_any_length(target, columns):
    def function(new, old):
        new[1:-1, 1:-1] += old[1:-1, 2:] - old[:-2, 1:-1] * old[0, :-2]

    assert_fuses(function, lambda: uniform((9, columns), (9, columns)), strict=True)


@opskit.vectorize
def below(x, limit):
    if x >= limit:
        raise ValueError("too large")
    return x


@pytest.mark.parametrize("step", [lambda n: below(n, 2), lambda n: n.view("m8[s]") * 2**62])
def test_a_handler_catches_what_a_positive_scalar_does_not_prevent(step, target):
    def function(n):
        try:
            result = step(n)
        except (OverflowError, ValueError):
            result = n
        return result

    assert_fuses(function, lambda: [np.arange(9)])


def test_a_chain_of_hundreds_of_steps(target):
    def polynomial(x):
        total = x
        for k in range(185):
            total = total * x + 1 / (k + 2)
        return total

    assert_fuses(polynomial, lambda: [np.linspace(-1, 1, 999)])

"""Dask's `array.query-planning`. It is read at import, so each test has a process of its own."""

import textwrap

import pytest

from tests.support.processes import run

pytest.importorskip("dask.array")

PREAMBLE = """
import copy
import dask, dask.array as da, numpy as np, opskit
from tests.support.oracle import assert_same_bits

assert da.array_expr_enabled()
X, Y = np.random.default_rng(0).normal(size=(2, 40_000)) * [[100], [3]]
x, y = da.from_array(X, 20_000), da.from_array(Y, 15_000)

def refuse(*args, **keywords):
    raise AssertionError("it was computed too early")

dask.config.set(scheduler=refuse)

def check(lazy, expected):
    if type(expected) is da.Array:
        expected = expected.compute(scheduler="sync")
    assert (type(lazy), lazy.dtype, lazy.shape) == (da.Array, expected.dtype, expected.shape)
    assert_same_bits(lazy.compute(scheduler="sync"), expected)
"""


def with_query_planning(code):
    run(PREAMBLE + textwrap.dedent(code), DASK_ARRAY__QUERY_PLANNING=True)


def test_operators():
    with_query_planning("""
    check(opskit.fmod(x, y), np.fmod(X, Y))
    check(opskit.fmod(X, y), np.fmod(X, Y))
    check(opskit.exp(y), opskit.exp(Y))
    check(opskit.special.expit(y), opskit.special.expit(Y))
    check(opskit.add(x, y, dtype="f4"), np.add(X, Y, dtype="f4"))
    for pair in zip(opskit.divmod(x, 2.5), np.divmod(X, 2.5)):
        check(*pair)
    table = X.reshape(-1, 4)
    check(opskit.fmod(da.from_array(table, (5000, 3)), [1, 2, 3, 4]), np.fmod(table, [1, 2, 3, 4]))
    check(opskit.add(x.astype("f4"), 0.1), np.add(x.astype("f4"), 0.1))
    assert opskit.explain(opskit.fmod, x, 2.5).loop == "fmod dd->d"
    with opskit.options(zero_division="raise"):
        failing = opskit.fmod(x.astype(int), 0)
    try:
        failing.compute(scheduler="sync")
    except ZeroDivisionError:
        pass
    else:
        raise AssertionError("the options did not reach the tasks")
    """)


def test_fused_functions():
    with_query_planning("""
    import xarray as xr

    def formula(x, y):
        return (2 * x + y) % 7 - np.sqrt(abs(x * y))

    def choices(x, y):
        return np.where(x > 0, np.clip(x, -1, 1), y * Y), x + 1

    def with_a_graph_break(x, y):
        return (x * y - (x * y).max()) * copy.deepcopy(x)

    for function in (formula, with_a_graph_break):
        check(opskit.fuse(function)(x, y), function(X, Y))
    for pair in zip(opskit.fuse(choices)(x, y), choices(X, Y)):
        check(*pair)
    check(opskit.fuse(lambda x: x * y + 1)(x), X * Y + 1)
    single = x.astype("f4")
    check(opskit.fuse(formula)(single, 0.1), formula(single, 0.1))
    check(opskit.fuse(formula, strict=True)(xr.DataArray(x), xr.DataArray(y)).data, formula(X, Y))
    assert len(opskit.explain(opskit.fuse(formula), x, x).kernels) == 1
    """)


def test_draws():
    with_query_planning("""
    shape = 6, 35, 41
    for draw in (
        lambda g, **lazy: g.integers(3, 100, shape, **lazy),
        lambda g, **lazy: g.uniform(np.arange(41), 50, shape, **lazy),
        lambda g, **lazy: g.random((6, 0), **lazy),
    ):
        ours, theirs = opskit.random.Generator(0), opskit.random.Generator(0)
        for chunks in ("auto", 4, {0: (1, 0, 5)}):
            check(draw(ours, chunks=chunks), draw(theirs))
    """)

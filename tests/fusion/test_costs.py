"""A fused function never takes much more memory than the plain one, nor compiles in vain."""

import random
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import opskit
from opskit.fusion import program, stepwise, tape
from tests.support.oracle import assert_same_bits

X = np.linspace(0, 1, 2**18)
SERIES = pd.Series(X)


@pytest.fixture(autouse=True)
def fresh_history(monkeypatch):
    monkeypatch.setattr(stepwise, "_work", {})
    with opskit.options(engine="auto"):
        yield


def peak(function):
    function(X.copy())
    x = X.copy()
    tracemalloc.start()
    try:
        function(x)
        return tracemalloc.get_traced_memory()[1] + x.nbytes
    finally:
        tracemalloc.stop()


def rolls(x):
    total = np.zeros_like(x)
    for k in range(23):
        total += np.roll(x, k)
    return total


def series(x):
    s = SERIES
    for _ in range(230):
        s = s + SERIES
    return s


def fresh_terms(x):
    for k in range(40):
        x = x * 0.5 + np.full(x.size, k)
    return x


def gathers(x):
    grid, rows = x.reshape(16, -1), np.arange(16)
    total = grid * 0
    for k in range(20):
        total = total + np.roll(grid, k) + grid[rows - k % 16]
    return total


@pytest.mark.parametrize("function", [rolls, series, fresh_terms, gathers])
@pytest.mark.parametrize("compiles", [False, True])
def test_peak_memory(function, compiles, monkeypatch):
    monkeypatch.setattr(stepwise, "compiling_pays", lambda *_: compiles)
    assert peak(opskit.fuse(function)) <= 2.2 * peak(function)


@pytest.fixture
def compiled(monkeypatch):
    """The structures that get kernels. They run step by step all the same."""
    structures = set()

    def note(structure, *_):
        structures.add(structure)
        raise MemoryError

    monkeypatch.setattr(program, "program_for", note)
    return structures


def test_branches_taken_at_random_compile_nothing(compiled):
    def function(x):
        choices = random.Random(0)
        for _ in range(2000):
            x = x + 1 if choices.random() < 0.5 else x * 0.5
        return x

    assert_same_bits(opskit.fuse(function)(X[: 2**15]), function(X[: 2**15]))
    assert len(compiled) <= stepwise.KERNELS_AT_FIRST_SIGHT


def test_a_structure_is_compiled_once_it_recurs_or_is_large(compiled):
    fused = opskit.fuse(lambda x: (x + 1) * x - 2)
    fused(np.ones(2**18))
    assert not compiled
    fused(np.ones(2**18))
    assert len(compiled) == 1
    opskit.fuse(lambda x: (x - 1) * x + 2)(np.ones(2**22))
    assert len(compiled) == 2


def test_small_arrays_are_not_recorded_but_keep_opskits_bits(monkeypatch):
    monkeypatch.delattr(tape.Tape, "add")
    x, z = X[::64].copy(), X[::64] + 0.3j

    def function(x):
        for _ in range(40):
            y = np.sinh(x + 1)
        return y, x**1.7, z * z, (x / 3).sum()

    expected = opskit.sinh(x + 1), opskit.power(x, 1.7), opskit.multiply(z, z)
    assert_same_bits(opskit.fuse(function)(x), (*expected, opskit.add.reduce(x / 3)))


def test_explain_sums_a_long_loop_up():
    def function(x):
        for _ in range(300):
            x = np.sort(x * 2)
        return x

    said = opskit.explain(opskit.fuse(function), X)
    summary = repr(said).partition("\n\n")[0].splitlines()
    assert summary[1] == "fused: 50% of the work"
    assert summary[2].startswith("graph break, 300 times: sort is not fused")
    assert summary[3].startswith("kernel 1, 300 times: multiply")
    assert len(summary) == 4


@pytest.mark.parametrize(
    ("function", "argument", "cause"),
    [
        (lambda x: np.sort(x), X, "sort is not fused"),
        (lambda x: np.negative(x), np.ma.array(X), "MaskedArray"),
        (lambda n: np.ones(n) + 1, 9, "no elementwise step on 32,768"),
    ],
)
def test_explain_says_why_nothing_was_fused(function, argument, cause):
    assert cause in opskit.explain(opskit.fuse(function), argument).reason


def test_steps_that_did_not_pay_are_not_recorded_again(compiled, monkeypatch):
    sizes, add_step = [], tape.Tape.add
    monkeypatch.setattr(tape.Tape, "add", lambda *x: sizes.append(x[1].size) or add_step(*x))
    fused = opskit.fuse(lambda x: x + 1)
    for size in (2**15, 2**15, 2**21, 2**21, 2**15):
        assert (fused(np.ones(size)) == 2).all()
    assert sizes == [2**15, 2**21, 2**21]

"""A fused function never takes much more memory than the plain one, nor compiles in vain."""

import random
import sys
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pytest

import opskit
from opskit.backends.cpu import compilation
from opskit.runtime.error_state import PACKAGE
from opskit.schedule.program import MAX_FILLED, Program
from opskit.trace import plans, recorder, tree
from tests.support.interpreter import interpreting
from tests.support.oracle import assert_same_bits

X = np.linspace(0, 1, 2**18)
SERIES = pd.Series(X)


@pytest.fixture(autouse=True)
def by_default():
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
def test_peak_memory(function, compiles, request):
    if not compiles:
        request.getfixturevalue("one_by_one")
    assert peak(opskit.fuse(function)) <= 2.2 * peak(function)


def counting(monkeypatch, owner, name):
    """A list that gains an item for each call."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(1) or function(*args))
    return calls


def test_branches_taken_at_random_stop_being_compiled(monkeypatch):
    def function(x, seed):
        choices = random.Random(seed)
        for flags in [[choices.random() < 0.5 for _ in range(12)] for _ in range(200)]:
            for flag in flags:
                x = x + 1 if flag else x * 0.5
            x = np.sort(x)
        return x

    programs, fused, x = counting(monkeypatch, Program, "__init__"), opskit.fuse(function), X[::32]
    with interpreting():
        assert_same_bits(fused(x, 0), function(x, 0))
        assert 0 < len(programs) <= 2 * plans.MAX_PATHS
        programs.clear()
        assert_same_bits(fused(x, 1), function(x, 1))
    assert not programs


def test_a_loop_of_many_formulas_is_compiled_whole_by_the_first_call(monkeypatch):
    formulas = [
        eval(f"lambda x: (x + {k}){' * x' * (k % 5)}{' - x' * (k // 5)}") for k in range(40)
    ]
    fused = opskit.fuse(lambda x: [np.sort(formula(x)) for formula in formulas])
    replays = counting(monkeypatch, plans.Plan, "replay")
    with interpreting():
        fused(X[::16])
        misses = counting(monkeypatch, tree, "grow")
        fused(X[::16])
    assert not replays and not misses


def test_only_the_first_call_plans(monkeypatch):
    fused = opskit.fuse(lambda x: [x * 2 for _ in range(3) if (x - 1).max() < 5])
    with interpreting():
        fused(X[::16])
        planned = counting(monkeypatch, plans.Plan, "__init__")
        for _ in range(20):
            fused(X[::16])
    assert not planned


@opskit.fuse
def differences(x):
    return (x[1:] - x[:-1]) * x.size + 1


@opskit.fuse
def history(v):
    for t in range(len(v) - 1):
        v[t + 1] = v[t] * 0.5 + v[t, ::-1] * t
    return v


@pytest.mark.parametrize(
    "call",
    [
        lambda n: differences(X[:n]),
        lambda n: history(np.ones((3 + n % 5, n))),
        lambda n: opskit.nanstd(X[:n]),
    ],
)
def test_new_lengths_and_moving_slices_derive_and_compile_nothing(call, monkeypatch):
    call(140_001)
    misses, compiled = (
        counting(monkeypatch, tree, "grow"),
        counting(monkeypatch, compilation, "prepare"),
    )
    for n in range(140_002, 140_020):
        call(n)
    assert not misses and not compiled


def test_lengths_that_come_back_have_their_own_descriptors():
    fused = opskit.fuse(lambda x, y: (x[1:] - x[:-1], (y * 2).max(), x.argmax()))
    rounds = [range(3)] * 2 + [range(2 * MAX_FILLED + 1)] * 2
    for n in (140_000 + 1000 * k for each in rounds for k in each):
        for m in (n, 150_000):
            for found, expected in zip(*(f(X[:n], X[:m]) for f in (fused, fused.__wrapped__))):  # noqa: B905
                assert_same_bits(np.asarray(found), np.asarray(expected))


def test_a_repeated_step_takes_few_python_calls():
    def function(x, rounds):
        for _ in range(rounds):
            x = np.abs(x * 0.5 + x) - 1.0
        return x

    def calls_in(rounds):
        fused(X[::16], rounds)
        names = []
        sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code))
        try:
            fused(X[::16], rounds)
        finally:
            sys.setprofile(None)
        return sum(code.co_filename.startswith(PACKAGE) for code in names)

    fused = opskit.fuse(function)
    assert 0 < (calls_in(6) - calls_in(1)) / (5 * 4) <= 8


def test_the_tree_keeps_to_its_bound(monkeypatch):
    def size(state):
        following = (
            x for edges in state.edges.values() for edge in edges for x in edge.__defaults__
        )
        own = sum(map(len, [*state.edges.values(), *state.plans.values()]))
        return own + sum(size(x) for x in following if type(x) is tree.State)

    monkeypatch.setattr(tree, "MAX_EDGES", 20)
    with interpreting():
        for k in range(30):
            assert opskit.fuse(eval(f"lambda x: x * x + {k}"))(X[::16])[0] == k
            shared = sum(len(edges) for table in tree.SHARED for edges in table.values())
            assert size(tree.ROOT) + shared <= 21


def test_small_arrays_are_not_recorded_but_keep_opskits_bits(monkeypatch):
    monkeypatch.setattr(recorder, "Plan", None)
    x, z = X[::64].copy(), X[::64] + 0.3j

    def function(x):
        for _ in range(40):
            y = np.sinh(x + 1)
        return y, x**1.7, z * z, np.sin(x[::40] * 100), np.log(x[1:99].astype("f"))

    expected = opskit.sinh(x + 1), opskit.power(x, 1.7), opskit.multiply(z, z)
    expected += opskit.sin(x[::40] * 100), opskit.log(x[1:99].astype("f"))
    assert_same_bits(opskit.fuse(function)(x), expected)


def test_a_short_inexact_call_warns_as_numpy_does():
    with pytest.warns(RuntimeWarning, match="divide by zero encountered in log") as caught:
        opskit.fuse(lambda x: np.log(x))(np.zeros(3))
    assert [each.filename for each in caught] == [__file__]
    with np.errstate(under="raise"), pytest.raises(FloatingPointError, match="underflow"):
        opskit.fuse(lambda x: np.exp(x))(np.full(3, -800.0))


@pytest.mark.parametrize(
    ("function", "argument", "cause"),
    [
        (lambda x: np.sort(x), X, "sort is not fused"),
        (lambda x: np.negative(x), np.ma.array(X), "MaskedArray"),
        (lambda n: np.ones(n) + 1, 9, "too small"),
    ],
)
def test_explain_says_why_nothing_was_fused(function, argument, cause):
    assert cause in opskit.explain(opskit.fuse(function), argument).reason


def periodic(x):
    u = x.reshape(512, -1)
    return (
        np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, (1, 1), (0, 1)) - 3 * np.pad(u, 1)[2:, 2:]
    )


def dead_list(x):
    terms = [x * k for k in range(8)]
    return np.sort(sum(terms))[:1].copy()


@pytest.mark.parametrize(("function", "arrays"), [(periodic, 2), (dead_list, 3)])
def test_pieces_and_dead_lists_take_no_memory(function, arrays):
    assert peak(opskit.fuse(function)) < (arrays + 0.5) * X.nbytes
    assert_same_bits(opskit.fuse(function)(X), function(X))


def pendulum(x, own, rounds=20, every=5):
    v, energies = x * 0.5, []
    for step in range(rounds):
        v = v - 0.01 * own.sin(x)
        x = x + 0.01 * v
        if step % every == 0:
            energies.append(own.sum(v * v) / 2 + own.max(x**2))
    return x, energies


@pytest.mark.filterwarnings("default::RuntimeWarning")  # or `append` would flush
@pytest.mark.parametrize("every", [1, 5])
def test_sums_along_a_loop_share_its_launch(every):
    with opskit.options(threads=2):
        assert len(opskit.explain(pendulum, X, np, 20, every).kernels) <= 2
        fused = opskit.fuse(pendulum)
        for x in (X, X[:200_001], X[:9000]):
            (ours, sums), (plain, expected) = (
                fused(x, np, 20, every),
                pendulum(x, opskit, 20, every),
            )
            assert_same_bits((ours, *sums), (plain, *expected))


@pytest.mark.filterwarnings("default::RuntimeWarning")  # or `append` would flush
def test_costly_rounds_share_one_loop():
    few, many = (opskit.explain(pendulum, X, np, n, 100).source for n in (8, 40))
    assert 0 < many.count("= sin(") == few.count("= sin(") <= 3


def similarity(x, own):
    def box(z):
        columns = z[:-2] + z[1:-1] + z[2:]
        return columns[:, :-2] + columns[:, 1:-1] + columns[:, 2:]

    a, b = x.reshape(2, 2048, -1)
    return own.mean(box(a) * box(b) / (1 + box(a * a) + box(b * b) - box(a * b)))


def test_a_mean_of_stencils_of_stencils_stores_one_array():
    x, fused = np.linspace(0, 1, 2**22), opskit.fuse(similarity)
    with opskit.options(threads=2):
        assert_same_bits(fused(x, np), similarity(x, opskit))
        tracemalloc.start()
        fused(x, np)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert most < 0.75 * x.nbytes


def test_a_statistic_on_its_own_takes_no_flush_and_keeps_no_array(monkeypatch):
    flushes = counting(monkeypatch, recorder.Recorder, "_run")
    for rows in (3, 300, 3000, 3):
        x = np.arange(rows * 50.0).reshape(rows, 50)
        assert_same_bits(opskit.sum(x, 1), x.sum(1))
        x[0, :2] = 1e308
        with pytest.warns(RuntimeWarning, match="overflow encountered in reduce"):
            assert opskit.sum(x, 1)[0] == np.inf
        kept, x = weakref.ref(x), None
        assert kept() is None
    assert not flushes


@pytest.mark.parametrize("subtract", [np.subtract, opskit.subtract])
def test_an_outer_product_of_short_vectors_is_never_stored(subtract):
    fused = opskit.fuse(lambda x: np.abs(subtract.outer(x[:1000], x[:1000])).max())
    assert fused(X) == X[999]
    assert peak(fused) < 1.5 * X.nbytes


def test_a_second_call_plans_no_trailing_block_again(monkeypatch):
    def eliminate(a):
        for k in range(len(a) - 1):
            a[k + 1 :, k] /= a[k, k]
            a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
        return a

    fused, a = opskit.fuse(eliminate), np.eye(250) + np.linspace(0, 1e-3, 250)
    bound = counting(monkeypatch, Program, "bind")
    fused(a.copy())
    assert len(bound) > 100
    bound.clear()
    assert np.array_equal(fused(a.copy()), eliminate(a.copy()))
    assert not bound

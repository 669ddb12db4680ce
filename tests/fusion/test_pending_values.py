"""Pending scalars, selections, views and gathers, in the places where Python lets a value stand."""

import weakref
from functools import partial
from itertools import cycle

import numpy as np
import pandas as pd
import pytest

import opskit
from opskit.backends import execution
from opskit.schedule import lowering
from tests.support.array_programs import array_program
from tests.support.fused import assert_fuses, defined

pytestmark = pytest.mark.usefixtures("interpreted")


def arguments():
    x = np.array([7.0, 4, 2, -1, 0, -4, -3, -4, -2, 6, 4, 7])
    return x, x[::-1].reshape(4, 3).copy(), np.array([10, 3, 0, 0, 9, 8, 11, 2, 1, 5, 7, 4])


function_of = partial(defined, "x, table, i", names={"np": np, "pd": pd})


def attempt(line):
    return f"try:\n    with np.errstate(all='raise'): {line}\nexcept FloatingPointError: pass\n"


PROGRAMS = [
    # Bounds and keys.
    "return x[: x.argmin()], table[1 : (i > 9).sum(), :: (i > 9).sum()]",
    "x[(i > 5).sum() :] = 3",
    "items = [1, 2, 3]; del items[: (i > 9).sum()]; return items",
    "x[: i[i > 9]] = 3",
    "return list({x.max(): 1, (i.max(), 2): x + 1})",
    "return {i[i > 9]: 1}",
    "k = np.array(1); y, z = (x + 1)[k:], table[i % 4, k:]; k += 1; return y, z",
    "return table[((i % 4).min(), 1), 1]",
    # Lists that gain a pending array while others refer to them.
    "items = []; outer = [items]; items.append(i + 0); return x[outer]",
    "items = []; outer = (items,); items.append(x + 1); return outer + x",
    "items = [x]\nfor pair in zip(items, range(3)): items.append(pair[0] + 1)\nreturn pair",
    # Views.
    "y = np.broadcast_to(x + 1, (2, 12)); y[:] = y",
    # Constants and ranges.
    "return np.arange(3, like=pd.Series(x) * 2)",
    "return np.zeros_like(x, shape=()), np.ones_like(x + 1, shape=0)",
    "return np.ones_like(x, shape=np.array([2, 3]))",
    "return np.zeros(5, (float, 3))",
    "return np.full(5, np.datetime64('2020-01-01'), 'M8')",
    "return np.arange(-0.0, 5)",
    # Bad indices.
    "return x[(i + 5)[::2]]",
    "return (x * 2)[::2][i]",
    "return np.take(table + 1, i + 4)",
    "return divmod(i, 5)[1][i + 5]",
    # Selections.
    "return table[table > 0] + (1, 2, 3)",
    "return table[table > 5] + (1, 2, 3)",
    # The order of reports, and what has been written by then.
    "y = np.sqrt(x)\nif 1 / (x * 0).sum() > 0: return y",
    "y = x[i + 5]\nif 1 / (x * 0).sum() > 0: return 1",
    "(x + 0.5).min().astype('i4', casting='same_value'); table += 1",
    f"v = x[x > 0]\n{attempt('v /= 0')}return v",
    f"y = x + 1; view = y[1:]\n{attempt('view /= 0')}return y, view",
    "with np.errstate(all='raise'): m = x > 0; i[m] = x[m] * np.inf",
]


@pytest.mark.parametrize("lines", PROGRAMS)
@pytest.mark.parametrize("has_kernels", [True, False])
def test_as_the_plain_function(lines, has_kernels, request):
    if not has_kernels:
        request.getfixturevalue("one_by_one")
    assert_fuses(function_of(lines), arguments)


def test_take_keeps_the_class_of_a_memory_map(tmp_path):
    mapped = np.memmap(tmp_path / "table", float, "w+", shape=12)
    assert type(opskit.fuse(np.take)(mapped, arguments()[2])) is type(mapped.take([0]))


def test_an_error_state_ends_although_a_pending_step_raises():
    @opskit.fuse
    def fails_twice(x):
        with np.errstate(all="raise"):
            return x / 0, {}["absent"]

    before = np.geterr()
    with pytest.raises(FloatingPointError):
        fails_twice(arguments()[0])
    assert np.geterr() == before


def test_steps_that_keep_their_order_give_the_same_results(monkeypatch):
    peaks = cycle([2**41, 0, 2**41])  # so that it is tried, and preferred
    monkeypatch.setattr(lowering.Lowered, "peak", lambda _: next(peaks))
    for seed in range(60):
        example = array_program(seed, 10, 1)
        assert_fuses(example.function(), example.arguments)


ROUNDS = "total, y = 0, x\nfor k in range(12): {}\nreturn total"


@pytest.mark.parametrize(
    "lines",
    [
        ROUNDS.format("total = total + (x * k)[i]"),
        ROUNDS.format("y = y[i] * 0.5; total = total + y"),
        ROUNDS.format("table = table / table.max(axis=0); total = total + table"),
        ROUNDS.format("y = x * k; y[:1] = 0; total = total + y[::-1]"),
        "return [x[i % 12 == k] * 2 for k in range(12)]",
        "return [(x * k)[i % 12 == k] for k in range(12)]",
        "a = x[i < 99] * 2; b = a + 1; c = b + 1; d = c + 1; e = d + 1; f = e + 1; g = f + 1\n"
        "return a, b, c, d, e, f, g",
    ],
)
@pytest.mark.filterwarnings("default::RuntimeWarning")
def test_few_whole_arrays_exist_at_once(lines, monkeypatch):
    allocate, alive, peaks = execution.allocate, weakref.WeakValueDictionary(), []

    def counted(*args):
        alive[len(peaks)] = array = allocate(*args)
        peaks.append(sum(x.nbytes for x in alive.values()))
        return array

    monkeypatch.setattr(execution, "allocate", counted)
    x = np.arange(1.0, 2**17 + 1)
    assert_fuses(function_of(lines), lambda: (x, x.reshape(64, -1), np.arange(x.size)[::-1]))
    assert max(peaks, default=0) <= 6 * x.nbytes

"""`explain` on a function: its report, and the user's data afterwards."""

import array
import functools
import random
import sys
import threading
import types
import weakref
from collections import deque
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from scipy.integrate import solve_ivp

import opskit
from opskit.capture import profiler
from opskit.runtime import progress
from opskit.schedule.program import Program
from tests.support.interpreter import interpreting

X = np.linspace(0, 1, 2**14)
FIELD, STEPS = np.zeros(2**14), 0


@pytest.fixture(autouse=True)
def by_default():
    with interpreting(), opskit.options(engine="auto"):
        yield


def said_of(said, function, offset):
    """What the report has for a line, which is counted from the function's first."""
    line = function.__code__.co_firstlineno + offset
    return " ".join(f"{x.runner}: {x.reason}; {x.remedy}" for x in said.lines if x.line == line)


def test_lines_are_ranked_by_time(monkeypatch):
    clock, run = [0], Program.run

    def spend(seconds):
        clock[0] += seconds

    def function(x):
        y = x * 2 + 1
        functools.reduce(lambda *_: spend(7), "ab")
        z = y * y
        return z - x, functools.reduce(lambda *_: spend(1), "ab")

    monkeypatch.setattr(profiler, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(Program, "run", lambda *x: spend(1) or run(*x))
    said, first = opskit.explain(function, X), function.__code__.co_firstlineno
    costs = [(x.line - first, x.share) for x in said.lines if x.share]
    assert costs[0] == (2, 0.7) and sorted(costs[1:]) == [(1, 0.1), (3, 0.05), (4, 0.05), (4, 0.1)]
    assert said.share == 0.2
    report = repr(said).splitlines()
    assert report[1].startswith("plain: ") and "20% of that is in fused kernels" in report[1]
    assert report[4].startswith(" 70%") and f" test_explain.py:{first + 2}  functools" in report[4]


def test_each_line_says_who_ran_it_and_why():
    def function(x, rng, series):
        y = np.roll(x, 1) * 2
        y = np.sort(y)
        noise = rng.normal(size=y.shape)
        smooth = ndimage.gaussian_filter(y, 1)
        solve_ivp(lambda t, u: -u, (0, 1), [1.0])
        series.rolling(3).max()
        for k in range(99):
            smooth[0] += k
        np.ones(3) * 2
        np.median(x.astype(object))
        return (z := noise + 1) / z[0]

    said = opskit.explain(function, X, np.random.default_rng(0), pd.Series(X))
    expected = [
        "a kernel: fused",
        "NumPy: sort is not fused",
        "NumPy: normal is not fused; swap in opskit.random",
        "SciPy: gaussian_filter is not fused",
        "decorate that with opskit.fuse",
        "pandas: max is not fused",
        "Python: this loop",
        "",
        "NumPy: the arrays are too small",
        "NumPy: there is no kernel for",
    ]
    for offset, words in enumerate(expected, 1):
        assert words in said_of(said, function, offset)
    assert said.kernels[0].loop == "roll, multiply"
    assert said.breaks[-1].cause == "one element of a computed value is needed"


def test_one_element_is_a_graph_break():
    def function(x):
        return (x * 2)[0] * x

    assert "keep an axis" in opskit.explain(function, X)
    with pytest.raises(opskit.FusionError, match="one element"):
        opskit.fuse(function, strict=True)(X[:9])


def test_a_report_fits_one_screen():
    lines = ["x = np.sort(x * 2 + rng.random(x.size)); kept.x = x * 2"] * 30
    exec("def f(x, rng, kept):\n " + "\n ".join(lines), namespace := {"np": np})
    said = opskit.explain(namespace["f"], X, np.random.default_rng(0), SimpleNamespace())
    assert len(repr(said).splitlines()) <= 40 < len(said.breaks)
    assert "def work" in said.source and "def work" not in repr(said)


@pytest.mark.parametrize(
    "function", [lambda x: x * 2 + 1, lambda x: x**2, lambda x: x.astype(int) ** 3 + x.max()]
)
def test_a_small_call_claims_no_kernel(function):
    said = opskit.explain(opskit.fuse(function), X[:100])
    assert (said.engine, said.kernels, said.share, said.source) == ("numpy", [], 0, "")
    assert "too small" in said.reason and "vectorize" in said and "a kernel:" not in said


def test_only_the_first_calls_compiling_is_counted(monkeypatch):
    monkeypatch.setattr(progress, "seconds_compiling", iter([5.0, 7.5]).__next__)
    assert "compiling: 2.5 s" in opskit.explain(lambda x: x + 1, X)
    monkeypatch.undo()
    before = progress.seconds_compiling()
    with progress.announcing(said_of):
        pass
    assert progress.seconds_compiling() > before


class Model:
    made = 0

    def __init__(self):
        self.u, self.time, self.log = X.copy(), 0, []
        self.inner = self.u[1:-1]
        self.theirs, self.ours = np.random.default_rng(0), opskit.random.Generator(0)
        self.force = lambda: self.theirs.random()

    def plain(self, dt):
        self.inner += dt * self.inner + self.force()
        self.ours.advance(1)
        assert self.u[1] == self.inner[0]
        self.u, self.time, self.new = self.u * 2, self.time + dt, self.theirs.random()
        self.log.append(dt)
        Model.made += 1

    fused = opskit.fuse(plain)

    def state(self):
        draws = self.theirs.bit_generator.state, self.ours.state
        return self.u.tolist(), self.inner.tolist(), self.time, self.log, draws, [*vars(self)]


@pytest.mark.parametrize(
    "call",
    [
        lambda model: (model.plain, 0.1),
        lambda model: (model.fused, 0.1),
        lambda model: (Model.fused, model, 0.1),
        lambda model: (opskit.fuse(model.plain), 0.1),
        lambda model: (functools.partial(Model.plain, model), 0.1),
        lambda model: (lambda: model.fused(0.1),),
        lambda model: (lambda models: models["a"][0].plain(0.1), {"a": [model]}),
    ],
)
def test_a_simulation_does_not_advance(call):
    model = Model()
    assert opskit.explain(*call(model)).kernels
    assert (model.state(), Model.made) == (Model().state(), 0)


def _advance():
    global STEPS
    STEPS += 1
    np.copyto(FIELD, FIELD + 1)


@pytest.mark.parametrize("fails", [False, True])
def test_what_is_no_argument_is_put_back(fails):
    xr = pytest.importorskip("xarray")
    frame, labelled, recent = pd.DataFrame({"a": X}), xr.DataArray(X.copy()), deque([1])
    masked, options, count = np.ma.array(X.copy(), mask=X > 2), {"a": 1}, 0

    def function(scratch=np.zeros(3)):  # noqa: B008
        nonlocal count
        _advance()
        assert STEPS == 1  # each run starts afresh
        frame["b"], frame.loc[0, "a"], labelled[0], masked[0] = 1, 5, 5, np.ma.masked
        scratch += np.random.rand() + random.random()
        options["b"] = count = options.pop("a")
        recent.append(2)
        return 1 / (not fails)

    states = random.getstate(), np.random.get_state()
    if fails:
        with pytest.raises(ZeroDivisionError):
            opskit.explain(function)
    else:
        opskit.explain(function)
    np.testing.assert_equal((random.getstate(), np.random.get_state()), states)
    assert not (STEPS or FIELD.any() or function.__defaults__[0].any() or masked.mask.any())
    assert frame.equals(pd.DataFrame({"a": X})) and labelled[0] == 0
    assert (options, count, [*recent]) == ({"a": 1}, 0, [1])


def test_a_cached_array_and_a_threads_attributes_are_put_back():
    class Scratch(threading.local):
        pass

    table, scratch = functools.lru_cache(np.zeros), Scratch()

    def function():
        table(3)[0] = scratch.used = 1

    table(3)
    opskit.explain(function)
    assert not (table(3).any() or vars(scratch))


def test_copies_keep_their_layout_and_overlap(tmp_path):
    mapped = np.memmap(tmp_path / "data", "d", "w+", shape=(6, 8))
    given = mapped[::-2, 1::3], mapped.T, np.broadcast_to(mapped[5], (2, 8))

    def function(*arrays):
        assert [(type(x), x.strides, x.flags.writeable) for x in arrays] == layouts
        arrays[0][0, 0] += 1
        assert arrays[1][1, 5] == arrays[2][0, 1] == 1

    layouts = [(type(x), x.strides, x.flags.writeable) for x in given]
    opskit.explain(function, *given)
    assert not mapped.any()


def test_what_cannot_be_copied_is_refused_by_name():
    model, batches = Model(), (X for _ in range(3))
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot copy self\.lock"):
        opskit.explain(model.plain, 0.1)
    with pytest.raises(TypeError, match="cannot copy items, which is of type generator"):
        opskit.explain(lambda items: next(items), batches)
    with pytest.raises(TypeError, match="cannot copy batches"):
        opskit.explain(lambda: next(batches))
    assert len([*batches]) == 3 and model.time == 0


def test_what_lies_in_keys_object_arrays_modules_and_weak_references_is_put_back(monkeypatch):
    class Node:
        visits = 0

    key, target, cells = Node(), Node(), np.empty(1, object)
    table, cells[0], numbers = {key: 1}, np.zeros(2), array.array("d", [0])
    given, imported = types.ModuleType("given"), types.ModuleType("imported_within")
    given.x, imported.y = np.zeros(2), np.zeros(2)
    monkeypatch.setitem(sys.modules, "imported_within", imported)

    def function(module, reference):
        import imported_within

        next(iter(table)).visits += 1
        reference().visits += 1
        cells[0][0] = numbers[0] = module.x[0] = imported_within.y[0] = 1

    opskit.explain(function, given, weakref.ref(target))
    assert not any([key.visits, target.visits, cells[0][0], numbers[0], given.x[0], imported.y[0]])

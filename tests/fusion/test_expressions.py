"""One edge for a whole span does what the edges of its operations would do in turn."""

import argparse
import difflib
import inspect
import math
import random
import sys
import types
import warnings
from unittest.mock import patch

import numpy as np
import pytest

import opskit
from opskit.capture import instructions, rewriting
from opskit.capture.capture import Capture
from opskit.internals import cpython_bytecode
from opskit.trace import tree
from opskit.trace.recorder import Recorder
from tests.support.fused import assert_fuses, defined

SIZES = [5, 9000]
# `p` and `d` may be pending, and `m` is a reduction. The others are arguments and globals.
ARRAYS = ["a", "b", "p", "d", "i", "G", "masked", "objects", "L[0]", "L[1]", "T[1][0]", "D['k']"]
ARRAYS += ["rows[1]", "rows[k]", "rows[-k]", "a[:1]", "rows[1, k : k + 1]"]
ARRAYS += ["a[::-1]", "p[::-1]", "a[:]", "p[...]", "a[whole]", "a[key]", "b[i]", "np.abs(a)"]
NUMBERS = ["2", "0", "0.5", "-1", "True", "k", "s", "z", "m", "K"]
NUMBERS += ["a[k]", "p[k]", "T[0]", "rows[0, k]", "L[k]"]
RARE = ["T", "None", "'text'", "L", "a[1:]", "a[10**6]", "unbound", "UNDEFINED", "rows[:, :1]"]
ARRAYS += ["O.u", "O.p", "O.doubled", "O.rows[k]", "rows.T[:, 1]", "x", "x", "y", "y"]
NUMBERS += ["O.k", "a.shape[0]", "p.size", "np.pi", "np.sqrt(s)", "math.sqrt(k)", "x[0]", "y[k]"]
RARE += ["O.missing", "p.value", "p.sum", "O", "np.missing(a)"]
NUMBERS += ["(2j).imag", "len('a b'.split())", "np.where(k > 0, 1.0, 2.0)"]
FORMS = {"({} {} {})": 24, "(-{})": 2, "({} ** 2)": 2, "({} * a)[::-1]": 2, "abs({})": 1}
FORMS |= {"np.minimum({0}, {2})": 2, "np.where(b > 1, {0}, {2})": 1, "np.sqrt({})": 1}
FORMS |= {"({} * b).max()": 1, "np.sum({} > a, axis=0)": 1, "({} + a).copy()": 1, "({} + a).T": 1}
FORMS |= {"np.negative({}, out=d)": 1, "O.halve({})": 1, "np.sort({} + a)": 1}
OPERATORS = ["+", "+", "-", "-", "*", "*", "/", "//", "%", "<", "=="]
TARGETS = ["a", "p", "d", "s", "a[:]", "p[::-1]", "rows[k]", "rows[k, :]", "a[k]", "L[0]", "D['k']"]
TARGETS += ["O.u", "p[1:]", "v = w"]
START = """
    if k > 5: unbound = 0
    d = a * 3; m = (a * 0 + 1).sum()
    if k > 0: str(d[:1])
    p = a + b
    L, T, D = [a, b * 2], (s, [p]), {"k": b}
    O, x, y, v, w = Owner(a, p, rows, k), b, p, 0, 0
    whole, key = slice(None), (i,) if s > 1 else (slice(None, None, -1),)
"""


def _expression(chance, depth):
    if not depth or chance.random() < 0.15:
        return chance.choice(chance.choices([ARRAYS, NUMBERS, RARE], [30, 20, 1])[0])
    left, right = (_expression(chance, depth - 1) for _ in range(2))
    (form,) = chance.choices([*FORMS], [*FORMS.values()])
    return form.format(left, chance.choice(OPERATORS), right)


def _program(seed):
    chance, lines = random.Random(seed), inspect.cleandoc(START).splitlines()
    lines += chance.choice([[], ["str(p[:1])"], ["rows[1] += 1"]])
    for name in chance.choices("xyw", k=4):
        target = chance.choice([name] * 14 + TARGETS)
        sign = chance.choice(["="] * 4 + ["+=", "*="] * (target != "v = w"))
        value = _expression(chance, chance.randint(1, 2))
        value = f"({value} + a)[1:]" if target == "p[1:]" else value
        forms = ["{} {} {}", "x, y = y, {2}", "{2}"]
        lines.append(chance.choices(forms, [10, 1, 1])[0].format(target, sign, value))
    return "\n".join([*lines, "return x, y, w, p, d, s, L, D, O.u, x is y, v is w, x is p"])


class Owner:
    def __init__(self, u, p, rows, k):
        self.u, self.p, self.rows, self.k = u, p, rows, k

    @property
    def doubled(self):
        return self.u * 2

    def halve(self, x):
        return x / 2


def _arguments(size, k, s):
    a = np.arange(size) % 7 - 2.0
    rows, others = np.stack([a, a + 1, a * 2]), (np.ma.array(a + 1), (a + 5).astype(object)[:1])
    return [a, a[::-1] % 3, np.arange(size)[::-1] % 4, rows, k, s, np.float64(0), *others]


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 600), marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("size", SIZES)
def test_random_expressions(interpreted, size, seeds):
    def outcome(function, *values):
        arguments = _arguments(size, *values)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = function(*arguments)
            except Exception as error:
                result = repr(error)
        said = sorted((x.lineno, str(x.message)) for x in caught if "numpy" not in x.filename)
        return repr(summary([result, arguments[:4]])), said

    def summary(x):
        if isinstance(x, list | tuple | dict):
            return [*map(summary, x.values() if isinstance(x, dict) else x)]
        if not isinstance(x, np.ndarray):
            return type(x) if callable(x) or type(x) is Owner else x
        numbers = np.ma.filled(x, 7).astype(complex)
        return type(x), x.dtype, x.shape, hash(np.where(np.isnan(numbers), 9, numbers).tobytes())

    for seed in seeds:
        names = {"np": np, "math": math, "Owner": Owner, "K": 3, "G": np.full(size, 0.25)}
        source = _program(seed)
        function = defined("a, b, i, rows, k, s, z, masked, objects", source, names)
        fused = opskit.fuse(function)
        with opskit.options(engine="auto"):
            for values in [(1, 0.5), (1, 0.25), (0, 2), (1, np.float32(4)), (1, 0.5)]:
                assert outcome(fused, *values) == outcome(function, *values), (source, values)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "source",
    [
        "return (a - b) * 0.5 + a * (3.0 - 2.0 * b) ** 2",
        "a[1:-1] += 0.1 * (b[2:] - 2 * b[1:-1] + b[:-2])",
        "return -P[0] / P[1] * a + P[2]['k'] * b",
        "t = np.sqrt(a + O.k); b += t; u = np.where(t > 1, b, np.sqrt(O.k)); return abs(u - t)",
    ],
)
def test_a_span_takes_one_step(interpreted, source, size, monkeypatch):
    function = defined(
        "a, b", source, {"P": (1, np.float64(3), {"k": 4}), "O": Owner(0, 0, 0, 2), "np": np}
    )
    steps, step = [], Recorder.step
    monkeypatch.setattr(Recorder, "step", lambda *x: steps.append(1) or step(*x))
    with opskit.options(engine="auto"):
        assert_fuses(function, lambda: [np.arange(size) / 3, np.ones(size)])
    assert len(steps) == 1


@pytest.mark.parametrize("terms", [16, 17, 33, 130])
@pytest.mark.parametrize("before", ["pass", "a += 1", "a[::2] = b[::2]"])
@pytest.mark.parametrize(
    "form", ["return {}", "b *= {}", "return np.stack((b, {}))", "return np.hstack(({},))"]
)
def test_a_span_of_any_length_sees_pending_writes_and_is_recorded(interpreted, terms, before, form):
    formula = (", " if "stack" in form else " + ").join(f"a * {k}" for k in range(terms))
    function = defined("a, b", f"{before}; if b.ndim: {form.format(formula)}", {"np": np})
    with opskit.options(engine="auto"):
        assert_fuses(function, lambda: [np.arange(9000.0), np.ones(9000)])
        opskit.fuse(function).run(capture := Capture(rewriting.rewrite), [*np.ones((2, 9000))], {})
    assert capture.activity >= terms


def test_a_lone_call_asks_no_span_first(monkeypatch):
    function, steps, step = defined("a", "w = np.exp(a); return w", {"np": np}), [], Recorder.step
    monkeypatch.setattr(Recorder, "step", lambda *x: steps.append(1) or step(*x))
    opskit.fuse(function)(np.ones(3))
    assert len(steps) == 1


@pytest.mark.parametrize(
    "source",
    [
        "m[:, (0, 2)] *= 2",
        "m[:, (0, 2)] = m[:, :2] * 2 + 1",
        "m += 1; return m[:, (0, 2)] * 2",
        "t = a + 1; a[0] = 2 * 3; a[1] += a[2] * 2; return t",
        "a += 1; return a[0] * 2 + a[1]",
        "i = np.int32(3); a[i] += 250; return a[i] / 0 + a",
        "k = a.argmax(); str(k); return m[0 if not len(a) else (k, 1)] * 2 + 1",
        "k = a[0, ...]; a += 1; t = m[k:] * 2; a += 1; m[k:] = 3; return t, m[:k]",
        "part = slice(a[0, ...], None); a += 1; return m[part], a[part] + 1",
        "return m[:2, 0].reshape(2, *[1] * 40) * m[:2, 0] + np.ones(5000)[:, None]",
        "return [a, a] ** 2",
        "return 2 ** (m * 1, m)",
        "flag = True; return m * ~flag + 1",
        "a += 1; first = a[0]; a *= 2; return first, a[0] * 1",
        "u = a[1:]; v = a[1:]; w = u + v; return u is v, w",
        "u = v = a * 2 + 1; u += 1; return u is v, v",
        "t = a * 2; names = 'x y'.split(); find = (1, 2).index; return t, names, find(2)",
        "p = np.where(True, 1, 2); q = np.where(True, 1, 2); a *= 2; str(1); p += 1; return q",
        "t = a + 1; str(1); total = t.sum; n = len(a) * 2 + 1; k = n * n + 1; return total(), k",
    ],
)
def test_keys_and_elements(interpreted, source):
    function = defined("a, m", source, {"np": np})
    with opskit.options(engine="auto"):
        for _ in range(2):
            assert_fuses(function, lambda: [np.full(9000, 9, "B"), np.ones((9000, 3))])


@pytest.mark.parametrize("size", SIZES)
def test_an_attribute_that_runs_code_is_read_once(interpreted, size, monkeypatch):
    class Lazy:
        __slots__ = ("unset",)

        def __getattr__(self, name):
            return reads.append(name) or 2

    reads, lazy = [], Lazy()
    monkeypatch.setattr(np, "__getattr__", lazy.__getattr__)
    source = "t = a * lazy.unset + 1; str(1); u = a * np.absent + 1; return t, u"
    function = opskit.fuse(defined("a", source, {"np": np, "lazy": lazy}))
    with opskit.options(engine="auto"):
        for _ in range(2):
            function(np.ones(size))
    assert [x for x in reads if x in ("unset", "absent")] == ["unset", "absent"] * 2


@pytest.mark.parametrize("size", SIZES)
def test_a_trace_function_sees_the_statements_in_turn(interpreted, size):
    def note(frame, event, _):
        if event == "line" and frame.f_globals is function.__globals__:
            seen.append(frame.f_lineno)
        return note

    function, seen = defined("a", "b = a + 1\nb = b * a\nc = b - a\nreturn c"), []
    sys.settrace(note)
    try:
        with opskit.options(engine="auto"):
            opskit.fuse(function)(np.ones(size))
    finally:
        sys.settrace(None)
    assert seen == [2, 3, 4, 5]


def test_a_statement_that_must_wait_for_a_write_stores_no_part(interpreted):
    def update(u, v):
        u[1:] -= 0.5 * (v[1:] - v[:-1])
        v[:-2] -= 0.5 * (v[2:] * 3 - u[:-2])

    run = Recorder._run
    with opskit.options(engine="auto"), patch.object(Recorder, "_run", autospec=True) as flush:
        kept = []
        flush.side_effect = lambda self: kept.append(len(self.tracers)) or run(self)
        assert_fuses(update, lambda: [np.arange(9000.0), np.arange(9000.0) ** 2])
    assert kept == [0, 0]


def test_a_global_is_read_after_the_code_that_changes_it():
    class Counting:
        def __mul__(self, other):
            function.__globals__["count"] += 1
            return other

    function = defined("a", "return a * 2 + count", {"count": 0})
    assert opskit.fuse(function)(np.array([Counting()])) == 3


@pytest.mark.parametrize("failing", ["a / 0", "a[a + 99]", "a ** -a"])
@pytest.mark.parametrize("mode", ["raise", "warn"])
@pytest.mark.filterwarnings("error")
def test_an_error_that_is_caught_names_its_own_line(target, failing, mode):
    source = f"try:\n return ({failing}\n + a * 2)\nexcept Exception as e: return e.__traceback__"
    with np.errstate(all=mode):
        assert opskit.fuse(defined("a", source))(np.ones(9, int)).tb_lineno == 3


def test_a_callback_runs_before_the_next_operation(interpreted):
    a, b = np.zeros(9), np.zeros(9)
    with np.errstate(all="call", call=lambda *_: b.fill(np.nan)):
        assert np.isnan(opskit.fuse(lambda a, b: 1 / a + b)(a, b)).all()


@pytest.mark.parametrize("line", ["c = P[0][1] * k", "c = y[0] * k + y[1]", "c = y * k + y"])
def test_the_rounds_of_a_loop_share_the_edges_that_record_nothing(interpreted, line, monkeypatch):
    source = f"for k in range(50):\n    x = x + 1\n    {line}\nreturn x, c"
    grown, grow = [], tree.grow
    monkeypatch.setattr(tree, "grow", lambda *args: grown.append(1) or grow(*args))
    with opskit.options(engine="auto"):
        assert_fuses(defined("x, y", source, {"P": [(1, 2)]}), lambda: [np.ones(9000), np.ones(2)])
    assert len(grown) < 60


@pytest.mark.parametrize("name", ["unbound", "UNDEFINED"])
def test_operations_run_before_a_later_variable_is_missed(name):
    class Noisy:
        def __mul__(self, other):
            heard.append(other)
            return other

    source = f"""
        if not a: unbound = 0
        for k in range(2):
            try: [k, (a * k + {name}) * {name}]
            except NameError as error: b.append(repr(error))
    """
    function, found = defined("a, b", inspect.cleandoc(source)), []
    for call in (function, opskit.fuse(function)):
        call(Noisy(), heard := [])
        found.append(heard)
    assert found[0] == found[1] and len(found[0]) == 4


def test_each_operation_warns_at_its_own_line(interpreted):
    function = defined("a", "return (a / 0\n + a\n * 1e308 * 9)")
    with pytest.warns(RuntimeWarning) as plain:
        function(np.ones(9))
    with pytest.warns(RuntimeWarning) as fused:
        opskit.fuse(function)(np.ones(9))
    assert [x.lineno for x in fused] == [x.lineno for x in plain] == [2, 3]


@pytest.mark.parametrize("module", [argparse, difflib, inspect, sys.modules[__name__]])
def test_stack_depths_are_the_compilers(module):
    unvisited, compared = [compile(inspect.getsource(module), "module", "exec")], 0
    while unvisited:
        code = unvisited.pop()
        unvisited += [x for x in code.co_consts if type(x) is types.CodeType]
        if code.co_flags & rewriting._SUSPENDS and code.co_name != "<genexpr>":
            continue
        depths = cpython_bytecode.stack_depths(code, instructions.simple_instructions(code))
        returns = {depth for x, depth in depths.items() if x.name == "RETURN_VALUE"}
        assert returns <= {1} and max(depths.values()) <= code.co_stacksize, code
        compared += bool(returns)
    assert compared > 5

"""Rewritten code does what Python's own does, and no other code ever meets a tracer."""

# ruff: noqa: E501
import argparse
import ast
import collections  # noqa: F401  for the sources below, as are the next three
import contextlib
import dataclasses
import difflib
import fractions
import functools  # noqa: F401
import gc
import inspect
import operator  # noqa: F401
import os
import pprint
import sys  # noqa: F401
import textwrap
import traceback
import types
from functools import partial

import numpy as np
import pytest

import opskit
from opskit.capture import calls, helpers, rewriting
from opskit.internals import cpython_bytecode
from opskit.trace.tree import Tracer
from tests.support.fused import assert_fuses, defined
from tests.support.processes import run

pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.filterwarnings("always")]
TABLE = np.arange(12.0)


def pair():
    return np.arange(12) - 3.0, np.arange(12) % 4 * 0.5 + 1


def _look(*values, **more):
    """Copies of what it is given, which it also changes."""
    found, unvisited = [], [*values, *more.values()]
    while unvisited:
        x = unvisited.pop()
        assert type(x) is not Tracer
        if type(x) is np.ndarray:
            found.append(x.copy())
            x += x.dtype.type(1)
        elif type(x) in (types.FunctionType, types.GeneratorType):
            unvisited.append(x() if callable(x) else list(x))
        elif isinstance(x, tuple | list | dict | slice | Box | types.SimpleNamespace | Exception):
            unvisited += [y for y in gc.get_referents(x) if not isinstance(y, type)]
    return found


# As if it were installed: such code is never rewritten.
look = types.FunctionType(_look.__code__.replace(co_filename="site-packages/look.py"), globals())
look.__module__ = "library"


class Box:
    def __init__(self, value=None):
        self.value = value

    def __add__(self, other):
        return look(other)

    __radd__ = __getitem__ = __contains__ = __eq__ = __add__

    def __setitem__(self, key, value):
        self.value = look(key, value)

    def __enter__(self):
        look(self.value)

    def __exit__(self, *_):
        look(self.value)

    def __bool__(self):
        return bool(look(self.value))

    @property
    def twice(self):
        return self.value * 2

    @twice.setter
    def twice(self, value):
        self.value = look(value)

    def __scaled(self, by):
        return self.value * by

    def scaled(self, by=3):
        return self.__scaled(by) + 1


class Child(Box):
    def scaled(self, by=3):
        return super().scaled(by) - super().twice

    def __call__(self, x, *more, by=1, **named):
        return x * by, look(more, named)


function_of = partial(defined, "a, b", names=globals())


WAYS_OUT = [
    "return look(a + 1, [a * 2, (b - 1, {'k': [a / b]})], k=a - b)",
    "t = a * 2; held = [t]; also = (held, t); return look(also), held[0] is t, also[1] is t, t",
    "t = a * 2; return look(lambda: t), look(x + 1 for x in (t, b)), t + 0",
    "t = a * 2; return look(lambda given=t, *, also=a + b: (given, also))",
    "box = Box(); box.value = a + 1; box.twice = a * 3; return look(box), box.value",
    "box = Box(a); t = a + 1; return t, box.twice + box.scaled(), Child(b).scaled(2)",
    "return Box() + a * 2, a * 2 + 1, Box()[a + 1], Box()[0, a > 1], (a * 3) in Box()",
    "box = Box(); box[a > 0] = a + 1; box[1:2] = b * 2; return box.value",
    "t = a * 2\nwith Box(a):\n    u = a * 3\nreturn t, u, a + 0",
    "t = a * 2; return t, (1 if Box(a) else 2), a + 0",
    "d = {}; d['x'] = a + 1; s = [0]; s[0] = a * 2; s.append(a - 1); return look(d, s)",
    "s = [a + 1] + [a * 2]; return look(s[:1], [*s, *(b * 2,)], {**{'k': a - 1}}, s * 2)",
    "first, *rest = a + 1, a * 2, b * 3; return look(rest), first",
    "return look([a * n for n in range(3)], {n: b + n for n in range(2)})",
    "return look(list(zip([a + 1], [b + 1]))), [x * y for x, y in zip([a, b], (b, a))]",
    "return [x for x in map(look, (y * 2 for y in (a, b)))]",
    "return Child(a)(a + 1, b * 2, by=2, k=a * b), Child(a)(*(a * 2, b + 1), **{'k': a + 2})",
    "try:\n    raise KeyError(a + 1)\nexcept KeyError as error:\n    return look(error)",
    "global KEPT; KEPT = a + 1; return look(KEPT)",
    "def bump():\n    nonlocal a\n    a = a + 1\nbump(); bump(); return look(a)",
    "def both(x):\n    yield x + 1\n    yield look(x)\nreturn list(both(a * 2))",
    "t = a + 1; return look(locals()['t']), eval('t * 2'), look(sys._getframe().f_locals['t'])",
    "t = a + 1; box = Box(t); return t is box.value, type(t) is np.ndarray, id(t) == id(box.value)",
    "match a + 1, {'k': b * 2}:\n    case (np.ndarray(shape=s) as x, {'k': y}):\n        return look(x, y), s",
    "return f'{a + 1!r:>9} {(a * 2)[0]:.1f} {a - 1}', '%s' % (a * 3,), not (a > 0)[:1]",
    "return +a, -a, ~(a > 0), 0 < a[:1] + 9 < 99, (a[:1] + 3) or 5, (a[:1] + 4) and 5",
    "t = TABLE.copy(); t += a; view = t[2:4]; t *= 2; return view * 1, [x for x in view], t[3]",
    "return functools.reduce(operator.add, [a * 2, b, a + b]), functools.partial(Box(a).scaled, 2)()",
    "return sum([a * 2, b]), sum(x for x in [0.1] * 10), sum((x * 2 for x in (a, b)), b), sum([])",
    "t = a * 2; n = 0\nfor i in range(99):\n    n += t[i % 12]\n    last = t\nreturn n, look(last), t * 2",
    "t = a * 2; n = 0\nwhile n < 99:\n    n += 1\n    if n == 70:\n        break\nelse:\n    t = 0\nreturn t + n",
    "t = a + 1\nfor i in range(50):\n    try:\n        1 / (i - 40)\n    except ZeroDivisionError:\n        t = look(t)[0] * 2\n    finally:\n        j = i\nreturn t * j",
    "return look(a + 1, [i * j for i in range(40) for j in range(40) if i != j], a * 2)",
    "def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\nreturn a * 2 + fib(12)",
    "@functools.wraps(look)\ndef inner(x):\n    return x + 1\nclass Local:\n    value = a * 2\nreturn inner(a * 3), Local.value",
    "t = a + 1; del a; import math; assert t.shape == (12,), 'no'; return t * math.pi",
    "t = a * 2; box = Box(); box.value = t.sum; t += 1; return list(map(box.value, [0])), t.max(*[0])",
    "x, y = map(look, (a + 1, b)); u, v = map(np.sqrt, [a * a, b]); return x, y, look(u, v)",
    "x, y = (look(t) if t is b else t * 2 for t in (a + 1, b)); return look(x, y)",
    "box = Box(); box[a + 1 :, 0] = 1; return box.value, Box()[: a * 2], Box()[0, a * 3 :: b + 1]",
    "rows = collections.defaultdict(list); rows[1].append(a + 1); return look(dict(rows))",
]


@pytest.mark.parametrize("source", WAYS_OUT)
@pytest.mark.parametrize("engine", ["serial", "auto"])
def test_other_code_gets_real_arrays(source, engine):
    function = function_of(source)
    assert rewriting.rewrite(function.__code__)
    function(*pair())
    with opskit.options(engine=engine):
        assert_fuses(function, pair)


@dataclasses.dataclass
class Model:
    u: np.ndarray
    fields: dict

    @property
    def energy(self):
        return 0.5 * self.u**2

    def rate(self):
        return self.energy * self.fields["k"] - TABLE


def unpacking(u):
    x, y = map(np.square, (u, TABLE))
    x, y = (2 * each for each in (x, y))
    return x - y


@pytest.mark.parametrize(
    "step",
    [
        lambda model: model.u * 2 + model.fields["k"] * TABLE,
        lambda model: unpacking(model.u),
        lambda model: model.rate() + np.zeros(12),
        lambda model: sum(x * w for x, w in zip((model.u, TABLE), [0.5, 2], strict=True)),
        lambda model: np.asarray(model.u + 1) * len(model.fields) * max(2, 3),
    ],
)
def test_arrays_are_seen_wherever_they_come_from(step):
    model = Model(pair()[0], {"k": pair()[1]})
    said = opskit.explain(opskit.fuse(step), model)
    assert (len(said.kernels), said.breaks) == (1, [])
    assert np.array_equal(opskit.fuse(step)(model), step(model))


def test_strict_minds_only_what_stems_from_the_arguments():
    kept = []

    def function(a, b):
        box = Box(a * 2)
        TABLE[:] = np.sort(TABLE * 1)
        kept.append(a + TABLE[::-1].cumsum())
        box.value = a * b
        TABLE[:5] += 0
        a += 1
        return box.value + a

    assert_fuses(function, pair, strict=True)


def test_a_traceback_names_the_users_lines():
    def helper(a):
        return a + np.ones(5)

    def function(a, b):
        return helper(a * 2)

    def places(function):
        with pytest.raises(ValueError, match="broadcast") as caught:
            function(*pair())
        frames = traceback.extract_tb(caught.tb)[1:]
        return [(x.name, x.lineno, x.colno) for x in frames if x.filename == __file__]

    assert places(opskit.fuse(function)) == places(function)


def test_a_loop_with_nothing_to_fuse_runs_as_written(monkeypatch):
    def function(a, b):
        total = 0.0
        for i in range(5000):
            total += a[i % 12] * b[0]
        return a * total + 1

    seen, hook = [], rewriting.operations.GetItem.__getitem__
    monkeypatch.setattr(
        rewriting.operations.GetItem, "__getitem__", lambda *x: seen.append(1) or hook(*x)
    )
    assert_fuses(function, pair, strict=True)
    assert 0 < len(seen) < 100
    assert [x.loop for x in opskit.explain(opskit.fuse(function), *pair()).kernels] == [
        "multiply, add"
    ]


def _workout():
    source = inspect.getsource(textwrap)
    parser = argparse.ArgumentParser(prog="x")
    parser.add_argument("--n", type=fractions.Fraction, nargs="+")
    with contextlib.suppress(KeyError), contextlib.ExitStack() as stack:
        stack.callback({}.pop, 1)
    return (
        ast.unparse(ast.parse(source)),
        difflib.SequenceMatcher(None, source[:900], source[300:1300]).get_opcodes(),
        textwrap.fill(source[:3000], 30),
        pprint.pformat({n: [(n, str(n) * n)] * 3 for n in range(20)}),
        parser.format_help(),
        sum(parser.parse_args(["--n", "1/3", "2/7"]).n),
        str(inspect.signature(argparse.ArgumentParser)),
    )


def test_the_standard_library_runs_rewritten(monkeypatch):
    package = os.path.dirname(opskit.__file__)
    for module in (helpers, calls):
        monkeypatch.setattr(module, "is_library_file", lambda path: path.startswith(package))
    monkeypatch.setattr(rewriting, "_known", {})
    assert opskit.fuse(_workout)() == _workout()
    assert len(rewriting._known) > 100


@pytest.mark.parametrize("module", [argparse, ast, dataclasses, difflib, inspect, traceback])
def test_every_ordinary_function_can_be_rewritten(module):
    unvisited, refused = [compile(inspect.getsource(module), "module", "exec")], []
    while unvisited:
        code = unvisited.pop()
        unvisited += [x for x in code.co_consts if type(x) is types.CodeType]
        again = cpython_bytecode.assemble(code, cpython_bytecode.disassemble(code))
        assert (again.co_code, [*again.co_positions()]) == (code.co_code, [*code.co_positions()])
        if code.co_flags & inspect.CO_NEWLOCALS and not code.co_flags & rewriting._SUSPENDS:
            refused += [code.co_name] * (not rewriting.rewrite(code))
    assert not refused


def test_unknown_bytecode_runs_as_it_is(monkeypatch):
    monkeypatch.setattr(rewriting, "is_known_format", lambda: False)
    function = function_of("return a * 2 + b")
    assert_fuses(function, pair)
    assert "bytecode" in opskit.explain(opskit.fuse(function), *pair()).reason


def test_on_a_newer_python_fuse_warns_once_and_the_statistics_keep_their_kernels():
    script = """
        import warnings, numpy as np, opskit
        from opskit.internals import cpython_bytecode

        cpython_bytecode.NEWEST_PYTHON = (3, 10)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = [opskit.fuse(lambda x: x + k)(np.ones(10**4))[0] for k in (1, 2)]
        (warning,) = caught
        print(*results, "bytecode" in str(warning.message))
        print(len(opskit.explain(opskit.sum, np.ones(10**4)).kernels))
    """
    assert run(script).split() == ["2.0", "3.0", "True", "1"]

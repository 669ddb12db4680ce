"""Module-level code: scripts under `run --fuse`, and IPython's cells."""

import argparse
import ast
import dataclasses
import inspect
import sys
import textwrap

import numpy as np
import pytest

from opskit.capture.function import run_module
from opskit.capture.rewriting import rewrite
from opskit.schedule.program import Program
from opskit.trace.tree import Tracer
from tests.support.processes import run, start


def from_python(minor, source):
    old = sys.version_info < (3, minor)
    return pytest.param(source, marks=pytest.mark.skipif(old, reason="the syntax is newer"))


MODULES = [
    "'A docstring.'\nt = a * 2 + b\nr = t - 1, __doc__\ndel t",
    "import os.path as p, math\nfrom numpy import *\nfrom math import pi\nr = sqrt(a * a) + pi",
    "t: np.ndarray = a + 1\nu: int\nr = t * 2",
    "def f(x, k=a + 1, *, m=b * 2):\n    return x * k + m\nr = f(a - 1)",
    "class A:\n    k = a + 1\n    def f(self, x): return self.k * x + 1\nr = A().f(b * 2)",
    "@(lambda f: f(a + 1))\ndef r(x): return x * 2",
    "for k in range(40):\n    a[1:-1] = (a[2:] + a[:-2]) / 2\n    b += a\nr = a, b, k",
    "s = 0\nfor k in range(99):\n    s += k\nr = a * s + 1",
    "t, (u, v) = a + 1, [b * 2, a - b]\nr = [t, {'u': u}, v, (w := t * 2) + w]",
    "t = a + 1\nr = eval('t * 2'), globals()['t'], locals()['t'], vars()['t']",
    "def f(): return [type(t), t * 2]\nt = a + 1\nr = list(map(lambda _: f(), 'ab'))",
    "r = [t * u for t in (a + 1, b * 2) for u in [t - 1]], {k: a * k for k in range(3)}",
    "r = [t[k % 12] + u[0] for t, u in [(a + 1, b * 2)] for k in range(99)]",
    "r = [u[k % 12] for t in [a] for u in [t * 2] for k in range(99)]",
    "r = [[t * k for k in range(2)] for t in [a + 1] for u in [[k for k in t]]]",
    "t = 5\ntry:\n    [t + b[1:] for t in [a + 1]]\nexcept ValueError as e:\n    r = t, str(e)",
    "r = sum(t * 2 for t in (a, b)), [f() for f in [lambda: t * 2 for t in [a + 1]]]",
    "with np.errstate(all='raise'):\n    try: a += 1; r = a / 0\n    except Exception: r = a * 2",
    "try:\n    a += 1\n    raise ExceptionGroup('', [KeyError()])\nexcept* KeyError: r = a * 2",
    "match a + 1, 3:\n    case t, int(k): r = t * k",
    from_python(12, "type T = int\ndef f[U](x: U): return x * 2\nr = f(a + 1)"),
    from_python(14, "r = t'{a + 1} {b * 2:>3}'.values"),
    from_python(15, "lazy import json\nr = a * json.loads('2') + 1"),
]


def executed(source, runner):
    namespace = {"__name__": "script", "np": np, "a": np.arange(12.0), "b": np.arange(12.0) % 5}
    runner(compile(source, "script.py", "exec"), namespace)
    return namespace


@pytest.mark.parametrize("source", MODULES)
def test_module_level_code_fuses_and_does_what_it_did(source, interpreted, monkeypatch):
    programs, run_program = [], Program.run
    monkeypatch.setattr(Program, "run", lambda *x: programs.append(1) or run_program(*x))
    ours, theirs = executed(source, run_module), executed(source, exec)
    assert programs
    assert ours.keys() ^ theirs.keys() <= {"__builtins__", "__warningregistry__"}
    assert Tracer not in map(type, ours.values())
    np.testing.assert_equal([ours[x] for x in "abr"], [theirs[x] for x in "abr"])


def test_a_large_comprehension_leaves_the_globals_alone(interpreted):
    source = "c = np.ones(2**18)\nr = [np.sort(t * 2) + t for t in [c + 1]]"
    np.testing.assert_equal(executed(source, run_module)["r"], executed(source, exec)["r"])


@pytest.mark.parametrize("module", [argparse, ast, dataclasses, inspect, textwrap])
def test_modules_of_the_standard_library_run_rewritten(module):
    code = compile(inspect.getsource(module), module.__file__, "exec")
    assert rewrite(code)
    run_module(code, ours := {"__name__": module.__name__})
    exec(code, theirs := {"__name__": module.__name__})
    assert ours.keys() ^ theirs.keys() <= {"__builtins__", "__warningregistry__"}


SCRIPT = """
import pickle, sys
import numpy as np

def job(x):
    return x * 2 + 1

if __name__ == "__main__":
    x = job(np.arange(1e5))
    print(sys.argv[1:], x[-1], pickle.loads(pickle.dumps(job)) is job)
    tree = sys.modules.get("opskit.trace.tree")
    assert not tree or tree.ROOT.edges
"""


@pytest.mark.parametrize(
    "ending", ["sys.exit(3)", "job(x + 1) + x[1:]", "raise KeyboardInterrupt", "x +"]
)
def test_a_fused_script_ends_as_the_plain_one(ending, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT + ending + "\n")
    ours, theirs = (
        (process.communicate(), process.returncode)
        for words in (["-m", "opskit", "run", "--fuse"], [])
        for process in [start(*words, script, "--fuse", "2")]
    )
    assert ours == theirs and theirs[1]


def test_a_fused_script_cannot_be_exact():
    assert "not allowed" in start("-m", "opskit", "run", "--fuse", "--exact", "x").communicate()[1]


SHELL = """
import os, pathlib, sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance(colors="nocolor")
cell = lambda source: shell.run_cell(source, store_history=True)
"""


def test_a_fused_cell(tmp_path):
    pytest.importorskip("IPython")
    cells = r"""
from opskit.trace.tree import ROOT
cell("%load_ext opskit\nimport numpy as np\nx = np.arange(1e5)").raise_error()
cell("%%fuse\n%pwd\ny = x * 2 + 1\nfloat(y[-1])").raise_error()
cell("%%fuse\nx * 2 + 1;").raise_error()
assert ROOT.edges and type(shell.user_ns["y"]).__name__ == "ndarray"
assert cell("%%fuse\n# nothing").success and not cell("%%fuse now\n1").success
assert type(cell("%%fuse\nz = 1\ny + x[1:]").error_in_exec) is ValueError and shell.user_ns["z"]
"""
    printed = run(SHELL + cells, IPYTHONDIR=tmp_path)
    assert printed.startswith("Out[2]: 199999.0\n") and printed.count("Out[") == 1
    assert "-> 2 y + x[1:]" in printed


@pytest.mark.parametrize("algorithm", ["", "--full"])
def test_a_fused_function_follows_autoreload(algorithm, tmp_path):
    pytest.importorskip("IPython")
    cells = rf"""
sys.path.insert(0, {str(tmp_path)!r})
path = pathlib.Path(sys.path[0], "model.py")
for k, decorator in enumerate(["@opskit.fuse"] * 3 + [""]):
    functions = f"def f(x): return x + {{k}}\ndef g(x): return {{k}}"
    path.write_text(f"import opskit\n{{decorator}}\n{{functions}}")
    os.utime(path, (2e9 + 9 * k,) * 2)
    if not k:
        cell("%load_ext autoreload\n%autoreload 2 {algorithm}").raise_error()
        cell("import opskit, model\nfrom model import f\ng = opskit.fuse(model.g)")
    cell("print(f(0), model.f(0), g(0))").raise_error()
"""
    assert run(SHELL + cells, IPYTHONDIR=tmp_path).split() == [*"000111222333"]

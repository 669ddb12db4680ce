"""Compiling in hostile surroundings: Ctrl-C, Numba's switches, old processors, new releases."""

import io
import platform
import sys
import time

import numpy as np
import pytest

import opskit
from opskit.backends.cpu import compilation
from opskit.backends.cpu.launcher import threads_functions
from opskit.internals import numpy_internals
from opskit.runtime import progress
from tests.support.processes import run

NO_FMA = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": ""}
on_x86 = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="compiles for x86"
)


def test_ctrl_c_arrives_wherever_it_falls_and_the_next_call_works(tmp_path):
    code = """
    import signal, numba, numpy as np, opskit
    from opskit.internals import numba_pipeline as internals
    from opskit.internals.llvm_pipeline import Module
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    def pressing(function):
        def wrapper(*args):
            signal.raise_signal(signal.SIGINT)
            return function(*args)
        return wrapper
    x = np.arange(50_000, dtype="i2")
    from numba.core import typeinfer
    # After Numba's last pass, while it is diverted, in its first passes, and in LLVM.
    places = [(Module, "__init__"), (internals.WrappedGufunc, "start")]
    places += [(typeinfer.TypeInferer, "build_constraint"), (Module, "compile")]
    for owner, name in places:
        original = getattr(owner, name)
        setattr(owner, name, pressing(original))
        try:
            opskit.fmod(x, 7)
        except KeyboardInterrupt:
            print("interrupted")
        setattr(owner, name, original)
    print(np.array_equal(opskit.fmod(x, 7), np.fmod(x, 7)), numba.njit(lambda: 6 * 7)())
    """
    assert run(code, OPSKIT_CACHE_DIR=tmp_path).split() == [*["interrupted"] * 4, "True", "42"]


def test_a_kernel_compiles_while_python_exits_and_the_collector_is_left_as_it_was(tmp_path):
    code = """
    import atexit, gc, numpy as np, opskit
    x = np.arange(50_000, dtype="i2")
    atexit.register(lambda: print(opskit.gcd(x, 6)[10], gc.isenabled()))
    print(opskit.fmod(x, 7)[10], gc.isenabled())
    gc.disable()
    """
    assert run(code, OPSKIT_CACHE_DIR=tmp_path).split() == ["3", "True", "2", "False"]


def test_a_thread_that_outlives_the_main_one_imports_and_compiles(tmp_path):
    code = """
    import threading, numba  # which imports SciPy, and some releases of that refuse so late
    def work():
        threading.main_thread().join()
        import numpy as np, opskit
        with opskit.options(engine="serial"):
            print(opskit.gcd(np.arange(50_000, dtype="i2"), 6)[10])
    threading.Thread(target=work).start()
    """
    assert run(code, OPSKIT_CACHE_DIR=tmp_path) == "2"


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_child_that_is_forked_during_a_first_call_does_not_hang(tmp_path):
    code = """
    import multiprocessing, sys, threading, time, numpy as np, opskit
    from opskit.backends.cpu import compilation
    x = np.ones(300_000)
    def fork_during(function, has_begun, *target):
        (thread := threading.Thread(target=function, args=(x,))).start()
        while not has_begun():
            time.sleep(0.001)
        child = multiprocessing.get_context("fork").Process(None, target[0], args=target[1:])
        child.start(), child.join(60), print(child.exitcode), child.kill(), thread.join()
    fork_during(opskit.exp, lambda: "numba" in sys.modules, int)
    lowered, begun = compilation.lowered, []
    compilation.lowered = lambda *part: begun.append(part) or lowered(*part)
    fork_during(opskit.sin, lambda: begun, opskit.cos, x)
    """
    assert run(code, OPSKIT_CACHE_DIR=tmp_path).split() == ["0", "0"]


def test_a_call_within_numbas_compiler_meets_a_first_call_on_another_thread(tmp_path):
    code = """
    import faulthandler, threading, time, numba, numpy as np, opskit
    opskit.exp(x := np.zeros(300_000))
    faulthandler.dump_traceback_later(120, exit=True)
    def shifted(v): ...
    @numba.extending.overload(shifted)
    def _(v):
        threading.Thread(target=opskit.sin, args=(x,)).start(), time.sleep(0.3)
        first = opskit.cos(x)[0]
        return lambda v: v + first
    print(numba.njit(lambda v: shifted(v))(1.0))
    """
    assert run(code, OPSKIT_CACHE_DIR=tmp_path) == "2.0"


def test_numba_code_on_another_thread_compiles_as_ever(tmp_path):
    code = """
    import numba, numpy as np, opskit
    from concurrent.futures import ThreadPoolExecutor
    def theirs(k):
        return int(numba.vectorize(["i8(i8)"])(lambda x: min(x, k) // 2)(9))
    x = np.arange(50_000, dtype="i2")
    with ThreadPoolExecutor(1) as thread:
        results = thread.map(theirs, range(8))
        ours = [getattr(opskit, name)(x, 7)[10] for name in ("fmod", "floor_divide", "gcd")]
        print(*results, *ours)
    """
    assert run(code, OPSKIT_CACHE_DIR=tmp_path) == "0 0 1 1 2 2 3 3 3 1 1"


@pytest.mark.parametrize(
    ("is_terminal", "patience", "speaks"),
    [(True, 0.001, True), (True, 99, False), (False, 0.001, False)],
)
def test_only_a_long_wait_on_a_terminal_is_announced(is_terminal, patience, speaks, monkeypatch):
    with opskit.options(engine="serial"):
        source = opskit.explain(opskit.exp, np.ones(9000)).source
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setattr(progress, "PATIENCE", patience)
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(compilation, "_code", {})
    monkeypatch.setattr(compilation.disk_cache, "read", lambda key: None)
    compilation.prepare([(source, "cpu")])
    assert stream.getvalue() == "opskit: compiling a kernel for exp (first use only)\n" * speaks


def test_short_compilations_in_a_row_are_one_wait(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setattr(progress, "PATIENCE", 0.3)
    stream.isatty = lambda: True
    for _ in range(10):
        with progress.announcing(lambda: None):
            time.sleep(0.05)
    assert "opskit: compiling" in stream.getvalue()


def test_calls_work_with_the_jit_disabled_and_leave_it_so(tmp_path):
    code = """
    import numba, numpy as np, opskit
    x = np.arange(1.0, 50_000)
    expected = x % 7
    print(np.array_equal(opskit.remainder(x, 7), expected), opskit.exp(0.0))
    with opskit.accelerate():
        print(np.exp(0.0), type(numba.njit(lambda: 0)).__name__)
    """
    printed = run(code, NUMBA_DISABLE_JIT=1, OPSKIT_CACHE_DIR=tmp_path)
    assert printed.split() == ["True", "1.0", "1.0", "function"]


@on_x86
def test_without_fma_exact_work_is_numpys_and_an_inexact_call_warns_once():
    code = """
    import warnings, numpy as np, opskit
    from opskit.backends.cpu import compilation
    x = np.linspace(1, 9, 2**18)
    theirs = np.sinh(x)
    print(opskit.explain(opskit.remainder, x, x).reason)
    assert np.array_equal(opskit.fuse(lambda x: x % 3 + 1)(x), x % 3 + 1)
    with opskit.accelerate():
        assert np.array_equal(np.sinh(x), theirs) and np.array_equal(x % 2, np.fmod(x, 2))
    assert compilation.entries.cache_info().currsize == 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        opskit.exp(x[:9]), opskit.exp(x[:9]), opskit.exp(x[:99])
    print([("FMA" in str(each.message), each.filename) for each in caught])
    """
    reason, caught = run(code, **NO_FMA).splitlines()
    assert "no FMA" in reason
    assert caught == "[(True, '<string>')]"


@pytest.mark.parametrize(
    ("change", "cached"),
    [
        ("ENTRY_PREFIXES['serial'] = '?'", 3),  # the C functions do without Numba's wrappers
        ("import numba.core.llvm_bindings as theirs; del theirs.create_pass_builder", 0),
        ("import numba.core.llvm_bindings as theirs; theirs.create_pass_builder = lambda: 0", 0),
        ("import opskit.backends.cpu.compilation as c; c.define_runtime_symbols = missing", 5),
    ],
)
def test_a_failed_check_of_the_short_way_leads_to_stock_numba(change, cached, tmp_path):
    code = f"""
    import numpy as np, numba, opskit
    from opskit.internals.numba_pipeline import ENTRY_PREFIXES
    missing = lambda: opskit.internals.private("numba", "no_such_name")
    {change}
    x = np.arange(500_000, dtype="i4")
    print(np.array_equal(opskit.fmod(x, 7), x % 7))
    """
    assert run(code, OPSKIT_CACHE_DIR=tmp_path) == "True"
    cached += len(threads_functions()) if cached else 0
    assert len(list(tmp_path.iterdir())) == cached  # only the short way caches


def test_another_layout_of_arrays_gives_a_clear_error(monkeypatch):
    monkeypatch.setattr(numpy_internals, "FLAGS_OFFSET", numpy_internals.FLAGS_OFFSET + 8)
    with pytest.raises(RuntimeError, match=r"does not support numpy .* another layout in memory"):
        numpy_internals.check_array_layout()

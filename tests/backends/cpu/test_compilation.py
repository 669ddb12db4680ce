"""Compiling in hostile surroundings: Ctrl-C, Numba's switches, old processors, new releases."""

import platform

import pytest

from tests.support.processes import run

NO_FMA = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": ""}
on_x86 = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="compiles for x86"
)


def test_ctrl_c_arrives_wherever_it_falls_and_the_next_call_works(tmp_path):
    code = """
    import signal, numpy as np, opskit
    from opskit.internals import numba_internals as internals
    def pressing(function):
        def wrapper(*args):
            signal.raise_signal(signal.SIGINT)
            return function(*args)
        return wrapper
    x = np.arange(50_000, dtype="i2")
    from numba.core import typeinfer
    # The first runs in a callback of LLVM's, which drops exceptions.
    for owner, name in [(internals, "ObjectCode"), (typeinfer.TypeInferer, "build_constraint")]:
        original = getattr(owner, name)
        setattr(owner, name, pressing(original))
        try:
            opskit.fmod(x, 7)
        except KeyboardInterrupt:
            print("interrupted")
        setattr(owner, name, original)
    print(np.array_equal(opskit.fmod(x, 7), np.fmod(x, 7)))
    """
    assert run(code, OPSKIT_CACHE_DIR=tmp_path).split() == ["interrupted", "interrupted", "True"]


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
    ("change", "cause"),
    [
        ("del numba.core.runtime.rtsys", "it has no numba.core.runtime.rtsys.initialize"),
        ("internals.ENTRY_PREFIXES['parallel'] = '?'", "no parallel entry point"),
        ("arrays.FLAGS_OFFSET += 8; arrays.check_array_layout()", "another layout in memory"),
    ],
)
def test_a_changed_private_api_gives_a_clear_error(change, cause, tmp_path):
    code = f"""
    import numba.core.runtime, numpy as np, opskit
    from opskit.internals import numba_internals as internals, numpy_internals as arrays
    try:
        {change}
        opskit.fmod(np.arange(50_000, dtype="i2"), 7)
    except RuntimeError as error:
        print(error)
    """
    printed = run(code, OPSKIT_CACHE_DIR=tmp_path)
    assert printed.startswith("opskit does not support")
    assert cause in printed

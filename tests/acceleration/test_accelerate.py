"""`accelerate`: NumPy's own ufuncs on opskit's kernels."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special

import opskit
from opskit.acceleration.selection import chosen_loops, split_loops
from opskit.backends.cpu.launcher import threads_functions
from tests.support.loops import sampled
from tests.support.oracle import assert_same_bits, assert_same_outcome, error_flags, outcome
from tests.support.processes import finish, run, start
from tests.support.threads import spying_on
from tests.support.values import LAYOUTS, combinations, ordinary

RNG = np.random.default_rng(0)
X, Y = (ordinary("d", 120_000, RNG).reshape(300, 400) for _ in range(2))
LONG_X, LONG_Y = (np.tile(x, (3, 3)) for x in (X, Y))  # a third is enough to split a cheap loop


def loop_addresses(ufunc):
    """PyUFuncObject's `functions`, which follows four ints."""
    table = ctypes.c_void_p.from_address(id(ufunc) + object.__basicsize__ + 16).value
    return list((ctypes.c_size_t * ufunc.ntypes).from_address(table))


def test_it_nests_and_restores_numpy_exactly():
    def state():
        return loop_addresses(np.remainder), loop_addresses(np.sin), loop_addresses(np.invert)

    before = state()
    with opskit.accelerate():
        outer = state()
        assert [ours == theirs for ours, theirs in zip(outer, before, strict=True)] == [0, 0, 1]
        switch = opskit.accelerate(exact=True)
        assert state() == (outer[0], before[1], before[2])
        switch.restore()
        assert state() == outer
    with pytest.raises(KeyError), opskit.accelerate():
        raise KeyError
    assert state() == before


def test_a_loop_reads_nothing_that_was_left_on_the_stack():
    code = """
    import ctypes, numpy as np, opskit
    class Litter(ctypes.Structure):  # which a call copies to the stack
        _fields_ = [("words", ctypes.c_int64 * 4096)]
    leave = ctypes.PYFUNCTYPE(ctypes.c_int, Litter)(("Py_IsInitialized", ctypes.pythonapi))
    x = np.arange(2.0**17)[::2]
    expected = np.fmod(x, 10)
    opskit.accelerate()
    for word in 0, 3, 100, -1:
        leave(Litter((word,) * 4096))
        assert np.array_equal(np.fmod(x, 10), expected), word
    print("right")
    """
    assert run(code) == "right"


def special_and_ordinary(loop, count):
    dtypes = loop.codes.partition("->")[0]
    pairs = zip(combinations(*dtypes), dtypes, strict=True)
    return [np.concatenate([x, ordinary(code, count, RNG)]) for x, code in pairs]


def ufunc_of(loop):
    return getattr(np, loop.name, None) or getattr(scipy.special, loop.name)


TIES_ARE_OPEN = ("fmax", "fmin", "maximum", "minimum")  # between zeros


@pytest.mark.parametrize(
    "loop", sampled([x for x in chosen_loops() if x.name not in TIES_ARE_OPEN], 50)
)
def test_a_replaced_loop_keeps_the_contract(loop):
    ufunc, operands = ufunc_of(loop), special_and_ordinary(loop, 60_000)
    if loop.inexact:
        own = getattr(opskit, loop.name, None) or getattr(opskit.special, loop.name)
        with np.errstate(all="ignore", under="call", call=lambda *_: None):  # shares the kernel
            expected = own(*operands)
            with opskit.accelerate():
                assert_same_bits(ufunc(*operands), expected, operands)
        return
    if loop.name in ("reciprocal", "power"):
        operands[-1] = np.maximum(operands[-1], 1)
    theirs = outcome(ufunc, *operands)
    with opskit.accelerate():
        ours = outcome(ufunc, *operands)
    assert_same_bits(ours.result, theirs.result, operands)
    assert loop.codes[0] in "FD" or ours.warnings == theirs.warnings


@pytest.mark.parametrize("loop", sampled([x for x in chosen_loops() if x.inexact], 12))
def test_short_calls_have_the_bits_and_errors_of_long_ones(loop):
    ufunc, operands = ufunc_of(loop), special_and_ordinary(loop, 300)
    with opskit.accelerate():
        for first in range(0, operands[0].size - 3, 3):
            short = [x[first : first + 3] for x in operands]
            long = [np.tile(x, 40) for x in short]
            assert error_flags(ufunc, *short) == error_flags(ufunc, *long), short
            assert_same_bits(outcome(ufunc, *short).result, outcome(ufunc, *long).result[:3], short)


def test_it_returns_without_numba_and_compiles_only_what_is_used(tmp_path):
    code = """
    import os, signal, sys, numpy as np, opskit
    from opskit.acceleration.replacements import Replacement
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    x = np.arange(1e5)
    expected = x % 7
    opskit.accelerate()
    print("numba" in sys.modules)
    os.environ["NUMBA_NUM_THREADS"] = "1"
    compile = Replacement.compile
    Replacement.compile = lambda *_: signal.raise_signal(signal.SIGINT)
    try:
        x % 7
        len([])
    except KeyboardInterrupt:
        print("interrupted")
    Replacement.compile = compile
    print(np.array_equal(x % 7, expected), sys.modules["numba"].get_num_threads())
    """
    assert run(code, OPSKIT_CACHE_DIR=tmp_path).split() == ["False", "interrupted", "True", "1"]
    assert 0 < len(list(tmp_path.iterdir())) < 6 + len(threads_functions())


def test_a_split_loop_changes_no_byte():
    for name, codes, _ in split_loops():
        ufunc, special = getattr(np._core.umath, name), combinations(*codes.partition("->")[0])
        operands = [np.resize(x, 2**18 + 3) for x in special]
        theirs = outcome(ufunc, *operands)
        with opskit.accelerate(exact=True), spying_on(ufunc) as parts:
            ours = outcome(ufunc, *operands)
        assert len(parts) > 1, (name, codes)
        assert ours.result.tobytes() == theirs.result.tobytes(), (name, codes)
        assert ours[1:] == theirs[1:]


def test_an_error_that_only_another_thread_meets_is_reported():
    x = np.ones(2**19)
    x[x.size // 2] = 1e300  # where the second of two threads starts
    spy = spying_on(np.multiply, lambda part: 0.1 * part.on_caller)
    with opskit.options(threads=2), opskit.accelerate(exact=True), spy as parts:
        flags = error_flags(np.multiply, x, x)
    (part,) = (part for part in parts if part.address == x[x.size // 2 :].ctypes.data)
    assert not part.on_caller
    assert flags == 2


@pytest.mark.parametrize(
    ("ufunc", "code", "scalars"),
    [
        (np.floor_divide, "i", [7, -1, 0]),
        (np.floor_divide, "B", [7, 0]),
        (np.power, "d", [0, 1, -1]),
    ],
)
def test_numpys_short_ways_with_a_scalar_are_split(ufunc, code, scalars):
    x = np.resize(combinations(code)[0], 2**18 + 3)
    expected = [outcome(ufunc, x, scalar) for scalar in scalars]
    with opskit.accelerate():
        for scalar, theirs in zip(scalars, expected, strict=True):
            with spying_on(ufunc) as parts:
                assert_same_outcome(outcome(ufunc, x, scalar), theirs)
            assert len(parts) > 1
            assert sum(part.count for part in parts) == x.size


@pytest.mark.parametrize("code", "dfq")
@pytest.mark.parametrize("ufunc", [np.divmod, np.modf])
def test_outputs_that_are_one_array_end_as_numpy_leaves_them(ufunc, code):
    def both(out):
        return ufunc(*[X.astype(code), 7][: ufunc.nin], out=(out, out))

    dtype = both(None)[0].dtype
    expected = both(np.zeros_like(X, dtype))
    with opskit.accelerate(exact=True):
        assert_same_bits(both(np.zeros_like(X, dtype)), expected)


def in_place(ufunc, x, y):
    x = x.copy()
    return ufunc(x, y, out=x)


def shifted(ufunc, x, y):
    x = x.flatten()
    return ufunc(x[1:], y.ravel()[1:], out=x[:-1])


def at(ufunc, x, y):
    x = x.flatten()
    ufunc.at(x, np.arange(x.size) % 50, y.ravel())
    return x


USES = {
    **{name: lambda f, x, y, lay=lay: f(lay(x), y) for name, lay in LAYOUTS.items()},
    "scalar": lambda f, x, y: f(x, 0.3),
    "broadcast": lambda f, x, y: f(x, y[0]),
    "cast": lambda f, x, y: f(x.astype("f4"), y),
    "where": lambda f, x, y: f(x, y, out=np.zeros_like(x), where=y > 0),
    "in place": in_place,
    "shifted": shifted,
    "at": at,
    "reduce": lambda f, x, y: f.reduce(x.ravel()),
    "reduce rows": lambda f, x, y: f.reduce(x.reshape(3, -1)),
    "accumulate": lambda f, x, y: f.accumulate(x.ravel()),
    "accumulate rows": lambda f, x, y: f.accumulate(x.reshape(-1, 3)),
    "reduceat": lambda f, x, y: f.reduceat(x.ravel(), [0, 70_000]),
    "outer": lambda f, x, y: f.outer(x[0], y[0]),
    "zero divisor": lambda f, x, y: f(x.astype("i4"), y.astype("i4")),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("ufunc", [np.remainder, np.add, np.divide])
def test_exact_ufuncs_change_no_bit(ufunc, use):
    operands = (X, Y) if ufunc is np.remainder else (LONG_X, LONG_Y)
    expected = outcome(use, ufunc, *operands)
    with opskit.accelerate(exact=True):
        assert_same_outcome(outcome(use, ufunc, *operands), expected)


def test_an_inexact_result_is_the_same_however_it_is_reached():
    x, y = X.ravel()[:3000], Y.ravel()[:3000]
    expected = opskit.hypot(x, y)
    with opskit.accelerate():
        assert_same_bits(np.array([np.hypot(*pair) for pair in zip(x, y, strict=True)]), expected)
        assert_same_bits(shifted(np.hypot, x, y), expected[1:])
        running = np.hypot.accumulate(x)
        assert_same_bits(running[1:], opskit.hypot(running[:-1], x[1:]))
        assert_same_bits(np.power(x, 2.0), x * x)


def test_errors_are_the_true_ones():
    with opskit.accelerate():
        assert error_flags(np.remainder, X * 1e300, 1e-300) == 0  # the fast path overflows
        assert error_flags(np.log, np.zeros(X.size)) == 1
        assert error_flags(np.exp, np.full(X.size, 1e3)) == 2
        assert error_flags(np.multiply, LONG_X * 1e-200, LONG_Y * 1e-200) == 4
        assert error_flags(np.fmod, X, 0.0) == 8
        with pytest.raises(ValueError, match="negative integer powers"):
            np.power(np.arange(50_000), np.arange(50_000)[::-1] - 1)


def test_other_threads_stay_right_while_it_is_switched():
    expected = X % Y
    with ThreadPoolExecutor(3) as threads:
        checks = [threads.submit(lambda: np.array_equal(X % Y, expected)) for _ in range(60)]
        while not checks[-1].done():
            opskit.accelerate(exact=True).restore()
    assert all(check.result() for check in checks)


def test_random_streams_do_not_change():
    def draws():
        found = []
        for source in (np.random.default_rng(1), np.random.RandomState(1)):
            found += source.lognormal(size=9999), source.dirichlet([0.01, 2], 9999)
            found += source.multivariate_normal([0, 1], [[2, 1], [1, 3]], 9999), source.gumbel(X)
            found += (source.choice(3, 9999, p=[0.1, 0.2, 0.7]),)
        return tuple(found)

    expected = draws()
    with opskit.accelerate():
        assert_same_bits(draws(), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("layer", ["default", "omp", "workqueue"])
def test_threads_and_forks(layer):
    code = """
    import multiprocessing, numpy as np, opskit
    from concurrent.futures import ThreadPoolExecutor
    x = np.arange(2.0**20)
    def right(n):
        return np.array_equal(opskit.fmod(x, x[::-1] + 1), x % (x[::-1] + 1))
    opskit.accelerate(exact=True)
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(right, range(40)))
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map_async(right, range(2)).get(300))
    """
    assert run(code, NUMBA_THREADING_LAYER=layer) == "[True, True]"


def test_run_accelerates_a_script(tmp_path):
    (tmp_path / "beside.py").write_text("import numpy as np\nx = np.linspace(-9, 9, 9999)")
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, numpy as np, opskit, beside\n"
        "print(__name__, sys.argv[1:], np.array_equal(np.sinh(beside.x), opskit.sinh(beside.x)))"
    )
    printed = finish(start("-m", "opskit", "run", script, "--exact", "2"))
    assert printed == "__main__ ['--exact', '2'] True"


def test_a_script_stays_the_main_module_to_the_end(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import atexit, pickle, sys\n"
        "def job(): pass\n"
        "atexit.register(lambda: print(pickle.loads(pickle.dumps(job)) is job, sys.argv[1:]))\n"
        "sys.exit(3)"
    )
    process = start("-m", "opskit", "run", "--exact", script, "--", "-h")
    assert (process.communicate()[0], process.returncode) == ("True ['--', '-h']\n", 3)


def test_numpy_keeps_a_loop_whose_kernel_cannot_be_loaded():
    code = """
    import numpy as np, opskit
    from opskit.backends.cpu import compilation
    x = np.arange(1e5)
    expected = x % 7
    with opskit.accelerate(exact=True):
        compilation.link = None
        print(np.array_equal(x % 7, expected))
    """
    assert run(code) == "True"

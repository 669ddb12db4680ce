"""What a fused function records, when that runs, and what the caller sees of it."""

import collections
import contextlib
import copy  # noqa: F401  for the sources below
import dataclasses
import gc
import inspect
import pickle
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opskit
from tests.support.fused import assert_fuses, defined
from tests.support.processes import ROOT

pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.filterwarnings("always")]
Pair = collections.namedtuple("Pair", "first second")


def pair(size=12):
    return np.arange(size) - 3.0, np.arange(size) % 4 * 0.5


function_of = partial(defined, "a, b", names=globals())


def counts(function, *args):
    with np.errstate(all="ignore"):
        explanation = opskit.explain(opskit.fuse(function), *args)
    return len(explanation.kernels), len(explanation.breaks)


ONE_KERNEL = [
    "out = np.zeros(12); np.add(a, b, out=out); out += a; return out",
    "raw = np.asarray(a); t = a * 2; raw += 1; a *= 3; return t, raw + 0, a + raw",
    "t = a * 2; np.asarray(a)[:] = 0; return t + a",
    "return a + b, {'ratio': a / b}, [a % b]",
    "return Pair(*divmod(a, b))",
    "return opskit.add(a, 1) * opskit.where(a > 0, b, 2) - opskit.clip(a, 0, 1)",
    "return a.clip(min=1) + np.clip(a, None, b) + np.around(a / 7, 2) + b.round()",
    "return (a ** 2).astype('f4') + abs(a) ** 0.5 + b ** -1 + np.power(a, 2.0)",
    "return (a > 0) ** 2",
    "return np.fmod(a.astype('i2'), 2.5)",
    "return (a + 1) * len(a) * a.shape[0] * np.ndim(a + 1) + a.dtype.type(np.size(a * 2))",
    "return sum(a * weight for weight in (1, 2, 3))",
    "return (a * 2).astype(np.result_type(a + 1, 'f4'), copy=False).copy()",
    "a += b; a *= 2; a[a < 0] = 0; b -= a; return a",
    "t = a * b; u = t; t += 1; t[t > 2] = -1; return u",
    "t = a * 2; a[:] = 7; return t",
    "np.add(a, 1, out=b); return np.multiply(b, b, b)",
    "return np.divide(a, b, out=np.zeros_like(a * 2), where=b != 0)",
    "out = np.empty_like(a); out[1:-1] = a[2:] - a[:-2]; return out[1:-1]",
    "a[::2] += 1; a[1::2] -= b[::2]",
    "return a[:, None] * b[None, :3] + np.array([1, 2, 3])",
    "x, y = a.reshape(2, -1); return x * y",
    "with np.errstate(divide='ignore'): t = a / b; return t / b".replace(": t", ":\n        t"),
    "a / b; return a",
    "return [1, 2] * a.reshape(6, 2) - (0.5, 3)",
    "a[:] = b.astype(int) ** 3 % 5",
    "return opskit.fuse(lambda both: both[0] * both[1])((a + 1, b))",
    "return a + 1 if isinstance(a, np.ndarray) and isinstance(a + 1, np.ndarray) else None",
    "return opskit.fuse(lambda x: x * 2)(a + b) - 1",
    "t = (a > 0) + 1; t[...] = 0; 1 // t",
    "w = np.ones(12); t = a * w; w[:] = 5; return t + w",
]


@pytest.mark.parametrize("source", ONE_KERNEL)
def test_one_kernel(source):
    function = function_of(source)
    assert_fuses(function, pair, strict=True)
    kernels, breaks = len((said := explained(function)).kernels), said.breaks
    assert (kernels, breaks) == (1, [])


def explained(function):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return opskit.explain(opskit.fuse(function), *pair())


BROKEN = [
    "return np.sort(a * b) + 1",
    "t = a + 1; return (t / b if t.max() > 0 else t) * 2",
    "return repr(a + 1), str(b * 2), f'{a - 1}', 3.0 in a + 1, (a + b).tolist(), list(a * 2)",
    "t = a + 1; a.sort(); np.copyto(b, 3); np.add.at(a, [0, 0], 1); return t, a * b",
    "t = a + 1; a.shape = (3, 4); a.flat[3] = 9; return t, a * 2",
    "a[b > 0] = np.sort(b[b > 0]); a[[0, 2]] *= 2",
    "return a * np.ma.array(b, mask=b > 1), np.ma.masked_less(a + 1, 0) * (b * 2)",
    "return np.concatenate([a + 1, b]), np.sort(np.stack((a, b * 2))), np.cumsum(a + 1) * 2",
    "return (a + 1).astype('U4'), (a + 1).astype('g') * 2, (a * 2).astype('>f8')",
    "return a.astype('i1') < 300, (a + 1).astype('f4') * 1e300, a + range(12)",
    "return pickle.loads(pickle.dumps(a + 1)), copy.deepcopy([a * 2]), copy.copy(b)",
    "return np.frompyfunc(abs, 1, 1)(a - 1), np.vectorize(abs)(a * 2), np.add.outer(a + 1, b)",
    "return (a + 1j).astype('f8'), (a * 1j).conj().imag, a.conj()",
]


@pytest.mark.parametrize("source", BROKEN)
@pytest.mark.parametrize("engine", ["serial", "auto"])
def test_graph_breaks_keep_the_answer(source, engine):
    with opskit.options(engine=engine):
        assert_fuses(function_of(source), pair)
        with pytest.raises(opskit.FusionError), np.errstate(all="ignore"):
            opskit.fuse(function_of(source), strict=True)(*pair())


FAILING = [
    "t = a.astype(int); t += b",
    "a += 1; return a + b[1:]",
    "a += 1; b / 0; raise ValueError('midway')",
    "return a.astype('i1') + 300",
    "a.flags.writeable = False; a += 1",
    "return np.add(a, 1, out=b[:3])",
    "return (a > 0) - (b > 0)",
    "return bool(a + 1)",
    "del a[0]",
    "return range(a.astype(int))",
    "return (a + 1).no_such_thing",
    "t = a.astype(int); t[t > 0] = np.nan",
    "t = 2 ** a.astype(int); a += 1",
    "with np.errstate(all='raise'):\n        a += 1\n        a / b\n        b += 1",
    "with np.errstate(all='raise'):\n    t = a / b\nreturn a[99]",
    "with np.errstate(all='raise'):\n        a /= b\n        b += 1",
    "warnings.simplefilter('error'); a / b; a += 1",
    "raw = np.asarray(a); 2 ** (b - 1).astype(int); raw += 1",
]


@pytest.mark.parametrize("source", FAILING)
def test_errors_leave_what_the_plain_function_leaves(source):
    function = function_of(source)
    with pytest.raises(Exception), warnings.catch_warnings():  # noqa: B017
        warnings.simplefilter("ignore")
        function(*pair())
    assert_fuses(function, pair)


def handles_its_error(a, b):
    try:
        with np.errstate(divide="raise"):
            return a / b
    except FloatingPointError:
        return a * 2


def suppresses_its_error(a, b):
    with contextlib.suppress(FloatingPointError), np.errstate(divide="raise"):
        a = a / b
    return a + 1


def _sorted_or_none(x):
    try:
        return np.sort(x)
    except FloatingPointError:
        return None


def has_a_handler_elsewhere(a, b):
    with np.errstate(divide="raise"):
        quotient = a / b
    _sorted_or_none(quotient)
    a += 1


def silences_some_warnings(a, b):
    before = a / b
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        within = np.sqrt(a) + before
    return within % 0


def counts_its_errors(a, b):
    seen = []
    with np.errstate(all="call", call=lambda kind, bits: seen.append(kind)):
        result = np.sqrt(a / b) + np.sort(a) / 0
    return result, seen


@pytest.mark.parametrize(
    "function",
    [
        handles_its_error,
        suppresses_its_error,
        has_a_handler_elsewhere,
        silences_some_warnings,
        counts_its_errors,
    ],
)
def test_handlers_see_what_they_would_see(function):
    assert_fuses(function, pair)


@pytest.mark.parametrize("engine", ["serial", "auto"])
def test_warnings_name_their_own_lines(engine):
    def function(a, b):
        quotient = a / b
        small = b[:1] % 0
        return np.sqrt(a) + quotient + small

    def places(function):
        with warnings.catch_warnings(record=True) as caught, opskit.options(engine=engine):
            warnings.simplefilter("always")
            function(*pair(40_000))
        return [(w.filename, w.lineno, str(w.message)) for w in caught]

    assert len({line for _, line, _ in places(function)}) == 3
    assert places(opskit.fuse(function)) == places(function)


def test_nothing_goes_stale():
    state = {"scale": 2, "table": np.ones(12)}
    fused = opskit.fuse(lambda a, shift=0: a * state["scale"] + state["table"] + shift)
    a = pair()[0]
    fused(a)
    state["scale"], state["table"][0] = 3.5, 9
    assert_array_equal(fused(a, shift=1), a * 3.5 + state["table"] + 1)


def test_a_step_reads_an_array_as_it_was():
    def function(a, b):
        table = np.ones(a.shape)
        product = a * table
        table[:] = 5
        return product + b

    assert_fuses(function, lambda: pair(9000))
    assert counts(function, *pair(9000)) == (1, 0)


def test_arguments_that_share_memory():
    def arguments():
        a = pair()[0]
        return a[1:], a[:-1]

    assert_fuses(function_of("t = b * 2; a += 1; b += t; return a + b"), arguments)
    assert_fuses(function_of("a += 1; return a is b, b * 2"), lambda: [pair()[0]] * 2)


def test_columns_of_a_record_array():
    def table():
        return np.array([(1, 2.5), (3, -1.0)] * 3, [("count", "i2"), ("price", "f8")]), None

    function = function_of("a['price'] *= a['count']; return a['price'] + 1")
    assert_fuses(function, table, strict=True)
    assert_fuses(function_of("row = a[0]; t = a['price'] * 2; row['price'] = 0; return t"), table)


def test_subclasses_keep_their_meaning(tmp_path):
    function = function_of("return a * b + 1")
    masked = np.ma.array([1.0, 2.0], mask=[False, True])
    assert opskit.fuse(function)(masked, np.ones(2)).mask.tolist() == [False, True]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PendingDeprecationWarning)
        assert_fuses(function, lambda: (np.ones((2, 2)), np.matrix([[1.0, 2.0], [3.0, 4.0]])))
    pair()[0].tofile(tmp_path / "a")
    mapped = np.memmap(tmp_path / "a", "d", "r")
    assert_fuses(function, lambda: (mapped, [2] * 12 + np.zeros(12)), strict=True)


def test_other_libraries_get_real_arrays():
    pandas, ndimage = pytest.importorskip("pandas"), pytest.importorskip("scipy.ndimage")

    def function(a, b):
        rolling = pandas.Series(a * 2).rolling(2).sum().to_numpy()
        return rolling + ndimage.uniform_filter1d(a + b, 3), (b + pandas.Series(a)).to_numpy()

    assert_fuses(function, pair)


def test_a_computed_mask_in_pandas():
    pandas = pytest.importorskip("pandas")

    def function(a, b):
        table = pandas.DataFrame({"row": range(12)})
        picked = table[a > 0], table.iloc[b > 0], table.row.loc[a > b]
        table.loc[a > 1, "row"] = 0
        return [x.to_numpy() for x in (*picked, table)]

    assert_fuses(function, pair)


def test_numba_functions_take_computed_arrays():
    @numba.njit
    def clear_first(x):
        x[0] = 0
        return x, x[1:].sum()

    def function(a, b):
        before = a * 2
        return clear_first(a), clear_first(a + b), before

    assert_fuses(function, pair)


def test_equal_dtypes_are_told_apart():
    def function(a):
        cast = np.add(a, 1, dtype=np.dtype("q"), casting="unsafe")
        return a + a, -a[::2], cast, (a * a).copy(), (a * a).sum(keepdims=True)

    for dtype in ["l", "q", "d", *(np.dtype("d", metadata={"unit": unit}) for unit in "ms"), "l"]:
        ours, theirs = (
            [(x.dtype.char, x.dtype.metadata) for x in call(np.ones(4, dtype))]
            for call in (opskit.fuse(function), function)
        )
        assert ours == theirs


def test_memory_order_is_numpys():
    a = np.ones((2, 3, 4))
    for x in (a, a.T, a.transpose(1, 0, 2), a[::-1, :, ::2]):
        for y in (x, x.copy(), x[..., :1]):
            function = function_of("return a * 2, a * 2 + b")
            ours, theirs = opskit.fuse(function)(x, y), function(x, y)
            assert [r.strides for r in ours] == [r.strides for r in theirs]


# Tracers and the caller


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


class Model:
    @opskit.fuse
    def step(self, a):
        """Keeps its result."""
        self.state = a * 2

    @opskit.fuse
    @staticmethod
    def double(a):
        return a * 2


@opskit.fuse
def remembers(a, into, fails=False):
    global REMEMBERED
    REMEMBERED = a + 1
    into.append({"deep": (a * 2, a)})
    if fails:
        raise KeyError
    return Slotted([a - 1])


@pytest.mark.parametrize("fails", [False, True])
def test_tracers_are_replaced(fails):
    a, into, model = pair()[0], [], Model()
    with contextlib.suppress(KeyError):
        assert type(remembers(a, into, fails).value[0]) is np.ndarray
    model.step(a)
    assert into[0]["deep"][1] is a
    for array, value in [(REMEMBERED, a + 1), (into[0]["deep"][0], a * 2), (model.state, a * 2)]:
        assert type(array) is np.ndarray
        assert_array_equal(array, value)


def test_a_generator_that_outlives_the_call_yields_real_arrays():
    @opskit.fuse
    def suspended(a):
        return (x for x in [a * 2])

    a = pair()[0]
    escaped = next(suspended(a))
    escaped += 1
    escaped[0] = 7
    expected = np.array([7, *(a[1:] * 2 + 1)])
    assert type(escaped + 1) is type(escaped[1:]) is type(np.sort(escaped)) is np.ndarray
    assert escaped.sum() == expected.sum()
    assert_array_equal(opskit.fuse(np.negative)(escaped), -expected)


def test_steps_run_one_by_one_if_a_kernel_has_no_memory(monkeypatch):
    def fail(*_):
        failures.append(MemoryError)
        raise MemoryError

    failures = []
    monkeypatch.setattr("opskit.schedule.program.submit", fail)
    assert_fuses(
        function_of("a += 1; t = a * b; t[t > 2] = 0; return np.sort(t), divmod(t, 2)"), pair
    )
    assert failures


def test_nothing_outlives_the_call():
    a, b = pair()
    gc.disable()
    try:
        result = opskit.fuse(function_of("a += 1; return np.sort(a * b)[1:] + 1"))(a, b)
        alive = [weakref.ref(x) for x in (a, b, result)]
        del a, b, result
        assert [ref() for ref in alive] == [None] * 3
    finally:
        gc.enable()


def test_threads_may_share_a_function_or_its_operands():
    a, b = pair()
    with ThreadPoolExecutor(4) as pool:

        @opskit.fuse
        def function(a, b):
            shared = a * b
            return sum(pool.map(lambda n: shared + n, range(20)))

        assert_array_equal(function(a, b), 20 * a * b + 190)
        scaled = opskit.fuse(lambda x, n: x * n + 1)
        for n, result in enumerate(pool.map(scaled, [a] * 40, range(40))):
            assert_array_equal(result, a * n + 1)


def test_it_looks_like_the_function_and_pickles():
    assert (Model.step.__name__, Model.step.__doc__) == ("step", "Keeps its result.")
    assert Model().double(np.ones(1)) == 2
    assert list(inspect.signature(remembers).parameters) == ["a", "into", "fails"]
    assert pickle.loads(pickle.dumps(remembers)) is remembers
    again = pickle.loads(pickle.dumps(opskit.fuse(handles_its_error, strict=True)))
    assert (again.__wrapped__, again.strict) == (handles_its_error, True)
    with pytest.raises(TypeError, match="fuse takes a function"):
        opskit.fuse(3)


def test_explain_names_each_graph_break_and_writes_nothing():
    def function(a, b):
        a += b
        return np.sort(a * 2) + 1

    a, b = pair()
    said = opskit.explain(opskit.fuse(function), a, b)
    assert [kernel.loop for kernel in said.kernels] == ["add, multiply", "add"]
    ((cause, text),) = [(x.cause, x.text) for x in said.breaks]
    assert (cause, text) == ("sort is not fused", "return np.sort(a * 2) + 1")
    assert f"{__file__}:{function.__code__.co_firstlineno + 2}" in str(said.breaks[0])
    assert "def work" in said
    assert_array_equal(a, pair()[0])
    with opskit.options(engine="auto"):
        assert opskit.explain(opskit.fuse(function), a, b).engine == "numpy"


def test_strict_cannot_be_swallowed():
    @opskit.fuse(strict=True)
    def function(a):
        with contextlib.suppress(Exception):
            print(a + 1)

    with pytest.raises(opskit.FusionError, match=r"str\(\) needs the values.*print\(a \+ 1\)"):
        function(pair()[0])


def test_a_long_loop_is_cut_into_few_kernels():
    def function(a, b):
        a = a / 3
        for _ in range(400):
            a = (a + b) * 0.5 - 0.25
        return a

    assert_fuses(function, pair, strict=True)
    kernels = explained(function).kernels
    assert len(kernels) < 60
    assert len({kernel.source for kernel in kernels}) <= 3


@pytest.mark.parametrize(
    "source",
    [
        "return (a > 0) ** 2.0, a.astype('f4') ** np.float64(2), a.astype('i1') ** np.int64(2)",
        "t = a.astype('i4'); u = np.round(t); u += 1; return t, u",
    ],
)
def test_what_changes_with_numpys_release(source):
    assert_fuses(function_of(source), pair)


def test_many_operands_and_results():
    def arguments():
        return [np.full(5, float(n)) for n in range(100)]

    assert_fuses(lambda *arrays: sum(arrays), arguments, strict=True)
    assert_fuses(lambda a, *_: [a + n for n in range(200)], arguments, strict=True)
    assert_fuses(
        lambda grid: [grid[n:][:4].T + grid[::-1][n:][:4].T for n in range(40)],
        lambda: [np.arange(300.0).reshape(50, 6)],
    )


def test_small_exact_calls_do_not_load_numba():
    code = "import sys, numpy as np, opskit; opskit.fuse(lambda a: np.where(a > 0, a * a, 1 / a))"
    code += "(np.ones(99)); assert 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)

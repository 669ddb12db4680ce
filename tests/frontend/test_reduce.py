"""`reduce` beside NumPy's: results, memory order, warnings and refusals."""

import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import opskit
from opskit.kernels.record import catalogue
from tests.support.loops import sampled
from tests.support.oracle import assert_same_bits, assert_same_outcome, outcome, since_numpy
from tests.support.values import LAYOUTS, ordinary, specials

NAMES = sorted(name for name, record in catalogue().items() if record.neutral)
DTYPES = [*"?bBhHiIqQefdFD", "m8[s]", "M8[s]"]
SHAPES = [(), (1,), (127,), (129,), (5000,), (2, 0), (700, 3), (9, 600), (3, 1100), (40, 1, 50)]
SHAPES += [
    (5, 7, 130),
    (4, 3, 5, 6),
    (0, 2, 3),
    (70, 9, 2),
    (900, 1),
    (1, 300),
    (1, 1, 1),
    (3, 0, 1),
]


def check(name, *args, **keywords):
    theirs = outcome(getattr(np, name).reduce, *args, **keywords)
    for _ in ("planned", "remembered"):
        assert_same_outcome(outcome(getattr(opskit, name).reduce, *args, **keywords), theirs)
    return theirs


def whole(shape, dtype="d", seed=0):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(dtype)


@st.composite
def reductions(draw):
    shape = draw(st.sampled_from(SHAPES))
    a = whole(shape).transpose(draw(st.permutations(range(len(shape)))))
    axes = st.sets(st.integers(0, a.ndim - 1)).map(tuple) if a.ndim else st.just(())
    layout = draw(st.sampled_from([np.asarray, *LAYOUTS.values()]))
    return layout(np.asarray(a)), {"axis": draw(axes | st.none()), "keepdims": draw(st.booleans())}


@pytest.mark.parametrize("name", ["add", "maximum"])
@settings(max_examples=200)
@given(reductions())
def test_any_axes_of_any_layout(name, engine, case):
    check(name, case[0], **case[1])


@given(reductions(), st.sampled_from(list(LAYOUTS.values())), st.integers(0, 4))
def test_where_initial_and_out(target, case, layout, dropped):
    a, keywords = case
    keywords |= {"where": whole(a.shape[dropped:], seed=1) > 0, "initial": 3}
    expected = np.add.reduce(a, **keywords)
    out = layout(np.zeros(np.shape(expected), "f"))
    assert opskit.add.reduce(a, out=out, **keywords) is out
    assert np.array_equal(out, expected)


def _terms(name, dtype):
    """Rows whose results do not depend on the order, and are not all alike."""
    rng, dtype = np.random.default_rng(2), np.dtype(dtype)
    if dtype.kind in "fc" and name in ("add", "multiply"):
        units = [1, -1, 1j, 1 + 1j] if dtype.kind == "c" else [1, -1, 2, 0.5]
        a = rng.choice(units, (40, 170), p=[0.45, 0.45, 0.05, 0.05]).astype(dtype)
        return a * (1 + 2j) ** (np.arange(170) == 0) if dtype.char == "D" else a
    a = ordinary(dtype, 40 * 170, rng).reshape(40, 170)
    a[:20] = a[:20, :1]
    odd = specials(dtype)
    odd = odd[~np.isnan(odd)] if dtype.kind == "c" else odd[-40:]
    a[np.arange(40), rng.integers(170, size=40)] = rng.permutation(np.resize(odd, 40))
    return a


def check_loop(name, dtype):
    a = _terms(name, dtype)
    for axis in (0, 1):
        ours, theirs = (outcome(getattr(m, name).reduce, a, axis) for m in (opskit, np))
        if theirs.error is None and theirs.result.dtype.kind in "fc":  # ties between zeros
            ours, theirs = (x._replace(result=x.result + 0) for x in (ours, theirs))
        assert_same_outcome(ours, theirs)
    left_to_numpy = theirs.error or (a.dtype.kind == "c" and ("max" in name or "min" in name))
    assert left_to_numpy or opskit.explain(getattr(opskit, name).reduce, a).engine != "numpy"


LOOPS = [f"{name}-{dtype}" for name in NAMES for dtype in DTYPES]


@pytest.mark.parametrize("loop", sampled(LOOPS, 12))
def test_every_loop(loop, target, capfd):
    check_loop(*loop.split("-"))
    assert not capfd.readouterr().err  # where LLVM would complain of a hint that it cannot follow


@pytest.mark.parametrize("loop", sampled(LOOPS, 2, seed=1))
def test_every_loop_on_the_gpu(loop, gpu):
    check_loop(*loop.split("-"))


A = whole((6, 50))
READ_ONLY = np.broadcast_to(0.0, 50)
CALLS = [
    ("add", (A.astype("b"),), {}),
    ("add", (A, 1, "i"), {}),
    ("add", (A + np.nan, 1, "i"), {"where": False}),
    ("add", (A * 1j, 1, "d"), {}),
    ("add", (A.tolist(),), {"axis": -1}),
    ("add", (5.0,), {"axis": -1}),
    pytest.param("add", (), {"array": A, "axis": None, "out": ...}, marks=since_numpy(2, 3)),
    ("add", (np.full(99, -0.0),), {}),
    ("add", (np.full(999, -0.0),), {"initial": None}),
    ("add", (np.full(999, 1e307),), {}),
    ("add", (np.array([np.inf, 1, -np.inf] * 999),), {}),
    ("add", (np.array([np.inf, np.nan] * 999),), {}),
    ("add", (np.full(99, 6e4, "e"),), {}),
    ("add", (A.astype("g"),), {}),
    ("maximum", (-1 - abs(A).astype("b"), 1, "d"), {}),
    ("maximum", (A * 0, 1, "?"), {}),
    ("add", (A.astype(object),), {}),
    ("add", (np.ones((0, 3)),), {"initial": 7}),
    ("multiply", (np.arange(1000.0),), {}),
    ("multiply", (np.arange(1000.0) + 0j,), {"where": np.arange(1000) != 5}),
    ("multiply", (np.array([2.0**300, 2.0**-300] * 999),), {}),
    ("multiply", (np.full(999, 3.0),), {}),
    ("multiply", (np.array([0, 5, np.inf]),), {}),
    ("maximum", (A,), {"initial": 5}),
    ("maximum", (A,), {"initial": -np.inf, "where": A < -7}),
    ("maximum", (np.ones((3, 0)),), {}),
    ("subtract", (A,), {}),
    # Refusals
    ("maximum", (np.ones((0, 3)),), {}),
    ("maximum", (A,), {"where": A > 0}),
    ("maximum", (A.astype("b"),), {"initial": 300}),
    ("add", (A,), {"initial": [1, 2]}),
    ("add", (A,), {"initial": ...}),
    ("add", (np.ones(0),), {"initial": None}),
    ("add", (A,), {"where": np.ones((2, 6, 50), bool)}),
    ("add", (A,), {"where": A}),
    *(("add", (A, axis), {}) for axis in (2, (0, -2), [0], True, 0.0)),
    ("add", (A,), {"keepdims": None}),
    ("add", (A,), {"out": np.ones(49)}),
    ("add", (A,), {"out": READ_ONLY}),
    ("add", (A,), {"out": [0.0] * 50}),
    ("add", (A,), {"casting": "no"}),
    ("add", (A, 0), {"axis": 0}),
    ("bitwise_or", (A,), {}),
    ("logical_or", (A,), {"dtype": float}),
    ("sqrt", (A,), {}),
]


@pytest.mark.parametrize(("name", "args", "keywords"), CALLS)
def test_calls(name, args, keywords, target):
    check(name, *args, **keywords)


def test_a_result_keeps_long_long_and_metadata(target):
    for dtype in ("l", "q", np.dtype("l", metadata={"unit": "m"}), "l"):
        a = A.astype(dtype)
        ours, theirs = (m.maximum.reduce(a).dtype for m in (opskit, np))
        assert (ours.char, ours.metadata) == (theirs.char, theirs.metadata)
    assert type(opskit.maximum.reduce(a, None, "q")) is np.longlong


@pytest.mark.parametrize("axis", [1, (0, 1)])
@since_numpy(2, 3)
def test_a_remembered_call_takes_new_keywords(axis, target):
    shape = np.shape(A.sum(axis))
    for initial, mask in ((1, A > 0), (2.5, A < 3), (7, A < 0)):
        out, expected = np.zeros(shape), A.sum(axis, initial=initial, where=mask)
        assert opskit.add.reduce(A, axis, out=out, initial=initial, where=mask) is out
        assert np.array_equal(out, expected)
        check("add", A, axis, out=..., initial=initial)
    out.flags.writeable = False
    assert check("add", A, axis, out=out, initial=7, where=mask).error


def test_underflow_and_raising(target):
    with np.errstate(all="raise"):
        for factor in (1e-3, 1e3):
            assert check("multiply", np.full(999, factor)).error


class NeverThreeAxes(np.ndarray):
    def __array_finalize__(self, source):
        if self.ndim == 3:
            self.resize((*self.shape, 1))


class Tagged(np.ndarray):
    pass


@pytest.mark.parametrize("axis", [0, None])
@pytest.mark.parametrize("wrap", [lambda a: a.view(Tagged), lambda a: np.ma.masked_less(a, 0)])
def test_subclasses(wrap, axis, target):
    check("add", wrap(A), axis)
    out = np.zeros(50 if axis == 0 else ()).view(Tagged)
    assert opskit.add.reduce(A, axis, out=(out,)) is out


def test_an_override_takes_the_call():
    class Taker:
        def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
            return ufunc, method

    assert opskit.add.reduce(Taker()) == opskit.add.reduce(A, out=Taker()) == (np.add, "reduce")
    assert opskit.add.outer(A, Taker()) == (np.add, "outer")


@pytest.mark.parametrize("out", [lambda a: a[0], lambda a: a[::-1, 7], lambda a: a[-1, ::-1]])
@pytest.mark.parametrize("axis", [0, 1])
def test_out_within_the_array(out, axis, target):
    a, expected = whole((600, 600)), whole((600, 600))
    out(expected)[...] = np.add.reduce(a, axis)
    opskit.add.reduce(a, axis, out=out(a))
    assert np.array_equal(a, expected)


def test_out_with_repeated_elements(target):
    out = as_strided(np.zeros(1), (50,), (0,))
    assert opskit.add.reduce(A, out=out)[0] == A[:, -1].sum()


@pytest.mark.parametrize("shape", [(2**21,), (2**11, 2**10), (2**19, 4), (4, 2**19)])
@pytest.mark.parametrize("axis", [0, -1])
def test_no_full_size_temporary(shape, axis):
    a, mask = np.ones(shape), np.ones(shape[-1], bool)
    keywords = {"out": np.array(a.sum(axis), "f"), "where": mask}
    opskit.add.reduce(a, axis, **keywords)
    tracemalloc.start()
    total = opskit.add.reduce(a, axis, **keywords)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (total == shape[axis]).all()
    assert peak < a.nbytes / 100


def test_who_runs_it_under_auto():
    def engine(method, *args):
        return opskit.explain(method, *args).engine

    with opskit.options(engine="auto", threads=1):
        assert engine(opskit.add.reduce, np.ones(3)) == "serial"
        assert engine(opskit.add.reduce, np.ones(3, int)) == "numpy"
        assert engine(opskit.add.reduce, np.ones(2**20, "i")) == "serial"
        assert "memory-bound" in opskit.explain(opskit.maximum.reduce, np.ones(2**20))
        assert engine(opskit.maximum.reduce, np.ones((2**13, 3)), 1) == "serial"
        assert engine(opskit.remainder.outer, np.ones(300), np.ones(300)) == "serial"
        assert "order" in opskit.explain(opskit.subtract.reduce, A)
        assert "order" in opskit.explain(opskit.add.reduceat, A, [0])
        assert "def work" in opskit.explain(opskit.add.reduce, A)
    with pytest.raises(TypeError, match="explain takes"):
        opskit.explain(opskit.add.resolve_dtypes)


@pytest.mark.parametrize(
    ("args", "keywords"),
    [
        ((A, A[0, :7] + 0.5), {}),
        ((A.T, [[3.0], [0.0]]), {"order": "F"}),
        ((A.astype("f"), 3), {}),
        ((7, 2), {}),
        ((np.ma.masked_less(A[0], 0), A[1] + 0.5), {}),
        ((A, A, A), {}),
        ((A.view(NeverThreeAxes), [1, 2]), {}),
    ],
)
def test_outer(args, keywords, target):
    ours, theirs = (outcome(m.remainder.outer, *args, **keywords) for m in (opskit, np))
    assert_same_outcome(ours, theirs)
    assert np.array_equal(np.ma.getmask(ours.result), np.ma.getmask(theirs.result))


def test_outer_has_an_inexact_operators_own_bits():
    x, y = np.linspace(0.1, 9, 70), np.linspace(-3, 3, 50)
    assert_same_bits(opskit.hypot.outer(x, y), opskit.hypot(x[:, None], y))


@pytest.mark.exhaustive
def test_more_terms_than_uint32_counts():
    shape = (2**16 + 1, 2**16 + 1)
    assert opskit.add.reduce(np.broadcast_to(np.int8(1), shape), None) == math.prod(shape)

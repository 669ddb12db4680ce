"""Each statistic beside NumPy's: values, dtypes, memory order, warnings and errors."""

import inspect
import itertools
import pickle
import random
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opskit
from opskit.compositions import STATISTICS
from opskit.kernels.installed_numpy import RELEASE
from tests.support.oracle import assert_same_bits

ROUNDED = {"sum", "prod", "mean", "average", "var", "std"}
OF_ONE_ARRAY = sorted(
    x for x in STATISTICS if x not in ("allclose", "array_equal") and "cum" not in x
)
LAYOUTS = [
    lambda a: a,
    np.asfortranarray,
    lambda a: np.repeat(a, 2, -1)[..., ::-2],
    lambda a: a.astype(a.dtype.newbyteorder()),
    lambda a: np.moveaxis(np.moveaxis(a, 0, -1).copy(), -1, 0),
]


def outcome(function, *args, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result, error = function(*args, **keywords), None
        except (ArithmeticError, IndexError, TypeError, ValueError) as raised:
            result, error = None, (type(raised), str(raised))
    return result, error, sorted({(w.category.__name__, str(w.message)) for w in caught})


def assert_agree(name, ours, theirs, tolerance=1e-5):
    (our, *our_reports), (their, *their_reports) = ours, theirs
    assert our_reports == their_reports
    assert type(our) is type(their)
    pairs = zip(our, their, strict=True) if type(their) is tuple else [(our, their)]
    for x, y in pairs:
        if not isinstance(y, np.ndarray | np.generic):
            assert x == y
        elif name.removeprefix("nan") in ROUNDED and y.dtype.kind in "fc":
            assert (type(x), x.dtype, x.shape) == (type(y), y.dtype, y.shape)
            assert x.flags.c_contiguous == y.flags.c_contiguous
            assert_allclose(x, y, tolerance, tolerance)
        else:
            assert_same_bits(x, y)


def random_call(name, draw):
    """An array, and some of the keywords that the function takes."""
    rng, takes = np.random.default_rng(draw.getrandbits(32)), inspect.signature(getattr(np, name))
    shape = draw.choice([(7,), (4, 5), (3, 1, 4), (2, 3, 4), (0, 3), (1,), (4, 5), (2, 3, 4)])
    a = rng.choice([0.5, 1, 1, 2, -1, 0][: 6 - ("prod" in name)], shape)
    a = a.astype(code := draw.choice("ddffeDqB?"))
    if code == "D":
        a += 1j * rng.integers(1, 3, shape)
    if code in "dfeD":
        a[rng.random(shape) < draw.choice([0, 0.2, 0.8])] = np.nan
    a = draw.choice(LAYOUTS)(a)
    offered = {
        "axis": draw.choice([None, 0, -1, 1, 0, -1, (0, -1), (), (2, 1)]),
        "dtype": draw.choice(["D"] if code == "D" else ["d", np.float32, None]),
        "keepdims": draw.choice([True, False]),
        "initial": 1,
        "where": rng.random(shape[-1:]) < 0.7,
        "ddof": draw.choice([1, 2, 0.5, -1]),
        "correction": 1,
        "mean": np.ones((1,) * a.ndim, a.dtype if code != "?" else "d"),
        "weights": rng.integers(0, 3, draw.choice([shape, shape[:1]])),
        "returned": True,
    }
    chance = {"axis": 0.8, "correction": 0.1, "mean": 0.15, "weights": 0.7}
    return a, {
        key: x
        for key, x in offered.items()
        if key in takes.parameters and draw.random() < chance.get(key, 0.3)
    }


def check_random_calls(name, count, ours):
    draw, theirs = random.Random(name), getattr(np, name)
    for _ in range(count):
        a, keywords = random_call(name, draw)
        expected = outcome(theirs, a, **keywords)
        tolerance = 2e-2 if a.dtype.char == "e" else 1e-5
        try:
            assert_agree(name, outcome(ours, a, **keywords), expected, tolerance)
            takes_out = "out" in inspect.signature(theirs).parameters
            if takes_out and not expected[1] and draw.random() < 0.3:
                one, other = (np.zeros_like(expected[0]) for _ in range(2))
                got = outcome(ours, a, out=one, **keywords)
                assert_agree(name, got, outcome(theirs, a, out=other, **keywords), tolerance)
                assert got[0] is one
        except AssertionError as error:
            error.add_note(f"{name}({a!r}, **{keywords})")
            raise


@pytest.mark.parametrize("name", OF_ONE_ARRAY)
def test_random_calls(interpreted, name):
    check_random_calls(name, 150, getattr(opskit, name))


@pytest.mark.parametrize("name", OF_ONE_ARRAY)
def test_random_calls_of_numpys_function_when_fused(interpreted, name):
    function = getattr(np, name)
    fused = opskit.fuse(lambda a, **keywords: function(a.astype(a.dtype), **keywords))
    check_random_calls(name, 50, fused)


@pytest.mark.parametrize("name", STATISTICS)
def test_it_looks_like_numpys(name):
    ours, theirs = getattr(opskit, name), getattr(np, name)
    assert (inspect.signature(ours), ours.__doc__) == (inspect.signature(theirs), theirs.__doc__)
    assert pickle.loads(pickle.dumps(ours)) is ours


@pytest.mark.parametrize("name", OF_ONE_ARRAY)
def test_it_is_no_graph_break(interpreted, name):
    if name == "count_nonzero" and RELEASE < (2, 3):
        pytest.skip("this NumPy counts a whole array itself, as a Python int")
    function, a = getattr(np, name), np.arange(1.0, 61).reshape(6, 10)
    fused = opskit.fuse(lambda x, **keywords: x.sum() * function(x * 2, **keywords))
    for axis, keepdims in itertools.product((None, 0, 1), (False, True)):
        for x in (a, a.astype("e") / 64, a.astype(int)):
            said = opskit.explain(fused, x, axis=axis, keepdims=keepdims)
            assert said.kernels and not said.breaks, (axis, keepdims, x.dtype)

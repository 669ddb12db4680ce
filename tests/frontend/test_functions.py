"""`where`, `clip`, `round` and `astype` against NumPy's."""

import inspect
import pickle
import warnings

import numpy as np
import pytest

import opskit
from opskit.kernels.installed_numpy import RELEASE
from tests.support.loops import sampled
from tests.support.oracle import (
    assert_matches_numpy,
    assert_same_bits,
    assert_same_outcome,
    outcome,
)
from tests.support.values import LAYOUTS, combinations, ordinary, random_bits, specials

SIZE = 9001  # too long for NumPy to cast beforehand
DTYPES = [*"?bBhHiIqQefdFD", "m8[s]", "M8[s]"]
FUNCTIONS = ("where", "clip", "round", "astype")


def draw(dtype, seed=0):
    rng = np.random.default_rng(seed)
    parts = specials(dtype), ordinary(dtype, SIZE, rng), random_bits(dtype, SIZE, rng)
    return np.concatenate(parts)


def check(name, *args, **kwargs):
    """A kernel runs the call, with NumPy's outcome."""
    plan = opskit.explain(getattr(opskit, name), *args, **kwargs)
    assert plan.engine != "numpy" or "returns integers as they are" in plan.reason
    assert_matches_numpy(name, *args, **kwargs)


def check_into(name, out, *args, **kwargs):
    ours, theirs = out.copy(), out.copy()
    ours_came = outcome(getattr(opskit, name), *args, out=ours, **kwargs)
    assert_same_outcome(ours_came, outcome(getattr(np, name), *args, out=theirs, **kwargs))
    assert ours_came.error or ours_came.result is ours
    assert_same_bits(ours, theirs)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_stands_in_for_numpys(name):
    function = getattr(opskit, name)
    if name != "where" or RELEASE >= (2, 4):
        assert inspect.signature(function) == inspect.signature(getattr(np, name))
    assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize("dtype", sampled(DTYPES, 4))
def test_where_chooses_in_every_dtype(dtype, target):
    x, y = draw(dtype), draw(dtype, 1)
    check("where", random_bits("?", x.size, np.random.default_rng(2)), x, y)


def test_where_promotes_and_takes_any_condition(target):
    x = draw("b")
    for scalar in (3, 300, -(2**40), 2**63, 3):
        is_refused = RELEASE >= (2, 5) and scalar != 3  # earlier releases wrap it
        (assert_matches_numpy if is_refused else check)("where", x > 0, x, scalar)
    for scalar in (0.5, 1e300, 2**60 + 2**36 + 1):
        check("where", x, np.float32(1), scalar)
    check("where", x[:50, None] > 0, np.arange(3).astype("M8[s]"), np.datetime64("NaT", "ms"))
    check("where", [[1], [0]], [1.5, 2], 0)
    check("where", True, 1, 2.0)
    check("where", [True, False], np.ma.array([1.5, 2], mask=[True, False]), 0)


@pytest.mark.parametrize("dtype", sampled(DTYPES, 4, seed=1))
def test_clip_in_every_dtype(dtype, target):
    x, low, high = combinations(dtype, dtype, dtype)
    if x.dtype.kind == "f":  # the sign of a tie between zeros is not promised
        x, low, high = x + 0, low + 0, high + 0
    check("clip", x, low, high)


def test_clip_takes_numpys_bounds(target):
    x, small = draw("d"), draw("b")
    check("clip", x, 0, 1.5)  # keeps -0.0
    check("clip", x, 2, 1)
    check("clip", x, np.nan, 1)
    check("clip", x, min=1)
    check("clip", x, None, 1)
    check("clip", small, -300, 300)
    check("clip", small, -3, 300)
    check("clip", small, 0.5, 20)
    check("clip", 3, np.int8(1), np.int8(2))
    check_into("clip", np.zeros(x.size), x, 1, 2, where=x > 0)
    masked = opskit.clip(np.ma.array([0.5, 9.0], mask=[False, True]), 1, 2)
    assert masked.tolist() == [1, None]


@pytest.mark.parametrize("dtype", sampled([*"bBhHiIqQefdFD"], 4, seed=5))
def test_round_in_every_dtype(dtype, target):
    x = draw(dtype)
    if x.dtype.kind in "iu":  # rounding up past the dtype is a cast that is not promised
        x = x // 2
    for decimals in (-2, -1, 0, 1, 3):
        check("round", x, decimals)


def test_round_scales_as_numpy_does(target):
    x = draw("d")
    for decimals in (*range(-330, 331, 11), 22, 23, 24, 25, np.int8(2)):
        check("round", x, decimals)
    check("round", 2.675, 2)
    check("round", np.array(2.675), 2)


def test_round_computes_within_out(target):
    x = ordinary("d", SIZE, np.random.default_rng(0))
    for out in (np.zeros(SIZE), np.zeros((1, SIZE), "f"), np.zeros(SIZE, int), np.zeros(3)):
        check_into("round", out, x, 2)
        check_into("round", out, x.astype(int), 0)
    check_into("round", np.zeros(SIZE, bool), x.astype(int), 0)
    in_place = x.copy()
    assert_same_bits(opskit.round(in_place, 1, in_place), np.round(x, 1))


def fitting(x, dtype):
    """Less the floats that an integer dtype cannot hold."""
    if x.dtype.kind not in "fc" or np.dtype(dtype).kind not in "iu":
        return x
    limits, real = np.iinfo(dtype), x.real.astype("d")
    return x[(real > limits.min - 1.0) & (real < limits.max + 1.0)]


@pytest.mark.parametrize("dtypes", sampled([(a, b) for a in DTYPES for b in DTYPES], 16))
def test_astype_between_all_dtypes(dtypes, target):
    check("astype", fitting(draw(dtypes[0]), dtypes[1]), dtypes[1])


@pytest.mark.parametrize("source", "efdD")
def test_a_cast_of_which_numpy_does_not_warn_has_its_value(source, target):
    sizes = [size * 2.0**power for power in (0, 7, 15, 24, 31, 32, 40, 63) for size in (1, 1.57)]
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        values = np.array([*sizes, *np.negative(sizes)], source)
    for code in "bBhHiIqQ":
        quiet = values[[not outcome(np.astype, x[None].real, code).warnings for x in values]]
        x = np.tile(quiet, 9)
        with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
            assert opskit.astype(x, code).tolist() == [each.real.astype(code) for each in x]


def test_astype_warns_and_copies_as_numpy_does(target):
    x = draw("d")
    check("astype", x, "f")
    check("astype", x, ">f4")
    check("astype", x, "m8[s]")
    for _ in range(2):  # a remembered call must warn too
        check("astype", x.astype("D"), "d")
    check("astype", np.array(1.5), "f")
    check("astype", np.float64(1.5), "f")
    assert opskit.astype(np.ma.array([1.5, 2], mask=[False, True]), "f").tolist() == [1.5, None]
    assert opskit.astype(x, "d", copy=False) is x
    assert not np.shares_memory(opskit.astype(x, "d"), x)
    with pytest.warns(RuntimeWarning, match="invalid value encountered in cast"):
        opskit.astype(x, "i")


class Tagged(np.ndarray):
    pass


ARRANGEMENTS = LAYOUTS | {
    "axes swapped": lambda a: a.transpose(1, 0, 2),
    "broadcast": lambda a: np.broadcast_to(a[0, 0], a.shape),
    "subclass": lambda a: a.view(Tagged),
    "empty": lambda a: a[:0],
}


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_results_lie_in_memory_as_numpys_do(arrange, target):
    x = arrange(ordinary("d", 120, np.random.default_rng(0)).reshape(4, 5, 6))
    check("where", x > 0, x, 0)
    check("clip", x, 1, 2)
    check("astype", x, "f")
    for decimals in (0, 1):
        check("round", x, decimals)
        check("round", arrange(np.arange(120).reshape(4, 5, 6)), decimals)


SMALL = np.arange(3, dtype="b")
LEFT_TO_NUMPY = [
    ("where", ([0, 1, 1],), {}),
    ("where", (SMALL, 1), {}),
    ("where", (SMALL, [1, 2], 3), {}),
    ("where", (SMALL, SMALL, 2**70), {}),
    ("where", (SMALL, None, 1), {}),
    ("where", (SMALL,), {"x": 1, "y": 2}),
    ("clip", (SMALL, 1), {}),
    ("clip", (SMALL, 1, 2), {"min": 1}),
    ("clip", (SMALL, 300, 400), {}),
    ("clip", (SMALL > 0,), {}),
    ("round", (SMALL > 0, 1), {}),
    ("round", (SMALL, 1.0), {}),
    ("round", (SMALL, 2**31), {}),
    ("round", (SMALL.astype("m8[s]"), 1), {}),
    ("round", (SMALL.astype("g"), 1), {}),
    ("astype", ([1], "d"), {}),
    ("astype", (SMALL, "U3"), {}),
    ("astype", (SMALL, "no dtype"), {}),
    ("astype", (SMALL, "d"), {"device": "gpu"}),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), LEFT_TO_NUMPY)
def test_numpy_runs_or_refuses_the_rest(name, args, kwargs, target):
    assert opskit.explain(getattr(opskit, name), *args, **kwargs).engine == "numpy"
    assert_matches_numpy(name, *args, **kwargs)


def test_a_type_may_take_the_functions_over(target):
    class Own:
        def __array_function__(self, function, types, args, kwargs):
            return function

    assert opskit.where(SMALL, Own(), 1) is np.where
    assert opskit.clip(SMALL, Own(), 1) is np.clip
    assert opskit.round(Own()) is np.round
    assert opskit.astype(Own(), "d") is np.astype

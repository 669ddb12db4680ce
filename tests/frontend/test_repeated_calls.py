"""A repeated call reuses its plan. Its key must notice every difference that matters."""

from operator import attrgetter

import numpy as np
import pytest

import opskit
from opskit.frontend.calls import UfuncCall
from tests.support.oracle import assert_same_outcome, outcome
from tests.support.values import LAYOUTS, ordinary

N, REPEATS = 150, 2


def operands():
    x, y = (ordinary("d", N * N, np.random.default_rng(seed)).reshape(N, N) for seed in (0, 1))
    x[3, 3] = 1e200  # takes the slow path, which must still see the inputs
    return x, y, np.zeros((N, N))


def assert_as_numpy(call):
    ours, theirs = (outcome(call, m.floor_divide, *operands()) for m in (opskit, np))
    assert_same_outcome(ours, theirs)
    assert getattr(ours.result, "tag", None) == getattr(theirs.result, "tag", None)
    assert np.array_equal(np.ma.getmask(ours.result), np.ma.getmask(theirs.result))


def interrupt():
    opskit.floor_divide(np.ones(3), np.ones(3))


def repeat(call):
    x, y, out = operands()
    with np.errstate(all="ignore"):
        for _ in range(REPEATS):
            call(opskit.floor_divide, x.copy(), y, out)


def make_hot(fresh):
    repeat(lambda f, x, y, out: f(x, y, *[out] * (not fresh)))


def read_only(a):
    a.flags.writeable = False
    return a


def shifted(f, x, y, out):
    memory = np.append(x, 0)
    return f(memory[:-1].reshape(N, N), y, out=memory[1:].reshape(N, N))


SAME = {
    "keyword": lambda f, x, y, out: f(x, y, out=out),
    "positional": lambda f, x, y, out: f(x, y, out),
    "in place": lambda f, x, y, out: f(x, y, out=x),
    "errors": lambda f, x, y, out: f(x, 0 * y, out=out),
}
OTHER = {
    **{name: lambda f, x, y, out, lay=lay: f(x, lay(y), lay(out)) for name, lay in LAYOUTS.items()},
    "fresh": lambda f, x, y, out: f(x, y),
    "fresh, fortran": lambda f, x, y, out: f(x.T, y.T),
    "dtype": lambda f, x, y, out: f(x, np.ones((N, N), "q"), out),
    "rows": lambda f, x, y, out: f(x[1:], y[1:], out[1:]),
    "rank": lambda f, x, y, out: f(x, y[0], out),
    "scalar": lambda f, x, y, out: f(x, 2.0, out),
    "subclass": lambda f, x, y, out: f(x, y.view(np.matrix)),
    "transposed": lambda f, x, y, out: f(x, x.T, x),
    "shifted": shifted,
    "read-only": lambda f, x, y, out: f(x, y, read_only(out)),
    "where": lambda f, x, y, out: f(x, y, out=out, where=x > 0),
    "other keyword": lambda f, x, y, out: f(x, y, order="F"),
    "out twice": lambda f, x, y, out: f(x, y, out, out=out),
    "too few": lambda f, x, y, out: f(x),
    "too many": lambda f, x, y, out: f(x, y, out, out),
    "underflow": np.errstate(under="raise")(lambda f, x, y, out: f(x * 0 + 1e-300, y * 1e100, out)),
}


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("case", SAME | OTHER)
def test_the_next_call_is_right(case, fresh, target):
    make_hot(fresh)
    assert_as_numpy((SAME | OTHER)[case])


@pytest.mark.parametrize("call", SAME.values(), ids=SAME)
def test_the_same_layout_is_not_planned_again(call, engine, monkeypatch):
    repeat(call)
    monkeypatch.setattr(UfuncCall, "__init__", lambda *_: pytest.fail("planned again"))
    assert_as_numpy(call)


def test_a_power_that_became_a_square_is_not_reused(target):
    x, y, _ = operands()
    x = abs(x) % 3
    for _ in range(REPEATS):
        opskit.power(x, 2)
    ones = np.ones_like(y)
    assert np.array_equal(opskit.power(x, ones), x)
    assert (ones == 1).all()


def test_a_call_with_a_dtype_is_not_reused_for_one_without(target):
    x, y = np.ones(N, "d"), np.full(N, 3.0)
    out = np.zeros(N)
    for _ in range(REPEATS):
        opskit.divide(x, y, out=out, dtype="f")
    assert opskit.divide(x, y, out=out)[0] == 1 / 3


def test_a_size_is_reused_on_the_plan_of_another(target):
    x, y, out = (a.ravel() for a in operands())
    for size in (N * N - 500, N * N):
        for _ in range(REPEATS):
            out[:] = 0
            opskit.fmod(x[:size], y[:size], out=out[:size])
        assert np.array_equal(out[:size], np.fmod(x, y)[:size])
        assert not out[size:].any()


@pytest.mark.parametrize("other", [7.0, 0.0, -0.0, 7, True, np.float32(7), np.array(7.0), 1e300])
def test_a_scalar_is_reused_only_as_itself(other, target):
    x = operands()[0].clip(-9, 9).astype("f")
    for scalar in (0.0, other):
        for _ in range(REPEATS):
            ours = outcome(opskit.copysign, x, scalar)
        assert_same_outcome(ours, outcome(np.copysign, x, scalar))
        assert_same_outcome(*(outcome(m.copysign, x, other) for m in (opskit, np)))
        x = x[1:-1]  # another size, for another plan


def test_an_exponent_in_an_array_may_change(target):
    x, exponent = np.full(N, -np.inf), np.array(3.0)
    for _ in range(REPEATS):
        opskit.power(x, exponent)
    exponent[...] = 0.5
    with pytest.warns(RuntimeWarning, match="invalid value encountered in power"):
        assert np.isnan(opskit.power(x, exponent)).all()  # the square root, and not infinity


class Tagged(np.ndarray):
    """Notes what its `__array_wrap__` is told."""

    def __array_wrap__(self, array, context=None, return_scalar=False):
        wrapped = array.view(Tagged)
        wrapped.tag = context[0], [type(x) for x in context[1]], context[2], return_scalar
        return wrapped


RECURRING = {
    "mask": lambda f, x, y, out: f(x, y, out=out, where=x > 0),
    "mask in place": lambda f, x, y, out: f(x, y, x, where=y > 0),
    "mask of rows": lambda f, x, y, out: f(x, y, out=out, where=y[0] > 0),
    "mask and scalar": lambda f, x, y, out: f(x, 3.0, out=out, where=y > 0),
    "masked errors": lambda f, x, y, out: f(x, y * (y > 0), out=out, where=y > 0),
    "casting": lambda f, x, y, out: f(x, y, casting="safe"),
    "dtype": lambda f, x, y, out: f(x, y, out=out, dtype="f"),
    "order": lambda f, x, y, out: f(x, y, order="F"),
    "subclass": lambda f, x, y, out: f(x, y.view(Tagged)),
    "subclass out": lambda f, x, y, out: f(x, y, out=out.view(Tagged)),
    "no subclass": lambda f, x, y, out: f(x, y.view(Tagged), subok=False),
    "masked array": lambda f, x, y, out: f(np.ma.array(x, mask=y > 0), y),
}
AFTERWARDS = SAME | OTHER | RECURRING
AFTERWARDS |= {
    "mask without out": lambda f, x, y, out: f(x, y, where=np.ones((N, N), bool)),
    "mask of bytes": lambda f, x, y, out: f(x, y, out=out, where=(x > 0).view("B")),
    "mask within out": lambda f, x, y, out: f(x, y, out=out, where=_mask_within(out)),
    "no mask": lambda f, x, y, out: f(x, y, out=out, where=True),
    "false mask": lambda f, x, y, out: f(x, y, out=out, where=False),
    "unknown keyword": lambda f, x, y, out: f(x, y, out=out, were=x > 0),
    "other casting": lambda f, x, y, out: f(x, y, casting="none at all"),
    "out in a tuple": lambda f, x, y, out: f(x, y, out=(out,), where=x > 0),
}


def _mask_within(out):
    """Bytes that the call itself overwrites."""
    mask = out.reshape(-1).view(bool)[N * N : 2 * N * N].reshape(N, N)
    mask[...] = True
    return mask


@pytest.mark.parametrize("first", RECURRING.values(), ids=RECURRING)
def test_any_call_is_right_after_one_with_keywords_or_subclasses(first, target):
    repeat(first)
    for then in AFTERWARDS.values():
        assert_as_numpy(first)
        assert_as_numpy(then)


@pytest.mark.parametrize("call", RECURRING.values(), ids=RECURRING)
def test_keywords_and_subclasses_are_reused_between_other_calls(call, target, monkeypatch):
    repeat(call)
    interrupt()
    monkeypatch.setattr(UfuncCall, "__init__", lambda *_: pytest.fail("planned again"))
    assert_as_numpy(call)


def test_a_positional_out_of_maximum_warns_however_late(target):
    x, y, out = operands()
    for _ in range(REPEATS):
        opskit.maximum(x, y, out=out)
    assert_same_outcome(*(outcome(m.maximum, x, y, out) for m in (opskit, np)))


@pytest.mark.parametrize(("dtype", "engine"), [("D", "auto"), ("d", "serial")])
def test_a_call_that_fell_back_does_not_draw_a_kernels_call_along(dtype, engine, monkeypatch):
    x = np.ones(200)
    with opskit.options(engine="auto"):
        opskit.multiply(x, x, dtype="d")
    monkeypatch.setattr(UfuncCall, "run", lambda *_: "kernel")
    with opskit.options(engine=engine):
        assert opskit.multiply(x, x, dtype=dtype) == "kernel"


@pytest.mark.parametrize("sequence", [list, tuple])
@pytest.mark.parametrize(
    "name",
    [
        *("maximum.reduce", "subtract.accumulate", "negative"),
        *("max", "sum", "cumsum", "median", "histogram", "round"),
    ],
)
def test_a_list_that_falls_back_is_converted_once(name, sequence):
    class Row:
        def __array__(self, dtype=None, copy=None):
            conversions.append(self)
            return np.arange(5)

    conversions, rows = [], sequence([Row()])
    with opskit.options(engine="auto"):
        found = attrgetter(name)(opskit)(rows)
    assert len(conversions) == 1
    np.testing.assert_equal(found, attrgetter(name)(np)(rows))

"""A call's plan is kept for all calls with its key, and must be right for each of them."""

from itertools import product

import numpy as np
import pytest

import opskit
from opskit.backends.cpu import dense_keys
from opskit.frontend.calls import UfuncCall
from opskit.runtime.options import DEFAULTS
from opskit.runtime.plan_cache import key_of
from tests.support.oracle import assert_same_outcome, outcome
from tests.support.values import ordinary


def operands(shape, seed):
    size, rng = np.prod(shape), np.random.default_rng(seed)
    x, y = (ordinary("d", size, rng).reshape(shape) for _ in "xy")
    return x, y, np.zeros(shape)


def overlapping(f, x, y, out):
    """The output starts at the input's last element."""
    memory = np.append(x, y.ravel()[1:])
    return f(memory[: x.size].reshape(x.shape), y, out=memory[x.size - 1 :].reshape(x.shape))


CALLS = {
    "fresh": lambda f, x, y, out: f(x, y),
    "out": lambda f, x, y, out: f(x, y, out=out),
    "in place": lambda f, x, y, out: f(x, y, out=x),
    "overlapping": overlapping,
    "scalar": lambda f, x, y, out: f(float(y.flat[0]), x),
    "0-d": lambda f, x, y, out: f(x, np.array(y.flat[0])),
    "own last element": lambda f, x, y, out: f(x, x.ravel()[-1, ...], out=x),
    "dtype": lambda f, x, y, out: f(x, y, dtype="f"),
    "casting": lambda f, x, y, out: f(x, y, out=out.astype("f"), casting="unsafe"),
    "where": lambda f, x, y, out: f(x, y, out=out, where=x > 0),
    "masked": lambda f, x, y, out: f(np.ma.masked_less(x, 0), y),
    "subclass as out": lambda f, x, y, out: f(x, y, out=out.view(np.recarray)),
}
OF_EXACT_LAYOUT = {
    "order": lambda f, x, y, out: f(x, y, order="F"),
    "where False": lambda f, x, y, out: f(x, y, out=out, where=np.False_),
    "byte-swapped": lambda f, x, y, out: f(x.astype(">f8"), y),
    "broadcast": lambda f, x, y, out: f(x, y[0]),
}
SHAPES = [(130, 130), (128, 128), (20479, 1), (1, 17000), (130, 130)]  # one class of sizes


def assert_right(call, shape, seed=0):
    assert_same_outcome(*(outcome(call, m.fmod, *operands(shape, seed)) for m in (opskit, np)))


@pytest.mark.parametrize("case", CALLS | OF_EXACT_LAYOUT)
def test_sizes_of_one_class(case, target):
    for seed, shape in enumerate(SHAPES):
        assert_right((CALLS | OF_EXACT_LAYOUT)[case], shape, seed)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_another_size_of_the_class_is_not_planned(call, engine, monkeypatch):
    assert_right(call, SHAPES[0])
    monkeypatch.setattr(UfuncCall, "__init__", lambda *_: pytest.fail("planned again"))
    assert_right(call, SHAPES[1])


@pytest.mark.parametrize("units", [("M8[s]", "m8[s]"), ("M8[D]", "m8[ms]")])
def test_times_of_another_size_are_not_planned(units, target, monkeypatch):
    for shape in SHAPES:
        x, y = (np.arange(np.prod(shape)).reshape(shape).astype(unit) for unit in units)
        assert_same_outcome(*(outcome(m.add, x, y) for m in (opskit, np)))
        monkeypatch.setattr(UfuncCall, "__init__", lambda *_: pytest.fail("planned again"))


@pytest.mark.parametrize("kind", [np.ndarray, np.recarray])
@pytest.mark.parametrize("name", ["add", "less"])
def test_a_python_int_out_of_range(name, kind, target):
    x = np.arange(100, dtype="b").view(kind)
    for number in (3, 300, -300, 3):
        assert_same_outcome(*(outcome(getattr(m, name), x, number) for m in (opskit, np)))


@pytest.mark.parametrize("make", [float, np.array])
def test_the_value_of_an_exponent_counts(make, target):
    x = np.arange(1.0, 50.0) ** 2
    for exponent in (2.0, 0.5, 1.0, 2.0):
        assert np.array_equal(opskit.power(x, make(exponent)), x**exponent)


def test_the_unit_of_a_time_counts(target):
    x = np.arange(50).astype("m8[s]")
    for step in (np.timedelta64(1, "s"), np.timedelta64(1, "ms"), np.datetime64(1, "s")):
        assert_same_outcome(*(outcome(m.add, x, step) for m in (opskit, np)))


def test_the_value_of_a_keyword_counts(target):
    x = np.arange(50.0).view(np.recarray)
    for keywords in ({"subok": True}, {"subok": False}, {"subok": 1}, {"subok": True}):
        assert_same_outcome(*(outcome(m.fmod, x, x + 1, **keywords) for m in (opskit, np)))
    for dtype in (np.dtype("l"), np.dtype("q"), np.longlong, int):
        assert opskit.add(np.arange(9), 1, dtype=dtype).dtype.type is np.dtype(dtype).type


def test_an_empty_output_must_be_writable_each_time(target):
    x = np.zeros(0)
    opskit.fmod(x, x, out=x)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        opskit.fmod(x, x, out=x)


def test_equal_dtypes_are_told_apart_on_every_target(every_target):
    for code in ("l", "q", "l"):
        assert opskit.add(np.arange(9, dtype=code), 1).dtype.char == code
    for metadata in ({"unit": "m"}, {"unit": "s"}, None):
        x = np.arange(9.0).astype(np.dtype("d", **{"metadata": metadata} if metadata else {}))
        assert opskit.negative(x).dtype.metadata == np.negative(x).dtype.metadata


def test_calls_with_one_dense_number_have_one_elastic_key():
    dense_keys.start()
    arrays = [
        np.ones(shape, code) for shape in (40, 40, 47, 48, (5, 8), (), 1, 0) for code in "dlq"
    ]
    arrays += [np.ones(80)[::2], np.ones((8, 5)).T, np.ones(40, ">f8"), np.ones(40, "m8[s]")]
    arrays += [np.ones(40, np.dtype("d", metadata={"unit": "m"})), np.ones(40).view(np.recarray)]
    values = [*arrays, 1, 2**63, 1.0, True, np.float64(1), None, np.dtype("d"), int]
    keys = {}
    for x, y, z in product(values, repeat=3):
        for args, keywords in [((x, y, z), {}), ((x, y), {"out": z}), ((x, y), {"where": z})]:
            if number := dense_keys.number(args, keywords):
                key = key_of(None, DEFAULTS, args, keywords, is_elastic=True)
                assert key[-1] is True
                assert keys.setdefault(number, key) == key
    x = np.ones(40)
    assert {dense_keys.number((x, 2.0), {"out": out}) for out in (x, x.copy())} < keys.keys()

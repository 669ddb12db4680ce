"""`accumulate` and the running sums and products, which have NumPy's bits."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opskit
from tests.compositions.test_statistics import LAYOUTS
from tests.support.fused import assert_fuses
from tests.support.oracle import assert_matches_numpy, assert_same_outcome, outcome

SHAPES = [(50,), (9, 3), (6, 70), (3, 5, 7), (1, 9, 1), (2, 2, 4200)]
M = np.finfo(float).max


def numbers(code, shape, nans=0):
    rng = np.random.default_rng(0)
    a = rng.normal(size=shape) * (1 if code in "efdFD" else 3)
    a[rng.random(shape) < nans] = np.nan
    return (a + 1j * a[::-1] if code in "FD" else a.astype("q") if code in "?Bm" else a).astype(
        code
    )


def assert_accumulates(name, *args, **keywords):
    calls = (getattr(module, name).accumulate for module in (opskit, np))
    assert_same_outcome(*(outcome(call, *args, **keywords) for call in calls))


def test_every_layout_and_axis(target):
    for shape, arrange in itertools.product(SHAPES, LAYOUTS):
        a = arrange(numbers("d", shape))
        for axis in (None, *range(a.ndim), -1, 3):
            assert_matches_numpy("cumsum", a, axis)
    assert opskit.explain(opskit.cumsum, a, 0).engine == target


CASES = [("add", "b"), ("multiply", "f"), ("maximum", "d")]
MORE = itertools.product(("add", "multiply", "fmin", "logical_xor", "bitwise_or"), "?BqefDm")


@pytest.mark.parametrize(
    "name, code", CASES + [pytest.param(*x, marks=pytest.mark.exhaustive) for x in MORE]
)
def test_operators_and_dtypes(target, name, code):
    for axis in (0, 1):
        assert_accumulates(name, numbers(code, (9, 11), nans=0.1 * (code in "efdD")), axis)


def test_nans_are_skipped(target):
    assert_matches_numpy("nancumsum", numbers("d", (9, 11), nans=0.3), 0)
    assert_matches_numpy("nancumprod", numbers("f", (9, 11), nans=0.3), 1, np.float64)


@pytest.mark.parametrize("shape", [(4,), (4, 3), (4, 9)])
def test_the_order_and_its_warnings(target, shape):
    def columns(*terms):
        return np.broadcast_to(terms, shape[::-1]).T.copy()

    assert_array_equal(opskit.cumsum(columns(-M, M, M, -M), 0), columns(-M, 0, M, 0))
    for terms in ([M, M, 1, 1], [np.inf, 1, -np.inf, 1], [-0.0] * 4, [np.nan, np.inf, 1, 1]):
        assert_matches_numpy("cumsum", columns(*terms), 0)


OUTPUTS = {
    "apart": lambda a: (a, np.empty_like(a)),
    "in place": lambda a: (a, a),
    "shifted": lambda a: (a[1:], a[:-1]),
    "transposed": lambda a: (a, a.T),
    "byte-swapped": lambda a: (a, np.empty(a.shape, ">f8")),
    "narrower": lambda a: (a, np.zeros(a.shape, "f")),  # NumPy casts what it held, and may warn
    "too short": lambda a: (a, np.zeros(a.shape)[1:]),
    "read-only": lambda a: (a, np.broadcast_to(np.zeros_like(a), a.shape)),
}


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("axis", [0, 1])
def test_outputs(target, name, axis):
    def accumulated(module):
        a, out = OUTPUTS[name](numbers("d", (9, 9)))
        assert module.add.accumulate(a, axis, out=out) is out
        return out

    assert_same_outcome(outcome(accumulated, opskit), outcome(accumulated, np))


def test_within_a_fused_function(target):
    def function(a, b):
        return (a * b).cumsum(1) - np.add.accumulate(a, axis=0) + np.cumsum(b).reshape(a.shape)

    assert_fuses(function, lambda: numbers("d", (2, 9, 11)), strict=True)


def test_on_the_gpu(gpu):
    a = numbers("d", (3, 5, 70))
    for axis in (0, 1, 2):
        assert_matches_numpy("cumsum", a, axis)
        result = opskit.cumsum(gpu.to_device(a), axis)
        assert_array_equal(gpu.to_host(result), np.cumsum(a, axis), strict=True)
    result = opskit.cumsum(gpu.to_device(np.asfortranarray(a)))
    assert_array_equal(gpu.to_host(result), np.cumsum(a), strict=True)
    assert_matches_numpy("cumsum", np.array([M, M]))

"""Reductions read broadcast and sliced inputs where they lie, with the same bits."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opskit

# The terms' shape, the reduced axes, and the axes along which each of two inputs is broadcast.
CASES = [
    ((5003, 9), 0, (1,), ()),
    ((2001, 50), 0, (1,), (0,)),
    ((300, 700), 0, (1,), ()),
    ((70, 2500), 0, (1,), (0,)),
    ((1501, 5, 16), 0, (2,), (1,)),
    ((333, 30, 50), 0, (2,), (1,)),
    ((900, 4, 3), 0, (2,), (1,)),
    ((90, 67, 24), 1, (2,), (0,)),
    ((200, 19, 10), 1, (2,), (1,)),
    ((11, 401, 12), (0, 1), (2,), (1,)),
    ((300, 7, 12), (0, 1), (0, 2), ()),
    ((5, 9, 37, 600), (1, 2), (1, 3), (2,)),
    ((3, 6, 45, 5, 8), (1, 2), (4,), (1, 3)),
    ((3001, 20), 1, (1,), (0,)),
    ((301, 5, 24), 2, (1,), (0,)),
    ((41, 50, 67), 2, (1,), (0,)),
    ((31, 9, 3, 40), 3, (1,), (2,)),
    ((700, 6, 7), (1, 2), (2,), (1,)),
    ((90, 30, 17), 2, (1, 2), ()),
]


def operand(rng, shape, broadcast, dtype, has_gaps):
    own = [1 if axis in broadcast else n for axis, n in enumerate(shape)]
    whole = rng.uniform(0.99, 1.01, [n + has_gaps for n in own]).astype(dtype)
    return whole[tuple(slice(n) for n in own)]


@pytest.mark.parametrize(
    ("name", "dtype"), [("sum", "d"), ("sum", "f"), ("argmax", "d"), ("prod", "d"), ("min", ">f")]
)
def test_the_bits_are_those_of_stored_terms(target, name, dtype):
    reduce, rng = getattr(opskit, name), np.random.default_rng(0)
    fused = opskit.fuse(lambda a, b, axis: reduce(a * b, axis))
    for shape, axis, *broadcasts in CASES:
        for has_gaps in (False, True) if name != "argmax" or type(axis) is int else ():
            a, b = (operand(rng, shape, x, dtype, has_gaps) for x in broadcasts)
            assert_array_equal(fused(a, b, axis), reduce(a * b, axis), str(shape), strict=True)
            assert_array_equal(reduce(b, axis), reduce(b.copy(), axis), str(shape), strict=True)


def test_a_late_overflow_is_reported_and_no_gap_is_read():
    x = np.full((5000, 14), np.inf)
    x[:, :11], w = 1.0, np.ones(5000)
    total = opskit.fuse(lambda w, x: (w[:, None] * x[:, :11] - 0.5).sum(axis=0))
    assert_array_equal(total(w, x), np.full(11, 2500.0))
    w[-1], x[-1, 10] = 1e200, 1e200
    with pytest.warns(RuntimeWarning, match="overflow encountered in multiply"):
        assert np.isinf(total(w, x)).tolist() == [False] * 10 + [True]


def test_positions_count_across_segments():
    def weighted(w, x):
        terms = w[:, None] * x * np.arange(x.size).reshape(x.shape)
        return np.concatenate([terms.sum(axis=0), terms.argmax(axis=1)])

    rng = np.random.default_rng(0)
    for shape in ((4001, 19), (700, 130)):
        w, x = rng.integers(9, size=shape[0]), rng.integers(9, size=shape)
        assert_array_equal(opskit.fuse(weighted)(w, x), weighted(w, x))


def test_draws_in_short_rows_beside_a_broadcast_input():
    def totals(rng, w):
        return opskit.sum(rng.standard_gamma(2.0, (len(w), 24)) * w[:, None], axis=1)

    w, fresh = np.linspace(1, 2, 3001), opskit.random.default_rng
    assert_array_equal(opskit.fuse(totals)(fresh(0), w), totals(fresh(0), w))

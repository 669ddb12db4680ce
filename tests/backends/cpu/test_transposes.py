"""Loops that go along bands of rows, because an input is transposed."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opskit
from opskit.backends.cpu import transposes
from opskit.runtime.descriptor_fields import BAND
from tests.support.fused import assert_fuses

SHAPES = [(8, 4099), (4099, 8), (181, 183), (17, 2051), (300, 130), (515, 1025)]


def pair(shape, dtype, transposed_dtype=None):
    rng = np.random.default_rng(0)
    other = rng.uniform(1, 99, shape[::-1]).astype(transposed_dtype or dtype).T
    return rng.uniform(1, 99, shape).astype(dtype), other


@pytest.mark.parametrize("dtypes", ["ff", "dd", "fd", "Bi"])
def test_an_operator(target, dtypes):
    for shape in SHAPES:
        a, b = pair(shape, *dtypes)
        assert_array_equal(opskit.subtract(a, b), a - b)
        assert_array_equal(opskit.subtract(a, b[:, ::-1]), a - b[:, ::-1])
        assert_array_equal(opskit.subtract(a[:, :1], b, order="C"), a[:, :1] - b)


def test_outputs_of_every_kind(target):
    for shape in SHAPES:
        (a, b), (rows, columns) = pair(shape, "f"), shape
        for key in (np.s_[:rows, :columns], np.s_[:rows, ::2], np.s_[::-2, :columns]):
            for where, dtype in ((True, "f"), (a > 50, "f"), (True, ">f")):
                ours, theirs = np.zeros((2, 2 * rows, 2 * columns), dtype)
                opskit.subtract(a, b, out=ours[key], where=where)
                np.subtract(a, b, out=theirs[key], where=where)
                assert_array_equal(ours, theirs)
        expected = a - b
        assert_array_equal(opskit.subtract(a, b, out=a), expected)


def in_place(a, b):
    a[:, 1:] += b[:, 1:] * a[:, :1]


FUNCTIONS = {
    "with positions": lambda a, b: a * b + np.arange(a.size).reshape(a.shape),
    "in place": in_place,
    "beside columns": lambda a, b: np.stack([a + b, a - b], -1),
    "before a reduction": lambda a, b: (c := a - b) - c.max(axis=1, keepdims=True),
    "with a stencil": lambda a, b: (c := np.sqrt(a + b))[2:] - c[:-2],
    "with an error": lambda a, b: a / (b - b[-1, -1]),
}


@pytest.mark.filterwarnings("default::RuntimeWarning")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_fused(target, name):
    for shape in SHAPES:
        assert_fuses(FUNCTIONS[name], lambda shape=shape: pair(shape, "d"))


def test_planes_are_transposed_one_by_one(target, monkeypatch):
    bands, plan = [], transposes.plan_bands
    monkeypatch.setattr(
        "opskit.backends.cpu.stage_loops.plan_bands",
        lambda fields, *rest: (plan(fields, *rest), bands.append(fields[BAND])),
    )
    x = np.arange(7 * 45 * 21 * 13, dtype="i").reshape(7, 45, 21, 13)
    assert_fuses(lambda x: (x + 1).transpose(0, 2, 3, 1).copy(), lambda: [x])
    assert bands == [16]

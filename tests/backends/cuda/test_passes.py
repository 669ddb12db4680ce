"""However a reduction is cut into passes and threads, it has the CPU's bits."""

import math
from unittest.mock import patch

import numpy as np
import pytest

import opskit
from opskit.backends.cuda import codegen, reduction, strides
from opskit.runtime.plan_cache import plans
from tests.support.oracle import assert_same_bits, outcome

SHAPES = [(1, 70_001, 1), (3, 9000, 1), (2, 2100, 3), (5, 333, 600), (700, 19, 1)]


@pytest.mark.parametrize(("threads", "depth"), [(1, 7), (300, 2), (2**17, 4)])
def test_any_subtrees(threads, depth, gpu, monkeypatch):
    monkeypatch.setattr(reduction, "MIN_THREADS", threads)
    monkeypatch.setattr(reduction, "MAX_DEPTH", depth)
    monkeypatch.setattr(codegen, "MAX_BLOCKS", 3)
    for shape in SHAPES:
        a = np.random.default_rng(0).normal(size=math.prod(shape)).reshape(shape)[:, ::-1]
        for function in (opskit.add.reduce, opskit.argmax):
            with patch.dict(plans, clear=True):
                ours = gpu.to_host(function(gpu.to_device(a), 1))
            with opskit.options(engine="serial"):
                assert_same_bits(ours, function(a, 1))


def test_a_result_with_gaps(gpu):
    a = np.arange(2.0 * 3 * 600 * 4).reshape(2, 3, 600, 4)
    for out in (np.zeros((2, 3, 8))[..., ::2], np.zeros((2, 5, 4))[:, 1:4]):
        total = opskit.add.reduce(gpu.to_device(a), 2, out=gpu.to_device(out))
        assert np.array_equal(gpu.to_host(total), a.sum(2))


@pytest.mark.parametrize("limit", [strides.MAX_NARROW, 0], ids=["32 bits", "64 bits"])
def test_the_inside_of_a_grid_needs_no_division(limit, gpu, monkeypatch):
    monkeypatch.setattr(strides, "MAX_NARROW", limit)
    inside = np.random.default_rng(0).normal(size=(5, 40, 70 + bool(limit)))[:, 1:-1, -2:0:-1]
    ours = gpu.to_host(opskit.add.reduce(gpu.to_device(inside), (1, 2)))
    with opskit.options(engine="serial"):
        assert_same_bits(ours, opskit.add.reduce(inside, (1, 2)))
    if gpu.emulator:
        assert "div." not in gpu.emulator.launches[-1][-1]


def test_partial_results_outlive_a_wait_within_the_launch(gpu, monkeypatch):
    from opskit.backends.cuda import driver as cuda

    x = gpu.to_device(np.ones(9000))
    monkeypatch.setattr(cuda, "MAX_KEPT_SCRATCH", 0)
    vars(cuda.stream().device).pop("item_numbers", None)  # whose upload waits
    assert gpu.to_host(opskit.add.reduce(x)) == 9000


def scaled(x, own):
    return np.log(own.sum(x, 1, keepdims=True) * 0.5).astype("f")


def flipped(x, own):
    return np.negative(own.sum(x, 1)[::-1])


def used_twice(x, own):
    return np.negative(total := own.sum(x, 1)), total


@pytest.mark.parametrize(("function", "more"), [(scaled, 0), (flipped, 1), (used_twice, 1)])
def test_the_last_pass_computes_a_short_stage_of_its_totals(function, more, gpu):
    a = np.random.default_rng(0).normal(size=(3, 700, 4))
    x, fused = gpu.to_device(a), opskit.fuse(function)
    ours = outcome(lambda: np.array(gpu.to_host(fused(x, opskit))))
    with opskit.options(engine="serial"):
        theirs = outcome(lambda: np.array(function(a, opskit)))
    assert_same_bits(ours.result, theirs.result)
    assert ours.warnings == theirs.warnings
    if gpu.emulator:
        launches = len(gpu.emulator.launches)
        opskit.add.reduce(x, 1)
        assert launches == len(gpu.emulator.launches) - launches + more

"""`vectorize` on the GPU: its rules for types, its arguments and its branches are the CPU's."""

import numpy as np
import pytest

import opskit
from tests.jit.test_bodies import rarely_costly
from tests.jit.test_operators import affine
from tests.jit.test_types import RULES
from tests.support.loops import sampled
from tests.support.oracle import assert_same_outcome, outcome

CASES = {
    "a costly branch": (rarely_costly, np.linspace(-1, 5, 601), {}),
    "default arguments": (affine, np.linspace(-1, 5, 9, dtype="f"), {"clip": 7.0, "order": 2}),
    "a range": (lambda x: x in range(-4, 2**62, 3), np.arange(-9, 9), {}),
    "rounding": (lambda t: round(t, -1), np.array([2**62 + 5, 15, 25, -15, -26]), {}),
}


@pytest.mark.parametrize("number", sampled(list(range(len(RULES))), 2))
def test_the_rules_for_types(number, gpu):
    function, given, expected = RULES[number]
    assert repr(opskit.vectorize(function)(*given)) == repr(expected)


def test_a_uint64_never_changes_a_sign(gpu):
    operands = gpu.to_device(np.uint64([1])), gpu.to_device(np.int64([-1]))
    with pytest.raises(OverflowError, match="a uint64 meets a signed integer"):
        opskit.vectorize(lambda a, b: a * b)(*operands)


@pytest.mark.parametrize("name", sampled(list(CASES), 2))
def test_the_cpus_outcome(name, gpu):
    function, x, keywords = CASES[name]
    op = opskit.vectorize(function)
    ours = outcome(lambda: gpu.to_host(op(gpu.to_device(x), **keywords)).copy())
    with opskit.options(engine="serial"):
        assert_same_outcome(ours, outcome(op, x, **keywords))
    assert ours.result.shape == x.shape

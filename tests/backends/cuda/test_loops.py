"""Each kernel's record on the GPU: it compiles, assembles, and gives the CPU's bits and errors."""

from collections import defaultdict

import numpy as np
import pytest

import opskit
from tests.frontend.test_cases import CASES
from tests.frontend.test_functions import DTYPES, draw, fitting
from tests.kernels.test_division import FAMILY
from tests.kernels.test_loops import check_values, samples
from tests.support import accuracy
from tests.support.digests import digest, pinned
from tests.support.loops import EXACT_LOOPS, LOOPS, sampled
from tests.support.oracle import (
    assert_matches_numpy,
    assert_same_bits,
    assert_same_outcome,
    error_flags,
    outcome,
)
from tests.support.values import ordinary

DIVISIONS = [loop for loop in EXACT_LOOPS if loop.name in (*FAMILY, "divide", "nextafter")]
OTHERS = [loop for loop in EXACT_LOOPS if loop not in DIVISIONS]
UNPINNED = [loop for loop in LOOPS if loop.kernel.ulp is not None and str(loop) not in pinned()]
UNDERFLOW = 4


def errors_of(function, operands):
    return error_flags(function, *operands, under="ignore") & ~UNDERFLOW


def check_errors(ours, theirs, operands):
    """Elements with the same errors go together, and some alone, lest one hide another."""
    kinds = defaultdict(list)
    for at in range(operands[0].size):
        kinds[errors_of(theirs, [x[at : at + 1] for x in operands])].append(at)
    for bits, members in kinds.items():
        alone = [[at] for at in members[:: 1 + len(members) // 30]] if bits else []
        for chosen in (members, *alone):
            part = [x[chosen] for x in operands]
            assert errors_of(ours, part) == bits, part


@pytest.mark.parametrize("loop", [*sampled(DIVISIONS, 6), *sampled(OTHERS, 10)])
def test_exact_loop(loop, gpu):
    ours, theirs = getattr(opskit, loop.name), getattr(np, loop.name)
    for operands in samples(loop):
        assert opskit.explain(ours, *operands).engine == "cuda"
        check_values(loop, operands)
    check_errors(ours, theirs, next(samples(loop)))


@pytest.mark.parametrize("loop", sampled(accuracy.LOOPS, 4))
def test_transcendental_loop(loop, gpu):
    assert digest(loop) == pinned()[str(loop)]
    values = np.array([0, 0.5, 1, -1, 3, -3, 6e4, np.inf, -np.inf, np.nan], loop.inputs[0])
    grid = [x.ravel() for x in np.meshgrid(*[values] * len(loop.inputs))]
    ours = accuracy.ours(loop.name)
    check_errors(ours, opskit.options(engine="parallel")(ours), grid)  # NumPy's vary by processor


@pytest.mark.parametrize("loop", sampled(UNPINNED, 1))
def test_inexact_complex_loop(loop, gpu):
    for operands in samples(loop):
        with np.errstate(all="ignore"):
            ours = getattr(opskit, loop.name)(*operands)
            with opskit.options(engine="parallel"):
                assert_same_bits(ours, getattr(opskit, loop.name)(*operands), operands)


@pytest.mark.parametrize("dtypes", sampled([(a, b) for a in DTYPES for b in DTYPES], 3))
def test_cast(dtypes, gpu):
    x = fitting(draw(dtypes[0]), dtypes[1])
    assert_matches_numpy("astype", x, dtypes[1])


@pytest.mark.parametrize("dtypes", sampled([(a, b) for a in "fd" for b in "IQ"], 1))
def test_a_float_wraps_into_an_unsigned_integer(dtypes, gpu):
    x = np.array([-1.5, -300, -(2.0**30), 2.0**31, 3 * 2.0**30], dtypes[0])
    assert opskit.astype(x, dtypes[1]).tolist() == [
        int(y) % 2 ** (8 * np.dtype(dtypes[1]).itemsize) for y in x
    ]


@pytest.mark.parametrize("dtype", sampled(DTYPES, 1))
def test_where_and_clip(dtype, gpu):
    x, y, z = (ordinary(dtype, 3000, np.random.default_rng(seed)) for seed in range(3))
    assert_matches_numpy("where", x > y, x, z)
    assert_matches_numpy("clip", x, y, z)


@pytest.mark.parametrize("name", sampled(list(CASES), 12))
def test_case(name, gpu):
    assert_same_outcome(outcome(CASES[name], opskit), outcome(CASES[name], np))

"""Each exact loop against NumPy: its bits and its floating-point exceptions."""

import sys

import numpy as np
import pytest

import opskit
from opskit.kernels.errors import TIME_OVERFLOW
from tests.support.loops import EXACT_LOOPS, sampled
from tests.support.oracle import assert_same_bits, error_flags, overflows
from tests.support.values import LAYOUTS, combinations, ordinary, random_bits

SIZE = 20_011  # several tiles for each thread, and a tail
# Windows' C library raises floating-point exceptions in these that IEEE 754 does not have.
NOISY = {"divmod", "floor_divide", "fmod", "remainder", "ldexp", "spacing"}


def promised(loop, operands):
    """The operands, less those for which the contract does not promise NumPy's answer."""
    keep = np.ones(operands[0].shape, bool)
    if loop.name == "nextafter" and loop.codes[0] == "e":
        keep = (operands[0] != 0) | (operands[1] != 0)  # NumPy is wrong; see test_cases.py
    elif loop.name in ("maximum", "minimum", "fmax", "fmin") and loop.codes[0] in "efd":
        keep = (operands[0] != 0) | (operands[1] != 0)  # the sign of a tie between zeros
    elif loop.name == "reciprocal" and loop.inputs[0].kind in "iu":
        keep = operands[0] != 0
    elif loop.name == "power":
        keep = operands[1] >= 0  # raises; see test_exact.py
    elif loop.kernel.raises & TIME_OVERFLOW:
        keep = ~overflows(getattr(np, loop.name), *operands)  # see test_times.py
    return [x[keep] for x in operands]


def samples(loop):
    rng = np.random.default_rng(0)
    yield promised(loop, combinations(*loop.inputs))
    for draw in (ordinary, random_bits):
        yield promised(loop, [draw(dtype, SIZE, rng) for dtype in loop.inputs])


def check_values(loop, operands):
    with np.errstate(all="ignore"):
        ours, theirs = (getattr(module, loop.name)(*operands) for module in (opskit, np))
    assert_same_bits(ours, theirs, operands)


def check_errors(loop, operands, under):
    """Element by element, so that one element's exception cannot hide another's."""
    functions, heard = [getattr(x, loop.name) for x in (opskit, np)], ~(4 * (under == "ignore"))
    is_noisy = sys.platform == "win32" and (loop.name in NOISY or loop.codes in ("md->m", "dm->m"))
    for at in range(operands[0].size):
        one = [x[at : at + 1] for x in operands]
        ours, theirs = (error_flags(f, *one, under=under) & heard for f in functions)
        assert ours == (theirs & ours if is_noisy else theirs), one


@pytest.mark.parametrize("loop", EXACT_LOOPS, ids=str)
def test_loop_matches_numpy(loop, target):
    for operands in samples(loop):
        assert opskit.explain(getattr(opskit, loop.name), *operands).engine != "numpy"
        check_values(loop, operands)
    check_errors(loop, next(samples(loop)), under="ignore")


@pytest.mark.parametrize(
    "loop", sampled([loop for loop in EXACT_LOOPS if set(loop.codes) & set("efd")], 12)
)
def test_underflow_matches_numpy(loop):
    with opskit.options(engine="serial"):
        for operands in samples(loop):
            check_errors(loop, [x[:2500] for x in operands], under="call")


@pytest.mark.parametrize("loop", sampled([x for x in EXACT_LOOPS if len(x.inputs) == 2], 12))
def test_scalar_operands_and_layouts(loop):
    x, y = promised(loop, [ordinary(d, SIZE, np.random.default_rng(1)) for d in loop.inputs])
    with opskit.options(engine="serial"):
        for arrange in LAYOUTS.values():
            check_values(loop, [arrange(x), y[0]])

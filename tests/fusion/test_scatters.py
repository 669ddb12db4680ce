"""`bincount`, `histogram` and `ufunc.at`, whose pending operands are computed block by block."""

import gc
import tracemalloc
import warnings
import weakref
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import opskit
from opskit.backends import streams
from tests.support.fused import assert_fuses, defined
from tests.support.oracle import assert_same_bits

SIZE = 2**20 + 77


function_of = partial(defined, "x, w, i, t", names={"np": np, "opskit": opskit})


def arguments(size=SIZE):
    rng = np.random.default_rng(0)
    return rng.random(size), rng.normal(size=size), rng.integers(0, 90, size), rng.random((100, 3))


STREAMED = [
    "return np.bincount((x * 100).astype(int))",
    "return np.bincount((x * 100).astype(int), weights=w * x, minlength=120) / 2",
    "return np.bincount(np.arange(len(x)) // 1000, w)",
    "return opskit.bincount(i, t[i, 0] * (w - w.max()))",
    "return np.histogram(np.sqrt(x * x + w * w), 50)",
    "return np.histogram((x - w)[77:].reshape(64, -1), np.linspace(-1, 1, 9), density=True)",
    "return np.histogram(x * 2, 7, (0, 1), weights=(w * w).astype('f'))",
    "np.add.at(t, (x * 100).astype(int), (w * x)[:, None] * [1, 2, 3])",
    "np.add.at(t, (i - 50, i % 3), x / w)\nreturn t[3, 1] + 1, t.sum(0)[0] > 0",
    "np.maximum.at(t[:, 1], i, w * 3)",
    "g = np.zeros((128, 128))\nnp.subtract.at(g.T, (i, (x * 128).astype(int)), w)\nreturn g * 2",
    "np.add.at(t[:, 0], i[None] + 1, 1)",
    "k = i % 3\nnp.add.at(t, (k[1:], k[:-1]), 1)",
    "np.add.at(t, i + 1, 0.1)\nnp.add.at(t, i * 1, 0.3)",
]
OTHERS = [
    "k = i * 2\nreturn np.bincount(k, w * 2), k",
    "k = i * 2\nreturn np.bincount(k, 1 - x) + np.bincount(k, x * x)",
    "return np.bincount(i - 1)",
    "return np.bincount(x * 2)",
    "return np.bincount(i * 1, (w * 2)[1:])",
    "return np.bincount(i // (i % 7), 1 / np.floor(x * 1e5))",
    "return np.bincount(i, t[i + 11, 0])",
    "return np.histogram(x * 2, 'sqrt'), np.histogram(w * 2, [-1, 0, 0.1, 5])",
    "return np.histogram(1 / np.floor(x * 1e5))",
    "return np.histogram(x / 0, 3, (0, 1), density=True)",
    "return np.histogram(np.roll(x, 5) + 1, 4, (w.min(), w.max() * 2), weights=w * 2)",
    "np.add.at(t, i + 11, w[:, None] * 2)",
    "np.add.at(t[:, 0], i * 1, t[i + 11, 1])",
    "np.add.at(t[:, 0], i, t[i, 0] * 1e-9)",
    "np.add.at(t[:, 0], i, x * 1e308 / np.floor(x * 1e5))",
    "np.add.at(w, i * 2, w)",
    "y = w * 2\nnp.add.at(y, i * 9, y[::-1] + x)\nreturn y",
    "y = w * 2\nsome = y[i < 5]\nnp.add.at(y, i * 9, x)\nreturn y, some",
    "y, z = w * 2, w * 2\nnp.add.at(y, i * 9, z)\nreturn y, z + 1",
    "w += 1\nnp.add.at(t[:, 0], i + 1, w * 2)\nw += t[3, 0]",
    "np.add.at(np.broadcast_to(w * 2, (2, len(w))), i % 2, 1 + x[:1, None])",
    "np.multiply.at(t[:, 0], i + 1, 1 + x / 1e9)",
    "try:\n    np.add.at(t, i + 11, 1)\nexcept IndexError:\n    return np.bincount(i * 2)",
    "with np.errstate(divide='raise'):\n    v = 1 / np.floor(x * 1e5)\nnp.add.at(t[:, 0], i, v)",
    "a = np.bincount(i - 1)\nw += 1",
    "v = np.zeros(len(w))\nreturn np.bincount(i, v + w), v",
    "g = np.zeros(10_000)\nnp.add.at(g, i, g[i + 1] + w)\nreturn g",
    "return np.histogram(1 / np.floor(x * 1e3), 4, (1, 0))",
    "return np.histogram(x + np.nan, 4, weights=t[i + 11, 0])",
    "return np.histogram([[x * 2, w * 2]], 5)",
    "return np.histogram(1 / np.floor(x * 1e3) > 1, 2)",
    "np.add.at(t[:, 0], i, 1 / np.floor(x * 1e3) * 1j)",
    "edges = np.linspace(0, 2, 5)\nreturn np.histogram(x * 2, edges)[1] is edges",
]


@pytest.mark.parametrize("lines", STREAMED)
def test_no_operand_is_stored(lines):
    function, inputs = function_of(lines), arguments(4 * SIZE - 3 * 77)
    fused = opskit.fuse(function, strict=True)
    with opskit.options(threads=2):
        assert_fuses(function, arguments, strict=True)
        fused(*inputs)
        tracemalloc.start()
        fused(*inputs)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < inputs[0].nbytes / 3


@pytest.mark.parametrize("lines", STREAMED + OTHERS)
def test_the_same_outcome_in_small_blocks(lines, interpreted, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK", 2**16 if "histogram" in lines else 2**11)
    size = 8 * streams.BLOCK + 77 * (1 + 64)
    assert_fuses(function_of(lines), lambda: arguments(size))


@pytest.mark.parametrize("bins", [5, 2.5])
def test_no_cycle_keeps_an_argument(bins):
    function, x = opskit.fuse(lambda x: np.histogram(x * 2, bins)), arguments()[0]
    gc.disable()
    try:
        with suppress(TypeError):
            function(x)
        x = weakref.ref(x)
        assert x() is None
    finally:
        gc.enable()


def test_a_warning_that_is_an_error_leaves_the_table_alone():
    function = opskit.fuse(function_of("np.add.at(t[:, 0], i, 1 / (np.arange(len(x)) - 2**20))"))
    *inputs, table = arguments()
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="divide"):
        function(*inputs, table)
    assert_same_bits(table, arguments()[-1])


def test_random_draws_keep_their_places_in_the_stream():
    def function(rng):
        return np.histogram(rng.normal(size=SIZE) * 2, 20)[0], rng.random(3)

    ours, theirs = (f(opskit.random.default_rng(1)) for f in (opskit.fuse(function), function))
    assert_same_bits(ours, theirs)

"""Every kernel is a Numba gufunc: stock `guvectorize` compiles it, to the same bits."""

from unittest.mock import patch

import numpy as np
import pytest

import opskit
from opskit.backends.cpu import compilation, launcher
from opskit.runtime.plan_cache import plans
from tests.support.loops import sampled
from tests.support.oracle import assert_same_outcome, outcome

X = np.random.default_rng(0).normal(0, 30, (300, 70))
X[::7, ::9] = 0, np.inf, np.nan, 1e300, -1e-310, 1, -1, 2**53


def steps_to_one(n):
    count = 0
    while n > 1:
        n, count = n // 2 if n % 2 == 0 else 3 * n + 1, count + 1
    return count


CALLS = {
    "remainder": lambda: opskit.remainder(X, X[::-1]),
    "draw": lambda: opskit.random.default_rng(1).integers(10**9, size=5000),
    "accumulate": lambda: opskit.add.accumulate(X),
    "sum": lambda: opskit.add.reduce(X, axis=1),
    "fuse": lambda: opskit.fuse(lambda x: (x[1:] - x[:-1]) * 2)(np.tile(X, (9, 9))),
    "vectorize": lambda: opskit.vectorize(steps_to_one)(np.arange(5000)),
    "exp": lambda: opskit.exp(X.clip(-99, 99).astype("f")),
    "median": lambda: opskit.nanmedian(X.astype("f"), axis=0),
    "histogram": lambda: opskit.histogram(X, [-9, 0, 1, 2, 50]),
    "sin": lambda: opskit.sin(X),
    "power": lambda: opskit.power(X, X[0]),
    "floor_divide": lambda: opskit.floor_divide(np.arange(5000), np.arange(-9, 4991)),
    "complex": lambda: opskit.sqrt(X.view("D")),
    "cast": lambda: opskit.astype(X, "e"),
    "where": lambda: opskit.add(X, 1, where=X > 0, out=np.zeros_like(X)),
    "rejection": lambda: opskit.random.default_rng(1).gamma(2.5, size=5000),
    "extremum": lambda: opskit.maximum.reduce(X, axis=0),
}


@pytest.mark.parametrize("name", [*CALLS][:9] + sampled([*CALLS][9:], 0))
def test_stock_guvectorize_gives_the_same_bits(name, target):
    short_way, compiled = compilation.entries, []

    def entries(source, target):
        if target != "parallel":
            return short_way(source, target)
        compiled.append(loop := compilation.stock_entry(source, "parallel"))
        return {"serial": loop, "parallel": loop}

    uncached = patch.object(launcher, "_loops", launcher._loops.__wrapped__)
    with patch.object(compilation, "entries", entries), uncached, patch.dict(plans, clear=True):
        stock = outcome(CALLS[name])
    assert compiled
    assert stock.error is None
    assert_same_outcome(stock, outcome(CALLS[name]))

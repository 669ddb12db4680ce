"""No cache, plan or warning keeps a user's array once a call is over."""

import gc
import weakref
from contextlib import suppress

import numpy as np
import pytest

import opskit
from opskit.frontend.operators import Operator

ROWS = iter(range(40, 10**6))  # a new shape each time, since a plan is made from its first call
SECOND_ARGUMENT = {"astype": "f", "quantile": 0.5, "percentile": 50}
NO_ARRAYS = {"FusionError", "accelerate", "explain", "fuse", "options", "random", "special"}
PUBLIC = {
    name: function
    for module in (opskit, opskit.special)
    for name, function in vars(module).items()
    if name in {*module.__all__, "all", "any", "max", "min", "sum"} - {*NO_ARRAYS, "vectorize"}
}


def assert_forgotten(call, count, code="d"):
    shape = next(ROWS), 8
    arrays = [np.ones(shape, code) for _ in range(count)]
    references = list(map(weakref.ref, arrays))
    with np.errstate(all="ignore"):
        call(*arrays)
    del arrays
    if any(each() is not None for each in references):
        gc.collect()
    assert all(each() is None for each in references)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_function(name, target):
    function = PUBLIC[name]
    if isinstance(function, Operator):
        takes_floats = name not in ("ldexp", "isnat") and any("d" in x for x in function.types)
        code = "d" if takes_floats else "m8[s]" if name == "isnat" else "l"
        assert_forgotten(function, function.nin, code)
    elif (second := SECOND_ARGUMENT.get(name.removeprefix("nan"))) is not None:
        assert_forgotten(lambda x: function(x, second), 1)
    elif name == "bincount":
        assert_forgotten(lambda x, y: function(x.ravel(), y.ravel()), 2, "l")
    else:
        assert_forgotten(
            function, {"where": 3, "clip": 3, "allclose": 2, "array_equal": 2}.get(name, 1)
        )


def refused(x, y):
    with suppress(ValueError):
        opskit.add(x, y[1:], out=x)


RNG = opskit.random.default_rng(0)
CALLS = {
    "out": lambda x, y: opskit.add(x, x, out=y),
    "where": lambda x, y: opskit.add(x, 1, out=y, where=x > 0),
    "overlap": lambda x, y: opskit.add(x[1:], y[1:], out=x[:-1]),
    "refused": refused,
    "reduce": lambda x, y: opskit.add.reduce(x, out=y[0]),
    "accumulate": lambda x, y: opskit.add.accumulate(x, out=y),
    "accumulate with gaps": lambda x, y: opskit.add.accumulate(x[::2], out=y[::2]),
    "outer": lambda x, y: opskit.add.outer(x[0], y[0]),
    "at": lambda x, y: opskit.add.at(x, np.arange(len(x)), y),
    "explain": lambda x, y: opskit.explain(opskit.add, x, y),
    "fuse": opskit.fuse(lambda x, y: (x * y).sum(axis=0) + np.cumsum(y, axis=0)),
    "vectorize": opskit.vectorize(lambda x, y: x - y),
    "parameters of a draw": RNG.normal,
    "output of a draw": lambda x, y: RNG.random(out=x),
    "shuffle": lambda x, y: RNG.shuffle(x),
    "choice": lambda x, y: RNG.choice(x, 3),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_another_way_in(call, target):
    assert_forgotten(call, 2)


class Overriding:
    def __array_ufunc__(self, *_):
        return 0


@pytest.mark.parametrize(
    "call",
    [
        opskit.median,
        opskit.where,
        lambda x: opskit.remainder(x, Overriding()),
        lambda x: opskit.histogram(x, [0, 1, 5], weights=x),
    ],
)
def test_a_call_that_falls_back_leaves_no_cycle(call):
    gc.disable()
    try:
        call(x := np.ones(9))
        reference = weakref.ref(x)
        del x
        assert reference() is None
    finally:
        gc.enable()

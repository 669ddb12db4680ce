"""Lazy draws hold the numbers of a draw in memory, however they are chunked."""

import numpy as np
import pytest

from opskit.random import Generator
from tests.support.stream import Stream

da = pytest.importorskip("dask.array")

SHAPE = (6, 35, 41)
DRAWS = {
    "32-bit words": lambda g, **lazy: g.integers(3, 100, SHAPE, **lazy),
    "128-bit words": lambda g, **lazy: g.integers(3 * 2**61, size=SHAPE, **lazy),
    "array bounds": lambda g, **lazy: g.integers(-1, 3 ** np.arange(35)[:, None], SHAPE, **lazy),
    "fractions": lambda g, **lazy: g.random(SHAPE, **lazy),
    "uniform": lambda g, **lazy: g.uniform(np.arange(41), 50, SHAPE, **lazy),
    "normal": lambda g, **lazy: g.normal(np.arange(35)[:, None], 2, SHAPE, **lazy),
    "gamma": lambda g, **lazy: g.gamma(0.5, 2, SHAPE, **lazy),
    "poisson": lambda g, **lazy: g.poisson(np.arange(41), SHAPE, **lazy),
    "choice": lambda g, **lazy: g.choice(list("abc"), SHAPE, p=[0.3, 0, 0.7], **lazy),
    "sample": lambda g, **lazy: g.choice(10**6, SHAPE, False, **lazy),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize(
    "chunks", ["auto", (1, -1, -1), (4, 9, -1), (5, 20, 13), ((1, 0, 5), 34, 40)], ids=str
)
def test_chunks_change_nothing(draw, chunks):
    lazy, eager = Generator(0), Generator(0)
    drawn, expected = draw(lazy, chunks=chunks), draw(eager)
    assert lazy.state == eager.state
    assert (type(drawn), drawn.dtype) == (da.Array, expected.dtype)
    assert np.array_equal(drawn.compute(), expected)


@pytest.mark.parametrize("size", [None, (5, 7)])
def test_a_lazy_choice_along_an_axis_keeps_its_population(size):
    a = np.arange(24).reshape(2, 3, 4)
    lazy, eager = (
        Generator(6).choice(a, size, axis=1, chunks=2),
        Generator(6).choice(a, size, axis=1),
    )
    a[...] = 0
    assert lazy.shape == eager.shape
    assert np.array_equal(lazy.compute(), eager)


def test_two_draws_are_two_arrays():
    generator = Generator(1)
    first, second = (generator.random(99, chunks=10) for _ in range(2))
    assert (first != second).all().compute()


@pytest.mark.parametrize("size", [None, (), 0, (3, 0)])
def test_shapes_without_elements_or_axes(size):
    lazy = Generator(2).integers(100, size=size, chunks=-1)
    assert np.array_equal(lazy.compute(), Generator(2).integers(100, size=size))


def test_a_chunk_far_into_a_huge_array():
    huge = Generator(3).integers(100, size=2**34 + 5, chunks=((2**34 - 3, 8),))
    expected = [Stream(3).below(100, i) for i in range(2**34 - 3, 2**34 + 5)]
    assert huge.blocks[1].compute().tolist() == expected


def test_chunks_that_do_not_fit_are_refused():
    generator = Generator(4)
    with pytest.raises(ValueError, match="do not add up"):
        generator.random(10, chunks=((3, 3),))
    assert generator.state == Generator(4).state


@pytest.mark.exhaustive
def test_other_processes_draw_the_same():
    lazy = Generator(5).integers(100, size=(9, 9), chunks=5)
    computed = lazy.compute(scheduler="processes", num_workers=1)
    assert np.array_equal(computed, Generator(5).integers(100, size=(9, 9)))

"""Splitting loops."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opskit.ir.loops import Extent, Loop, Nest

RESTS = ["tail", "mask"]


def visits(nest, **symbols):
    lines, depth = nest.lines()
    seen = []
    exec("\n".join([*lines, "    " * depth + "seen.append(i)"]), {"seen": seen, **symbols})
    return seen


@given(st.integers(0, 70), st.integers(0, 5), st.integers(1, 6), st.booleans(), st.data())
def test_every_index_is_visited_once_in_order(number, k, f, symbolic, data):
    nest = Nest.over("i", number, *["k"] * symbolic)
    for depth in range(data.draw(st.integers(0, 4))):
        loops = [each.name for each in nest.statements if isinstance(each, Loop)]
        factor = data.draw(st.integers(1, 17) | st.sampled_from(["f", Extent.of(2, "f")]))
        name, rest = data.draw(st.sampled_from(loops)), data.draw(st.sampled_from(RESTS))
        nest = nest.split(name, factor, (f"outer{depth}", f"inner{depth}"), rest)
    assert visits(nest, k=k, f=f) == list(range(number * k if symbolic else number))


@pytest.mark.parametrize("second", ["a", "b"])
@pytest.mark.parametrize("rest", RESTS)
def test_an_even_split_has_neither_mask_nor_tail(second, rest):
    nest = Nest.over("i", 64, "k").split("i", 16, ("a", "b"), rest)
    nest = nest.split(second, 4, ("c", "d"), rest)
    assert not nest.masked
    assert "min" not in "".join(nest.lines()[0])
    assert visits(nest, k=3) == list(range(192))


def test_a_tail_that_divides_evenly_needs_no_mask():
    nest = Nest.over("i", 4, "k").split("i", 16, ("a", "b"), "tail")
    assert not nest.split("b", 4, ("c", "d"), "mask").masked
    assert nest.split("b", 8, ("c", "d"), "mask").masked


def test_bad_splits_are_refused():
    with pytest.raises(ValueError, match="positive factor"):
        Nest.over("i", 8).split("i", 0, ("a", "b"), "mask")
    with pytest.raises(ValueError, match="no loop named 'j'"):
        Nest.over("i", 8).split("j", 2, ("a", "b"), "mask")

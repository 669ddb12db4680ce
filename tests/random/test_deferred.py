"""A deferred draw, added to another graph, gives the numbers of the plain call."""

import numpy as np
import pytest

import opskit
from opskit.backends.planning import plan_for
from opskit.ir.builder import Builder
from opskit.random import Generator
from opskit.random.deferred import defer, is_elementwise
from opskit.random.graphs import add_draw
from opskit.runtime.options import current


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize(
    ("name", "args"), [("integers", (3, 99)), ("normal", (-1, 2)), ("poisson", (30,))]
)
def test_the_nodes_give_the_plain_numbers(name, args, in_order):
    deferred, plain = Generator(0), Generator(0)
    draw = defer(getattr(deferred, name), *args, size=5000)
    expected = getattr(plain, name)(*args, size=5000)
    assert deferred.state == plain.state

    order, builder = np.arange(5000)[:: 1 if in_order else -1], Builder()
    index = builder.index() if in_order else builder.load(1, order.dtype)
    scalars = [builder.scalar(slot, x.dtype) for slot, x in enumerate(draw.operands, 2)]
    builder.store(0, add_draw(builder, draw.method, index, scalars))
    operands = [np.empty(draw.shape, draw.dtype), order, *draw.operands]
    plan_for(builder.finish(), operands, current.get(), 1, "C").run(operands)
    assert np.array_equal(operands[0], expected[order])


def test_only_a_fresh_array_is_deferred():
    generator, out = Generator(1), np.zeros(3)
    assert defer(generator.random) == Generator(1).random()
    assert defer(generator.random, out=out) is out
    assert all(map(is_elementwise, (generator.random, opskit.random.randint)))
    assert not any(map(is_elementwise, (generator.random_, generator.spawn, [])))

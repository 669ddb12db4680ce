"""The guards that comparing extents leaves."""

import operator
import random
from itertools import product

import pytest

from opskit.schedule.sizes import MISS, Script, Size, active

RELATIONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge


def random_comparison(rng):
    a, b, c = (rng.choice([0, 1, 1, -1, 2, -3]) for _ in range(3))
    relation, bound = rng.choice(RELATIONS), rng.randint(-8, 8)
    return lambda m, n: relation(a * m + b * n + c * m * n * (a == 0), bound)


@pytest.mark.parametrize("seed", range(4))
def test_a_trace_admits_just_the_values_that_compare_alike(seed):
    rng = random.Random(seed)
    for _ in range(50):
        present, bounds, guards = (rng.randint(0, 6), rng.randint(0, 6)), {}, []
        comparisons = [random_comparison(rng) for _ in range(6)]
        expected = [each(*present) for each in comparisons]
        for at in (0, 3):  # the second edge relies on what the first has checked
            token = active.set(script := Script(present, bounds))
            found = [each(Size.at(0), Size.at(1)) for each in comparisons[at : at + 3]]
            active.reset(token)
            assert found == expected[at : at + 3]
            guards.append(script.compile("v", "return True"))
        for values in product(range(8), repeat=2):
            passes = all(guard(list(values)) is not MISS for guard in guards)
            assert passes == ([each(*values) for each in comparisons] == expected)

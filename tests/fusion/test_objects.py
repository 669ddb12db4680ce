"""The constructors and operator methods of users' classes fuse, and mean what they meant."""

import weakref
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np
import pytest

import opskit
from tests.support.fused import assert_fuses, defined


class Arithmetic:
    __slots__ = ()
    __array_ufunc__ = None

    def __add__(self, other):
        if not isinstance(other, Arithmetic):
            return NotImplemented
        return type(self)(self.x + other.x, self.y + other.y)

    def __mul__(self, factor):
        return type(self)(self.x * factor, y=self.y * factor)

    __rmul__ = __mul__

    def __neg__(self):
        return self * -1

    def __getitem__(self, key):
        return type(self)(self.x[key], self.y[key])

    def dot(self, other):
        return self.x * other.x + self.y * other.y


class Plain(Arithmetic):
    def __init__(self, x, y):
        self.x, self.y = x, y


class Slotted(Arithmetic):
    __slots__ = ("x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y


@dataclass(frozen=True)
class Frozen(Arithmetic):
    x: np.ndarray
    y: np.ndarray


class Pair(NamedTuple):
    x: np.ndarray
    y: np.ndarray


def pair():
    return [np.arange(12.0), np.arange(12.0)[::-1] % 5]


@pytest.mark.parametrize("kind", [Plain, Slotted, Frozen])
def test_vectors_fuse_into_one_kernel(interpreted, kind):
    def reflect(a, b):
        ray, normal = kind(a + 1, b), kind(b * 2, a)
        ray += -(2 * (ray.dot(normal) * normal))
        return ray[::-1]

    said = opskit.explain(opskit.fuse(reflect), *pair())
    assert len(said.kernels) == 1 and not said.breaks
    ours, theirs = opskit.fuse(reflect)(*pair()), reflect(*pair())
    assert type(ours) is kind and type(ours.x) is np.ndarray
    assert np.array_equal([ours.x, ours.y], [theirs.x, theirs.y])


def test_a_named_tuple_is_no_graph_break(interpreted):
    def function(a, b):
        x, y = both = Pair(a + 1, y=b * 2)
        return Pair(x * both.y, y - both[0])

    assert_fuses(function, pair)
    assert len(opskit.explain(opskit.fuse(function), *pair()).kernels) == 1


class Checked:
    def __init__(self, x):
        self.x = x

    def __setattr__(self, name, value):
        vars(self)[name] = type(value).__name__


class Returning:
    def __init__(self, x):
        return x


class Declining:
    asked = 0

    def __add__(self, other):
        self.asked += 1
        return NotImplemented


class Eager(Plain):
    def __radd__(self, other):
        return "the subclass comes first"


def declined(a, b):
    operand = Declining()
    try:
        return operand + (a + 1)[:1].item()
    except TypeError as error:
        return str(error), operand.asked


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: astuple(Frozen(a + 1, b)),
        lambda a, b: vars(Plain(a + 1, [b * 2])),
        lambda a, b: Checked(a + 1).x,
        lambda a, b: Returning(a + 1),
        lambda a, b: Plain(a + 1),
        lambda a, b: Pair(a + 1),
        lambda a, b: Plain(a + 1, b) + 1,
        lambda a, b: Plain(a + 1, b) + Eager(a, b),
        lambda a, b: Plain(a + 1, b) + a * 2,
        lambda a, b: a * 2 + Plain(a + 1, b),
        declined,
    ],
)
def test_other_code_and_errors_are_as_in_python(interpreted, function):
    assert_fuses(function, pair)


def painted(image, mask):
    image[mask] = (1, 2, 3)
    image[~mask] = image[0, 0] * 2
    return image[mask] + 1


def test_a_mask_on_the_leading_axes(interpreted):
    assert_fuses(painted, lambda: [np.ones((5, 4, 3)), np.arange(20).reshape(5, 4) % 3 == 0])


class Lease:
    def __init__(self, a):
        self.a = a

    def __del__(self):
        self.a[:] = 0


def doubled_under_a_lease(a):
    lease = Lease(a)
    return lease.a * 2 + 1


@pytest.mark.parametrize(
    "source",
    [
        "o = Lease(a); y = a * 2 + 1; del o; return y, a + 1",
        "o = Lease(a); y = a * 2 + 1; o = None; return y, a + 1",
        "o = Lease(a); y = a * 2 + 1; o = y * 2; return o, a + 1",
        "o = Lease(a); o = np.ones(9000) * 2; return a[0] * o",
        "o = Lease(a); p = o; o = 0; y = a + 1; p = np.sqrt(y); return p + a",
        "return doubled(a) + a",
        "o = {1}; finalize(o, a.fill, 0); y = a * 2; o = y + 1; return o + a",
    ],
)
def test_a_finaliser_writes_in_its_turn(interpreted, source):
    names = {"np": np, "Lease": Lease, "doubled": doubled_under_a_lease}
    function = defined("a", source, names | {"finalize": weakref.finalize})
    with opskit.options(engine="auto"):
        assert_fuses(function, lambda: [np.ones(9000)])

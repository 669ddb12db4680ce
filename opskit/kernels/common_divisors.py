"""Greatest common divisors and least common multiples. These loop, and so do not vectorise."""

import numpy as np

from opskit.kernels.extrema import larger, smaller
from opskit.kernels.primitives import Number, div, inlined, like, mul, sub, trailing_zeros, unsigned
from opskit.kernels.record import INTEGERS, kernel, loops
from opskit.kernels.signs import integer_absolute

BINARY = loops("xx->x", INTEGERS)


@inlined
def _size(x: Number) -> Number:
    return np.uint64(unsigned(integer_absolute(x)))


@inlined
def _gcd_of_sizes(x: Number, y: Number) -> Number:
    """Stein's method. One step of Euclid's comes first, for operands of very unequal size."""
    a, b = smaller(x, y), larger(x, y)
    if not a:
        return b
    b = sub(b, mul(div(b, a), a))
    if not b:
        return a
    common_twos = trailing_zeros(a | b)
    a, b = a >> trailing_zeros(a), b >> trailing_zeros(b)
    while a != b:
        twos = trailing_zeros(sub(a, b))  # the same for b - a, so it need not wait for the order
        a, b = smaller(a, b), sub(larger(a, b), smaller(a, b)) >> twos
    return a << common_twos


@kernel("gcd", BINARY, cost=25)
def gcd(x: Number, y: Number) -> Number:
    return like(x, _gcd_of_sizes(_size(x), _size(y)))


@kernel("lcm", BINARY, cost=25)
def lcm(x: Number, y: Number) -> Number:
    a, b = _size(x), _size(y)
    return like(x, mul(div(a, larger(_gcd_of_sizes(a, b), like(a, 1))), b))

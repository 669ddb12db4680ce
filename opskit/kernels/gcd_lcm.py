"""Greatest common divisors and least common multiples. These loop, so they get no SIMD code."""

import numpy as np

from opskit.kernels.extrema import larger, smaller
from opskit.kernels.primitives import Number, div, inlined, like, mul, sub, trailing_zeros, unsigned
from opskit.kernels.record import INTEGERS, kernel, loops
from opskit.kernels.signs import integer_absolute

BINARY = loops("xx->x", INTEGERS)


@inlined
def _magnitude(x: Number) -> Number:
    return np.uint64(unsigned(integer_absolute(x)))


@inlined
def _binary_gcd(x: Number, y: Number) -> Number:
    """Stein's algorithm, after one step of Euclid's in case one operand is far larger."""
    a, b = smaller(x, y), larger(x, y)
    if not a:
        return b
    b = sub(b, mul(div(b, a), a))
    if not b:
        return a
    common_twos = trailing_zeros(a | b)
    a, b = a >> trailing_zeros(a), b >> trailing_zeros(b)
    while a != b:
        twos = trailing_zeros(sub(a, b))  # b - a has as many, so this need not wait for the min
        a, b = smaller(a, b), sub(larger(a, b), smaller(a, b)) >> twos
    return a << common_twos


@kernel("gcd", BINARY, cost=25)
def gcd(x: Number, y: Number) -> Number:
    return like(x, _binary_gcd(_magnitude(x), _magnitude(y)))


@kernel("lcm", BINARY, cost=25)
def lcm(x: Number, y: Number) -> Number:
    a, b = _magnitude(x), _magnitude(y)
    return like(x, mul(div(a, larger(_binary_gcd(a, b), like(a, 1))), b))

"""Sums, products, moduli and roots of complex numbers.

A product's bound is in ULP of its modulus, since one part may cancel to nothing. The other
bounds hold for each part.
"""

import numpy as np

from opskit.kernels.classification import has_infinity, has_nan, is_finite
from opskit.kernels.errors import INVALID, OVERFLOW, arithmetic_errors, error_flag
from opskit.kernels.exponent_scaling import unit_near
from opskit.kernels.extrema import larger
from opskit.kernels.precision import max_and_min
from opskit.kernels.primitives import (
    Number,
    copysign,
    div,
    epsilon,
    fabs,
    fma,
    inlined,
    isinf,
    like,
    make_complex,
    mul,
    rint,
    select,
    sqrt,
)
from opskit.kernels.record import COMPLEXES, kernel, loops

UNARY, BINARY = loops("x->x", COMPLEXES), loops("xx->x", COMPLEXES)


@inlined
def _sum_errors(x: Number, y: Number, z: Number) -> Number:
    return arithmetic_errors(x.real, y.real, z.real) | arithmetic_errors(x.imag, y.imag, z.imag)


@kernel("add", BINARY, errors=_sum_errors)
def total(x: Number, y: Number) -> Number:
    return make_complex(x.real + y.real, x.imag + y.imag)


@kernel("subtract", BINARY, errors=_sum_errors)
def difference(x: Number, y: Number) -> Number:
    return make_complex(x.real - y.real, x.imag - y.imag)


@kernel("negative", UNARY, cost=2.5)
def negative(z: Number) -> Number:
    return make_complex(-z.real, -z.imag)


@kernel("conjugate", UNARY)
def conjugate(z: Number) -> Number:
    return make_complex(z.real, -z.imag)


@kernel("rint", UNARY, cost=3)
def to_nearest(z: Number) -> Number:
    return make_complex(rint(z.real), rint(z.imag))


@inlined
def product_errors(x: Number, y: Number, z: Number) -> Number:
    overflowed = ~is_finite(z) & is_finite(x) & is_finite(y)
    return error_flag(OVERFLOW, overflowed) | error_flag(
        INVALID, has_nan(z) & ~has_nan(x) & ~has_nan(y)
    )


@kernel("multiply", BINARY, errors=product_errors, ulp=2)
def product(x: Number, y: Number) -> Number:
    # The same FMAs as NumPy's on a processor that has them.
    real = fma(x.real, y.real, -mul(x.imag, y.imag))
    return make_complex(real, fma(x.real, y.imag, mul(x.imag, y.real)))


@inlined
def _square_errors(z: Number, result: Number) -> Number:
    return product_errors(z, z, result)


@kernel("square", UNARY, errors=_square_errors, ulp=2)
def square(z: Number) -> Number:
    return product(z, z)


@inlined
def _modulus_in_units(z: Number) -> tuple[Number, Number, Number]:
    """The modulus divided by a power of two near the larger part, that power, and its inverse."""
    major, minor = max_and_min(fabs(z.real), fabs(z.imag))
    unit, per_unit = unit_near(major)
    major, minor = mul(major, per_unit), mul(minor, per_unit)
    return sqrt(fma(major, major, mul(minor, minor))), unit, per_unit


@kernel("absolute", ("F->f", "D->d"), ulp=1.25, cost=1)
def modulus(z: Number) -> Number:
    magnitude, unit, _ = _modulus_in_units(z)
    return select(~has_infinity(z), mul(magnitude, unit), np.inf)


@inlined
def _direction_part(part: Number, other: Number, finite_case: Number) -> Number:
    """With one infinite part the direction is that axis, even beside a NaN. With two it is NaN."""
    beside_infinity = select(isinf(part), like(part, np.nan), 0)
    return select(
        isinf(other),
        beside_infinity,
        select(isinf(part), copysign(like(part, 1), part), finite_case),
    )


@kernel("sign", UNARY, ulp=2.75, cost=8)
def direction(z: Number) -> Number:
    magnitude, _, scale = _modulus_in_units(z)
    real = select(magnitude != 0, div(mul(z.real, scale), magnitude), 0)
    imag = select(magnitude != 0, div(mul(z.imag, scale), magnitude), 0)
    return make_complex(
        _direction_part(z.real, z.imag, real), _direction_part(z.imag, z.real, imag)
    )


@kernel("sqrt", UNARY, ulp=3.5, cost=15)
def square_root(z: Number) -> Number:
    """For `z = a + bi`, one part is `sqrt((|a| + |z|) / 2)`, and the two multiply to `b / 2`."""
    a, b = fabs(z.real), fabs(z.imag)
    unscale = select(larger(a, b) < 1, epsilon(a), 2)  # scaling avoids overflow and underflow
    scale = select(larger(a, b) < 1, div(like(a, 1), mul(epsilon(a), epsilon(a))), 0.25)
    magnitude = modulus(make_complex(mul(a, scale), mul(b, scale)))
    major = mul(sqrt(mul(fma(a, scale, magnitude), 0.5)), unscale)
    minor = select(a == 0, major, div(b, major + major))
    major, minor = select(isinf(b), b, major), select(isinf(b), b, minor)
    left = z.real < 0
    return make_complex(select(left, minor, major), copysign(select(left, major, minor), z.imag))

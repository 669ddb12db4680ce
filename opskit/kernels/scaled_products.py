"""Kernels for `multiply.reduce`, which carries a fraction and an exponent so as not to overflow.

A pairwise product has partial products that a sequential one never has. Over `arange(1000.)` the
upper half would overflow, and turn the lower half's zero into NaN.
"""

import numpy as np

from opskit.kernels.casts import choose_complex
from opskit.kernels.complex_arithmetic import product, product_errors
from opskit.kernels.extrema import larger
from opskit.kernels.frexp_ldexp import frexp
from opskit.kernels.primitives import (
    Number,
    bits,
    fabs,
    from_bits,
    inlined,
    make_complex,
    mul,
    select,
)
from opskit.kernels.record import kernel

MODERATE = 2.0**200  # parts between this and its inverse multiply alike, however they are scaled
MODERATE_OF_FEW = 2.0**120  # the same for 8 real factors: 7 unrolled terms and an initial value
ABOVE_NORMAL = 0x7FE << 52  # bits, all clear below 2**-1021. AVX-512 tests them in one step.


@inlined
def _try_real(x: Number, y: Number) -> tuple[Number, bool]:
    result = mul(x, y)
    return result, bits(result) & ABOVE_NORMAL != 0


@inlined
def _is_moderate(x: Number, limit: float) -> bool:
    return (fabs(x) < limit) & ((fabs(x) > 1 / limit) | (x == 0))


@inlined
def _try_complex(x: Number, y: Number) -> tuple[Number, bool]:
    """`y` is an earlier result, which has been checked."""
    z = product(x, y)
    holds = _is_moderate(x.real, MODERATE) & _is_moderate(x.imag, MODERATE)
    return z, holds & _is_moderate(z.real, MODERATE) & _is_moderate(z.imag, MODERATE)


kernel("plain_product", ("DD->D",), attempt=_try_complex)(product)


@kernel("plain_product", ("dd->d",), attempt=_try_real)
def plain_product(x: Number, y: Number) -> Number:
    """A product is first tried with no scaling. Only the attempts run."""
    return mul(x, y)


@inlined
def is_nonzero_number(z: Number) -> bool:
    """In both parts. Multiplying by the 1 of a missing factor can change the sign of a zero."""
    return (fabs(z.real) > 0) & (fabs(z.imag) > 0)


@kernel("unscale", ("d->dq",))
def unscale(x: Number) -> tuple[Number, Number]:
    fraction, exponent = frexp(x)
    return fraction, np.int64(exponent)


@inlined
def _try_unscaled(x: Number) -> tuple[Number, Number, bool]:
    return x, np.int64(0), _is_moderate(x, MODERATE_OF_FEW)


kernel("unscale_one_of_few", ("d->dq",), attempt=_try_unscaled)(unscale)


@kernel("unscale_normal", ("d->dq",))
def unscale_normal(x: Number) -> tuple[Number, Number]:
    """`frexp` in half the instructions, for an `x` that is not subnormal."""
    field = (bits(x) >> 52) & 2047
    exponent = select((field > 0) & (field < 2047), field - 1022, 0)
    return from_bits(x, bits(x) - (exponent << 52)), exponent


@inlined
def _power_of_two(k: Number) -> Number:
    return from_bits(1.0, select(k < -1022, 1 << 52 >> (-1022 - k & 63), k + 1023 << 52))


@kernel("unscale", ("D->Dq",))
def unscale_complex(z: Number) -> tuple[Number, Number]:
    exponent = unscale(larger(fabs(z.real), fabs(z.imag)))[1]
    # Scaling up may take two factors, and is exact. Scaling down takes one, and so rounds once.
    lift = select(exponent < -1000, 100, 0)
    first, second = _power_of_two(-exponent - lift), _power_of_two(lift)
    return make_complex(mul(mul(z.real, first), second), mul(mul(z.imag, first), second)), exponent


@inlined
def _complex_errors(x: Number, y: Number, z: Number, k: Number) -> Number:
    return product_errors(x, y, z)


@inlined
def _is_absent(z: Number) -> bool:
    """Whether `z` is the padding for a missing factor, which is 1: no scaled fraction reaches 1.

    It must be skipped rather than multiplied by, since `inf * (1 + 0j)` is not `inf`.
    """
    return (z.real == 1) & (z.imag == 0)


@kernel("scaled_product", ("DD->Dq",), errors=_complex_errors)
def scaled_product(x: Number, y: Number) -> tuple[Number, Number]:
    fraction, exponent = unscale_complex(product(x, y))
    fraction = choose_complex(_is_absent(x), y, choose_complex(_is_absent(y), x, fraction))
    return fraction, mul(exponent, ~(_is_absent(x) | _is_absent(y)))

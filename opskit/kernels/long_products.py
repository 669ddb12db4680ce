"""Products of many factors, carried as a fraction and an exponent so that only the last overflows.

A product taken in pairs meets partial products that a running one never does: over `arange(1000.)`
one half overflows, and would turn the other half's zero into NaN.
"""

import numpy as np

from opskit.kernels.casts import choose_complex
from opskit.kernels.complex_arithmetic import product, product_faults
from opskit.kernels.exponents import frexp, ldexp
from opskit.kernels.extrema import larger
from opskit.kernels.faults import fresh_nan
from opskit.kernels.primitives import Number, add, fabs, inlined, make_complex, mul
from opskit.kernels.record import kernel


@kernel("unscale", ("d->dq",))
def unscale(x: Number) -> tuple[Number, Number]:
    fraction, exponent = frexp(x)
    return fraction, np.int64(exponent)


@inlined
def _real_faults(x: Number, m: Number, y: Number, n: Number, z: Number, k: Number) -> Number:
    return fresh_nan(x, y, z)


@kernel("scaled_product", ("dqdq->dq",), faults=_real_faults)
def scaled_product(x: Number, m: Number, y: Number, n: Number) -> tuple[Number, Number]:
    fraction, exponent = unscale(mul(x, y))
    return fraction, add(exponent, add(m, n))


@kernel("unscale", ("D->Dq",))
def unscale_complex(z: Number) -> tuple[Number, Number]:
    exponent = unscale(larger(fabs(z.real), fabs(z.imag)))[1]
    return make_complex(ldexp(z.real, -exponent), ldexp(z.imag, -exponent)), exponent


@inlined
def _complex_faults(x: Number, m: Number, y: Number, n: Number, z: Number, k: Number) -> Number:
    return product_faults(x, y, z)


@inlined
def _is_absent(z: Number) -> bool:
    """No fraction reaches 1, so that stands for a missing factor. `inf * (1 + 0j)` is not `inf`."""
    return (z.real == 1) & (z.imag == 0)


@kernel("scaled_product", ("DqDq->Dq",), faults=_complex_faults)
def scaled_complex_product(x: Number, m: Number, y: Number, n: Number) -> tuple[Number, Number]:
    fraction, exponent = unscale_complex(product(x, y))
    fraction = choose_complex(_is_absent(x), y, choose_complex(_is_absent(y), x, fraction))
    return fraction, add(mul(exponent, ~(_is_absent(x) | _is_absent(y))), add(m, n))

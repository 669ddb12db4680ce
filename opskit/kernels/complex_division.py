"""Complex division by Smith's method, rounded step for step as NumPy rounds it."""

from opskit.kernels.classification import has_infinity, has_nan, is_finite
from opskit.kernels.errors import DIVIDE, INVALID, OVERFLOW, error_flag
from opskit.kernels.primitives import (
    Number,
    div,
    fabs,
    inlined,
    isfinite,
    isinf,
    like,
    make_complex,
    mul,
    select,
)
from opskit.kernels.record import COMPLEXES, kernel, loops


@inlined
def _errors(x: Number, y: Number, z: Number) -> Number:
    by_zero = (y.real == 0) & (y.imag == 0)
    pole = (isinf(z.real) & isfinite(x.real)) | (isinf(z.imag) & isfinite(x.imag))
    no_ratio = (div(y.imag, y.real) == 0) | (div(y.real, y.imag) == 0)
    return (
        error_flag(DIVIDE, by_zero & pole)
        | error_flag(OVERFLOW, ~by_zero & ~is_finite(z) & is_finite(x) & is_finite(y))
        | error_flag(INVALID, has_nan(z) & ~has_nan(x) & ~has_nan(y))
        | error_flag(INVALID, by_zero & ((x.real == 0) | (x.imag == 0)))
        | error_flag(INVALID, has_nan(y))  # NumPy compares the divisor's parts with a signalling >=
        # inf / inf and inf * 0, which a NaN in the dividend would hide.
        | error_flag(INVALID, (isinf(y.real) & isinf(y.imag)) | (has_infinity(x) & no_ratio))
    )


@kernel("divide", loops("xx->x", COMPLEXES), errors=_errors, cost=2.5)
def divide(x: Number, y: Number) -> Number:
    real_is_larger = fabs(y.real) >= fabs(y.imag)
    major, minor = select(real_is_larger, y.real, y.imag), select(real_is_larger, y.imag, y.real)
    ratio = div(minor, major)
    scale = div(like(ratio, 1), major + mul(minor, ratio))
    real_part, imag_part = mul(x.real, ratio), mul(x.imag, ratio)
    real = select(real_is_larger, x.real + imag_part, real_part + x.imag)
    imag = select(real_is_larger, x.imag - real_part, imag_part - x.real)
    by_zero = real_is_larger & (major == 0)
    scale = select(by_zero, div(like(ratio, 1), fabs(major)), scale)
    return make_complex(
        mul(select(by_zero, x.real, real), scale), mul(select(by_zero, x.imag, imag), scale)
    )


@inlined
def _reciprocal_errors(z: Number, result: Number) -> Number:
    return error_flag(INVALID, has_nan(result)) | error_flag(OVERFLOW, has_infinity(result))


@kernel("reciprocal", loops("x->x", COMPLEXES), errors=_reciprocal_errors, cost=2.5)
def reciprocal(z: Number) -> Number:
    real_is_larger = fabs(z.real) >= fabs(z.imag)
    major, minor = select(real_is_larger, z.real, z.imag), select(real_is_larger, z.imag, z.real)
    ratio = div(minor, major)
    denominator = major + mul(minor, ratio)
    one = like(ratio, 1)
    return make_complex(
        div(select(real_is_larger, one, ratio), denominator),
        div(-select(real_is_larger, ratio, one), denominator),
    )

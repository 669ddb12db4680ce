"""Powers, cube roots and hypotenuses of floats.

Each is within half an ULP before its last rounding, so a result that a float can hold is exact.
"""

import numpy as np

from opskit.kernels.coefficients import INVERSE_CBRT, LONG_LOG, SHORT_LN2, TWO_THIRDS
from opskit.kernels.errors import DIVIDE, INVALID, OVERFLOW, error_flag, fresh_infinity
from opskit.kernels.exponent_scaling import scale, split, unit_near
from opskit.kernels.exponentials import SATURATED, UNARY, plus_expm1, reduce_pair_by_ln2
from opskit.kernels.precision import (
    Pair,
    at_least,
    at_most,
    by_dtype,
    fast_two_sum,
    max_and_min,
    two_product,
)
from opskit.kernels.primitives import (
    Number,
    add,
    bits,
    copysign,
    div,
    epsilon,
    fabs,
    fma,
    fraction_bits,
    from_bits,
    highest,
    horner,
    inlined,
    isfinite,
    isinf,
    isnan,
    like,
    mul,
    rint,
    select,
    smallest_normal,
    sqrt,
    sub,
    unsigned,
    width,
)
from opskit.kernels.record import FLOATS, describe, kernel, loops

SHORTCUTS = {2: "square", 1: "positive", 0.5: "sqrt", 0: "zeroth_power", -1: "reciprocal"}
SHORTCUTS |= {3: "cube", 4: "fourth_power"}  # these are not NumPy's, and keep the bits of `power`
# `x ** 2` is `square` for any dtype, and the other two apply to floats and complex numbers.
OPERATOR_SHORTCUTS = {(int, 2): "square", (int, -1): "reciprocal", (float, 0.5): "sqrt"}


@inlined
def _long_log(x: Number) -> Pair:
    """`log(x)` with the 7 or 10 more bits that a power near overflow uses up.

    `log(m) = 2 s + s**3 (2/3 + s**2 P(s**2))`, where `s = (m - 1) / (m + 1)`.
    """
    k, m = split(x)
    f, inverse = sub(m, 1), div(like(x, 1), add(m, 1))
    s = mul(f, inverse)
    s_low = mul(fma(-s, f, fma(s, -2, f)), inverse)
    z, z_low = two_product(s, s)
    cube, cube_low = two_product(z, s)

    lead, lead_low = by_dtype(x, TWO_THIRDS)
    series = horner(z, by_dtype(z, LONG_LOG))
    factor = fma(z, series, lead)
    factor_low = fma(z, series, lead - factor) + fma(z_low, series, lead_low)

    ln2, ln2_low = by_dtype(x, SHORT_LN2)
    linear, low = fast_two_sum(mul(k, ln2), s + s)
    high = fma(cube, factor, linear)
    low = fma(k, ln2_low, low) + fma(cube, factor, linear - high)
    low = fma(cube, factor_low, fma(fma(z_low, s, cube_low), factor, low))
    return high, fma(s_low, horner(z, (2.0, 2.0, 2.0)), low)  # the slope is 2 / (1 - z)


@inlined
def _is_complex(x: Number, y: Number) -> bool:
    return (x < 0) & (fabs(x) < np.inf) & (rint(y) != y)


@inlined
def _with_sign_of_power(magnitude: Number, x: Number, y: Number) -> Number:
    """Uses a bit mask: `select` on a scalar exponent would become a branch in the SIMD loop."""
    odd = like(bits(x), fabs(fma(rint(mul(y, 0.5)), -2, y)) == 1)
    return from_bits(x, bits(magnitude) | (bits(x) & like(odd, odd << (width(x) - 1))))


@inlined
def _errors(x: Number, y: Number, result: Number) -> Number:
    became_infinite = (fabs(result) > highest(x)) & (fabs(x) < np.inf) & (fabs(y) < np.inf)
    pole_or_overflow = select(x == 0, np.uint8(DIVIDE), OVERFLOW)
    return select(
        became_infinite, pole_or_overflow, error_flag(INVALID, _is_complex(x, y) & ~isnan(y))
    )


@inlined
def _underflows(x: Number, y: Number, result: Number) -> bool:
    return (fabs(result) < smallest_normal(x)) & (x != 0) & isfinite(x) & isfinite(y)


_POWER = {"errors": _errors, "underflow": _underflows, "ulp": 1, "domain": ((0.01, 10), (-4, 4))}


@describe("power", operator_shortcuts=OPERATOR_SHORTCUTS)
@kernel("float_power", ("dd->d",), cost=13, **_POWER)
@kernel("power", ("ee->e",), cost=2, **_POWER)  # NumPy takes no shortcut: (-0.0) ** 0.5 is 0.0
@kernel("power", loops("xx->x", "fd"), cost=2, shortcuts=SHORTCUTS, **_POWER)
def power(x: Number, y: Number) -> Number:
    """`exp(y log|x|)` in double-word arithmetic, and then the sign."""
    magnitude, limit = fabs(x), by_dtype(x, SATURATED)
    log, log_low = _long_log(magnitude)
    log = select(magnitude == 0, like(x, -np.inf), select(magnitude < np.inf, log, magnitude))
    high, low = two_product(y, log)
    low = select(fabs(high) < limit, fma(y, log_low, low), 0)
    k, r, r_low = reduce_pair_by_ln2(at_most(at_least(high, -limit), limit), low)
    high, low = plus_expm1(like(x, 1), r, r_low)
    result = select((magnitude == 1) | (y == 0), like(x, 1), scale(high + low, k))
    return select(_is_complex(x, y), like(x, np.nan), _with_sign_of_power(result, x, y))


@inlined
def _as_power_rounds(a: Number, b: Number, low: Number) -> tuple[Number, bool]:
    """`a * b + low`, and whether `power` is sure to round that the same way, by Ziv's test.

    Before its last rounding, `power` is off by less than `e / (2 + 2 e)` ULP, where `e` is
    `0.01 + d**2` and the result's significand lies `d` from 1 or 2. Near sqrt(2) that allows 0.077
    ULP, and the largest error found is 0.057. `a` is the square of the base.
    """
    result = fma(a, b, low)
    m = from_bits(a, bits(like(a, 1)) | (bits(result) & ((1 << fraction_bits(a)) - 1)))
    d, rest = m - rint(m), fma(a, b, -result) + low
    least = div(smallest_normal(a), mul(epsilon(a), epsilon(a)))  # whose rest does not underflow
    # A smaller result is less than `a` too, unless both are 0.
    is_in_range = fabs(result) >= at_most(a, least)
    return result, is_in_range & (fma(rest, fma(d, d, 1.01), result) == result)


@inlined
def _try_cube(x: Number) -> tuple[Number, bool]:
    square, square_low = two_product(x, x)
    return _as_power_rounds(square, x, mul(square_low, x))


@inlined
def _try_fourth_power(x: Number) -> tuple[Number, bool]:
    square, square_low = two_product(x, x)
    return _as_power_rounds(square, square, mul(square_low, square + square))


@inlined
def _vanishes(x: Number, result: Number) -> bool:
    return _underflows(x, x, result)


_WHOLE = {"errors": fresh_infinity, "underflow": _vanishes, "ulp": 1, "cost": 2}


@kernel("cube", loops("x->x", "fd"), cheap_attempt=_try_cube, **_WHOLE)
def cube(x: Number) -> Number:
    return power(x, like(x, 3))


@kernel("fourth_power", loops("x->x", "fd"), cheap_attempt=_try_fourth_power, **_WHOLE)
def fourth_power(x: Number) -> Number:
    return power(x, like(x, 4))


@kernel("zeroth_power", loops("x->x", "fd"), cost=0.3)
def zeroth_power(x: Number) -> Number:
    return like(x, 1)


@kernel("cbrt", UNARY, ulp=1, cost=0.9, domain=((-100, 100),))
def cbrt(x: Number) -> Number:
    """A guess from the bits, a polynomial, and one step of Newton's method."""
    tiny = fabs(x) < 2.0**-60  # the step's remainder could underflow
    magnitude = select(tiny, mul(fabs(x), 2.0**120), fabs(x))
    # A float's bits are nearly its logarithm. The guess is up to 9% above |x|**(-1/3).
    one, half_width = bits(like(x, 1)), width(x) // 2
    third = mul(like(one, unsigned(magnitude) >> half_width), (1 << half_width) // 3)
    guess = from_bits(x, sub(add(one, one // 3), third))
    excess = fma(mul(magnitude, guess), mul(guess, guess), -1)
    inverse = mul(guess, horner(excess, by_dtype(x, INVERSE_CBRT)))
    inverse_square = mul(inverse, inverse)
    root = mul(magnitude, inverse_square)
    square, square_low = two_product(root, root)
    rest = fma(-square_low, root, fma(-square, root, magnitude))
    root = fma(rest, mul(inverse_square, 1 / 3), root)
    root = copysign(select(tiny, mul(root, 2.0**-40), root), x)
    return select((magnitude > 0) & (magnitude < np.inf), root, x)


@inlined
def _hypot_errors(x: Number, y: Number, result: Number) -> Number:
    return error_flag(OVERFLOW, isinf(result) & isfinite(x) & isfinite(y))


@inlined
def _hypot_underflows(x: Number, y: Number, result: Number) -> bool:
    return (result < smallest_normal(x)) & (x != 0) & (y != 0)


@kernel(
    "hypot",
    loops("xx->x", FLOATS),
    errors=_hypot_errors,
    underflow=_hypot_underflows,
    ulp=1,
    cost=12,
    domain=((-100, 100), (-100, 100)),
)
def hypot(x: Number, y: Number) -> Number:
    """Scaled by a power of two near the longer side, so that no square overflows."""
    a, b = max_and_min(fabs(x), fabs(y))
    unit, per_unit = unit_near(a)
    a, b = mul(a, per_unit), mul(b, per_unit)
    square, square_low = two_product(b, b)
    root = sqrt(fma(a, a, square))  # up to 1.03 ULP, hence a step of Newton's method
    gain = root - a
    rest = fma(-gain, gain, fma(-gain, a + a, square)) + square_low
    root = root + div(rest, fma(root, 2, smallest_normal(x)))
    return select(isinf(x) | isinf(y), like(x, np.inf), mul(root, unit))

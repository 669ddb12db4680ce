from opskit import random as random
from opskit import special as special
from opskit.acceleration.switch import accelerate as accelerate
from opskit.capture.function import fuse as fuse
from opskit.capture.observer import FusionError as FusionError
from opskit.frontend.explain import explain as explain
from opskit.frontend.signatures import Binary, BinaryPair, Unary, UnaryPair
from opskit.jit.decorator import vectorize as vectorize
from opskit.runtime.options import options as options

__version__: str

absolute: Unary
"""`|x|`."""
add: Binary
"""`x1 + x2`."""
arccos: Unary
"""Inverse cosine."""
arccosh: Unary
"""Inverse hyperbolic cosine."""
arcsin: Unary
"""Inverse sine."""
arcsinh: Unary
"""Inverse hyperbolic sine."""
arctan: Unary
"""Inverse tangent."""
arctan2: Binary
"""The angle of the point `(x2, x1)`."""
arctanh: Unary
"""Inverse hyperbolic tangent."""
bitwise_and: Binary
"""`x1 & x2`."""
bitwise_count: Unary
"""How many bits of `|x|` are set."""
bitwise_or: Binary
"""`x1 | x2`."""
bitwise_xor: Binary
"""`x1 ^ x2`."""
cbrt: Unary
"""Cube root."""
ceil: Unary
"""Rounds up."""
conjugate: Unary
"""Complex conjugate."""
copysign: Binary
"""`|x1|` with the sign of `x2`."""
cos: Unary
"""Cosine."""
cosh: Unary
"""Hyperbolic cosine."""
deg2rad: Unary
"""Degrees to radians."""
degrees: Unary
"""Radians to degrees."""
divide: Binary
"""`x1 / x2`, a true division for integers too."""
divmod: BinaryPair
"""`(x1 // x2, x1 % x2)` in one pass."""
equal: Binary
"""`x1 == x2`."""
exp: Unary
"""`e ** x`."""
exp2: Unary
"""`2 ** x`."""
expm1: Unary
"""`exp(x) - 1`, accurate near zero."""
fabs: Unary
"""`|x|` as a float."""
float_power: Binary
"""`x1 ** x2` in at least float64."""
floor: Unary
"""Rounds down."""
floor_divide: Binary
"""`x1 // x2`, rounded down."""
fmax: Binary
"""The larger, passing over NaN."""
fmin: Binary
"""The smaller, passing over NaN."""
fmod: Binary
"""The remainder with the sign of `x1`, as in C."""
frexp: UnaryPair
"""`(m, e)` such that `x == m * 2**e`."""
gcd: Binary
"""Greatest common divisor."""
greater: Binary
"""`x1 > x2`."""
greater_equal: Binary
"""`x1 >= x2`."""
heaviside: Binary
"""0 below zero, 1 above, and `x2` at zero."""
hypot: Binary
"""`sqrt(x1**2 + x2**2)` without overflow on the way."""
invert: Unary
"""`~x`."""
isfinite: Unary
"""Neither infinite nor NaN."""
isinf: Unary
"""Infinite, of either sign."""
isnan: Unary
"""Is NaN."""
isnat: Unary
"""Is NaT."""
lcm: Binary
"""Least common multiple."""
ldexp: Binary
"""`x1 * 2**x2`."""
left_shift: Binary
"""`x1 << x2`."""
less: Binary
"""`x1 < x2`."""
less_equal: Binary
"""`x1 <= x2`."""
log: Unary
"""Natural logarithm."""
log10: Unary
"""Logarithm to base 10."""
log1p: Unary
"""`log(1 + x)`, accurate near zero."""
log2: Unary
"""Logarithm to base 2."""
logaddexp: Binary
"""`log(exp(x1) + exp(x2))`."""
logaddexp2: Binary
"""`log2(2**x1 + 2**x2)`."""
logical_and: Binary
"""`x1 and x2`."""
logical_not: Unary
"""`not x`."""
logical_or: Binary
"""`x1 or x2`."""
logical_xor: Binary
"""Exactly one of `x1` and `x2` is true."""
maximum: Binary
"""The larger, or NaN if either is."""
minimum: Binary
"""The smaller, or NaN if either is."""
modf: UnaryPair
"""The fractional part and the whole part."""
multiply: Binary
"""`x1 * x2`."""
negative: Unary
"""`-x`."""
nextafter: Binary
"""The float next to `x1` on the side of `x2`."""
not_equal: Binary
"""`x1 != x2`."""
positive: Unary
"""`+x`."""
power: Binary
"""`x1 ** x2`."""
rad2deg: Unary
"""Radians to degrees."""
radians: Unary
"""Degrees to radians."""
reciprocal: Unary
"""`1 / x`, in the dtype of `x`."""
remainder: Binary
"""`x1 % x2`, with the sign of `x2`."""
right_shift: Binary
"""`x1 >> x2`."""
rint: Unary
"""Rounds to the nearest whole number, ties to even."""
sign: Unary
"""-1, 0 or 1; `x / |x|` if complex."""
signbit: Unary
"""Whether the sign bit is set, as in -0.0."""
sin: Unary
"""Sine."""
sinh: Unary
"""Hyperbolic sine."""
spacing: Unary
"""The step to the next float away from zero."""
sqrt: Unary
"""Square root."""
square: Unary
"""`x * x`."""
subtract: Binary
"""`x1 - x2`."""
tan: Unary
"""Tangent."""
tanh: Unary
"""Hyperbolic tangent."""
trunc: Unary
"""Rounds toward zero."""

abs = absolute
acos = arccos
acosh = arccosh
asin = arcsin
asinh = arcsinh
atan = arctan
atan2 = arctan2
atanh = arctanh
bitwise_invert = invert
bitwise_left_shift = left_shift
bitwise_not = invert
bitwise_right_shift = right_shift
conj = conjugate
div = divide
mod = remainder
pow = power
true_divide = divide

# The functions have NumPy's signatures, and a name that opskit lacks is NumPy's.
# mypy keeps a name's first meaning, and Pyright its last.
from numpy import *  # type: ignore[assignment, no-redef]  # noqa: E402, F403

from opskit import random as random  # noqa: E402, F811

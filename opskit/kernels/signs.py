"""Signs and absolute values of reals. The lowest integer is its own negative, and so is NaT."""

from opskit.kernels.float16 import SIGN
from opskit.kernels.installed_numpy import RELEASE
from opskit.kernels.primitives import Number, copysign, fabs, isnan, like, select, signbit, sub
from opskit.kernels.record import COMPLEXES, FLOATS, INTEGERS, SIGNED, UNSIGNED, kernel, loops


@kernel("positive", loops("x->x", INTEGERS))
@kernel("positive", loops("x->x", FLOATS + COMPLEXES + "m"), raw_halves=True, cost=0.5)
@kernel("conjugate", loops("x->x", INTEGERS))
@kernel("conjugate", loops("x->x", FLOATS), raw_halves=True, cost=0.5)
@kernel("absolute", loops("x->x", "?" + UNSIGNED))
def unchanged(x: Number) -> Number:
    return x


@kernel("negative", loops("x->x", INTEGERS))
@kernel("negative", ("m->m",), cost=0.7)
def integer_negative(x: Number) -> Number:
    return sub(like(x, 0), x)


@kernel("negative", loops("x->x", "fd"))
def negative(x: Number) -> Number:
    return -x


@kernel("negative", ("e->e",), raw_halves=True, cost=0.5)
def half_negative(x: Number) -> Number:
    return like(x, x ^ SIGN)


@kernel("absolute", loops("x->x", SIGNED))
@kernel("absolute", ("m->m",), cost=0.7)
def integer_absolute(x: Number) -> Number:
    return select(x < like(x, 0), integer_negative(x), x)


@kernel("absolute", ("e->e",), raw_halves=True)
def half_absolute(x: Number) -> Number:
    return like(x, x & ~SIGN)


@kernel("absolute", loops("x->x", "fd"))
@kernel("fabs", loops("x->x", FLOATS), cost=1.3)
def absolute(x: Number) -> Number:
    return fabs(x)


@kernel("sign", loops("x->x", INTEGERS + "m" * (RELEASE < (2, 5))))
def integer_sign(x: Number) -> Number:
    return select(x < like(x, 0), like(x, -1), x > like(x, 0))


@kernel("sign", loops("x->x", FLOATS), cost=1)
def sign(x: Number) -> Number:
    return select(isnan(x), x, select(x == 0, like(x, 0), copysign(like(x, 1), x)))


@kernel("signbit", loops("x->?", FLOATS))
def has_sign_bit(x: Number) -> bool:
    return signbit(x)


@kernel("copysign", loops("xx->x", FLOATS), cost=0.8)
def with_sign(x: Number, y: Number) -> Number:
    return copysign(x, y)


@kernel("heaviside", loops("xx->x", FLOATS), cost=4)
def heaviside(x: Number, at_zero: Number) -> Number:
    return select(isnan(x), x, select(x == 0, at_zero, x > 0))

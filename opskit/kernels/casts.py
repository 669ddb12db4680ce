"""Conversions between dtypes, and `where`. `Builder.cast` chains them into any other cast."""

from opskit.kernels.errors import INVALID, error_flag, fresh_infinity, headroom
from opskit.kernels.primitives import (
    Number,
    fabs,
    highest,
    inlined,
    like,
    lowest,
    make_complex,
    mul,
    select,
    smallest_normal,
    to_integer,
    width,
)
from opskit.kernels.record import COMPLEXES, INTEGERS, NUMBERS, TIMES, kernel, loops


def _between(sources: str, targets: str) -> tuple[str, ...]:
    return tuple(f"{a}->{b}" for a in sources for b in targets if a != b)


@inlined
def _underflows(x: Number, result: Number) -> bool:
    lift = headroom(result)
    tiny = fabs(like(result, mul(x, lift))) < mul(smallest_normal(result), lift)
    return tiny & (result != x)


@kernel("cast", (*_between("?" + INTEGERS, INTEGERS + "fd"), "f->d"), takes_model=True)
@kernel("cast", ("d->f",), takes_model=True, errors=fresh_infinity, underflow=_underflows)
def convert(x: Number, model: Number) -> Number:
    return like(model, x)


@inlined
def _does_not_fit(x: Number, result: Number) -> Number:
    # x86 converts through int32 or int64, and flags an exception only when that fails.
    edge = like(x, select(highest(result) > 2**31, 2.0**63, 2.0**31))
    top = select((width(result) == 64) & (lowest(result) == 0), edge + edge, edge)
    return error_flag(INVALID, ~((x < top) & ((x >= -edge) | (x + edge > -1))))


@kernel("cast", _between("fd", INTEGERS), takes_model=True, errors=_does_not_fit)
def truncate(x: Number, model: Number) -> Number:
    # x86 reaches uint32 through int64, and uint64 too if x is negative. Both then wrap.
    wraps = (lowest(model) == 0) & ((width(model) == 32) | ((width(model) == 64) & (x < 0)))
    return select(wraps, like(model, to_integer(0, x)), to_integer(model, x))


@kernel("cast", loops("x->?", INTEGERS + "fd" + COMPLEXES))
def nonzero(x: Number) -> bool:
    return x != like(x, 0)


@kernel("real_part", ("F->f", "D->d"))
def real_part(z: Number) -> Number:
    return z.real


@kernel("imaginary_part", ("F->f", "D->d"))
def imaginary_part(z: Number) -> Number:
    return z.imag


@kernel("from_parts", ("ff->F", "dd->D"))
def from_parts(real: Number, imag: Number) -> Number:
    return make_complex(real, imag)


@kernel("where", loops("?xx->x", NUMBERS.replace(COMPLEXES, "") + TIMES), raw_halves=True, cost=1)
def choose(condition: bool, x: Number, y: Number) -> Number:
    return select(condition, x, y)


@kernel("where", loops("?xx->x", COMPLEXES), cost=1)
def choose_complex(condition: bool, x: Number, y: Number) -> Number:
    return make_complex(select(condition, x.real, y.real), select(condition, x.imag, y.imag))

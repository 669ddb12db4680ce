"""True values of the transcendental functions, inputs that are hard for them, and errors in ULP."""

import mpmath
import numpy as np
import scipy.special

import opskit
from opskit.kernels.record import NUMBERS, catalogue
from tests.support.loops import Loop
from tests.support.values import combinations, random_bits


def _narrowest_first(item):
    return NUMBERS.index(item[0][0])


NAMES = sorted(name for name, record in catalogue().items() if record.is_transcendental)
LOOPS = [
    Loop(name, codes, kernel)
    for name in NAMES
    for codes, kernel in sorted(catalogue()[name].kernels.items(), key=_narrowest_first)
    if kernel.ulp
]
HAS_LONG_DOUBLE = np.finfo("g").nmant >= 63
_WIDER = dict(zip("efdFD", "ddgDG", strict=True))

# No float64 is nearer to a multiple of pi/2 than the first, and no float32 than the second.
NEAREST_TO_HALF_PI = (6381956970095103 * 2.0**797, 16367173 * 2.0**72)


def ours(name):
    return getattr(opskit.special if catalogue()[name].special else opskit, name)


def theirs(name):
    return getattr(scipy.special if catalogue()[name].special else np, name)


def is_slow_to_check(loop):
    return catalogue()[loop.name].reference and set(loop.codes) == set("d->")


def scipy_overflows(name, x):
    """Its `gammaln` takes `1 / x` on the way to `-log |x|`."""
    return (name == "gammaln") & (x.dtype.char == "d") & (x != 0) & (abs(x) < np.float64(2**-1022))


def true_values(name, *operands):
    """Good to about 1/1000 of the operands' ULP: from float64, long double or mpmath."""
    reference = catalogue()[name].reference
    with np.errstate(all="ignore"):
        if not reference or operands[0].dtype.char != "d":
            return theirs(name)(*(x.astype(_WIDER[x.dtype.char]) for x in operands))
        result = theirs(name)(*operands).astype("g")
    # mpmath has no signed zero and leaves the real line, so the special values stay as they are.
    is_regular = np.all([np.isfinite(x) & (x != 0) for x in operands], axis=0)
    is_regular &= np.isfinite(result) | scipy_overflows(name, operands[0])
    with mpmath.workprec(160):
        for at in np.flatnonzero(is_regular):
            true = reference(mpmath, *(mpmath.mpf(float(x[at])) for x in operands))
            result[at] = np.longdouble(mpmath.nstr(true, 22)) if true else result[at]
    return result


def ulp_errors(actual, true, least_size=0):
    """Infinite for a wrong sign or NaN. A true value below `least_size` has that number's ULP."""
    if actual.dtype.kind == "c":
        return np.maximum(ulp_errors(actual.real, true.real), ulp_errors(actual.imag, true.imag))
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        edge = np.ldexp(true.dtype.type(1), info.maxexp)  # stands for infinity
        actual, true = (np.clip(x.astype(true.dtype), -edge, edge) for x in (actual, true))
        size = np.clip(abs(true), np.maximum(info.smallest_normal, least_size), info.max)
        errors = np.ldexp(abs(actual - true), info.nmant + 1 - np.frexp(size)[1]).astype("d")
    has_wrong_sign = (np.signbit(actual) != np.signbit(true)) & (least_size == 0)
    errors[np.isnan(errors) | has_wrong_sign] = np.inf
    errors[np.isnan(actual) & np.isnan(true)] = 0
    return errors


def worst_case(loop, operands):
    """The largest error, and the operands that give it."""
    with np.errstate(all="ignore"):
        actual = ours(loop.name)(*operands)
    assert actual.dtype.char == loop.codes[-1]
    cancels = operands[0] < 0 if str(loop) == "gammaln-d_d" else loop.name.startswith("logaddexp")
    errors = ulp_errors(actual, true_values(loop.name, *operands), np.int8(cancels))
    return float(errors.max()), [x[errors.argmax()] for x in operands]


def _around(centres, info, size, rng):
    """At every distance from the centres, down to one ULP, and with both signs."""
    offsets = rng.uniform(-1, 1, size) * 2.0 ** -rng.integers(0, info.nmant + 2, size)
    return rng.choice(centres, size) * (1 + offsets) * rng.choice([-1, 1], size)


def _real_regions(dtype, size, rng):
    info = np.finfo(dtype)
    exponents = np.array([info.maxexp, info.maxexp + 1, -info.minexp, info.nmant - info.minexp + 1])
    halves = np.arange(0.5, 60)
    crossovers = [
        0.5,
        0.875,
        1,
        2,
        0.5**0.5,
        2**0.5,
        2**0.5 - 1,
        1 - 0.5**0.5,
        2.0**17,
        2.0**40,
        2.0**60,
    ]
    yield random_bits(dtype, size, rng)
    for reach in (1, 6, 40, info.nmant - info.minexp + 5):
        yield rng.uniform(-reach, reach, size)
    yield _around(2.0 ** np.arange(-64, 64), info, size, rng)
    yield _around([float(info.smallest_normal), float(info.max) / 2], info, size, rng)
    yield _around(crossovers, info, size, rng)  # where a kernel changes its formula
    yield _around([*exponents, *exponents * np.log(2)], info, size, rng)  # overflow and underflow
    yield _around([*halves, *halves * np.log(2), *halves * np.pi / 2], info, size, rng)
    multiples = np.rint(2 ** rng.uniform(0, info.nmant, size - 2)) * np.pi / 2
    yield np.concatenate([multiples, NEAREST_TO_HALF_PI])


def _pair_regions(dtype, size, rng):
    info = np.finfo(dtype)
    regions = list(_real_regions(dtype, size, rng))
    for x in regions:
        yield x, rng.permutation(np.concatenate(regions))[:size]
        yield x, x * rng.uniform(-2.5, 2.5, size)
    for base in (abs(regions[0]), rng.uniform(0.5, 2, size), abs(_around([1], info, size, rng))):
        base = base.astype(dtype).astype("d")  # powers across the whole range
        yield base, rng.uniform(-1.1, 1.01, size) * info.maxexp / np.log2(base)
    yield rng.uniform(-9, 9, size), rng.integers(-40, 40, size)
    turn = rng.uniform(0, 7, size)
    yield np.cos(turn), np.sin(turn)  # log(z) cancels
    share = rng.random(size)
    yield np.log(share), np.log1p(-share)  # logaddexp cancels


def hard_inputs(loop, size, seed=0):
    """Operands: the special values, and `size` from each of a dozen or more regions."""
    dtype, rng = loop.inputs[0], np.random.default_rng(seed)
    part = np.finfo(dtype).dtype
    with np.errstate(all="ignore"):
        if len(loop.inputs) == 1 and dtype.kind == "f":
            regions = [combinations(part), *zip(_real_regions(part, size, rng))]
        else:
            regions = [combinations(part, part), *_pair_regions(part, size, rng)]
        if points := catalogue()[loop.name].hard_points:
            regions.append([_around(points, np.finfo(part), size, rng) for _ in regions[0]])
        columns = [np.concatenate(column).astype(part) for column in zip(*regions, strict=True)]
    return [np.stack(columns, axis=1).view(dtype).ravel()] if dtype.kind == "c" else columns


def every_half():
    """Signalling NaNs become quiet."""
    x = np.arange(2**16, dtype="H").view("e")
    return np.where(np.isnan(x), np.float16("nan"), x)

"""Bodies as users write them, each with a maker of its operands."""

import cmath
import collections
import enum
import math

import numba
import numpy as np
import scipy.special

import opskit

BODIES = {}
Point = collections.namedtuple("Point", "x y")
ORIGIN = Point(0.5, -1.0)
COEFFICIENTS = np.array([1.0, -0.5, 0.25, 0.125])
GRID = np.arange(12.0).reshape(3, 4) ** 2
KNOTS = np.linspace(-4, 4, 300)
CRC = np.random.default_rng(0).integers(0, 2**32, 256, np.uint32)


class Mode(enum.IntEnum):
    LOW = 1
    HIGH = 2


def operands(kinds, size=300):
    """x: a real, p: a positive one, n: a count, i: an integer, z: a complex, u: 64 bits."""
    rng = np.random.default_rng(0)
    makers = {
        "x": lambda: rng.uniform(-3, 3, size),
        "p": lambda: rng.uniform(0.1, 3, size),
        "n": lambda: rng.integers(1, 12, size),
        "i": lambda: rng.integers(-999, 999, size),
        "z": lambda: rng.uniform(-1.5, 1, size) + 1j * rng.uniform(-1, 1, size),
        "u": lambda: rng.integers(0, 2**64, size, np.uint64),
    }
    return [makers[kind]() for kind in kinds]


def body(kinds, foreign=False):
    """A `foreign` one needs Numba's own code."""

    def register(function):
        BODIES[function.__name__] = function, kinds, foreign
        return function

    return register


@body("x")
def softplus(x):
    return x if x > 2 else math.log1p(math.exp(x))


@body("x")
def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@body("xx")
def piecewise(x, y):
    if x < -1 and y > 0:
        r = -1
    elif -1 <= x < 1 or not y:
        r = opskit.sin(x * 1e9) * np.cos(y)
    else:
        r = max(x, y, 0) + min((x, y)) + abs(y) ** 0.5
    return r


@body("zn")
def mandelbrot(c, most):
    z = 0j
    for turn in range(most * 5):
        z = z * z + c
        if z.real * z.real + z.imag * z.imag > 4:
            return turn
    return -1


@body("n")
def collatz(n):
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@body("ii")
def euclid(a, b):
    while b:
        a, b = b, a % b
    return abs(a)


@body("xp")
def kepler(mean, e):
    anomaly = mean
    while True:
        step = (anomaly - e / 4 * math.sin(anomaly) - mean) / (1 - e / 4 * math.cos(anomaly))
        anomaly -= step
        if abs(step) < 1e-13:
            break
    return anomaly


@body("in")
def nested_loops(a, n):
    total = 0
    for i in range(n, -3, -2):
        if i == 3:
            continue
        for j in range(1, i):
            if (a + j) % 7 == 0:
                break
            if total > 60:
                return total + 0.5
            total += i * j
        else:
            total -= 1
    return total + i


@body("x")
def series(x):
    term = total = 1.0
    for k in range(1, 12):
        term *= x / k
        total += term
    for k in range(300):
        total += (-1) ** k / (k + 1) ** 2
    return total


@numba.njit
def normal_cdf(x, scale=1.0):
    return 0.5 * math.erfc(-x / scale / math.sqrt(2))


@numba.njit("int32(float64)")
def truncated(x):
    return x * 3


@numba.extending.register_jitable
def twice(f, x):
    return f(f(x))


@opskit.vectorize
def halves(x):
    return x / 2, x - x / 2


@body("px")
def helpers(s, d):
    low, high = halves(s)
    return low * normal_cdf(d) - twice(normal_cdf, high) + normal_cdf(d, scale=s) + truncated(d)


def _closure(scale, table, mode="fast"):
    def closure(x):
        def shifted(t):
            return t + x

        if mode == "slow":
            return str(x)
        return shifted(scale) * table[1] + (lambda t: t * t)(x)

    return closure


body("x")(_closure(2.5, (1, 3)))


@body("xx")
def several(x, y):
    p = Point(x - ORIGIN.x, y - ORIGIN[1])
    whole, part = divmod(p.x, 0.75)
    return math.hypot(*p), math.atan2(p.y, p.x) + part, int(whole), x > y


@body("zx")
def complexes(z, x):
    w = cmath.exp(1j * x) * z.conjugate() / (z + 2) + complex(x, 1) ** 2
    return cmath.rect(*cmath.polar(w)) + cmath.sqrt(x) + abs(w) + np.angle(z) + x.imag


@body("xn")
def tables(x, n):
    total = 0.0
    for c in [x, 2]:
        total += c / GRID.max()
    for c in COEFFICIENTS[::-1]:
        total = total * x + c
    for k, (a, b) in enumerate(PAIRS, 1):
        total += k * a * b
    return total + GRID[n % 3, -1] + GRID[1][n % 4] + (1.5, 2.5)[n % 2] + (x, 1, n)[n % 3]


PAIRS = ((1, 2.0), (3, 4.5))


@body("x")
def search(x):
    for k, knot in enumerate(KNOTS):
        if knot > x:
            return k + KNOTS[k - 1] + len(KNOTS) + KNOTS.shape[0]
    return sum(COEFFICIENTS)


@body("i")
def crc(x):
    h = np.uint32(0xFFFFFFFF)
    for shift in reversed(range(0, 32, 8)):
        h = CRC[(h ^ (x >> shift)) & 0xFF] ^ (h >> 8)
    return h


@body("u")
def splitmix(x):
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    return x ^ (x >> np.uint64(31))


@body("xi")
def conversions(x, i):
    sign = int(x > 0) - int(x < 0)
    whole = math.floor(x) + math.ceil(x) + round(x) + math.trunc(x) + (i in (1, 2, 3))
    chosen = Mode.HIGH if i % 2 else Mode.LOW
    return sign * whole * chosen + round(x, 2) + float(i) + np.float32(x) + np.clip(x, -1, 1)


@body("pn")
def functions(x, n):
    fraction, exponent = math.frexp(x)
    total = math.ldexp(fraction, exponent + 1) + math.log(x, 3) + math.pow(n, 2) + pow(x, -2)
    total += np.sinc(x) + np.maximum(x, n) + np.sign(x) + math.copysign(2, -x) + math.gcd(n, 6)
    return total + np.where(math.isclose(x, 1, rel_tol=0.2), np.finfo(np.float32).eps, x**n)


WEIGHTS, SETTINGS, ODD = [1.0, -2, 0.25], {"gain": 3.5}, range(1, 9, 2)


def scaled(x, by=2):
    return x * by


@body("pn")
def plain_python(x, n):
    total = scaled(x) + scaled(x, by=SETTINGS["gain"]) + WEIGHTS[n % 3] + min(x, float("inf"))
    total += scipy.special.erf(x) + scipy.special.xlogy(n, x) + (n in ODD) + (n in {2, 4})
    for k in range(3):
        total += (math.sin, math.cos, scaled)[k](x) / math.factorial(k)
    return total


@body("pz")
def powers(x, z):
    total = 0
    for k in range(-1, 4):
        total += x**k + x ** (9 * k) + z**k
    return total


@body("n", foreign=True)
def iterator_goes_on(n):
    pairs = zip((1, 2, 3, 4), (4, 5, 6, 7))  # noqa: B905
    for _ in range(2):
        for a, _ in pairs:
            n += a
            break
    for a, b in pairs:
        n += a * b
    return n


@body("n", foreign=True)
def array_of_a_range(n):
    return np.sum(np.array(list(range(5)))) * n + scaled(n) + scipy.special.erf(n)


@body("p", foreign=True)
def gamma(x):
    return math.gamma(x) + math.lgamma(x) + cmath.sin(x).real


@numba.njit
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@body("nx", foreign=True)
def recursive(n, x):
    return fibonacci(n) * math.exp(x)


@body("xn", foreign=True)
def containers(x, n):
    values = np.zeros(n)
    for k in range(n):
        values[k] = x * k
    return values[n // 2], len(values)


SINGLES = np.arange(4, dtype="f4")


def asserts_twice(i, w):
    """It stands here because pytest rewrites the assertions of a test's module."""
    assert w >= 0, "negative"
    assert w < 9, "large"
    return SINGLES[i] * w

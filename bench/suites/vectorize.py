"""Users' own operators, beside the same functions under `numba.vectorize(target="parallel")`."""

import cmath
import math
from functools import cache, partial

import numba
import numpy as np

import opskit
from bench.rows import Contest, Row, Suite, uniform


def softplus(x):
    return x if x > 30 else math.log1p(math.exp(x))


def gelu(x):
    return 0.5 * x * (1 + math.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def damped_wave(x, t):
    return math.exp(-0.1 * t) * math.sin(x - t) if t > 1 else math.cos(x)


def haversine(a, b):
    h = math.sin((a - 0.7) / 2) ** 2 + math.cos(a) * math.cos(0.7) * math.sin(b / 2) ** 2
    return 12742 * math.asin(math.sqrt(h))


@numba.njit
def normal_cdf(x):
    return 0.5 * math.erfc(-x / math.sqrt(2))


def call_option(spot, years):
    spread = 0.3 * math.sqrt(years)
    d = (math.log(spot / 5) + 0.065 * years) / spread
    return spot * normal_cdf(d) - 5 * math.exp(-0.02 * years) * normal_cdf(d - spread)


def srgb(x):
    return 12.92 * x if x <= 0.0031308 else 1.055 * x ** (1 / 2.4) - 0.055


def phasor(x, t):
    return abs(cmath.exp(1j * x - t) + 0.5)


def rare_branch(x):
    if x > 0.999:
        return math.sin(x) ** 1.7 + math.exp(math.tan(x)) + math.log(x) * math.atan(x) + math.erf(x)
    return x + 1


def kepler(mean, e):
    anomaly = mean
    for _ in range(50):
        step = (anomaly - e * math.sin(anomaly) - mean) / (1 - e * math.cos(anomaly))
        anomaly -= step
        if abs(step) < 1e-12:
            break
    return anomaly


def lambert_w(x):
    w, step = math.log1p(x), 1.0
    while abs(step) > 1e-12:
        step = (w - x * math.exp(-w)) / (w + 1)
        w -= step
    return w


def mandelbrot(x, y):
    c, z = complex(x, y), 0j
    for turn in range(200):
        z = z * z + c
        if z.real * z.real + z.imag * z.imag > 4:
            return turn
    return 200


def collatz(n):
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def euclid(a, b):
    while b:
        a, b = b, a % b
    return a


def logistic_map(r):
    x = 0.5
    for _ in range(100):
        x = r * x * (1 - x)
    return x


def relative_difference(a, b):
    return 0.0 if a == b else 2 * (a - b) / (a + b)


def smoothstep(x):
    x = min(max(x, 0.0), 1.0)
    return x**3 * (10 - 15 * x + 6 * x**2)


def is_leap(year):
    return year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)


CURVE = np.sqrt(np.linspace(0, 1, 257))


def interpolate(x):
    at = int(x * 256)
    return CURVE[at] + (x * 256 - at) * (CURVE[at + 1] - CURVE[at])


# Each with its loop, and an interval for each operand.
TRANSCENDENTAL = [
    (softplus, "d->d", (-40, 40)),
    (softplus, "f->f", (-40, 40)),
    (gelu, "d->d", (-4, 4)),
    (damped_wave, "dd->d", (-9, 9), (0, 9)),
    (haversine, "dd->d", (-1.5, 1.5), (-3, 3)),
    (call_option, "dd->d", (3, 9), (0.5, 3)),
    (srgb, "d->d", (0, 1)),
    (phasor, "dd->d", (-9, 9), (0, 3)),
    (rare_branch, "d->d", (0, 1)),
    (kepler, "dd->d", (0, 6), (0, 0.7)),
    (lambert_w, "d->d", (0.1, 50)),
]
OTHERS = [
    (mandelbrot, "dd->q", (-2, 1), (-1, 1)),
    (collatz, "q->q", (1, 10**6)),
    (euclid, "qq->q", (1, 10**9), (1, 10**9)),
    (logistic_map, "d->d", (1.5, 2.9)),
    (relative_difference, "dd->d", (1, 9), (1, 9)),
    (smoothstep, "d->d", (-0.5, 1.5)),
    (is_leap, "q->?", (1, 3000)),
    (interpolate, "d->d", (0, 1)),
]


@cache
def _compiled(function, loop):
    *operands, result = (numba.from_dtype(np.dtype(code)) for code in loop.replace("->", ""))
    signatures = [result(*operands)]
    return {
        "opskit": opskit.vectorize(signatures)(function),
        "numpy": numba.vectorize(signatures)(function),
        "numba.vectorize": numba.vectorize(signatures, target="parallel")(function),
    }


def contest(function, loop, intervals, size):
    inputs = [uniform(loop[k], size, *ends, seed=k) for k, ends in enumerate(intervals)]
    out = np.empty(size, loop[-1])
    calls = {name: partial(op, *inputs, out=out) for name, op in _compiled(function, loop).items()}
    # The fused multiply-adds of a complex product move a few points across Mandelbrot's edge.
    return Contest(calls, 0, None if function is mandelbrot else 1e-5 if "f" in loop else 1e-9)


def _rows(cases):
    return [
        Row(
            f"{function.__name__} {loop}",
            size,
            partial(contest, function, loop, intervals),
            None,
            0.8,
        )
        for function, loop, *intervals in cases
        for size in [2**17]
    ]


ABOUT = (
    "The same scalar function under `opskit.vectorize` and `numba.vectorize(target='parallel')`, "
    "with `out=`. NumPy's column is the ufunc of `numba.vectorize` on one core."
)
SUITES = [
    Suite("Own operators with transcendental functions", _rows(TRANSCENDENTAL), None, 3, ABOUT),
    Suite("Other own operators", _rows(OTHERS), about=ABOUT),
]

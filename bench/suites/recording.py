"""Work so small, or so changeable, that the time for recording it shows."""

from functools import partial
from itertools import count

import numpy as np
from scipy import stats

import opskit
from bench.rows import Contest, Row, Suite, uniform
from bench.suites.fusion import plain_contest


def blend(a, b, c):
    t = (a - b) * 0.5 + c
    return t * t * (3.0 - 2.0 * t) + a * b


def equation_of_state(density, momentum, energy):
    speed = momentum / density
    pressure = 0.4 * (energy - 0.5 * momentum * speed)
    return np.abs(speed) + np.sqrt(1.4 * pressure / density)


def heat(u):
    u = u.copy()
    for _ in range(50):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return u


def burgers(u):
    for _ in range(50):
        new, middle = u.copy(), u[1:-1, 1:-1]
        slope = (middle - u[:-2, 1:-1]) + (middle - u[1:-1, :-2])
        new[1:-1, 1:-1] = middle - 0.01 * middle * slope + 0.02 * (u[2:, 1:-1] - middle)
        u = new
    return u


def conjugate_gradients(b):
    def apply(v):
        result = 2.5 * v
        result[1:] -= v[:-1]
        result[:-1] -= v[1:]
        return result

    x, r, p = np.zeros_like(b), b.copy(), b.copy()
    old = np.dot(r, r)
    for _ in range(20):
        q = apply(p)
        alpha = old / np.dot(p, q)
        x += alpha * p
        r -= alpha * q
        new = np.dot(r, r)
        if np.sqrt(new) < 1e-14:
            break
        p, old = r + new / old * p, new
    return x


def fixed_point(x):
    for _ in range(20):
        new = 0.5 * x + 0.1 * (1 - x * x) + 0.01 * x.mean()
        change, x = np.abs(new - x).max(), new
        if change < 1e-15:
            break
    return x


def logistic_history(start):
    v = np.empty((16, start.size))
    v[0] = start
    for t in range(15):
        v[t + 1] = v[t] + 0.1 * v[t] * (1 - v[t])
    return v


def leapfrog(start):
    x, v = np.zeros((16, start.size)), np.zeros((16, start.size))
    x[0] = start
    for t in range(15):
        v[t + 1] = v[t] - 0.1 * (x[t] - x[t] * x[t] * x[t] / 6)
        x[t + 1] = x[t] + 0.1 * v[t + 1]
    return x


def pendulums(v):
    for _ in range(500):
        v = v + 0.01 * np.sin(v)
    return v


def tree_sum(a, i=0, depth=10):
    return a[i] if not depth else sum(tree_sum(a, 2 * i + k, depth - 1) for k in (1, 2))


def repair(x, y, is_bad):
    x[is_bad] = np.exp(y[is_bad]) * np.sin(y[is_bad])
    return x


def _vectors(count, size):
    return [
        uniform("d", size, 1 + 9 * (seed == 2), 2 + 9 * (seed == 2), seed) for seed in range(count)
    ]


def _fused(function, count, size, rank=1):
    side = round(size ** (1 / rank))
    inputs = [x.reshape([side] * rank) for x in _vectors(count, size)]
    return plain_contest(function, *inputs, tolerance=1e-9)


def _sparse(size):
    is_bad = uniform("d", size, 0, 1, 5) < 1e-4
    return plain_contest(repair, *_vectors(2, size), is_bad, tolerance=1e-9)


def _with_new_lengths(ours, theirs, arrays, size):
    def caller(function):
        cuts = count()

        def call():
            length = size - next(cuts) % (size // 10)
            return function(*(x[:length] for x in inputs))

        return call

    inputs = _vectors(arrays, size)
    return Contest({"opskit": caller(ours), "numpy": caller(theirs)}, 0, 1e-9)


def _repeated(name, size):
    (x,) = _vectors(1, size)
    return Contest({m.__name__: partial(getattr(m, name), x) for m in (opskit, np)}, 0, 1e-9)


def _rows(names, prepare, targets):
    return [
        Row(name, size, partial(prepare, function), target)
        for name, function in names.items()
        for size, target in targets.items()
    ]


_STATISTICS = ("sum", "std", "nanmean")
SUITE = Suite(
    "Small and changing work",
    [
        *_rows(
            {"ten steps: a blend": blend, "ten steps: an equation of state": equation_of_state},
            lambda function, size: _fused(function, 3, size),
            {2**12: 0.6, 2**14: 1.5, 2**16: 3},
        ),
        *_rows(
            {"a stencil's loop: heat": heat, "a stencil's loop: Burgers": burgers},
            lambda function, size: _fused(function, 1, size, rank=2),
            {64**2: 0.6, 128**2: 1.3, 256**2: 3},
        ),
        *_rows(
            {"conjugate gradients": conjugate_gradients, "a fixed point": fixed_point},
            lambda function, size: _fused(function, 1, size),
            {2**14: 0.6, 2**16: 1.2},
        ),
        *_rows(
            {
                "rows of a history: logistic": logistic_history,
                "rows of a history: leapfrog": leapfrog,
            },
            lambda function, size: _fused(function, 1, size),
            {2**16: 1.5, 2**18: 1.5},
        ),
        Row("a loop with sin", 50, partial(_fused, pendulums, 1), 0.25),
        Row("a recursive helper", 2**16, partial(_fused, tree_sum, 1), 0.25),
        Row("a mask with one in 10,000 true", 2**21, _sparse, 0.7),
        *_rows(
            {f"{name}, a new length each time": name for name in _STATISTICS},
            lambda name, size: _with_new_lengths(getattr(opskit, name), getattr(np, name), 1, size),
            {300_000: 0.8},
        ),
        *_rows({name: name for name in _STATISTICS}, _repeated, {30_000: 0.7}),
        *_rows(
            {"a formula, a new length each time": blend},
            lambda function, size: _with_new_lengths(opskit.fuse(function), function, 3, size),
            {100_000: 2, 300_000: 2},
        ),
        *_rows(
            {"scipy.stats.sem": stats.sem, "scipy.stats.skew": stats.skew},
            lambda function, size: _fused(function, 1, size),
            {10**6: 0.5},
        ),
    ],
    about="Each function runs unchanged under `fuse`, and the statistics are opskit's own. "
    "NumPy's time for conjugate gradients varies twofold with the state of `malloc`.",
)

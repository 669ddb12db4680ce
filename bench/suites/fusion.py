"""Fused functions: formulas against every peer, and whole jobs against NumPy."""

from functools import partial

import numpy as np

import opskit
from bench.jobs import JOBS
from bench.rows import SIZES, Contest, Row, Suite, peer, uniform

FORMULAS = {  # each with the tolerance of its inexact operators
    "(2*a + 3*b) / (a*b + 4.1)": 0,
    "where(a > b, a % b, a*a - b)": 0,
    "sin(a)**2 + cos(b)**2": 1e-14,
    "sqrt(a*a + b*b) - 0.5*a": 0,
    "exp(-a*a / 200) * log(b)": 1e-14,
    "((0.25*a + 0.75)*a - 1.5)*a - 2*b": 0,
}


def _function(formula, module):
    return eval(f"lambda a, b: {formula}", dict(vars(module)))


def formula_contest(formula, size):
    a, b = uniform("d", size, -50, 50), uniform("d", size, 1, 20, seed=1)
    plain = _function(formula, np)
    calls = {"opskit": partial(opskit.fuse(plain), a, b), "numpy": partial(plain, a, b)}
    if torch := peer("torch"):
        calls["torch"] = partial(_function(formula, torch), *map(torch.from_numpy, (a, b)))
    if numexpr := peer("numexpr"):
        calls["numexpr"] = partial(numexpr.evaluate, formula, {"a": a, "b": b})
    return Contest(calls, 3 * a.nbytes, FORMULAS[formula])


def plain_contest(function, *inputs, tolerance=0):
    calls = {"opskit": opskit.fuse(function), "numpy": function}
    return Contest({name: partial(call, *inputs) for name, call in calls.items()}, 0, tolerance)


def job_contest(job, size):
    return plain_contest(job.function, *job.inputs(size), tolerance=job.tolerance)


def _with_nan(a):
    return np.where(uniform("f", a.shape, 0, 1, seed=2) < 0.1, np.nan, a)


# The first formula again, from two arrays of the row's size.
AWKWARD = {
    "10% NaN": lambda a, b: (_with_nan(a), b),
    "(N, 3) with (3,)": lambda a, b: (a[: a.size // 3 * 3].reshape(-1, 3), b[:3]),
    "(N, 3) with (N, 1)": lambda a, b: (
        a[: a.size // 3 * 3].reshape(-1, 3),
        b[: a.size // 3, None],
    ),
    "columns of a table": lambda a, b: np.stack([a, b, a], 1).T[:2],
}


def awkward_contest(arrange, size):
    inputs = arrange(uniform("d", size, -50, 50), uniform("d", size, 1, 20, seed=1))
    return plain_contest(_function(next(iter(FORMULAS)), np), *inputs)


SUITES = [
    Suite(
        "Fused formulas",
        [Row(f, n, partial(formula_contest, f), 1.8, 1.5) for n in SIZES for f in FORMULAS],
        mean_over_best=2.5,
    ),
    Suite(
        "Fused formula on awkward inputs",
        [
            Row(label, size, partial(awkward_contest, arrange), 1.8)
            for size in SIZES
            for label, arrange in AWKWARD.items()
        ]
        + [Row("small", n, partial(awkward_contest, lambda *x: x)) for n in (10, 4096, 16384)],
    ),
    Suite(
        "Fused jobs",
        [
            Row(f"{job.field}: {name}", job.size, partial(job_contest, job), 0.9)
            for name, job in JOBS.items()
        ],
        mean_over_numpy=4,
    ),
]

"""Programs that nobody rewrites: NumPy under `accelerate()`, pandas, xarray and Dask."""

import operator
from functools import partial

import numpy as np

import opskit
from bench.jobs import JOBS
from bench.rows import Contest, Row, Suite, peer, uniform
from bench.suites.division import operands

ROWS = 4_000_000


def accelerated(function, *inputs, tolerance=0):
    def ours():
        with opskit.accelerate():  # switching is timed too
            return function(*inputs)

    return Contest({"opskit": ours, "numpy": partial(function, *inputs)}, 0, tolerance)


def job_contest(job, size):
    return accelerated(job.function, *job.inputs(size), tolerance=job.tolerance)


# Each makes a container from an array, and has it computed.
CONTAINERS = {
    "pandas": (lambda x: peer("pandas").Series(x), lambda x: x),
    "xarray": (lambda x: peer("xarray").DataArray(x), lambda x: x),
    "dask": (lambda x: peer("dask.array").from_array(x, 500_000), lambda x: x.compute()),
}


def in_container(name, library, size):
    make, finish = CONTAINERS[library]
    x, y = map(make, operands("float64", size))
    return Contest({m.__name__: lambda m=m: finish(getattr(m, name)(x, y)) for m in (opskit, np)})


def _masked(x, y):
    mask, out = x > y, np.zeros_like(x)
    return lambda: np.exp(x, where=mask, out=out)


def _at(x, y):
    places = np.random.default_rng(0).permutation(x.size)
    return lambda: np.exp.at(copy := x.copy(), places) or copy


SHORT_LOOPS = {
    "exp under a random mask": _masked,
    "exp.at": _at,
    "hypot.reduce along rows of 4": lambda x, y: partial(np.hypot.reduce, x.reshape(-1, 4), 1),
    "power over four columns": lambda x, y: partial(np.power, x.reshape(-1, 4), y[:4]),
}


def short_loop(make, size):
    return accelerated(
        make(*(uniform("d", size, 0.1, 3, seed) for seed in (0, 1))), tolerance=1e-14
    )


SUITES = [
    Suite(
        "Short inner loops under accelerate()",
        [Row(name, 2**18, partial(short_loop, make), 0.67) for name, make in SHORT_LOOPS.items()],
    ),
    Suite(
        "Jobs under accelerate()",
        [
            Row(f"{job.field}: {name}", job.size, partial(job_contest, job), 0.9)
            for name, job in JOBS.items()
        ],
        mean_over_numpy=1.8,
    ),
    Suite(
        "Unchanged calls and containers",
        [
            Row(
                "a % b under accelerate()",
                ROWS,
                lambda size: accelerated(operator.mod, *operands("float64", size)),
                8,
            ),
            *(
                Row(f"{name} in {library}", ROWS, partial(in_container, name, library), 2.5)
                for library in CONTAINERS
                for name in ("fmod", "remainder")
                if peer(library)
            ),
        ],
    ),
]

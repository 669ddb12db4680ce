"""`reduce` over each axis of a matrix, and over other dtypes and shapes."""

from functools import partial
from itertools import product

import numpy as np

import opskit
from bench.rows import SIZES, Contest, Row, Suite, peer, uniform

_TORCH = {"add": "sum", "maximum": "amax", "multiply": "prod"}
AXES = {"axis 0": 0, "axis 1": 1, "both axes": None}


def reduction(name, dtype, columns, axis, size):
    bounds = (0.999, 1.001) if name == "multiply" else (0, 100)
    a = uniform(dtype, (size // columns, columns), *bounds)
    calls = {m.__name__: partial(getattr(m, name).reduce, a, axis) for m in (opskit, np)}
    if torch := peer("torch"):
        function, tensor = getattr(torch, _TORCH[name]), torch.from_numpy(a)
        calls["torch"] = partial(function, tensor, *([] if axis is None else [axis]))
    return Contest(calls, a.nbytes, 1e-5 if dtype == "float32" else 1e-10)


def matrix_rows():
    for label, axis in AXES.items():
        sums = partial(reduction, "add", "float64", 4096, axis)
        yield Row(f"add.reduce 2048 x 4096 float64, {label}", 2**23, sums, 1.3, 0.9)


OTHERS = {
    "add.reduce float64": ("add", "float64", 1, None),
    "add.reduce float32": ("add", "float32", 1, None),
    "add.reduce int32": ("add", "int32", 1, None),
    "add.reduce N x 4 float64, axis 0": ("add", "float64", 4, 0),
    "add.reduce N x 4 float64, axis 1": ("add", "float64", 4, 1),
    "add.reduce N x 64 float64, axis 1": ("add", "float64", 64, 1),
    "add.reduce N x 128 float64, axis 1": ("add", "float64", 128, 1),
    "maximum.reduce float64": ("maximum", "float64", 1, None),
    "multiply.reduce float64": ("multiply", "float64", 1, None),
    "multiply.reduce N x 512 float64, axis 0": ("multiply", "float64", 512, 0),
}

WAYS = {
    "whole": (1, None),
    **{f"along rows of {n:,}": (n, 1) for n in (7, 24, 100, 512, 4096)},
    **{f"down {n:,} columns": (n, 0) for n in (7, 100, 4096)},
}


def statistic(name, dtype, columns, axis, size):
    bounds = (0.999, 1.001) if name == "prod" else (0, 100)
    a = uniform(dtype, size if axis is None else (-(-size // columns), columns), *bounds)
    calls = {m.__name__: partial(getattr(m, name), a, axis) for m in (opskit, np)}
    if torch := peer("torch"):
        function, tensor = getattr(torch, name.replace("max", "amax")), torch.from_numpy(a)
        calls["torch"] = partial(function, tensor, *([] if axis is None else [axis]))
    return Contest(calls, a.nbytes, 1e-2 if dtype == "float32" else 1e-10)


def statistic_rows():
    names, dtypes = ("sum", "max", "argmin", "prod"), ("float64", "float32")
    for name, dtype, way, size in product(names, dtypes, WAYS, (2**17, 2**20, 2**23)):
        contest = partial(statistic, name, dtype, *WAYS[way])
        yield Row(f"{name} {dtype}, {way}", size, contest, 0.9, None if name == "prod" else 0.7)


SUITES = [
    Suite("Reductions along rows and down columns", list(statistic_rows()), mean_over_best=1.3),
    Suite("Sums of a matrix", list(matrix_rows())),
    Suite(
        "Other reductions",
        [
            Row(label, size, partial(reduction, *case))
            for size in SIZES
            for label, case in OTHERS.items()
        ],
    ),
]

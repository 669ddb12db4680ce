"""Quantiles and scatters."""

from functools import partial

import numpy as np

import opskit
from bench.rows import Contest, Row, Suite, peer, uniform

SHAPES = {"100 down": ((100, -1), 0), "100 along": ((-1, 100), 1), "all": ((-1,), None)}
SHAPES |= {"5 down": ((5, -1), 0), "10,000 along": ((-1, 10_000), 1)}


def quantile(name, dtype, shape, axis, size):
    a = uniform(dtype, size - size % 10_000, 1, 250).reshape(shape)
    q = () if "median" in name else ([0.1, 0.5, 0.9],)
    if name.startswith("nan"):
        a[uniform("f", a.shape, 0, 1, seed=1) < 0.01] = np.nan
    modules = {"opskit": opskit, "numpy": np}
    if name.startswith("nan") and (numbagg := peer("numbagg")):
        modules["numbagg"] = numbagg
        getattr(numbagg, name)(a, *q, axis=axis)  # which compiles it
    calls = {label: partial(getattr(m, name), a, *q, axis=axis) for label, m in modules.items()}
    return Contest(calls, a.nbytes)


def quantile_row(name, dtype, label):
    over_numpy = {"nanmedian": 3, "nanquantile": 20 if "100 " in label else 2}.get(name, 2)
    prepare = partial(quantile, name, dtype, *SHAPES[label])
    return Row(f"{name} {dtype}, {label}", 2**20, prepare, over_numpy, 1)


def scatter(call, bins, size):
    index, x = uniform("l", size, 0, bins), uniform("d", size, 0, 1, seed=1)
    return Contest({m.__name__: partial(call, m, index, x, bins) for m in (opskit, np)})


def at(ufunc, table, index, values):
    ufunc.at(table, index, values)
    return table


def deposit(index, x, bins):
    return np.bincount((x * bins).astype(int), x * (1 - x))


def spectrum(index, x, bins):
    return np.histogram(np.sqrt(1 - x * x), bins, (0, 1))[0]


def pull(index, x, bins):
    rows = x.reshape(-1, 4)[:, :3]
    return at(np.add, np.zeros((bins, 3)), index[: len(rows)], rows * (1 - rows))


def _fused(function):
    fused = opskit.fuse(function)
    return lambda m, *args: (fused if m is opskit else function)(*args)


SCATTERS = {
    "add.at of rows of 3": (
        lambda m, i, x, n: at(m.add, np.zeros((n, 3)), i[: len(i) // 4], x.reshape(-1, 4)[:, :3]),
        4,
    ),
    "add.at on a grid": (lambda m, i, x, n: at(m.add, np.zeros((n, 2)), (i, i & 1), x), 1),
    "add.at": (lambda m, i, x, n: at(m.add, np.zeros(n), i, x), 1),
    "maximum.at": (lambda m, i, x, n: at(m.maximum, np.zeros(n), i, x), 1),
    "bincount": (lambda m, i, x, n: m.bincount(i), 1.5),
    "bincount with weights": (lambda m, i, x, n: m.bincount(i, x), 1.5),
    "histogram": (lambda m, i, x, n: m.histogram(x, n)[0], 4),
    "histogram with weights": (lambda m, i, x, n: m.histogram(x, n, (0, 1), weights=x)[0], 4),
    "a fused bincount of two formulas": (_fused(deposit), 1.5),
    "a fused histogram of a formula": (_fused(spectrum), 4),
    "a fused add.at of rows": (_fused(pull), 4),
    "histogram with uneven bins": (
        lambda m, i, x, n: m.histogram(x, np.geomspace(1e-3, 1, n))[0],
        1,
    ),
}
SUITES = [
    Suite(
        "Quantiles",
        [
            quantile_row(name, dtype, label)
            for name in ("median", "quantile", "nanmedian", "nanquantile")
            for dtype in ("float32", "float64")
            for label in SHAPES
            if (name, label) != ("nanquantile", "5 down")  # which takes NumPy seconds
        ]
        + [quantile_row("median", "uint8", "100 down")],
        about="The median or three quantiles of slices of so many elements, down the columns or "
        "along the rows. For the `nan` forms, one element in a hundred is NaN.",
    ),
    Suite(
        "Scatters",
        [
            Row(f"{name}, {bins} bins", 2**22, partial(scatter, call, bins), target)
            for name, (call, target) in SCATTERS.items()
            for bins in (100, 100_000)
        ],
        about="Each element falls into a random bin. The fused rows also compute their operands.",
    ),
]

"""Products of thin matrices, which a fused function takes from BLAS."""

from functools import partial

import numpy as np

from bench.rows import Row, Suite, uniform
from bench.suites.fusion import plain_contest


def gram(x):
    return x.T @ x


def moments(x, weights):
    return weights.T @ x


def covariance(x, weights, mean):
    centred = x - mean
    return (weights * centred.T) @ centred


def distances(x, precision, mean):
    centred = x - mean
    return (centred @ precision * centred).sum(axis=1)


def layers(x, weights):
    return np.tanh(x @ weights + 1) @ weights.T


N = None
PRODUCTS = {
    **{
        f"(n, {k}) by ({k}, {m})": (np.matmul, (N, k), (k, m))
        for k, m in ((3, 3), (8, 8), (16, 2), (16, 16))
    },
    **{f"x.T @ x of (n, {k})": (gram, (N, k)) for k in (3, 8, 16)},
    "(8, n) by (n, 6)": (moments, (N, 6), (N, 8)),
    "a weighted covariance of (n, 3)": (covariance, (N, 3), (N,), (3,)),
    "Mahalanobis distances of (n, 6)": (distances, (N, 6), (6, 6), (6,)),
    "two layers of 8": (layers, (N, 8), (8, 8)),
}


def product(function, shapes, rows):
    shapes = ([extent or rows for extent in shape] for shape in shapes)
    arrays = (uniform("d", shape, 1, 2, seed) for seed, shape in enumerate(shapes))
    return plain_contest(function, *arrays, tolerance=1e-9)


SUITE = Suite(
    "Thin matrix products",
    [
        Row(name, rows, partial(product, function, shapes))
        for name, (function, *shapes) in PRODUCTS.items()
        for rows in (50_000, 10**6)
    ],
    about="Each runs under `fuse`, beside NumPy's OpenBLAS. The size is n.",
)

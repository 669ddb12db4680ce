"""Functions that reduce, slice, index or grow long, in plain NumPy and as users write them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bench.jobs import within
from bench.rows import uniform


class Function(NamedTuple):
    plain: Callable[..., Any]
    inputs: Callable[[int], tuple[Any, ...]]  # from about the number of elements
    size: int
    tolerance: float  # relative; 0 where every operator is exact


FUNCTIONS: dict[str, Function] = {}


def row(name, inputs, size, tolerance=0.0):
    def register(function):
        FUNCTIONS[name] = Function(function, inputs, size, tolerance)
        return function

    return register


def matrix(columns, dtype="d", vectors=0):
    """With so many vectors of a row's length."""
    return lambda n: (
        uniform(dtype, (n // columns, columns), -3, 3),
        *(uniform(dtype, columns, 0.5, 2, seed + 1) for seed in range(vectors)),
    )


# Reductions that later steps use


@row("softmax", matrix(512), 2**22, 1e-12)
def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@row("layer norm", matrix(512, vectors=2), 2**22, 1e-12)
def layer_norm(x, gain, bias):
    mean = x.mean(axis=-1, keepdims=True)
    variance = ((x - mean) ** 2).mean(axis=-1, keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-5) * gain + bias


@row("RMS norm and SiLU in float32", matrix(1024, "f", vectors=1), 2**22, 1e-5)
def rms_norm_silu(x, gain):
    h = x * gain / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + 1e-6)
    return h / (1 + np.exp(-h))


@row("standard scores of columns", matrix(64), 2**22, 1e-10)
def standard_scores(x):
    return (x - x.mean(axis=0)) / x.std(axis=0)


@row("kurtosis", within((-3, 5)), 2**21, 1e-10)
def kurtosis(x):
    return (((x - x.mean()) / x.std()) ** 4).mean()


def _memberships(n):
    return uniform("d", (n // 200, 10), 0, 1), uniform("d", (n // 200, 20), 0, 9, seed=1)


@row("the means of a mixture", _memberships, 8_000_000, 1e-10)
def mixture_means(shares, x):
    return (shares[:, :, None] * x[:, None, :]).sum(axis=0) / shares.sum(axis=0)[:, None]


def _logits(n):
    return uniform("f", (n // 100, 100), -5, 5), uniform("q", n // 100, 0, 100)


@row("cross entropy in float32", _logits, 4_000_000, 1e-5)
def cross_entropy(logits, labels):
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return -log_p[np.arange(len(labels)), labels].mean()


@row("unit vectors by linalg.norm", matrix(3), 3_000_000, 1e-14)
def unit_vectors(v):
    return v / np.linalg.norm(v, axis=1, keepdims=True)


def _points(n):
    return uniform("d", (n, 3), 0, 1), uniform("d", (32, 3), 0, 1, seed=1)


@row("the nearest of 32 centres", _points, 50_000)
def nearest(points, centres):
    return ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2).argmin(axis=1)


@row("n-body forces", lambda n: (uniform("d", (n, 3), -1, 1), uniform("d", n, 1, 2)), 1024, 1e-10)
def accelerations(position, mass):
    d = position[None, :, :] - position[:, None, :]
    r2 = (d * d).sum(axis=-1) + 0.01
    return (d * (mass / (r2 * np.sqrt(r2)))[:, :, None]).sum(axis=1)


@row("kernel density", lambda n: (uniform("d", n, -3, 3),), 4096, 1e-12)
def kernel_density(samples, width=0.2):
    z = (np.linspace(-4, 4, 1000)[:, None] - samples) / width
    return np.exp(-0.5 * z**2).mean(axis=1) / (width * (2 * np.pi) ** 0.5)


# Views of computed values


def _laplacian(z):
    return z[:-2, 1:-1] + z[2:, 1:-1] + z[1:-1, :-2] + z[1:-1, 2:] - 4 * z[1:-1, 1:-1]


@row("a stencil of a stencil", matrix(2000), 4_000_000)
def biharmonic_step(u):
    return u[2:-2, 2:-2] - 0.01 * _laplacian(_laplacian(u))


@row("a periodic stencil by np.roll", matrix(2000), 4_000_000)
def allen_cahn_step(u):
    around = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)
    return u + 0.1 * (around - 4 * u) + 0.01 * (u - u * u * u)


@row("upwind fluxes by np.diff", within((0.5, 1), (-1, 1)), 4_000_000)
def advect(density, velocity):
    face = 0.5 * (velocity[1:] + velocity[:-1])
    flux = face * np.where(face > 0, density[:-1], density[1:])
    return density[1:-1] - 0.4 * np.diff(flux)


@row("pooling by reshape in float32", matrix(2048, "f"), 2**22)
def relu_pool(image):
    rows, columns = image.shape
    return np.maximum(1.5 * image - 0.2, 0).reshape(rows // 2, 2, columns // 2, 2).max(axis=(1, 3))


# Short axes and transposes


def _heads(n):
    angles = (uniform("f", (n // 512, 1, 32), -1, 1, seed) for seed in (1, 2))
    return uniform("f", (n // 512, 8, 64), -1, 1), *angles


@row("a rotary embedding in float32", _heads, 2**21)
def rotate_halves(x, cos, sin):
    a, b = x[..., :32], x[..., 32:]
    return np.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def _layers(n):
    return uniform("f", (n, 4), 0, 1), uniform("f", (n, 3), 0, 1, seed=1)


@row("alpha compositing in float32", _layers, 2**21)
def composite(front, back):
    alpha = front[:, 3:]
    return front[:, :3] * alpha + back * (1 - alpha)


@row("unit normals by np.cross", lambda n: (*matrix(3)(n), _points(n // 3)[0]), 3_000_000, 1e-14)
def normals(u, v):
    n = np.cross(u, v)
    return n / np.sqrt((n * n).sum(axis=1, keepdims=True))


@row("a matrix plus its transpose", matrix(2048, "f"), 2**22)
def symmetric_part(a):
    return 0.5 * (a + a.T)


# Gathers and masks


def _tokens(n):
    return uniform("f", (20_000, 256), -1, 1), uniform("q", (n // 2**17, 512), 0, 20_000)


@row("an embedding's rows in float32", _tokens, 2**22)
def embed(table, tokens):
    return table[tokens] * 16 + table[:512]


@row("interpolation in a table", lambda n: (uniform("d", n, 0, 1), uniform("d", 4097, 1, 2)), 2**22)
def interpolate(x, table):
    place = x * (len(table) - 1)
    i = np.clip(place.astype(np.int64), 0, len(table) - 2)
    weight = place - i
    return table[i] * (1 - weight) + table[i + 1] * weight


@row("an update under a mask", within((-2, 2)), 4_000_000)
def compress_peaks(x):
    y = 1.2 * x
    loud = y > 1
    y[loud] = np.sqrt(y[loud])
    return y


@row("a mean under a mask", within((0, 30), (0, 1)), 4_000_000, 1e-12)
def mean_of_good(reading, quality):
    return reading[(quality > 0.3) & (reading < 28)].mean()


@row("a piecewise law by np.select", within((0, 30)), 4_000_000)
def turbine_power(wind):
    rising = 0.9 * wind * wind * wind
    return np.select([wind < 3, wind < 12, wind < 25], [0 * wind, rising, 1555 - wind], 0.0)


# Long formulas


@row("GELU with x**3 in float32", matrix(1024, "f"), 2**21, 1e-4)
def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


_SERIES = [1 / (k + 1) for k in range(60)]


@row("a polynomial of degree 59", within((-1, 1)), 2**21)
def polynomial(x):
    total = np.zeros_like(x)
    for coefficient in _SERIES:
        total = total * x + coefficient
    return total


@row("an equation of state of 300 steps", within((0, 30), (30, 40), (0, 5000)), 2**20)
def density(temperature, salinity, pressure):
    """A ratio of polynomials in three variables, as for seawater. The coefficients are made up."""
    t, s, p = temperature / 40, np.sqrt((salinity + 24) / 40), pressure / 1e4
    above, below = 1000.0, 1.0
    for k in range(4):
        for j in range(6 - k):
            first, second = 0.0, 0.0
            for i in range(6 - k - j):
                first = first * t + (-1) ** i / (1 + i + 2 * j + 3 * k)
                second = second * t + 1e-3 / (2 + 3 * i + j + k)
            weight = 1.0
            for factor in [s] * j + [p] * k:
                weight = weight * factor
            above, below = above + first * weight, below + second * weight
    return above / below


# Stencil updates


@row("a stencil update in place", matrix(2000), 4_000_000)
def diffuse(u):
    u[1:-1, 1:-1] += 0.2 * _laplacian(u)
    return u


@row("a stencil into a second array", lambda n: (*matrix(2000)(n), *matrix(2000)(n)), 4_000_000)
def jacobi(new, u):
    new[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return new


# The peers compile no boolean index, and JAX writes into no array.


def _compress_peaks(x):
    y = 1.2 * x
    return np.where(y > 1, np.sqrt(y), y)


def _mean_of_good(reading, quality):
    good = (quality > 0.3) & (reading < 28)
    return np.where(good, reading, 0).sum() / good.sum()


def _turbine_power(wind):
    rated = np.where(wind < 25, 1555 - wind, 0.0)
    return np.where(wind < 3, 0 * wind, np.where(wind < 12, 0.9 * wind * wind * wind, rated))


def _diffuse(u):
    return u.at[1:-1, 1:-1].set(u[1:-1, 1:-1] + 0.2 * _laplacian(u))  # `add` is a slow scatter


def _jacobi(new, u):
    mean = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return new.at[1:-1, 1:-1].set(mean)


PORTS = {
    compress_peaks: _compress_peaks,
    mean_of_good: _mean_of_good,
    turbine_power: _turbine_power,
}
JAX_UPDATES = {diffuse: _diffuse, jacobi: _jacobi}

"""Whole jobs, in plain NumPy and as their users write them, each with a maker of its inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bench.rows import peer, uniform


class Job(NamedTuple):
    field: str
    function: Callable[..., Any]
    inputs: Callable[[int], tuple[Any, ...]]  # from about the number of elements
    size: int
    tolerance: float  # relative; 0 where every operator is exact


JOBS: dict[str, Job] = {}


def job(field, inputs, size, tolerance=0.0):
    def register(function):
        JOBS[function.__name__.replace("_", " ")] = Job(field, function, inputs, size, tolerance)
        return function

    return register


def within(*intervals, dtype="d"):
    return lambda n: tuple(uniform(dtype, n, *ends, seed) for seed, ends in enumerate(intervals))


# Geodesy


@job("geodesy", within((-80, 80), (-180, 180), (-80, 80), (-180, 180)), 2_000_000, 1e-9)
def haversine(lat1, lon1, lat2, lon2):
    lat1, lon1, lat2, lon2 = map(np.radians, (lat1, lon1, lat2, lon2))
    a = np.sin((lat2 - lat1) / 2) ** 2
    a += np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    return 2 * 6371.0 * np.arcsin(np.sqrt(a))


@job("geodesy", within((-90, 90), (-180, 180), (0, 9000)), 2_000_000, 1e-12)
def geodetic_to_cartesian(lat, lon, height):
    radius, e2 = 6378137.0, 6.69437999014e-3
    phi, lam = np.deg2rad(lat), np.deg2rad(lon)
    n = radius / np.sqrt(1 - e2 * np.sin(phi) ** 2)
    x = (n + height) * np.cos(phi) * np.cos(lam)
    y = (n + height) * np.cos(phi) * np.sin(lam)
    z = (n * (1 - e2) + height) * np.sin(phi)
    return x, y, z


# Finance


@job("finance", within((80, 120), (80, 120), (0.25, 2), (0.1, 0.5)), 2_000_000, 1e-10)
def black_scholes(spot, strike, years, sigma, rate=0.03):
    ndtr = peer("scipy.special").ndtr
    d1 = (np.log(spot / strike) + (rate + 0.5 * sigma**2) * years) / (sigma * np.sqrt(years))
    d2 = d1 - sigma * np.sqrt(years)
    discounted = strike * np.exp(-rate * years)
    call = spot * ndtr(d1) - discounted * ndtr(d2)
    return call, call - spot + discounted


@job("finance", within((0, 250_000), (0, 20_000)), 4_000_000)
def income_tax(income, deductions):
    taxable = np.maximum(income - deductions, 0)
    tax = 0.0
    for low, high, rate in [(0, 12e3, 0.1), (12e3, 45e3, 0.2), (45e3, 1e5, 0.3), (1e5, 1e9, 0.45)]:
        tax = tax + rate * np.clip(taxable - low, 0, high - low)
    return np.round(tax, 2)


# Imaging


def _layers(n):
    shape = (n // 3000, 1000)
    pictures = [uniform("B", (*shape, 3), 0, 256, seed) for seed in (0, 1)]
    return *pictures, uniform("f", shape, 0, 1, seed=2)


@job("imaging", _layers, 3_000_000)
def alpha_blend(front, back, opacity):
    alpha = opacity[..., None]
    mixed = front.astype(np.float32) * alpha + back.astype(np.float32) * (1 - alpha)
    return np.clip(mixed + 0.5, 0, 255).astype(np.uint8)


@job("imaging", lambda n: (uniform("f", (n // 3000, 1000, 3), 0, 1),), 3_000_000, 1e-5)
def white_balance_to_srgb(linear):
    x = np.clip(linear * np.array([1.12, 1.0, 0.87], np.float32), 0, 1)
    return np.where(x <= 0.0031308, 12.92 * x, 1.055 * x ** (1 / 2.4) - 0.055)


@job("imaging", lambda n: (uniform("f", (n // 2000, 2000), 0, 1),), 4_000_000)
def sobel_edges(p):
    gx = (p[:-2, 2:] + 2 * p[1:-1, 2:] + p[2:, 2:]) - (p[:-2, :-2] + 2 * p[1:-1, :-2] + p[2:, :-2])
    gy = (p[2:, :-2] + 2 * p[2:, 1:-1] + p[2:, 2:]) - (p[:-2, :-2] + 2 * p[:-2, 1:-1] + p[:-2, 2:])
    return np.sqrt(gx**2 + gy**2)


# Hashing


@job("hashing", within((0, 2**63), dtype="Q"), 4_000_000)
def splitmix_buckets(keys, buckets=1_000_003):
    z = keys + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return (z ^ (z >> 31)) % buckets


@job("hashing", within((0, 2**32), (0, 2**32), dtype="I"), 4_000_000)
def murmur_of_pairs(first, second, seed=42):
    h = np.uint32(seed)
    for k in (first, second):
        k = k * 0xCC9E2D51
        k = ((k << 15) | (k >> 17)) * 0x1B873593
        h = h ^ k
        h = ((h << 13) | (h >> 19)) * 5 + 0xE6546B64
    h ^= 8
    h ^= h >> 16
    h *= 0x85EBCA6B
    h ^= h >> 13
    h *= 0xC2B2AE35
    return h ^ (h >> 16)


# Time series


def _ticks(n):
    gaps = uniform("q", n, 1, 20_000).astype("m8[ms]")
    return np.datetime64("2024-01-01", "ms") + gaps.cumsum(), uniform("d", n, 99, 101, seed=1)


@job("time series", _ticks, 4_000_000)
def office_hours(times, values):
    elapsed = times - np.datetime64("2024-01-01")  # a Monday
    weekday = elapsed // np.timedelta64(1, "D") % 7
    hour = elapsed // np.timedelta64(1, "h") % 24
    return np.where((weekday < 5) & (hour >= 9) & (hour < 17), values, np.nan)


@job("time series", _ticks, 4_000_000, 1e-10)
def realised_volatility(times, prices):
    returns = np.log(prices[1:] / prices[:-1])
    seconds = (times[1:] - times[:-1]) / np.timedelta64(1, "s")
    return np.sqrt(np.mean(returns**2 / seconds))


# Simulation


@job("simulation", lambda n: (uniform("d", (n // 2000, 2000), 0, 100),), 4_000_000)
def heat_step(u, alpha=0.2):
    new = u.copy()
    middle = u[1:-1, 1:-1]
    new[1:-1, 1:-1] = middle + alpha * (
        u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * middle
    )
    return new


def _particles(n):
    return uniform("d", (n // 3, 3), 0, 10), uniform("d", (n // 3, 3), -5, 5, seed=1)


@job("simulation", _particles, 3_000_000)
def particles_in_a_box(position, velocity, dt=0.01, drag=0.1):
    gravity, box = np.array([0, 0, -9.81]), np.array([10.0, 10.0, 20.0])
    velocity = velocity + (gravity - drag * velocity * np.abs(velocity)) * dt
    return (position + velocity * dt) % box, velocity


@job("simulation", within((-15, 15), (-20, 20), (5, 40)), 2_000_000)
def lorenz_ensemble(x, y, z, dt=0.005):
    for _ in range(10):
        x, y, z = x + dt * 10 * (y - x), y + dt * (x * (28 - z) - y), z + dt * (x * y - 8 / 3 * z)
    return x, y, z

"""Programs as their fields write them, with classes, libraries and everyday spellings."""

import numpy as np
from scipy.integrate import solve_ivp

import opskit
from bench.applications import registry
from bench.rows import uniform

FIELD_PROGRAMS, program = registry()


class ShallowWater:
    def __init__(self, height, dx=1.0, gravity=9.81):
        self.state = np.array([height, np.zeros_like(height), np.zeros_like(height)])
        self.dx, self.gravity, self.time = dx, gravity, 0.0

    def slope(self, field, axis):
        return (np.roll(field, -1, axis) - np.roll(field, 1, axis)) / (2 * self.dx)

    def laplacian(self, field):
        p = np.pad(field, 1, mode="edge")
        return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * field

    def tendency(self, state):
        h, u, v = state
        dh = -self.slope(h * u, 0) - self.slope(h * v, 1)
        du = -self.gravity * self.slope(h, 0) + 0.1 * self.laplacian(u)
        dv = -self.gravity * self.slope(h, 1) + 0.1 * self.laplacian(v)
        return np.array([dh, du, dv])

    def step(self):
        dt = 0.2 * self.dx / np.sqrt(self.gravity * self.state[0].max())
        middle = self.state + 0.5 * dt * self.tendency(self.state)
        self.state = self.state + dt * self.tendency(middle)
        self.time += dt


@program("a shallow-water solver as a class", lambda: (uniform("d", (400, 400), 1, 1.1),))
def slosh(height):
    model = ShallowWater(height)
    for _ in range(5):
        model.step()
    return model.state


def _neurons(_, y, current):
    v, m, h, n = np.split(y, 4)
    am, bm = 0.1 * (v + 40) / (1 - np.exp(-(v + 40) / 10)), 4 * np.exp(-(v + 65) / 18)
    ah, bh = 0.07 * np.exp(-(v + 65) / 20), 1 / (1 + np.exp(-(v + 35) / 10))
    an, bn = 0.01 * (v + 55) / (1 - np.exp(-(v + 55) / 10)), 0.125 * np.exp(-(v + 65) / 80)
    dv = current - 120 * m**3 * h * (v - 50) - 36 * n**4 * (v + 77) - 0.3 * (v + 54.4)
    dv += 0.05 * (v.mean() - v)
    return np.concatenate([dv, am * (1 - m) - bm * m, ah * (1 - h) - bh * h, an * (1 - n) - bn * n])


def integrate(current, fuse=lambda function: function):
    """SciPy calls the right-hand side back, so that is what gets the decorator."""
    start = np.repeat([-65.0, 0.05, 0.6, 0.32], len(current))
    return solve_ivp(fuse(_neurons), (0, 0.5), start, args=(current,), t_eval=[0.5]).y


program("neurons under solve_ivp", lambda: (uniform("d", 30_000, 0, 10),))(integrate)
FUSED_WITHIN = {integrate: lambda current: integrate(current, opskit.fuse)}


def _springs():
    pairs = uniform("q", (2, 300_000), 0, 50_000)
    return uniform("d", (50_000, 3), 0, 20), pairs[0], pairs[1]


@program("particles on springs", _springs)
def relax(position, i, j):
    position, velocity = position.copy(), np.zeros_like(position)
    for _ in range(3):
        d = position[j] - position[i]
        d -= 20 * np.round(d / 20)
        r = np.sqrt(np.einsum("ij,ij->i", d, d)) + 1e-9
        f = ((r - 1) / r)[:, None] * d
        forces = np.zeros_like(position)
        np.add.at(forces, i, f)
        np.add.at(forces, j, -f)
        velocity = 0.99 * velocity + 0.01 * forces
        position = (position + 0.01 * velocity) % 20
    counts, _ = np.histogram(r, bins=50, range=(0, 18))
    return np.append(position, counts)


class Vec3:
    def __init__(self, x, y, z):
        self.x, self.y, self.z = x, y, z

    def __add__(self, other):
        return Vec3(self.x + other.x, self.y + other.y, self.z + other.z)

    def __sub__(self, other):
        return Vec3(self.x - other.x, self.y - other.y, self.z - other.z)

    def __mul__(self, factor):
        return Vec3(self.x * factor, self.y * factor, self.z * factor)

    def dot(self, other):
        return self.x * other.x + self.y * other.y + self.z * other.z

    def unit(self):
        return self * (1 / np.sqrt(self.dot(self)))


_SPHERES = [(Vec3(0.8, 0.1, 1.0), 0.6), (Vec3(-0.7, 0.1, 2.2), 0.6), (Vec3(0, -999.5, 0), 999.0)]


def _distance(origin, ray, centre, radius):
    offset = origin - centre
    b = ray.dot(offset)
    square = b * b - offset.dot(offset) + radius * radius
    near = -b - np.sqrt(np.maximum(square, 0))
    return np.where((square > 0) & (near > 1e-4), near, 1e9)


@program("a ray tracer with a vector class", lambda: (480, 640))
def trace(height, width):
    x = np.tile(np.linspace(-1, 1, width), height)
    y = np.repeat(np.linspace(1, -0.5, height), width)
    eye, light = Vec3(0, 0.35, -1), Vec3(5, 5, -10)
    ray, colour = (Vec3(x, y, 0) - eye).unit(), Vec3(0, 0, 0)
    distances = [_distance(eye, ray, *sphere) for sphere in _SPHERES]
    nearest = np.minimum(np.minimum(distances[0], distances[1]), distances[2])
    for k, ((centre, radius), distance) in enumerate(zip(_SPHERES, distances, strict=True)):
        point = eye + ray * distance
        normal, towards = (point - centre) * (1 / radius), (light - point).unit()
        is_lit = _distance(point, towards, *_SPHERES[(k + 1) % 3]) > 1e8
        shade = 0.05 + np.maximum(normal.dot(towards), 0) * is_lit
        colour = colour + Vec3(0.3 * k, 0.5, 1 - 0.3 * k) * (shade * (distance == nearest))
    return np.clip(np.column_stack([colour.x, colour.y, colour.z]), 0, 1)


@program("a Gaussian mixture with full covariances", lambda: (uniform("d", (100_000, 3), -3, 3), 4))
def expectation_maximisation(x, count):
    means, covariances = x[:count].copy(), np.array([np.eye(3)] * count)
    weights = np.full(count, 1 / count)
    for _ in range(3):
        columns = []
        for k in range(count):
            whitened = (x - means[k]) @ np.linalg.cholesky(np.linalg.inv(covariances[k]))
            scale = np.log(weights[k]) - 0.5 * np.log(np.linalg.det(covariances[k]))
            columns.append(scale - 0.5 * np.einsum("ij,ij->i", whitened, whitened))
        log_p = np.column_stack(columns)
        shares = np.exp(log_p - log_p.max(axis=1, keepdims=True))
        shares /= shares.sum(axis=1, keepdims=True)
        totals = shares.sum(axis=0)
        weights, means = totals / len(x), shares.T @ x / totals[:, None]
        for k in range(count):
            offsets = x - means[k]
            covariances[k] = (shares[:, k, None] * offsets).T @ offsets / totals[k]
    return means


@program("Monte Carlo paths", lambda: (uniform("d", (30, 2, 100_000), -1.73, 1.73),))
def heston(shocks):
    paths = shocks.shape[-1]
    price, variance = np.full(paths, 100.0), np.full(paths, 0.04)
    average, is_alive, dt = np.zeros(paths), np.ones(paths, bool), 1 / len(shocks)
    for first, second in shocks:
        positive, mixed = np.maximum(variance, 0), -0.7 * first + np.sqrt(1 - 0.7**2) * second
        price *= np.exp((0.03 - 0.5 * positive) * dt + np.sqrt(positive * dt) * first)
        variance += 2 * (0.04 - positive) * dt + 0.3 * np.sqrt(positive * dt) * mixed
        is_alive &= price < 140
        average += price * dt
    payoff = np.where(is_alive, np.maximum(average - 100, 0), 0) * np.exp(-0.03)
    return np.array([payoff.mean(), payoff.std() / np.sqrt(paths), np.percentile(payoff, 95)])


def _temperatures():
    kelvin = uniform("f", (120, 60, 120), 270, 310)
    return (np.where(uniform("f", kelvin.shape, 0, 1, seed=1) < 0.05, np.nan, kelvin),)


@program("a climate job", _temperatures)
def heat_waves(kelvin):
    celsius = (kelvin - 273.15).reshape(10, 12, *kelvin.shape[1:])
    anomaly = (celsius - np.nanmean(celsius, axis=0)).reshape(kelvin.shape)
    threshold = np.nanpercentile(anomaly, 90, axis=0)
    excess = np.nansum(np.where(anomaly > threshold, anomaly - threshold, 0), axis=0)
    area = np.cos(np.deg2rad(np.linspace(-88.5, 88.5, kelvin.shape[1])))
    return np.average(excess / np.nanstd(anomaly, axis=0), axis=0, weights=area)


@program("an image's recolouring", lambda: (uniform("B", (720, 1280, 3), 0, 256),))
def recolour(photo):
    image = photo / 255.0
    grey = image @ np.array([0.299, 0.587, 0.114])
    p = np.pad(grey, 1, mode="reflect")
    edges = np.hypot(p[1:-1, 2:] - p[1:-1, :-2], p[2:, 1:-1] - p[:-2, 1:-1])
    image = grey[..., None] + 1.3 * (image - grey[..., None])
    image[edges > edges.mean() + 2 * edges.std()] = (1.0, 0.2, 0.0)
    return np.dstack([np.clip(image, 0, 1), 1 - 0.5 * grey])


@program("the game of life", lambda: (uniform("B", (1000, 1000), 0, 2),))
def life(board):
    for _ in range(10):
        shifts = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
        around = sum(np.roll(np.roll(board, i, 0), j, 1) for i, j in shifts)
        board = ((around == 3) | ((board == 1) & (around == 2))).astype(np.uint8)
    return board


def _examples():
    return uniform("d", (100_000, 20), -1, 1), uniform("q", 100_000, 0, 2)


@program("logistic regression", _examples)
def fit(x, labels):
    x = np.hstack([(x - x.mean(axis=0)) / x.std(axis=0), np.ones((len(x), 1))])
    weights, losses = np.zeros(x.shape[1]), []
    for _ in range(10):
        p = 1 / (1 + np.exp(-(x @ weights)))
        losses.append(-np.mean(labels * np.log(p) + (1 - labels) * np.log(1 - p)))
        weights -= 0.5 * x.T @ (p - labels) / len(x)
    return np.append(weights, losses)


@program("the Mandelbrot set", lambda: (400, 600))
def escape_times(height, width):
    c = np.linspace(-2, 1, width)[None, :] + 1j * np.linspace(-1, 1, height)[:, None]
    z, times = np.zeros_like(c), np.zeros(c.shape, int)
    for _ in range(20):
        is_inside = np.abs(z) <= 2
        z[is_inside] = z[is_inside] ** 2 + c[is_inside]
        times += is_inside
    return times

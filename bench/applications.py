"""Programs of some dozens of lines in plain NumPy, whose first calls have much to compile."""

import numpy as np

from bench.rows import uniform


def registry():
    """Each program and what makes its arguments, by name, and a decorator that enters one."""
    programs = {}

    def entering(name, arguments):
        def enter(function):
            programs[name] = function, arguments
            return function

        return enter

    return programs, entering


APPLICATIONS, application = registry()


def _blurred(z):
    z = (z[:-4] + 4 * z[1:-3] + 6 * z[2:-2] + 4 * z[3:-1] + z[4:]) / 16
    return (z[:, :-4] + 4 * z[:, 1:-3] + 6 * z[:, 2:-2] + 4 * z[:, 3:-1] + z[:, 4:]) / 16


def _edges(z):
    across = z[:-2] + 2 * z[1:-1] + z[2:]
    down = z[:, :-2] + 2 * z[:, 1:-1] + z[:, 2:]
    return np.hypot(across[:, 2:] - across[:, :-2], down[2:] - down[:-2])


@application("an image pipeline", lambda: (uniform("B", (720, 1280, 3), 0, 256),))
def develop(photo):
    rgb = photo.astype(np.float32) / 255
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    means = linear.mean(axis=(0, 1))
    linear = linear * (means.mean() / means)
    luma = 0.2126 * linear[..., 0] + 0.7152 * linear[..., 1] + 0.0722 * linear[..., 2]
    soft = _blurred(luma)
    edges = _edges(soft)
    luma, soft, linear = luma[3:-3, 3:-3], soft[1:-1, 1:-1], linear[3:-3, 3:-3]
    sharp = np.maximum(luma + 1.5 * np.clip(edges / edges.max(), 0, 1) * (luma - soft), 0)
    key = np.exp(np.log(sharp + 1e-3).mean())
    scaled = 0.18 * sharp / key
    toned = scaled * (1 + scaled / 4) / (1 + scaled)
    height, width = toned.shape
    y = np.linspace(-1, 1, height, dtype=np.float32)[:, None]
    x = np.linspace(-1, 1, width, dtype=np.float32)
    gain = toned / (luma + 1e-3) * (1 - 0.25 * (x * x + y * y))
    graded = np.clip(linear * gain[..., None], 0, 1)
    return 255 * np.where(graded <= 0.0031308, 12.92 * graded, 1.055 * graded ** (1 / 2.4) - 0.055)


def _scene(x, y, z):
    ball = np.sqrt(x * x + (y - 0.2) ** 2 + (z - 4) ** 2) - 1
    ring = np.sqrt((np.sqrt((x - 1.2) ** 2 + (z - 4) ** 2) - 0.9) ** 2 + (y + 0.3) ** 2) - 0.25
    blend = np.clip(0.5 + 0.5 * (ring - ball) / 0.3, 0, 1)
    shape = ring + blend * (ball - ring) - 0.3 * blend * (1 - blend)
    return np.minimum(shape, y + 1 + 0.05 * np.sin(2 * x))


@application("a ray marcher", lambda: (360, 640))
def render(height, width):
    u, v = np.meshgrid(np.linspace(-1, 1, width), np.linspace(0.6, -0.6, height))
    length = np.sqrt(u * u + v * v + 1.5**2)
    dx, dy, dz = u / length, v / length, 1.5 / length
    depth = np.zeros((height, width))
    for _ in range(24):
        gap = _scene(depth * dx, depth * dy, depth * dz)
        depth = np.where((gap > 1e-3) & (depth < 20), depth + gap, depth)
    x, y, z = depth * dx, depth * dy, depth * dz
    here = _scene(x, y, z)
    nx = _scene(x + 1e-3, y, z) - here
    ny = _scene(x, y + 1e-3, z) - here
    nz = _scene(x, y, z + 1e-3) - here
    lit = (0.5 * nx + 0.7 * ny - 0.5 * nz) / np.sqrt(nx * nx + ny * ny + nz * nz + 1e-30)
    shade = 0.1 + 0.9 * np.maximum(lit, 0)
    fog = np.exp(-0.01 * depth * depth)
    return np.where(depth < 20, shade * fog + 0.7 * (1 - fog), 0.7) ** 0.4545


def _faces(q):
    behind, ahead = q[1:-1] - q[:-2], q[2:] - q[1:-1]
    least = np.sign(behind) * np.minimum(np.abs(behind), np.abs(ahead))
    slope = np.where(behind * ahead > 0, least, 0.0)
    return (q[1:-1] + 0.5 * slope)[:-1], (q[1:-1] - 0.5 * slope)[1:]


def _side(density, speed, pressure):
    momentum, energy = density * speed, pressure / 0.4 + 0.5 * density * speed**2
    fluxes = momentum, momentum * speed + pressure, (energy + pressure) * speed
    return (density, momentum, energy), fluxes, np.sqrt(1.4 * pressure / density)


def _rates(density, momentum, energy):
    speed = momentum / density
    pressure = 0.4 * (energy - 0.5 * momentum * speed)
    (dl, dr), (ul, ur), (pl, pr) = _faces(density), _faces(speed), _faces(pressure)
    (left, from_left, cl), (right, from_right, cr) = _side(dl, ul, pl), _side(dr, ur, pr)
    slow = np.minimum(np.minimum(ul - cl, ur - cr), 0)
    fast = np.maximum(np.maximum(ul + cl, ur + cr), 0)
    rates = []
    for ql, qr, fl, fr in zip(left, right, from_left, from_right, strict=True):
        flux = (fast * fl - slow * fr + slow * fast * (qr - ql)) / (fast - slow)
        rates.append(flux[:-1] - flux[1:])
    return rates, np.maximum(fast, -slow).max()


def _shock_tube(size=2**19):
    is_left = np.arange(size) < size // 2
    return np.where(is_left, 1, 0.125), np.zeros(size), np.where(is_left, 2.5, 0.25)


@application("a finite-volume solver with a limiter", _shock_tube)
def flow(density, momentum, energy):
    state = [density.copy(), momentum.copy(), energy.copy()]
    for _ in range(3):
        rates, fastest = _rates(*state)
        step, middle = 0.4 / fastest, [q.copy() for q in state]
        for q, rate in zip(middle, rates, strict=True):
            q[2:-2] += step * rate
        rates, _ = _rates(*middle)
        for q, half, rate in zip(state, middle, rates, strict=True):
            q[2:-2] = 0.5 * (q[2:-2] + half[2:-2] + step * rate)
    return state[0]


@application("a mixture model", lambda: (uniform("d", (50_000, 6), -3, 3), 8))
def cluster(points, count):
    points = (points - points.mean(axis=0)) / points.std(axis=0)
    means, variances = points[:count].copy(), np.ones((count, points.shape[1]))
    weights, history = np.full(count, 1 / count), []
    for _ in range(5):
        offsets = points[:, None, :] - means
        distances = (offsets**2 / variances).sum(axis=2)
        scales = np.log(2 * np.pi * variances).sum(axis=1)
        joint = np.log(weights) - 0.5 * (distances + scales)
        best = joint.max(axis=1, keepdims=True)
        evidence = best + np.log(np.exp(joint - best).sum(axis=1, keepdims=True))
        shares = np.exp(joint - evidence)
        history.append(evidence.mean())
        totals = shares.sum(axis=0) + 1e-10
        means = shares.T @ points / totals[:, None]
        spread = shares[:, :, None] * (points[:, None, :] - means) ** 2
        variances = spread.sum(axis=0) / totals[:, None] + 1e-6
        weights = totals / len(points)
    sizes = np.bincount(shares.argmax(axis=1), minlength=count)
    entropy = -(shares * np.log(shares + 1e-300)).sum(axis=1).mean()
    return np.array([*history, entropy, sizes.max()])


def _training_set():
    shapes = (2048, 256), (256, 512), (512, 100)
    arrays = (uniform("f", shape, -0.3, 0.3, seed) for seed, shape in enumerate(shapes))
    return *arrays, uniform("q", 2048, 0, 100)


@application("a network's training", _training_set)
def train(x, first, second, labels):
    weights, rows = [first.copy(), second.copy()], np.arange(len(x))
    moments = [(np.zeros_like(w), np.zeros_like(w)) for w in weights]
    for step in range(1, 4):
        hidden = x @ weights[0]
        spread = np.sqrt(hidden.var(axis=1, keepdims=True) + 1e-5)
        normal = (hidden - hidden.mean(axis=1, keepdims=True)) / spread
        gate = np.tanh(0.79788 * (normal + 0.044715 * normal * normal * normal))
        active = 0.5 * normal * (1 + gate)
        logits = active @ weights[1]
        chances = np.exp(logits - logits.max(axis=1, keepdims=True))
        chances /= chances.sum(axis=1, keepdims=True)
        loss = -np.log(chances[rows, labels]).mean()
        chances[rows, labels] -= 1
        slope = 0.5 * (1 + gate) + 0.4 * normal * (1 - gate * gate) * (1 + 0.134 * normal * normal)
        back = (chances @ weights[1].T) * slope
        along = (back * normal).mean(axis=1, keepdims=True)
        back = (back - back.mean(axis=1, keepdims=True) - normal * along) / spread
        gradients = x.T @ back / len(x), active.T @ chances / len(x)
        for w, g, (mean, power) in zip(weights, gradients, moments, strict=True):
            mean += 0.1 * (g - mean)
            power += 0.001 * (g * g - power)
            w -= 1e-3 * mean / (1 - 0.9**step) / (np.sqrt(power / (1 - 0.999**step)) + 1e-8)
    return loss


_LINKS = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
_WEIGHTS = [4 / 9, *[1 / 9] * 4, *[1 / 36] * 4]


def _cylinder():
    y, x = np.ogrid[:256, :512]
    return uniform("d", (9, 256, 512), 0.99, 1.01), (x - 128) ** 2 + (y - 128) ** 2 < 30**2


@application("a lattice Boltzmann flow", _cylinder)
def stream(start, is_solid):
    f = [weight * x for weight, x in zip(_WEIGHTS, start, strict=True)]
    for _ in range(4):
        density = f[0] + f[1] + f[2] + f[3] + f[4] + f[5] + f[6] + f[7] + f[8]
        u = (f[1] - f[3] + f[5] - f[6] - f[7] + f[8]) / density + 1e-4
        v = (f[2] - f[4] + f[5] + f[6] - f[7] - f[8]) / density
        energy, moved = 1.5 * (u * u + v * v), []
        for k, (cx, cy) in enumerate(_LINKS):
            along = 3 * (cx * u + cy * v)
            calm = _WEIGHTS[k] * density * (1 + along + 0.5 * along * along - energy)
            bounced = f[_LINKS.index((-cx, -cy))]
            after = np.where(is_solid, bounced, f[k] - (f[k] - calm) / 0.6)
            moved.append(np.roll(after, (cy, cx), (0, 1)))
        f = moved
    curl = (v[1:-1, 2:] - v[1:-1, :-2]) - (u[2:, 1:-1] - u[:-2, 1:-1])
    return np.where(is_solid[1:-1, 1:-1], 0, curl)


def _normal_cdf(x):
    t = 1 / (1 + 0.2316419 * np.abs(x))
    series = t * (0.31938153 + t * (-0.35656378 + t * (1.7814779 + t * (-1.821256 + 1.330274 * t))))
    tail = np.exp(-0.5 * x * x) / 2.5066283 * series
    return np.where(x > 0, 1 - tail, tail)


def _call_price(spot, strike, years, volatility, rate=0.03):
    spread = volatility * np.sqrt(years)
    d = (np.log(spot / strike) + rate * years) / spread + 0.5 * spread
    price = spot * _normal_cdf(d) - strike * np.exp(-rate * years) * _normal_cdf(d - spread)
    return price, spot * np.sqrt(years) * np.exp(-0.5 * d * d) / 2.5066283


def _book():
    bounds = (90, 110), (80, 120), (0.2, 2), (0.15, 0.5)
    return tuple(uniform("d", 2**18, *each, seed) for seed, each in enumerate(bounds))


@application("a book of options", _book)
def risk(spot, strike, years, volatility):
    quoted, _ = _call_price(spot, strike, years, volatility)
    implied = np.full_like(spot, 0.3)
    for _ in range(20):
        price, vega = _call_price(spot, strike, years, implied)
        miss = price - quoted
        if np.abs(miss).max() < 1e-6:
            break
        implied = np.clip(implied - miss / np.maximum(vega, 1e-3), 0.05, 2)
    losses = []
    for shock in (-0.1, -0.05, 0.05, 0.1):
        shocked, _ = _call_price(spot * (1 + shock), strike, years, implied * (1 - shock))
        change = shocked - quoted
        losses.append([change.sum(), change.std(), change[spot > strike].mean()])
    return np.array(losses)

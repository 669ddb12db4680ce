"""Whole programs as people write them, with `fuse` on the outermost function and nothing else."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bench.compilers import checked, jax_call
from bench.rows import Row, Suite, peer, uniform
from bench.suites.fusion import plain_contest


def _grid(size, seed=0):
    side = round(size**0.5)
    return uniform("d", (side, side), 0.1, 1, seed)


class Reaction:
    """Gray and Scott's model, with its state in an object."""

    def __init__(self, u, v):
        self.u, self.v, self.feed, self.kill = u.copy(), v.copy(), 0.04, 0.06

    @staticmethod
    def laplacian(z):
        return z[:-2, 1:-1] + z[2:, 1:-1] + z[1:-1, :-2] + z[1:-1, 2:] - 4 * z[1:-1, 1:-1]

    def step(self):
        u, v = self.u[1:-1, 1:-1], self.v[1:-1, 1:-1]
        du, dv, reacting = self.laplacian(self.u), self.laplacian(self.v), u * v * v
        u += 0.16 * du - reacting + self.feed * (1 - u)
        v += 0.08 * dv + reacting - (self.feed + self.kill) * v
        for z in (self.u, self.v):
            z[0], z[-1] = z[-2], z[1]


def reaction(u, v):
    model = Reaction(u, v)
    for _ in range(10):
        model.step()
    return model.u


@dataclass
class Gas:
    fields: dict
    gamma: float = 1.4

    @property
    def pressure(self):
        f = self.fields
        return (self.gamma - 1) * (f["energy"] - 0.5 * f["momentum"] ** 2 / f["density"])


def sound_speeds(gas):
    speed = np.sqrt(gas.gamma * np.abs(gas.pressure) / gas.fields["density"])
    return speed + np.abs(gas.fields["momentum"] / gas.fields["density"])


def _gas(size):
    names = ("density", "momentum", "energy")
    return [Gas({name: uniform("d", size, 1, 2, seed) for seed, name in enumerate(names)})]


def wave(side):
    before, now = np.zeros((side, side)), np.zeros((side, side))
    now[side // 2, side // 2] = 1
    for _ in range(10):
        after = np.zeros((side, side))
        around = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2]
        after[1:-1, 1:-1] = 2 * now[1:-1, 1:-1] - before[1:-1, 1:-1]
        after[1:-1, 1:-1] += 0.2 * (around - 4 * now[1:-1, 1:-1])
        before, now = now, after
    return now


def relaxation(p):
    p = p.copy()
    for _ in range(50):
        old = p.copy()
        p[1:-1, 1:-1] = 0.25 * (old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1])
        p[:, 0] = 0
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]
        p[-1, :] = 1
    return p


def descent(x, w):
    """Nearly all of its time goes into matrix products."""
    w = w.copy()
    for _ in range(5):
        hidden = np.maximum(x @ w, 0)
        w -= 1e-6 * (x.T @ (hidden - x)) + 1e-3 * w
    return w


def tridiagonal(right):
    """Thomas's algorithm, element by element."""
    diagonal, right = right * 0 + 4, right * 2
    for i in range(1, len(right)):
        factor = -1 / diagonal[i - 1]
        diagonal[i] += factor
        right[i] -= factor * right[i - 1]
    return right / diagonal


def shifts(x):
    total = np.zeros_like(x)
    for k in range(23):
        total += np.roll(x, k)
    return total / 23


def orbit(position):
    velocity = np.array([0.0, 1.0, 0.0])
    for _ in range(1000):
        velocity = velocity - 0.01 * position / (position @ position)
        position = position + 0.01 * velocity
    return position


# Each with its arguments for a size, and its target at each size.
PROGRAMS = {
    "state in attributes": (reaction, lambda n: (_grid(n), _grid(n, 1)), {1000**2: 2.5}),
    "a dict of fields": (sound_speeds, _gas, {1000**2: 2.5}),
    "scratch arrays from np.zeros": (wave, lambda n: [round(n**0.5)], {1000**2: 2.5}),
    "five-point relaxation": (relaxation, lambda n: [_grid(n)], {100**2: 0.8, 350**2: 1.5}),
    "matrix products": (descent, lambda n: (_grid(n), _grid(n, 1)), {200**2: 0.8, 500**2: 0.8}),
    "a sum of np.roll": (shifts, lambda n: [_grid(n)], {1000**2: 0.8}),
}
IN_THE_INTERPRETER = {
    "scalar indexing": (tridiagonal, lambda n: [_grid(n).ravel()], {200**2: 0.8}),
    "only tiny steps": (orbit, lambda n: [np.eye(n)[0]], {3: 0.33}),
}


def contest(function, arguments, size):
    inputs = arguments(size)
    made = plain_contest(function, *inputs)
    if peer("jax"):
        from bench import jax_programs

        port = getattr(jax_programs, function.__name__)
        call = jax_call(port, [x.fields if isinstance(x, Gas) else x for x in inputs])
        made.calls["jax"] = checked(call, function(*inputs))
    return made


def rows(programs):
    return [
        Row(name, size, partial(contest, function, arguments), target)
        for name, (function, arguments, targets) in programs.items()
        for size, target in targets.items()
    ]


SUITES = [
    Suite(
        "Fused whole programs",
        rows(PROGRAMS),
        mean_over_numpy=2.4,
        mean_over_best=1.1,
        about="opskit runs each program unchanged, with `fuse` on its outermost function. For JAX "
        "it is rewritten as one pure function with JAX's own loops, and its arrays are already on "
        "JAX's side.",
    ),
    Suite(
        "Programs with nothing to fuse",
        rows(IN_THE_INTERPRETER),
        about="The same for loops over scalars and tiny arrays, whose time is the interpreter's. "
        "JAX compiles such a loop, and `fuse` can only keep out of its way.",
    ),
]

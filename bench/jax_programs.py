"""The whole programs as JAX's users write them: pure functions, with JAX's own loops."""

import jax.numpy as jnp
from jax import lax


def _repeated(count, step, state):
    return lax.fori_loop(0, count, lambda _, state: step(state), state)


def _around(z):
    return z[:-2, 1:-1] + z[2:, 1:-1] + z[1:-1, :-2] + z[1:-1, 2:]


def reaction(u, v, feed=0.04, kill=0.06):
    def updated(z, change):
        z = z.at[1:-1, 1:-1].set(z[1:-1, 1:-1] + change)
        return z.at[0].set(z[-2]).at[-1].set(z[1])

    def step(fields):
        u, v = (z[1:-1, 1:-1] for z in fields)
        du, dv, reacting = _around(fields[0]) - 4 * u, _around(fields[1]) - 4 * v, u * v * v
        changes = 0.16 * du - reacting + feed * (1 - u), 0.08 * dv + reacting - (feed + kill) * v
        return tuple(map(updated, fields, changes))

    return _repeated(10, step, (u, v))[0]


def sound_speeds(f, gamma=1.4):
    pressure = (gamma - 1) * (f["energy"] - 0.5 * f["momentum"] ** 2 / f["density"])
    speed = jnp.sqrt(gamma * jnp.abs(pressure) / f["density"])
    return speed + jnp.abs(f["momentum"] / f["density"])


def wave(side):
    def step(fields):
        before, now = (z[1:-1, 1:-1] for z in fields)
        return fields[1], jnp.pad(2 * now - before + 0.2 * (_around(fields[1]) - 4 * now), 1)

    calm = jnp.zeros((side, side))
    return _repeated(10, step, (calm, calm.at[side // 2, side // 2].set(1)))[1]


def relaxation(p):
    def step(p):
        p = p.at[1:-1, 1:-1].set(0.25 * _around(p)).at[:, 0].set(0)
        p = p.at[:, -1].set(p[:, -2])
        return p.at[0].set(p[1]).at[-1].set(1)

    return _repeated(50, step, p)


def descent(x, w):
    return _repeated(5, lambda w: w - 1e-6 * (x.T @ (jnp.maximum(x @ w, 0) - x)) - 1e-3 * w, w)


def tridiagonal(right):
    def step(last, value):
        factor = -1 / last[0]
        diagonal, value = 4 + factor, value - factor * last[1]
        return (diagonal, value), value / diagonal

    right = right * 2
    return jnp.append(right[0] / 4, lax.scan(step, (4.0, right[0]), right[1:])[1])


def shifts(x):
    return sum(jnp.roll(x, k) for k in range(23)) / 23


def orbit(position):
    def step(state):
        position, velocity = state
        velocity = velocity - 0.01 * position / (position @ position)
        return position + 0.01 * velocity, velocity

    return _repeated(1000, step, (position, jnp.array([0.0, 1.0, 0.0])))[0]

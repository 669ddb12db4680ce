"""Whole functions under `fuse`, beside `jax.jit` and `torch.compile`."""

from functools import cache, partial

import numba

import opskit
from bench.compilers import checked, jax_call, torch_call
from bench.functions import FUNCTIONS, JAX_UPDATES, PORTS, diffuse, jacobi
from bench.rows import Contest, Row, Suite, peer
from opskit.backends.cpu.threads import pool


def _diffuse_by_hand(u, new):
    rows, columns = u.shape
    for i in numba.prange(1, rows - 1):
        for j in range(1, columns - 1):
            around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
            new[i, j] = u[i, j] + 0.2 * (around - 4 * u[i, j])
    for i in numba.prange(1, rows - 1):
        for j in range(1, columns - 1):
            u[i, j] = new[i, j]
    return u


def _jacobi_by_hand(new, u):
    rows, columns = u.shape
    for i in numba.prange(1, rows - 1):
        for j in range(1, columns - 1):
            new[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    return new


@cache
def _by_hand(function):
    pool()  # so that Numba finds the same threading layer
    return numba.njit({diffuse: _diffuse_by_hand, jacobi: _jacobi_by_hand}[function], parallel=True)


def contest(entry, size):
    function, inputs = entry.plain, entry.inputs(size)
    updates = function in JAX_UPDATES

    def own():
        return (inputs[0].copy(), *inputs[1:]) if updates else inputs

    calls = {"opskit": partial(opskit.fuse(function), *own()), "numpy": partial(function, *own())}
    expected, port, yardsticks = function(*own()), PORTS.get(function, function), {}
    if peer("jax"):
        calls["jax"] = checked(jax_call(JAX_UPDATES.get(function, port), inputs, updates), expected)
    if peer("torch"):
        calls["torch.compile"] = checked(torch_call(port, own()), expected)
    if updates:
        loop = partial(_by_hand(function), own()[0], inputs[-1].copy())
        yardsticks["a Numba loop"] = checked(loop, expected)
    return Contest(calls, 0, entry.tolerance, yardsticks)


SUITE = Suite(
    "Fused whole functions",
    [Row(name, x.size, partial(contest, x), over_best=0.8) for name, x in FUNCTIONS.items()],
    mean_over_best=1.5,
    about="Functions that reduce, slice, index or grow long. JAX has 64-bit floats enabled and its "
    "arrays already on its side. Both compilers get `where` in place of masks and `select`. The "
    "stencil updates also run beside a hand-written parallel Numba loop. Temporary memory is the "
    "peak that `tracemalloc` sees, less the result.",
    with_memory=True,
)

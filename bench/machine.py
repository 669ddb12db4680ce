"""What a figure was measured on."""

import platform
from collections.abc import Callable
from functools import cache

import numpy as np

from bench.rows import SIZES, peer
from opskit.backends.cpu.threads import pool
from opskit.cli.timing import best_times


def describe() -> str:
    import llvmlite.binding as llvm

    names = [name for name in ("numpy", "numba", "torch", "numexpr") if peer(name)]
    return (
        f"{llvm.get_host_cpu_name()}, {pool().size()} threads ({pool().layer}), "
        f"{' '.join(platform.libc_ver())}, Python {platform.python_version()}, "
        + ", ".join(f"{name} {peer(name).__version__}" for name in names)
    )


@cache
def plain_add() -> Callable[..., None]:
    """`add(x, y, out)` as the plainest loop on all threads: the pace that memory allows."""
    import numba

    pool()

    @numba.njit(parallel=True)
    def add(x, y, out):
        for i in numba.prange(x.size):
            out[i] = x[i] + y[i]

    return add


def bandwidths() -> dict[str, float]:
    """GB/s read and written by a plain copy and a plain sum of float64, on all threads."""
    import numba

    @numba.njit(parallel=True)
    def copy(x, out):
        for i in numba.prange(x.size):
            out[i] = x[i]

    add, (x, y, out) = plain_add(), np.ones((3, SIZES[-1]))
    times = best_times({"copy": lambda: copy(x, out), "add": lambda: add(x, y, out)}, 0.01, 20)
    return {"copy": 2 * x.nbytes / times["copy"] / 1e9, "add": 3 * x.nbytes / times["add"] / 1e9}

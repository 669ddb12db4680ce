"""What a figure was measured on."""

import platform

import numpy as np

from bench.rows import SIZES, peer
from opskit.cli.timing import best_times
from opskit.targets.threads import pool


def describe() -> str:
    import llvmlite.binding as llvm

    names = [name for name in ("numpy", "numba", "torch", "numexpr") if peer(name)]
    return (
        f"{llvm.get_host_cpu_name()}, {pool().size()} threads ({pool().layer}), "
        f"{' '.join(platform.libc_ver())}, Python {platform.python_version()}, "
        + ", ".join(f"{name} {peer(name).__version__}" for name in names)
    )


def bandwidths() -> dict[str, float]:
    """GB/s read and written by a plain copy and a plain sum of float64, on all threads."""
    import numba

    pool()

    @numba.njit(parallel=True)
    def copy(x, out):
        for i in numba.prange(x.size):
            out[i] = x[i]

    @numba.njit(parallel=True)
    def add(x, y, out):
        for i in numba.prange(x.size):
            out[i] = x[i] + y[i]

    x, y, out = np.ones((3, SIZES[-1]))
    times = best_times({"copy": lambda: copy(x, out), "add": lambda: add(x, y, out)}, 0.03)
    return {"copy": 2 * x.nbytes / times["copy"] / 1e9, "add": 3 * x.nbytes / times["add"] / 1e9}

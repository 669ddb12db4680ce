"""What a figure was measured on."""

import os
import platform
import sys
from collections.abc import Callable
from functools import cache
from importlib import metadata, util
from pathlib import Path

from bench.rows import RIVALS
from opskit.backends.cpu.threads import pool

WITHOUT_AVX512 = {
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,-avx512f",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-AVX512BW,-AVX512DQ,-AVX512CD",
}


def is_masked() -> bool:
    return WITHOUT_AVX512.items() <= os.environ.items()


def describe() -> dict[str, str]:
    import llvmlite.binding as llvm

    vectors = "AVX-512 masked" if is_masked() else "AVX-512"
    names = [name for name in ("numpy", "numba", *RIVALS) if util.find_spec(name)]
    software = [" ".join(platform.libc_ver()), f"Python {platform.python_version()}"]
    return {
        "machine": f"{llvm.get_host_cpu_name()}, {pool().size()} threads ({pool().layer})",
        "vectors": vectors if llvm.get_host_cpu_features().get("avx512f") else "no AVX-512",
        "software": ", ".join(software + [f"{name} {metadata.version(name)}" for name in names]),
    }


def seconds_of_others() -> float:
    """The processor time that all other programs have had. Only Linux tells it."""
    if sys.platform != "linux":
        return 0
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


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

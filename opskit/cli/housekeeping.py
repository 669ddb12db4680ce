"""Commands that report on the installation and look after the kernel cache."""

import platform

import numpy as np

import opskit
from opskit.compiler import cache
from opskit.frontend.options import current
from opskit.targets.threads import pool

VECTOR_FEATURES = ("sse4.2", "avx", "avx2", "fma", "f16c", "avx512f", "neon", "sve")


def info() -> None:
    import numba
    from numba.core.registry import cpu_target

    _, processor, features = cpu_target.target_context.codegen().magic_tuple()
    vectors = [name for name in VECTOR_FEATURES if f"+{name}" in features.split(",")]
    sizes = [entry.stat().st_size for entry in cache.entries()]
    facts = {
        "opskit": opskit.__version__,
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        "Numba": numba.__version__,
        "engine": current.get().engine,
        "threads": f"{pool().size()} ({pool().layer})",
        "processor": processor,
        "vectors": " ".join(vectors) or "the baseline",
        "cache": f"{cache.directory()} ({len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB)",
    }
    for name, fact in facts.items():
        print(f"{name:<10} {fact}")


def clear_cache() -> None:
    entries = cache.entries()
    for entry in entries:
        entry.unlink(missing_ok=True)
    print(f"Removed {len(entries)} kernels from {cache.directory()}.")

"""Commands that report on the installation and look after the kernel cache."""

import platform
import sys

import numpy as np

import opskit
from opskit.backends.cpu.threads import pool
from opskit.frontend.operators import Operator
from opskit.runtime import disk_cache
from opskit.runtime.options import current

VECTOR_FEATURES = ("sse4.2", "avx", "avx2", "fma", "f16c", "avx512f", "neon", "sve")


def _gpu() -> str:
    try:
        from opskit.backends.cuda import driver as cuda

        device = cuda.device(cuda.current_device())
    except (ImportError, RuntimeError) as why:
        return f"none: {why}"
    return "{}, compute capability {}.{}".format(device.name, *device.capability)


def info() -> None:
    import numba
    from numba.core.registry import cpu_target

    _, processor, features = cpu_target.target_context.codegen().magic_tuple()
    vectors = [name for name in VECTOR_FEATURES if f"+{name}" in features.split(",")]
    sizes = [entry.stat().st_size for entry in disk_cache.entries()]
    facts = {
        "opskit": opskit.__version__,
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        "Numba": numba.__version__,
        "engine": current.get().engine,
        "threads": f"{pool().size()} ({pool().layer})",
        "processor": processor,
        "vectors": " ".join(vectors) or "the baseline",
        "GPU": _gpu(),
        "cache": f"{disk_cache.directory()} ({len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB)",
    }
    for name, fact in facts.items():
        print(f"{name:<10} {fact}")


def warm(names: list[str]) -> None:
    from opskit.acceleration.replacements import compile_helpers
    from opskit.acceleration.selection import chosen_loops, dense_graph
    from opskit.backends.cpu import compilation, precompile
    from opskit.backends.cpu import elementwise as cpu
    from opskit.frontend.replay import compiled_replay
    from opskit.kernels.record import catalogue

    operators = {**vars(opskit), **vars(opskit.special)}
    for name in names:
        if not isinstance(operators.get(name), Operator):
            sys.exit(f"python -m opskit warm: there is no operator {name!r}")
    loops = [(loop.name, loop.codes) for loop in chosen_loops()]
    sources = [loop.source for loop in chosen_loops()]
    if names:
        own_names = [operators[name].__name__ for name in names]
        loops, sources = (
            [(name, codes) for name in own_names for codes in catalogue()[name].kernels],
            [],
        )
    sources += [cpu.source_of(dense_graph(name, codes, False)) for name, codes in loops]
    compile_helpers()
    if not compilation.is_cached(compilation.STRIDED_COPY, "function"):
        sys.exit(
            f"python -m opskit warm: cannot write {disk_cache.directory()}; set OPSKIT_CACHE_DIR"
        )
    compiled = len(precompile.compile_ahead(sources))
    compiled_replay()
    print(
        f"Compiled {compiled} kernels; {len(disk_cache.entries())} are in {disk_cache.directory()}."
    )


def clear_cache() -> None:
    entries = disk_cache.entries()
    for entry in entries:
        entry.unlink(missing_ok=True)
    print(f"Removed {len(entries)} kernels from {disk_cache.directory()}.")

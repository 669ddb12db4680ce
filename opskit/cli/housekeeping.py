"""Commands that report on the installation and look after the kernel cache."""

import platform
import sys

import numpy as np

import opskit
from opskit.compiler import cache
from opskit.frontend.operators import Operator
from opskit.plans.options import current
from opskit.targets.threads import pool

VECTOR_FEATURES = ("sse4.2", "avx", "avx2", "fma", "f16c", "avx512f", "neon", "sve")


def _gpu() -> str:
    try:
        from opskit.targets import cuda

        device = cuda.device(cuda.current_device())
    except (ImportError, RuntimeError) as why:
        return f"none: {why}"
    return "{}, compute capability {}.{}".format(device.name, *device.capability)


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
        "GPU": _gpu(),
        "cache": f"{cache.directory()} ({len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB)",
    }
    for name, fact in facts.items():
        print(f"{name:<10} {fact}")


def warm(names: list[str]) -> None:
    from opskit.frontend.replay import compiled_replay
    from opskit.kernels.record import catalogue
    from opskit.takeover.replacements import compile_helpers
    from opskit.takeover.selection import chosen_loops, dense_graph
    from opskit.targets import ahead, cpu, native

    operators = {**vars(opskit), **vars(opskit.special)}
    for name in names:
        if not isinstance(operators.get(name), Operator):
            sys.exit(f"python -m opskit warm: there is no operator {name!r}")
    loops = [(loop.name, loop.codes) for loop in chosen_loops()]
    sources = [loop.source for loop in chosen_loops()]
    if names:
        own_names = [operators[name].__name__ for name in names]
        loops, sources = [(name, codes) for name in own_names for codes in catalogue()[name]], []
    sources += [cpu.source_of(dense_graph(name, codes, False)) for name, codes in loops]
    compile_helpers()
    if not native.is_cached(native.MOVER, "function"):
        sys.exit(f"python -m opskit warm: cannot write {cache.directory()}; set OPSKIT_CACHE_DIR")
    compiled = len(ahead.compile_ahead(sources))
    compiled_replay()
    print(f"Compiled {compiled} kernels; {len(cache.entries())} are in {cache.directory()}.")


def clear_cache() -> None:
    entries = cache.entries()
    for entry in entries:
        entry.unlink(missing_ok=True)
    print(f"Removed {len(entries)} kernels from {cache.directory()}.")

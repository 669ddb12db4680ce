"""Commands that report on the installation and look after the kernel cache."""

import platform
import sys
from itertools import product

import numpy as np

import opskit
from opskit.acceleration import ufunc_loop
from opskit.acceleration.selection import chosen_loops, dense_graph
from opskit.backends.cpu import (
    binding,
    compilation,
    dense_keys,
    scheduler,
    strided_copy,
    tiles,
    transposes,
)
from opskit.backends.cpu.elementwise import source_of
from opskit.backends.cpu.launcher import threads_functions
from opskit.backends.cpu.precompile import compile_ahead
from opskit.backends.cpu.threads import pool
from opskit.frontend.operators import Operator
from opskit.internals import LazyModule
from opskit.internals.numba_internals import numba, processor
from opskit.kernels.primitives import Function
from opskit.runtime import disk_cache
from opskit.runtime.options import current

cuda = LazyModule("opskit.backends.cuda.driver")

VECTOR_FEATURES = ("sse4.2", "avx", "avx2", "fma", "f16c", "avx512f", "neon", "sve")


def _gpu() -> str:
    try:
        device = cuda.device(cuda.current_device())
    except (ImportError, RuntimeError) as why:
        return f"none: {why}"
    return "{}, compute capability {}.{}".format(device.name, *device.capability)


def info() -> None:
    _, cpu_name, features = processor()
    vectors = [name for name in VECTOR_FEATURES if f"+{name}" in features.split(",")]
    sizes = [status.st_size for status in disk_cache.usage().values()]
    taken = f"{sum(sizes) / 2**20:.1f} of {disk_cache.LIMIT / 2**20:g} MiB"
    facts = {
        "opskit": opskit.__version__,
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        "Numba": numba.__version__,
        "engine": current.get().engine,
        "threads": f"{pool().size()} ({pool().layer}; limited by {pool().limited_by})",
        "processor": cpu_name,
        "vectors": " ".join(vectors) or "the baseline",
        "GPU": _gpu(),
        "cache": f"{disk_cache.directory()} ({len(sizes)} kernels, {taken})",
    }
    for name, fact in facts.items():
        print(f"{name:<10} {fact}")


def warm(names: list[str]) -> None:
    operators = {**vars(opskit), **vars(opskit.special)}
    for name in names:
        if not isinstance(operators.get(name), Operator):
            sys.exit(f"python -m opskit warm: there is no operator {name!r}")
    helpers: list[Function] = [binding.bind_and_launch, scheduler.claim, strided_copy.copy_tile]
    helpers += (
        tiles.next_piece,
        transposes.transpose_tile,
        dense_keys.number_of_call,
        *threads_functions(),
    )
    functions, gufuncs = list(map(compilation.source_for, helpers)), []
    compilation.prepare([(functions[0], "function")])
    if not compilation.is_cached(functions[0], "function"):
        folder = disk_cache.directory()
        sys.exit(f"python -m opskit warm: cannot write {folder}; set OPSKIT_CACHE_DIR")
    records = [operators[name]._record for name in names]
    loops = [(record.name, codes) for record in records for codes in record.kernels]
    if not names:
        loops = [(loop.name, loop.codes) for loop in chosen_loops()]
        functions += [loop.scalar_source() for loop in chosen_loops() if loop.inexact]
        functions.append(compilation.source_for(ufunc_loop.run_loop))
        gufuncs = [loop.gufunc_source() for loop in chosen_loops()]
        gufuncs.append(compilation.source_for(ufunc_loop.run_part))
    gufuncs += [source_of(dense_graph(name, codes, False)) for name, codes in loops]
    compile_ahead(product(functions, ["function"]))
    compiled, kept = compile_ahead(product(gufuncs, ["parallel"])), len(disk_cache.entries())
    print(f"Compiled {compiled} kernels; {kept} are in {disk_cache.directory()}.")


def clear_cache() -> None:
    entries = disk_cache.entries()
    for entry in entries:
        entry.unlink(missing_ok=True)
    print(f"Removed {len(entries)} kernels from {disk_cache.directory()}.")

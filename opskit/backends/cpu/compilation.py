"""Machine code for the CPU: compiled by Numba, kept in the disk cache, loaded by address.

Numba's own cache would optimise a parallel gufunc again in every process, and is not safe
against races. So the object file is taken as LLVM emits it, and loaded the same way either way.
"""

import json
import os
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from opskit.internals.numba_internals import compiling
from opskit.ir.source import LAYOUT, SIGNATURE
from opskit.runtime import disk_cache as disk

STRIDED_COPY = "from opskit.backends.cpu.strided_copy import move as work"
_ENTRY_PREFIXES = {"serial": "__gufunc__.", "parallel": ".kernel.", "function": "cfunc."}
_OUTERMOST = {"cpu": "serial", "parallel": "parallel", "function": "function"}
_engines: list[llvm.ExecutionEngine] = []

if os.name == "posix":  # a child must not inherit a lock that another thread holds
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@dataclass(frozen=True)
class Compiled:
    code: bytes
    module: llvm.ModuleRef  # the optimised IR


def _decorate(work: Any, target: str) -> None:
    if target == "function":
        fields = [numba.int64] * work.__code__.co_argcount
        numba.cfunc(numba.int64(*fields), error_model="numpy")(work)
    else:
        numba.guvectorize([SIGNATURE], LAYOUT, target=target, nopython=True)(work)


@global_compiler_lock
def compile_source(source: str, target: str) -> Compiled:
    """Compile the function `work` in `source`, for the target "cpu", "parallel" or "function"."""
    codegen = cpu_target.target_context.codegen()
    library, emitted = codegen._library_class, []

    def note(module: llvm.ModuleRef, code: bytes) -> None:
        emitted.append(Compiled(code, module))
        library._object_compiled_hook(module, code)

    codegen._engine.set_object_cache(note, library._object_getbuffer_hook)
    try:
        with compiling(source) as work:
            _decorate(work, target)
    finally:
        codegen._engine.set_object_cache(
            library._object_compiled_hook, library._object_getbuffer_hook
        )
    # A Ctrl-C during code generation is raised in `note`, where ctypes drops it.
    if not emitted or _OUTERMOST[target] not in _entry_names(emitted[-1]):
        raise RuntimeError("the compilation of a kernel was interrupted")
    return emitted[-1]  # the outermost wrapper, into which all the rest is linked


@lru_cache(1024)
def _key(source: str, target: str) -> str:
    machine = cpu_target.target_context.codegen().magic_tuple()
    tuning = numba.config.OPT, numba.config.LOOP_VECTORIZE, numba.config.SLP_VECTORIZE
    return disk.key_of(source, target, machine, tuning, numba.__version__, llvmlite.__version__)


def _entry_names(compiled: Compiled) -> dict[str, str]:
    defined = [function.name for function in compiled.module.functions]
    return {
        entry: name
        for entry, prefix in _ENTRY_PREFIXES.items()
        for name in defined
        if name.startswith(prefix)
    }


def _pack(compiled: Compiled) -> bytes:
    return json.dumps(_entry_names(compiled)).encode() + b"\n" + compiled.code


def new_engine(module: llvm.ModuleRef) -> llvm.ExecutionEngine:
    """An engine that is never freed, since it owns its code."""
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    _engines.append(llvm.create_mcjit_compiler(module, machine))
    return _engines[-1]


@cache
def load(payload: bytes) -> dict[str, int]:
    rtsys.initialize(cpu_target.target_context)  # defines the symbols that the code refers to
    names, _, code = payload.partition(b"\n")
    # An engine of its own: Numba's symbols are unique only within the process that made them.
    engine = new_engine(llvm.parse_assembly(""))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return {entry: engine.get_function_address(name) for entry, name in json.loads(names).items()}


def is_cached(source: str, target: str) -> bool:
    return disk.read(_key(source, target)) is not None


def machine_code(source: str, target: str) -> bytes:
    key = _key(source, target)
    payload = disk.read(key)
    if payload is None:
        payload = _pack(compile_source(source, target))
        disk.write(key, payload)
    return payload


@cache
@global_compiler_lock
def entries(source: str, target: str) -> dict[str, int]:
    """Addresses of the compiled `work`. A gufunc has a "serial" loop, and may have a "parallel"."""
    return load(machine_code(source, target))


def function(source: str) -> int:
    """The address of `work` in `source`, as a C function that takes and returns int64."""
    return entries(source, "function")["function"]


def mover() -> int:
    return function(STRIDED_COPY)

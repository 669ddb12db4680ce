"""Machine code for the CPU: compiled by Numba, kept in the disk cache, loaded by address.

Numba's own cache would optimise a parallel gufunc again in every process, and is not safe
against races. So the object file is taken as LLVM emits it, and loaded the same way either way.
"""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any, Literal

from opskit.internals import unsupported
from opskit.internals.numba_internals import (
    ENTRY_PREFIXES,
    ObjectCode,
    compiler_lock,
    compiler_settings,
    compiling,
    define_runtime_symbols,
    emitted_objects,
    llvm,
    numba,
    processor,
)
from opskit.ir.source import LAYOUT, SIGNATURE
from opskit.runtime import disk_cache

# A gufunc's two targets, or a C function that takes and returns int64.
Target = Literal["cpu", "parallel", "function"]
_OUTERMOST = {"cpu": "serial", "parallel": "parallel", "function": "function"}
_FMA_PROBE = """
define double @probe(double %x, double %y, double %z) {
  %sum = call double @llvm.fma.f64(double %x, double %y, double %z)
  ret double %sum
}
"""
_engines: list[object] = []  # never freed, since they own their code


@cache
def has_fma() -> bool:
    """Whether a fused multiply-add is an instruction, and not a call into the C library."""
    triple, name, features = processor()
    with compiler_lock():
        machine = llvm.Target.from_triple(triple).create_target_machine(name, features)
        return not re.search(r"\b_?fma\b", machine.emit_assembly(llvm.parse_assembly(_FMA_PROBE)))


def source_for(function: Callable[..., object]) -> str:
    """The source by which one of opskit's own functions is compiled as it stands."""
    return f"from {function.__module__} import {function.__name__} as work"


def _entry_names(compiled: ObjectCode) -> dict[str, str]:
    defined = [function.name for function in compiled.module.functions]
    return {
        entry: name
        for entry, prefix in ENTRY_PREFIXES.items()
        for name in defined
        if name.startswith(prefix)
    }


def compile_source(source: str, target: Target) -> ObjectCode:
    """Compile the function `work` in `source`."""
    with compiling(source) as work, emitted_objects() as emitted:
        if target == "function":
            operands = [numba.int64] * work.__code__.co_argcount
            numba.cfunc(numba.int64(*operands), error_model="numpy")(work)
        else:
            numba.guvectorize([SIGNATURE], LAYOUT, target=target, nopython=True)(work)
    # The last is the outermost wrapper, into which all the rest is linked.
    if not emitted or _OUTERMOST[target] not in _entry_names(emitted[-1]):
        raise unsupported("numba", f"its object file has no {_OUTERMOST[target]} entry point")
    return emitted[-1]


def _key(source: str, target: Target) -> str:
    return disk_cache.key_of(source, target, processor(), compiler_settings())


def is_cached(source: str, target: Target) -> bool:
    return disk_cache.read(_key(source, target)) is not None


def machine_code(source: str, target: Target) -> bytes:
    """The names of the entry points as a line of JSON, and then the object file."""

    def make() -> bytes:
        compiled = compile_source(source, target)
        return json.dumps(_entry_names(compiled)).encode() + b"\n" + compiled.code

    return disk_cache.cached(_key(source, target), make)


def link(assembly: str = "", code: bytes = b"") -> Any:
    """An engine that has loaded LLVM assembly, an object file, or both."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    # An engine of its own: Numba's symbols are unique only within the process that made them.
    _engines.append(engine := llvm.create_mcjit_compiler(llvm.parse_assembly(assembly), machine))
    if code:
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


@cache
def entries(source: str, target: Target) -> dict[str, int]:
    """Addresses of the compiled `work`. A gufunc has a "serial" loop, and may have a "parallel"."""
    with compiler_lock():
        names, _, code = machine_code(source, target).partition(b"\n")
        define_runtime_symbols()
        engine = link(code=code)
        return {at: engine.get_function_address(name) for at, name in json.loads(names).items()}


def function(source: str) -> int:
    return entries(source, "function")["function"]

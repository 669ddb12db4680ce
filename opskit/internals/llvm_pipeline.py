"""Optimises a module and makes machine code of it, with Numba's settings, on any thread.

llvmlite takes one lock for every call, since modules usually share LLVM's global context. A module
with a context and a target machine of its own shares nothing, so its two long calls go around it.
"""

import ctypes
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opskit.internals import private, unsupported
from opskit.internals.numba_internals import cpu_context, llvm, numba
from opskit.internals.numba_pipeline import checked

# A new one would add 2 ms to a module, most of it to set up the processor's tables.
_idle_machines: deque[Any] = deque(maxlen=8)


def _unlocked(name: str) -> Any:
    return private("llvmlite.binding.ffi", f"lib.LLVMPY_{name}._cfn")


def _target_machine() -> Any:
    options = {"opt": numba.config.OPT}
    cpu_context("codegen")()._customize_tm_options(options)
    target = llvm.Target.from_triple(llvm.get_process_triple())
    if target.name == "x86-64":  # gathers take up to five times as long over the rows of a table
        options["features"] = ",".join(filter(None, [options["features"], "+prefer-no-gather"]))
    return target.create_target_machine(**options)


@contextmanager
def keeping_interleaved() -> Iterator[None]:
    """For all that LLVM compiles meanwhile, so it needs the compiler's lock.

    A long polynomial has more coefficients than there are registers. To spare some, the scheduler
    would end each vector's chain before it began the next, which takes over twice as long.
    """
    llvm.set_option("opskit", "-misched-regpressure=false")
    try:
        yield
    finally:
        llvm.set_option("opskit", "-misched-regpressure=true")


def _keep_only(prefixes: Mapping[str, str], module: Any) -> dict[str, str]:
    """Make all else internal, so that LLVM drops it once it is inlined."""
    defined = [x for x in (*module.functions, *module.global_variables) if not x.is_declaration]
    for symbol in defined:
        symbol.linkage = "internal"
    entries = {}
    for entry, prefix in prefixes.items():
        symbol = next((x for x in defined if x.name.startswith(prefix)), None)
        if symbol is None:
            raise unsupported("numba", f"its object file has no {entry} entry point")
        symbol.linkage, entries[entry] = "external", symbol.name
    return entries


def _brief_passes() -> Any:
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_loop_unroll_pass()  # where a hint asks for it
    return passes


class Module:
    """The texts of LLVM IR, linked. `prefixes` begin the names of the entry points to keep.

    One that `is_brief` is only inlined and tidied.
    """

    def __init__(self, texts: Iterable[str], prefixes: Mapping[str, str], is_brief: bool) -> None:
        context, config = llvm.create_context(), numba.config
        self.ir, *others = (llvm.parse_assembly(text, context) for text in texts)
        for other in others:
            self.ir.link_in(other)
        self.ir.verify()
        self.entries = _keep_only(prefixes, self.ir)
        with checked("it runs LLVM"):
            self._machine = _idle_machines.pop() if _idle_machines else _target_machine()
            self._builder = private("numba.core.llvm_bindings", "create_pass_builder")(
                self._machine, config.OPT, config.LOOP_VECTORIZE, config.SLP_VECTORIZE
            )
            self._passes = _brief_passes() if is_brief else self._builder.getModulePassManager()
        self._calls = _unlocked("RunNewModulePassManager"), _unlocked("TargetMachineEmitToMemory")

    def compile(self) -> None:
        """It needs no lock, and the GIL only for a moment."""
        (optimise, emit), self._error = self._calls, ctypes.c_char_p()
        optimise(self._passes, self.ir, self._builder)
        self._buffer = emit(self._machine, self.ir, 1, ctypes.byref(self._error))
        _idle_machines.append(self._machine)

    def object_file(self) -> bytes:
        """Once, after `compile`."""
        if not self._buffer:
            raise RuntimeError(f"LLVM made no machine code: {self._error.value!r}")
        start, size = (_unlocked(f"GetBuffer{x}")(self._buffer) for x in ("Start", "Size"))
        code = ctypes.string_at(start, size)
        _unlocked("DisposeMemoryBuffer")(self._buffer)
        return code

"""Machine code for the CPU: compiled by Numba, kept in the disk cache, loaded by address.

Numba's own cache would optimise a parallel gufunc again in every process, and is not safe
against races. So a kernel becomes an object file, which is loaded the same way either way.
If a release of Numba fails a check of that short way, its stock compiler takes over.
"""

import gc
import json
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import cache
from typing import Any, Literal

from opskit.backends.cpu.lowering.flow import Value
from opskit.backends.cpu.lowering.functions import Functions
from opskit.backends.cpu.lowering.parts import Part, source_for, split
from opskit.backends.cpu.threads import Controller
from opskit.internals import HeldSignals, UnsupportedError
from opskit.internals.cpython_objects import without_collections
from opskit.internals.llvm_pipeline import Module, keeping_interleaved
from opskit.internals.numba_internals import (
    GENERATED,
    cgutils,
    compiler_lock,
    compiler_settings,
    compiling,
    define_runtime_symbols,
    llvm,
    make_declarations,
    numba,
    processor,
    types,
    work_in,
)
from opskit.internals.numba_pipeline import ENTRY_PREFIXES, WrappedGufunc, c_function
from opskit.internals.numpy_internals import first_loop
from opskit.ir.source import LAYOUT, SIGNATURE
from opskit.kernels.primitives import BOOKKEEPING, Function
from opskit.runtime import disk_cache
from opskit.runtime.progress import announcing

# A gufunc's two targets, or a C function that takes and returns int64.
Target = Literal["cpu", "parallel", "function"]
Source = tuple[str, Target]
_ENTRIES: dict[Target, dict[str, Target]] = {
    "cpu": {"serial": "cpu"},
    "parallel": {"serial": "cpu", "parallel": "parallel"},
    "function": {"function": "function"},
}
_FMA_PROBE = """
define double @probe(double %x, double %y, double %z) {
  %sum = call double @llvm.fma.f64(double %x, double %y, double %z)
  ret double %sum
}
"""
_engines: list[object] = []  # never freed, since they own their code
# Of each part: the names of its entry points as a line of JSON, and then the object file.
_code: dict[Source, bytes] = {}


@cache
def has_fma() -> bool:
    """Whether a fused multiply-add is an instruction, and not a call into the C library."""
    triple, name, features = processor()
    with compiler_lock():
        machine = llvm.Target.from_triple(triple).create_target_machine(name, features)
        return not re.search(r"\b_?fma\b", machine.emit_assembly(llvm.parse_assembly(_FMA_PROBE)))


def _function_ir(work: Function, source: str) -> list[str]:
    def emit(context: Any, builder: Any, operands: Any) -> Any:
        given = [Value(types.int64, x) for x in operands]
        value = Functions(context, source).call(builder, work, given)
        return context.cast(builder, value.ir, value.type, types.int64)

    return c_function(work.__code__.co_argcount, emit)


def _gufunc_ir(work: Function, source: str, target: Target) -> list[str]:
    """Numba wraps a function of one statement, in place of which it emits `work`."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        given = map(Value, signature.args[0], cgutils.unpack_tuple(builder, operands[0]))
        value = Functions(context, source).call(builder, work, list(given))
        gufunc.start(context)
        return value.ir

    body = numba.extending.intrinsic(lambda _, operands: (types.void(operands), emit))
    names = ", ".join(work.__code__.co_varnames[: work.__code__.co_argcount])
    statement = eval(f"lambda {names}: body(({names},))", {"__name__": GENERATED, "body": body})
    with closing(WrappedGufunc()) as gufunc:
        _build(statement, target)
        return gufunc.texts()


def _build(function: Function, target: Target) -> Any:
    if target == "function":
        signature = types.int64(*[types.int64] * function.__code__.co_argcount)
        return numba.cfunc(signature, error_model="numpy")(function)
    return numba.guvectorize([SIGNATURE], LAYOUT, target=target, nopython=True)(function)


def _outline(source: str) -> str:
    """Its imports and functions, on the same lines. Their bodies are lowered from the text."""
    return re.sub(r"(?m)^ .*(\n .*)*", lambda body: " ..." + "\n" * body[0].count("\n"), source)


def lowered(source: str, target: Target) -> Module:
    """The LLVM IR of the function `work` in `source`."""
    with compiling(_outline(source)) as work:
        is_plain = target == "function"
        texts = _function_ir(work, source) if is_plain else _gufunc_ir(work, source, target)
        prefixes = {entry: ENTRY_PREFIXES[entry] for entry in _ENTRIES[target]}
        return Module(texts, prefixes, work in BOOKKEEPING)


def stock_entry(source: str, target: Target) -> int:
    """The address of `work` as Numba's own passes compile it. They take several times as long."""
    with compiling(source) as work, announcing(work):
        make_declarations()
        _engines.append(built := _build(work, target))
    return built.address if target == "function" else first_loop(getattr(built, "ufunc", built))


def _key(source: str, target: Target) -> str:
    lowering = [disk_cache.key_of(source_for(x)) for x in (Functions, Module)]
    return disk_cache.key_of(source, target, lowering, processor(), compiler_settings())


def parts_of(source: str, target: Target) -> dict[str, Target]:
    """The source and the target of each object file that a kernel needs."""
    found, pending = {}, [(split(source), target)]
    for part, own in pending:
        found[part.source] = own
        pending += [(callee, "function") for callee in part.callees.values()]
    return found


def is_cached(source: str, target: Target) -> bool:
    return disk_cache.read(_key(source, target)) is not None


def _start(module: Module, cores: threading.Semaphore, ending: ExitStack) -> Callable[[], None]:
    """Returns what waits for it. A thread pool would refuse work once the main thread has ended."""

    def run() -> None:
        with cores:
            module.compile()

    try:
        (thread := threading.Thread(target=run)).start()
    except RuntimeError:  # Python is exiting, or the system has no more threads
        return run
    return ending.callback(thread.join)


def _compile(parts: Sequence[Source], held: HeldSignals) -> None:
    """LLVM takes more than half of the time, so other threads run it while this one lowers."""
    cores = threading.Semaphore(Controller.threads())
    started = []
    # Integers have no polynomials, and their masks would spill, which costs a division a tenth.
    has_floats = any("np.float" in source or "np.complex" in source for source, _ in parts)
    scheduling = keeping_interleaved() if has_floats else nullcontext()
    with without_collections(), scheduling, ExitStack() as ending:
        for part in parts:
            held.deliver()
            module = lowered(*part)
            started.append((part, module, _start(module, cores, ending)))
            gc.collect(0)  # the part's IR is cyclic garbage, which must not grow old
        while started:  # a stored module is freed while LLVM is at the others
            part, module, wait = started.pop(0)
            wait()
            _code[part] = json.dumps(module.entries).encode() + b"\n" + module.object_file()
            disk_cache.write(_key(*part), _code[part])


def _length(part: Source) -> int:
    """One line imports one of opskit's own functions, which take as long as a middling loop."""
    return len(part[0]) if "\n" in part[0] else 4000


def prepare(kernels: Iterable[Source]) -> None:
    """Read or compile the machine code of all their parts. That is faster than one at a time."""
    parts = dict.fromkeys(part for kernel in kernels for part in parts_of(*kernel).items())
    with compiler_lock() as held, suppress(UnsupportedError):
        for part in parts:
            if part not in _code and (stored := disk_cache.read(_key(*part))):
                _code[part] = stored
        if missing := [part for part in parts if part not in _code]:
            with announcing(work_in(_outline(max((source for source, _ in missing), key=len)))):
                # LLVM starts on the longest, while the others are lowered.
                _compile(sorted(missing, key=_length, reverse=True), held)


def link(assembly: str = "", code: bytes = b"") -> Any:
    """An engine that has loaded LLVM assembly, or else an object file."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    # An engine of its own: Numba's symbols are unique only within the process that made them.
    module = llvm.parse_assembly(assembly)
    _engines.append(engine := llvm.create_mcjit_compiler(module, machine))
    if code:
        engine.remove_module(module)  # an engine needs one, but to compile it takes half a ms
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


@cache
def _linked(source: str, target: Target, symbols: tuple[tuple[str, int], ...]) -> dict[str, int]:
    names, _, code = _code[source, target].partition(b"\n")
    define_runtime_symbols()
    for symbol in symbols:  # the next engine resolves them at once, so they may be defined again
        llvm.add_symbol(*symbol)
    engine = link(code=code)
    return {at: engine.get_function_address(name) for at, name in json.loads(names).items()}


def _load(part: Part, target: Target) -> dict[str, int]:
    symbols = tuple((name, _load(x, "function")["function"]) for name, x in part.callees.items())
    return _linked(part.source, target, symbols)


@cache
def entries(source: str, target: Target) -> dict[str, int]:
    """Addresses of the compiled `work`. A gufunc has a "serial" loop, and may have a "parallel"."""
    prepare([(source, target)])
    with compiler_lock():
        if all(part in _code for part in parts_of(source, target).items()):
            with suppress(UnsupportedError):
                return _load(split(source), target)
        return {at: stock_entry(source, each) for at, each in _ENTRIES[target].items()}


def function(source: str) -> int:
    return entries(source, "function")["function"]


def own_function(work: Callable[..., object]) -> int:
    """The address of one of opskit's own functions, compiled as it stands."""
    return function(source_for(work))

"""Numba's private APIs. Numba takes a third of a second to import, so that waits for a kernel."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

from opskit.internals import HeldSignals, LazyModule, private, unsupported

numba, types, cgutils = map(LazyModule, ("numba", "numba.types", "numba.core.cgutils"))
events = LazyModule("numba.core.event")
ir, llvm = map(LazyModule, ("llvmlite.ir", "llvmlite.binding"))

GENERATED = "opskit.generated"  # the module of generated functions
_declarations: list[Callable[[], object]] = []  # made before the next compilation that needs them


def declare_function(function: Callable[..., Any], **options: Any) -> None:
    """Let compiled code call a Python function."""
    _declarations.append(lambda: numba.extending.register_jitable(**options)(function))


def declare_intrinsic(handle: Callable[..., Any], definition: Callable[..., Any]) -> None:
    """`numba.extending.intrinsic`, for a handle that exists before Numba is imported."""

    def declare() -> None:
        templates = partial(private, "numba.core.typing.templates")
        template = templates("make_intrinsic_template")(handle, definition, handle.__name__)
        templates("infer")(template)
        templates("infer_global")(handle, types.Function(template))

    _declarations.append(declare)


def make_declarations() -> None:
    """For Numba's own passes to compile helpers and primitives. It needs the compiler's lock."""
    while _declarations:
        _declarations.pop()()


@cache
def _compiler_lock() -> Any:
    """LLVM is not thread-safe, and this is the lock that Numba uses it under."""
    lock = private("numba.core.compiler_lock", "global_compiler_lock")
    if os.name == "posix":  # a child must not inherit a lock that another thread holds
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


@contextmanager
def compiler_lock() -> Iterator[HeldSignals]:
    """A Ctrl-C waits for the start of Numba's next pass, where it can do no harm."""
    with _compiler_lock(), HeldSignals() as held:
        methods = {"on_start": lambda *_: held.deliver(), "on_end": lambda *_: None}
        with events.install_listener("numba:run_pass", type("", (events.Listener,), methods)()):
            yield held


def _is_importing() -> bool:
    return getattr(sys.modules["numba"].__spec__, "_initializing", False)


def is_busy_on_this_thread() -> bool:
    """Whether Numba is being imported, or is compiling on this thread."""
    if "numba" not in sys.modules:
        return False
    return bool(_is_importing() or _compiler_lock().is_locked())


@contextmanager
def jit_enabled() -> Iterator[None]:
    """NUMBA_DISABLE_JIT is meant for the user's own functions. Kernels cannot run uncompiled."""
    with compiler_lock():
        numba.config.reload_config()  # or a compilation would, if the environment has changed
        was_disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = was_disabled


def work_in(source: str) -> Callable[..., Any]:
    """The function `work` that `source` defines."""
    namespace: dict[str, Any] = {"__name__": GENERATED}
    exec(compile(source, "<opskit kernel>", "exec"), namespace)
    return namespace["work"]


@contextmanager
def compiling(source: str) -> Iterator[Callable[..., Any]]:
    """That function, for Numba to compile within the block."""
    work = work_in(source)
    with jit_enabled():
        yield work


def cpu_context(path: str) -> Any:
    return private("numba.core.registry", f"cpu_target.target_context.{path}")


class Processor(NamedTuple):
    triple: str
    name: str
    features: str  # as in "+avx2,-avx512f"


@cache
def processor() -> Processor:
    """What Numba compiles for, after NUMBA_CPU_NAME and its kin."""
    with compiler_lock():
        return Processor(*cpu_context("codegen")().magic_tuple())


@cache
def compiler_settings() -> str:
    """Versions, and every setting of Numba's but those that surely do not shape machine code."""
    unrelated = re.compile("CUDA|NVTX|THREAD|CACHE|DISABLE_JIT|[a-z]")
    settings = sorted(item for item in vars(numba.config).items() if not unrelated.search(item[0]))
    return repr((numba.__version__, sys.modules["llvmlite"].__version__, settings))


def define_runtime_symbols() -> None:
    """Compiled code refers to Numba's memory management, even if it never calls it."""
    context = private("numba.core.registry", "cpu_target.target_context")
    private("numba.core.runtime", "rtsys.initialize")(context)


def started_layer() -> str | None:
    """The threading layer, if Numba has started one. After a fork, an import could hang."""
    if "numba" not in sys.modules or _is_importing():
        return None
    try:
        return str(numba.threading_layer())
    except ValueError:
        return None


def pool_function(name: str) -> int:
    """The address of a C function of the started pool.

    Their Python wrappers take a lock between processes, which costs more than a launch.
    """
    if not (address := llvm.address_of_symbol(name)):
        raise unsupported("numba", f"its thread pool has no {name}")
    return int(address)


def tbb_pool(name: str) -> int:
    """The address of a C function of the TBB layer. Nothing public adds or awaits a task."""
    return int(private("numba.np.ufunc.tbbpool", name))


def openmp_pool(name: str) -> Any:
    """An attribute of the OpenMP layer's extension module."""
    return private("numba.np.ufunc.omppool", name)


def freeze(builder: Any, value: Any) -> Any:
    """LLVM's `freeze`, which llvmlite's builder has no method for."""
    frozen = ir.Instruction(builder.block, value.type, "freeze", [value])
    builder._insert(frozen)
    return frozen


def set_function_attribute(builder: Any, name: str, value: str) -> None:
    """llvmlite's own `add` refuses any attribute that has a value."""
    set.add(builder.function.attributes, f'"{name}"="{value}"')


def set_loop_hints(jump: Any, *hints: list[object]) -> None:
    """On a loop's jump back. Unrolling a loop of unknown length would only slow the compiler."""
    module = jump.module
    if not any(hint[0] == "llvm.loop.unroll.count" for hint in hints):
        hints += (["llvm.loop.unroll.runtime.disable"],)
    nodes = [module.add_metadata(x) for x in hints]
    loop = ir.MDValue(module, [], str(len(module.metadata)))
    loop.operands = loop, *nodes
    jump.set_metadata("llvm.loop", loop)

"""The private parts of Numba's compiler by which a CPU kernel takes a shorter way through it.

All of it runs under the compiler's lock, and leaves Numba as it was for any other code.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

from opskit.internals import private, unsupported
from opskit.internals.numba_internals import cgutils, cpu_context, ir

# How the names of a gufunc's loops, and of a C function, begin.
ENTRY_PREFIXES = {"serial": "__gufunc__.", "parallel": ".kernel.", "function": "cfunc."}


@contextmanager
def checked(what: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError) as error:
        raise unsupported("numba", f"{what} in another way") from error


@lru_cache(4096)
def builtin(context: Any, function: object, kinds: tuple[Any, ...]) -> tuple[Any, Any]:
    """The signature of one of Python's operators or functions, and what emits it."""
    with checked("it types a call"):
        typing = context.typing_context
        callee = typing.resolve_value_type(function)
        signature = callee.get_call_type(typing, kinds, {})
    return signature, context.get_function(callee, signature)


def attribute(context: Any, builder: Any, kind: Any, value: Any, name: str) -> tuple[Any, Any]:
    """The type and the value of an attribute, such as `real`."""
    with checked("it reads an attribute"):
        result = context.typing_context.resolve_getattr(kind, name)
        return result, context.get_getattr(kind, name)(context, builder, kind, value, name)


def new_function(caller: Any, name: str, operands: Iterable[Any]) -> tuple[Any, Sequence[Any]]:
    """A function in Numba's calling convention, on which its operators rely, and its operands.

    Before them stand places for the result and for an exception. It returns a status.
    """
    leading = cgutils.voidptr_t, private("numba.core.callconv", "excinfo_ptr_t").as_pointer()
    shape = ir.FunctionType(cgutils.int32_t, [*leading, *operands])
    function = ir.Function(caller.module, shape, caller.module.get_unique_name(f"opskit.{name}"))
    return function, function.args[2:]


def return_from_function(builder: Any, result: Any) -> None:
    builder.store(result, builder.bitcast(builder.function.args[0], result.type.as_pointer()))
    builder.ret(cgutils.int32_t(0))


def call_function(builder: Any, callee: Any, result: Any, operands: Sequence[Any]) -> Any:
    """Kernels raise no exceptions, so neither that nor the status is read."""
    places = vars(builder.function).setdefault("opskit_places", {})  # which its calls share
    if result not in places:
        with builder.goto_entry_block():
            place, raised = builder.alloca(result), builder.alloca(callee.args[1].type.pointee)
            places[result] = place, builder.bitcast(place, cgutils.voidptr_t), raised
    place, *leading = places[result]
    builder.call(callee, [*leading, *operands])
    return builder.load(place)


def _texts(modules: Iterable[Any], library: Any) -> list[str]:
    """With those of the libraries that Numba has compiled for them, such as its complex power."""
    others = (x for x in dict.fromkeys(library._linking_libraries) if x is not library)
    linked = (other._get_module_for_linking() for other in others)
    return [cgutils.normalize_ir_text(str(module)) for module in (*modules, *linked)]


@cache
def _context() -> Any:
    errors = private("numba.core.callconv", "NumpyErrorModel")(cpu_context("call_conv"))
    return cpu_context("subtarget")(error_model=errors)


def c_function(count: int, emit: Callable[[Any, Any, Sequence[Any]], Any]) -> list[str]:
    """The IR of a C function of `count` int64, without any of Numba's passes.

    `emit(context, builder, operands)` writes its body, and gives its result.
    """
    with checked("it sets up its code generator"):
        cpu_context("refresh")()
        context = _context()
        library, module = context.codegen().create_library("opskit"), context.create_module("work")
        scope = context.push_code_library(library)
    word = ir.IntType(64)
    entry = ir.Function(module, ir.FunctionType(word, [word] * count), ENTRY_PREFIXES["function"])
    builder = ir.IRBuilder(entry.append_basic_block())
    with scope:
        builder.ret(emit(context, builder, entry.args))
    with checked("it links libraries"):
        return _texts([module], library)


class WrappedGufunc:
    """Takes the IR of a gufunc and of its wrappers from Numba, before LLVM has seen any.

    Numba would optimise the function, make machine code of it, and do both again in each wrapper.
    Its own object for the function is left without machine code, and must not be called.
    """

    def __init__(self) -> None:
        self._modules: list[Any] = []
        self._replaced: list[tuple[object, str]] = []

    def start(self, context: Any) -> None:
        """Call it as the function's last statement is emitted: only its wrappers may follow."""
        with checked("it hands code to LLVM"):
            self._library, codegen = context.active_code_library, context.codegen()
            self._replace(codegen, "create_library", lambda name: self._library)
            self._replace(codegen, "set_env", lambda name, environment: None)
            self._replace(self._library, "add_ir_module", self._modules.append)
            self._replace(self._library, "finalize", lambda: None)
            self._replace(self._library, "get_pointer_to_function", lambda name: 0)

    def _replace(self, owner: object, method: str, by: object) -> None:
        getattr(owner, method)  # or Numba would never call it
        setattr(owner, method, by)
        self._replaced.append((owner, method))

    def close(self) -> None:
        self._modules.clear()  # Numba keeps its functions for ever, and with them this object
        while self._replaced:
            delattr(*self._replaced.pop())

    def texts(self) -> list[str]:
        with checked("it links libraries"):
            return _texts(self._modules, self._library)

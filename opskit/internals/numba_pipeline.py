"""The private parts of Numba's compiler by which a CPU kernel takes a shorter way through it.

All of it runs under the compiler's lock, and leaves Numba as it was for any other code.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from opskit.internals import unsupported
from opskit.internals.numba_internals import cgutils, ir

# How Numba's names for a gufunc's loops, and for a C function, begin.
ENTRY_PREFIXES = {"serial": "__gufunc__.", "parallel": ".kernel.", "function": "cfunc."}

_signatures: dict[tuple[object, ...], tuple[Any, Any]] = {}


@contextmanager
def _checked(what: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError) as error:
        raise unsupported("numba", f"{what} in another way") from error


def builtin(context: Any, function: object, kinds: tuple[Any, ...]) -> tuple[Any, Any]:
    """The signature of one of Python's operators or functions, and what emits it."""
    if (key := (function, kinds)) not in _signatures:
        with _checked("it types a call"):
            typing = context.typing_context
            callee = typing.resolve_value_type(function)
            _signatures[key] = callee, callee.get_call_type(typing, kinds, {})
    callee, signature = _signatures[key]
    return signature, context.get_function(callee, signature)


def attribute(context: Any, builder: Any, kind: Any, value: Any, name: str) -> tuple[Any, Any]:
    """The type and the value of an attribute, such as `real`."""
    with _checked("it reads an attribute"):
        result = context.typing_context.resolve_getattr(kind, name)
        return result, context.get_getattr(kind, name)(context, builder, kind, value, name)


def new_function(caller: Any, name: str, operands: Iterable[Any]) -> tuple[Any, Sequence[Any]]:
    """A function in Numba's calling convention, on which its operators rely, and its operands.

    Before them stand places for the result and for an exception. It returns a status.
    """
    leading = cgutils.voidptr_t, caller.function.args[1].type
    shape = ir.FunctionType(cgutils.int32_t, [*leading, *operands])
    function = ir.Function(caller.module, shape, caller.module.get_unique_name(f"opskit.{name}"))
    return function, function.args[2:]


def return_from_function(builder: Any, result: Any) -> None:
    builder.store(result, builder.bitcast(builder.function.args[0], result.type.as_pointer()))
    builder.ret(cgutils.int32_t(0))


def call_function(builder: Any, callee: Any, result: Any, operands: Sequence[Any]) -> Any:
    """Kernels raise no exceptions, so the status is not read."""
    place = cgutils.alloca_once(builder, result)
    leading = builder.bitcast(place, cgutils.voidptr_t), builder.function.args[1]
    builder.call(callee, [*leading, *operands])
    return builder.load(place)


class ObjectCode(NamedTuple):
    code: bytes
    entries: dict[str, str]  # the names of its entry points
    module: Any  # the optimised LLVM IR


class SingleModule:
    """Has a function and its wrappers share one module, which goes through LLVM once.

    Numba would optimise the function, make machine code of it, and do both again in each wrapper.
    Its own object for the function is left without machine code, and must not be called.
    """

    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._replaced: list[tuple[object, str]] = []

    def start(self, context: Any) -> None:
        """Call it as the function's last statement is emitted: only its wrappers may follow."""
        with _checked("it hands code to LLVM"):
            self._library, self._codegen = context.active_code_library, context.codegen()
            self._replace(self._codegen, "create_library", lambda name: self._library)
            self._replace(self._codegen, "set_env", lambda name, environment: None)
            self._replace(self._library, "add_llvm_module", self._parts.append)
            self._replace(self._library, "finalize", lambda: None)
            self._replace(self._library, "get_pointer_to_function", lambda name: 0)

    def _replace(self, owner: object, method: str, by: object) -> None:
        getattr(owner, method)  # or Numba would never call it
        setattr(owner, method, by)
        self._replaced.append((owner, method))

    def close(self) -> None:
        while self._replaced:
            delattr(*self._replaced.pop())

    def compile(self, wanted: Iterable[str]) -> ObjectCode:
        """`wanted` are the entry points to keep, as keys of `ENTRY_PREFIXES`."""
        with _checked("it runs LLVM"):
            module, *wrappers = self._parts
            self._parts.clear()  # Numba keeps its functions for ever, and with them this object
            for wrapper in wrappers:
                module.link_in(wrapper)
            for other in dict.fromkeys(self._library._linking_libraries):
                if other is not self._library:
                    module.link_in(other._get_module_for_linking(), preserve=True)
            entries = _keep_only(wanted, module)
            passes, pass_builder = self._codegen._module_pass_manager()
            passes.run(module, pass_builder)
            return ObjectCode(self._codegen._tm.emit_object(module), entries, module)


def _keep_only(wanted: Iterable[str], module: Any) -> dict[str, str]:
    """Make all else internal, so that LLVM drops it once it is inlined."""
    defined = [x for x in (*module.functions, *module.global_variables) if not x.is_declaration]
    for symbol in defined:
        symbol.linkage = "internal"
    entries = {}
    for entry in wanted:
        symbol = next((x for x in defined if x.name.startswith(ENTRY_PREFIXES[entry])), None)
        if symbol is None:
            raise unsupported("numba", f"its object file has no {entry} entry point")
        symbol.linkage, entries[entry] = "external", symbol.name
    return entries

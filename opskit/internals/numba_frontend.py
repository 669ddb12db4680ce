"""The private parts of Numba by which `vectorize` reads users' functions, and calls them."""

from collections.abc import Callable, Sequence
from graphlib import TopologicalSorter
from types import FunctionType
from typing import Any, NamedTuple

from opskit.internals import LazyModule, private
from opskit.internals.numba_internals import ir, numba

numba_ir = LazyModule("numba.core.ir")


class Code(NamedTuple):
    """A function as Numba's untyped IR, with its globals read. Each field names blocks by label."""

    blocks: dict[int, Any]
    order: list[int]  # topological
    loops: dict[int, list[int]]  # by the header, the other blocks in that order
    iterators: dict[int, str]  # the variable that a `for` loop's header advances
    live: dict[int, set[str]]


def read_code(function: Callable[..., Any]) -> Code:
    """Functions that it defines are inlined."""
    code = private("numba.core.compiler", "run_frontend")(function, inline_closures=True)
    graph, live = code.variable_lifetime.cfg, code.variable_lifetime.livemap
    earlier = {  # `graph.topo_order()` may put a block before one that jumps to it
        label: sorted(x for x, _ in graph.predecessors(label) if label not in graph.dominators()[x])
        for label in sorted(graph.nodes())
    }
    order = list(TopologicalSorter(earlier).static_order())
    loops = {
        header: [label for label in order if label in loop.body - {header}]
        for header, loop in graph.loops().items()
    }
    iterators = {
        x: step.value.name for x in loops for step in code.blocks[x].find_exprs("iternext")
    }
    return Code(code.blocks, order, loops, iterators, live)


def typing_context() -> Any:
    return private("numba.core.registry", "cpu_target.typing_context")


def is_jitable(function: Callable[..., Any]) -> bool:
    """Whether it has `register_jitable`."""
    known = private("numba.core.typing.templates", "builtin_registry.globals")
    templates = (
        x for key, kind in known if key is function for x in getattr(kind, "templates", ())
    )
    makers = (getattr(getattr(x, "_overload_func", None), "__qualname__", "") for x in templates)
    return any(x.startswith("register_jitable") for x in makers)


def is_helper(function: Any) -> bool:
    """Whether it is a Python function that means its own code. An `overload` means other code."""
    if type(function) is not FunctionType:
        return False
    typing_context().refresh()
    return is_jitable(function) or typing_context()._get_global_type(function) is None


def declared_signatures(dispatcher: Any) -> Sequence[Any]:
    """Those that `njit` was given, if any."""
    return () if dispatcher._can_compile else dispatcher.nopython_signatures


def jitted_source(function: Any) -> Any:
    """The Python function behind one of `njit`, or else None."""
    return function.py_func if numba.extending.is_jitted(function) and not function.locals else None


def compile_function(dispatcher: Any, kinds: tuple[Any, ...]) -> tuple[Any, int]:
    """Its signature, and its address, which is valid while the dispatcher lives."""
    dispatcher.compile(kinds)
    compiled = dispatcher.overloads[kinds]
    name = compiled.fndesc.llvm_func_name
    return compiled.signature, compiled.library.get_pointer_to_function(name)


def call_compiled(context: Any, builder: Any, signature: Any, address: int, operands: Any) -> Any:
    """Whether it has raised an exception, and its result."""
    types = signature.return_type, signature.args
    shape = ir.PointerType(context.call_conv.get_function_type(*types))
    # Numba will not put a caller's code on disk if it has such an address.
    pointer = builder.bitcast(context.add_dynamic_addr(builder, address, "opskit"), shape)
    status, result = context.call_conv.call_function(builder, pointer, *types, operands)
    return status.is_error, result


def raise_exception(context: Any, builder: Any, error: BaseException) -> None:
    """From the function that is being emitted."""
    context.call_conv.return_user_exc(builder, type(error), error.args)


def read_signature(signature: Any) -> tuple[Any, Any]:
    """The types of the operands, and of the result or None."""
    return private("numba.core.sigutils", "normalize_signature")(signature)

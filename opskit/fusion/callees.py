"""What a call in rewritten code is: NumPy's to record, a helper to rewrite, or other code."""

import builtins
import contextlib
import math
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import chain
from types import BuiltinFunctionType, FunctionType, GeneratorType, MethodType
from typing import Any, NamedTuple

import numpy as np

from opskit.frontend.arguments import Args, Keywords
from opskit.frontend.functions import Function
from opskit.frontend.operators import Operator
from opskit.fusion import calls, numpy_functions, scalars, selections, sources
from opskit.fusion.composition import (
    BY_NAME,
    UNTRACED,
    Composition,
    composition_for,
    method_composition,
)
from opskit.fusion.evaluation import NATIVE
from opskit.fusion.forms import SCALAR_FORMS
from opskit.fusion.trace import Trace
from opskit.fusion.tracer import (
    ARRAYS,
    LONGEST_SHAPE,
    Method,
    Tracer,
    is_inert,
    is_rewritten,
    is_scalar,
    is_unsettled,
    real,
)
from opskit.internals import LazyModule
from opskit.internals.cpython_objects import records_warnings
from opskit.internals.numpy_internals import NO_VALUE
from opskit.random.deferred import is_elementwise
from opskit.runtime.error_state import PACKAGE
from opskit.runtime.options import options

# These call back here.
attributes, rewriting = map(LazyModule, ("opskit.fusion.attributes", "opskit.fusion.rewriting"))

FUSED: set[type] = set()  # the class of fused functions, which is defined on top of this module
_LIBRARY_FOLDERS = ("<frozen", PACKAGE, sysconfig.get_path("stdlib"))
_COMPOSITIONS = PACKAGE + "compositions" + os.sep
_PURE = {range, slice, int, float, complex, bool, str, abs, min, max, round, divmod, pow, np.dtype}
_PURE |= {np.errstate, np.finfo, np.iinfo, options, *np.ScalarType}
_PURE |= {x for x in vars(math).values() if callable(x)}
_OVER_SEQUENCES = {len, zip, enumerate, reversed, tuple, list, isinstance, type}
_OVER_SEQUENCES |= {dict.get, dict.items, dict.keys, dict.values}
_READ_VALUES = {print, repr, str, format, bytes, bool, int, float, complex, min, max, any, all}
_READ_VALUES |= {sorted, range, list}
_READ_LOCALS = {locals, vars, eval, exec, breakpoint}
_REDUCE_DEFAULTS = {"axis": 0, "dtype": None, "out": None, "keepdims": False}
_REDUCE_DEFAULTS |= {"initial": NO_VALUE, "where": True}
_UNKNOWN = object()
_DISPATCHER = type(np.sum)
_NAMED = (FunctionType, _DISPATCHER, Composition)


class Redirect(NamedTuple):
    """The function to call instead, with the arguments as they are."""

    function: Callable[..., Any]


@lru_cache(1024)
def _is_library_file(path: str) -> bool:
    if path.startswith(_COMPOSITIONS):
        return False
    return "-packages" in path or path.startswith(_LIBRARY_FOLDERS)


def _reads_arrays(function: object) -> bool:
    """Installed packages and compiled modules are taken to. Other code may only keep them."""
    name = str(getattr(function, "__module__", None) or type(function).__module__)
    if type(function) is BuiltinFunctionType and name not in (
        "builtins",
        "_operator",
        "_functools",
    ):
        return True
    return "-packages" in (getattr(sys.modules.get(name), "__file__", None) or "")


def is_rewritten_generator(x: Any) -> bool:
    return type(x) is GeneratorType and is_rewritten(x.gi_code)


def rewritten(trace: Trace, function: FunctionType) -> FunctionType | None:
    found = rewriting.rewrite(function.__code__)
    if not found:
        return None
    code, has_try = found
    if has_try:
        trace.expect_handlers()
    made = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    made.__kwdefaults__, made.__qualname__ = function.__kwdefaults__, function.__qualname__
    return made


def rewritten_helper(trace: Trace, function: Any, args: Iterable[object]) -> FunctionType | None:
    """None for a library's function, and for one that keeps having nothing to fuse."""
    if type(function) is not FunctionType:
        return None
    code = function.__code__
    if _is_library_file(code.co_filename):
        package = str(function.__module__).partition(".")[0]
        if package != trace.package and code not in _OWN_HELPERS:
            return None
    if trace.is_idle(code) and not trace.pending and not any(map(trace.is_large, args)):
        return None
    return rewritten(trace, function)


def _sum(terms: Iterable[Any], /, start: Any = 0) -> Any:
    """Python's own, unless the first term is an array: it adds floats more exactly than `+`."""
    terms = iter(terms) if type(terms) in (list, tuple) else terms
    for first in terms:
        if not isinstance(first, np.ndarray):
            return sum(chain([first], terms), start)
        total = start + first
        del first
        for term in terms:
            total = total + term
            del term
        return total
    return start


_OWN_HELPERS = {_sum.__code__}


def _is_harmless_context(context: object) -> bool:
    """Each step keeps the error state and the options that it was recorded under."""
    generator = getattr(context, "gen", None) if type(context) is _GeneratorContext else None
    return type(context) is np.errstate or getattr(generator, "gi_code", None) is _OPTIONS_CODE


_GeneratorContext = type(contextlib.contextmanager(iter)(()))
_OPTIONS_CODE = vars(options)["__wrapped__"].__code__


def enter(trace: Trace, context: object) -> None:
    if not _is_harmless_context(context):
        trace.interrupt("a context manager runs other code")
        trace.has_handlers = True  # it may swallow an exception
        trace.counts_warnings |= bool(records_warnings(context))


def _helper(trace: Trace, function: Any, args: Args) -> Callable[..., Any] | None:
    """A callable that does what `function` does, with the user's Python rewritten."""
    kind = type(function)
    if kind is FunctionType:
        return rewritten_helper(trace, function, args)
    if kind in FUSED or kind is staticmethod:
        inner = function.__wrapped__
        if kind in FUSED and type(inner) is FunctionType and composition_for(inner):
            return None
        return (
            rewritten(trace, inner) if type(inner) is FunctionType else _helper(trace, inner, args)
        )
    if kind is MethodType:
        unbound = _helper(trace, function.__func__, args)
        return unbound and MethodType(unbound, function.__self__)
    if kind is partial:
        inner = _helper(trace, function.func, args)
        return inner and partial(inner, *function.args, **function.keywords)
    method = None if isinstance(function, type) else getattr(kind, "__call__", None)  # noqa: B004
    unbound = rewritten_helper(trace, method, args)
    return unbound and MethodType(unbound, function)


def _call_method(trace: Trace, x: Any, name: str, args: Args, keywords: Keywords) -> Any:
    found = method_composition(name, args, keywords)
    if found and (result := found.join(trace, (x, *args), keywords)) is not NotImplemented:
        return result
    return numpy_functions.call_method(trace, x, name, args, keywords)


def _call_ufunc_method(trace: Trace, ufunc: Any, name: str, args: Args, keywords: Keywords) -> Any:
    """A reduction is passed on with its array alone by position, and without its defaults."""
    found, own = BY_NAME.get(f"ufunc_{name}"), calls.operator_for(ufunc)
    if (
        found
        and own
        and (result := found.join(trace, (own, *args), keywords)) is not NotImplemented
    ):
        return result
    named = dict(zip(_REDUCE_DEFAULTS, args[1:], strict=False))
    if name == "reduce" and named and len(named | keywords) == len(args) - 1 + len(keywords):
        given = {x: y for x, y in named.items() if y is not _REDUCE_DEFAULTS[x]}
        args, keywords = args[:1], given | keywords
    return calls.call_ufunc(trace, ufunc, name, args, keywords)


def _call_builtin(trace: Trace, function: Any, args: Args, keywords: Keywords) -> Any:
    """_UNKNOWN if it is not one of those that are understood."""
    owner = getattr(function, "__self__", None)
    if type(owner) in ARRAYS:
        return _call_method(trace, owner, function.__name__, args, keywords)
    if type(owner) in SCALAR_FORMS and is_inert((*args, *keywords.values())):
        return NATIVE
    if type(owner) is np.ufunc:
        return _call_ufunc_method(trace, owner, function.__name__, args, keywords)
    if type(owner) is list and function.__name__ == "append" and len(args) == 1 and not keywords:
        if not trace.pending or trace.tape.may_raise or len(owner) >= LONGEST_SHAPE:
            return _UNKNOWN
        owner.append(args[0] if trace.is_pending(args[0]) else real(args[0]))
        return trace.note_holder(owner, owner[-1:])
    if type(owner) is dict:
        function, args = getattr(dict, function.__name__, None), (owner, *args)
    if function in _PURE and is_inert((*args, *keywords.values())):
        return NATIVE
    if function in calls.UFUNCS and not keywords and len(args) == calls.UFUNCS[function].nin:
        return calls.python_operator(function).apply(trace, args)
    if function is getattr and len(args) == 2 and type(args[1]) is str:
        return attributes.get_attribute(trace, *args, False)
    if function in (len, isinstance, type) and args and type(args[0]) is Tracer:
        return numpy_functions.describe(trace, function, args, keywords)
    if function in _OVER_SEQUENCES and is_inert(tuple(keywords.values())):
        sequences = args[: 1 if function is isinstance else None]
        is_looked_at = function in (len, isinstance, type)
        if is_looked_at and all(type(x) in (*ARRAYS, list, tuple, dict) for x in sequences):
            return NATIVE
        if all(
            is_inert(x) or (type(x) in (list, tuple, dict) and not trace.has_tracers(x))
            for x in sequences
        ):
            return NATIVE
    terms = args[0] if function is builtins.sum and args else None
    if type(terms) in (list, tuple) or is_rewritten_generator(terms):
        helper = rewritten_helper(trace, _sum, args)
        return Redirect(helper) if helper else _UNKNOWN
    return _UNKNOWN


def _call_other_code(trace: Trace, function: Any, args: Args, keywords: Keywords) -> Any:
    operands, kind = (function, *args, *keywords.values()), type(function)
    is_builtin = kind in (BuiltinFunctionType, type)
    if trace.pending or trace.observer:
        name = (function if is_builtin or kind in _NAMED else kind).__name__
        name = getattr(function, "__name__", name) if kind is MethodType else name
        if is_builtin and function in _READ_VALUES:
            cause, reads = f"{'str' if function is print else name}() needs the values", True
        else:
            cause, reads = f"{name} is not fused", bool(trace.observer) and _reads_arrays(function)
        trace.interrupt(cause, operands, reads)
    # pandas' `query`, numexpr and formulas find variables by their names in the caller's frame.
    if function in _READ_LOCALS if kind is BuiltinFunctionType else str in map(type, operands):
        trace.show_locals()
    return NATIVE


def _owner(function: Any) -> Any:
    return function.owner if type(function) is Method else None


def _needs_settling(trace: Trace, function: Any, operands: Args) -> bool:
    """A helper may be given any tracer. Others may look for selections within a list."""
    if type(function) is FunctionType and not _is_library_file(function.__code__.co_filename):
        return False
    is_nested = trace.selections and any(type(x) in (list, tuple) for x in operands)
    return bool(is_nested) or any(map(is_unsettled, (*operands, _owner(function))))


def _call_on_unsettled(trace: Trace, function: Any, args: Args, keywords: Keywords) -> Any:
    """None unless the call can wait for the scalars or the selections that it takes."""
    if type(function) is Method and function.name == "astype" and is_scalar(function.owner):
        return scalars.record(trace, np.generic.astype, (function.owner, *args), keywords)
    if any(function is known for known in scalars.FUNCTIONS) and any(map(is_scalar, args)):
        return scalars.record(trace, function, args, keywords)
    own = type(function) in (np.ufunc, Operator) and calls.operator_for(function)
    if own and len(args) == own.nin and not keywords:
        perform = partial(calls.record_call, trace, own, keywords={})
        return selections.record(trace, args, perform, False)
    return None


def invoke(trace: Trace, function: Any, args: Args, keywords: Keywords) -> Any:
    """The result of a call that stands in no rewritten code. It may be a tracer."""
    result = call(trace, function, args, keywords)
    if result is NATIVE:
        return function(*map(real, args), **keywords)
    return result.function(*args, **keywords) if type(result) is Redirect else result


def call(trace: Trace, function: Any, args: Args, keywords: Keywords) -> Any:
    """The call's result, a `Redirect`, or NATIVE if the interpreter is to make it."""
    if trace.has_unsettled and _needs_settling(trace, function, (*args, *keywords.values())):
        if (result := _call_on_unsettled(trace, function, args, keywords)) is not None:
            return result
        args, keywords = trace.settled(args), trace.settled_keywords(keywords)
        if is_scalar(_owner(function)):
            trace.settled((function.owner,))
            function = real(function)
    kind, result = type(function), _UNKNOWN
    if kind is np.ufunc or kind is Operator:
        return calls.call_ufunc(trace, function, "__call__", args, keywords)
    if kind is Method:
        return _call_method(trace, function.owner, function.name, args, keywords)
    if kind in _NAMED:
        if function in UNTRACED:
            return function(*args, **keywords)
        found = composition_for(function)
        if found and (joined := found.join(trace, args, keywords)) is not NotImplemented:
            return joined
    if kind in (BuiltinFunctionType, type, _DISPATCHER, FunctionType, Function):
        if function in numpy_functions.KNOWN:
            return numpy_functions.call_function(trace, function, args, keywords)
        if kind in (BuiltinFunctionType, type) or function is options:
            result = _call_builtin(trace, function, args, keywords)
    elif kind is MethodType:
        if type(function.__self__) is Operator:
            return _call_ufunc_method(trace, function.__self__, function.__name__, args, keywords)
        if _is_harmless_context(function.__self__):
            return NATIVE
    if is_elementwise(function):
        return sources.draw(trace, function, args, keywords)
    if result is not _UNKNOWN:
        return result
    if helper := _helper(trace, function, args):
        return Redirect(helper)
    if (
        kind in FUSED
        and (result := call(trace, function.__wrapped__, args, keywords)) is not NATIVE
    ):
        return result
    return _call_other_code(trace, function, args, keywords)

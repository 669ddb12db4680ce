"""What a call in rewritten code is: one with a rule, a helper to rewrite, or other code."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FunctionType, GeneratorType, MethodType
from typing import Any

import numpy as np

from opskit.capture import objects
from opskit.capture.attributes import get_attribute
from opskit.capture.capture import Capture, Method, is_inert
from opskit.capture.frames import is_rewritten, rewritten_frames
from opskit.capture.helpers import helper_for, is_library_file, python_sum
from opskit.frontend.arguments import Args
from opskit.frontend.operators import Operator
from opskit.internals.cpython_objects import records_warnings
from opskit.random.deferred import Draw, defer, is_elementwise
from opskit.runtime.options import options
from opskit.trace.lookups import Wrapper
from opskit.trace.operands import ARRAYS, MAX_ITEMS, NUMBERS, invoke, is_pending, real
from opskit.trace.recorder import Names
from opskit.trace.rules.sources import DRAW
from opskit.trace.table import FUNCTIONS, METHODS, NATIVE, rule_for
from opskit.trace.tree import ROOT, Site, Tracer

SEQUENCES = (list, tuple, dict)
Handler = Callable[[Capture, Site, Any, Args, Names], Any]  # as `call` is
# By the identity of a callable, and of its type, since hashing either may run a user's code.
_HANDLERS: dict[int, Handler] = {}
_BY_TYPE: dict[int, Handler] = {}
_READ_VALUES = {*map(id, (print, repr, str, format, bytes, bool, int, float, complex, min, max))}
_READ_VALUES |= {*map(id, (any, all, sorted, range, list))}
_READ_LOCALS = {*map(id, (locals, vars, eval, exec, breakpoint))}
_GeneratorContext = type(contextlib.contextmanager(iter)(()))
_OPTIONS_CODE = vars(options)["__wrapped__"].__code__


class Redirect(tuple[Callable[..., Any]]):
    """The function to call instead, with the arguments as they are."""


def is_rewritten_generator(x: object) -> bool:
    """One whose loop has gone on as plain Python is other code."""
    if type(x) is not GeneratorType or not is_rewritten(x.gi_code):
        return False
    return not x.gi_frame or x.gi_frame.f_lasti < x.gi_code.co_consts[-1].plain


def _is_harmless_context(context: object) -> bool:
    """Each step keeps the error state and the options that it was recorded under."""
    generator = getattr(context, "gen", None) if type(context) is _GeneratorContext else None
    return type(context) is np.errstate or getattr(generator, "gi_code", None) is _OPTIONS_CODE


def enter(capture: Capture, context: object) -> None:
    if not _is_harmless_context(context):
        capture.interrupt("a context manager runs other code")
        capture.has_handlers = True  # it may swallow an exception
        capture.counts_warnings |= bool(records_warnings(context))


def _is_harmless_method(owner: Any, name: str, args: Args) -> bool:
    if type(owner) is dict:
        is_reading = name in ("get", "items", "keys", "values")
        return is_reading and is_inert(args[:1]) and not any(map(is_pending, args))
    if type(owner) in (list, tuple):
        is_search = name in ("index", "count") and len(owner) <= MAX_ITEMS
        return is_search and is_inert((*owner,)) and is_inert(args)
    return (type(owner) in NUMBERS or type(owner) is str) and is_inert(args)


def _append(capture: Capture, items: Any, x: object) -> bool:
    if len(items) >= MAX_ITEMS or capture.may_raise(capture.state.hazard):
        return False
    items.append(capture.item_for(items, x))
    capture.is_exposed |= capture.has_tracers(x)
    return True


def _method_of(function: Any) -> tuple[object, str]:
    """The owner and the name of a tracer's method, or of one that is written in C."""
    if type(function) is BuiltinFunctionType:
        return function.__self__, function.__name__
    return function if type(function) is Method else (None, "")


def _name_of(function: object) -> str:
    """Without running the code of a user's `__getattr__`."""
    kind = type(function)
    is_named = kind.__module__ in ("builtins", "numpy") or "cython" in kind.__name__
    if is_named or issubclass(kind, type):
        return str(getattr(function, "__name__", kind.__name__))
    return kind.__name__


def _other_code(capture: Capture, function: Any, args: Args) -> Any:
    if capture.state is not ROOT or capture.is_watched:
        owner, name = _method_of(function)
        name = name or _name_of(function)
        if id(function) in _READ_VALUES:
            capture.interrupt(f"{'str' if function is print else name}() needs the values", args)
        else:
            is_method = type(function) is Method or type(owner) in ARRAYS
            reads = capture.is_watched and (capture.calls_library(function) or is_method)
            capture.interrupt(f"{name} is not fused", (owner, *args) if reads else ())
    if capture.has_results:
        # pandas' `query`, numexpr and formulas find variables by name in the caller's frame.
        has_formula = type(function) is not BuiltinFunctionType and str in map(type, args)
        if has_formula or id(function) in _READ_LOCALS:
            capture.show_locals(rewritten_frames())
    return NATIVE


def call(capture: Capture, site: Site, function: Any, args: Args, names: Names) -> Any:
    """The result, a `Redirect`, or NATIVE if the interpreter is to make the call."""
    if handler := _HANDLERS.get(id(function)):
        return handler(capture, site, function, args, names)
    if rule := FUNCTIONS.get(id(function)):
        return capture.step(site, rule, args, names)
    return _BY_TYPE.get(id(type(function)), _object)(capture, site, function, args, names)


def _handles(table: dict[int, Handler], *keys: object) -> Callable[[Handler], Handler]:
    def enter(handler: Handler) -> Handler:
        table.update(dict.fromkeys(map(id, keys), handler))
        return handler

    return enter


# Callables that are known by identity


@_handles(_HANDLERS, range, slice, int, float, complex, bool, str, min, max, round, pow, options)
@_handles(_HANDLERS, np.dtype, np.errstate, np.finfo, np.iinfo, *np.ScalarType)
@_handles(_HANDLERS, *filter(callable, vars(math).values()))
def _pure(capture: Capture, site: Site, function: Any, args: Args, names: Names) -> Any:
    if (capture.state is ROOT and not capture.is_watched) or is_inert(args):
        return NATIVE
    return _other_code(capture, function, args)


@_handles(_HANDLERS, len, isinstance, type)
def _look(capture: Capture, site: Site, function: Any, args: Args, names: Names) -> Any:
    if capture.state is ROOT and not capture.is_watched:
        return NATIVE
    if len(args) != 1 + (function is isinstance) or names:
        return _other_code(capture, function, args)
    x, *classes = args
    if type(x) is np.ndarray and not classes:
        return NATIVE
    are_plain = all(type(y) is type or is_inert(y) for y in classes)
    if is_pending(x) and capture.containers and function is not len and are_plain:
        return function(capture.containers.terms[x.position].shadow, *classes)
    if is_pending(x):
        return capture.step(site, FUNCTIONS[id(function)], args)
    is_known = type(real(x)) in (*ARRAYS, *SEQUENCES) or is_inert(x)
    # A metaclass may have its own test, and a proxy its own `__class__`.
    is_known = is_known or (function is isinstance and type(type(x)) is type)
    if function is type or (are_plain and is_known):
        return NATIVE
    return _other_code(capture, function, args)


@_handles(_HANDLERS, zip, enumerate, reversed, iter, map, tuple, list)
def _move_items(capture: Capture, site: Site, function: Any, args: Args, names: Names) -> Any:
    if capture.state is ROOT or any(map(is_pending, args)):
        return _other_code(capture, function, args)
    is_lazy = function not in (tuple, list)
    for x in args[1:] if function is map else args:
        is_walked = is_lazy and (type(x) in ARRAYS or is_rewritten_generator(x))
        if not (is_walked or type(x) in SEQUENCES or is_inert(x)):
            return _other_code(capture, function, args)
    made = invoke(function, [*map(real, args)], names)
    return made if is_lazy else capture.hold(made)


@_handles(_HANDLERS, getattr)
def _get_attribute(capture: Capture, site: Site, function: Any, args: Args, names: Names) -> Any:
    if len(args) == 2 and type(args[1]) is str and not names:
        return get_attribute(capture, site, *args, False)
    return _other_code(capture, function, args)


@_handles(_HANDLERS, object.__setattr__)  # as in a frozen dataclass
def _set_attribute(capture: Capture, site: Site, function: Any, args: Args, names: Names) -> Any:
    if capture.state is not ROOT and len(args) == 3 and not names:
        x, name, value = args
        if type(name) is str and objects.assign(capture, x, name, value, function):
            return None
    return _other_code(capture, function, args)


@_handles(_HANDLERS, sum)
def _sum(capture: Capture, site: Site, function: Any, args: Args, names: Names) -> Any:
    if args and (type(args[0]) in (list, tuple) or is_rewritten_generator(args[0])):
        return _python(capture, site, python_sum, args, names)
    return _other_code(capture, function, args)


# The others, by their types


@_handles(_BY_TYPE, BuiltinFunctionType, Method)
def _builtin(capture: Capture, site: Site, function: Any, args: Args, names: Names) -> Any:
    owner, name = _method_of(function)
    if (type(owner) in ARRAYS or type(function) is Method) and (rule := METHODS.get(name)):
        return capture.step(site, rule, (owner, *args), names)
    if type(owner) is np.ufunc and (rule := rule_for(function)):
        return capture.step(site, rule, args, names)
    if capture.state is not ROOT and type(function) is not Method:
        is_append = type(owner) is list and name == "append" and len(args) == 1 and not names
        if is_append and _append(capture, owner, args[0]):
            return None
        if _is_harmless_method(owner, name, args):
            return NATIVE
    return _other_code(capture, function, args)


@_handles(_BY_TYPE, FunctionType, MethodType)
def _python(capture: Capture, site: Site, function: Any, args: Args, names: Names) -> Any:
    plain = function if type(function) is FunctionType else function.__func__
    if type(plain) is not FunctionType or is_library_file(plain.__code__.co_filename):
        owner = None if plain is function else function.__self__
        if rule := rule_for(function):
            if type(owner) is Operator:
                capture.pinned[id(owner)] = owner
            return capture.step(site, rule, args, names)
        if is_elementwise(function):
            return _draw(capture, site, function, args, names)
        if capture.state is not ROOT and _is_harmless_context(owner):
            return NATIVE
    if helper := helper_for(capture, function, args):
        return Redirect((helper,))
    return _other_code(capture, function, args)


def _draw(capture: Capture, site: Site, function: Any, args: Args, names: Names) -> Any:
    """One of a generator's elementwise draws. It takes its place in the stream at once."""
    plain = (is_inert(x) or (type(x) in ARRAYS and capture.may_read([x])) for x in args)
    is_fresh = "out" not in names and not any(type(x) in ARRAYS for x in args[2:])
    if not (is_fresh and all(plain)) or capture.may_raise(capture.state.hazard):
        capture.flush()
    found = invoke(partial(defer, function), [*map(real, args)], names)
    if type(found) is not Draw:
        return found
    shape, dtype, method, given = found
    operands = method, shape, dtype, *(x if x.ndim else x[()] for x in given)
    result = capture.step(site, DRAW, operands)
    return DRAW.function(*operands) if result is NATIVE else result


@_handles(_BY_TYPE, Tracer)
def _tracer(capture: Capture, site: Site, function: Any, args: Args, names: Names) -> Any:
    method = capture.methods.get(id(function))
    if not method and function.value is None:
        capture.interrupt("an array is called")
    return call(capture, site, method[1] if method else real(function), args, names)


def _object(capture: Capture, site: Site, function: Any, args: Args, names: Names) -> Any:
    kind = type(function)
    if rule := rule_for(function):
        if kind is Operator:
            capture.pinned[id(function)] = function
        return capture.step(site, rule, args, names)
    if issubclass(kind, Wrapper) and rule_for(function.__wrapped__):
        return call(capture, site, function.__wrapped__, args, names)
    find = objects.constructor_for if issubclass(kind, type) else helper_for
    if helper := find(capture, function, args):
        return Redirect((helper,))
    return _other_code(capture, function, args)


def result_of(capture: Capture, site: Site, function: Any, args: Args, names: Names = ()) -> Any:
    """Of a call that stands in no rewritten code. It may be a tracer."""
    result = call(capture, site, function, args, names)
    if result is NATIVE:
        plain = function.__wrapped__ if isinstance(function, Wrapper) else function
        return invoke(plain, [*map(real, args)], names)
    return invoke(result[0], args, names) if type(result) is Redirect else result

"""What a call in rewritten code is: one with a rule, a helper to rewrite, or other code."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FunctionType, GeneratorType, MethodType
from typing import Any, NamedTuple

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


def _by_identity(*functions: object) -> dict[int, object]:
    return {id(x): x for x in functions}


# Pending work survives these, if their arguments are inert,
_PURE = _by_identity(range, slice, int, float, complex, bool, str, min, max, round, pow, options)
_PURE |= _by_identity(np.dtype, np.errstate, np.finfo, np.iinfo, *np.ScalarType)
_PURE |= _by_identity(*filter(callable, vars(math).values()))
# and these, which only look at a sequence or move its items.
_OVER_SEQUENCES = _by_identity(zip, enumerate, reversed, iter, map, tuple, list)
_LOOKING = _by_identity(len, isinstance, type)
_READ_VALUES = _by_identity(print, repr, str, format, bytes, bool, int, float, complex, min, max)
_READ_VALUES |= _by_identity(any, all, sorted, range, list)
_READ_LOCALS = _by_identity(locals, vars, eval, exec, breakpoint)
_UNKNOWN = object()
_GeneratorContext = type(contextlib.contextmanager(iter)(()))
_OPTIONS_CODE = vars(options)["__wrapped__"].__code__


class Redirect(NamedTuple):
    """The function to call instead, with the arguments as they are."""

    function: Callable[..., Any]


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


def _looked_at(capture: Capture, site: Site, function: Any, args: Args, names: Names) -> Any:
    """`len`, `isinstance` or `type`."""
    if len(args) != 1 + (function is isinstance) or names:
        return _call_other_code(capture, function, args)
    x, *classes = args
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
    return _call_other_code(capture, function, args)


def _is_harmless(capture: Capture, function: Any, args: Args) -> bool:
    owner: Any = function.__self__ if type(function) in (BuiltinFunctionType, MethodType) else None
    if type(owner) is dict:
        is_reading = function.__name__ in ("get", "items", "keys", "values")
        return is_reading and is_inert(args[:1]) and not any(map(is_pending, args))
    if type(owner) in (list, tuple):
        is_search = function.__name__ in ("index", "count") and len(owner) <= MAX_ITEMS
        return is_search and is_inert((*owner,)) and is_inert(args)
    return _is_harmless_context(owner) or (type(owner) in (*NUMBERS, str) and is_inert(args))


def _moves_items(capture: Capture, function: Any, args: Args, names: Names) -> Any:
    """The result of a builtin that only moves references, or None."""
    if id(function) not in _OVER_SEQUENCES or any(map(is_pending, args)):
        return None
    is_lazy = function not in (tuple, list)
    for x in args[1:] if function is map else args:
        is_walked = is_lazy and (type(x) in ARRAYS or is_rewritten_generator(x))
        if not (is_walked or type(x) in SEQUENCES or is_inert(x)):
            return None
    made = invoke(function, [*map(real, args)], names)
    return made if is_lazy else capture.hold(made)


def _append(capture: Capture, items: Any, x: object) -> bool:
    if len(items) >= MAX_ITEMS or capture.may_raise(capture.state.hazard):
        return False
    items.append(capture.item_for(items, x))
    capture.is_exposed |= capture.has_tracers(x)
    return True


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


def _method_of(function: Any) -> tuple[object, str]:
    """The owner and the name of a tracer's method, or of one that is written in C."""
    if type(function) is BuiltinFunctionType:
        return function.__self__, function.__name__
    return function if type(function) is Method else (None, "")


def _call_other_code(capture: Capture, function: Any, args: Args) -> Any:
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


def _name_of(function: object) -> str:
    """Without running the code of a user's `__getattr__`."""
    kind = type(function)
    is_named = kind.__module__ in ("builtins", "numpy") or "cython" in kind.__name__
    if is_named or issubclass(kind, type):
        return str(getattr(function, "__name__", kind.__name__))
    return kind.__name__


def call(capture: Capture, site: Site, function: Any, args: Args, names: Names) -> Any:
    """The result, a `Redirect`, or NATIVE if the interpreter is to make the call."""
    if rule := FUNCTIONS.get(key := id(function)):
        if key in _LOOKING:
            return _looked_at(capture, site, function, args, names)
        return capture.step(site, rule, args, names)
    kind, is_busy = type(function), capture.state is not ROOT
    if key in _PURE and (not (is_busy or capture.is_watched) or is_inert(args)):
        return NATIVE
    if kind is Method or kind is BuiltinFunctionType:
        owner, name = _method_of(function)
        if (kind is Method or type(owner) in ARRAYS) and (rule := METHODS.get(name)):
            return capture.step(site, rule, (owner, *args), names)
        is_append = is_busy and type(owner) is list and name == "append" and not names
        if is_append and len(args) == 1 and _append(capture, owner, args[0]):
            return None
    plain = function.__func__ if kind is MethodType else function
    is_users = type(plain) is FunctionType and not is_library_file(plain.__code__.co_filename)
    result = _UNKNOWN if is_users else _call_known(capture, site, function, args, names)
    if result is not _UNKNOWN:
        return result
    find = objects.constructor_for if issubclass(kind, type) else helper_for
    if helper := find(capture, function, args):
        return Redirect(helper)
    return _call_other_code(capture, function, args)


def _call_known(capture: Capture, site: Site, function: Any, args: Args, names: Names) -> Any:
    """The few callables of Python's and opskit's that are neither in the table nor other code."""
    kind, is_busy = type(function), capture.state is not ROOT
    if kind is Tracer:
        method = capture.methods.get(id(function))
        if not method and function.value is None:
            capture.interrupt("an array is called")
        return call(capture, site, method[1] if method else real(function), args, names)
    if function is getattr and len(args) == 2 and type(args[1]) is str and not names:
        return get_attribute(capture, site, *args, False)
    if function is object.__setattr__ and is_busy and len(args) == 3 and not names:
        x, name, value = args  # as in a frozen dataclass
        if type(name) is str and objects.assign(capture, x, name, value, function):
            return None
    if rule := rule_for(function):
        owner = function.__self__ if kind is MethodType else function
        if type(owner) is Operator:
            capture.pinned[id(owner)] = owner
        return capture.step(site, rule, args, names)
    if is_busy and _is_harmless(capture, function, args):
        return NATIVE
    if is_busy and (made := _moves_items(capture, function, args, names)) is not None:
        return made
    if is_elementwise(function):
        return _draw(capture, site, function, args, names)
    terms = args[0] if function is sum and args else None
    if type(terms) in (list, tuple) or is_rewritten_generator(terms):
        return call(capture, site, python_sum, args, names)
    if issubclass(kind, Wrapper) and rule_for(function.__wrapped__):
        return call(capture, site, function.__wrapped__, args, names)
    return _UNKNOWN


def result_of(capture: Capture, site: Site, function: Any, args: Args, names: Names = ()) -> Any:
    """Of a call that stands in no rewritten code. It may be a tracer."""
    result = call(capture, site, function, args, names)
    if result is NATIVE:
        plain = function.__wrapped__ if isinstance(function, Wrapper) else function
        return invoke(plain, [*map(real, args)], names)
    return invoke(result.function, args, names) if type(result) is Redirect else result

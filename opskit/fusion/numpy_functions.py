"""NumPy's functions and methods that are recorded, or that are known to leave arrays alone."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from opskit.frontend import functions
from opskit.frontend.arguments import Args, Fallback, Keywords
from opskit.frontend.operators import operator_of
from opskit.fusion import calls, gathers, sources, views
from opskit.fusion.evaluation import Access
from opskit.fusion.forms import Form
from opskit.fusion.session import is_container
from opskit.fusion.steps import SMALL, Refusal, is_small
from opskit.fusion.trace import Trace
from opskit.fusion.tracer import ARRAYS, Tracer, form_of_operand, is_inert, real

# By name. Any other function or method waits for every pending step: it may write, or, like `roll`,
# make a large array while those steps still keep the last one alive.
_VIEWS = """
    transpose permute_dims matrix_transpose swapaxes moveaxis rollaxis squeeze real imag view
    expand_dims atleast_1d atleast_2d atleast_3d broadcast_to broadcast_arrays flip fliplr flipud
"""
_CHEAP_READS = """
    reshape ravel copy item array asarray asanyarray ascontiguousarray split array_split unstack
    empty zeros ones full arange linspace eye empty_like zeros_like ones_like full_like
"""
_READS = """
    sum prod mean std var min max amin amax ptp any all argmin argmax count_nonzero nonzero argsort
    searchsorted take dot tolist
"""
_ACCESS = dict.fromkeys(_VIEWS.split(), Access.VIEW)
_ACCESS |= dict.fromkeys(_CHEAP_READS.split() + _READS.split(), Access.READ)
_UNREMARKABLE = {*_VIEWS.split(), *_CHEAP_READS.split()}  # no graph break unless steps must run
_RECORDED_VIEWS = {*_VIEWS.split(), "reshape", "ravel"} - {
    "real",
    "imag",
    "view",
    "broadcast_arrays",
}
_DESCRIPTIONS = {np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj, np.result_type}
_ELEMENTWISE: dict[Any, functions.Function] = {np.around: functions.round}
for _own in (functions.where, functions.clip, functions.round, functions.astype):
    _ELEMENTWISE |= {_own: _own, getattr(np, _own.__name__): _own}
KNOWN = {*_DESCRIPTIONS, *_ELEMENTWISE, *(getattr(np, x) for x in _ACCESS if hasattr(np, x))}


def describe(trace: Trace, function: Callable[..., Any], args: Args, keywords: Keywords) -> Any:
    """A function of its arguments' types and layouts, which need not wait for their values."""

    def model(x: Any) -> Any:
        if type(x) is not Tracer or not trace.is_pending(x):
            return real(x)
        return x.term.shadow if x.term else x.form.model

    asks_type = function in (type, isinstance)
    for x in filter(trace.is_pending, args):
        if (x.term and not asks_type) or (not x.term and asks_type and x.form.on_device):
            return trace.interrupt(f"{function.__name__} needs the real object")
    models = list(map(model, args))
    return (
        trace.evaluate(function, models, keywords, Access.VIEW, is_native=False)
        if not asks_type
        else function(*models)
    )


def _call_plainly(trace: Trace, name: str, function: Any, args: Args, keywords: Keywords) -> Any:
    cause, operands = f"{name} is not fused", (*args, *keywords.values())
    if name not in _ACCESS:
        return trace.interrupt(cause, operands, reads=True)
    may_have_out = any(type(x) in (*ARRAYS, Tracer) for x in (*args[2:], keywords.get("out")))
    access = Access.WRITE if may_have_out else _ACCESS[name]
    return trace.evaluate(
        function, args, keywords, access, None if name in _UNREMARKABLE else cause
    )


def _record_restated(trace: Trace, own: functions.Function, args: Args, keywords: Keywords) -> Any:
    """Learn from opskit's own function, on arrays of one element, which operator it would call."""
    originals = {}

    def example(x: Any) -> Any:
        if not calls.is_array(trace, x):
            return x
        form = form_of_operand(x)
        array = np.empty((1,) * max(1, form.ndim), form.dtype)
        originals[id(array)] = x
        return array

    args, keywords = (*map(example, args),), {name: example(x) for name, x in keywords.items()}
    try:
        call: Any = own.restate(*args, **keywords)
    except Fallback as why:
        return Refusal(str(why))
    if call.keywords.get("out") is not None and own in (functions.round, functions.astype):
        return Refusal(f"{own.__name__} has an output, or one that is byte-swapped")
    inputs = [originals.get(id(x), x) for x in call.args]
    keywords = {name: originals.get(id(x), x) for name, x in call.keywords.items()}
    return calls.record_call(trace, call.func, inputs, keywords)


def _call_elementwise(
    trace: Trace, own: functions.Function, args: Args, keywords: Keywords, plain: Any = None
) -> Any:
    """`where`, `clip`, `round` or `astype`, with the function's signature."""
    given, result, name = (*args, *keywords.values()), SMALL, own.__name__
    if any(map(is_container, given)):
        if name in ("where", "clip") and len(args) == 3 and not keywords and not plain:
            tracer = trace.session.record(getattr(np, name), args)
            if tracer is not None:
                return tracer
        return trace.interrupt(f"{name} needs the real object", given, trace.pending)
    forms: list[Form] = [form_of_operand(x) for x in given if calls.is_array(trace, x)]
    is_plain = all(calls.is_array(trace, x) or not trace.has_tracers(x) for x in given)
    if forms and is_plain and not is_small(trace.smallest_after(given), *forms):
        result = _record_restated(trace, own, args, keywords)
    if type(result) is not Refusal:
        return result
    access = Access.WRITE if "out" in keywords or len(args) > 3 - (name == "round") else Access.READ
    if calls.any_on_device(trace, given):
        return trace.evaluate(own, args, keywords, access, result.cause, is_native=False)
    return trace.evaluate(plain or getattr(np, name), args, keywords, access, result.cause)


def _copy(trace: Trace, x: Any, order: Any) -> Any:
    form = form_of_operand(x)
    is_plain = type(order) is str and type(x) is not np.memmap and form.dtype.isnative
    keeps_order = is_plain and (order == "K" or (order == "C" and form.model.flags.c_contiguous))
    if form.on_device or (keeps_order and (trace.is_pending(x) or form.model.flags.forc)):
        result = trace.record(calls.CAST, (x, np.zeros((), form.dtype)))
        if type(result) is not Refusal:
            return result
    return trace.evaluate(lambda array, order: array.copy(order), (x, order), {}, Access.READ)


def _rearranged(
    trace: Trace, function: Any, name: str, x: Any, args: Args, keywords: Keywords
) -> Any:
    """A gather, or a view of an array that has no values on the host. Or else None."""
    if name == "take":
        return gathers.take(trace, x, args, keywords)
    if name not in _RECORDED_VIEWS or not (trace.is_pending(x) or form_of_operand(x).on_device):
        return None
    args = tuple(tuple(y) if type(y) is list else y for y in args)
    if not is_inert((*args, *keywords.values())) or (name.startswith("atleast") and args):
        return None

    def make(array: Any) -> Any:
        return function(array, *args, **keywords)

    if name == "ravel":
        return None if args or keywords else views.view_of(trace, x, make, views.raveled)
    if name == "reshape":
        if type(function) is not FunctionType and len(args) != 1:
            return None
        return views.view_of(trace, x, make, lambda y: views.reshaped(y, *args, **keywords))
    return views.view_of(trace, x, make)


def call_function(trace: Trace, function: Any, args: Args, keywords: Keywords) -> Any:
    """One of those that are KNOWN."""
    name = function.__name__
    if function in _ELEMENTWISE:
        return _call_elementwise(trace, _ELEMENTWISE[function], args, keywords)
    if function in _DESCRIPTIONS:
        return describe(trace, function, args, keywords)
    if (
        function in sources.FILLS
        and (x := sources.fill(trace, function, args, keywords)) is not None
    ):
        return x
    if function is np.arange and (x := sources.arange(trace, args, keywords)) is not None:
        return x
    if args and calls.is_array(trace, x := args[0]):
        rest = args[1:]
        if (result := _rearranged(trace, function, name, x, rest, keywords)) is not None:
            return result
        if name == "copy" and not rest and not keywords:
            return _copy(trace, x, "K")
        if trace.is_pending(x) and not x.form.on_device:
            if name.endswith("_like"):
                model = x.form.model
                return trace.evaluate(
                    function, (model, *rest), keywords, Access.READ, is_native=False
                )
            if name in ("asarray", "asanyarray") and not rest and not keywords:
                return x
    return _call_plainly(trace, name, function, args, keywords)


def call_method(trace: Trace, x: Any, name: str, args: Args, keywords: Keywords) -> Any:
    def plain(array: Any, /, *args: Any, **keywords: Any) -> Any:
        return getattr(array, name)(*args, **keywords)

    if not calls.is_array(trace, x):  # it has no axes
        return _call_plainly(trace, name, plain, (x, *args), keywords)
    if (result := _rearranged(trace, plain, name, x, args, keywords)) is not None:
        return result
    if name == "astype" and len(args) == 1 and keywords.keys() <= {"copy"}:
        if keywords.get("copy", True) is False and np.dtype(args[0]) == form_of_operand(x).dtype:
            return x
        return _call_elementwise(trace, functions.astype, (x, *args), keywords, plain)
    elif name == "round":
        return _call_elementwise(trace, functions.round, (x, *args), keywords, plain)
    elif name == "clip" and len(args) <= 2 and keywords.keys() <= {"min", "max", "out"}:
        named = dict(zip(("min", "max"), args, strict=False))
        if not named.keys() & keywords.keys():
            return _call_elementwise(trace, functions.clip, (x,), named | keywords, plain)
    elif name == "copy" and len(args) + len(keywords) <= 1 and keywords.keys() <= {"order"}:
        return _copy(trace, x, (*args, *keywords.values(), "C")[0])
    elif name in ("conj", "conjugate") and not args and not keywords:
        kind = form_of_operand(x).dtype.kind
        if kind in "biuf":
            return x
        if kind == "c":
            result = calls.record_call(trace, operator_of(np.conjugate), (x,), {})
            if type(result) is not Refusal:
                return result
    return _call_plainly(trace, name, plain, (x, *args), keywords)

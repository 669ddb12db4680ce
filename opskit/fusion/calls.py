"""Restates NumPy's calls on tracers as operations to record, or has them evaluated."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from opskit import special
from opskit.frontend import formulas, functions, policy
from opskit.frontend.arguments import Fallback, Keywords
from opskit.frontend.calls import scalar_value
from opskit.frontend.operators import Operator, operator_of
from opskit.fusion.arrays import ARRAYS, Lazy
from opskit.fusion.forms import SCALAR_FORMS, form_of
from opskit.fusion.operands import Access
from opskit.fusion.steps import SMALL, Operation, Refusal, is_small
from opskit.fusion.trace import Trace
from opskit.internals.numpy_internals import ufunc_named

CAST = Operation(formulas.CAST)

# Functions and methods by name. Any other may write, and so waits for every pending step.
_VIEWS = """
    T mT real imag transpose permute_dims matrix_transpose swapaxes moveaxis rollaxis squeeze
    expand_dims atleast_1d atleast_2d atleast_3d broadcast_to broadcast_arrays flip fliplr flipud
    view split array_split hsplit vsplit dsplit unstack sliding_window_view
"""
_CHEAP_READS = "reshape ravel copy item empty_like zeros_like ones_like full_like"
_READS = """
    sum prod mean std var min max amin amax ptp any all argmin argmax count_nonzero nonzero
    argsort searchsorted take roll pad diff gradient cumsum cumprod dot concatenate stack tolist
"""
_ACCESS = dict.fromkeys(_VIEWS.split(), Access.VIEW)
_ACCESS |= dict.fromkeys(_CHEAP_READS.split() + _READS.split(), Access.READ)
# These are no graph break unless something is pending.
_UNREMARKABLE = {*_VIEWS.split(), *_CHEAP_READS.split()}


@lru_cache(256)
def operator_for(ufunc: np.ufunc) -> Operator | None:
    """opskit's counterpart of an elementwise ufunc of NumPy's or SciPy's."""
    name = ufunc.__name__
    if name in special.__all__:
        operator = getattr(special, name)
        theirs = getattr(sys.modules.get("scipy.special"), name, None)
        return operator if ufunc is theirs or ufunc is operator else None
    return operator_of(ufunc) if ufunc_named(name) is ufunc else None


def any_on_device(operands: Sequence[Any]) -> bool:
    return any(isinstance(x, Lazy) and x._form.on_device for x in operands)


def _is_ordinary(x: Any) -> bool:
    return type(x) in SCALAR_FORMS or type(x) in (list, tuple) or _is_array(x)


def _record_call(trace: Trace, ufunc: Operator, inputs: Sequence[Any], keywords: Keywords) -> Any:
    """A ufunc's call, with any keywords. Returns its results or a `Refusal`."""
    keywords = dict(keywords)
    out, where = keywords.pop("out", None), keywords.pop("where", True)
    if type(out) is tuple:
        if len(out) > 1:
            return Refusal(f"{ufunc.__name__} is given two outputs")
        out = out[0]
    if unknown := keywords.keys() - {"dtype", "casting"}:
        return Refusal(f"{ufunc.__name__} is given the keyword {unknown.pop()}")
    if not all(isinstance(x, str | type | np.dtype | None) for x in keywords.values()):
        return Refusal("a dtype is given in an unusual way")
    masked = where is not True
    if masked and out is None:
        return Refusal("where= is given without out=")
    exponent = scalar_value(inputs[1]) if ufunc._has_shortcuts else None
    operation = Operation(
        ufunc, tuple(keywords.items()), masked, exponent, type(keywords.get("dtype"))
    )
    return trace.record(operation, (*inputs, out, where) if masked else inputs, out)


@lru_cache(256)
def _usual_call(ufunc: np.ufunc) -> tuple[Any, Any, Any]:
    """The operator, its plain call's operation, and what runs a call that is not recorded."""
    operator = operator_for(ufunc)
    may_differ = operator and (operator._own_bits or policy.divides_integers(operator._record))
    fallback = operator if may_differ else ufunc
    return operator, operator and Operation(operator), fallback


def call_ufunc(
    trace: Trace, ufunc: np.ufunc, method: str, inputs: Sequence[Any], keywords: Keywords
) -> Any:
    operator, operation, fallback = _usual_call(ufunc)
    if operator is None or method != "__call__":
        label = ufunc.__name__ + f".{method}" * (method != "__call__")
        is_pure = operator and method != "at" and "out" not in keywords  # frompyfunc's may not be
        access, fallback = (
            Access.READ if is_pure else Access.WRITE,
            getattr(operator or ufunc, method),
        )
        return trace.evaluate(fallback, inputs, keywords, access, f"{label} is not fused")
    if keywords or operator._has_shortcuts:
        result = _record_call(trace, operator, inputs, keywords)
    else:
        result = trace.record(operation, inputs, None, fallback if ufunc.nout == 1 else None)
    if type(result) is not Refusal:
        return result
    fallback = operator if any_on_device((*inputs, *keywords.get("out", ()))) else fallback
    access = Access.WRITE if "out" in keywords else Access.READ
    return trace.evaluate(fallback, inputs, keywords, access, result.cause)


def python_operator(ufunc: np.ufunc, plain: Callable[..., Any], *, in_place: bool = False) -> Any:
    """Makes `apply(trace, operands)`. `plain` is Python's, which can defer to other types."""
    operator, operation, fallback = _usual_call(ufunc)
    has_own_answers = fallback is operator
    if_small = None if in_place or ufunc.nout > 1 else fallback if has_own_answers else plain
    is_direct = operator is not None and not operator._has_shortcuts
    unfused = Refusal(f"this {ufunc.__name__} is not fused")

    def apply(trace: Trace, operands: tuple[Any, ...]) -> Any:
        result = unfused
        if is_direct:
            target = operands[0] if in_place else None
            result = trace.record(operation, operands, target, if_small)
            if type(result) is not Refusal:
                return result
        is_ours = has_own_answers and all(map(_is_ordinary, operands))
        if operator and (is_ours or any_on_device(operands)):
            chosen, inputs = _shortcut(ufunc, operands)
            keywords = {"out": operands[:1]} if in_place else {}
            return call_ufunc(trace, chosen, "__call__", inputs, keywords)
        access = Access.WRITE if in_place else Access.READ
        return trace.evaluate(plain, operands, {}, access, result.cause)

    return apply


def _shortcut(ufunc: np.ufunc, operands: tuple[Any, ...]) -> tuple[np.ufunc, tuple[Any, ...]]:
    """`x ** 2` is `square`, in its dtype and in its warnings."""
    first, last = operands[0], operands[-1]
    if type(last) in (int, float):
        name = operator_of(ufunc)._record.operator_shortcuts.get((type(last), last))
        if name == "square" or (name and first.dtype.kind in "fc"):
            return ufunc_named(name), (first,)
    return ufunc, operands


def call_plainly(
    trace: Trace, name: str, function: Any, args: Sequence[Any], keywords: Keywords
) -> Any:
    """A function or method that is not recorded."""
    access = _ACCESS.get(name, Access.WRITE)
    may_have_out = any(isinstance(x, Lazy | np.ndarray) for x in (*args[2:], keywords.get("out")))
    if access is Access.READ and may_have_out:
        access = Access.WRITE
    cause = None if name in _UNREMARKABLE else f"{name} is not fused"
    return trace.evaluate(function, args, keywords, access, cause)


def _record_restated(
    trace: Trace, function: functions.Function, args: Sequence[Any], keywords: Keywords
) -> Any:
    """Learn from opskit's own function, on arrays of one element, which operator it would call."""
    tracers = {}

    def example(x: Any) -> Any:
        if not isinstance(x, Lazy):
            return x
        array = np.empty((1,) * max(1, x._form.ndim), x._form.dtype)
        tracers[id(array)] = x
        return array

    args, keywords = [*map(example, args)], {name: example(x) for name, x in keywords.items()}
    try:
        call: Any = function.restate(*args, **keywords)
    except Fallback as why:
        return Refusal(str(why))
    if call.keywords.get("out") is not None and function in (functions.round, functions.astype):
        return Refusal(f"{function.__name__} has an output, or one that is byte-swapped")
    inputs = [tracers.get(id(x), x) for x in call.args]
    keywords = {name: tracers.get(id(x), x) for name, x in call.keywords.items()}
    return _record_call(trace, call.func, inputs, keywords)


def call_elementwise(trace: Trace, name: str, args: Sequence[Any], keywords: Keywords) -> Any:
    """`where`, `clip`, `round` or `astype`, with the function's signature."""
    given, ours, result = (*args, *keywords.values()), getattr(functions, name), SMALL
    forms = [x._form if isinstance(x, Lazy) else form_of(x) for x in given if _is_array(x)]
    if not is_small(trace.smallest, *forms):
        result = _record_restated(trace, ours, args, keywords)
    if type(result) is not Refusal:
        return result
    writes = "out" in keywords or len(args) > (2 if name == "round" else 3)
    access = Access.WRITE if writes else Access.READ
    fallback = ours if any_on_device(given) else getattr(np, name)
    return trace.evaluate(fallback, args, keywords, access, result.cause)


def _is_array(x: Any) -> bool:
    return type(x) in ARRAYS or isinstance(x, Lazy)


def allocate_like(function: Any, model: Any, /, *args: Any, **keywords: Any) -> Any:
    """`np.zeros_like` and its kin, which need not wait for their model's values."""
    trace = model._trace
    if model._position is None or model._form.on_device:
        return trace.evaluate(function, (model, *args), keywords, Access.READ)
    allocate = partial(function, model._form.unreadable())
    return trace.evaluate(allocate, args, keywords, Access.READ)


def copy(x: Any, order: Any) -> Any:
    """A copy of a pending value is only a step. One of a host array is a place to write into."""
    keeps_order = order == "K" or (order == "C" and x._form.is_dense("C"))
    if (x._position is not None and keeps_order) or x._form.on_device:
        result = x._trace.record(CAST, (x, np.zeros((), x._form.dtype)))
        if type(result) is not Refusal:
            return result
    return x._trace.evaluate(lambda array: array.copy(order), (x,), {}, Access.READ)

"""Restates NumPy's calls on stand-ins as operations to record, or has them evaluated."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opskit import special
from opskit.frontend import formulas, functions, policy
from opskit.frontend.arguments import WEAK, LeftToNumPy
from opskit.frontend.operators import Operator
from opskit.fusion.forms import SCALAR_FORMS, Form, form_of
from opskit.fusion.operands import ARRAYS, convert
from opskit.fusion.recording import Access, Recording
from opskit.fusion.steps import Operation, Refusal
from opskit.fusion.tape import Lazy

Keywords = dict[str, Any]

_POWER_SHORTCUTS = {(int, 2): np.square, (int, -1): np.reciprocal, (float, 0.5): np.sqrt}
_CHOOSE, _CAST = Operation(formulas.CHOOSE._ufunc), Operation(formulas.CAST._ufunc)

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
_UNREMARKABLE = {*_VIEWS.split(), *_CHEAP_READS.split()}  # no break unless something is pending


@lru_cache(256)
def operator_for(ufunc: np.ufunc) -> Operator | None:
    """opskit's counterpart of an elementwise ufunc of NumPy's or SciPy's."""
    name = ufunc.__name__
    if name in special.__all__:
        operator = getattr(special, name)
        theirs = getattr(sys.modules.get("scipy.special"), name, None)
        return operator if ufunc is theirs or ufunc is operator._ufunc else None
    is_numpys = getattr(vars(np)["_core"].umath, name, None) is ufunc
    return Operator(ufunc) if is_numpys and ufunc.signature is None else None


def _is_ordinary(x: Any) -> bool:
    return type(x) in SCALAR_FORMS or type(x) in ARRAYS or isinstance(x, Lazy)


def _operation(ufunc: Any, inputs: Sequence[Any], keywords: Keywords, masked: bool) -> Operation:
    exponent, last = None, inputs[-1]
    if (
        ufunc is np.power
        and (type(last) in SCALAR_FORMS or type(last) in ARRAYS)
        and not np.ndim(last)
    ):
        exponent = last if type(last) in WEAK else np.asarray(last).item()
    return Operation(ufunc, tuple(keywords.items()), masked, exponent)


def record_call(recording: Recording, ufunc: Any, inputs: Sequence[Any], keywords: Keywords) -> Any:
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
        return Refusal(None)
    masked = where is not True
    if masked and out is None:
        return Refusal("where= is given without out=")
    operands = (*inputs, out, where) if masked else inputs
    return recording.record(_operation(ufunc, inputs, keywords, masked), operands, out)


def call_ufunc(
    recording: Recording, ufunc: np.ufunc, method: str, inputs: Sequence[Any], keywords: Keywords
) -> Any:
    operator, name = operator_for(ufunc), ufunc.__name__
    access = Access.WRITE if "out" in keywords or method == "at" else Access.READ
    if operator is None or method != "__call__":
        label = name if method == "__call__" else f"{name}.{method}"
        serve = getattr(operator or ufunc, method)
        access = access if operator else Access.WRITE  # it may be frompyfunc's
        return recording.evaluate(serve, inputs, keywords, access, f"{label} is not fused")
    if keywords or ufunc is np.power:
        result = record_call(recording, operator._ufunc, inputs, keywords)
    else:
        result = recording.record(Operation(operator._ufunc), inputs)
    if type(result) is not Refusal:
        return result
    serve = operator if _has_own_answers(name) else ufunc
    return recording.evaluate(serve, inputs, keywords, access, result.cause)


def _has_own_answers(name: str) -> bool:
    return name in policy.OWN_ANSWERS or name in policy.INTEGER_DIVISIONS


def python_operator(ufunc: np.ufunc, plain: Callable[..., Any], *, in_place: bool = False) -> Any:
    """Makes `apply(recording, *operands)`. `plain` knows how to defer to other types."""
    operation, has_own_answers = Operation(ufunc), _has_own_answers(ufunc.__name__)
    access = Access.WRITE if in_place else Access.READ

    def apply(recording: Recording, *operands: Any) -> Any:
        if has_own_answers and all(map(_is_ordinary, operands)):
            chosen, inputs = _as_numpy_raises(*operands) if ufunc is np.power else (ufunc, operands)
            keywords = {"out": operands[:1]} if in_place else {}
            return call_ufunc(recording, chosen, "__call__", inputs, keywords)
        result = recording.record(operation, operands, operands[0] if in_place else None)
        if type(result) is not Refusal:
            return result
        return recording.evaluate(plain, operands, {}, access, result.cause)

    return apply


def _as_numpy_raises(base: Any, exponent: Any) -> tuple[np.ufunc, tuple[Any, ...]]:
    """`x ** 2` is `square`, in its dtype and in its warnings."""
    if type(exponent) in (int, float):
        shortcut = _POWER_SHORTCUTS.get((type(exponent), exponent))
        if shortcut is np.square or (shortcut and base.dtype.kind in "fc"):
            return shortcut, (base,)
    return np.power, (base, exponent)


# Functions and methods


def call_plainly(
    recording: Recording, name: str, function: Any, args: Sequence[Any], keywords: Keywords
) -> Any:
    access = _ACCESS.get(name, Access.WRITE)
    if access is Access.READ and (keywords.get("out") is not None or _has_later_arrays(args)):
        access = Access.WRITE
    cause = None if name in _UNREMARKABLE else f"{name} is not fused"
    return recording.evaluate(function, args, keywords, access, cause)


def _has_later_arrays(args: Sequence[Any]) -> bool:
    """One of them may be a positional `out`."""
    return any(isinstance(x, Lazy | np.ndarray) for x in args[2:])


def _form(x: Any) -> Form:
    value = x._value if isinstance(x, Lazy) else x
    return value if type(value) is Form else form_of(value)


def _record_restated(
    recording: Recording, function: functions.Function, args: Sequence[Any], keywords: Keywords
) -> Any:
    """Learn from opskit's own function, on arrays of one element, which operator it would call."""
    stand_ins = {}

    def example(x: Any) -> Any:
        if not isinstance(x, Lazy):
            return x
        array = np.empty((1,) * x._value.ndim, x._value.dtype)
        stand_ins[id(array)] = x
        return array

    args, keywords = [*map(example, args)], {name: example(x) for name, x in keywords.items()}
    try:
        call: Any = function.restate(*args, **keywords)
    except LeftToNumPy as why:
        return Refusal(str(why))
    out = call.keywords.get("out")
    if out is not None and (function is functions.round or function is functions.astype):
        return Refusal(f"{function.__name__} has an output, or one that is byte-swapped")
    inputs = [stand_ins.get(id(x), x) for x in call.args]
    keywords = {name: stand_ins.get(id(x), x) for name, x in call.keywords.items()}
    return record_call(recording, call.func._ufunc, inputs, keywords)


def call_elementwise(
    recording: Recording, name: str, plain: Any, args: Sequence[Any], keywords: Keywords
) -> Any:
    """`where`, `clip`, `round` or `astype`, with the function's signature."""
    arrays = [x for x in (*args, *keywords.values()) if isinstance(x, Lazy) or type(x) in ARRAYS]
    result = Refusal(None)
    if not recording.is_small(*map(_form, arrays)):
        result = _record_restated(recording, getattr(functions, name), args, keywords)
    if type(result) is not Refusal:
        return result
    writes = "out" in keywords or len(args) > (2 if name == "round" else 3)
    access = Access.WRITE if writes else Access.READ
    return recording.evaluate(plain, args, keywords, access, result.cause)


def allocate_like(recording: Recording, function: Any, model: Any, *args: Any, **kw: Any) -> Any:
    """`np.zeros_like` and its kin, which need not wait for their model's values."""
    if model._position is not None:
        shape, strides = model._value.shape, model._value.strides
        unread = np.lib.stride_tricks.as_strided(np.empty(1, model._value.dtype), shape, strides)
        return recording.evaluate(lambda *a, **k: function(unread, *a, **k), args, kw, Access.READ)
    return recording.evaluate(function, (model, *args), kw, Access.READ)


def copy(recording: Recording, x: Any, order: Any) -> Any:
    """A copy of a pending value is only a step. One of an array is a place to write into."""
    if x._position is not None and (order == "K" or (order == "C" and x._value.is_dense("C"))):
        result = recording.record(_CAST, (x, np.zeros((), x._value.dtype)))
        if type(result) is not Refusal:
            return result
    return recording.evaluate(lambda array: array.copy(order), (x,), {}, Access.READ)


# Indexing


def _is_basic(key: Any) -> bool:
    """Whether indexing by `key` gives a view or one element."""
    if type(key) is tuple:
        return all(type(part) is not tuple and _is_basic(part) for part in key)
    return (
        type(key) in (slice, int, str) or key is None or key is ... or isinstance(key, np.integer)
    )


def _is_element(key: Any, ndim: int) -> bool:
    parts = key if type(key) is tuple else (key,)
    return len(parts) == ndim and all(isinstance(part, int | np.integer) for part in parts)


def get_item(recording: Recording, x: Any, key: Any) -> Any:
    if not _is_basic(key):
        return recording.evaluate(_get, (x, key), {}, Access.READ, "a gather is not fused")
    access = Access.READ if _is_element(key, x._value.ndim) else Access.VIEW
    return recording.evaluate(lambda array: array[key], (x,), {}, access)


def _get(array: np.ndarray, key: Any) -> Any:
    return array[key]


def _set(array: np.ndarray, key: Any, value: Any) -> None:
    array[key] = value


def _assigned_scalar(value: Any, dtype: np.dtype) -> Any:
    """`value` as assignment converts it, or None if that is not simple."""
    if type(value) in SCALAR_FORMS and not isinstance(value, complex | np.complexfloating):
        is_checked = (
            isinstance(value, np.generic) and dtype.kind in "iu"
        )  # by some assignments only
        try:
            return convert(value.item() if is_checked else value, dtype.newbyteorder("="))
        except (ArithmeticError, TypeError, ValueError):
            pass
    return None


def _record_assignment(recording: Recording, x: Any, key: Any, value: Any) -> Any:
    if _is_basic(key):
        if _is_element(key, x._value.ndim):
            return Refusal(None)
        is_whole = key is ... or (type(key) is slice and key == slice(None))
        target = x if is_whole else get_item(recording, x, key)
        if not isinstance(target, Lazy):
            return Refusal(None)
        if isinstance(value, Lazy) and _is_same_view(target, value):  # how `x[1:] += y` ends
            return target
        dtype = target._value.dtype
        if not isinstance(value, Lazy) and type(value) not in ARRAYS:
            value = _assigned_scalar(value, dtype)
        if value is None:
            return Refusal("the value assigned is neither an array nor a scalar that fits")
        return recording.record(_CAST, (value, np.zeros((), dtype)), target)
    is_mask = (isinstance(key, Lazy) or type(key) in ARRAYS) and key.dtype == bool
    scalar = _assigned_scalar(value, x._value.dtype)
    if not is_mask or key.shape != x._value.shape or scalar is None:
        return Refusal("a scatter is not fused")
    return recording.record(_CHOOSE, (key, scalar, x), x)


def _is_same_view(one: Any, other: Any) -> bool:
    if one._position is not None or other._position is not None:
        return one is other
    a, b = one._value, other._value
    return a.flags.writeable and a.__array_interface__ == b.__array_interface__


def set_item(recording: Recording, x: Any, key: Any, value: Any) -> None:
    result = _record_assignment(recording, x, key, value)
    if type(result) is Refusal:
        recording.evaluate(_set, (x, key, value), {}, Access.WRITE, result.cause)

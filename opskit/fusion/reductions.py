"""Records `ufunc.reduce`. Its terms come straight from the steps before it."""

from functools import lru_cache, partial
from typing import Any

from opskit.frontend.arguments import REFUSALS, Fallback, Keywords
from opskit.frontend.operators import Operator
from opskit.frontend.reduction_arguments import read_reduction
from opskit.fusion.evaluation import Access
from opskit.fusion.forms import REMEMBERED, Form
from opskit.fusion.session import is_array
from opskit.fusion.structure import Reduce
from opskit.fusion.trace import Trace, assigned_scalar
from opskit.fusion.tracer import form_of_operand, is_inert
from opskit.internals.numpy_internals import NO_VALUE
from opskit.runtime.reduction import identity_of

_KEYWORDS = {"axis", "dtype", "keepdims", "where", "initial"}


@lru_cache(REMEMBERED, typed=True)
def _node(
    ufunc: Operator, axis: Any, dtype: Any, keepdims: bool, has_initial: bool, *operands: Form
) -> tuple[Reduce, Any] | None:
    """With the value from which it starts by default."""
    terms, *masks = operands
    keywords = {"axis": axis, "dtype": dtype, "keepdims": keepdims}
    keywords |= {
        "where": masks[0].model if masks else True,
        "initial": 0 if has_initial else NO_VALUE,
    }
    try:
        call = read_reduction(ufunc, (terms.model,), keywords)
    except (Fallback, *REFUSALS):
        return None
    kinds = terms.dtype.kind + call.dtype.kind
    if (
        not terms.size
        or {terms.dtype.char, call.dtype.char} & set("gGO")
        or not set(kinds) <= set("biufcmM")
    ):
        return None
    if kinds[0] == "c" and (kinds[1] in "iuf" or ufunc.identity is None):
        return None
    if any(
        mask.dtype != bool or mask.on_device != terms.on_device or not mask.ndim for mask in masks
    ):
        return None
    node = Reduce(ufunc._record.name, call.axes, call.dtype, call.keepdims, *operands)
    return node, identity_of(ufunc._record.name, call.dtype)


def _call(ufunc: Operator, keywords: Keywords, terms: Any, _: Any, mask: Any = True) -> Any:
    return ufunc.reduce(terms, **keywords, where=mask)


def _record(trace: Trace, own: Operator, x: Any, keywords: Keywords) -> Any:
    keywords = dict(keywords)
    where, axis = keywords.pop("where", True), keywords.get("axis", 0)
    arrays, keepdims = [x] if where is True else [x, where], keywords.get("keepdims", False)
    axes = axis if type(axis) is tuple else (axis,)
    if not (keywords.keys() <= _KEYWORDS and is_inert(tuple(keywords.values()))):
        return None
    if type(keepdims) is not bool or not all(type(each) in (int, type(None)) for each in axes):
        return None
    if not all(is_array(trace, y) for y in arrays):
        return None
    forms = list(map(form_of_operand, arrays))
    if not trace.is_worth_recording(forms[0], arrays):
        return None
    found = _node(own, axis, keywords.get("dtype"), keepdims, "initial" in keywords, *forms)
    if not found:
        return None
    node, initial = found
    if "initial" in keywords:
        initial = assigned_scalar(keywords["initial"], node.results[0].dtype)
    if initial is None:
        return None
    return trace.record_node(node, partial(_call, own, keywords), [x, initial, *arrays[1:]])


def reduce(trace: Trace, own: Operator, x: Any, keywords: Keywords) -> Any:
    """`own.reduce(x, **keywords)`. It is opskit's at any size, for the order of a float sum."""
    if (result := _record(trace, own, x, keywords)) is not None:
        return result
    trace.activity += form_of_operand(x).dtype.kind in "fc"
    access = Access.READ if keywords.get("out") is None else Access.WRITE
    cause = f"{own.__name__}.reduce is not fused"
    return trace.evaluate(own.reduce, (x,), keywords, access, cause, is_native=False)

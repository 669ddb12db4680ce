"""Reads a call of `reduce` as NumPy does, decides who serves it, and carries it out."""

import math
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opskit.compiler.graph import NoKernelError, code_of
from opskit.frontend import methods, policy
from opskit.frontend.arguments import LeftToNumPy, read_mask, read_output, refuse_overrides
from opskit.frontend.routing import REFUSALS
from opskit.frontend.wrapping import wrap_reduction
from opskit.plans.error_state import watches_underflow
from opskit.plans.layouts import broadcast_shape
from opskit.plans.operands import (
    DeviceArray,
    as_operand,
    as_result,
    layout_of,
    refuse_for_gpu,
    wants_gpu,
)
from opskit.plans.options import Options, current

if TYPE_CHECKING:
    from opskit.frontend.reduction_route import ReductionRoute

EXTREMA = {"maximum", "minimum", "fmax", "fmin"}
ANY_ORDER = {"add", "multiply", *EXTREMA}
ANY_ORDER |= {f"{kind}_{rule}" for kind in ("logical", "bitwise") for rule in ("and", "or", "xor")}
REMEMBERED_ROUTES = 1024
_OMITTED = vars(np)["_NoValue"]
_PLAIN = {int, bool, type(None)}
_routes: dict[Any, Any] = {}  # by the layout of a call; None where NumPy serves it


class Call(NamedTuple):
    array: Any
    out: Any
    where: Any
    axes: tuple[int, ...]
    dtype: np.dtype  # of the loop
    keepdims: bool
    initial: Any  # None to start from the first term; `...` for the identity
    given: tuple[Any, Any]  # the array and the output, as the caller passed them


def _axes(axis: Any, ndim: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(ndim))
    listed = axis if type(axis) is tuple else (axis,)
    if any(isinstance(one, bool | np.bool_) for one in listed):
        raise TypeError("an axis is a bool")
    if not ndim and listed is not axis and operator.index(axis) in (0, -1):
        return ()
    return normalize_axis_tuple(listed, ndim)


def _bind(
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = _OMITTED,
    where: Any = True,
) -> tuple[Any, ...]:
    return array, axis, dtype, out, keepdims, initial, where


def read_reduction(ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
    """Raises LeftToNumPy, or one of REFUSALS for a call that NumPy refuses."""
    if ufunc.__name__ not in ANY_ORDER:
        raise LeftToNumPy(f"{ufunc.__name__}.reduce depends on the order of its terms")
    given, axis, dtype, target, keepdims, initial, where = _bind(*args, **keywords)
    if type(target) is tuple and "out" in keywords:
        (target,) = target
    refuse_overrides(given, target, where)
    out = None if keywords.get("out") is ... else target
    array, out, where = as_operand(given), read_output(out), read_mask(where)
    if where is not None:
        if broadcast_shape(where.shape, array.shape) != array.shape:
            raise ValueError("the mask does not broadcast to the array's shape")
        if initial is None or (initial is _OMITTED and ufunc.identity is None):
            raise ValueError("a mask needs an initial value")
    signature: Any = {} if dtype is None else {"signature": (dtype, None, None)}
    dtypes = out if out is None else out.dtype, array.dtype, None
    loop = ufunc.resolve_dtypes(dtypes, casting="unsafe", reduction=True, **signature)
    if len(set(loop)) > 1:
        raise LeftToNumPy(f"there is no kernel that reduces {loop[1]} into {loop[0]}")
    axes, keepdims = _axes(axis, array.ndim), bool(operator.index(keepdims))
    initial = ... if initial is _OMITTED else initial
    return Call(array, out, where, axes, loop[0], keepdims, initial, (given, target))


def _leave_if_no_gain(name: str, call: Call, cost: float) -> None:
    size, kind = call.array.size, call.dtype.kind
    if name in ("add", "multiply") and kind in "fc" and size:
        return  # size must not decide the order of a float sum
    if size < policy.SMALLEST_GAIN or size * cost < policy.LEAST_WORK:
        raise LeftToNumPy(f"{size} elements are too few to gain")
    is_plain = call.array.dtype == call.dtype and call.where is None
    if kind == "b" and is_plain and not name.endswith("xor"):
        raise LeftToNumPy("NumPy stops at the first element that settles the result")


def _layout(x: Any) -> Any:
    return x if x is None else (type(x), x.dtype, x.shape, x.strides)


def _remember(key: Any, route: "ReductionRoute | None") -> None:
    if len(_routes) >= REMEMBERED_ROUTES:
        _routes.clear()
    _routes[key] = route


def _choose(ufunc: np.ufunc, call: Call, options: Options) -> "ReductionRoute":
    """Raises LeftToNumPy, or one of REFUSALS, if no kernel is to run."""
    name, arrays = ufunc.__name__, call[:3]
    if call.out is not None and not layout_of(call.out).flags.writeable:
        raise ValueError("the output is read-only")
    starts_from_a_term = call.initial is None or (call.initial is ... and ufunc.identity is None)
    if starts_from_a_term and not math.prod(call.array.shape[axis] for axis in call.axes):
        raise ValueError("there is neither a term nor an initial value")
    if name in EXTREMA and call.dtype.kind == "c" and options.engine != "cuda":
        raise LeftToNumPy("the order of the terms decides which complex NaN is the result")
    cost = policy.reduction_cost(name, call.array.dtype, call.dtype, call.where is not None)
    if options.engine == "auto":
        _leave_if_no_gain(name, call, cost)
    key = name, options, watches_underflow(), *call[3:6], *map(_layout, arrays)
    route = _routes.get(key)
    if route is None:
        try:
            for dtype in (call.dtype, *(x.dtype for x in arrays if x is not None)):
                code_of(dtype)
            from opskit.frontend.reduction_route import ReductionRoute  # loads Numba

            route = ReductionRoute(name, call, options, cost)
        except NoKernelError as error:
            raise LeftToNumPy(error) from None
        _remember(key, route)
    return route


def choose_reduction(
    ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple["ReductionRoute", Call]:
    """Raises LeftToNumPy if no kernel is to run. NumPy never serves a call that is for the GPU."""
    options = current.get()
    if for_gpu := wants_gpu(options, args, keywords):
        options = options._replace(engine="cuda")
    try:
        call = read_reduction(ufunc, args, keywords)
        return _choose(ufunc, call, options), call
    except (LeftToNumPy, *REFUSALS) as error:
        why = error
    if for_gpu:
        refuse_for_gpu(ufunc.reduce, args, keywords, why)
    if isinstance(why, LeftToNumPy):
        raise why
    raise LeftToNumPy(f"the call is left to NumPy to refuse: {why}")


def _plain_key(ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """For an ndarray with at most one axis and `keepdims`, all that decides who serves the call."""
    if not 0 < len(args) <= 2 or type(a := args[0]) is not np.ndarray:
        return None
    rest = (*args[1:], *keywords.values())
    kinds = tuple(map(type, rest))
    if not (keywords.keys() <= {"axis", "keepdims"} and _PLAIN.issuperset(kinds)):
        return None
    settings = current.get(), watches_underflow()
    return ufunc, settings, a.dtype, a.shape, a.strides, rest, kinds, *keywords


def reduce(ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    key = _plain_key(ufunc, args, keywords)
    route = _routes.get(key, ...)
    if route is ...:
        try:
            route, call = choose_reduction(ufunc, args, keywords)
        except LeftToNumPy:
            route = None
        if key:
            _remember(key, route)
    elif route:
        result = route.run(args[0])
        return result if result.ndim else result[()]
    if route is None:
        return methods.in_order(ufunc, "reduce", args, keywords)
    result, (array, out) = route.run(*call[:3], call.initial), call.given
    if type(result) is DeviceArray:
        return as_result(result)
    return wrap_reduction(array, result, out is None) if call.out is None else out

"""Decides who serves a call of `reduce`, and carries it out."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, as_result, layout_of, refuse_for_gpu, wants_gpu
from opskit.frontend import methods, policy
from opskit.frontend.arguments import Fallback
from opskit.frontend.reduction_arguments import ANY_ORDER, EXTREMA, Call, read_reduction
from opskit.frontend.routing import REFUSALS
from opskit.frontend.wrapping import wrap_reduction
from opskit.ir.graph import NoKernelError, code_of
from opskit.runtime.error_state import watches_underflow
from opskit.runtime.options import Options, current

if TYPE_CHECKING:
    from opskit.frontend.reduction_route import ReductionRoute

REMEMBERED_ROUTES = 1024
_POSITIONAL, _ARRAYS = ("array", "axis", "dtype"), ("array", "out", "where")
_NUMBERS, _SETTINGS = {bool, int, float, complex}, {bool, int, str, type, type(None), type(...)}
_routes: dict[Any, Any] = {}  # by the layout of a call; None where NumPy serves it


def _row_length(call: Call) -> int:
    """The terms that NumPy's inner loop takes at a time."""
    view, length = layout_of(call.array), 1
    axes = zip(map(abs, view.strides), view.shape, range(view.ndim), strict=True)
    inward = sorted((step, extent, axis in call.axes) for step, extent, axis in axes if extent > 1)
    for step, extent, is_reduced in inward:
        if (step, is_reduced) != (inward[0][0] * length, inward[0][2]):
            break
        length *= extent
    return length


def _leave_if_no_gain(name: str, call: Call, cost: float, row: int, limit: int) -> None:
    size, kind, masked = call.array.size, call.dtype.kind, call.where is not None
    if name in ("add", "multiply") and kind in "fc" and size:
        return  # size must not decide the order of a float sum
    if size < policy.SMALLEST_GAIN or (work := size * cost) < policy.LEAST_WORK_IN_A_REDUCTION:
        raise Fallback(f"{size} elements are too few to gain")
    if masked or not policy.reduces_in_vectors(name, call.array.dtype, call.dtype):
        return
    if kind == "b":
        raise Fallback("NumPy stops at the first element that settles the result")
    if row >= policy.LONG_ROW:
        from opskit.backends.cpu.elementwise import thread_count  # loads Numba

        if thread_count(limit, work) <= (2 if work < policy.WORK_WITHIN_THE_CACHE else 1):
            raise Fallback("memory bounds this call, and so few threads cannot gain")


def _layout(x: Any) -> Any:
    return x if x is None else (type(x), x.dtype, x.shape, x.strides)


def _remember(key: Any, route: "ReductionRoute | None") -> None:
    if len(_routes) >= REMEMBERED_ROUTES:
        _routes.clear()
    _routes[key] = route


def _choose(ufunc: np.ufunc, call: Call, options: Options) -> "ReductionRoute":
    """Raises Fallback, or one of REFUSALS, if no kernel is to run."""
    name, arrays = ufunc.__name__, call[:3]
    if call.out is not None and not layout_of(call.out).flags.writeable:
        raise ValueError("the output is read-only")
    starts_from_a_term = call.initial is None or (call.initial is ... and ufunc.identity is None)
    if starts_from_a_term and not math.prod(call.array.shape[axis] for axis in call.axes):
        raise ValueError("there is neither a term nor an initial value")
    if name in EXTREMA and call.dtype.kind == "c" and options.engine != "cuda":
        raise Fallback("the order of the terms decides which complex NaN is the result")
    row = _row_length(call)
    cost = policy.reduction_cost(name, call.array.dtype, call.dtype, call.where is not None, row)
    if options.engine == "auto":
        _leave_if_no_gain(name, call, cost, row, options.thread_limit)
    # Equal dtypes may differ, as long and long long do.
    loop = call.dtype, call.dtype.num, repr(call.dtype.metadata)
    key = name, options, watches_underflow(), loop, call.axes, call.keepdims, *map(_layout, arrays)
    route = _routes.get(key)
    if route is None:
        try:
            for dtype in (call.dtype, *(x.dtype for x in arrays if x is not None)):
                code_of(dtype)
            from opskit.frontend.reduction_route import ReductionRoute  # loads Numba

            route = ReductionRoute(name, call, options, cost)
        except NoKernelError as error:
            raise Fallback(error) from None
        _remember(key, route)
    return route


def choose_reduction(
    ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple["ReductionRoute", Call]:
    """Raises Fallback if no kernel is to run. NumPy never serves a call that is for the GPU."""
    options = current.get()
    if for_gpu := wants_gpu(options, args, keywords):
        options = options._replace(engine="cuda")
    try:
        call = read_reduction(ufunc, args, keywords)
        return _choose(ufunc, call, options), call
    except (Fallback, *REFUSALS) as error:
        why = error
    if for_gpu:
        refuse_for_gpu(ufunc.reduce, args, keywords, why)
    if isinstance(why, Fallback):
        raise why
    raise Fallback(f"the call is left to NumPy to refuse: {why}")


def _is_setting(x: Any) -> bool:
    """Whether all that equals `x` and is of its type means the same."""
    if type(x) is tuple:
        return {int}.issuperset(map(type, x))
    return type(x) in _SETTINGS or (isinstance(x, np.dtype) and x.metadata is None)


def _plain_key(ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """All that decides who serves a call on ndarrays with plain settings; None for any other."""
    if not 0 < len(args) <= len(_POSITIONAL):
        return None
    key = [ufunc, current.get(), watches_underflow(), *keywords]
    for name, x in (*zip(_POSITIONAL, args, strict=False), *keywords.items()):
        kind = type(x)
        if name in _ARRAYS and kind is np.ndarray and (dtype := x.dtype).metadata is None:
            key += dtype, dtype.num, x.shape, x.strides, name != "out" or x.flags.writeable
        elif name == "initial" and (kind in _NUMBERS or isinstance(x, np.generic)):
            key.append(kind)
        elif name in ("array", "where", "initial"):
            return None
        elif _is_setting(x):
            key += kind, x
        else:
            return None
    return tuple(key)


def _run_again(route: "ReductionRoute", array: np.ndarray, keywords: dict[str, Any]) -> Any:
    out, where = keywords.get("out"), keywords.get("where")
    result = route.run(array, None if out is ... else out, where, keywords.get("initial", ...))
    return result[()] if out is None and not result.ndim else result


def reduce(ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    key = _plain_key(ufunc, args, keywords)
    route = _routes.get(key, ...)
    if route is ...:
        try:
            route, call = choose_reduction(ufunc, args, keywords)
        except Fallback:
            route = None
        if key:
            _remember(key, route)
    elif route:
        return _run_again(route, args[0], keywords)
    elif ufunc.__name__ in ANY_ORDER:  # which has no zero divisor, and a plain call no GPU array
        return ufunc.reduce(*args, **keywords)
    if route is None:
        return methods.in_order(ufunc, "reduce", args, keywords)
    result, (array, out) = route.run(*call[:3], call.initial), call.given
    if type(result) is DeviceArray:
        return as_result(result)
    return wrap_reduction(array, result, out is None) if call.out is None else out

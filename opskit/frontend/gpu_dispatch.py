"""Carries out a ufunc call that is meant for the GPU. NumPy never serves one."""

from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, as_result, refuse_for_gpu
from opskit.frontend.arguments import Arguments, Fallback, read_arguments
from opskit.frontend.routing import REFUSALS, choose_route, warn_as_numpy
from opskit.frontend.wrapping import wrap_results
from opskit.runtime.error_state import watches_underflow
from opskit.runtime.options import Options

if TYPE_CHECKING:
    from opskit.frontend.route import Route

REMEMBERED_ROUTES = 1024
_routes: dict[tuple[Any, ...], "Route"] = {}


def _layout(x: Any) -> Any:
    return (type(x), x.dtype, x.shape, x.strides) if hasattr(x, "strides") else type(x)


def _route(ufunc: np.ufunc, arguments: Arguments, options: Options) -> "Route":
    """Planning takes longer than a launch, so routes are remembered by their operands' layout."""
    operands = (*arguments.inputs, *arguments.outputs, arguments.where)
    manner = arguments.casting, arguments.order, *arguments.signature.values()
    if ufunc is np.power and not np.ndim(last := arguments.inputs[-1]):  # which has shortcuts
        manner += (last.item() if hasattr(last, "item") else last,)
    key = ufunc, options, watches_underflow(), manner, *map(_layout, operands)
    route = _routes.get(key)
    if route is None:
        if len(_routes) >= REMEMBERED_ROUTES:
            _routes.clear()
        route = _routes[key] = choose_route(ufunc, arguments, options._replace(engine="cuda"))
    return route


def gpu_route(
    ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any], options: Options
) -> tuple["Route", Arguments]:
    try:
        arguments = read_arguments(ufunc, args, keywords)
        return _route(ufunc, arguments, options), arguments
    except (Fallback, *REFUSALS) as error:
        why = error
    refuse_for_gpu(ufunc, args, keywords, why)


def dispatch_to_gpu(
    ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any], options: Options
) -> Any:
    route, arguments = gpu_route(ufunc, args, keywords, options)
    warn_as_numpy(route, arguments, keywords)
    results = route.run(route.operands(arguments.inputs, arguments.outputs, arguments.where))
    if type(results[0]) is DeviceArray:
        return as_result(results[0]) if ufunc.nout == 1 else tuple(map(as_result, results))
    scalars = keywords.get("out") is not ...
    return wrap_results(ufunc, arguments.given, results, arguments.subok, scalars)

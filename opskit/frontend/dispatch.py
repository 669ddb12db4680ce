"""Carries out a ufunc call in full: reads its arguments, has it served, and wraps the results."""

from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.backends.cuda.arrays import wants_gpu
from opskit.frontend.arguments import Fallback, read_arguments
from opskit.frontend.gpu_dispatch import dispatch_to_gpu
from opskit.frontend.routing import REFUSALS, choose_route, warn_as_numpy
from opskit.frontend.wrapping import wrap_results
from opskit.runtime.options import Options

if TYPE_CHECKING:
    from opskit.frontend.route import Route


def dispatch(
    ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any], options: Options
) -> tuple[Any, "Route | np.ufunc | None"]:
    """The call's result, and who served it: a route, NumPy's ufunc, or None if that may vary."""
    if wants_gpu(options, args, keywords):
        return dispatch_to_gpu(ufunc, args, keywords, options), None
    server: Any = None
    is_typical = True
    try:
        arguments = read_arguments(ufunc, args, keywords)
        is_typical = arguments.is_typical
        if list in map(type, args):  # should NumPy serve after all, it need not convert it again
            pairs = zip(args, arguments.inputs, strict=False)
            args = (*(new if type(old) is list else old for old, new in pairs), *args[ufunc.nin :])
        route = choose_route(ufunc, arguments, options)
        operands = route.operands(arguments.inputs, arguments.outputs, arguments.where)
        server = route
    except Fallback:
        server = ufunc if is_typical else None
    except REFUSALS:
        pass
    if server is None or server is ufunc:
        return ufunc(*args, **keywords), server
    warn_as_numpy(route, arguments, keywords)
    scalars = keywords.get("out") is not ...
    wrapped = wrap_results(ufunc, arguments.given, route.run(operands), arguments.subok, scalars)
    return wrapped, route if is_typical and not route.discards_imaginary else None

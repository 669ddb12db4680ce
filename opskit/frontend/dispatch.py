"""Carries out a ufunc call that no remembered route serves."""

from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.frontend.arguments import LeftToNumPy, read_arguments
from opskit.frontend.gpu_dispatch import dispatch_to_gpu
from opskit.frontend.routing import REFUSALS, choose_route, warn_as_numpy
from opskit.frontend.wrapping import wrap_results
from opskit.plans.operands import wants_gpu
from opskit.plans.options import Options

if TYPE_CHECKING:
    from opskit.frontend.route import Route


def dispatch(
    ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any], options: Options
) -> tuple[Any, "Route | np.ufunc | None"]:
    """The call's result, and who served it: a route, NumPy's ufunc, or None if that may vary."""
    if wants_gpu(options, args, keywords):
        return dispatch_to_gpu(ufunc, args, keywords, options), None
    server: Any
    try:
        arguments = read_arguments(ufunc, args, keywords)
        # Should NumPy serve the call after all, it need not convert a list again.
        converted = zip(args, arguments.inputs, strict=False)
        args = (*(new if type(old) is list else old for old, new in converted), *args[ufunc.nin :])
        server = choose_route(ufunc, arguments, options)
    except LeftToNumPy:
        server = ufunc
    except REFUSALS:
        server = None
    if server is None or server is ufunc:
        return ufunc(*args, **keywords), server
    warn_as_numpy(server, arguments, keywords)
    results = server.run(arguments.inputs, arguments.outputs, arguments.where)
    scalars = keywords.get("out") is not ...
    wrapped = wrap_results(ufunc, arguments.given, results, arguments.subok, scalars)
    return wrapped, server if arguments.is_typical and not server.discards_imaginary else None

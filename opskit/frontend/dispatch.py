"""Decides who serves a ufunc call, and carries it out."""

from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.compiler.graph import NoKernelError, code_of
from opskit.frontend import policy
from opskit.frontend.arguments import Arguments, LeftToNumPy, read_arguments, resolve_loop
from opskit.frontend.operands import wants_gpu
from opskit.frontend.options import Options
from opskit.frontend.reports import warn, warn_of_imaginary_part
from opskit.frontend.wrapping import wrap_results

if TYPE_CHECKING:
    from opskit.frontend.route import Route

REFUSALS = (TypeError, ValueError, OverflowError)
_UNINITIALIZED = "unitialized" if np.__version__.startswith("2.4.") else "uninitialized"  # sic


def choose_route(ufunc: np.ufunc, arguments: Arguments, options: Options) -> "Route":
    """Raises LeftToNumPy, or one of REFUSALS, if no kernel is to run."""
    name, loop, arrays = ufunc.__name__, resolve_loop(ufunc, arguments), arguments.arrays
    optional = options.engine == "auto" and not policy.needs_kernel(
        name, loop[0], options.zero_division
    )
    # np.broadcast takes only 32 axes.
    size = np.nditer(arrays, ["zerosize_ok", "refs_ok"]).itersize if optional and arrays else 1
    if optional and size < policy.SMALLEST_GAIN:
        raise LeftToNumPy(f"{size} elements are too few to gain")
    try:
        for dtype in (*loop, *(array.dtype for array in arrays)):
            code_of(dtype)
        from opskit.frontend.route import Route  # loads Numba

        route = Route(name, loop, arguments, options)
    except NoKernelError as error:
        raise LeftToNumPy(error) from None
    if optional and size * route.cost < policy.LEAST_WORK:
        raise LeftToNumPy(f"{size} elements are too few to gain for so cheap an operator")
    if optional and route.only_moves_memory and not route.plan.gains_on_memory():
        raise LeftToNumPy("memory bounds this call, and so few threads cannot gain")
    return route


def warn_as_numpy(route: "Route", arguments: Arguments, keywords: dict[str, Any]) -> None:
    if arguments.is_deprecated:
        getattr(np, route.name)(0, 0, None)  # for NumPy's own warning, in versions that have it
    if (
        arguments.where is not None
        and "out" not in keywords
        and not any(out is not None for out in arguments.outputs)
    ):
        warn(
            f"'where' used without 'out', expect {_UNINITIALIZED} memory in output. If this is "
            "intentional, use out=None.",
            UserWarning,
        )
    if route.discards_imaginary:
        warn_of_imaginary_part()


def dispatch(
    ufunc: np.ufunc, args: tuple[Any, ...], keywords: dict[str, Any], options: Options
) -> tuple[Any, "Route | np.ufunc | None"]:
    """The call's result, and who served it: a route, NumPy's ufunc, or None if that may vary."""
    if wants_gpu(options, args, keywords):
        from opskit.frontend.gpu_dispatch import dispatch_to_gpu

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

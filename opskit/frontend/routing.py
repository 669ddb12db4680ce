"""Decides who serves a ufunc call: NumPy, or a route to a kernel."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.frontend import policy
from opskit.frontend.arguments import Arguments, Fallback, is_in_place, resolve_loop
from opskit.frontend.reports import warn, warn_of_imaginary_part
from opskit.ir.graph import NoKernelError, code_of
from opskit.runtime.options import Options

if TYPE_CHECKING:
    from opskit.frontend.route import Route
    from opskit.runtime.elementwise import Plan

REFUSALS = (TypeError, ValueError, OverflowError)
_UNINITIALIZED = "unitialized" if np.__version__.startswith("2.4.") else "uninitialized"  # sic


def _gains_on_memory(plan: "Plan", in_place: bool) -> bool:
    """Whether a kernel that only moves memory would beat NumPy's loop."""
    if plan.shape[-1] < policy.SHORT_ROW:
        return True
    takes_two_passes = plan.gathers or in_place
    in_cache = plan.work < policy.WORK_WITHIN_THE_CACHE
    return plan.threads > (2 if takes_two_passes and in_cache else 1)


def choose_route(ufunc: np.ufunc, arguments: Arguments, options: Options) -> "Route":
    """Raises Fallback, or one of REFUSALS, if no kernel is to run."""
    name, loop, arrays = ufunc.__name__, resolve_loop(ufunc, arguments), arguments.arrays
    optional = options.engine == "auto" and not policy.needs_kernel(
        name, loop[0], options.zero_division
    )
    # np.broadcast takes only 32 axes.
    size = np.nditer(arrays, ["zerosize_ok", "refs_ok"]).itersize if optional and arrays else 1
    if optional and size < policy.SMALLEST_GAIN:
        raise Fallback(f"{size} elements are too few to gain")
    try:
        for dtype in (*loop, *(array.dtype for array in arrays)):
            code_of(dtype)
        from opskit.frontend.route import Route  # loads Numba

        route = Route(name, loop, arguments, options)
    except NoKernelError as error:
        raise Fallback(error) from None
    if optional and route.plan.work < policy.LEAST_WORK:
        raise Fallback(f"{size} elements are too few to gain for so cheap an operator")
    in_place = is_in_place(arguments.given[: ufunc.nin], arguments.given[ufunc.nin :])
    if optional and route.only_moves_memory and not _gains_on_memory(route.plan, in_place):
        raise Fallback("memory bounds this call, and so few threads cannot gain")
    return route


def warn_of_unset_outputs(outputs: Sequence[Any], keywords: dict[str, Any]) -> None:
    """For a call with a mask."""
    if "out" not in keywords and all(out is None for out in outputs):
        warn(
            f"'where' used without 'out', expect {_UNINITIALIZED} memory in output. If this is "
            "intentional, use out=None.",
            UserWarning,
        )


def warn_as_numpy(route: "Route", arguments: Arguments, keywords: dict[str, Any]) -> None:
    if arguments.is_deprecated:
        getattr(np, route.name)(0, 0, None)  # for NumPy's own warning, in versions that have it
    if arguments.where is not None:
        warn_of_unset_outputs(arguments.outputs, keywords)
    if route.discards_imaginary:
        warn_of_imaginary_part()

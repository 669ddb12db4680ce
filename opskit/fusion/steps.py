"""One recorded call: the graph that the unfused operator would run, and its results' forms."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opskit.compiler.graph import Apply, Graph, NoKernelError
from opskit.frontend import policy
from opskit.frontend.arguments import LeftToNumPy, read_arguments
from opskit.frontend.dispatch import REFUSALS, choose_route
from opskit.frontend.options import Options
from opskit.fusion.forms import REMEMBERED, Form, fresh_form

_ALWAYS_A_KERNEL = Options("serial", None, "numpy")


class Operation(NamedTuple):
    """All that decides a call's graph, apart from its operands' forms."""

    ufunc: Any
    keywords: tuple[tuple[str, Any], ...] = ()
    is_masked: bool = False  # its operands then end with `out` and `where`
    exponent: Any = None  # of a power, where the value selects another operator


class Refusal(NamedTuple):
    """Why a call is not recorded. It has no cause if NumPy is about to raise an error."""

    cause: str | None


class Fragment:
    """An operator's graph. Slot i stands for operand i, and it stores the results in order."""

    def __init__(self, name: str, graph: Graph, names: tuple[str, ...], cost: float) -> None:
        from opskit.compiler.builder import find_kernel

        self.name, self.graph, self.names, self.cost = name, graph, names, cost
        self.reads = sorted(graph.loads | graph.scalars)
        nodes = [node for node in graph.nodes if isinstance(node, Apply)]
        kernels = [find_kernel(node.name, node.loop) for node in nodes]
        self.faults = any(kernel.faults for kernel in kernels)
        self.underflows = any(kernel.underflow for kernel in kernels)
        on_integers = {node.name for node in nodes if node.loop[0] not in "efdFD"}
        self.divides_integers = bool(on_integers & policy.INTEGER_DIVISIONS)
        self.may_refuse = "power" in on_integers  # a negative exponent, whatever the errstate


class Step:
    """A fragment on operands of given forms."""

    def __init__(
        self, fragment: Fragment, scalars: tuple[np.dtype | None, ...], results: tuple[Form, ...]
    ) -> None:
        self.fragment, self.results = fragment, results
        self.scalars = scalars  # the dtype that each scalar operand is converted to
        self.shape, self.size = results[0].shape, results[0].size

    def into(self, result: Form) -> "Step":
        return _step(self.fragment, self.scalars, (result,))


_fragment, _step = lru_cache(REMEMBERED)(Fragment), lru_cache(REMEMBERED)(Step)


def _example(dtype: Any, is_array: bool, value: Any = 0) -> Any:
    if isinstance(dtype, type):
        return dtype(value)
    return np.full((1, 1) if is_array else (), value).astype(dtype)  # a vector may be cast ahead


@lru_cache(REMEMBERED, typed=True)
def _route(operation: Operation, target: Any, *operands: tuple[Any, bool]) -> Any:
    """What the front end makes of the call, on examples of one element."""
    ufunc, keywords = operation.ufunc, dict(operation.keywords)
    inputs = [_example(*operand) for operand in operands[: ufunc.nin]]
    if operation.exponent is not None:
        inputs[1] = _example(*operands[1], operation.exponent)
    if target is not None:
        keywords["out"] = np.empty((1, 1), target)
    if operation.is_masked:
        keywords["where"] = _example(*operands[-1])
    return choose_route(ufunc, read_arguments(ufunc, tuple(inputs), keywords), _ALWAYS_A_KERNEL)


@lru_cache(REMEMBERED)
def find_step(operation: Operation, target: Form | None, *operands: Form) -> Step | Refusal:
    for operand in (*operands, target or operands[0]):
        if not isinstance(operand.dtype, type) and operand.dtype.kind not in "biufcmM":
            return Refusal(f"there is no kernel for dtype {operand.dtype}")
    if operation.is_masked and operands[-1].dtype != bool:
        return Refusal("where= is not boolean")
    try:
        kinds = [(operand.dtype, operand.ndim > 0) for operand in operands]
        route = _route(operation, target and target.dtype, *kinds)
    except (LeftToNumPy, NoKernelError) as why:
        return Refusal(str(why))
    except REFUSALS:
        return Refusal(None)
    if operation.is_masked and operation.ufunc.nin not in route.graph.outputs:
        return Refusal("where= is given to a power that stands for another operator")
    if route.discards_imaginary:
        return Refusal("a cast discards the imaginary part")
    if target is None:
        results = [fresh_form(dtype, *operands) for dtype in route.graph.outputs.values()]
    elif np.broadcast_shapes(target.shape, *(x.shape for x in operands)) == target.shape:
        results = [target]
    else:
        return Refusal(None)
    converted = dict(route.conversions)
    scalars = [
        None if x.ndim else converted.get(at, np.dtype(x.dtype)) for at, x in enumerate(operands)
    ]
    fragment = _fragment(route.name, route.graph, route.steps, route.cost)
    return _step(fragment, tuple(scalars), tuple(results))

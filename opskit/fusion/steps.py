"""One recorded call: the graph that the unfused operator would run, and its results' forms."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opskit.backends.cpu.compilation import has_fma
from opskit.frontend.arguments import Fallback
from opskit.frontend.calls import UfuncCall, plan_call
from opskit.frontend.operators import Operator
from opskit.frontend.policy import divides_integers
from opskit.fusion import structure
from opskit.fusion.forms import REMEMBERED, Form, form, fresh_form
from opskit.fusion.tracer import Tracer, form_of_operand
from opskit.ir.builder import Builder, find_kernel
from opskit.ir.graph import UNWATCHED, Apply, Graph, Node, Scalar
from opskit.kernels.errors import ZERO_DIVISOR
from opskit.kernels.record import catalogue
from opskit.runtime.layouts import broadcast_shape
from opskit.runtime.options import Options, current

_ALWAYS_A_KERNEL = Options("serial", None, "numpy")


class Operation(NamedTuple):
    """All that decides a call's graph, apart from its operands' forms."""

    ufunc: Operator
    keywords: tuple[tuple[str, Any], ...] = ()
    is_masked: bool = False  # its operands then end with `out` and `where`
    exponent: Any = None  # of a power, where the value selects another operator
    dtype_class: type | None = None  # tells a keyword's long from long long, which are equal


class Refusal(NamedTuple):
    """Why a call is not recorded. It has no cause if NumPy is about to raise an error."""

    cause: str | None


SMALL = Refusal(None)  # told by its identity: the call is on the host, and cannot gain


def may_differ(operator: Operator, inputs: Sequence[Any]) -> bool:
    """Whether NumPy's ufunc could answer otherwise than opskit's operator."""
    if current.get().zero_division == "raise" and divides_integers(operator._record):
        return True
    own = operator._own_bits
    if "d" in own or not own:
        return bool(own)
    arrays = (form_of_operand(x) if type(x) is Tracer else np.asarray(x) for x in inputs)
    return any(x.dtype.char in own for x in arrays)


def _specialised(node: Node, graph: Graph) -> Node:
    if not isinstance(node, Apply) or f"{node.name}_by_scalar" not in catalogue():
        return node
    by_scalar = node.loop[0] in "qQ" and isinstance(graph.nodes[node.operands[1].node], Scalar)
    return replace(node, name=f"{node.name}_by_scalar") if by_scalar else node


_DIVISIONS_AND_POWER = {"divmod", "floor_divide", "fmod", "remainder", "power"}


class Fragment:
    """An operator's graph. Slot i stands for operand i, and it stores the results in order."""

    def __init__(self, name: str, graph: Graph, names: tuple[str, ...], cost: float) -> None:
        self.name, self.names, self.cost = name, names, cost
        self.graph = replace(graph, nodes=tuple(_specialised(node, graph) for node in graph.nodes))
        self.reads = sorted(graph.loads | graph.scalars | dict(graph.store_masks))
        self.only_copies = not any(isinstance(node, Apply) for node in graph.nodes)
        self.tables, self.has_index = list(graph.tables), graph.has_index
        nodes = [x for x in graph.nodes if isinstance(x, Apply) and x.step != UNWATCHED and names]
        kernels = [find_kernel(node.name, node.loop) for node in nodes]
        self.errors = any(kernel.errors for kernel in kernels)
        self.underflows = any(kernel.underflow for kernel in kernels)
        self.divides_integers = any(kernel.raises & ZERO_DIVISOR for kernel in kernels)
        self.may_refuse = any(kernel.raises & ~ZERO_DIVISOR for kernel in kernels)
        # A positive divisor or exponent cannot be refused. A time or a user's body may yet raise.
        self.takes_any_positive = all(
            kernel.name.removesuffix("_by_scalar") in _DIVISIONS_AND_POWER and "m" not in node.loop
            for kernel, node in zip(kernels, nodes, strict=True)
            if kernel.raises
        )


class Fill(Fragment):
    """Repeats a scalar. Its name is "full", "zeros" or "empty"."""


class Step(structure.Node):
    """A fragment on operands of given forms."""

    def __init__(
        self, fragment: Fragment, scalars: tuple[Form | None, ...], results: tuple[Form, ...]
    ) -> None:
        super().__init__(fragment, results, results[0].size, fragment.cost)
        self.fragment, self._scalars, self.names = fragment, scalars, fragment.names
        self.errors, self.underflows = fragment.errors, fragment.underflows
        self.divides_integers, self.may_refuse = fragment.divides_integers, fragment.may_refuse
        self.takes_any_positive = fragment.takes_any_positive
        self.scalars = {slot: scalar for slot, scalar in enumerate(scalars) if scalar}

    def under_mask(self) -> "Step":
        """With one more operand, outside which it reports no errors."""
        fragment = _under_mask(self.fragment, len(self._scalars))
        return shared_step(fragment, (*self._scalars, None), self.results)


@lru_cache(REMEMBERED)
def _under_mask(fragment: Fragment, slot: int) -> Fragment:
    builder, graph = Builder(), fragment.graph
    inputs = {
        at: builder.load(at, dtype)
        for at, dtype in (graph.loads | graph.outputs).items()
        if at in fragment.reads
    }
    inputs |= {at: builder.scalar(at, dtype) for at, dtype in graph.scalars.items()}
    builder.mask = builder.load(slot, np.dtype(bool))
    builder.store(slot + 1, *builder.splice(graph, inputs))
    return Fragment(fragment.name, builder.finish(), fragment.names, fragment.cost)


_fragment, shared_step = lru_cache(REMEMBERED)(Fragment), lru_cache(REMEMBERED)(Step)


def _shrunk(x: Form) -> Form:
    """Of one element. It is no vector, which may be cast ahead of the loop."""
    return x if x.is_scalar else form(x.dtype, (1, 1), (0, 0), False)


def _example(x: Form, value: Any = 0) -> Any:
    return x.dtype(value) if isinstance(x.dtype, type) else np.full(x.shape, value).astype(x.dtype)


@lru_cache(REMEMBERED)
def _plan_example(operation: Operation, target: Form | None, *operands: Form) -> UfuncCall:
    """What the front end makes of the call, on examples of one element."""
    ufunc, keywords = operation.ufunc, dict(operation.keywords)
    inputs = [*map(_example, operands[: ufunc.nin])]
    if operation.exponent is not None:
        inputs[1] = _example(operands[1], operation.exponent)
    if target is not None:
        keywords["out"] = _example(target)
    if operation.is_masked:
        keywords["where"] = _example(operands[-1])
    return plan_call(ufunc, tuple(inputs), keywords, _ALWAYS_A_KERNEL)


@lru_cache(REMEMBERED)
def is_small(smallest: int, *operands: Form) -> bool:
    """Shapes that do not fit count as small: NumPy then refuses them in its own words."""
    try:
        size = math.prod(broadcast_shape(*(operand.shape for operand in operands)))
    except ValueError:
        return True
    return size < (1 if any(operand.on_device for operand in operands) else smallest)


def _obstacle(operation: Operation, target: Form | None, *operands: Form) -> Refusal | None:
    everything = [*operands, target] if target else operands
    places = {x.on_device for x in everything if not x.is_scalar}
    if len(places) != 1 or (target and target.is_scalar):
        return Refusal(None)
    if target and broadcast_shape(*(x.shape for x in everything)) != target.shape:
        return Refusal(None)
    for operand in everything:
        if not isinstance(operand.dtype, type) and operand.dtype.kind not in "biufcmM":
            return Refusal(f"there is no kernel for dtype {operand.dtype}")
    if operation.is_masked and operands[-1].dtype != bool:
        return Refusal("where= is not boolean")
    return None


@lru_cache(REMEMBERED)
def find_step(
    operation: Operation, smallest: int, target: Form | None, *operands: Form
) -> Step | Refusal:
    """The step for a call of at least `smallest` elements. A smaller one does not load Numba."""
    if is_small(smallest, *operands, target or operands[0]):
        on_device = any(x.on_device for x in operands)
        return Refusal(None) if on_device else SMALL
    if smallest > 1 and not (has_fma() or any(x.on_device for x in operands)):
        return SMALL
    if obstacle := _obstacle(operation, target, *operands):
        return obstacle
    try:
        call = _plan_example(operation, target and _shrunk(target), *map(_shrunk, operands))
    except Fallback as why:
        return Refusal(None if why.__cause__ else str(why))
    if operation.is_masked and operation.ufunc.nin not in call.graph.outputs:
        return Refusal("where= is given to a power that stands for another operator")
    if call.discards_imaginary:
        return Refusal("a cast discards the imaginary part")
    dtypes = call.graph.outputs.values()
    results = (target,) if target else tuple(fresh_form(dtype, *operands) for dtype in dtypes)
    converted = dict(call.conversions)
    scalars = tuple(
        form(converted.get(slot, np.dtype(x.dtype)), (), (), False) if x.is_scalar else None
        for slot, x in enumerate(operands)
    )
    return shared_step(
        _fragment(operation.ufunc.__name__, call.graph, call.steps, call.cost), scalars, results
    )

"""A trace without its values, which is all that a schedule depends on.

It has a node for each position among a run's values, or None for a plain number. Nodes never
change, and name their operands by position.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum
from typing import NamedTuple

from opskit.ir.builder import find_kernel
from opskit.ir.graph import UNWATCHED, Apply, Graph, Scalar
from opskit.kernels.errors import ZERO_DIVISOR
from opskit.kernels.record import catalogue
from opskit.schedule.forms import Axes, Form
from opskit.schedule.index_maps import IndexMap
from opskit.schedule.sizes import Int

_DIVISIONS_AND_POWER = {"divmod", "floor_divide", "fmod", "remainder", "power"}
Box = list[tuple[Int, Int] | None]


class Checks(IntEnum):
    """The floating-point errors that a kernel looks for in a step."""

    NONE, ERRORS, UNDERFLOW = range(3)


class Contents(Enum):
    """What a new array starts with, where no kernel need write that."""

    ZEROS, ANYTHING = range(2)


class Fragment:
    """An operator's graph. Slot i stands for operand i, and it stores the results in order.

    Its errors are reported under `names`, and `cost` is NumPy's time for an element in ns.
    """

    def __init__(
        self,
        name: str,
        graph: Graph,
        names: tuple[str, ...] = (),
        cost: float = 0,
        contents: Contents | None = None,
        is_stored: bool = False,
        increment: int = 0,
    ) -> None:
        self.increment = increment  # from each element of its result to the next, if that is known
        self.is_stored = is_stored  # even where its readers could compute it
        self.name, self.names, self.cost, self.contents = name, names, cost, contents
        nodes = (_specialised(x, graph) if type(x) is Apply else x for x in graph.nodes)
        self.graph = replace(graph, nodes=tuple(nodes))
        self.reads, self.tables = sorted(graph.loads | graph.scalars), list(graph.tables)
        calls = [x for x in graph.nodes if isinstance(x, Apply)]
        every = [find_kernel(x.name, x.loop) for x in calls]
        self.has_cheap_attempt = any(kernel.cheap_attempt for kernel in every)
        self.has_long_chain = any(kernel.ulp or kernel.long_chain for kernel in every)
        watched = [x for x in calls if x.step != UNWATCHED and names]
        kernels = [find_kernel(x.name, x.loop) for x in watched]
        self.only_copies = not (calls or graph.tables or graph.has_index)
        self.errors = any(kernel.errors for kernel in kernels)
        self.underflows = any(kernel.underflow for kernel in kernels)
        self.divides_integers = any(kernel.raises & ZERO_DIVISOR for kernel in kernels)
        self.may_refuse = any(kernel.raises & ~ZERO_DIVISOR for kernel in kernels)
        # A positive divisor or exponent cannot be refused. A time or a user's body may yet raise.
        self.takes_any_positive = all(
            kernel.name in _DIVISIONS_AND_POWER and "m" not in node.loop
            for kernel, node in zip(kernels, watched, strict=True)
            if kernel.raises
        )


def _specialised(node: Apply, graph: Graph) -> Apply:
    name = f"{node.name}_by_scalar"
    if name not in catalogue() or node.loop[0] not in "qQ":
        return node
    return replace(node, name=name) if type(graph.nodes[node.operands[1].node]) is Scalar else node


@dataclass(frozen=True, eq=False)
class Node:
    form: Form
    operands: tuple[int, ...]


class Input(Node):
    """An array that lies in memory."""


class Number(Node):
    """A 0-d array that a kernel reads once."""


@dataclass(frozen=True, eq=False)
class Host(Node):
    """What NumPy computes from reductions, between the kernels. It reads the run's values."""

    compute: Callable[[list[object]], object]


@dataclass(frozen=True, eq=False)
class Step(Node):
    """An elementwise call. A `twin` is an earlier one with the same operands."""

    fragment: Fragment
    checks: Checks
    twin: int | None = None


class LaterResult(Node):
    """A further result of the step that is its operand."""


@dataclass(frozen=True, eq=False)
class Reduce(Node):
    """Its operands are the terms, the initial value and perhaps a mask."""

    name: str
    terms: Form
    axes: Axes
    kept: Axes  # the terms' axis for each of the result's
    order: Axes  # the terms' axes as they would lie in memory, which orders a float sum
    cost: float
    checks: Checks
    twin: int | None = None


class Window(NamedTuple):
    """Where a view lies in its base. `index_map` is None if no affine map describes it."""

    form: Form
    offset: Int
    index_map: IndexMap | None
    covers: bool  # it has every element


@dataclass(frozen=True, eq=False)
class View(Node):
    window: Window


@dataclass(frozen=True, eq=False)
class Update(Node):
    """Its first operand, a computed value, with the second in place of a region."""

    region: Window

    def box(self) -> Box | None:
        """The region's ends on each axis that it does not span. None if it is no box."""
        box: Box = []
        for (start, *steps), n in zip(self.region.index_map or (), self.form.shape, strict=False):
            moves = [
                (step, m)
                for step, m in zip(steps, self.region.form.shape, strict=True)
                if step != 0
            ]
            if len(moves) > 1 or (moves and moves[0][0] != 1):
                return None
            length = moves[0][1] if moves else 1
            box.append(None if length == n else (start, start + length))
        return box if self.region.index_map else None

    def within(self, index: IndexMap) -> IndexMap:
        """The map into a region that has a `box`, from that into the whole."""
        rows: list[tuple[Int, ...]] = [(0,) * len(index[0])] * self.region.form.ndim
        for (start, *steps), (origin, *rest) in zip(
            self.region.index_map or (), index, strict=True
        ):
            for axis in (axis for axis, step in enumerate(steps) if step != 0):
                rows[axis] = origin - start, *rest
        return tuple(rows)


class Store(NamedTuple):
    """A value that goes into an input, by their positions.

    `overlaps` has the position of each other input that shares its memory, and that one's offset.
    """

    value: int
    target: int
    region: Window
    overlaps: tuple[tuple[int, Int], ...]
    mask: int | None  # outside which nothing is written


class Goal(NamedTuple):
    """What a trace is to deliver. No kernel has steps from both sides of a position in `cuts`."""

    kept: frozenset[int]
    stores: tuple[Store, ...]
    cuts: tuple[int, ...]
    streams: tuple[int, ...] = ()  # values that are computed only later, block by block
    stored: frozenset[int] = frozenset()  # values that no reader may compute for itself


class Nodes(list[Node | None]):
    def at(self, position: int) -> Node:
        node = self[position]
        assert node
        return node

    def form(self, position: int) -> Form:
        return self.at(position).form

    def owner(self, position: int) -> int:
        """The step that computes a value."""
        node = self[position]
        return node.operands[0] if type(node) is LaterResult else position

    def results(self, position: int) -> Sequence[int]:
        node = self[position]
        return range(
            position, position + (len(node.fragment.graph.stores) if type(node) is Step else 1)
        )

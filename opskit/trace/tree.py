"""The trace tree. A state is all that has been recorded since the last flush, without its values.

A state never changes, apart from gaining edges and plans. An edge is a compiled script: it checks
the guards of one step, appends the step's values, and moves the recorder to the next state.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, compress, repeat
from operator import is_not
from typing import TYPE_CHECKING, Any, NamedTuple

from opskit.schedule.nodes import Node, Store
from opskit.schedule.sizes import Bounds, Size
from opskit.trace.settings import Line, Setting
from opskit.trace.symbols import Symbol
from opskit.trace.table import Rule

if TYPE_CHECKING:
    from opskit.trace.plans import Plan

MAX_EDGES = 2**14  # with the plans; the tree then starts anew
MAX_VARIANTS = 32  # of one step or flush, which differ in their guards
MAX_EVICTIONS = 64  # of a site's variants, after which it is erratic
MAX_STEPS, MAX_INPUTS = 1024, 64  # of a trace. A loop flushes by half of either.
# If a loop `is_long`, so that it takes several traces anyway, and its rounds have so many steps,
# those traces are kept short. A ray marcher then compiles in half the time, and runs as fast.
MIN_LONG_ROUND, MAX_REPEATED = 24, 128

Edge = Callable[..., Any]


class Tracer:
    """What a program holds in place of a pending value. It keeps that `value` once it exists."""

    __slots__ = ("position", "value")
    __hash__ = None  # type: ignore[assignment]
    position: int
    value: Any

    def __repr__(self) -> str:
        """For a debugger, which must not change when anything runs."""
        return "<opskit tracer of a pending value>" if self.value is None else repr(self.value)


class Reference(int):
    """To the result of one of an expression's operations, or if negative, to an operand."""


class Operation(NamedTuple):
    """One of an expression's. Its arguments are literals and references, in tuples and slices."""

    site: "Site"
    rule: Rule
    args: tuple[object, ...]
    names: tuple[str, ...]  # of the last arguments
    line: int


class Site:
    """An operation in a program. If it `is_erratic`, it keeps producing new structures."""

    is_erratic, is_users, evictions = False, False, 0
    stands_in = False  # it is in opskit's code for a builtin, and reports at its caller's line
    rule: Rule | None = None  # if it always has the same one, and no named arguments
    operations: tuple[Operation, ...] = ()  # if it is a whole expression
    results: tuple[Reference, ...] = ()  # what the program keeps of that
    paths: tuple[tuple["Site", ...], ...] = ()  # of the kernels that it has had a part in
    lengths: frozenset[tuple[int, int]] = frozenset()  # of traces that it began, by their sites

    def note_eviction(self) -> None:
        self.evictions += 1
        if self.is_users and self.evictions > MAX_EVICTIONS:
            self.give_up()

    def give_up(self) -> None:
        """No edge checks that its sites are not erratic, so the tree starts anew."""
        if not self.is_erratic:
            self.is_erratic = True
            clear()


class Call(NamedTuple):
    """A recorded call. Its nodes lie from position `start` up to the next call's."""

    start: int
    site: Site
    rule: Rule
    args: tuple[object, ...]  # with symbols; the last have these `names`
    names: tuple[str, ...]
    result: object
    setting: Setting
    line: Line | int | None  # or its position, or None for whichever is running when it reports
    reports_as: str = ""  # the name under which all its steps report floating-point errors

    def warning(self, values: list[Any]) -> Callable[[str], None]:
        """What warns at its line. That may outlive the call, so it must not hold the values."""
        line: Any = values[self.line] if type(self.line) is int else self.line
        return lambda message: (line or Line.here()).warn(message)


@dataclass
class Facts:
    """What rules have worked out, by position. A state holds only what its own step added."""

    nodes: dict[int, Node] = field(default_factory=dict)
    inputs: dict[int, bool] = field(default_factory=dict)  # whether NumPy has allocated each
    symbols: dict[int, Symbol] = field(default_factory=dict)
    versions: dict[int, int] = field(default_factory=dict)  # of the variables that were written
    stores: dict[int, Store] = field(default_factory=dict)  # by their targets
    settings: dict[int, Setting] = field(default_factory=dict)  # under which nodes report
    calls: dict[int, Call] = field(default_factory=dict)
    shared: dict[object, tuple[int, ...]] = field(default_factory=dict)  # nodes, by what they do
    extents: dict[Size, None] = field(default_factory=dict)  # and strides
    streams: dict[int, int] = field(default_factory=dict)  # the last call's, by their variables
    bounds: dict[str, Bounds] = field(default_factory=dict)  # that the guards so far have checked

    def copy(self) -> "Facts":
        return Facts(*map(dict.copy, vars(self).values()))

    def update(self, other: "Facts") -> None:
        for table, more in zip(vars(self).values(), vars(other).values(), strict=True):
            table.update(more)

    def beyond(self, earlier: "Facts") -> "Facts":
        """It began as a copy of `earlier`, and nothing is ever removed, so their orders agree."""
        tables = []
        for new, old in zip(vars(self).values(), vars(earlier).values(), strict=True):
            differs = chain(map(is_not, new.values(), old.values()), repeat(True))
            tables.append(dict(compress(new.items(), differs)))
        return Facts(*tables)


class Hazard(NamedTuple):
    """What a floating-point error, or a bad operand, would do in some pending step."""

    raises: bool = False
    warns: bool = False


@dataclass(eq=False, slots=True)
class State:
    parent: "State | None" = None
    added: Facts = field(default_factory=Facts)
    count: int = 0  # of the values
    steps: int = 0
    small_steps: int = 0
    targets: tuple[int, ...] = ()  # the inputs that are written
    hazard: Hazard = Hazard()  # noqa: RUF009
    hazard_before_store: Hazard = Hazard()  # noqa: RUF009
    borrows: bool = False  # an input's memory may be freed by an object that it does not refer to
    is_large: bool = False  # so that it pays to look for dead variables
    is_closed: bool = False  # by a call that runs after the kernels, and reads their streams
    calls: int = 0
    inputs: int = 0
    may_end: bool = False  # before a short round, as `should_end` then tells
    edges: dict[Site, list[Edge]] = field(default_factory=dict)
    # Edges that record nothing. In a long loop, each state would else have its own of each.
    shared: dict[Site, list[Edge]] = field(default_factory=dict)
    plans: dict[tuple[int, ...], list["Plan"]] = field(default_factory=dict)  # by reference counts

    def should_end(self, calls: int, rounds: int, is_long: bool) -> bool:
        """Whether to flush before a loop's next round. It has `rounds` left, of so many calls.

        An outer loop's rounds are the longer, so it is the one that flushes, where little is alive.
        A loop that writes flushes each round, unless it only stores what a long trace has computed.
        """
        if is_long and calls >= MIN_LONG_ROUND and self.calls + calls > MAX_REPEATED:
            return True
        is_full = (
            2 * (self.calls + min(4, rounds) * calls) > MAX_STEPS or 2 * self.inputs >= MAX_INPUTS
        )
        return is_full or (bool(self.targets) and (not calls or self.calls < 8 * calls))

    def facts(self) -> Facts:
        """A copy of all that is known. A new trace asks for those of one state after another."""
        global _latest
        (known, theirs), steps, state = _latest, [], self
        while state.parent and state is not known:
            steps.append(state.added)
            state = state.parent
        facts = theirs.copy() if state is known else Facts()
        for added in reversed(steps):
            facts.update(added)
        _latest = self, facts
        return facts.copy()


ROOT = State()
OBJECTS = State(hazard=Hazard(warns=True))  # while steps on containers are pending, and no others
ROOT.shared = ROOT.edges
SHARED: tuple[dict[Site, list[Edge]], ...] = {}, {}  # by whether a state has targets
_size, _latest = 0, (ROOT, Facts())


def grow(table: dict[Any, list[Any]], key: object, variant: object) -> bool:
    """Add an edge or a plan. Returns whether it had to replace the oldest of too many."""
    global _size
    _size += 1
    if _size > MAX_EDGES:
        clear()
    earlier = table.get(key, [])
    table[key] = [variant, *earlier[: MAX_VARIANTS - 1]]  # another thread may be reading the old
    return len(earlier) >= MAX_VARIANTS


def clear() -> None:
    global _size
    _size = 0
    for edges in (ROOT.edges, OBJECTS.edges, OBJECTS.shared, *SHARED):
        edges.clear()

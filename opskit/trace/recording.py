"""What a rule adds its nodes to, on the slow path that a step takes when it is new to the tree."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np

from opskit.frontend.arguments import Fallback, NoGain
from opskit.schedule.forms import Form
from opskit.schedule.nodes import (
    Checks,
    Fragment,
    Host,
    LaterResult,
    Node,
    Number,
    Reduce,
    Step,
    View,
)
from opskit.schedule.sizes import Int, Script, Size, Slot, Symbolic, active, hint
from opskit.trace.settings import Setting
from opskit.trace.symbols import NEEDS_REDUCTION, Array, Scalar, Snapshot, Symbol
from opskit.trace.tree import Hazard, State

LARGE = 2**16  # elements, whose storing takes longer than finding that a variable is dead
MAY_NOT_FIT = 2**33  # bytes of a result, from which a handler may be waiting for a MemoryError
IS_BEING_WRITTEN = "an array is read where a pending step writes"
S = TypeVar("S", bound=Symbol)
Converter = Callable[[Any, np.dtype], np.ndarray | None]  # None if the scalar does not fit


def recording() -> "Recording":
    """The one of the rule that is running."""
    return cast(Recording, active.get())


@contextmanager
def ignoring(*kinds: str) -> Iterator[None]:
    """`np.errstate` for a rule: the steps in the block report none of these errors."""
    script = recording()
    setting, script.setting = script.setting, script.setting.ignoring(kinds)
    yield
    script.setting = setting


class Recording(Script):
    """A script that also builds `next`, the state after the step."""

    def __init__(self, state: State, values: Sequence[object], setting: Setting) -> None:
        self.state, self.setting, self.facts = state, setting, state.facts()
        super().__init__(values[: state.count], self.facts.bounds)
        self.nodes, self.next = self.facts.nodes, replace(state, parent=state, edges={}, plans={})
        self.has_work = False  # whether the step is large, or takes a value that is pending
        self.reports_as = ""  # a rule may set it, for the `Call`

    def add(self, node: Node | None) -> int:
        """The position of a value that is still to be computed."""
        position = self.define("None", None)
        if node:
            self.nodes[position], self.facts.settings[position] = node, self.setting
        return position

    def variable(self, symbol: S) -> S:
        self.facts.symbols[symbol.position] = symbol
        return symbol

    def inputs(self) -> list[Slot]:
        return [*map(Slot, self.facts.inputs)]

    def extent(self, n: Int) -> Int:
        """0, 1 or else one `Size` for all that are equal, so that their loops can be shared."""
        if type(n) is not Size or abs(n.hint) <= 1:
            return operator.index(n)
        self.compare((n if n.hint > 0 else -n) - 1, ">")
        known = next((x for x in self.facts.extents if x.hint == n.hint and x == n), n)
        self.facts.extents[known] = None
        return known

    def require_work(self, size: Int) -> None:
        if not (self.has_work or size >= self.setting.min_size):
            raise NoGain("the arrays are too small to gain")

    # Scalars

    def scalar(self, source: str, x: object) -> Scalar:
        kind = x.dtype if isinstance(x, np.generic) else type(x)
        return Scalar(self.define(source, x), kind, True)

    def known(self, function: Callable[..., object], *args: object) -> Scalar:
        """The scalar that `function` gives for values that exist. It is called on every run."""
        value = self.evaluate(function, *args)
        found = self.scalar(self.call(function, *args), value)
        self.guard(f"type({found.source}) is {self.constant(type(value))}")
        return found

    def on_host(self, function: Callable[..., object], args: Sequence[object], form: Form) -> int:
        """A call that waits for reductions. Its arrays must be small, and no views."""
        args = [Slot(self.read(x)) if type(x) is Array else x for x in args]
        pending = (x.position for x in args if isinstance(x, Slot) and x.position in self.nodes)
        script = Script()
        compute = script.compile("v", f"return {script.call(function, *args)}")
        self.next.steps += 1
        self.next.small_steps += 1
        return self.add(Host(form, tuple(pending), compute))

    def number(self, x: object, dtype: np.dtype, convert: Converter) -> int:
        """The position of a scalar as a kernel reads it."""
        if isinstance(x, Scalar) and not x.is_known:
            if not np.can_cast(x.dtype, dtype):
                raise Fallback(NEEDS_REDUCTION)
            if (key := (Host, x.position, dtype)) not in self.facts.shared:
                self.facts.shared[key] = (self.on_host(np.array, (x, dtype), Form(dtype)),)
            return self.facts.shared[key][0]
        if (value := convert(hint(x), dtype)) is None:
            self.guard(f"{self.call(convert, x, dtype)} is None")
            raise Fallback("a scalar does not fit the dtype of its step")
        if not isinstance(x, Symbolic):
            position = self.define(self.constant(value), value)
        else:
            always_fits = dtype == np.float64 and isinstance(hint(x), float)
            anew = self.call(np.array if always_fits else convert, x, dtype)
            known = f"{self.constant(value)} if {self.is_unchanged(x) or False}"
            position = self.define(f"{known} else {anew}", value)
            if not always_fits:
                self.guard(f"v[{position}] is not None")
        self.nodes[position] = Number(Form(dtype), ())
        return position

    # Arrays

    def version(self, x: Array) -> int:
        """The position of the present value of `x`, or of its base."""
        root, versions = x.root.position, self.facts.versions
        for store in self.facts.stores.values():
            if root in dict(store.overlaps) or (root == store.target and root not in versions):
                raise Fallback(IS_BEING_WRITTEN)
        return versions.get(root, root)

    def snapshot(self, x: Array) -> Snapshot:
        return Snapshot(self.version(x), x.steps)

    def read_base(self, x: Array) -> int:
        """As `version`, but of repeated steps it names the first."""
        node = self.nodes[position := self.version(x)]
        owner = node.operands[0] if type(node) is LaterResult else position
        step = self.nodes[owner]
        if isinstance(step, Step | Reduce) and step.twin is not None:
            return position + step.twin - owner
        return position

    def read(self, x: Array) -> int:
        """The position that a node names to read `x`."""
        position = self.read_base(x)
        if x.window is None:
            return position
        if x.window.index_map is None and x.root.position in self.facts.stores:
            raise Fallback(IS_BEING_WRITTEN)  # the value has other strides than its target
        if (key := (position, x.window)) not in self.facts.shared:
            self.facts.shared[key] = (self.add(View(x.form, (position,), x.window)),)
        return self.facts.shared[key][0]

    # Steps

    def expect(self, raises: bool = False, warns: bool = False) -> None:
        hazard = self.next.hazard
        self.next.hazard = Hazard(hazard.raises or raises, hazard.warns or warns)

    def checks(self, errors: bool, underflows: bool, insists: bool = False) -> Checks:
        """A step `insists` if it may raise whatever `np.errstate` says."""
        setting = self.setting
        checks = Checks.ERRORS if insists or (errors and not setting.is_silent) else Checks.NONE
        if underflows and setting.checks_underflow:
            checks = Checks.UNDERFLOW
        if checks:
            self.expect(setting.raises, setting.warns)
        return checks

    def compute(self, node: Step | Reduce, size: Int, later: Sequence[Form] = ()) -> int:
        """Add a step on `size` elements, and its `later` results."""
        if size == 0:
            raise Fallback("an array is empty")
        is_worthwhile = node.form.on_device or size >= self.setting.min_size
        self.has_work |= is_worthwhile
        self.next.steps += 1
        self.next.small_steps += not is_worthwhile
        if is_worthwhile and size >= LARGE:
            self.next.is_large = True
            self.expect(raises=size * node.form.dtype.itemsize >= MAY_NOT_FIT)
        position = self.add(self._with_twin(node))
        for form in later:
            self.add(LaterResult(form, (position,)))
        return position

    def _with_twin(self, node: Step | Reduce) -> Step | Reduce:
        """A step that repeats an earlier one is computed once. Equal scalars must stay equal."""

        def numbers(x: Node) -> list[Slot]:
            return [Slot(at) for at in x.operands if type(self.nodes[at]) is Number]

        arrays = tuple(None if type(self.nodes[x]) is Number else x for x in node.operands)
        key = *(vars(node) | {"operands": arrays}).values(), id(node.form.dtype)
        for twin in (earlier := self.facts.shared.get(key, ())):
            pairs = [*zip(numbers(node), numbers(self.nodes[twin]), strict=True)]
            if all(x.hint.tobytes() == y.hint.tobytes() for x, y in pairs):
                for x, y in pairs:
                    self.guard(f"{x.source}.tobytes() == {y.source}.tobytes()")
                return replace(node, operands=self.nodes[twin].operands, twin=twin)
        self.facts.shared[key] = (*earlier[-3:], len(self.values))
        return node

    def step(
        self, fragment: Fragment, operands: Sequence[Array | int], *forms: Form
    ) -> list[Array]:
        """The results of an elementwise call. An operand is an array, or else a position."""
        positions = tuple(x if isinstance(x, int) else self.read(x) for x in operands)
        insists = fragment.may_refuse or (fragment.divides_integers and self.setting.raises_on_zero)
        checks = self.checks(fragment.errors, fragment.underflows, insists)
        if insists and fragment.takes_any_positive and type(self.nodes[positions[1]]) is Number:
            insists = not self.fact(operator.gt, Slot(positions[1]), 0)
        self.expect(raises=insists)
        first = self.compute(Step(forms[0], positions, fragment, checks), forms[0].size, forms[1:])
        return [self.variable(Array(at, form)) for at, form in enumerate(forms, first)]

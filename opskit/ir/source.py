"""Writes the source of a graph's element. Each target's schedule wraps it in its own loops."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from opskit.ir.builder import find_kernel
from opskit.ir.graph import (
    UNWATCHED,
    Apply,
    Constant,
    Gather,
    Graph,
    Index,
    Load,
    Nonzero,
    Scalar,
    Value,
    code_of,
    literal,
)
from opskit.ir.loops import Nest
from opskit.kernels import errors
from opskit.kernels.primitives import Function
from opskit.kernels.record import Kernel

SIGNATURE, LAYOUT = "int64, int64[:], uint8[:]", "(),(k)->()"
HEADER = "def work(item, descriptor, errors):"
_CARRIERS = {"?": "bool_", "e": "uint16", "m": "int64", "M": "int64"}


class Writer:
    """Indented lines, and imports for the functions that they call."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0
        self._names: dict[Function, str] = {}
        self._imports: dict[str, list[str]] = defaultdict(list)

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, *headers: str, depth: int = 1) -> Iterator[None]:
        for header in headers:
            self.line(header)
        self._depth += depth
        yield
        self._depth -= depth

    @contextmanager
    def function(self, decorator: Function, header: str) -> Iterator[None]:
        """A helper that stands before the gufunc."""
        with self.block("@" + self.name(decorator), f"def {header}:"):
            yield
        self._lines += ["", ""]

    def loops(self, nest: Nest) -> AbstractContextManager[None]:
        lines, depth = nest.lines()
        return self.block(*lines, depth=depth)

    def name(self, function: Function) -> str:
        """Import a function, under its own name if that is free."""
        if function not in self._names:
            own = name = function.__name__
            while name in self._names.values():
                name += "_"
            self._names[function] = name
            self._imports[function.__module__].append(own if own == name else f"{own} as {name}")
        return self._names[function]

    def call(self, function: Function | None, *operands: object) -> str:
        assert function, "a kernel lacks the function that its other fields imply"
        return f"{self.name(function)}({', '.join(map(str, operands))})"

    def text(self) -> str:
        imports = [
            f"from {module} import {', '.join(sorted(names))}"
            for module, names in sorted(self._imports.items())
        ]
        return "\n".join(["import numpy as np", *imports, "", "", *self._lines, ""])


def type_name(dtype: np.dtype) -> str:
    """The type that carries `dtype` in a kernel."""
    return f"np.{_CARRIERS.get(code_of(dtype), dtype.name)}"


def typed(dtype: np.dtype, number: complex) -> str:
    return f"{type_name(dtype)}({literal(number)})"


def name_of(value: Value) -> str:
    return f"v{value.node}" + (f"_{value.part}" if value.part else "")


class Element:
    """The statements that compute one element of a graph."""

    def __init__(self, graph: Graph, out: Writer) -> None:
        self.graph, self.out = graph, out
        self.kernels: dict[int, Kernel] = {
            number: find_kernel(node.name, node.loop)
            for number, node in enumerate(graph.nodes)
            if isinstance(node, Apply)
        }
        self.ready: dict[int, str] = {}  # expressions for nodes that the schedule computes ahead
        self.ready_flags: dict[int, str] = {}
        self.nth_true: Function | None = None  # for a `Nonzero` node that is not ready
        self.has_slow_path = any(kernel.slow_path for kernel in self.kernels.values())
        self.checked: dict[int, Apply] = {
            number: node
            for number, node in enumerate(graph.nodes)
            if isinstance(node, Apply)
            and node.step != UNWATCHED
            and any(self._rules(self.kernels[number]))
        }
        self.checked_steps = sorted({node.step for node in self.checked.values()})

    def gathers(self, read: Callable[[str, str, str], str], table: Callable[[int], str]) -> None:
        """`read` takes an address, an offset and a type. `table` gives a slot's address."""
        for slot in self.graph.tables:
            self.out.line(f"table{slot} = {table(slot)}")
        for number, node in enumerate(self.graph.nodes):
            if isinstance(node, Gather):
                kind = type_name(self.graph.dtypes[number][0])
                self.ready[number] = read(f"table{node.slot}", name_of(node.offset), kind)

    def invariants(self, read_scalar: Callable[[int, str], str]) -> None:
        """Scalars and constants, which stand before the loops."""
        for number, node in enumerate(self.graph.nodes):
            kind = type_name(self.graph.dtypes[number][0])
            if isinstance(node, Constant):
                self.out.line(f"v{number} = {kind}({node.text})")
            elif isinstance(node, Scalar):
                self.out.line(f"v{number} = {read_scalar(node.slot, kind)}")

    def compute(
        self,
        read: Callable[[int, str], str],
        index: str,
        *,
        slow_path: bool,
        speculative: bool = False,
        only: Container[int] | None = None,
    ) -> None:
        """Every value. Without `slow_path`, `precondition` turns false where a fast path is wrong.

        If `speculative`, kernels make their attempts, and `clean` turns false where one fails.
        """
        for number, node in enumerate(self.graph.nodes):
            if only is not None and number not in only:
                continue
            if number in self.ready:
                self.out.line(f"{', '.join(self.results(number))} = {self.ready[number]}")
            elif isinstance(node, Load):
                kind = type_name(self.graph.dtypes[number][0])
                self.out.line(f"v{number} = {read(node.slot, kind)}")
            elif isinstance(node, Nonzero):
                found = self.out.call(self.nth_true, f"table{node.slot}", index)
                self.out.line(f"v{number} = {found}")
            elif isinstance(node, Index):
                self.out.line(f"v{number} = {index}")
            elif isinstance(node, Apply) and speculative and self.kernels[number].attempt:
                value = self.out.call(self.kernels[number].attempt, *map(name_of, node.operands))
                self.out.line(f"{', '.join(self.results(number))}, succeeded = {value}")
                self.out.line("clean &= succeeded")
            elif isinstance(node, Apply) and self.kernels[number].returns_flags:
                self._apply_body(number, node, slow_path, speculative)
            elif isinstance(node, Apply):
                self._apply(number, node, slow_path)

    def note_errors(self, variable: str) -> None:
        """Add the element's error flags to `variable` followed by each step's number."""
        for number, node in self.checked.items():
            for bits in self.flags(number):
                masked = f"{bits} * {name_of(node.mask)}" if node.mask else bits
                self.out.line(f"{variable}{node.step} = np.uint8({variable}{node.step} | {masked})")

    def flags(self, number: int) -> list[str]:
        """Expressions for the error flags of a checked node."""
        if self.kernels[number].returns_flags:
            return [self.ready_flags.get(number, f"flags{number}")]
        operands = [*map(name_of, self.checked[number].operands), *self.results(number)]
        rule, underflow = self._rules(self.kernels[number])
        found = [self.out.call(rule, *operands)] if rule else []
        if underflow:
            happened = self.out.call(underflow, *operands)
            found.append(self.out.call(errors.error_flag, errors.UNDERFLOW, happened))
        return found

    def results(self, number: int) -> list[str]:
        dtypes = self.graph.dtypes[number]
        return [name_of(Value(number, part, dtype)) for part, dtype in enumerate(dtypes)]

    def _rules(self, kernel: Kernel) -> tuple[Function | None, Function | None]:
        return kernel.errors, kernel.underflow if self.graph.underflow else None

    def _apply_body(self, number: int, node: Apply, slow_path: bool, speculative: bool) -> None:
        """A loop might never end for an element that is masked out, or that a fast path spoilt."""
        kernel, is_fast = self.kernels[number], self.has_slow_path and not slow_path
        tests = [name_of(node.mask)] if node.mask else []
        tests += ["precondition"] * is_fast + ["clean"] * speculative
        is_needed = " & ".join(tests) if tests and kernel.is_scalar else True
        path = kernel.slow_path if slow_path and kernel.slow_path else kernel.function
        value = self.out.call(path, *map(name_of, node.operands), is_needed, self.graph.underflow)
        self.out.line(f"{', '.join(self.results(number))}, flags{number}, met = {value}")
        if is_fast:
            self.out.line("precondition &= met")

    def _apply(self, number: int, node: Apply, slow_path: bool) -> None:
        kernel, out = self.kernels[number], self.out
        operands = [name_of(operand) for operand in node.operands]
        if kernel.tries:
            out.line(f"v{number} = {typed(self.graph.dtypes[number][0], 0)}")
            with out.block(f"for retry in range({kernel.tries}):"):
                out.line(f"v{number}, accepted = {out.call(kernel.function, 'retry', *operands)}")
                with out.block("if accepted:"):
                    out.line("break")
            return
        model = [f"{type_name(self.graph.dtypes[number][0])}(0)"] * kernel.takes_model
        value = out.call(kernel.function, *operands, *model)
        if kernel.precondition and slow_path:
            value += f" if {out.call(kernel.precondition, *operands)}"
            value += f" else {out.call(kernel.slow_path, *operands)}"
        elif kernel.precondition:
            out.line(f"precondition &= {out.call(kernel.precondition, *operands)}")
        out.line(f"{', '.join(self.results(number))} = {value}")

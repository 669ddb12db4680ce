"""Writes a typed body as the source of a kernel, in the subset of Python that both targets take.

Its module is named after its text, so that an edited constant or helper makes another kernel.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from opskit.backends.cpu.finiteness import write_finiteness_check
from opskit.internals.numba_internals import GENERATED
from opskit.ir.builder import find_kernel
from opskit.ir.graph import Apply, Constant, Graph, Node
from opskit.ir.source import Element, Writer, name_of, typed
from opskit.jit.program import Block, Scalar
from opskit.kernels.errors import UNDERFLOW, error_flag
from opskit.kernels.primitives import Function, inlined, primitive
from opskit.kernels.record import Kernel, Record, private_records
from opskit.runtime import disk_cache

TURNS = 100  # a guess at how often a loop runs
LEAST_COST = 0.3  # ns for an operation


def primitive_operator(name: str, loop: str, emit: Function, signature: Any, **facts: Any) -> str:
    """Make `emit` the one kernel of an operator. Its name must tell what its code depends on."""
    if name not in private_records:
        emit.__name__ = name
        emit.__globals__[name] = primitive(lambda *operands: signature)(emit)
        private_records[name] = Record(name, {loop: Kernel(name, (loop,), emit, **facts)})
    return name


def _load(source: str) -> ModuleType:
    """The key also covers the modules that the source imports."""
    name = f"{GENERATED}.body_{disk_cache.key_of(source)}"
    if name not in sys.modules:
        module, disk_cache.SOURCES[name] = ModuleType(name), source
        exec(compile(source, "<opskit kernel>", "exec"), vars(module))
        sys.modules[name] = module
    return sys.modules[name]


def _with_plain_division(graph: Graph, node: Node, is_scalar: bool) -> Node:
    """Integers are divided through floats only for the sake of SIMD, and of unknown divisors."""
    if type(node) is not Apply or node.name not in ("floor_divide", "remainder", "divmod", "fmod"):
        return node
    is_plain = is_scalar or type(graph.nodes[node.operands[1].node]) is Constant
    is_integer = node.operands[0].dtype.kind in "iu"
    return replace(node, name=f"plain_{node.name}") if is_plain and is_integer else node


class BodySource:
    """A body's three forms: an attempt, and the fast and slow paths with their error flags."""

    def __init__(self, root: Block, operands: Sequence[Scalar], results: Sequence[Scalar]) -> None:
        self._root, self._operands, self._results, self._out = root, operands, results, Writer()
        self._numbers = {block: number for number, block in enumerate(root.walk())}
        graphs = {block: block.builder.finish() for block in self._numbers}
        self._kernels = [
            (find_kernel(node.name, node.loop), sum(x.is_loop for x in block.lineage()))
            for block, graph in graphs.items()
            for node in graph.nodes
            if type(node) is Apply
        ]
        self._host_only = next((x.host_only for x, _ in self._kernels if x.host_only), "")
        self._is_scalar = bool(self._host_only) or any(block.is_loop for block in graphs)
        self._graphs = {
            block: replace(
                graph,
                nodes=tuple(_with_plain_division(graph, x, self._is_scalar) for x in graph.nodes),
            )
            for block, graph in graphs.items()
        }
        self._names = {x: f"x{k}" for k, x in enumerate(operands)}
        for x in (x for block in graphs for x in (*block.reads, *results)):
            self._names.setdefault(x, f"t{len(self._names)}")

    def kernel(self, name: str, loop: str) -> Kernel:
        out, kernels = self._out, [kernel for kernel, _ in self._kernels]
        operands = ", ".join(self._names[x] for x in self._operands)
        results = ", ".join(self._names[x] for x in self._results)
        has_slow_path = not self._is_scalar and any(kernel.slow_path for kernel in kernels)
        with out.function(inlined, f"attempt({operands})"):
            self._body(slow_path=self._is_scalar, speculative=True)
            out.line(f"return {results}, clean & precondition")
        for path in ("fast_path", "slow_path")[: 1 + has_slow_path]:
            with out.function(inlined, f"{path}({operands}, is_needed, underflow)"):
                if self._is_scalar:
                    self._first_try(operands, results)
                self._body(slow_path=self._is_scalar or path == "slow_path", speculative=False)
                ignored = out.call(error_flag, UNDERFLOW, "not underflow")
                out.line(f"return {results}, np.uint8(errors0 & ~{ignored}), precondition")
        module, raises = _load(out.text()), 0
        for flags in (*(x.raises for x in kernels), *(x.raises for x in self._numbers)):
            raises |= flags
        has_errors = raises or any(kernel.errors for kernel in kernels)
        return Kernel(
            name,
            (loop,),
            module.fast_path,
            slow_path=getattr(module, "slow_path", None),
            attempt=module.attempt if has_errors and not self._is_scalar else None,
            errors=module.fast_path if has_errors else None,
            underflow=module.fast_path if any(kernel.underflow for kernel in kernels) else None,
            returns_flags=True,
            finite_errors=True,
            raises=raises,
            ulp=max((kernel.ulp for kernel in kernels if kernel.ulp), default=None),
            cost=sum((x.cost or LEAST_COST) * TURNS**depth for x, depth in self._kernels),
            raw_halves=True,
            is_scalar=self._is_scalar,
            host_only=self._host_only,
        )

    def _first_try(self, operands: str, results: str) -> None:
        """Code that no SIMD loop runs can afford to branch on each element's attempt."""
        out = self._out
        with out.block("if not is_needed:"):
            zeros = ", ".join(typed(x.dtype, 0) for x in self._results)
            out.line(f"return {zeros}, np.uint8(0), True")
        if self._host_only:  # whose calls may print, or draw a random number
            return
        with out.block("if not underflow:"):
            out.line(f"{results}, clean = attempt({operands})")
            with out.block("if clean:"):
                out.line(f"return {results}, np.uint8(0), True")

    def _body(self, slow_path: bool, speculative: bool) -> None:
        self._out.line("errors0, clean, precondition, at = np.uint8(0), True, True, 0")
        for x, name in list(self._names.items())[len(self._operands) :]:
            self._out.line(f"{name} = {typed(x.dtype, 0)}")
        self._block(self._root, slow_path, speculative)

    def _block(self, block: Block, slow_path: bool, speculative: bool) -> None:
        out, reads = self._out, [self._names[x] for x in block.reads]
        element = Element(replace(self._graphs[block], underflow=not speculative), out)
        element.invariants(lambda slot, kind: "")  # constants alone
        element.compute(
            lambda slot, kind: reads[slot], "", slow_path=slow_path, speculative=speculative
        )
        if speculative:
            write_finiteness_check(element)
        else:
            element.note_errors("errors")
        for x, value in block.writes.items():
            if x in self._names:
                out.line(f"{self._names[x]} = {name_of(value)}")
        if block.branch:
            test, *branches = block.branch
            for header, branch in zip((f"if {name_of(test)}:", "else:"), branches, strict=True):
                with out.block(header):
                    self._block(branch, slow_path, speculative)
        else:
            out.line(f"at = {self._numbers[block.target] if block.target else 0}")
        if block.raises:
            out.line(f"errors0, clean = np.uint8(errors0 | {block.raises}), False")
        for merge in block.merges:
            named = f"at == {self._numbers[merge]}"
            # After a failed attempt the values may be wrong, and a loop might never end.
            loop = f"while {named} and clean:" if speculative else f"while {named}:"
            with out.block(loop if merge.is_loop else f"if {named}:"):
                self._block(merge, slow_path, speculative)

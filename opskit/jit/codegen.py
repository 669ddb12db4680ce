"""Writes a typed body as source, in the subset of Python that both targets compile."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from opskit.backends.cpu.finiteness import write_finiteness_check
from opskit.internals.numba_internals import processor
from opskit.ir.graph import Apply, Constant, Graph, Node
from opskit.ir.source import Element, Writer, name_of, typed
from opskit.jit.program import Block, Region, Scalar, blocks_of
from opskit.kernels.errors import REFUSED, UNDERFLOW, error_flag
from opskit.kernels.primitives import Function, inlined, make_complex, primitive
from opskit.kernels.record import INTEGERS, Kernel, Record, private_records

# An attempt only says whether it is `clean`. The two paths compute the error flags.
Form = Literal["attempt", "fast_path", "slow_path"]
END = -1  # what a jump names once the body has ended


def primitive_operator(name: str, loop: str, emit: Function, signature: Any, **facts: Any) -> None:
    """Make `emit` the one kernel of an operator. Its name must tell what its code depends on."""
    if name not in private_records:
        emit.__name__ = name
        emit.__globals__[name] = primitive(lambda *operands: signature)(emit)
        record = Record(name, {loop: Kernel(name, (loop,), emit, **facts)})
        private_records[name] = vars(emit)["record"] = record


def divides_in_simd() -> bool:
    """Whether any int64 is divided quickly, which takes vector conversions to and from floats."""
    return "+avx512dq" in processor().features


def _division_for(form: Form, graph: Graph, node: Node) -> Node:
    """Of the integer kernels with the same results, the one that suits."""
    if type(node) is not Apply or node.name not in ("floor_divide", "remainder", "divmod", "fmod"):
        return node
    is_wide, by_constant = (
        node.loop[0] in "qQ",
        type(graph.nodes[node.operands[1].node]) is Constant,
    )
    if form != "slow_path" and is_wide and divides_in_simd():
        return replace(node, name=f"{node.name}_by_scalar")  # which has no slow path
    if node.loop[0] in INTEGERS and (form == "slow_path" or (is_wide and by_constant)):
        return replace(node, name=f"plain_{node.name}")
    return node


class BodyWriter:
    """A jump sets `at` to the number of a block. LLVM turns most of them back into jumps."""

    def __init__(
        self, region: Region, operands: Sequence[Scalar], results: Sequence[Scalar]
    ) -> None:
        self.region, self.operands, self.results, self.out = region, operands, results, Writer()
        self._skipped: Collection[Block] = ()
        self.numbers = {block: number for number, (block, _) in enumerate(blocks_of(region))}
        used = (*operands, *(x for block in self.numbers for x in block.reads), *results)
        self.names = {x: f"t{k}" for k, x in enumerate(dict.fromkeys(used))}

    def parts(self, x: Scalar) -> dict[str, np.dtype]:
        """Its variables. A complex number has two, since LLVM vectorises no phi of a struct."""
        if x.dtype.kind != "c":
            return {self.names[x]: x.dtype}
        return {f"{self.names[x]}_{part}": np.finfo(x.dtype).dtype for part in ("real", "imag")}

    def read(self, x: Scalar) -> str:
        parts = self.parts(x)
        return self.out.call(make_complex, *parts) if len(parts) > 1 else self.names[x]

    def write(self, x: Scalar, value: str) -> None:
        for name in self.parts(x):
            self.out.line(f"{name} = {value}{name.removeprefix(self.names[x]).replace('_', '.')}")

    def clear(self, x: Scalar) -> None:
        for name, dtype in self.parts(x).items():
            self.out.line(f"{name} = {typed(dtype, 0)}")

    def function(self, form: Form, skipped: Collection[Block] = ()) -> None:
        """As `Kernel.attempt`, or as `Kernel.returns_flags` says. It fails in a `skipped` block."""
        out, is_attempt, self._skipped = self.out, form == "attempt", skipped
        given = {x: f"x{k}" for k, x in enumerate(self.operands)}
        parameters = ", ".join(given.values()) + ", is_needed, underflow" * (not is_attempt)
        with out.function(inlined, f"{'cheap_' if skipped else ''}{form}({parameters})"):
            out.line("errors0, clean, precondition = np.uint8(0), True, True")
            out.line("at = 0" if is_attempt else f"at = 0 if is_needed else {END}")
            for x in self.names:
                self.write(x, given[x]) if x in given else self.clear(x)
            self.statements(self.region, form)
            results = ", ".join(map(self.read, self.results))
            if is_attempt:
                out.line(f"return {results}, clean & precondition")
            else:
                flags = f"np.uint8(errors0 & ~{out.call(error_flag, UNDERFLOW, 'not underflow')})"
                out.line(f"return {results}, {flags}, precondition")

    def statements(self, region: Region, form: Form) -> None:
        out = self.out
        for item in region:
            with out.block(f"if at == {(first := self.header_of([item]))}:"):
                if isinstance(item, Block):
                    self._block(item, form)
                    continue
                with out.block("while True:"):
                    self._block(next(blocks_of(item))[0], form)
                    self.statements(item[1:], form)
                    # A failed attempt may have wrong values, on which the loop would never end.
                    failed = (
                        "not clean & precondition" if form == "attempt" else f"errors0 & {REFUSED}"
                    )
                    with out.block(f"if at != {first} or {failed}:"):
                        out.line("break")

    def header_of(self, loop: Region) -> int:
        return self.numbers[next(blocks_of(loop))[0]]

    def _block(self, block: Block, form: Form) -> None:
        out, reads, is_attempt = self.out, list(map(self.read, block.reads)), form == "attempt"
        if block in self._skipped:
            return out.line(f"clean, at = False, {END}")
        graph = block.builder.finish(underflow=not is_attempt)
        element = Element(
            replace(graph, nodes=tuple(_division_for(form, graph, x) for x in graph.nodes)), out
        )
        element.invariants(lambda slot, kind: "")  # constants alone
        element.compute(
            lambda slot, kind: reads[slot],
            "",
            slow_path=form == "slow_path",
            speculative=is_attempt,
        )
        if is_attempt:
            write_finiteness_check(element)
        else:
            element.note_errors("errors")
        for x, value in block.writes.items():
            if x in self.names:
                self.write(x, name_of(value))
        for condition, flag in block.raises:
            raised = out.call(error_flag, flag, name_of(condition))
            out.line(
                f"clean &= {raised} == 0"
                if is_attempt
                else f"errors0 = np.uint8(errors0 | {raised})"
            )
        if not block.branch:
            return out.line(f"at = {self.numbers[block.target] if block.target else END}")
        test, *branches = block.branch
        for header, branch in zip((f"if {name_of(test)}:", "else:"), branches, strict=True):
            with out.block(header):
                self._block(branch, form)

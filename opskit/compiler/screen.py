"""A cheap test that an element has no fault, so that most tiles skip the fault rules.

The rules of a division cost five times the division itself. But a float operator can fault only
where a result is not finite, and most sums and products pass such an operand on.
"""

from opskit.compiler.graph import Apply, Value
from opskit.compiler.source import Element, name_of
from opskit.kernels.faults import fresh_nan
from opskit.kernels.primitives import isfinite

# How many leading operands make the result non-finite if they are.
_PASSED_ON = {"add": 2, "subtract": 2, "multiply": 2}
_PASSED_ON |= dict.fromkeys(["divide", "negative", "absolute", "square", "sqrt"], 1)


def _shows_its_faults(element: Element, number: int) -> bool:
    floats = all(dtype.char in "fdFD" for dtype in element.graph.dtypes[number])
    return floats and not element.kernels[number].finite_faults


def screening_pays(element: Element) -> bool:
    rules = [element.kernels[n].faults for n in element.faulting if _shows_its_faults(element, n)]
    underflows = element.graph.underflow and any(k.underflow for k in element.kernels.values())
    return rules not in ([], [fresh_nan]) and not underflows


def write_screen(element: Element) -> None:
    """Turn `clean` false if the element may have a fault."""
    graph, out = element.graph, element.out
    covered: set[Value] = set()  # values whose not being finite shows in a later test
    for number, node in reversed(list(enumerate(graph.nodes))):
        if not isinstance(node, Apply):
            continue
        results = [Value(number, part, dtype) for part, dtype in enumerate(graph.dtypes[number])]
        if number in element.faulting and _shows_its_faults(element, number):
            for value in (value for value in results if value not in covered):
                for part in (".real", ".imag") if value.dtype.kind == "c" else ("",):
                    out.line(f"clean &= {out.call(isfinite, name_of(value) + part)}")
            covered.update(results)
        elif number in element.faulting:
            operands = map(name_of, (*node.operands, *results))
            out.line(f"clean &= {out.call(element.kernels[number].faults, *operands)} == 0")
        if results[0] in covered and set(node.loop) <= set("fd->"):
            covered.update(node.operands[: _PASSED_ON.get(node.name, 0)])

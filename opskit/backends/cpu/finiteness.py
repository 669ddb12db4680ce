"""A cheap test for floating-point exceptions, by which most tiles skip the kernels' error rules.

The rules of a division cost five times the division itself. But a float operator can raise one only
where a result is not finite, and most sums and products pass such an operand on.
"""

from collections.abc import Iterable

from opskit.ir.graph import Apply, Graph, Value
from opskit.ir.source import Element, Writer, name_of
from opskit.kernels.errors import fresh_nan
from opskit.kernels.float16 import is_finite_half
from opskit.kernels.primitives import Number, fabs, inlined, isfinite, isnan, smallest_normal

# How many leading operands make the result non-finite if they are.
_PASSED_ON = {"add": 2, "subtract": 2, "multiply": 2}
_PASSED_ON |= dict.fromkeys(["divide", "negative", "absolute", "square", "sqrt"], 1)


def _shows_its_errors(element: Element, number: int) -> bool:
    floats = all(dtype.char in "fdFD" for dtype in element.graph.dtypes[number])
    return floats and not element.kernels[number].finite_errors


def _watches_underflow(element: Element) -> bool:
    return element.graph.underflow and any(k.underflow for k in element.kernels.values())


def _lone_real_step(element: Element) -> int | None:
    """The node that can flag an error, if it is the only one and has real floats on both sides."""
    if len(element.checked) != 1:
        return None
    ((number, node),) = element.checked.items()
    is_real = set(node.loop) <= set("fd->") and _shows_its_errors(element, number)
    return number if is_real else None


def can_be_attempted(graph: Graph) -> bool:
    """Whether a kernel can do with this test alone, and be run again if that fails."""
    element = Element(graph, Writer())
    return not (any(x.host_only for x in element.kernels.values()) or _watches_underflow(element))


def finiteness_check_pays(element: Element) -> bool:
    rules = [element.kernels[n].errors for n in element.checked if _shows_its_errors(element, n)]
    if _watches_underflow(element):
        return _lone_real_step(element) is not None
    return rules not in ([], [fresh_nan]) or any(
        element.kernels[n].attempt for n in element.checked
    )


@inlined
def is_ordinary(x: Number) -> bool:
    return isfinite(x) & (fabs(x) > smallest_normal(x))


def _check_lone_step(element: Element, number: int) -> None:
    """A sharper test, which data full of NaN or zeros passes: neither is an error in a product."""
    out, node, underflow = element.out, element.checked[number], _watches_underflow(element)
    operands = list(map(name_of, node.operands))
    if len(operands) == 1 and not underflow:  # its own rule is as cheap
        rule = out.call(element.kernels[number].errors, *operands, *element.results(number))
        out.line(f"clean &= {rule} == 0")
        return
    excuses = [out.call(isnan, x) for x in operands]
    for result in element.results(number):
        tests = [out.call(is_ordinary if underflow else isfinite, result), *excuses]
        if underflow and node.name in ("multiply", "divide", "square"):
            factors = " | ".join(f"({x} == 0)" for x in operands)
            tests.append(f"({result} == 0) & ({factors})")
        out.line(f"clean &= {' | '.join(tests)}")


def write_finiteness_check(element: Element, tested_later: Iterable[Value] = ()) -> None:
    """Turn `clean` false if the element may flag an error."""
    graph, out, lone = element.graph, element.out, _lone_real_step(element)
    covered = set(tested_later)  # values whose not being finite shows in a later test
    for number, node in reversed(list(enumerate(graph.nodes))):
        if not isinstance(node, Apply) or element.kernels[number].attempt:  # it checks itself
            continue
        results = [Value(number, part, dtype) for part, dtype in enumerate(graph.dtypes[number])]
        if number == lone and results[0] not in covered:
            _check_lone_step(element, number)
        elif number in element.checked and _shows_its_errors(element, number):
            for value in (value for value in results if value not in covered):
                for part in (".real", ".imag") if value.dtype.kind == "c" else ("",):
                    out.line(f"clean &= {out.call(isfinite, name_of(value) + part)}")
            covered.update(results)
        elif number in element.checked and node.name == "narrow":
            out.line(f"clean &= {out.call(is_finite_half, name_of(results[0]))}")
            covered.add(node.operands[0])
        elif number in element.checked:
            out.line(f"clean &= {element.flags(number)[0]} == 0")
        if results[0] in covered and (set(node.loop) <= set("fd->") or node.name == "add"):
            covered.update(node.operands[: _PASSED_ON.get(node.name, 0)])

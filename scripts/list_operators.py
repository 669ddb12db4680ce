"""Writes docs/operators.md from the kernels' records: `python -m scripts.list_operators`."""

from pathlib import Path

import numpy as np

import opskit
from opskit.frontend.operators import Operator
from opskit.kernels.record import COMPLEXES, FLOATS, INTEGERS, TIMES, catalogue

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
KINDS = {"bool": "?", "integers": INTEGERS, "floats": FLOATS, "complex": COMPLEXES, "times": TIMES}
INTRODUCTION = """\
# Operators and dtypes

`python -m scripts.list_operators` writes this page from the kernels' records. Each cell is about
the loops whose first operand is of that kind, on the CPU and the GPU alike:

- **exact**: a kernel with NumPy's bits.
- **a number**: a kernel with that bound in ULP. See [accuracy](accuracy.md).
- **NumPy**: it falls back to NumPy, on the host.
- **empty**: there is no such loop. NumPy's promotion casts to another, as integers go to float64
  in `sin`.

Object, string, long double and user dtypes always go to NumPy. `where`, `clip`, `round` and
`astype` are described with the [exact operators](exact.md).

"""


def cell(operator: Operator, codes: str) -> str:
    kernels = [k for loop, k in catalogue()[operator.__name__].kernels.items() if loop[0] in codes]
    if not kernels:
        return "NumPy" * any(loop[0] in codes for loop in operator.types)
    bounds = [kernel.ulp for kernel in kernels if kernel.ulp]
    return f"{max(bounds):g}" if bounds else "exact"


def page() -> str:
    names: dict[Operator, list[str]] = {}
    for prefix, module in (("", opskit), ("special.", opskit.special)):
        for name in sorted(module.__all__, key=lambda name: not hasattr(np, name)):
            if isinstance(operator := getattr(module, name), Operator):
                names.setdefault(operator, []).append(f"`{prefix}{name}`")
    rows = [["Operator", *KINDS], ["---"] * (1 + len(KINDS))]
    for operator in sorted(names, key=lambda each: (each.__module__, each.__name__)):
        own_first = sorted(names[operator], key=lambda name: name != f"`{operator.__name__}`")
        rows.append([", ".join(own_first), *(cell(operator, codes) for codes in KINDS.values())])
    return INTRODUCTION + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

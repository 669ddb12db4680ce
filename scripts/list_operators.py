"""Writes the table that ends docs/operators.md: `python -m scripts.list_operators`."""

from pathlib import Path

import numpy as np
import scipy.special

import opskit
from opskit.frontend.operators import Operator
from opskit.kernels.record import COMPLEXES, FLOATS, INTEGERS, TIMES, catalogue

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
KINDS = {"bool": "?", "integers": INTEGERS, "floats": FLOATS, "complex": COMPLEXES, "times": TIMES}


def cell(operator: Operator, codes: str) -> str:
    record = catalogue()[operator.__name__]
    kernels = [kernel for loop, kernel in record.kernels.items() if loop[0] in codes]
    if not kernels:
        library, module = ("SciPy", scipy.special) if record.special else ("NumPy", np)
        return library * any(loop[0] in codes for loop in getattr(module, record.name).types)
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
    prose = PAGE.read_text("utf-8").partition("| Operator | bool |")[0]
    return prose + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

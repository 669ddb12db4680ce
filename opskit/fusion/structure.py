"""A tape without its arrays, which is all that its kernels depend on.

A structure has an entry for each value: the `Form` of an array or scalar that is read, a step as
`(step, checks, *positions of its operands)`, or None for the second result of a step.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from opskit.fusion.forms import Form

Structure = tuple[Any, ...]
ErrorFlags = dict[tuple[int, int], int]  # bits, by a step's position and the number within the step

SILENT, ERRORS, UNDERFLOW = range(3)  # which floating-point errors a step is checked for


class Request(NamedTuple):
    """A reduction, as `ReductionPlan` takes it."""

    name: str
    axes: tuple[int, ...]
    dtype: np.dtype
    keepdims: bool
    dtype_class: type  # tells long from long long, which are equal
    checks_underflow: bool = False


def step_of(structure: Structure, position: int) -> int:
    return position - (structure[position] is None)


def form_at(structure: Structure, position: int) -> Form:
    owner = step_of(structure, position)
    entry = structure[owner]
    return entry if type(entry) is Form else entry[0].results[position - owner]


def needed_for(structure: Structure, roots: Iterable[int], known: set[int]) -> list[int]:
    """The positions that a kernel for `roots` reads or computes, in order."""
    needed, unvisited = set(), list(roots)
    while unvisited:
        position = unvisited.pop()
        position = position if position in known else step_of(structure, position)
        if position not in needed:
            needed.add(position)
            if position not in known and type(entry := structure[position]) is tuple:
                unvisited += [entry[2 + slot] for slot in entry[0].fragment.reads]
    return sorted(needed)


def unreported(structure: Structure, covered: set[int]) -> dict[tuple[int, ...], list[int]]:
    """By shape, the steps to compute for their error flags alone. Adds them to `covered`."""
    roots = defaultdict(list)
    for position in reversed(range(len(structure))):
        entry = structure[position]
        if type(entry) is tuple and entry[1] and position not in covered:
            roots[entry[0].shape].append(position)
            covered.update(needed_for(structure, [position], covered))
    return roots

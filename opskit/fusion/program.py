"""Turns a tape's structure into kernels: one for each shape that has something to deliver."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opskit.compiler.builder import Builder
from opskit.compiler.graph import UNWATCHED, Graph, Value
from opskit.frontend.operands import DeviceArray
from opskit.frontend.options import Options
from opskit.frontend.plan import Plan
from opskit.fusion.forms import Form
from opskit.fusion.steps import Step
from opskit.fusion.tape import UNDERFLOW, Faults, Structure


def _owner(structure: Structure, position: int) -> int:
    return position - (structure[position] is None)


def form_at(structure: Structure, position: int) -> Form:
    owner = _owner(structure, position)
    entry = structure[owner]
    return entry if type(entry) is Form else entry[0].results[position - owner]


def needed_for(structure: Structure, roots: Iterable[int], known: set[int]) -> list[int]:
    """The positions that a kernel for `roots` reads or computes, in order."""
    needed, unvisited = set(), list(roots)
    while unvisited:
        position = unvisited.pop()
        position = position if position in known else _owner(structure, position)
        if position not in needed:
            needed.add(position)
            if position not in known and type(entry := structure[position]) is tuple:
                unvisited += [entry[2 + slot] for slot in entry[0].fragment.reads]
    return sorted(needed)


class Assembly:
    """Splices the steps that `roots` need into one builder. `known` values are in memory."""

    def __init__(self, structure: Structure, roots: Iterable[int], known: set[int]) -> None:
        self.builder = Builder()
        self.values: dict[int, Value] = {}
        self.inputs: list[int] = []  # the position that each slot reads
        self.steps: list[int] = []
        self.fault_bytes: list[tuple[int, int]] = []
        self.cost, self.underflow = 0.0, False
        for position in needed_for(structure, roots, known):
            if position in known or type(structure[position]) is Form:
                self._read(position, form_at(structure, position))
            else:
                self._compute(position, *structure[position])

    def _read(self, position: int, source: Form) -> None:
        read = self.builder.scalar if source.is_scalar else self.builder.load
        self.values[position] = read(len(self.inputs), source.dtype)
        self.inputs.append(position)

    def _compute(self, position: int, step: Step, watch: int, *operands: int) -> None:
        fragment = step.fragment
        self.builder.step = len(self.fault_bytes) if watch else UNWATCHED
        if watch:
            self.fault_bytes += [(position, number) for number in range(len(fragment.names))]
        values = {slot: self.values[operands[slot]] for slot in fragment.reads}
        self.values.update(enumerate(self.builder.splice(fragment.graph, values), position))
        self.steps.append(position)
        self.cost += fragment.cost
        self.underflow |= watch == UNDERFLOW

    def collect(self, found: bytes, faults: Faults) -> None:
        for place, bits in zip(self.fault_bytes, found, strict=False):
            if bits:
                faults[place] = faults.get(place, 0) | bits


class Kernel:
    """One pass over memory."""

    def __init__(
        self,
        structure: Structure,
        assembly: Assembly,
        outputs: Mapping[int, bool],
        options: Options,
    ) -> None:
        """`outputs` tells of each position whether it goes to an array that exists."""
        self.assembly, self._options = assembly, options
        self.names = [structure[position][0].fragment.name for position in assembly.steps]
        self._outputs = list(outputs)
        for slot, position in enumerate(outputs, len(assembly.inputs)):
            assembly.builder.store(slot, assembly.values[position])
        self.graph: Graph = assembly.builder.finish(assembly.underflow)
        self._slots = assembly.inputs + self._outputs
        fresh = {at: form_at(structure, at) for at, exists in outputs.items() if not exists}
        shape = np.broadcast_shapes(*(form_at(structure, at).shape for at in assembly.inputs))
        self._order = _common_order(fresh.values(), shape)
        # A plan allocates where it can: it then knows that the pages are new.
        self._allocated = list(fresh.items()) if self._order == "K" else []
        self.plan: Plan | None = None

    def run(self, arrays: list[Any], faults: Faults) -> None:
        """`arrays` holds the memory at each position, and receives that of fresh results."""
        for position, result in self._allocated:
            arrays[position] = _allocate(result, arrays)
        operands = [arrays[position] for position in self._slots]
        if self.plan is None:
            cost = self.assembly.cost
            self.plan = Plan(self.graph, operands, self._options, cost, self._order)
        found = self.plan.run(operands)
        for slot, position in enumerate(self._outputs, len(self.assembly.inputs)):
            arrays[position] = operands[slot]
        if found:
            self.assembly.collect(found, faults)


def _allocate(result: Form, arrays: list[Any]) -> Any:
    if result.on_device:
        lead = next(array for array in arrays if type(array) is DeviceArray)
        return lead.empty(result.shape, result.dtype, result.strides)
    return np.ndarray(result.shape, result.dtype, None, 0, result.strides)


def _common_order(results: Iterable[Form], shape: tuple[int, ...]) -> str:
    """The order in which a plan would allocate all of `results` as they are to be, or "K"."""
    for order in "CF":
        if results and all(x.shape == shape and x.is_dense(order) for x in results):
            return order
    return "K"


def unreported(structure: Structure, covered: set[int]) -> dict[tuple[int, ...], list[int]]:
    """By shape, the steps to compute so that no fault is missed. Adds them to `covered`."""
    roots = defaultdict(list)
    for position in reversed(range(len(structure))):
        entry = structure[position]
        if type(entry) is tuple and entry[1] and position not in covered:
            roots[entry[0].shape].append(position)
            covered.update(needed_for(structure, [position], covered))
    return roots


@lru_cache(1024)
def kernels_for(
    structure: Structure, kept: tuple[int, ...], stored: tuple[int, ...], options: Options
) -> Sequence[Kernel]:
    """Kernels that put the `kept` values in fresh arrays and the `stored` in given ones.

    Small shapes come first, so that larger ones read their results. Stores are all of one shape,
    which comes last, so that they overwrite nothing that is still to be read.
    """
    roots = unreported(structure, set(needed_for(structure, kept + stored, set())))
    for position in kept + stored:
        roots[form_at(structure, position).shape].append(position)
    last = form_at(structure, stored[0]).shape if stored else None
    kernels, known = [], set[int]()
    for shape in sorted(roots, key=lambda shape: (shape == last, np.prod(shape), len(shape))):
        outputs = {at: at in stored for at in sorted(roots[shape]) if at in kept + stored}
        kernels.append(
            Kernel(structure, Assembly(structure, roots[shape], known), outputs, options)
        )
        known |= {at for at in outputs if len(structure[_owner(structure, at)][0].results) == 1}
    return kernels

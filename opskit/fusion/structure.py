"""A tape without its arrays, which is all that its kernels depend on.

A structure has an entry for each value: the `Form` of an array or scalar that is read, a node as
`(node, checks, *positions of its operands)`, or None for the second result of a step. A node is
an elementwise `Step`, or one of those below. Like forms, nodes are shared and hash by identity.
"""

from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opskit.frontend.policy import reduction_cost
from opskit.fusion.forms import REMEMBERED, Form, form
from opskit.ir import views
from opskit.runtime.layouts import axis_order, dense_strides

Structure = tuple[Any, ...]
ErrorFlags = dict[tuple[int, int], int]  # bits, by a step's position and the number within the step

SILENT, ERRORS, UNDERFLOW = range(3)  # which floating-point errors a step is checked for


class Node:
    """`outline` is what it does, whatever the shapes. `work` is what NumPy takes for it, in ns."""

    scalars: Mapping[int, Form] = {}  # what each scalar operand is converted to
    names: tuple[str, ...] = ()  # under which its floating-point errors are reported
    errors = underflows = divides_integers = may_refuse = takes_any_positive = False

    def __init__(self, outline: Hashable, results: tuple[Form, ...], size: int, cost: float):
        self.outline, self.results, self.size, self.cost = outline, results, size, cost
        self.shape, self.work = results[0].shape, size * cost
        self.nbytes = results[0].size * results[0].dtype.itemsize


class View(Node):
    """Of a computed value, its one operand. `index` is None if no affine map describes it."""

    def __init__(self, base: Form, offset: int, result: Form, writeable: bool) -> None:
        super().__init__(View, (result,), result.size, 0)
        self.offset, self.writeable = offset, writeable
        self.index = views.of_view(base.shape, base.strides, offset, result.shape, result.strides)
        axes = sorted((abs(s), n) for n, s in zip(result.shape, result.strides, strict=True) if s)
        reached = base.dtype.itemsize
        for stride, extent in axes:
            reached *= extent if stride == reached else 1
        self.covers = reached == base.size * base.dtype.itemsize  # it has every element


class Update(Node):
    """Its first operand, a computed value, with the second in place of a region."""

    def __init__(self, base: Form, region: View) -> None:
        super().__init__(Update, (base,), region.size, 0)
        self.region = region


class Reduce(Node):
    """Its operands are the terms, the initial value and perhaps a mask."""

    names = ("reduce",)

    def __init__(
        self, name: str, axes: tuple[int, ...], dtype: np.dtype, keepdims: bool, *operands: Form
    ) -> None:
        terms, is_masked = operands[0], len(operands) > 1
        self.name, self.axes, self.terms = name, axes, terms
        self.order = tuple(axis_order([x.model for x in operands]))
        self.kept = [axis for axis in range(terms.ndim) if keepdims or axis not in axes]
        shape = tuple(1 if axis in axes else terms.shape[axis] for axis in self.kept)
        inward = [self.kept.index(axis) for axis in self.order if axis in self.kept]
        result = form(dtype, shape, dense_strides(shape, inward, dtype.itemsize), terms.on_device)
        cost = reduction_cost(name, terms.dtype, dtype, is_masked)
        super().__init__((name, axes, dtype, is_masked), (result,), terms.size, cost)
        self.scalars = {1: form(dtype, (), (), False)}
        self.errors = self.underflows = bool({terms.dtype.kind, dtype.kind} & set("fc"))


class HostStep(Node):
    """Arithmetic on the scalars that reductions give. NumPy does it, once the kernels have run."""

    def __init__(self, result: Form) -> None:
        super().__init__(HostStep, (result,), 1, 0)


view_node, update_node, host_node = map(lru_cache(REMEMBERED), (View, Update, HostStep))


class Store(NamedTuple):
    """A value that goes into an array that exists, by their positions.

    `overlaps` has the position of each other array that shares its memory, and that one's offset.
    """

    value: int
    target: int
    overlaps: tuple[tuple[int, int], ...] = ()


class Goal(NamedTuple):
    """What a tape is to deliver. No kernel has steps from both sides of a position in `cuts`."""

    kept: tuple[int, ...]
    stores: tuple[Store, ...]
    cuts: tuple[int, ...]
    checks_all: bool = True  # even the steps that nothing needs


def step_of(structure: Structure, position: int) -> int:
    return position - (structure[position] is None)


def form_at(structure: Structure, position: int) -> Form:
    owner = step_of(structure, position)
    entry = structure[owner]
    return entry if type(entry) is Form else entry[0].results[position - owner]

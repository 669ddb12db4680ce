"""Lays the reduction of a graph over arrays, with no array of the terms in between."""

import math
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from opskit.ir.builder import Builder
from opskit.ir.graph import Graph, Value
from opskit.ir.reduction import Extents, Part, arrange, neutral, reduction_of
from opskit.kernels.record import record_of
from opskit.runtime.descriptor import Descriptor, may_overlap_itself
from opskit.runtime.elementwise import Description, Operands, Plan
from opskit.runtime.layouts import (
    Shape,
    axis_order,
    broadcast_shape,
    dense_strides,
    layout_of,
    layout_view,
)
from opskit.runtime.options import Options


def neutral_value(name: str, dtype: np.dtype) -> np.ndarray:
    """As `initial`, this changes nothing."""
    return Part(dtype, neutral(name, dtype)).as_array()


def identity_of(name: str, dtype: np.dtype, has_terms: bool = True) -> np.ndarray | None:
    record = record_of(name)
    identity = record.identity if record.variant else getattr(np, name).identity
    if identity is None:
        return neutral_value(name, dtype) if has_terms else None
    return np.array(identity).astype(dtype)


def _among(kept: list[int], axes: list[int]) -> list[int]:
    """Those of `axes` that the result has, as it numbers them."""
    return [kept.index(axis) for axis in axes if axis in kept]


def _strides(terms: np.ndarray, extents: Extents) -> Shape | None:
    """One for each extent, if that is all it takes to read the terms."""
    try:
        return terms.reshape(extents[:3], copy=False).strides if terms.dtype.isnative else None
    except ValueError:
        return None


class ReductionPlan:
    """How `name`.reduce runs over what a graph computes, for any operands laid out like these.

    `graph` is any elementwise graph with one store. The value that it stores is a term, already
    cast to the reduction's dtype, and the slot is the result's: None in `operands` to have it
    allocated, or else an array of the result's shape, of any dtype. The other operands are as for a
    `Plan`, on the host or the device, and `axes`, which are distinct and not negative, refer to
    their broadcast shape. Where `mask`, a bool value of the graph, is false, a term is left out.
    `order` lists the axes from the outermost in memory, if the terms are not to lie as a ufunc
    would lay them out.

    So `(a * b).sum(axis=1)` is the graph that would store `a * b`, with "add" and `(1,)`; `any` is
    "logical_or" after a cast to bool; and a mean divides the result afterwards.

    `run` returns error flags for each of the graph's steps and then for the reduction, which
    NumPy reports under the name "reduce". Making a plan writes nothing and compiles nothing.
    """

    _copying: type[Plan]

    def __init__(
        self,
        graph: Graph,
        name: str,
        operands: Operands,
        axes: Shape,
        options: Options,
        cost: float,
        *,
        keepdims: bool = False,
        mask: Value | None = None,
        order: list[int] | None = None,
    ) -> None:
        ((self._slot, term),), self.options, self.cost = graph.stores, options, cost
        self._arguments: dict[str, Any] = {"graph": graph, "name": name, "axes": axes}
        self._arguments |= {"options": options, "cost": cost, "keepdims": keepdims, "mask": mask}
        out, loads = operands[self._slot], {slot: operands[slot] for slot in graph.loads}
        shape = broadcast_shape(*(view.shape for view in loads.values()))
        self._order = order = order or (axis_order(list(loads.values())) if shape else [])
        kept = [axis for axis in range(len(shape)) if keepdims or axis not in axes]
        result = tuple(1 if axis in axes else shape[axis] for axis in kept)
        if out is None:
            strides = dense_strides(result, _among(kept, order), term.dtype.itemsize)
            out = layout_view(term.dtype.itemsize, result, term.dtype.str, strides, False)
            out = out.view(term.dtype)  # its string would not tell long long from long
        elif out.shape != result or not out.flags.writeable:
            raise ValueError(f"the output must be writable and have the shape {result}")
        self._layout, self._tangled = (result, out.dtype, out.strides), may_overlap_itself(out)
        self._identity = identity_of(name, term.dtype, all(shape[axis] for axis in axes))
        self.name, self.size = name, math.prod(shape)
        self.reduction = reduction_of(graph, name, mask, out.dtype, len(operands))
        if self.size:
            walk, self.extents = arrange(shape, order, axes, self.reduction.row)
            views = {slot: np.broadcast_to(x, shape).transpose(walk) for slot, x in loads.items()}
            along = [at for at, axis in enumerate(walk) if axis in axes and shape[axis] > 1]
            # The slots that have one value for all the terms of a result, as a mean has.
            self.steady = frozenset(
                s for s, x in views.items() if not any(x.strides[at] for at in along)
            )
            terms = next(iter(views.values()))
            self._strides = _strides(terms, self.extents) if self.reduction.merge_elements else None
            views[self._slot] = out.transpose(_among(kept, walk))
            complete = [out if x is None else x for x in operands] + [np.empty((), term.dtype)]
            self.descriptor = Descriptor(self.reduction.finish, complete, views)

    def describe(self) -> Description:
        raise NotImplementedError

    def run(self, operands: Operands, initial: np.ndarray | None = None) -> bytes:
        """Put the result into `operands`; return each step's error flags, if there are any.

        `initial` is a 0-d array of the terms' dtype. By default it is the operator's identity.
        """
        initial, out = self._identity if initial is None else initial, operands[self._slot]
        if initial is None:
            raise ValueError(
                f"zero-size array to reduction operation {self.name} which has no identity"
            )
        if out is None:
            operands[self._slot] = self._allocate(operands, *self._layout)
        elif self.size and (self._tangled or self._overlaps(operands)):
            apart = list(operands)
            apart[self._slot] = self._allocate(operands, out.shape, out.dtype)
            errors = self._remade(type(self), apart).run(apart, initial)
            self._copy(apart[self._slot], out)
            return errors
        if not self.size:
            return self._copy(initial, operands[self._slot])
        found = [errors for errors in self._reduce([*operands, initial]) if errors]
        return bytes(reduce(or_, bits) for bits in zip(*found, strict=True)) if found else b""

    def _remade(self, kind: "type[ReductionPlan]", operands: Operands) -> "ReductionPlan":
        """The same reduction, in the same order, for operands that lie elsewhere."""
        return kind(operands=operands, order=self._order, **self._arguments)

    def _allocate(
        self, operands: Operands, shape: Shape, dtype: np.dtype, strides: Any = None
    ) -> Any:
        return np.ndarray(shape, dtype, None, 0, strides)

    def _reduce(self, operands: Operands) -> list[bytes]:
        """The error flags of each pass. The last operand is the initial value."""
        raise NotImplementedError

    def _overlaps(self, operands: Operands) -> bool:
        views = list(map(layout_of, operands))
        out = views.pop(self._slot)
        return any(np.may_share_memory(out, view) for view in views)

    def _copy(self, source: Any, out: Any) -> bytes:
        builder, pair = Builder(), [source, out]
        builder.step = self.reduction.steps - 1
        builder.store(1, builder.cast(builder.load(0, source.dtype), out.dtype))
        return self._copying(builder.finish(), pair, self.options, 0).run(pair)

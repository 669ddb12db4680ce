"""Joins the stages of reductions that share a loop, and finds that loop's extents."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opskit.ir.accumulators import Part, neutral
from opskit.ir.builder import Builder
from opskit.ir.graph import Graph, Value
from opskit.ir.reduction import Folded, Reduction, extents_of, fixed_lanes, reduction_of, walk_of
from opskit.kernels.record import record_of
from opskit.runtime.layouts import Shape
from opskit.runtime.stages import Access, Buffer, Stage

MAX_JOINED = 4  # reductions in one loop, whose accumulators should all stay in registers


def neutral_value(name: str, dtype: np.dtype) -> np.ndarray:
    """As `initial`, this changes nothing."""
    return Part(dtype, neutral(name, dtype)).as_array()


def identity_of(name: str, dtype: np.dtype, has_terms: bool = True) -> np.ndarray | None:
    record = record_of(name)
    identity = record.identity if record.variant else getattr(np, name).identity
    if identity is None:
        return neutral_value(name, dtype) if has_terms else None
    return np.array(identity).astype(dtype)


def without_terms(stage: Stage, buffers: Mapping[int, Buffer]) -> Stage:
    """The stage that fills the result of an empty reduction with the initial value."""
    ((out, term),), builder = stage.graph.stores, Builder()
    builder.step, result = stage.graph.steps, stage.accesses[out]
    builder.store(1, builder.cast(builder.scalar(0, term.dtype), buffers[result.buffer].dtype))
    return Stage(builder.finish(), stage.shape_of(out), stage.walk, (stage.accesses[-1], result), 0)


def can_share_a_loop(stages: Sequence[Stage]) -> bool:
    """Whether these reductions take their terms in one order."""
    orders, lanes = set(), set()
    for stage in stages:
        assert stage.fold
        name, axes, _, order = stage.fold
        orders.add((stage.shape, frozenset(axes), walk_of(stage.shape, order, axes, name)))
        lanes.add(_fixed_lanes(name, stage.graph.stores[0][1].dtype))
    return len(stages) <= MAX_JOINED and len(orders) == 1 and len(lanes - {None}) <= 1


_fixed_lanes = lru_cache(256)(fixed_lanes)


class _Source(NamedTuple):
    """What a stage gives to the joined graph."""

    graph: Graph
    name: str
    mask: Value | None
    result: np.dtype
    slots: tuple[int, ...]  # what each of its own becomes


@lru_cache(1024)
def _joined(*sources: _Source) -> tuple[Reduction, Reduction]:
    """The exact reduction and the speculative one. Steps are numbered on from stage to stage."""
    builder, folds = Builder(), []
    for graph, name, mask, result, slots in sources:
        ((out, term),) = graph.stores
        inputs = {x: builder.load(slots[x], dtype) for x, dtype in graph.loads.items()}
        inputs |= {x: builder.scalar(slots[x], dtype) for x, dtype in graph.scalars.items()}
        both = replace(graph, stores=((out, term), (-1, mask or term)))
        term, own_mask = builder.splice(both, inputs, dict(enumerate(slots)))
        builder.store(slots[out], term)
        builder.step += graph.steps
        folds.append(Folded(name, own_mask if mask else None, slots[-1], result, builder.step))
        builder.step += 1
    graph = builder.finish(any(source.graph.underflow for source in sources))
    return reduction_of(graph, folds, False), reduction_of(graph, folds, True)


class Folding:
    """The loop of some reductions that `can_share_a_loop`. `accesses` are by its own slots."""

    def __init__(self, stages: Sequence[Stage], buffers: Mapping[int, Buffer]) -> None:
        slots, sources = dict[Access, int](), []
        for stage in stages:
            assert stage.fold
            name, self.axes, mask, order = stage.fold
            own = tuple([slots.setdefault(access, len(slots)) for access in stage.accesses])
            result = buffers[stage.accesses[stage.graph.stores[0][0]].buffer].dtype
            sources.append(_Source(stage.graph, name, mask, result, own))
        self.exact, self.speculative = _joined(*sources)
        self.accesses, self.shape = tuple(slots), stage.shape
        self.walk = walk_of(self.shape, order, self.axes, name)
        self.steps = sum([stage.steps for stage in stages])
        self.kept = [axis for axis in self.walk if axis not in self.axes]
        self.extents = extents_of(self.shape, self.walk, self.axes, self.exact.lanes)

    @property
    def sides(self) -> tuple[Shape, Shape, Shape]:
        """The axes of each of the three extents."""
        first = next((at for at, axis in enumerate(self.walk) if axis in self.axes), 0)
        last = first + len(self.axes)
        return self.walk[:first], self.walk[first:last], self.walk[last:]

"""Joins the stages of reductions that share a loop, and finds that loop's extents."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from opskit.ir.accumulators import Part, neutral
from opskit.ir.builder import Builder
from opskit.ir.graph import Graph, Value
from opskit.ir.reduction import (
    Folded,
    Reduction,
    extents_of,
    fixed_lanes,
    reduction_of,
    sides_of,
    walk_of,
)
from opskit.kernels.record import record_of
from opskit.runtime.stages import Buffer, Stage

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


# What a stage gives to the joined graph: its own, its fold's name and mask, its result's dtype, and
# the slot that each of its own becomes.
_Source = tuple[Graph, str, Value | None, np.dtype, tuple[int, ...]]


@lru_cache(1024)
def _joined(is_long: bool, *sources: _Source) -> tuple[Reduction, Reduction]:
    """The exact reduction and the speculative one. Steps are numbered on from stage to stage."""
    builder, folds = Builder(), []
    for graph, name, mask, result, slots in sources:
        ((out, term),) = graph.stores
        inputs = {
            x: builder.load(slots[x], dtype, graph.ramps.get(x, 0))
            for x, dtype in graph.loads.items()
        }
        inputs |= {x: builder.scalar(slots[x], dtype) for x, dtype in graph.scalars.items()}
        both = replace(graph, stores=((out, term), (-1, mask or term)))
        term, own_mask = builder.splice(both, inputs, dict(enumerate(slots)))
        builder.store(slots[out], term)
        builder.step += graph.steps
        folds.append(Folded(name, own_mask if mask else None, slots[-1], result, builder.step))
        builder.step += 1
    graph = builder.finish(any(graph.underflow for graph, *_ in sources))
    return reduction_of(graph, folds, False, is_long), reduction_of(graph, folds, True, is_long)


class Folding:
    """The loop of some reductions that `can_share_a_loop`. `accesses` are by its own slots."""

    def __init__(self, stages: Sequence[Stage], buffers: Mapping[int, Buffer]) -> None:
        # Results and initial values come first, so that like reductions are finished by like code.
        ends = (x.accesses[slot] for x in stages for slot in (*x.graph.outputs, -1))
        slots = {access: slot for slot, access in enumerate(dict.fromkeys(ends))}
        sources, self.steps = [], 0
        for stage in stages:
            assert stage.fold
            graph, (name, axes, mask, order), own = stage.graph, stage.fold, []
            for access in stage.accesses:
                own.append(slots.setdefault(access, len(slots)))
            result = buffers[stage.accesses[graph.stores[0][0]].buffer].dtype
            sources.append((graph, name, mask, result, tuple(own)))
            self.steps += graph.steps + 1
        self.exact, self.speculative = _joined(stage.size >= 2**31, *sources)
        self.accesses, self.shape = tuple(slots), stage.shape
        outer, reduced, inner = self.sides = sides_of(self.shape, order, axes, name)
        self.walk, self.kept = outer + reduced + inner, outer + inner
        self.extents = extents_of(self.shape, self.sides, self.exact.lanes)

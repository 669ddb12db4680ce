"""Joins a reduction and the short stage that follows it, such as the division of a mean.

The last pass computes it, which spares a launch and a buffer.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from opskit.ir.builder import Builder
from opskit.runtime.blocking import Group
from opskit.runtime.reduction import Folding
from opskit.runtime.stages import Access, Buffer, Role, Stage

MAX_NODES = 16  # a longer graph would take registers from the first pass, which shares its kernel


def _is_epilogue(stage: Stage, reduction: Stage, buffers: Mapping[int, Buffer]) -> bool:
    """Whether it turns each total into one element of a buffer that is laid out alike."""
    graph = stage.graph
    if stage.fold or not reduction.fold or len(graph.nodes) > MAX_NODES or graph.has_index:
        return False
    if graph.tables or graph.store_masks or len(graph.loads) != 1 or len(graph.stores) != 1:
        return False
    source, result = (stage.accesses[slot] for slot in (*graph.loads, *graph.outputs))
    old, new = buffers[source.buffer], buffers[result.buffer]
    steps = ((x.offset, *(x.strides or ())) for x in (source, result))
    return (
        reduction.writes == {source.buffer}
        and old.role is Role.TEMPORARY
        and new.role in (Role.TEMPORARY, Role.RESULT)
        and result.buffer not in reduction.touches
        and {x for x in stage.touches if buffers[x].on_device} == {source.buffer, result.buffer}
        and (stage.size, *graph.loads.values()) == (math.prod(old.shape), old.dtype)
        and all(
            a * new.dtype.itemsize == b * old.dtype.itemsize for a, b in zip(*steps, strict=True)
        )
    )


def join_epilogues(groups: list[Group], buffers: Mapping[int, Buffer]) -> list[Group]:
    """Each of these `groups` has one stage."""
    stages, joined = [group.stages[0] for group in groups], groups[:1]
    for group, earlier, stage in zip(groups[1:], stages, stages[1:], strict=False):
        users = sum(not earlier.writes.isdisjoint(x.touches) for x in stages)
        if users == 2 and _is_epilogue(stage, earlier, buffers):
            joined[-1].stages, joined[-1].windows = [stage, earlier], earlier.writes
        else:
            joined.append(group)
    return joined


def append_epilogue(folding: Folding, stage: Stage, buffers: Mapping[int, Buffer]) -> None:
    """The stage's scalars get new slots, and its result takes that of the totals."""
    finish, graph, accesses = folding.exact.finish, stage.graph, list(folding.accesses)
    ((out, total),), builder = finish.stores, Builder.resume(finish)
    inputs = dict.fromkeys(graph.loads, total)
    for slot, dtype in graph.scalars.items():
        inputs[slot] = builder.scalar(len(accesses), dtype)
        accesses.append(stage.accesses[slot])
    builder.step = folding.steps
    builder.store(out, *builder.splice(graph, inputs))
    (result,), (old, offset, strides) = stage.writes, accesses[out]
    size, unit = buffers[result].dtype.itemsize, buffers[old].dtype.itemsize
    offset, *steps = (x // unit * size for x in (offset, *(strides or ())))
    accesses[out] = Access(result, offset, tuple(steps))
    folding.accesses, folding.steps = tuple(accesses), folding.steps + graph.steps
    finish = builder.finish(finish.underflow or graph.underflow)
    folding.exact = replace(folding.exact, finish=finish)

"""Copies a small strided input once, where a stage would gather it again for each of its rows.

In `((a[:, None] - b) ** 2).sum(-1).min(1)`, gathering the columns of `b` takes three quarters of
the time.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from opskit.ir.builder import Builder
from opskit.runtime.stages import Access, Buffer, Role, Stage
from opskit.schedule.forms import dense, is_one
from opskit.schedule.sizes import Shape, hint, product

MIN_ELEMENTS = 2**17  # which repay another launch and its kernel
MIN_REPEATS, MIN_ROW = 16, 16
COPY_COST = 0.5  # NumPy's ns for a strided element


def _gathered_shapes(stage: Stage) -> dict[Shape, list[int]]:
    """The slots to pack, by the shape that each repeats. Sizes leave guards only if one may be."""
    found = defaultdict[Shape, list[int]](list)
    *_, inner = -1, *(axis for axis in stage.walk if not is_one(stage.shape[axis]))
    for slot, dtype in stage.graph.loads.items() if inner >= 0 else ():
        strides = stage.accesses[slot].strides
        assert strides
        repeated = [axis for axis, step in enumerate(strides) if type(step) is int and not step]
        if (
            hint(strides[inner]) not in (0, dtype.itemsize)
            and slot not in stage.graph.ramps  # whose copy would not rise by its increment
            and product(stage.shape[axis] for axis in repeated) >= MIN_REPEATS
            and stage.shape[inner] >= MIN_ROW
            and stage.size >= MIN_ELEMENTS
        ):
            found[tuple(1 if k in repeated else n for k, n in enumerate(stage.shape))].append(slot)
    return found


def with_packing(stage: Stage, buffers: dict[int, Buffer], numbers: Iterator[int]) -> list[Stage]:
    """The stages that fill new buffers of these `numbers`, and then one that reads those."""
    stages, accesses = list[Stage](), list(stage.accesses)
    for shape, slots in _gathered_shapes(stage).items():
        builder, sources = Builder(), list[Access]()
        for at, slot in enumerate(slots):
            dtype, number = stage.graph.loads[slot], next(numbers)
            builder.store(len(slots) + at, builder.load(at, dtype))
            form = dense(dtype, shape, stage.walk)
            buffers[number] = Buffer(*form, Role.TEMPORARY)  # type: ignore[arg-type]
            pairs = zip(shape, form.strides, strict=True)
            strides = tuple(0 if is_one(n) else step for n, step in pairs)
            sources.append(accesses[slot])
            accesses[slot] = Access(number, 0, strides)  # type: ignore[arg-type]
        operands, cost = (*sources, *(accesses[x] for x in slots)), COPY_COST * len(slots)
        stages.append(Stage(builder.finish(), shape, stage.walk, operands, cost))  # type: ignore[arg-type]
    return [*stages, replace(stage, accesses=tuple(accesses))] if stages else [stage]

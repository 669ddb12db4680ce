"""Runs a fused kernel's graph node by node in NumPy, so that many programs need no compiler."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import numpy as np

from opskit.backends import execution
from opskit.backends.cpu.elementwise import CpuPlan
from opskit.backends.cpu.pipeline import Pipeline
from opskit.backends.cpu.reduction import CpuReductionPlan
from opskit.frontend import reduce
from opskit.fusion import program
from opskit.ir.graph import UNWATCHED, Apply, Constant, Gather, Index, Nonzero
from opskit.ir.reduction import walk_of
from opskit.kernels.errors import NEGATIVE_POWER, OUT_OF_BOUNDS
from opskit.runtime import plan_cache
from opskit.runtime.layouts import strided_view

_CONVERSIONS = {"cast", "widen", "narrow"}
_OTHERS = {
    "where": np.where,
    "clip": np._core.umath.clip,
    "real_part": np.real,
    "imaginary_part": np.imag,
}


def _call(name, operands, dtype):
    if name in _CONVERSIONS:
        return operands[0].astype(dtype)
    if name == "locate":
        index, extent, stride = operands
        is_bad = (index >= extent) | (index < -extent)
        if is_bad.any() and np.geterr()["over"] == "call":
            raise IndexError
        return np.where(is_bad, 0, index % extent * stride)
    if name == "from_parts":
        return np.stack(operands, -1).view(dtype)[..., 0]
    return (_OTHERS.get(name) or getattr(np, name.removesuffix("_by_scalar")))(*operands)


def _errors_of(call):
    seen = [0]
    try:
        with np.errstate(all="call", call=lambda _, bits: seen.append(bits)):
            call()
    except ValueError:
        return NEGATIVE_POWER
    except IndexError:
        return OUT_OF_BOUNDS
    return seen[-1]


def _gathered(table, offsets):
    low, high = (edge - table.ctypes.data for edge in np.lib.array_utils.byte_bounds(table))
    assert low <= offsets.min() and offsets.max() + table.itemsize <= high
    return strided_view(table, low, (high - low - table.itemsize + 1,), (1,))[offsets - low].view(
        np.ndarray
    )


class InterpretedPlan(CpuPlan):
    """Like a kernel, it reads no operand after it has stored into one."""

    origin, walk = 0, None

    def run(self, operands):
        graph = self.graph
        for slot, shape, dtype, strides in self._layouts:
            operands[slot] = np.ndarray(shape, dtype, None, 0, strides)
        shape = np.broadcast_shapes(*(operands[x].shape for x in graph.loads | graph.outputs))
        results, errors = [], bytearray(graph.steps)

        def value_of(value):
            return np.broadcast_to(results[value.node][value.part], shape).view(value.dtype)

        for node, dtypes in zip(graph.nodes, graph.dtypes, strict=True):
            if isinstance(node, Apply):
                inputs = list(map(value_of, node.operands))
                if node.step != UNWATCHED:
                    watched = [x[value_of(node.mask)] for x in inputs] if node.mask else inputs
                    errors[node.step] |= _errors_of(partial(_call, node.name, watched, dtypes[0]))
                with np.errstate(all="ignore"):
                    result = _call(node.name, inputs, dtypes[0])
            elif isinstance(node, Constant):
                number = np.array(eval(node.text))
                is_raw = dtypes[0].char in "emM"
                result = number.astype(f"i{dtypes[0].itemsize}" if is_raw else dtypes[0])
            elif isinstance(node, Index | Nonzero):
                walk = self.walk or range(len(shape))
                result = np.arange(np.prod(shape, dtype=int)).reshape([shape[k] for k in walk])
                result = self.origin + result.transpose(np.argsort(walk))
                if isinstance(node, Nonzero):
                    words = operands[node.slot][2::2].astype("<i8").view("u1")
                    result = np.flatnonzero(np.unpackbits(words, bitorder="little"))[result]
            elif isinstance(node, Gather):
                result = _gathered(operands[node.slot], value_of(node.offset))
            else:
                result = operands[node.slot].astype(dtypes[0])
            results.append(result if type(result) is tuple else (result,))
        masks = {slot: value_of(mask) for slot, mask in graph.store_masks}
        for slot, value in graph.stores:
            np.copyto(operands[slot], value_of(value), "unsafe", where=masks.get(slot, True))
        return bytes(errors)


class InterpretedReductionPlan(CpuReductionPlan):
    def __init__(self, graph, name, operands, axes, options, cost, **manner):
        super().__init__(graph, name, operands, axes, options, cost, **manner)
        if mask := manner.get("mask"):  # which is stored beside the terms
            graph = replace(graph, stores=(*graph.stores, (len(operands), mask)))
        self._masks = [None] * bool(mask)
        operands = [None if at == self._slot else x for at, x in enumerate(operands)]
        self._terms = InterpretedPlan(graph, operands + self._masks, options, cost)
        shape = np.broadcast_shapes(*(operands[x].shape for x in graph.loads))
        self._terms.walk = walk_of(shape, self._order, axes)
        self._manner = {"axis": axes, "keepdims": manner.get("keepdims", False)}

    def run(self, operands, initial=None):
        slot, apart = self._slot, operands + self._masks
        out, apart[slot] = apart[slot], None
        errors = self._terms.run(apart)
        manner = self._manner | {"where": apart[-1] if self._masks else True}
        manner |= {} if initial is None else {"initial": initial}
        fold = partial(getattr(np, self.name).reduce, apart[slot], dtype=apart[slot].dtype.type)
        own = _errors_of(partial(fold, **manner))
        with np.errstate(all="ignore"):
            operands[slot] = np.asarray(fold(**manner, out=out))
        return errors + bytes([own])


class InterpretedPipeline(Pipeline):
    """Runs the blocks from the last to the first. Each has windows of its own, full of garbage."""

    def run(self, memory):
        group, self._found = self.group, {stage: [b""] for stage in self.stages}
        if not group.members:
            passes = (execution.Pass(stage, group.buffers, self.options) for stage in self.stages)
            return [each.run(memory)[0] for each in passes]
        (origin, step, blocks), members = group.blocks(), group.members[::-1]
        seam = -(-group.seam // group.quantum) * group.quantum
        ends = [origin + step * block for block in range(blocks, 0, -1)]
        seams = [self._block(members[:-1], memory, end - seam, end) for end in ends if seam]
        for end in ends:
            self._block(members, memory, end - step, end - seam)
        for end, own in zip(ends, seams, strict=False):
            self._take(members[-1], own, end - seam, end)
        lists = ([x.ljust(64 * 4, b"\0") for x in found] for found in self._found.values())
        return [bytes(np.bitwise_or.reduce([list(x) for x in each]).tolist()) for each in lists]

    def _block(self, members, memory, start, end):
        memory = list(memory)
        for x in self.group.windows:
            dtype, shape, strides, *_ = buffer = self.group.buffers[x]
            memory[x] = np.ndarray(shape, dtype, bytearray(b"\1" * buffer.nbytes), 0, strides)
        for member in members:
            self._take(member, memory, start, end)
        return memory

    def _take(self, member, memory, start, end):
        stage, rows, scale, first, last = member
        first, last = max(0, int(scale * start) + first), min(rows.total, int(scale * end) + last)
        if first >= last:
            return
        rest = list(stage.walk)
        while np.prod([stage.shape[axis] for axis in rest]) * rows.total > stage.size:
            del rest[0]
        operands = [memory[access.buffer] for access in stage.accesses]
        for slot, stride in rows.strides.items():
            _, offset, strides = stage.accesses[slot]
            shape = last - first, *(stage.shape_of(slot)[axis] for axis in rest)
            strides = stride, *(strides[axis] for axis in rest)
            view = strided_view(operands[slot], offset + first * stride, shape, strides)
            operands[slot] = view.view(np.ndarray)
        if stage.fold:
            axes = tuple(1 + rest.index(axis) for axis in stage.fold.axes if axis in rest)
            manner = stage.manner(True) | {"order": list(range(1 + len(rest)))}
            initial, arguments = operands.pop(), (stage.graph, stage.fold.name, operands, axes)
            plan = InterpretedReductionPlan(*arguments, self.options, 0, **manner)
            plan._terms.origin = first * stage.size // rows.total
            return self._found[stage].append(plan.run(operands, initial))
        plan = InterpretedPlan(stage.graph, operands, self.options, 0)
        plan.origin = first * stage.size // rows.total
        self._found[stage].append(plan.run(operands))


@contextmanager
def interpreting():
    """Also runs the reductions of real arrays, whose plans are kept apart meanwhile."""
    plans = {"plan_for": InterpretedPlan, "reduction_plan_for": InterpretedReductionPlan}
    with (
        patch.multiple(execution, **plans, Pipeline=InterpretedPipeline),
        patch.object(program, "program_for", cache(program.Program)),
        patch.object(reduce, "reduction_plan_for", InterpretedReductionPlan),
        patch.dict(plan_cache.plans, clear=True),
    ):
        yield

"""Runs a fused kernel's graph node by node in NumPy, so that many programs need no compiler."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np

from opskit.backends import execution
from opskit.backends.cpu.pipeline import Pipeline
from opskit.ir.graph import UNWATCHED, Apply, Constant, Gather, Index, Load, Nonzero
from opskit.ir.reduction import walk_of
from opskit.kernels.errors import NEGATIVE_POWER, OUT_OF_BOUNDS
from opskit.runtime import plan_cache
from opskit.runtime.layouts import strided_view
from opskit.runtime.stages import Access, Stage
from opskit.trace import tree

_CONVERSIONS = {"cast", "widen", "narrow"}
_OTHERS = {
    "where": np.where,
    "clip": np._core.umath.clip,
    "real_part": np.real,
    "imaginary_part": np.imag,
    "unscale_one_of_few": lambda x: np.frexp(x, out=(np.empty(x.shape), np.empty(x.shape, int))),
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


def _check_ramp(x, increment):
    """A kernel computes the rest of a ramp's dense row from its first element."""
    for axis, stride in enumerate(x.strides):
        assert stride != x.itemsize or (np.diff(x, axis=axis) == increment).all()


def _evaluate(graph, operands, shape, walk, origin, errors):
    """What gives each value, over the whole shape. It adds to `errors`."""
    results = []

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
            result = np.arange(np.prod(shape, dtype=int)).reshape([shape[k] for k in walk])
            result = origin + result.transpose(np.argsort(walk))
            if isinstance(node, Nonzero):
                words = operands[node.slot][2::2].astype("<i8").view("u1")
                result = np.flatnonzero(np.unpackbits(words, bitorder="little"))[result]
        elif isinstance(node, Gather):
            result = _gathered(operands[node.slot], value_of(node.offset))
        else:
            result = operands[node.slot].astype(dtypes[0])
            if isinstance(node, Load) and node.increment:
                _check_ramp(operands[node.slot], node.increment)
        results.append(result if type(result) is tuple else (result,))
    return value_of


def _fold(fold, terms, mask, initial, out, errors):
    if fold.name in ("argmin", "argmax"):
        last = np.moveaxis(terms, sorted(fold.axes), range(-len(fold.axes), 0))
        out[...] = getattr(last.reshape(out.size, -1), fold.name)(1).reshape(out.shape)
        return
    manner = {"dtype": terms.dtype.type, "keepdims": True, "initial": initial, "where": mask}
    reduce = partial(getattr(np, fold.name).reduce, terms, fold.axes, **manner)
    errors[-1] |= _errors_of(reduce)
    with np.errstate(all="ignore"):
        reduce(out=out)


def _walk(stage):
    fold = stage.fold
    return walk_of(stage.shape, fold.order, fold.axes, fold.name) if fold else stage.walk


def _operands(stage, memory, slots):
    operands = {}
    for slot in slots:
        number, offset, strides = stage.accesses[slot]
        operands[slot] = memory[number]
        if strides is not None:
            view = strided_view(memory[number], offset, stage.shape_of(slot), strides)
            operands[slot] = view.view(np.ndarray)
    return operands


def _run(stage, memory, origin, errors):
    """Like a kernel, it reads no operand after it has stored into one."""
    graph, fold = stage.graph, stage.fold
    operands = [*_operands(stage, memory, range(len(stage.accesses))).values()]
    value_of = _evaluate(graph, operands, stage.shape, stage.walk, origin, errors)
    masks = {slot: value_of(mask) for slot, mask in graph.store_masks}
    for slot, value in graph.stores:
        if fold:
            mask = value_of(fold.mask) if fold.mask else True
            _fold(fold, value_of(value), mask, operands[-1], operands[slot], errors)
        else:
            np.copyto(operands[slot], value_of(value), "unsafe", where=masks.get(slot, True))


class InterpretedPipeline(Pipeline):
    """Runs the blocks from the last to the first. Each has windows of its own, full of garbage."""

    def fill(self, sizes, start=0):
        return sizes, start

    def run(self, memory, filled):
        sizes, start = filled
        if (stop := sizes[0]) - start < self.stages[0].size and len(sizes) == 1:  # of a stream
            (target,) = self.stages[0].writes
            shifted, whole = memory[target], np.empty(self.size, memory[target].dtype)
            flags = self.run([whole if x is shifted else x for x in memory], ([self.size], 0))
            strided_view(shifted, 0, (stop,), shifted.strides)[start:] = whole[start:stop]
            return flags
        self._errors = {stage: bytearray(stage.steps) for stage in self.stages}
        self._terms = {x.stage: {} for x in self.group.members if x.rows.run}
        if len(self.group.members) > 1:
            self._run_blocks(memory)
        else:
            for stage in self.stages:
                _run(stage, memory, 0, self._errors[stage])
        return b"".join(self._errors.values())

    def _run_blocks(self, memory):
        group = self.group
        (origin, step), members = group.blocks(), group.members[::-1]
        blocks = max(1, -((origin - group.end([x.rows.total for x in members])) // step))
        seam = -(-group.seam // group.quantum) * group.quantum
        ends = [origin + step * block for block in range(blocks, 0, -1)]
        seams = [self._block(members[:-1], memory, end - seam, end) for end in ends if seam]
        for end in ends:
            self._block(members, memory, end - step, end - seam)
        for end, own in zip(ends, seams, strict=False):
            self._take(members[-1], own, end - seam, end)
        for stage, runs in self._terms.items():
            assert sorted(runs) == list(range(len(runs)))
            pairs = zip(*map(runs.get, sorted(runs)), strict=True)
            lengths = [stage.shape[axis] for axis in _walk(stage)]
            terms, mask = (
                np.concatenate(x).reshape(lengths).transpose(np.argsort(_walk(stage)))
                for x in pairs
            )
            operands = _operands(stage, memory, [*stage.graph.outputs, len(stage.accesses) - 1])
            out, initial = operands.values()
            _fold(stage.fold, terms, mask, initial, out, self._errors[stage])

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
        fold, rest, run = stage.fold, list(_walk(stage)), rows.run or 1
        while np.prod([stage.shape[axis] for axis in rest]) * run > rows.size or (
            rows.run and {*rest} & {*fold.axes}
        ):
            del rest[0]
        accesses = list(stage.accesses)
        for slot, stride in rows.strides.items():
            number, offset, strides = accesses[slot]
            strides = stride // run, *(strides[axis] for axis in rest)
            accesses[slot] = Access(number, offset + first * stride, strides)
        length = min(last * run, stage.size * run // rows.size) - first * run
        shape = length, *(stage.shape[axis] for axis in rest)
        if rows.run:
            part = Stage(stage.graph, shape, tuple(range(len(shape))), tuple(accesses), 0)
            operands = _operands(part, memory, stage.inputs)
            origin, errors = first * rows.size, self._errors[stage]
            value_of = _evaluate(stage.graph, operands, shape, part.walk, origin, errors)
            mask = value_of(fold.mask) if fold.mask else np.ones(shape, bool)
            assert last == first + 1 and first not in self._terms[stage]
            self._terms[stage][first] = value_of(stage.graph.stores[0][1]).flatten(), mask.flatten()
            return
        if fold:
            fold = fold._replace(axes=tuple(1 + rest.index(x) for x in fold.axes if x in rest))
        part = Stage(stage.graph, shape, tuple(range(len(shape))), tuple(accesses), 0, fold)
        _run(part, memory, first * stage.size // rows.total, self._errors[stage])


@contextmanager
def interpreting():
    """Also runs the reductions of real arrays, whose plans are kept apart meanwhile."""
    with (
        patch.object(execution, "Pipeline", InterpretedPipeline),
        patch("opskit.runtime.stages.MAX_SHORT", 2**62),  # so that a group has the very shapes
        patch.dict(tree.ROOT.edges, clear=True),
        patch.dict(plan_cache.plans, clear=True),
    ):
        yield

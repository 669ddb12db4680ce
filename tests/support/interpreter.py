"""Runs a fused kernel's graph node by node in NumPy, so that many programs need no compiler."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import numpy as np

from opskit.backends.cpu.elementwise import CpuPlan
from opskit.backends.cpu.reduction import CpuReductionPlan
from opskit.frontend import reduce
from opskit.fusion import program
from opskit.ir.graph import UNWATCHED, Apply, Constant
from opskit.kernels.errors import NEGATIVE_POWER
from opskit.runtime import plan_cache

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
    return seen[-1]


class InterpretedPlan(CpuPlan):
    """Like a kernel, it reads no operand after it has stored into one."""

    def run(self, operands):
        graph = self.graph
        for slot, shape, dtype, strides in self._layouts:
            operands[slot] = np.ndarray(shape, dtype, None, 0, strides)
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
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
                result = np.array(eval(node.text), dtypes[0])
            else:
                result = operands[node.slot].astype(dtypes[0])
            results.append(result if type(result) is tuple else (result,))
        for slot, value in graph.stores:
            operands[slot][...] = value_of(value)
        return bytes(errors)


class InterpretedReductionPlan(CpuReductionPlan):
    def __init__(self, graph, name, operands, axes, options, cost, **manner):
        super().__init__(graph, name, operands, axes, options, cost, **manner)
        if mask := manner.get("mask"):  # which is stored beside the terms
            graph = replace(graph, stores=(*graph.stores, (len(operands), mask)))
        self._masks = [None] * bool(mask)
        operands = [None if at == self._slot else x for at, x in enumerate(operands)]
        self._terms = InterpretedPlan(graph, operands + self._masks, options, cost)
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


@contextmanager
def interpreting():
    """Also runs the reductions of real arrays, whose plans are kept apart meanwhile."""
    plans = {"plan_for": InterpretedPlan, "reduction_plan_for": InterpretedReductionPlan}
    caches = {
        name: cache(getattr(program, name).__wrapped__) for name in ("kernels_for", "reducer_for")
    }
    with (
        patch.multiple(program, **plans, **caches),
        patch.object(reduce, "reduction_plan_for", InterpretedReductionPlan),
        patch.dict(plan_cache.plans, clear=True),
    ):
        yield

"""Runs a fused kernel's graph node by node in NumPy, so that many programs need no compiler."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from opskit.compiler.graph import UNWATCHED, Apply, Constant
from opskit.frontend.plan import Plan
from opskit.fusion import program
from opskit.kernels.faults import NEGATIVE_POWER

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
    return (_OTHERS.get(name) or getattr(np, name))(*operands)


def _faults(name, operands, dtype):
    seen = [0]
    try:
        with np.errstate(all="call", call=lambda _, bits: seen.append(bits)):
            _call(name, operands, dtype)
    except ValueError:
        return NEGATIVE_POWER
    return seen[-1]


class InterpretedPlan(Plan):
    """Like a kernel, it reads no operand after it has stored into one."""

    def run(self, operands):
        graph = self.graph
        for slot, shape, dtype, strides in self._layouts:
            operands[slot] = np.ndarray(shape, dtype, None, 0, strides)
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        results, faults = [], bytearray(graph.steps)

        def value_of(value):
            return np.broadcast_to(results[value.node][value.part], shape).view(value.dtype)

        for node, dtypes in zip(graph.nodes, graph.dtypes, strict=True):
            if isinstance(node, Apply):
                inputs = list(map(value_of, node.operands))
                if node.step != UNWATCHED:
                    watched = [x[value_of(node.mask)] for x in inputs] if node.mask else inputs
                    faults[node.step] |= _faults(node.name, watched, dtypes[0])
                with np.errstate(all="ignore"):
                    result = _call(node.name, inputs, dtypes[0])
            elif isinstance(node, Constant):
                result = np.array(eval(node.text), dtypes[0])
            else:
                result = operands[node.slot].astype(dtypes[0])
            results.append(result if type(result) is tuple else (result,))
        for slot, value in graph.stores:
            operands[slot][...] = value_of(value)
        return bytes(faults)


@contextmanager
def interpreting():
    program.kernels_for.cache_clear()
    with patch.object(program, "Plan", InterpretedPlan):
        yield
    program.kernels_for.cache_clear()

"""Runs a recipe on an array."""

from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.planning import plan_for
from opskit.ir.builder import find_kernel
from opskit.ir.graph import Apply, Graph
from opskit.random.graphs import OFFSET, fill_graph, philox_graph
from opskit.random.recipes import Method, Recipe
from opskit.runtime.elementwise import Plan
from opskit.runtime.layouts import Shape
from opskit.runtime.options import current
from opskit.runtime.plan_cache import key_of, plans, remember

COST = 1.0  # nanoseconds for an element at the least, to choose the number of threads by
_ZERO = np.zeros((), "Q")


def cost_of(graph: Graph) -> float:
    kernels = (find_kernel(x.name, x.loop) for x in graph.nodes if isinstance(x, Apply))
    return max(COST, sum(kernel.cost or 0 for kernel in kernels))


def _plan(method: Method, operands: list[Any]) -> Plan:
    options = current.get()
    key = key_of(method, options, operands, {})
    if plan := plans.get(key):
        return plan
    graph = fill_graph(method, tuple((x.dtype, x.ndim > 0) for x in operands[OFFSET:]))
    return remember(key, plan_for(graph, operands, options, cost_of(graph), "C"))


def operands_of(recipe: Recipe, stream: tuple[int, int]) -> tuple[np.ndarray, ...]:
    key, position = stream
    return np.array(position, "Q"), np.array(key, "Q"), *recipe.parameters


def fill(out: Any, recipe: Recipe, stream: tuple[int, int], offset: Any = _ZERO) -> None:
    """`stream` is the key and the call's position."""
    operands = [out, offset, *operands_of(recipe, stream)]
    if type(out) is DeviceArray:
        operands[1:] = [out.uploaded(x) if x.ndim else x for x in operands[1:]]
    _plan(recipe.method, operands).run(operands)


def drawn(method: Method, shape: Shape, dtype: np.dtype, *given: np.ndarray) -> np.ndarray:
    """A draw that was deferred, by itself. `given` is what `operands_of` gave."""
    operands = [np.empty(shape, dtype), _ZERO, *given]
    _plan(method, operands).run(operands)
    return operands[0]


def draw_array(recipe: Recipe, shape: Shape, stream: tuple[int, int]) -> np.ndarray:
    fill(out := np.empty(shape, recipe.dtype), recipe, stream)
    return out


def fill_blocks(out: np.ndarray, counter: np.ndarray, key: np.ndarray) -> None:
    """Each holds pairs of words along its last axis."""
    operands = [out[..., 0], out[..., 1], counter[..., 0], counter[..., 1], key[..., 0]]
    plan_for(philox_graph(), operands, current.get(), COST).run(operands)

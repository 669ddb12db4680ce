"""Lays a graph over arrays: broadcasting, order of iteration, fresh outputs and overlap."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opskit.ir.graph import Graph
from opskit.kernels.installed_numpy import RELEASE
from opskit.runtime.descriptor import Descriptor, OverlapError, address, may_overlap_itself
from opskit.runtime.layouts import allocate, strided_view
from opskit.runtime.options import Options

Operands = list[Any]  # for each slot, what `as_operand` gives, or None for an output to allocate
Description = tuple[str, str, str, str]  # for `explain`: engine, reason, loop nest and source
MAX_NDITER_OPERANDS = 64 if RELEASE < (2, 3) else math.inf  # of np.nditer


def _iterate(arrays: Operands, access: list[Any], dtypes: list[Any], order: Any) -> tuple[Any, Any]:
    """np.nditer's operands and views. If there are too many, one stands for all of its layout."""
    if len(arrays) <= MAX_NDITER_OPERANDS:
        walk = np.nditer(arrays, ["zerosize_ok"], access, dtypes, order)
        return walk.operands, walk.itviews
    arrays = [x if x is None else np.asanyarray(x) for x in arrays]
    layouts = [
        (dtype,) if x is None else (x.dtype, x.shape, x.strides)
        for x, dtype in zip(arrays, dtypes, strict=True)
    ]
    models = list(map(layouts.index, dict.fromkeys(layouts)))
    few, access, dtypes = ([each[at] for at in models] for each in (arrays, access, dtypes))
    walk = np.nditer(few, ["zerosize_ok"], access, dtypes, order)
    found = dict(
        zip(dict.fromkeys(layouts), zip(walk.operands, walk.itviews, strict=True), strict=True)
    )
    operands, views = [], []
    for x, layout in zip(arrays, layouts, strict=True):
        model, view = found[layout]
        operands.append(allocate(model.shape, layout[0], model.strides) if x is None else x)
        offset = address(view) - address(model)
        views.append(strided_view(operands[-1], offset, view.shape, view.strides))
    return operands, views


class Plan:
    """How a graph runs on any operands that have the types, dtypes, shapes and strides of these.

    If it `is_elastic`, any other dense arrays of one shape will do as well, given two elements.
    Scalar slots hold 0-d arrays in native byte order. `cost` is NumPy's time for an element, in ns.
    Making a plan writes nothing and compiles nothing. Each back end has a subclass that launches.
    """

    def __init__(
        self, graph: Graph, operands: Operands, options: Options, cost: float, order: Any = "K"
    ) -> None:
        self.graph, self.options, self.cost, self._order = graph, options, cost, order
        slots = list(graph.loads | graph.outputs)
        self._fresh = [slot for slot in graph.outputs if operands[slot] is None]
        access: Any = [
            ["writeonly", "allocate", "no_broadcast"] if slot in graph.outputs else ["readonly"]
            for slot in slots
        ]
        dtypes: Any = [graph.outputs[slot] if slot in self._fresh else None for slot in slots]
        arrays = [operands[slot] for slot in slots]
        placed, views = (
            dict(zip(slots, each, strict=True)) for each in _iterate(arrays, access, dtypes, order)
        )
        self.size, self.shape = views[slots[0]].size, views[slots[0]].shape
        self.strides = {slot: view.strides for slot, view in views.items()}
        fresh = {slot: placed[slot] for slot in self._fresh}
        self._layouts = [(slot, x.shape, x.dtype, x.strides) for slot, x in fresh.items()]
        self.may_stream = not fresh  # whether stores may bypass the cache
        self._tangled = [s for s in graph.outputs if self.size and may_overlap_itself(views[s])]
        complete = [placed.get(slot, operand) for slot, operand in enumerate(operands)]
        self.descriptor = Descriptor(graph, complete, views)
        # Whether an operand is copied tile by tile. A broadcast one hardly leaves the cache.
        self.gathers = any(0 not in views[slot].strides for slot in self.descriptor.scattered)
        self._model = next((slot for slot in slots if slot not in fresh), slots[0])
        self._model_shape = shape = placed[self._model].shape
        alike = all(x.shape == shape and x.flags.c_contiguous for x in placed.values())
        has_model = self._model not in fresh
        self.is_elastic = alike and has_model and self.descriptor.is_dense and self.size > 1
        self._apart: dict[tuple[int, ...], Plan] = {}

    def describe(self) -> Description:
        raise NotImplementedError

    def _launch(self, operands: Operands, size: int | None) -> bytes:
        """Raises OverlapError before it writes. `size` is given if it is not the plan's own."""
        raise NotImplementedError

    def run(self, operands: Operands) -> bytes:
        """Fill `operands` with the missing outputs. Returns each step's error flags, if any."""
        size = None
        if self.is_elastic and (model := operands[self._model]).shape != self._model_shape:
            size = model.size
            for slot, _, dtype, _ in self._layouts:
                operands[slot] = np.empty(model.shape, dtype)
        else:
            for slot, shape, dtype, strides in self._layouts:
                operands[slot] = np.ndarray(shape, dtype, None, 0, strides)
        if self._tangled:
            return self._run_on_copies(operands, self._tangled)
        if not self.size:
            self.descriptor.bind(operands)  # which objects to a read-only output
            return b""
        try:
            return self._launch(operands, size)
        except OverlapError as overlap:
            return self._run_on_copies(operands, [overlap.slot])

    def _run_on_copies(self, operands: Operands, slots: Sequence[int]) -> bytes:
        apart = [x.copy("K") if slot in slots else x for slot, x in enumerate(operands)]
        if (plan := self._apart.get(tuple(slots))) is None:
            plan = type(self)(self.graph, apart, self.options, self.cost, self._order)
            self._apart[tuple(slots)] = plan
        errors = plan.run(apart)
        for slot in self.graph.outputs.keys() & slots:
            np.copyto(operands[slot], apart[slot])
        return errors

"""Describes operands to a kernel. Addresses are handled here and nowhere else."""

import math
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opskit.internals.numpy_internals import DATA_POINTERS
from opskit.ir.graph import Graph
from opskit.runtime.descriptor_fields import (
    BUFFERED,
    COLUMNS,
    COPIED,
    DIRECT,
    PITCH,
    ROWS,
    SIZE,
    SLOTS,
    STREAMED,
)

Fields: TypeAlias = "array[int]"
SHORTEST_ROW = 256  # bytes; a shorter row spends more on its start and end than a copy takes
OVERLAP_EFFORT: Any = 1000  # steps that NumPy may spend on proving interleaved arrays apart


def address(operand: np.ndarray) -> int:
    return DATA_POINTERS[id(operand) >> 3]


class OverlapError(Exception):
    """Writing an output could change an input before it is read. Copy that input and try again."""

    def __init__(self, slot: int) -> None:
        self.slot = slot


def _axes(view: np.ndarray) -> list[list[int]]:
    """Extent and stride of each axis, innermost first, merged wherever they can be."""
    axes: list[list[int]] = []
    for extent, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1][0] *= extent
        elif extent != 1:
            axes.append([extent, stride])
    return axes or [[1, view.itemsize]]


def _layout(view: np.ndarray) -> list[int]:
    """The fields of a layout, or none for a dense operand."""
    axes, dtype = _axes(view), view.dtype
    if dtype.isnative and axes == [[view.size, dtype.itemsize]]:
        return []
    swap = 0 if dtype.isnative else dtype.itemsize // (2 if dtype.kind == "c" else 1)
    return [dtype.itemsize, swap, COPIED, len(axes), *(field for axis in axes for field in axis)]


def may_overlap_itself(view: np.ndarray) -> bool:
    reach = view.itemsize
    for stride, extent in sorted((abs(stride), extent) for extent, stride in _axes(view)):
        if stride < reach:
            return True
        reach += stride * (extent - 1)
    return False


def _buffer(fields: Fields, slot: int) -> None:
    """An output with a layout goes through a buffer anyway."""
    if fields[SLOTS + 2 * slot + 1] < SLOTS:
        fields[SLOTS + 2 * slot + 1] = BUFFERED


class Pair(NamedTuple):
    """An output and another operand, by the positions of their addresses in the descriptor."""

    out: int
    other: int
    low: int  # they may overlap if the distance between their addresses lies in this interval
    high: int
    are_alike: bool  # in dtype size and layout, so that they may be one array


class Descriptor:
    """The fields for operands of given dtypes, shapes and strides, wherever they lie in memory.

    `views` are the array operands as they are iterated: of one shape, in C order.
    """

    def __init__(
        self, graph: Graph, operands: Sequence[np.ndarray], views: Mapping[int, np.ndarray]
    ) -> None:
        loads = views.keys() - graph.outputs.keys() | graph.loads.keys()
        self.size = next(iter(views.values())).size
        self.outputs, self.slots = list(graph.outputs), len(operands)
        fields = [0] * (SLOTS + 2 * len(operands))
        fields[SIZE] = self.size
        forms, reach = {}, {}
        for slot, operand in enumerate(operands):
            view = views.get(slot, operand)
            # Until `bind` adds the operand's address, this is the first element's offset from it.
            fields[SLOTS + 2 * slot] = address(view) - address(operand)
            reach[slot] = [edge - address(view) for edge in byte_bounds(view)]
            if slot in views:
                forms[slot] = view.itemsize, _layout(view)
                if forms[slot][1]:
                    fields[SLOTS + 2 * slot + 1] = len(fields)
                    fields += forms[slot][1]
        self.fields = array("q", fields)
        self.scattered = [slot for slot, (_, layout) in forms.items() if layout]
        self._read_rows_in_place({x: views[x] for x in self.scattered if x in loads})
        self.is_dense = not self.scattered
        for slot in self.outputs:
            if slot in graph.loads:
                _buffer(self.fields, slot)
        self.dense_bytes = self.size * sum(size for size, layout in forms.values() if not layout)
        self.pairs = [
            Pair(
                SLOTS + 2 * out,
                SLOTS + 2 * slot,
                low - reach[out][1],
                high - reach[out][0],
                forms[out] == forms.get(slot),
            )
            for out in self.outputs
            for slot, (low, high) in reach.items()
            if slot != out
        ]

    def _read_rows_in_place(self, views: Mapping[int, np.ndarray]) -> None:
        """Such as a stencil's slices, and a row that is broadcast."""
        found = {slot: _axes(view) for slot, view in views.items() if view.dtype.isnative}
        found = {
            slot: axes
            for slot, axes in found.items()
            if axes[0][1] == views[slot].itemsize and axes[0][0] * axes[0][1] >= SHORTEST_ROW
        }
        self.fields[COLUMNS] = columns = math.gcd(*(axes[0][0] for axes in found.values()))
        for slot, ((extent, stride), following, *_) in found.items():
            rows, pitch = following if extent == columns else (extent // columns, columns * stride)
            self.fields[self.fields[SLOTS + 2 * slot + 1] + PITCH] = pitch
            self.fields[ROWS] = math.gcd(self.fields[ROWS], rows)

    def bind(self, operands: Sequence[np.ndarray], unbound: "Fields | None" = None) -> Fields:
        """The fields for these operands, which the caller keeps alive while a kernel runs.

        `unbound` is a changed copy of the descriptor's own. Dense operands may have another size.
        """
        fields = (unbound or self.fields)[:]
        for slot, operand in enumerate(operands):
            fields[SLOTS + 2 * slot] += address(operand)
        for slot in self.outputs:
            if not operands[slot].flags.writeable:
                raise ValueError("output array is read-only")
        growth = max(fields[SIZE] / (self.size or 1), 1)  # a scalar's interval does not shrink
        for out, other, low, high, are_alike in self.pairs:
            distance, slots = (
                fields[out] - fields[other],
                [(at - SLOTS) // 2 for at in (out, other)],
            )
            if not low * growth < distance < high * growth:
                continue
            if are_alike and not distance:  # in place
                _buffer(fields, slots[0])
            elif slots[1] not in self.outputs and np.may_share_memory(
                operands[slots[0]], operands[slots[1]], max_work=OVERLAP_EFFORT
            ):
                raise OverlapError(slots[1])
        return fields

    def stream_outputs(self) -> None:
        """Spare the reading of each cache line before it is written."""
        for at in (SLOTS + 2 * slot + 1 for slot in self.outputs):
            if self.fields[at] == DIRECT:
                self.fields[at] = STREAMED

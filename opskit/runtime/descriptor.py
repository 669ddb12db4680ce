"""Describes operands to a kernel. Addresses are handled here and nowhere else."""

import ctypes
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opskit.ir.graph import Graph
from opskit.runtime.descriptor_fields import BUFFERED, DIRECT, SIZE, SLOTS, STREAMED

# Indexed by id(array) // 8, this is PyArrayObject's `data`. `.ctypes.data` costs 25 times as much.
_DATA_FIELDS = (ctypes.c_int64 * 2**59).from_address(object.__basicsize__)
OVERLAP_EFFORT: Any = 1000  # steps that NumPy may spend on proving interleaved arrays apart


def address(operand: np.ndarray) -> int:
    return _DATA_FIELDS[id(operand) >> 3]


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
    """The words of a layout, or none for a dense operand."""
    axes, dtype = _axes(view), view.dtype
    if dtype.isnative and axes == [[view.size, dtype.itemsize]]:
        return []
    swap = 0 if dtype.isnative else dtype.itemsize // (2 if dtype.kind == "c" else 1)
    return [dtype.itemsize, swap, len(axes), *(field for axis in axes for field in axis)]


def may_overlap_itself(view: np.ndarray) -> bool:
    reach = view.itemsize
    for stride, extent in sorted((abs(stride), extent) for extent, stride in _axes(view)):
        if stride < reach:
            return True
        reach += stride * (extent - 1)
    return False


def _change_mode(fields: "array[int]", slot: int, mode: int) -> None:
    """An output with a layout, or one that is buffered already, stays as it is."""
    if fields[SLOTS + 2 * slot + 1] == DIRECT:
        fields[SLOTS + 2 * slot + 1] = mode


class Descriptor:
    """The words for operands of given dtypes, shapes and strides, wherever they lie in memory.

    `views` are the array operands as they are iterated: of one shape, in C order.
    """

    def __init__(
        self, graph: Graph, operands: Sequence[np.ndarray], views: Mapping[int, np.ndarray]
    ) -> None:
        self.size = next(iter(views.values())).size
        self.outputs = list(graph.outputs)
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
        self.is_dense = not self.scattered
        for slot in self.outputs:
            if slot in graph.loads:
                _change_mode(self.fields, slot, BUFFERED)
        self._forms = forms
        self.dense_bytes = self.size * sum(size for size, layout in forms.values() if not layout)
        # Two operands overlap if the distance between their addresses lies in this interval.
        self._pairs = [
            (SLOTS + 2 * out, SLOTS + 2 * slot, low - reach[out][1], high - reach[out][0])
            for out in self.outputs
            for slot, (low, high) in reach.items()
            if slot != out
        ]

    def bind(self, operands: Sequence[np.ndarray], size: int | None = None) -> "array[int]":
        """The words for these operands, which the caller keeps alive while a kernel runs.

        Dense ones may have another `size`.
        """
        fields, at, pairs = self.fields[:], SLOTS, self._pairs
        if size is not None:
            fields[SIZE], pairs = size, self._pairs_at(size)
        for operand in operands:
            fields[at] += _DATA_FIELDS[id(operand) >> 3]
            at += 2
        for slot in self.outputs:
            if not operands[slot].flags.writeable:
                raise ValueError("output array is read-only")
        for out, other, low, high in pairs:
            if low < fields[out] - fields[other] < high:
                self._share_memory(fields, operands, (out - SLOTS) // 2, (other - SLOTS) // 2)
        return fields

    def stream_outputs(self, fields: "array[int]") -> None:
        """Spare the reading of each line before it is written. One in place is read anyway."""
        for slot in self.outputs:
            _change_mode(fields, slot, STREAMED)

    def overlaps(self, size: int) -> list[tuple[int, int, bool]]:
        """For each pair that `bind` checks: its interval, and whether it could be in place."""
        forms = {SLOTS + 2 * slot: form for slot, form in self._forms.items()}
        pairs = self._pairs_at(size)
        return [(low, high, forms[out] == forms.get(at)) for out, at, low, high in pairs]

    def _pairs_at(self, size: int) -> list[tuple[int, int, int, int]]:
        """The intervals never shrink, since a scalar's does not."""
        most, own = max(size, self.size), self.size
        return [(o, at, low * most // own, high * most // own) for o, at, low, high in self._pairs]

    def _share_memory(
        self, fields: "array[int]", operands: Sequence[np.ndarray], out: int, other: int
    ) -> None:
        same_start = fields[SLOTS + 2 * out] == fields[SLOTS + 2 * other]
        if same_start and self._forms[out] == self._forms.get(other):  # in place
            _change_mode(fields, out, BUFFERED)
        elif other not in self.outputs and np.may_share_memory(
            operands[out], operands[other], max_work=OVERLAP_EFFORT
        ):
            raise OverlapError(other)

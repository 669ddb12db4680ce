"""Describes operands to a kernel: their addresses and strides, in one array of int64."""

import math
from array import array
from collections.abc import Container, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opskit.internals.numpy_internals import DATA_POINTERS
from opskit.ir.graph import Graph
from opskit.runtime.descriptor_fields import BUFFERED, COLUMNS, COPIED, PITCH, ROWS, SIZE, SLOTS

Fields: TypeAlias = "array[int]"
Strides = tuple[tuple[int, int], ...]  # slots, each with a stride in elements
RAMP = 1  # as a stride, says that a row of the input follows from its first element
MAX_EXTENT = 2**46  # stands for any. Its product with two short extents still fits int64.
MAX_STRIDE = 16  # elements from one to the next, which a loop loads in half the time of a copy
MIN_ROW_BYTES = 256  # a shorter row spends more on its start and end than a copy takes
OVERLAP_EFFORT: Any = 1000  # steps that NumPy may spend on proving interleaved arrays apart


def address(operand: np.ndarray) -> int:
    return DATA_POINTERS[id(operand) >> 3]


class OverlapError(Exception):
    """Writing an output could change an input before it is read. Copy that input and try again."""

    def __init__(self, slot: int) -> None:
        self.slot = slot


Axes: TypeAlias = list[list[int]]  # the extent and stride of each, innermost first


def merged_axes(shape: Sequence[int], strides: Sequence[int] | None, walk: Sequence[int]) -> Axes:
    """Merged wherever they can be. There are none for one element."""
    axes: Axes = []
    strides = strides or [0] * len(shape)
    for axis in reversed(walk):
        if axes and strides[axis] == axes[-1][0] * axes[-1][1]:
            axes[-1][0] *= shape[axis]
        elif shape[axis] != 1:
            axes.append([shape[axis], strides[axis]])
    return axes


def _axes(view: np.ndarray) -> Axes:
    return merged_axes(view.shape, view.strides, range(view.ndim))


def _layout(dtype: np.dtype, axes: Axes) -> list[int]:
    """The fields of a layout, or none for a dense operand."""
    size = dtype.itemsize
    if dtype.isnative and (not axes or (len(axes) == 1 and axes[0][1] == size)):
        return []
    swap = 0 if dtype.isnative else size // (2 if dtype.kind == "c" else 1)
    return [size, swap, COPIED, len(axes) or 1, *chain(*axes or [[1, size]])]


def add_layouts(
    fields: list[int],
    arrays: Mapping[int, tuple[np.dtype, Axes]],
    in_place: Container[int],
    min_steady: float = math.inf,
    interleaved: Container[int] = (),
    min_row_bytes: int = MIN_ROW_BYTES,
    ramps: Container[int] = (),
) -> Strides:
    """Describe the slots that are not dense. Some that may be used `in_place` need no buffer.

    Those have dense rows, such as a stencil's slices. Or they are `interleaved` with others. Or
    they are steady: they have one value along a row of at least `min_steady` elements.
    A piece's rows are no longer than the COLUMNS that `fields` may already have.
    """
    strides, by_rows, whole = [], list[tuple[int, Axes]](), list[tuple[int, Axes]]()
    for slot, (dtype, axes) in arrays.items():
        if not (layout := _layout(dtype, axes)):
            continue
        fields[SLOTS + 2 * slot + 1] = at = len(fields)
        fields += layout
        if slot not in in_place or not dtype.isnative:
            continue
        (extent, stride), size = axes[0], dtype.itemsize
        extent = extent if len(axes) > 1 else MAX_EXTENT
        is_near = slot in interleaved and abs(stride) in range(size, (MAX_STRIDE + 1) * size, size)
        # A strided row's copy is slower, but its loop needs more than one vector.
        least = min_row_bytes if stride == size else max(min_row_bytes // 2, 16 * size)
        if not stride and extent >= min_steady:
            strides.append((slot, 0))
        elif not (stride == size or is_near) or extent * size < least:
            continue
        elif stride != size:
            strides.append((slot, stride // size))
        elif slot in ramps:
            strides.append((slot, RAMP))
        (by_rows if len(axes) > 1 else whole).append((at, axes))
    fields[COLUMNS] = columns = math.gcd(fields[COLUMNS], *(axes[0][0] for _, axes in by_rows))
    for at, ((extent, stride), following, *_) in by_rows:
        rows, pitch = following if extent == columns else (extent // columns, columns * stride)
        fields[at + PITCH], fields[ROWS] = pitch, math.gcd(fields[ROWS], rows)
    if columns and not by_rows:
        fields[ROWS] = MAX_EXTENT
    for at, ((_, stride),) in whole:
        fields[at + PITCH] = columns * stride
    return tuple(strides)


def is_copied(fields: Sequence[int], slots: int) -> bool:
    """Whether any operand goes through the routine that gathers and scatters."""
    modes = fields[SLOTS + 1 : SLOTS + 2 * slots : 2]
    return any(modes) and any(at >= SLOTS and fields[at + PITCH] == COPIED for at in modes)


def is_buffered(fields: Sequence[int], slot: int) -> bool:
    mode = fields[SLOTS + 2 * slot + 1]
    return mode == BUFFERED or (mode >= SLOTS and fields[mode + PITCH] >= COPIED)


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
        self.size = next(iter(views.values())).size
        self.outputs, self.slots = list(graph.outputs), len(operands)
        fields = [0] * (SLOTS + 2 * len(operands))
        fields[SIZE] = self.size
        reach = {}
        for slot, operand in enumerate(operands):
            view = views.get(slot, operand)
            # Until `bind` adds the operand's address, this is the first element's offset from it.
            fields[SLOTS + 2 * slot] = address(view) - address(operand)
            reach[slot] = [edge - address(view) for edge in byte_bounds(view)]
        arrays = {slot: (view.dtype, _axes(view)) for slot, view in sorted(views.items())}
        forms = {slot: (x.itemsize, _layout(x, axes)) for slot, (x, axes) in arrays.items()}
        add_layouts(fields, arrays, views.keys() - graph.outputs.keys())
        self.fields = array("q", fields)
        self.scattered = [slot for slot, (_, layout) in forms.items() if layout]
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
            if not low * growth < (distance := fields[out] - fields[other]) < high * growth:
                continue
            slots = [(at - SLOTS) // 2 for at in (out, other)]
            if are_alike and not distance:  # in place
                _buffer(fields, slots[0])
            elif slots[1] not in self.outputs and np.may_share_memory(
                operands[slots[0]], operands[slots[1]], max_work=OVERLAP_EFFORT
            ):
                raise OverlapError(slots[1])
        return fields

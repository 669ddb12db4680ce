"""Finds a strided element on the GPU without dividing, which takes some 100 instructions there.

All operands share one shape, so an index is split into coordinates once. Each quotient is the
upper half of a product with the extent's reciprocal (Granlund and Montgomery, 1994).
"""

import math
from array import array
from collections.abc import Mapping
from typing import NamedTuple

from opskit.kernels.primitives import Emitter, Number, primitive
from opskit.runtime.descriptor import Fields
from opskit.runtime.layouts import Shape

MAX_NARROW = 2**31 - 1  # a size or an offset up to which a kernel computes in 32 bits


class Axes(NamedTuple):
    """What a strided kernel is compiled for."""

    slots: tuple[int, ...]  # of the arrays that are not dense
    rank: int
    bits: int  # of an index, and of an offset
    start: int  # the position of their fields in the descriptor


@primitive(lambda index, reciprocal, shift: index(index, index, index))
def quotient(e: Emitter, index: Number, reciprocal: Number, shift: Number) -> Number:
    """Of an index that is not negative."""
    name = "llvm.nvvm.mulhi.ui" if e.result.bitwidth == 32 else "llvm.nvvm.mulhi.ull"
    return e.builder.lshr(e.call(name, index.type, index, reciprocal), shift)


def reciprocal_of(extent: int, bits: int = 64) -> tuple[int, int]:
    """With its shift, for an extent above 1. Its highest bit is always set, so it is negative."""
    digits = (extent - 1).bit_length()
    return -(-(1 << bits - 1 + digits) // extent) - 2**bits, digits - 1


def describe_strides(shape: Shape, strides: Mapping[int, Shape], start: int) -> tuple[Axes, Fields]:
    """The fields that end a strided kernel's descriptor.

    They are the negated extent, reciprocal and shift of each axis but the outermost, and then each
    operand's `strides`. The innermost axis comes first.
    """
    kept = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    steps = [each[axis] for each in strides.values() for axis in kept]
    spans = (sum(abs(each[axis]) * shape[axis] for axis in kept) for each in strides.values())
    bits = 32 if max([math.prod(shape), *spans]) <= MAX_NARROW else 64
    fields = array("q")
    for extent in (shape[axis] for axis in kept[:-1]):
        fields.extend((-extent, *reciprocal_of(extent, bits)))
    return Axes(tuple(strides), len(kept), bits, start), fields + array("q", steps)

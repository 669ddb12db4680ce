"""Primitives for generated code on the GPU, where a load must know its alignment to be one load."""

from typing import Any

import numpy as np

from opskit.internals.numba_internals import cgutils, types
from opskit.kernels.primitives import Emitter, IrValue, Number, inlined, primitive

GLOBAL = 1  # the address space of device memory


def _cells(e: Emitter, address: IrValue, dtype: Any) -> list[IrValue]:
    """Pointers to the scalars that make up an element: two if it is complex."""
    part = getattr(dtype, "underlying_float", dtype)
    first = e.builder.inttoptr(address, e.context.get_data_type(part).as_pointer(GLOBAL))
    return [first] if part == dtype else [first, e.builder.gep(first, [e.i32(1)])]


@primitive(lambda address, dtype: dtype.instance_type(types.int64, dtype))
def load_aligned(e: Emitter, address: Number, dtype: Number) -> Number:
    parts = [e.builder.load(cell) for cell in _cells(e, address, e.result)]
    if e.result == types.boolean:
        return e.builder.icmp_unsigned("!=", parts[0], e.i8(0))
    return parts[0] if len(parts) == 1 else cgutils.make_anonymous_struct(e.builder, parts)


@primitive(lambda address, value: types.void(types.int64, value))
def store_aligned(e: Emitter, address: Number, value: Number) -> None:
    cells = _cells(e, address, e.types[1])
    if e.types[1] == types.boolean:
        value = e.builder.zext(value, e.i8)
    parts = [value] if len(cells) == 1 else cgutils.unpack_tuple(e.builder, value, 2)
    for part, cell in zip(parts, cells, strict=True):
        e.builder.store(part, cell)


@primitive(lambda values, at: values.dtype(values, types.int64))
def pick(e: Emitter, values: Number, at: Number) -> Number:
    """`values[at]` with no branch, so that the tuple stays in registers."""
    chosen, *others = cgutils.unpack_tuple(e.builder, values)
    for position, value in enumerate(others, 1):
        chosen = e.builder.select(e.builder.icmp_signed("==", at, at.type(position)), value, chosen)
    return chosen


@primitive(lambda address, bits: types.void(types.int64, types.uint32))
def atomic_or(e: Emitter, address: Number, bits: Number) -> None:
    e.builder.atomic_rmw("or", _cells(e, address, types.uint32)[0], bits, "monotonic")


@inlined
def merge_errors(report: int, step: int, bits: Number) -> None:
    """Set error flags that all threads share. Most find theirs set, and skip the atomic."""
    if bits and bits & ~load_aligned(report + step, np.uint8):
        atomic_or(report + (step & ~3), np.uint32(bits) << 8 * (step & 3))

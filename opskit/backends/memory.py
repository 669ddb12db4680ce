"""Primitives for generated code: it reaches operands by address, in any alignment."""

from typing import Any

import numpy as np

from opskit.internals.numba_internals import cgutils, freeze, ir, types
from opskit.kernels.primitives import Emitter, IrType, IrValue, Number, div, inlined, primitive
from opskit.runtime.descriptor_fields import AXES, RANK

CACHE_LINE = 64


def _pointer(e: Emitter, address: IrValue, kind: IrType, index: IrValue) -> IrValue:
    convert = e.builder.inttoptr if address.type == e.i64 else e.builder.bitcast
    return e.builder.gep(convert(address, kind.as_pointer()), [index], inbounds=True)


def _cells(e: Emitter, address: IrValue, index: IrValue, dtype: Any) -> list[IrValue]:
    """Pointers to the scalars that make up an element: two if it is complex."""
    element = _pointer(e, address, e.context.get_data_type(dtype), index)
    if isinstance(dtype, types.Complex):
        return [cgutils.gep_inbounds(e.builder, element, 0, part) for part in (0, 1)]
    return [element]


def _set_region(e: Emitter, access: IrValue, region: str | None) -> None:
    # Accesses to different regions never alias. LLVM would otherwise check each pair of operands
    # at run time, and give up on vectors beyond a few.
    if region is not None:
        tags = vars(e.builder.module).setdefault("opskit_regions", {})
        if region not in tags:
            node = e.builder.module.add_metadata
            kind = node([region, node(["opskit"]), e.i64(0)])
            tags[region] = node([kind, kind, e.i64(0)])
        access.set_metadata("tbaa", tags[region])


def _read(
    e: Emitter, address: IrValue, index: IrValue, region: str | None = None, is_frozen: bool = False
) -> IrValue:
    parts = [e.builder.load(cell, align=1) for cell in _cells(e, address, index, e.result)]
    for part in parts:
        _set_region(e, part, region)
    parts = [freeze(e.builder, part) for part in parts] if is_frozen else parts
    if e.result == types.boolean:
        return e.builder.icmp_unsigned("!=", parts[0], e.i8(0))
    return parts[0] if len(parts) == 1 else cgutils.make_anonymous_struct(e.builder, parts)


def _write(
    e: Emitter, address: IrValue, index: IrValue, value: IrValue, region: str | None = None
) -> None:
    cells = _cells(e, address, index, e.types[2])
    if e.types[2] == types.boolean:
        value = e.builder.zext(value, e.i8)
    parts = [value] if len(cells) == 1 else cgutils.unpack_tuple(e.builder, value, 2)
    for part, cell in zip(parts, cells, strict=True):
        _set_region(e, e.builder.store(part, cell, align=1), region)


def _loading(address: Any, index: Any, dtype: Any) -> Any:
    return dtype.instance_type(types.int64, types.int64, dtype)


@primitive(_loading)
def load(e: Emitter, address: Number, index: Number, dtype: Number) -> Number:
    return _read(e, address, index)


@primitive(lambda address, index, value: types.void(types.int64, types.int64, value))
def store(e: Emitter, address: Number, index: Number, value: Number) -> None:
    _write(e, address, index, value)


@primitive(_loading)
def load_input(e: Emitter, address: Number, index: Number, dtype: Number) -> Number:
    """`load` from memory that no `store_output` touches."""
    return _read(e, address, index, "inputs")


@primitive(_loading)
def load_gathered(e: Emitter, table: Number, offset: Number, dtype: Number) -> Number:
    """`load_input` at so many bytes from `table`. LLVM can see if those follow each other."""
    pointer = _pointer(e, table, e.i8, offset)
    return _read(e, pointer, e.i64(0), "inputs")


def _storing(address: Any, index: Any, value: Any, slot: Any) -> Any:
    if isinstance(slot, types.IntegerLiteral):
        return types.void(types.int64, types.int64, value, slot)
    return None  # Numba then tries again with literals


@primitive(_storing)
def store_output(e: Emitter, address: Number, index: Number, value: Number, slot: int) -> None:
    """`store` to memory that overlaps no input and no other slot."""
    _write(e, address, index, value, f"output {e.types[3].literal_value}")


def _reloading(address: Any, index: Any, dtype: Any, slot: Any) -> Any:
    if isinstance(slot, types.IntegerLiteral):
        return dtype.instance_type(types.int64, types.int64, dtype, slot)
    return None


@primitive(_reloading)
def load_output(e: Emitter, address: Number, index: Number, dtype: Number, slot: int) -> Number:
    """`load` what `store_output` has stored.

    Unless it is frozen, storing it back on some paths becomes a masked store, which stalls loads.
    """
    return _read(e, address, index, f"output {e.types[3].literal_value}", is_frozen=True)


@primitive(lambda address, index: types.int64(types.int64, types.int64))
def field(e: Emitter, address: Number, index: Number) -> Number:
    return e.builder.load(_pointer(e, address, e.i64, index))


@inlined
def put(address: int, index: int, value: int) -> None:
    store(address, index, np.int64(value))


@primitive(lambda array: types.int64(array))
def address_of(e: Emitter, array: Number) -> Number:
    return e.builder.ptrtoint(
        e.context.make_array(e.types[0])(e.context, e.builder, array).data, e.i64
    )


@primitive(lambda size: types.int64(size) if isinstance(size, types.IntegerLiteral) else None)
def scratch(e: Emitter, size: int) -> Number:
    """Bytes on the stack."""
    block = cgutils.alloca_once(e.builder, e.i8, size=e.i64(e.types[0].literal_value))
    block.align = CACHE_LINE
    return e.builder.ptrtoint(block, e.i64)


@primitive(lambda to, source, size: types.void(types.int64, types.int64, types.int64))
def copy_bytes(e: Emitter, to: Number, source: Number, size: Number) -> None:
    pointers = [e.builder.inttoptr(address, e.i8.as_pointer()) for address in (to, source)]
    cgutils.raw_memcpy(e.builder, *pointers, size, 1)


@primitive(lambda to, source, size: types.void(types.int64, types.int64, types.int64))
def stream_bytes(e: Emitter, to: Number, source: Number, size: Number) -> None:
    """`copy_bytes` of a line or more past the cache. `to` and `size` are multiples of 16."""
    b, in_line = e.builder, e.i64(CACHE_LINE - 1)
    head = b.and_(b.neg(to), in_line)
    tail = b.sub(size, b.and_(b.add(to, size), in_line))
    for first, last, step in ((e.i64(0), head, 16), (head, tail, CACHE_LINE), (tail, size, 16)):
        with cgutils.for_range_slice(b, first, last, e.i64(step)) as (at, _):
            kind = ir.VectorType(e.i64, step // 8).as_pointer()
            here, there = (b.inttoptr(b.add(address, at), kind) for address in (source, to))
            put = b.store(b.load(here, align=1), there, align=step)
            put.set_metadata("nontemporal", b.module.add_metadata([e.i32(1)]))


@primitive(lambda: types.void())
def fence(e: Emitter) -> None:
    """Other threads may not see what was streamed until then."""
    e.builder.fence("seq_cst")


@primitive(lambda function, operands: types.int64(types.int64, operands))
def call_address(e: Emitter, function: Number, operands: Number) -> Number:
    """Call a C function that takes and returns int64."""
    fields = cgutils.unpack_tuple(e.builder, operands)
    shape = ir.FunctionType(e.i64, [e.i64] * len(fields))
    return e.builder.call(e.builder.inttoptr(function, shape.as_pointer()), fields)


@inlined
def left_along(extent: int, index: int) -> int:
    """The places to the end of an axis, from a flat index that has it innermost."""
    return extent * (div(index, extent) + 1) - index


@inlined
def offset_of(layout: int, index: int) -> int:
    """The byte offset of the element at a flat index."""
    offset, last = 0, AXES + 2 * (field(layout, RANK) - 1)
    for axis in range(AXES, last, 2):
        outer = div(index, field(layout, axis))
        offset += (index - outer * field(layout, axis)) * field(layout, axis + 1)
        index = outer
    return offset + index * field(layout, last + 1)

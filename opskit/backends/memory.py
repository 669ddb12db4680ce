"""Primitives for generated code: it reaches operands by address, in any alignment."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from opskit.kernels.primitives import BYTE, LONG, WORD, Emitter, Number, primitive

ADDRESS = types.int64
CACHE_LINE = 64


def _pointer(e: Emitter, address: ir.Value, kind: ir.Type, index: ir.Value) -> ir.Value:
    return e.builder.gep(e.builder.inttoptr(address, kind.as_pointer()), [index], inbounds=True)


def _cells(e: Emitter, address: ir.Value, index: ir.Value, dtype: Any) -> list[ir.Value]:
    """Pointers to the scalars that make up an element: two if it is complex."""
    element = _pointer(e, address, e.context.get_data_type(dtype), index)
    if isinstance(dtype, types.Complex):
        return [cgutils.gep_inbounds(e.builder, element, 0, part) for part in (0, 1)]
    return [element]


def _set_region(e: Emitter, access: ir.Instruction, region: str | None) -> None:
    # Accesses to different regions never alias. LLVM would otherwise check each pair of operands
    # at run time, and give up on vectors beyond a few.
    if region is not None:
        node = e.builder.module.add_metadata
        kind = node([region, node(["opskit"]), LONG(0)])
        access.set_metadata("tbaa", node([kind, kind, LONG(0)]))


def _read(e: Emitter, address: ir.Value, index: ir.Value, region: str | None = None) -> ir.Value:
    parts = [e.builder.load(cell, align=1) for cell in _cells(e, address, index, e.result)]
    for part in parts:
        _set_region(e, part, region)
    if e.result == types.boolean:
        return e.builder.icmp_unsigned("!=", parts[0], BYTE(0))
    return parts[0] if len(parts) == 1 else cgutils.make_anonymous_struct(e.builder, parts)


def _write(
    e: Emitter, address: ir.Value, index: ir.Value, value: ir.Value, region: str | None = None
) -> None:
    cells = _cells(e, address, index, e.types[2])
    if e.types[2] == types.boolean:
        value = e.builder.zext(value, BYTE)
    parts = [value] if len(cells) == 1 else cgutils.unpack_tuple(e.builder, value, 2)
    for part, cell in zip(parts, cells, strict=True):
        _set_region(e, e.builder.store(part, cell, align=1), region)


def _loading(address: Any, index: Any, dtype: Any) -> Any:
    return dtype.instance_type(ADDRESS, types.int64, dtype)


@primitive(_loading)
def load(e: Emitter, address: Number, index: Number, dtype: Number) -> Number:
    return _read(e, address, index)


@primitive(lambda address, index, value: types.void(ADDRESS, types.int64, value))
def store(e: Emitter, address: Number, index: Number, value: Number) -> None:
    _write(e, address, index, value)


@primitive(_loading)
def load_input(e: Emitter, address: Number, index: Number, dtype: Number) -> Number:
    """`load` from memory that no `store_output` touches."""
    return _read(e, address, index, "inputs")


def _storing(address: Any, index: Any, value: Any, slot: Any) -> Any:
    if isinstance(slot, types.IntegerLiteral):
        return types.void(ADDRESS, types.int64, value, slot)
    return None  # Numba then tries again with literals


@primitive(_storing)
def store_output(e: Emitter, address: Number, index: Number, value: Number, slot: int) -> None:
    """`store` to memory that overlaps no input and no other slot."""
    _write(e, address, index, value, f"output {e.types[3].literal_value}")


@primitive(lambda address, index: types.int64(ADDRESS, types.int64))
def field(e: Emitter, address: Number, index: Number) -> Number:
    return e.builder.load(_pointer(e, address, LONG, index))


@primitive(lambda array: ADDRESS(array))
def address_of(e: Emitter, array: Number) -> Number:
    return e.builder.ptrtoint(
        e.context.make_array(e.types[0])(e.context, e.builder, array).data, LONG
    )


@primitive(lambda size: ADDRESS(size) if isinstance(size, types.IntegerLiteral) else None)
def scratch(e: Emitter, size: int) -> Number:
    """Bytes on the stack."""
    block = cgutils.alloca_once(e.builder, BYTE, size=LONG(e.types[0].literal_value))
    block.align = CACHE_LINE
    return e.builder.ptrtoint(block, LONG)


@primitive(lambda to, source, size: types.void(ADDRESS, ADDRESS, types.int64))
def copy_bytes(e: Emitter, to: Number, source: Number, size: Number) -> None:
    pointers = [e.builder.inttoptr(address, BYTE.as_pointer()) for address in (to, source)]
    cgutils.raw_memcpy(e.builder, *pointers, size, 1)


@primitive(lambda to, source, size: types.void(ADDRESS, ADDRESS, types.int64))
def stream_bytes(e: Emitter, to: Number, source: Number, size: Number) -> None:
    """`copy_bytes` of a line or more past the cache. `to` and `size` are multiples of 16."""
    b, in_line = e.builder, LONG(CACHE_LINE - 1)
    head = b.and_(b.neg(to), in_line)
    tail = b.sub(size, b.and_(b.add(to, size), in_line))
    for first, last, step in ((LONG(0), head, 16), (head, tail, CACHE_LINE), (tail, size, 16)):
        with cgutils.for_range_slice(b, first, last, LONG(step)) as (at, _):
            kind = ir.VectorType(LONG, step // 8).as_pointer()
            here, there = (b.inttoptr(b.add(address, at), kind) for address in (source, to))
            put = b.store(b.load(here, align=1), there, align=step)
            put.set_metadata("nontemporal", b.module.add_metadata([WORD(1)]))


@primitive(lambda: types.void())
def fence(e: Emitter) -> None:
    """Other threads may not see what was streamed until then."""
    e.builder.fence("seq_cst")


@primitive(lambda x: x(x))
def swap_bytes(e: Emitter, x: Number) -> Number:
    return e.builder.bswap(x)


@primitive(lambda function, operands: types.int64(ADDRESS, operands))
def call_address(e: Emitter, function: Number, operands: Number) -> Number:
    """Call a C function that takes and returns int64."""
    fields = cgutils.unpack_tuple(e.builder, operands)
    shape = ir.FunctionType(LONG, [LONG] * len(fields))
    return e.builder.call(e.builder.inttoptr(function, shape.as_pointer()), fields)

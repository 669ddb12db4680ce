"""The instructions that kernels are written in. Only this file knows which target it is on.

A primitive converts its other operands to the type of the first, so `fma(x, 0.5, 1)` stays
float32 and `add(i, 1)` stays int8, where Numba's own operators would widen both.

Never write a float `*` in a kernel, nor divide by a constant power of two: CUDA contracts either
with a neighbouring sum into an FMA, which rounds differently. It gets float `%` and `//` wrong.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from opskit.internals.numba_internals import (
    cgutils,
    declare_function,
    declare_intrinsic,
    freeze,
    ir,
    processor,
    types,
)

Number: TypeAlias = Any  # a scalar of whichever dtype the loop is compiled for
Function: TypeAlias = Callable[..., Any]
IrValue: TypeAlias = Any  # llvmlite's, which is imported only to compile
IrType: TypeAlias = Any

# What kernels can call: each helper, and each primitive with what gives its signature.
IS_INLINED: dict[Function, bool] = {}
PRIMITIVES: dict[Function, Function] = {}
APART: set[Function] = set()
BOOKKEEPING: set[Function] = set()


@cache  # stacked decorators must not register a function twice
def inlined(function: Function) -> Function:
    """Make a function callable in kernels, inlined into the caller's SIMD loop."""
    IS_INLINED[function] = True
    declare_function(function, forceinline=True, no_cfunc_wrapper=True)
    return function


def out_of_line(function: Function) -> Function:
    """Make a function callable in kernels. For slow paths, which may branch and loop."""
    IS_INLINED[function] = False
    declare_function(function, no_cfunc_wrapper=True)
    return function


def apart(function: Function) -> Function:
    """`out_of_line` for a function of int64 that generated source calls. Kernels share its code."""
    APART.add(function)
    return out_of_line(function)


def bookkeeping(function: Function) -> Function:
    """Mark a function that leaves LLVM no loop to vectorise. It compiles in a third of the time."""
    BOOKKEEPING.add(function)
    return function


@cache
def _integer_types() -> list[IrType]:
    return [ir.IntType(bits) for bits in (8, 16, 32, 64)]


class Emitter:
    """The IR builder at a primitive's call, with the Numba types of its operands and result."""

    def __init__(self, context: Any, builder: Any, signature: Any) -> None:
        self.context, self.builder = context, builder
        self.types, self.result = signature.args, signature.return_type
        self.on_gpu = builder.module.triple.startswith("nvptx")
        self.i8, self.i16, self.i32, self.i64 = _integer_types()

    def call(self, name: str, result: IrType, *operands: IrValue) -> IrValue:
        shape = ir.FunctionType(result, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, shape, name)
        return self.builder.call(function, operands)

    def float_call(self, name: str, *operands: IrValue) -> IrValue:
        kind = operands[0].type
        single = kind == ir.FloatType()
        if not self.on_gpu:
            return self.call(f"llvm.{name}.{'f32' if single else 'f64'}", kind, *operands)
        if name in ("mul", "div", "fma", "sqrt"):  # with a rounding mode, CUDA never contracts
            return self.call(f"llvm.nvvm.{name}.rn.{'f' if single else 'd'}", kind, *operands)
        return self.call(f"__nv_{name}{'f' if single else ''}", kind, *operands)

    def constant(self, value: Any) -> IrValue:
        return self.context.get_constant(self.result, value)


def primitive(typing: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make `emit(emitter, *operands)` callable in kernels; `typing` gives its signature."""

    def decorate(emit: Function) -> Function:
        def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
            return emit(Emitter(context, builder, signature), *operands)

        def definition(_context: Any, *operands: Any) -> Any:
            signature = typing(*operands)
            return None if signature is None else (signature, generate)

        definition.__wrapped__ = emit  # type: ignore[attr-defined]  # for its signature
        declare_intrinsic(emit, definition)
        PRIMITIVES[emit] = typing
        return emit

    return decorate


def _as_first(first: Any, *others: Any) -> Any:
    first = types.unliteral(first)
    return first(first, *[first] * len(others))


def _test(x: Any) -> Any:
    return types.boolean(x)


def _integer(of: Any, signed: bool) -> Any:
    return types.Integer.from_bitwidth(of.bitwidth, signed)


# Types and bits


@primitive(_as_first)
def like(e: Emitter, model: Number, value: Number) -> Number:
    """`value` in the type of `model`."""
    return value


@primitive(lambda condition, a, b: types.unliteral(a)(types.boolean, *_as_first(a, b).args))
def select(e: Emitter, condition: Number, a: Number, b: Number) -> Number:
    """`a if condition else b` in the type of `a`, with no branch."""
    return e.builder.select(condition, a, b)


@primitive(_as_first)
def as_is(e: Emitter, x: Number) -> Number:
    """Keeps LLVM from merging two selects, of which one would have been a quick `max` or `min`."""
    return x if e.on_gpu else freeze(e.builder, x)


@primitive(lambda x: _integer(x, True)(x))
def bits(e: Emitter, x: Number) -> Number:
    """The bits of `x` as a signed integer of its width."""
    return e.builder.bitcast(x, ir.IntType(e.result.bitwidth))


@primitive(lambda x: _integer(x, False)(x))
def unsigned(e: Emitter, x: Number) -> Number:
    """The bits of `x` as an unsigned integer of its width."""
    return e.builder.bitcast(x, ir.IntType(e.result.bitwidth))


@primitive(lambda model, pattern: model(model, _integer(model, True)))
def from_bits(e: Emitter, model: Number, pattern: Number) -> Number:
    """The number of `model`'s type that has these bits."""
    return e.builder.bitcast(pattern, model.type)


@primitive(lambda x: (types.float32 if x.bitwidth <= 16 else types.float64)(x))
def to_float(e: Emitter, integer: Number) -> Number:
    """An integer as float32 up to 16 bits and float64 above, which is exact up to 32."""
    return e.context.cast(e.builder, integer, e.types[0], e.result)


@primitive(lambda model, x: model(model, x))
def to_integer(e: Emitter, model: Number, x: Number) -> Number:
    """Truncate a float into `model`'s type. Out of range, the result is arbitrary but harmless."""
    if e.result.bitwidth < 32:  # wraps as NumPy's cast does on x86
        whole = e.builder.trunc(e.builder.fptosi(x, e.i32), model.type)
    else:
        whole = (e.builder.fptosi if e.result.signed else e.builder.fptoui)(x, model.type)
    return whole if e.on_gpu else freeze(e.builder, whole)  # else LLVM may assume it is in range


@primitive(lambda real, imag: getattr(types, f"complex{2 * real.bitwidth}")(real, real))
def make_complex(e: Emitter, real: Number, imag: Number) -> Number:
    return cgutils.make_anonymous_struct(e.builder, [real, imag])


def _limit(name: str, value: Callable[[Any], Any], is_count: bool = False) -> Function:
    def emit(e: Emitter, model: Number) -> Number:
        dtype = np.dtype(e.types[0].name)
        return e.constant(value(np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)))

    emit.__name__ = name
    return primitive(lambda model: (types.int64 if is_count else model)(model))(emit)


lowest = _limit("lowest", lambda info: info.min)
highest = _limit("highest", lambda info: info.max)
epsilon = _limit("epsilon", lambda info: info.eps)
smallest_normal = _limit("smallest_normal", lambda info: info.smallest_normal)
width = _limit("width", lambda info: info.bits, is_count=True)
fraction_bits = _limit("fraction_bits", lambda info: info.nmant, is_count=True)
exponent_bias = _limit("exponent_bias", lambda info: info.maxexp - 1, is_count=True)


# Arithmetic. Integers wrap, where Numba's operators leave signed overflow undefined.


@primitive(_as_first)
def add(e: Emitter, x: Number, y: Number) -> Number:
    return (e.builder.fadd if isinstance(e.result, types.Float) else e.builder.add)(x, y)


@primitive(_as_first)
def sub(e: Emitter, x: Number, y: Number) -> Number:
    return (e.builder.fsub if isinstance(e.result, types.Float) else e.builder.sub)(x, y)


@primitive(_as_first)
def mul(e: Emitter, x: Number, y: Number) -> Number:
    """A product that is rounded once and never contracted."""
    if isinstance(e.result, types.Integer):
        return e.builder.mul(x, y)
    return e.float_call("mul", x, y) if e.on_gpu else e.builder.fmul(x, y)


@primitive(_as_first)
def div(e: Emitter, x: Number, y: Number) -> Number:
    """A quotient with no checks. Integers truncate, and trap on 0 and on `MIN / -1`."""
    if isinstance(e.result, types.Integer):
        return (e.builder.sdiv if e.result.signed else e.builder.udiv)(x, y)
    return e.float_call("div", x, y) if e.on_gpu else e.builder.fdiv(x, y)


@primitive(_as_first)
def fma(e: Emitter, x: Number, y: Number, z: Number) -> Number:
    return e.float_call("fma", x, y, z)


@primitive(lambda x, coefficients: x(x, coefficients))
def horner(e: Emitter, x: Number, coefficients: Number) -> Number:
    """A polynomial by fused multiply-adds; the tuple starts with the constant term."""
    *lower, total = (
        e.context.cast(e.builder, term, kind, e.result)
        for term, kind in zip(
            cgutils.unpack_tuple(e.builder, coefficients), e.types[1], strict=True
        )
    )
    for term in reversed(lower):
        total = e.float_call("fma", total, x, term)
    return total


def _unary(name: str) -> Function:
    def emit(e: Emitter, x: Number) -> Number:
        return e.float_call(name, x)

    emit.__name__ = name
    return primitive(_as_first)(emit)


fabs, floor, ceil, trunc, rint, sqrt = map(
    _unary, ("fabs", "floor", "ceil", "trunc", "rint", "sqrt")
)


@primitive(_as_first)
def copysign(e: Emitter, x: Number, y: Number) -> Number:
    return e.float_call("copysign", x, y)


@primitive(_test)
def isnan(e: Emitter, x: Number) -> Number:
    return e.builder.fcmp_unordered("uno", x, x)


@primitive(_test)
def isinf(e: Emitter, x: Number) -> Number:
    return e.builder.fcmp_ordered("==", e.float_call("fabs", x), x.type(np.inf))


@primitive(_test)
def isfinite(e: Emitter, x: Number) -> Number:
    return e.builder.fcmp_ordered("<", e.float_call("fabs", x), x.type(np.inf))


@primitive(_test)
def signbit(e: Emitter, x: Number) -> Number:
    pattern = e.builder.bitcast(x, ir.IntType(e.types[0].bitwidth))
    return e.builder.icmp_signed("<", pattern, pattern.type(0))


@primitive(_as_first)
def popcount(e: Emitter, x: Number) -> Number:
    return e.builder.ctpop(x)


@primitive(_as_first)
def trailing_zeros(e: Emitter, x: Number) -> Number:
    return e.builder.cttz(x, cgutils.false_bit)


@primitive(lambda x, y: types.uint64(types.uint64, types.uint64))
def mul_high(e: Emitter, x: Number, y: Number) -> Number:
    """The upper half of a 128-bit unsigned product."""
    if e.on_gpu:
        return e.call("llvm.nvvm.mulhi.ull", e.i64, x, y)
    wide = ir.IntType(128)
    product = e.builder.mul(e.builder.zext(x, wide), e.builder.zext(y, wide))
    return e.builder.trunc(e.builder.lshr(product, wide(64)), e.i64)


# float16, carried as uint16


def _converts_halves(e: Emitter) -> bool:
    triple, _, features = processor()
    return e.on_gpu or "+f16c" in features or triple.startswith(("aarch64", "arm64"))


@primitive(lambda: types.boolean())
def has_half_instructions(e: Emitter) -> Number:
    """A compile-time constant. Where it is false, the two conversions below return 0."""
    return e.constant(_converts_halves(e))


def _ptx(e: Emitter, instruction: str, registers: str, result: IrType, x: IrValue) -> IrValue:
    shape = ir.FunctionType(result, [x.type])
    return e.builder.asm(shape, f"{instruction} $0, $1;", registers, [x], side_effect=False)


@primitive(lambda half: types.float32(types.uint16))
def native_widen(e: Emitter, half: Number) -> Number:
    if e.on_gpu:
        return _ptx(e, "cvt.f32.f16", "=f,h", ir.FloatType(), half)
    if not _converts_halves(e):
        return e.constant(0)
    return e.builder.fpext(e.builder.bitcast(half, ir.HalfType()), ir.FloatType())


@primitive(lambda x: types.uint16(types.float32))
def native_narrow(e: Emitter, x: Number) -> Number:
    if e.on_gpu:
        return _ptx(e, "cvt.rn.f16.f32", "=h,f", e.i16, x)
    if not _converts_halves(e):
        return e.constant(0)
    return e.builder.bitcast(e.builder.fptrunc(x, ir.HalfType()), e.i16)

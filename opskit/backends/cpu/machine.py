"""The CPU's own primitives: atomics, prefetches, the stack, the clock and floating-point modes."""

import numpy as np

from opskit.backends.memory import CACHE_LINE, call_address, field, load, scratch
from opskit.internals.numba_internals import ir, processor, types
from opskit.kernels.primitives import Emitter, IrValue, Number, inlined, primitive


@primitive(lambda address, index, step: types.int64(types.int64, types.int64, types.int64))
def fetch_add(e: Emitter, address: Number, index: Number, step: Number) -> Number:
    """Add to an int64 field atomically, and return what it held."""
    cell = e.builder.gep(_word(e, address), [index])
    return e.builder.atomic_rmw("add", cell, step, "seq_cst")


def _word(e: Emitter, address: IrValue) -> IrValue:
    return e.builder.inttoptr(address, e.i64.as_pointer())


@primitive(lambda address: types.int64(types.int64))
def load_atomic(e: Emitter, address: Number) -> Number:
    return e.builder.load_atomic(_word(e, address), "acquire", 8)


@primitive(lambda address, old, new: types.boolean(types.int64, types.int64, types.int64))
def compare_exchange(e: Emitter, address: Number, old: Number, new: Number) -> Number:
    """Store `new` if `old` is there. Returns whether it was."""
    return e.builder.extract_value(e.builder.cmpxchg(_word(e, address), old, new, "seq_cst"), 1)


@primitive(lambda address, flags: types.void(types.int64, types.uint8))
def _atomic_or(e: Emitter, address: Number, flags: Number) -> None:
    e.builder.atomic_rmw("or", e.builder.inttoptr(address, e.i8.as_pointer()), flags, "monotonic")


@inlined
def merge_errors(errors: int, step: int, flags: int) -> None:
    """Add to a step's error flags, which all threads share."""
    if flags:
        _atomic_or(errors + step, flags)


@inlined
def now(timespec_get: int) -> int:
    """In nanoseconds, by the C function at that address."""
    stamp = scratch(16)
    call_address(timespec_get, (stamp, 1))  # TIME_UTC
    return field(stamp, 0) * 10**9 + load(stamp + 8, 0, np.int32)


@primitive(lambda size: types.int64(types.int64))
def stack_bytes(e: Emitter, size: Number) -> Number:
    """`scratch` for a size that is not a constant."""
    block = e.builder.alloca(e.i8, size)
    block.align = CACHE_LINE
    return e.builder.ptrtoint(block, e.i64)


@primitive(lambda address: types.void(types.int64))
def prefetch(e: Emitter, address: Number) -> None:
    """Ask for a line in the second-level cache, or on Zen 5 the first. Any address will do."""
    # On Zen 5, 2 is slower than none. On Zen 4, 3 is: the rows fill its first-level cache.
    locality = 3 if processor().name == "znver5" else 2
    line = e.builder.inttoptr(address, e.i8.as_pointer())
    e.call("llvm.prefetch.p0", ir.VoidType(), line, e.i32(0), e.i32(locality), e.i32(1))


def _move_fp_state(e: Emitter, address: IrValue, on_x86: str, elsewhere: str) -> None:
    """On x86, C's functions also move the x87 unit's state, which takes ten times as long."""
    name = on_x86 if e.builder.module.triple.startswith("x86") else elsewhere
    e.call(name, ir.VoidType(), e.builder.inttoptr(address, e.i8.as_pointer()))


@primitive(lambda address: types.void(types.int64))
def save_fp_state(e: Emitter, address: Number) -> None:
    """Store this thread's floating-point modes and exception flags, in at most 64 bytes."""
    _move_fp_state(e, address, "llvm.x86.sse.stmxcsr", "fegetenv")


@primitive(lambda address: types.void(types.int64))
def restore_fp_state(e: Emitter, address: Number) -> None:
    _move_fp_state(e, address, "llvm.x86.sse.ldmxcsr", "fesetenv")

"""Asks LLVM for wider vectors, and for several in each turn of a loop."""

from collections.abc import Collection

from opskit.internals.numba_internals import (
    ir,
    processor,
    set_function_attribute,
    set_loop_hints,
    types,
)
from opskit.kernels.primitives import Emitter, IrValue, primitive
from opskit.kernels.record import FLOATS, INTEGERS, Kernel

VECTORS = 4
MAX_SHORT = 6  # kernels in a slow path that is interleaved. A longer one is slow to compile.
MIN_LONG = 16  # kernels, which keep a core busy however cheap each is
MAX_LONG_CHAINS, MAX_BESIDE_CHAINS = 3, 24  # of the kernels with a long chain, and of all
MANY_ARRAYS = 9  # start chains enough. One vector a turn then compiles in two thirds of the time.
MAX_SHUFFLED = 8  # columns. LLVM scatters more, which takes four times as long as a scalar loop.
MIN_COST_OF_WIDE = 2.0  # NumPy's ns for an element


def is_costly(kernel: Kernel) -> bool:
    return bool(kernel.ulp) or (kernel.cost or 0) >= MIN_COST_OF_WIDE


def widening_pays(kernels: Collection[Kernel]) -> bool:
    """Intel's cores lower their clock for 512 bits, which costs a cheap kernel a quarter."""
    return any(map(is_costly, kernels)) or len(kernels) >= MIN_LONG


@primitive(lambda: types.void())
def widen(e: Emitter) -> None:
    """For the whole function. On Intel's cores LLVM would stop at 256 bits."""
    set_function_attribute(e.builder, "prefer-vector-width", "512")


@primitive(lambda: types.boolean())
def has_masked_stores(e: Emitter) -> IrValue:
    """AVX2 has none for bytes, and Zen 3 takes longer for its others than for scalar stores."""
    return ir.IntType(1)("+avx512f" in processor().features)


def vectors_per_turn(kernels: Collection[Kernel], arrays: int, slow_path: bool) -> int:
    """A polynomial's steps wait for each other, and a processor cannot see the next turn's.

    With 0, LLVM decides.
    """
    if any(kernel.is_scalar for kernel in kernels):
        return 0
    if slow_path:  # only that of int64 division never branches
        is_integral = all(kernel.loops[0][0] in INTEGERS for kernel in kernels if kernel.slow_path)
        return VECTORS if is_integral and len(kernels) <= MAX_SHORT else 0
    chains = [kernel.loops[0][0] for kernel in kernels if kernel.long_chain]
    if 0 < len(chains) <= MAX_LONG_CHAINS and len(kernels) <= MAX_BESIDE_CHAINS:
        return VECTORS if set(chains) <= set(FLOATS) else 2  # a time's masks fill the registers
    if len(kernels) >= MIN_LONG:  # cheap steps on one input are most likely one chain
        if any(kernel.ulp for kernel in kernels):
            return 2
        return VECTORS if arrays <= 2 else 2 if arrays < MANY_ARRAYS else 1
    has_chain = any(kernel.ulp and kernel.loops[0][0] in FLOATS for kernel in kernels)
    return VECTORS if has_chain else 0


def _literals(*operands: object) -> object:
    return types.void(*operands) if isinstance(operands[0], types.IntegerLiteral) else None


@primitive(_literals)
def interleave(e: Emitter, vectors: int) -> None:
    """It has no mask for the last turn, with which Zen 5 takes 1.7 times as long from memory."""
    _hint(e, ["llvm.loop.interleave.count", e.i32(e.types[0].literal_value)])


@primitive(_literals)
def in_registers(e: Emitter, size: int, lanes: int) -> None:
    """For a loop over a constant number of lanes: vectorise it first, and unroll it then.

    What it keeps in `scratch` memory is then held in vector registers. Unless `size` is 0, a vector
    has as many lanes as for elements of so many bytes. LLVM complains aloud if that cannot be.
    """
    register = 64 if "+avx512f" in processor().features else 32
    size, lanes = (kind.literal_value for kind in e.types)
    width = [["llvm.loop.vectorize.width", e.i32(min(lanes, register // size))]] if size else []
    node = e.builder.module.add_metadata
    later = node(["llvm.loop.isvectorized", e.i32(1)]), node(["llvm.loop.unroll.count", e.i32(64)])
    _hint(
        e,
        ["llvm.loop.unroll.disable"],
        ["llvm.loop.interleave.count", e.i32(1)],
        ["llvm.loop.vectorize.followup_all", *later],
        *width,
    )


@primitive(lambda: types.void())
def unroll_scalar(e: Emitter) -> None:
    """For a loop that would otherwise gather, which takes four times as long as loads."""
    _hint(e, ["llvm.loop.isvectorized", e.i32(1)], ["llvm.loop.unroll.count", e.i32(4)])


@primitive(lambda: types.void())
def unroll_whole(e: Emitter) -> None:
    """For a loop of a constant length in a function that is only tidied."""
    _hint(e, ["llvm.loop.unroll.full"])


def _hint(e: Emitter, *hints: list[object]) -> None:
    """No branch may follow it in its loop: the hints are put on the next jump, the one back."""
    builder = e.builder

    def jump_back(header: IrValue) -> IrValue:
        del builder.branch
        set_loop_hints(jump := builder.branch(header), *hints)
        return jump

    builder.branch = jump_back


@primitive(lambda: types.void())
def keep_scalar(e: Emitter) -> None:
    """Stops a loop from being vectorised: AVX-512's gathers take four times as long as loads."""
    e.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

"""Asks LLVM to work on several vectors in each turn of a loop.

A polynomial is a chain in which each step waits for the last, and a processor looks too few
instructions ahead to overlap one turn's chain with the next.
"""

from collections.abc import Collection

from llvmlite import ir
from numba import types

from opskit.kernels.primitives import WORD, Emitter, primitive
from opskit.kernels.record import FLOATS, Kernel

VECTORS = 4
MOST_KERNELS = 6  # a longer loop has chains enough of its own, and is slow to compile


def interleaving_pays(kernels: Collection[Kernel]) -> bool:
    has_chain = any(kernel.ulp and kernel.loops[0][0] in FLOATS for kernel in kernels)
    return has_chain and len(kernels) <= MOST_KERNELS


@primitive(lambda: types.void())
def interleave(e: Emitter) -> None:
    """The last statement of a loop. The hint belongs on the jump back, which is emitted next."""
    builder, module = e.builder, e.builder.module
    hint = module.add_metadata(["llvm.loop.interleave.count", WORD(VECTORS)])
    loop = ir.MDValue(module, [], str(len(module.metadata)))
    loop.operands = loop, hint

    def jump_back(header: ir.Block) -> ir.Instruction:
        del builder.branch
        jump = builder.branch(header)
        jump.set_metadata("llvm.loop", loop)
        return jump

    builder.branch = jump_back

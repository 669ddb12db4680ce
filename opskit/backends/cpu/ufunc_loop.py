"""A loop for a real `np.ufunc`, which computes a graph one element at a time."""

import ctypes
import threading
from array import array

from opskit.backends.cpu import compilation
from opskit.backends.cpu.codegen import scalar_source
from opskit.backends.cpu.launcher import address_of
from opskit.backends.cpu.machine import restore_fp_state, save_fp_state
from opskit.backends.memory import call_address, field, scratch
from opskit.ir.graph import Graph

SCALAR_LOOP, NOTE_FLAGS = range(2)  # the addresses in a loop's data
noted = threading.local()  # set its `flags` to 0 before a call, and read the kernel's errors after


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
def _note(flags: int) -> int:
    noted.flags |= flags
    return 0


def _run(args: int, dimensions: int, steps: int, data: int) -> int:
    """NumPy would report the stray flags that a kernel leaves in the processor."""
    state = scratch(64)
    save_fp_state(state)
    flags = call_address(field(data, SCALAR_LOOP), (args, field(dimensions, 0), steps))
    restore_fp_state(state)
    if flags:
        call_address(field(data, NOTE_FLAGS), (flags,))
    return 0


def ufunc_loop(graph: Graph) -> tuple[int, bytes]:
    """The address of the C function, and its data."""
    data = array("q", [compilation.function(scalar_source(graph)), address_of(_note)]).tobytes()
    return compilation.own_function(_run), data

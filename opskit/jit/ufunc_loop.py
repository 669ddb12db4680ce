"""The loop of every ufunc that `reference.py` makes. Its data are two addresses."""

from opskit.backends.cpu.machine import restore_fp_state, save_fp_state
from opskit.backends.memory import call_address, field, scratch

SCALAR_LOOP, NOTE_FLAGS = range(2)


def run(args: int, dimensions: int, steps: int, data: int) -> int:
    """NumPy would report the stray flags that a kernel leaves in the processor."""
    state = scratch(64)
    save_fp_state(state)
    flags = call_address(field(data, SCALAR_LOOP), (args, field(dimensions, 0), steps))
    restore_fp_state(state)
    if flags:
        call_address(field(data, NOTE_FLAGS), (flags,))
    return 0

"""Compiled code that puts the operands' addresses into a copy of a descriptor, and launches on it.

It does the usual case of `Descriptor.bind` in a twentieth of the time, and declines any other.
"""

import numpy as np

from opskit.backends.cpu.machine import stack_bytes
from opskit.backends.cpu.scheduler import LENGTH, STEPS, run_on_threads
from opskit.backends.memory import call_address, copy_bytes, field, load, put, scratch
from opskit.internals.numpy_internals import DATA_OFFSET, FLAGS_OFFSET, WARN_ON_WRITE, WRITEABLE
from opskit.kernels.primitives import bookkeeping, inlined
from opskit.runtime.descriptor_fields import BUFFERED, SIZE, SLOTS

# The record of a binding. It ends with the output slots, and then with the pairs that may overlap.
GUFUNC, GET_BUFFER, RELEASE_BUFFER, NEW_BYTES, NEW_BOOL = range(5)
OWN_SIZE, OUTPUTS, PAIRS, BINDING_FIELDS = range(5, 9)
OUT, OTHER, LOW, HIGH, ARE_ALIKE, PAIR_FIELDS = range(6)
BUFFER_START, BUFFER_LENGTH, BUFFER_BYTES = 0, 2, 80  # of a Py_buffer, which is in the stable ABI


@inlined
def _bind(plan: int, binding: int, operands: int, count: int) -> bool:
    """`operands` points to `count` ndarrays. Returns false to decline."""
    for slot in range(count):
        data = field(field(operands, slot) + DATA_OFFSET, 0)
        put(plan, SLOTS + 2 * slot, field(plan, SLOTS + 2 * slot) + data)
    outputs, own = field(binding, OUTPUTS), field(binding, OWN_SIZE)
    for number in range(outputs):
        array = field(operands, field(binding, BINDING_FIELDS + number))
        if load(array + FLAGS_OFFSET, 0, np.uint32) & (WRITEABLE | WARN_ON_WRITE) != WRITEABLE:
            return False
    growth = max(field(plan, SIZE), own) / own  # rounding cannot hide an overlapping byte
    for number in range(field(binding, PAIRS)):
        pair = binding + 8 * (BINDING_FIELDS + outputs + PAIR_FIELDS * number)
        out = field(pair, OUT)
        distance = field(plan, out) - field(plan, field(pair, OTHER))
        if field(pair, LOW) * growth < distance < field(pair, HIGH) * growth:
            if distance or not field(pair, ARE_ALIKE):
                return False
            if field(plan, out + 1) < SLOTS:  # in place
                put(plan, out + 1, BUFFERED)
    return True


@bookkeeping
def bind_and_launch(bound: int, arguments: int, count: int) -> int:
    """Python calls it with the fields, and then the operands unless their addresses are in those.

    It returns each step's error flags, or no bytes if all are zero, or True if it declines.
    """
    binding, view = field(bound + DATA_OFFSET, 0), scratch(BUFFER_BYTES)
    if np.int32(call_address(field(binding, GET_BUFFER), (field(arguments, 0), view, 0))):
        return 0
    plan, gufunc = stack_bytes(field(view, BUFFER_LENGTH)), field(binding, GUFUNC)
    copy_bytes(plan, field(view, BUFFER_START), field(view, BUFFER_LENGTH))
    call_address(field(binding, RELEASE_BUFFER), (view,))
    if count > 1 and not _bind(plan, binding, arguments + 8, count - 1):
        return call_address(field(binding, NEW_BOOL), (1,))
    steps = field(gufunc, STEPS) if run_on_threads(plan, gufunc, True) else 0
    return call_address(field(binding, NEW_BYTES), (plan + 8 * field(gufunc, LENGTH), steps))

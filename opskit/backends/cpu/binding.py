"""Compiled code that puts the operands' addresses into a descriptor, and launches on it.

It does the usual case of `Descriptor.bind` in a twentieth of the time, and declines any other.
"""

import numpy as np

from opskit.backends.cpu.scheduler import put, run_on_threads
from opskit.backends.memory import call_address, field, load
from opskit.internals.numpy_internals import DATA_OFFSET, FLAGS_OFFSET, WARN_ON_WRITE, WRITEABLE
from opskit.kernels.primitives import inlined
from opskit.runtime.descriptor_fields import BUFFERED, SIZE, SLOTS

# The record of a binding. It ends with the output slots, and then with the pairs that may overlap.
GUFUNC, GET_ITEM, READ_INT, NEW_INT, OPERANDS, OWN_SIZE, OUTPUTS, PAIRS, BINDING_FIELDS = range(9)
OUT, OTHER, LOW, HIGH, ARE_ALIKE, PAIR_FIELDS = range(6)
DECLINED = -1


@inlined
def _launch(plan: int, binding: int, operands: int) -> int:
    """`operands` is a list of ndarrays, or 0 if `plan` has their addresses. Returns error flags."""
    if operands:
        get_item, outputs = field(binding, GET_ITEM), field(binding, OUTPUTS)
        for slot in range(field(binding, OPERANDS)):
            data = field(call_address(get_item, (operands, slot)) + DATA_OFFSET, 0)
            put(plan, SLOTS + 2 * slot, field(plan, SLOTS + 2 * slot) + data)
        for number in range(outputs):
            array = call_address(get_item, (operands, field(binding, BINDING_FIELDS + number)))
            if load(array + FLAGS_OFFSET, 0, np.uint32) & (WRITEABLE | WARN_ON_WRITE) != WRITEABLE:
                return DECLINED
        own = field(binding, OWN_SIZE)
        growth = max(field(plan, SIZE), own) / own  # rounding cannot hide an overlapping byte
        for number in range(field(binding, PAIRS)):
            pair = binding + 8 * (BINDING_FIELDS + outputs + PAIR_FIELDS * number)
            out = field(pair, OUT)
            distance = field(plan, out) - field(plan, field(pair, OTHER))
            if field(pair, LOW) * growth < distance < field(pair, HIGH) * growth:
                if distance or not field(pair, ARE_ALIKE):
                    return DECLINED
                if field(plan, out + 1) < SLOTS:  # in place
                    put(plan, out + 1, BUFFERED)
    return run_on_threads(plan, field(binding, GUFUNC), True)


def bind_and_launch(bound: int, arguments: int, count: int) -> int:
    """Python calls it with the descriptor's address, and the operands unless they are in it."""
    binding = field(bound + DATA_OFFSET, 0)
    plan = call_address(field(binding, READ_INT), (field(arguments, 0),))
    flags = _launch(plan, binding, field(arguments, 1) if count > 1 else 0)
    return call_address(field(binding, NEW_INT), (flags,))

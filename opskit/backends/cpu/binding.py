"""Compiled code that puts the operands' addresses into a descriptor, and launches on it.

It does the usual case of `Descriptor.bind` in a twentieth of the time, and declines any other.
"""

import numpy as np

from opskit.backends.cpu.scheduler import put, run_on_threads
from opskit.backends.memory import call_address, field, load
from opskit.internals.numpy_internals import DATA_OFFSET, FLAGS_OFFSET, WARN_ON_WRITE, WRITEABLE
from opskit.runtime.descriptor_fields import BUFFERED, SIZE, SLOTS

# The record of a binding. It ends with the output slots, and then with the pairs that may overlap.
GUFUNC, GET_ITEM, OPERANDS, OWN_SIZE, OUTPUTS, PAIRS, BINDING_FIELDS = range(7)
OUT, OTHER, LOW, HIGH, ARE_ALIKE, PAIR_FIELDS = range(6)
DECLINED = -1


def bind_and_launch(plan: int, binding: int, operands: int) -> int:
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

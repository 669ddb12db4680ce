"""Checks in compiled code that a tuple of arrays is laid out as before, and launches on it."""

import numpy as np

from opskit.backends.cpu.launcher import KERNEL_FIELDS, PLAN_BYTES, launch, put
from opskit.backends.memory import copy_bytes, field, load, scratch
from opskit.runtime.descriptor_fields import BUFFERED, DIRECT, SLOTS

# After a kernel's record: these, each operand's type, dtype, rank, shape and strides, and for each
# but the output, the interval of distances at which they overlap and whether their layouts agree.
POOL, LIMIT, OUTPUT, OPERANDS, FIELDS, WORD_BYTES, LAYOUTS = range(KERNEL_FIELDS, KERNEL_FIELDS + 7)
DECLINED = -1

# Bytes into CPython's objects, and words into NumPy's PyArrayObject after that.
HEADER, TUPLE_ITEMS = object.__basicsize__, tuple.__basicsize__
DATA, RANK, SHAPE, STRIDES, _, DTYPE, FLAGS = range(7)
WRITEABLE, WARN_ON_WRITE = 0x400, 1 << 31


def replay(record: int, operands: int) -> int:
    """The fault bits, or DECLINED if nothing was done."""
    count, at, plan = field(record, OPERANDS), LAYOUTS, scratch(PLAN_BYTES)
    if field(operands + HEADER, 0) != count:
        return DECLINED
    copy_bytes(plan, field(record, FIELDS), field(record, WORD_BYTES))
    for slot in range(count):
        array = field(operands + TUPLE_ITEMS, slot) + HEADER
        if field(array, -1) != field(record, at) or field(array, DTYPE) != field(record, at + 1):
            return DECLINED
        rank = field(record, at + 2)
        if load(array + 8 * RANK, 0, np.int32) != rank:
            return DECLINED
        at += 3
        for axis in range(rank):
            extent, stride = field(field(array, SHAPE), axis), field(field(array, STRIDES), axis)
            if extent != field(record, at + axis) or stride != field(record, at + rank + axis):
                return DECLINED
        at += 2 * rank
        put(plan, SLOTS + 2 * slot, field(plan, SLOTS + 2 * slot) + field(array, DATA))
    output = field(record, OUTPUT)
    array, out = field(operands + TUPLE_ITEMS, output) + HEADER, SLOTS + 2 * output
    if load(array + 8 * FLAGS, 0, np.uint32) & (WRITEABLE | WARN_ON_WRITE) != WRITEABLE:
        return DECLINED
    for other in range(count - 1):
        distance = field(plan, out) - field(plan, SLOTS + 2 * (other + (other >= output)))
        if field(record, at) < distance < field(record, at + 1):
            if distance or not field(record, at + 2):
                return DECLINED
            if field(plan, out + 1) == DIRECT:
                put(plan, out + 1, BUFFERED)
        at += 3
    return launch(plan, record, field(record, POOL), field(record, LIMIT))

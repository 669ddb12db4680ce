"""Checks in compiled code that a tuple of arrays is laid out as before, and launches on it."""

import numpy as np

from opskit.compiler.launch import KERNEL_WORDS, PLAN_BYTES, launch, put
from opskit.compiler.memory import copy_bytes, load, scratch, word
from opskit.compiler.words import BUFFERED, DIRECT, SLOTS

# After a kernel's record: these, each operand's type, dtype, rank, shape and strides, and for each
# but the output, the interval of distances at which they overlap and whether their layouts agree.
POOL, LIMIT, OUTPUT, OPERANDS, WORDS, WORD_BYTES, LAYOUTS = range(KERNEL_WORDS, KERNEL_WORDS + 7)
DECLINED = -1

# Bytes into CPython's objects, and words into NumPy's PyArrayObject after that.
HEADER, TUPLE_ITEMS = object.__basicsize__, tuple.__basicsize__
DATA, RANK, SHAPE, STRIDES, _, DTYPE, FLAGS = range(7)
WRITEABLE, WARN_ON_WRITE = 0x400, 1 << 31


def replay(record: int, operands: int) -> int:
    """The fault bits, or DECLINED if nothing was done."""
    count, at, plan = word(record, OPERANDS), LAYOUTS, scratch(PLAN_BYTES)
    if word(operands + HEADER, 0) != count:
        return DECLINED
    copy_bytes(plan, word(record, WORDS), word(record, WORD_BYTES))
    for slot in range(count):
        array = word(operands + TUPLE_ITEMS, slot) + HEADER
        if word(array, -1) != word(record, at) or word(array, DTYPE) != word(record, at + 1):
            return DECLINED
        rank = word(record, at + 2)
        if load(array + 8 * RANK, 0, np.int32) != rank:
            return DECLINED
        at += 3
        for axis in range(rank):
            extent, stride = word(word(array, SHAPE), axis), word(word(array, STRIDES), axis)
            if extent != word(record, at + axis) or stride != word(record, at + rank + axis):
                return DECLINED
        at += 2 * rank
        put(plan, SLOTS + 2 * slot, word(plan, SLOTS + 2 * slot) + word(array, DATA))
    output = word(record, OUTPUT)
    array, out = word(operands + TUPLE_ITEMS, output) + HEADER, SLOTS + 2 * output
    if load(array + 8 * FLAGS, 0, np.uint32) & (WRITEABLE | WARN_ON_WRITE) != WRITEABLE:
        return DECLINED
    for other in range(count - 1):
        distance = word(plan, out) - word(plan, SLOTS + 2 * (other + (other >= output)))
        if word(record, at) < distance < word(record, at + 1):
            if distance or not word(record, at + 2):
                return DECLINED
            if word(plan, out + 1) == DIRECT:
                put(plan, out + 1, BUFFERED)
        at += 3
    return launch(plan, record, word(record, POOL), word(record, LIMIT))
